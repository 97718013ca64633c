"""Each cell's relative error, and the table that shows it beside the paper's."""

import csv
import dataclasses
import itertools
import math
from collections.abc import Iterable
from importlib import resources

from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.laws import Normal
from jaxbreg.applications.study.replicates import Line


@dataclasses.dataclass
class Errors:
    """Running moments of |1 − estimate / truth| over the fits that converged."""

    count: int = 0
    failed: int = 0
    total: float = 0
    total_of_squares: float = 0
    intervals: int = 0
    covering: int = 0

    def add(self, line: Line, truth: float) -> None:
        if math.isnan(line.l1):
            self.failed += 1
            return
        error = abs(1 - line.l1 / truth)
        self.count += 1
        self.total += error
        self.total_of_squares += error * error
        self.intervals += not math.isnan(line.lower)
        self.covering += line.lower <= truth <= line.upper

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else math.nan

    @property
    def coverage(self) -> float:
        return self.covering / self.count if self.intervals else math.nan

    @property
    def sd(self) -> float:
        if self.count < 2:
            return math.nan
        return math.sqrt(max(self.total_of_squares - self.total * self.mean, 0) / (self.count - 1))


def tally(design: Design, replicates: Iterable[list[Line]], truth: float) -> dict[Cell, Errors]:
    """Every cell's errors, in the order of the summary."""
    errors = {
        Cell(name, alpha, n, outliers): Errors()
        for outliers in design.outliers
        for name, alpha, _ in design.estimators_for(outliers)
        for n in design.sizes
    }
    for line in itertools.chain.from_iterable(replicates):
        errors[line.cell].add(line, truth)
    return errors


def as_csv(design: Design, errors: dict[Cell, Errors]) -> str:
    rows = [[*Cell._fields, "mean_error", "sd_error", "failed", "coverage"]]
    for cell, error in errors.items():
        mean, sd, coverage = (
            "" if math.isnan(value) else f"{value:.6g}"
            for value in (error.mean, error.sd, error.coverage)
        )
        rows.append([*cell.fields, mean, sd, str(error.failed), coverage])
    return "".join(",".join(row if design.coverage else row[:-1]) + "\n" for row in rows)


def paper_figures(design: Design) -> dict[Cell, tuple[float, float]]:
    """The mean and sd of the error in each cell of the paper's Table 1 that this design shares."""
    if (design.p, design.q) != (Normal(0, 1), Normal(1, 1)):
        return {}
    text = (resources.files(__package__) / "paper_table1.csv").read_text()
    return {
        Cell(name, float(alpha), int(n), int(outliers)): (float(mean or "nan"), float(sd or "nan"))
        for name, alpha, n, outliers, mean, sd in list(csv.reader(text.splitlines()))[1:]
        if outliers == "0" or design.outlier == Normal(0, 100)
    }


def format_table(design: Design, errors: dict[Cell, Errors]) -> str:
    paper = paper_figures(design)
    rows = [[*Cell._fields, "error (sd)", "failed", "coverage", "paper (sd)"]]
    for cell, ours in errors.items():
        coverage = f"{ours.coverage:.3f}" if ours.intervals else ""
        theirs = _mean_and_sd(*paper[cell]) if cell in paper else ""
        error = _mean_and_sd(ours.mean, ours.sd)
        rows.append([*cell.fields, error, str(ours.failed), coverage, theirs])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    )


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
