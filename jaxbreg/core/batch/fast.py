"""The fast path: Newton's method on a summary of each sample, confirmed on the full data."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch import summary
from jaxbreg.core.batch.tiles import Tiles, pack, tile_count
from jaxbreg.core.convergence import Solution
from jaxbreg.core.frame import Margins
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.problem import Expansion, Problem, select
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton, minimise
from jaxbreg.core.status import succeeded

MAX_REPLICATES = 25
MIN_CAPACITY = 4096  # tiles
MAX_CONFIRMING_STEPS = 4

# Where a stage takes its gradient and its Hessian from.
ON_SUMMARY, CONFIRMING, ON_DATA, DONE = range(4)


def chunk_size(samples: Sequence[Sample]) -> int:
    return min(MAX_REPLICATES, _capacity(samples) // _tiles_needed(samples))


def _tiles_needed(samples: Sequence[Sample]) -> int:
    """For one replicate's data and summaries, if the summaries keep every point."""
    return sum(2 * tile_count(sample.points.shape[1]) + 1 for sample in samples)


def _capacity(samples: Sequence[Sample]) -> int:
    return max(MIN_CAPACITY, 1 << _tiles_needed(samples).bit_length())


def fit_chunk(
    score: Score, model: Model, penalty: Any, solver: Newton, samples: Sequence[Sample], init: Theta
) -> Fit:
    """Fits for at most `chunk_size` replicates on the host, followed by unused slots."""
    summaries, data, margins, finite = [], [], [], []
    with np.errstate(all="ignore"):
        for sample in samples:
            rows, is_finite = summary.cleaned(sample.points[..., 0], sample.given_weights)
            centre, spread = summary.margins(rows)
            summaries.append(summary.summarise(rows, centre, spread))
            data.append((rows, rows.points.shape[1]))
            margins.append(Margins(centre, spread))
            finite.append(is_finite)
    points, weights, spans = pack(summaries + data, _capacity(samples), samples[0].points.dtype)
    slots = np.arange(MAX_REPLICATES) % len(spans)
    each = jax.tree.map(lambda part: part[slots], (spans, margins, np.all(finite, 0), init))
    return _fit_tiles(score, model, penalty, solver, points, weights, each, len(spans))


@jax.jit
def _fit_tiles(
    score: Score,
    model: Model,
    penalty: Any,
    solver: Newton,
    points: Array,
    weights: Array,
    each: Any,
    count: Array,
) -> Fit:
    def fit_one(spans: Array, margins: Sequence[Margins], finite: Array, init: Theta) -> Fit:
        tiles = [Tiles(points, weights, span) for span in spans]
        summaries, data = tiles[: len(margins)], tiles[len(margins) :]
        problem = Problem.of(score, model, penalty, summaries, margins)._replace(samples=data)
        solution, _ = minimise(
            lambda problem, theta: _solve_in_stages(solver, problem, summaries, theta),
            problem,
            init,
        )
        return Fit.of(problem, solution, finite)

    return map_first(count, fit_one, each)


def _solve_in_stages(
    solver: Newton, problem: Problem, summaries: Sequence[Tiles], start: Theta
) -> Solution:
    """Only the last two stages can finish, and both judge the exact gradient on the full data."""

    def run_stage(carry: tuple[Array, Solution]) -> tuple[Array, Solution]:
        stage, earlier = carry
        spans = select(stage == ON_DATA, *([t.span for t in ts] for ts in (problem.samples, summaries)))
        source = [tiles._replace(span=span) for tiles, span in zip(summaries, spans, strict=True)]

        def expand(theta: Theta) -> Expansion:
            value, gradient, hessian = problem._replace(samples=source).expand(theta)
            value, gradient = lax.cond(
                stage == CONFIRMING, lambda: problem.slope(theta), lambda: (value, gradient)
            )
            return Expansion(value, gradient, hessian)

        theta, _, spent = select(stage == CONFIRMING, earlier, Solution.at(start))
        allowed = solver.max_steps - spent
        allowed = select(stage == CONFIRMING, jnp.minimum(allowed, MAX_CONFIRMING_STEPS), allowed)
        theta, status, steps = solver.solve_with(expand, problem, theta, allowed)
        onward = jnp.where(stage == ON_SUMMARY, CONFIRMING, DONE)
        stage = jnp.where(succeeded(status) | (stage == ON_DATA), onward, ON_DATA)
        return stage.astype(jnp.int32), Solution(theta, status, spent + steps)

    # One loop over the stages, so that the solver compiles once.
    carry = jnp.asarray(ON_SUMMARY, jnp.int32), Solution.at(start)
    return lax.while_loop(lambda carry: carry[0] != DONE, run_stage, carry)[1]


def map_first(count: Array, fn: Callable[..., Any], arguments: Any) -> Any:
    """`lax.map` over the first `count` slots only, leaving zeros in the rest."""
    fn = jax.jit(fn)  # traced once, for its shapes and for the loop

    def at(index: Array | int) -> Any:
        return fn(*jax.tree.map(lambda part: part[index], arguments))

    def fill(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda into, one: into.at[index].set(one), results, at(index))

    slots = len(jax.tree.leaves(arguments)[0])
    shapes = jax.eval_shape(lambda: at(0))
    blank = jax.tree.map(lambda like: jnp.zeros((slots, *like.shape), like.dtype), shapes)
    return lax.fori_loop(0, count, fill, blank)
