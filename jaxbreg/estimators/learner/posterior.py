"""The coefficients of given terms, and the evidence for them.

With rows weighted as counts the logistic score is a log-likelihood, and a ridge is a normal prior.
The evidence is Laplace's approximation to the marginal likelihood (MacKay, 1992).
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.ratio import LinearModel
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Logistic
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import NewtonState
from jaxbreg.core.solvers.stopping import QuadraticModel
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Positive
from jaxbreg.estimators.learner.rows import (
    Residuals,
    TiledPool,
    expand_rows,
    histograms,
    single,
    total,
)
from jaxbreg.estimators.learner.terms import Basis, Linear, width_for
from jaxbreg.estimators.learner.view import Axis
from jaxbreg.estimators.padded import CONVEX_SOLVER, padded, rounded_up

# Newton takes its last short step too, which squares this tolerance.
SOLVER = dataclasses.replace(CONVEX_SOLVER, tolerance=0.01)
#: A term needs this many nats of evidence, which Kass and Raftery (1995) call strong.
STRONG_EVIDENCE = 3.0
FLAT = 1e-4  # The constant has this ridge.
ROUNDING = 1e-6  # A sum in float32 may be off by this share of the score, or of a curvature.


#: A loss, its gradient, and its Hessian's ascending eigenvalues and their axes.
Expanded = tuple[float, np.ndarray, np.ndarray, np.ndarray]


class Candidate(NamedTuple):
    """A basis of `size` features, whose coefficients share one ridge.

    Attributes:
        cost: minus the logarithm of its prior probability.
        gain: net of the cost. Before a trial it is a high guess, which orders the trials.
        mixing: after a trial, the combinations (m, features) of its features that the data can
            determine, scaled so that their ridge is 1.
        theta: after a trial, all the coefficients of the fit with it, from one Newton step.
    """

    name: str
    axes: tuple[Axis, ...]
    basis: Basis
    size: int
    cost: float
    gain: float = np.inf
    mixing: np.ndarray = np.empty((0, 0))
    theta: np.ndarray = np.empty(0)


@dataclasses.dataclass(frozen=True)
class Posterior:
    """A constant and the chosen terms. Once fitted, their coefficients are about normal around θ.

    Attributes:
        features, tiles: each tile's features, padded with zeros to a `width_for`, and residuals.
        score, gradient, hessian: the score's expansion at θ, without the ridges.
    """

    rows: TiledPool
    chosen: list[Candidate]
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
        chosen: list[Candidate],
        features: list[Array],
        theta: np.ndarray,
        counts: Sequence[Array | np.ndarray],
    ) -> Self:
        k, expand = len(theta), partial(_expand, single(padded(theta, len(features[0]))))
        sums, residuals = zip(*map(expand, features, counts), strict=True)
        score, gradient, hessian = total(sums)
        hessian = hessian[:k, :k] * (1 + ROUNDING * np.eye(k))
        return cls(rows, chosen, features, theta, residuals, float(score), gradient[:k], hessian)

    def fitted(self, counts: Sequence[Array | np.ndarray]) -> Self:
        """The mode for rows with these counts, which Newton's method seeks from this θ."""
        at = partial(self.at, self.rows, self.chosen, self.features, counts=counts)

        def expand(theta: np.ndarray) -> Expanded:
            fit = at(theta)
            return fit.loss, fit.gradient + fit.ridges * theta, *fit.principal_axes

        return at(_newton_steps(expand, self.theta))

    @property
    def axes(self) -> list[Axis]:
        return [axis for term in self.chosen for axis in term.axes]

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
        return float(occam - self.loss - sum(term.cost for term in self.chosen))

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
        ends = np.cumsum([1, *(len(term.mixing) for term in self.chosen)])
        parts = zip(self.chosen, np.split(theta, ends)[1:-1], strict=True)
        return [Linear(term.basis, part @ term.mixing) for term, part in parts]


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


def _newton_steps(expand: Callable[[np.ndarray], Expanded], theta: np.ndarray) -> np.ndarray:
    """The minimum of a convex loss whose sums are in float32, by the core's Newton steps from θ.

    These programs read no rows, so unlike `fit_linear`'s they do not depend on their number.
    """
    k, state = len(theta), None
    length = rounded_up(k, width_for(1), 4)
    while True:
        loss, gradient, curvatures, axes = expand(theta)
        parts = {
            "value": loss,
            "gradient": padded(gradient, length),
            "axes": padded(axes, length, length),
            "slopes": padded(gradient @ axes, length),
            "curvatures": np.append(curvatures, np.full(length - k, curvatures[-1])),
            "scale": loss,
        }
        there = QuadraticModel(**jax.tree.map(np.float32, parts))
        state = state or _first_state(padded(theta.astype(np.float32), length), there)
        state, goes_on, following = _next_state(state, there)
        theta = np.asarray(following, float)[:k]
        if not goes_on:
            return theta


def _without_rows(theta: Array) -> Problem:
    none = jnp.zeros((2, len(theta), 0), theta.dtype)
    return Problem(Logistic(), None, LinearModel(Positive), None, Tiles(none, none[:, 0], None, 1))


@partial(jit, serial=True)
def _first_state(theta: Array, there: QuadraticModel) -> NewtonState:
    return SOLVER.init(_without_rows(theta), Solution.at(theta))._replace(quadratic=there)


@partial(jit, serial=True)
def _next_state(state: NewtonState, there: QuadraticModel) -> tuple[NewtonState, Array, Array]:
    """The state, whether the search goes on, and the θ to try next or to end at."""
    problem = _without_rows(state.trial)
    state = SOLVER.update(problem, state, there)
    goes_on = SOLVER.searching(state)
    return state, goes_on, jnp.where(goes_on, state.trial, SOLVER.result(problem, state).theta)
