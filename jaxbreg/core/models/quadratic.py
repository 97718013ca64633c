"""The features of a quadratic function."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import stored
from jaxbreg.core.numerics.linalg import lifted


def features(columns: Array) -> Array:
    """1, z and the lower triangle of z zᵀ, for z of shape (d, n). Shape (k, n)."""
    limit = float(jnp.finfo(columns.dtype).max) ** (1 / 4.2)  # keeps fourth powers finite
    z = jnp.clip(columns, -limit, limit)
    if len(z) > 2:  # XLA would compute z again for each feature
        z = stored(z)
    return jnp.concatenate([lifted(z), *(z[i : i + 1] * z[: i + 1] for i in range(len(z)))])


def coefficients(constant: Array, linear: Array, quadratic: Array) -> Array:
    """The coefficients of the features in constant + linear · z + zᵀ quadratic z."""
    left, right = np.tril_indices(len(linear))
    halves = np.where(left == right, 0.5, 1).astype(linear.dtype)
    return jnp.concatenate(
        [constant[None], linear, (quadratic + quadratic.T)[left, right] * halves]
    )


def symmetric(lower: Array, d: int, off_diagonal: float) -> Array:
    """The (d, d) matrix with this lower triangle, and its entries off the diagonal rescaled."""
    position = np.zeros((d, d), int)
    position[np.tril_indices(d)] = np.arange(len(lower))
    factors = np.where(np.eye(d), 1, off_diagonal).astype(lower.dtype)
    return lower[np.maximum(position, position.T)] * factors
