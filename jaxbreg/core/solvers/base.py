"""What every solver provides."""

import abc
import numbers
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.lanes import loop_in_lanes
from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Sample
from jaxbreg.core.status import Status


class Solution(NamedTuple):
    """A solver's state and result. It is OUT_OF_STEPS until it is anything else."""

    theta: Theta
    status: Array
    steps: Array

    @classmethod
    def at(cls, theta: Theta) -> "Solution":
        return cls(theta, jnp.asarray(Status.OUT_OF_STEPS, jnp.int32), jnp.zeros((), jnp.int32))

    def unevaluated(self) -> "Solution":
        """A start, which a first step only evaluates, so that the loss compiles once."""
        return self._replace(steps=jnp.full_like(self.steps, -1))

    @property
    def unfinished(self) -> Array:
        return self.status == Status.OUT_OF_STEPS.value


class Solver(abc.ABC):
    """A search in steps of bounded work, so that a batch can advance many side by side."""

    max_steps: int
    tolerance: float | None
    stops_early = False  # whether it holds out rows, and stops before a minimum

    def __post_init__(self) -> None:
        if not isinstance(self.max_steps, numbers.Integral) or self.max_steps < 0:
            raise ValueError(f"max_steps must be a whole number, not {self.max_steps!r}.")
        if self.tolerance is not None and not self.tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {self.tolerance!r}.")

    @abc.abstractmethod
    def init(self, problem: Problem, first: Solution) -> PyTree:
        """The state of a search: a named tuple with a `solution`."""

    @abc.abstractmethod
    def step(self, problem: Problem, state: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def result(self, problem: Problem, state: PyTree) -> Solution: ...

    def resume(self, problem: Problem, first: Solution, earlier: PyTree) -> PyTree:
        """As `init`, but with what an `earlier` search learnt on its way to `first`."""
        return earlier._replace(solution=first.unevaluated())

    def checked(self, model: Model, theta: Theta) -> "Solver":
        """The solver for this model and the shapes of θ, or an error if it cannot fit them."""
        return self

    def held_out_rows(self, samples: Sequence[Sample]) -> tuple[Array, ...]:
        """For a solver that stops early, masks of the rows that decide when."""
        return ()

    def searching(self, state: PyTree) -> Array:
        return state.solution.unfinished & (state.solution.steps < self.max_steps)

    def search(self, problem: Problem, state: PyTree) -> PyTree:
        """The state at which the search ends."""
        return loop_in_lanes(self.searching, partial(self.step, problem), state)

    def solve(self, problem: Problem, first: Solution) -> Solution:
        """Descend to a local minimum, unless `first` has failed already."""
        last = self.search(problem, self.init(problem, first))
        return select(first.unfinished, self.result(problem, last), first)


def require_optimiser(given: object) -> None:
    if not all(callable(getattr(given, name, None)) for name in ("init", "update")):
        raise TypeError(
            "solver must be jb.Newton(), jb.BFGS() or an optax optimiser such as "
            f"optax.adam(0.05), not {given!r}."
        )
