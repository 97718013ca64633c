"""Ridge fits by the core's Newton, on features or on sums that the caller has computed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.ratio import InverseLink, LinearModel
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Logistic, Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton, NewtonState
from jaxbreg.core.solvers.stopping import QuadraticModel
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Positive
from jaxbreg.estimators.padded import padded

SOLVER = Newton(60, 1e-4, radius=100)
LENGTHS = 32, 256  # `newton_steps` pads θ to one of these if it can, so that it seldom compiles.

#: A loss, its gradient, and its Hessian's ascending eigenvalues and their axes.
Expanded = tuple[float, np.ndarray, np.ndarray, np.ndarray]


class LinearFit(NamedTuple):
    theta: Array
    status: Array
    root: Array  # The inverse of the Hessian is root @ root.T.


@partial(jit, static_argnums=1, serial=True)
def fit_linear(
    score: Score, link: InverseLink, features: Tiles, ridges: Array, init: Array
) -> LinearFit:
    """Minimise the score of link(θ · features) plus ridges · θ² / 2."""
    problem = Problem(score, lambda theta: ridges @ theta**2 / 2, LinearModel(link), None, features)
    state = SOLVER.search(problem, SOLVER.init(problem, Solution.at(init)))
    theta, status, _ = SOLVER.result(problem, state)
    quadratic = state.quadratic
    deviations = jnp.maximum(quadratic.curvatures, quadratic.noise) ** -0.5
    return LinearFit(theta, status, quadratic.axes * deviations[None])


def newton_steps(
    solver: Newton, expand: Callable[[np.ndarray], Expanded], theta: np.ndarray
) -> np.ndarray:
    """The minimum of a convex loss whose sums are in float32, by the solver's steps from θ.

    These programs read no rows, so unlike `fit_linear`'s they do not depend on their number.
    """
    k, state = len(theta), None
    length = next((length for length in LENGTHS if length >= k), 1 << k.bit_length())
    while True:
        loss, gradient, curvatures, axes = expand(theta)
        parts = {
            "value": loss,
            "gradient": padded(gradient, length),
            "axes": padded(axes, length, length),
            "slopes": padded(gradient @ axes, length),
            "curvatures": np.append(curvatures, np.full(length - k, curvatures[-1])),
            "scale": loss,
        }
        there = QuadraticModel(**jax.tree.map(np.float32, parts))
        state = state or _first_state(solver, padded(theta.astype(np.float32), length), there)
        state, goes_on, following = _next_state(solver, state, there)
        theta = np.asarray(following, float)[:k]
        if not goes_on:
            return theta


def _without_rows(theta: Array) -> Problem:
    none = jnp.zeros((2, len(theta), 0), theta.dtype)
    return Problem(Logistic(), None, LinearModel(Positive), None, Tiles(none, none[:, 0], None, 1))


@partial(jit, serial=True)
def _first_state(solver: Newton, theta: Array, there: QuadraticModel) -> NewtonState:
    return solver.init(_without_rows(theta), Solution.at(theta))._replace(quadratic=there)


@partial(jit, serial=True)
def _next_state(
    solver: Newton, state: NewtonState, there: QuadraticModel
) -> tuple[NewtonState, Array, Array]:
    """The state, whether the search goes on, and the θ to try next or to end at."""
    problem = _without_rows(state.trial)
    state = solver.update(problem, state, there)
    goes_on = solver.searching(state)
    return state, goes_on, jnp.where(goes_on, state.trial, solver.result(problem, state).theta)
