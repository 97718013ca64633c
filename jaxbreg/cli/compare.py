"""`jaxbreg compare`: one reference against one sample, or against many."""

import argparse
import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from jaxbreg.atomic import replacing
from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.config import InputError
from jaxbreg.estimators.permutation.two_sample_test import is_least
from jaxbreg.extras import require
from jaxbreg.plots.axes import MARGIN, PLAIN, save_figure, write
from jaxbreg.tables.compare import Comparison, Pair, compare_pair, left_out_of_comparison
from jaxbreg.tables.compare_many import SampleDistance, compare_many
from jaxbreg.tables.files.samples import chosen_columns, read_samples
from jaxbreg.tables.files.source import Reading, Source
from jaxbreg.tables.files.writing import check_output
from jaxbreg.tables.findings.finding import LEVEL, listed
from jaxbreg.tables.report import pages
from jaxbreg.tables.report.markup import Content, as_html, as_text, tag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED_COLUMNS = 3
PANEL_INCHES = 4, 3

Json = dict[str, object]
Progress = Callable[[int, int], None]


def run_compare(options: argparse.Namespace, reading: Reading) -> int:
    if bool(options.b) == (options.by is not None):
        raise InputError("Give two files or more, or one file and --by COLUMN.")
    if options.reference is not None and options.b:
        raise InputError(
            "--reference names a value of --by. Among files, the first is the reference."
        )
    paths = [options.a, *options.b]
    if options.plot:
        require("matplotlib", "--plot")
        check_output(options.plot, paths, (".png", ".svg", ".pdf"))
    if options.report:
        check_output(options.report, paths, (".html", ".htm"))
    sources = read_samples(paths, reading)

    # Without a terminal, the bar still shows once the work has taken a while.
    style = "{l_bar}{bar}| {elapsed}"
    with tqdm(desc="compare", delay=2, mininterval=1, leave=False, bar_format=style) as bar:

        def progress(done: int, steps: int) -> None:
            bar.total = steps
            bar.update(done - bar.n)

        compared = _two if len(sources) == 2 else _many
        rows, pair, summary, report = compared(sources, options, reading, progress)
    if options.json:
        print(json.dumps(summary, indent=2, allow_nan=False))
    else:
        print(as_text(report(False)))
    if options.plot:
        _write_figure(sources, pair or rows, options.fail_above, options.plot)
    if options.report:
        with replacing(options.report) as file:
            file.write(as_html(report(True)).encode())
    return _exit_status(sources, rows, options.fail_above, reading)


#: A row for each sample, a lone one's comparison, the JSON, and the report in full or in brief.
Result = tuple[list[SampleDistance], Comparison | None, Json, Callable[[bool], Content]]


@one_blas_thread()
def _two(
    sources: list[Source], options: argparse.Namespace, reading: Reading, progress: Progress
) -> Result:
    samples, columns = {s.name: s.sample for s in sources}, chosen_columns(sources, reading)
    pair = Pair.of(samples, columns, _groups(sources), ("A", "B"))
    found = compare_pair(pair, options.permutations, options.seed, progress)
    distance = dataclasses.replace(found.distance, note=_reworded(found.distance.note, "A", "B"))
    left_out = _left_out(sources, found.left_out, reading)
    found = dataclasses.replace(found, distance=distance, left_out=left_out)
    row, leading = SampleDistance.of(sources[1].label, found), found.columns[: pages.SHOWN_CELLS]

    def atypical(side: int, source: Source) -> list[Json]:
        return [
            {"row": int(source.rows[row]), "ratio": ratio}
            | {"values": {column.name: source.table[column.name].cell(row) for column in leading}}
            for row, ratio in pages.least_typical(found, side).items()
        ]

    def report(in_full: bool) -> Content:
        described, numbers = list(map(_described, sources)), [source.rows for source in sources]
        return pages.pair_report(found, described, numbers, None if in_full else 0)

    summary = _figures(row) | {
        "columns": [column._asdict() for column in found.columns],
        "left_out": left_out,
        "method": distance.method,
        "samples": [_size(s) | {"atypical": atypical(side, s)} for side, s in enumerate(sources)],
    }
    return [row], found, summary, report


def _many(
    sources: list[Source], options: argparse.Namespace, reading: Reading, progress: Progress
) -> Result:
    reference, *others = sources
    if not (fit := {other.label: other for other in others if not other.shortfall}):
        raise InputError(f"Nothing can be compared. {others[0].name} {others[0].shortfall}.")
    sections: dict[str, Content] = {}

    def draw(label: str, found: Comparison) -> None:
        """A sample's part of the page is drawn at once, so that its tables need not be kept."""
        if options.report and found.test.pvalue <= LEVEL:
            numbers = reference.rows, fit[label].rows
            sections[label] = tag("div", pages.particulars(found, numbers, pages.OPEN_FINDINGS))

    compared = compare_many(
        reference.sample,
        {label: other.sample for label, other in fit.items()},
        columns=chosen_columns(sources, reading),
        groups=_groups([reference, *fit.values()]),
        permutations=options.permutations,
        seed=options.seed,
        progress=progress,
        each=draw,
    )
    names = "the reference", "the group" if reference.by else "the file"
    by_label = {row.name: row._replace(note=_reworded(row.note, *names)) for row in compared}
    rows = [
        by_label.get(s.label) or SampleDistance(s.label, note=f"It {s.shortfall}.") for s in others
    ]
    left_out = _left_out(sources, [n for r in rows if r.test for n in r.test.left_out], reading)

    def report(in_full: bool) -> Content:
        named = [row._replace(name=other.name) for other, row in zip(others, rows, strict=True)]
        shown = {fit[r.name].name: sections[r.name] for r in rows if in_full and r.pvalue <= LEVEL}
        sizes = [len(other.rows) for other in others]
        return pages.many_report(_described(reference), named, sizes, left_out, shown)

    summary: Json = {
        "by": reference.by,
        "reference": _size(reference) | {"name": reference.label},
        "groups": [
            _size(other)
            | _figures(row)
            | {"name": row.name, "unadjusted_pvalue": row.test and row.test.pvalue}
            | {"column": row.column}
            for other, row in zip(others, rows, strict=True)
        ],
        "left_out": left_out,
    }
    return rows, None, summary, report


def _groups(sources: Sequence[Source]) -> object:
    groups = [source.groups for source in sources]
    return groups if any(codes is not None for codes in groups) else None


def _left_out(sources: Sequence[Source], columns: Sequence[str], reading: Reading) -> list[str]:
    if left_out := list(dict.fromkeys([*sources[0].left_out, *columns])):
        reading.note(f"{left_out_of_comparison(left_out)}. Use --columns to choose.")
    return left_out


def _reworded(note: str, x: str, y: str) -> str:
    """An estimator's note, with the command's names for the samples and for `groups=`."""
    note = note.replace("rows of x ", f"rows of {x} ").replace(" of y are ", f" of {y} are ")
    return note.replace("with groups=.", "with --groups COLUMN.")


def _figures(row: SampleDistance) -> Json:
    """The figures are null for a sample that was not compared."""
    return {
        "l1": row.test and row.l1,
        "interval": row.test and row.interval,
        "pvalue": row.test and row.pvalue,
        "permutations": row.test and row.test.permutations,
        "findings": list(map(dataclasses.asdict, row.findings)),
        "note": row.note,
    }


def _size(source: Source) -> Json:
    size: Json = {"name": source.name, "rows": len(source.rows)}
    if source.weights is not None:
        size |= {"weights": "counts" if source.are_counts else "sampling", "size": source.size}
    return size


def _described(source: Source) -> str:
    text = f"{source.name}, {len(source.rows):,} rows"
    if source.are_counts:
        return f"{text}, {source.size:,.0f} observations"
    return text if source.weights is None else f"{text}, effective size {source.size:,.0f}"


def _exit_status(
    sources: list[Source], rows: list[SampleDistance], limit: float | None, reading: Reading
) -> int:
    def is_above(row: SampleDistance) -> bool:
        if limit is None or row.test is None or row.interval[0] <= limit:
            return False
        # One of many intervals misses by chance, so the adjusted test must reject too, if it can.
        rejects = row.pvalue <= LEVEL or is_least(row.test.pvalue, row.test.permutations)
        return rejects or len(rows) == 1

    samples = list(zip(sources[1:], rows, strict=True))
    if above := [source.name for source, row in samples if is_above(row)]:
        which = "" if len(rows) == 1 else f" for {listed(above)}"
        reading.note(f"the distance is significantly above {limit:g}{which}")
    if unlike := [source.name for source, row in samples if row.absent and limit is not None]:
        reading.note(f"the columns of {listed(unlike)} are not those of {sources[0].name}")
    # A small group is nobody's mistake. An empty or unfit file must not pass a check unseen.
    if failed := [s.name for s, row in samples if not row.test and not (s.shortfall and s.by)]:
        raise InputError(f"{listed(failed)} could not be compared.")
    return int(bool(above or unlike))


def _write_figure(
    sources: list[Source],
    result: Comparison | list[SampleDistance],
    limit: float | None,
    path: Path,
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if isinstance(result, Comparison):
            _draw_columns(figure, sources[0], sources[1], result)
        else:
            _draw_samples(figure, sources[0], result, limit)
        save_figure(figure, path)


def _draw_columns(figure: "Figure", a: Source, b: Source, pair: Comparison) -> None:
    """The columns' distances, and beside them the farthest ones' samples and ratios."""
    from jaxbreg.plots.results import plot_columns
    from jaxbreg.plots.samples import plot_ratio, plot_samples
    from jaxbreg.plots.text import fitted, font_for, size_of

    leading = [c.name for c in pair.columns if c.name not in pair.left_out][:PLOTTED_COLUMNS]
    grid = figure.add_gridspec(2, 1 + len(leading))
    figure.set_size_inches(PANEL_INCHES[0] * grid.ncols, PANEL_INCHES[1] * grid.nrows)
    plot_columns(pair, ax=figure.add_subplot(grid[:, 0]))
    for place, column in enumerate(leading, 1):
        above, below = (figure.add_subplot(grid[row, place]) for row in range(2))
        plot_samples(a.sample, b.sample, column, names=("A", "B"), ax=above)
        plot_ratio(a.sample, b.sample, column, names=("A", "B"), ax=below)
        for ax in above, *above.child_axes:  # The labels below serve both.
            ax.tick_params(labelbottom=False)
            ax.set_xlabel("")
    font = font_for([a.name, b.name], "large")
    names = fitted([a.name, b.name], font, size_of(figure)[0] / 2 - MARGIN)
    result = f"L1 {pair.distance.value:.3f}, p = {pair.test.pvalue:.3g}"
    figure.suptitle(f"A: {names[0]}     B: {names[1]}\n{result}", fontproperties=font, **PLAIN)


def _draw_samples(
    figure: "Figure", reference: Source, rows: list[SampleDistance], limit: float | None
) -> None:
    from jaxbreg.plots.results import MOST_NAMES, plot_many

    figure.set_figwidth(figure.get_figwidth() * min(1 + len(rows) / MOST_NAMES, 2))
    if reference.by is None:  # The files' common folder only takes room.
        start = os.path.commonprefix([row.name for row in rows]).rfind(os.sep) + 1
        rows = [row._replace(name=row.name[start:]) for row in rows]
    ax = plot_many(rows, ax=figure.add_subplot())
    if limit is not None:
        ax.axhline(limit, color="grey", ls=":")
    write(ax.title, ax, f"Against {reference.name}", share=0.5)
    write(ax.xaxis.label, ax, reference.by or "", share=0.5)
