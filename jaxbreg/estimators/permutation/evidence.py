"""The two-sample test's statistic, under every labelling of the rows.

It is the evidence for a log-ratio against none, to one Newton step of the logistic score, averaged
over many models and ridges. With a normal prior of variance t on a feature's coefficient, a score s
of variance v has the log Bayes factor (s² t / (1 + t v) − log(1 + t v)) / 2.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.permutation.alternative import Alternative
from jaxbreg.estimators.permutation.unit_sums import WIDTH, UnitSums

# These norms of t v over a model's features give effects near the least that can be detected.
STRENGTHS = np.array([2.0, 6.0, 18.0, 54.0])
SPARSE_STRENGTH = 16.0
# One Newton step overrates effects of a larger variance t, and single rows would then dominate.
LARGEST_PRIOR = 2.0
NO_EVIDENCE = -1000.0
LARGEST_EXPONENT = 80.0  # Its exponential is still finite in float32.
LABELLINGS, MODELS = 256, 32  # One compiled call scores this many of each.


class _BayesFactor:
    """An alternative's weights on the squared scores, and the totals that they have given."""

    def __init__(self, alternative: Alternative, summed: UnitSums) -> None:
        sums = summed.studentised(summed.weighted(alternative.sums))
        self.alternative = alternative._replace(sums=sums)
        variances = np.maximum(summed.noise(self.alternative.sums), 1e-12)[:, None]
        prior = np.minimum(STRENGTHS / np.sqrt(np.square(variances).sum()), LARGEST_PRIOR)
        self.dense = prior / (1 + prior * variances) / 2
        self.dense_total: np.ndarray = -np.log1p(prior * variances).sum(0)[:, None] / 2
        prior = np.minimum(SPARSE_STRENGTH / variances, LARGEST_PRIOR)
        self.sparse = (prior / (1 + prior * variances) / 2)[:, 0]
        self.shares = (1 + prior * variances)[:, 0] ** -0.5 / len(variances)
        self.sparse_total: np.ndarray = np.zeros(())

    def log_evidence(self) -> np.ndarray:
        _, dense, sparse, *_ = self.alternative
        largest = self.dense_total.max(0)
        mean = np.exp(self.dense_total - largest).mean(0)
        with np.errstate(divide="ignore"):
            return np.logaddexp(largest + np.log(dense * mean), np.log(sparse * self.sparse_total))


class _Placement(NamedTuple):
    """Some of a model's features, and their places among those that are scored together."""

    model: _BayesFactor
    features: slice
    places: slice


def log_evidence(
    alternatives: Iterable[Alternative], columns: int, summed: UnitSums, signs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The evidence from each column, and from the joint models, under each labelling."""
    evidence = np.full((columns + 1, len(signs)), NO_EVIDENCE)
    for model in _scored(alternatives, summed, signs):
        column = model.alternative.column
        evidence[column] = np.logaddexp(evidence[column], model.log_evidence())
    return evidence[:-1], evidence[-1]


def _scored(
    alternatives: Iterable[Alternative], summed: UnitSums, signs: np.ndarray
) -> Iterator[_BayesFactor]:
    tiles = [
        jax.device_put(padded(signs[first : first + LABELLINGS], LABELLINGS, summed.length))
        for first in range(0, len(signs), LABELLINGS)
    ]
    for parts in _packed(_BayesFactor(alternative, summed) for alternative in alternatives):
        sums = np.zeros((summed.length, WIDTH), np.float32)
        dense = np.zeros((WIDTH, MODELS, len(STRENGTHS)), np.float32)
        sparse, members = np.zeros(WIDTH, np.float32), np.zeros((WIDTH, MODELS), np.float32)
        for k, (model, features, places) in enumerate(parts):
            sums[:, places] = model.alternative.sums[:, features]
            dense[places, k], sparse[places] = model.dense[features], model.sparse[features]
            members[places, k] = model.shares[features]
        arguments = jax.device_put((sums, dense.reshape(WIDTH, -1), sparse, members))
        by_tile = zip(*(_gains(tile, *arguments) for tile in tiles), strict=True)
        of_dense, of_sparse = (np.hstack(totals)[:, : len(signs)] for totals in by_tile)
        of_dense = of_dense.reshape(MODELS, len(STRENGTHS), -1)
        for k, (model, features, _) in enumerate(parts):
            model.dense_total = model.dense_total + of_dense[k]
            model.sparse_total = model.sparse_total + of_sparse[k].astype(float)
            if features.stop == len(model.sparse):
                yield model


def _packed(models: Iterable[_BayesFactor]) -> Iterator[list[_Placement]]:
    """Up to `WIDTH` features of up to `MODELS` models at a time."""
    parts: list[_Placement] = []
    used = 0
    for model in models:
        first = 0
        while count := min(len(model.sparse) - first, WIDTH - used):
            parts.append(_Placement(model, slice(first, first + count), slice(used, used + count)))
            first, used = first + count, used + count
            if used == WIDTH or len(parts) == MODELS:
                yield parts
                parts, used = [], 0
    if parts:
        yield parts


@partial(jit, serial=True)
def _gains(
    signs: Array, sums: Array, dense: Array, sparse: Array, members: Array
) -> tuple[Array, Array]:
    """Σ dense · score² and Σ exp(sparse · score²) over each model's features.

    Their shapes are (outputs, labellings) and (models, labellings).

    Args:
        signs: (labellings, units), 1 for x and −1 for y.
        dense, sparse: (features, outputs) and (features,).
        members: (features, models), the weights of the second sum.
    """
    squares = jnp.square(signs.astype(sums.dtype) @ sums / 2)
    factors = jnp.exp(jnp.minimum(squares * sparse[None], LARGEST_EXPONENT))
    return (squares @ dense).T, (factors @ members).T
