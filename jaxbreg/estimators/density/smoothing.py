"""Smoothing kernels, and their sums over weighted points.

Minimising the Tsallis score with the penalty λ ∫ (f^(k))² gives a kernel density estimate whose
kernel has the Fourier transform 1 / (1 + λ ω^2k): Laplace's for k = 1, and Silverman's for k = 2.

Between bounds a kernel is reflected at each, so that it keeps its mass and has no dip. With two
bounds the images repeat, with a period of twice the interval.
"""

import cmath
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.numerics.special import exp

#: A Gaussian is below 1e-12 of its peak beyond the first, and as flat with a period of the second.
GAUSSIAN_END, FLAT_PERIOD = 7.5, 0.8
#: Up to so many columns of one image are written out in the program. More are a loop.
UNROLLED_COLUMNS, COLUMNS_A_STEP = 32, 8


class Term(NamedTuple):
    """factor · exp(−decay), which stays finite where the product would underflow."""

    decay: Any
    factor: Any

    def times(self, other: "Term") -> "Term":
        return Term(self.decay + other.decay, self.factor * other.factor)

    def plus(self, other: "Term") -> "Term":
        # Unlike `minimum`, one choice for all parts has the right derivative at a tie.
        first = self.decay <= other.decay
        near = Term(*(jnp.where(first, a, b) for a, b in zip(self, other, strict=True)))
        far = Term(*(jnp.where(first, b, a) for a, b in zip(self, other, strict=True)))
        return Term(near.decay, near.factor + far.factor * exp(near.decay - far.decay))


class Profile:
    """A kernel in one column. In several, they are multiplied."""

    def term(self, u: Any) -> Term:
        """For NumPy or JAX arrays."""
        raise NotImplementedError

    def periodic(self, u: Array, period: Array, laps: int) -> Term:
        """The sum over u + k · period for all whole k, with u from 0 to half the period."""
        raise NotImplementedError

    def __call__(self, gaps: Sequence[np.ndarray]) -> Any:
        return math.prod(factor * np.exp(-decay) for decay, factor in map(self.term, gaps))


@dataclasses.dataclass(frozen=True)
class GaussianKernel(Profile):
    variance: float

    def term(self, u: Any) -> Term:
        return Term(u * u / (2 * self.variance), (2 * math.pi * self.variance) ** -0.5)

    def periodic(self, u: Array, period: Array, laps: int) -> Term:
        # A shorter period is as flat, and would need more laps.
        stretch = jnp.maximum(FLAT_PERIOD / period, 1)
        u, period = u * stretch, period * stretch
        shifts = (lap * period for lap in range(-laps, laps) if lap)
        images = sum(exp(-shift * (shift / 2 + u) / self.variance) for shift in shifts)
        return self.term(u).times(Term(0, stretch * (1 + images)))


@dataclasses.dataclass(frozen=True)
class Exponential(Profile):
    """The real part of (constant + slope · |u|) exp(−rate · |u|)."""

    rate: complex
    constant: complex
    slope: complex = 0

    def term(self, u: Any) -> Term:
        return self._tail(abs(u), self.constant, self.slope)

    def periodic(self, u: Array, period: Array, laps: int) -> Term:
        """The images on each side are a geometric series."""
        period_rate = self.rate * jnp.minimum(period, 1000)
        series = -1 / jnp.expm1(-period_rate)
        constant = series * (self.constant + self.slope * period_rate / self.rate * (series - 1))
        near, far = (self._tail(side, constant, series * self.slope) for side in (u, period - u))
        return near.plus(far)

    def _tail(self, u: Any, constant: Any, slope: Any) -> Term:
        def wave(scale: Any) -> Any:
            if not self.rate.imag:
                return scale
            phase = jnp.angle(scale) if isinstance(scale, Array) else cmath.phase(scale)
            return abs(scale) * u.__array_namespace__().cos(self.rate.imag * u - phase)

        return Term(self.rate.real * u, wave(constant) + (u * wave(slope) if self.slope else 0))


class Kernel(NamedTuple):
    profile: Profile
    convolved: Profile  # with itself, for the integral of an estimate's square
    order: int  # of its first moment that is not zero
    rule: float  # its rule of thumb, as a multiple of the Gaussian's best width for normal data
    reach: float  # where it has fallen below 1e-9 of its peak


EIGHTH_TURN = cmath.exp(1j * math.pi / 4)
KERNELS = {
    "gaussian": Kernel(GaussianKernel(1), GaussianKernel(2), 2, 0.85, 6.5),
    "laplace": Kernel(Exponential(1, 1 / 2), Exponential(1, 1 / 4, 1 / 4), 2, 0.63, 21),
    "second_derivative": Kernel(
        Exponential(EIGHTH_TURN, EIGHTH_TURN / 2),
        Exponential(EIGHTH_TURN, 3 * EIGHTH_TURN / 8, 1j / 8),
        *(4, 0.53, 30),
    ),
}


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Walls:
    """Where the bounds are, from the points at which kernels are summed, in bandwidths."""

    offsets: Any  # (m, d): each point less its nearer bound
    periods: Any  # (d,): twice the interval
    sides: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # each column's bounds
    laps: int = dataclasses.field(metadata={"static": True})


def laps_for(period: float) -> int:
    """How many periods of a Gaussian's images count, on each side."""
    return math.ceil(GAUSSIAN_END / max(period, FLAT_PERIOD))


def kernel_sum(
    profile: Profile,
    rows: Array,
    weights: Array,
    at: Array,
    walls: Walls | None,
    decay: Array | None = None,
) -> Term:
    """Σ weights · profile(at − rows), for rows (n, d) and `at` (m, d) in bandwidths.

    The weights have shape (1, n) or (m, n), and n is even. The sum is expressed with the scalar
    `decay`, or else with the nearest row's, which takes a second pass but cannot underflow.
    """
    sides = walls.sides if walls else (0,) * at.shape[1]
    parts = (rows.T, at.T, walls.offsets.T, walls.periods) if walls else (rows.T, at.T)
    pairs = Term(0, 1)
    for count in sorted(set(sides)):
        own = np.flatnonzero(np.equal(sides, count))
        columns = parts if len(own) == len(sides) else [part[own] for part in parts]
        pairs = pairs.times(_product(profile, count, walls.laps if walls else 0, columns))
    decays = jnp.where(weights > 0, pairs.decay, jnp.finfo(at.dtype).max / 4)
    if decay is None:
        decay = lax.stop_gradient(decays.min(1))
    terms = exp(decay.reshape(-1, 1) - decays) * pairs.factor * weights
    # In the decays' shape, XLA would write the terms over them, in a loop that it cannot vectorise.
    halves = terms.reshape(2 * len(at), -1) @ jnp.ones_like(rows[::2, 0])
    return Term(decay, halves.reshape(-1, 2).sum(1))


def _product(profile: Profile, sides: int, laps: int, columns: Sequence[Array]) -> Term:
    """For every pair of a point and a row, over columns with the same number of bounds."""

    def one(rows: Array, at: Array, offsets: Any = None, period: Any = None) -> Term:
        if not sides:
            return profile.term(at[:, None] - rows[None])
        images = at, at - 2 * offsets
        if sides == 1:
            return Term.plus(*(profile.term(image[:, None] - rows[None]) for image in images))
        gaps = (_around(image, rows, period) for image in images)
        return Term.plus(*(profile.periodic(u, period, laps) for u in gaps))

    if len(columns[0]) * 4**sides <= UNROLLED_COLUMNS:
        product = Term(0, 1)
        for column in zip(*columns, strict=True):
            product = product.times(one(*column))
        return product

    @jax.checkpoint  # or a gradient would keep every pair for every column
    def times(product: Term, column: Any) -> tuple[Term, None]:
        """A product of many factors could overflow, so its powers of two go into the decay."""
        factor, power = jnp.frexp(product.factor)
        decay = product.decay - power.astype(factor.dtype) * math.log(2)
        return Term(decay, factor).times(one(*column)), None

    shapes, dtype = jax.eval_shape(one, *(part[0] for part in columns)), columns[1].dtype
    start = Term(jnp.zeros(shapes.decay.shape, dtype), jnp.ones(shapes.factor.shape, dtype))
    return lax.scan(times, start, columns, unroll=1 if sides else COLUMNS_A_STEP)[0]


def _around(at: Array, rows: Array, period: Array) -> Array:
    """The distances (m, n) on a circle of this length, in range even if few digits are left."""
    at, rows = (
        jnp.clip(places - period * jnp.round(places / period), -period / 2, period / 2)
        for places in (at, rows)
    )
    gaps = abs(at[:, None] - rows[None])
    return jnp.minimum(gaps, period - gaps)
