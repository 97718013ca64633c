"""Smoothing kernels, and their sums over weighted points.

Minimising the Tsallis score with the penalty λ ∫ (f^(k))² gives a kernel density estimate whose
kernel has the Fourier transform 1 / (1 + λ ω^2k): Laplace's for k = 1, and Silverman's for k = 2.

A kernel is reflected at each bound, so that it keeps its mass and has no dip there. Between two
bounds its images repeat, with a period of twice the interval.
"""

import cmath
import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.special import exp
from jaxbreg.core.outlyingness import FAR
from jaxbreg.estimators.density.bounds import FLAT_PERIOD, AnyArray, Reflection

REACH_DECAY = math.log(1e9)  # Beyond its reach, a kernel's logarithm has fallen by this much.
UNROLLED_COLUMNS = 32  # XLA fuses this many written-out columns. More compile slowly, so they loop.
COLUMNS_A_STEP = 8  # Each step of that loop rewrites every pair, so it takes several columns.


class Height(NamedTuple):
    """A kernel's value as factor · exp(−decay), whose parts stay finite where it underflows."""

    decay: AnyArray | float
    factor: AnyArray | float

    def times(self, other: "Height") -> "Height":
        return Height(self.decay + other.decay, self.factor * other.factor)

    def plus(self, other: "Height") -> "Height":
        # Unlike `minimum`, one choice for both parts has the right derivative at a tie.
        first = self.decay <= other.decay
        near = [jnp.where(first, a, b) for a, b in zip(self, other, strict=True)]
        far = [jnp.where(first, b, a) for a, b in zip(self, other, strict=True)]
        return Height(near[0], near[1] + far[1] * exp(near[0] - far[0]))


@dataclasses.dataclass(frozen=True)
class GaussianKernel:
    variance: float = 1

    order, rule = 2, 0.85

    @property
    def reach(self) -> float:
        return math.sqrt(2 * self.variance * REACH_DECAY)

    @property
    def convolved(self) -> "GaussianKernel":
        return GaussianKernel(2 * self.variance)

    def transform(self, frequencies: np.ndarray) -> np.ndarray:
        return np.exp(-self.variance / 2 * frequencies**2)

    def height(self, u: AnyArray) -> Height:
        return Height(u * u / (2 * self.variance), (2 * math.pi * self.variance) ** -0.5)

    def periodic(self, u: Array, period: Array, periods_summed: int) -> Height:
        """The sum over u + k · period for all whole k, with u from 0 to half the period."""
        # A shorter period would give the same flat sum from more terms.
        stretch = jnp.maximum(FLAT_PERIOD / period, 1)
        u, period = u * stretch, period * stretch
        shifts = (k * period for k in range(-periods_summed, periods_summed) if k)
        images = sum(exp(-shift * (shift / 2 + u) / self.variance) for shift in shifts)
        return self.height(u).times(Height(0, stretch * (1 + images)))


@dataclasses.dataclass(frozen=True)
class ExponentialKernel:
    """The real part of (constant + slope · |u|) exp(−rate · |u|).

    `transform` and `convolved` are for the kernels of a penalty, which have no slope.
    """

    order: int
    rule: float
    rate: complex
    constant: complex
    slope: complex = 0

    @property
    def reach(self) -> float:
        return REACH_DECAY / self.rate.real

    @property
    def convolved(self) -> "ExponentialKernel":
        part = self.constant / self.order
        return dataclasses.replace(self, constant=self.constant - part, slope=part * self.rate)

    def transform(self, frequencies: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.square(frequencies) ** (self.order // 2))

    def height(self, u: AnyArray) -> Height:
        return self._tail(u.__array_namespace__().abs(u), self.constant, self.slope)

    def periodic(self, u: Array, period: Array, periods_summed: int) -> Height:
        """The images on each side form a geometric series, which is summed in closed form."""
        period_rate = self.rate * jnp.minimum(period, FAR)  # The images are then out of reach.
        series = -1 / jnp.expm1(-period_rate)
        constant = series * (self.constant + self.slope * period_rate / self.rate * (series - 1))
        near, far = (self._tail(side, constant, series * self.slope) for side in (u, period - u))
        return near.plus(far)

    def _tail(self, u: AnyArray, constant: Array | complex, slope: Array | complex) -> Height:
        def wave(scale: Array | complex) -> AnyArray | float:
            if not self.rate.imag:
                return scale.real
            phase = jnp.angle(scale) if isinstance(scale, Array) else cmath.phase(scale)
            return abs(scale) * u.__array_namespace__().cos(self.rate.imag * u - phase)

        return Height(self.rate.real * u, wave(constant) + (u * wave(slope) if self.slope else 0))


#: A kernel in one column. The kernel in several columns is the product of these. Its `order` is
#: that of its first moment that is not zero, and its `reach` is in bandwidths. Its `rule` of thumb
#: is a multiple of the Gaussian's best width for normal data. `transform` is Fourier's, and the
#: kernel `convolved` with itself integrates an estimate's square.
Kernel: TypeAlias = GaussianKernel | ExponentialKernel

EIGHTH_TURN = cmath.exp(1j * math.pi / 4)
KERNELS: dict[str, Kernel] = {
    "gaussian": GaussianKernel(),
    "laplace": ExponentialKernel(order=2, rule=0.63, rate=1, constant=1 / 2),
    "second_derivative": ExponentialKernel(4, 0.53, EIGHTH_TURN, EIGHTH_TURN / 2),
}


def kernel_sum(
    kernel: Kernel,
    rows: Array,
    weights: Array,
    at: Array,
    offsets: Array,
    reflection: Reflection,
    decay: Array | None = None,
) -> Height:
    """Σ weights · kernel(at − rows), for rows (n, d) and `at` (m, d) in bandwidths.

    The weights have shape (1, n) or (m, n), and n is even. The `offsets` are from `relative_to`.
    The sum is expressed with the scalar `decay`, or else with the nearest row's, which takes a
    second pass but cannot underflow.
    """
    parts, pairs = (rows.T, at.T, offsets.T, reflection.periods), Height(0, 1)
    for sides in sorted(set(reflection.sides)):
        alike = np.flatnonzero(np.equal(reflection.sides, sides))
        columns = parts if len(alike) == at.shape[1] else [part[alike] for part in parts]
        pairs = pairs.times(_product(kernel, sides, reflection.periods_summed, columns))
    decays = jnp.where(weights > 0, pairs.decay, jnp.finfo(at.dtype).max / 4)
    if decay is None:
        decay = lax.stop_gradient(decays.min(1))
    terms = exp(decay.reshape(-1, 1) - decays) * pairs.factor * weights
    # If the terms kept the decays' shape, XLA would overwrite those in a loop it cannot vectorise.
    halves = terms.reshape(2 * len(at), -1) @ jnp.ones_like(rows[::2, 0])
    return Height(decay, halves.reshape(-1, 2).sum(1))


def _product(
    kernel: Kernel, sides: int, periods_summed: int, columns: Sequence[AnyArray]
) -> Height:
    """The kernel at every pair of a point and a row, in columns that each have `sides` bounds."""

    def in_column(rows: Array, at: Array, offsets: Array, period: Array) -> Height:
        if not sides:
            return kernel.height(at[:, None] - rows[None])
        images = at, at - 2 * offsets
        if sides == 1:
            return Height.plus(*(kernel.height(image[:, None] - rows[None]) for image in images))
        gaps = (_circular_distances(image, rows, period) for image in images)
        return Height.plus(*(kernel.periodic(u, period, periods_summed) for u in gaps))

    if len(columns[0]) * 4**sides <= UNROLLED_COLUMNS:  # Each bound makes a column's code longer.
        product = Height(0, 1)
        for column in zip(*columns, strict=True):
            product = product.times(in_column(*column))
        return product

    @jax.checkpoint  # Otherwise a gradient would keep every pair for every column.
    def times(product: Height, column: Sequence[Array]) -> tuple[Height, None]:
        """A product of many factors could overflow, so its powers of two go into the decay."""
        factor, power = jnp.frexp(product.factor)
        decay = product.decay - power.astype(factor.dtype) * math.log(2)
        return Height(decay, factor).times(in_column(*column)), None

    shapes, dtype = jax.eval_shape(in_column, *(part[0] for part in columns)), columns[1].dtype
    start = Height(jnp.zeros(shapes.decay.shape, dtype), jnp.ones(shapes.factor.shape, dtype))
    return lax.scan(times, start, columns, unroll=1 if sides else COLUMNS_A_STEP)[0]


def _circular_distances(at: Array, rows: Array, period: Array) -> Array:
    """The distances (m, n) on a circle of this length, in range even if few digits are left."""
    at, rows = (
        jnp.clip(places - period * jnp.round(places / period), -period / 2, period / 2)
        for places in (at, rows)
    )
    gaps = abs(at[:, None] - rows[None])
    return jnp.minimum(gaps, period - gaps)
