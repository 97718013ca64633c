"""A config's study in the paper's form: the mean and sd of the relative error in each cell."""

import csv
import dataclasses
import math
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxbreg.atomic import replacing
from jaxbreg.config import Entry, InputError
from jaxbreg.plots.axes import tick_numbers
from jaxbreg.studies.configs.design import Design, setting_keys
from jaxbreg.studies.layout import Layout, Point
from jaxbreg.studies.outcome import Fields, failure_notices
from jaxbreg.studies.results import Row, Study, plain_table
from jaxbreg.theory.laws import Univariate, true_l1

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CONFIG = "config.toml"
LABELS = "estimator", "alpha", "n", "outliers"
LEFT_INCHES, PANEL_INCHES, LEGEND_INCHES, LEGEND_ROW_INCHES = 0.8, 3.4, 3.3, 0.18


class ConfigLayout(Layout):
    """The keys, headings and record of a config's folder."""

    option, keeps_outcomes = "--out", False

    def __init__(self, path: Path) -> None:
        config, self._content = Entry.read(path), path.read_bytes()
        self.design = design = Design.parse(config)
        self.identity = {"true_l1": true_l1(design.p, design.q), "config": config.value}
        self.columns = {"l1": "estimate", "status": "status"}
        self._measures = ["mean_error", "sd_error", "failed"]
        if design.coverage:
            self.columns |= {"lower": "lower", "upper": "upper"}
            self._measures.append("coverage")
        if any(estimator.recipe.is_test for estimator in design.estimators):
            self.columns |= {"pvalue": "pvalue"}
            self._measures.append("rejected")

    def key(self, seed: int, point: Point) -> np.ndarray:
        return setting_keys(seed, int(point["n"].name), int(point["outliers"].name))

    def labels(self, name: str, point: Point) -> dict[str, str]:
        name, _, alpha = name.partition(", α = ")
        return dict(
            zip(LABELS, (name, alpha, point["n"].name, point["outliers"].name), strict=True)
        )

    def adjustment(self, name: str, point: Point) -> Callable[[Fields], Fields] | None:
        return self.design.correction(name, int(point["n"].name), int(point["outliers"].name))

    def owns(self, record: Mapping[str, object]) -> bool:
        try:
            return Design.parse(Entry(record.get("config"))) == self.design
        except InputError:
            return False

    def claim(self, folder: Path) -> Path | None:
        if not (copy := folder / CONFIG).exists():
            with replacing(copy) as file:
                file.write(self._content)
        return None if self.owns({"config": Entry.read(copy).value}) else copy

    def code_may_change(self, is_whole: bool) -> bool:
        """A score and a model fix an estimator, but a later release may improve any other."""
        return not is_whole and any(e.recipe.model is None for e in self.design.estimators)

    def summary(self, result: Study) -> list[Row]:
        return [
            row["labels"] | {name: _text(row[name]) for name in self._measures}
            for row in _with_errors(self.design, result)
        ]


def printed_table(design: Design, result: Study) -> str:
    paper = paper_figures(design)
    rows = [[*LABELS, "error (sd)", "failed", "coverage", "rejected", "paper (sd)"]]
    for row in _with_errors(design, result):
        labels, is_test = tuple(row["labels"].values()), row["rejected"] is not None
        ours = "" if is_test else _mean_and_sd(row["mean_error"], row["sd_error"])
        theirs = _mean_and_sd(*paper[labels]) if labels in paper else ""
        counts = (_text(row[name], ".3f") for name in ("failed", "coverage", "rejected"))
        rows.append([*labels, ours, *counts, theirs])
    kind = "Relative" if design.truth else "Absolute"
    head = f"{kind} error against the true L1 of {design.truth:.6g}, over the fits that converged:"
    return "\n".join([head, "", plain_table(rows), *failure_notices(result.errors)])


def paper_figures(design: Design) -> dict[tuple[str, ...], tuple[float, float]]:
    """The error's mean and sd in each cell of the paper's Table 1 that the design shares."""
    if (design.p, design.q) != (Univariate("normal", 0, 1), Univariate("normal", 1, 1)):
        return {}
    _, *lines = (resources.files(__package__) / "paper_table1.csv").read_text().splitlines()
    same_outliers = (design.outlier, design.outliers_in) == (Univariate("normal", 0, 100), "both")
    return {
        (*labels, outliers): (float(mean or "nan"), float(sd or "nan"))
        for *labels, outliers, mean, sd in csv.reader(lines)
        if outliers == "0" or same_outliers
    }


def error_figure(design: Design, result: Study) -> "Figure":
    """The study's plot of error against n, in a panel for each count of outliers."""
    from matplotlib.figure import Figure

    # Fixed margins halve the time, because matplotlib would draw every label to measure it.
    width = LEFT_INCHES + PANEL_INCHES * len(design.outliers) + LEGEND_INCHES
    figure = Figure(figsize=(width, max(4.6, LEGEND_ROW_INCHES * (len(design.estimators) + 2))))
    left, right = LEFT_INCHES / width, 1 - LEGEND_INCHES / width
    figure.subplots_adjust(left, bottom=0.11, right=right, top=0.93, wspace=0.06)
    panels = figure.subplots(1, len(design.outliers), sharey=True, squeeze=False)[0]
    # Estimators that a panel may lack come last, so that the others keep their colours.
    everywhere = [estimator.title for estimator in design.estimators_for(0)]
    rows = [row for row in _with_errors(design, result) if row["rejected"] is None]
    rows.sort(key=lambda row: row["estimator"] not in everywhere)
    for outliers, ax in zip(design.outliers, panels, strict=True):
        some = [row for row in rows if row["outliers"] == outliers]
        dataclasses.replace(result, summary=some).plot("mean_error", "n", ax)
        ax.set(title=f"{outliers} outliers", yscale="log", ylabel="")
        ax.minorticks_off()
        ax.get_legend().remove()
        if outliers == max(design.outliers):
            names = dict.fromkeys(row["estimator"] for row in some)
            figure.legend(
                [bars.lines[0] for bars in ax.containers], names, loc="center right", fontsize=8
            )
    tick_numbers(panels[0].yaxis)
    panels[0].set_ylabel(f"mean {'relative' if design.truth else 'absolute'} error of L1")
    return figure


def _with_errors(design: Design, result: Study) -> list[Row]:
    """The summary with the paper's relative error, in its order: by outliers, estimator and n."""
    rows, unit = [], design.truth or 1
    for row, tally in zip(result.summary, result.tallies, strict=True):
        (mean, error), (sd, _) = tally.absolute_errors.mean_and_error(), tally.absolute_errors.sd()
        errors = {"mean_error": mean / unit, "mean_error_se": error / unit, "sd_error": sd / unit}
        rows.append(row | errors | {"labels": tally.cell.labels})
    titles = [estimator.title for estimator in design.estimators]
    return sorted(
        rows,
        key=lambda row: (design.outliers.index(row["outliers"]), titles.index(row["estimator"])),
    )


def _text(value: float | None, spec: str = ".6g") -> str:
    if value is None or math.isnan(value):
        return ""
    return str(value) if isinstance(value, int) else format(value, spec)


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
