"""How each estimator did, with Monte Carlo standard errors, in constant memory."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbreg.studies.outcome import Outcome, failure_cause
from jaxbreg.studies.plan import Cell, Plan

MEASURES = "mean", "bias", "sd", "rmse", "coverage", "rejected", "failed"
SUMMARY_COLUMNS = "truth", *MEASURES, *(name + "_se" for name in MEASURES)
TALLIED_AT_ONCE = 1024  # It is fixed, so that rounding does not depend on how the study was run.


class RunningMoments:
    """The mean and the central moments of orders 2 to 4, of values that come in batches.

    The moments are in units of `spread`, which bounds every deviation, so that none overflows.
    """

    def __init__(self) -> None:
        self.count, self.mean, self.spread = 0, math.nan, 0.0
        self._central = 0.0, 0.0, 0.0

    def add(self, values: np.ndarray) -> None:
        if not len(values):
            return
        if not self.count:
            self.mean = float(values.mean())
        count = self.count + len(values)
        mean = self.mean + float((values - self.mean).sum()) / count
        spread = max(self.spread + abs(self.mean - mean), float(np.abs(values - mean).max()))
        shift, m2, m3, m4 = self._rescaled(mean, spread or 1)
        # The binomial theorem moves the earlier moments to the new mean.
        earlier = (
            m2 + shift**2,
            m3 + 3 * shift * m2 + shift**3,
            m4 + 4 * shift * m3 + 6 * shift**2 * m2 + shift**4,
        )
        powers = np.vander((values - mean) / (spread or 1), 5, increasing=True)[:, 2:]
        self._central = tuple((self.count * np.array(earlier) + powers.sum(0)) / count)
        self.count, self.mean, self.spread = count, mean, spread

    def sd(self) -> tuple[float, float]:
        """The standard deviation and its standard error."""
        if self.count < 2:
            return math.nan, math.nan
        bessel = math.sqrt(self.count / (self.count - 1))
        value, error = self.root_mean_square(self.mean)
        return bessel * value, bessel * error

    def mean_and_error(self) -> tuple[float, float]:
        return self.mean, self.sd()[0] / math.sqrt(self.count or 1)

    def root_mean_square(self, centre: float) -> tuple[float, float]:
        """The value about `centre`, and its standard error by the delta method for any law."""
        unit = self.spread + abs(self.mean - centre)
        if self.count < 2:
            return unit, math.nan
        shift, m2, m3, m4 = self._rescaled(centre, unit or 1)
        if (root := math.sqrt(m2 + shift**2)) == 0:
            return 0.0, 0.0
        variance_of_squares = max(m4 - m2**2 + 4 * shift * (m3 + shift * m2), 0)
        return unit * root, unit * math.sqrt(variance_of_squares / (self.count - 1)) / (2 * root)

    def _rescaled(self, centre: float, unit: float) -> tuple[float, float, float, float]:
        """The mean's distance from `centre`, and the central moments, in another unit."""
        (m2, m3, m4), ratio = self._central, self.spread / unit
        return (self.mean - centre) / unit, m2 * ratio**2, m3 * ratio**3, m4 * ratio**4


class Tally:
    """The running totals of one cell. A failed replicate counts only in `failed`."""

    def __init__(self, cell: Cell, plan: Plan) -> None:
        self.cell, self._plan = cell, plan
        self.estimates, self.absolute_errors = RunningMoments(), RunningMoments()
        self.failed = self.tests = self.rejections = self.intervals = self.covering = 0
        self.usual_status = ""
        self.outcomes: list[Outcome] = []

    def add(self, outcomes: Sequence[Outcome]) -> None:
        estimates, statuses, lower, upper, pvalues, _ = zip(*outcomes, strict=True)
        values, low, high, p = np.array([estimates, lower, upper, pvalues])
        estimated, tested = ~np.isnan(values), ~np.isnan(p)
        self.failed += int((~estimated & ~tested).sum())
        self.tests += int(tested.sum())
        self.rejections += int((p <= self._plan.significance).sum())
        self.estimates.add(values[estimated])
        if (truth := self.cell.truth) is not None:
            self.absolute_errors.add(np.abs(values[estimated] - truth))
            self.intervals += int((~np.isnan(low) | ~np.isnan(high)).sum())
            self.covering += int(((low <= truth) & (truth <= high) & estimated).sum())
        self.usual_status = self.usual_status or Counter(statuses).most_common(1)[0][0]
        if self._plan.keeps_outcomes:
            self.outcomes += outcomes

    def measures(self) -> dict[str, float | None]:
        """Each of `SUMMARY_COLUMNS`, or None where it does not apply."""
        estimates, replicates = self.estimates, self._plan.replicates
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


def tally_cells(plan: Plan, replicates: Iterable[list[Outcome]]) -> list[Tally]:
    """A tally of each cell in the plan's order, from all the study's replicates in theirs."""
    tallies, remaining = [], iter(replicates)
    for setting in plan.settings:
        tallies += (current := [Tally(cell, plan) for cell in setting.cells])
        for first in range(0, plan.replicates, TALLIED_AT_ONCE):
            batch = itertools.islice(remaining, min(TALLIED_AT_ONCE, plan.replicates - first))
            for tally, outcomes in zip(current, zip(*batch, strict=True), strict=True):
                tally.add(outcomes)
    next(remaining, None)  # A generator makes its last checks when it ends.
    return tallies


def total_failures(tallies: Iterable[Tally]) -> dict[str, str]:
    """The usual cause, for each estimator that failed on every replicate of a setting."""
    failing = (tally for tally in tallies if not (tally.estimates.count or tally.tests))
    return {tally.cell.labels[0]: failure_cause(tally.usual_status) for tally in failing}


def _share(events: int, count: int) -> tuple[float, float]:
    share = events / count
    return share, math.sqrt(share * (1 - share) / count)
