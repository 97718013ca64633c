"""Sums of Gaussian kernels. Fit them with a `penalty`: without one they follow the noise."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.linalg import column_sums, lifted, matmul, matvec
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Exponent, Positive, Signed, Values

KERNEL_NODES = 16_384  # The kernels of a difference share this many nodes.
FAR_GAP = 1e6  # Every kernel is 0 at this many standard deviations.


@dataclasses.dataclass(frozen=True, repr=False)
class _Kernels(Model):
    """The centres and the width are in the data's units, so the data keeps them."""

    centres: Any
    width: Any

    def __repr__(self) -> str:
        count = np.shape(self.centres)[-2:][0]  # a batch of fits has a leading axis
        return f"{type(self).__name__}({count} centres)"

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

    def kernels(self, points: Array) -> Array:
        """exp(−‖x − c‖² / 2σ²) for points (n, d). Shape (n, k)."""
        centres, width = self._geometry(points.dtype)
        gaps = (points.T[:, None] - centres.T[:, :, None]) * (1 / width)[:, None, None]
        return exp(-column_sums(jnp.square(jnp.clip(gaps, -FAR_GAP, FAR_GAP))) / 2).T

    def _geometry(self, dtype: DTypeLike) -> tuple[Array, Array]:
        centres = jnp.asarray(self.centres, dtype).reshape(len(self.centres), -1)
        return centres, jnp.broadcast_to(jnp.asarray(self.width, dtype), centres.shape[1:])


@pytree_dataclass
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
    ridge: Array | None = dataclasses.field(default=None, kw_only=True)  # `kernel_fit` chooses one.
    target = Target.RATIO
    has_scale = True

    @property
    def penalty(self) -> Callable[[Theta], Array] | None:
        """(ridge / 2) ‖weights‖², for the `penalty` of `fit`, `uncertainty` and the like."""
        return None if self.ridge is None else jax.tree_util.Partial(_ridge_on_weights, self.ridge)

    @property
    def signed(self) -> bool:
        return self.linear

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return linked(theta["offset"] + self.kernels(points) @ theta["weights"], self.linear)

    def structure(self, theta: Theta) -> Structure:
        coefficients = jnp.append(theta["offset"], theta["weights"])
        return Structure.linear(
            coefficients,
            lambda points: lifted(self.kernels(points).T)[: len(coefficients)],
            lambda index: linked(index, self.linear),
        )

    def start(self, bulks: Sequence[Affine]) -> Theta:
        dtype = bulks[0].centre.dtype
        return {"offset": jnp.zeros((), dtype), "weights": jnp.zeros(len(self.centres), dtype)}


def _ridge_on_weights(ridge: Array, theta: Theta) -> Array:
    return ridge / 2 * jnp.square(theta["weights"]).sum()


@pytree_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class KernelsOfDistances(Model):
    """A `KernelRatio` of rows that hold a 0 and their squared distances from the centres.

    One array of those serves every width. θ (1 + k,) multiplies the kernels less `shift`, of which
    the first is 1, and a step is in the columns of `basis`. With `centred`, the kernels' mean is
    taken from each of them, so that the weights sum to 0 in effect.
    """

    width: Array
    shift: Array
    basis: Array
    linear: bool = dataclasses.field(metadata={"static": True})
    centred: bool = dataclasses.field(metadata={"static": True})
    target = Target.RATIO

    def features(self, points: Array) -> Array:
        distances = points.T[: len(self.shift)]
        kernels = exp(distances * (-0.5 / self.width**2))
        if not self.centred:
            return kernels - self.shift[:, None]
        is_kernel = (jnp.arange(len(kernels)) > 0).astype(kernels.dtype)
        return is_kernel[:, None] * (kernels - (is_kernel / is_kernel.sum() @ kernels)[None])

    def natural(self, theta: Array) -> Theta:
        """θ as a `KernelRatio` has it."""
        if self.centred:
            return {"offset": 0 * theta[0], "weights": theta[1:] - theta[1:].mean()}
        return {"offset": theta[0] - theta @ self.shift, "weights": theta[1:]}

    def evaluate(self, theta: Array, points: Array) -> Values:
        return linked(theta @ self.features(points), self.linear)

    def structure(self, theta: Array) -> Structure:
        structure = Structure.linear(theta, self.features, lambda index: linked(index, self.linear))
        return structure._replace(change=lambda step: matvec(self.basis, step)[None])

    def move(self, theta: Array, step: Array) -> Array:
        return theta + matvec(self.basis, step)

    def start(self, bulks: Sequence[Affine]) -> Array:
        return jnp.zeros_like(self.shift)


def linked(index: Array, linear: bool) -> Values:
    return Signed(1 + index) if linear else Positive(index)


def squared_distances(columns: Array, centres: Array, scales: Array) -> Array:
    """The squared distances (s, k, n) from k centres to the rows of s samples.

    `columns` has shape (s, d, n). `centres` and the `scales` of the gaps from them are (k, d).

    Expanding the square would be quicker, but lose the digits of narrow kernels and far rows.
    """

    @jax.checkpoint
    def add(total: Array, axis: tuple[Array, Array, Array]) -> tuple[Array, None]:
        column, centre, scale = axis
        gaps = (column[:, None] - centre[None, :, None]) * scale[None, :, None]
        return total + jnp.square(jnp.clip(gaps, -FAR_GAP, FAR_GAP)), None

    count, d, n = columns.shape
    each = columns.swapaxes(0, 1), centres.T, scales.T
    return lax.scan(
        add, jnp.zeros((count, len(centres), n), columns.dtype), each, unroll=min(d, 4)
    )[0]


@pytree_dataclass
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
        structure = Structure.linear(self._heights(theta), lambda at: self.kernels(at).T, Signed)
        return structure._replace(change=lambda step: self._heights({"weights": step})[None])

    def start(self, bulks: Sequence[Affine]) -> Theta:
        # The start avoids zero, which is a stationary point of any score with α above 1.
        centres, _ = self._geometry(bulks[0].centre.dtype)
        p, q = (jax.nn.softmax(-jnp.square(b.standardise(centres)).sum(1) / 2) for b in bulks)
        return {"weights": p - q}

    def overlaps(self, dtype: DTypeLike) -> Array:
        """The integral of each product of two kernels, over that of one's square. Shape (k, k)."""
        return dataclasses.replace(self, width=self.width * 2**0.5).kernels(
            self._geometry(dtype)[0]
        )

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        if exponent != 2:
            return super().power_integral(theta, exponent)
        weights, heights = _centred(theta)[:, None], self._heights(theta)[None]
        d = self._geometry(weights.dtype)[0].shape[1]
        return matmul(heights, self.overlaps(weights.dtype), weights)[0, 0] * 2 ** (-d / 2)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """∫ fn(g) dx by importance sampling, with a fixed Latin hypercube for each kernel."""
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
    count = -(-KERNEL_NODES // groups)
    quantiles = np.vectorize(statistics.NormalDist().inv_cdf)((np.arange(count) + 0.5) / count)
    quantiles /= quantiles.std()
    return np.random.default_rng(0).permuted(np.tile(quantiles[:, None], (groups, 1, d)), axis=1)
