"""Working with a Hessian through its products alone, where it is too large to form."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.linalg import matmul, matvec

#: The most parameters for which a Hessian is formed.
DENSE_PARAMETERS = 1500
SUBSPACE = 64  # the dimension of the Krylov subspace that stands in for a larger Hessian

Product = Callable[[Array], Array]


def subspace_size(count: int) -> int:
    return count if count <= DENSE_PARAMETERS else min(count, SUBSPACE)


def lanczos(times: Product, first: Array) -> tuple[Array, Array]:
    """Orthonormal rows that span `first` and its first products, and the Hessian among them."""
    size, eps = min(len(first), SUBSPACE), jnp.finfo(first.dtype).eps
    # Random directions take over where the products stop giving new ones.
    spares = jax.random.normal(jax.random.key(0), (size, len(first)), first.dtype)

    def extend(
        state: tuple[Array, Array], new: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        (basis, vector), (row, spare) = state, new
        vector = vector / (jnp.abs(vector).max() + eps**4) + 16 * eps * spare
        for _ in range(3):
            vector -= matvec(basis.T, matvec(basis, vector))
            vector /= jnp.linalg.norm(vector)
        product = times(vector)
        return (basis.at[row].set(vector), product), product

    (basis, _), products = lax.scan(
        extend, (jnp.zeros_like(spares), first), (jnp.arange(size), spares)
    )
    projected = matmul(basis, products.T)
    return basis, (projected + projected.T) / 2


def solve(times: Product, vector: Array) -> Array:
    """H⁻¹ vector by conjugate gradients. NaN if they do not converge."""
    tolerance = float(jnp.finfo(vector.dtype).eps) ** 0.7

    def checked(times: Product, vector: Array) -> Array:
        size = jnp.abs(vector).max() + jnp.finfo(vector.dtype).tiny
        unit = vector / size
        solution, _ = jax.scipy.sparse.linalg.cg(times, unit, tol=tolerance, maxiter=5000)
        error = jnp.linalg.norm(times(solution) - unit)
        return solution * jnp.where(error <= tolerance**0.5 * jnp.linalg.norm(unit), size, jnp.nan)

    return lax.custom_linear_solve(times, vector, checked, symmetric=True)
