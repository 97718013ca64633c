"""One column of two samples, divided into bars and bins for the plots and the report."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.ranks import quantiles
from jaxbreg.data.rows import Data

MOST_BARS, MOST_POINT_MASSES, MOST_WORDS = 12, 3, 2
FEWEST_BINS, MOST_BINS = 10, 60
CROWDED = 0.15  # A scale is crowded if one bin of 30, with the rows off the axis, holds this share.
GAIN = 1.4  # A log or asinh scale must lower that share by this factor.
TAIL, REACH = 0.002, 1.5  # The axis ends at this quantile, or so many interdecile ranges out.
BAR_SHARE = 0.01  # A point mass or a far tail needs this share of a sample, and three rows.

Bar = tuple[str, np.ndarray]  # a name, and a mask of the distinct rows that the bar stands for


class HistogramBins(NamedTuple):
    """Edges that are evenly spaced on one of matplotlib's scales, as far as rounding allows.

    A unit of "log", or of "asinh" far from 0, is a factor of 10.
    """

    scale: str = "linear"
    linear_width: float = 1.0  # "asinh" is nearly linear up to this size.
    step: float = 0  # The values are rounded to this, unless it is 0.
    edges: np.ndarray = np.empty(0)

    @classmethod
    def of(cls, samples: Sequence[Data], may_bend: bool) -> "HistogramBins":
        """The samples have one column, with two values or more between them."""
        values = np.concatenate([sample.points[:, 0] for sample in samples])
        bins = cls(step=_step(np.unique(values)))

        def crowding(bins: HistogramBins, count: int = MOST_BINS // 2) -> np.ndarray:
            edges = bins._edges(samples, count)
            shares = [np.histogram(s.points[:, 0], edges, weights=s.weights)[0] for s in samples]
            return np.max(shares, 1) + 1 - np.sum(shares, 1)

        if may_bend and (linear := crowding(bins).mean()) > CROWDED:
            bent = [bins._replace(scale="log")]
            if values.min() <= bins.step / 2:
                widths = np.quantile(np.abs(values[values != 0]), [0.05, 0.2, 0.5])
                bent = [cls("asinh", width, bins.step) for width in widths]
            best = min(bent, key=lambda bins: crowding(bins).mean())
            bins = best if GAIN * crowding(best).mean() < linear else bins
        count = int(np.clip(min(s.size for s in samples) ** 0.5, FEWEST_BINS, MOST_BINS))
        while count < MOST_BINS and crowding(bins, count).max() > 2 * CROWDED:
            count = min(count * 3 // 2, MOST_BINS)  # One sample may be much the narrower.
        return bins._replace(edges=bins._edges(samples, count))

    def places(self, values: np.ndarray) -> np.ndarray:
        """Where values lie on the scale."""
        if self.scale == "asinh":
            return np.arcsinh(values / self.linear_width) / np.log(10)
        return np.log10(values) if self.scale == "log" else values

    def along(self, shares: np.ndarray) -> np.ndarray:
        """The values that lie at these shares of the way from the first edge to the last."""
        low, high = self.places(self.edges[[0, -1]])
        places = low + shares * (high - low)
        if self.scale == "asinh":
            return self.linear_width * np.sinh(places * np.log(10))
        return 10.0**places if self.scale == "log" else places

    @property
    def widths(self) -> np.ndarray:
        return np.diff(self.places(self.edges))

    def _edges(self, samples: Sequence[Data], count: int) -> np.ndarray:
        """Edges without far tails. A bin holds whole steps, or the heights would alternate."""
        ends, step = [], self.step
        for sample in samples:
            places = self.places(sample.points[:, 0])
            least, low, high, most = quantiles(places, sample.weights, TAIL, 0.1, 0.9, 1 - TAIL)
            reach = REACH * (high - low) or np.inf
            ends += [max(least, low - reach), min(most, high + reach)]
        values = np.concatenate([sample.points[:, 0] for sample in samples])
        inside = values[(self.places(values) >= min(ends)) & (self.places(values) <= max(ends))]
        inside = inside if len(inside) and np.ptp(inside) else values
        first, last = inside.min() - step / 2, inside.max() + step / 2
        if step and self.scale == "linear":
            width = step * np.ceil(round((last - first) / step) / count)
            return first + width * np.arange(np.ceil((last - first) / width - 1e-6) + 1)
        inner = self._replace(edges=np.r_[first, last]).along(np.arange(1, count) / count)
        edges = np.r_[first, inner, last]
        return np.unique(first + step * np.round((edges - first) / step) if step else edges)


class PlottedColumn:
    """A field of two samples, which have only its encoded columns.

    Attributes:
        samples: those given, with heaped values rounded to their heaps.
        rows: the distinct ones, ascending. Each is a value, and any flag for a word or a gap.
        shares: those of the rows in each sample, shape (2, rows).
        bars, bins: for categories, point masses, far tails and words, and for the other numbers.
        binned: a mask of the rows in the histogram, or in a thin tail beyond it.
    """

    def __init__(self, field: Field, samples: list[Data]) -> None:
        if field.origin:
            name = f"{field.name} − {field.exact(0)}" + (", in seconds" if field.is_time else "")
            field = Field(name, "number", field.fill, field.flagged, codes=field.codes)
        self.field, self.samples = field, list(samples)
        self.bins: HistogramBins | None = None
        points = np.vstack([sample.points for sample in samples])
        # Complex numbers sort as pairs do, and far faster than the rows of an array.
        _, first, place = np.unique(points @ [1, 1j][: points.shape[1]], True, True)
        self.rows, self.of_row = points[first], np.split(place, [len(samples[0].points)])
        weighted = zip(self.of_row, samples, strict=True)
        self.shares = np.array([np.bincount(at, s.weights, len(first)) for at, s in weighted])
        self.binned = self.rows[:, 1:].sum(1) == 0
        commonest = np.argsort(-self.shares.max(0).round(9), kind="stable")
        if field.kind == "text":
            self.bars = self.bars_of(commonest[:MOST_BARS])
        elif len(self.rows) <= MOST_BARS or self.binned.sum() <= MOST_POINT_MASSES + 1:
            words = commonest[~self.binned[commonest]]
            self.bars = self.bars_of([*np.flatnonzero(self.binned), *words][:MOST_BARS])
        else:
            self._bin()

    def bars_of(self, places: Iterable[int]) -> list[Bar]:
        every = np.arange(len(self.rows))
        return [(self.field.cell(self.rows[place]), every == place) for place in places]

    @property
    def bar_shares(self) -> np.ndarray:
        """Each sample's share in each bar, of shape (2, bars)."""
        return np.transpose([self.shares[:, rows].sum(1) for _, rows in self.bars])

    def bin_shares(self, bins: HistogramBins) -> np.ndarray:
        """Each sample's share in each bin, of shape (2, bins)."""
        values, shares = self.rows[self.binned, 0], self.shares[:, self.binned]
        return np.array([np.histogram(values, bins.edges, weights=side)[0] for side in shares])

    def part(self, side: int) -> Data | None:
        """The histogram's rows of one sample."""
        rows = self.binned[self.of_row[side]]
        return self.samples[side].columns([0]).only(rows) if rows.any() else None

    @property
    def note(self) -> str:
        """What the bars leave out."""
        if self.bins or len(self.bars) == len(self.rows):
            return ""
        share = self.bar_shares.sum(1).mean()
        return f"{len(self.bars)} of {len(self.rows):,} values, {100 * share:.3g}% of rows"

    def _bin(self) -> None:
        sizes = np.array([[sample.size] for sample in self.samples])
        least = np.maximum(BAR_SHARE, 2.5 / sizes)
        masses = _point_masses(self.rows[self.binned, 0], self.shares[:, self.binned], least)
        self.binned &= ~np.isin(self.rows[:, 0], masses)
        if heaps := _heaps(self.rows[self.binned, 0], (self.shares * sizes)[:, self.binned]):
            (origin, step), rows = heaps, self.rows.copy()
            places = np.floor((rows[self.binned, 0] - origin) / step + 0.5)
            rows[self.binned, 0] = origin + step * places
            self.samples = [self.samples[k]._replace(points=rows[self.of_row[k]]) for k in (0, 1)]
        parts = [part for side in (0, 1) if (part := self.part(side))]
        self.bins = bins = HistogramBins.of(parts, may_bend=self.field.kind != "date")

        values, is_word = self.rows[:, 0], self.rows[:, 1:].any(1)
        self.bars = self.bars_of(np.flatnonzero(~self.binned & ~is_word))
        for sign, side, end in ("≤", np.less, bins.edges[0]), (">", np.greater, bins.edges[-1]):
            tail = self.binned & side(values, end)
            if (self.shares[:, tail].sum(1, keepdims=True) >= least).any():
                # The label is a round number that lies between the tail and the histogram.
                place = np.count_nonzero(tail if sign == "≤" else self.binned & ~tail)
                between = values[self.binned][place - 1 : place + 1]
                cut = self.field.roundest(*between.clip(*bins.along(np.array([-0.1, 1.1]))))
                self.bars.append((sign + self.field.label(cut), tail))
                self.binned &= ~tail
        words = sorted(
            np.flatnonzero(is_word).tolist(), key=lambda place: -self.shares[:, place].max()
        )
        self.bars += self.bars_of(words[:MOST_WORDS])
        if len(words) > MOST_WORDS:
            self.bars.append(("(other)", np.isin(np.arange(len(values)), words[MOST_WORDS:])))


def _step(values: np.ndarray) -> float:
    """The spacing of a lattice that holds all the sorted values, or 0."""
    gaps = np.diff(values)
    multiples = gaps / gaps.min()
    if multiples.max() < 1e9 and np.abs(multiples - multiples.round()).max() < 0.01:
        return float(np.ptp(values) / multiples.round().sum())
    return float(not (values % 1).any() and np.abs(values).max() < 1e12)


def _point_masses(values: np.ndarray, shares: np.ndarray, least: np.ndarray) -> list[float]:
    """The few values that have three times the share of all others, or lie far from them."""
    share, is_common = shares.max(0), (shares >= least).any(0)
    top = np.argsort(-share, kind="stable")[: MOST_POINT_MASSES + 1]
    drops = np.flatnonzero(share[top[:-1]] > 3 * share[top[1:]])
    low, high = np.quantile(values, [0.25, 0.75])
    is_mass = np.abs(values - (low + high) / 2) > 4 * REACH * (high - low)
    is_mass[top[: drops.max(initial=-1) + 1]] = True
    masses = sorted(np.flatnonzero(is_mass & is_common), key=lambda place: -share[place])
    return values[masses[:MOST_POINT_MASSES]].tolist()


def _heaps(values: np.ndarray, counts: np.ndarray) -> tuple[float, float] | None:
    """The origin and step of the coarsest heaps, such as whole numbers among tenths.

    A heap has twice the rows of any other value that rounds to it. There must be three side by
    side, a fifth of a sample must be on heaps, and most rows must round to them.
    """
    count = counts.max(0)
    commonest = values[np.argsort(-count, kind="stable")[: min(6, np.count_nonzero(count > 2.5))]]
    for a, b in sorted(itertools.combinations(commonest, 2), key=np.ptp, reverse=True):
        places = (values - a) / abs(b - a)
        on = np.abs(places - places.round()) < 1e-3
        _, starts, cell = np.unique(np.floor(places + 0.5), return_index=True, return_inverse=True)
        heaps = on & (count > np.maximum(2 * np.maximum.reduceat(count * ~on, starts), 2.5)[cell])
        if (
            np.count_nonzero(np.diff(places[heaps].round()) == 1) >= 2
            and (5 * counts @ heaps > counts.sum(1)).any()
            and counts[:, np.isin(cell, cell[heaps])].sum() > 0.75 * counts.sum()
        ):
            return None if on.all() else (a, abs(b - a))
    return None
