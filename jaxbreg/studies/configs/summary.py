"""A config's errors in each cell, and the table that shows it beside the paper's."""

import csv
import dataclasses
import itertools
import math
from collections.abc import Iterable
from importlib import resources

from jaxbreg.studies.configs.design import Cell, Design
from jaxbreg.studies.outcome import Outcome, complaint, explain
from jaxbreg.studies.typesetting import plain_table
from jaxbreg.theory.laws import NormalLaw, true_l1

SIGNIFICANCE = 0.05
NULL_L1 = 1e-9  # below this, p and q are one law


@dataclasses.dataclass
class Errors:
    """Running moments of |1 − estimate / truth|, or of |estimate| if the truth is 0."""

    count: int = 0
    failed: int = 0
    total: float = 0
    total_of_squares: float = 0
    intervals: int = 0
    covering: int = 0
    tests: int = 0
    rejecting: int = 0
    cause: str = ""  # the status of the last failure

    def add(self, outcome: Outcome, truth: float) -> None:
        if outcome.failed:
            self.failed, self.cause = self.failed + 1, outcome.status
        elif math.isnan(outcome.estimate):
            self.tests += 1
            self.rejecting += outcome.pvalue <= SIGNIFICANCE
        else:
            error = abs(1 - outcome.estimate / truth if truth else outcome.estimate)
            self.count += 1
            self.total += error
            self.total_of_squares += error * error
            self.intervals += not math.isnan(outcome.lower)
            self.covering += outcome.lower <= truth <= outcome.upper

    @property
    def rejected(self) -> float:
        return self.rejecting / self.tests if self.tests else math.nan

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


def truth_of(design: Design) -> float:
    truth = true_l1(design.p, design.q)
    return truth if truth >= NULL_L1 else 0.0


def tally(design: Design, replicates: Iterable[list[Outcome]]) -> dict[Cell, Errors]:
    """Every cell's errors, in the order of the summary."""
    errors = {
        Cell(name, alpha, n, outliers): Errors()
        for outliers in design.outliers
        for name, alpha in design.estimators_for(outliers)
        for n in design.sizes
    }
    truth, own = truth_of(design), [[errors[c] for c in design.cells(*s)] for s in design.settings]
    for index, outcomes in enumerate(replicates):
        for cell, outcome in zip(own[index // design.replicates], outcomes, strict=True):
            cell.add(outcome, truth)
    return errors


def as_csv(design: Design, errors: dict[Cell, Errors]) -> str:
    def text(value: float) -> str:
        return "" if math.isnan(value) else f"{value:.6g}"

    shares = ["coverage"] * bool(design.coverage) + ["rejected"] * design.has_tests
    rows = [[*Cell._fields, "mean_error", "sd_error", "failed", *shares]]
    for cell, error in errors.items():
        rest = (text(getattr(error, name)) for name in shares)
        rows.append([*cell.fields, text(error.mean), text(error.sd), str(error.failed), *rest])
    return "".join(",".join(row) + "\n" for row in rows)


def paper_figures(design: Design) -> dict[Cell, tuple[float, float]]:
    """The mean and sd of the error in each cell of the paper's Table 1 that this design shares."""
    if (design.p, design.q) != (NormalLaw(0, 1), NormalLaw(1, 1)):
        return {}
    text = (resources.files(__package__) / "paper_table1.csv").read_text()
    return {
        Cell(name, float(alpha), int(n), int(outliers)): (float(mean or "nan"), float(sd or "nan"))
        for name, alpha, n, outliers, mean, sd in list(csv.reader(text.splitlines()))[1:]
        if outliers == "0" or (design.outlier, design.outliers_in) == (NormalLaw(0, 100), "both")
    }


def report(design: Design, errors: dict[Cell, Errors]) -> str:
    paper, truth, causes = paper_figures(design), truth_of(design), {}
    rows = [[*Cell._fields, "error (sd)", "failed", "coverage", "rejected", "paper (sd)"]]
    for cell, ours in errors.items():
        shares = ("" if math.isnan(s) else f"{s:.3f}" for s in (ours.coverage, ours.rejected))
        theirs = _mean_and_sd(*paper[cell]) if cell in paper else ""
        error = "" if ours.tests else _mean_and_sd(ours.mean, ours.sd)
        rows.append([*cell.fields, error, str(ours.failed), *shares, theirs])
        if ours.failed == design.replicates:
            causes[cell.estimator] = explain(ours.cause)
    kind = "Relative" if truth else "Absolute"
    head = f"{kind} error against the true L1 of {truth:.6g}, over the fits that converged:\n"
    return "\n".join([head, plain_table(rows), *itertools.starmap(complaint, causes.items())])


def _mean_and_sd(mean: float, sd: float) -> str:
    return "-" if math.isnan(mean) else f"{mean:.3f} ({sd:.3f})".removesuffix(" (nan)")
