"""The derivatives of a fit, which do not depend on how the solver found it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics import krylov
from jaxbreg.core.numerics.linalg import matvec, pseudo_inverse
from jaxbreg.core.problem import Problem

CHORD_STEPS = 4


def follow_minimum(problem: Problem, theta: Theta) -> Theta:
    """θ, a stationary point, with the derivatives that the implicit function theorem gives it."""
    loss, origin = problem.around(theta)
    fixed, fixed_theta = lax.stop_gradient((problem, theta))
    solve: Callable[[krylov.Product, Array], Array] = krylov.solve
    if len(origin) <= krylov.DENSE_PARAMETERS:
        inverse = pseudo_inverse(lax.stop_gradient(fixed.expand(fixed_theta).hessian))

        def solve(times: krylov.Product, vector: Array) -> Array:
            # Higher derivatives come from `times`, so the inverse needs none.
            return lax.custom_linear_solve(
                times, vector, lambda _, vector: matvec(inverse, vector), symmetric=True
            )

    def root(gradient: Callable[[Array], Array], zero: Array) -> Array:
        """Zero. Under a second derivative `scan` drops custom rules, and differentiates this.

        Each step of the chord method makes one more of its derivatives right.
        """

        def chord_steps() -> Array:
            times = jax.linearize(gradient, zero)[1]

            def improve(step: Array, _: None) -> tuple[Array, None]:
                residual = gradient(step)
                return step - solve(times, residual - lax.stop_gradient(residual)), None

            return lax.scan(improve, zero, length=CHORD_STEPS)[0]

        return _derivatives_of(chord_steps, zero)

    # A custom derivative must be batched wherever its tangent is, so this depends on θ.
    zero = origin + 0 * ravel_pytree(fixed_theta)[0][0]
    return problem.model.move(theta, lax.custom_root(jax.grad(loss), zero, root, solve))


def _derivatives_of(fn: Callable[[], Array], zero: Array) -> Array:
    """`fn()`, which is zero, without running it unless it is differentiated.

    It is the solution of a triangular system, whose matrix is the identity at this point.
    """

    def times(vector: Array) -> Array:
        return vector - jnp.append(fn(), 0) * vector[-1]

    def identity(_: Any, vector: Array) -> Array:
        return vector

    return lax.custom_linear_solve(times, jnp.append(zero, 1), identity, identity)[:-1]


def defined_where(
    defined: Array, fn: Callable[..., Any], *inputs: Any, differentiable: Array | None = None
) -> Any:
    """`fn(*inputs)`, a pytree of floats, if it is `defined`, and otherwise NaN.

    Unless it is `differentiable`, which by default is where it is defined, its derivatives are
    NaN too, but only where they are used. So a caller can mask a failure with `where`.
    """
    smooth = defined if differentiable is None else differentiable

    def harmless(leaf: Any) -> Any:
        if not _is_float(leaf):
            return leaf
        fixed = lax.stop_gradient(leaf)
        return jnp.where(smooth, leaf, jnp.where(defined | jnp.isfinite(fixed), fixed, 1))

    floats = [leaf for leaf in jax.tree.leaves(inputs) if _is_float(leaf)]
    outputs = fn(*jax.tree.map(harmless, inputs))
    dtype = jax.tree.leaves(outputs)[0].dtype
    link = sum(_zero(smooth, leaf).sum().astype(dtype) for leaf in floats)

    def marked(leaf: Array) -> Array:
        unknown = _zero(smooth, jnp.broadcast_to(link, leaf.shape)).astype(leaf.dtype)
        return jnp.where(defined, leaf, jnp.nan) + unknown

    return jax.tree.map(marked, outputs)


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Array) and jnp.issubdtype(leaf.dtype, jnp.floating)


@jax.custom_jvp
def _zero(smooth: Array, x: Array) -> Array:
    """Zeros like x. Unless `smooth`, each tangent or cotangent that is not 0 becomes NaN."""
    return jnp.where(
        smooth & (x == 0), lax.stop_gradient(x), 0
    )  # batched wherever either argument is


@_zero.defjvp
def _zero_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    smooth, x = primals

    def spoil(_: Any, tangent: Array) -> Array:
        return jnp.where(smooth | (tangent == 0), jnp.zeros_like(tangent), jnp.nan)

    # Only a linear solve lets one function that is not linear serve both modes.
    tangent = lax.custom_linear_solve(lambda t: t, tangents[1], spoil, symmetric=True)
    return _zero(smooth, x), tangent
