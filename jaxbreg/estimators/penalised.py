"""Densities that minimise a score plus a roughness penalty, found numerically on a grid."""

import dataclasses
from typing import Any

import numpy as np

from jaxbreg.core.linear import LinearFit, Link
from jaxbreg.core.scores import KullbackLeibler, Score
from jaxbreg.core.status import Status
from jaxbreg.core.values import Positive
from jaxbreg.estimators.binning import linear_bins
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.inputs import checked_one, new_points
from jaxbreg.estimators.padded import LinearSolver
from jaxbreg.estimators.scaling import Scaling
from jaxbreg.estimators.tables.encoding import Encoding

NODES, MODES, MARGIN = 512, 128, 1.0
STRAIGHT = 2.0  # standard deviations, beyond which the grid's spacing grows
PENALTIES = np.geomspace(0.1, 1e-9, 17)


class GridProblem:
    """A score of one column's density, whose index is linear between evenly spaced nodes.

    θ holds the amplitudes of the smoothest `modes`, in which the penalty has no cancellation.
    """

    def __init__(
        self, score: Score, link: Link, nodes: np.ndarray, sample: Data, order: int, modes: int
    ) -> None:
        spacing, count = nodes[1] - nodes[0], len(nodes)
        self.mass = linear_bins((sample.points - nodes[0]) / spacing, sample.weights, [count])
        derivative = np.diff(np.eye(count), order, axis=0) / spacing**order
        roughness, shapes = np.linalg.eigh(derivative.T @ derivative * spacing)
        self.roughness = np.where(np.arange(modes) < order, 0, roughness[:modes])
        widths = np.full(count, spacing)
        self.solver = LinearSolver(score, link, shapes[:, :modes], self.mass, widths, 0 * widths)

    def solve(self, penalty: float, start: LinearFit | None = None) -> LinearFit:
        """The minimum of the score plus (penalty / 2) ∫ (the index's derivative)²."""
        init = 0 * self.roughness if start is None else start.theta
        return self.solver(np.diag(penalty * self.roughness), init)


@dataclasses.dataclass(frozen=True, repr=False)
class PenalisedDensity:
    """Call it on points (m,) for m values of the density."""

    scaling: Scaling
    nodes: np.ndarray
    log_density: np.ndarray
    penalty: float
    encoding: Encoding

    def __call__(self, points: Any) -> np.ndarray:
        z = self.scaling(new_points(points, self.encoding))[:, 0] / STRAIGHT
        log = np.interp(np.arcsinh(z), self.nodes, self.log_density, -np.inf, -np.inf)
        return np.exp(log) / (np.hypot(1, z) * STRAIGHT * self.scaling.spread[0])

    def __repr__(self) -> str:
        return f"Penalised log-score density\n  penalty {self.penalty:.2g}"


def penalised_density(
    x: Any, *, penalty: float | None = None, weights: Any = None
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
    places = np.arcsinh(scaling(sample.points) / STRAIGHT)
    nodes = np.linspace(places.min() - MARGIN, places.max() + MARGIN, NODES)
    grid = GridProblem(KullbackLeibler(), Positive, nodes, sample._replace(points=places), 2, MODES)
    rule = 0.1 * sample.size ** (-8 / 9)
    penalty = float(penalty or _cross_validated(grid, sample.size) or rule)
    fit = None
    for weight in *PENALTIES[penalty < PENALTIES], penalty:
        fit = grid.solve(weight, fit)
    if fit is None or fit.status > Status.RIDGE:
        raise ValueError("The fit did not converge. Give a larger penalty.")
    log = fit.index
    return PenalisedDensity(scaling, nodes, log - np.log(_mass(nodes, log)), penalty, encoding)


def _cross_validated(grid: GridProblem, size: float) -> float | None:
    """The largest penalty at a dip in the leave-one-out score. Ties make it fall for ever."""
    fit, last, best = None, None, np.inf
    for penalty in PENALTIES:
        fit = grid.solve(penalty, fit)
        # Without one of the k rows that hold it up, the density there falls by a share 1 / k.
        score = -grid.mass @ (fit.index + np.log1p(-np.minimum(fit.leverage / size, 0.99)))
        if fit.status > Status.RIDGE or score > best:
            return last
        last, best = penalty, score
    return None


def _mass(nodes: np.ndarray, log: np.ndarray) -> float:
    """The integral of exp(log) between the nodes, which the fit's own rule only approximates."""
    fine = np.linspace(nodes[0], nodes[-1], 16 * (len(nodes) - 1) + 1)
    return float(np.trapezoid(np.exp(np.interp(fine, nodes, log)), fine))
