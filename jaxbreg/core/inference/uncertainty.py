"""Standard errors and intervals by the two-sample sandwich."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.batch.driver import map_replicates
from jaxbreg.core.inference.linearised import Linearised, Question
from jaxbreg.core.linalg import matmul
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import Penalty
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status, succeeded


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
        raise TypeError(
            f"uncertainty takes what jb.fit or jb.fit_batch returns, not a {type(fit).__name__}."
        )
    question = Question.of(score, model, fit, x, y, penalty, batched=jnp.ndim(fit.status) > 0)
    return _uncertainty(question, normal_quantile(level))


@jax.jit
def _uncertainty(question: Question, quantile: Array) -> Uncertainty:
    fit = question.at
    if fit.status.ndim:
        return map_replicates(
            lambda at, samples: _uncertainty(question._replace(at=at, samples=samples), quantile),
            fit,
            question.samples,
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
    noise = null_noise(sizes)
    stderr = jnp.where(fit.l1 > jnp.finfo(noise.dtype).eps ** 0.5, jnp.sqrt(variance), noise)
    stderr *= jnp.where(succeeded(linear.status) & (fit.l1 >= 0), 1, jnp.nan)
    limits = fit.l1 + quantile * jnp.stack([-stderr, stderr])
    interval = allow_for_noise(limits, fit.l1, noise, fit.model.freedom(fit.theta), quantile)
    theta_stderr = linear.unflatten(jnp.sqrt(jnp.diagonal(covariance)))
    return Uncertainty(covariance, theta_stderr, stderr, interval, linear.status)


def normal_quantile(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability such as 0.95, not {level}.")
    return NormalDist().inv_cdf((1 + level) / 2)


def null_noise(sizes: Sequence[Array]) -> Array:
    """The standard error, between equal laws, of the difference in any mean of ±1."""
    return jnp.sqrt((1 / jnp.stack(sizes)).sum())


def allow_for_noise(limits: Array, l1: Array, noise: Array, freedom: int, quantile: Any) -> Array:
    """Widen an interval to 0 if L1 could have come from equal laws, and keep it within [0, 2].

    There L1 is a norm of noise in `freedom` directions, which a chi variable bounds.
    """
    spread = 2 / (9 * freedom)
    chi = (freedom * (1 - spread + quantile * spread**0.5) ** 3) ** 0.5  # Wilson and Hilferty
    widened = jnp.stack([0 * limits[0], jnp.maximum(limits[1], l1 + quantile * noise)])
    return jnp.clip(jnp.where(l1 <= chi * noise, widened, limits), 0, 2)
