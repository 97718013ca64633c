"""First and second derivatives of functions of a vector."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Up to here forward mode is as fast as reverse mode, and compiles in half the time.
FEW_VARIABLES = 6


class Expansion(NamedTuple):
    """A function's value and derivatives at a point. To first order, `hessian` is None."""

    value: Array
    gradient: Array
    hessian: Any = None


def expand(
    fn: Callable[[Array], tuple[Array, Any]], at: Array, order: int
) -> tuple[Expansion, Any]:
    """For a function that returns a scalar and an auxiliary value, which is passed on."""

    def first_order(at: Array) -> Any:
        if len(at) <= FEW_VARIABLES:
            (value, aux), (gradient, _) = with_jacobian(fn)(at)
        else:
            (value, aux), gradient = jax.value_and_grad(fn, has_aux=True)(at)
        return value, gradient, aux

    if order == 1:
        value, gradient, aux = first_order(at)
        return Expansion(value, gradient), aux
    (value, gradient, aux), (_, hessian, _) = with_jacobian(first_order)(at)
    return Expansion(value, gradient, hessian), aux


def expand_columns(fn: Callable[[Array], Array], at: Array, order: int) -> Expansion:
    """For a function that maps each column of (m, n) to a number: (n,), (m, n) and (m, m, n)."""
    first_order = with_jacobian(lambda shift: fn(at + shift[:, None]))
    origin = jnp.zeros(len(at), at.dtype)
    if order == 1:
        return Expansion(*first_order(origin))
    (value, gradient), (_, hessian) = with_jacobian(first_order)(origin)
    return Expansion(value, gradient, hessian)


def with_jacobian(fn: Callable[[Array], Any]) -> Callable[[Array], tuple[Any, Any]]:
    """`fn`'s output and its forward-mode derivatives, stacked on a new first axis."""

    def both(at: Array) -> tuple[Any, Any]:
        basis = jnp.eye(len(at), dtype=at.dtype)
        return jax.vmap(lambda way: jax.jvp(fn, (at,), (way,)), out_axes=(None, 0))(basis)

    return both
