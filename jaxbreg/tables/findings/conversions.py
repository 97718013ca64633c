"""Whether some or all of one table's values are the other's, rescaled or shifted."""

from typing import NamedTuple

import numpy as np

#: Powers of ten, of 1,024 and of time, and inches, feet, miles, pounds, ounces and gallons.
_UNITS = [*10.0 ** np.arange(1, 10), 1024, 1024**2, 7, 12, 24, 52, 60, 365.25, 3600, 86_400]
_UNITS += [2.54, 25.4, 3.28084, 1.609344, 2.204623, 28.34952, 3.785412]
#: A factor and an offset. The last are degrees Celsius and Fahrenheit.
KNOWN = np.array(
    [*((unit**k, 0) for unit in _UNITS for k in (1, -1)), (1.8, 32), (1 / 1.8, -32 / 1.8)]
)
MOST_BINS, ROWS_PER_BIN, CANDIDATES = 128, 30, 400
TAIL = np.geomspace(1e-4, 1e-2, 8)
# Misfits are chi-squared statistics. One may exceed its degrees of freedom by so many standard
# deviations, and by this share of what there was to explain. It must beat each rival by `LEAD`.
DEVIATIONS, UNEXPLAINED, LEAD = 4, 0.03, 8
WHOLE = 0.9
# Two populations often differ by about a factor, and few rows fit almost any. So the factor, up or
# down, must be huge, or a known unit that moves the values apart in total variation. From 800 rows
# a table, the least will do for a whole column, and a large one for a part.
LEAST_FACTOR, LARGE_FACTOR, HUGE_FACTOR = 1.5, 5, 50
APART, FAR_APART, PRECISE = 0.8, 0.97, 1 / 400
HOTTEST = 250  # a median that may be in degrees


class Conversion(NamedTuple):
    """A `share` of the values of table `side` are the other's times `factor`, plus `offset`."""

    side: int
    factor: float
    offset: float
    share: float
    distance: float  # in total variation, between values before and after
    misfit: float


def conversion(values: np.ndarray, shares: np.ndarray, sizes: np.ndarray) -> Conversion | None:
    """A rescaling or a shift that explains the difference, and does so better than all else.

    The distinct values (k,) are in order, and have these shares (2, k) of so many observations.
    """
    with np.errstate(all="ignore"):  # a candidate that overflows just fits badly
        fits = [_Mixtures(values, shares, sizes, side) for side in (1, 0)]
        kinds = [fit.rescaling() for fit in fits], [fit.shift() for fit in fits]
        found, other = sorted((min(own, key=_misfit) for own in kinds), key=_misfit)
        rival = min(other.misfit, *(fit.best_rival() for fit in fits))
        if not (found.misfit <= rival - LEAD and fits[1 - found.side].accepts(found)):
            return None
    if found.share < 1 or found.side == 1:
        return found
    return found._replace(side=1, factor=1 / found.factor, offset=0 - found.offset / found.factor)


def _misfit(found: Conversion) -> float:
    return found.misfit


class _Mixtures:
    """One table's histogram as a mixture of the other's and of a linear map of the other's."""

    def __init__(
        self, values: np.ndarray, shares: np.ndarray, sizes: np.ndarray, side: int
    ) -> None:
        self.values, self.side, self.sizes = values, side, sizes
        self.noise = np.reciprocal(sizes).sum()
        ranks = shares.cumsum(1)
        self.below = np.append(0, ranks[1 - side])
        bins = int(np.clip(4 / self.noise / ROWS_PER_BIN, 8, MOST_BINS))
        tail = TAIL[5 * self.noise < TAIL]
        levels = np.r_[np.arange(1, bins) / bins, tail, 1 - tail]
        cuts = np.asarray(ranks.mean(0).searchsorted(levels))
        last = np.unique(np.r_[cuts, cuts[shares.mean(0)[cuts] > 1 / bins] - 1])
        last = last[(last >= 0) & (last < len(values) - 1)]
        step = np.diff(values).mean()
        # Halfway between values, so that mapped values are rounded as the table's were.
        ends = values[[0, -1]] + (values[[0, -1]] - values[[1, -2]]).clip(-step, step)
        self.edges = np.r_[ends[0], values[last] / 2 + values[last + 1] / 2, ends[1]]
        self.source, self.target = (
            np.pad(np.add.reduceat(shares[k], np.append(0, last + 1)), 1) for k in (1 - side, side)
        )
        self.before = self._misfits(self.source)
        levels = np.r_[(np.arange(CANDIDATES) + 0.5) / CANDIDATES, tail, 1 - tail]
        self.quantiles = np.unique(values[np.searchsorted(ranks[side], levels)])
        self.median = values[np.searchsorted(ranks[1 - side], 0.5)]
        self.mode = values[shares[1 - side].argmax()]
        nonzero = (shares[1 - side] * (values != 0)).cumsum()
        self.typical = values[np.searchsorted(nonzero, np.array([0.3, 0.7]) * nonzero[-1])]

    def rescaling(self) -> Conversion:
        """The best known conversion or, if it fits clearly better, the best other factor."""
        ratios = np.ravel(self.quantiles[:, None] / self.typical)
        free = np.unique([float(f"{ratio:.3g}") for ratio in ratios if 0 < ratio < np.inf])
        factors, offsets = np.r_[KNOWN, np.c_[free, 0 * free]].T
        misfits, shares, distances = self._fit(factors, offsets)
        is_free = np.arange(len(factors)) >= len(KNOWN)
        ratios = np.maximum(factors, 1 / factors)
        is_apart = distances > (APART if self.noise < PRECISE else FAR_APART)
        is_clear = (ratios >= HUGE_FACTOR) | (is_apart & ~is_free)
        if self.noise < PRECISE:
            is_clear |= ratios >= np.where(shares < 1, LARGE_FACTOR, LEAST_FACTOR)
        is_clear &= (offsets == 0) | (abs(self.median) < HOTTEST)
        misfits[~is_clear] = np.inf
        k = np.argmin(misfits + is_free * (LEAD + UNEXPLAINED / 4 * self.before))
        found = factors, offsets, shares, distances, misfits
        return Conversion(self.side, *(float(own[k]) for own in found))

    def shift(self) -> Conversion:
        offsets = np.ravel(self.quantiles[:, None] - [self.median, self.mode])
        misfits, shares, distances = self._fit(np.ones_like(offsets), offsets)
        k = np.argmin(np.nan_to_num(misfits, nan=np.inf))
        found = offsets, shares, distances, misfits
        return Conversion(self.side, 1.0, *(float(own[k]) for own in found))

    def best_rival(self) -> float:
        """The least misfit of a stretch about the median, a point mass, or more of some range."""
        stretches = np.geomspace(1 / LARGE_FACTOR, LARGE_FACTOR, 40)
        stretched = self._fit(stretches, self.median * (1 - stretches))
        bins = np.arange(len(self.source))
        first, last = np.array(np.triu_indices(len(bins) // 4 + 2, 1))[..., None] * 4
        ranges = self.source * ((first <= bins) & (bins < last))
        ranges = ranges[ranges.any(1) & (ranges.sum(1) < 0.5)]
        parts = np.r_[np.eye(len(bins)), ranges / ranges.sum(1, keepdims=True)]
        return min(misfits.min() for misfits, *_ in (stretched, self._mixed(parts)))

    def accepts(self, found: Conversion) -> bool:
        """Whether it fits to within noise, in all bins and in those that the mapped part fills."""
        part = found.share * self._mapped(np.r_[found.factor], np.r_[found.offset])[0]
        rest = (1 - found.share) * self.source
        errors = 4 * np.square(np.sqrt(self.target) - np.sqrt(part + rest))
        own_noise = 1 / self.sizes[self.side] + found.share / self.sizes[1 - self.side]
        return all(
            own.sum() <= len(own) + DEVIATIONS * np.sqrt(2 * len(own)) + UNEXPLAINED * self.before
            for own in (errors / self.noise, errors[part > rest] / own_noise)
        )

    def _fit(self, factors: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        return self._mixed(self._mapped(factors, offsets))

    def _mapped(self, factors: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        sources = (self.edges - offsets[:, None]) / factors[:, None]
        below = self.below[np.searchsorted(self.values, sources)]
        return np.diff(below, prepend=0, append=1).clip(0)

    def _mixed(self, parts: np.ndarray) -> tuple[np.ndarray, ...]:
        """For the source's best mixture with each part: misfit, share and the two's distance."""
        moves = parts - self.source
        weighted = moves / (self.source + self.target + self.noise)
        shares = weighted @ (self.target - self.source) / ((weighted * moves).sum(1) + 1e-300)
        shares = shares.clip(0, 1)
        shares[shares >= WHOLE] = 1
        return (
            self._misfits(self.source + shares[:, None] * moves),
            shares,
            np.abs(moves).sum(1) / 2,
        )

    def _misfits(self, fitted: np.ndarray) -> np.ndarray:
        return 4 * np.square(np.sqrt(self.target) - np.sqrt(fitted.clip(0))).sum(-1) / self.noise
