"""Integrals of normal densities and of the difference of two. docs/maths.md derives them."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr

from jaxbreg.core.models import quadratic
from jaxbreg.core.models.quadrature import TURNS, Radii, directions, log_sphere_area
from jaxbreg.core.numerics import linalg, special
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.standardise import Affine
from jaxbreg.core.values import Exponent

LOG_2PI = math.log(2 * math.pi)
GRIDS = (0.125, 9.0), (0.25, 8.0), (0.4, 6.8)  # spacing and radius in 1, 2 and 3 dimensions
PAIR_NODES = 2**14  # on the spheres of each normal
_SPACING = 1 / 64
_NODES = (np.arange(24 * 64) + 0.5) * _SPACING  # of the Fourier inversion


def log_peak(normal: Affine) -> Array:
    return -(normal.log_volume + len(normal.centre) * LOG_2PI / 2)


def log_density(normal: Affine, points: Array) -> Array:
    z = normal.standardise(points).T
    return log_peak(normal) - linalg.column_sums(z * z) / 2


def log_power_integral(normal: Affine, exponent: Exponent) -> Array:
    """log ∫ φ^exponent dx."""
    d, k = len(normal.centre), jnp.asarray(exponent, normal.centre.dtype)
    return (1 - k) * (normal.log_volume + d * LOG_2PI / 2) - d * jnp.log(k) / 2


class Gap(NamedTuple):
    """A second normal, N(mean, I + excess), in the coordinates that make the first standard."""

    mean: Array
    excess: Array
    stretch: Array  # (I + excess)^(-1/2) excess / 2, up to a rotation
    log_det: Array  # of I + excess

    @property
    def squared_separation(self) -> Array:
        """δ²: (Δμ / σ1)², plus sinh² of log(σ2 / σ1), summed over the axes."""
        return jnp.square(self.mean).sum() + jnp.square(self.stretch).sum()


def power_integral(first: Affine, second: Affine, gap: Gap, k: int) -> Array:
    """∫ (φ1 − φ2)^k dx for even k."""
    if k == 2:
        return jnp.exp(log_power_integral(first, 2)) * _square_integral(gap)
    # Normals are near if their means are within about 2σ, and their widths within a factor of 2.
    near = jnp.square(gap.mean).sum() / 2**2 + jnp.square(gap.stretch).sum() / 0.75**2 < 1
    # Both are computed: a `cond` takes three times as long to differentiate.
    mean, excess = (jnp.where(near, part, 0) for part in (gap.mean, gap.excess))
    return jnp.where(
        near,
        _near_power_integral(first, mean, excess, k),
        _far_power_integral(first, second, gap, k),
    )


def _square_integral(gap: Gap) -> Array:
    """∫ (φ1 − φ2)² over ∫ φ1², as the sum of two positive terms."""
    inverse, log_mixed = linalg.invert_identity_plus(gap.excess / 2)
    _, log_unlike = linalg.invert_identity_plus(matmul(gap.stretch.T, gap.stretch))
    distance = (gap.mean * matvec(inverse, gap.mean)).sum()
    # The first form keeps the digits of a small stretch, and the second those of a large one.
    small = jnp.square(gap.stretch).sum() < 1
    log_det = jnp.where(small, 2 * log_mixed - log_unlike, gap.log_det)
    log_unlike = jnp.where(small, log_unlike, 2 * log_mixed - gap.log_det)
    rise = jnp.expm1(-log_det / 4)
    return rise * rise - 2 * jnp.exp(-log_det / 4) * jnp.expm1(-(log_unlike + distance) / 4)


def square_integral_after(
    first: Affine, relative: Affine, shifts: Array, stretches: Array
) -> Array:
    """∫ (φ1 − φ2)² dx, to second order in each normal's shift and log-stretch.

    `relative` is the second normal in the coordinates of the first.
    """
    growth = stretches + jax.vmap(matmul)(stretches, stretches)  # half of exp(2 stretch) − I
    second = matmul(relative.factor, growth[1] + linalg.identity(shifts[1]) / 2, relative.factor.T)
    inverse, log_mixed = linalg.invert_identity_plus(
        growth[0] + second - linalg.identity(second) / 2
    )
    gap = relative.centre + matvec(relative.factor, shifts[1]) - shifts[0]
    log_shrinks = -jnp.trace(stretches, axis1=1, axis2=2)
    mixed = -log_mixed / 2 - (inverse * jnp.outer(gap, gap)).sum() / 4
    terms = jnp.exp(
        jnp.stack([log_shrinks[0], log_shrinks[1] - relative.log_volume, mixed])
        + log_power_integral(first, 2)
    )
    return terms[0] + terms[1] - 2 * terms[2]


def _log_overlap(
    mean: Array, excess: Array, log_det: Array, k: int, t: Array
) -> tuple[Array, Array]:
    """log(∫ φ1^(k−t) φ2^t / ∫ φ1^k) for real or complex t, and the inverse matrix it needs."""
    share = 1 - t / k
    inverse, log_mixed = linalg.invert_identity_plus(share * excess)
    distance = (mean * matvec(inverse, mean)).sum()
    return ((1 - t) * log_det - log_mixed - share * t * distance) / 2, inverse


def _far_power_integral(first: Affine, second: Affine, gap: Gap, k: int) -> Array:
    """∫ (φ1 − φ2)^k dx for even k, by the binomial theorem. It cancels for close normals."""
    dtype = gap.mean.dtype
    signs = jnp.asarray([(-1) ** j * float(math.comb(k, j)) for j in range(1, k)], dtype)
    overlap = functools.partial(_log_overlap, gap.mean, gap.excess, gap.log_det, k)
    mixed, _ = jax.vmap(overlap)(jnp.arange(1, k, dtype=dtype))
    log_first, log_second = log_power_integral(first, k), log_power_integral(second, k)
    return jnp.exp(log_first) + jnp.exp(log_second) + (signs * jnp.exp(log_first + mixed)).sum()


def _near_power_integral(first: Affine, mean: Array, excess: Array, k: int) -> Array:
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
    shrink = 0.5 / (1 + e)
    log_ratio = (e * shrink * z + 2 * m * shrink) * z - (m * m * shrink + jnp.log1p(e) / 2)
    limit = 0.8 * math.log(jnp.finfo(m.dtype).max)
    terms = (jnp.exp(-z * z / 2) * jnp.expm1(jnp.where(log_ratio < limit, log_ratio, limit))) ** k
    return terms.sum() * (width * spacing / math.sqrt(2 * math.pi))


def _near_by_series(mean: Array, excess: Array, k: int) -> Array:
    """The integral over ∫ φ1^k in any dimension, which takes far more operations.

    The binomial sum is the k-th finite difference of F(t) = ∫ φ1^(k−t) φ2^t, and so equals the
    mean of F's k-th derivative over a sum of k uniform variables.
    """
    _, log_det = linalg.invert_identity_plus(excess)

    def derivative(t: Array) -> Array:
        log_value, inverse = _log_overlap(mean, excess, log_det, k, t)
        growth = matmul(inverse, excess) / k
        # The Taylor series of −share·t/2.
        factor: list[Array | float] = [t * (t - k) / (2 * k), t / k - 0.5, 1 / (2 * k)]
        forms = [(mean * matvec(inverse, mean)).sum()]
        log_series: list[Array] = []
        series: list[Array | float] = [1.0]
        power = growth
        for order in range(1, k + 1):
            forms.append((mean * matvec(matmul(power, inverse), mean)).sum())
            from_mean = sum(a * b for a, b in zip(factor, forms[::-1], strict=False))
            log_series.append(jnp.trace(power) / 2 + order * from_mean)
            if order == 1:
                log_series[0] -= log_det / 2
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


@jax.custom_jvp
def _l1_by_inversion(gap: Gap) -> Array:
    """L1 by Fourier inversion along the principal axes, which is ten times quicker.

    Those axes have no derivative where eigenvalues tie, so the rule below does without them.
    """
    excesses, axes = jnp.linalg.eigh(gap.excess)
    means, omega = matvec(axes.T, gap.mean), jnp.asarray(np.sinh(_NODES) / 2, excesses.dtype)[None]
    real, imaginary = 1 + excesses[:, None] / 2, -omega * excesses[:, None]  # of 1 + (1 − t) excess
    norms = real * real + imaginary * imaginary
    decay = (0.25 + omega * omega) * jnp.square(means)[:, None] / norms
    log_size = gap.log_det / 4 - linalg.column_sums(jnp.log(norms) / 4 + decay * real / 2)
    phase = (
        linalg.column_sums(decay * imaginary - jnp.arctan(imaginary / real))
        - omega[0] * gap.log_det
    )
    return _invert(log_size, phase / 2)


@_l1_by_inversion.defjvp
def _l1_by_inversion_jvp(primals: tuple[Gap], tangents: tuple[Gap]) -> tuple[Array, Array]:
    def l1(gap: Gap) -> Array:
        t = jnp.asarray(
            (1 + 1j * np.sinh(_NODES)) / 2, np.result_type(gap.mean.dtype, np.complex64)
        )
        mean, excess, _, log_det = (part.astype(t.dtype) for part in gap)
        logs, _ = jax.vmap(functools.partial(_log_overlap, mean, excess, log_det, 1))(t)
        return _invert(logs.real, logs.imag)

    return jax.jvp(l1, primals, tangents)


def _invert(log_size: Array, phase: Array) -> Array:
    """(4/π) ∫ (1 − Re F(t)) / cosh(u) du over u > 0, from log F at t = (1 + i sinh u) / 2."""
    # Where F oscillates too fast for the nodes its contributions cancel, so fade it out.
    rate = lax.stop_gradient(jnp.abs(jnp.asarray(jnp.gradient(phase))))
    overlap = special.exp(jnp.where(rate < 2, log_size - rate**6, -jnp.inf))
    overlap *= jnp.cos(jnp.where(rate < 2, phase, 0))
    weights = jnp.asarray(4 / np.pi * _SPACING / np.cosh(_NODES), phase.dtype)
    return jnp.maximum((1 - overlap) @ weights, 0)


def quadrature(normal: Affine) -> tuple[Array, Array]:
    """Points (m, d) and weights (m,) that integrate over the region where `normal` has mass."""
    d, dtype = len(normal.centre), normal.centre.dtype
    spacing, radius = GRIDS[d - 1]
    axis = np.arange(spacing / 2 - radius, radius, spacing)
    grid = np.stack(np.meshgrid(*d * [axis]), -1).reshape(-1, d)
    z = jnp.asarray(grid[np.linalg.norm(grid, axis=1) < radius], dtype)
    return normal.place(z), jnp.full(len(z), spacing**d, dtype) * jnp.exp(normal.log_volume)


def radial_integral(normal: Affine, fn: Callable[[Array], Array]) -> Array:
    """∫ fn(log φ) dx in any dimension, by the trapezoid rule in the logarithm of the radius."""
    d, dtype = len(normal.centre), normal.centre.dtype
    spacing = min(0.1, 0.4 / d**0.5)
    logs = math.log(d) / 2 + np.arange(-3 - 36 / d, math.log(1.5 + 12 / d**0.5), spacing)
    log_weights = log_sphere_area(d) + d * logs + math.log(spacing)
    squares, log_weights = (jnp.asarray(part, dtype) for part in (np.exp(2 * logs), log_weights))
    return fn(log_peak(normal) - squares / 2) @ _finite_exp(log_weights + normal.log_volume)


def pair_integral(first: Affine, second: Affine, fn: Callable[[Array], Array]) -> Array:
    """∫ fn(log φ1, log φ2) dx, on spheres that move with each normal. `fn` takes (2, m).

    Each normal integrates its share φ / (φ1 + φ2) of every place.
    """
    d, dtype = len(first.centre), first.centre.dtype
    ways, radii = directions(d, PAIR_NODES, dtype), Radii(d, -1.6, 1.2, 0.3)
    lengths = radii.at((jnp.arange(len(ways), dtype=dtype) + 0.5) / len(ways))
    z = (lengths[:, None, None] * ways).reshape(TURNS // 4, -1, d)

    def coefficients(normal: Affine, host: Affine) -> Array:
        """The coefficients of the normal's log-density, in the coordinates of `host`."""
        centre, factor = host.seen_from(normal)
        return quadratic.coefficients(
            log_peak(normal) - (centre * centre).sum() / 2,
            -matvec(factor.T, centre),
            -matmul(factor.T, factor) / 2,
        )

    normals = first, second
    both = jnp.stack([coefficients(normal, host) for normal in normals for host in normals])
    volumes = jnp.stack([normal.log_volume for normal in normals])[:, None]

    def total(z: Array) -> Array:
        logs = matmul(both, quadratic.features(z.T)).reshape(2, 2, -1)
        shares = special.sigmoid(jnp.stack([logs[0, 0] - logs[1, 0], logs[1, 1] - logs[0, 1]]))
        weights = _finite_exp(volumes - radii.log_density((z * z).sum(1))[None])
        return fn(logs.reshape(2, -1)) @ (shares * weights).ravel()

    return lax.map(jax.checkpoint(total), z).sum(0) / (ways.shape[0] * ways.shape[1])


def _finite_exp(log: Array) -> Array:
    """exp, capped. Far out, where the integrand is 0, a weight may pass the dtype's range."""
    return special.exp(jnp.minimum(log, 0.95 * math.log(jnp.finfo(log.dtype).max)))
