"""The laws of a generalised linear model's response, given its linear predictor η.

Each has a `support`, and the key in θ of any `parameter` of its own. For η and y of shape (n,) it
gives the `log_density`, each row's `integral` over y, y's mean and standard deviation (`moments`),
and a finite guess at η from y (`working`), on which least squares gives the start.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxbreg.core.models.normal_integrals import LOG_2PI
from jaxbreg.core.models.support import REAL, Counts, Interval, Listed, grid
from jaxbreg.core.numerics.special import exp, sigmoid, softplus
from jaxbreg.core.values import Exponent, Integral, Term

#: Evaluates a scalar function at the logarithm of the family's own parameter.
Dispersion = Callable[[Callable[[Array], Array]], Array]

SERIES_FROM = 16  # from here, three terms of Stirling's series are exact to 1e-12
POISSON_NODES, POISSON_NODES_A_SD = 40, 3
POISSON_SERIES_FROM = 1000  # the mean from which two terms of a series are exact to 1e-10
CONTINUOUS_NODES, CONTINUOUS_REACH = 96, 5.0


class NormalFamily:
    support, parameter = REAL, "sigma"

    def log_density(self, eta: Array, at: Dispersion, y: Array) -> Array:
        residuals = (y - eta) * at(lambda log: jnp.exp(-log))
        return -jnp.square(residuals) / 2 - at(lambda log: log + LOG_2PI / 2)

    def integral(self, eta: Array, at: Dispersion) -> Integral:
        def of(term: Term) -> Array:
            def at_zero(log: Array) -> Array:
                zero = jnp.zeros(1, log.dtype)
                rule = grid(zero, jnp.exp(log)[None], CONTINUOUS_NODES, CONTINUOUS_REACH)
                return _on_nodes(self, zero, lambda fn: fn(log), *rule).of(term)[0]

            return at(at_zero)

        return Integral(of, lambda k: at(lambda log: jnp.exp(_log_normal_power(log, k))))

    def moments(self, eta: Array, parameter: Array) -> tuple[Array, Array]:
        return eta, parameter + 0 * eta

    def working(self, y: Array) -> Array:
        return y


class LogisticFamily:
    support, parameter = Listed((0.0, 1.0)), None

    def log_density(self, eta: Array, at: Dispersion, y: Array) -> Array:
        return -softplus((1 - 2 * y) * eta)

    def integral(self, eta: Array, at: Dispersion) -> Integral:
        return _on_nodes(self, eta, at, *self.support.rule(eta, eta, 2))

    def moments(self, eta: Array, parameter: Array) -> tuple[Array, Array]:
        return sigmoid(eta), jnp.sqrt(sigmoid(eta) * sigmoid(-eta))

    def working(self, y: Array) -> Array:
        # This is the first step of iteratively reweighted least squares from chances of ¼ and ¾.
        return (2 * y - 1) * (math.log(3) + 4 / 3)


class PoissonFamily:
    support, parameter = Counts(), None

    def log_density(self, eta: Array, at: Dispersion, y: Array) -> Array:
        # Written about the saturated model, it keeps its digits at large counts.
        count = jnp.maximum(y, 1)
        gap = eta - jnp.log(count)
        table = jnp.asarray([_log_peak(k) for k in range(SERIES_FROM + 1)], y.dtype)
        small = jnp.take(table, y.astype(jnp.int32), mode="clip")
        peak = jnp.where(y < SERIES_FROM, small, _stirling(count) - jnp.log(count))
        return y * gap - count * jnp.expm1(_capped(gap)) + (y - count) + peak

    def integral(self, eta: Array, at: Dispersion) -> Integral:
        def of_power(k: Exponent) -> Array:
            """For a large mean, the series of Gaunt, Iyengar, Olde Daalhuis and Simsek (2019)."""
            switch = math.log(POISSON_SERIES_FROM)
            is_large = eta > switch
            large, small = jnp.where(is_large, eta, switch), jnp.where(is_large, switch, eta)
            inverse = exp(-large) / k
            log = _log_normal_power(large / 2, k) + (k * k - 1) * inverse * (2 + inverse) / 48
            return jnp.where(is_large, exp(_bounded(log)), self._summed(small, at).of_power(k))

        return Integral(lambda term: self._summed(_capped(eta), at).of(term), of_power)

    def _summed(self, eta: Array, at: Dispersion) -> Integral:
        """Over every count, or for a large mean every few, which on a smooth peak loses nothing."""
        mean = exp(eta)
        stride = jnp.maximum(jnp.ceil(jnp.sqrt(mean) / POISSON_NODES_A_SD), 1)
        first = jnp.maximum(jnp.round(mean) - stride * (POISSON_NODES // 2 - 2), 0)
        steps = np.arange(POISSON_NODES, dtype=eta.dtype)[:, None]
        return _on_nodes(self, eta, at, first[None] + steps * stride[None], stride[None])

    def moments(self, eta: Array, parameter: Array) -> tuple[Array, Array]:
        return jnp.exp(eta), jnp.exp(eta / 2)

    def working(self, y: Array) -> Array:
        return jnp.log(y + 0.5)


class GammaFamily:
    """The mean is exp(η), and the variance is its square over the shape."""

    support, parameter = Interval(0.0), "shape"

    def log_density(self, eta: Array, at: Dispersion, y: Array) -> Array:
        gap = jnp.log(y) - eta
        return at(_gamma_constant) + at(jnp.exp) * (gap - jnp.expm1(_capped(gap))) - jnp.log(y)

    def integral(self, eta: Array, at: Dispersion) -> Integral:
        def of(term: Term) -> Array:
            centre, width = _bounded(eta), at(lambda log_shape: jnp.exp(-log_shape / 2))
            rule = self.support.rule(centre, width + 0 * centre, CONTINUOUS_NODES)
            return _on_nodes(self, centre, at, *rule).of(term)

        def at_unit_mean(k: Exponent, log_shape: Array) -> Array:
            shape = jnp.exp(log_shape)
            tilted = k * (shape - 1) + 1  # the shape of p^k, which has no integral below 0
            growth = jnp.log1p((1 - k) / (k * shape))
            own = k * _gamma_constant(log_shape) - _gamma_constant(jnp.log(tilted))
            return own + tilted * growth + (k - 1)

        return Integral(of, lambda k: exp(_bounded(at(partial(at_unit_mean, k)) + (1 - k) * eta)))

    def moments(self, eta: Array, parameter: Array) -> tuple[Array, Array]:
        return jnp.exp(eta), jnp.exp(eta) * parameter**-0.5

    def working(self, y: Array) -> Array:
        return self.support.to_line(y)


ResponseLaw = NormalFamily | LogisticFamily | PoissonFamily | GammaFamily
FAMILIES: dict[str, ResponseLaw] = {
    "normal": NormalFamily(),
    "logistic": LogisticFamily(),
    "poisson": PoissonFamily(),
    "gamma": GammaFamily(),
}


def _on_nodes(
    law: ResponseLaw, eta: Array, at: Dispersion, nodes: Array, weights: Array
) -> Integral:
    nodes, weights = lax.stop_gradient((nodes, weights))
    return Integral.on_nodes(jax.vmap(partial(law.log_density, eta, at))(nodes), weights)


def _capped(log: Array) -> Array:
    """A logarithm, kept low enough that an outlier's term is 0 and not inf · 0."""
    return jnp.minimum(log, math.log(jnp.finfo(log.dtype).max) / 4)


def _bounded(log: Array) -> Array:
    """The same on both sides, so that a far x leaves its row's N neither 0 nor infinite."""
    return -_capped(-_capped(log))


def _log_normal_power(log_sd: Array, k: Exponent) -> Array:
    """log ∫ φ^k for a normal density φ."""
    return (1 - k) * (log_sd + LOG_2PI / 2) - jnp.log(k + 0 * log_sd) / 2


def _log_peak(count: int) -> float:
    """The log-chance of a count under the Poisson law of that mean."""
    return count * math.log(max(count, 1)) - count - math.lgamma(count + 1)


def _stirling(a: Array) -> Array:
    """a log a − a − log Γ(a), for large a, where those terms would cancel."""
    inverse = 1 / a
    square = inverse * inverse
    return (jnp.log(a) - LOG_2PI) / 2 - inverse * (1 / 12 - square * (1 / 360 - square / 1260))


def _gamma_constant(log_shape: Array) -> Array:
    """The same for any a, from its logarithm."""
    a = jnp.exp(log_shape)
    return jnp.where(a < SERIES_FROM, a * (log_shape - 1) - gammaln(a), _stirling(a))
