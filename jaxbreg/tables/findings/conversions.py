"""Whether some or all of one table's values are the other's, rescaled or shifted.

One histogram is fitted as a mixture of the other and of a linear map of the other. A misfit is the
Freeman–Tukey χ² statistic of such a fit.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

#: Powers of ten, of 1,024 and of time, and inches, feet, miles, pounds, ounces and gallons.
_UNITS = [*10.0 ** np.arange(1, 10), 1024, 1024**2, 7, 12, 24, 52, 60, 365.25, 3600, 86_400]
_UNITS += [2.54, 25.4, 3.28084, 1.609344, 2.204623, 28.34952, 3.785412]
#: Each row is a factor and an offset. The last two convert degrees Celsius and Fahrenheit.
KNOWN_CONVERSIONS = np.array(
    [*((unit**k, 0) for unit in _UNITS for k in (1, -1)), (1.8, 32), (1 / 1.8, -32 / 1.8)]
)
HOTTEST = 250  # A column with a larger median is unlikely to be in degrees.
MOST_BINS, ROWS_PER_BIN = 128, 30  # The χ² approximation needs well-filled bins.
GUESSED_RANKS = np.arange(1, 400) / 400  # A fitted factor is as fine as these quantiles are.
TAIL_RANKS = np.geomspace(1e-4, 1e-2, 8)  # A few converted values show only in the far tails.
# A misfit may exceed its degrees of freedom by so many standard deviations and, since no model of
# a long table is exact, by this share of the misfit of no change.
MISFIT_DEVIATIONS, UNEXPLAINED = 4, 0.03
MISFIT_LEAD = 8  # A conversion must beat each rival by this, which is a likelihood ratio of 55.
WHOLE_COLUMN = 0.9  # A larger fitted share is taken to be all the values, less noise.
# Two populations often differ by about a factor, and few rows fit almost any. So a factor, up or
# down, must be huge, or a known unit that moves the values far apart in total variation. A part of
# a short column must always move far apart, and the least factor will do for all of a long one.
LEAST_FACTOR, HUGE_FACTOR, FAR_APART, MANY_ROWS = 1.5, 50, 0.97, 800
MEDIAN_ERROR = 0.25  # A whole column's factor must be this close to that of its median size.


class Conversion(NamedTuple):
    """A `share` of the values of table `side` are the other's times `factor`, plus `offset`."""

    misfit: float
    side: int
    factor: float
    offset: float
    share: float
    distance: float  # This is the total variation between the values before and after.


def conversion(values: np.ndarray, shares: np.ndarray, sizes: np.ndarray) -> Conversion | None:
    """A rescaling or a shift that explains the difference, and does so better than all else.

    The distinct values (k,) are in order, and have these shares (2, k) of so many observations.
    """
    with np.errstate(all="ignore"):  # A candidate that overflows just fits badly.
        (of_y, rival), (of_x, other) = (_fits(values, shares, sizes, side) for side in (1, 0))
    best = min(of_y + of_x, default=None)
    if not best or best.misfit > min(rival, other) - MISFIT_LEAD:
        return None
    if best.share < 1 or best.side == 1:
        return best
    # A whole column is always described as y in terms of x.
    return best._replace(side=1, factor=1 / best.factor, offset=0 - best.offset / best.factor)


def _fits(
    values: np.ndarray, shares: np.ndarray, sizes: np.ndarray, side: int
) -> tuple[list[Conversion], float]:
    """The best map onto table `side`, if it fits to within noise, and the misfit of its rivals."""
    noise, ranks = np.reciprocal(sizes).sum(), shares.cumsum(1)
    tail = TAIL_RANKS[5 * noise < TAIL_RANKS]
    edges = _edges(values, shares.mean(0), tail, noise)

    def mapped(factors: ArrayLike, offsets: ArrayLike, table: int = 1 - side) -> np.ndarray:
        places = np.searchsorted(values, (edges - np.c_[offsets]) / np.c_[factors])
        return np.diff(np.append(0, ranks[table])[places], prepend=0, append=1).clip(0)

    def fit(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each one's best share beside the source, and each bin's error in that mixture."""
        moves = histograms - source
        weighted = moves / (source + target + noise)
        parts = weighted @ (target - source) / ((weighted * moves).sum(1) + 1e-300)
        parts = np.where(parts >= WHOLE_COLUMN, 1, parts.clip(0))
        fitted = (source + parts[:, None] * moves).clip(0)
        return parts, 4 * np.square(np.sqrt(target) - np.sqrt(fitted))

    # No factor changes a zero, so the typical sizes are among the other values.
    order = np.argsort(np.abs(values))
    below = (shares * (values != 0))[:, order].cumsum(1)
    typical = np.abs(values[order[[row.searchsorted(row[-1] / 2) for row in below]]])
    median, mode = values[ranks[1 - side].searchsorted(0.5)], values[shares[1 - side].argmax()]
    # Each quantile is a guess at where the other table's typical value has gone.
    guesses = values[ranks[side].searchsorted(np.r_[GUESSED_RANKS, tail, 1 - tail])]
    ratios = {float(f"{ratio:.3g}") for ratio in np.abs(guesses) / typical[1 - side]}
    maps = [*KNOWN_CONVERSIONS, *((ratio, 0) for ratio in sorted(ratios) if 0 < ratio < np.inf)]
    maps += [(1, offset) for offset in np.unique(guesses - np.c_[[median, mode]])]
    (factors, offsets), (source,), (target,) = np.transpose(maps), mapped(1, 0), mapped(1, 0, side)
    parts, errors = fit(histograms := mapped(factors, offsets))
    misfits, distances = errors.sum(1) / noise, np.abs(histograms - source).sum(1) / 2
    allowance = UNEXPLAINED * fit(source[None])[1].sum() / noise

    is_known, is_long = np.arange(len(maps)) < len(KNOWN_CONVERSIONS), noise < 2 / MANY_ROWS
    multiples, is_unit = np.maximum(factors, 1 / factors), is_known & (distances > FAR_APART)
    is_credible = np.where(
        parts < 1,
        (is_unit | (multiples >= HUGE_FACTOR)) & (is_long | (distances > FAR_APART)),
        (is_unit | (multiples >= (LEAST_FACTOR if is_long else HUGE_FACTOR)))
        & ((offsets != 0) | (abs(typical[side] / typical[1 - side] / factors - 1) < MEDIAN_ERROR)),
    ) & ((offsets == 0) | (abs(median) < HOTTEST))
    scores = np.where(is_credible, misfits + ~is_known * (MISFIT_LEAD + allowance / 4), np.inf)
    k, shift = np.argmin(scores), np.argmin(np.where(factors == 1, np.nan_to_num(misfits), np.inf))
    k = k if is_credible[k] and misfits[k] < misfits[shift] - MISFIT_LEAD else shift

    # The rivals are a stretch about the median, a point mass, and more of some range.
    stretches, bins = np.geomspace(0.2, 5, 40), np.arange(len(source))
    first, stop = np.triu_indices(len(bins) // 4 + 2, 1)
    ranges = source * ((first[:, None] <= bins // 4) & (bins // 4 < stop[:, None]))
    ranges = ranges[ranges.any(1) & (ranges.sum(1) < 0.5)]
    rivals = [mapped(stretches, median * (1 - stretches)), np.eye(len(bins))]
    rival = fit(np.vstack([*rivals, ranges / ranges.sum(1, keepdims=True)]))[1].sum(1).min() / noise

    # It must fit in all the bins, and in those that the mapped part fills.
    if factors[k] != 1 and not (is_known[k] or multiples[k] >= HUGE_FACTOR):
        allowance = 0  # Only an exact fit tells such a factor from a difference of populations.
    is_filled = parts[k] * histograms[k] > (1 - parts[k]) * source
    part_noise = 1 / sizes[side] + parts[k] / sizes[1 - side]
    for terms in errors[k] / noise, errors[k, is_filled] / part_noise:
        if not terms.sum() <= len(terms) + MISFIT_DEVIATIONS * np.sqrt(2 * len(terms)) + allowance:
            return [], rival
    return [Conversion(misfits[k], side, *np.r_[maps[k], parts[k], distances[k]].tolist())], rival


def _edges(values: np.ndarray, shares: np.ndarray, tail: np.ndarray, noise: float) -> np.ndarray:
    """The edges of bins with equal shares, and of narrower ones at these ranks in each tail."""
    bins = int(np.clip(4 / noise / ROWS_PER_BIN, 8, MOST_BINS))
    cuts = np.searchsorted(shares.cumsum(), [*np.arange(1, bins) / bins, *tail, *1 - tail])
    # These are the last values of the bins. A value that fills a bin gets one to itself.
    last = np.unique(np.r_[cuts, cuts[shares[cuts] > 1 / bins] - 1])
    last = last[(last >= 0) & (last < len(values) - 1)]
    # Edges lie halfway between values, so that mapped values are rounded as the table's were.
    step = np.diff(values).mean()
    ends = values[[0, -1]] + (values[[0, -1]] - values[[1, -2]]).clip(-step, step)
    return np.r_[ends[0], values[last] / 2 + values[last + 1] / 2, ends[1]]
