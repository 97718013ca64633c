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

from jaxbreg.core.frame import Frame
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.models.frozen import freeze, thaw
from jaxbreg.core.quadrature import Grids, crossing_correction, trimmed
from jaxbreg.core.sample import Measure, Rows
from jaxbreg.core.values import Positive, Signed, Values

PointFunction = Callable[[Theta, Array], Array]


PROBES = -1.0, -0.3, 0.6, 1.4  # standard deviations
STIFF_PARAMETERS = 50
MASS_TOLERANCE = 0.01
_STATIC = {"static": True}


@dataclasses.dataclass(frozen=True, repr=False)
class _Custom(Model):
    """θ means whatever the user's function makes of it, so the data keeps its own units."""

    fn: PointFunction = dataclasses.field(metadata=_STATIC)
    init: Theta
    point_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=_STATIC, kw_only=True)
    step_units: Array | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"The first argument must be a function of (theta, point): {self.fn!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.fn, '__name__', self.fn)})"

    def for_points(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, init=freeze(self.init), point_shape=shape)

    def located(self, samples: Sequence[Rows], bulks: Callable[[], Sequence[Frame]]) -> Self:
        """Size each parameter's steps by how much it moves g, if the data is far from order 1."""
        if self.flexible:  # a network comes with its own scaling
            return self
        frames = bulks()
        flat, unravel = ravel_pytree(self.start(frames))
        z = jnp.outer(jnp.asarray(PROBES, flat.dtype), jnp.ones_like(frames[0].centre))
        points = jnp.concatenate([frame.place(z) for frame in frames])
        slopes = jnp.abs(jax.jacrev(lambda at: self._call(unravel(at), points))(flat))
        logs = jnp.log(jnp.where(jnp.isfinite(slopes), slopes, 0).max(0))
        logs += frames[0].log_volume if self.target is Target.DIFFERENCE else 0
        most = 2 * jnp.abs(jnp.log(jnp.diagonal(frames[0].factor))).max()
        logs = jnp.where(jnp.isfinite(logs), jnp.clip(logs, -most, most), 0)
        units = 16 ** -jnp.trunc(lax.stop_gradient(logs) / math.log(16))
        return dataclasses.replace(self, step_units=units)

    def units(self, theta: Theta) -> Array:
        return super().units(theta) if self.step_units is None else self.step_units

    def start(self, bulks: Sequence[Frame]) -> Theta:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, bulks[0].centre.dtype), self.init)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return Frame.identity(bulks[0].centre)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta

    def _call(self, theta: Theta, points: Array) -> Array:
        values = jax.vmap(partial(self.fn, thaw(theta)))(points.reshape(-1, *self.point_shape))
        if values.size != len(points):
            raise ValueError(f"{self} must return one number a point, not {values.shape[1:]}.")
        return values.reshape(-1).astype(points.dtype)


@jax.tree_util.register_dataclass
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
    grids: Grids | None = dataclasses.field(default=None, kw_only=True)

    @property
    def needs_rows(self) -> bool:
        return self.quadrature is None

    def located(self, samples: Sequence[Rows], bulks: Callable[[], Sequence[Frame]]) -> Self:
        frames = bulks()
        grids = Grids.around(samples, frames) if self.quadrature is None else None
        return dataclasses.replace(super().located(samples, lambda: frames), grids=grids)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        points, weights = self.rule(theta)
        return (weights * fn(self.evaluate(theta, points))).sum()

    def integrates_well(self, theta: Theta, samples: Sequence[Measure]) -> Array:
        """Whether other nodes find the same mass, and no row lies on a peak between the nodes."""
        if self.grids is None:
            return jnp.asarray(True)
        grids, theta = self.grids, lax.stop_gradient(theta)

        def size(points: Array) -> Array:
            return jnp.abs(self.evaluate(theta, points).value)

        own, other = (w * size(at) for at, w in (self.rule(theta), self.rule(theta, wider=True)))
        limit = 4 * own.max() + MASS_TOLERANCE
        on_peaks = sum(
            rows.expect(lambda at: (size(at) * grids.cell_volume(at) > limit).astype(at.dtype))
            for rows in lax.stop_gradient(samples)
        )
        agree = jnp.abs(own.sum() - other.sum()) <= MASS_TOLERANCE * jnp.maximum(own.sum(), 1)
        return agree & (on_peaks <= MASS_TOLERANCE)

    def rule(self, theta: Theta, wider: bool = False) -> tuple[Array, Array]:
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
        if self.grids is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        return self.grids.rule(wider)


@jax.tree_util.register_dataclass
class DifferenceModel(_Integrated):
    """The density difference fn(theta, point), which should integrate to zero.

    Args:
        fn, init: as for `RatioModel`, but `fn` gives the difference itself.
        quadrature: points (m,) or (m, d) and weights (m,) such that the weighted sum of a
            function is its integral. By default, grids on the data's clusters, in up to 3 columns.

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
        masses = weights * self._call(theta, points)
        on_a_line = self.grids is not None and points.shape[1] == 1
        return jnp.abs(masses).sum() + (crossing_correction(masses) if on_a_line else 0)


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

    def rule(self, theta: Theta, wider: bool = False) -> tuple[Array, Array]:
        points, weights = super().rule(theta, wider)
        if self.quadrature is not None or points.shape[1] > 1:
            return points, weights
        fixed = lax.stop_gradient(theta)
        return points, trimmed(points[:, 0], weights, lambda x: self._call(fixed, x) > -jnp.inf)
