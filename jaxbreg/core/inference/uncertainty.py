"""Standard errors and intervals, by the two-sample sandwich or by the bootstrap."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.batch.driver import fit_batch
from jaxbreg.core.inference.linearised import Linearised, Question
from jaxbreg.core.linalg import matmul
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import Penalty, bind, theta_template
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status, succeeded

BOOTSTRAP_BLOCK = 2**24  # weights held at once


class Uncertainty(NamedTuple):
    """Large-sample errors of a fit. For a batch of fits, every array has a leading axis.

    Attributes:
        covariance: of θ in natural units, (k, k), ordered as `jax.flatten_util.ravel_pytree`
            orders θ: dict keys alphabetically. NaN on a ridge.
        theta_stderr: the square roots of its diagonal, as a pytree like θ.
        l1_stderr: the standard error of L1.
        l1_interval: its lower and upper confidence limits, shape (2,).
        status: as for `Influence`.
    """

    covariance: Array
    theta_stderr: Theta
    l1_stderr: Array
    l1_interval: Array
    status: Array


def uncertainty(
    score: Score,
    model: Model,
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.95,
    penalty: Penalty = None,
) -> Uncertainty:
    """The sandwich covariance of a fit, and a standard error and interval for its L1.

    The arguments are those that made `fit`, by `fit` or by `fit_batch`. Each sample counts as
    `Sample.size` independent rows. The interval starts at 0 unless L1 is too large to be noise.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> errors = jb.uncertainty(score, model, jb.fit(score, model, x, y), x, y)
    >>> print(f"{errors.l1_stderr:.2f}")
    0.03
    """
    if not isinstance(fit, Fit):
        raise TypeError("uncertainty takes the result of jb.fit or jb.fit_batch, not its theta.")
    question = Question.of(score, model, fit, x, y, penalty, batched=jnp.ndim(fit.status) > 0)
    return _uncertainty(question, _normal_quantile(level))


@jax.jit
def _uncertainty(question: Question, quantile: Array) -> Uncertainty:
    fit = question.at
    if fit.status.ndim:
        return lax.map(
            lambda one: _uncertainty(question._replace(at=one[0], samples=one[1]), quantile),
            (fit, question.samples),
        )
    linear = Linearised.of(question)
    sizes = [sample.size.astype(fit.l1.dtype) for sample in question.samples]
    moments = []
    for index, ((points, weights), size) in enumerate(zip(linear.rows, sizes, strict=True)):
        step, l1 = linear.effect(index, points)
        changes = linear.in_natural_units(step)
        shares = weights / size
        moments.append((matmul(changes.T * shares[None], changes), (shares * l1 * l1).sum()))
    covariance, variance = jax.tree.map(lambda *parts: sum(parts), *moments)
    covariance *= jnp.where(fit.status == Status.RIDGE.value, jnp.nan, 1)

    # Where g is zero L1 has no derivative, and the noise between equal laws stands in.
    noise = _noise(sizes)
    stderr = jnp.where(fit.l1 > jnp.finfo(noise.dtype).eps ** 0.5, jnp.sqrt(variance), noise)
    stderr *= jnp.where(succeeded(linear.status) & (fit.l1 >= 0), 1, jnp.nan)
    limits = fit.l1 + quantile * jnp.stack([-stderr, stderr])
    interval = _allow_for_noise(limits, fit.l1, noise, fit.model.freedom(fit.theta), quantile)
    theta_stderr = linear.unflatten(jnp.sqrt(jnp.diagonal(covariance)))
    return Uncertainty(covariance, theta_stderr, stderr, interval, linear.status)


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


def bootstrap(
    score: Score,
    model: Model,
    x: Any,
    y: Any = None,
    *,
    replicates: int = 1000,
    seed: int = 0,
    level: float = 0.95,
    **options: Any,
) -> Bootstrap:
    """Resample each sample through its weights, and refit them all as one batch. Runs eagerly.

    `x`, `y` and the `options` are as for `fit`. Each draw takes `Sample.size` rows.

    >>> draws = jb.bootstrap(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y, replicates=200)
    >>> print(f"{draws.l1_stderr:.2f}")
    0.03
    """
    quantile, rng = _normal_quantile(level), np.random.default_rng(seed)
    if replicates < 2:
        raise ValueError(f"A bootstrap needs at least 2 replicates, not {replicates}.")
    bound, samples = bind(model, x, y)
    if any((sample.weights < 0).any() for sample in samples):
        raise ValueError("A sample with negative weights cannot be resampled.")
    shapes = [as_sample(given).points.shape for given in (x, y)[: len(samples)]]

    def refit(weights: Sequence[np.ndarray]) -> Fit:
        batch = [
            Sample(np.broadcast_to(np.reshape(sample.points, shape), (len(w), *shape)), w)
            for sample, shape, w in zip(samples, shapes, weights, strict=True)
        ]
        return fit_batch(score, model, *batch, **options)

    def resample(sample: Sample, count: int) -> np.ndarray:
        weights = np.asarray(sample.weights, float)
        return rng.multinomial(max(round(float(sample.size)), 1), weights / weights.sum(), count)

    fit = refit([np.asarray(sample.weights)[None] for sample in samples])[0]
    if fit.status == Status.NON_FINITE.value:
        raise ValueError(f"Nothing to resample: {Status.NON_FINITE.message}.")
    size = max(1, BOOTSTRAP_BLOCK // max(shape[0] for shape in shapes))
    counts = [min(size, replicates - first) for first in range(0, replicates, size)]
    blocks = [refit([resample(sample, count) for sample in samples]) for count in counts]
    fits = jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks)

    failed = int((~fits.converged).sum())
    l1 = jnp.where(fit.converged & (failed <= replicates / 2), fits.l1, jnp.nan)
    limits = jnp.nanquantile(l1, jnp.array([1 - level, 1 + level], l1.dtype) / 2)
    noise = _noise([sample.size.astype(l1.dtype) for sample in samples])
    freedom = bound.freedom(theta_template(bound, samples))
    interval = _allow_for_noise(limits, fit.l1, noise, freedom, quantile)
    return Bootstrap(fit, fits, jnp.nanstd(l1, ddof=1), interval, failed)


def _normal_quantile(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability such as 0.95, not {level}.")
    return NormalDist().inv_cdf((1 + level) / 2)


def _noise(sizes: Sequence[Array]) -> Array:
    """The standard error, between equal laws, of the difference in any mean of ±1."""
    return jnp.sqrt((1 / jnp.stack(sizes)).sum())


def _allow_for_noise(limits: Array, l1: Array, noise: Array, freedom: int, quantile: Any) -> Array:
    """Widen an interval to 0 if L1 could have come from equal laws, and keep it within [0, 2].

    There L1 is a norm of noise in `freedom` directions, which a chi variable bounds.
    """
    spread = 2 / (9 * freedom)
    chi = (freedom * (1 - spread + quantile * spread**0.5) ** 3) ** 0.5  # Wilson and Hilferty
    widened = jnp.stack([0 * limits[0], jnp.maximum(limits[1], l1 + quantile * noise)])
    return jnp.clip(jnp.where(l1 <= chi * noise, widened, limits), 0, 2)
