"""Each cell's relative error, and the table that shows it beside the paper's."""

import csv
import dataclasses
import math
from importlib import resources

import numpy as np

from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.estimators import Estimates
from jaxbreg.applications.study.laws import Normal


@dataclasses.dataclass
class Errors:
    """Running moments of |1 − estimate / truth| over the fits that converged."""

    count: int = 0
    failed: int = 0
    total: float = 0
    total_of_squares: float = 0
    intervals: int = 0
    covering: int = 0

    def add(self, estimates: Estimates, truth: float) -> None:
        l1, _, interval = estimates
        self.intervals += np.isfinite(interval[:, 0]).sum()
        self.covering += ((interval[:, 0] <= truth) & (truth <= interval[:, 1])).sum()
        errors = np.abs(1 - l1[np.isfinite(l1)] / truth)
        self.count += len(errors)
        self.failed += len(l1) - len(errors)
        self.total += errors.sum()
        self.total_of_squares += np.square(errors).sum()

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
        rows.append([*cell_fields(cell), error, str(ours.failed), coverage, theirs])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    )


def cell_fields(cell: Cell) -> list[str]:
    alpha = "" if cell.alpha is None else f"{cell.alpha:.12g}"
    return [cell.estimator, alpha, str(cell.n), str(cell.outliers)]


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
