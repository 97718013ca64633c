"""Numerical integration over the whole space, for functions that live where the data does."""

from collections.abc import Sequence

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
