"""The figure of `jaxbreg compare --plot` for many samples."""

import warnings
from pathlib import Path

from jaxbreg.applications.files import replacing
from jaxbreg.applications.plots.axes import PLAIN
from jaxbreg.applications.plots.many import plot_many, shortened
from jaxbreg.applications.tables.parts import Parts
from jaxbreg.estimators.compare_many import SampleDistance
from jaxbreg.extras import require


def write_figure(parts: Parts, rows: list[SampleDistance], limit: float | None, path: Path) -> None:
    figure = require("matplotlib.figure", "Plotting").Figure(
        figsize=(min(6.5 + 0.16 * len(rows), 14), 5), layout="constrained"
    )
    ax = plot_many(rows, ax=figure.add_subplot())
    if limit is not None:
        ax.axhline(limit, color="grey", ls=":")
    ax.set_title(f"Against {shortened(parts.reference.name, 50)}", **PLAIN)
    ax.set_xlabel(shortened(parts.reference.by or "", 50), **PLAIN)
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
