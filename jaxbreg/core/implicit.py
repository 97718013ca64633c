"""The derivatives of a fit, which do not depend on how the solver found it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics import krylov
from jaxbreg.core.numerics.linalg import matvec, pseudo_inverse
from jaxbreg.core.problem import Problem

CHORD_STEPS = 4  # each makes one more order of derivative exact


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
        """The step from θ to the minimum, which is zero.

        `custom_root` normally supplies its derivatives. But under a second derivative `lax.scan`
        drops such custom rules and differentiates this function, so it needs the right ones too.
        It gets them from the chord method, which is Newton's method with a fixed Hessian.
        """

        def chord_steps() -> Array:
            times = jax.linearize(gradient, zero)[1]

            def improve(step: Array, _: None) -> tuple[Array, None]:
                residual = gradient(step)
                return step - solve(times, residual - lax.stop_gradient(residual)), None

            return lax.scan(improve, zero, length=CHORD_STEPS)[0]

        return _zero_with_derivatives_of(chord_steps, zero)

    # Under `vmap`, a value must be batched wherever its custom tangent is. Adding 0 · θ does that.
    zero = origin + 0 * ravel_pytree(fixed_theta)[0][0]
    return problem.model.move(theta, lax.custom_root(jax.grad(loss), zero, root, solve))


def _zero_with_derivatives_of(fn: Callable[[], Array], zero: Array) -> Array:
    """`fn()`, whose value is known to be zero, computed only if it is differentiated.

    Calling `fn` would add several passes over the rows to every fit, and `scan` would drop a
    `custom_jvp`. `custom_linear_solve` is a primitive, which `scan` keeps, so `fn()` is written as
    the part u of the solution of a triangular linear system:

        | I  −fn() | | u |   | 0 |
        | 0    1   | | t | = | 1 |

    Its second row gives t = 1, and its first then gives u = fn(). For the value, JAX runs only the
    solver that it is given. As `fn()` is zero the matrix is the identity, so that solver just
    returns the right-hand side. For a derivative, JAX differentiates the product with the matrix.
    That alone calls `fn`, and it gives u the derivatives of `fn()` to every order.
    """

    def times(vector: Array) -> Array:
        return vector - jnp.append(fn(), 0) * vector[-1]

    def solve(_: krylov.Product, vector: Array) -> Array:
        return vector

    return lax.custom_linear_solve(times, jnp.append(zero, 1), solve, solve)[:-1]
