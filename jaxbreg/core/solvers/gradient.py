"""Solvers that step on gradients alone, and stop by Newton's rule."""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbreg.core.models.base import FIRST_RADIUS, Model, Theta
from jaxbreg.core.numerics import krylov, linalg
from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.numerics.tracing import traced_optimiser
from jaxbreg.core.problem import Problem
from jaxbreg.core.solvers.base import Solution, Solver, require_optimiser
from jaxbreg.core.solvers.stopping import (
    Initial,
    QuadraticModel,
    decrease,
    judge,
    last_moves,
    step_tolerance,
)

ROUND_STEPS = 20  # the most between checks of the stopping rule


class _Round(NamedTuple):
    solution: Solution
    quadratic: QuadraticModel
    initial: Initial
    inner: PyTree


class _GradientSolver(Solver):
    @abc.abstractmethod
    def _first_state(self, zero_step: Array) -> PyTree: ...

    @abc.abstractmethod
    def _descend(
        self, problem: Problem, theta: Theta, state: PyTree
    ) -> tuple[Theta, PyTree, Array]:
        """θ and the state after one step, and whether it was so short that the round should end."""

    def _after_check(self, state: PyTree, quadratic: QuadraticModel) -> PyTree:
        return state

    def init(self, problem: Problem, first: Solution) -> _Round:
        origin = problem.zero_step(first.theta)
        blank = QuadraticModel.blank(origin)
        return _Round(first.unevaluated(), blank, Initial.of(blank), self._first_state(origin))

    def step(self, problem: Problem, state: _Round) -> _Round:
        theta, _, steps = state.solution
        fresh, end = steps < 0, jnp.minimum(steps + ROUND_STEPS, self.max_steps)
        steps, theta, inner, _ = lax.while_loop(
            lambda at: (at[0] < end) & ~at[3],
            lambda at: (at[0] + 1, *self._descend(problem, at[1], at[2])),
            (jnp.maximum(steps, 0), theta, state.inner, fresh),
        )
        quadratic = QuadraticModel.at(problem, theta, state.quadratic)
        initial = select(fresh, Initial.of(quadratic), state.initial)
        status = judge(problem, theta, quadratic, initial, self.tolerance)
        inner = self._after_check(inner, quadratic)
        return _Round(Solution(theta, status, steps), quadratic, initial, inner)

    def result(self, problem: Problem, state: _Round) -> Solution:
        solution, quadratic, *_ = state
        step = matvec(quadratic.axes, last_moves(problem, quadratic.descend(1.0)[0]))
        return solution._replace(theta=problem.model.move(solution.theta, step))


class _BFGSState(NamedTuple):
    value: Array
    gradient: Array
    inverse_hessian: Array
    radius: Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BFGS(_GradientSolver):
    """Quasi-Newton steps of limited length. `max_steps` and `tolerance` are as for `Newton`.

    >>> fit = jb.fit(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y, solver=jb.BFGS())
    >>> fit.converged.item()
    True
    """

    max_steps: int = 1000
    tolerance: float | None = None

    def checked(self, model: Model, theta: Theta) -> "BFGS":
        if (count := model.parameter_count(theta)) > krylov.DENSE_PARAMETERS:
            raise ValueError(
                f"BFGS keeps a matrix, so it takes up to {krylov.DENSE_PARAMETERS} parameters. "
                f"{model} has {count}: use Newton."
            )
        return self

    def _first_state(self, zero_step: Array) -> _BFGSState:
        zero = zero_step[0]
        return _BFGSState(zero, zero_step, linalg.identity(zero_step), zero + FIRST_RADIUS)

    def _after_check(self, state: _BFGSState, quadratic: QuadraticModel) -> _BFGSState:
        """Restart from the Hessian that the check has just formed, made positive definite."""
        value, gradient, axes, slopes, curvatures, _ = quadratic
        radius = jnp.maximum(state.radius, FIRST_RADIUS / 100)
        floor = jnp.maximum(
            jnp.abs(slopes) / radius, quadratic.noise / jnp.finfo(value.dtype).eps ** 0.5
        )
        inverse = linalg.matmul(axes / jnp.maximum(jnp.abs(curvatures), floor)[None], axes.T)
        return _BFGSState(value, gradient, inverse, radius)

    def _descend(
        self, problem: Problem, theta: Theta, state: _BFGSState
    ) -> tuple[Theta, _BFGSState, Array]:
        step = -matvec(state.inverse_hessian, state.gradient)
        longest = jnp.abs(step).max()
        step *= jnp.minimum(1, state.radius / longest)
        length, predicted = jnp.minimum(longest, state.radius), -(state.gradient * step).sum()
        trial = problem.model.move(theta, step)
        value, gradient, _ = problem.expand(trial, 1)
        gain = decrease(state[:2], (value, gradient), step, problem.eps * jnp.abs(state.value))
        accept = (gain > 1e-4 * predicted) & jnp.isfinite(gradient).all()

        change = gradient - state.gradient
        curvature = (step * change).sum()
        pushed = matvec(state.inverse_hessian, change) / curvature
        along = (1 + (change * pushed).sum()) / curvature * step - pushed
        updated = state.inverse_hessian + jnp.outer(along, step) - jnp.outer(step, pushed)
        # Where the loss is concave there is no curvature to learn: lengthen the steps.
        updated = jnp.where(curvature > 0, updated, 2 * state.inverse_hessian)
        moved = _BFGSState(value, gradient, updated, jnp.maximum(state.radius, 2 * length))
        accept &= jnp.isfinite(updated).all()
        short = longest < step_tolerance(problem, self.tolerance)
        theta, state = select(accept, (trial, moved), (theta, state._replace(radius=length / 3)))
        return theta, state, short


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Optax(_GradientSolver):
    """An optax optimiser with a step limit. `solver=optax.adam(0.05)` is short for the defaults.

    The optimiser sees one flat vector: the sum of its steps, in standardised units.

    >>> solver = jb.Optax(optax.adam(0.05), max_steps=20_000)
    >>> fit = jb.fit(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y, solver=solver)
    >>> fit.converged.item()
    True
    """

    optimiser: optax.GradientTransformation
    max_steps: int = 20_000
    tolerance: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optimiser(self.optimiser)

    def checked(self, model: Model, theta: Theta) -> "Optax":
        flat = jax.ShapeDtypeStruct(
            (model.parameter_count(theta),), jax.tree.leaves(theta)[0].dtype
        )
        return dataclasses.replace(
            self, optimiser=traced_optimiser(self.optimiser, flat, "one flat vector")
        )

    def _first_state(self, zero_step: Array) -> tuple[Array, optax.OptState]:
        return zero_step, self.optimiser.init(zero_step)

    def _descend(
        self, problem: Problem, theta: Theta, state: PyTree
    ) -> tuple[Theta, PyTree, Array]:
        position, inner = state
        value, gradient, _ = problem.expand(theta, 1)

        def loss(other: Array) -> Array:
            """The loss to first order, which is all that a line search reads."""
            fixed = lax.stop_gradient(other)
            value, gradient, _ = problem.expand(problem.model.move(theta, fixed - position), 1)
            return value + gradient @ (other - fixed)

        step, inner = self.optimiser.update(
            gradient, inner, position, value=value, grad=gradient, value_fn=loss
        )
        step = step.astype(position.dtype)
        return problem.model.move(theta, step), (position + step, inner), jnp.asarray(False)
