"""Stahel and Donoho's outlyingness: how far out a row lies in the projection that shows it most.

A cluster of outliers can hide from every column and from Mahalanobis distances, but the projection
that separates it is far from normal. So the projections are those of extreme skewness and kurtosis
(Peña and Prieto, 2001). Every step is a weighted sum over all the rows, so their order does not
matter.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.margins import Margins
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import lifted, matmul, matvec
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.numerics.sums import most_sums, row_sums, weighted_sums
from jaxbreg.core.tiles import Tiles

FAR = 1e3  # standardised values are clipped to this, so that their powers are finite
TIED_SHARE = 0.25  # a column with more of its weight on its median is discrete
PURSUIT_STEPS = 8  # at most; few columns need fewer
EDGES = np.linspace(-3, 3, 31, dtype=np.float32)  # of a projection's bins, in standard deviations
CORE_SHARE = 0.55  # over a half, so that chance does not choose between two equal modes
CORE_VARIANCE = 0.1762  # that of the central CORE_SHARE of a standard normal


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
        """For each sample, stacked, the least normal ones, standardised by their densest half."""
        median, spread = margins
        count, d = median.shape
        scales = jnp.where(is_tied(samples, median) | (spread == 0), 0, 1 / spread)
        axes = np.tile(np.eye(d, dtype=np.float32), (count, 1, 1))
        found = cls(median, scales, jnp.asarray(axes), jnp.zeros((count, d), jnp.float32))
        found = found if d == 1 else _least_normal(samples, found)
        middle, spread = jax.vmap(jax.vmap(_densest_half))(samples.sums(_below_edges, found))
        return found._standardised(found.offset + middle, spread)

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
        found = samples.sums(powers, along(directions), mean)
        return jax.vmap(uphill)(directions, whitening, found / sums[:, :1, :1, None])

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
