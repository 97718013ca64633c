"""The links of a chain of ratios. Each is the ratio of two waymarks between p and q.

A waymark at the angle t is cos t · x + sin t · y, for pairs of a row of x and a row of y. In a
column of few values it is y's value with the chance sin² t, and otherwise x's.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.kernels.problem import FOLDS, KernelProblem, drawn_centres
from jaxbreg.core.kernels.search import search
from jaxbreg.core.models.kernel import KernelRatio
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram, matmul
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Logistic
from jaxbreg.core.status import succeeded
from jaxbreg.data.pool import Pool
from jaxbreg.estimators.padded import padded

LINK_CENTRES = 64
#: Neighbouring waymarks' normals are this Jeffreys divergence apart, unless the links run out.
LINK_DIVERGENCE, MOST_LINKS = 2.0, 48
#: Pairs are padded to one of these lengths.
FEWEST_PAIRS, MOST_PAIRS = 1024, 4096
#: A whitened coordinate is clipped here, so that its square stays finite in float32.
LARGEST_WHITENED = 1e6
#: An eigenvalue of a correlation matrix below this is only rounding.
FLAT_VARIANCE = 1e-14


class Normal(NamedTuple):
    """exp(level − ‖whitening (x − mean)‖² / 2)."""

    mean: Array
    whitening: Array
    level: Array

    @classmethod
    def of(cls, points: Array, weights: Array, added_covariance: Array) -> Self:
        """The normal with the moments of points (n, d), whose weights sum to 1."""
        mean = weights @ points
        centred = (points - mean[None]).T
        covariance = gram(centred, centred, weights) + added_covariance
        # The columns may differ in scale by more than `eigh` resolves, so they are scaled first.
        scales = jnp.sqrt(jnp.maximum(jnp.diagonal(covariance), FLAT_VARIANCE**2))
        variances, axes = jnp.linalg.eigh(covariance / jnp.outer(scales, scales))
        deviations = jnp.sqrt(jnp.maximum(variances, FLAT_VARIANCE))
        whitening = axes.T / jnp.outer(deviations, scales)
        return cls(mean, whitening, -jnp.log(deviations).sum() - jnp.log(scales).sum())

    def unbiased(self, size: float) -> "Normal":
        """The normal whose log has no bias at new points, if this came from `size` normal rows."""
        d = len(self.mean)
        deficit = sum(math.log((size - j - 2) / size) for j in range(d))
        factor = math.sqrt((size - d - 2) / size)
        return Normal(self.mean, self.whitening * factor, self.level + (deficit + d / size) / 2)

    def whiten(self, points: Array) -> Array:
        white = matmul(points - self.mean[None], self.whitening.T)
        return jnp.clip(white, -LARGEST_WHITENED, LARGEST_WHITENED)

    def log(self, points: Array) -> Array:
        return self.level - jnp.square(self.whiten(points)) @ jnp.ones_like(self.mean) / 2


class Correction(NamedTuple):
    """A sum of kernels, in the coordinates that `frame` whitens."""

    frame: Normal
    centres: Array
    width: Array
    offset: Array
    weights: Array

    def __call__(self, points: Array) -> Array:
        kernels = KernelRatio(self.centres, self.width).kernels(self.frame.whiten(points))
        return self.offset + kernels @ self.weights


class WaymarkPath(NamedTuple):
    """The means (2, d) of x and y, along axes where y has variance 1 and x has `variances`."""

    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def between(cls, x: Normal, y: Normal) -> Self:
        axes, deviations, _ = np.linalg.svd(np.linalg.solve(x.whitening.T, y.whitening.T).T)
        return cls(np.stack([x.mean, y.mean]) @ y.whitening.T @ axes, deviations**2)

    def divergence(self, first: float, second: float) -> float:
        """The Jeffreys divergence, or KL both ways, between the waymarks' normals at two angles."""
        mixes = np.array([[math.cos(angle), math.sin(angle)] for angle in (first, second)])
        gap = (mixes[0] - mixes[1]) @ self.means
        a, b = mixes[:, :1] ** 2 * self.variances + mixes[:, 1:] ** 2
        return float(((a - b) ** 2 / (a * b) + gap**2 * (1 / a + 1 / b)).sum() / 2)

    def angles(self) -> np.ndarray:
        """The waymarks' angles from 0 to π / 2, each as far from the last as one link reaches."""
        angles, end = [0.0], math.pi / 2
        while len(angles) < MOST_LINKS and self.divergence(angles[-1], end) > LINK_DIVERGENCE:
            low, high = -60.0, math.log(end - angles[-1])  # These bracket the log of the step.
            for _ in range(20):
                middle = (low + high) / 2
                far = self.divergence(angles[-1], angles[-1] + math.exp(middle)) > LINK_DIVERGENCE
                low, high = (low, middle) if far else (middle, high)
            angles.append(angles[-1] + math.exp(low))
        return np.array([*angles, end])


class Pairs(NamedTuple):
    """Rows of x (n, d) with partners from y. Pairs that share a row share a fold."""

    x: Array
    y: Array
    weights: Array
    chances: Array  # These uniform draws decide the columns of few values.
    folds: Array

    @classmethod
    def of(cls, pool: Pool, z: np.ndarray, folds: np.ndarray, rng: np.random.Generator) -> Self:
        """Random pairs of the rows z, within each fold. A row of fold −1 is left out."""
        length = FEWEST_PAIRS if max(pool.sizes) <= 2 * FEWEST_PAIRS else MOST_PAIRS
        count = int(min(max(pool.sizes) / 2, length)) // FOLDS

        def resampled(weights: np.ndarray, fold: int) -> np.ndarray:
            """Systematic resampling repeats no row more often than its weight requires."""
            rows = rng.permutation(np.flatnonzero((folds == fold) & (weights > 0)))
            below = np.cumsum(weights[rows])
            places = (np.arange(count) + rng.random()) / count * below[-1]
            return rng.permutation(rows[np.searchsorted(below, places)])

        x, y = (z[np.ravel([resampled(w, k) for k in range(FOLDS)])] for w in (pool.p, pool.q))
        weights, chances = np.full(len(x), 1 / len(x)), rng.random(len(x))
        parts = x, y, weights, chances, np.repeat(np.arange(FOLDS), count)
        return cls._make(padded(part, length) for part in parts)

    def waymark(self, angle: Array, discrete: Array) -> Array:
        chosen = jnp.where(self.chances[:, None] < jnp.sin(angle) ** 2, self.y, self.x)
        return jnp.where(discrete[None], chosen, jnp.cos(angle) * self.x + jnp.sin(angle) * self.y)


@jit
def fit_link(
    pairs: Pairs,
    ends: Normal,
    discrete: Array,
    added_covariance: Array,
    half: Array,
    angles: Array,
    key: Array,
) -> tuple[Correction, Array]:
    """What the ratio of two waymarks has beyond that of their normals, and if it is significant.

    Each waymark is weighted by the chance, under the normals, that its row came from the other.
    The ratio of those weighted samples is the correction, and the weights are bounded.

    Args:
        pairs: those of each half of the rows, along a leading axis.
        ends: the normals of x and of y for each half, along a leading axis of four.
    """
    pairs = jax.tree.map(lambda part: part[half], pairs)

    def normal_at(angle: Array) -> Normal:
        """At either end, a waymark's normal is that of all this half's rows of the sample."""
        inner = Normal.of(pairs.waymark(angle, discrete), pairs.weights, added_covariance)
        end = jax.tree.map(lambda part: part[2 * half + (angle > 0)], ends)
        return lax.cond((angle > 0) & (angle < math.pi / 2), lambda: inner, lambda: end)

    first, second = unstack(lax.map(normal_at, angles))
    waymarks = [pairs.waymark(angle, discrete) for angle in angles]
    logs = [first.log(rows) - second.log(rows) for rows in waymarks]
    weights = [pairs.weights * sigmoid(-logs[0]), pairs.weights * sigmoid(logs[1])]
    both = jnp.concatenate(weights)
    frame = Normal.of(jnp.concatenate(waymarks), both / both.sum(), added_covariance)
    samples = [
        Sample(frame.whiten(rows).astype(jnp.float32), (w / w.max()).astype(jnp.float32))
        for rows, w in zip(waymarks, weights, strict=True)
    ]
    centres, folds = drawn_centres(samples, key, LINK_CENTRES), jnp.stack(2 * [pairs.folds])
    best = search(KernelProblem.of(Logistic(), samples, centres, False, folds=folds))
    offset = best.theta["offset"] + jnp.log(weights[0].sum() / weights[1].sum())
    correction = Correction(frame, centres, best.model.width, offset, best.theta["weights"])
    return correction, best.is_significant & succeeded(best.solution.status)
