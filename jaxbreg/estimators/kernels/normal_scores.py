"""An increasing map of each column, under which one sample's columns are standard normal."""

import dataclasses
import statistics
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.ranks import Ranking, quantiles
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling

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
        if 0 < len(gaps) < 0.95 * len(points):
            jittered[:, j] += gaps.min() * (rng.random(len(points)) - 0.5)
    return jittered


def winsorised(points: np.ndarray, sample: Data) -> np.ndarray:
    """The points, with the few values that lie far beyond the rest of their column drawn in."""
    tail = min(max(0.002, 3 / sample.size), 0.25)
    low, high = np.transpose([quantiles(c, sample.weights, tail, 1 - tail) for c in points.T])
    reach = np.where(high > low, high - low, np.inf)
    return np.clip(points, low - reach, high + reach)
