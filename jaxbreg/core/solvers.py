"""Solvers. Each takes one evaluation a step, with no inner line search for a batch to wait on."""

import abc
import dataclasses
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbreg.core import krylov, linalg
from jaxbreg.core.convergence import Bowl, Outset, Solution, judge, last_moves
from jaxbreg.core.linalg import matvec
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.problem import Problem, select
from jaxbreg.core.status import succeeded

FIRST_RADIUS = 0.25


class Solver(abc.ABC):
    max_steps: int
    tolerance: float | None

    def __post_init__(self) -> None:
        if not isinstance(self.max_steps, numbers.Integral) or self.max_steps < 0:
            raise ValueError(f"max_steps must be a whole number, not {self.max_steps!r}.")
        if self.tolerance is not None and not self.tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {self.tolerance!r}.")

    @abc.abstractmethod
    def begin(self, problem: Problem, theta: Theta) -> Any:
        """The state of a search from θ: a named tuple with a `solution`."""

    @abc.abstractmethod
    def advance(self, problem: Problem, state: Any) -> Any:
        """The state after a fixed amount of work."""

    @abc.abstractmethod
    def finish(self, problem: Problem, state: Any) -> Solution: ...

    def check(self, model: Model, parameters: int) -> None:  # noqa: B027
        """Raise if the solver cannot fit this model."""

    def held_out_rows(self, samples: Sequence[Any]) -> tuple[Array, ...]:
        """For a solver that stops before a minimum, masks of the rows that decide when."""
        return ()

    def searching(self, state: Any) -> Array:
        return state.solution.unfinished & (state.solution.steps < self.max_steps)

    def solve(self, problem: Problem, theta: Theta) -> Solution:
        """Descend from θ to a local minimum."""
        state = self.begin(problem, theta)
        return self.finish(
            problem, lax.while_loop(self.searching, partial(self.advance, problem), state)
        )


class NewtonState(NamedTuple):
    solution: Solution
    bowl: Bowl
    first: Outset
    radius: Array
    # The step to try next, its length along the bowl's axes, its predicted gain, and where it ends.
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

    def begin(self, problem: Problem, theta: Theta) -> NewtonState:
        # The first trial is the start itself, so that the loss compiles once.
        origin = problem.setting.no_step()
        zero = origin[0]
        few = origin[: krylov.subspace_size(len(origin))]
        level = Bowl(zero, origin, jnp.outer(origin, few), few, few, zero)
        solution = Solution.at(theta)._replace(steps=jnp.asarray(-1, jnp.int32))
        return NewtonState(
            solution, level, Outset.of(level), zero + self.radius, origin, zero, zero, theta
        )

    def advance(self, problem: Problem, state: NewtonState) -> NewtonState:
        here, there = state.bowl, Bowl.at(problem, state.trial)
        fresh = state.solution.steps < 0
        ratio = _gain(here[:2], there[:2], state.step, here.scale) / state.predicted
        theta, bowl = select(
            fresh | (ratio > 0.01), (state.trial, there), (state.solution.theta, here)
        )
        radius = jnp.where(fresh | (ratio > 0.25), state.radius, state.length / 3)
        radius = jnp.where(ratio > 0.75, jnp.maximum(radius, 2 * state.length), radius)
        first = select(fresh, Outset.of(there), state.first)
        status = judge(problem, theta, bowl, first, self.tolerance)
        moves, predicted = bowl.descend(radius)
        step = matvec(bowl.axes, select(succeeded(status), last_moves(moves), moves))
        return NewtonState(
            Solution(theta, status, state.solution.steps + 1),
            bowl,
            first,
            radius,
            step,
            jnp.abs(moves).max(),
            predicted,
            problem.setting.move(theta, step),
        )

    def finish(self, problem: Problem, state: NewtonState) -> Solution:
        theta, status, steps = state.solution
        return Solution(select(succeeded(status), state.trial, theta), status, steps)


def _gain(here: Any, there: Any, step: Array, scale: Array) -> Array:
    """The fall in the loss between two (value, gradient) pairs.

    Once rounding swamps the values, the gradients still measure it, by the trapezoid rule.
    """
    gain = here[0] - there[0]
    blurred = jnp.abs(gain) < 256 * jnp.finfo(gain.dtype).eps * scale
    return jnp.where(blurred, -((here[1] + there[1]) * step).sum() / 2, gain)


class _Round(NamedTuple):
    solution: Solution
    bowl: Bowl
    first: Outset
    inner: Any


class _GradientSolver(Solver):
    """Steps on gradients alone, but stops by Newton's rule, applied once a round."""

    round_length = 20

    @abc.abstractmethod
    def _init(self, theta: Theta, bowl: Bowl) -> Any: ...

    @abc.abstractmethod
    def _step(self, problem: Problem, theta: Theta, state: Any) -> tuple[Theta, Any]: ...

    def begin(self, problem: Problem, theta: Theta) -> _Round:
        bowl = Bowl.at(problem, theta)
        first = Outset.of(bowl)
        status = judge(problem, theta, bowl, first, self.tolerance)
        solution = Solution.at(theta)._replace(status=status)
        return _Round(solution, bowl, first, self._init(theta, bowl))

    def advance(self, problem: Problem, state: _Round) -> _Round:
        theta, _, steps = state.solution
        end = jnp.minimum(steps + self.round_length, self.max_steps)
        theta, inner = lax.fori_loop(
            steps, end, lambda _, at: self._step(problem, *at), (theta, state.inner)
        )
        bowl = Bowl.at(problem, theta)
        status = judge(problem, theta, bowl, state.first, self.tolerance)
        return _Round(Solution(theta, status, end), bowl, state.first, inner)

    def finish(self, problem: Problem, state: _Round) -> Solution:
        solution, bowl, *_ = state
        step = matvec(bowl.axes, last_moves(bowl.descend(1.0)[0]))
        return solution._replace(theta=problem.setting.move(solution.theta, step))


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

    def check(self, model: Model, parameters: int) -> None:
        if parameters > krylov.DENSE_PARAMETERS:
            raise ValueError(
                f"BFGS keeps a matrix, so it takes up to {krylov.DENSE_PARAMETERS} parameters. "
                f"{model} has {parameters}: use Newton."
            )

    def _init(self, theta: Theta, bowl: Bowl) -> _BFGSState:
        guess = linalg.matmul(bowl.axes, bowl.axes.T) / bowl.scale
        return _BFGSState(bowl.value, bowl.gradient, guess, jnp.full_like(bowl.value, FIRST_RADIUS))

    def _step(self, problem: Problem, theta: Theta, state: _BFGSState) -> tuple[Theta, _BFGSState]:
        step = -matvec(state.inverse_hessian, state.gradient)
        step *= jnp.minimum(1, state.radius / jnp.abs(step).max())
        length, promised = jnp.abs(step).max(), -(state.gradient * step).sum()
        trial = problem.setting.move(theta, step)
        value, gradient = problem.slope(trial)
        gain = _gain(state[:2], (value, gradient), step, jnp.abs(state.value))
        accept = (gain > 1e-4 * promised) & jnp.isfinite(gradient).all()

        change = gradient - state.gradient
        bend = (step * change).sum()
        project = linalg.identity(step) - jnp.outer(step, change) / bend
        updated = linalg.matmul(project, state.inverse_hessian, project.T)
        updated += jnp.outer(step, step) / bend
        # Where the loss bends downwards there is no curvature to learn: lengthen the steps.
        updated = jnp.where(bend > 0, updated, 2 * state.inverse_hessian)
        moved = _BFGSState(value, gradient, updated, jnp.maximum(state.radius, 2 * length))
        accept &= jnp.isfinite(updated).all()
        return select(accept, (trial, moved), (theta, state._replace(radius=length / 3)))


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

    def _init(self, theta: Theta, bowl: Bowl) -> tuple[Array, optax.OptState]:
        origin = jnp.zeros_like(bowl.gradient)
        return origin, self.optimiser.init(origin)

    def _step(self, problem: Problem, theta: Theta, state: Any) -> tuple[Theta, Any]:
        position, inner = state
        value, gradient = problem.slope(theta)
        loss, _ = problem.around(theta)
        step, inner = optax.with_extra_args_support(self.optimiser).update(
            gradient,
            inner,
            position,
            value=value,
            grad=gradient,
            value_fn=lambda other: loss(other - position),
        )
        step = step.astype(position.dtype)
        return problem.setting.move(theta, step), (position + step, inner)
