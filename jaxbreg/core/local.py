"""What a local score sees of a density: the derivatives of its logarithm at each row."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax

from jaxbreg.core.numerics.linalg import matvec

# Past this many columns they are taken one at a time, or memory would grow as their square.
FEW_COLUMNS = 4


class Local(NamedTuple):
    """The gradient of log g at each row, (n, d), and its Laplacian, (n,)."""

    gradient: Array
    laplacian: Array

    @classmethod
    def of(cls, log_density: Callable[[Array], Array], points: Array, axes: Array) -> "Local":
        """For a function of one point (d,), along the rows of `axes`, (d, d)."""

        def at(point: Array) -> Local:
            def curvature(axis: Array) -> Array:
                def slope(at: Array) -> Array:
                    return jax.jvp(log_density, (at,), (axis,))[1]

                return jax.jvp(slope, (point,), (axis,))[1]

            curvatures = (
                jax.vmap(curvature)(axes)
                if len(axes) <= FEW_COLUMNS
                else lax.map(jax.checkpoint(curvature), axes)
            )
            return cls(matvec(axes, jax.grad(log_density)(point)), curvatures.sum())

        return jax.vmap(at)(points)
