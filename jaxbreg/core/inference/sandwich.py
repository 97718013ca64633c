"""Standard errors and intervals by the two-sample sandwich."""

from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.inference.linearised import Arguments, Linearised, RowEffects
from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram, matmul
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.numerics.sums import weighted_sums
from jaxbreg.core.numerics.tracing import Trace
from jaxbreg.core.result import Fit, ratio_sign, values_at
from jaxbreg.core.sample import Rows, Sample, variance_weights
from jaxbreg.core.status import Status, succeeded
from jaxbreg.core.values import Positive

# Standard errors from the two sets of rows differ by less than this factor in 96% of the fits of
# the paper's setting, where the sandwich covers.
TRUSTED_GROWTH = 2.5


class Uncertainty(NamedTuple):
    """Large-sample errors of a fit. For a batch of fits, every array has a leading axis.

    Attributes:
        covariance: of θ in natural units, (k, k), ordered as `jax.flatten_util.ravel_pytree`
            orders θ: dict keys alphabetically. NaN on a ridge. None for a fit that stopped early,
            or of over 1,500 parameters without `of`.
        theta_stderr: the square roots of its diagonal, as a pytree like θ.
        l1_stderr: the standard error of L1.
        l1_interval: its lower and upper confidence limits, shape (2,).
        status: as for `Influence`.
    """

    covariance: Array | None
    theta_stderr: Theta
    l1_stderr: Array
    l1_interval: Array
    status: Array


def sandwich(
    arguments: Arguments,
    quantile: float,
    of: Trace | None,
    matrix_free: bool,
    plug_in: bool,
    plain: bool = False,
) -> tuple[Uncertainty, Array | int]:
    """`uncertainty` for one fit, on `padded` arguments, and any factor on its variances.

    The `plain` sandwich never has one.
    """
    fit, samples = arguments.at, arguments.samples
    if fit.held_out:
        return _from_held_out(fit, samples, quantile), 1
    linear = Linearised.of(arguments, matrix_free, plug_in)
    return _sandwich(plain, linear, fit, _sizes(samples), quantile, of)


def understatement(arguments: Arguments) -> Array | int:
    """That factor alone, which needs no covariance."""
    return _growth(Linearised.of(arguments), _sizes(arguments.samples))


def _sizes(samples: Sequence[Sample]) -> list[Array | None]:
    return [sample.given_size for sample in samples]


@partial(jit, serial=True)
def _growth(linear: Linearised, sizes: Sequence[Array | None]) -> Array | int:
    return _moments(linear, linear.row_effects(lambda theta: None), sizes, plain=False)[-1]


@partial(jit, static_argnums=0, serial=True)
def _sandwich(
    plain: bool,
    linear: Linearised,
    fit: Fit,
    sizes: Sequence[Array | None],
    quantile: float,
    of: Trace | None,
) -> tuple[Uncertainty, Array | int]:
    effects = linear.row_effects(of)
    grams, variance, noise, growth = _moments(linear, effects, sizes, plain)
    mixings = jnp.stack([of_sample.mixing for of_sample in effects])
    covariance = growth * matmul(mixings, grams, mixings.mT).sum(0)
    covariance *= jnp.where(fit.status == Status.RIDGE.value, jnp.nan, 1)
    theta_stderr = linear.shaped_as(of, jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), 0)))

    # Where g is zero L1 has no derivative, and the noise between equal laws stands in.
    estimate = fit.l1_plug_in if linear.minimum.distance else fit.l1
    stderr = jnp.sqrt(growth * variance)
    stderr = jnp.where(estimate > jnp.finfo(noise.dtype).eps ** 0.5, stderr, noise)
    stderr *= jnp.where(succeeded(linear.status) & (estimate >= 0), 1, jnp.nan)
    limits = estimate + quantile * jnp.stack([-stderr, stderr])
    interval = allow_for_noise(
        limits, estimate, noise, fit.model.parameter_count(fit.theta), quantile
    )
    reported = None if theta_stderr is None else covariance
    return Uncertainty(reported, theta_stderr, stderr, interval, linear.status), growth


def _moments(
    linear: Linearised, effects: Sequence[RowEffects], sizes: Sequence[Array | None], plain: bool
) -> tuple[Array, Array, Array, Array | int]:
    """Each sample's Gram matrix, L1's variance, its noise at p = q, and a ratio's factor.

    A sample has few rows where the other's density is far higher, and a score may weigh those
    heavily. The other sample has many there, and the fitted ratio weights them to stand in.
    """
    problem, theta = linear.minimum.problem, linear.minimum.theta
    pools = problem.model.target.is_ratio and not plain

    def pooled(points: Array, weights: Array) -> Array:
        g = values_at(problem.model, problem.frame, theta, points)
        log = g.log if isinstance(g, Positive) else jnp.log(jnp.maximum(g.value, 0))
        x, y = (of_sample.l1(points) ** 2 for of_sample in effects)
        return weighted_sums(jnp.stack([sigmoid(log) * x, sigmoid(-log) * y]), weights)

    def sums(index: int, points: Array, weights: Array) -> tuple[Array | None, ...]:
        shares = variance_weights(weights, sizes[index])
        products = _gram(*effects[index].factors(points), weights, sizes[index])
        variance = effects[index].l1(points) ** 2 @ shares
        squares = pooled(points, weights) if pools else None
        return products, variance, shares.sum(), squares

    grams, variances, inverse_sizes, squares = problem.samples.sums(
        [partial(sums, index) for index in range(len(effects))]
    )
    variance, noise = variances.sum(), jnp.sqrt(inverse_sizes.sum())
    if not pools:
        return grams, variance, noise, 1
    growth = squares.sum(0) @ inverse_sizes / variance
    is_understated = (growth > TRUSTED_GROWTH**2) & (variance > 0)
    return grams, variance, noise, jnp.where(is_understated, growth, 1)


def _gram(rows: Array, last: Array, weights: Array, size: Array | None) -> Array:
    """The Gram matrix of rows (r, n) and a last one (n,), which XLA would be slow to join."""
    shares = variance_weights(weights, size)
    if size is None:  # the product of one array with itself is the quickest
        inner = gram(rows * weights[None], rows * weights[None], jnp.ones_like(weights))
    else:
        inner = gram(rows, rows, shares)
    cross = rows @ (last * shares)
    return jnp.block([[inner, cross[:, None]], [cross, last**2 @ shares]])


@partial(jit, serial=True)
def _from_held_out(fit: Fit, samples: Sequence[Sample], quantile: float) -> Uncertainty:
    """The error of a fit that stopped early, whose L1 is a difference of two held-out means."""
    variance = jnp.zeros_like(fit.l1)
    for sample, part in zip(samples, fit.held_out, strict=True):
        rows = Rows.of(sample)
        share = (rows.weights * part).sum()
        weights = variance_weights(rows.weights, sample.given_size) * part / share**2
        signs = ratio_sign(fit.model, fit.frame, fit.standard_theta, rows.points)
        mean = (rows.weights * part * signs).sum() / share
        # The second term adds one row of the opposite sign, so that the error is never 0.
        variance += (weights * (signs - mean) ** 2).sum() + 4 * weights.sum() ** 2
    stderr = jnp.sqrt(variance)
    interval = jnp.clip(fit.l1 + quantile * jnp.stack([-stderr, stderr]), 0, 2)
    return Uncertainty(None, None, stderr, interval, fit.status)


def normal_quantile(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level is a probability such as 0.95, not {level}.")
    return NormalDist().inv_cdf((1 + level) / 2)


def allow_for_noise(
    limits: Array, l1: Array, noise: Array, parameters: int, quantile: float
) -> Array:
    """Widen an interval to 0 if L1 could have come from equal laws, and keep it within [0, 2].

    There L1 is a norm of noise in `parameters` directions, which a chi variable bounds. `noise` is
    √(1/n + 1/m), the standard error between equal laws of the difference in any mean of ±1.
    """
    spread = 2 / (9 * parameters)
    chi = (parameters * (1 - spread + quantile * spread**0.5) ** 3) ** 0.5  # Wilson and Hilferty
    widened = jnp.stack([0 * limits[0], jnp.maximum(limits[1], l1 + quantile * noise)])
    return jnp.clip(jnp.where(l1 <= chi * noise, widened, limits), 0, 2)
