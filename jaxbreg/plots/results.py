"""Plots of what `compare` and `importance_weights` return."""

from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.estimators.weights.importance_weights import Weights
from jaxbreg.plots.axes import legend, name_rows, new_axes, tick_numbers, write
from jaxbreg.tables.compare import Comparison

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SMALLEST_WEIGHT = 1e-3


def plot_columns(comparison: Comparison, *, most: int = 20, ax: "Axes | None" = None) -> "Axes":
    """The `most` farthest columns' distances and intervals. Grey ones are not significant at 5%.

    >>> len(jb.plot_columns(jb.compare(x, y, permutations=19)).patches)
    1
    """
    ax, columns = ax or new_axes(), comparison.columns[:most]
    colours = ["C3" if column.pvalue <= 0.05 else "silver" for column in columns]
    ax.barh(range(len(columns)), [column.l1 for column in columns], 0.6, color=colours)
    ax.hlines(range(len(columns)), *np.transpose([c.interval for c in columns]), color="k", lw=1)
    return _by_column(ax, [column.name for column in columns], "L1 distance, with its 95% interval")


def plot_weights(weights: Weights, *, ax: "Axes | None" = None) -> "Axes":
    """The share of the rows, and of the weight, at each size of weight.

    >>> jb.plot_weights(jb.importance_weights(source=x, target=y)).get_xscale()
    'log'
    """
    ax, values = ax or new_axes(), weights.weights
    small = values < SMALLEST_WEIGHT
    shown = values[~small]
    # The axis reaches a factor of 1.1 either side of 1, so that equal weights have a bin.
    edges = np.geomspace(min(shown.min(), 0.9) / 1.01, max(shown.max(), 1.1) * 1.01, 41)
    handles = [
        ax.stairs(
            np.histogram(values, edges, weights=mass / mass.sum())[0], edges, fill=True, alpha=0.5
        )
        for mass in (np.ones_like(values), values)
    ]
    below = f" ({100 * small.mean():.2g}% are below {SMALLEST_WEIGHT:g})" * bool(small.any())
    ax.margins(y=0.25)  # room for the legend
    legend(ax, handles, ["of the rows" + below, "of the weight"])
    ax.title.set_fontsize("medium")
    write(ax.title, ax, f"Effective size {weights.effective_size:,.0f}, from {len(values):,} rows")
    ax.set(xscale="log", xlabel="weight", ylabel="share")
    tick_numbers(ax.xaxis)
    return ax


def plot_balance(weights: Weights, *, most: int = 20, ax: "Axes | None" = None) -> "Axes":
    """The `most` unbalanced columns' standardised mean differences, before and after weighting.

    >>> jb.plot_balance(jb.importance_weights(source=x, target=y)).get_xlabel()
    'standardised mean difference'
    """
    ax, names = ax or new_axes(), list(weights.balance)[:most]
    before, after = np.transpose([weights.balance[name] for name in names])
    rows = range(len(names))
    ax.hlines(rows, before, after, color="silver", zorder=0)
    dots = ax.plot(before, rows, "o", color="grey", mfc="white") + ax.plot(
        after, rows, "o", clip_on=False
    )
    ax.axvline(0.1, color="grey", ls=":")  # the usual limit for good balance
    legend(ax, dots, ["before", "after"])
    return _by_column(ax, names, "standardised mean difference")


def _by_column(ax: "Axes", names: list[str], measure: str) -> "Axes":
    name_rows(ax, names)
    write(ax.xaxis.label, ax, measure, share=0.8)
    ax.set_xlim(0, None)
    tick_numbers(ax.xaxis)
    return ax
