"""The two-sample test's statistic, under every labelling of the units.

It is the evidence for a log-ratio against none, to one Newton step of the logistic score, averaged
over many models and priors. With a normal prior of variance t on a feature's coefficient, a score s
of variance v has the log Bayes factor (s² t / (1 + t v) − log(1 + t v)) / 2.

A model is given by its features' centred sums over each unit, of the shape (units, features). A
labelling's score is half of their signed total. The shapes are padded, so that they seldom compile.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.data.ranks import TINY
from jaxbreg.estimators.padded import in_parts, padded, rounded_up
from jaxbreg.estimators.permutation.relabelling import Units

# An effect has this norm of t v over its features, which is near the least that can be detected.
STRENGTH = 16
# A dense effect may also be four times as weak, or as strong.
DENSE_STRENGTHS = STRENGTH * np.array([1 / 4, 1, 4])
# One Newton step overrates effects of a larger variance t, and single rows would then dominate.
LARGEST_PRIOR = 2.0
LARGEST_EXPONENT = 80.0  # Its exponential is still finite in float32.
# One compiled call takes this many features and labellings, and this many models.
WIDTH, MODELS = 256, 32
LEAST_WEIGHT = 0.02  # Blocks keep this weight beside pairs, in which a feature may never vary.

#: A function from the indices of some rows to their coordinates.
RowCoordinates = Callable[[np.ndarray], np.ndarray]


class Alternative(NamedTuple):
    """A model's sums, and the prior weights of two kinds of effect on its features.

    It is made from the pooled rows without their labels, so it treats every labelling alike. The
    weights share out the power, and cannot affect the level.

    Attributes:
        dense: the weight of a small effect of every feature. They should be nearly uncorrelated.
        sparse: the weight of an effect of any single feature.
        column: the column that it is a model of, or −1 for a model of several.
    """

    sums: np.ndarray
    dense: float = 0.0
    sparse: float = 0.0
    column: int = -1


def cell_sums(units: Units, cells: np.ndarray, count: int) -> np.ndarray:
    """For the indicators of cells 0 to `count` − 1. A row in none of them has the cell `count`."""
    places = units.places * (count + 1) + cells[units.rows]
    sums = np.bincount(places, units.counts, units.length * (count + 1))
    return _centred(sums.reshape(units.length, -1)[:, :count].astype(np.float32), units)


def feature_sums(
    units: Units,
    features: Callable[..., Array],
    coordinates: RowCoordinates,
    settings: Sequence[tuple[np.ndarray, ...]],
) -> np.ndarray:
    """For the `WIDTH` features of the rows' coordinates, at each of their settings."""
    sums = [jax.device_put(np.zeros((units.length, WIDTH), np.float32))] * len(settings)
    tiles = (in_parts(part, 2 * units.length) for part in (units.rows, units.places, units.counts))
    for rows, places, counts in zip(*tiles, strict=True):
        points = np.asarray(coordinates(rows), np.float32)
        points = padded(points, len(rows), padded_columns(points.shape[1]))
        tile = jax.device_put((places.astype(np.int32), counts.astype(np.float32), points))
        sums = [
            _add(features, old, *tile, setting) for old, setting in zip(sums, settings, strict=True)
        ]
        sums[-1].block_until_ready()  # Otherwise queued tiles would fill the memory.
    return _centred(np.hstack(sums), units)


def padded_columns(d: int) -> int:
    return rounded_up(d, 16, 4)


# The serial options leave the kernels' loop unvectorised on jax 0.10, and four times as slow.
@partial(jit, static_argnums=0)
def _add(
    features: Callable[..., Array],
    sums: Array,
    places: Array,
    counts: Array,
    points: Array,
    setting: tuple[Array, ...],
) -> Array:
    """The sums (units, features) with those of some more rows. Padding has the count 0."""
    terms = features(points.T, *setting).T * counts[:, None]
    return sums.at[places].add(terms, mode="promise_in_bounds")


def _centred(sums: np.ndarray, units: Units) -> np.ndarray:
    blocks = slice(units.blocks)
    mean = sums[blocks].sum(0, float) / max(units.sizes[blocks].sum(dtype=float), 1)
    sums -= units.sizes[:, None] * mean.astype(np.float32)
    return sums


def score_variances(sums: np.ndarray, units: Units) -> np.ndarray:
    """The variance of each feature's score over random labellings."""
    return np.einsum("u,uf,uf->f", units.label_variances, sums, sums).astype(float) + TINY


def log_evidence(
    alternatives: Iterable[Alternative], columns: int, units: Units, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The evidence from each column, and from the joint models, under each labelling."""
    tiles = jax.device_put([*in_parts(padded(signs, len(signs), units.length), WIDTH)])
    evidence = np.full((columns + 1, len(signs)), -LARGEST_EXPONENT)
    remaining = (model for model in alternatives if model.sums.size)
    while batch := list(itertools.islice(remaining, MODELS)):
        for model, logs in zip(batch, _log_factors(batch, units, tiles), strict=True):
            evidence[model.column] = np.logaddexp(evidence[model.column], logs[: len(signs)])
    return evidence[:-1], evidence[-1]


def _log_factors(
    batch: list[Alternative], units: Units, tiles: list[Array]
) -> Iterator[np.ndarray]:
    """Each model's Bayes factor times its prior weight, under each labelling in the tiles."""
    sums = _studentised(_weighted(np.hstack([model.sums for model in batch]), units), units)
    sizes = [model.sums.shape[1] for model in batch]
    owners = np.repeat(np.arange(len(batch)), sizes)
    # Beside a much longer sample one odd row would pass for strong evidence, so a score varies by
    # at least what one block can add to it.
    leverage = max(units.of_x, units.of_y) / max(units.blocks, 1)
    of_one_block = leverage * np.abs(sums[: units.blocks]).max(0, initial=0)
    variances = np.maximum(score_variances(sums, units), np.square(of_one_block))
    norms = np.sqrt(np.bincount(owners, variances**2))[owners]
    # The rows are for each strength of a dense effect, and last for a sparse one.
    priors = np.vstack([DENSE_STRENGTHS[:, None] / norms, STRENGTH / variances])
    priors = np.minimum(priors, LARGEST_PRIOR)
    factors, occam = priors / (1 + priors * variances) / 2, np.log1p(priors * variances) / 2
    members = owners == np.arange(MODELS)[:, None]
    dense, shares = members[:, None] * factors[:-1], members * np.exp(-occam[-1])
    totals = np.zeros((MODELS, len(priors), len(tiles) * WIDTH))
    by_feature = sums, dense.reshape(-1, len(owners)), factors[-1], shares
    parts = (in_parts(np.asarray(array, np.float32), WIDTH, -1) for array in by_feature)
    for part in zip(*parts, strict=True):
        on_device = jax.device_put(part)
        totals += np.concatenate([_gains(signs, *on_device) for signs in tiles], -1)
    for k, (model, size) in enumerate(zip(batch, sizes, strict=True)):
        logs = totals[k, :-1] - (occam[:-1] @ members[k])[:, None]
        largest = logs.max(0)
        with np.errstate(divide="ignore"):
            of_dense = largest + np.log(model.dense * np.exp(logs - largest).mean(0))
            of_sparse = np.log(model.sparse * totals[k, -1] / size)
        yield np.logaddexp(of_dense, of_sparse)


def _weighted(sums: np.ndarray, units: Units) -> np.ndarray:
    """The sums with blocks weighted by inverse variance, since a pair cancels more noise."""
    if not (units.blocks and units.pairs):
        return sums
    blocks, pairs = np.split(np.arange(units.length), [units.blocks])
    factors, rows = units.label_variances, np.bincount(units.places, np.abs(units.counts))
    of_blocks, of_pairs = (
        factors[kind] @ np.square(sums[kind]) / (factors * padded(rows, units.length))[kind].sum()
        for kind in (blocks, pairs)
    )
    sums[blocks] *= np.clip(of_pairs / (of_blocks + TINY), LEAST_WEIGHT, 1)
    return sums


def _studentised(sums: np.ndarray, units: Units) -> np.ndarray:
    """Sums whose true labelling scores no higher, in standard errors, than by Welch's variance.

    Copies can make the smaller sample's blocks vary more, which random labellings understate.
    """
    if not units.has_copies:
        return sums
    of_x, of_y = units.of_x, units.of_y
    contrast = np.repeat([of_y, -of_x], [of_x, of_y]).astype(np.float32) / (of_x + of_y)
    contrast = padded(contrast, units.length)
    welch = np.square(contrast) @ np.square(sums) + TINY
    excess = 1 - np.sqrt(np.minimum(score_variances(sums, units) / welch, 1)).astype(np.float32)
    return sums - np.outer(contrast / (contrast @ contrast), excess * (contrast @ sums))


@partial(jit, serial=True)
def _gains(signs: Array, sums: Array, dense: Array, sparse: Array, shares: Array) -> Array:
    """Σ dense · score² for each strength, and then Σ shares · exp(sparse · score²).

    The shape is (models, strengths + 1, labellings).

    Args:
        signs: (labellings, units), 1 for x and −1 for y.
        dense, sparse, shares: (models × strengths, features), (features,) and (models, features).
    """
    squares = jnp.square(signs.astype(sums.dtype) @ sums / 2)
    factors = jnp.exp(jnp.minimum(squares * sparse[None], LARGEST_EXPONENT))
    of_dense = (squares @ dense.T).T.reshape(MODELS, -1, len(signs))
    return jnp.concatenate([of_dense, (factors @ shares.T).T[:, None]], 1)
