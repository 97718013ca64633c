"""The fast path: Newton's method on a summary of each sample, confirmed on the full data.

Setting up and finishing do not depend on the score, so they compile apart from the solver.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch.chunk import Chunk, in_slots, laid_out
from jaxbreg.core.batch.lanes import run_in_lanes
from jaxbreg.core.batch.programs import program
from jaxbreg.core.batch.taylor import quadratic_about, series_terms
from jaxbreg.core.batch.tiles import NARROW, WIDE
from jaxbreg.core.convergence import Solution
from jaxbreg.core.frame import Frame, find_bulks
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import Integrals, Mean
from jaxbreg.core.problem import Problem, Setting, select
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton, NewtonState
from jaxbreg.core.status import Status, first_of, succeeded

LANES = 8  # replicates that share each kernel launch of a step's arithmetic
LAST_STEP = 5e-4  # a Newton step whose square is within the tolerance
MAX_CONFIRMING_STEPS = 8

# Each stage is Newton's method. CONFIRMING takes the gradient from the data and the Hessian from
# the summary. ON_DATA is the plain path, from the start, for whatever has not converged by then.
ON_SUMMARY, CONFIRMING, ON_DATA = range(3)


class _Slot(NamedTuple):
    setting: Setting
    summaries: Array  # spans, as is data
    data: Array


def fit_chunk(
    score: Score, model: Model, penalty: Any, solver: Newton, samples: Sequence[Sample], init: Theta
) -> Fit:
    """Fits for the replicates of one chunk on the host, followed by unused slots."""
    with laid_out(samples) as chunk:

        def solve(settings: Setting, due: Array, solutions: Solution) -> Solution:
            for stage in ON_SUMMARY, CONFIRMING, ON_DATA:
                solutions = _run_stage(
                    score, penalty, solver, stage, chunk, settings, due, unsolved.theta, solutions
                )
            return solutions

        settings, unsolved = _set_up(model, _find_bulks(chunk), in_slots(init))
        solutions = solve(settings, chunk.finite, unsolved)
        fits, chased_noise = _finish(chunk, settings, solutions)
        if np.asarray(chased_noise).any() and score.sees_scale:
            settings = settings._replace(pinned=chased_noise)
            fits, _ = _finish(chunk, settings, solve(settings, chased_noise, solutions))
        return jax.block_until_ready(fits)


@program
def _find_bulks(chunk: Chunk) -> tuple[Frame, ...]:
    def one(slot: Any) -> tuple[Frame, ...]:
        (summaries, _), margins = slot
        return find_bulks(chunk.tiles(summaries, NARROW), margins)

    return lax.map(one, (chunk.spans, chunk.margins))


@program
def _set_up(model: Model, bulks: Sequence[Frame], inits: Theta) -> tuple[Setting, Solution]:
    def one(bulks: Sequence[Frame], init: Theta) -> tuple[Setting, Solution]:
        setting = Setting.of(model, (), bulks)
        return setting, Solution.at(setting.first_theta(init))

    return jax.vmap(one)(bulks, inits)


@program
def _run_stage(
    score: Score,
    penalty: Any,
    solver: Newton,
    stage: Array,
    chunk: Chunk,
    settings: Setting,
    due: Array,
    first_thetas: Theta,
    earlier: Solution,
) -> Solution:
    confirming = stage == CONFIRMING

    def exact(slot: _Slot) -> Problem:
        return Problem.of(score, penalty, chunk.tiles(slot.data, WIDE), slot.setting)

    def begin(slot: _Slot, first_theta: Theta, earlier: Solution) -> NewtonState:
        afresh = select(slot.setting.pinned, slot.setting.start, first_theta)
        return solver.begin(exact(slot), select(confirming, earlier.theta, afresh))

    def read_samples(lane: tuple[_Slot, Theta]) -> list[Array | None]:
        slot, theta = lane
        source = jnp.where(stage == ON_DATA, slot.data, slot.summaries)
        rough = Problem.of(score, penalty, chunk.tiles(source, NARROW), slot.setting)
        return [
            series_terms(theta, one, other, confirming)
            if isinstance(one, Mean) and isinstance(other, Mean)
            else None
            for one, other in zip(rough.integrals, exact(slot).integrals, strict=True)
        ]

    def step(slot: _Slot, state: NewtonState, series: list[Array | None]) -> NewtonState:
        local = [
            integral if terms is None else quadratic_about(state.trial, terms)
            for integral, terms in zip(exact(slot).integrals, series, strict=True)
        ]
        return solver.advance(exact(slot)._replace(integrals=Integrals(*local)), state)

    def advance(slots: _Slot, states: NewtonState) -> NewtonState:
        # Samples differ in length, so they are read one by one.
        return jax.vmap(step)(slots, states, lax.map(read_samples, (slots, states.trial)))

    def nearly_there(state: NewtonState) -> Array:
        """Whether the next trial should end the search, so that the data had better judge it."""
        short = (state.length > 0) & (state.length < jnp.minimum(state.radius, LAST_STEP))
        return (stage == ON_SUMMARY) & solver.searching(state) & short

    def searching(states: NewtonState) -> Array:
        unconfirmed = confirming & (states.solution.steps >= MAX_CONFIRMING_STEPS)
        return solver.searching(states) & ~nearly_there(states) & ~unconfirmed

    def finish(slot: _Slot, state: NewtonState, due: Array, earlier: Solution) -> Solution:
        hopeful = Solution(state.trial, first_of(otherwise=0), state.solution.steps + 1)
        theta, status, steps = select(
            nearly_there(state), hopeful, solver.finish(exact(slot), state)
        )
        steps += jnp.where(confirming, earlier.steps, 0)
        status = first_of((steps > solver.max_steps, Status.OUT_OF_STEPS), otherwise=status)
        return select(due, Solution(theta, status, steps), earlier)

    slots = _Slot(settings, chunk.spans[:, 0], chunk.spans[:, 1])
    due &= (stage == ON_SUMMARY) | (succeeded(earlier.status) == confirming)
    states = jax.vmap(begin)(slots, first_thetas, earlier)
    states = run_in_lanes(advance, searching, states, slots, due, LANES)
    return jax.vmap(finish)(slots, states, due, earlier)


@program
def _finish(chunk: Chunk, settings: Setting, solutions: Solution) -> tuple[Fit, Array]:
    def one(slot: Any) -> tuple[Fit, Array]:
        (_, data), finite, setting, solution = slot
        model, frame, _, pinned, _ = setting
        theta, status, steps = solution.given_input(finite)
        fit = Fit.of(model, frame, theta, status, steps, chunk.tiles(data, WIDE), pinned)
        return fit, setting.chased_noise(theta, status)

    return lax.map(one, (chunk.spans, chunk.finite, settings, solutions))
