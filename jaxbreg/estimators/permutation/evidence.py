"""The two-sample test's statistic, under every labelling of the rows.

It is the evidence for a log-ratio against none, to one Newton step of the logistic score, averaged
over many models and ridges. With a normal prior of variance t on a feature's coefficient, a score s
of variance v has the log Bayes factor (s² t / (1 + t v) − log(1 + t v)) / 2.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.permutation.alternative import Alternative
from jaxbreg.estimators.permutation.sums import gains
from jaxbreg.estimators.permutation.unit_sums import WIDTH, UnitSums

# The Euclidean norms of t v over a model's features: effects near the least that can be detected.
STRENGTHS = np.array([2.0, 6.0, 18.0, 54.0])
SPARSE_STRENGTH = 16.0
# The most for t. One Newton step overrates larger effects, and single rows would dominate.
LARGEST_PRIOR = 2.0
NO_EVIDENCE = -1000.0
LABELLINGS, MODELS = 256, 32  # at a time


class _Model:
    """An alternative's weights on the squared scores, and the totals that they have given."""

    def __init__(self, alternative: Alternative, summed: UnitSums) -> None:
        sums = summed.studentised(summed.weighted(alternative.sums))
        self.alternative = alternative._replace(sums=sums)
        variances = np.maximum(summed.noise(self.alternative.sums), 1e-12)[:, None]
        prior = np.minimum(STRENGTHS / np.sqrt(np.square(variances).sum()), LARGEST_PRIOR)
        self.dense = prior / (1 + prior * variances) / 2
        self.dense_total: Any = -np.log1p(prior * variances).sum(0)[:, None] / 2
        prior = np.minimum(SPARSE_STRENGTH / variances, LARGEST_PRIOR)
        self.sparse = (prior / (1 + prior * variances) / 2)[:, 0]
        self.shares = (1 + prior * variances)[:, 0] ** -0.5 / len(variances)
        self.sparse_total: Any = 0.0

    def log_evidence(self) -> np.ndarray:
        _, dense, sparse, *_ = self.alternative
        largest = self.dense_total.max(0)
        mean = np.exp(self.dense_total - largest).mean(0)
        with np.errstate(divide="ignore"):
            return np.logaddexp(largest + np.log(dense * mean), np.log(sparse * self.sparse_total))


class _Part(NamedTuple):
    """Some of a model's features, and their places among those that are scored together."""

    model: _Model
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
) -> Iterator[_Model]:
    tiles = [
        jax.device_put(padded(signs[first : first + LABELLINGS], LABELLINGS, summed.length))
        for first in range(0, len(signs), LABELLINGS)
    ]
    for parts in _packed(_Model(one, summed) for one in alternatives):
        sums = np.zeros((summed.length, WIDTH), np.float32)
        dense = np.zeros((WIDTH, MODELS, len(STRENGTHS)), np.float32)
        sparse, members = np.zeros(WIDTH, np.float32), np.zeros((WIDTH, MODELS), np.float32)
        for k, (model, own, places) in enumerate(parts):
            sums[:, places] = model.alternative.sums[:, own]
            dense[places, k], sparse[places] = model.dense[own], model.sparse[own]
            members[places, k] = model.shares[own]
        arguments = jax.device_put((sums, dense.reshape(WIDTH, -1), sparse, members))
        found = zip(*(gains(tile, *arguments) for tile in tiles), strict=True)
        of_dense, of_sparse = (np.hstack(own)[:, : len(signs)] for own in found)
        of_dense = of_dense.reshape(MODELS, len(STRENGTHS), -1)
        for k, (model, own, _) in enumerate(parts):
            model.dense_total = model.dense_total + of_dense[k]
            model.sparse_total = model.sparse_total + of_sparse[k].astype(float)
            if own.stop == len(model.sparse):
                yield model


def _packed(models: Iterable[_Model]) -> Iterator[list[_Part]]:
    """Up to `WIDTH` features of up to `MODELS` models at a time."""
    parts: list[_Part] = []
    used = 0
    for model in models:
        first = 0
        while count := min(len(model.sparse) - first, WIDTH - used):
            parts.append(_Part(model, slice(first, first + count), slice(used, used + count)))
            first, used = first + count, used + count
            if used == WIDTH or len(parts) == MODELS:
                yield parts
                parts, used = [], 0
    if parts:
        yield parts
