"""`fit` for many replicates."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax

from jaxbreg.batch import stages
from jaxbreg.batch.devices import Devices
from jaxbreg.batch.map_batch import Strategy, is_wide, on_own_replicates, run_stages, total_bytes
from jaxbreg.batch.one_column import stages as one_column
from jaxbreg.batch.one_column.chunk import Summarisers
from jaxbreg.core.arguments import Penalty, checked_method, checked_theta, theta_template
from jaxbreg.core.fit import without_padding
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.solvers.choice import checked_solver
from jaxbreg.core.tiles import padded_length

SUMMARISED_PARAMETERS = 16  # a model with more is likely too wiggly for a summary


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
        strategy: as for `map_batch`.

    >>> xs, ys = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 50, 1000))
    >>> jb.fit_batch(jb.DensityPower(1), jb.GaussianDifference(), xs, ys).l1.shape
    (50,)
    """
    if is_traced((score, model, penalty, xs, ys, init)):
        raise TypeError("fit_batch runs eagerly. Under jit, vmap or grad, use jax.vmap of fit.")

    def on_this_process(arguments: Any) -> Fit:
        xs, ys, init = arguments
        known, penalise, bound, samples = checked_method(score, penalty, model, xs, ys, True)
        method = known, penalise, bound, checked_solver(solver, bound, samples, penalty)
        replicates = samples, _inits(bound, init, samples)
        everyone = np.arange(len(samples[0].points))
        fits, retry = _attempt(*method, replicates, strategy, everyone, retry=False)
        if retry.any():
            again, _ = _attempt(*method, replicates, strategy, everyone[retry], retry=True)
            for part, new in zip(*map(jax.tree.leaves, (fits, again)), strict=True):
                part[retry] = new
        return without_padding(fits, samples)

    with jax.core.eval_context():  # its data may be constants within a caller's `jit`
        return on_own_replicates(on_this_process, (xs, ys, init))


def _attempt(
    score: Score,
    penalty: Any,
    model: Model,
    solver: Solver,
    replicates: tuple[Sequence[Sample], Theta],
    strategy: Strategy,
    indices: np.ndarray,
    retry: bool,
) -> tuple[Fit, np.ndarray]:
    samples = replicates[0]
    count, _, d = samples[0].points.shape
    workers: Any
    route: Any = stages
    if is_wide(strategy):
        workers = Devices.for_replicates(count, total_bytes(samples) // count, total_bytes(model))
    elif (
        d == 1
        and not solver.stops_early
        and not (retry and model.tuning.has_nodes)
        and model.parameter_count(theta_template(model, samples)) <= SUMMARISED_PARAMETERS
    ):
        workers, route = Summarisers.for_samples(samples), one_column
    else:
        rows = padded_length(max(sample.points.shape[1] for sample in samples), coarse=False)
        each_bytes = len(samples) * rows * (d + 1) * samples[0].points.dtype.itemsize
        workers = stages.PaddedCores.for_replicates(count, each_bytes)
    return run_stages(
        workers, route.fit_stages(score, penalty, model, solver, retry), replicates, indices
    )


def _inits(model: Model, init: Theta, samples: Sequence[Sample]) -> Theta:
    if init is None:
        return None
    count, template = len(samples[0].points), theta_template(model, samples)
    ranks = [[np.ndim(leaf) for leaf in jax.tree.leaves(tree)] for tree in (init, template)]
    if ranks[0] == [rank + 1 for rank in ranks[1]]:
        return checked_theta(model, init, samples, "init", (count,))
    init = checked_theta(model, init, samples, "init")
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), init)
