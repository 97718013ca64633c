"""A kernel density estimate's bandwidth, one for each column."""

from collections.abc import Callable

import numpy as np

from jaxbreg.core.smoothing import Kernel, Profile
from jaxbreg.estimators.binning import chunks, linear_bins
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.padded import exact_sum
from jaxbreg.estimators.scaling import FAR, Scaling

SCALED_ROWS, PAIRED_ROWS, CELLS = 20_000, 1000, 2**14
# The multiples of the rule of thumb that one pass tries. Each further pass goes on below them.
MULTIPLES, PASSES = 3 * 1.25 ** -np.arange(18.0), 4


def rule_of_thumb(sample: Data, kernel: Kernel) -> np.ndarray:
    """Silverman's rule, with the median absolute deviation for the standard deviation."""
    points, weights, *_ = sample
    some = _thinned(sample, SCALED_ROWS)
    spread = Scaling.of(some.points, some.weights).spread
    if not spread.all():
        spread = Scaling.of(points, weights).spread
    for column in np.flatnonzero(spread == 0)[:1]:
        raise ValueError(
            f"Column {column} is constant, so it has no density. Drop it, or give a bandwidth."
        )
    d = points.shape[1]
    return kernel.rule * spread * (4 / (d + 2) / sample.size) ** (1 / (d + 2 * kernel.order))


def cross_validated(sample: Data, kernel: Kernel) -> np.ndarray | None:
    """The multiple of the rule of thumb with the best leave-one-out Tsallis score of order 2.

    With ties the score falls without end as the bandwidth shrinks, so only a local minimum counts.
    Returns None if there is none.
    """
    rule, d = rule_of_thumb(sample, kernel), sample.points.shape[1]
    if d > 1:  # the multiple carries over to all the rows
        sample = _thinned(sample, PAIRED_ROWS)
    unit, minima = rule_of_thumb(sample, kernel) if d > 1 else rule, []
    some = sample.points[:: -(-len(sample.points) // SCALED_ROWS)]
    gaps = [np.diff(np.unique(column)) for column in some.T]
    # Among several columns, a tied one keeps its rule, or all bandwidths would shrink to zero.
    free = np.array([d == 1 or len(own) > len(some) / 2 for own in gaps])
    if not free.any() or not len(gaps[free.argmax()]):
        return None
    finest = max(np.median(gaps[j]) / unit[j] for j in np.flatnonzero(free)) / 2
    own_peak = kernel.profile(d * [np.zeros(())]) / sample.size
    for multiples in (MULTIPLES * (MULTIPLES[-3] / MULTIPLES[0]) ** zoom for zoom in range(PASSES)):
        pair_sums = _binned_pairs(sample, unit * multiples[-1]) if d == 1 else _exact_pairs(sample)
        squares, heights = np.array(
            [[pair_sums(p, unit * m**free) for m in multiples] for p in kernel[1::-1]]
        )
        scores = (
            squares - 2 * (heights - own_peak) / (1 - 1 / max(sample.size, 2))
        ) / multiples ** free.sum()
        before, here, after = scores[:-2], scores[1:-1], scores[2:]
        for i in np.flatnonzero((here < before) & (here <= after) & (multiples[1:-1] > finest)):
            shift = (before[i] - after[i]) / (2 * (before[i] - 2 * here[i] + after[i]))
            minima.append((here[i], multiples[i + 1] * (multiples[1] / multiples[0]) ** shift))
        if minima or scores[-1] > scores[-2] or multiples[-1] < finest:
            break
    return rule * min(minima)[1] ** free if minima else None


def _thinned(sample: Data, most: int) -> Data:
    return sample.thinned(most, np.random.default_rng(0))[1]


def _exact_pairs(sample: Data) -> Callable[..., float]:
    points, weights, *_ = sample
    return lambda profile, bandwidth: (
        weights @ exact_sum(profile, points, weights, bandwidth, points)
    )


def _binned_pairs(sample: Data, unit: np.ndarray) -> Callable[..., float]:
    """Sums over all pairs of one column, on a periodic grid so that no outlier can widen it."""
    points, weights, *_ = sample
    centre, spacing, counts = (
        np.median(points[:: -(-len(points) // 99)]),
        unit / 4,
        np.zeros(CELLS + 2),
    )
    for rows in chunks(len(points)):
        with np.errstate(over="ignore"):
            periods = np.clip((points[rows] - centre) / (spacing * CELLS), -FAR, FAR)
        counts += linear_bins((periods - np.floor(periods)) * CELLS, weights[rows], [CELLS + 2])
    counts[:2] += counts[CELLS:]
    pairs = np.fft.irfft(np.abs(np.fft.rfft(counts[:CELLS])) ** 2)[: CELLS // 2]
    pairs[1:] *= 2
    lags = np.arange(CELLS // 2) * spacing

    def pair_sum(profile: Profile, bandwidth: np.ndarray) -> float:
        near = slice(np.searchsorted(lags, 30 * bandwidth[0]))
        return pairs[near] @ profile([lags[near] / bandwidth])

    return pair_sum
