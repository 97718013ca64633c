"""Trees on what the other terms leave, for as long as held-out rows gain from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.core.learner.trees import BINS, TRIED, Fold, Tree, Trees, boost
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.rows import Rows, single
from jaxbreg.estimators.padded import padded

import os
TREES_A_STEP, MOST_STEPS = int(os.environ.get("STEP", 4)), int(os.environ.get("MOST", 50))
STORED_TREES = 32  # in one term
TOL = float(os.environ.get("TOL", 1e-3))


class Boosted(NamedTuple):
    terms: list[Trees]  # whose sum is the mean of the folds' models
    change: np.ndarray  # (folds, n) what each fold's model adds to the index
    axes: list[Axis]


class _Booster:
    """One fold's trees. Each tree tries a few axes, mostly those that have gained before."""

    def __init__(
        self, rows: Rows, bins: np.ndarray, held: np.ndarray, index: np.ndarray, rng: np.random.Generator
    ) -> None:
        length = rows.length // 4
        trained, held_out = (-(-int(part.sum()) // length) for part in (~held, held))
        tiles = 32 << 3 * max(((trained + held_out - 1).bit_length() - 3) // 3, 0)
        self.places = np.where(held, trained * length + held.cumsum(), (~held).cumsum()) - 1

        def laid_out(values: np.ndarray) -> np.ndarray:
            flat = np.zeros((len(values), tiles * length), values.dtype)
            flat[:, self.places] = values
            return flat.reshape(len(values), tiles, length).swapaxes(0, 1)

        unordered = np.zeros(len(bins), bool)
        unordered[[axis.slot for axis in rows.columns if axis.unordered]] = True
        ends = np.array([trained, trained + held_out], np.int32)
        fold = Fold(laid_out(bins), laid_out(single(rows.pool.counts)), ends, unordered)
        self.fold, self.index = jax.device_put((fold, laid_out(single(index[None]))[:, 0]))
        self.trees: list[Tree] = []
        self.rng = rng

    def step(self, promise: np.ndarray) -> float:
        """Adds some trees, updates each axis's `promise`, and returns the held-out score."""
        keys = promise / self.rng.exponential(size=(TREES_A_STEP, len(promise)))
        tried = np.argsort(-keys)[:, :TRIED].astype(np.int32)
        self.index, trees, gains, score = boost(self.fold, self.index, tried)
        self.trees.append(jax.device_get(trees))
        for axes, gain in zip(tried, np.asarray(gains), strict=True):
            share = gain / (gain.mean() + 1e-9)
            promise[axes] = (0.7 * promise[axes] + 0.3 * (share + 0.05)) * (promise[axes] > 0)
        return float(score)


def boosted(
    rows: Rows, folds: np.ndarray, index: np.ndarray, start: float, used: list[Axis], rng: np.random.Generator
) -> Boosted | None:
    """From each fold's index (folds, n), whose held-out score is `start`. `used` axes go first."""
    # Rounding may move a tie on a mix of columns from one bin to the next.
    mixes = [axis for _, axis in rows.mixes if axis in rows.axes + used and not axis.common.size]
    axes = rows.columns + mixes
    table = rows.bins(BINS, axes)
    cells = rows.joined(view.cells for view in rows.views)
    bins = np.take_along_axis(table.astype(np.uint8), cells, 1)
    promise = np.zeros((len(index), len(table)))
    promise[:, [axis.slot for axis in axes]] = min(1, 2 * TRIED / len(axes)) ** 2 / 2
    promise[:, [axis.slot for axis in used if axis in axes]] = 1
    boosters = [
        _Booster(rows, bins, folds == k, own, child)
        for k, (own, child) in enumerate(zip(index, rng.spawn(len(index)), strict=True))
    ]
    scores, best = [start], None
    for step in range(MOST_STEPS):
        scores.append(sum(map_in_threads(lambda k: boosters[k].step(promise[k]), range(len(index)))))
        if scores[-1] < min(scores[:-1]):
            best = step + 1, [booster.index for booster in boosters]
        recent = scores[-4:]
        if (recent[0] - min(recent[1:]) < TOL * start and len(scores) > 3) or scores[-1] > min(scores) + 5 or best is None and step > 0:
            break
    if os.environ.get("V"): print(np.round(start - np.array(scores)).astype(int)[1:][[0,len(scores)//2-1,-1]], len(scores)-1, end=" ")
    if best is None:
        return None
    steps, indices = best
    trees = [tree for booster in boosters for tree in booster.trees[:steps]]
    change = [np.ravel(own)[b.places] for b, own in zip(boosters, indices, strict=True)] - index
    stacked = Tree(*map(np.concatenate, zip(*trees, strict=True)))
    split = set(stacked.axes[:, 1:][stacked.right[:, 1:].any(2)].tolist())
    terms = list(_stored(table, stacked._replace(values=stacked.values / len(index))))
    return Boosted(terms, change, [axis for axis in axes if axis.slot in split])


def _stored(bins: np.ndarray, trees: Any) -> Iterator[Trees]:
    for first in range(0, len(trees.values), STORED_TREES):
        yield Trees(bins, Tree(*(padded(part[first:][:STORED_TREES], STORED_TREES) for part in trees)))
