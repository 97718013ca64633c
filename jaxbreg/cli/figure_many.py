"""The figure of `jaxbreg compare --plot` for many samples."""

import os
from pathlib import Path
from typing import Any

from jaxbreg.cli.figure import save_figure
from jaxbreg.extras import require
from jaxbreg.plots.axes import write
from jaxbreg.plots.results import plot_many
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.files.parts import Parts


def write_figure(parts: Parts, rows: list[SampleDistance], limit: float | None, path: Path) -> None:
    save_figure(lambda: _figure(parts, rows, limit), path)


def _figure(parts: Parts, rows: list[SampleDistance], limit: float | None) -> Any:
    figure = require("matplotlib.figure", "Plotting").Figure(
        figsize=(min(6.5 + 0.16 * len(rows), 14), 5), layout="constrained"
    )
    if parts.reference.by is None:  # the files' common folder only takes room
        start = os.path.commonprefix([row.name for row in rows]).rfind(os.sep) + 1
        rows = [row._replace(name=row.name[start:]) for row in rows]
    ax = plot_many(rows, ax=figure.add_subplot())
    if limit is not None:
        ax.axhline(limit, color="grey", ls=":")
    write(ax.title, ax, f"Against {parts.reference.name}", share=0.8)
    write(ax.xaxis.label, ax, parts.reference.by or "", share=0.8)
    return figure
