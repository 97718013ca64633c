"""The normal density, and the difference of two."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core import linalg
from jaxbreg.core.frame import Frame
from jaxbreg.core.linalg import matmul
from jaxbreg.core.models import normal_integrals as integrals
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.values import Positive, Signed, Values, exp

# Widths relative to the start's.
COLLAPSED_WIDTH = 0.2
HOPELESS_WIDTH = 0.02  # a search may pass through the first, but not this
VANISHED_WIDTH = 1000.0
RIDGE_SEPARATION = 0.1


class _Normals(Model):
    """Models whose θ lists normals: `mu` and `sigma` in one dimension, else `mu` and `cov`."""

    suffixes: tuple[str, ...]

    def normals(self, theta: Theta) -> list[Frame]:
        def normal(suffix: str) -> Frame:
            mean = jnp.atleast_1d(theta["mu" + suffix])
            if len(mean) == 1:
                return Frame(mean, jnp.reshape(theta["sigma" + suffix], (1, 1)))
            return Frame(mean, linalg.cholesky(theta["cov" + suffix]))

        return [normal(suffix) for suffix in self.suffixes]

    def start(self, bulks: Sequence[Frame]) -> Theta:
        theta: dict[str, Array] = {}
        for suffix, normal in zip(self.suffixes, bulks, strict=True):
            if len(normal.centre) == 1:
                theta |= {"mu" + suffix: normal.centre[0], "sigma" + suffix: normal.factor[0, 0]}
            else:
                theta |= {"mu" + suffix: normal.centre, "cov" + suffix: normal.covariance}
        return theta

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return self.start([frame.after(normal) for normal in self.normals(theta)])

    def freedom(self, theta: Theta) -> int:
        d = theta["mu" + self.suffixes[0]].size
        return len(self.suffixes) * d * (d + 3) // 2

    def diagnose(self, theta: Theta, start: Theta, settled: Array) -> Array:
        width = jnp.where(settled, COLLAPSED_WIDTH, HOPELESS_WIDTH)
        wide_enough = [
            linalg.is_positive_definite(now.covariance - width**2 * then.covariance)
            for now, then in zip(self.normals(theta), self.normals(start), strict=True)
        ]
        collapsed = ~jnp.stack(wide_enough).all()
        return first_of((collapsed, Status.COLLAPSED), otherwise=Status.CONVERGED)


def _moved(normal: Frame, step: Array) -> Frame:
    """Shift and stretch a normal, in its own standard deviations. The factor comes out square."""
    d = len(normal.centre)
    if d == 1:
        return normal.after(Frame(step[:1], jnp.exp(step[1:, None])))
    shear = jnp.zeros_like(normal.factor).at[np.tril_indices(d, -1)].set(step[2 * d :] / 2**0.5)
    # Close to the matrix exponential, so that widening one axis does not narrow another.
    eighth = (jnp.diag(step[d : 2 * d]) + shear + shear.T) / 8
    factor = linalg.identity(eighth) + eighth + matmul(eighth, eighth) / 2
    for _ in range(3):
        factor = matmul(factor, factor)
    return normal.after(Frame(step[:d], factor))


def _step_between(origin: Frame, target: Frame) -> Array:
    """The inverse of `_moved`, to first order."""
    centre, factor = target.seen_from(origin)
    shear = factor[np.tril_indices(len(centre), -1)] / 2**0.5
    return jnp.concatenate([centre, jnp.log(jnp.diagonal(factor)), shear])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Gaussian(_Normals):
    """A normal density.

    θ holds the scalars `mu` and `sigma`, or in d > 1 dimensions `mu` (d,) and `cov` (d, d).

    >>> sorted(jb.fit(jb.DensityPower(0.5), jb.Gaussian(), x).theta)
    ['mu', 'sigma']
    """

    target = Target.DENSITY
    suffixes = ("",)

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(integrals.log_density(self.normals(theta)[0], points))

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        points, weights = integrals.quadrature(*self.normals(theta))
        return (weights * fn(self.evaluate(theta, points))).sum()

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        return jnp.exp(integrals.log_power_integral(self.normals(theta)[0], exponent))

    def move(self, theta: Theta, step: Array) -> Theta:
        return self.start([_moved(self.normals(theta)[0], step)])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class GaussianDifference(_Normals):
    """The difference of two normal densities, the first for x and the second for y.

    θ holds the scalars `mu1`, `mu2`, `sigma1` and `sigma2`, or in d > 1 dimensions `mu1` and
    `mu2` (d,) with `cov1` and `cov2` (d, d).

    >>> truth = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> print(f"{jb.GaussianDifference().l1(truth):.4f}")
    0.7658
    """

    target = Target.DIFFERENCE
    suffixes = ("1", "2")

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        first, second = (exp(integrals.log_density(n, points)) for n in self.normals(theta))
        return Signed(first - second)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        # No one grid suits two widths: take the wide normal alone on its own grid, and what
        # the narrow one changes on the narrow one's.
        first, second = self.normals(theta)
        first_is_wide = first.log_volume > second.log_volume
        wide, narrow = jax.tree.map(
            lambda a, b: jnp.where(first_is_wide, a, b), (first, second), (second, first)
        )

        def wide_alone(points: Array) -> Array:
            density = exp(integrals.log_density(wide, points))
            return fn(Signed(jnp.where(first_is_wide, density, -density)))

        points, weights = integrals.quadrature(wide)
        total = (weights * wide_alone(points)).sum()
        points, weights = integrals.quadrature(narrow)
        return total + (weights * (fn(self.evaluate(theta, points)) - wide_alone(points))).sum()

    def power_integral(self, theta: Theta, exponent: int) -> Array:
        first, second = self.normals(theta)
        gap = self._gap(theta)
        shift, stretch = self._squared_separation(theta)
        near = shift / 2**2 + stretch / 0.75**2 < 1
        # Both are computed: a `cond` takes three times as long to differentiate.
        mean, excess = (jnp.where(near, part, 0) for part in (gap.mean, gap.excess))
        return jnp.where(
            near,
            integrals.near_power_integral(first, mean, excess, exponent),
            integrals.far_power_integral(first, second, gap, exponent),
        )

    def l1(self, theta: Theta) -> Array:
        return integrals.l1_between(self._gap(theta))

    def move(self, theta: Theta, step: Array) -> Theta:
        # Half the step moves both normals. The other half turns and stretches the gap between
        # them, in polar form: the valley along which they merge is then straight.
        first, second = self.normals(theta)
        common, relative = jnp.split(step, 2)
        gap = (_step_between(first, second) - _step_between(second, first)) / 2
        length = jnp.sqrt((gap * gap).sum() + jnp.finfo(gap.dtype).tiny)
        radial = (relative * gap).sum() / length
        shrink = jax.lax.rsqrt(1 + length * length)
        sideways = shrink * (length * relative - radial * gap)
        change = sideways + jnp.expm1(shrink * radial) * (gap + sideways)
        return self.start([_moved(first, common - change / 2), _moved(second, common + change / 2)])

    def vanishes(self, theta: Theta) -> Array:
        shift, stretch = self._squared_separation(theta)
        return shift + stretch < (100 * jnp.finfo(shift.dtype).eps) ** 2

    def placement(self, theta: Theta) -> np.ndarray:
        return np.repeat([True, False], self.freedom(theta) // 2)

    def diagnose(self, theta: Theta, start: Theta, settled: Array) -> Array:
        limit = VANISHED_WIDTH**2 * sum(normal.covariance for normal in self.normals(start))
        total = sum(normal.covariance for normal in self.normals(theta))
        return first_of(
            (super().diagnose(theta, start, settled) == Status.COLLAPSED.value, Status.COLLAPSED),
            (~linalg.is_positive_definite(jnp.asarray(limit - total)), Status.DIVERGED),
            (sum(self._squared_separation(theta)) < RIDGE_SEPARATION**2, Status.RIDGE),
            otherwise=Status.CONVERGED,
        )

    def _gap(self, theta: Theta) -> integrals.Gap:
        first, second = self.normals(theta)
        whiten = linalg.invert_lower(first.factor)
        # Subtract the parameters before anything rounds them.
        if len(first.centre) == 1:
            change = (second.factor - first.factor) * whiten
            excess = change * (2 + change)
        else:
            change = jnp.asarray(theta["cov2"] - theta["cov1"])
            excess = matmul(whiten, (change + change.T) / 2, whiten.T)
        relative = second.seen_from(first)
        return integrals.Gap(relative.centre, excess, 2 * relative.log_volume)

    def _squared_separation(self, theta: Theta) -> tuple[Array, Array]:
        """The two parts of δ²: (Δμ / σ1)², and sinh² of log(σ2 / σ1), summed over the axes."""
        first, second = self.normals(theta)
        gap = self._gap(theta)
        stretch = matmul(linalg.invert_lower(second.factor), first.factor, gap.excess) / 2
        return jnp.square(gap.mean).sum(), jnp.square(stretch).sum()
