"""Gradient-boosted trees on binned axes, with Newton steps in their leaves as XGBoost takes."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.estimators.features import take
from jaxbreg.estimators.learner.sums import both_sums, expand_rows, no_sums, row_scores, scatter
from jaxbreg.estimators.learner.view import View, lookup

BINS, DEPTH = 32, 5
RATE, RIDGE = 0.3, 8  # These are XGBoost's learning rate, and its λ on the leaves' values.
LARGEST_STEP = 4  # A leaf's Newton step is cut to this, since a pure leaf has no minimum.
LEAVES = 2**DEPTH


class Tree(NamedTuple):
    """A full binary tree. The root is node 1, and node i has the children 2i and 2i + 1."""

    axes: Any  # (leaves,) of each node
    right: Any  # (leaves, bins) whether a bin goes to the second child
    values: Any  # (leaves,)

    def descend(self, bins: Array, nodes: Array) -> Array:
        """From `nodes` (n,) to their children, for rows with these bins (A, n)."""
        rows = jnp.arange(len(nodes), dtype=nodes.dtype)
        on_axis = take(bins.ravel(), take(self.axes, nodes) * len(nodes) + rows)
        return 2 * nodes + take(self.right.ravel(), nodes * self.right.shape[1] + on_axis)

    def __call__(self, bins: Array) -> Array:
        leaves, root = len(self.values), jnp.ones(bins.shape[1], jnp.int32)
        depth = leaves.bit_length() - 1
        return take(
            self.values,
            lax.fori_loop(0, depth, lambda _, at: self.descend(bins, at), root) - leaves,
        )


class Trees(NamedTuple):
    """A sum of trees."""

    bins: Any  # (A, cells) the bin of each cell
    trees: Tree  # stacked

    def __call__(self, view: View) -> Array:
        bins = lookup(self.bins, view.cells)

        def add(total: Array, tree: Tree) -> tuple[Array, None]:
            return total + tree(bins).astype(total.dtype), None

        return lax.scan(add, jnp.zeros_like(view.values[0]), self.trees)[0]


class Fold(NamedTuple):
    """Tiles of rows, of which those from `ends[0]` to `ends[1]` are held out."""

    bins: Any  # (tiles, A, n)
    counts: Any  # (tiles, 2, n)
    ends: Any  # (2,)


@partial(jit, serial=True)
def boost(fold: Fold, index: Array, tried: Array) -> tuple[Array, Tree, Array]:
    """Add a tree to the index (tiles, n) for each row of `tried`, which lists the axes it may use.

    Returns the new index, the trees and the held-out score.
    """

    def add_tree(index: Array, axes: Array) -> tuple[Array, Tree]:
        tree = _grow(fold, index, axes)
        index = lax.fori_loop(
            0, fold.ends[1], lambda i, index: index.at[i].add(tree(fold.bins[i])), index
        )
        return index, tree

    def add_score(i: Array, total: Array) -> Array:
        return total + row_scores(index[i], fold.counts[i]).sum()

    index, trees = lax.scan(add_tree, index, tried)
    score = lax.fori_loop(fold.ends[0], fold.ends[1], add_score, jnp.zeros((), index.dtype))
    return index, trees, score


def _grow(fold: Fold, index: Array, axes: Array) -> Tree:
    """A level at a time, from the sums of the score's derivatives in each node's bins."""

    def derivatives(i: Array, both: Array) -> Array:
        _, (_, slope, curvature) = expand_rows(index[i], fold.counts[i])
        return both.at[i].set(jnp.stack([slope, curvature]))

    both = lax.fori_loop(0, fold.ends[0], derivatives, jnp.zeros_like(fold.counts))
    starts = BINS * jnp.arange(len(axes), dtype=jnp.int32)[:, None]
    width = LEAVES // 2

    def level(depth: Array, state: tuple[Tree, Array]) -> tuple[Tree, Array]:
        tree, nodes = state
        first = jnp.int32(1) << depth.astype(jnp.int32)

        def add_tile(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            nodes, sums = state
            bins = fold.bins[i]
            children = stored(tree.descend(bins, nodes[i]))
            cells = ((children - first) * len(axes) * BINS)[None] + starts + take(bins, axes)
            return nodes.at[i].set(children), scatter(cells, both[i, 0], both[i, 1], sums)

        zeros = no_sums(width * len(axes) * BINS)
        nodes, sums = lax.fori_loop(0, fold.ends[0], add_tile, (nodes, zeros))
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
