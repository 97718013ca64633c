"""The core's three stages, for a chunk of replicates."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxbreg.batch.cores import Cores, in_slots
from jaxbreg.batch.devices import Devices
from jaxbreg.batch.lanes import run_in_lanes
from jaxbreg.core import stages
from jaxbreg.core.models.base import Model, Theta, tabulated
from jaxbreg.core.numerics.compiling import in_full_precision
from jaxbreg.core.numerics.pytree import Frozen, select
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.stages import Prepared, Setup
from jaxbreg.core.tiles import pad


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PaddedCores(Cores):
    """For replicates of samples and an init, whose rows are padded so that few counts compile."""

    @contextlib.contextmanager
    def laid_out(self, replicates: Any) -> Iterator[Any]:
        samples, init = replicates
        yield pad(samples, coarse=False, slots=self.size), in_slots(init, self.size)


def fit_stages(
    score: Score, penalty: Any, model: Model, solver: Solver, retry: bool
) -> list[Partial]:
    # Only the solver depends on the score, so other scores share the rest.
    splitter = solver if solver.stops_early else None
    return [
        Partial(_prepare, Frozen(retry), model, splitter),
        Partial(_solve, score, penalty, solver),
        Partial(_finish, score.sees_scale),
    ]


@in_full_precision
def _prepare(
    retry: Frozen,
    model: Model,
    solver: Solver | None,
    workers: Any,
    active: Array,
    chunk: Any,
) -> Prepared:
    def one(samples: Sequence[Sample], init: Theta) -> Prepared:
        setup, bulks = stages.prepare(model, solver, samples, isinstance(workers, PaddedCores))
        setup = setup.for_retry(bulks) if retry.value else setup
        return setup, setup.first_solution(init, setup.samples.is_finite())

    return workers.each(one, active, *chunk)


@in_full_precision
def _solve(
    score: Score,
    penalty: Any,
    solver: Solver,
    workers: Any,
    active: Array,
    _: Any,
    prepared: Prepared,
) -> Solution:
    def problem(setup: Setup) -> Problem:
        return Problem(score, penalty, *setup)

    if not isinstance(workers, Devices):
        return workers.each(
            lambda at, first: stages.solve(solver, problem(at), first), active, *prepared
        )

    def begin(setup: Setup, first: Solution) -> tuple[Setup, Any]:
        setup = setup._replace(model=tabulated(setup.model))
        return setup, solver.init(problem(setup), first)

    def end(setup: Setup, state: Any, first: Solution) -> Solution:
        return select(first.unfinished, solver.result(problem(setup), state), first)

    setups, states = workers.each(begin, active, *prepared)
    step = jax.vmap(lambda setup, state: solver.step(problem(setup), state))
    states = run_in_lanes(step, solver.searching, states, setups, active, workers.lanes)
    return workers.each(end, active, setups, states, prepared[1])


@in_full_precision
def _finish(
    sees_scale: Array, workers: Any, active: Array, _: Any, prepared: Prepared, solutions: Solution
) -> Any:
    return workers.each(
        lambda at, found: stages.finish(at, sees_scale, found), active, prepared[0], solutions
    )
