"""Models made from a user's function and parameter pytree."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Attempt, Model, Theta, Tuning
from jaxbreg.core.models.cover import Cover, Rule
from jaxbreg.core.models.frozen import call_thawed, freeze
from jaxbreg.core.models.quadrature import cover_for, crossing_correction, trimmed
from jaxbreg.core.models.scaled import unscaled
from jaxbreg.core.models.spheres import TURNS, Spheres
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.pytree import Frozen, pytree_dataclass
from jaxbreg.core.numerics.tracing import Trace, traced
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.status import Status, first_of, is_estimate
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Positive, Signed, Values

PointFunction = Callable[[Theta, Array], Array]

PROBE_SDS = -1.0, -0.3, 0.6, 1.4  # where in each bulk a parameter's effect on g is measured
FLEXIBLE_PARAMETERS = 50  # a ratio with more is taken for a network
MASS_TOLERANCE = 0.01  # the largest error in a model's mass that is accepted
_STATIC = {"static": True}


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class _CustomTuning(Tuning):
    """The sizes of a user's model's steps, and its quadrature unless the user gave one."""

    has_nodes: bool = dataclasses.field(default=False, metadata=_STATIC)
    step_units: Array | None = None
    cover: Cover | None = None
    rule: Rule | None = None  # the cover's, once tabulated

    @property
    def log_volume(self) -> Array | float:
        return 0.0 if self.cover is None else self.cover.log_volume

    def for_score(self, score: Score) -> Self:
        return dataclasses.replace(self, has_nodes=self.has_nodes and not score.is_local)

    def first(self, model: Model, bulks: Sequence[Affine]) -> Self:
        # A network comes with its own scaling.
        units = None if model.flexible else _step_units(*unscaled(model, model.start(bulks)), bulks)
        cover = cover_for(bulks[0]).on(bulks) if self.has_nodes else None
        return dataclasses.replace(self, step_units=units, cover=cover)

    def second(self, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        return dataclasses.replace(self, cover=cover_for(bulks[0]).around(samples, bulks))

    def tabulated(self) -> Self:
        if self.cover is None or self.rule is not None:
            return self
        return dataclasses.replace(self, rule=self.cover.rule())

    def assess(self, model: Model, attempt: Attempt) -> tuple[Array, Array]:
        if self.cover is None:
            return super().assess(model, attempt)
        model, theta = unscaled(model, lax.stop_gradient(attempt.theta))
        assert isinstance(model, _Integrated)
        error = model.mass_error(theta, self.cover, lax.stop_gradient(attempt.samples))
        estimated = is_estimate(attempt.status)
        inexact = estimated & ~(error <= MASS_TOLERANCE)
        retry = ~(estimated & (error <= self.cover.retry_tolerance))
        retry &= attempt.status != Status.NON_FINITE.value
        return first_of((inexact, Status.BAD_INTEGRAL), otherwise=attempt.status), retry


def _step_units(model: Model, theta: Theta, bulks: Sequence[Affine]) -> Array:
    """For each parameter, the power of 16 that changes the user's function by about 1.

    The data's own scale limits the power, so that data of order 1 gets steps of 1.
    """
    flat, unravel = ravel_pytree(theta)
    z = jnp.outer(jnp.asarray(PROBE_SDS, flat.dtype), jnp.ones_like(bulks[0].centre))
    points = jnp.concatenate([bulk.place(z) for bulk in bulks])
    slopes = jnp.abs(jax.jacrev(lambda flat: model.evaluate(unravel(flat), points)[0])(flat))
    logs = jnp.log(jnp.where(jnp.isfinite(slopes), slopes, 0).max(0))
    if model.signed:
        logs += bulks[0].log_volume
    limit = 2 * jnp.abs(jnp.log(jnp.diagonal(bulks[0].factor))).max()
    logs = jnp.where(jnp.isfinite(logs), jnp.clip(logs, -limit, limit), 0)
    return 16 ** -jnp.trunc(lax.stop_gradient(logs) / math.log(16))


@dataclasses.dataclass(frozen=True, repr=False)
class _Custom(Model):
    """θ means whatever the user's function makes of it, so the data keeps its own units."""

    fn: PointFunction  # `Frozen`, and a `Trace` once the model has met its data
    init: Theta
    point_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC, kw_only=True)
    name: str = dataclasses.field(default="", metadata=_STATIC, kw_only=True)
    tuning: _CustomTuning = dataclasses.field(default=_CustomTuning(), kw_only=True)

    has_fixed_start = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"The first argument must be a function of (theta, point): {self.fn!r}")
        if not isinstance(self.fn, Frozen):
            object.__setattr__(self, "name", getattr(self.fn, "__name__", type(self.fn).__name__))
            object.__setattr__(self, "fn", Frozen(self.fn))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def for_points(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, init=freeze(self.init), point_shape=shape)

    def traced(self, point: jax.ShapeDtypeStruct) -> Self:
        theta = jax.tree.map(lambda leaf: point.update(shape=np.shape(leaf)), self.init)
        fn = traced(self._function, theta, point.update(shape=self.point_shape))
        return Model.traced(dataclasses.replace(self, fn=fn), point)

    @property
    def _function(self) -> PointFunction:
        """The user's function, taking θ in its frozen form."""
        return self.fn if isinstance(self.fn, Trace) else partial(call_thawed, self.fn)

    def with_tuning(self, tuning: Tuning) -> Self:
        assert isinstance(tuning, _CustomTuning)
        return dataclasses.replace(self, tuning=tuning)

    def units(self, theta: Theta) -> Array:
        return super().units(theta) if self.tuning.step_units is None else self.tuning.step_units

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, bulks[0].centre.dtype), self.init)

    def _call(self, theta: Theta, points: Array) -> Array:
        at_points = jax.vmap(partial(self._function, theta))
        values = in_blocks(at_points, points.reshape(-1, *self.point_shape))
        if values.size != len(points):
            raise ValueError(f"{self} must return one number a point, not {values.shape[1:]}.")
        return values.reshape(-1).astype(points.dtype)


@pytree_dataclass
class RatioModel(_Custom):
    """The density ratio exp(fn(theta, point)).

    Args:
        fn: log r at one point, which has the shape of a row of the data: () or (d,).
        init: the first θ: any pytree, such as a dict or a Flax NNX or Equinox module.

    >>> tilt = jb.RatioModel(lambda t, x: t * (x - 1) - t**2 / 2, init=0.0)
    >>> print(f"{jb.fit(jb.DensityPower(0.1), tilt, x, y).theta:.0f}")
    -1
    """

    target = Target.RATIO

    @property
    def flexible(self) -> bool:
        return sum(map(np.size, jax.tree.leaves(self.init))) > FLEXIBLE_PARAMETERS

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrated(_Custom):
    """A user's density or difference, whose integrals over space are sums over nodes."""

    quadrature: Rule | None = None

    def for_points(self, shape: tuple[int, ...]) -> Self:
        tuning = _CustomTuning(has_nodes=self.quadrature is None)
        return super().for_points(shape).with_tuning(tuning)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self._sum(theta, fn) * jnp.exp(self.tuning.log_volume)

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        log_volume = self.tuning.log_volume
        total = self._sum(theta, lambda g: g.times_exp(log_volume).power(exponent))
        return total * jnp.exp((1 - jnp.asarray(exponent, total.dtype)) * log_volume)

    def l1(self, theta: Theta) -> Array:
        return self._absolute_total(self._masses(theta, *self._rule(theta)))

    def mass_error(self, theta: Theta, cover: Cover, samples: Tiles) -> Array:
        """An estimate of the cover's error in ∫ |g| dx, relative to that integral if it passes 1.

        It is the largest of the gap to a second rule, the rule's random error, and the share of
        rows on peaks that lie between the nodes.
        """

        def summary(alternative: Array) -> Array:
            masses = self._masses(theta, *self._within_support(theta, *cover.rule(alternative)))
            sizes = jnp.abs(masses)
            return jnp.stack([self._absolute_total(masses), sizes.max(), cover.noise(sizes)])

        def on_missed_peak(points: Array) -> Array:
            mass = jnp.abs(self._masses(theta, points, cover.cell_volume(points)))
            return (mass > 4 * largest + MASS_TOLERANCE).astype(mass.dtype)

        (total, largest, noise), (second_total, _, _) = lax.map(summary, jnp.arange(2) == 1)
        error = jnp.maximum(jnp.abs(total - second_total), noise) / jnp.maximum(total, 1)
        return jnp.maximum(error, samples.means(on_missed_peak).sum())

    def _sum(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        def total(rule: Rule) -> Array:
            return fn(self.evaluate(theta, rule[0])) @ rule[1]

        rule = self._rule(theta)
        if not isinstance(self.tuning.cover, Spheres):
            return total(rule)
        # The sum is taken in parts, or a Hessian would hold nodes × columns × parameters numbers.
        parts = jax.tree.map(lambda part: part.reshape(TURNS, -1, *part.shape[1:]), rule)
        return lax.map(jax.checkpoint(total), parts).sum()

    def _masses(self, theta: Theta, points: Array, weights: Array) -> Array:
        return self.evaluate(theta, points).times_exp(self.tuning.log_volume).value * weights

    def _absolute_total(self, masses: Array) -> Array:
        """∫ |g| dx, from g times the weight at each node."""
        return jnp.abs(masses).sum() + (crossing_correction(masses) if self._on_a_line else 0)

    @property
    def _on_a_line(self) -> bool:
        """Whether the nodes are our own grids in one column, which lie in order."""
        return self.tuning.cover is not None and math.prod(self.point_shape) == 1

    def _rule(self, theta: Theta) -> Rule:
        rule = self.tuning.tabulated().rule if self.quadrature is None else self.quadrature
        if rule is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        dtype = jnp.result_type(*jax.tree.leaves(theta))
        points, weights = (jnp.asarray(part, dtype) for part in rule)
        if weights.ndim != 1 or points.size != weights.size * math.prod(self.point_shape):
            raise ValueError(
                f"quadrature needs points of shape (m, *{self.point_shape}) and weights of "
                f"shape (m,), not {points.shape} and {weights.shape}."
            )
        return self._within_support(theta, points.reshape(len(weights), -1), weights)

    def _within_support(self, theta: Theta, points: Array, weights: Array) -> Rule:
        return points, weights


@pytree_dataclass
class DifferenceModel(_Integrated):
    """The density difference fn(theta, point), which should integrate to zero.

    Args:
        fn, init: as for `RatioModel`, but `fn` gives the difference itself.
        quadrature: points (m,) or (m, d) and weights (m,) such that the weighted sum of a
            function is its integral. By default, nodes on the data's clusters, in up to 20 columns.

    >>> pdf = jax.scipy.stats.norm.pdf
    >>> shift = jb.DifferenceModel(lambda t, x: pdf(x) - pdf(x - t), init=0.5)
    >>> print(f"{jb.fit(jb.DensityPower(1), shift, x, y).l1:.1f}")
    0.8
    """

    target = Target.DIFFERENCE

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        return Signed(self._call(theta, points))


@pytree_dataclass
class DensityModel(_Integrated):
    """The density exp(fn(theta, point)), used as it is: nothing normalises it.

    The arguments are as for `DifferenceModel`, but `fn` gives the logarithm. Under `Hyvarinen` its
    constant does not matter, and nothing is integrated.

    >>> logistic = jb.DensityModel(lambda mu, x: jax.scipy.stats.logistic.logpdf(x - mu), init=0.0)
    >>> print(f"{jb.fit(jb.KullbackLeibler(), logistic, y).theta:.0f}")
    1
    """

    target = Target.DENSITY

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))

    def _within_support(self, theta: Theta, points: Array, weights: Array) -> Rule:
        if not self._on_a_line:
            return points, weights
        fixed = lax.stop_gradient(theta)
        return points, trimmed(points[:, 0], weights, lambda x: self._call(fixed, x) > -jnp.inf)
