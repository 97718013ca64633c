"""An exact test of whether two samples share a law.

The statistic is the evidence for a log-ratio against none, to one Newton step of the logistic
score, averaged over many models and ridges. All of those are made from the pooled rows without
their labels, so every relabelling is treated as the true one is.
"""

import dataclasses
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.core.linalg import matmul
from jaxbreg.estimators.additive.proposals import CENTRES, MOST_MONOMIALS
from jaxbreg.estimators.additive.terms import Polynomial, Steps, Term, curves, surfaces
from jaxbreg.estimators.additive.views import Axis, View
from jaxbreg.estimators.inputs import checked_pair, generator
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.pool import FITTED_ROWS
from jaxbreg.estimators.scaling import Scaling

MOST_PERMUTATIONS = 99_999
# A model's prior variance along its best determined feature, in units of the noise there.
STRENGTHS = np.array([1.0, 4.0, 16.0, 64.0])
TILE, CHUNK = 512, 16_384


@dataclasses.dataclass(frozen=True, repr=False)
class TwoSampleTest:
    """A test's result.

    Attributes:
        pvalue: the share of all labellings, the true one included, that do at least as well.
        statistic: the logarithm of the evidence for a difference.
        permutations: the number of random labellings.
    """

    pvalue: float
    statistic: float
    permutations: int

    def __repr__(self) -> str:
        least = ", the least possible" if self.pvalue * (self.permutations + 1) < 1.5 else ""
        return (
            f"Two-sample test: p = {self.pvalue:.3g}{least}\n  {self.permutations:,} permutations "
            "of the evidence for linear, quadratic and kernel log-ratios"
        )


def two_sample_test(x: Any, y: Any, *, permutations: int = 999, seed: int = 0) -> TwoSampleTest:
    """Test whether x and y, of shape (n,) or (n, d), are draws from one distribution.

    The p-value is exact, and at least 1 / (permutations + 1).

    >>> jb.two_sample_test(x, y, permutations=99).pvalue
    0.01
    """
    if not isinstance(permutations, numbers.Integral) or not 0 < permutations <= MOST_PERMUTATIONS:
        raise ValueError(f"permutations must be from 1 to {MOST_PERMUTATIONS}, not {permutations}.")
    samples, rng = checked_pair(x, y), generator(seed)
    if any(np.ptp(s.weights) > 1e-9 * s.weights[0] or s.left_out < 1 - 1e-9 for s in samples):
        raise ValueError("A permutation test needs equally weighted rows, each one observation.")
    points = np.concatenate([sample.points for sample in samples])
    statistics = _evidence(points, len(samples[0].points), permutations, rng)
    # Labellings that tie but for rounding count as ties.
    as_large = statistics >= statistics[0] - 1e-8 * (1 + abs(statistics[0]))
    return TwoSampleTest(float(as_large.mean()), float(statistics[0]), int(permutations))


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
        """For each strength and labelling, from standard normal scores (labellings, mixes)."""
        prior = STRENGTHS[:, None] * self.sizes
        gains = (prior / (1 + prior)) @ np.square(scores).T - np.log1p(prior).sum(1, keepdims=True)
        return gains / 2 - self.term.charge


def _evidence(
    points: np.ndarray, n: int, permutations: int, rng: np.random.Generator
) -> np.ndarray:
    """The statistic of the true labelling, which is the first n rows, and of random ones."""
    some = points[rng.permutation(len(points))[:FITTED_ROWS]]
    weights = np.full(len(some), 1 / len(some))
    scaling = Scaling.of(some, weights)
    view = View.of(scaling(some), weights, scaling.names)
    if not view.columns:
        return np.zeros(permutations + 1)
    models = [_Model.of(term, view) for term in _terms(view)]
    ends = np.cumsum([len(model.sizes) for model in models])
    labels, share = _labellings(n, len(points), permutations, rng), n / len(points)
    with jax.enable_x64(True):
        sums = jax.device_put(np.zeros((permutations + 1, -(-(ends[-1] + 1) // 128) * 128)))
        for first in range(0, len(points), CHUNK):
            chunk = view.at(scaling(points[first : first + CHUNK]))
            features = np.hstack([model.term.features(chunk) @ model.basis for model in models])
            for tile in np.split(features, range(TILE, len(features), TILE)):
                tile = padded(tile, TILE, sums.shape[1])
                sums = _add(sums.block_until_ready(), next(labels), share, tile)
    scores = np.split(np.asarray(sums) / np.sqrt(n * (1 - share)), ends, 1)
    each = np.vstack([model.evidence(own) for model, own in zip(models, scores, strict=False)])
    return np.logaddexp.reduce(each) - np.log(len(STRENGTHS))


@jax.jit
def _add(sums: Any, labels: Any, share: Any, features: Any) -> Any:
    return sums + matmul(labels.astype(sums.dtype) - share, features)


def _labellings(n: int, total: int, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Which rows count as x in the true labelling and `count` random ones, a tile at a time."""
    left = np.full(count, n)
    for first in range(0, total, TILE):
        rows = np.arange(min(TILE, total - first))
        here = rng.hypergeometric(left, total - first - left, len(rows))
        left -= here
        labels = np.vstack([first + rows < n, rng.permuted(rows < here[:, None], axis=1)])
        yield padded(labels, count + 1, TILE)


def _terms(view: View) -> Iterator[Term]:
    d = len(view.columns)
    for j, axis in enumerate(view.columns, 1):
        yield Polynomial("ranked", (j,), (j,), axis.charge + 3)
        # The middle width has the most even power, so it gets most of the prior.
        for curve, charge in zip(curves(axis), (1.5, 0.5, 1.5), strict=False):
            yield dataclasses.replace(curve, charge=axis.charge + charge)
        yield from _point_masses_and_tails(axis, view.along(axis).value)
    if d > 1:
        left, right = (part[1:] for part in np.triu_indices(d + 1))
        for family in left == 0, left == right, left > 0:
            if family.sum() <= max(d, 6 * MOST_MONOMIALS):
                yield Polynomial("clipped", tuple(left[family]), tuple(right[family]), 1)
        yield from surfaces(view.columns, view.places(view.columns)[:CENTRES], 0)


def _point_masses_and_tails(axis: Axis, values: np.ndarray) -> Iterator[Steps]:
    distinct, counts = np.unique(values, return_counts=True)
    common = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts > 2), CENTRES)]
    if len(common) and len(distinct) > 3:  # with fewer, the curves can take any shape
        tied = distinct[common]
        yield Steps(axis, tuple(np.nextafter(tied, -np.inf)), tuple(tied), axis.charge + 2)
    # An isolated group at either end shows as the widest gap there.
    below, gaps = counts.cumsum()[:-1], np.diff(distinct)
    for end in 0, 1:
        beyond = len(values) - below if end else below
        if (allowed := (beyond >= 5) & (beyond <= len(values) / 20)).any():
            cut = distinct[np.where(allowed, gaps, 0).argmax()]
            low, high = (cut, np.inf) if end else (-np.inf, cut)
            yield Steps(axis, (low,), (high,), axis.charge + 4)
