"""Small-matrix algebra that turns into plain arithmetic in one dimension, where speed counts."""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxbreg.core.numerics.device import exact_precision, on_gpu
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.sums import weighted_sums

SMALL = 4  # a matrix of up to this order is factored entry by entry, which beats a call of LAPACK


def _written_out(size: int) -> bool:
    """Whether a product is taken entry by entry too, which spares a GPU many kernels."""
    return 0 < size <= SMALL and on_gpu()


def matmul(*matrices: Array) -> Array:
    """A chain of matrix products in full precision: a GPU's default rounds float32 to TF32."""

    def product(a: Array, b: Array) -> Array:
        if a.shape[-1] == 1:
            return a * b
        if a.ndim == b.ndim == 2 and _written_out(len(b)):
            return transform_columns(a, b)
        if a.ndim == b.ndim == 2 and max(a.size, b.size) <= 9:
            return (a[:, :, None] * b[None]).sum(1)
        return jnp.matmul(a, b, precision=exact_precision())

    return reduce(product, matrices)


def matvec(matrix: Array, vector: Array) -> Array:
    """matrix @ vector, in full precision."""
    if _written_out(len(vector)):
        return transform_columns(matrix, vector[:, None])[:, 0]
    return jnp.matmul(matrix, vector, precision=exact_precision())


def identity(like: Array) -> Array:
    return jnp.eye(len(like), dtype=like.dtype)


def transform_columns(matrix: Array, columns: Array) -> Array:
    """matrix @ columns. Written out for a few rows, it fuses with its neighbours."""
    if len(columns) > SMALL:
        return matmul(matrix, columns)
    return reduce(jnp.add, (matrix[:, i : i + 1] * columns[i : i + 1] for i in range(len(columns))))


def gram(left: Array, right: Array, weights: Array) -> Array:
    """Σ weights · left rightᵀ over the columns. For few rows a matrix-vector product is faster."""
    if len(left) * len(right) > 16:
        return matmul(left * weights[None], right.T)
    return weighted_sums(left[:, None] * right[None], weights)


def lifted(matrix: Array) -> Array:
    """The matrix with a row of ones put first."""
    return jnp.concatenate([jnp.ones((1, matrix.shape[1]), matrix.dtype), matrix])


def column_sums(matrix: Array) -> Array:
    """The sum over the first axis, written out if short: jax 0.10.2 can miscompile a reduction."""
    return reduce(jnp.add, unstack(matrix)) if 0 < len(matrix) <= 16 else matrix.sum(0)


def cholesky(matrix: Array) -> Array:
    return jnp.sqrt(matrix) if len(matrix) == 1 else _cholesky(matrix)


def invert_lower(factor: Array) -> Array:
    return 1 / factor if len(factor) == 1 else _invert_lower(factor)


# JAX's own derivatives of these two call LAPACK on a batch of tangents, which can hang a CPU's
# threads before jax 0.12. These reuse one inverse.


@jax.custom_jvp
def _cholesky(matrix: Array) -> Array:
    if not 0 < len(matrix) <= SMALL:
        return jnp.linalg.cholesky(matrix)
    rest, columns = (matrix + matrix.T) / 2, []
    for i in range(len(matrix)):
        pivot = jnp.sqrt(jnp.where(rest[i, i] > 0, rest[i, i], jnp.nan))
        columns.append(jnp.where(np.arange(len(matrix)) >= i, rest[i] / pivot, 0))
        rest -= jnp.outer(columns[i], columns[i])
    return jnp.stack(columns, 1)


@jax.custom_jvp
def _invert_lower(factor: Array) -> Array:
    if not 0 < len(factor) <= SMALL:
        return solve_triangular(factor, identity(factor), lower=True)
    rows: list[Array] = []
    for i, unit in enumerate(identity(factor)):
        rows.append((unit - sum(factor[i, j] * rows[j] for j in range(i))) / factor[i, i])
    return jnp.stack(rows)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = _cholesky(*primals)
    inverse = _invert_lower(factor)
    inner = matmul(inverse, (tangents[0] + tangents[0].T) / 2, inverse.T)
    return factor, matmul(
        factor, inner * (jnp.tri(len(inner), dtype=inner.dtype) - identity(inner) / 2)
    )


@_invert_lower.defjvp
def _invert_lower_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _invert_lower(*primals)
    return inverse, -matmul(inverse, jnp.tril(tangents[0]), inverse)


def log_det_lower(factor: Array) -> Array:
    if 0 < len(factor) <= SMALL:
        return reduce(jnp.add, (jnp.log(factor[i, i]) for i in range(len(factor))))
    return jnp.log(jnp.diagonal(factor)).sum()


def is_positive_definite(matrix: Array) -> Array:
    return jnp.isfinite(cholesky(matrix)).all()


def invert_identity_plus(offset: Array) -> tuple[Array, Array]:
    """The inverse and log-determinant of I + offset, whose real part is positive definite.

    Sweeping one pivot at a time keeps the digits of a small offset and, for a complex one,
    the branch of the logarithm. LAPACK gives neither.
    """
    if len(offset) == 1:
        return 1 / (1 + offset), jnp.log1p(offset)[0, 0]
    return _sweep(offset)


@jax.custom_jvp
def _sweep(offset: Array) -> tuple[Array, Array]:
    def sweep(matrix: Array, unit: Array) -> tuple[Array, Array]:
        column, rest = matvec(matrix, unit), 1 - unit
        excess = (column * unit).sum()
        column = column * rest - unit
        swept = matrix * jnp.outer(rest, rest) - jnp.outer(column, column) / (1 + excess)
        return swept, jnp.log1p(excess)

    negated_inverse, log_pivots = lax.scan(
        sweep, offset, identity(offset), unroll=_written_out(len(offset))
    )
    return -negated_inverse, log_pivots.sum()


@_sweep.defjvp
def _sweep_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    inverse, log_det = _sweep(*primals)
    change = -matmul(inverse, tangents[0], inverse), (inverse * tangents[0]).sum()
    return (inverse, log_det), change


def flatness(dtype: np.dtype) -> float:
    """Curvatures below this share of the largest are the rounding in a sum over rows."""
    return float(jnp.finfo(dtype).eps) ** 0.85


def pseudo_inverse(hessian: Array) -> Array:
    """A Hessian's inverse, which holds still along any flat direction."""
    stiffness = lax.stop_gradient(jnp.abs(jnp.diagonal(hessian)))
    units = jnp.where(stiffness > 0, stiffness**-0.5, 1)
    balance = jnp.outer(units, units)
    return balance * jnp.linalg.pinv(balance * hessian, flatness(hessian.dtype), hermitian=True)
