"""Models made from a user's function and parameter pytree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core import linalg
from jaxbreg.core.frame import Frame
from jaxbreg.core.models.base import Model, Target, Theta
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
    region: Frame | None = dataclasses.field(default=None, kw_only=True)

    def located(self, bulks: Callable[[], Sequence[Frame]]) -> Self:
        if self.quadrature is not None:
            return self
        first, *_, last = 2 * list(bulks())
        gap = last.centre - first.centre
        covariance = (first.covariance + last.covariance) / 2 + jnp.outer(gap, gap) / 4
        return dataclasses.replace(
            self, region=Frame(first.centre + gap / 2, linalg.cholesky(covariance))
        )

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
        if self.region is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        z, weights = (jnp.asarray(part, dtype) for part in _stretched_grid(len(self.region.centre)))
        return self.region.place(z), weights * jnp.exp(self.region.log_volume)


# For 1, 2 and 3 dimensions: the nodes on an axis, and the asinh of their reach.
_GRIDS = [(2048, 10.0), (160, 4.5), (48, 3.2)]


def _stretched_grid(d: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule in asinh(z): fine at the centre, and long enough for heavy tails."""
    if d > len(_GRIDS):
        raise ValueError(
            f"The model has no closed-form integral, and quadrature stops at {len(_GRIDS)} "
            f"dimensions; the data has {d}. Pass quadrature=(points, weights), or use a ratio."
        )
    count, reach = _GRIDS[d - 1]
    axis, spacing = np.linspace(-reach, reach, count, retstep=True)
    grid = np.stack(np.meshgrid(*d * [axis]), -1).reshape(-1, d)
    return np.sinh(grid), (spacing * np.cosh(grid)).prod(1)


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
        terms = weights * self._call(theta, points)
        if self.quadrature is not None or points.shape[1] > 1:
            return jnp.abs(terms).sum()
        # Where f crosses zero between nodes, take off the corner that the trapezoid adds.
        left, right = jnp.abs(terms[:-1]), jnp.abs(terms[1:])
        crossing = (terms[:-1] * terms[1:] < 0) & (left + right > jnp.finfo(terms.dtype).eps ** 2)
        corners = left * right / jnp.where(crossing, left + right, 1)
        return jnp.abs(terms).sum() - jnp.where(crossing, corners, 0).sum()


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
