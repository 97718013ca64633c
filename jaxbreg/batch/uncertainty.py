"""Standard errors and intervals: by the sandwich, for one fit or a batch, and by the bootstrap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.batch.devices import replicates_that_fit
from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, is_wide, map_batch
from jaxbreg.core.arguments import Penalty, checked_method, theta_template
from jaxbreg.core.inference.linearised import Arguments
from jaxbreg.core.inference.sandwich import (
    Uncertainty,
    allow_for_noise,
    normal_quantile,
    null_noise,
    sandwich,
)
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.compiling import expecting_nans, jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.resampling import bootstrap_weights
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample, SampleLike, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status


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
        return sandwich(arguments.padded(), *options)

    def of_replicate(fit: Fit, samples: Sequence[Sample]) -> Uncertainty:
        return sandwich(arguments._replace(at=fit, samples=samples), *options)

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
    **options: Any,
) -> Bootstrap:
    """Resample each sample through its weights, and refit them all as one batch. Runs eagerly.

    `x`, `y` and the `options` are as for `fit`, and `strategy` as for `fit_batch`. Each draw
    takes as many observations as there are: rows with their weights, or `size` counted ones.

    >>> draws = jb.bootstrap(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y)
    >>> print(f"{draws.l1_stderr:.2f}")
    0.03
    """
    quantile, keys = normal_quantile(level), jax.random.split(jax.random.key(seed))
    if replicates < 2:
        raise ValueError(f"A bootstrap needs at least 2 replicates, not {replicates}.")
    *_, bound, samples = checked_method(score, None, model, x, y)
    if any((sample.weights < 0).any() for sample in samples):
        raise ValueError("A sample with negative weights cannot be resampled.")
    shapes = [as_sample(given).points.shape for given in (x, y)[: len(samples)]]

    repeat = jnp.broadcast_to if is_wide(strategy) else np.broadcast_to  # NumPy's takes no room

    def refit(weights: Sequence[Array]) -> Fit:
        batch = [
            Sample(repeat(sample.points.reshape(shape), (len(w), *shape)), w)
            for sample, shape, w in zip(samples, shapes, weights, strict=True)
        ]
        return fit_batch(score, model, *batch, strategy=strategy, **options)

    fit = refit([sample.weights[None] for sample in samples])[0]
    if fit.status == Status.NON_FINITE.value:
        raise ValueError(f"Nothing to resample: {Status.NON_FINITE.message}.")
    most = replicates_that_fit(sum(sample.points.nbytes for sample in samples))
    size, blocks = even_share(replicates, most), []
    for first in range(0, replicates, size):
        indices = np.arange(first, first + size)
        weights = [_resampled(*pair, indices) for pair in zip(samples, keys, strict=False)]
        blocks.append(jax.device_get(refit(weights)))
    fits = jax.device_put(jax.tree.map(lambda *parts: np.concatenate(parts)[:replicates], *blocks))

    failed = int((~fits.converged).sum())
    l1 = jnp.where(fit.converged & (failed <= replicates / 2), fits.l1, jnp.nan)
    limits = jnp.nanquantile(l1, jnp.array([1 - level, 1 + level], l1.dtype) / 2)
    noise = null_noise([sample.size.astype(l1.dtype) for sample in samples])
    parameters = bound.parameter_count(theta_template(bound, samples))
    interval = allow_for_noise(limits, fit.l1, noise, parameters, quantile)
    return Bootstrap(fit, fits, jnp.nanstd(l1, ddof=1), interval, failed)


@jit
def _resampled(sample: Sample, key: Array, indices: Array) -> Array:
    return jax.vmap(lambda index: bootstrap_weights(sample, jax.random.fold_in(key, index)))(
        indices
    )
