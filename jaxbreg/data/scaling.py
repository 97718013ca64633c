"""Coordinates that do not depend on the data's units, and that outliers do not move."""

import dataclasses
import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.outlyingness import SD_PER_MAD
from jaxbreg.core.standardise import far_distance
from jaxbreg.data.ranks import quantile

LARGEST, LARGEST_IN_FLOAT32 = 1e100, 1e12  # Cubes of these coordinates are still finite.
SINGULAR = 1e-10  # A standardised variance below this is only rounding.


def inverse_volume(log_volume: float) -> float:
    if abs(log_volume) > 690:
        raise ValueError(
            "In these units a density is beyond the range of float64. Rescale the columns."
        )
    return float(np.exp(-log_volume))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Scaling:
    """The median and robust standard deviation of each column. A constant one has spread 0.

    The other fields follow from those. They are held because JAX may trace the first two, or
    round them to float32.
    """

    centre: np.ndarray
    spread: np.ndarray
    remainder: Any = None  # Rounding the centre to float32's digits loses this much.
    kept: Any = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.kept is None:
            mantissa, exponent = np.frexp(self.centre)
            remainder = np.ldexp(mantissa - mantissa.astype(np.float32), exponent)
            object.__setattr__(self, "remainder", remainder)
            object.__setattr__(self, "kept", tuple(np.flatnonzero(self.spread).tolist()))

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray, if_tied: float = 0.5) -> "Scaling":
        """If most of a column is one value, its spread is the `if_tied` quantile of the rest's."""

        def margin(column: np.ndarray) -> tuple[float, float]:
            centre = quantile(column, weights)
            # Values at the median are left out, or mostly tied columns would have no spread.
            off = column != centre
            deviations = np.abs(column[off] / 2 - centre / 2)
            if not off.any():
                return centre, 0
            level = 0.5 if 2 * weights[off].sum() > weights.sum() else if_tied
            spread = 2 * SD_PER_MAD * float(quantile(deviations, weights[off], level))
            # A spread must be finite, and XLA takes a subnormal one for 0.
            return centre, min(max(spread, sys.float_info.min), sys.float_info.max)

        return cls(*np.array([margin(column) for column in points.T.copy()]).T)

    @property
    def varying(self) -> np.ndarray:
        return np.array(self.kept, int)

    def __call__(self, points: Any) -> Any:
        """The columns that vary, standardised. NumPy's and JAX's results agree only to rounding."""
        kept = self.varying
        # The gaps are halved, since a whole one may overflow.
        if isinstance(points, np.ndarray):
            gaps = points[:, kept] / 2 - self.centre[kept] / 2
            with np.errstate(over="ignore"):
                return np.clip(gaps / self.spread[kept] * 2, -LARGEST, LARGEST)
        centre, remainder, spread = (
            jnp.asarray(part, points.dtype)[None, kept]
            for part in (self.centre, self.remainder, self.spread)
        )
        rounded = lax.reduce_precision(centre / 2, jnp.finfo(points.dtype).nexp, 23)
        columns = points if len(kept) == points.shape[1] else points[:, kept]
        # Without the barrier, XLA would add two constants together first.
        gaps = lax.optimization_barrier(columns / 2 - rounded) - remainder / 2
        largest = LARGEST if points.dtype == jnp.float64 else LARGEST_IN_FLOAT32
        unit = jnp.where(spread > 1, 0.25, 1)  # The reciprocal of a huge spread would be subnormal.
        return jnp.clip(gaps * unit / (spread * unit) * 2, -largest, largest)


class Bulk(NamedTuple):
    """The mean and principal axes of standardised rows, less those that lie far out."""

    mean: np.ndarray
    axes: np.ndarray  # Each column is an axis.
    deviations: np.ndarray  # These are along the axes, and ascend.

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray) -> "Bulk":
        d = z.shape[1]
        bulk = cls(np.zeros(d), np.eye(d), np.ones(d))
        for _ in range(2 if d else 0):
            inside = bulk.holds(z, weights)
            if np.count_nonzero(inside) < 5 * d:  # Fewer rows cannot tell a correlation from noise.
                break
            mean, covariance = moments(z, weights * inside)
            variances, axes = np.linalg.eigh(covariance)
            # The floor keeps the rounding in exactly collinear columns from counting as data.
            bulk = cls(mean, axes, np.sqrt(np.maximum(variances, 0) + SINGULAR))
        return bulk

    @property
    def reach(self) -> float:
        return far_distance(len(self.mean))

    @property
    def whitening(self) -> np.ndarray:
        """Symmetric, so that each whitened coordinate stays close to its column."""
        return (self.axes / self.deviations) @ self.axes.T

    def whiten(self, z: np.ndarray) -> np.ndarray:
        return (z - self.mean) @ self.whitening

    def distances(self, z: np.ndarray) -> np.ndarray:
        """Each row's Mahalanobis distance."""
        white = self.whiten(z)
        return np.sqrt(np.vecdot(white, white))

    def holds(self, z: np.ndarray, weights: np.ndarray, margin: float = 1) -> np.ndarray:
        """The rows within `margin` times the reach, which grows if most rows lie beyond it."""
        distances = self.distances(z)
        return distances <= margin * max(self.reach, 1.5 * quantile(distances, weights))


def moments(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of standardised rows. A column that is constant keeps its unit."""
    weights = weights / weights.sum()
    mean = weights @ z
    centred = (z - mean) * np.sqrt(weights)[:, None]
    covariance = centred.T @ centred
    return mean, covariance + np.diag(np.diag(covariance) < SINGULAR)
