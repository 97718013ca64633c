"""Densities that minimise a score plus a roughness penalty, found numerically on a grid."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.batch.cores import one_blas_thread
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
from jaxbreg.estimators.padded import fit_linear, in_float64

GRID_NODES = 512  # A normal sample then has about 50 nodes in a standard deviation.
MODES = 128  # Rougher shapes of the grid than these are all but removed by the penalty.
GRID_MARGIN = 1.0  # The grid goes this far past the rows, which is up to e times their range.
LINEAR_RANGE = 2.0  # The grid's spacing grows beyond this many standard deviations.
PENALTIES = np.geomspace(0.1, 1e-9, 17)  # Each fit on this path starts from the last.


def grid_fits(
    score: Score,
    link: InverseLink,
    nodes: np.ndarray,
    sample: Data,
    penalties: Iterable[float],
    order: int = 2,
    modes: int = MODES,
) -> Iterator[tuple[np.ndarray, float]]:
    """For each penalty, the minimum of the score plus (penalty / 2) ∫ (the index's derivative)².

    The index is linear between evenly spaced nodes, and the link maps it to one column's density.
    With it comes its leave-one-out score as a log density, which is infinite if the fit failed.
    """
    spacing, count = nodes[1] - nodes[0], len(nodes)
    mass = linear_bins((sample.points - nodes[0]) / spacing, sample.weights, [count])
    # θ holds the amplitudes of the smoothest modes, in which the penalty has no cancellation.
    derivative = np.diff(np.eye(count), order, axis=0) / spacing**order
    roughness, shapes = np.linalg.eigh(derivative.T @ derivative * spacing)
    roughness, shapes = np.where(np.arange(modes) < order, 0, roughness[:modes]), shapes.T[:modes]
    # The nodes are both samples: the binned data, and the rule for the integral over space.
    arrays = np.stack([shapes, shapes]), np.stack([mass, np.full(count, spacing)])
    with in_float64():
        features, weights = jax.device_put(arrays)
    tiles, theta = Tiles(features, weights, None, count), np.zeros(modes)
    for penalty in penalties:
        with in_float64():
            fit = fit_linear(score, link, tiles, penalty * roughness, theta)
        (theta, status, *_), root = jax.device_get(fit)
        # Leaving a row out lowers the density there by a share equal to its leverage.
        index, leverage = theta @ shapes, np.square(root.T @ shapes).sum(0) / sample.size
        held_out = -mass @ (index + np.log1p(-np.minimum(leverage, 0.99)))
        yield index, held_out if status <= Status.RIDGE else np.inf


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


@one_blas_thread()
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
    fits = partial(grid_fits, KullbackLeibler(), Positive, nodes, sample._replace(points=places))
    if penalty is None and (chosen := _first_minimum(fits(PENALTIES))):
        penalty, log = chosen
    else:
        # Ties can leave cross-validation without a minimum, and then a rule of thumb stands in.
        penalty = penalty or 0.1 * sample.size ** (-8 / 9)
        *_, (log, held_out) = fits([*PENALTIES[penalty < PENALTIES], penalty])
        if held_out == np.inf:
            raise ValueError("The fit did not converge. Give a larger penalty.")
    # The fit's own rule only approximates the mass between the nodes, where log f is linear.
    rises = np.maximum(np.abs(np.diff(log)), np.finfo(float).eps)
    means = np.exp(np.maximum(log[:-1], log[1:])) * -np.expm1(-rises) / rises
    log -= np.log(means @ np.diff(nodes))
    return PenalisedDensity(GridDensity(scaling, nodes, log, float(penalty)), encoding)


def _first_minimum(fits: Iterator[tuple[np.ndarray, float]]) -> tuple[float, np.ndarray] | None:
    """The largest penalty at a local minimum of the leave-one-out score, and its log density."""
    last, best = None, np.inf
    for penalty, (log, held_out) in zip(PENALTIES, fits, strict=True):
        if held_out >= best:
            return last
        last, best = (penalty, log), held_out
    return None
