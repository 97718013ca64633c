"""The figure of `jaxbreg compare --plot`."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxbreg.atomic import replacing
from jaxbreg.extras import require
from jaxbreg.plots.axes import PLAIN
from jaxbreg.plots.results import plot_columns
from jaxbreg.plots.samples import plot_ratio, plot_samples
from jaxbreg.tables.compare import Comparison
from jaxbreg.tables.files.pairing import Pair

SHOWN_COLUMNS = 3


def write_figure(pair: Pair, found: Comparison, path: Path) -> None:
    save_figure(lambda: _figure(pair, found), path)


def save_figure(draw: Callable[[], Any], path: Path) -> None:
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw().savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _figure(pair: Pair, found: Comparison) -> Any:
    """The columns' distances, and beside them the farthest ones' samples and ratios."""
    leading = [column for column in found.columns if column.name not in pair.left_out][
        :SHOWN_COLUMNS
    ]
    figure = require("matplotlib.figure", "Plotting").Figure(
        figsize=(4.4 + 4 * len(leading), 6.4), layout="constrained"
    )
    grid = figure.add_gridspec(2, 1 + len(leading))
    plot_columns(found, ax=figure.add_subplot(grid[:, 0]))
    for place, column in enumerate(leading, 1):
        above = plot_samples(
            *pair.samples, column.name, names=("A", "B"), ax=figure.add_subplot(grid[0, place])
        )
        plot_ratio(
            *pair.samples, column.name, names=("A", "B"), ax=figure.add_subplot(grid[1, place])
        )
        for ax in above, *above.child_axes:  # the labels below serve both
            ax.tick_params(labelbottom=False)
            ax.set_xlabel("")
    _title(figure, pair.names, f"L1 {found.distance.value:.3f}, p = {found.test.pvalue:.3g}")
    return figure


def _title(figure: Any, names: Sequence[str], figures: str) -> None:
    from jaxbreg.plots.text import fitted, font_for

    font = font_for(names, "large")
    first, second = fitted(names, font, (72 * figure.get_figwidth() - 240) / 2)
    figure.suptitle(f"A: {first}     B: {second}     {figures}", fontproperties=font, **PLAIN)
