"""Sums of Gaussian kernels. Fit them with a `penalty`: without one they follow the noise."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.compiling import barrier, is_traced
from jaxbreg.core.linalg import column_sums, lifted_rows, matmul
from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.special import exp
from jaxbreg.core.standardise import Frame
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Signed, Values

NODES = 16_384


@dataclasses.dataclass(frozen=True, repr=False)
class _Kernels(Model):
    """The centres and the width are in the data's units, so the data keeps them."""

    centres: Any
    width: Any

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.centres)} centres)"

    def for_points(self, shape: tuple[int, ...]) -> Self:
        centres, width, d = jnp.asarray(self.centres), jnp.asarray(self.width), math.prod(shape)
        if not centres.ndim or not centres.size or centres.size != d * len(centres):
            raise ValueError(
                f"centres must have shape (k, {d}) like the data, not {centres.shape}."
            )
        traced = is_traced(width)
        if width.shape not in ((), (d,)) or not (traced or np.all(np.asarray(width) > 0)):
            raise ValueError(f"width must be one positive number, or {d}; got {self.width}.")
        return dataclasses.replace(self, centres=centres.reshape(-1, d), width=width)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return Frame.identity(bulks[0].centre)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta

    def kernels(self, points: Array) -> Array:
        """exp(−‖x − c‖² / 2σ²) for points (n, d). Shape (n, k)."""
        centres, width = self._geometry(points.dtype)
        gaps = (points.T[:, None] - centres.T[:, :, None]) * (1 / width)[:, None, None]
        return exp(-column_sums(jnp.square(jnp.clip(gaps, -40, 40))) / 2).T

    def _geometry(self, dtype: Any) -> tuple[Array, Array]:
        centres = jnp.asarray(self.centres, dtype).reshape(len(self.centres), -1)
        return centres, jnp.broadcast_to(jnp.asarray(self.width, dtype), centres.shape[1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KernelRatio(_Kernels):
    """r(x) = exp(h(x)), or 1 + h(x) if `linear`, where h = offset + Σ weights · kernels.

    With a ridge it gives kernel logistic regression under `Logistic()`, log-linear KLIEP under
    `KullbackLeibler()` and, if linear, uLSIF under `DensityPower(1)`.

    Args:
        centres: shape (k,) or (k, d).
        width: the kernels' standard deviation, a scalar or (d,).

    >>> model = jb.KernelRatio(np.linspace(-2, 3, 6), width=1.5)
    >>> print(f"{jb.fit(jb.Logistic(), model, x, y, penalty=1e-3).l1:.1f}")
    0.8
    """

    linear: bool = dataclasses.field(default=False, metadata={"static": True})
    target = Target.RATIO
    has_scale = True

    @property
    def signed(self) -> bool:
        return self.linear

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self._link(theta["offset"] + self.kernels(points) @ theta["weights"])

    def structure(self, theta: Theta) -> Structure:
        coefficients = jnp.append(theta["offset"], theta["weights"])

        def design(points: Array) -> tuple[Array, list[Array]]:
            kernels = barrier(self.kernels(barrier(points.T).T).T)
            features = barrier(lifted_rows(kernels, np.arange(len(coefficients))))
            return (coefficients @ features)[None], [features]

        return Structure(design, lambda indices: self._link(indices[0]))

    def _link(self, index: Array) -> Values:
        return Signed(1 + index) if self.linear else Positive(index)

    def start(self, bulks: Sequence[Frame]) -> Theta:
        dtype = bulks[0].centre.dtype
        return {"offset": jnp.zeros((), dtype), "weights": jnp.zeros(len(self.centres), dtype)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KernelDifference(_Kernels):
    """f(x) = Σ (weights − their mean) · N(x; centres, width²), which integrates to zero.

    With a ridge under `DensityPower(1)` it is the least-squares density difference. Its L1 is NaN
    beyond two columns, where ∫|f| is mostly error. The arguments are as for `KernelRatio`.

    >>> model = jb.KernelDifference(np.linspace(-2, 3, 6), width=1.0)
    >>> print(f"{jb.fit(jb.DensityPower(1), model, x, y, penalty=1e-3).l1:.1f}")
    0.8
    """

    target = Target.DIFFERENCE
    has_scale = True

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        return Signed(self.kernels(points) @ self._heights(theta))

    def structure(self, theta: Theta) -> Structure:
        def design(points: Array) -> tuple[Array, list[Array]]:
            features = barrier(self.kernels(barrier(points.T).T).T)
            return (self._heights(theta) @ features)[None], [features]

        return Structure(
            design,
            lambda indices: Signed(indices[0]),
            lambda step: self._heights({"weights": step})[None],
        )

    def start(self, bulks: Sequence[Frame]) -> Theta:
        # Not zero, which is a stationary point of any score with α above 1.
        centres, _ = self._geometry(bulks[0].centre.dtype)
        p, q = (jax.nn.softmax(-jnp.square(b.standardise(centres)).sum(1) / 2) for b in bulks)
        return {"weights": p - q}

    def overlaps(self, dtype: Any) -> Array:
        """The integral of each product of two kernels, over that of one's square. Shape (k, k)."""
        return dataclasses.replace(self, width=self.width * 2**0.5).kernels(
            self._geometry(dtype)[0]
        )

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        if exponent != 2:
            return super().power_integral(theta, exponent)
        weights, heights = _centred(theta)[:, None], self._heights(theta)[None]
        d = self._geometry(weights.dtype)[0].shape[1]
        return matmul(heights, self.overlaps(weights.dtype), weights)[0, 0] * 2 ** (-d / 2)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """By importance sampling from the kernels, with a fixed Latin hypercube for each."""
        centres, width = self._geometry(theta["weights"].dtype)
        nodes = jnp.asarray(_normal_nodes(*centres.shape), centres.dtype)
        points = (centres[:, None] + nodes * width[None, None]).reshape(-1, len(width))
        kernels = self.kernels(points)
        values = fn(Signed(kernels @ self._heights(theta)))
        return (values / kernels.mean(1)).mean() * _volume(width)

    def l1(self, theta: Theta) -> Array:
        few = self._geometry(theta["weights"].dtype)[0].shape[1] <= 2
        return super().l1(theta) if few else theta["weights"][0] * jnp.nan

    def _heights(self, theta: Theta) -> Array:
        return _centred(theta) / _volume(self._geometry(theta["weights"].dtype)[1])


def _centred(theta: Theta) -> Array:
    return theta["weights"] - theta["weights"].mean()


def _volume(width: Array) -> Array:
    return jnp.prod(width * (2 * math.pi) ** 0.5)


def _normal_nodes(groups: int, d: int) -> np.ndarray:
    count = -(-NODES // groups)
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf)((np.arange(count) + 0.5) / count)
    quantiles /= quantiles.std()
    return np.random.default_rng(0).permuted(np.tile(quantiles[:, None], (groups, 1, d)), axis=1)
