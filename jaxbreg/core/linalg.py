"""Small-matrix algebra that turns into plain arithmetic in one dimension, where speed counts."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

SMALL = 64


def matmul(*matrices: Array) -> Array:
    """A chain of matrix products in full precision: a GPU's default rounds float32 to TF32."""

    def product(a: Array, b: Array) -> Array:
        return a * b if a.shape[-1] == 1 else jnp.matmul(a, b, precision="highest")

    return reduce(product, matrices)


def matvec(matrix: Array, vector: Array) -> Array:
    """A small sum fuses with its neighbours. jax 0.10.2 miscompiles large ones under `vmap`."""
    if matrix.size > SMALL:
        return jnp.matmul(matrix, vector, precision="highest")
    return (matrix * vector[None, :]).sum(1)


# JAX's own derivatives of these two divide again at every order, and XLA compiles and launches
# each division as a kernel of its own. These share one.


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def log(x: Array) -> Array:
    return jnp.log(x)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return jnp.log1p(x)


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = reciprocal(*primals)
    return inverse, -tangents[0] * inverse * inverse


@log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log(*primals), tangents[0] * reciprocal(*primals)


@log1p.defjvp
def _log1p_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log1p(*primals), tangents[0] * reciprocal(1 + primals[0])


def identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def cholesky(matrix: Array) -> Array:
    return jnp.sqrt(matrix) if len(matrix) == 1 else jnp.linalg.cholesky(matrix)


def invert_lower(factor: Array) -> Array:
    if len(factor) == 1:
        return reciprocal(factor)
    return solve_triangular(factor, identity(factor), lower=True)


def log_det_lower(factor: Array) -> Array:
    return log(factor if len(factor) == 1 else jnp.diagonal(factor)).sum()


def is_positive_definite(matrix: Array) -> Array:
    return jnp.isfinite(cholesky(matrix)).all()


def invert_identity_plus(offset: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant of I + offset, whose real part is positive definite.

    Sweeping one pivot at a time keeps the digits of a small offset and, for a complex one,
    the branch of the logarithm. LAPACK gives neither.
    """
    if len(offset) == 1:
        return reciprocal(1 + offset), log1p(offset)[0, 0]

    def sweep(matrix: Array, unit: Array) -> tuple[Array, Array]:
        column, rest = matvec(matrix, unit), 1 - unit
        excess = (column * unit).sum()
        column = column * rest - unit
        swept = matrix * jnp.outer(rest, rest) - jnp.outer(column, column) / (1 + excess)
        return swept, jnp.log1p(excess)

    negated_inverse, log_pivots = lax.scan(sweep, offset, identity(offset))
    return -negated_inverse, log_pivots.sum()


def pseudo_inverse(hessian: Array) -> Array:
    """A Hessian's inverse, which holds still along any flat direction."""
    stiffness = lax.stop_gradient(jnp.abs(jnp.diagonal(hessian)))
    units = jnp.where(stiffness > 0, stiffness**-0.5, 1)
    balance = jnp.outer(units, units)
    cutoff = 4 * jnp.finfo(hessian.dtype).eps
    return balance * jnp.linalg.pinv(balance * hessian, cutoff, hermitian=True)
