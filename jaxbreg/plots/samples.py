"""One column of two samples: their histograms, and their fitted difference and ratio."""

from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.core.sample import Sample
from jaxbreg.core.thinning import random_stream
from jaxbreg.data.frames.table import DAY
from jaxbreg.data.inputs import checked_pair, whole_number
from jaxbreg.data.rows import as_samples
from jaxbreg.estimators.density.kde import kde
from jaxbreg.estimators.ratios import density_difference, density_ratio
from jaxbreg.extras import require
from jaxbreg.plots.axes import (
    LEGEND_ROOM,
    MARGIN,
    legend,
    name_ticks,
    new_axes,
    tick_dates,
    tick_numbers,
    write,
)
from jaxbreg.tables.histograms import HistogramBins, PlottedColumn

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.patches import Patch

#: Beside a histogram, each pair of bars and the gap before them take these shares of the width.
BAR, GAP = 0.075, 0.05
#: The axes of shares and of ratios reach at least this far, so that a small change looks small.
LEAST_SHARE, LEAST_RATIOS = 0.05, (0.5, 2)
BLUR = 0.4  # A difference is fitted to values that are blurred by this share of a bin.
CALENDAR = np.array(["0001-01-02", "9999-12-31"], "M8[s]").astype(float)  # matplotlib's limits
GRID = np.linspace(0, 1, 400)  # A curve is drawn at these shares of the axis.
FEW_VALUES = 100  # A ratio is drawn only at the values that rounding allows, if there are so few.


def plot_samples(
    x: object,
    y: object,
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
    shown, ax = _chosen(x, y, column), ax or new_axes()
    panel, handles = _panel(shown, ax), []
    for side, colour in enumerate(("C0", "C1")):
        alpha = 0.5 if shown.bins else 1
        if panel:
            shares, width = shown.bar_shares[side], 0.4 * (2 * side - 1)
            handle: Patch = panel.bar(
                range(len(shares)), shares, width, align="edge", color=colour, alpha=alpha
            )[0]
        if bins := shown.bins:
            heights = shown.bin_shares(bins)[side] / bins.widths * _unit(shown)
            edges = _on_axis(shown, bins.edges)
            handle = ax.stairs(heights, edges, fill=True, color=colour, alpha=alpha)
        handles.append(handle)
    if panel and shown.bins:
        panel.set_ylim(0, max(panel.get_ylim()[1], LEAST_SHARE))
    ax.margins(y=LEGEND_ROOM)
    legend(ax, handles, names)
    return _finish(shown, ax, panel, "{}")


def plot_difference(
    x: object,
    y: object,
    column: str | int | None = None,
    *,
    names: tuple[str, str] = ("x", "y"),
    ax: "Axes | None" = None,
) -> "Axes":
    """The fitted p − q in one column, on the scale of `plot_samples` and with its arguments.

    >>> jb.plot_difference(x, y).get_ylabel().splitlines()
    ['difference in density', 'x − y']
    """
    shown, ax = _chosen(x, y, column), ax or new_axes()
    from matplotlib.patches import Patch

    alpha = 0.5 if shown.bins else 1
    if panel := _panel(shown, ax):
        gaps = np.subtract(*shown.bar_shares)
        panel.bar(range(len(gaps)), gaps, color=np.where(gaps > 0, "C0", "C1"), alpha=alpha)
    if bins := shown.bins:
        grid, gaps = _on_axis(shown, bins.along(GRID)), _difference(shown, bins) * _unit(shown)
        for sign, colour in (1, "C0"), (-1, "C1"):
            ax.fill_between(
                grid, 0, sign * np.maximum(sign * gaps, 0), color=colour, alpha=alpha, lw=0
            )
        ax.plot(grid, gaps, "k", lw=1)
    ax.margins(y=LEGEND_ROOM)
    for axes in {ax, panel or ax}:
        axes.axhline(0, color="grey", lw=1)
        if panel and bins:  # The two zeros must be level.
            reach = max(*np.abs(axes.get_ylim()), LEAST_SHARE if axes is panel else 0)
            axes.set_ylim(-reach, reach)
    handles = [Patch(facecolor=f"C{side}", alpha=alpha) for side in range(2)]
    legend(ax, handles, [f"more in {name}" for name in names])
    return _finish(shown, ax, panel, "difference in {}", _order(ax, names, "−"))


def plot_ratio(
    x: object,
    y: object,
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
    shown, ax = _chosen(x, y, column), ax or new_axes()
    ratio = density_ratio(*as_samples(*shown.samples))
    limits, drawn = _resolved(shown), [np.array(LEAST_RATIOS)]
    if panel := _panel(shown, ax):
        # Each of a bar's rows is divided between p and q in its fitted ratio.
        bars = [(ratio(shown.rows[rows]), shown.shares[:, rows].sum(0)) for _, rows in shown.bars]
        drawn.append(np.array([w @ (r / (1 + r)) / (w @ (1 / (1 + r))) for r, w in bars]))
        panel.plot(_within(drawn[-1], limits), "ko")
        _mark_beyond(panel, np.arange(len(bars)), drawn[-1], limits)
    if bins := shown.bins:
        grid = bins.along(GRID)
        if np.ptp(bins.edges) <= FEW_VALUES * bins.step:
            grid = np.arange(bins.edges[0] + bins.step / 2, bins.edges[-1], bins.step)
        grid = grid[~np.isin(grid, shown.rows[~shown.binned & ~shown.rows[:, 1:].any(1), 0])]
        places = np.searchsorted(bins.edges[1:-1], grid, "right")
        fitted = ratio(np.pad(grid[:, None], [(0, 0), (0, shown.rows.shape[1] - 1)]))
        drawn.append(np.where(shown.bin_shares(bins).sum(0)[places], fitted, np.nan))
        grid, curve = _on_axis(shown, grid), _within(drawn[-1], limits)
        gaps = np.pad(np.isnan(curve), 1, constant_values=True)
        ax.plot(grid, curve, "k.-", markevery=gaps[:-2] & gaps[2:])  # A lone point needs a marker.
        _, firsts, counts = np.unique(places, return_index=True, return_counts=True)
        middles = firsts + counts // 2
        _mark_beyond(ax, grid[middles], drawn[-1][middles], limits)
    low, high = np.clip(np.nanquantile(np.concatenate(drawn), [0, 1]), *limits)
    margin = (high / low) ** ax.get_ymargin()
    for axes in {ax, panel or ax}:
        axes.axhline(1, color="grey", lw=1)
        axes.set(yscale="log", ylim=(low / margin, high * margin))
    _finish(shown, ax, panel, "ratio", _order(ax, names, "/"))
    if panel and bins:
        panel.yaxis.set_visible(False)  # The histogram's axis serves both.
    return ax


def _chosen(x: object, y: object, column: str | int | None) -> PlottedColumn:
    rows = x.given_points if isinstance(x, Sample) else x
    named = column is not None and (isinstance(column, str) or hasattr(rows, "columns"))
    *both, encoding = checked_pair(x, y, [str(column)] if named else None)
    place = 0 if column is None or named else whole_number(column, "column", 0)
    if (column is None and len(encoding.fields) > 1) or not 0 <= place < len(encoding.fields):
        raise ValueError(f"Choose a column to plot, from {[*encoding.places]}.")
    field = encoding.fields[place]
    return PlottedColumn(field, [s.columns(encoding.places[field.name]) for s in both])


def _unit(shown: PlottedColumn) -> int:
    """The length of a unit of the axis. matplotlib measures dates in days."""
    return DAY if shown.field.kind == "date" else 1


def _on_axis(shown: PlottedColumn, values: np.ndarray) -> np.ndarray:
    if shown.field.kind != "date":
        return values
    return values / DAY + require("matplotlib.dates", "Plotting").date2num(np.datetime64(0, "s"))


def _resolved(shown: PlottedColumn) -> tuple[float, float]:
    """The ratios between one sample's fullest bin or bar and a single row of the other."""
    shares = [shown.bar_shares] if shown.bars else []
    if bins := shown.bins:
        shares.append(shown.bin_shares(bins))
    (p, q), (x, y) = np.hstack(shares).max(1), shown.samples
    return 1 / max(q * x.size, 1 / LEAST_RATIOS[0]), max(p * y.size, LEAST_RATIOS[1])


def _within(ratios: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return np.where(ratios == np.clip(ratios, *limits), ratios, np.nan)


def _mark_beyond(
    ax: "Axes", at: np.ndarray, ratios: np.ndarray, limits: tuple[float, float]
) -> None:
    for marker, beyond in ("v", ratios < limits[0]), ("^", ratios > limits[1]):
        ax.plot(at[beyond], np.clip(ratios[beyond], *limits), marker, color="k", mfc="white")


def _order(ax: "Axes", names: tuple[str, str], sign: str) -> str:
    """A note such as "x / y", short enough for one line of the vertical axis's label."""
    from jaxbreg.plots.text import cell_size, fitted, font_for

    font = font_for(names, ax.yaxis.label.get_fontsize())
    room = max(cell_size(ax)[1] - MARGIN, MARGIN) - 2 * font.get_size_in_points()
    return f" {sign} ".join(fitted(names, font, room / 2))


def _difference(shown: PlottedColumn, bins: HistogramBins) -> np.ndarray:
    """a p − b q on the grid, per unit of the scale, if a and b of the samples are in the bins."""
    at, masses = bins.places(bins.along(GRID)), shown.shares[:, shown.binned].sum(1)
    parts = {}
    for side in 0, 1:
        if (part := shown.part(side)) and len((part := part.expanded()).points) > 1:
            rng = random_stream()
            # Rounded values are spread over their steps, as in the histogram.
            places = bins.places(
                part.points + bins.step * rng.uniform(-0.5, 0.5, part.points.shape)
            )
            # Beside a spike or a jump, the fit would overshoot to the wrong sign.
            places += rng.normal(0, BLUR * bins.widths.mean(), places.shape)
            (parts[side],) = as_samples(part._replace(points=places))
    shared = masses.min() if len(parts) == 2 else 0
    gaps = shared * density_difference(*parts.values())(at) if shared else np.zeros_like(at)
    for side, fitted in parts.items():
        if (excess := masses[side] - shared) > 1e-3:
            gaps += (-1) ** side * excess * kde(fitted, bandwidth=bins.widths.mean())(at)
    return gaps


def _histogram_share(shown: PlottedColumn) -> float:
    return 1 - GAP - BAR * (len(shown.bars) + 0.5) if shown.bins and shown.bars else 1


def _panel(shown: PlottedColumn, ax: "Axes") -> "Axes | None":
    """The axes for any bars. Beside a histogram, they take the right of its place in the figure."""
    if not (shown.bins and shown.bars):
        return ax if shown.bars else None
    from mpl_toolkits.axes_grid1 import Size, make_axes_locatable

    share, divider = _histogram_share(shown), make_axes_locatable(ax)
    divider.set_horizontal([Size.Scaled(share), Size.Scaled(1 - share)])
    ax.set_axes_locator(left := divider.new_locator(0, 0))
    ax.apply_aspect(left(ax, None))  # The legend and the ticks need the new width before drawing.
    panel = ax.inset_axes((1 + GAP / share, 0, (1 - GAP) / share - 1, 1))
    panel.yaxis.tick_right()
    panel.yaxis.set_label_position("right")
    return panel


def _finish(
    shown: PlottedColumn, ax: "Axes", panel: "Axes | None", height: str, order: str = ""
) -> "Axes":
    """Set the scales, ticks and labels. In `height`, {} stands for "share" or "density"."""
    write(ax.xaxis.label, ax, shown.field.name, _histogram_share(shown), shown.note)
    if panel:
        name_ticks(panel.xaxis, [name for name, _ in shown.bars])
        panel.set_xlim(-0.5, len(shown.bars) - 0.5)
        write(panel.yaxis.label, panel, height.format("share"), note=order if panel is ax else "")
        tick_numbers(panel.yaxis)
    if not (bins := shown.bins):
        return ax
    ax.set_xscale(
        bins.scale, **{"linear_width": bins.linear_width} if bins.scale == "asinh" else {}
    )
    ends = bins.edges[[0, -1]]
    if shown.field.kind == "date":
        ax.set_xlim(*_on_axis(shown, ends.clip(*CALENDAR)))
        tick_dates(ax.xaxis)
        unit = " per day"
    else:
        ax.set_xlim(*ends)
        tick_numbers(ax.xaxis)
        unit = {"linear": "", "log": " per decade", "asinh": " on the asinh scale"}[bins.scale]
    write(ax.yaxis.label, ax, height.format("density" + unit), note=order)
    tick_numbers(ax.yaxis)
    return ax
