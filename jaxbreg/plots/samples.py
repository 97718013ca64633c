"""One column of two samples: their histograms, and their fitted difference and ratio."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbreg.data.rows import as_samples
from jaxbreg.estimators.density.kde import kde
from jaxbreg.estimators.density_difference import density_difference
from jaxbreg.estimators.density_ratio import density_ratio
from jaxbreg.plots.axes import (
    MARGIN,
    legend,
    name_ticks,
    new_axes,
    tick_numbers,
    write,
)
from jaxbreg.plots.bins import HistogramBins
from jaxbreg.plots.column import PlottedColumn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Beside a histogram, the share of the axes' width for each pair of bars, and for the gap between.
BAR, GAP = 0.075, 0.05
LEAST_SHARE = 0.05  # that their axis reaches, so that a small share looks small
LEAST_RATIOS = 0.55, 1.8  # that the ratio's axis reaches, for the same reason
BLUR = 0.4  # in bins, of the values from which a difference is fitted


def plot_samples(
    x: Any,
    y: Any,
    column: str | int | None = None,
    *,
    names: tuple[str, str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Both samples' histograms, or for few values their shares, in one column.

    Skewed amounts get a log scale, or an asinh scale if some are 0 or less. Missing cells, point
    masses and far tails get bars of their shares, at the right.

    Args:
        column: a table's column name or an array's column number, if there are several.
        names: for the legend.

    >>> jb.plot_samples(x, y).get_ylabel()
    'density'
    """
    shown, ax = PlottedColumn.of(x, y, column), ax or new_axes()
    panel, handles = _panel(shown, ax), list[Any]()
    if panel:
        for side, shares in enumerate(shown.bar_shares):
            places = np.arange(len(shares)) + 0.4 * side - 0.2
            alpha = 0.5 if shown.bins else 1
            handles.append(panel.bar(places, shares, 0.4, color=f"C{side}", alpha=alpha))
    if bins := shown.bins:
        handles = [
            ax.stairs(heights, bins.edges, fill=True, alpha=0.5, color=f"C{side}")
            for side, heights in enumerate(shown.densities(bins))
        ]
        if panel:
            panel.set_ylim(0, max(panel.get_ylim()[1], LEAST_SHARE))
    ax.margins(y=0.25)  # room for the legend
    legend(ax, handles, names, share=_histogram_share(shown))
    return _finish(shown, ax, panel, "{}")


def plot_difference(
    x: Any,
    y: Any,
    column: str | int | None = None,
    *,
    names: tuple[str, str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """The fitted p − q in one column, on the scale of `plot_samples` and with its arguments.

    >>> jb.plot_difference(x, y).get_ylabel().splitlines()
    ['difference in density', 'x − y']
    """
    shown, ax = PlottedColumn.of(x, y, column), ax or new_axes()
    from matplotlib.patches import Patch

    alpha = 0.5 if shown.bins else 1
    if panel := _panel(shown, ax):
        gaps = np.subtract(*shown.bar_shares)
        panel.bar(range(len(gaps)), gaps, 0.6, color=np.where(gaps > 0, "C0", "C1"), alpha=alpha)
    if bins := shown.bins:
        grid, gaps = bins.grid, _difference(shown, bins)
        for sign, colour in (1, "C0"), (-1, "C1"):
            ax.fill_between(
                grid, 0, sign * np.maximum(sign * gaps, 0), color=colour, alpha=alpha, lw=0
            )
        ax.plot(grid, gaps, "k", lw=1)
    ax.margins(y=0.2)  # room for the legend
    for own in {ax, panel or ax}:
        own.axhline(0, color="grey", lw=0.8)
        if panel and bins:  # the two zeros are level
            reach = 1.05 * max(*np.abs(own.get_ylim()), LEAST_SHARE * (own is panel))
            own.set_ylim(-reach, reach)
    handles = [Patch(facecolor=f"C{side}", alpha=alpha) for side in range(2)]
    legend(ax, handles, [f"more in {name}" for name in names], share=_histogram_share(shown))
    return _finish(shown, ax, panel, "difference in {}", _order(ax, names, "−"))


def plot_ratio(
    x: Any,
    y: Any,
    column: str | int | None = None,
    *,
    names: tuple[str, str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """The fitted p / q in one column, on the scale of `plot_samples` and with its arguments.

    There is no curve over a bin without rows. A triangle marks a ratio beyond those that the
    samples' sizes can resolve.

    >>> jb.plot_ratio(x, y).get_yscale()
    'log'
    """
    shown, ax = PlottedColumn.of(x, y, column), ax or new_axes()
    ratio = density_ratio(*as_samples(*map(shown.rounded, shown.samples)))
    limits, drawn = _resolved(shown), [np.array(LEAST_RATIOS)]
    if panel := _panel(shown, ax):
        # Each of a bar's rows is divided between p and q in its fitted ratio.
        bars = [(ratio(shown.rows[own]), shown.shares[:, own].sum(0)) for _, own in shown.bars]
        drawn.append(np.array([w @ (r / (1 + r)) / (w @ (1 / (1 + r))) for r, w in bars]))
        panel.plot(_within(drawn[-1], limits), "ko")
        _mark_beyond(panel, np.arange(len(bars)), drawn[-1], limits)
    if bins := shown.bins:
        grid, apart = bins.values, shown.rows[~shown.binned & ~shown.rows[:, 1:].any(1), 0]
        grid = grid[~np.isin(grid, apart)]
        places = np.searchsorted(bins.edges[1:-1], grid, "right")
        fitted = ratio(np.pad(grid[:, None], [(0, 0), (0, shown.rows.shape[1] - 1)]))
        drawn.append(np.where(np.any(shown.densities(bins), 0)[places], fitted, np.nan))
        curve = _within(drawn[-1], limits)
        gaps = np.pad(np.isnan(curve), 1, constant_values=True)
        ax.plot(grid, curve, "k.-", markevery=gaps[:-2] & gaps[2:])  # a lone point has no line
        _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
        middles = firsts + counts // 2
        _mark_beyond(ax, grid[middles], drawn[-1][middles], limits)
    low, high = np.clip(np.nanquantile(np.concatenate(drawn), [0, 1]), *limits)
    margin = (high / low) ** 0.09
    for own in {ax, panel or ax}:
        own.axhline(1, color="grey", lw=0.8)
        own.set(yscale="log", ylim=(low / margin, high * margin))
    _finish(shown, ax, panel, "ratio", _order(ax, names, "/"))
    if panel and bins:
        panel.yaxis.set_visible(False)  # the histogram's axis serves both
    return ax


def _resolved(shown: PlottedColumn) -> tuple[float, float]:
    """The ratios between one sample's fullest bin or bar and a single row of the other."""
    shares = [shown.bar_shares] if shown.bars else []
    if bins := shown.bins:
        shares.append(np.array(shown.densities(bins)) * bins.widths)
    (p, q), (x, y) = np.hstack(shares).max(1), shown.samples
    return 1 / max(q * x.size, 1 / LEAST_RATIOS[0]), max(p * y.size, LEAST_RATIOS[1])


def _within(ratios: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return np.where(ratios == np.clip(ratios, *limits), ratios, np.nan)


def _mark_beyond(
    ax: "Axes", at: np.ndarray, ratios: np.ndarray, limits: tuple[float, float]
) -> None:
    for marker, beyond in ("v", ratios < limits[0]), ("^", ratios > limits[1]):
        ax.plot(at[beyond], np.clip(ratios[beyond], *limits), marker, color="k", mfc="white", ms=5)


def _order(ax: "Axes", names: tuple[str, str], sign: str) -> str:
    """Such as "x / y", short enough for one line of the vertical axis's label."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for(names, ax.yaxis.label.get_fontsize())
    room = max(cell_size(ax)[1] - MARGIN, MARGIN) - 2 * font.get_size_in_points()
    return f" {sign} ".join(fitted(names, font, room / 2, longest=40))


def _difference(shown: PlottedColumn, bins: HistogramBins) -> np.ndarray:
    """a p − b q on the grid, per unit of the scale, if a and b of the samples are in the bins."""
    at, masses = bins.scale(bins.grid), shown.shares[:, shown.binned].sum(1)
    parts = {}
    for side, sample in enumerate(sample.expanded() for sample in shown.samples):
        if (kept := shown.is_binned(sample)).sum() > 1:
            part, rng = shown.rounded(sample).columns([0]).only(kept), np.random.default_rng(0)
            # Rounded values are spread over their steps, as in the histogram.
            places = bins.scale(part.points + bins.step * rng.uniform(-0.5, 0.5, part.points.shape))
            # Beside a spike or a jump, the fit would overshoot to the wrong sign.
            places += rng.normal(0, BLUR * bins.widths.mean(), places.shape)
            (parts[side],) = as_samples(part._replace(points=places))
    shared = masses.min() if len(parts) == 2 else 0
    gaps = shared * density_difference(*parts.values())(at) if shared else np.zeros_like(at)
    for side, own in parts.items():
        if (excess := masses[side] - shared) > 1e-3:
            gaps += (-1) ** side * excess * kde(own, bandwidth=bins.widths.mean())(at)
    return gaps


def _histogram_share(shown: PlottedColumn) -> float:
    return 1 - GAP - BAR * (len(shown.bars) + 0.5) if shown.bins and shown.bars else 1


def _panel(shown: PlottedColumn, ax: "Axes") -> "Axes | None":
    """The axes for the bars."""
    if not (shown.bins and shown.bars):
        return ax if shown.bars else None
    left = _histogram_share(shown) + GAP
    panel = ax.inset_axes((left, 0, 1 - left, 1))
    panel.yaxis.tick_right()
    panel.yaxis.set_label_position("right")
    return panel


def _finish(
    shown: PlottedColumn, ax: "Axes", panel: "Axes | None", height: str, order: str = ""
) -> "Axes":
    write(ax.xaxis.label, ax, shown.field.name, note=shown.note)
    if panel:
        name_ticks(panel.xaxis, [name for name, _ in shown.bars])
        panel.set_xlim(-0.6, len(shown.bars) - 0.4)
        write(panel.yaxis.label, panel, height.format("share"), note=order * (panel is ax))
        tick_numbers(panel.yaxis)
    if not (bins := shown.bins):
        return ax
    scale, are_dates = bins.scale, shown.field.kind == "date"
    ax.set_xscale(scale.name, **{"linear_width": scale.width} if scale.name == "asinh" else {})
    low, high = scale(bins.edges[[0, -1]]) + bins.widths.sum() * np.array([-0.02, 0.02])
    ends = scale.inverse(np.array([low, low + (high - low) / _histogram_share(shown)]))
    ax.set_xlim(*ends)
    tick_numbers(ax.xaxis, are_dates=are_dates, last=bins.edges[-1] if panel else np.inf)
    unit = {"linear": "", "log": " per decade", "asinh": " on the asinh scale"}[scale.name]
    write(ax.yaxis.label, ax, height.format("density" + unit), note=order)
    tick_numbers(ax.yaxis)
    if are_dates and height != "ratio":
        ax.set_yticks([])  # a density per second tells a reader nothing
    if panel:  # or the name would sit among the bars' own
        ax.xaxis.label.set_x(_histogram_share(shown) / 2)
        write(ax.xaxis.label, ax, shown.field.name, _histogram_share(shown))
    return ax
