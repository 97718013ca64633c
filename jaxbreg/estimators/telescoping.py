"""A ratio of samples that barely overlap, as a product of ratios of waymarks between them.

Each link is a ratio of normals times a kernel correction. In the product the waymarks' normals
cancel, which leaves those of x and of y, and the corrections. A chain is fitted to each half of
the rows, and evaluated on the other half. Outliers would spoil the normals, so the chains leave
them out. They share one ratio, which the function takes only as far out as they lie.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.kernels.problem import FOLDS
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.standardise import far_distance
from jaxbreg.core.thinning import random_stream
from jaxbreg.core.tiles import padded_length
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling, outlying
from jaxbreg.estimators import readout
from jaxbreg.estimators.fitted import STATIC, Function, evaluate
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.padded import in_float64, padded
from jaxbreg.estimators.readout import KL, L1, Estimate, Evaluation
from jaxbreg.estimators.waymarks import (
    FLAT_VARIANCE,
    LARGEST_WHITENED,
    LINK_DIVERGENCE,
    MOST_LINKS,
    Correction,
    Normal,
    NormalScores,
    Pairs,
    dequantised,
    discrete_columns,
    fit_link,
    heaviest_tie,
    jeffreys_between,
    waymark_angles,
)

#: A chain is needed only if the samples' normals are this Jeffreys divergence apart, beyond noise.
CHAIN_DIVERGENCE = 3.0
#: To estimate its normal, each sample needs this many rows, and so many more for each column.
ROWS_FOR_NORMAL, ROWS_A_COLUMN = 40, 8
#: Nothing bounds KL if x has over these shares at a value that y lacks, or beyond y's range. The
#: second is also the most of a sample that is left out as outliers.
MOST_TIED, MOST_BEYOND = 0.02, 0.1
#: A chain with a lower held-out score, in nats a row, tells nearly every row's sample. The samples
#: are then too far apart for one ratio to do better.
CLEAR_SCORE = 0.1
SHAPE_ROWS = 4096  # So many rows show any departure from a normal that would mislead the links.
LARGEST_SCORE = 1e30  # The eighth power of a normal score, in the margin's variance, stays finite.

T = TypeVar("T")


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Telescope:
    """log(p / q) as the mean of some chains.

    Attributes:
        normals: along a leading axis, x's and then y's for each chain.
        corrections: along a leading axis, those of all the chains' links that were significant.
        far_log: the value among the outliers, or None if they lie in no region of their own.
        far_radii: (2,) that region lies beyond these whitened distances from x's normal and y's.
        between_radii: (2,) a point within both of these lies between the samples, and is not in it.
        margin: how far KL may lie above its estimate, besides the error of a mean over x.
        gap: why the links cannot bridge the samples, or "".
    """

    scores: NormalScores
    normals: Normal
    corrections: Correction
    far_log: float | None
    far_radii: np.ndarray | None
    between_radii: np.ndarray | None
    margin: float
    links: int = dataclasses.field(metadata=STATIC)
    gap: str = dataclasses.field(metadata=STATIC)

    def describe(self, names: Sequence[str]) -> str:
        count = len(self.corrections.offset)
        chain = f"telescoping; 2 chains of {self.links} ratios of normals, {count} with kernels"
        return f"{chain}; the links cannot bridge the samples, as {self.gap}" if self.gap else chain

    def __call__(self, points: Array) -> Array:
        z = self.scores(points)
        squares = lax.map(lambda normal: normal.squared_distances(z), self.normals)
        logs = self.normals.level[:, None] - squares / 2
        total = (logs[::2] - logs[1::2]).sum(0)
        total = lax.scan(lambda total, link: (total + link(z), None), total, self.corrections)[0]
        total /= len(logs) // 2
        if self.far_log is None or self.far_radii is None or self.between_radii is None:
            return total
        is_beyond = (squares[:2] > self.far_radii[:, None] ** 2).all(0)
        is_between = (squares[:2] < self.between_radii[:, None] ** 2).all(0)
        return jnp.where(is_beyond & ~is_between, self.far_log, total)


def fit_telescope(pool: Pool, rng: np.random.Generator) -> tuple[Function, Evaluation]:
    """The default model is fitted instead if one link would do, or the rows are too few.

    It also replaces a chain that cannot bridge the samples, if held-out rows gain beyond noise.
    """
    with in_float64():
        chained = _chained(*pool.in_folds(2 * FOLDS, rng), rng)
    if chained is None:
        return learn(pool, rng)
    chain, evaluation = chained
    if not chain.gap or (loss := evaluation.logistic_score(evaluation.held_out)) < CLEAR_SCORE:
        return chained
    learnt = _, rival = learn(pool, rng)
    gain = loss - rival.logistic_score(rival.held_out)
    return learnt if gain > sum(pool.sizes) ** -0.5 else chained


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
    whole: Pool, all_labels: np.ndarray, rng: np.random.Generator
) -> tuple[Telescope, Evaluation] | None:
    """Rows of even labels fit one chain and rows of odd ones another, each in `FOLDS` folds."""
    scaling = _scaling(whole)
    if not (d := len(scaling.kept)):
        return None
    # The rows are centred before they are jittered, or a column's offset would absorb the jitter.
    discrete = discrete_columns(whole.y)[scaling.varying]
    centred = dequantised(scaling(whole.points), discrete, rng)
    y = whole.y._replace(points=whole.by_sample(centred)[1])
    # The map is there to draw in a heavy tail, so it ignores only what is far on a log scale.
    scores = NormalScores.of(y.only(~outlying(y, MOST_BEYOND, np.log1p)), discrete)
    all_z = evaluate(scores, centred).clip(-LARGEST_SCORE, LARGEST_SCORE)
    mapped = zip(whole.samples, whole.by_sample(all_z), strict=True)
    is_outlier = np.concatenate([outlying(s._replace(points=z), MOST_BEYOND) for s, z in mapped])
    pool, labels, z = whole.only(~is_outlier), all_labels[~is_outlier], all_z[~is_outlier]
    sizes = pool.sizes / pool.design_effects().max(0)
    has_every_fold = all(len(np.unique(side)) == 2 * FOLDS for side in pool.by_sample(labels))
    if not has_every_fold or min(sizes) < ROWS_FOR_NORMAL + ROWS_A_COLUMN * d:
        return None

    added = _added_covariance(z, pool.mixture, discrete)
    of_x, of_y = (_normal(z, weights, added) for weights in (pool.p, pool.q))
    divergence, noise = jeffreys_between(of_x, of_y), d * (d + 3) * (1 / sizes).sum()
    if divergence(0, math.pi / 2) < CHAIN_DIVERGENCE + noise:
        return None

    angles, halves = waymark_angles(divergence), [labels % 2 == 0, labels % 2 == 1]
    masses = whole.p @ ~is_outlier, whole.q @ ~is_outlier
    normals = [
        _normal(z, weights * half, added).unbiased(size * (weights @ half), mass)
        for half in halves
        for weights, size, mass in zip((pool.p, pool.q), sizes, masses, strict=True)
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
        return Telescope(scores, _stacked(normals), chosen, None, None, None, 0.0, links, "")

    first = evaluate(chain(normals[:2], significant & (half_of_link == 0)), centred)
    second = evaluate(chain(normals[2:], significant & (half_of_link == 1)), centred)
    normals_only = evaluate(chain(normals, np.zeros_like(significant)), centred)
    is_far, far_radii, between_radii = _far_rows(all_z, is_outlier, of_x, of_y)
    far_log = math.log(np.divide(*np.array([whole.p, whole.q]) @ is_far + 1 / sum(whole.sizes)))
    first, second, normals_only = np.where(is_far, far_log, [first, second, normals_only])
    values = (first + second) / 2
    evaluation = Evaluation(whole, values, np.where(all_labels % 2, first, second))

    def kl(logs: np.ndarray) -> float:
        return whole.p @ np.maximum(logs, -math.log(whole.x.size))

    margin, gap = _margin_and_gap(pool, z, of_y, discrete, rng)
    margin += abs(kl(first) - kl(second)) + abs(kl(normals_only) - kl(values)) / 2
    # The links did not see x's outliers, whose log-ratio may be anything within ± log n.
    margin += 2 * (1 - masses[0]) * math.log(whole.x.size)
    if not gap and (share := whole.p @ (is_outlier & evaluation.far_outside())):
        gap = f"{share:.1%} of x lies beyond all of y"
    if not gap and divergence(*angles[-2:]) > 2 * LINK_DIVERGENCE:
        gap = f"{MOST_LINKS} links are too few"
    function = dataclasses.replace(
        chain(normals, significant),
        scores=dataclasses.replace(scores, scaling=scaling),
        far_log=None if far_radii is None else far_log,
        far_radii=far_radii,
        between_radii=between_radii,
        margin=float(margin),
        gap=gap,
    )
    return function, evaluation


def _far_rows(
    z: np.ndarray, is_outlier: np.ndarray, of_x: Normal, of_y: Normal
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """A mask of the outliers far from both normals, and `Telescope`'s two pairs of radii."""

    def distances(rows: np.ndarray) -> np.ndarray:
        white = [(rows - normal.mean) @ normal.whitening.T for normal in (of_x, of_y)]
        return np.linalg.norm(white, axis=2).T

    is_far, least = is_outlier.copy(), far_distance(z.shape[1])
    is_far[is_outlier] = (distances(z[is_outlier]) > least).all(1)
    far, between = distances(z[is_far]), np.diag(distances(np.array([of_y.mean, of_x.mean])))
    if not len(far := far[(far >= between).any(1)]):
        return is_far, None, None
    # The region begins halfway to the nearest of them, so that new rows like it are inside.
    return is_far, np.maximum(np.minimum(far.min(0), LARGEST_WHITENED) / 2, least), between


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
    _, some = Data(*sample[:3], sample.groups).thinned(SHAPE_ROWS, rng)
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
