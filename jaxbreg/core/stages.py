"""The three stages of every fit: `prepare`, `solve` and `finish`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.models.base import Attempt, Model, Theta, tabulated
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.standardise import Affine, bulks_of
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.tiles import Tiles


class Setup(NamedTuple):
    """The part of a `Problem` that comes from the data: `Problem(score, penalty, *setup)`."""

    model: Model
    frame: Affine
    samples: Tiles
    start: Theta
    held_out: tuple[Array, ...] = ()

    @classmethod
    def of(cls, model: Model, samples: Tiles, bulks: Sequence[Affine]) -> "Setup":
        frame = model.frame(bulks)
        start = model.start([bulk.seen_from(frame) for bulk in bulks])
        return cls(model.with_tuning(model.tuning.first(model, bulks)), frame, samples, start)

    def for_retry(self, bulks: Sequence[Affine]) -> "Setup":
        tuning = self.model.tuning.second(self.samples, bulks)
        return self._replace(model=self.model.with_tuning(tuning))

    def first_solution(self, init: Theta, finite: Array) -> Solution:
        """Where the search begins. `init` is in natural units, or None."""
        theta = self.start
        if init is not None:
            given = self.model.transform(init, self.frame.inverse())
            theta = select(self.model.tuning.pinned | self.model.vanishes(given), theta, given)
        status = first_of((finite, Status.OUT_OF_STEPS), otherwise=Status.NON_FINITE)
        return Solution.at(theta)._replace(status=status)


#: A setup and where its search begins, as a batch's first stage hands them to its second.
Prepared = tuple[Setup, Solution]


def prepare(
    model: Model, solver: Solver | None, samples: Sequence[Sample], padded: bool
) -> tuple[Setup, Sequence[Affine]]:
    """Lay out the samples, and find the coordinates and the start. Also returns their bulks."""
    tiles = Tiles.of_samples(samples, padded)
    bulks = bulks_of(tiles)
    held_out = () if solver is None else solver.held_out_rows(samples)
    return Setup.of(model, tiles, bulks)._replace(held_out=held_out), bulks


def solve(solver: Solver, problem: Problem, first: Solution) -> Solution:
    return solver.solve(problem._replace(model=tabulated(problem.model)), first)


def finish(setup: Setup, sees_scale: Array | bool, solution: Solution) -> tuple[Fit, Array]:
    """The result, and whether the model asks for a retry, which starts from `Setup.for_retry`."""
    model, frame, samples, start, held_out = setup
    theta, status, steps = solution
    status, retry = model.tuning.assess(model, Attempt(start, theta, status, samples, sees_scale))
    return Fit.of(model, frame, samples, theta, status, steps, held_out), retry


def with_retry(
    first: Setup,
    bulks: Sequence[Affine],
    sees_scale: Array | bool,
    search: Callable[[Setup], Solution],
) -> Fit:
    """The finished `search` from the first setup or, if its model asks, from the retry's."""

    def attempt(model: Model) -> tuple[Fit, Array]:
        setup = first._replace(model=model)
        return lax.stop_gradient(finish(setup, sees_scale, search(setup)))

    if not first.model.tuning.retries:
        return attempt(first.model)[0]

    # Both attempts are turns of one loop, so that the search compiles once.
    def turn(state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
        _, _, is_retry = state
        model = lax.cond(is_retry, lambda: first.for_retry(bulks).model, lambda: first.model)
        fit, wants_retry = attempt(model)
        return fit, wants_retry & ~is_retry, jnp.asarray(True)

    like = jax.eval_shape(lambda: finish(first, True, Solution.at(first.start))[0])
    state = jax.tree.map(jnp.zeros_like, like), jnp.asarray(True), jnp.asarray(False)
    return lax.while_loop(lambda state: state[1], turn, state)[0]
