"""An increasing map of each column, under which one sample's columns are standard normal."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.ranks import quantile
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling

SCORES = np.linspace(-4, 4, 33)
LEVELS = np.array([*map(statistics.NormalDist().cdf, SCORES)])
TAIL_ROWS = 8  # the fewest beyond the outermost knot
NOT_NORMAL = 4.5  # standard errors of a quantile, beyond which a column is bent
DISCRETE = 0.05  # the share of one value that makes its column discrete


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class NormalScores:
    """Linear between `knots` (k, d) of standardised values and beyond them, with `slopes`."""

    scaling: Scaling
    knots: np.ndarray
    slopes: np.ndarray  # (k + 1, d)
    first: np.ndarray  # the score at the first knot

    @classmethod
    def of(cls, sample: Data, scaling: Scaling, discrete: Sequence[bool]) -> "NormalScores":
        """A column that is discrete, or as good as normal, is only standardised."""
        columns = zip(scaling(sample.points).T, discrete, strict=True)
        parts = [_bent(column, sample, bool(flat)) for column, flat in columns]
        return cls(scaling, *(np.stack(part, -1) for part in zip(*parts, strict=True)))

    def __call__(self, points: Array) -> Array:
        z, knots, slopes = self.scaling(points), self.knots[:, None], self.slopes[:, None]

        def add(total: Array, piece: Any) -> tuple[Array, None]:
            low, high, slope = piece
            return total + slope * (jnp.clip(z, low, high) - low), None

        tails = slopes[0] * jnp.minimum(z - knots[0], 0) + slopes[-1] * jnp.maximum(
            z - knots[-1], 0
        )
        bent = lax.scan(add, self.first[None] + tails, (knots[:-1], knots[1:], slopes[1:-1]))[0]
        return jnp.where(knots[0] == knots[-1], z, bent)


def discrete_columns(sample: Data) -> np.ndarray:
    """Those of categories, and those in which one repeated value is common."""
    common = [heaviest_tie(column, sample)[1] > DISCRETE for column in sample.points.T]
    return np.logical_or(common, sample.categorical or False)


def heaviest_tie(column: np.ndarray, sample: Data) -> tuple[float, float]:
    """The repeated value of most weight, and that weight, which is 0 if none repeats."""
    values, tie = np.unique(column, return_inverse=True)
    repeats = np.bincount(tie, 1 / sample.observation_share) > 4
    mass = np.bincount(tie, sample.weights) * repeats
    return values[mass.argmax()], mass.max()


def dequantised(points: np.ndarray, discrete: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With rounded values spread evenly over their cells, which changes no divergence.

    Waymarks lie off the grid, and kernels would otherwise tell them from it.
    """
    spread = points.copy()
    for j in np.flatnonzero(~discrete):
        gaps = np.diff(np.unique(points[:, j]))
        if 0 < len(gaps) < 0.95 * len(points):
            spread[:, j] += gaps.min() * (rng.random(len(points)) - 0.5)
    return spread


def _bent(column: np.ndarray, sample: Data, discrete: bool) -> tuple[np.ndarray, ...]:
    """One column's knots, slopes and first score. The last knot is repeated to fill them up."""
    straight = np.zeros(len(SCORES)), np.ones(len(SCORES) + 1), np.zeros(())
    used = np.minimum(LEVELS, 1 - LEVELS) * sample.size >= TAIL_ROWS
    used[1::2] &= sample.size >= 5000
    if discrete or used.sum() < 3:
        return straight
    order = np.argsort(column)
    below = np.cumsum(sample.weights[order]) - sample.weights[order] / 2
    knots, scores, levels = (
        np.interp(LEVELS[used], below, column[order]),
        SCORES[used],
        LEVELS[used],
    )
    errors = np.sqrt(levels * (1 - levels) / sample.size * 2 * np.pi * np.exp(scores**2))
    slope, intercept = np.polyfit(scores, knots, 1, w=1 / errors)
    if (np.abs(knots - intercept - slope * scores) <= NOT_NORMAL * slope * errors).all():
        return straight
    knots, tie = np.unique(knots, return_inverse=True)
    scores = np.bincount(tie, scores) / np.bincount(tie)
    slopes = np.diff(scores) / np.diff(knots)
    return (
        np.pad(knots, (0, len(SCORES) - len(knots)), "edge"),
        np.pad(slopes, (1, len(SCORES) - len(slopes)), "edge"),
        scores[0],
    )


def within_reach(points: np.ndarray, sample: Data) -> np.ndarray:
    """The points, with the few values that lie far beyond the rest of their column drawn in."""
    tail = min(max(0.002, 3 / sample.size), 0.25)
    low, high = (
        np.array([quantile(column, sample.weights, level) for column in points.T])
        for level in (tail, 1 - tail)
    )
    reach = np.where(high > low, high - low, np.inf)
    return np.clip(points, low - reach, high + reach)
