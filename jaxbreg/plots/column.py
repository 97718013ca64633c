"""One column of two samples, divided into what gets a pair of bars and what gets a histogram."""

import dataclasses
from typing import Any

import numpy as np

from jaxbreg.core.sample import Sample
from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.inputs import checked_pair, whole_number
from jaxbreg.data.rows import Data
from jaxbreg.plots.bins import REACH, HistogramBins
from jaxbreg.plots.heaps import Lattice, heaps_of

MOST_BARS, MOST_POINT_MASSES, MOST_WORDS = 12, 3, 2
#: The share of a sample that earns bars of its own beyond the other values, and among them.
OUTER_SHARE, INNER_SHARE = 0.01, 0.2
SPIKE = 3  # how many times its neighbours' share a point mass has


@dataclasses.dataclass(frozen=True)
class PlottedColumn:
    field: Field
    samples: list[Data]  # the value, and any flag for a missing cell or a word
    rows: np.ndarray  # the distinct ones, ascending
    shares: np.ndarray  # (2, rows)
    bars: list[tuple[str, np.ndarray]]  # a name, and which of `rows` it stands for
    bins: HistogramBins | None = None
    binned: Any = None  # which of `rows` are in the histogram, or in a thin tail beyond it
    heaps: Lattice | None = None  # to which those are rounded

    @classmethod
    def of(cls, x: Any, y: Any, column: str | int | None) -> "PlottedColumn":
        field, samples = _chosen(x, y, column)
        rows, tie = np.unique(np.vstack([s.points for s in samples]), axis=0, return_inverse=True)
        ties = np.split(tie.ravel(), [len(samples[0].points)])
        shares = np.array(
            [np.bincount(own, s.weights, len(rows)) for own, s in zip(ties, samples, strict=True)]
        )

        def bars(places: Any) -> list[tuple[str, np.ndarray]]:
            return [(_name(rows[i], field), np.arange(len(rows)) == i) for i in places]

        commonest = np.argsort(-shares.max(0).round(9), kind="stable")
        if field.kind == "text" or len(rows) <= MOST_BARS:
            places = commonest[:MOST_BARS] if field.kind == "text" else _numbers_first(rows)
            return cls(field, samples, rows, shares, bars(places))

        binned = rows[:, 1:].sum(1) == 0
        words = commonest[~binned[commonest]]
        if binned.sum() <= MOST_POINT_MASSES + 1:
            places = np.r_[np.flatnonzero(binned), words][:MOST_BARS]
            return cls(field, samples, rows, shares, bars(places))
        apart = bars(words[:MOST_WORDS])
        if len(words) > MOST_WORDS:
            apart.append(("(other)", np.isin(np.arange(len(rows)), words[MOST_WORDS:])))
        sizes = np.array([[sample.size] for sample in samples])
        heaps = heaps_of(rows[binned, 0], shares[:, binned], sizes)
        masses: list[int] = []
        for _ in range(MOST_POINT_MASSES):
            place = _point_mass(rows[binned, 0], shares[:, binned], sizes, heaps)
            if not len(found := np.flatnonzero(binned)[place]):
                break
            masses, binned[found] = sorted([*masses, *found]), False
            heaps = heaps_of(rows[binned, 0], shares[:, binned], sizes)  # it may have hidden them

        kept = zip(samples, (binned[own] for own in ties), strict=True)
        parts = [sample.columns([0]).only(own) for sample, own in kept if own.any()]
        if heaps:
            parts = [part._replace(points=heaps.rounded(part.points)) for part in parts]
        bins, tails = (
            HistogramBins.of(parts, may_bend=field.kind != "date"),
            list[tuple[str, np.ndarray]](),
        )
        shown = np.flatnonzero(
            binned & (rows[:, 0] >= bins.edges[0]) & (rows[:, 0] <= bins.edges[-1])
        )
        for sign, side, end in ("<", np.less, shown[0]), (">", np.greater, shown[-1]):
            tail = binned & side(rows[:, 0], rows[end, 0])
            if _is_common(shares[:, tail].sum(1, keepdims=True), sizes).any():
                name = f"{sign}{_end(rows[end, 0], np.ptp(rows[shown, 0]), field)}"
                tails += bars(np.flatnonzero(tail)) if tail.sum() == 1 else [(name, tail)]
                binned &= ~tail
        return cls(field, samples, rows, shares, bars(masses) + tails + apart, bins, binned, heaps)

    @property
    def bar_shares(self) -> np.ndarray:
        """Shape (2, bars)."""
        return np.transpose([self.shares[:, own].sum(1) for _, own in self.bars])

    def densities(self, bins: HistogramBins) -> list[np.ndarray]:
        """Per unit of the scale, so that the area drawn over a bin is its share of the sample."""
        values, shares = self.rows[self.binned, 0], self.shares[:, self.binned]
        return [np.histogram(values, bins.edges, weights=own)[0] / bins.widths for own in shares]

    def is_binned(self, sample: Data) -> np.ndarray:
        plain = ~sample.points[:, 1:].any(1)
        return plain & np.isin(sample.points[:, 0], self.rows[self.binned, 0])

    def rounded(self, sample: Data) -> Data:
        """With the histogram's values moved to their heaps, as it shows them."""
        if not self.heaps:
            return sample
        points, own = sample.points.copy(), self.is_binned(sample)
        points[own, 0] = self.heaps.rounded(points[own, 0])
        return sample._replace(points=points)

    @property
    def note(self) -> str:
        """What the bars leave out."""
        if self.bins or len(self.bars) == len(self.rows):
            return ""
        share = self.bar_shares.sum(1).mean()
        return f"{len(self.bars)} of {len(self.rows):,} values, {100 * share:.3g}% of rows"


def _chosen(x: Any, y: Any, column: str | int | None) -> tuple[Field, list[Data]]:
    rows = x.given_points if isinstance(x, Sample) else x
    named = column is not None and (isinstance(column, str) or hasattr(rows, "columns"))
    *both, encoding = checked_pair(x, y, [str(column)] if named else None)
    place = 0 if column is None or named else whole_number(column, "column", 0)
    if (column is None and len(encoding.fields) > 1) or not 0 <= place < len(encoding.fields):
        raise ValueError(f"Choose a column to plot, from {[*encoding.places]}.")
    field = encoding.fields[place]
    samples = [sample.columns(encoding.places[field.name]) for sample in both]
    if field.origin:
        name = f"{field.name} − {field.with_origin(0)}" + (", in seconds" if field.is_time else "")
        field = dataclasses.replace(field, name=name, kind="number")
    return field, samples


def _numbers_first(rows: np.ndarray) -> np.ndarray:
    return np.argsort(rows[:, 1:].sum(1), kind="stable")


def _is_common(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return ((shares >= OUTER_SHARE) & (shares * sizes > 2.5)).any(0)


def _point_mass(
    values: np.ndarray, shares: np.ndarray, sizes: np.ndarray, heaps: Lattice | None
) -> np.ndarray:
    """The place of the commonest value, if any, that would dwarf a histogram or stretch it."""
    common, share = _is_common(shares, sizes), shares.max(0)
    beside = np.pad(share, 1)
    spike = share > SPIKE * np.maximum(beside[:-2], beside[2:])
    low, high = np.quantile(values, [0.25, 0.75])
    far = np.abs(values - (low + high) / 2) > 4 * REACH * (high - low)
    outer = np.logical_and.accumulate(common) | np.logical_and.accumulate(common[::-1])[::-1]
    is_end = np.isin(values, values[[0, -1]])
    if heaps:  # they are the histogram's body, unless one at an end dwarfs the rest
        spike &= ~heaps.holds(values) | is_end & (share > SPIKE * share[1:-1].max())
    found = common & spike & (is_end | (share >= INNER_SHARE)) | outer & far
    return np.argsort(-share * found)[: int(found.any())]


def _name(row: np.ndarray, field: Field) -> str:
    if field.kind == "text" or row[1:].any():
        return next((word for word, code in field.codes.items() if code == row[-1]), "(missing)")
    if field.kind == "date":
        return str(np.datetime64(round(row[0]), "s")).removesuffix("T00:00:00").replace("T", " ")
    is_float32 = row[0] % 1 and float(np.float32(row[0])) == row[0]
    return str(np.float32(row[0])) if is_float32 else f"{row[0]:.12g}"


def _end(value: float, span: float, field: Field) -> str:
    """An end of the histogram, to about a hundredth of its span or of itself."""
    if field.kind == "date":
        return _name(np.array([value]), field)[: 10 if span > 100 * 86_400 else None]
    digits = 2 - int(np.floor(np.log10(min(span, abs(value)) or 1)))
    return f"{round(value, digits):.12g}"
