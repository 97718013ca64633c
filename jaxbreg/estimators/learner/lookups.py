"""An effect for each of a column's repeated values, where they are too many for a basis."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.estimators.learner.axes import COMMON_VALUES, Axis
from jaxbreg.estimators.learner.folds import Folds
from jaxbreg.estimators.learner.rows import sums_by_cell
from jaxbreg.estimators.learner.terms import Lookup, RowKeys, RowLookup

FEWEST_VALUES = 16  # Steps serve for fewer.
#: Held-out rows choose among these strengths of shrinkage.
PRIOR_COUNTS = 100, 30, 10, 3, 1, 0.3, 0.1, 0.01


def effects_of(observed: np.ndarray, excess: np.ndarray, prior: float) -> np.ndarray:
    """The change in log-odds that gives cells their counts (2, ...), shrunk by `prior` counts."""
    expected = np.maximum([observed[0] - excess, observed[1] + excess], 0)
    of_x, of_y = np.log((observed + prior) / (expected + prior))
    return of_x - of_y


def add_lookups(folds: Folds) -> Iterator[tuple[tuple[Axis, ...], Lookup | RowLookup]]:
    rows = folds.rows
    for axis, column in zip(rows.columns, rows.scaling.varying, strict=True):
        if len(axis.knots) > COMMON_VALUES and axis.rows[1::2].max() > 1:
            for lookup in _of_column(folds, axis, rows.pool.points[:, column]):
                yield (axis,), lookup
    # Whole rows are looked up only if every value is a knot. Otherwise the knots follow the smaller
    # sample, whose rows are heavier, and a row's cells would give away which sample it is from.
    if len(rows.columns) > 1 and not any(axis.rows[::2].any() for axis in rows.columns):
        multipliers = np.random.default_rng(0).integers(2**30, size=len(rows.dependence)) * 2 + 1
        is_column = np.isin(np.arange(len(multipliers)), [axis.slot for axis in rows.columns])
        key = RowKeys((multipliers * is_column).astype(np.int32))
        keys = key(rows.joined(rows.view.cells))
        known, cells = _cells(keys, _is_repeated(keys, rows.pool), 2**31 - 1)
        if cells.max() > FEWEST_VALUES and (
            fitted := _fitted(folds, cells, len(known), rest=False)
        ):
            yield tuple(rows.columns), RowLookup(key, known, np.roll(fitted[0], -1))


def _of_column(folds: Folds, axis: Axis, values: np.ndarray) -> Iterator[Lookup]:
    """First one effect for all repeated values, as heaping needs, and then one for each."""
    slot, is_repeated = np.int32(axis.slot), _is_repeated(values, folds.rows.pool)
    known, cells = _cells(values, is_repeated, np.inf)
    if cells.max() <= FEWEST_VALUES:
        return
    if fitted := _fitted(folds, np.minimum(cells, 1), len(known)):
        otherwise, effect = fitted[0][:2]
        yield Lookup(slot, known, np.full(len(known), effect), np.asarray(otherwise))
    if not (fitted := _fitted(folds, cells, len(known))):
        return
    effects, prior = fitted
    yield Lookup(slot, known, np.roll(effects, -1), np.asarray(effects[0]))
    # No held-out row can speak for a category that was seen once, but those seen twice can.
    if axis.unordered and not is_repeated.all() and _are_pairs_apart(cells, folds.rows.pool):
        known, cells = _cells(values, ~is_repeated, np.inf)
        table = effects_of(*_counts(folds, cells, len(known)), prior) * (np.arange(len(known)) > 0)
        folds.add(table[:, cells])
        yield Lookup(slot, known, np.roll(table[-1], -1), np.zeros(()))


def _are_pairs_apart(cells: np.ndarray, pool: Pool) -> bool:
    """Whether the cells with two rows clearly tend to belong to one sample.

    Even if every share of x in a cell were equally likely, they would be split two thirds as often
    as under one law.
    """
    in_x = pool.p > 0
    is_pair = np.bincount(cells)[1:] == 2
    split = np.count_nonzero(np.bincount(cells, in_x)[1:][is_pair] == 1)
    expected = 2 / 3 * is_pair.sum() * 2 * in_x.mean() * (1 - in_x.mean())
    return bool(split < expected - 2 * np.sqrt(expected))


def _is_repeated(values: np.ndarray, pool: Pool) -> np.ndarray:
    """Whether another observation has each row's value."""
    _, tie = np.unique(values, return_inverse=True)
    return np.bincount(tie[is_original(tie, pool.origins)])[tie] > 1


def _cells(values: np.ndarray, chosen: np.ndarray, fill: float) -> tuple[np.ndarray, np.ndarray]:
    """The chosen rows' values, padded to a power of 8, and each row's place there from 1, or 0."""
    distinct = np.unique(values[chosen])
    known = np.full(8 ** max(-(-len(distinct).bit_length() // 3), 3), fill, values.dtype)
    known[: len(distinct)] = distinct
    return known, (np.searchsorted(distinct, values) + 1) * chosen


def _fitted(
    folds: Folds, cells: np.ndarray, size: int, rest: bool = True
) -> tuple[np.ndarray, float] | None:
    """Each cell's effect and their prior, if held-out rows gain. They are then added to `folds`.

    Cell 0 has one only if the `rest` may.
    """
    excess, variance = sums_by_cell(cells, folds.residuals, size)
    # A χ² test of the cells spares the folds' fits where they show nothing.
    noise = variance / (variance + 0.25)
    if (excess**2 / (variance + 0.25) - noise).sum() < 6 + 2 * np.sqrt(2 * (noise**2).sum()):
        return None
    counts, has_effect = _counts(folds, cells, size), np.arange(size) >= 1 - rest
    tables = [effects_of(*counts, prior) * has_effect for prior in PRIOR_COUNTS]
    best = folds.scores(*(table[:, cells] for table in tables)).sum(1, float).argmin()
    return (tables[best][-1], PRIOR_COUNTS[best]) if folds.accept(tables[best][:, cells]) else None


def _counts(folds: Folds, cells: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each model, the cells' counts (2, folds + 1, size) and the excess of x over its fit."""
    observed = [sums_by_cell(cells, counts * folds.seen, size) for counts in folds.rows.pool.counts]
    _, slopes, _ = folds.rows.expanded(folds.index)
    return np.array(observed), sums_by_cell(cells, -slopes * folds.seen, size)
