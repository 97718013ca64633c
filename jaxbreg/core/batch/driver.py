"""`fit_batch`: check the replicates, and hand them to the strategy that suits the machine."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np
import optax
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec

from jaxbreg.core.batch import threaded, wide
from jaxbreg.core.fit import checked_solver
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import (
    Penalty,
    as_function,
    bind,
    checked_score,
    checked_theta,
    theta_template,
)
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Solver

Strategy = Literal["auto", "cpu", "gpu"]
POINTS_TO_FILL_A_GPU = 2**22


def fit_batch(
    score: Score,
    model: Model,
    xs: Any,
    ys: Any = None,
    *,
    solver: Solver | optax.GradientTransformation | None = None,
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
        strategy: "cpu" for a chunk on each core, or "gpu" for a wide `vmap` on all the local
            devices, whatever their kind. "auto" follows JAX's default device.

    >>> xs, ys = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 50, 1000))
    >>> jb.fit_batch(jb.DensityPower(1), jb.GaussianDifference(), xs, ys).l1.shape
    (50,)
    """
    if spread := [part for part in jax.tree.leaves((xs, ys)) if _spans_processes(part)]:
        mesh, spec = spread[0].sharding.mesh, PartitionSpec(*spread[0].sharding.spec[:1])

        def own_rows(part: Any) -> Any:
            if not _spans_processes(part):
                return part
            return np.asarray(multihost_utils.global_array_to_host_local_array(part, mesh, spec))

        xs, ys, init = jax.tree.map(own_rows, (xs, ys, init))
        fits = fit_batch(
            score, model, xs, ys, solver=solver, init=init, penalty=penalty, strategy=strategy
        )
        return multihost_utils.host_local_array_to_global_array(jax.device_get(fits), mesh, spec)

    score = checked_score(score, model)
    model, samples = bind(model, xs, ys, batched=True)
    work = (
        score,
        model,
        as_function(penalty),
        checked_solver(solver, model, samples, penalty),
        samples,
    )
    init = _inits(model, init, samples)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((work, init))):
        raise TypeError("fit_batch runs eagerly. Under jit, vmap or grad, use jax.vmap of fit.")
    chunks = (wide if is_wide(strategy) else threaded).fit_chunks(*work, init)
    return jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts), *chunks))


def is_wide(strategy: Strategy) -> bool:
    if strategy not in ("auto", "cpu", "gpu"):
        raise ValueError(f'strategy must be "auto", "cpu" or "gpu", not {strategy!r}.')
    if strategy == "auto":
        return wide.local_devices()[0].platform != "cpu"
    return strategy == "gpu"


def map_replicates(fn: Callable[..., Any], *arguments: Any) -> Any:
    """A traceable map over the leading axis: one by one on a CPU, and else in wide groups."""
    points = max(leaf.size // len(leaf) for leaf in jax.tree.leaves(arguments))
    group = max(1, POINTS_TO_FILL_A_GPU // points) if is_wide("auto") else None
    return lax.map(lambda one: fn(*one), arguments, batch_size=group)


def _spans_processes(part: Any) -> bool:
    concrete = isinstance(part, jax.Array) and not isinstance(part, jax.core.Tracer)
    return concrete and not part.is_fully_addressable


def _inits(model: Model, init: Theta, samples: Sequence[Sample]) -> Theta:
    if init is None:
        return None
    count, template = len(samples[0].points), theta_template(model, samples)
    ranks = [[np.ndim(leaf) for leaf in jax.tree.leaves(tree)] for tree in (init, template)]
    if ranks[0] == [rank + 1 for rank in ranks[1]]:
        return checked_theta(model, init, samples, "init", (count,))
    init = checked_theta(model, init, samples, "init")
    return jax.tree.map(lambda leaf: jax.numpy.broadcast_to(leaf, (count, *leaf.shape)), init)
