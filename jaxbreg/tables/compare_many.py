"""One reference against many samples."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.batch.cores import map_in_threads, one_blas_thread
from jaxbreg.data.inputs import generator, whole_number
from jaxbreg.estimators import readout
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.permutation.two_sample_test import (
    MOST_PERMUTATIONS,
    TwoSampleTest,
    run_test,
)
from jaxbreg.estimators.readout import L1
from jaxbreg.tables.compare import (
    FEW_PERMUTATIONS,
    PERMUTATIONS,
    Comparison,
    Pair,
    assembled,
    changed_columns,
    column_distance,
)
from jaxbreg.tables.findings.finding import LEVEL, Finding
from jaxbreg.tables.findings.search import find

MOST_SAMPLES = 500
# A test may stop after a stage in which over `EXCEEDANCES` labellings do as well as the true one.
EXCEEDANCES = 10
STAGE_RATIO = 10  # The last stage is so many times the one before, which thus adds little time.
PERMUTATIONS_EACH = 100  # With this many for each sample, an adjusted p-value can reach 0.01.


class SampleDistance(NamedTuple):
    """One sample against the reference. If it could not be compared, its figures are NaN.

    Attributes:
        name: its key or position among the samples.
        l1, interval: as `compare` gives them for the pair.
        pvalue: adjusted for the number of samples, by Holm's method.
        findings: as `compare` gives them for the pair, but only absent columns if `pvalue` is
            above 0.05.
        note: any remark on the distance or the test, or why it could not be compared.
        test: the pair's own test, whose p-value is not adjusted.
    """

    name: Any
    l1: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    pvalue: float = math.nan
    findings: Sequence[Finding] = ()
    note: str = ""
    test: TwoSampleTest | None = None

    @classmethod
    def of(cls, name: Any, comparison: Comparison) -> "SampleDistance":
        distance, test, findings = comparison.distance, comparison.test, comparison.findings
        return cls(
            name, distance.value, distance.interval, test.pvalue, findings, distance.note, test
        )

    @property
    def column(self) -> str | None:
        """The leading column or columns: those of the first finding."""
        return ", ".join(self.findings[0].columns) if self.findings else None

    @property
    def absent(self) -> list[Finding]:
        """The findings on columns that it or the reference lacks."""
        return [finding for finding in self.findings if finding.kind == "absent"]


@one_blas_thread()
def compare_many(
    reference: object,
    samples: Mapping[Any, Any] | Sequence[Any],
    *,
    columns: Sequence[str] | None = None,
    groups: object = None,
    permutations: int | None = None,
    seed: int = 0,
    progress: Callable[[int, int], object] = lambda done, steps: None,
    each: Callable[[Any, Comparison], object] = lambda name, comparison: None,
) -> list[SampleDistance]:
    """The L1 distance and the test between a reference and each of up to 500 samples.

    It returns a named tuple for each, in order: `name`, `l1`, `interval`, `pvalue` (adjusted for
    their number), `findings`, `note` and `test`. A sample that cannot be compared gets
    NaN and the reason in its note. If none can be, the first reason is raised.

    Args:
        reference: an array of shape (n,) or (n, d), a weighted `Sample` or a table.
        samples: a dict or a list of the like.
        groups: the name of a column of labels, or the labels of the reference and of each sample.
        permutations: by default 100 for each sample, and at least 999. A test stops sooner once
            its p-value is plainly not that small.
        columns, seed, progress: as for `compare`.
        each: called, on any thread, with each sample's name and its `Comparison`. That has only
            the columns that differ, and its p-value is not adjusted.

    >>> rows = jb.compare_many(x, {"same": x[::-1], "moved": y})
    >>> [(row.name, row.pvalue < 0.05, row.column) for row in rows]
    [('same', False, None), ('moved', True, 'column 0')]
    """
    if not isinstance(samples, Mapping | list | tuple):
        raise TypeError(f"samples must be a dict or a list, not {type(samples).__name__}.")
    named = list(samples.items() if isinstance(samples, Mapping) else enumerate(samples))
    whole_number(len(named), "The number of samples", 1, MOST_SAMPLES)
    if permutations is None:
        permutations = max(PERMUTATIONS_EACH * len(named) - 1, PERMUTATIONS)
    permutations = whole_number(permutations, "permutations", 1, MOST_PERMUTATIONS)
    labels, done = _labels(groups, len(named)), itertools.count(1)

    def run(place: int) -> SampleDistance:
        name, sample = named[place]
        given = {"the reference": reference, f"sample {name!r}": sample}
        try:
            pair = Pair.of(given, columns, labels[place], ("the reference", "this one"))
        except ValueError as error:
            row = SampleDistance(name, note=str(error))
        else:
            each(name, comparison := _compared(pair, permutations, seed))
            row = SampleDistance.of(name, comparison)
        progress(next(done), len(named))
        return row

    progress(0, len(named))
    rows = map_in_threads(run, range(len(named)))
    if not any(row.test for row in rows):
        raise ValueError(rows[0].note)
    adjusted = iter(holm(np.array([row.test.pvalue for row in rows if row.test])).tolist())
    rows = [row._replace(pvalue=next(adjusted)) if row.test else row for row in rows]
    return [row if row.pvalue <= LEVEL else row._replace(findings=row.absent) for row in rows]


def holm(pvalues: np.ndarray) -> np.ndarray:
    """Adjusted p-values. They hold under any dependence, as that from a shared reference."""
    order = np.argsort(pvalues, kind="stable")
    steps = np.maximum.accumulate(pvalues[order] * np.arange(len(order), 0, -1))
    return np.minimum(steps, 1).round(12)[np.argsort(order)]


def _labels(groups: object, count: int) -> Sequence[object]:
    """`groups` for each pair."""
    if groups is None or np.isscalar(groups):
        return count * [groups]
    if not isinstance(groups, list | tuple) or len(groups) != count + 1:
        raise ValueError(
            f"groups must be the name of a column, or {count + 1} sets of labels: the reference's "
            "and then each sample's."
        )
    first, *others = groups
    return [None if first is None and labels is None else (first, labels) for labels in others]


def _compared(pair: Pair, permutations: int, seed: int) -> Comparison:
    """As in Besag and Clifford's sequential test, stopping at a large p-value keeps the level."""
    pool, (x, y), encoding = pair.pool(), pair.inputs.samples, pair.inputs.encoding
    _, evaluation = fit = learn(pool, generator(seed))
    likely_differ = readout.from_ratio(L1, evaluation).low > 0
    stages = [] if likely_differ or permutations <= FEW_PERMUTATIONS else [FEW_PERMUTATIONS]
    if (shorter := (permutations + 1) // STAGE_RATIO - 1) >= PERMUTATIONS:
        stages.append(shorter)
    for count in *stages, permutations:
        test = run_test(x, y, encoding, count, generator(seed))
        if round(test.pvalue * (count + 1)) > EXCEEDANCES:
            break
    columns = [column_distance(pair, pool, name, seed) for name in changed_columns(test)]
    findings = find(pool, encoding, generator(seed), pair.names)
    return assembled(pair, pool, test, fit, findings, columns, seed)
