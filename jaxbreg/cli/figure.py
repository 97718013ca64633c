"""The figure of `jaxbreg compare --plot`. Only that option imports this file, and matplotlib."""

import os
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from jaxbreg.atomic import replacing
from jaxbreg.plots.axes import PLAIN, write
from jaxbreg.plots.results import plot_columns, plot_many
from jaxbreg.plots.samples import plot_ratio, plot_samples
from jaxbreg.plots.text import fitted, font_for
from jaxbreg.tables.compare import Comparison
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.files.source import Source

PLOTTED_COLUMNS = 3
TITLE_FIGURES = 240  # The title takes so many points beside the samples' names.


def write_figure(
    sources: list[Source],
    result: Comparison | list[SampleDistance],
    limit: float | None,
    path: Path,
) -> None:
    figure = Figure(layout="constrained")
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if isinstance(result, Comparison):
            _draw_columns(figure, sources[0], sources[1], result)
        else:
            _draw_samples(figure, sources[0], result, limit)
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)


def _draw_columns(figure: Figure, a: Source, b: Source, pair: Comparison) -> None:
    """The columns' distances, and beside them the farthest ones' samples and ratios."""
    leading = [c.name for c in pair.columns if c.name not in pair.left_out][:PLOTTED_COLUMNS]
    figure.set_size_inches(4.4 + 4 * len(leading), 6.4)
    grid = figure.add_gridspec(2, 1 + len(leading))
    plot_columns(pair, ax=figure.add_subplot(grid[:, 0]))
    for place, column in enumerate(leading, 1):
        above, below = (figure.add_subplot(grid[row, place]) for row in range(2))
        plot_samples(a.sample, b.sample, column, names=("A", "B"), ax=above)
        plot_ratio(a.sample, b.sample, column, names=("A", "B"), ax=below)
        for ax in above, *above.child_axes:  # The labels below serve both.
            ax.tick_params(labelbottom=False)
            ax.set_xlabel("")
    font = font_for([a.name, b.name], "large")
    names = fitted([a.name, b.name], font, (72 * figure.get_figwidth() - TITLE_FIGURES) / 2)
    result = f"L1 {pair.distance.value:.3f}, p = {pair.test.pvalue:.3g}"
    figure.suptitle(f"A: {names[0]}     B: {names[1]}     {result}", fontproperties=font, **PLAIN)


def _draw_samples(
    figure: Figure, reference: Source, rows: list[SampleDistance], limit: float | None
) -> None:
    figure.set_size_inches(min(6.5 + 0.16 * len(rows), 14), 5)
    if reference.by is None:  # The files' common folder only takes room.
        start = os.path.commonprefix([row.name for row in rows]).rfind(os.sep) + 1
        rows = [row._replace(name=row.name[start:]) for row in rows]
    ax = plot_many(rows, ax=figure.add_subplot())
    if limit is not None:
        ax.axhline(limit, color="grey", ls=":")
    write(ax.title, ax, f"Against {reference.name}", share=0.8)
    write(ax.xaxis.label, ax, reference.by or "", share=0.8)
