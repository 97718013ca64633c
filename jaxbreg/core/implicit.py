"""The derivatives of a fit, which do not depend on how the solver found it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core import krylov
from jaxbreg.core.models.base import Theta
from jaxbreg.core.problem import Problem


def follow_minimum(problem: Problem, theta: Theta) -> Theta:
    """θ, a stationary point, with the derivatives that the implicit function theorem gives it.

    `lax.custom_root` would do, but it traces the Hessian even if no derivative is ever taken.
    """
    loss, origin = problem.around(theta)
    traced = jax.make_jaxpr(loss)(origin)  # lays bare all that the loss closes over
    # Newer JAX keeps the constants in the program, where they would outlive their trace.
    closed = traced.jaxpr
    program = closed.replace(constvars=[], invars=[*closed.constvars, *closed.invars])

    def open_loss(inputs: Sequence[Any], step: Array) -> Array:
        return jax.core.eval_jaxpr(program, [], *inputs, step)[0]

    return problem.setting.move(theta, _minimum(open_loss, list(traced.consts), origin))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _minimum(loss: Callable[..., Array], inputs: Sequence[Any], step: Array) -> Array:
    return step


@_minimum.defjvp
def _minimum_jvp(loss: Callable[..., Array], primals: Any, tangents: Any) -> tuple[Array, Array]:
    inputs, step, gradient = primals[0], _minimum(loss, *primals), jax.grad(loss, 1)
    _, push = jax.jvp(lambda inputs: gradient(inputs, step), (inputs,), (tangents[0],))
    _, hessian_times = jax.linearize(partial(gradient, inputs), step)
    return step, -krylov.solve_any_size(hessian_times, push)


def without_derivative(theta: Theta, inputs: Any) -> Theta:
    """θ, with NaN for its derivatives in the inputs. Away from a minimum they are unknown."""
    unknown = _zero_of_unknown_slope(sum(jnp.sum(leaf) for leaf in jax.tree.leaves(inputs)))
    return jax.tree.map(lambda leaf: leaf + unknown.astype(leaf.dtype), theta)


@jax.custom_jvp
def _zero_of_unknown_slope(x: Array) -> Array:
    return jnp.zeros_like(x)


_zero_of_unknown_slope.defjvps(lambda tangent, *_: tangent * jnp.nan)
