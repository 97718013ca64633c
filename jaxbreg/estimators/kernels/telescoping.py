"""A ratio of samples that barely overlap, as a product of ratios of waymarks between them.

Each link is a ratio of normals times a kernel correction. In the product the waymarks' normals
cancel, which leaves those of x and of y, and the corrections. A chain is fitted to each half of
the rows, and evaluated on the other half.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.kernels.problem import FOLDS
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass, unstack
from jaxbreg.core.tiles import padded_length
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators import readout
from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.fitted import STATIC, evaluate
from jaxbreg.estimators.kernels.normal_scores import (
    NormalScores,
    dequantised,
    discrete_columns,
    heaviest_tie,
    within_reach,
)
from jaxbreg.estimators.kernels.waymarks import Correction, Normal, Pairs, fit_link
from jaxbreg.estimators.learner.model import learn
from jaxbreg.estimators.padded import in_float64, padded
from jaxbreg.estimators.phi import KL, L1
from jaxbreg.estimators.readout import Estimate

#: Jeffreys divergences between normals: the most for one link, and the least that needs a chain.
LINK, CHAIN = 2.0, 3.0
MOST_LINKS = 48
FEWEST_PAIRS, MOST_PAIRS = 1024, 4096
ROWS_A_COLUMN = 8  # the fewest in each sample, besides FEWEST_ROWS, from which to take its normal
FEWEST_ROWS = 40
CHECKED_ROWS = 4000
#: Shares of x: at a value that y lacks, and beyond y's range. Past either, nothing bounds KL.
MOST_TIED, MOST_BEYOND = 0.02, 0.1


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Telescope:
    """log(p / q) as the mean of some chains.

    Attributes:
        normals: along a leading axis, x's and then y's for each chain.
        corrections: along a leading axis, those of all the chains' links that were significant.
        margin: how far KL may lie above its estimate, besides the error of a mean over x.
        gap: why the links cannot bridge the samples, or "".
    """

    scores: NormalScores
    normals: Normal
    corrections: Correction
    margin: float
    links: int = dataclasses.field(metadata=STATIC)
    gap: str = dataclasses.field(metadata=STATIC)

    def describe(self, names: Sequence[str]) -> str:
        count = len(self.corrections.offset)
        chain = f"telescoping; 2 chains of {self.links} ratios of normals, {count} with kernels"
        return chain + f"; the links cannot bridge the samples, as {self.gap}" * bool(self.gap)

    def __call__(self, points: Array) -> Array:
        z = self.scores(points)
        logs = lax.map(lambda normal: normal.log(z), self.normals)
        total = (logs[::2] - logs[1::2]).sum(0)
        total = lax.scan(lambda total, one: (total + one(z), None), total, self.corrections)[0]
        return total / (len(logs) // 2)


def fit_telescope(pool: Pool, rng: np.random.Generator) -> tuple[Any, Evaluation]:
    """The default model is fitted instead if one link would do, or the rows are too few."""
    with in_float64():
        return _chained(*pool.in_folds(2 * FOLDS, rng), rng) or learn(pool, rng)


def kl_of_chain(chain: Telescope, evaluation: Evaluation) -> Estimate:
    """The mean held-out log-ratio of x. The lower end is the variational bound, as ever."""
    pool = evaluation.pool
    # Under p, the true log-ratio is below −t with a chance of at most exp(−t).
    logs = np.maximum(evaluation.held_out, -math.log(pool.sizes[0]))
    value, error = pool.difference(logs, 0 * logs)
    low = readout.from_ratio(KL, evaluation).low
    estimate = Estimate.within(
        max(value, low), low, max(value, low) + readout.Z * error + chain.margin
    )
    return estimate.unbounded(chain.gap) if chain.gap else estimate


def _chained(
    pool: Pool, labels: np.ndarray, rng: np.random.Generator
) -> tuple[Telescope, Evaluation] | None:
    x, y = pool.samples
    scaling, sides = _scaling(pool), (pool.p > 0, pool.q > 0)
    d, independent = len(scaling.kept), pool.sizes / pool.design_effects().max(0)
    filled = all(len(np.unique(labels[side])) == 2 * FOLDS for side in sides)
    if not d or not filled or min(independent) < FEWEST_ROWS + ROWS_A_COLUMN * d:
        return None
    discrete = discrete_columns(y)
    # Near the median, so that a column's offset leaves digits for the parts of a cell.
    centred = dequantised(pool.points - scaling.centre, discrete, rng)
    discrete, at_zero = discrete[scaling.varying], Scaling(0 * scaling.centre, scaling.spread)
    scores = NormalScores.of(y._replace(points=centred[sides[1]]), at_zero, discrete)
    z = evaluate(scores, centred)
    for side, sample in zip(sides, (x, y), strict=True):
        z[side] = np.where(discrete, z[side], within_reach(z[side], sample))
    padding = _padding(z, pool.mixture, discrete)
    ends = [_normal(z, weights, padding) for weights in (pool.p, pool.q)]
    path = _Path.between(*ends)
    if path.divergence(0, math.pi / 2) < CHAIN + d * (d + 3) * sum(1 / n for n in independent):
        return None
    angles = path.angles()

    halves = [labels % 2 == half for half in range(2)]
    normals = [
        _normal(z, weights * half, padding).unbiased(size * (weights @ half))
        for half in halves
        for weights, size in zip((pool.p, pool.q), independent, strict=True)
    ]
    pairs = _stacked([_pairs(pool, z, labels, half, rng) for half in range(2)])
    links, key = len(angles) - 1, jax.random.key(rng.integers(2**31))
    which = np.repeat(np.arange(2), links)
    corrections, significant = jax.device_get(
        map_batch(
            Partial(_link, pairs, _stacked(normals), discrete, padding),
            which,
            (np.tile(angles[:-1], 2), np.tile(angles[1:], 2)),
            jax.random.split(key, 2 * links),
        )
    )

    def chain(normals: list[Normal], kept: np.ndarray) -> Telescope:
        own = jax.tree.map(lambda part: part[kept & significant], corrections)
        return Telescope(scores, _stacked(normals), own, 0.0, links, "")

    each = [evaluate(chain(normals[2 * h : 2 * h + 2], which == h), centred) for h in range(2)]
    held_out, values = np.where(halves[0], each[1], each[0]), (each[0] + each[1]) / 2
    # A far row is not to outweigh the rest.
    held_out[sides[0]] = np.minimum(
        held_out[sides[0]], within_reach(held_out[sides[0], None], x)[:, 0]
    )
    margin, gap = _doubts(pool, z, ends, discrete, rng)
    plain = evaluate(chain(normals, which < 0), centred)
    bounded = [
        np.clip(own, -math.log(x.size), held_out[sides[0]].max()) for own in (*each, plain, values)
    ]
    margin += abs(pool.p @ (bounded[0] - bounded[1])) + abs(pool.p @ (bounded[2] - bounded[3])) / 2
    if path.divergence(*angles[-2:]) > 2 * LINK:
        gap = gap or f"{MOST_LINKS} links are too few"
    whole = dataclasses.replace(
        chain(normals, which >= 0),
        scores=dataclasses.replace(scores, scaling=scaling),
        margin=float(margin),
        gap=gap,
    )
    return whole, Evaluation.of(pool, values, np.arange(len(values)), pool, held_out)


def _scaling(pool: Pool) -> Scaling:
    """That of y, or for a column that is constant there, that of both samples."""
    _, some = pool.thinned(np.random.default_rng(0))
    own, both = Scaling.of(some.points, some.q), Scaling.of(some.points, some.mixture)
    ranges = np.ptp(pool.points, axis=0)
    spread = np.where(both.spread > 0, both.spread, ranges)
    return Scaling(own.centre, np.where(own.spread > 0, own.spread, spread))


def _padding(z: np.ndarray, weights: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Variance for every normal: along what is flat in both samples, and in discrete columns."""
    flat = _flat_axes(z, weights)
    return flat @ flat.T + np.diag(discrete * (weights @ (z - weights @ z) ** 2))


def _flat_axes(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In columns, the directions along which the rows vary only by rounding."""
    covariance = np.atleast_2d(np.cov(z.T, aweights=weights))
    scales = np.sqrt(np.diag(covariance))
    scales[scales < 1e-14] = 1
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    return scales[:, None] * axes[:, variances < 1e-14]


def _normal(z: np.ndarray, weights: np.ndarray, padding: np.ndarray) -> Normal:
    rows = weights > 0
    length = padded_length(int(rows.sum()), coarse=True)
    own = padded(weights[rows] / weights.sum(), length)
    return jax.device_get(_normal_of(padded(z[rows], length), own, padding))


_normal_of = jit(Normal.of)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@dataclasses.dataclass(frozen=True)
class _Path:
    """The waymarks' normals, along axes where y's has variance 1 and x's has `variances`."""

    means: np.ndarray  # x's and y's
    variances: np.ndarray

    @classmethod
    def between(cls, x: Normal, y: Normal) -> "_Path":
        axes, deviations, _ = np.linalg.svd(np.linalg.solve(x.whitening.T, y.whitening.T).T)
        return cls(np.stack([x.mean, y.mean]) @ y.whitening.T @ axes, deviations**2)

    def divergence(self, first: float, second: float) -> float:
        """KL both ways between the waymarks at two angles."""
        mixes = np.array([[math.cos(angle), math.sin(angle)] for angle in (first, second)])
        gap, (a, b) = (
            (mixes[0] - mixes[1]) @ self.means,
            mixes[:, :1] ** 2 * self.variances + mixes[:, 1:] ** 2,
        )
        return float(((a - b) ** 2 / (a * b) + gap**2 * (1 / a + 1 / b)).sum() / 2)

    def angles(self) -> np.ndarray:
        """From 0 to π / 2, each as far from the last as one link reaches."""
        angles = [0.0]
        while len(angles) < MOST_LINKS and self.divergence(angles[-1], math.pi / 2) > LINK:
            low, high = -60.0, math.log(math.pi / 2 - angles[-1])  # of the step
            for _ in range(20):
                middle = (low + high) / 2
                far = self.divergence(angles[-1], angles[-1] + math.exp(middle)) > LINK
                low, high = (low, middle) if far else (middle, high)
            angles.append(angles[-1] + math.exp(low))
        return np.array([*angles, math.pi / 2])


def _pairs(
    pool: Pool, z: np.ndarray, labels: np.ndarray, half: int, rng: np.random.Generator
) -> Pairs:
    """Rows of one half, drawn by weight within each fold, and paired at random."""
    length = FEWEST_PAIRS if max(pool.sizes) <= 2 * FEWEST_PAIRS else MOST_PAIRS
    count = int(min(max(pool.sizes) / 2, length)) // FOLDS

    def drawn(weights: np.ndarray, fold: int) -> np.ndarray:
        rows = rng.permutation(np.flatnonzero((labels == 2 * fold + half) & (weights > 0)))
        below = np.cumsum(weights[rows])
        places = (np.arange(count) + rng.random()) / count * below[-1]
        return rng.permutation(rows[np.searchsorted(below, places)])

    x, y = (z[np.concatenate([drawn(w, fold) for fold in range(FOLDS)])] for w in (pool.p, pool.q))
    parts = (
        x,
        y,
        np.full(len(x), 1 / len(x)),
        rng.random(len(x)),
        np.repeat(np.arange(FOLDS), count),
    )
    return Pairs(*(padded(part, length) for part in parts))  # type: ignore[arg-type]


@jit
def _link(
    pairs: Pairs,
    ends: Normal,
    discrete: Array,
    padding: Array,
    half: Array,
    angles: Any,
    key: Array,
) -> tuple[Correction, Array]:
    pairs = jax.tree.map(lambda part: part[half], pairs)

    def normal(angle: Array) -> Normal:
        """At either end it is the sample's own, from all the rows of this half."""
        inner = Normal.of(pairs.waymark(angle, discrete), pairs.weights, padding)
        end = jax.tree.map(lambda part: part[2 * half + (angle > 0)], ends)
        return lax.cond((angle > 0) & (angle < math.pi / 2), lambda: inner, lambda: end)

    angles = jnp.stack(angles)
    return fit_link(pairs, angles, unstack(lax.map(normal, angles)), discrete, padding, key)


def _doubts(
    pool: Pool, z: np.ndarray, ends: Sequence[Any], discrete: np.ndarray, rng: np.random.Generator
) -> tuple[float, str]:
    """A margin for KL from y's noise and the samples' shapes, and any reason that none holds."""
    (x, y), of_x = pool.samples, pool.p > 0
    white = (z - ends[1].mean) @ ends[1].whitening.T
    # The influence of each row of y, through its normal, on the mean log-ratio of x.
    excess = (white[of_x].T * x.weights) @ white[of_x] - np.eye(z.shape[1])
    influence = white @ (pool.p @ white) + ((white @ excess) * white).sum(1) / 2
    margin = readout.Z * pool.difference(0 * influence, influence)[1]

    for own, other in zip(x.points.T, y.points.T, strict=True):
        value, share = heaviest_tie(own, x)
        if share > MOST_TIED and value not in other:
            return margin, f"{share:.1%} of x has a value that y lacks"
    smooth = z[:, ~discrete]
    if smooth.size and _flat_axes(smooth, pool.p).size > _flat_axes(smooth, pool.q).size:
        return margin, "x lies in fewer dimensions than y"
    spans = np.c_[z, np.linalg.norm(white, axis=1)]
    beyond = ((spans < spans[~of_x].min(0))[:, :-1].any(1)) | (spans > spans[~of_x].max(0)).any(1)
    if (share := pool.p @ beyond) > MOST_BEYOND + 4 * spans.shape[1] / y.size:
        return margin, f"{share:.1%} of x lies beyond all of y"
    for name, sample, rows in ("x", x, of_x), ("y", y, ~of_x):
        distance, kl = _from_normal(sample._replace(points=smooth[rows]), rng)
        if distance > 1:
            return margin, f"{name} has a shape that the links cannot follow"
        margin += 2 * kl
    return margin, ""


def _from_normal(sample: Data, rng: np.random.Generator) -> tuple[float, float]:
    """The default model's L1 and KL between a sample and its normal."""
    if not sample.points.size:
        return 0.0, 0.0
    _, some = Data(*sample[:3], sample.groups).thinned(CHECKED_ROWS, rng)
    n, d = some.points.shape
    flat = _flat_axes(some.points, some.weights)  # filled with noise, as the draws will be
    some = some._replace(points=some.points + rng.normal(size=(n, flat.shape[1])) @ flat.T)
    normal: Any = _normal(some.points, some.weights, np.zeros((d, d)))
    # The symmetric whitening keeps each coordinate close to its column.
    left, _, right = np.linalg.svd(normal.whitening * some.points.std(0))
    white = (some.points - normal.mean) @ normal.whitening.T @ left @ right
    groups = None if some.groups is None else some.groups.max() + 1 + np.arange(n)
    draws = Data(rng.normal(size=(n, d)), np.full(n, 1 / n), n, groups)
    _, evaluation = learn(Pool(some._replace(points=white), draws), rng)
    distance, kl = (readout.from_ratio(phi, evaluation).value for phi in (L1, KL))
    return distance, kl
