"""An effect for each of a column's repeated values, where they are too many for a basis."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.core.learner.terms import Lookup
from jaxbreg.estimators.learner.axes import COMMON_VALUES, Axis
from jaxbreg.estimators.learner.folds import Folds
from jaxbreg.estimators.learner.rows import each, total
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
        if np.count_nonzero(repeated) <= COMMON_VALUES / 4:
            continue
        for cells in 1 * repeated, repeated.cumsum() * repeated:
            if (effects := _fitted(folds, cells[tie])) is not None:
                size = _size_for(np.count_nonzero(repeated))
                known = np.r_[values[repeated], np.full(size - repeated.sum(), np.inf)]
                own = padded(effects[cells[repeated]], size)
                yield axis, Lookup(np.int32(axis.slot), known, own, np.asarray(effects[0]))


def _fitted(folds: Folds, cells: np.ndarray) -> np.ndarray | None:
    """Each cell's effect, if held-out rows gain from them. They are then added to `folds`."""
    rows, count = folds.rows, cells.max() + 1
    tiles = rows.tiles(cells[None].astype(np.int32))
    excess, variance = _sums(tiles, count, folds.residuals[-1])
    noise = variance / (variance + 0.25)
    if (excess**2 / (variance + 0.25) - noise).sum() < 6 + 2 * np.sqrt(2 * noise @ noise):
        return None
    excess = np.stack([_sums(tiles, count, own)[0] for own in folds.residuals])
    observed = np.stack([_sums(tiles, count, own) for own in folds.sides], 1) * [[[-1]], [[1]]]
    tables = [effects_of(observed, excess, prior) for prior in PRIOR_COUNTS]
    best = max(tables, key=lambda table: folds.gain(table[:, cells])[0])
    return best[-1] if folds.accept(best[:, cells]) else None


def _size_for(count: int) -> int:
    """A power of 8 that exceeds it."""
    return 8 ** max(-(-int(count).bit_length() // 3), 3)


def _sums(cells: list, count: int, parts: list) -> np.ndarray:
    first, second = ([part[i] for part in parts] for i in (-2, -1))
    both = total(each(sums.histograms, cells, first, second, _size_for(count)))[0, :count]
    return np.stack([-both.real, both.imag])
