"""A ridge fit on features that the caller has computed."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models.ratio import InverseLink, LinearModel
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.tiles import Tiles

SOLVER = Newton(60, 1e-4, radius=100)


class LinearFit(NamedTuple):
    theta: Array
    status: Array
    root: Array  # The inverse of the Hessian is root @ root.T.


@partial(jit, static_argnums=1, serial=True)
def fit_linear(
    score: Score,
    link: InverseLink,
    features: Tiles,
    ridges: Array,
    init: Array,
    solver: Newton = SOLVER,
) -> LinearFit:
    """Minimise the score of link(θ · features) plus ridges · θ² / 2."""
    problem = Problem(score, lambda theta: ridges @ theta**2 / 2, LinearModel(link), None, features)
    state = solver.search(problem, solver.init(problem, Solution.at(init)))
    theta, status, _ = solver.result(problem, state)
    quadratic = state.quadratic
    deviations = jnp.maximum(quadratic.curvatures, quadratic.noise) ** -0.5
    return LinearFit(theta, status, quadratic.axes * deviations[None])
