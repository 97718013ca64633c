"""The three stages of every fit: `prepare`, `solve` and `finish`."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from jaxbreg.core.models.base import Model, Search, Theta
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.standardise import Frame, bulks_of
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.tiles import Tiles


class Setup(NamedTuple):
    """The part of a `Problem` that comes from the data: `Problem(score, penalty, *setup)`."""

    model: Model
    frame: Frame
    samples: Tiles
    start: Theta
    held_out: tuple[Array, ...] = ()

    @classmethod
    def of(cls, model: Model, samples: Tiles, bulks: Sequence[Frame]) -> "Setup":
        model, frame = model.located(bulks), model.frame(bulks)
        return cls(model, frame, samples, model.start([bulk.seen_from(frame) for bulk in bulks]))

    def for_retry(self, bulks: Sequence[Frame]) -> "Setup":
        return self._replace(model=self.model.for_retry(self.samples, bulks))

    def first_solution(self, init: Theta, finite: Array) -> Solution:
        """Where the search begins. `init` is in natural units, or None."""
        theta = self.start
        if init is not None:
            given = self.model.transform(init, self.frame.inverse())
            theta = select(self.model.is_pinned | self.model.vanishes(given), theta, given)
        status = first_of((finite, Status.OUT_OF_STEPS), otherwise=Status.NON_FINITE)
        return Solution.at(theta)._replace(status=status)


def prepare(
    model: Model, solver: Solver | None, samples: Sequence[Sample], padded: bool
) -> tuple[Setup, Sequence[Frame]]:
    """Lay out the samples, and find the coordinates and the start. Also returns their bulks."""
    tiles = Tiles.of([Rows.of(sample) for sample in samples], padded)
    bulks = bulks_of(tiles)
    held_out = () if solver is None else solver.held_out_rows(samples)
    return Setup.of(model, tiles, bulks)._replace(held_out=held_out), bulks


def solve(solver: Solver, problem: Problem, first: Solution) -> Solution:
    return solver.solve(problem._replace(model=problem.model.tabulated()), first)


def finish(setup: Setup, sees_scale: Array | bool, solution: Solution) -> tuple[Fit, Array]:
    """The result, and whether the model asks for a second attempt, from `Setup.for_retry`."""
    model, frame, samples, start, held_out = setup
    theta, status, steps = solution
    status, retry = model.assess(Search(start, theta, status, samples, sees_scale))
    return Fit.of(model, frame, samples, theta, status, steps, held_out), retry
