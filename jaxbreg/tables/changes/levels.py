"""Steps in independent noise, and whether they explain a column better than a drift does.

Many small steps look like a level that wanders. No one step can show which it is, so all are
compared at once, with the noise that they leave.
"""

from functools import partial

import numpy as np

from jaxbreg.tables.changes.memory import PRICE, SPANS, TINY, drift_cost, normal_cost, past_means
from jaxbreg.tables.changes.search import best_splits, blocks, eliminate, rows_since
from jaxbreg.tables.changes.shifts import Families, ranks_of, standardised

DRIFT_PRICE = 4.0  # nats, for a sign that a column's rows are not independent
LEVEL_PRICE, ROW_PRICE = 1.5, 2.5  # nats a step. Each column pays the first; all share the second.
CLEAR = 7.0  # nats beyond the threshold, for a step that is no piece of a mild trend
FEW = 6  # steps
PRIOR_ROWS = 20  # A window's noise is shrunk towards that of all rows, as if by this many.


def plain_steps(
    columns: np.ndarray, shortest: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the levels of columns (d, n), and which columns they leave a drift in."""
    (d, n), ranks = columns.shape, standardised(ranks_of(columns)).astype(float)
    choice = np.log(d)
    drifting = np.array([drift_cost(r, DRIFT_PRICE + choice) < normal_cost(r) - 1 for r in ranks])
    if not (count := drifting.sum()):
        return np.array([0, n]), drifting
    ends, clear = steps_of(ranks[drifting], shortest, threshold, threshold + CLEAR)
    # A few weak steps beside at most one clear one may be pieces of a mild drift.
    are_many = len(ends) - 2 > FEW or len(clear) - 2 > 1
    ends, tolerated = (ends, DRIFT_PRICE) if are_many else (clear, PRICE)
    if len(ends) == 2:
        return ends, drifting
    time = np.linspace(-1, 1, n)
    trends = np.array([time, time**2 - np.mean(time**2)])
    for j in np.flatnonzero(drifting):
        memory = max(_memory(ranks[j], ends) - 2 * choice, 0)
        left, paid = without_levels(ranks[j], ends, LEVEL_PRICE + ROW_PRICE / count)
        steps = normal_cost(left) + paid + LEVEL_PRICE / count + 2 * memory
        drifting[j] = memory > tolerated or drift_cost(ranks[j], PRICE + choice, trends) < steps
    return ends, drifting


def steps_of(values: np.ndarray, shortest: int, *thresholds: float) -> list[np.ndarray]:
    """The ends of the levels of values (d, n), for each of some rising thresholds."""
    values = standardised(values).astype(np.float32)
    families = Families.of([values], by_differences=True)
    squares = np.diff(values) ** 2 + 1e-9
    squares = np.pad((squares / squares.mean(1, keepdims=True)).cumsum(1, float), [(0, 0), (1, 0)])

    def gain(start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        # Ranks have less noise at a rare level than at a common one, so each window has its own.
        total = squares[:, end - 1] - squares[:, start] + PRIOR_ROWS
        noise = np.sqrt(total / (end - 1 - start + PRIOR_ROWS), dtype=np.float32)
        return families.gain(start, split, end, noise.repeat(split.shape[1], 1)[..., 0])

    path = [blocks(values.shape[1], shortest)]
    for threshold in thresholds:
        path.append(eliminate(path[-1], partial(best_splits, gain, shortest), threshold))
    return path[1:]


def without_levels(
    values: np.ndarray, ends: np.ndarray, price: float = 0
) -> tuple[np.ndarray, float]:
    """The values less each segment's mean, and the steps' price. None pays more than it gains."""
    lengths = np.diff(ends)
    means = np.add.reduceat(values, ends[:-1]) / lengths
    left = values - np.repeat(means, lengths)
    gains = np.diff(means) ** 2 / (1 / lengths[1:] + 1 / lengths[:-1]) / (2 * left.var() + TINY)
    return left, np.minimum(gains, price).sum()


def _memory(values: np.ndarray, ends: np.ndarray) -> float:
    """The score test's evidence, in nats, that the time or the past predicts values in segments."""
    lengths, since = np.diff(ends), rows_since(ends)
    # A smooth curve that was cut into steps follows the line through the segments' means.
    middles, means = ends[:-1] + (lengths - 1) / 2, np.add.reduceat(values, ends[:-1]) / lengths
    line = np.interp(np.arange(ends[-1]), middles, means)
    time, line = without_levels(since, ends)[0], without_levels(line, ends)[0]
    # Ranks within segments have one variance throughout, as the test needs.
    within = standardised(np.hstack([*map(ranks_of, np.split(values[None], ends[1:-1], 1))])[0])
    predictors = np.vstack([time, -time, line, past_means(within)])
    # Taking out each segment's mean leaves the values this much less like their past.
    bias = np.minimum(since / SPANS[:, None], 1) @ np.repeat(1 / lengths, lengths)
    scores = (predictors @ within + [0, 0, 0, *bias]) / (np.linalg.norm(predictors, axis=1) + TINY)
    return scores.max() ** 2 / 2
