"""The rival of every change and season: a level that wanders, or follows a smooth curve.

A cost is a negative log likelihood in nats, up to a constant that depends only on the length.
"""

from functools import partial

import numpy as np

from jaxbreg.tables.changes.search import best_splits, blocks, eliminate, rows_since, search_cost
from jaxbreg.tables.changes.series import FLOOR, TINY, clipped, ranks_of, standardised

PRICE, LEVEL_PRICE = 2.5, 2.0  # nats, for each slope or row that a model chooses, and each level
# The next three set the balance between missing small steps and cutting up a slow drift.
FEW_STEPS_PRICE = 90.0  # nats
MEMORY_WEIGHT = 6  # The evidence that steps leave a drift behind counts against so many of them.
MOST_MEMORY = 4.0  # nats of that evidence, which no steps can outweigh
STEEPEST = 0.7  # A filter with a steeper AR(1) slope would turn a random walk into small steps.
SPANS = 4 ** np.arange(4)  # rows, of the means before a row
BANDS = 100  # of the spectrum, evenly spaced in the logarithm of the frequency
PRIOR_ROWS = 20  # A window's noise is shrunk towards that of all rows, as if by this many.


def normal_cost(residuals: np.ndarray) -> float:
    return len(residuals) / 2 * np.log(residuals @ residuals + FLOOR)


def wandering_cost(values: np.ndarray) -> float:
    """The cost of the values as an AR(1) or a random walk under any amount of independent noise.

    That is Whittle's likelihood of the cosine transform, which is exact for the local-level model.
    It is averaged over the spectra (λ + a) / (λ + b), where λ is about the squared frequency.
    """
    n, values = len(values), values - values.mean()
    powers = np.abs(np.fft.rfft(np.r_[values, values[::-1]])[:n]) ** 2 / (2 * n)
    firsts = np.unique(np.geomspace(1, n - 1, BANDS).astype(int))
    powers, counts = np.add.reduceat(powers, firsts), np.diff(firsts, append=n)
    squares = 4 * np.sin(np.pi * (firsts + (counts - 1) / 2) / (2 * n)) ** 2
    corners = 2.0 ** np.arange(-2 * n.bit_length(), 4)
    factors, (b, a) = squares + corners[:, None], np.triu_indices(len(corners), 1)
    sums, logs = powers / factors @ factors.T, np.log(factors) @ counts
    costs = (n * np.log(sums[a, b] + FLOOR) + logs[a] - logs[b]) / 2
    return costs.min() - np.log(np.exp(costs.min() - costs).mean())


def drift_cost(values: np.ndarray, degree: int = 1) -> float:
    """The least cost of the values as a level that wanders, or as a polynomial in noise."""
    costs, left = [wandering_cost(values)], values
    for k, power in enumerate(np.vander(np.linspace(-1, 1, len(values)), degree + 1, True).T):
        power = power - power.mean() * (k > 0)
        left = left - power * (power @ left) / (power @ power)
        costs.append(normal_cost(left) + k * PRICE)
    return min(costs)


def past_means(values: np.ndarray) -> np.ndarray:
    """For each span, the mean before each row."""
    rows, sums = np.arange(len(values)), np.concatenate([[0], np.cumsum(values, dtype=float)])
    reach = np.minimum(SPANS[:, None], rows)
    return (sums[:-1] - sums[rows - reach]) / np.maximum(reach, 1)


def whitened(values: np.ndarray) -> np.ndarray:
    """The residuals of an autoregression on the last two rows and on longer means."""
    values = values - values.mean()
    past = np.vstack([past_means(values), np.concatenate([[0, 0], values[:-2]])])
    return values - np.linalg.lstsq(past @ past.T, past @ values)[0] @ past


def plain_steps(
    columns: np.ndarray, clean: np.ndarray, shortest: int, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ends of levels in AR(1) noise, each column's slope, and which columns drift instead.

    The columns (d, n) come with a `clean` copy that has no gaps or outliers.
    """
    (d, n), ranks = columns.shape, standardised(ranks_of(columns).astype(float))
    choice, steps = np.log(d), np.array([0, n])
    drifting = np.array([drift_cost(r) + PRICE + choice < normal_cost(r) for r in ranks])
    slopes = np.zeros(d)
    slopes[drifting] = [*map(_slope, ranks_of(clean[drifting]))]
    if len(tried := np.flatnonzero(drifting & (slopes <= STEEPEST))):
        ranks = standardised(ranks_of((columns - lagged(clean, slopes))[tried]).astype(float))
        ends = _steps(ranks, shortest, threshold)
        drifting[tried] = [not _are_steps(r, ends, len(tried), choice) for r in ranks]
        steps = steps if drifting[tried].all() else ends
    return steps, slopes * ~drifting, drifting


def lagged(columns: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """What each column's AR(1) slope predicts of its rows."""
    return slopes[:, None] * np.c_[columns[:, 0], columns[:, :-1]]


def of_chosen_columns(gains: np.ndarray) -> np.ndarray:
    """A column (the last axis) takes part if it pays for being chosen. The rest only break ties."""
    return np.maximum(gains - np.log(gains.shape[-1]), gains / 100)


def _slope(values: np.ndarray) -> float:
    """Any clear AR(1) slope, from differences, which steps hardly touch (Chakar and others)."""
    over_one, over_two = (clipped(values[lag:] - values[:-lag]).var() for lag in (1, 2))
    slope = over_two / over_one - 1 if over_one else 0
    return slope if slope > 3 / np.sqrt(len(values)) else 0


def _steps(ranks: np.ndarray, shortest: int, threshold: float) -> np.ndarray:
    """The ends of the levels of ranks (d, n), were their noise independent."""
    n = ranks.shape[1]
    sums, squares = (
        np.pad(terms.T.cumsum(0), [(1, 0), (0, 0)]) for terms in (ranks, np.diff(ranks) ** 2 / 2)
    )

    def gain(start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        # Ranks have less noise at a rare level than at a common one, so each window has its own.
        noise = squares[end - 1] - squares[start] + PRIOR_ROWS * squares[-1] / n + TINY
        noise /= (end - 1 - start + PRIOR_ROWS)[..., None]
        share = (split - start) / (end - start)
        gaps = sums.take(split, 0) - sums[start] - share[..., None] * (sums[end] - sums[start])
        gains = gaps**2 / (2 * noise) / (share * (end - split))[..., None]
        return of_chosen_columns(gains).sum(-1) - search_cost(n, start, split, end)

    ends = eliminate(blocks(n, shortest), move := partial(best_splits, gain, shortest), threshold)
    # A few weak steps may be pieces of a mild trend, so the fewer they are, the more each needs.
    return eliminate(ends, move, threshold + FEW_STEPS_PRICE / (len(ends) - 1) ** 2)


def _are_steps(ranks: np.ndarray, ends: np.ndarray, sharing: int, choice: float) -> bool:
    """Whether levels explain a column better than a drift does, and leave none behind.

    Many small steps look like a level that wanders. No one step can show which it is, so all are
    compared at once. So many columns are `sharing` the price of the steps' rows.
    """
    if len(ends) == 2:
        return False
    lengths, left = np.diff(ends), without_levels(ranks, ends)
    jumps = np.diff((ranks - left)[ends[:-1]])
    gains = jumps**2 / (1 / lengths[1:] + 1 / lengths[:-1]) / (2 * left.var() + TINY)
    # A step that a column lacks costs it only what it gains. The first level is paid for too.
    paid = np.minimum(gains, LEVEL_PRICE + PRICE / sharing).sum() + LEVEL_PRICE / sharing
    memory = max(_memory(ranks, ends) - 2 * choice, 0)
    cost = normal_cost(left) + paid + min(len(jumps), MEMORY_WEIGHT) * memory
    return memory < MOST_MEMORY and cost < drift_cost(ranks, 2) + choice


def without_levels(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    lengths = np.diff(ends)
    return values - np.repeat(np.add.reduceat(values, ends[:-1]) / lengths, lengths)


def _memory(values: np.ndarray, ends: np.ndarray) -> float:
    """The score test's evidence, in nats, that the time or the past predicts values in segments."""
    lengths, since = np.diff(ends), rows_since(ends)
    # A smooth curve that was cut into steps follows the line through the segments' means.
    middles, means = ends[:-1] + (lengths - 1) / 2, np.add.reduceat(values, ends[:-1]) / lengths
    line = np.interp(np.arange(ends[-1]), middles, means)
    time, line = without_levels(since, ends), without_levels(line, ends)
    # Ranks within segments have one variance throughout, as the test needs.
    within = standardised(np.hstack([*map(ranks_of, np.split(values[None], ends[1:-1], 1))])[0])
    predictors = np.vstack([time, -time, line, past_means(within)])
    # Taking out each segment's mean leaves the values this much less like their past.
    bias = np.minimum(since / SPANS[:, None], 1) @ np.repeat(within.var() / lengths, lengths)
    scores = (predictors @ within + [0, 0, 0, *bias]) / (np.linalg.norm(predictors, axis=1) + TINY)
    return scores.max() ** 2 / 2
