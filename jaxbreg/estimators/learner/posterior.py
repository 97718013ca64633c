"""The coefficients and ridges of given terms, by maximising the evidence.

With rows weighted as counts the logistic score is a log-likelihood, and a ridge is a normal prior.
The evidence is Laplace's approximation to the marginal likelihood (MacKay, 1992).
"""

import dataclasses
import itertools
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Positive
from jaxbreg.estimators.learner.candidates import Candidate, width_for
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import SCORE, Residuals, expand_rows, over_tiles
from jaxbreg.estimators.learner.terms import Linear
from jaxbreg.estimators.linear_fit import fit_linear
from jaxbreg.estimators.padded import padded

# Newton takes its last short step too, which squares this tolerance.
SOLVER = Newton(30, 0.01, radius=100)
FLAT = 1e-4  # The constant has this ridge, and no term has a weaker one.
RIDGE_UPDATES = 3
ROUNDING = 1e-6  # A sum in float32 may be off by this share of the score, or of a curvature.


class Group(NamedTuple):
    """A candidate, cut down to the combinations of its features that the data can determine."""

    candidate: Candidate
    mixing: np.ndarray  # (combinations, features), scaled so that the first ridge is 1
    ridge: float
    cost: float
    dependence: float  # The score overstates its evidence this many times.


@dataclasses.dataclass(frozen=True)
class Posterior:
    """A constant and some groups. Their coefficients are about normal, with the mode θ."""

    groups: list[Group]
    features: Array  # These are laid out like the rows, and padded with zeros to a `width_for`.
    theta: np.ndarray
    score: float
    hessian: np.ndarray  # This is the score's, without the ridges.
    residuals: Residuals

    @classmethod
    def of_constant(cls, rows: TiledPool) -> Self:
        features = np.zeros((2, width_for(1), rows.tiles.weights.shape[1]), np.float32)
        features[:, 0] = 1
        return cls.fitted(rows.tiles, [], jax.device_put(features), np.array([rows.odds]))

    @classmethod
    def fitted(cls, tiles: Tiles, groups: list[Group], features: Array, start: np.ndarray) -> Self:
        k, width = len(start), features.shape[1]
        ridges = np.append(_ridges(groups), np.ones(width - k))
        theta, sums, residuals = _mode(tiles, features, *single([ridges, padded(start, width)]))
        score, hessian = map(np.asarray, sums)
        hessian = hessian[:k, :k] * (1 + ROUNDING * np.eye(k))
        return cls(groups, features, np.array(theta, float)[:k], float(score), hessian, residuals)

    @cached_property
    def slices(self) -> list[slice]:
        """Each group's part of θ."""
        ends = np.cumsum([1, *(len(group.mixing) for group in self.groups)])
        return list(itertools.starmap(slice, itertools.pairwise(ends)))

    @cached_property
    def ridges(self) -> np.ndarray:
        return _ridges(self.groups)

    @cached_property
    def root(self) -> np.ndarray:
        """A lower triangle, such that rootᵀ root is the covariance."""
        return np.linalg.inv(np.linalg.cholesky(self.hessian + np.diag(self.ridges)))

    @cached_property
    def evidence(self) -> float:
        occam = np.log(self.ridges).sum() / 2 + np.log(np.diag(self.root)).sum()
        costs = sum(group.cost for group in self.groups)
        return float(occam - self.score - self.ridges @ self.theta**2 / 2 - costs)

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ vector)

    def terms(self, theta: np.ndarray) -> list[Linear]:
        return [
            Linear(group.candidate.basis, theta[part] @ group.mixing)
            for group, part in zip(self.groups, self.slices, strict=True)
        ]

    def with_best_ridges(self, tiles: Tiles) -> Self:
        """The fit at MacKay's fixed point, which is sought on the score's quadratic model."""
        fit, moment = self, self.hessian @ self.theta + self.ridges * self.theta
        for _ in range(RIDGE_UPDATES):
            if (groups := fit._better_ridges()) is None:
                break
            fit = dataclasses.replace(fit, groups=groups)
            fit = dataclasses.replace(fit, theta=fit.covariance_times(moment))
        return fit if fit is self else self.fitted(tiles, fit.groups, fit.features, fit.theta)

    def _better_ridges(self) -> list[Group] | None:
        """One of MacKay's updates, unless it would change every ridge by a small factor only."""
        determined = 1 - self.ridges * np.square(self.root).sum(0)
        ridges = np.array([group.ridge for group in self.groups])
        better = [
            group.dependence * determined[part].sum() / (np.square(self.theta[part]).sum() + 1e-12)
            for group, part in zip(self.groups, self.slices, strict=True)
        ]
        clipped = np.clip(better, np.maximum(ridges / 30, FLAT), ridges * 30)
        if np.allclose(np.log(clipped / ridges), 0, atol=0.5):
            return None
        return [g._replace(ridge=ridge) for g, ridge in zip(self.groups, clipped, strict=True)]


def _ridges(groups: list[Group]) -> np.ndarray:
    sizes = [1, *(len(group.mixing) for group in groups)]
    return np.repeat([FLAT, *(group.ridge for group in groups)], sizes)


@partial(jit, serial=True)
def _mode(
    tiles: Tiles, features: Array, ridges: Array, start: Array
) -> tuple[Array, tuple[Array, Array], Residuals]:
    """θ, the score and its Hessian there, and the residuals."""
    linear = dataclasses.replace(tiles, points=features)
    theta = fit_linear(SCORE, Positive, linear, ridges, start, SOLVER).theta

    def expand(features: Array, counts: Array) -> tuple[tuple[Array, Array], Residuals]:
        scores, residuals = expand_rows(theta @ features, counts)
        return (jnp.sum(scores), gram(features, features, residuals.curvature)), residuals

    return theta, *over_tiles(expand, tiles, features, tiles.points)
