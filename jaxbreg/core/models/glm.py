"""Generalised linear models."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.models.base import Model, Structure, Theta, Tuning, alpha_of, is_strong_pole
from jaxbreg.core.models.families import FAMILIES, Dispersion, ResponseLaw
from jaxbreg.core.models.robust_start import regression_start, without_leverage
from jaxbreg.core.models.support import Support
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.calculus import expand
from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.sample import Rows
from jaxbreg.core.scores import KullbackLeibler, Score
from jaxbreg.core.standardise import Affine, plain_bulk
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Positive, RowTerms

INLIER_SDS = 2.5  # the customary cut of reweighted least squares
COLLAPSE = 1e-4  # a spread that has shrunk by this factor belongs to an exact fit
POLE_DEPTH = 2  # a gamma fit whose log-mean falls this far has been drawn into the data's pole at 0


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
        if isinstance(score, KullbackLeibler):  # it has one minimum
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
            features = linalg.lifted_rows(points.T, np.arange(points.shape[1]))
            if self._law.parameter is None:
                return jnp.stack([eta, y]), [features]
            return jnp.stack([eta, jnp.zeros_like(y), y]), [features, jnp.ones_like(y)[None]]

        def link(indices: Array) -> RowTerms:
            def to_second_order(fn: Callable[[Array], Array]) -> Array:
                """The function's own derivatives are the same for all rows, and are taken once."""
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
        at_pole = is_strong_pole(shape - 1, self.tuning.alpha) | (falls.max() > POLE_DEPTH)
        return first_of((at_pole, Status.POLE), otherwise=status)


def _predictor(theta: Theta, points: Array) -> Array:
    """η at points (n, d + 1), whose last column is y."""
    return theta["intercept"] + linalg.transform_columns(theta["coef"][None], points.T[:-1])[0]
