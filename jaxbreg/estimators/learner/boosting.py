"""Gradient-boosted trees on what the other terms leave, for as long as held-out rows gain.

The axes are binned, and the leaves take Newton steps, as in XGBoost.
"""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.batch.cores import map_in_threads
from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.rows import (
    TiledPool,
    both_sums,
    expand_rows,
    no_sums,
    row_scores,
    scatter,
    single,
)
from jaxbreg.estimators.learner.terms import Tree, Trees
from jaxbreg.estimators.learner.view import Axis, take
from jaxbreg.estimators.padded import rounded_up

TRIED_AXES = 10  # Each tree draws this many. More gain little, and cost time in proportion.
TREES_A_STEP, MOST_STEPS = 4, 50
#: Boosting stops once two steps together gain less than this share of the score.
TOLERANCE = 1e-3
#: Trees start from this share of the other terms. Where a smooth term stands in for an edge,
#: they then have less to undo.
KEPT = 0.5
BINS, DEPTH = 32, 5
RATE, RIDGE = 0.3, 8  # These are XGBoost's learning rate, and its λ on the leaves' values.
LARGEST_STEP = 4  # A leaf's Newton step is cut to this, since a pure leaf has no minimum.
LEAVES = 2**DEPTH


def add_trees(
    folds: Folds, used: list[Axis], rng: np.random.Generator
) -> tuple[list[Trees], list[Axis]]:
    """The mean of the folds' trees and the axes that they split, if held-out rows gain from them.

    The caller must then scale its own terms by `KEPT`.
    """
    rows = folds.rows
    # A mix with ties is left out, since rounding may move a tie from one bin to the next.
    axes = rows.columns + [mix for _, mix in rows.mixes if mix in used and not mix.common.size]
    table, bins = rows.bins(BINS, axes)
    # Among many axes, a tree would otherwise seldom draw those that are known to matter.
    weights = np.zeros(len(table))
    weights[[axis.slot for axis in axes]] = min(1, 2 * TRIED_AXES / len(axes)) ** 2 / 2
    weights[[axis.slot for axis in axes if axis in used]] = 1
    streams = rng.spawn(FOLDS)

    def boosted(index: np.ndarray, most: int) -> tuple[float, list[Tree], np.ndarray]:
        """The least held-out score, every fold's trees up to it, and each fold's index there."""
        models = [
            _steps(rows, bins, folds.labels == k, index[k], weights, streams[k])
            for k in range(FOLDS)
        ]
        scores: list[float] = []
        grown: list[Tree] = []
        for _ in range(most):
            of_folds, trees, indices = zip(*map_in_threads(next, models), strict=True)
            scores.append(sum(of_folds))
            grown += trees
            if scores[-1] <= min(scores):
                best = scores[-1], grown.copy(), np.stack(indices)
            is_level = len(scores) > 2 and min(scores[-2:]) > (1 - TOLERANCE) * scores[-3]
            if is_level or scores[-1] > (1 + TOLERANCE) * min(scores):
                break
        return best

    # A first step from the whole of the other terms shows cheaply whether anything is left.
    if boosted(folds.index, 1)[0] > folds.scores(0).sum():
        return [], []
    lowered = rows.odds + KEPT * (folds.index - rows.odds)
    _, grown, index = boosted(lowered, MOST_STEPS)
    bagged = lowered[-1] + (index - lowered[:-1]).mean(0)
    if not folds.accept(np.r_[index, bagged[None]] - folds.index):
        return [], []
    trees = Tree(*map(np.concatenate, zip(*grown, strict=True)))
    split = trees.axes[:, 1:][trees.right[:, 1:].any(2)]
    terms = Trees.terms(table, trees._replace(values=trees.values / FOLDS))
    return terms, [axis for axis in axes if axis.slot in split]


def _steps(
    rows: TiledPool,
    bins: np.ndarray,
    held: np.ndarray,
    start: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
) -> Iterator[tuple[float, Tree, np.ndarray]]:
    """One fold's held-out score, new trees and index after each step.

    Each tree tries a few axes, which are drawn by their `weights`.
    """
    length = rows.length // 4
    ends = np.cumsum([-(-part.sum() // length) for part in (~held, held)], dtype=np.int32)
    tiles = rounded_up(ends[1], 32, 8)
    places = np.where(held, ends[0] * length + held.cumsum(), (~held).cumsum()) - 1

    def laid_out(values: np.ndarray) -> np.ndarray:
        flat = np.zeros((len(values), tiles * length), values.dtype)
        flat[:, places] = values
        return flat.reshape(len(values), tiles, length).swapaxes(0, 1)

    fold = jax.device_put((laid_out(bins), laid_out(single(rows.pool.counts)), ends))
    index = laid_out(single(start[None]))[:, 0]
    while True:
        keys = weights / rng.exponential(size=(TREES_A_STEP, len(weights)))
        tried = np.argsort(-keys)[:, :TRIED_AXES].astype(np.int32)
        index, trees, score = jax.device_get(_boost(*fold, index, tried))
        yield float(score), trees, index.ravel()[places]


@partial(jit, serial=True)
def _boost(
    bins: Array, counts: Array, ends: Array, index: Array, tried: Array
) -> tuple[Array, Tree, Array]:
    """Add a tree to the index (tiles, n) for each row of `tried`, which lists the axes it may use.

    The rows have `bins` (tiles, A, n) and `counts` (tiles, 2, n), and the tiles from `ends[0]` to
    `ends[1]` are held out. It returns the new index, the trees and the held-out score.
    """

    def add_tree(index: Array, axes: Array) -> tuple[Array, Tree]:
        tree = _grow(bins, counts, ends[0], index, axes)
        index = lax.fori_loop(0, ends[1], lambda i, index: index.at[i].add(tree(bins[i])), index)
        return index, tree

    def add_score(i: Array, total: Array) -> Array:
        return total + row_scores(index[i], counts[i]).sum()

    index, trees = lax.scan(add_tree, index, tried)
    score = lax.fori_loop(ends[0], ends[1], add_score, jnp.zeros((), index.dtype))
    return index, trees, score


def _grow(bins: Array, counts: Array, tiles: Array, index: Array, axes: Array) -> Tree:
    """A level at a time, from the sums of the score's derivatives in each node's bins."""

    def derivatives(i: Array, both: Array) -> Array:
        _, (_, slope, curvature) = expand_rows(index[i], counts[i])
        return both.at[i].set(jnp.stack([slope, curvature]))

    both = lax.fori_loop(0, tiles, derivatives, jnp.zeros_like(counts))
    starts = BINS * jnp.arange(len(axes), dtype=jnp.int32)[:, None]
    width = LEAVES // 2

    def level(depth: Array, state: tuple[Tree, Array]) -> tuple[Tree, Array]:
        tree, nodes = state
        first = jnp.int32(1) << depth.astype(jnp.int32)

        def add_tile(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            nodes, sums = state
            children = stored(tree.descend(bins[i], nodes[i]))
            cells = ((children - first) * len(axes) * BINS)[None] + starts + take(bins[i], axes)
            return nodes.at[i].set(children), scatter(cells, both[i, 0], both[i, 1], sums)

        zeros = no_sums(width * len(axes) * BINS)
        nodes, sums = lax.fori_loop(0, tiles, add_tile, (nodes, zeros))
        chosen, right, values = _split(*both_sums(sums).reshape(2, width, len(axes), BINS))
        tree = Tree(
            lax.dynamic_update_slice_in_dim(tree.axes, take(axes, chosen), first, 0),
            lax.dynamic_update_slice_in_dim(tree.right, right, first, 0),
            RATE * values,
        )
        return tree, nodes

    # Node 0 sends every row to the root.
    right = jnp.zeros((LEAVES, BINS), bool).at[0].set(True)
    tree = Tree(jnp.zeros(LEAVES, jnp.int32), right, jnp.zeros(LEAVES, index.dtype))
    return lax.fori_loop(0, DEPTH, level, (tree, jnp.zeros(index.shape, jnp.int32)))[0]


def _split(slopes: Array, curvatures: Array) -> tuple[Array, Array, Array]:
    """Each node's best axis, its bins that go right, and the children's values.

    The sums have the shape (nodes, axes, bins), and an axis is cut between two bins.
    """
    # Column j sums the bins above j, and the last one sums them all.
    above = jnp.tri(BINS, k=-1, dtype=slopes.dtype).at[:, -1].set(1)
    right_slopes, right_curvatures = slopes @ above, curvatures @ above
    slope, curvature = right_slopes[..., -1:], right_curvatures[..., -1:]

    def fall(slope: Array, curvature: Array) -> Array:
        return slope**2 / (curvature + RIDGE) / 2

    gains = (
        fall(right_slopes, right_curvatures)
        + fall(slope - right_slopes, curvature - right_curvatures)
        - fall(slope, curvature)
    )
    gains = stored(gains.reshape(len(gains), -1))
    axis, cut = jnp.divmod(gains.argmax(1).astype(jnp.int32), BINS)
    right = (jnp.arange(BINS)[None] > cut[:, None]) & (gains.max(1, keepdims=True) > 0)
    sides, nodes = jnp.stack([~right, right], 1), jnp.arange(len(gains))
    slope, curvature = (
        (sides * sums[nodes, axis][:, None]).sum(2) for sums in (slopes, curvatures)
    )
    return axis, right, jnp.clip(-slope / (curvature + RIDGE), -LARGEST_STEP, LARGEST_STEP).ravel()
