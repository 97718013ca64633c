"""Trees on what the other terms leave, for as long as held-out rows gain from them."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.trees import BINS, Fold, Tree, Trees, boost
from jaxbreg.estimators.padded import padded

TRIED_AXES = 10  # Each tree draws this many. More gain little, and cost time in proportion.
TREES_A_STEP, MOST_STEPS = 4, 50
#: Boosting stops once two steps together gain less than this share of the score.
TOLERANCE = 1e-3
#: Trees start from this share of the other terms. Where a smooth term stands in for an edge,
#: they then have less to undo.
KEPT = 0.5
STORED_TREES = 32  # Every term holds this many trees, so that one program evaluates them all.
FEWEST_TILES = 32  # A fold's tiles are padded to this many times a power of 8, to compile less.


class Boosted(NamedTuple):
    terms: list[Trees]  # Their sum is the mean of the folds' models
    axes: list[Axis]


def add_trees(folds: Folds, used: list[Axis], rng: np.random.Generator) -> Boosted | None:
    """Trees, if held-out rows gain from them. The caller must then scale its terms by `KEPT`."""
    rows = folds.rows
    # A mix with ties is left out, since rounding may move a tie from one bin to the next.
    axes = rows.columns + [mix for _, mix in rows.mixes if mix in used and not mix.common.size]
    table = rows.bins(BINS, axes)
    bins = np.take_along_axis(table.astype(np.uint8), rows.joined(rows.view.cells), 1)
    # Among many axes, a tree would otherwise seldom draw those that are known to matter.
    weights = np.zeros(len(table))
    weights[[axis.slot for axis in axes]] = min(1, 2 * TRIED_AXES / len(axes)) ** 2 / 2
    weights[[axis.slot for axis in axes if axis in used]] = 1
    boosters = [
        _Booster(rows, bins, folds.labels == k, weights, child)
        for k, child in enumerate(rng.spawn(FOLDS))
    ]
    # A first step from the whole of the other terms shows cheaply whether anything is left.
    start = folds.scores(0).sum()
    if _boosted(boosters, folds.index, 1)[0] > start:
        return None
    lowered = rows.odds + KEPT * (folds.index - rows.odds)
    _, steps, index = _boosted(boosters, lowered, MOST_STEPS)
    bagged = lowered[-1] + (index - lowered[:-1]).mean(0)
    if not folds.accept(np.r_[index, bagged[None]] - folds.index):
        return None
    grown = [tree for booster in boosters for tree in booster.trees[:steps]]
    trees = Tree(*map(np.concatenate, zip(*grown, strict=True)))
    split = trees.axes[:, 1:][trees.right[:, 1:].any(2)]
    terms = _stored(table, trees._replace(values=trees.values / len(boosters)))
    return Boosted(list(terms), [axis for axis in axes if axis.slot in split])


class _Booster:
    """One fold's trees. Each tries a few axes, which are drawn by their `weights`."""

    def __init__(
        self,
        rows: TiledPool,
        bins: np.ndarray,
        held: np.ndarray,
        weights: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        length = rows.tiles.width // 2
        trained, held_out = (-(-int(part.sum()) // length) for part in (~held, held))
        self.shape = FEWEST_TILES, length
        while self.shape[0] < trained + held_out:
            self.shape = 8 * self.shape[0], length
        self.places = np.where(held, trained * length + held.cumsum(), (~held).cumsum()) - 1
        ends = np.array([trained, trained + held_out], np.int32)
        counts = self._laid_out(single(rows.pool.counts))
        self.fold = jax.device_put(Fold(self._laid_out(bins), counts, ends))
        self.weights, self.rng = weights, rng

    def _laid_out(self, values: np.ndarray) -> np.ndarray:
        flat = np.zeros((len(values), *self.shape), values.dtype)
        flat.reshape(len(values), -1)[:, self.places] = values
        return flat.swapaxes(0, 1)

    def start(self, index: np.ndarray) -> None:
        self.index = jax.device_put(self._laid_out(single(index[None]))[:, 0])
        self.trees: list[Tree] = []

    def step(self) -> float:
        """Add some trees, and return the held-out score."""
        keys = self.weights / self.rng.exponential(size=(TREES_A_STEP, len(self.weights)))
        tried = np.argsort(-keys)[:, :TRIED_AXES].astype(np.int32)
        self.index, trees, score = boost(self.fold, self.index, tried)
        self.trees.append(jax.device_get(trees))
        return float(score)


def _boosted(
    boosters: list[_Booster], index: np.ndarray, most: int
) -> tuple[float, int, np.ndarray]:
    """The least held-out score, the steps to it, and each fold's index there."""
    for booster, start in zip(boosters, index, strict=False):
        booster.start(start)
    scores: list[float] = []
    for _ in range(most):
        scores.append(sum(map_in_threads(_Booster.step, boosters)))
        if scores[-1] <= min(scores):
            steps, best = len(scores), [booster.index for booster in boosters]
        is_level = len(scores) > 2 and min(scores[-2:]) > (1 - TOLERANCE) * scores[-3]
        if is_level or scores[-1] > (1 + TOLERANCE) * min(scores):
            break
    ends = [np.asarray(end).ravel()[b.places] for b, end in zip(boosters, best, strict=True)]
    return min(scores), steps, np.stack(ends)


def _stored(bins: np.ndarray, trees: Tree) -> Iterator[Trees]:
    for first in range(0, len(trees.values), STORED_TREES):
        parts = (padded(part[first : first + STORED_TREES], STORED_TREES) for part in trees)
        yield Trees(bins, Tree(*parts))
