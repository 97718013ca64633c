"""Whether two tables differ, by how much, in which columns and in which rows."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.batch.cores import map_in_threads, one_blas_thread
from jaxbreg.core.sample import Sample
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.frames.encoding import Field
from jaxbreg.data.frames.table import DAY, Table
from jaxbreg.data.gaps import Gaps, grid_note
from jaxbreg.data.inputs import Inputs, generator
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, equal_bins
from jaxbreg.data.rows import Data
from jaxbreg.estimators import readout
from jaxbreg.estimators.divergence import Distance
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.learner.terms import TermSum
from jaxbreg.estimators.permutation.two_sample_test import TwoSampleTest, run_test
from jaxbreg.estimators.readout import L1, Evaluation
from jaxbreg.extras import require
from jaxbreg.tables.findings.finding import LEVEL, Finding, listed
from jaxbreg.tables.findings.search import SEPARATING, find

# Only its name says that a number is a time, or that a clock shows the time of day and no duration.
TIME_NAME = re.compile(r"year|quarter|month|week|day|hour|(.+ )?(date|timestamp|time of day)|.+ at")
CLOCK_NAME = re.compile(r"at|clock|((start|end|event|log|local|arrival|departure) )?time")
YEAR_NAME = re.compile(r"\b(year|yr|fy|season|wave)\b")
YEARS = 1800, 2200

MANY_ROWS = 40_000  # Past this, fewer permutations keep the time down.
PERMUTATIONS, FEW_PERMUTATIONS = 999, 199
UNBINNED_ROWS = 20_000  # A column with more rows is long, and fitting each of them would be slow.
# A long column is counted into `CELLS` bins, and `OWN_CELLS` repeated values get a bin each.
CELLS, OWN_CELLS = 300, 2000
SHOWN = 10  # findings or columns, in the text of a `Comparison`
CLEAR_REJECTION = 0.005  # A p-value this small overrules a model that found no difference.


class Pair(NamedTuple):
    """The columns that two samples share, the samples' names, and findings on the other columns."""

    inputs: Inputs
    names: tuple[str, str]
    absent: list[Finding]

    @classmethod
    def of(
        cls,
        given: Mapping[str, object],
        columns: Sequence[str] | None,
        groups: object,
        names: tuple[str, str],
    ) -> "Pair":
        """`given` has the names for errors, and `names` those for findings."""
        chosen = None if columns is None else [*map(str, np.atleast_1d(np.array(columns, object)))]
        label = str(groups) if np.isscalar(groups) else None
        of_x, of_y = (
            [name for name in _columns(sample) if name != label and name in (chosen or [name])]
            for sample in given.values()
        )
        absent = []
        if of_x and of_y and (unshared := set(of_x) ^ set(of_y)):
            if unshared.issuperset(of_x):
                raise ValueError(
                    f"{' and '.join(given)} share no column. The first has {listed(of_x)}, and "
                    f"the second {listed(of_y)}."
                )
            extras = ([name for name in side if name in unshared] for side in (of_x, of_y))
            absent = [_absent(extra, side, names) for side, extra in enumerate(extras) if extra]
            given = {name: _without(sample, unshared) for name, sample in given.items()}
            chosen = chosen and [name for name in chosen if name not in unshared]
        inputs = Inputs.of(given, chosen, groups=groups)
        return cls(inputs if chosen else _without_batch_times(inputs), names, absent)

    def pool(self) -> Pool:
        return Pool(*merge_copies(*self.inputs.samples))

    def field(self, name: str) -> Field:
        return next(field for field in self.inputs.encoding.fields if field.name == name)


def left_out_of_comparison(columns: Sequence[str]) -> str:
    """A remark on a comparison's `left_out`, or ""."""
    names = ", ".join(columns)
    return f"left out as batch times, identifiers or free text: {names}" if columns else ""


def _columns(sample: Any) -> dict[str, Any]:
    """A table's names as text and as they are. An array has none."""
    table = sample.given_points if isinstance(sample, Sample) else sample
    if hasattr(table, "column_names"):  # This is any table of pyarrow's.
        table = table.column_names
    elif hasattr(table, "collect_schema"):
        table = table.collect_schema()
    else:
        table = getattr(table, "columns", ())
    return {str(name): name for name in table}


def _without(sample: Any, columns: Collection[str]) -> object:
    if isinstance(sample, Sample):
        points = _without(sample.given_points, columns)
        return Sample(points, sample.given_weights, sample.given_size)
    if isinstance(sample, Table):
        return Table({name: sample[name] for name in sample if name not in columns})
    dropped = [name for text, name in _columns(sample).items() if text in columns]
    if hasattr(sample, "drop_columns"):
        return sample.drop_columns(dropped)
    return require("narwhals", "Reading data frames").from_native(sample).drop(dropped).to_native()


def _absent(columns: list[str], side: int, names: Sequence[str]) -> Finding:
    subject = "column" if len(columns) == 1 else "columns"
    text = f"{names[1 - side]} lacks the {subject} {listed(columns)}, which {names[side]} has."
    return Finding("absent", tuple(columns), text, 1.0, (1.0 - side, float(side)), 0.0, {})


def _tells_time(field: Field) -> bool:
    """Whether it holds dates, times of day, or numbers of the calendar such as years."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[^\W_a-z]+", field.name)).casefold()
    if field.kind != "number":
        return field.kind == "date"
    if field.style == "clock" and CLOCK_NAME.fullmatch(words):
        return 0 <= field.fill < DAY
    is_year = YEAR_NAME.search(words) and YEARS[0] <= field.fill <= YEARS[1]
    return bool(is_year or TIME_NAME.fullmatch(words))


def _without_batch_times(inputs: Inputs) -> Inputs:
    """A time that says which table a row is in counts as an identifier, if other columns remain."""
    encoding, pool = inputs.encoding, Pool(*inputs.samples)
    places = encoding.places
    dates = [
        field.name
        for field in encoding.fields
        if _tells_time(field)
        and (gaps := Gaps.of(pool, places[field.name]))
        and gaps.ks >= SEPARATING
    ]
    if len(dates) in (0, len(places)):
        return inputs
    # As of any identifier, the flag of its missing cells and words is kept.
    fields = [
        dataclasses.replace(field, kind="identifier", origin=0) if field.name in dates else field
        for field in encoding.fields
        if field.flagged or field.name not in dates
    ]
    kept = [j for name, columns in places.items() for j in columns[name in dates :]]
    return inputs._replace(
        samples=[sample.columns(kept) for sample in inputs.samples],
        encoding=dataclasses.replace(encoding, fields=fields, left_out=encoding.left_out + dates),
        precisions=[inputs.precisions[j] for j in kept],
    )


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
            f"  {c.name}: L1 {c.l1:.3g}, adjusted p = {c.pvalue:.3g}" for c in self.columns[:SHOWN]
        )
        findings = (f"- {finding}" for finding in self.findings[:SHOWN])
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
    pool, (x, y), encoding = pair.pool(), pair.inputs.samples, pair.inputs.encoding
    if permutations is None:
        permutations = (
            FEW_PERMUTATIONS if len(x.points) + len(y.points) > MANY_ROWS else PERMUTATIONS
        )
    jobs: list[Callable[[], Any]] = [
        partial(run_test, x, y, encoding, permutations, generator(seed)),
        partial(learn, pool, generator(seed)),
        partial(find, pool, encoding, generator(seed), pair.names),
        *(partial(column_distance, pair, pool, name, seed) for name in encoding.places),
    ]
    done = itertools.count(1)

    def run(job: Callable[[], Any]) -> Any:
        result = job()
        progress(next(done), len(jobs))
        return result

    progress(0, len(jobs))
    test, fit, findings, *columns = map_in_threads(run, jobs)
    return assembled(pair, pool, test, fit, findings, columns, seed)


def column_distance(pair: Pair, pool: Pool, name: str, seed: int) -> ColumnDistance:
    """One column's distances, as yet without its p-value."""
    places = pair.inputs.encoding.places[name]
    pool = Pool(*(sample.columns(places) for sample in pool.samples))
    # Bins hold counts, in which a heavy or a shared row would pass for several observations.
    binnable = all(s.equally_weighted or s.are_counts for s in pair.inputs.samples)
    binnable &= pool.groups is None and pool.origins is None
    _, evaluation = learn(_binned(pool) if binnable else pool, generator(seed))
    value, low, high, _ = readout.from_ratio(L1, evaluation)
    is_ordered = pair.field(name).kind in ("number", "date")
    gaps = Gaps.of(pool, list(range(len(places)))) if is_ordered else None
    return ColumnDistance(name, value, (low, high), np.nan, *(gaps or ())[:2])


def assembled(
    pair: Pair,
    pool: Pool,
    test: TwoSampleTest,
    fit: tuple[TermSum, Evaluation],
    findings: list[Finding],
    columns: list[ColumnDistance],
    seed: int,
) -> Comparison:
    """`columns` must hold every one that the test finds changed."""
    (ratio, evaluation), encoding = fit, pair.inputs.encoding
    value, low, high, note = _overall(evaluation, test, findings, columns)
    note = f"{note} {grid_note(value, pool, encoding, generator(seed))}".strip()
    method, left_out = ratio.describe(encoding.names), encoding.left_out
    distance = Distance(value, (low, high), "L1 distance", method, (0, 0), note, left_out)
    # Among many columns chance sets some apart, and no column can differ more than the whole.
    columns = [
        column._replace(
            l1=min(column.l1, value),
            interval=(min(column.interval[0], value), column.interval[1]),
            pvalue=test.columns[column.name],
        )
        for column in columns
    ]
    columns.sort(key=lambda column: (-column.l1, column.pvalue))
    of_x, of_y = (
        pair.inputs.by_given_row(side, evaluate(ratio, sample.points), np.nan)
        for side, sample in enumerate(pair.inputs.samples)
    )
    return Comparison(distance, test, columns, (of_x, of_y), left_out, pair.absent + findings, pair)


def changed_columns(test: TwoSampleTest) -> list[str]:
    return [name for name, pvalue in test.columns.items() if max(pvalue, test.pvalue) <= LEVEL]


def _overall(
    evaluation: Evaluation,
    test: TwoSampleTest,
    findings: list[Finding],
    columns: list[ColumnDistance],
) -> readout.Estimate:
    """L1 of all the columns together, which is at least that of any that the test finds changed."""
    value, low, high, note = readout.from_ratio(L1, evaluation)
    high = max([high, *(min(2 * finding.size, 2.0) for finding in findings)])
    changed = changed_columns(test)
    for name, alone, (least, most), *_ in columns:
        if name in changed and alone > value:
            value, low, high = alone, max(low, least), max(high, most)
            if evaluation.rejected is not None:
                note = f"The value is that of {name} alone, which the model of all columns misses."
    if not value and test.pvalue <= CLEAR_REJECTION:
        high, note = 2.0, "The test finds a difference that the model does not, of unknown size."
    return readout.Estimate(value, low, high, f"{note} {test.note}".strip())


def _binned(pool: Pool) -> Pool:
    """A column, and any flag beside it, as counts in narrow cells. A common value has its own."""
    if len(pool.points) <= UNBINNED_ROWS:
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
