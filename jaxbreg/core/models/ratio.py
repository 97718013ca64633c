"""Models whose integrals are sums over rows: the exp-quadratic ratio, and a linear model."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models import quadratic
from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.numerics.linalg import column_sums, matmul, matvec, transform_columns
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Signed, Values


@dataclasses.dataclass(frozen=True)
class ExpQuadraticRatio(Model):
    """r(x) = exp(t0 + t1·x + xᵀ t2 x), which covers the ratio of any two normals.

    θ holds the scalars `t0`, `t1` and `t2`, or in d > 1 dimensions `t1` (d,) and `t2` (d, d).

    >>> sorted(jb.fit(jb.DensityPower(0.1), jb.ExpQuadraticRatio(), x, y).theta)
    ['t0', 't1', 't2']
    """

    target = Target.RATIO
    has_scale = True
    has_fixed_start = True

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        t0, t1, t2 = _unpack(theta)
        return Positive(
            t0 + column_sums((t1[:, None] + transform_columns(t2, points.T)) * points.T)
        )

    def structure(self, theta: Theta) -> Structure:
        def design(points: Array) -> tuple[Array, list[Array]]:
            return self.evaluate(theta, points).log[None], [quadratic.features(points.T)]

        return Structure(design, lambda indices: Positive(indices[0]))

    def start(self, bulks: Sequence[Affine]) -> Theta:
        # r = 1 is the one start that no outlier can overflow.
        centre, factor = jax.tree.map(jnp.zeros_like, bulks[0])
        return _pack(centre[0], centre, factor)

    def transform(self, theta: Theta, frame: Affine) -> Theta:
        _, t1, t2 = _unpack(theta)
        origin, factor = frame.inverse()
        return _pack(
            self.evaluate(theta, origin[None]).log[0],
            matvec(factor.T, t1 + matvec(t2 + t2.T, origin)),
            matmul(factor.T, t2, factor),
        )

    def parameter_count(self, theta: Theta) -> int:
        d = theta["t1"].size
        return (d + 1) * (d + 2) // 2

    def move(self, theta: Theta, step: Array) -> Theta:
        t0, t1, t2 = _unpack(theta)
        d = len(t1)
        t2 += quadratic.symmetric(step[1 + d :], d, 0.5)
        return _pack(t0 + step[0], t1 + step[1 : 1 + d], t2)


def _unpack(theta: Theta) -> tuple[Array, Array, Array]:
    return jnp.asarray(theta["t0"]), jnp.atleast_1d(theta["t1"]), jnp.atleast_2d(theta["t2"])


def _pack(t0: Array, t1: Array, t2: Array) -> Theta:
    return {"t0": t0, "t1": t1.squeeze(), "t2": t2.squeeze()}


#: `Positive` if the index is log g, and `Signed` if it is g.
InverseLink = type[Positive] | type[Signed]


@dataclasses.dataclass(frozen=True)
class LinearModel(Model):
    """g = link(θ · point), with θ of shape (k,). As for a ratio, both integrals are sums."""

    link: InverseLink
    target = Target.RATIO

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.link(points @ theta)

    def structure(self, theta: Theta) -> Structure:
        return Structure.linear(theta, jnp.transpose, self.link)

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return jnp.zeros_like(bulks[0].centre)
