"""The two-sample test's statistic, under every labelling of the rows.

It is the evidence for a log-ratio against none, to one Newton step of the logistic score, averaged
over many models and ridges. With a normal prior of variance t on a feature's coefficient, a score s
of variance v has the log Bayes factor (s² t / (1 + t v) − log(1 + t v)) / 2.
"""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.estimators.padded import in_parts, padded
from jaxbreg.estimators.permutation.unit_sums import WIDTH, UnitSums

# These norms of t v over a model's features give effects near the least that can be detected.
STRENGTHS = np.array([2.0, 6.0, 18.0, 54.0])
SPARSE_STRENGTH = 16.0
# One Newton step overrates effects of a larger variance t, and single rows would then dominate.
LARGEST_PRIOR = 2.0
NO_EVIDENCE = -1000.0
LARGEST_EXPONENT = 80.0  # Its exponential is still finite in float32.
LABELLINGS, MODELS = 256, 32  # One compiled call scores this many of each.


class Alternative(NamedTuple):
    """A model's features summed over units, and the prior weights of two kinds of effect on them.

    It is made from the pooled rows without their labels, so it treats every labelling alike.

    Attributes:
        sums: shape (units, features).
        dense: the weight of a small effect of every feature. They should be nearly uncorrelated.
        sparse: the weight of an effect of any single feature.
        column: the column that it is a model of, or −1 for a model of several.
    """

    sums: np.ndarray
    dense: float = 0.0
    sparse: float = 0.0
    column: int = -1

    def scaled(self, share: float) -> "Alternative":
        return self._replace(dense=share * self.dense, sparse=share * self.sparse)


def components(sums: np.ndarray, summed: UnitSums) -> np.ndarray:
    """The principal components of some features, largest first, less those of rounding."""
    mixes = sums @ np.linalg.eigh(sums.T @ sums)[1][:, ::-1]
    variances = summed.variances(mixes)
    return mixes[:, variances >= 1e-5 * variances.max()]


def smooth_tests(
    components: np.ndarray, weights: dict[int, float], summed: UnitSums
) -> Iterator[Alternative]:
    """Neyman's smooth tests: the first k components made equally large, for each k in `weights`.

    A kernel's own spectrum would spend most of the prior on what wider kernels cover.
    """
    variances = summed.variances(components) + 1e-12
    equal = components * np.sqrt(variances[0] / variances).astype(np.float32)
    for count, weight in weights.items():
        yield Alternative(equal[:, :count], weight)


def log_evidence(
    alternatives: Iterable[Alternative], columns: int, summed: UnitSums, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The evidence from each column, and from the joint models, under each labelling."""
    tiles = jax.device_put([*in_parts(padded(signs, len(signs), summed.length), LABELLINGS)])
    evidence = np.full((columns + 1, len(signs)), NO_EVIDENCE)
    remaining = (model for model in alternatives if model.sums.size)
    while batch := list(itertools.islice(remaining, MODELS)):
        for model, logs in zip(batch, _log_factors(batch, summed, tiles), strict=True):
            evidence[model.column] = np.logaddexp(evidence[model.column], logs[: len(signs)])
    return evidence[:-1], evidence[-1]


def _log_factors(
    batch: list[Alternative], summed: UnitSums, tiles: list[Array]
) -> Iterator[np.ndarray]:
    """Each model's Bayes factor times its prior weight, under each labelling in the tiles."""
    sums = summed.studentised(summed.weighted(np.hstack([model.sums for model in batch])))
    sizes = [model.sums.shape[1] for model in batch]
    owners = np.repeat(np.arange(len(batch)), sizes)
    variances = np.maximum(summed.noise(sums), 1e-12)
    norms = np.sqrt(np.bincount(owners, variances**2))[owners]
    # The rows are for each strength of a dense effect, and last for a sparse one.
    priors = np.vstack([STRENGTHS[:, None] / norms, SPARSE_STRENGTH / variances])
    priors = np.minimum(priors, LARGEST_PRIOR)
    factors, occam = priors / (1 + priors * variances) / 2, np.log1p(priors * variances) / 2
    members = owners == np.arange(MODELS)[:, None]
    dense, shares = members[:, None] * factors[:-1], members * np.exp(-occam[-1])
    totals = np.zeros((MODELS, len(priors), len(tiles) * LABELLINGS))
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
