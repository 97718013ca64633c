"""Gradient-boosted trees on binned axes."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.estimators.learner.sums import expand_rows, row_scores, scatter
from jaxbreg.estimators.learner.view import View, lookup, take

BINS, DEPTH = 32, 5
RATE, RIDGE = 0.4, 15
LEAVES = 2**DEPTH


class Tree(NamedTuple):
    """A full binary tree. The root is node 1, and node i has the children 2i and 2i + 1."""

    axes: Any  # (leaves,) of each node
    right: Any  # (leaves, bins) whether a bin goes to the second child
    values: Any  # (leaves,)

    def descend(self, bins: Array, nodes: Array) -> Array:
        """From `nodes` (n,) to their children, for rows with these bins (A, n)."""
        rows = jnp.arange(len(nodes), dtype=nodes.dtype)
        own = take(bins.ravel(), take(self.axes, nodes) * len(nodes) + rows)
        return 2 * nodes + take(self.right.ravel(), nodes * self.right.shape[1] + own)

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
    unordered: Any  # (A,) whether an axis holds categories


@partial(jit, serial=True)
def boost(fold: Fold, index: Array, tried: Array) -> tuple[Array, Tree, Array, Array]:
    """Add a tree to the index (tiles, n) for each row of `tried`, which lists the axes it may use.

    Returns the new index, the trees, each tried axis's gain, and the held-out score.
    """

    def add_tree(index: Array, axes: Array) -> tuple[Array, tuple[Tree, Array]]:
        tree, gains = _grow(fold, index, axes)
        index = lax.fori_loop(
            0, fold.ends[1], lambda i, index: index.at[i].add(tree(fold.bins[i])), index
        )
        return index, (tree, gains)

    def add_score(i: Array, total: Array) -> Array:
        return total + row_scores(index[i], fold.counts[i]).sum()

    index, grown = lax.scan(add_tree, index, tried)
    return (
        index,
        *grown,
        lax.fori_loop(fold.ends[0], fold.ends[1], add_score, jnp.zeros((), index.dtype)),
    )


def _grow(fold: Fold, index: Array, axes: Array) -> tuple[Tree, Array]:
    """A level at a time, from the sums of the score's derivatives in each node's bins."""

    def derivatives(i: Array, both: Array) -> Array:
        _, found = expand_rows(index[i], fold.counts[i])
        return both.at[i].set(lax.complex(found.slope, found.curvature))

    both = lax.fori_loop(0, fold.ends[0], derivatives, jnp.zeros(index.shape, jnp.complex64))
    starts = BINS * jnp.arange(len(axes), dtype=jnp.int32)[:, None]
    width = LEAVES // 2

    def level(depth: Array, state: Any) -> Any:
        tree, nodes, gains = state
        first = jnp.int32(1) << depth.astype(jnp.int32)

        def add_tile(i: Array, state: Any) -> Any:
            nodes, sums = state
            bins = fold.bins[i]
            own = stored(tree.descend(bins, nodes[i]))
            cells = ((own - first) * len(axes) * BINS)[None] + starts + take(bins, axes)
            return nodes.at[i].set(own), scatter(cells, both[i].real, both[i].imag, sums)

        zeros = jnp.zeros(width * len(axes) * BINS, jnp.complex64)
        nodes, sums = lax.fori_loop(0, fold.ends[0], add_tile, (nodes, zeros))
        sums = sums.reshape(width, len(axes), BINS)
        chosen, right, gain, values = _split(sums.real, sums.imag, take(fold.unordered, axes))
        tree = Tree(
            lax.dynamic_update_slice_in_dim(tree.axes, take(axes, chosen), first, 0),
            lax.dynamic_update_slice_in_dim(tree.right, right, first, 0),
            RATE * values,
        )
        return tree, nodes, gains + gain @ (chosen[:, None] == jnp.arange(len(axes))[None])

    # Node 0 sends every row to the root.
    right = jnp.zeros((LEAVES, BINS), bool).at[0].set(True)
    tree = Tree(jnp.zeros(LEAVES, jnp.int32), right, jnp.zeros(LEAVES, index.dtype))
    start = tree, jnp.zeros(index.shape, jnp.int32), jnp.zeros(len(axes), index.dtype)
    tree, _, gains = lax.fori_loop(0, DEPTH, level, start)
    return tree, gains


def _split(slopes: Array, curvatures: Array, unordered: Array) -> tuple[Array, ...]:
    """Each node's best axis, its bins that go right, its gain, and the children's values.

    The sums have shape (nodes, axes, bins). An ordered axis is cut between two bins. Categories
    may also be split by the sign of their own slopes.
    """
    above = jnp.tri(BINS, k=-1, dtype=slopes.dtype).at[:, -1].set(1)  # the last cut gives the total
    right_slopes, right_curvatures = slopes @ above, curvatures @ above
    slope, curvature = right_slopes[..., -1:], right_curvatures[..., -1:]
    centred = slopes - slope * curvatures / (curvature + RIDGE)
    high = centred > 0.25 * jnp.sqrt(curvatures + 1)
    ones, is_last = jnp.ones((BINS, 1), slopes.dtype), jnp.arange(BINS)[None, None] == BINS - 1
    right_slopes, right_curvatures = (
        jnp.where(is_last, jnp.where(high, own, 0) @ ones, cuts)
        for own, cuts in ((slopes, right_slopes), (curvatures, right_curvatures))
    )
    noise = 0.3 * (curvatures / (curvatures + 1)) @ ones  # what sorting the categories gains

    def fall(slope: Array, curvature: Array) -> Array:
        return slope**2 / (curvature + RIDGE) / 2

    gains = (
        fall(right_slopes, right_curvatures)
        + fall(slope - right_slopes, curvature - right_curvatures)
        - fall(slope, curvature)
        - jnp.where(is_last, jnp.where(unordered[None, :, None], noise, jnp.inf), 0)
    )
    gains = stored(gains.reshape(len(gains), -1))
    best, gain = gains.argmax(1).astype(jnp.int32), gains.max(1)
    axis, cut, each = best // BINS, (best % BINS)[:, None], jnp.arange(len(gains))
    right = jnp.where(cut == BINS - 1, high[each, axis], jnp.arange(BINS)[None] > cut)
    right &= gain[:, None] > 0
    sides = jnp.stack([~right, right], 1)
    slope, curvature = ((sides * own[each, axis][:, None]).sum(2) for own in (slopes, curvatures))
    return axis, right, jnp.maximum(gain, 0), jnp.clip(-slope / (curvature + RIDGE), -4, 4).ravel()
