"""A config's tallies in the paper's form: the mean and sd of the relative error in each cell."""

import csv
import math
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.plots.axes import tick_numbers
from jaxbreg.studies.configs.design import LABEL_NAMES, Design
from jaxbreg.studies.outcome import failure_notices
from jaxbreg.studies.results import draw_lines, plain_table
from jaxbreg.studies.summary import Tally, total_failures
from jaxbreg.theory.laws import NormalLaw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEFT_INCHES, PANEL_INCHES, LEGEND_INCHES, LEGEND_ROW_INCHES = 0.8, 3.4, 3.3, 0.18


def summary_rows(design: Design, tallies: Sequence[Tally]) -> list[dict[str, object]]:
    """The rows of summary.csv."""
    rows: list[dict[str, object]] = []
    for tally in _in_table_order(design, tallies):
        (mean, sd), measures = _relative_error(tally), tally.measures()
        row = {"mean_error": _text(mean, ".6g"), "sd_error": _text(sd, ".6g")}
        row["failed"] = str(tally.failed)
        if design.coverage:
            row["coverage"] = _text(measures["coverage"], ".6g")
        if design.has_tests:
            row["rejected"] = _text(measures["rejected"], ".6g")
        rows.append({**dict(zip(LABEL_NAMES, tally.cell.labels, strict=True)), **row})
    return rows


def printed_table(design: Design, tallies: Sequence[Tally]) -> str:
    paper, tallies = paper_figures(design), _in_table_order(design, tallies)
    rows = [[*LABEL_NAMES, "error (sd)", "failed", "coverage", "rejected", "paper (sd)"]]
    for tally in tallies:
        labels, measures = tally.cell.labels, tally.measures()
        ours = "" if tally.tests else _mean_and_sd(*_relative_error(tally))
        theirs = _mean_and_sd(*paper[labels]) if labels in paper else ""
        shares = (_text(measures[name], ".3f") for name in ("coverage", "rejected"))
        rows.append([*labels, ours, str(tally.failed), *shares, theirs])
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
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    errors = {
        tally.cell.labels: np.divide(tally.absolute_errors.mean_and_error(), design.truth or 1)
        for tally in tallies
        if tally.absolute_errors.count
    }
    estimators = [estimator for estimator in design.estimators if not estimator.recipe.is_test]
    names = [estimator.name for estimator in estimators]
    # An estimator's name sets its colour, and its alpha sets its dashes.
    colours = [colormaps["tab10"](list(dict.fromkeys(names)).index(name) % 10) for name in names]
    dashes = [["-", "--", ":", "-."][names[:i].count(name) % 4] for i, name in enumerate(names)]

    # Fixed margins halve the time, because matplotlib would draw every label to measure it.
    width = LEFT_INCHES + PANEL_INCHES * len(design.outliers) + LEGEND_INCHES
    figure = Figure(figsize=(width, max(4.6, LEGEND_ROW_INCHES * (len(estimators) + 2))))
    left, right = LEFT_INCHES / width, 1 - LEGEND_INCHES / width
    figure.subplots_adjust(left, bottom=0.11, right=right, top=0.93, wspace=0.06)
    panels = figure.subplots(1, len(design.outliers), sharey=True, squeeze=False)[0]
    for outliers, ax in zip(design.outliers, panels, strict=True):
        lines = [
            [(n, *errors[key]) for n in design.sizes if (key := e.labels(n, outliers)) in errors]
            for e in estimators
        ]
        ax.set_prop_cycle(color=colours, linestyle=dashes)
        handles = draw_lines(ax, lines, "n", design.sizes)
        ax.set(title=f"{outliers} outliers", yscale="log")
        ax.minorticks_off()
    tick_numbers(panels[0].yaxis)
    panels[0].set_ylabel(f"mean {'relative' if design.truth else 'absolute'} error of L1")
    labels = [name if alpha is None else f"{name}, α = {alpha:g}" for name, alpha in estimators]
    artists = [handle.lines[0] for handle in handles]
    figure.legend(
        artists, labels, loc="center left", bbox_to_anchor=(right, 0.5), fontsize=8, handlelength=3
    )
    return figure


def _in_table_order(design: Design, tallies: Sequence[Tally]) -> list[Tally]:
    """The paper lists each estimator's sizes together, although a study runs a size at a time."""
    by_labels = {tally.cell.labels: tally for tally in tallies}
    return [
        by_labels[estimator.labels(n, outliers)]
        for outliers in design.outliers
        for estimator in design.estimators_for(outliers)
        for n in design.sizes
    ]


def _relative_error(tally: Tally) -> tuple[float, float]:
    """The mean and sd of |1 − estimate / truth|, or of |estimate| if the truth is 0."""
    errors, unit = tally.absolute_errors, tally.cell.truth or 1
    return errors.mean / unit, errors.sd()[0] / unit


def _text(value: float | None, spec: str) -> str:
    return "" if value is None or math.isnan(value) else format(value, spec)


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
