"""A sample mean's Taylor series in θ, from one pass over the points."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.linalg import matvec
from jaxbreg.core.models.base import Theta
from jaxbreg.core.objective import Mean


def series_terms(theta: Theta, rough: Mean, exact: Mean, use_exact: Array) -> Array:
    """The terms of `rough`'s series; if `use_exact`, with `exact`'s value and gradient."""
    terms = _derivatives(rough, theta, with_hessian=True)
    split = 1 + len(ravel_pytree(theta)[0])
    low = lax.cond(
        use_exact, lambda: _derivatives(exact, theta, with_hessian=False), lambda: terms[:split]
    )
    return jnp.concatenate([low, terms[split:]])


def quadratic_about(theta: Theta, terms: Array) -> Callable[[Theta], Array]:
    """The second-order series with these `series_terms`."""
    centre, _ = ravel_pytree(theta)
    size = len(centre)
    position = np.zeros((size, size), int)
    position[np.tril_indices(size)] = np.arange(1 + size, len(terms))
    hessian = terms[np.maximum(position, position.T)]

    def series(other: Theta) -> Array:
        change = ravel_pytree(other)[0] - centre
        return terms[0] + (change * (terms[1 : 1 + size] + matvec(hessian, change) / 2)).sum()

    return series


def _derivatives(mean: Mean, theta: Theta, with_hessian: bool) -> Array:
    """The value, the gradient, and perhaps the Hessian's lower triangle, in one vector.

    Differentiating by one scalar at a time skips the many terms that do not involve it.
    """
    flat, unravel = ravel_pytree(theta)
    leaves, structure = jax.tree.flatten(theta)
    all_scalars = all(leaf.ndim == 0 for leaf in leaves)
    scalars = leaves if all_scalars else list(flat)

    def term(scalars: list[Array], point: Array) -> Array:
        theta = (
            jax.tree.unflatten(structure, scalars) if all_scalars else unravel(jnp.stack(scalars))
        )
        return mean.term(theta, point[None])[0]

    first_order = jax.jit(jax.vmap(jax.value_and_grad(term), (None, 0)))

    def rows(points: Array) -> list[Array]:
        value, gradient = first_order(scalars, points)
        found = [value, *gradient]
        for index, scalar in enumerate(scalars if with_hessian else []):

            def varied(scalar: Array, index: int = index) -> list[Array]:
                changed = [*scalars[:index], scalar, *scalars[index + 1 :]]
                return first_order(changed, points)[1][: index + 1]

            found += jax.jvp(varied, (scalar,), (jnp.ones_like(scalar),))[1]
        return found

    return mean.samples[0].expect(rows, *mean.samples[1:])
