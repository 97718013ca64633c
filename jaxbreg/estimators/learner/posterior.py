"""The coefficients and ridges of given terms, by maximising the evidence.

With rows weighted as counts the logistic score is a log-likelihood, and a ridge is a normal prior.
The evidence is Laplace's approximation to the marginal likelihood.
"""

import dataclasses
import itertools
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.candidates import Candidate, width_for
from jaxbreg.estimators.learner.rows import TiledPool, each, single, total
from jaxbreg.estimators.learner.terms import Linear
from jaxbreg.estimators.padded import padded

FLAT = 1e-4  # the constant's ridge
MOST_PASSES, RIDGE_UPDATES = 30, 3
ROUNDING = 1e-6  # of the Hessian's diagonal, which float32 products may be off by


class Group(NamedTuple):
    """A candidate, cut down to the mixes of its features that the data can determine."""

    candidate: Candidate
    mixing: np.ndarray  # (mixes, features)
    ridge: float
    charge: float
    dependence: float  # how many times the score overstates its evidence


class ScoreExpansion(NamedTuple):
    """The score around θ."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray
    residuals: list[sums.Residuals]

    @classmethod
    def at(cls, theta: np.ndarray, features: list[Any], counts: list[Any]) -> "ScoreExpansion":
        found = each(sums.residuals, index_at(theta, features), counts)
        values, residuals = map(list, zip(*found, strict=True))
        gradient, hessian, _ = total(each(sums.moments, features, residuals, counts))
        k = len(theta)
        hessian = hessian[:k, :k] * (1 + ROUNDING * np.eye(k))
        return cls(theta, float(total(values)), gradient[:k], hessian, residuals)

    def penalised(self, ridges: np.ndarray) -> float:
        return self.value + ridges @ self.theta**2 / 2


def index_at(theta: np.ndarray, features: list[Any]) -> list[Any]:
    return each(sums.index_of, single(padded(theta, len(features[0]))), features)


@dataclasses.dataclass(frozen=True)
class Posterior:
    """A constant and some groups, whose coefficients are about normal."""

    groups: list[Group]
    features: list[Any]  # a tile (width, n) each
    here: ScoreExpansion

    @classmethod
    def of_constant(cls, rows: TiledPool) -> "Posterior":
        ones = single(padded(np.ones((1, rows.length)), width_for(1)))
        features = [jax.device_put(ones)] * len(rows.counts)
        return cls([], features, ScoreExpansion.at(np.array([rows.odds]), features, rows.counts))

    @cached_property
    def slices(self) -> list[slice]:
        ends = np.cumsum([1, *(len(group.mixing) for group in self.groups)])
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @cached_property
    def ridges(self) -> np.ndarray:
        sizes = [1, *(len(group.mixing) for group in self.groups)]
        return np.repeat([FLAT, *(group.ridge for group in self.groups)], sizes)

    @cached_property
    def root(self) -> np.ndarray:
        """Lower triangular, with rootᵀ root the covariance."""
        return np.linalg.inv(np.linalg.cholesky(self.here.hessian + np.diag(self.ridges)))

    @cached_property
    def step(self) -> np.ndarray:
        """From where the score was expanded to the mode."""
        return -self.covariance_times(self.here.gradient + self.ridges * self.here.theta)

    @property
    def theta(self) -> np.ndarray:
        return self.here.theta + self.step

    @property
    def decrement(self) -> float:
        return float(-self.step @ (self.here.gradient + self.ridges * self.here.theta) / 2)

    @cached_property
    def evidence(self) -> float:
        occam = np.log(self.ridges).sum() / 2 + np.log(np.diag(self.root)).sum()
        charges = sum(group.charge for group in self.groups)
        return float(occam + self.decrement - self.here.penalised(self.ridges) - charges)

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ vector)

    def terms(self, theta: np.ndarray) -> list[Linear]:
        return [
            Linear(group.candidate.basis, theta[own] @ group.mixing)
            for group, own in zip(self.groups, self.slices, strict=True)
        ]

    def converged(self, counts: list[Any], tolerance: float) -> "Posterior":
        """By Newton's method. The first passes also set the ridges."""
        found, updates = self, RIDGE_UPDATES
        for _ in range(MOST_PASSES):
            if updates and (groups := found._better_ridges()):
                found, updates = dataclasses.replace(found, groups=groups), updates - 1
            if found.decrement < tolerance:
                return found
            # The slack allows for the rounding in a long sum.
            limit = found.here.penalised(found.ridges) + 1e-6 * found.here.value
            for length in 1, 0.3, 0.1, 0.01:
                there = ScoreExpansion.at(
                    found.here.theta + length * found.step, self.features, counts
                )
                if there.penalised(found.ridges) <= limit:
                    break
            else:
                return found
            found = dataclasses.replace(found, here=there)
        return found

    def _better_ridges(self) -> list[Group] | None:
        """MacKay's fixed point, unless they are near it already."""
        determined = 1 - self.ridges * np.square(self.root).sum(0)
        theta, ridges = self.theta, np.array([group.ridge for group in self.groups])
        better = [determined[own].sum() / (theta[own] @ theta[own] + 1e-12) for own in self.slices]
        dependence = [group.dependence for group in self.groups]
        clipped = np.clip(
            np.multiply(better, dependence), np.maximum(ridges / 30, 1e-4), ridges * 30
        )
        if np.allclose(np.log(clipped / ridges), 0, atol=0.5):
            return None
        return [g._replace(ridge=ridge) for g, ridge in zip(self.groups, clipped, strict=True)]
