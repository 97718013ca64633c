"""Models made from a user's function and parameter pytree."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Model, Search, Theta
from jaxbreg.core.models.cover import Cover
from jaxbreg.core.models.frozen import call_thawed, freeze
from jaxbreg.core.models.quadrature import cover_for, crossing_correction, trimmed
from jaxbreg.core.models.spheres import TURNS, Spheres
from jaxbreg.core.numerics.pytree import Frozen, pytree_dataclass
from jaxbreg.core.numerics.tracing import Trace, traced
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Frame
from jaxbreg.core.status import Status, first_of, is_estimate
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles, in_blocks
from jaxbreg.core.values import Positive, Signed, Values

PointFunction = Callable[[Theta, Array], Array]


PROBES = -1.0, -0.3, 0.6, 1.4  # standard deviations
STIFF_PARAMETERS = 50
MASS_TOLERANCE = 0.01  # the largest error in a model's mass that is accepted
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True, repr=False)
class _Custom(Model):
    """θ means whatever the user's function makes of it, so the data keeps its own units."""

    fn: PointFunction  # `Frozen`, and a `Trace` once the model has met its data
    init: Theta
    point_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC, kw_only=True)
    step_units: Array | None = dataclasses.field(default=None, kw_only=True)
    name: str = dataclasses.field(default="", metadata=_STATIC, kw_only=True)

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
        """Of a θ that has not been thawed."""
        return self.fn if isinstance(self.fn, Trace) else partial(call_thawed, self.fn)

    def located(self, bulks: Sequence[Frame]) -> Self:
        """Size each parameter's steps by how much it moves g, if the data is far from order 1."""
        if self.flexible:  # a network comes with its own scaling
            return self
        flat, unravel = ravel_pytree(self.start(bulks))
        z = jnp.outer(jnp.asarray(PROBES, flat.dtype), jnp.ones_like(bulks[0].centre))
        points = jnp.concatenate([frame.place(z) for frame in bulks])
        slopes = jnp.abs(jax.jacrev(lambda at: self._call(unravel(at), points))(flat))
        logs = jnp.log(jnp.where(jnp.isfinite(slopes), slopes, 0).max(0))
        logs += bulks[0].log_volume if self.signed else 0
        most = 2 * jnp.abs(jnp.log(jnp.diagonal(bulks[0].factor))).max()
        logs = jnp.where(jnp.isfinite(logs), jnp.clip(logs, -most, most), 0)
        units = 16 ** -jnp.trunc(lax.stop_gradient(logs) / math.log(16))
        return dataclasses.replace(self, step_units=units)

    def with_arrays_of(self, original: Self) -> Self:
        return self

    def units(self, theta: Theta) -> Array:
        return super().units(theta) if self.step_units is None else self.step_units

    def start(self, bulks: Sequence[Frame]) -> Theta:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, bulks[0].centre.dtype), self.init)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return Frame.identity(bulks[0].centre)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta

    def _call(self, theta: Theta, points: Array) -> Array:
        at = jax.vmap(partial(self._function, theta))
        values = in_blocks(at, points.reshape(-1, *self.point_shape))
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
        return sum(map(np.size, jax.tree.leaves(self.init))) > STIFF_PARAMETERS

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrated(_Custom):
    quadrature: tuple[Array, Array] | None = None
    grids: Cover | None = dataclasses.field(default=None, kw_only=True)
    integrates: bool = dataclasses.field(default=True, metadata=_STATIC, kw_only=True)

    @property
    def reads_rows(self) -> bool:
        return self.integrates and self.quadrature is None

    retries = reads_rows

    def for_score(self, score: Score) -> Self:
        return dataclasses.replace(self, integrates=not score.is_local)

    def located(self, bulks: Sequence[Frame]) -> Self:
        grids = cover_for(bulks[0]).on(bulks) if self.reads_rows else None
        return dataclasses.replace(super().located(bulks), grids=grids)

    def for_retry(self, samples: Tiles, bulks: Sequence[Frame]) -> Self:
        return dataclasses.replace(self, grids=cover_for(bulks[0]).around(samples, bulks))

    def tabulated(self) -> Self:
        if self.grids is None or self.quadrature is not None:
            return self
        return dataclasses.replace(self, quadrature=self.grids.rule())

    def with_arrays_of(self, original: Self) -> Self:
        return dataclasses.replace(self, quadrature=original.quadrature)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self._sum(theta, fn) * jnp.exp(self.log_volume)

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        unit = self.log_volume
        total = self._sum(theta, lambda g: g.times_exp(unit).power(exponent))
        return total * jnp.exp((1 - jnp.asarray(exponent, total.dtype)) * unit)

    def _sum(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        def total(rule: tuple[Array, Array]) -> Array:
            return fn(self.evaluate(theta, rule[0])) @ rule[1]

        rule = self.rule(theta)
        if not isinstance(self.grids, Spheres):
            return total(rule)
        # In parts, or a Hessian would hold a number for each node, column and parameter at once.
        parts = jax.tree.map(lambda part: part.reshape(TURNS, -1, *part.shape[1:]), rule)
        return lax.map(jax.checkpoint(total), parts).sum()

    @property
    def log_volume(self) -> Any:
        return 0.0 if self.grids is None else self.grids.log_unit

    def _masses(self, theta: Theta, points: Array, weights: Array) -> Array:
        return self.evaluate(theta, points).times_exp(self.log_volume).value * weights

    def assess(self, search: Search) -> tuple[Array, Array]:
        """Other nodes must find the same mass, and few rows may lie on a peak between the nodes."""
        if self.grids is None:
            return super().assess(search)
        grids, theta, status = self.grids, lax.stop_gradient(search.theta), search.status

        def masses(other: Array) -> Array:
            each = self._masses(theta, *self._within_support(theta, *grids.rule(other)))
            return jnp.stack([self._total(each), jnp.abs(each).max(), grids.noise(jnp.abs(each))])

        def on_peak(points: Array) -> Array:
            mass = jnp.abs(self._masses(theta, points, grids.cell_volume(points)))
            return (mass > 4 * largest + MASS_TOLERANCE).astype(mass.dtype)

        (own, largest, noise), (other, _, _) = lax.map(masses, jnp.arange(2) == 1)
        error = jnp.maximum(jnp.abs(own - other), noise) / jnp.maximum(own, 1)
        error = jnp.maximum(error, lax.stop_gradient(search.samples).means(on_peak).sum())
        inexact = is_estimate(status) & ~(error <= MASS_TOLERANCE)
        retry = ~(is_estimate(status) & (error <= grids.retry_tolerance))
        retry &= status != Status.NON_FINITE.value
        return first_of((inexact, Status.BAD_INTEGRAL), otherwise=status), retry

    def l1(self, theta: Theta) -> Array:
        return self._total(self._masses(theta, *self.rule(theta)))

    def _total(self, masses: Array) -> Array:
        """∫ |g| dx, from g times the weight at each node."""
        on_a_line = self.grids is not None and self.grids.frames.centre.shape[1] == 1
        return jnp.abs(masses).sum() + (crossing_correction(masses) if on_a_line else 0)

    def rule(self, theta: Theta) -> tuple[Array, Array]:
        """Points (m, d) and weights (m,) for integrals over the whole space."""
        if (quadrature := self.tabulated().quadrature) is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        dtype = jnp.result_type(*jax.tree.leaves(theta))
        points, weights = (jnp.asarray(part, dtype) for part in quadrature)
        if weights.ndim != 1 or points.size != weights.size * np.prod(self.point_shape):
            raise ValueError(
                f"quadrature needs points of shape (m, *{self.point_shape}) and weights of "
                f"shape (m,), not {points.shape} and {weights.shape}."
            )
        return self._within_support(theta, points.reshape(len(weights), -1), weights)

    def _within_support(self, theta: Theta, points: Array, weights: Array) -> tuple[Array, Array]:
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

    def _within_support(self, theta: Theta, points: Array, weights: Array) -> tuple[Array, Array]:
        if self.grids is None or points.shape[1] > 1:
            return points, weights
        fixed = lax.stop_gradient(theta)
        return points, trimmed(points[:, 0], weights, lambda x: self._call(fixed, x) > -jnp.inf)
