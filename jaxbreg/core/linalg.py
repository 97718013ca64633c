"""Small-matrix algebra that turns into plain arithmetic in one dimension, where speed counts."""

from functools import reduce

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular


def matmul(*matrices: Array) -> Array:
    """A chain of matrix products in full precision: a GPU's default rounds float32 to TF32."""

    def product(a: Array, b: Array) -> Array:
        return a * b if a.shape[-1] == 1 else jnp.matmul(a, b, precision="highest")

    return reduce(product, matrices)


def matvec(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[None, :]).sum(1)


def identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def cholesky(matrix: Array) -> Array:
    return jnp.sqrt(matrix) if len(matrix) == 1 else jnp.linalg.cholesky(matrix)


def invert_lower(factor: Array) -> Array:
    if len(factor) == 1:
        return 1 / factor
    return solve_triangular(factor, identity(factor), lower=True)


def log_det_lower(factor: Array) -> Array:
    return jnp.log(jnp.diagonal(factor)).sum()


def is_positive_definite(matrix: Array) -> Array:
    return jnp.isfinite(cholesky(matrix)).all()


def invert_identity_plus(offset: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant of I + offset, whose real part is positive definite.

    Sweeping one pivot at a time keeps the digits of a small offset and, for a complex one,
    the branch of the logarithm. LAPACK gives neither.
    """
    if len(offset) == 1:
        return 1 / (1 + offset), jnp.log1p(offset[0, 0])

    def sweep(matrix: Array, unit: Array) -> tuple[Array, Array]:
        column, rest = matvec(matrix, unit), 1 - unit
        excess = (column * unit).sum()
        column = column * rest - unit
        swept = matrix * jnp.outer(rest, rest) - jnp.outer(column, column) / (1 + excess)
        return swept, jnp.log1p(excess)

    negated_inverse, log_pivots = lax.scan(sweep, offset, identity(offset))
    return -negated_inverse, log_pivots.sum()
