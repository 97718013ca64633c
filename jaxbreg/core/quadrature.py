"""Numerical integration over the whole space, for functions that live where the data does."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.frame import Frame

# For 1, 2 and 3 dimensions: the nodes on an axis, and the asinh of their reach.
_GRIDS = [(1024, 8.0), (112, 4.0), (40, 3.0)]


def around(bulks: Sequence[Frame]) -> tuple[Array, Array]:
    """Points (m, d) and weights (m,) whose weighted sum is an integral.

    Each bulk gets a grid that is even in asinh(z): fine at its centre, and long enough for heavy
    tails. Each place is shared between the grids by how dense their nodes are there.
    """
    d, dtype = len(bulks[0].centre), bulks[0].centre.dtype
    if d > len(_GRIDS):
        raise ValueError(
            f"This integral has no closed form, and quadrature stops at {len(_GRIDS)} dimensions; "
            f"the data has {d}. Use a ratio model, or give your own model a quadrature."
        )
    count, reach = _GRIDS[d - 1]
    axis, spacing = np.linspace(-reach, reach, count, retstep=True)
    z = jnp.asarray(np.sinh(np.stack(np.meshgrid(*d * [axis]), -1).reshape(-1, d)), dtype)
    points = jnp.concatenate([bulk.place(z) for bulk in bulks])

    def log_node_density(bulk: Frame) -> tuple[Array, Array]:
        seen = bulk.standardise(points)
        # A grid fades out towards its edge, so that the other takes over smoothly.
        fade = jnp.minimum(jnp.abs(seen) / float(np.sinh(reach)), 10) ** 2
        return -(jnp.log1p(seen * seen) / 2).sum(1) - bulk.log_volume, -40 * fade.sum(1)

    densities, fades = (jnp.stack(part) for part in zip(*map(log_node_density, bulks), strict=True))
    shares = jax.nn.softmax(densities + fades, 0)
    own = np.repeat(np.arange(len(bulks)), len(z)), np.arange(len(points))
    return points, float(spacing) ** d * shares[own] * jnp.exp(-densities[own])


def trimmed(points: Array, weights: Array, inside: Callable[[Array], Array]) -> Array:
    """The weights of an ordered grid, with its outermost cells ending where `inside` does."""
    (support,) = jnp.nonzero(inside(points), size=len(points), fill_value=-1)
    ends = jnp.stack([support[0], support.max()])
    beyond = jnp.clip(ends + jnp.array([-1, 1]), 0, len(points) - 1)

    def refine(reach: Array, half: Array) -> tuple[Array, None]:
        further = points[ends] + (reach + half) * (points[beyond] - points[ends])
        return jnp.where(inside(further), reach + half, reach), None

    halves = 0.5 ** jnp.arange(1, 17, dtype=weights.dtype)
    reach, _ = jax.lax.scan(refine, jnp.zeros(2, weights.dtype), halves)
    return weights * jnp.ones_like(weights).at[ends].set(0.5 + reach)
