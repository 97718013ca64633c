"""An exact test of whether two samples share a law.

The statistic is the evidence for a log-ratio against none, to one Newton step of the logistic
score, averaged over many models and ridges. All of those are made from the pooled rows without
their labels, so every relabelling is treated as the true one is.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.core.linalg import matmul
from jaxbreg.estimators.additive.proposals import CENTRES, MOST_MONOMIALS
from jaxbreg.estimators.additive.terms import (
    Polynomial,
    Steps,
    Term,
    curves,
    point_masses,
    surfaces,
)
from jaxbreg.estimators.additive.views import Axis, View
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.inputs import checked_pair, generator, whole_number
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.relabelling import labellings, observation_counts
from jaxbreg.estimators.scaling import Scaling
from jaxbreg.estimators.summary import summary
from jaxbreg.estimators.tables.encoding import Encoding

MOST_PERMUTATIONS = 99_999
# A model's prior variance along its best determined feature, in units of the noise there.
STRENGTHS = np.array([1.0, 4.0, 16.0, 64.0])
DESIGN_ROWS = 10_000  # that the models are built on
NO_EVIDENCE = -1000.0
SHORT_TILE, LONG_TILE = 512, 2048


@dataclasses.dataclass(frozen=True, repr=False)
class TwoSampleTest:
    """A test's result.

    Attributes:
        pvalue: the share of all labellings, the true one included, that do at least as well.
        statistic: the logarithm of the evidence for a difference.
        permutations: the number of random labellings.
        columns: each column's own p-value, adjusted for their number by step-down max-T.
        left_out: the columns taken for identifiers or free text.
        observations: how many of x and of y were used. Sampling weights leave fewer than the rows.
    """

    pvalue: float
    statistic: float
    permutations: int
    columns: dict[str, float]
    left_out: list[str]
    observations: tuple[int, int]

    def __repr__(self) -> str:
        least = ", the least possible" if self.pvalue * (self.permutations + 1) < 1.5 else ""
        return summary(
            f"Two-sample test: p = {self.pvalue:.3g}{least}",
            f"{self.permutations:,} permutations of the evidence over many log-ratio models",
            "{:,} observations against {:,}".format(*self.observations),
            left_out=self.left_out,
        )


def two_sample_test(
    x: Any, y: Any, *, columns: Sequence[str] | None = None, permutations: int = 999, seed: int = 0
) -> TwoSampleTest:
    """Test whether x and y, arrays of shape (n,) or (n, d) or tables, are draws from one law.

    The p-value is exact, and at least 1 / (permutations + 1). A `Sample` of counts is tested as
    its raw rows. One with sampling weights is thinned at random to equally weighted rows.

    >>> jb.two_sample_test(x, y, permutations=99).pvalue
    0.01
    """
    return run_test(*checked_pair(x, y, columns), permutations, generator(seed))


def run_test(
    x: Data, y: Data, encoding: Encoding, permutations: int, rng: np.random.Generator
) -> TwoSampleTest:
    permutations = whole_number(permutations, "permutations", 1, MOST_PERMUTATIONS)
    of_x, of_y = (observation_counts(sample, rng) for sample in (x, y))
    points, counts = np.concatenate([x.points, y.points]), np.append(of_x, of_y)
    by_column, joint = _evidence(
        points[counts > 0], counts[counts > 0], int(of_x.sum()), permutations, rng
    )
    statistics = np.logaddexp.reduce([*by_column, joint])
    by_field = {
        name: np.logaddexp.reduce(by_column[places]) for name, places in encoding.places.items()
    }
    return TwoSampleTest(
        _pvalue(statistics, statistics[0]),
        float(statistics[0]),
        permutations,
        _step_down(by_field),
        encoding.left_out,
        (int(of_x.sum()), int(of_y.sum())),
    )


def _pvalue(statistics: np.ndarray, observed: float) -> float:
    # Labellings that tie but for rounding count as ties.
    return float(np.mean(statistics >= observed - 1e-8 * (1 + abs(observed))))


def _step_down(statistics: dict[str, np.ndarray]) -> dict[str, float]:
    """Westfall and Young: each is set against the largest among itself and the weaker ones."""
    names = sorted(statistics, key=lambda name: statistics[name][0])
    largest = np.maximum.accumulate([statistics[name] for name in names])
    pvalues = [_pvalue(own, statistics[name][0]) for name, own in zip(names, largest, strict=True)]
    return dict(zip(names[::-1], np.maximum.accumulate(pvalues[::-1]).tolist(), strict=True))


class _Model(NamedTuple):
    """A term's uncorrelated mixes of features, each of variance 1, and their relative sizes."""

    term: Term
    basis: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, term: Term, view: View) -> "_Model":
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(term.features(view).T)))
        kept = variances > max(2e-3 * variances[-1], 1e-12)
        return cls(term, axes[:, kept] / np.sqrt(variances[kept]), variances[kept] / variances[-1])

    def evidence(self, scores: np.ndarray) -> np.ndarray:
        """For each labelling, from standard normal scores (labellings, mixes)."""
        prior = STRENGTHS[:, None] * self.sizes
        gains = (prior / (1 + prior)) @ np.square(scores).T - np.log1p(prior).sum(1, keepdims=True)
        return np.logaddexp.reduce(gains / 2) - np.log(len(STRENGTHS)) - self.term.charge


def _evidence(
    points: np.ndarray, counts: np.ndarray, n: int, permutations: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The evidence from each column, and from the joint models, under each labelling.

    The first labelling is the true one, in which x is the first n of the observations that
    `counts` gives each row.
    """
    evidence = np.full((points.shape[1] + 1, permutations + 1), NO_EVIDENCE)
    total = int(counts.sum())
    drawn = rng.choice(total, min(total, DESIGN_ROWS), replace=False)
    some = points[np.searchsorted(counts.cumsum(), drawn, "right")]
    weights = np.full(len(some), 1 / len(some))
    scaling = Scaling.of(some, weights)
    view = View.of(scaling(some), weights)
    if not view.columns:
        return evidence[:-1], evidence[-1]
    models = [_Model.of(term, view) for term in _terms(view)]
    ends = np.cumsum([len(model.sizes) for model in models])
    tile, share = (SHORT_TILE if len(points) < 4 * LONG_TILE else LONG_TILE), n / total
    features = np.zeros((-(-ends[-1] // 128) * 128, tile))
    with jax.enable_x64(True):
        sums = jax.device_put(np.zeros((permutations + 1, len(features))))
        for at, labels in enumerate(labellings(counts, n, permutations, tile, rng)):
            rows = view.at(scaling(points[at * tile : (at + 1) * tile]))
            features[:, len(rows.z) :] = 0
            for model, own in zip(models, np.split(features, ends), strict=False):
                np.matmul(model.basis.T, model.term.features(rows).T, out=own[:, : len(rows.z)])
            expected = share * padded(counts[at * tile : (at + 1) * tile], tile)
            sums = _add(sums, labels, expected, features).block_until_ready()
    scores = np.split(np.asarray(sums) / np.sqrt(n * (1 - share)), ends, 1)
    for model, own in zip(models, scores, strict=False):
        column = model.term.axes[0].column if len(model.term.axes) == 1 else None
        home = -1 if column is None else scaling.varying[column]
        evidence[home] = np.logaddexp(evidence[home], model.evidence(own))
    return evidence[:-1], evidence[-1]


@jax.jit
def _add(sums: Any, labels: Any, expected: Any, features: Any) -> Any:
    return sums + matmul(labels.astype(sums.dtype) - expected[None], features.T)


def _terms(view: View) -> Iterator[Term]:
    d = len(view.columns)
    for j, axis in enumerate(view.columns, 1):
        yield Polynomial("ranked", (j,), (j,), axis.charge + 3, (axis,))
        # The middle width has the most even power, so it gets most of the prior.
        for curve, charge in zip(curves(axis), (1.5, 0.5, 1.5), strict=False):
            yield dataclasses.replace(curve, charge=axis.charge + charge)
        yield from point_masses(axis, view.along(axis).value)
        yield from _tails(axis, view.along(axis).value)
    if d > 1:
        left, right = (part[1:] for part in np.triu_indices(d + 1))
        for family in left == 0, left == right, left > 0:
            if family.sum() <= max(d, 6 * MOST_MONOMIALS):
                yield Polynomial("clipped", tuple(left[family]), tuple(right[family]), 1)
        yield from surfaces(view.columns, view.places(view.columns)[:CENTRES], 0)


def _tails(axis: Axis, values: np.ndarray) -> Iterator[Steps]:
    distinct, counts = np.unique(values, return_counts=True)
    # An isolated group at either end shows as the widest gap there.
    below, gaps = counts.cumsum()[:-1], np.diff(distinct)
    for end in 0, 1:
        beyond = len(values) - below if end else below
        if (allowed := (beyond >= 5) & (beyond <= len(values) / 20)).any():
            cut = distinct[np.where(allowed, gaps, 0).argmax()]
            low, high = (cut, np.inf) if end else (-np.inf, cut)
            yield Steps(axis, (low,), (high,), axis.charge + 4)
