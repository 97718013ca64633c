"""A model as fitted without each fold of the rows, and the lookups that held-out rows accept.

A lookup is an effect for each of a column's repeated values, where they are too many for a basis.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Z
from jaxbreg.estimators.learner.posterior import STRONG_EVIDENCE, Posterior
from jaxbreg.estimators.learner.rows import sums_by_cell
from jaxbreg.estimators.learner.terms import Lookup, RowLookup, cell_keys, padded_keys
from jaxbreg.estimators.learner.view import Axis

FOLDS = 4
#: A first term decides that the samples differ at all, and many are tried. So held-out rows must
#: gain this many nats from it, and Z standard errors. A later term need only gain.
FIRST_GAIN = 8
FEWEST_VALUES = 16  # Steps can fit fewer repeated values, so those get no lookup.
FEW_KNOTS = 64  # The terms and trees can tell apart so few values, so their column gets no lookup.
#: Held-out rows choose among these strengths of shrinkage.
PRIOR_COUNTS = np.logspace(2, -2, 9)


class Folds:
    """Arrays of shape (folds + 1, n) have a row for each fold's model, and last the full one's."""

    def __init__(self, fit: Posterior, labels: np.ndarray) -> None:
        self.rows, self.labels, self.fit = fit.rows, labels, fit
        #: Each model is fitted to these rows.
        self.seen = labels != np.arange(FOLDS + 1)[:, None]
        #: Trees and lookups have added this to the index of the smooth terms.
        self.added = np.zeros(self.seen.shape, np.float32)
        #: The full model has these slopes and curvatures.
        self.residuals = fit.residuals[1:]

    @cached_property
    def smooth(self) -> np.ndarray:
        """The index of the smooth terms, which keep their features and ridges in each fold."""
        rows, fit = self.rows, self.fit
        counts = (rows.tiled(rows.pool.counts * seen) for seen in self.seen[:-1])
        return np.stack([other.residuals[0] for other in (*map(fit.fitted, counts), fit)])

    @property
    def index(self) -> np.ndarray:
        return self.smooth + self.added

    def held_out(self, values: np.ndarray) -> np.ndarray:
        """Each row's entry for the model that did not see it."""
        return values[self.labels, np.arange(len(self.labels))]

    def scores(self, *changes: np.ndarray | float) -> np.ndarray:
        """Each row's held-out score, after each of some changes to the models' indices."""
        index = self.index
        return np.array([self.rows.expanded(self.held_out(index + c))[0] for c in changes])

    def add(self, change: np.ndarray) -> None:
        self.added += change
        self.residuals = self.rows.expanded(self.index[-1])[1:]

    def accept(self, change: np.ndarray) -> bool:
        """Make a change to each model's index, if the held-out rows gain from it."""
        pool, (before, after) = self.rows.pool, self.scores(0, change)
        gains = (before - after) / pool.counts.sum(0)
        gain, error = pool.difference(gains * pool.sizes[0], -gains * pool.sizes[1])
        least = max(FIRST_GAIN * self.rows.dependence.max(), Z * error)
        if is_better := gain > (0 if self.fit.chosen or self.added.any() else least):
            self.add(change)
        return is_better


def effects_of(observed: np.ndarray, excess: np.ndarray, prior: float) -> np.ndarray:
    """The change in log-odds that gives cells their counts (2, ...), shrunk by `prior` counts."""
    expected = np.maximum([observed[0] - excess, observed[1] + excess], 0)
    of_x, of_y = np.log((observed + prior) / (expected + prior))
    return of_x - of_y


def add_lookups(folds: Folds) -> Iterator[tuple[tuple[Axis, ...], Lookup | RowLookup]]:
    rows = folds.rows
    for axis, column in zip(rows.columns, rows.scaling.varying, strict=True):
        if len(axis.knots) > FEW_KNOTS and axis.rows[1::2].max() > 1:
            for lookup in _of_column(folds, axis, rows.pool.points[:, column]):
                yield (axis,), lookup
    # Whole rows are looked up only if every value is a knot. Otherwise the knots follow the smaller
    # sample, whose rows are heavier, and a row's cells would give away which sample it is from.
    if len(rows.columns) > 1 and not any(axis.rows[::2].any() for axis in rows.columns):
        multipliers = np.random.default_rng(0).integers(2**30, size=len(rows.dependence)) * 2 + 1
        is_column = np.isin(np.arange(len(multipliers)), [axis.slot for axis in rows.columns])
        multipliers = (multipliers * is_column).astype(np.int32)
        keys = cell_keys(multipliers, rows.cells)
        known, cells = _cells(keys, _is_repeated(keys, rows.pool))
        if cells.max() > FEWEST_VALUES and (
            fitted := _fitted(folds, cells, len(known), fits_rest=False)
        ):
            yield tuple(rows.columns), RowLookup(multipliers, known, np.roll(fitted[0], -1))


def _of_column(folds: Folds, axis: Axis, values: np.ndarray) -> Iterator[Lookup]:
    """First one effect for all repeated values, as heaping needs, and then one for each."""
    slot, is_repeated = np.int32(axis.slot), _is_repeated(values, folds.rows.pool)
    known, cells = _cells(values, is_repeated)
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
        known, cells = _cells(values, ~is_repeated)
        table = effects_of(*_counts(folds, cells, len(known)), prior) * (np.arange(len(known)) > 0)
        folds.add(table[:, cells])
        yield Lookup(slot, known, np.roll(table[-1], -1), np.zeros(()))


def _are_pairs_apart(cells: np.ndarray, pool: Pool) -> bool:
    """Whether the two rows of a value that is seen twice clearly tend to come from one sample.

    They must be split between the samples less than two thirds as often as under one law, which is
    what a uniform prior on each value's share of x would give.
    """
    in_x = pool.p > 0
    is_pair = np.bincount(cells)[1:] == 2
    split = np.count_nonzero(np.bincount(cells, in_x)[1:][is_pair] == 1)
    expected = 2 / 3 * is_pair.sum() * 2 * in_x.mean() * (1 - in_x.mean())
    return bool(split < expected - Z * np.sqrt(expected))


def _is_repeated(values: np.ndarray, pool: Pool) -> np.ndarray:
    """Whether another observation has each row's value."""
    _, tie = np.unique(values, return_inverse=True)
    return np.bincount(tie[is_original(tie, pool.origins)])[tie] > 1


def _cells(values: np.ndarray, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chosen rows' values, padded as a lookup's, and each row's place there from 1, or 0."""
    known = padded_keys(np.unique(values[chosen]))
    return known, (np.searchsorted(known, values) + 1) * chosen


def _fitted(
    folds: Folds, cells: np.ndarray, size: int, fits_rest: bool = True
) -> tuple[np.ndarray, float] | None:
    """Each cell's effect and their prior, if held-out rows gain. They are then added to `folds`.

    Cell 0 holds all other values, and has an effect only if `fits_rest`.
    """
    excess, variance = sums_by_cell(cells, folds.residuals, size)
    # A χ² test of the cells spares the folds' fits where they show nothing.
    squares, noise = np.array([excess**2, variance]) / (variance + 0.5)
    if (squares - noise).sum() < 2 * STRONG_EVIDENCE + Z * np.sqrt(2 * noise @ noise):
        return None
    counts, has_effect = _counts(folds, cells, size), np.arange(size) >= 1 - fits_rest
    tables = [effects_of(*counts, prior) * has_effect for prior in PRIOR_COUNTS]
    best = folds.scores(*(table[:, cells] for table in tables)).sum(1, float).argmin()
    return (tables[best][-1], PRIOR_COUNTS[best]) if folds.accept(tables[best][:, cells]) else None


def _counts(folds: Folds, cells: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each model, the cells' counts (2, folds + 1, size) and the excess of x over its fit."""
    observed = [sums_by_cell(cells, counts * folds.seen, size) for counts in folds.rows.pool.counts]
    slopes = np.array([folds.rows.expanded(index)[1] for index in folds.index])
    return np.array(observed), sums_by_cell(cells, -slopes * folds.seen, size)
