"""Robust centres and spreads of the columns and of projections, and how far out each row lies.

A cluster of outliers can hide from every column and from Mahalanobis distances, but the projection
that separates it is far from normal. So Stahel and Donoho's outlyingness is taken in the
projections of extreme skewness and kurtosis (Peña and Prieto, 2001). Every step is a weighted sum
over all the rows, so their order does not matter.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import lifted, matmul, matvec
from jaxbreg.core.numerics.pytree import select, unstack
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.numerics.sums import most_sums, row_sums, weighted_sums
from jaxbreg.core.tiles import Tiles

# A normal's standard deviation, in median and in mean absolute deviations.
SD_PER_MAD = 1.482602218505602
SD_PER_MEAN_DEVIATION = math.sqrt(math.pi / 2)
HALF_WEIGHT = 0.5 + 1e-6  # The excess leaves room for rounding.
INTERPOLATIONS = 16  # A median's search turns to bisection after this many passes.
MEDIAN_SLACK = 0.01  # A rough median may be off by this share of the weight.
EXACT_ROWS = 1.5  # A bracket with less weight than this many rows holds only one.

#: Takes a function of values (d, n) and of arguments (d, 1), and those arguments for each sample,
#: (samples, d). Returns the function's weighted means, (samples, d).
Means = Callable[..., Array]

FAR = 1e3  # Standardised values are clipped to this, so that their powers are finite.
TIED_SHARE = 0.25  # A column with more of its weight on its median is discrete.
PURSUIT_STEPS = 8  # The search for projections takes at most this many steps.
EDGES = np.linspace(-3, 3, 31, dtype=np.float32)  # These bound a standardised projection's bins.
CORE_SHARE = 0.55  # It is over a half, so that chance does not choose between two equal modes.
CORE_VARIANCE = 0.1762  # The central CORE_SHARE of a standard normal has this variance.


class Margins(NamedTuple):
    """Each column's median and robust standard deviation, which is 0 for a constant column."""

    median: Array
    spread: Array

    @classmethod
    def of(cls, columns: Array, weights: Array) -> "Margins":
        """The margins of columns of shape (d, n). A single column's are exact."""
        lightest = jnp.where(weights > 0, weights, jnp.inf).min()
        slack = EXACT_ROWS * lightest / jnp.maximum(weights, 0).sum()
        rows = Tiles(columns[None], weights[None], None, len(weights))
        return unstack(cls.of_tiles(rows, slack if len(columns) == 1 else None))[0]

    @classmethod
    def of_tiles(cls, samples: Tiles, slack: Array | None = None) -> "Margins":
        """The margins of each sample, stacked. A median may be off by this share of the weight."""

        def sizes(_: Array, weights: Array) -> Array:
            real = (weights > 0).astype(weights.dtype)
            return row_sums([weights, real], real)

        (totals, counts), d = samples.sums(sizes).T[..., None], samples.points.shape[1]
        slack = jnp.maximum(EXACT_ROWS / counts, MEDIAN_SLACK) if slack is None else slack

        def median(centre: Array, of_deviations: Array) -> tuple[Array, tuple[Array, Array]]:
            def means(fn: Callable[..., Array], *arguments: Array) -> Array:
                def of_tile(points: Array, weights: Array, centre: Array, *given: Array) -> Array:
                    values = jnp.where(of_deviations, jnp.abs(points.T - centre), points.T)
                    return weighted_sums(fn(values, *given), jnp.maximum(weights, 0))

                return samples.sums(of_tile, *(a[..., None] for a in (centre, *arguments))) / totals

            mean = means(lambda values: values)
            middle = _median(means, mean, slack)
            return middle, (middle, mean)

        # A loop takes the median and then that of the deviations, so that it compiles once.
        first = jnp.zeros((len(samples), d), totals.dtype)
        (centre, mad), (_, mean) = lax.scan(median, first, np.arange(2) == 1)[1]
        return cls(centre, jnp.where(mad > 0, SD_PER_MAD * mad, SD_PER_MEAN_DEVIATION * mean))


def _median(means: Means, mean: Array, slack: Array | float) -> Array:
    """The medians of values with this `mean`, to within a share `slack` of the weight.

    XLA sorts slowly, so this narrows a bracket around the median instead. Interpolation is quick on
    smooth data. Ties and outliers defeat it, so it gives way to bisection of the floats' bits,
    which takes at most one pass for each bit.
    """
    info = jnp.finfo(mean.dtype)
    unsigned = jnp.dtype(f"uint{info.bits}").type
    sign = unsigned(1 << (info.bits - 1))

    def key(value: Array) -> Array:
        """An integer that sorts as the value does."""
        raw = lax.bitcast_convert_type(value, unsigned)
        return jnp.where(raw >= sign, ~raw, raw | sign)

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (low, high), (below_low, below_high), passes = state
        share = jnp.clip((HALF_WEIGHT - below_low) / (below_high - below_low), 0.1, 0.9)
        between, middle = low + share * (high - low), key(low) + ((key(high) - key(low)) >> 1)
        middle = jnp.where(middle >= sign, middle ^ sign, ~middle)
        useful = (passes < INTERPOLATIONS) & (low < between) & (between < high)
        pivot = jnp.where(useful, between, lax.bitcast_convert_type(middle, mean.dtype))
        below = means(jnp.less, pivot)
        beyond = below > HALF_WEIGHT  # one end always moves, even for NaN, so the search ends
        moved = jnp.stack([~beyond, beyond]) & is_wide(state)[None]
        ends, shares = select(moved, (pivot[None], below[None]), state[:2])
        return ends, shares, passes + 1

    def is_wide(state: tuple[Array, Array, Array]) -> Array:
        (low, high), (below_low, below_high), _ = state
        return (below_high - below_low > slack) & (key(high) - key(low) > 1) & (low < high)

    def excess(values: Array, low: Array, high: Array) -> Array:
        return jnp.where((low <= values) & (values < high), values - low, 0)

    # By Markov's inequality, the median lies within this distance of the mean.
    reach = 2.5 * means(lambda values, mean: jnp.abs(values - mean), mean)
    ends = jnp.stack([jnp.where(reach < info.max, mean + w * reach, w * jnp.inf) for w in (-1, 1)])
    state = ends, jnp.stack([jnp.zeros_like(mean), jnp.ones_like(mean)]), jnp.zeros((), jnp.int32)
    (low, high), shares, _ = lax.while_loop(lambda state: is_wide(state).any(), narrow, state)
    # The median is the mean within the bracket, which is exact if that holds a single value.
    return low + means(excess, low, high) / (shares[1] - shares[0])


def fade(d: int) -> float:
    """The precision of the normal kernel that weights the rows. Distances grow with d."""
    return 0.4 / d**0.5


def faded(z: Array) -> Array:
    """The kernel at standardised rows (d, n)."""
    logs = -fade(len(z)) / 2 * linalg.column_sums(z * z)
    return exp(logs.astype(jnp.float32)).astype(z.dtype)


def faded_sums(z: Array, weights: Array) -> Array:
    """Σ w [1, z] [1, z]ᵀ for standardised rows z (d, n), with weights that fade with distance."""
    return linalg.gram(lifted(z), lifted(z), weights * faded(z))


def mean_and_factor(sums: Array) -> tuple[Array, Array]:
    """The mean and the covariance's Cholesky factor, kept regular, from `faded_sums`."""
    eps, mean = float(jnp.finfo(sums.dtype).eps), sums[0, 1:] / sums[0, 0]
    covariance = sums[1:, 1:] / sums[0, 0] - jnp.outer(mean, mean)
    return mean, linalg.cholesky(covariance + 100 * eps * linalg.identity(mean))


def is_tied(samples: Tiles, medians: Array) -> Array:
    """Which columns of each sample are discrete, such as dummies. Their values form clusters."""

    def excess(points: Array, weights: Array, median: Array) -> Array:
        on_median = (median[:, None] == points.T).astype(weights.dtype)
        return weighted_sums(on_median - TIED_SHARE, weights)

    return samples.sums(excess, medians) > 0


class Projections(NamedTuple):
    """k linear functions of a sample's standardised columns. Float32 is enough to rank rows."""

    median: Array  # (d,)
    scales: Array  # (d,), and 0 for a discrete column
    matrix: Array  # (k, d)
    offset: Array  # (k,)

    @classmethod
    def of(cls, samples: Tiles, margins: Margins) -> "Projections":
        """Each sample's least normal projections, stacked. Its densest half standardises each."""
        median, spread = margins
        count, d = median.shape
        scales = jnp.where(is_tied(samples, median) | (spread == 0), 0, 1 / spread)
        axes = np.tile(np.eye(d, dtype=np.float32), (count, 1, 1))
        projections = cls(median, scales, jnp.asarray(axes), jnp.zeros((count, d), jnp.float32))
        projections = projections if d == 1 else _least_normal(samples, projections)
        middle, spread = jax.vmap(jax.vmap(_densest_half))(samples.sums(_below_edges, projections))
        return projections._standardised(projections.offset + middle, spread)

    def under(self, mean: Array, factor: Array) -> "Projections":
        """The same directions, standardised by a normal for the standardised columns."""
        matrix = jnp.where(self.scales[None] > 0, self.matrix, 0).astype(mean.dtype)
        spread = jnp.sqrt(jnp.square(matmul(matrix, factor)).sum(1))
        return self._standardised(matvec(matrix, mean), jnp.where(spread > 0, spread, 1))

    def _standardised(self, mean: Array, spread: Array) -> "Projections":
        matrix, offset = self.matrix.astype(spread.dtype) / spread[..., None], mean / spread
        return self._replace(matrix=matrix.astype(jnp.float32), offset=offset.astype(jnp.float32))

    def columns(self, points: Array) -> Array:
        """The standardised columns (d, n) of one sample's points (n, d)."""
        z = (points.T - self.median[:, None]) * self.scales[:, None]
        return jnp.clip(z.astype(jnp.float32), -FAR, FAR)

    def values(self, points: Array) -> Array:
        """The projections (k, n) of one sample's points (n, d)."""
        return linalg.transform_columns(self.matrix, self.columns(points)) - self.offset[:, None]

    def outlyingness(self, points: Array) -> Array:
        """Each point's largest distance from a projection's centre, (n,)."""
        sizes = jnp.abs(self.values(points))
        # XLA vectorises a short maximum only if it is written out.
        largest = reduce(jnp.maximum, unstack(sizes)) if len(sizes) <= 16 else sizes.max(0)
        return largest.astype(points.dtype)


def _least_normal(samples: Tiles, axes: Projections) -> Projections:
    """d + 1 projections of unit variance. The first d climb Jones and Sibson's index from the axes.

    The index is skewness² + kurtosis² / 4, and the steps are FastICA's. The rows are faded first,
    so that a few gross outliers do not take up every projection.
    """

    def sums_of(points: Array, weights: Array, axes: Projections) -> Array:
        return faded_sums(axes.columns(points), weights.astype(jnp.float32))

    sums = samples.sums(sums_of, axes)
    mean, factor = jax.vmap(mean_and_factor)(sums)
    (count, d), whitening = mean.shape, jax.vmap(linalg.invert_lower)(factor)

    def along(directions: Array) -> Projections:
        matrix = jax.vmap(matmul)(directions, whitening)
        return axes._replace(matrix=matrix, offset=jax.vmap(matvec)(matrix, mean))

    def powers(points: Array, weights: Array, projections: Projections, mean: Array) -> Array:
        z, u = projections.columns(points), projections.values(points)
        weights = weights.astype(jnp.float32) * faded(z)
        z, raised = z - mean[:, None], (u**2, u**3)
        if 2 * len(u) * d > most_sums():
            return linalg.gram(jnp.concatenate(raised), z, weights).reshape(2, -1, d)
        products = [row * column for power in raised for row in power for column in z]
        return row_sums(products, weights).reshape(2, -1, d)

    def uphill(directions: Array, whitening: Array, powers: Array) -> Array:
        third, fourth = (matmul(part, whitening.T) for part in powers)
        fourth -= 3 * directions
        skewness, kurtosis = ((part * directions).sum(1, keepdims=True) for part in (third, fourth))
        # The last index is Pearson's, skewness² - kurtosis, which is largest for two tight modes.
        slope = jnp.where(np.arange(d + 1)[:, None] < d, kurtosis, -2)
        # Turning the part along a direction outwards keeps a step from going downhill.
        outward = 3 * skewness**2 + slope * kurtosis
        gradient = 3 * skewness * third + slope * fourth - 2 * jnp.minimum(outward, 0) * directions
        length = jnp.sqrt(jnp.square(gradient).sum(1, keepdims=True))
        return jnp.where(length > 0, gradient / length, directions)

    def step(_: Array, directions: Array) -> Array:
        moments = samples.sums(powers, along(directions), mean)
        return jax.vmap(uphill)(directions, whitening, moments / sums[:, :1, :1, None])

    first = np.tile(np.r_[np.eye(d), np.full((1, d), d**-0.5)].astype(np.float32), (count, 1, 1))
    return along(lax.fori_loop(0, min(3 + d // 4, PURSUIT_STEPS), step, first))


def _below_edges(points: Array, weights: Array, projections: Projections) -> Array:
    """The weight below each edge of each projection, and then the total."""
    weights, edges = jnp.maximum(weights, 0).astype(jnp.float32), [*EDGES, np.float32(np.inf)]

    def sums(values: Array) -> Array:
        return row_sums([(values < edge).astype(weights.dtype) for edge in edges], weights)

    return lax.map(sums, projections.values(points))


def _densest_half(below: Array) -> tuple[Array, Array]:
    """A normal's mean and standard deviation from a histogram's half of least variance (MCD).

    A median and its deviation would not do: 40% of outliers on one side nearly treble the latter.
    """
    width = EDGES[1] - EDGES[0]
    places, below = np.append(EDGES, EDGES[-1] + width) - width / 2, below / below[-1]
    before = jnp.pad(below[:-1], (1, 0))
    # Each row has the weight that each bin gives to the half which begins with one of them.
    ends = jnp.minimum(below[None], before[:, None] + CORE_SHARE)
    halves = jnp.maximum(ends - jnp.maximum(before[None], before[:, None]), 0) / CORE_SHARE
    means, squares = (matvec(halves, places**k) for k in (1, 2))
    variances = jnp.where(before + CORE_SHARE <= 1, squares - means**2 + width**2 / 12, jnp.inf)
    return means[variances.argmin()], jnp.sqrt(variances.min() / CORE_VARIANCE)
