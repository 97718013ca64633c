"""Densities that minimise a score plus a roughness penalty, found numerically on a grid."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.core.models.ratio import InverseLink
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import KullbackLeibler, Score
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Positive
from jaxbreg.data.inputs import checked_one
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.binning import linear_bins
from jaxbreg.estimators.fitted import Fitted
from jaxbreg.estimators.linear_fit import fit_linear
from jaxbreg.estimators.padded import in_float64

GRID_NODES = 512  # A normal sample then has about 50 nodes in a standard deviation.
MODES = 128  # Rougher shapes of the grid than these are all but removed by the penalty.
GRID_MARGIN = 1.0  # The grid goes this far past the rows, which is up to e times their range.
LINEAR_RANGE = 2.0  # The grid's spacing grows beyond this many standard deviations.
PENALTIES = np.geomspace(0.1, 1e-9, 17)  # Each fit on this path starts from the last.


class GridFit(NamedTuple):
    theta: np.ndarray
    converged: bool
    at_nodes: np.ndarray  # This is the index, which the link maps to the density.
    leverage: np.ndarray  # This is the index's variance, if the score is a log-likelihood.


class GridProblem:
    """A score of one column's density, whose index is linear between evenly spaced nodes.

    θ holds the amplitudes of the smoothest `modes`, in which the penalty has no cancellation.
    """

    def __init__(
        self,
        score: Score,
        link: InverseLink,
        nodes: np.ndarray,
        sample: Data,
        order: int,
        modes: int,
    ) -> None:
        spacing, count = nodes[1] - nodes[0], len(nodes)
        self.mass = linear_bins((sample.points - nodes[0]) / spacing, sample.weights, [count])
        derivative = np.diff(np.eye(count), order, axis=0) / spacing**order
        roughness, shapes = np.linalg.eigh(derivative.T @ derivative * spacing)
        self.roughness = np.where(np.arange(modes) < order, 0, roughness[:modes])
        self.score, self.link, self.modes = score, link, shapes[:, :modes].T
        # The nodes are both samples: the binned data, and the rule for the integral over space.
        arrays = np.stack(2 * [self.modes]), np.stack([self.mass, np.full(count, spacing)])
        with in_float64():
            features, weights = jax.device_put(arrays)
        self.tiles = Tiles(features, weights, None, count)

    def solve(self, penalty: float, start: GridFit | None = None) -> GridFit:
        """The minimum of the score plus (penalty / 2) ∫ (the index's derivative)²."""
        init = 0 * self.roughness if start is None else start.theta
        with in_float64():
            fit = fit_linear(self.score, self.link, self.tiles, penalty * self.roughness, init)
        theta, status, root = jax.device_get(fit)
        leverage = np.square(root.T @ self.modes).sum(0)
        return GridFit(theta, status <= Status.RIDGE, theta @ self.modes, leverage)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class GridDensity:
    """One column's density, from that of its asinh at evenly spaced nodes."""

    scaling: Scaling
    nodes: np.ndarray
    log_density: np.ndarray
    penalty: float

    def describe(self, names: Sequence[str]) -> str:
        return f"penalty {self.penalty:.2g}"

    def __call__(self, points: Array) -> Array:
        z = self.scaling(points)[:, 0] / LINEAR_RANGE
        log = jnp.interp(jnp.arcsinh(z), self.nodes, self.log_density, -jnp.inf, -jnp.inf)
        return jnp.exp(log) * jax.lax.rsqrt(1 + z * z) / (LINEAR_RANGE * self.scaling.spread[0])


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class PenalisedDensity(Fitted):
    """Call it on points (m,) for m values of the density."""

    function: GridDensity

    @property
    def penalty(self) -> float:
        return self.function.penalty

    def __repr__(self) -> str:
        return f"Penalised log-score density\n  {self.method}"


def penalised_density(
    x: object, *, penalty: float | None = None, weights: ArrayLike | None = None
) -> PenalisedDensity:
    """Estimate one column's density by penalised maximum likelihood.

    It minimises −E log f + ∫ f + (penalty / 2) ∫ (log f)″², for the density f of
    asinh((x − median) / 2 spread). It is never negative, has mass 1, and suits long tails.

    Args:
        x, weights: as for `kde`, but with one column.
        penalty: a positive number that has no units. By default it is cross-validated.

    >>> jb.penalised_density(x)([-1.5, 0.0]).round(1)
    array([0.1, 0.4])
    """
    sample, encoding = checked_one(x, weights, None)
    scaling = Scaling.of(sample.points, sample.weights)
    if sample.points.shape[1] != 1 or not scaling.spread.all():
        raise ValueError("penalised_density takes one column, which must vary. For more, use kde.")
    if penalty is not None and not 0 < penalty < np.inf:
        raise ValueError(f"penalty must be positive and finite, not {penalty}.")
    places = np.arcsinh(scaling(sample.points) / LINEAR_RANGE)
    nodes = np.linspace(places.min() - GRID_MARGIN, places.max() + GRID_MARGIN, GRID_NODES)
    grid = GridProblem(KullbackLeibler(), Positive, nodes, sample._replace(points=places), 2, MODES)
    rule = 0.1 * sample.size ** (-8 / 9)  # Ties can leave cross-validation without a minimum.
    penalty = float(penalty or _cross_validated(grid, sample.size) or rule)
    fit = None
    for weight in *PENALTIES[penalty < PENALTIES], penalty:
        fit = grid.solve(weight, fit)
    if fit is None or not fit.converged:
        raise ValueError("The fit did not converge. Give a larger penalty.")
    log = fit.at_nodes - np.log(_mass(nodes, fit.at_nodes))
    return PenalisedDensity(GridDensity(scaling, nodes, log, penalty), encoding)


def _cross_validated(grid: GridProblem, size: float) -> float | None:
    """The largest penalty at a local minimum of the leave-one-out score, if there is one."""
    fit, last, best = None, None, np.inf
    for penalty in PENALTIES:
        fit = grid.solve(penalty, fit)
        # Leaving a row out lowers the density there by a share equal to its leverage.
        score = -grid.mass @ (fit.at_nodes + np.log1p(-np.minimum(fit.leverage / size, 0.99)))
        if not fit.converged or score > best:
            return last
        last, best = penalty, score
    return None


def _mass(nodes: np.ndarray, log: np.ndarray) -> float:
    """The integral of exp(log) between the nodes, which the fit's own rule only approximates."""
    fine = np.linspace(nodes[0], nodes[-1], 16 * (len(nodes) - 1) + 1)
    return float(np.trapezoid(np.exp(np.interp(fine, nodes, log)), fine))
