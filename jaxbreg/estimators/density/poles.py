"""A change of variable that flattens a density's poles at its bounds.

A density that grows as r^(a − 1), at a distance r from a bound, is level there as a density of r^a,
which reflected kernels can follow. The map is the shifted power of Wand, Marron and Ruppert (1991),
and a is Hill's (1975) estimate.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.ranks import quantile
from jaxbreg.data.rows import Data

STANDARD_ERRORS = 2.0  # by which 1 / a must exceed 1, so that a finite density is left as it is
UNRESOLVED_ROWS = 3  # nearer to the bound than so many rows, the estimate levels off
LEAST_SHIFT = 1e-30  # which float32 still holds


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Poles:
    """Each field has shape (2, d), for the lower and the upper bounds. A power of 1 is no pole."""

    bounds: Any
    units: Any  # the median row less the bound, at which the map's slope is about 1
    shifts: Any  # in those units
    powers: Any

    @classmethod
    def of(cls, sample: Data, bounds: np.ndarray) -> "Poles | None":
        fields = np.ones((4, *bounds.T.shape))
        for j, side in np.argwhere(np.isfinite(bounds)):
            if pole := _pole(sample, sample.points[:, j] - bounds[j, side]):
                fields[:, side, j] = bounds[j, side], *pole
        return cls(*fields) if (fields[-1] < 1).any() else None

    def __call__(self, points: Any) -> Any:
        """NumPy or JAX points (m, d), after the map. It keeps their order and their units."""
        xp, is_pole = points.__array_namespace__(), self.powers[None] < 1
        with np.errstate(over="ignore"):
            terms = (self.units / self.powers)[None] * self._distances(points) ** self.powers[None]
        return xp.where(is_pole.any(1), xp.where(is_pole, terms, 0).sum(1), points)

    def log_slope(self, points: Any) -> Any:
        """The logarithm (m,) of the map's Jacobian."""
        xp, is_pole = points.__array_namespace__(), self.powers[None] < 1
        terms = xp.where(is_pole, self._distances(points) ** (self.powers[None] - 1), 0)
        return xp.log(xp.where(is_pole.any(1), terms.sum(1), 1)).sum(1)

    def _distances(self, points: Any) -> Any:
        xp, far = points.__array_namespace__(), np.finfo(points.dtype).max ** 0.9
        with np.errstate(over="ignore"):
            distances = (points[:, None] - self.bounds[None]) / self.units[None]
        return xp.where(distances < 0, 0, xp.minimum(distances, far)) + self.shifts[None]


def _pole(sample: Data, offsets: np.ndarray) -> tuple[float, float, float] | None:
    """The unit, shift and power, if rows at these offsets from a bound show a pole there."""
    weights, off = sample.weights, offsets != 0
    if not off.any():
        return None
    distances, share = np.abs(offsets), max(sample.size, 8) ** (-1 / 3)
    shift, reach, unit = (
        quantile(distances[off], weights[off], level)
        for level in (min(UNRESOLVED_ROWS / sample.size, share), share, 0.5)
    )
    if not (near := distances < reach).any():
        return None
    # A row on the bound was rounded to it, from within half of the least distance.
    logs = np.log(reach) - np.log(np.where(off, distances, distances[off].min() / 2)[near])
    inverse = np.average(logs, weights=weights[near])
    if inverse <= 1 + STANDARD_ERRORS / sample.only(near).size ** 0.5:
        return None
    return np.sign(offsets[off][0]) * unit, max(shift / unit, LEAST_SHIFT), 1 / inverse
