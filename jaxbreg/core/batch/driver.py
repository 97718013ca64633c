"""`fit_batch`: cut the replicates into chunks, and keep every core busy with them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any

import jax
import numpy as np
import optax

from jaxbreg.core.batch import fast
from jaxbreg.core.fit import check_size, fit_checked
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import (
    Penalty,
    as_function,
    bind,
    check_pairing,
    checked_theta,
    theta_template,
)
from jaxbreg.core.problem import FEW_PARAMETERS
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton, Solver, as_solver

PLAIN_CHUNK = 16


def fit_batch(
    score: Score,
    model: Model,
    xs: Any,
    ys: Any = None,
    *,
    solver: Solver | optax.GradientTransformation | None = None,
    init: Theta = None,
    penalty: Penalty = None,
) -> Fit:
    """`fit` for each of R replicates, far faster on a CPU than a loop or `vmap`.

    It runs eagerly; under `jit` or `grad`, use `jax.vmap` of `fit`.

    Args:
        xs: an array of shape (R, n) or (R, n, d), or a `Sample` of that shape.
        ys: likewise, (R, m) or (R, m, d). A density model takes none.
        init: one θ for all replicates, or one each along a leading axis.
        solver, penalty: as for `fit`.

    >>> xs, ys = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 50, 1000))
    >>> jb.fit_batch(jb.DensityPower(1), jb.GaussianDifference(), xs, ys).l1.shape
    (50,)
    """
    check_pairing(score, model)
    model, samples = bind(model, xs, ys, batched=True)
    check_size(model, samples)
    count = len(samples[0].points)
    settings = score, model, as_function(penalty), as_solver(solver)
    each = samples, _inits(model, init, samples)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((settings, each))):
        raise TypeError("fit_batch runs eagerly. Under jit, vmap or grad, use jax.vmap of fit.")
    each = jax.tree.map(np.asarray, each)

    is_fast = _suits_fast_path(model, settings[-1], samples)
    fit_chunk: Any = fast.fit_chunk if is_fast else _fit_plain_chunk
    size = fast.chunk_size(samples) if is_fast else PLAIN_CHUNK

    def run(first: int) -> Fit:
        fits = fit_chunk(*settings, *jax.tree.map(lambda part: part[first : first + size], each))
        return jax.tree.map(lambda part: np.asarray(part)[: min(size, count - first)], fits)

    chunks = map_in_threads(run, range(0, count, size))
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *chunks))


def _inits(model: Model, init: Theta, samples: Sequence[Sample]) -> Theta:
    if init is None:
        return None
    count, template = len(samples[0].points), theta_template(model, samples)
    ranks = [[np.ndim(leaf) for leaf in jax.tree.leaves(tree)] for tree in (init, template)]
    if ranks[0] == [rank + 1 for rank in ranks[1]]:
        return checked_theta(model, init, samples, "init", (count,))
    init = checked_theta(model, init, samples, "init")
    return jax.tree.map(lambda leaf: jax.numpy.broadcast_to(leaf, (count, *leaf.shape)), init)


def _suits_fast_path(model: Model, solver: Solver, samples: Sequence[Sample]) -> bool:
    return (
        isinstance(solver, Newton)
        and samples[0].points.shape[-1] == 1
        and model.freedom(theta_template(model, samples)) <= FEW_PARAMETERS
        and jax.default_backend() == "cpu"
    )


def _fit_plain_chunk(
    score: Score, model: Model, penalty: Any, solver: Solver, samples: Sequence[Sample], init: Theta
) -> Fit:
    def fit_one(samples: Sequence[Sample], init: Theta) -> Fit:
        return fit_checked(score, model, penalty, solver, samples, init)

    count = len(samples[0].points)
    if jax.default_backend() != "cpu":
        return jax.vmap(fit_one)(samples, init)
    # One at a time: under vmap, every replicate would wait for the slowest.
    fits = [fit_one(*jax.tree.map(itemgetter(index), (samples, init))) for index in range(count)]
    return jax.tree.map(lambda *parts: np.stack(parts), *fits)


def map_in_threads(fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`fn` of each item, on every core, with the caller's choice of precision and device."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return fn(item)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(run, items))
