"""A ratio of samples that barely overlap, as a product of ratios of waymarks between them.

Each link is a ratio of normals times a kernel correction. In the product the waymarks' normals
cancel, which leaves those of x and of y, and the corrections. A chain is fitted to each half of
the rows, and evaluated on the other half.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.kernels.problem import FOLDS
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.thinning import random_stream
from jaxbreg.core.tiles import padded_length
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators import readout
from jaxbreg.estimators.fitted import STATIC, Function, evaluate
from jaxbreg.estimators.kernels.normal_scores import (
    NormalScores,
    dequantised,
    discrete_columns,
    heaviest_tie,
    winsorised,
)
from jaxbreg.estimators.kernels.waymarks import (
    FLAT_VARIANCE,
    LINK_DIVERGENCE,
    MOST_LINKS,
    Correction,
    Normal,
    Pairs,
    WaymarkPath,
    fit_link,
)
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.padded import in_float64, padded
from jaxbreg.estimators.phi import KL, L1
from jaxbreg.estimators.readout import Estimate, Evaluation

#: A chain is needed only if the samples' normals are this Jeffreys divergence apart, beyond noise.
CHAIN_DIVERGENCE = 3.0
#: To estimate its normal, each sample needs this many rows, and so many more for each column.
ROWS_FOR_NORMAL, ROWS_A_COLUMN = 40, 8
#: Each sample is compared with its normal on at most this many rows.
CHECKED_ROWS = 4000
#: Nothing bounds KL if x has over these shares at a value that y lacks, or beyond y's range.
MOST_TIED, MOST_BEYOND = 0.02, 0.1
LARGEST_SCORE = 1e30  # The eighth power of a normal score, in the margin's variance, stays finite.

T = TypeVar("T")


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
        return f"{chain}; the links cannot bridge the samples, as {self.gap}" if self.gap else chain

    def __call__(self, points: Array) -> Array:
        z = self.scores(points)
        logs = lax.map(lambda normal: normal.log(z), self.normals)
        total = (logs[::2] - logs[1::2]).sum(0)
        total = lax.scan(lambda total, link: (total + link(z), None), total, self.corrections)[0]
        return total / (len(logs) // 2)


def fit_telescope(pool: Pool, rng: np.random.Generator) -> tuple[Function, Evaluation]:
    """The default model is fitted instead if one link would do, or the rows are too few."""
    with in_float64():
        return _chained(*pool.in_folds(2 * FOLDS, rng), rng) or learn(pool, rng)


def kl_of_chain(chain: Telescope, evaluation: Evaluation) -> Estimate:
    """The mean held-out log-ratio of x. The lower end is the usual variational bound."""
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
    """Rows of even `labels` fit one chain and rows of odd ones another, each in `FOLDS` folds."""
    scaling, sizes = _scaling(pool), pool.sizes / pool.design_effects().max(0)
    d = len(scaling.kept)
    has_every_fold = all(len(np.unique(side)) == 2 * FOLDS for side in pool.by_sample(labels))
    if not d or not has_every_fold or min(sizes) < ROWS_FOR_NORMAL + ROWS_A_COLUMN * d:
        return None

    # The rows are centred before they are jittered, or a column's offset would absorb the jitter.
    discrete = discrete_columns(pool.y)[scaling.varying]
    centred = dequantised(scaling(pool.points), discrete, rng)
    scores = NormalScores.of(pool.y._replace(points=pool.by_sample(centred)[1]), discrete)
    z = evaluate(scores, centred).clip(-LARGEST_SCORE, LARGEST_SCORE)
    z = np.where(discrete, z, np.concatenate([*map(winsorised, pool.by_sample(z), pool.samples)]))
    added = _added_covariance(z, pool.mixture, discrete)
    of_x, of_y = (_normal(z, weights, added) for weights in (pool.p, pool.q))
    path, noise = WaymarkPath.between(of_x, of_y), d * (d + 3) * (1 / sizes).sum()
    if path.divergence(0, math.pi / 2) < CHAIN_DIVERGENCE + noise:
        return None

    angles, halves = path.angles(), [labels % 2 == 0, labels % 2 == 1]
    normals = [
        _normal(z, weights * half, added).unbiased(size * (weights @ half))
        for half in halves
        for weights, size in zip((pool.p, pool.q), sizes, strict=True)
    ]
    pairs = [Pairs.of(pool, z, np.where(half, labels // 2, -1), rng) for half in halves]
    links = len(angles) - 1
    half_of_link = np.repeat(np.arange(2), links)
    corrections, significant = jax.device_get(
        map_batch(
            Partial(fit_link, _stacked(pairs), _stacked(normals), discrete, added),
            half_of_link,
            np.tile(np.c_[angles[:-1], angles[1:]], (2, 1)),
            jax.random.split(jax.random.key(rng.integers(2**31)), 2 * links),
        )
    )

    def chain(normals: list[Normal], kept: np.ndarray) -> Telescope:
        chosen = jax.tree.map(lambda part: part[kept], corrections)
        return Telescope(scores, _stacked(normals), chosen, 0.0, links, "")

    first = evaluate(chain(normals[:2], significant & (half_of_link == 0)), centred)
    second = evaluate(chain(normals[2:], significant & (half_of_link == 1)), centred)
    normals_only = evaluate(chain(normals, np.zeros_like(significant)), centred)
    values, held_out = (first + second) / 2, np.where(halves[0], second, first)
    # A few far rows of x could otherwise dominate the mean of their log-ratios.
    on_x = held_out[: len(pool.x.points)]
    on_x[:] = np.minimum(on_x, winsorised(on_x[:, None], pool.x)[:, 0])

    def kl(logs: np.ndarray) -> float:
        return pool.p @ np.clip(logs, -math.log(pool.x.size), on_x.max())

    margin, gap = _margin_and_gap(pool, z, of_y, discrete, rng)
    margin += abs(kl(first) - kl(second)) + abs(kl(normals_only) - kl(values)) / 2
    if not gap and path.divergence(*angles[-2:]) > 2 * LINK_DIVERGENCE:
        gap = f"{MOST_LINKS} links are too few"
    whole = dataclasses.replace(
        chain(normals, significant),
        scores=dataclasses.replace(scores, scaling=scaling),
        margin=float(margin),
        gap=gap,
    )
    return whole, Evaluation(pool, values, held_out)


def _scaling(pool: Pool) -> Scaling:
    """The scaling of y. A column that is constant in y takes its spread from both samples."""
    _, some = pool.thinned(random_stream())
    of_y, of_both = Scaling.of(some.points, some.q), Scaling.of(some.points, some.mixture)
    fallback = np.where(of_both.spread > 0, of_both.spread, np.ptp(pool.points / 2, axis=0))
    return Scaling(of_y.centre, np.where(of_y.spread > 0, of_y.spread, fallback))


def _added_covariance(z: np.ndarray, weights: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """Every normal gets this variance in discrete columns, and where both samples are flat."""
    flat = _flat_axes(z, weights)
    return flat @ flat.T + np.diag(discrete * (weights @ (z - weights @ z) ** 2))


def _flat_axes(z: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A matrix whose columns are the directions along which the rows vary only by rounding."""
    covariance = np.atleast_2d(np.cov(z.T, aweights=weights))
    scales = np.sqrt(np.diag(covariance))
    scales[scales < FLAT_VARIANCE] = 1
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    return scales[:, None] * axes[:, variances < FLAT_VARIANCE]


def _normal(z: np.ndarray, weights: np.ndarray, added_covariance: np.ndarray) -> Normal:
    rows = weights > 0
    length = padded_length(int(rows.sum()), coarse=True)
    shares = padded(weights[rows] / weights.sum(), length)
    return jax.device_get(_normal_of(padded(z[rows], length), shares, added_covariance))


_normal_of = jit(Normal.of)


def _stacked(trees: Sequence[T]) -> T:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _margin_and_gap(
    pool: Pool, z: np.ndarray, of_y: Normal, discrete: np.ndarray, rng: np.random.Generator
) -> tuple[float, str]:
    """A margin for KL from y's noise and the samples' shapes, and any reason that none holds."""
    (x, y), in_x = pool.samples, pool.p > 0
    white = (z - np.asarray(of_y.mean)) @ np.asarray(of_y.whitening).T
    # Each row of y has this influence, through y's normal, on the mean log-ratio of x.
    excess = (white[in_x].T * x.weights) @ white[in_x] - np.eye(z.shape[1])
    influence = white @ (pool.p @ white) + ((white @ excess) * white).sum(1) / 2
    margin = readout.Z * pool.difference(0 * influence, influence)[1]

    for x_column, y_column in zip(x.points.T, y.points.T, strict=True):
        value, share = heaviest_tie(x_column, x)
        if share > MOST_TIED and value not in y_column:
            return margin, f"{share:.1%} of x has a value that y lacks"
    smooth = z[:, ~discrete]
    if smooth.size and _flat_axes(smooth, pool.p).size > _flat_axes(smooth, pool.q).size:
        return margin, "x lies in fewer dimensions than y"
    spans = np.c_[z, np.linalg.norm(white, axis=1)]
    beyond = (z < z[~in_x].min(0)).any(1) | (spans > spans[~in_x].max(0)).any(1)
    if (share := pool.p @ beyond) > MOST_BEYOND + 4 * spans.shape[1] / y.size:
        return margin, f"{share:.1%} of x lies beyond all of y"
    for name, sample, points in zip("xy", pool.samples, pool.by_sample(smooth), strict=True):
        distance, kl = _from_normal(sample._replace(points=points), rng)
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
    # Flat directions are filled with noise, as they are in the normal's draws.
    flat = _flat_axes(some.points, some.weights)
    some = some._replace(points=some.points + rng.normal(size=(n, flat.shape[1])) @ flat.T)
    mean, whitening, _ = map(np.asarray, _normal(some.points, some.weights, np.zeros((d, d))))
    # The symmetric whitening keeps each coordinate close to its column.
    left, _, right = np.linalg.svd(whitening * some.points.std(0))
    white = (some.points - mean) @ whitening.T @ left @ right
    groups = None if some.groups is None else some.groups.max() + 1 + np.arange(n)
    draws = Data(rng.normal(size=(n, d)), np.full(n, 1 / n), n, groups)
    _, evaluation = learn(Pool(some._replace(points=white), draws), rng)
    distance, kl = (readout.from_ratio(phi, evaluation).value for phi in (L1, KL))
    return distance, kl
