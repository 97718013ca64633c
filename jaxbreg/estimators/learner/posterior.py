"""The coefficients of given terms, and the evidence for them.

With rows weighted as counts the logistic score is a log-likelihood, and a ridge is a normal prior.
The evidence is Laplace's approximation to the marginal likelihood (MacKay, 1992).
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.candidates import Candidate, width_for
from jaxbreg.estimators.learner.rows import (
    Residuals,
    TiledPool,
    expand_rows,
    histograms,
    single,
    total,
)
from jaxbreg.estimators.learner.terms import Linear
from jaxbreg.estimators.linear_fit import Expanded, newton_steps
from jaxbreg.estimators.padded import padded

# Newton takes its last short step too, which squares this tolerance.
SOLVER = Newton(30, 0.01, radius=100)
FLAT = 1e-4  # The constant has this ridge.
ROUNDING = 1e-6  # A sum in float32 may be off by this share of the score, or of a curvature.


class Group(NamedTuple):
    """A candidate, cut down to the combinations of its features that the data can determine."""

    candidate: Candidate
    mixing: np.ndarray  # (combinations, features), scaled so that the ridge is 1
    cost: float
    dependence: float  # The score overstates its evidence this many times.


@dataclasses.dataclass(frozen=True)
class Posterior:
    """A constant and some groups. Once fitted, their coefficients are about normal around θ.

    Attributes:
        features, tiles: each tile's features, padded with zeros to a `width_for`, and residuals.
        score, gradient, hessian: the score's expansion at θ, without the ridges.
    """

    rows: TiledPool
    groups: list[Group]
    features: list[Array]
    theta: np.ndarray
    tiles: Sequence[Residuals]
    score: float
    gradient: np.ndarray
    hessian: np.ndarray

    @classmethod
    def of_constant(cls, rows: TiledPool) -> Self:
        ones = jax.device_put(padded(np.ones((1, rows.length), np.float32), width_for(1)))
        return cls.at(rows, [], len(rows.counts) * [ones], np.array([rows.odds]), rows.counts)

    @classmethod
    def at(
        cls,
        rows: TiledPool,
        groups: list[Group],
        features: list[Array],
        theta: np.ndarray,
        counts: Sequence[Array | np.ndarray],
    ) -> Self:
        k, expand = len(theta), partial(_expand, single(padded(theta, len(features[0]))))
        sums, residuals = zip(*map(expand, features, counts), strict=True)
        score, gradient, hessian = total(sums)
        hessian = hessian[:k, :k] * (1 + ROUNDING * np.eye(k))
        return cls(rows, groups, features, theta, residuals, float(score), gradient[:k], hessian)

    def fitted(self, counts: Sequence[Array | np.ndarray]) -> Self:
        """The mode for rows with these counts, which Newton's method seeks from this θ."""
        at = partial(self.at, self.rows, self.groups, self.features, counts=counts)

        def expand(theta: np.ndarray) -> Expanded:
            fit = at(theta)
            return fit.loss, fit.gradient + fit.ridges * theta, *fit.principal_axes

        return at(newton_steps(SOLVER, expand, self.theta))

    @property
    def axes(self) -> list[Axis]:
        return [axis for group in self.groups for axis in group.candidate.axes]

    @cached_property
    def ridges(self) -> np.ndarray:
        return np.append(FLAT, np.ones(len(self.theta) - 1))

    @property
    def loss(self) -> float:
        return self.score + float(self.ridges @ self.theta**2) / 2

    @cached_property
    def principal_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """The loss's curvatures, and their axes as columns."""
        curvatures, axes = np.linalg.eigh(self.hessian + np.diag(self.ridges))
        return np.maximum(curvatures, FLAT), axes

    @cached_property
    def root(self) -> np.ndarray:
        """A matrix such that rootᵀ root is the covariance."""
        curvatures, axes = self.principal_axes
        return (axes / np.sqrt(curvatures)).T

    @cached_property
    def evidence(self) -> float:
        occam = np.log(self.ridges / self.principal_axes[0]).sum() / 2
        return float(occam - self.loss - sum(group.cost for group in self.groups))

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each row's index, slope and curvature, in the shape (3, n)."""
        return self.rows.joined(self.tiles)

    @cached_property
    def cell_sums(self) -> np.ndarray:
        """The excess of x over the fit in each cell, and its variance: (2, axes, cells)."""
        tiles = zip(self.rows.views, self.tiles, strict=True)
        slopes, variances = total(histograms(view.cells, *tile[1:]) for view, tile in tiles)
        return np.array([-slopes, variances])

    @cached_property
    def product_sums(self) -> np.ndarray:
        """Three sums of each product of two coordinates, in the shape (systems, 3, C, C).

        They are its sum with the slopes, and its sum and that of its square with the curvatures.
        """
        return total(map(_product_sums, (view.lifted for view in self.rows.views), self.tiles))

    def leverages(self) -> np.ndarray:
        """The variance of each row's index."""
        root, k = single(self.root), len(self.theta)
        white = (root @ np.asarray(tile)[:k] for tile in self.features)
        return self.rows.joined(np.square(tile).sum(0, float) for tile in white)

    def covariance_times(self, vector: np.ndarray) -> np.ndarray:
        return self.root.T @ (self.root @ vector)

    def terms(self, theta: np.ndarray) -> list[Linear]:
        ends = np.cumsum([1, *(len(group.mixing) for group in self.groups)])
        parts = zip(self.groups, np.split(theta, ends)[1:-1], strict=True)
        return [Linear(group.candidate.basis, part @ group.mixing) for group, part in parts]


@partial(jit, serial=True)
def _expand(theta: Array, features: Array, counts: Array) -> tuple[list[Array], Residuals]:
    scores, residuals = expand_rows(theta @ features, counts)
    hessian = gram(features, features, residuals.curvature)
    return [scores.sum(), features @ residuals.slope, hessian], residuals


@partial(jit, serial=True)
def _product_sums(lifted: Array, residuals: Residuals) -> Array:
    def in_system(z: Array) -> Array:
        parts = (z, residuals.slope), (z, residuals.curvature), (z**2, residuals.curvature)
        return jnp.stack([gram(rows, rows, weights) for rows, weights in parts])

    return jax.lax.map(in_system, lifted)
