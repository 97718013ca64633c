"""Newton's method in a trust region."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models.base import FIRST_RADIUS, Theta
from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.problem import Problem
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.solvers.stopping import Initial, QuadraticModel, decrease, judge, last_moves
from jaxbreg.core.status import succeeded


class NewtonState(NamedTuple):
    solution: Solution
    quadratic: QuadraticModel
    initial: Initial
    radius: Array
    # The step to try next, its length along the axes, its predicted decrease, and where it ends.
    step: Array
    length: Array
    predicted: Array
    trial: Theta


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Newton(Solver):
    """Newton's method in a trust region, which keeps it near the start. The default.

    Args:
        max_steps: the most steps to try.
        tolerance: the largest Newton step, in standard deviations, and relative gradient that
            count as converged. The default is 1e-6 in float64 and 1e-3 in float32.
        radius: the longest first step. A convex score can afford a long one.

    >>> fit = jb.fit(jb.Logistic(), jb.ExpQuadraticRatio(), x, y, solver=jb.Newton(2))
    >>> jb.Status(fit.status.item()).name
    'OUT_OF_STEPS'
    """

    max_steps: int = 200
    tolerance: float | None = None
    radius: float = FIRST_RADIUS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.radius < float("inf"):
            raise ValueError(f"radius must be positive and finite, not {self.radius!r}.")

    def init(self, problem: Problem, first: Solution) -> NewtonState:
        origin = problem.zero_step(first.theta)
        zero, blank = origin[0], QuadraticModel.blank(origin)
        return NewtonState(
            first.unevaluated(),
            blank,
            Initial.of(blank),
            zero + self.radius,
            origin,
            zero,
            zero,
            first.theta,
        )

    def resume(self, problem: Problem, first: Solution, earlier: NewtonState) -> NewtonState:
        radius = jnp.where(first.steps > 0, earlier.radius, self.radius)
        resumed = super().resume(problem, first, earlier)
        return resumed._replace(radius=radius, trial=first.theta)

    def step(self, problem: Problem, state: NewtonState) -> NewtonState:
        there = QuadraticModel.at(problem, state.trial, state.quadratic)
        return self.update(problem, state, there)

    def update(self, problem: Problem, state: NewtonState, there: QuadraticModel) -> NewtonState:
        """The next state, given the loss around the trial."""
        here, fresh = state.quadratic, state.solution.steps < 0
        ratio = (
            decrease(here[:2], there[:2], state.step, problem.eps * here.scale) / state.predicted
        )
        theta, quadratic = select(
            fresh | (ratio > 0.01), (state.trial, there), (state.solution.theta, here)
        )
        radius = jnp.where(fresh | (ratio > 0.25), state.radius, state.length / 3)
        radius = jnp.where(ratio > 0.75, jnp.maximum(radius, 2 * state.length), radius)
        initial = select(fresh, Initial.of(there), state.initial)
        status = judge(problem, theta, quadratic, initial, self.tolerance)
        moves, predicted = quadratic.descend(radius)
        step = matvec(quadratic.axes, select(succeeded(status), last_moves(problem, moves), moves))
        return NewtonState(
            Solution(theta, status, state.solution.steps + 1),
            quadratic,
            initial,
            radius,
            step,
            jnp.abs(moves).max(),
            predicted,
            problem.model.move(theta, step),
        )

    def result(self, problem: Problem, state: NewtonState) -> Solution:
        theta, status, steps = state.solution
        return Solution(select(succeeded(status), state.trial, theta), status, steps)
