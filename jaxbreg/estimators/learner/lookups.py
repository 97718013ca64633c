"""An effect for each of a column's repeated values, where they are too many for a basis."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbreg.core.learner.terms import Lookup, RowKeys, RowLookup, evaluate
from jaxbreg.estimators.learner.axes import COMMON_VALUES, Axis
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.rows import by_cell, counts_by_cell, each

FEWEST_VALUES = 16
PRIOR_COUNTS = 100, 30, 10, 3, 1, 0.3, 0.1, 0.01


def effects_of(observed: np.ndarray, excess: np.ndarray, prior: float) -> np.ndarray:
    """The change in log-odds that gives cells their counts (2, ...), shrunk by `prior` counts."""
    expected = np.maximum([observed[0] - excess, observed[1] + excess], 0)
    of_x, of_y = np.log((observed + prior) / (expected + prior))
    return of_x - of_y


def add_lookups(folds: Folds) -> Iterator[tuple[tuple[Axis, ...], Lookup | RowLookup]]:
    rows, is_original = folds.rows, folds.rows.pool.is_original
    for axis, column in zip(rows.columns, rows.scaling.varying, strict=True):
        if len(axis.knots) <= COMMON_VALUES or axis.rows[1::2].max() == 1:
            continue
        known, cells = _repeated(rows.pool.points[:, column], is_original, np.inf)
        # First one effect for all repeated values, as heaping needs, and then one for each.
        for most in (1, len(known)) if cells.max() > FEWEST_VALUES else ():
            if (effects := _fitted(folds, np.minimum(cells, most), len(known))) is not None:
                own = effects[np.minimum(np.arange(len(known)) + 1, min(most, cells.max()))]
                yield (axis,), Lookup(np.int32(axis.slot), known, own, np.asarray(effects[0]))
    if len(rows.columns) > 1:
        multipliers = np.random.default_rng(0).integers(2**30, size=len(rows.dependence)) * 2 + 1
        is_column = np.isin(np.arange(len(multipliers)), [axis.slot for axis in rows.columns])
        key = RowKeys((multipliers * is_column).astype(np.int32))
        keys = rows.joined(each(evaluate, key, rows.views))
        known, cells = _repeated(keys, is_original, 2**31 - 1)
        if cells.max() > FEWEST_VALUES:
            effects = _fitted(folds, cells, len(known), rest=False)
            if effects is not None:
                yield tuple(rows.columns), RowLookup(key, known, np.roll(effects, -1))


def _repeated(
    values: np.ndarray, is_original: np.ndarray, fill: float
) -> tuple[np.ndarray, np.ndarray]:
    """The repeated values, padded to a power of 8, and each row's place among them from 1, or 0."""
    distinct, tie = np.unique(values, return_inverse=True)
    repeated = np.bincount(tie[is_original], minlength=len(distinct)) > 1
    known = np.full(8 ** max(-(-int(repeated.sum()).bit_length() // 3), 3), fill, values.dtype)
    known[: repeated.sum()] = distinct[repeated]
    return known, (repeated.cumsum() * repeated)[tie]


def _fitted(folds: Folds, cells: np.ndarray, size: int, rest: bool = True) -> Any:
    """Each cell's effect, if held-out rows gain from them. They are then added to `folds`.

    Cell 0 has one only if the `rest` may.
    """
    tiles = folds.rows.tiles(cells[None].astype(np.int32))
    (excess,), (variance,) = by_cell(tiles, folds.residuals(FOLDS), size)
    noise = variance / (variance + 0.25)
    if (excess**2 / (variance + 0.25) - noise).sum() < 6 + 2 * np.sqrt(2 * (noise**2).sum()):
        return None
    excess = np.stack([by_cell(tiles, folds.residuals(k), size)[0, 0] for k in range(FOLDS + 1)])
    observed = np.stack([counts_by_cell(tiles, own, size)[:, 0] for own in folds.counts], 1)
    tables = (
        effects_of(observed, excess, prior) * (np.arange(size) >= 1 - rest)
        for prior in PRIOR_COUNTS
    )
    best = min(tables, key=lambda table: folds.scores(table[:, cells]).sum())
    return best[-1] if folds.accept(best[:, cells]) else None
