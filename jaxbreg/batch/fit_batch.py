"""`fit` for many replicates: the core's three stages, each run on a chunk of them at a time."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxbreg.batch.cores import Cores, put_at
from jaxbreg.batch.devices import Devices
from jaxbreg.batch.map_batch import (
    Strategy,
    is_wide,
    on_local_replicates,
    run_stages,
    total_bytes,
)
from jaxbreg.batch.pool import PaddedCores, PooledCores, PooledTiles
from jaxbreg.core.arguments import (
    Penalty,
    SolverLike,
    checked_method,
    checked_solver,
    checked_theta,
    theta_template,
)
from jaxbreg.core.fit import without_padding
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import for_a_batch, is_traced
from jaxbreg.core.numerics.pytree import Frozen
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample, SampleLike
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.stages import (
    Prepared,
    Roughness,
    Setup,
    Turn,
    finish,
    frames_roughly,
    prepare,
    solve,
    take_turn,
)
from jaxbreg.core.tiles import Tiles

#: Checked samples and a first θ or None, each with a leading axis of replicates.
Inputs = tuple[Sequence[Sample], Theta]
Chunk = tuple[Sequence[Sample] | PooledTiles, Theta]


def fit_batch(
    score: Score,
    model: Model,
    xs: SampleLike,
    ys: SampleLike | None = None,
    *,
    solver: SolverLike = None,
    init: Theta = None,
    penalty: Penalty = None,
    strategy: Strategy = "auto",
) -> Fit:
    """`fit` for each of R replicates, far faster than a loop or `vmap`.

    It runs eagerly; under `jit` or `grad`, use `jax.vmap` of `fit`. If the replicates are sharded
    over several processes, each fits its own, and the result is sharded alike.

    Args:
        xs: an array of shape (R, n) or (R, n, d), a `Sample` of that shape, or a list of R
            arrays or `Sample`s whose sizes may differ.
        ys: likewise, (R, m) or (R, m, d). A density model takes none.
        init: one θ for all replicates, or one each along a leading axis.
        solver, penalty: as for `fit`.
        strategy: as for `map_batch`.

    >>> xs, ys = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 50, 1000))
    >>> jb.fit_batch(jb.DensityPower(1), jb.GaussianDifference(), xs, ys).l1.shape
    (50,)
    """
    if is_traced((score, model, penalty, xs, ys, init)):
        raise TypeError("fit_batch runs eagerly. Under jit, vmap or grad, use jax.vmap of fit.")

    def fit_local(xs: SampleLike, ys: SampleLike | None, init: Theta) -> Fit:
        traced_score, penalise, bound, samples = checked_method(score, penalty, model, xs, ys, True)
        method = traced_score, penalise, bound, checked_solver(solver, bound, samples, penalty)
        inputs, indices = (samples, _inits(bound, init, samples)), np.arange(len(samples[0].points))
        with for_a_batch(is_wide(strategy)):
            rough = Roughness.of(*method[2:], samples)
        attempt = partial(_attempt, *method, inputs, strategy, rough=rough)
        # Each later turn is a batch of its own, so that it compiles only if it is needed.
        results = fits, turns = attempt(indices, Turn.ROUGH if rough else Turn.EXACT)
        for turn in Turn.EXACT, Turn.RETRY:
            if len(chosen := indices[turns == turn]):
                put_at(results, chosen, attempt(chosen, turn))
        return without_padding(fits, samples)

    with jax.core.eval_context():  # its data may be constants within a caller's `jit`
        return on_local_replicates(fit_local, xs, ys, init).named_after(xs)


def _inits(model: Model, init: Theta, samples: Sequence[Sample]) -> Theta:
    """A checked first θ for each replicate, or None."""
    if init is None:
        return None
    count, template = len(samples[0].points), theta_template(model, samples)
    ranks = [[np.ndim(leaf) for leaf in jax.tree.leaves(tree)] for tree in (init, template)]
    if ranks[0] == [rank + 1 for rank in ranks[1]]:
        return checked_theta(model, init, samples, "init", (count,))
    init = checked_theta(model, init, samples, "init")
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), init)


def _attempt(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    inputs: Inputs,
    strategy: Strategy,
    indices: np.ndarray,
    turn: Turn,
    rough: Roughness | None,
) -> tuple[Fit, np.ndarray]:
    """The fits of the replicates with these indices, and the turn that each needs next."""
    samples = inputs[0]
    count = len(samples[0].points)
    if is_wide(strategy):
        # A later turn has few replicates. Their count is rounded up, so that it seldom compiles.
        slots = min(count, 1 << (len(indices) - 1).bit_length())
        devices = Devices.for_replicates(slots, total_bytes(samples) // count + total_bytes(model))
        stage = Partial(_wide_turn, score, penalty, model, solver, Frozen((rough, turn)))
        return run_stages(devices, [stage], inputs, indices)
    weighted = any(sample.given_weights is not None for sample in samples)
    workers: Cores
    if rough and not weighted and not model.tuning.reads_whole_rows(turn == Turn.RETRY):
        workers = PooledCores.for_samples(samples)
    else:
        workers = PaddedCores.for_samples(samples)
    # Only the middle stage depends on the score, and only the first may compile anew for a turn.
    is_rough, holding_out = turn == Turn.ROUGH, solver if solver.stops_early else None
    settings = Frozen((rough, is_rough and frames_roughly(model), turn == Turn.RETRY))
    stages = [
        Partial(_prepare, model, holding_out, settings),
        Partial(_solve, score, penalty, solver, np.bool_(is_rough) if rough else None),
        Partial(_finish, score.sees_scale, np.int32(turn)),
    ]
    return run_stages(workers, stages, inputs, indices)


def _wide_turn(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    settings: Frozen,
    workers: Devices,
    active: Array,
    chunk: Inputs,
) -> tuple[Fit, Array]:
    """The stages as one program, so that no copy of the rows passes between them."""
    rough, turn = settings.value

    def of_replicate(samples: Sequence[Sample], init: Theta, wanted: Array) -> tuple[Fit, Array]:
        count = model.parameter_count(theta_template(model, samples))
        tiles, held_out = Tiles.of_samples(samples, True, count), solver.held_out_rows(samples)
        return take_turn(score, penalty, model, solver, tiles, init, held_out, rough, turn, wanted)

    return workers.each(of_replicate, active, *chunk, active)


def _prepare(
    model: Model,
    solver: Solver | None,
    settings: Frozen,
    workers: Cores,
    active: Array,
    chunk: Chunk,
) -> Prepared:
    (rows, inits), turn = chunk, settings.value

    def of_samples(samples: Sequence[Sample], init: Theta) -> Prepared:
        tiles = Tiles.of_samples(samples, padded=True)
        held_out = () if solver is None else solver.held_out_rows(samples)
        return prepare(model, tiles, init, held_out, *turn)

    if not isinstance(rows, PooledTiles):
        return workers.each(of_samples, active, rows, inits)

    def of_slot(slot: Array, init: Theta) -> Prepared:
        setup, first = prepare(model, rows.at(slot), init, (), *turn)
        return setup._replace(samples=cast(Tiles, slot)), first

    return workers.each(of_slot, active, np.arange(len(active), dtype=np.int32), inits)


def _with_rows(setup: Setup, chunk: Chunk) -> Setup:
    """The setup with its rows. If they are pooled, `_prepare` hands on only their slot."""
    rows, slot = chunk[0], cast(Array, setup.samples)
    return setup._replace(samples=rows.at(slot)) if isinstance(rows, PooledTiles) else setup


def _solve(
    score: Score,
    penalty: PenaltyFunction | None,
    solver: Solver,
    rough: Array | None,
    workers: Cores,
    active: Array,
    chunk: Chunk,
    prepared: Prepared,
) -> Solution:
    def solve_one(setup: Setup, first: Solution) -> Solution:
        return solve(solver, Problem(score, penalty, *_with_rows(setup, chunk)), first, rough)

    return workers.each(solve_one, active, *prepared)


def _finish(
    sees_scale: Array,
    turn: Array,
    workers: Cores,
    active: Array,
    chunk: Chunk,
    prepared: Prepared,
    solutions: Solution,
) -> tuple[Fit, Array]:
    def finish_one(setup: Setup, solution: Solution) -> tuple[Fit, Array]:
        return finish(_with_rows(setup, chunk), sees_scale, solution, turn)

    return workers.each(finish_one, active, prepared[0], solutions)
