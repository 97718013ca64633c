"""Coordinates that do not depend on the data's units, and that outliers do not move."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.standardise import SD_PER_MAD, far_distance

FAR, FAR_IN_FLOAT32 = 1e100, 1e12  # cubes of these are still finite


def quantile(values: np.ndarray, weights: np.ndarray, level: float = 0.5) -> float:
    """The middle of the interval of weighted quantiles, so that rounding cannot pick an end."""
    if weights.min() == weights.max():  # then a plain sort will do, which is several times faster
        values = np.sort(values)
    else:
        values, weights = values[order := np.argsort(values)], weights[order]
    below = np.cumsum(weights)
    low, high = np.searchsorted(below, below[-1] * (level + np.array([-1e-9, 1e-9])))
    return values[low] / 2 + values[high] / 2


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

    centre: Any
    spread: Any
    remainder: Any = None  # what rounding the centre to float32's digits loses
    kept: Any = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.kept is None:
            mantissa, exponent = np.frexp(self.centre)
            rounded = np.ldexp(mantissa.astype(np.float32).astype(float), exponent)
            object.__setattr__(self, "remainder", self.centre - rounded)
            object.__setattr__(self, "kept", tuple(np.flatnonzero(self.spread).tolist()))

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray, if_tied: float = 0.5) -> "Scaling":
        """If most of a column is one value, its spread is the `if_tied` quantile of the rest's."""

        def margin(column: np.ndarray) -> tuple[float, float]:
            centre = quantile(column, weights)
            # Values at the median are left out, or mostly tied columns would have no spread.
            off = column != centre
            deviations = np.abs(column[off] / 2 - centre / 2)
            level = 0.5 if 2 * weights[off].sum() > weights.sum() else if_tied
            return centre, 2 * SD_PER_MAD * quantile(
                deviations, weights[off], level
            ) if off.any() else 0

        return cls(*np.array([margin(column) for column in points.T.copy()]).T)

    @property
    def varying(self) -> np.ndarray:
        return np.array(self.kept, int)

    def __call__(self, points: Any) -> Any:
        """The columns that vary, standardised. NumPy's and JAX's results agree only to rounding."""
        kept = self.varying
        if isinstance(points, np.ndarray):
            with np.errstate(over="ignore"):
                return np.clip((points[:, kept] - self.centre[kept]) / self.spread[kept], -FAR, FAR)
        centre, remainder, spread = (
            jnp.asarray(part, points.dtype)[None, kept]
            for part in (self.centre, self.remainder, self.spread)
        )
        rounded = lax.reduce_precision(centre, jnp.finfo(points.dtype).nexp, 23)
        columns = points if len(kept) == points.shape[1] else points[:, kept]
        # Without the barrier, XLA would add two constants together first.
        gaps = lax.optimization_barrier(columns - rounded) - remainder
        far = FAR if points.dtype == jnp.float64 else FAR_IN_FLOAT32
        return jnp.clip(gaps / spread, -far, far)


class Bulk(NamedTuple):
    """The mean and principal axes of standardised rows, less those that lie far out."""

    mean: np.ndarray
    axes: np.ndarray  # in columns
    deviations: np.ndarray  # along them, ascending

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray) -> "Bulk":
        d = z.shape[1]
        bulk = cls(np.zeros(d), np.eye(d), np.ones(d))
        for _ in range(2 if d else 0):
            distance = np.linalg.norm(bulk.whiten(z), axis=1)
            reach = max(bulk.reach, 1.5 * quantile(distance, weights))
            inside = np.where(distance <= reach, weights, 0)
            if np.count_nonzero(inside) < 5 * d:  # too few to tell a correlation from noise
                break
            inside /= inside.sum()
            mean = inside @ z
            centred = (z - mean) * np.sqrt(inside)[:, None]
            covariance = centred.T @ centred
            # A column that varies only outside the bulk keeps its unit.
            covariance += np.diag(np.diag(covariance) < 1e-10)
            variances, axes = np.linalg.eigh(covariance)
            # The floor keeps the rounding in exactly collinear columns from counting as data.
            bulk = cls(mean, axes, np.sqrt(np.maximum(variances, 0) + 1e-10))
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
