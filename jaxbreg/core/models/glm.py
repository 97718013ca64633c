"""Generalised linear models, and the laws of their response given its linear predictor η.

Each law has a `support`, and the key in θ of any `parameter` of its own. For η and y of shape (n,)
it gives the `log_density`, each row's `integral` over y, y's mean and standard deviation
(`moments`), and a finite guess at η from y (`working`), on which least squares gives the start.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxbreg.core.models.base import Model, Structure, Theta, Tuning, alpha_of, is_strong_pole
from jaxbreg.core.models.normal_integrals import LOG_2PI
from jaxbreg.core.models.robust_start import regression_start, without_leverage
from jaxbreg.core.models.support import REAL, Counts, Interval, Listed, Support
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.calculus import expand
from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.numerics.special import exp, sigmoid, softplus
from jaxbreg.core.sample import Rows
from jaxbreg.core.scores import KullbackLeibler, Score
from jaxbreg.core.standardise import Affine, plain_bulk
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Integral, Positive, RowTerms, Term

#: Evaluates a scalar function at the logarithm of the family's own parameter.
Dispersion = Callable[[Callable[[Array], Array]], Array]

SERIES_FROM = 16  # From here, three terms of Stirling's series are exact to 1e-12.
POISSON_NODES, POISSON_NODES_A_SD = 40, 3
POISSON_SERIES_FROM = 1000  # From this mean, two terms of a series are exact to 1e-10.
CONTINUOUS_NODES = 96
INLIER_SDS = 2.5  # This is the customary cut of reweighted least squares.
COLLAPSE = 1e-4  # A spread that has shrunk by this factor belongs to an exact fit.
POLE_DEPTH = 2  # A gamma fit whose log-mean falls this far has been drawn into the pole at 0.


class NormalFamily:
    support, parameter = REAL, "sigma"

    def log_density(self, eta: Array, at: Dispersion, y: Array) -> Array:
        residuals = (y - eta) * at(lambda log: jnp.exp(-log))
        return -jnp.square(residuals) / 2 - at(lambda log: log + LOG_2PI / 2)

    def integral(self, eta: Array, at: Dispersion) -> Integral:
        def of(term: Term) -> Array:
            def at_zero(log: Array) -> Array:
                zero = jnp.zeros(1, log.dtype)
                rule = self.support.rule(zero, jnp.exp(log)[None], CONTINUOUS_NODES)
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
            constants = k * _gamma_constant(log_shape) - _gamma_constant(jnp.log(tilted))
            return constants + tilted * growth + (k - 1)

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
    """`_capped` on both sides, so that a far x leaves its row's N neither 0 nor infinite."""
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
    """a log a − a − log Γ(a) for any a, from its logarithm."""
    a = jnp.exp(log_shape)
    return jnp.where(a < SERIES_FROM, a * (log_shape - 1) - gammaln(a), _stirling(a))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class _Start(Tuning):
    """Whether the start must be robust, and for a robust gamma fit the score's α."""

    robust: bool = dataclasses.field(default=True, metadata={"static": True})
    alpha: Array | None = None

    def reads_whole_rows(self, is_retry: bool) -> bool:
        return self.robust


@pytree_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class GLM(Model):
    """The regression of y, of shape (n,), on x, of shape (n,) or (n, d), in any units.

    Args:
        family: "normal", "logistic" for y of 0 and 1, "poisson", or "gamma". The last two have a
            logarithmic link.

    θ holds the scalar `intercept` and `coef` (d,), with the normal's `sigma` or gamma's `shape`.

    >>> fit = jb.fit(jb.Gamma(0.5), jb.GLM("normal"), x, np.where(x > 1, -50, 2 * x + y))
    >>> print(fit.theta["coef"].round(), fit.predict([0.0, 2.0]).round())
    [2.] [1. 5.]
    """

    family: str = dataclasses.field(default="normal", metadata={"static": True})
    tuning: _Start = dataclasses.field(default=_Start(), kw_only=True)

    target = Target.CONDITIONAL
    is_well_conditioned = True

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(f"family must be one of {list(FAMILIES)}, not {self.family!r}.")

    def __repr__(self) -> str:
        return f"GLM({self.family!r})"

    @property
    def _law(self) -> ResponseLaw:
        return FAMILIES[self.family]

    @property
    def known_support(self) -> Support:
        return Support((self._law.support,), of_response=True)

    @property
    def has_fixed_start(self) -> bool:  # type: ignore[override]
        return not self.tuning.robust

    def for_score(self, score: Score) -> Self:
        if isinstance(score, KullbackLeibler):  # Its one minimum needs no robust start.
            return self.with_tuning(_Start(robust=False))
        return self.with_tuning(_Start(alpha=alpha_of(score) if self.family == "gamma" else None))

    def with_tuning(self, tuning: Tuning) -> Self:
        assert isinstance(tuning, _Start)
        return dataclasses.replace(self, tuning=tuning)

    # Values.

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        y = self._law.support.nearest(points[:, -1])
        logs = self._law.log_density(_predictor(theta, points), self._exactly(theta), y)
        return Positive(jnp.where(self.known_support.contains(points), logs, -jnp.inf))

    def moments(self, theta: Theta, points: Array) -> tuple[Array, Array]:
        return self._law.moments(_predictor(theta, points), self._parameter(theta))

    def row_terms(self, theta: Theta, points: Array) -> RowTerms:
        return self._terms(_predictor(theta, points), self._exactly(theta), points[:, -1])

    def structure(self, theta: Theta) -> Structure:
        """The indices are η and any change in the log of the family's parameter. y follows them."""

        def design(points: Array) -> tuple[Array, list[Array]]:
            eta, y = _predictor(theta, points), points[:, -1]
            features = linalg.lifted(points.T[:-1])
            if self._law.parameter is None:
                return jnp.stack([eta, y]), [features]
            return jnp.stack([eta, jnp.zeros_like(y), y]), [features, jnp.ones_like(y)[None]]

        def link(indices: Array) -> RowTerms:
            def to_second_order(fn: Callable[[Array], Array]) -> Array:
                """`fn` of the parameter's logarithm, from derivatives that all the rows share."""
                log = jnp.log(self._parameter(theta))[None]
                (value, slope, bend), _ = expand(lambda log: (fn(log[0]), None), log, 2)
                return value + indices[1] * (slope[0] + indices[1] * bend[0, 0] / 2)

            return self._terms(indices[0], to_second_order, indices[-1])

        return Structure(design, link)

    def _terms(self, eta: Array, at: Dispersion, y: Array) -> RowTerms:
        integral = self._law.integral(eta, at)

        def of_power(k: Exponent) -> Array:
            if isinstance(k, int) and k == 1:
                return jnp.ones_like(eta)
            return integral.of_power(jnp.asarray(k, eta.dtype))

        g = Positive(self._law.log_density(eta, at, y))
        return RowTerms(lambda term: term(g), integral._replace(of_power=of_power))

    def _parameter(self, theta: Theta) -> Array:
        """The family's own parameter, or 1."""
        return theta.get(self._law.parameter, jnp.ones_like(theta["intercept"]))

    def _exactly(self, theta: Theta) -> Dispersion:
        return lambda fn: fn(jnp.log(self._parameter(theta)))

    # Coordinates. A bulk is the normal of x and the working response, whose last row is the start.

    def bulks(self, samples: Tiles) -> Sequence[Affine]:
        samples = lax.stop_gradient(samples)
        bulk = (
            self._robust_bulk(samples) if self.tuning.robust else plain_bulk(samples, self._working)
        )
        if self.family != "gamma":
            return [bulk]
        # The bulk of log y is taken back to y's own units, to first order.
        (centre, factor), typical = bulk, jnp.exp(bulk.centre[-1])
        return [Affine(centre.at[-1].set(typical), factor.at[-1].multiply(typical))]

    def _robust_bulk(self, samples: Tiles) -> Affine:
        """The normal of the rows that a robust start explains. Thinning could miss a category."""
        ((points, weights),) = samples.rows()
        x, y = points[:, :-1], self._law.working(points[:, -1])

        def normal_of(weights: Array) -> Affine:
            return plain_bulk(Tiles.of([Rows(points, weights / weights.sum())]), self._working)

        if self.family == "logistic":  # either label is likely enough, so only x can be far
            return normal_of(without_leverage(x, weights))
        intercept, coef, scale = regression_start(x, y, weights)
        residuals = jnp.abs(y - intercept - matvec(x, coef))
        centre, factor = normal_of(jnp.where(residuals <= INLIER_SDS * scale, weights, 0))
        # Moments lose a scale that is small beside y's spread. An exact fit has none to lose.
        least = float(jnp.finfo(y.dtype).eps) ** 0.7 * jnp.abs(factor[-1]).max()
        return Affine(centre, factor.at[-1, -1].set(jnp.maximum(scale, least)))

    def _working(self, points: Array) -> Array:
        """The columns (d + 1, n) of x and the working response."""
        return points.T.at[-1].set(self._law.working(points[:, -1]))

    def frame(self, bulks: Sequence[Affine]) -> Affine:
        """x is whitened, and y is moved only as far as the family is closed under that."""
        ((centre, factor),) = bulks
        if self.family == "normal":
            return bulks[0]
        unit = centre[-1] if self.family == "gamma" else 1
        return Affine(centre.at[-1].set(0), factor.at[-1].set(0).at[-1, -1].set(unit))

    def start(self, bulks: Sequence[Affine]) -> Theta:
        ((centre, factor),) = bulks
        theta = {"intercept": centre[-1], "coef": factor[-1, :-1]}
        if self.family == "gamma":  # log y has a variance near 1 / shape, and a mean below η
            variance = jnp.square(factor[-1, -1])
            shape = (1 + jnp.sqrt(1 + 2 * variance)) / (2 * variance)
            return theta | {"intercept": 0.5 / shape, "shape": shape}
        return theta | ({"sigma": factor[-1, -1]} if self.family == "normal" else {})

    def transform(self, theta: Theta, frame: Affine) -> Theta:
        centre, factor = frame
        intercept, coef = theta["intercept"], theta["coef"]
        if self.family == "normal":
            unit = factor[-1, -1]
            intercept, coef = centre[-1] + unit * intercept, factor[-1, :-1] + unit * coef
            theta = theta | {"sigma": unit * theta["sigma"]}
        elif self.family == "gamma":
            intercept += jnp.log(factor[-1, -1])
        coef = matvec(linalg.invert_lower(factor[:-1, :-1]).T, coef)
        return theta | {"intercept": intercept - (coef * centre[:-1]).sum(), "coef": coef}

    def move(self, theta: Theta, step: Array) -> Theta:
        d, name = len(theta["coef"]), self._law.parameter
        moved = {"intercept": theta["intercept"] + step[0], "coef": theta["coef"] + step[1 : 1 + d]}
        return moved | ({} if name is None else {name: theta[name] * jnp.exp(step[-1])})

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        change = self._parameter(theta) / self._parameter(start)
        spread = change if self.family == "normal" else change**-0.5
        status = first_of((spread < COLLAPSE, Status.COLLAPSED), otherwise=Status.OUT_OF_STEPS)
        if self.tuning.alpha is None:
            return status
        # A pole biases the fitted shape upwards. It does not bias the start's, which is from log y.
        shape = jnp.minimum(start["shape"], jnp.where(settled, theta["shape"], jnp.inf))
        falls = jnp.append(
            jnp.abs(theta["coef"] - start["coef"]), start["intercept"] - theta["intercept"]
        )
        has_ended = settled | (spread < COLLAPSE)
        has_fallen = has_ended & (start["shape"] < 1) & (falls.max() > POLE_DEPTH)
        at_pole = is_strong_pole(shape - 1, self.tuning.alpha) | has_fallen
        return first_of((at_pole, Status.POLE), otherwise=status)


def _predictor(theta: Theta, points: Array) -> Array:
    """η at points (n, d + 1), whose last column is y."""
    return theta["intercept"] + linalg.transform_columns(theta["coef"][None], points.T[:-1])[0]
