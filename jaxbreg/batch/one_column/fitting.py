"""The three stages for one-column samples: solve on a summary, then confirm on the data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxbreg.batch.lanes import run_in_lanes
from jaxbreg.batch.one_column.buffers import NARROW, WIDE
from jaxbreg.batch.one_column.chunk import Chunk, Summarisers
from jaxbreg.core import stages
from jaxbreg.core.models.base import Model, Theta, tabulated
from jaxbreg.core.numerics.calculus import Expansion
from jaxbreg.core.numerics.pytree import Frozen, select
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.solvers.newton import Newton, NewtonState
from jaxbreg.core.solvers.stopping import QuadraticModel
from jaxbreg.core.stages import Prepared, Setup
from jaxbreg.core.standardise import find_bulks
from jaxbreg.core.status import Status, first_of, succeeded

LANES = 8  # replicates that share each kernel launch of a step's arithmetic
LAST_STEP = 5e-4  # a Newton step whose square is within the tolerance
MAX_CONFIRMING_STEPS = 8

# CONFIRMING goes on from the summary's minimum, on the data. ON_DATA begins afresh, as `fit`
# would, for whatever has not converged by then.
ON_SUMMARY, CONFIRMING, ON_DATA = range(3)


def fit_stages(
    score: Score, penalty: PenaltyFunction | None, model: Model, solver: Solver, retry: bool
) -> list[Partial]:
    return [
        Partial(_prepare, Frozen(retry), model),
        Partial(_solve, score, penalty, solver),
        Partial(_finish, score.sees_scale),
    ]


def _prepare(
    retry: Frozen, model: Model, workers: Summarisers, active: Array, chunk: Chunk
) -> Prepared:
    """The setups leave out the samples, which stay in the chunk."""

    def one(bulks: Any, init: Theta, finite: Array) -> Prepared:
        setup = Setup.of(model, None, bulks)  # type: ignore[arg-type]
        setup = setup.for_retry(bulks) if retry.value else setup
        return setup, setup.first_solution(init, finite)

    bulks = workers.each(
        lambda spans, margins: find_bulks(chunk.tiles(spans[0], NARROW), margins, True),
        active,
        chunk.spans,
        chunk.margins,
    )
    return jax.vmap(one)(bulks, chunk.init, chunk.finite)


def _solve(
    score: Score,
    penalty: PenaltyFunction | None,
    solver: Solver,
    workers: Summarisers,
    active: Array,
    chunk: Chunk,
    prepared: Prepared,
) -> Solution:
    setups, firsts = prepared
    setups = setups._replace(model=jax.vmap(lambda setup: tabulated(setup.model))(setups))

    def problem(setup: Setup, spans: Array, width: int) -> Problem:
        return Problem(score, penalty, *setup._replace(samples=chunk.tiles(spans, width)))

    def run_phase(phase: Array, earlier: Solution) -> Solution:
        confirming = phase == CONFIRMING
        wanted = active & firsts.unfinished
        wanted &= (phase == ON_SUMMARY) | (succeeded(earlier.status) == confirming)
        begun = firsts._replace(theta=select(confirming, earlier.theta, firsts.theta))
        if isinstance(solver, Newton):
            found = _by_newton(solver, problem, phase, setups, chunk.spans, begun, wanted)
        else:
            spans = jnp.where(phase == ON_SUMMARY, chunk.spans[:, 0], chunk.spans[:, 1])

            def one(setup: Setup, spans: Array, first: Solution, wanted: Array) -> Solution:
                def solve() -> Solution:
                    return stages.solve(solver, problem(setup, spans, NARROW), first)

                return lax.cond(wanted, solve, lambda: first)

            found = workers.each(one, active, setups, spans, begun, wanted)
        steps = found.steps + jnp.where(confirming, earlier.steps, 0)
        status = first_of((steps > solver.max_steps, Status.OUT_OF_STEPS), otherwise=found.status)
        return jax.vmap(select)(wanted, Solution(found.theta, status, steps), earlier)

    return lax.fori_loop(ON_SUMMARY, ON_DATA + 1, run_phase, firsts)


def _by_newton(
    solver: Newton,
    problem: Any,
    phase: Array,
    setups: Setup,
    spans: Array,
    firsts: Solution,
    active: Array,
) -> Solution:
    """In lanes. To confirm, the gradient comes from the data and the Hessian from the summary."""

    def read(lane: tuple[tuple[Setup, Array], Theta]) -> Expansion:
        (setup, (summary, data)), theta = lane
        sums = problem(setup, jnp.where(phase == ON_DATA, data, summary), NARROW).read(theta)
        value, gradient = lax.cond(
            phase == CONFIRMING,
            lambda: problem(setup, data, WIDE).read(theta, 1)[:2],
            lambda: sums[:2],
        )
        return Expansion(value, gradient, sums.hessian)

    def update(given: tuple[Setup, Array], state: NewtonState, sums: Expansion) -> NewtonState:
        own = problem(given[0], given[1][0], NARROW)
        return solver.update(own, state, QuadraticModel.of(own.expand(state.trial, sums=sums)))

    def step(given: Any, states: NewtonState) -> NewtonState:
        # Samples differ in length, so they are read one by one.
        return jax.vmap(update)(given, states, lax.map(read, (given, states.trial)))

    def nearly_there(state: NewtonState) -> Array:
        """Whether the next trial should end the search, so that the data had better judge it."""
        short = (state.length > 0) & (state.length < jnp.minimum(state.radius, LAST_STEP))
        return (phase == ON_SUMMARY) & solver.searching(state) & short

    def searching(states: NewtonState) -> Array:
        unconfirmed = (phase == CONFIRMING) & (states.solution.steps >= MAX_CONFIRMING_STEPS)
        return solver.searching(states) & ~nearly_there(states) & ~unconfirmed

    def begin(setup: Setup, spans: Array, first: Solution) -> NewtonState:
        return solver.init(problem(setup, spans[0], NARROW), first)

    def end(setup: Setup, spans: Array, state: NewtonState) -> Solution:
        hopeful = Solution(
            state.trial, first_of(otherwise=Status.CONVERGED), state.solution.steps + 1
        )
        return select(
            nearly_there(state), hopeful, solver.result(problem(setup, spans[0], NARROW), state)
        )

    states = jax.vmap(begin)(setups, spans, firsts)
    states = run_in_lanes(step, searching, states, (setups, spans), active, LANES)
    return jax.vmap(end)(setups, spans, states)


def _finish(
    sees_scale: Array,
    workers: Summarisers,
    active: Array,
    chunk: Chunk,
    prepared: Prepared,
    solutions: Solution,
) -> Any:
    def one(setup: Setup, spans: Array, solution: Solution) -> Any:
        return stages.finish(
            setup._replace(samples=chunk.tiles(spans[1], WIDE)), sees_scale, solution
        )

    return workers.each(one, active, prepared[0], chunk.spans, solutions)
