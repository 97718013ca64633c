"""The fast path: Newton's method on a summary of each sample, confirmed on the full data.

Setting up and finishing do not depend on the score, so they compile apart from the solver.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch import summary
from jaxbreg.core.batch.taylor import quadratic_about
from jaxbreg.core.batch.tiles import MIN_CAPACITY, NARROW, WIDE, Tiles, buffers, pack, padded_length
from jaxbreg.core.convergence import Solution
from jaxbreg.core.frame import Frame, Margins, find_bulks
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import Integrals, Mean
from jaxbreg.core.problem import Expansion, Problem, Setting, select
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton
from jaxbreg.core.status import succeeded

SLOTS = 50  # replicates in a chunk
MAX_CONFIRMING_STEPS = 4

# Each stage is Newton's method. CONFIRMING takes the gradient from the data and the Hessian from
# the summary. ON_DATA is the plain path, from the start, for whatever has not converged by then.
ON_SUMMARY, CONFIRMING, ON_DATA = range(3)

# Misled by the size of the buffers, the first of these XLA passes spreads each tile over threads
# and halves the speed. The second takes a fifth of the compile time and gains nothing here.
_SKIPPED_PASSES = "cpu-parallel-task-assigner,while-loop-invariant-code-motion"
_OPTIONS = {
    "xla_disable_hlo_passes": _SKIPPED_PASSES,
    "xla_cpu_parallel_codegen_split_count": 1,  # splitting costs more than it saves
    "xla_cpu_prefer_vector_width": 512,
}
_compile = functools.partial(jax.jit, compiler_options=_OPTIONS)


class Chunk(NamedTuple):
    points: Array
    weights: Array
    spans: Array  # (slot, summary or data, sample, 2); empty in unused slots

    def tiles(self, spans: Array, width: int) -> list[Tiles]:
        return [Tiles(self.points, self.weights, span, width) for span in spans]


def chunk_size(samples: Sequence[Sample]) -> int:
    return min(SLOTS, _capacity(samples) // _room_needed(samples))


def _room_needed(samples: Sequence[Sample]) -> int:
    """For one replicate's data and summaries, if the summaries keep every point."""
    return sum(2 * padded_length(sample.points.shape[1]) + WIDE for sample in samples)


def _capacity(samples: Sequence[Sample]) -> int:
    return max(MIN_CAPACITY, 1 << _room_needed(samples).bit_length())


def fit_chunk(
    score: Score, model: Model, penalty: Any, solver: Newton, samples: Sequence[Sample], init: Theta
) -> Fit:
    """Fits for at most `chunk_size` replicates on the host, followed by unused slots."""
    with buffers(_capacity(samples), samples[0].points.dtype) as room:
        fits = _fit_prepared(score, model, penalty, solver, init, *_prepare(samples, room))
        return jax.block_until_ready(fits)


def _fit_prepared(
    score: Score,
    model: Model,
    penalty: Any,
    solver: Newton,
    init: Theta,
    chunk: Chunk,
    margins: Sequence[Margins],
    finite: np.ndarray,
) -> Fit:
    settings, unsolved = _set_up(model, _find_bulks(chunk, margins), _in_slots(init))

    def solve(settings: Setting, due: np.ndarray, solutions: Solution) -> Solution:
        for stage in ON_SUMMARY, CONFIRMING, ON_DATA:
            solutions = _run_stage(
                score, penalty, solver, stage, chunk, settings, due, unsolved.theta, solutions
            )
        return solutions

    solutions = solve(settings, finite, unsolved)
    fits, chased_noise = _finish(chunk, settings, solutions, finite)
    if np.any(again := np.asarray(chased_noise)) and score.sees_scale:
        settings = settings._replace(pinned=chased_noise)
        fits, _ = _finish(chunk, settings, solve(settings, again, solutions), finite)
    return fits


def _prepare(
    samples: Sequence[Sample], room: np.ndarray
) -> tuple[Chunk, list[Margins], np.ndarray]:
    summaries, data, margins, finite = [], [], [], []
    with np.errstate(all="ignore"):
        for sample in samples:
            rows, is_finite = summary.cleaned(sample.points[..., 0], sample.given_weights)
            centre, spread = summary.margins(rows)
            summaries.append(summary.summarise(rows, centre, spread))
            data.append((rows, rows.points.shape[1]))
            margins.append(Margins._make((centre, spread)))
            finite.append(is_finite)
    spans = pack(summaries + data, *room).reshape(-1, 2, len(samples), 2)
    chunk = jax.device_put(Chunk._make((*room, _in_slots(spans))), may_alias=True)
    return chunk, _in_slots(margins), _in_slots(np.all(finite, 0))


def _in_slots(tree: Any) -> Any:
    def padded(part: np.ndarray) -> np.ndarray:
        return np.concatenate([part, np.zeros((SLOTS - len(part), *part.shape[1:]), part.dtype)])

    return jax.tree.map(padded, tree)


@_compile
def _find_bulks(chunk: Chunk, margins: Sequence[Margins]) -> tuple[Frame, ...]:
    def one(slot: Any) -> tuple[Frame, ...]:
        (summaries, _), margins = slot
        return find_bulks(chunk.tiles(summaries, NARROW), margins)

    return lax.map(one, (chunk.spans, margins))


@_compile
def _set_up(model: Model, bulks: Sequence[Frame], inits: Theta) -> tuple[Setting, Solution]:
    def one(bulks: Sequence[Frame], init: Theta) -> tuple[Setting, Solution]:
        setting = Setting.of(model, bulks)
        return setting, Solution.at(setting.first_theta(init))

    return jax.vmap(one)(bulks, inits)


@_compile
def _run_stage(
    score: Score, penalty: Any, solver: Newton, stage: Array, chunk: Chunk, *slots: Any
) -> Solution:
    confirming = stage == CONFIRMING

    def one(slot: Any) -> Solution:
        (summaries, data), setting, due, first_theta, earlier = slot
        source = jnp.where(stage == ON_DATA, data, summaries)
        rough = Problem.of(score, penalty, chunk.tiles(source, NARROW), setting)
        exact = Problem.of(score, penalty, chunk.tiles(data, WIDE), setting)

        def expand(theta: Theta) -> Expansion:
            local = [
                quadratic_about(theta, one, other, confirming)
                if isinstance(one, Mean) and isinstance(other, Mean)
                else one
                for one, other in zip(rough.integrals, exact.integrals, strict=True)
            ]
            return rough._replace(integrals=Integrals(*local)).expand(theta)

        due &= (stage == ON_SUMMARY) | (succeeded(earlier.status) == confirming)
        afresh = Solution.at(select(setting.pinned, setting.start, first_theta))
        theta, _, spent = select(confirming, earlier, afresh)
        allowed = solver.max_steps - spent
        allowed = jnp.where(confirming, jnp.minimum(allowed, MAX_CONFIRMING_STEPS), allowed)
        solution = solver.solve_with(expand, exact, theta, jnp.where(due, allowed, -1))
        return select(due, solution._replace(steps=spent + solution.steps), earlier)

    return lax.map(one, (chunk.spans, *slots))


@_compile
def _finish(chunk: Chunk, *slots: Any) -> tuple[Fit, Array]:
    def one(slot: Any) -> tuple[Fit, Array]:
        (_, data), setting, solution, finite = slot
        theta, status, steps = solution.given_input(finite)
        fit = Fit.of(
            setting.model,
            setting.frame,
            theta,
            status,
            steps,
            chunk.tiles(data, WIDE),
            setting.pinned,
        )
        return fit, setting.chased_noise(theta, status)

    return lax.map(one, (chunk.spans, *slots))
