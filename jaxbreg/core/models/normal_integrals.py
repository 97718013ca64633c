"""Integrals of normal densities and of the difference of two. docs/maths.md derives them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxbreg.core import linalg
from jaxbreg.core.frame import Frame
from jaxbreg.core.linalg import matmul, matvec

LOG_2PI = math.log(2 * math.pi)


def log_density(normal: Frame, points: Array) -> Array:
    z = normal.standardise(points)
    return -(z * z).sum(1) / 2 - (normal.log_volume + z.shape[1] * LOG_2PI / 2)


def log_power_integral(normal: Frame, exponent: Any) -> Array:
    """log ∫ φ^exponent dx."""
    d, k = len(normal.centre), jnp.asarray(exponent, normal.centre.dtype)
    return (1 - k) * (normal.log_volume + d * LOG_2PI / 2) - d * jnp.log(k) / 2


class Gap(NamedTuple):
    """A second normal, N(mean, I + excess), in the coordinates that make the first standard."""

    mean: Array
    excess: Array
    log_det: Array  # of I + excess


def _log_overlap(gap: Gap, k: int, t: Array) -> tuple[Array, Array]:
    """log(∫ φ1^(k−t) φ2^t / ∫ φ1^k) for real or complex t, and the inverse matrix it needs."""
    share = 1 - t / k
    inverse, log_det = linalg.invert_identity_plus(share * gap.excess)
    distance = (gap.mean * matvec(inverse, gap.mean)).sum()
    return ((1 - t) * gap.log_det - log_det - share * t * distance) / 2, inverse


def far_power_integral(first: Frame, second: Frame, gap: Gap, k: int) -> Array:
    """∫ (φ1 − φ2)^k dx for even k, by the binomial theorem. It cancels for close normals."""
    dtype = gap.mean.dtype
    signs = jnp.asarray([(-1) ** j * float(math.comb(k, j)) for j in range(1, k)], dtype)
    mixed, _ = jax.vmap(lambda t: _log_overlap(gap, k, t))(jnp.arange(1, k, dtype=dtype))
    log_first, log_second = log_power_integral(first, k), log_power_integral(second, k)
    return jnp.exp(log_first) + jnp.exp(log_second) + (signs * jnp.exp(log_first + mixed)).sum()


def near_power_integral(first: Frame, mean: Array, excess: Array, k: int) -> Array:
    """∫ (φ1 − φ2)^k dx for even k and close normals, as a sum of positive terms."""
    relative = _near_on_a_line if len(mean) == 1 else _near_by_series
    return jnp.exp(log_power_integral(first, k)) * relative(mean, excess, k)


def _near_on_a_line(mean: Array, excess: Array, k: int) -> Array:
    """The integral over ∫ φ1^k, by the trapezoid rule, which is exact to rounding here."""
    m, e, spacing = mean[0], excess[0, 0], 0.45
    reach = math.ceil((10 + 2 * k**0.5) / spacing)
    width = lax.stop_gradient((1 + e) ** 0.25)
    z = lax.stop_gradient(m) / 2 + width * spacing / k**0.5 * jnp.arange(
        -reach, reach, dtype=m.dtype
    )
    shrink = linalg.reciprocal(1 + e) / 2
    log_ratio = (e * shrink * z + 2 * m * shrink) * z - (m * m * shrink + linalg.log1p(e) / 2)
    limit = 0.8 * math.log(jnp.finfo(m.dtype).max)
    terms = (jnp.exp(-z * z / 2) * jnp.expm1(jnp.where(log_ratio < limit, log_ratio, limit))) ** k
    return terms.sum() * (width * spacing / math.sqrt(2 * math.pi))


def _near_by_series(mean: Array, excess: Array, k: int) -> Array:
    """The same in any dimension, in far more operations.

    The binomial sum is the k-th finite difference of F(t) = ∫ φ1^(k−t) φ2^t, and so equals the
    mean of F's k-th derivative over a sum of k uniform variables.
    """
    gap = Gap(mean, excess, linalg.invert_identity_plus(excess)[1])

    def derivative(t: Array) -> Array:
        log_value, inverse = _log_overlap(gap, k, t)
        growth = matmul(inverse, excess) / k
        # The Taylor series of −share·t/2.
        factor: list[Any] = [t * (t - k) / (2 * k), t / k - 0.5, 1 / (2 * k)]
        forms = [(mean * matvec(inverse, mean)).sum()]
        log_series: list[Array] = []
        series: list[Any] = [1.0]
        power = growth
        for order in range(1, k + 1):
            forms.append((mean * matvec(matmul(power, inverse), mean)).sum())
            from_mean = sum(a * b for a, b in zip(factor, forms[::-1], strict=False))
            log_series.append(jnp.trace(power) / 2 + order * from_mean)
            if order == 1:
                log_series[0] -= gap.log_det / 2
            # The Taylor series of exp(h) from that of h′.
            series.append(sum(a * b for a, b in zip(log_series, series[::-1], strict=True)) / order)
            power = matmul(power, growth)
        return jnp.exp(log_value) * series[k]

    nodes, weights = (jnp.asarray(part, mean.dtype) for part in _uniform_sum_rule(k))
    return float(math.factorial(k)) * (weights * jax.vmap(derivative)(nodes)).sum()


@functools.cache
def _uniform_sum_rule(k: int, size: int = 16) -> tuple[np.ndarray, np.ndarray]:
    """The Gauss rule for the sum of k uniform variables on [0, 1]."""
    unit_nodes, unit_weights = np.polynomial.legendre.leggauss(size)
    nodes, weights = unit_nodes, unit_weights / 2
    for terms in range(2, k + 1):
        sums = np.add.outer(nodes, unit_nodes).reshape(-1, 1)
        root = np.sqrt(np.outer(weights, unit_weights / 2)).reshape(-1, 1)
        # Compress the product rule back to `size` nodes (Golub and Welsch).
        basis, _ = np.linalg.qr(
            root * np.polynomial.legendre.legvander(sums[:, 0] / terms, size - 1)
        )
        nodes, vectors = np.linalg.eigh(basis.T @ (sums * basis))
        weights = vectors[0] ** 2
    return (nodes + k) / 2, weights


def l1_between(gap: Gap) -> Array:
    """∫ |φ1 − φ2| dx."""
    return _l1_by_crossings(gap) if len(gap.mean) == 1 else _l1_by_inversion(gap)


def _l1_by_crossings(gap: Gap) -> Array:
    shift, excess = gap.mean[0], gap.excess[0, 0]
    equal = (shift == 0) & (excess * gap.log_det <= 0)
    shift, ratio = jnp.where(equal, 1, shift), jnp.exp(gap.log_det / 2)
    root = ratio * jnp.sqrt(shift * shift + jnp.maximum(excess * gap.log_det, 0))
    pivot = -(shift + jnp.where(shift < 0, -root, root))
    # Equal widths send one crossing to infinity, where both distribution functions agree.
    remote = jnp.abs(pivot) > (jnp.abs(shift) + 40 * (1 + ratio)) * jnp.abs(excess)
    crossings = jnp.stack(
        [
            pivot / jnp.where(remote, 1, excess),
            -(shift * shift + ratio * ratio * gap.log_det) / pivot,
        ]
    )
    surplus = ndtr(crossings) - ndtr((crossings - shift) / ratio)
    return jnp.where(equal, 0, 2 * jnp.abs(jnp.where(remote, 0, surplus[0]) - surplus[1]))


def _l1_by_inversion(gap: Gap) -> Array:
    """(4/π) ∫ (1 − Re F(t)) / cosh(u) du over u > 0, with t = (1 + i sinh u) / 2 and k = 1."""
    real, spacing = gap.mean.dtype, 1 / 64
    u = (np.arange(24 * 64) + 0.5) * spacing
    t = jnp.asarray((1 + 1j * np.sinh(u)) / 2, np.result_type(real, np.complex64))
    complex_gap = Gap(*(part.astype(t.dtype) for part in gap))
    log_overlap, _ = jax.vmap(lambda t: _log_overlap(complex_gap, 1, t))(t)
    # Where F oscillates too fast for the nodes its contributions cancel, so fade it out.
    turn = lax.stop_gradient(jnp.abs(jnp.asarray(jnp.gradient(log_overlap.imag))))
    overlap = jnp.exp(jnp.where(turn < 2, log_overlap.real - turn**6, -jnp.inf))
    overlap *= jnp.cos(log_overlap.imag)
    weights = jnp.asarray(4 / np.pi * spacing / np.cosh(u), real)
    return jnp.maximum((weights * (1 - overlap)).sum(), 0)


def quadrature(normal: Frame) -> tuple[Array, Array]:
    """Points (m, d) and weights (m,) that integrate over the region where `normal` has mass."""
    d, dtype = len(normal.centre), normal.centre.dtype
    if d > len(_GRIDS):
        raise ValueError(
            f"This score has no closed form on normal densities, and quadrature stops at "
            f"{len(_GRIDS)} dimensions; the data has {d}. Use DensityPower, or a ratio model."
        )
    spacing, radius = _GRIDS[d - 1]
    axis = np.arange(spacing / 2 - radius, radius, spacing)
    grid = np.stack(np.meshgrid(*d * [axis]), -1).reshape(-1, d)
    z = jnp.asarray(grid[np.linalg.norm(grid, axis=1) < radius], dtype)
    return normal.place(z), jnp.full(len(z), spacing**d, dtype) * jnp.exp(normal.log_volume)


# Spacing and radius, in standard deviations, for 1, 2 and 3 dimensions.
_GRIDS = [(0.125, 9.0), (0.25, 8.0), (0.4, 6.8)]
