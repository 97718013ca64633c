"""Whether two tables differ, by how much, in which columns and in which rows."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.batch.cores import map_in_threads
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.gaps import gaps_by_column, grid_note
from jaxbreg.data.inputs import generator
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, equal_bins
from jaxbreg.data.rows import Data
from jaxbreg.estimators import readout
from jaxbreg.estimators.divergence import Distance
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.learner.terms import TermSum
from jaxbreg.estimators.permutation.two_sample_test import TwoSampleTest, run_test
from jaxbreg.estimators.phi import L1
from jaxbreg.estimators.readout import Evaluation
from jaxbreg.tables.findings.finding import LEVEL, Finding
from jaxbreg.tables.findings.search import find
from jaxbreg.tables.pairs import Pair, left_out_of_comparison

MANY_ROWS = 40_000  # Past this, fewer permutations and counted columns keep the time down.
# A long column is counted into `CELLS` bins, and `OWN_CELLS` repeated values get a bin each.
CELLS, OWN_CELLS = 300, 2000
CLEAR_REJECTION = 0.005  # A p-value this small overrules a model that found no difference.

Fitted = tuple[TermSum, Evaluation]


class ColumnDistance(NamedTuple):
    """One column's own distances. Its p-value is adjusted for the number of columns.

    `wasserstein` is in the column's units, or in seconds, and `ks` is the largest gap between the
    distribution functions. Both are of its numbers or dates alone, and None if a table has none.
    """

    name: str
    l1: float
    interval: tuple[float, float]
    pvalue: float
    wasserstein: float | None = None
    ks: float | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found.

    Attributes:
        distance, test: of all the columns together.
        findings: a `Finding` for each way in which they differ, the largest first.
        columns: a `ColumnDistance` for each, the farthest first.
        log_ratios: log(p / q) at each row of x, and at each row of y. The rows of x that are
            least like y have the largest, and those of y that are least like x the smallest.
            A row of weight 0 has NaN.
        left_out: identifiers, free text, and times that only say which table a row is in.
        pair: the encoded tables, which `to_html` draws.
    """

    distance: Distance
    test: TwoSampleTest
    columns: list[ColumnDistance]
    log_ratios: tuple[np.ndarray, np.ndarray]
    left_out: list[str]
    findings: list[Finding]
    pair: Pair

    def to_html(self) -> str:
        """The report that a notebook shows: one page, with no script and nothing to fetch."""
        from jaxbreg.tables.report.markup import as_html
        from jaxbreg.tables.report.pages import pair_report

        return as_html(pair_report(self))

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        rows = (
            f"  {c.name}: L1 {c.l1:.3g}, adjusted p = {c.pvalue:.3g}" for c in self.columns[:10]
        )
        findings = (f"- {finding}" for finding in self.findings[:10])
        head = dataclasses.replace(self.distance, left_out=[]), f"p = {self.test.pvalue:.3g}"
        lines = *map(str, head), *findings, *rows, left_out_of_comparison(self.left_out)
        return "\n".join(filter(None, lines))


@one_blas_thread()
def compare(
    x: object,
    y: object,
    *,
    columns: Sequence[str] | None = None,
    groups: object = None,
    permutations: int | None = None,
    seed: int = 0,
    names: tuple[str, str] = ("x", "y"),
    progress: Callable[[int, int], object] = lambda done, steps: None,
) -> Comparison:
    """How two tables or arrays differ: the findings, and each column's and the whole's distance.

    Args:
        columns: those to compare. By default they are all but identifiers, free text, and times
            that only say which table a row is in. One that a table lacks is the first finding.
        groups, seed: as for `l1_distance`.
        permutations: 999 by default, or 199 for over 40,000 rows.
        names: what the findings call x and y.
        progress: called with the steps done and the steps in all.

    >>> result = jb.compare(np.c_[x, x[::-1]], np.c_[y - 1, y[::-1]], permutations=99)
    >>> result.columns[0].name, result.columns[0].pvalue
    ('column 1', 0.01)
    """
    pair = Pair.of({"x": x, "y": y}, columns, groups, names)
    return compare_pair(pair, permutations, seed, progress)


def compare_pair(
    pair: Pair, permutations: int | None, seed: int, progress: Callable[[int, int], object]
) -> Comparison:
    steps = Steps(pair, seed)
    if permutations is None:
        permutations = 199 if sum(len(s.points) for s in pair.inputs.samples) > MANY_ROWS else 999
    names, done = pair.inputs.encoding.places, itertools.count(1)
    jobs: list[Callable[[], Any]] = [partial(steps.test, permutations), steps.fit, steps.findings]
    jobs += [partial(steps.column, name) for name in names]

    def run(job: Callable[[], Any]) -> Any:
        result = job()
        progress(next(done), len(jobs))
        return result

    progress(0, len(jobs))
    test, fit, findings, *estimates = map_in_threads(run, jobs)
    return steps.comparison(test, fit, findings, dict(zip(names, estimates, strict=True)))


class Steps:
    """The parts of a comparison. They are independent, so any thread may run each."""

    def __init__(self, pair: Pair, seed: int) -> None:
        self.pair, self.seed, self.encoding = pair, seed, pair.inputs.encoding
        self.pool = Pool(*merge_copies(*pair.inputs.samples))

    def test(self, permutations: int) -> TwoSampleTest:
        x, y = self.pair.inputs.samples
        return run_test(x, y, self.encoding, permutations, generator(self.seed))

    def fit(self) -> Fitted:
        return learn(self.pool, generator(self.seed))

    def findings(self) -> list[Finding]:
        return find(self.pool, self.encoding, generator(self.seed), self.pair.names)

    def column(self, name: str) -> readout.Estimate:
        pool = Pool(*(sample.columns(self.encoding.places[name]) for sample in self.pool.samples))
        # Bins hold counts, in which a heavy or a shared row would pass for several observations.
        binnable = all(s.equally_weighted or s.are_counts for s in self.pair.inputs.samples)
        binnable &= pool.groups is None and pool.origins is None
        _, evaluation = learn(_binned(pool) if binnable else pool, generator(self.seed))
        return readout.from_ratio(L1, evaluation)

    def comparison(
        self,
        test: TwoSampleTest,
        fit: Fitted,
        findings: list[Finding],
        by_column: dict[str, readout.Estimate],
    ) -> Comparison:
        """`by_column` must hold every column that the test finds changed."""
        (ratio, evaluation), pair, encoding = fit, self.pair, self.encoding
        value, low, high, note = _overall(evaluation, test, findings, by_column)
        note = f"{note} {grid_note(value, self.pool, encoding, generator(self.seed))}".strip()
        method, left_out = ratio.describe(encoding.names), encoding.left_out
        distance = Distance(value, (low, high), "L1 distance", method, (0, 0), note, left_out)
        gaps = gaps_by_column(self.pool, encoding) if by_column else {}
        # Among many columns chance sets some apart, and no column can differ more than the whole.
        columns = [
            ColumnDistance(
                name,
                min(alone.value, value),
                (min(alone.low, value), alone.high),
                test.columns[name],
                *gaps.get(name, ())[:2],
            )
            for name, alone in by_column.items()
        ]
        columns.sort(key=lambda column: (-column.l1, column.pvalue))
        of_x, of_y = (
            pair.inputs.by_given_row(side, evaluate(ratio, sample.points), np.nan)
            for side, sample in enumerate(pair.inputs.samples)
        )
        findings = pair.absent + findings
        return Comparison(distance, test, columns, (of_x, of_y), left_out, findings, pair)


def changed_columns(test: TwoSampleTest) -> list[str]:
    return [name for name, pvalue in test.columns.items() if max(pvalue, test.pvalue) <= LEVEL]


def _overall(
    evaluation: Evaluation,
    test: TwoSampleTest,
    findings: list[Finding],
    by_column: dict[str, readout.Estimate],
) -> readout.Estimate:
    """L1 of all the columns together, which is at least that of any that the test finds changed."""
    value, low, high, note = readout.from_ratio(L1, evaluation)
    high = max([high, *(min(2 * finding.size, 2.0) for finding in findings)])
    for name in changed_columns(test):
        if (alone := by_column[name]).value > value:
            value, low, high = alone.value, max(low, alone.low), max(high, alone.high)
            if evaluation.rejected is not None:
                note = f"The value is that of {name} alone, which the model of all columns misses."
    if not value and test.pvalue <= CLEAR_REJECTION:
        high, note = 2.0, "The test finds a difference that the model does not, of unknown size."
    return readout.Estimate(value, low, high, f"{note} {test.note}".strip())


def _binned(pool: Pool) -> Pool:
    """A column, and any flag beside it, as counts in narrow cells. A common value has its own."""
    if len(pool.points) <= MANY_ROWS / 2:
        return pool
    column = Ranking.of(pool.points[:, 0])
    commonest = np.argsort(-column.counts, kind="stable")[: None if pool.categorical else OWN_CELLS]
    is_alone = np.zeros(len(column.values), bool)
    is_alone[commonest] = column.counts[commonest] > 1
    starts = np.diff(equal_bins(column.ranks, CELLS), prepend=-1) > 0
    bins = np.cumsum(starts | is_alone | np.roll(is_alone, 1))[column.of_row]
    cells = 2 * bins + pool.points[:, 1:].sum(1)
    _, member, cell = np.unique(cells, return_index=True, return_inverse=True)

    def counted(weights: np.ndarray, size: float) -> Data:
        mass = np.bincount(cell, weights)
        return Data(pool.points[member[mass > 0]], mass[mass > 0], size, None, pool.categorical)

    return Pool(counted(pool.p, pool.x.size), counted(pool.q, pool.y.size))
