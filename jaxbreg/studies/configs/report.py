"""A config's tallies in the paper's form: the mean and sd of the relative error in each cell."""

import csv
import itertools
import math
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

from jaxbreg.plots.axes import tick_numbers
from jaxbreg.studies.configs.design import LABEL_NAMES, Design
from jaxbreg.studies.outcome import failure_notices
from jaxbreg.studies.results import Row, draw_measure, plain_table
from jaxbreg.studies.summary import Tally, total_failures
from jaxbreg.theory.laws import NormalLaw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEFT_INCHES, PANEL_INCHES, LEGEND_INCHES, LEGEND_ROW_INCHES = 0.8, 3.4, 3.3, 0.18


def summary_rows(design: Design, tallies: Sequence[Tally]) -> list[Row]:
    """The rows of summary.csv."""
    measures = ["mean_error", "sd_error", "failed"]
    if design.coverage:
        measures.append("coverage")
    if design.has_tests:
        measures.append("rejected")
    return [
        dict(zip(LABEL_NAMES, labels, strict=True)) | {name: _text(row[name]) for name in measures}
        for labels, row in _measures(design, tallies).items()
    ]


def printed_table(design: Design, tallies: Sequence[Tally]) -> str:
    paper = paper_figures(design)
    rows = [[*LABEL_NAMES, "error (sd)", "failed", "coverage", "rejected", "paper (sd)"]]
    for labels, row in _measures(design, tallies).items():
        is_test = row["rejected"] is not None
        ours = "" if is_test else _mean_and_sd(row["mean_error"], row["sd_error"])
        theirs = _mean_and_sd(*paper[labels]) if labels in paper else ""
        counts = (_text(row[name], ".3f") for name in ("failed", "coverage", "rejected"))
        rows.append([*labels, ours, *counts, theirs])
    kind = "Relative" if design.truth else "Absolute"
    head = f"{kind} error against the true L1 of {design.truth:.6g}, over the fits that converged:"
    return "\n".join([head, "", plain_table(rows), *failure_notices(total_failures(tallies))])


def paper_figures(design: Design) -> dict[tuple[str, ...], tuple[float, float]]:
    """The error's mean and sd in each cell of the paper's Table 1 that the design shares."""
    if (design.p, design.q) != (NormalLaw(0, 1), NormalLaw(1, 1)):
        return {}
    _, *lines = (resources.files(__package__) / "paper_table1.csv").read_text().splitlines()
    same_outliers = (design.outlier, design.outliers_in) == (NormalLaw(0, 100), "both")
    return {
        (*labels, outliers): (float(mean or "nan"), float(sd or "nan"))
        for *labels, outliers, mean, sd in csv.reader(lines)
        if outliers == "0" or same_outliers
    }


def error_figure(design: Design, tallies: Sequence[Tally]) -> "Figure":
    """Error against n, with a panel for each count of outliers and a line for each estimator."""
    from matplotlib.figure import Figure

    measures = _measures(design, tallies)
    estimators = [estimator for estimator in design.estimators if not estimator.recipe.is_test]

    # Fixed margins halve the time, because matplotlib would draw every label to measure it.
    width = LEFT_INCHES + PANEL_INCHES * len(design.outliers) + LEGEND_INCHES
    figure = Figure(figsize=(width, max(4.6, LEGEND_ROW_INCHES * (len(estimators) + 2))))
    left, right = LEFT_INCHES / width, 1 - LEGEND_INCHES / width
    figure.subplots_adjust(left, bottom=0.11, right=right, top=0.93, wspace=0.06)
    panels = figure.subplots(1, len(design.outliers), sharey=True, squeeze=False)[0]
    # Each panel has a line for every estimator, even an empty one, so that their colours agree.
    absent = dict.fromkeys(["mean_error", "mean_error_se"])
    for outliers, ax in zip(design.outliers, panels, strict=True):
        rows = [
            {"estimator": estimator.title, "n": n}
            | measures.get(estimator.labels(n, outliers), absent)
            for estimator in estimators
            for n in design.sizes
        ]
        lines = draw_measure(ax, rows, ["n"], "mean_error", against="n")
        ax.set(title=f"{outliers} outliers", yscale="log", ylabel="")
        ax.minorticks_off()
    tick_numbers(panels[0].yaxis)
    panels[0].set_ylabel(f"mean {'relative' if design.truth else 'absolute'} error of L1")
    handles = [line.lines[0] for line in lines.values()]
    figure.legend(handles, lines, loc="center left", bbox_to_anchor=(right, 0.5), fontsize=8)
    return figure


def _measures(design: Design, tallies: Sequence[Tally]) -> dict[tuple[str, ...], Row]:
    """By each cell's labels, the measures of any study and the paper's relative error.

    The paper lists each estimator's sizes together, although a study runs a size at a time.
    """
    by_labels, rows = {tally.cell.labels: tally for tally in tallies}, {}
    for outliers in design.outliers:
        for estimator, n in itertools.product(design.estimators_for(outliers), design.sizes):
            tally = by_labels[estimator.labels(n, outliers)]
            errors, unit = tally.absolute_errors, design.truth or 1
            mean, mean_se = errors.mean_and_error()
            rows[tally.cell.labels] = tally.measures() | {
                "mean_error": mean / unit,
                "mean_error_se": mean_se / unit,
                "sd_error": errors.sd()[0] / unit,
            }
    return rows


def _text(value: float | None, spec: str = ".6g") -> str:
    if value is None or math.isnan(value):
        return ""
    return str(value) if isinstance(value, int) else format(value, spec)


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
