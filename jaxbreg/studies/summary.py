"""How each estimator did, with Monte Carlo standard errors, in constant memory."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Cell, Plan, Replicate

MEASURES = "mean", "bias", "sd", "rmse", "coverage", "rejected", "failed"
SUMMARY_COLUMNS = "truth", *MEASURES, *(name + "_se" for name in MEASURES)
TALLIED_AT_ONCE = 1024  # It is fixed, so that rounding does not depend on how the study was run.


class RunningMoments:
    """The mean and spread of values that come in batches, with their standard errors.

    It sums the powers of the values in the first batch's units, so that none overflows or cancels.
    """

    def __init__(self) -> None:
        self.count, self._origin, self._unit, self._sums = 0, math.nan, 1.0, np.zeros(5)

    def add(self, values: np.ndarray) -> None:
        if len(values) and not self.count:
            self._origin = float(values.mean())
            self._unit = float(np.ptp(values)) or abs(self._origin) or 1.0
        self.count += len(values)
        self._sums += np.vander((values - self._origin) / self._unit, 5, increasing=True).sum(0)

    @property
    def mean(self) -> float:
        return self._origin + self._unit * float(self._sums[1]) / (self.count or 1)

    def mean_and_error(self) -> tuple[float, float]:
        return self.mean, self.sd()[0] / math.sqrt(self.count or 1)

    def sd(self) -> tuple[float, float]:
        """The standard deviation and its standard error."""
        bessel = math.sqrt(self.count / (self.count - 1)) if self.count > 1 else math.nan
        value, error = self.root_mean_square(self.mean)
        return bessel * value, bessel * error

    def root_mean_square(self, centre: float) -> tuple[float, float]:
        """The value about `centre`, and its standard error by the delta method for any law."""
        if self.count < 2:
            return abs(self.mean - centre), math.nan
        _, a, b, c, d = (self._sums / self.count).tolist()
        m2, m3 = max(b - a**2, 0), c - 3 * a * b + 2 * a**3
        m4, shift = d - 4 * a * c + 6 * a**2 * b - 3 * a**4, (self.mean - centre) / self._unit
        if not (root := math.hypot(math.sqrt(m2), shift)):
            return 0.0, 0.0
        variance = ((m4 - m2**2) / root + 4 * shift / root * (m3 + shift * m2)) / (4 * root)
        return self._unit * root, self._unit * math.sqrt(max(variance, 0) / (self.count - 1))


class Tally:
    """The running totals of one cell. A failed replicate counts only in `failed`."""

    def __init__(self, cell: Cell, significance: float, keeps_outcomes: bool) -> None:
        self.cell, self._significance, self._keeps_outcomes = cell, significance, keeps_outcomes
        self.estimates, self.absolute_errors = RunningMoments(), RunningMoments()
        self.count = self.failed = self.tests = self.rejections = self.intervals = self.covering = 0
        self.usual_status = ""
        self.outcomes: list[Outcome] = []

    def add(self, outcomes: Sequence[Outcome]) -> None:
        estimates, statuses, lower, upper, pvalues, _ = zip(*outcomes, strict=True)
        values, low, high, p = np.array([estimates, lower, upper, pvalues])
        estimated, tested = ~np.isnan(values), ~np.isnan(p)
        self.count += len(outcomes)
        self.failed += int((~estimated & ~tested).sum())
        self.tests += int(tested.sum())
        self.rejections += int((p <= self._significance).sum())
        self.estimates.add(values[estimated])
        if (truth := self.cell.truth) is not None:
            self.absolute_errors.add(np.abs(values[estimated] - truth))
            self.intervals += int((~np.isnan(low) | ~np.isnan(high)).sum())
            self.covering += int(((low <= truth) & (truth <= high) & estimated).sum())
        self.usual_status = self.usual_status or Counter(statuses).most_common(1)[0][0]
        if self._keeps_outcomes:
            self.outcomes += outcomes

    def measures(self) -> dict[str, float | None]:
        """Each of `SUMMARY_COLUMNS`, or None where it does not apply."""
        estimates, replicates = self.estimates, self.count
        truth = self.cell.truth if estimates.count else None
        mean, mean_error = estimates.mean_and_error()
        pairs = {
            "mean": (mean, mean_error),
            "sd": estimates.sd(),
            "failed": (self.failed, replicates * _share(self.failed, replicates)[1]),
        }
        if self.tests:
            pairs["rejected"] = _share(self.rejections, self.tests)
        if truth is not None:
            pairs |= {"bias": (mean - truth, mean_error), "rmse": estimates.root_mean_square(truth)}
            if self.intervals:
                pairs["coverage"] = _share(self.covering, estimates.count)
        row = dict.fromkeys(SUMMARY_COLUMNS) | {"truth": truth}
        for name, pair in pairs.items():
            row[name], row[name + "_se"] = (None if math.isnan(part) else part for part in pair)
        return row


def tally_cells(
    plan: Plan, replicates: Iterable[Replicate], significance: float, keeps_outcomes: bool
) -> list[Tally]:
    """A tally of each cell in the plan's order, from all the study's replicates in theirs."""
    tallies, remaining = [], iter(replicates)
    for setting in plan.settings:
        tallies += (
            current := [Tally(cell, significance, keeps_outcomes) for cell in setting.cells]
        )
        for first in range(0, plan.replicates, TALLIED_AT_ONCE):
            batch = itertools.islice(remaining, min(TALLIED_AT_ONCE, plan.replicates - first))
            for tally, outcomes in zip(current, zip(*batch, strict=True), strict=True):
                tally.add(outcomes)
    next(remaining, None)  # A generator makes its last checks when it ends.
    return tallies


def _share(events: int, count: int) -> tuple[float, float]:
    share = events / count
    return share, math.sqrt(share * (1 - share) / count)
