"""Models made from a user's function and parameter pytree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.frame import Frame
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.quadrature import around
from jaxbreg.core.values import Positive, Signed, Values

PointFunction = Callable[[Theta, Array], Array]


_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True, repr=False)
class _Custom(Model):
    """θ means whatever the user's function makes of it, so the data keeps its own units."""

    fn: PointFunction = dataclasses.field(metadata=_STATIC)
    init: Theta
    point_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"The first argument must be a function of (theta, point): {self.fn!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.fn, '__name__', self.fn)})"

    def for_points(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, point_shape=shape)

    def start(self, bulks: Sequence[Frame]) -> Theta:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, bulks[0].centre.dtype), self.init)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return Frame.identity(bulks[0].centre)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta

    def _call(self, theta: Theta, points: Array) -> Array:
        values = jax.vmap(self.fn, (None, 0))(theta, points.reshape(-1, *self.point_shape))
        if values.size != len(points):
            raise ValueError(f"{self} must return one number a point, not {values.shape[1:]}.")
        return values.reshape(-1).astype(points.dtype)


@jax.tree_util.register_dataclass
class RatioModel(_Custom):
    """The density ratio exp(fn(theta, point)).

    Args:
        fn: log r at one point, which has the shape of a row of the data: () or (d,).
        init: the first θ, any pytree. Solvers work best when its numbers are of order 1.

    >>> tilt = jb.RatioModel(lambda t, x: t * (x - 1) - t**2 / 2, init=0.0)
    >>> print(f"{jb.fit(jb.DensityPower(0.1), tilt, x, y).theta:.0f}")
    -1
    """

    target = Target.RATIO

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrated(_Custom):
    quadrature: tuple[Array, Array] | None = None
    bulks: Sequence[Frame] | None = dataclasses.field(default=None, kw_only=True)

    def located(self, bulks: Callable[[], Sequence[Frame]]) -> Self:
        return dataclasses.replace(self, bulks=bulks()) if self.quadrature is None else self

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        points, weights = self.rule(theta)
        return (weights * fn(self.evaluate(theta, points))).sum()

    def rule(self, theta: Theta) -> tuple[Array, Array]:
        """Points (m, d) and weights (m,) for integrals over the whole space."""
        dtype = jnp.result_type(*jax.tree.leaves(theta))
        if self.quadrature is not None:
            points, weights = (jnp.asarray(part, dtype) for part in self.quadrature)
            if weights.ndim != 1 or points.size != weights.size * np.prod(self.point_shape):
                raise ValueError(
                    f"quadrature needs points of shape (m, *{self.point_shape}) and weights of "
                    f"shape (m,), not {points.shape} and {weights.shape}."
                )
            return points.reshape(len(weights), -1), weights
        if self.bulks is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        return around(self.bulks)


@jax.tree_util.register_dataclass
class DifferenceModel(_Integrated):
    """The density difference fn(theta, point), which should integrate to zero.

    Args:
        fn, init: as for `RatioModel`, but `fn` gives the difference itself.
        quadrature: points (m,) or (m, d) and weights (m,) such that the weighted sum of a
            function is its integral. By default, a grid around the data in up to 3 dimensions.

    >>> pdf = jax.scipy.stats.norm.pdf
    >>> shift = jb.DifferenceModel(lambda t, x: pdf(x) - pdf(x - t), init=0.5)
    >>> print(f"{jb.fit(jb.DensityPower(1), shift, x, y).l1:.1f}")
    0.8
    """

    target = Target.DIFFERENCE

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        return Signed(self._call(theta, points))

    def l1(self, theta: Theta) -> Array:
        points, weights = self.rule(theta)
        if self.quadrature is not None or points.shape[1] > 1:
            return (weights * jnp.abs(self._call(theta, points))).sum()
        # Join the nodes by straight lines, so that L1's derivative knows where f crosses zero.
        points = jnp.sort(points, 0)
        values = self._call(theta, points)
        left, right = jnp.abs(values[:-1]), jnp.abs(values[1:])
        crossing = values[:-1] * values[1:] < -(jnp.finfo(values.dtype).tiny ** 0.5)
        corners = jnp.where(crossing, left * right / jnp.where(crossing, left + right, 1), 0)
        return (jnp.diff(points[:, 0]) * ((left + right) / 2 - corners)).sum()


@jax.tree_util.register_dataclass
class DensityModel(_Integrated):
    """The density exp(fn(theta, point)), used as it is: nothing normalises it.

    The arguments are as for `DifferenceModel`, but `fn` gives the logarithm.

    >>> logistic = jb.DensityModel(lambda mu, x: jax.scipy.stats.logistic.logpdf(x - mu), init=0.0)
    >>> print(f"{jb.fit(jb.KullbackLeibler(), logistic, y).theta:.0f}")
    1
    """

    target = Target.DENSITY

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))
