"""What the losses see of clusters that are too narrow for their kernels, from pairs of rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.kernels.problem import gaussian_kernel
from jaxbreg.core.margins import Margins
from jaxbreg.core.numerics.linalg import matmul
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.sample import Rows
from jaxbreg.core.thinning import thinned

# The distance uses at most this many rows of each sample, and the probe for clusters fewer.
MOST_ROWS, PROBED_ROWS = 1024, 256
BLOCK = 128  # The pairs of this many rows stay in a core's cache.
# These lengths are in standard deviations, for two columns.
FINEST, COARSEST = 0.06, 20.0
NEIGHBOURHOOD = 0.15
PROBES = 0.1, 0.4
ONSET = 0.12, 0.22  # Pairs start to count at the first clumping, and count fully at the second.
# These give about the right L1 for shifted normals, and for clusters of unequal weights.
MMD_WEIGHT, SURPLUS_WEIGHT = 0.12, 0.15
BROAD_WEIGHT = 4.0  # This weights the kernel's part that is one standard deviation wide.
STEPS_AN_OCTAVE = 8


class Detail(NamedTuple):
    """Estimates that resolve narrow clusters.

    Attributes:
        share: how far they should count, from 0 to 1. It is 0 unless a sample has such clusters.
        l1, l2, kl: the estimates, in the data's units.
    """

    share: Array
    l1: Array
    l2: Array
    kl: Array

    @classmethod
    def of(cls, samples: Sequence[Rows], bulks: Sequence[Margins], joint: Margins) -> "Detail":
        """For rows in the data's units, with each sample's bulk and that of both."""
        x, y = map(_probe, samples, bulks)
        clumping, log_norm = select(x[0] > y[0], x, y)
        ramp = jnp.clip((clumping - ONSET[0]) / (ONSET[1] - ONSET[0]), 0, 1)

        def log_overlap() -> Array:
            unit = jnp.exp(_rounded(jnp.log(joint.spread)))
            common = lax.stop_gradient(Margins(joint.median, unit))  # The origin has no effect.
            return _log_overlap(*(_scaled(thinned(rows, MOST_ROWS), common) for rows in samples))

        log = lax.cond(ramp > 0, log_overlap, lambda: jnp.zeros_like(ramp))
        l1 = jnp.where(log < 0, 2 * jnp.sqrt(-jnp.expm1(jnp.where(log < 0, log, -1))), 0)
        # L2 and KL follow from L1 about as they do between two shifted normals.
        l2 = 0.8 * l1 * jnp.exp(jnp.where(ramp > 0, _rounded(log_norm), 0) / 2)
        return cls(ramp * ramp * (3 - 2 * ramp), l1, l2, -3 * log)

    def blend(self, smooth: Array, sharp: Array) -> Array:
        return smooth + self.share * (sharp - smooth)


def _probe(rows: Rows, bulk: Margins) -> tuple[Array, Array]:
    """A sample's clumping, and the logarithm of ∫ p² as the narrower probe sees it.

    Clumping is the share of a row's neighbourhood that lies very near it, beyond what a smooth
    density gives. It runs from 0 to 1.
    """
    rows, d = _scaled(thinned(rows, PROBED_ROWS), bulk), len(bulk.spread)
    squares = _squared_distances(rows.points, rows.points)
    others = jnp.where(jnp.eye(len(squares), dtype=bool), jnp.inf, squares)
    near, wide = (gaussian_kernel(others, width) @ rows.weights for width in PROBES)
    smooth = (PROBES[0] / PROBES[1]) ** d
    clumping = ((near / (wide + 1e-4)) @ rows.weights - smooth) / (1 - smooth)
    log_volume = jnp.log((math.pi * d) ** 0.5 * PROBES[0] * bulk.spread).sum()
    return clumping, jnp.log(near @ rows.weights + 1e-8) - log_volume


def _log_overlap(x: Rows, y: Rows) -> Array:
    """Roughly log(1 − L1² / 4), from two distances that are 0 on average for one law.

    A maximum mean discrepancy whose kernel has every width moves mass between clusters. The mean
    of (p − q) / (p + q) under p, less that under q, draws in the rows that stray from them.
    """
    (xx, x_at_x, _), (yy, y_at_y, _) = (_sums(rows, rows, True) for rows in (x, y))
    xy, y_at_x, x_at_y = _sums(x, y, False)
    surplus = sum(
        ((same - other) / (same + other + 1e-8)) @ rows.weights
        for rows, same, other in ((x, x_at_x, y_at_x), (y, y_at_y, x_at_y))
    )
    total = MMD_WEIGHT * (xx + yy - 2 * xy) + SURPLUS_WEIGHT * surplus
    # A total within its noise is squared, since its root, L1, would have an unbounded slope at 0.
    total, noise = jnp.maximum(total, 0), 2 * (x.weights @ x.weights + y.weights @ y.weights)
    return -total * total / (total + noise)


def _sums(a: Rows, b: Rows, same: bool) -> tuple[Array, Array, Array]:
    """The mean of the kernel of every width; b's density at a's rows, and a's at b's."""

    def block(part: tuple[Rows, Array]) -> tuple[Array, Array, Array]:
        (points, weights), indices = part
        squares = _squared_distances(points, b.points)
        wide = jnp.log((squares + COARSEST**2) / (squares + FINEST**2))
        wide += BROAD_WEIGHT / (1 + squares / 2)
        near = 1 / jnp.square(1 + squares / (2 * NEIGHBOURHOOD**2))
        if same:  # No row is its own neighbour.
            itself = indices[:, None] == jnp.arange(len(b.weights), dtype=indices.dtype)[None]
            wide, near = (jnp.where(itself, 0, kernel) for kernel in (wide, near))
            weights /= jnp.maximum(1 - weights, 1e-3)
        return weights @ (wide @ b.weights), near @ b.weights, weights @ near

    count = len(a.weights)
    parts = jax.tree.map(
        lambda part: jnp.pad(part, [(0, -count % BLOCK)] + [(0, 0)] * (part.ndim - 1)).reshape(
            -1, BLOCK, *part.shape[1:]
        ),
        (a, jnp.arange(count, dtype=jnp.int32)),
    )
    means, at_a, at_b = lax.map(jax.checkpoint(block), parts)
    return means.sum(), at_a.ravel()[:count], at_b.sum(0)


def _squared_distances(a: Array, b: Array) -> Array:
    """As one matrix product, whose derivative is also one."""
    left, right = (jnp.square(points).sum(1, keepdims=True) for points in (a, b))
    squares = matmul(
        jnp.hstack([-2 * a, left, jnp.ones_like(left)]),
        jnp.hstack([b, jnp.ones_like(right), right]).T,
    )
    return jnp.where(squares > 0, squares, 0)


def _rounded(log: Array) -> Array:
    """A scale without a gradient. A generator would learn to lower the loss by changing it."""
    step = math.log(2) / STEPS_AN_OCTAVE
    return step * jnp.round(lax.stop_gradient(log) / step)


def _scaled(rows: Rows, bulk: Margins) -> Rows:
    """In the lengths above. Far rows are clipped, so that float32 keeps short distances."""
    z = (rows.points - bulk.median[None]) / (bulk.spread[None] * (len(bulk.spread) / 2) ** 0.5)
    return Rows(jnp.clip(z, -100, 100), rows.weights)
