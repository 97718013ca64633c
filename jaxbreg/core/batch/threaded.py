"""The CPU strategy: each core takes a chunk of replicates that stays in its cache."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from jaxbreg.core.batch import chunk, fast
from jaxbreg.core.batch.wide import even_share
from jaxbreg.core.fit import fit_checked
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import theta_template
from jaxbreg.core.problem import FEW_PARAMETERS
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton, Solver

PLAIN_CHUNK = 16


def fit_chunks(
    score: Score, model: Model, penalty: Any, solver: Solver, samples: Sequence[Sample], init: Theta
) -> list[Fit]:
    """Fits for consecutive chunks of the replicates, on the host."""
    (count, _, d), each = samples[0].points.shape, jax.device_get((samples, init))
    shared = jax.device_get((score, model, penalty, solver))
    is_fast = (
        isinstance(solver, Newton)
        and d == 1
        and not model.needs_rows
        and model.freedom(theta_template(model, samples)) <= FEW_PARAMETERS
    )
    fit_chunk: Any = fast.fit_chunk if is_fast else _fit_plain_chunk
    size = even_share(
        -(-count // cores()), chunk.most_replicates(samples) if is_fast else PLAIN_CHUNK
    )

    def run(first: int) -> Fit:
        fits = fit_chunk(*shared, *jax.tree.map(lambda part: part[first : first + size], each))
        return jax.tree.map(lambda part: np.asarray(part)[: min(size, count - first)], fits)

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        # Spare threads summarise the next chunks while the cores solve these.
        return map_in_threads(run, range(0, count, size), spare=2 * is_fast)


def _fit_plain_chunk(
    score: Score, model: Model, penalty: Any, solver: Solver, samples: Sequence[Sample], init: Theta
) -> Fit:
    fits = [
        fit_checked(score, model, penalty, solver, *jax.tree.map(itemgetter(i), (samples, init)))
        for i in range(len(samples[0].points))
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *fits)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(fn: Callable[[Any], Any], items: Sequence[Any], spare: int = 0) -> list[Any]:
    """`fn` of each item, on every core, with the caller's choice of precision and device."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return fn(item)

    with ThreadPoolExecutor(cores() + spare) as pool:
        return list(pool.map(run, items))
