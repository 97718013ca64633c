"""The parts of a chain of ratios: a map of the columns to normal scores, and then the links.

Each link is the ratio of two waymarks between p and q. A waymark at the angle t is
cos t · x + sin t · y, for pairs of a row of x and a row of y. In a column of few values it is y's
value with the chance sin² t, and otherwise x's.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable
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
from jaxbreg.core.numerics.pytree import pytree_dataclass, unstack
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Logistic
from jaxbreg.core.status import succeeded
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, quantiles
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.fitted import LARGEST_LOG
from jaxbreg.estimators.kernel_methods import bisected
from jaxbreg.estimators.padded import padded

KNOT_SCORES = np.linspace(-4, 4, 33)
KNOT_LEVELS = np.array([*map(statistics.NormalDist().cdf, KNOT_SCORES)])
#: At least this many rows lie beyond the outermost knot.
TAIL_ROWS = 8
#: A sample of fewer rows uses every other knot, since its quantiles are too noisy for more.
ROWS_FOR_ALL_KNOTS = 5000
#: A column is mapped only if some quantile is this many standard errors from a normal's.
NOT_NORMAL = 4.5
#: A column is discrete if one repeated value has this share of its weight.
DISCRETE_SHARE = 0.05
#: A column is rounded if its distinct values are fewer than this share of the rows.
DISTINCT_SHARE = 0.95
LINK_CENTRES = 64
#: More pairs would change a link's kernels little. Short samples are padded only to the first.
FEW_PAIRS, MOST_PAIRS = 1024, 4096
#: Neighbouring waymarks' normals are this Jeffreys divergence apart, unless the links run out.
LINK_DIVERGENCE, MOST_LINKS = 2.0, 48
#: A whitened coordinate is clipped here, so that its square stays finite in float32.
LARGEST_WHITENED = 1e6
#: An eigenvalue of a correlation matrix below this is only rounding.
FLAT_VARIANCE = 1e-14


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class NormalScores:
    """A map of standardised columns that is linear between `knots` (k, d), and beyond them.

    It has `slopes` (k + 1, d), and the value `first` (d,) at the first knot. A column whose knots
    are all equal is left as it is.
    """

    scaling: Scaling
    knots: np.ndarray
    slopes: np.ndarray
    first: np.ndarray

    @classmethod
    def of(cls, sample: Data, discrete: np.ndarray) -> Self:
        """For standardised rows. A column that is discrete, or as good as normal, is not mapped."""
        d, count = len(discrete), len(KNOT_SCORES)
        knots, slopes, first = np.zeros((count, d)), np.ones((count + 1, d)), np.zeros(d)
        for j, column in enumerate(sample.points.T):
            if not discrete[j] and (points := _unless_normal(column, sample)):
                values, scores = points
                knots[:, j], first[j] = np.pad(values, (0, count - len(values)), "edge"), scores[0]
                inner = np.diff(scores) / np.diff(values)
                slopes[:, j] = np.pad(inner, (1, count - len(inner)), "edge")
        return cls(Scaling(np.zeros(d), np.ones(d)), knots, slopes, first)

    def __call__(self, points: Array) -> Array:
        z, knots, slopes = self.scaling(points), self.knots[:, None], self.slopes[:, None]

        def add(total: Array, piece: tuple[np.ndarray, ...]) -> tuple[Array, None]:
            low, high, slope = piece
            return total + slope * (jnp.clip(z, low, high) - low), None

        below, above = jnp.minimum(z - knots[0], 0), jnp.maximum(z - knots[-1], 0)
        start = self.first[None] + (slopes[0] * below + slopes[-1] * above)
        mapped = lax.scan(add, start, (knots[:-1], knots[1:], slopes[1:-1]))[0]
        return jnp.where(knots[0] == knots[-1], z, mapped)


def _unless_normal(column: np.ndarray, sample: Data) -> tuple[np.ndarray, np.ndarray] | None:
    """Some distinct quantiles and their normal scores, unless those lie on a line within noise."""
    used = np.minimum(KNOT_LEVELS, 1 - KNOT_LEVELS) * sample.size >= TAIL_ROWS
    used[1::2] &= sample.size >= ROWS_FOR_ALL_KNOTS
    if used.sum() < 3:
        return None
    scores, levels = KNOT_SCORES[used], KNOT_LEVELS[used]
    values = quantiles(column, sample.weights, *levels)
    errors = np.sqrt(levels * (1 - levels) / sample.size * 2 * np.pi * np.exp(scores**2))
    slope, intercept = np.polyfit(scores, values, 1, w=1 / errors)
    if (np.abs(values - intercept - slope * scores) <= NOT_NORMAL * slope * errors).all():
        return None
    ties = Ranking.of(values)
    return ties.values, np.bincount(ties.of_row, scores) / ties.counts


def discrete_columns(sample: Data) -> np.ndarray:
    """A mask of the columns of categories, and of those in which one repeated value is common."""
    common = [heaviest_tie(column, sample)[1] > DISCRETE_SHARE for column in sample.points.T]
    return np.logical_or(common, sample.categorical or False)


def heaviest_tie(column: np.ndarray, sample: Data) -> tuple[float, float]:
    """The heaviest value that over 4 observations share, and its weight, or 0 if there is none."""
    values, mass, of_row = Ranking.of(column, sample.weights)
    mass = mass * (np.bincount(of_row, 1 / sample.observation_share) > 4)
    return values[mass.argmax()], mass.max()


def dequantised(points: np.ndarray, discrete: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The points with rounded values spread evenly over their cells, which changes no divergence.

    Waymarks lie off the grid, so kernels would otherwise tell them from the samples.
    """
    jittered = points.copy()
    for j in np.flatnonzero(~discrete):
        gaps = np.diff(np.unique(points[:, j]))
        if 0 < len(gaps) < DISTINCT_SHARE * len(points):
            jittered[:, j] += gaps.min() * (rng.random(len(points)) - 0.5)
    return jittered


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

    def unbiased(self, size: float, mass: float) -> "Normal":
        """With this mass, and a log that is unbiased at new points if it came from `size` rows."""
        d = len(self.mean)
        deficit = sum(math.log((size - j - 2) / size) for j in range(d))
        factor = math.sqrt((size - d - 2) / size)
        level = self.level + (deficit + d / size) / 2 + math.log(mass)
        return Normal(self.mean, self.whitening * factor, level)

    def whiten(self, points: Array) -> Array:
        white = matmul(points - self.mean[None], self.whitening.T)
        return jnp.clip(white, -LARGEST_WHITENED, LARGEST_WHITENED)

    def squared_distances(self, points: Array) -> Array:
        return jnp.square(self.whiten(points)) @ jnp.ones_like(self.mean)

    def log(self, points: Array) -> Array:
        return self.level - self.squared_distances(points) / 2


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


def jeffreys_between(x: Normal, y: Normal) -> Callable[[float, float], float]:
    """The Jeffreys divergence, or KL both ways, between the waymarks' normals at two angles."""
    # Along these axes y has variance 1, and x has the squares of these deviations.
    axes, deviations, _ = np.linalg.svd(np.linalg.solve(x.whitening.T, y.whitening.T).T)
    means = np.stack([x.mean, y.mean]) @ y.whitening.T @ axes

    def divergence(first: float, second: float) -> float:
        mixes = np.array([[math.cos(angle), math.sin(angle)] for angle in (first, second)])
        gap = (mixes[0] - mixes[1]) @ means
        a, b = np.square(mixes[:, :1] * deviations) + np.square(mixes[:, 1:])
        return float(((a - b) ** 2 / (a * b) + gap**2 * (1 / a + 1 / b)).sum() / 2)

    return divergence


def waymark_angles(divergence: Callable[[float, float], float]) -> np.ndarray:
    """The waymarks' angles from 0 to π / 2, each as far from the last as one link reaches."""
    angles, end = [0.0], math.pi / 2

    def is_beyond_a_link(log_step: float) -> bool:
        return divergence(angles[-1], angles[-1] + math.exp(log_step)) > LINK_DIVERGENCE

    while len(angles) < MOST_LINKS and divergence(angles[-1], end) > LINK_DIVERGENCE:
        log_step = bisected(is_beyond_a_link, -LARGEST_LOG, math.log(end - angles[-1]))
        angles.append(angles[-1] + math.exp(log_step))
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
        length = FEW_PAIRS if max(pool.sizes) / 2 <= FEW_PAIRS else MOST_PAIRS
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
