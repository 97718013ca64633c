"""The GPU strategy: a wide `vmap` on every local device, in chunks that suit its memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxbreg.core.batch.lanes import run_in_lanes
from jaxbreg.core.compiling import jit
from jaxbreg.core.convergence import Solution
from jaxbreg.core.fit import solve_or_pin
from jaxbreg.core.frame import bulks_of
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import theta_template
from jaxbreg.core.problem import Problem, Setting
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Solver

UNKNOWN_MEMORY = 2**30  # bytes, for a device that reports none, as a CPU does
# Shares of a device's memory. They leave room for a study's estimators to run side by side.
DATA_SHARE, WORK_SHARE = 1 / 32, 1 / 16


def local_devices() -> list[Any]:
    """This process's devices, or the one that the caller has made JAX's default."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def local_sharding() -> NamedSharding:
    """Replicates dealt over the local devices."""
    return NamedSharding(Mesh(np.array(local_devices()), "replicates"), PartitionSpec("replicates"))


def device_memory() -> int:
    return min((d.memory_stats() or {}).get("bytes_limit", UNKNOWN_MEMORY) for d in local_devices())


def replicates_that_fit(data_bytes: int) -> int:
    """How many replicates, each with this much data, all the devices take at once."""
    return max(1, int(DATA_SHARE * device_memory() / data_bytes)) * len(local_devices())


def even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts of `count` that are at most `most`."""
    return -(-count // -(-count // most))


def fit_chunks(
    score: Score, model: Model, penalty: Any, solver: Solver, samples: Sequence[Sample], init: Theta
) -> list[Fit]:
    """Fits for consecutive chunks of the replicates, on the host."""
    sharding, (count, _, d) = local_sharding(), samples[0].points.shape
    data_bytes = sum(sample.points.nbytes for sample in samples) // count
    freedom = model.freedom(theta_template(model, samples))
    # A Hessian takes a few numbers a row for each pair of parameters, or parameter and column.
    work_bytes = 4 * data_bytes * (freedom + 1) * min(freedom // d + 1, 8)
    most_lanes = max(1, int(WORK_SHARE * device_memory() / work_bytes))

    shared = jax.device_put((score, model, penalty, solver), sharding.update(spec=PartitionSpec()))

    def run(most_replicates: int, most_lanes: int) -> list[Fit]:
        each_device = -(-even_share(count, most_replicates) // sharding.num_devices)
        lanes = 1 << min(most_lanes.bit_length() - 1, (each_device - 1).bit_length())
        size = -(-each_device // lanes) * lanes * sharding.num_devices
        chunks = []
        for first in range(0, count, size):
            wanted = np.arange(first, first + size)
            rows = slice(first, first + size) if wanted[-1] < count else wanted.clip(max=count - 1)
            each = jax.tree.map(lambda part, rows=rows: part[rows], (samples, init))
            each = jax.device_put((*each, wanted < count), sharding)
            fits = _fit_chunk(sharding, lanes, shared, each)
            chunks.append(jax.device_get(fits)[: count - first])
        return chunks

    most_replicates = min(count, replicates_that_fit(data_bytes))
    while True:
        try:
            return run(most_replicates, most_lanes)
        except jax.errors.JaxRuntimeError as error:
            # A user's model, or its quadrature, can need any amount of room.
            if "RESOURCE_EXHAUSTED" not in str(error) or most_replicates == 1:
                raise
            most_lanes = max(1, min(most_lanes, most_replicates) // 4)
            most_replicates = max(1, most_replicates // 4)


@functools.partial(jit, static_argnums=(0, 1))
def _fit_chunk(sharding: NamedSharding, lanes: int, shared: Any, each: Any) -> Fit:
    return jax.shard_map(
        # The inner jit keeps constants inside. As unused inputs they crash jax 0.11's compiler.
        jax.jit(lambda shared, each: _fit_shard(lanes, *shared, *each)),
        mesh=sharding.mesh,
        in_specs=(PartitionSpec(), sharding.spec),
        out_specs=sharding.spec,
        check_vma=False,  # or the gradient at a start that devices share is summed over them
    )(shared, each)


def _fit_shard(
    lanes: int,
    score: Score,
    model: Model,
    penalty: Any,
    solver: Solver,
    samples: Sequence[Sample],
    init: Theta,
    wanted: Array,
) -> Fit:
    def each(fn: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: lax.map(lambda one: fn(*one), arguments, batch_size=lanes)

    def on_problem(method: Callable[[Problem, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda given, state: method(Problem.of(score, penalty, *given), state)

    def solve(settings: Setting, thetas: Theta, due: Array) -> Solution:
        given = rows, settings
        states = each(on_problem(solver.begin))(given, thetas)
        advance = jax.vmap(on_problem(solver.advance))
        states = run_in_lanes(advance, solver.searching, states, given, due, lanes)
        return each(on_problem(solver.finish))(given, states)

    def result(rows: Sequence[Rows], setting: Setting, solution: Solution, pinned: Array) -> Fit:
        solution = solution.given_input(rows[0].is_finite() & rows[-1].is_finite())
        return Fit.of(setting.model, setting.frame, *solution, rows, pinned, setting.held_out)

    rows = [jax.vmap(Rows.of)(sample) for sample in samples]
    settings = each(lambda rows: Setting.of(model, rows, bulks_of(rows)))(rows)
    settings = settings._replace(held_out=jax.vmap(solver.held_out_rows)(samples))
    return each(result)(rows, settings, *solve_or_pin(solve, score, settings, init, wanted, each))
