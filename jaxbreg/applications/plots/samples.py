"""One column of two samples: their histograms, and their fitted difference and ratio."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbreg.applications.plots.axes import PLAIN, label, legend, new_axes, tick_log_scale
from jaxbreg.core.sample import Sample
from jaxbreg.estimators.data import Data, as_samples
from jaxbreg.estimators.density_difference import density_difference
from jaxbreg.estimators.density_ratio import density_ratio
from jaxbreg.estimators.inputs import checked_pair, whole_number
from jaxbreg.estimators.scaling import quantile
from jaxbreg.estimators.tables.encoding import Field

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_BARS = 12


def plot_samples(
    x: Any,
    y: Any,
    column: str | int | None = None,
    *,
    names: tuple[str, str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Both samples' histograms, or for few values their shares, in one column.

    Args:
        column: a table's column name or an array's column number, if there are several.
        names: for the legend.

    >>> jb.plot_samples(x, y).get_ylabel()
    'density'
    """
    shown, ax = _PlottedColumn.of(x, y, column), ax or new_axes()
    handles: list[Any] = []
    for side, heights in enumerate(shown.heights()):
        if shown.levels:
            handles.append(ax.bar(shown.places + 0.4 * side - 0.2, heights, 0.4, color=f"C{side}"))
        else:
            handles.append(ax.stairs(heights, shown.places, fill=True, alpha=0.5, color=f"C{side}"))
    ax.margins(y=0.25)  # room for the legend
    legend(ax, handles, [name + note for name, note in zip(names, shown.notes(), strict=True)])
    return shown.finish(ax, "share" if shown.levels else "density")


def plot_difference(
    x: Any, y: Any, column: str | int | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The fitted p − q in one column, as for `plot_samples`.

    >>> jb.plot_difference(x, y).get_ylabel()
    'difference in density'
    """
    shown, ax = _PlottedColumn.of(x, y, column), ax or new_axes()
    if shown.levels:
        gaps = np.subtract(*shown.heights())
        ax.bar(shown.places, gaps, 0.6, color=np.where(gaps > 0, "C0", "C1"))
    else:
        gaps = density_difference(*shown.present())(shown.grid)
        for sign, colour in (1, "C0"), (-1, "C1"):
            ax.fill_between(
                shown.grid, 0, sign * np.maximum(sign * gaps, 0), color=colour, alpha=0.5, lw=0
            )
        ax.plot(shown.grid, gaps, "k", lw=1)
    ax.axhline(0, color="grey", lw=0.8)
    return shown.finish(ax, f"difference in {'share' if shown.levels else 'density'}")


def plot_ratio(
    x: Any, y: Any, column: str | int | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The fitted p / q in one column, as for `plot_samples`.

    >>> jb.plot_ratio(x, y).get_yscale()
    'log'
    """
    shown, ax = _PlottedColumn.of(x, y, column), ax or new_axes()
    if shown.levels:
        ratio = density_ratio(*as_samples(*shown.samples))
        ax.plot(shown.places, ratio(np.array([*shown.levels.values()])), "ko")
    else:
        ax.plot(shown.grid, density_ratio(*shown.present())(shown.grid), "k")
    ax.axhline(1, color="grey", lw=0.8)
    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set_ylim(min(low, 0.5), max(high, 2))
    tick_log_scale(ax.yaxis)
    return shown.finish(ax, "ratio")


@dataclasses.dataclass(frozen=True)
class _PlottedColumn:
    field: Field
    samples: list[Data]  # the value, and any flag for its being missing
    levels: dict[str, np.ndarray]  # for bars, the label and encoded row of each

    @classmethod
    def of(cls, x: Any, y: Any, column: str | int | None) -> "_PlottedColumn":
        rows = x.given_points if isinstance(x, Sample) else x
        named = column is not None and (isinstance(column, str) or hasattr(rows, "columns"))
        *both, encoding = checked_pair(x, y, [str(column)] if named else None)
        place = 0 if column is None or named else whole_number(column, "column", 0)
        if (column is None and len(encoding.fields) > 1) or not 0 <= place < len(encoding.fields):
            raise ValueError(f"Choose a column to plot, from {[*encoding.places]}.")
        field = encoding.fields[place]
        samples = [sample.columns(encoding.places[field.name]) for sample in both]
        rows, tie = np.unique(np.vstack([s.points for s in samples]), axis=0, return_inverse=True)
        mass = np.bincount(tie.ravel(), np.concatenate([s.weights * s.size for s in samples]))
        words = {field.fill: "(missing)"} | {code: level for level, code in field.codes.items()}
        if field.kind == "text":
            common = rows[np.argsort(-mass.round(6), kind="stable")[:MOST_BARS]]
            return cls(field, samples, {words[row[0]]: row for row in common})
        few = len(rows) <= MOST_BARS
        return cls(field, samples, {_label(row, field): row for row in rows} if few else {})

    def present(self) -> list[Sample]:
        """Without the missing cells, unless a sample has nothing else."""
        kept = []
        for sample in self.samples:
            there = ~_flagged(sample.points)
            values = sample.columns([0])
            kept.append(values.only(there) if there.sum() > 1 else values)
        return as_samples(*kept)

    def notes(self) -> list[str]:
        shares = [sample.weights @ _flagged(sample.points) for sample in self.samples]
        if self.levels or not any(shares):
            return ["", ""]
        what = "missing or words" if self.field.codes else "missing"
        return [f" ({share:.0%} {what})" for share in shares]

    @property
    def places(self) -> np.ndarray:
        """The bars' positions, or the edges of bins that leave out far tails."""
        if self.levels:
            return np.arange(len(self.levels))
        values = np.concatenate([sample.points[:, 0] for sample in self.samples])
        ends = []
        for own, weights, *_ in self.samples:
            low, high, least, most = (
                quantile(own[:, 0], weights, q) for q in (0.1, 0.9, 0.002, 0.998)
            )
            reach = 1.5 * (high - low) or np.inf
            ends += [max(least, low - reach), min(most, high + reach)]
        bins = int(np.clip(round(min(s.size for s in self.samples)) ** 0.5, 10, 60))
        if (values % 1).any():
            return np.linspace(min(ends), max(ends), bins + 1)
        width = np.ceil((np.ptp(ends) + 1) / bins)  # whole numbers need whole bins
        return np.arange(np.floor(min(ends)) - 0.5, max(ends) + width, width)

    @property
    def grid(self) -> np.ndarray:
        return np.linspace(self.places[0], self.places[-1], 400)

    def heights(self) -> list[np.ndarray]:
        if self.levels:
            return [
                np.array([w @ (p == row).all(1) for row in self.levels.values()])
                for p, w, *_ in self.samples
            ]
        edges = self.places
        return [
            np.histogram(p[:, 0], edges, weights=w * ~_flagged(p))[0] / np.diff(edges)
            for p, w, *_ in self.samples
        ]

    def finish(self, ax: "Axes", height: str) -> "Axes":
        ax.set_xlabel(label(self.field.name), **PLAIN)
        ax.set_ylabel(height)
        slanted: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        if self.levels:
            crowded = sum(map(len, self.levels)) > 30
            ax.set_xticks(
                self.places,
                [label(level, 14) for level in self.levels],
                **PLAIN,
                **slanted if crowded else {},
            )
        elif self.field.kind == "date":
            if "density" in height:
                ax.set_yticks([])  # a density per second tells a reader nothing
            ticks = np.linspace(self.places[0], self.places[-1], 4)
            ax.set_xticks(
                ticks, [_label([t], self.field, np.ptp(ticks)) for t in ticks], **PLAIN, **slanted
            )
        return ax


def _flagged(points: np.ndarray) -> np.ndarray:
    """The rows whose value was filled in for a missing cell or a word."""
    return np.any(points[:, 1:], axis=1)


def _label(row: Any, field: Field, span: float = np.inf) -> str:
    if any(row[1:]):
        return next((word for word, code in field.codes.items() if code == row[1]), "(missing)")
    if field.kind != "date":
        is_float32 = row[0] % 1 and float(np.float32(row[0])) == row[0]
        return str(np.float32(row[0])) if is_float32 else f"{row[0]:.12g}"
    text = str(np.datetime64(round(row[0]), "s")).removesuffix("T00:00:00")
    return text[:10] if 4 * 86_400 < span < np.inf else text
