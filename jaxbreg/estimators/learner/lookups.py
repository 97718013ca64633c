"""An effect for each of a column's repeated values, where they are too many for a basis."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxbreg.core.learner.terms import Lookup
from jaxbreg.estimators.learner.axes import COMMON_VALUES, Axis
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.rows import by_cell, counts_by_cell
from jaxbreg.estimators.padded import padded

PRIOR_COUNTS = 30, 10, 3, 1, 0.3, 0.1, 0.01


def effects_of(observed: np.ndarray, excess: np.ndarray, prior: float) -> np.ndarray:
    """The change in log-odds that gives cells their counts (2, ...), shrunk by `prior` counts."""
    expected = np.maximum([observed[0] - excess, observed[1] + excess], 0)
    of_x, of_y = np.log((observed + prior) / (expected + prior))
    return of_x - of_y


def add_lookups(folds: Folds) -> Iterator[tuple[Axis, Lookup]]:
    """First one effect for all repeated values, as heaping needs, and then one for each."""
    rows = folds.rows
    for axis, column in zip(rows.columns, rows.scaling.varying, strict=True):
        if len(axis.knots) <= COMMON_VALUES:
            continue
        values, tie, counts = np.unique(rows.pool.points[:, column], False, True, True)
        repeated = counts > 1
        if (count := int(repeated.sum())) <= COMMON_VALUES / 4:
            continue
        # A power of 8, with room for the values that are not repeated.
        size = 8 ** max(-(-count.bit_length() // 3), 3)
        known = np.r_[values[repeated], np.full(size - count, np.inf)]
        for cells in 1 * repeated, repeated.cumsum() * repeated:
            if (effects := _fitted(folds, cells[tie], size)) is not None:
                own = padded(effects[cells[repeated]], size)
                yield axis, Lookup(np.int32(axis.slot), known, own, np.asarray(effects[0]))


def _fitted(folds: Folds, cells: np.ndarray, size: int) -> Any:
    """Each cell's effect, if held-out rows gain from them. They are then added to `folds`."""
    tiles = folds.rows.tiles(cells[None].astype(np.int32))
    (excess,), (variance,) = by_cell(tiles, folds.residuals(FOLDS), size)
    noise = variance / (variance + 0.25)
    if (excess**2 / (variance + 0.25) - noise).sum() < 6 + 2 * np.sqrt(2 * (noise**2).sum()):
        return None
    excess = np.stack([by_cell(tiles, folds.residuals(k), size)[0, 0] for k in range(FOLDS + 1)])
    observed = np.stack([counts_by_cell(tiles, own, size)[:, 0] for own in folds.counts], 1)
    tables = (effects_of(observed, excess, prior) for prior in PRIOR_COUNTS)
    best = min(tables, key=lambda table: folds.scores(table[:, cells]).sum())
    return best[-1] if folds.accept(best[:, cells]) else None
