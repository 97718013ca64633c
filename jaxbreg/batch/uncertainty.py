"""Standard errors and intervals: by the sandwich, for one fit or a batch, and by the bootstrap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.batch.devices import replicates_that_fit
from jaxbreg.batch.map_batch import Strategy, map_batch, total_bytes
from jaxbreg.batch.refit import Refits, cold_start
from jaxbreg.core.arguments import (
    Penalty,
    SolverLike,
    checked_method,
    checked_solver,
    checked_theta,
)
from jaxbreg.core.fit import without_padding
from jaxbreg.core.inference.linearised import Arguments
from jaxbreg.core.inference.sandwich import (
    Uncertainty,
    allow_for_noise,
    normal_quantile,
    sandwich,
    understatement,
)
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.compiling import expecting_nans, jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample, SampleLike, bootstrap_weights
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import pad


@expecting_nans()
def uncertainty(
    score: Score,
    model: Model,
    fit: Fit,
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    level: float = 0.95,
    of: Callable[[Theta], PyTree] | None = None,
    penalty: Penalty = None,
    matrix_free: bool = False,
    plug_in: bool = False,
) -> Uncertainty:
    """The sandwich covariance of a fit, and a standard error and interval for its L1.

    The arguments are those that made `fit`, by `fit` or by `fit_batch`. Weights are sampling
    weights, or counts if the `Sample` has a `size`. The interval starts at 0 unless L1 is too large
    to be noise. A fit that stopped early takes its error from the rows that it held out.

    Args:
        of: a function of θ. `covariance` and `theta_stderr` are then of its result.
        matrix_free: use Hessian-vector products alone, as it always does past 1,500 parameters.
        plug_in: give the error and interval of `fit.l1_plug_in` in place of `fit.l1`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> errors = jb.uncertainty(score, model, jb.fit(score, model, x, y), x, y)
    >>> print(f"{errors.l1_stderr:.2f}")
    0.03
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            f"uncertainty takes what jb.fit or jb.fit_batch returns, not a {type(fit).__name__}."
        )
    batched, quantile = jnp.ndim(fit.status) > 0, normal_quantile(level)
    arguments = Arguments.checked(score, model, fit, x, y, penalty, batched)
    options = quantile, arguments.traced(of), matrix_free, plug_in
    if not batched:
        return sandwich(arguments.padded(), *options)[0]

    def of_replicate(fit: Fit, samples: Sequence[Sample]) -> Uncertainty:
        return sandwich(arguments._replace(at=fit, samples=samples), *options)[0]

    return map_batch(of_replicate, fit, arguments.samples)


class Bootstrap(NamedTuple):
    """Refits under resampled weights.

    Attributes:
        fit: the fit to the samples as given.
        fits: the refits, with a leading axis.
        l1_stderr: the standard deviation of L1 over the refits that converged.
        l1_interval: their percentiles, from 0 unless L1 is too large to be noise; shape (2,).
            It and `l1_stderr` are NaN if `fit` failed, or over half of the refits.
        failed: how many refits did not converge.
    """

    fit: Fit
    fits: Fit
    l1_stderr: Array
    l1_interval: Array
    failed: int


@expecting_nans()
def bootstrap(
    score: Score,
    model: Model,
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    replicates: int = 1000,
    seed: int = 0,
    level: float = 0.95,
    strategy: Strategy = "auto",
    solver: SolverLike = None,
    init: Theta = None,
    penalty: Penalty = None,
) -> Bootstrap:
    """Resample each sample through its weights, and refit them all as one batch. Runs eagerly.

    Each draw takes as many observations as there are: rows with their weights, or `size` counted
    ones. Its search begins at the fit to the samples as given. `strategy` is as for `map_batch`,
    and the other arguments are as for `fit`.

    >>> draws = jb.bootstrap(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y)
    >>> print(f"{draws.l1_stderr:.2f}")
    0.03
    """
    quantile, keys = normal_quantile(level), jax.random.split(jax.random.key(seed))
    if replicates < 2:
        raise ValueError(f"A bootstrap needs at least 2 replicates, not {replicates}.")
    score, penalise, model, samples = checked_method(score, penalty, model, x, y)
    solver = checked_solver(solver, model, samples, penalty)
    if any(s.given_weights is not None and (s.given_weights < 0).any() for s in samples):
        raise ValueError("A sample with negative weights cannot be resampled.")
    rows = pad(samples, coarse=not model.flexible)
    length, start = len(rows[0].points), cold_start(model, samples, 1)
    if init is not None:
        start = jax.tree.map(lambda leaf: leaf[None], checked_theta(model, init, samples, "init"))

    refits = Refits(lambda weights: (score, penalise, model, weights), solver, rows, strategy)
    as_given = [np.asarray(sample.given_weights)[None] for sample in rows]
    whole = jax.device_get(refits.starting_at(start, as_given))
    if whole.status[0] == Status.NON_FINITE:
        raise ValueError(f"Nothing to resample: {Status.NON_FINITE.message}.")
    size, blocks = even_share(replicates, replicates_that_fit(total_bytes(as_given))), []
    refit = refits.near(whole, start, as_given)
    for first in range(0, replicates, size):
        indices = np.arange(first, first + size)
        weights = [_resampled(*pair, indices, length) for pair in zip(samples, keys, strict=False)]
        blocks.append(refit(weights))
    fits = jax.tree.map(lambda *parts: np.concatenate(parts)[:replicates], *blocks)
    fit, fits = jax.device_put([without_padding(each, samples) for each in (whole[0], fits)])
    growth: Array | int = 1
    if model.target.is_ratio and not model.flexible and not fit.held_out:
        # No draw holds a row that the samples lack, so it understates the error as a sandwich does.
        growth = understatement(Arguments(score, model, penalise, fit, rows))
    stderr, interval, failed = _spread(fit, fits, rows, growth, level, quantile)
    return Bootstrap(fit.named_after(x), fits.named_after(x), stderr, interval, int(failed))


@partial(jit, serial=True)
def _spread(
    fit: Fit, fits: Fit, samples: Sequence[Sample], growth: Array, level: float, quantile: float
) -> tuple[Array, Array, Array]:
    """L1's standard error and interval with their variance grown, and how many refits failed."""
    failed, stretch = (~fits.converged).sum(), jnp.sqrt(jnp.asarray(growth, fit.l1.dtype))
    l1 = jnp.where(fit.converged & (2 * failed <= len(fits.status)), fits.l1, jnp.nan)
    limits = jnp.nanquantile(l1, jnp.array([1 - level, 1 + level], l1.dtype) / 2)
    limits += (stretch - 1) * (limits - fit.l1)
    noise = jnp.sqrt(sum(1 / sample.size.astype(l1.dtype) for sample in samples))
    parameters = fit.model.parameter_count(fit.theta)
    interval = allow_for_noise(limits, fit.l1, noise, parameters, quantile)
    return stretch * jnp.nanstd(l1, ddof=1), interval, failed


@partial(jit, static_argnums=3)
def _resampled(sample: Sample, key: Array, indices: Array, length: int) -> Array:
    """The weights of these draws, padded to a length."""
    weights = jax.vmap(lambda i: bootstrap_weights(sample, jax.random.fold_in(key, i)))(indices)
    return jnp.pad(weights, [(0, 0), (0, length - len(sample.points))])
