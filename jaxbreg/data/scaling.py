"""Coordinates that no units and no outliers move, and the rows that lie far out in them."""

import dataclasses
import numbers
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.outlyingness import SD_PER_MAD, TIED_SHARE
from jaxbreg.core.sample import Sample
from jaxbreg.core.standardise import OUTLIER_SDS, bulks_of_samples, far_distance
from jaxbreg.core.tiles import pad
from jaxbreg.data.ranks import quantile, quantiles
from jaxbreg.data.rounding import FLOAT32_ERROR
from jaxbreg.data.rows import Data

LARGEST, LARGEST_IN_FLOAT32 = 1e100, 1e12  # Cubes of these coordinates are still finite.
#: Gaps between values that vary by less are often subnormal, which XLA takes for 0.
SMALLEST_SPREAD = 1e-304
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
        bits = jnp.finfo(points.dtype).nexp, jnp.finfo(jnp.float32).nmant
        rounded = lax.reduce_precision(centre / 2, *bits)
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


def without_outliers(sample: Data, contamination: float | str) -> tuple[Data, float]:
    """The rest of the sample, and the share set aside, which is at most `contamination`."""
    most = 0.5 if contamination == "auto" else contamination
    if not isinstance(most, numbers.Real) or not 0 <= float(most) <= 0.5:
        raise ValueError(f'contamination is a share from 0 to 0.5, or "auto"; got {most!r}.')
    if not most:
        return sample, 0.0
    sample = sample.expanded()
    aside = outlying(sample, float(most))
    return sample.only(~aside), float(sample.weights[aside].sum())


def outlying(sample: Data, most: float, scale: np.ufunc = np.positive) -> np.ndarray:
    """A mask of the rows that lie far from the bulk, or of the farthest, up to the share `most`.

    A long tail is followed on this `scale` of the distances.
    """
    points, weights, *_ = sample
    cells = Scaling.of(points, weights, if_tied=0.25)(points)
    white = cells.copy()
    # A discrete column keeps its own units, so that a rare category is not far.
    if (smooth := weights @ (cells == 0) <= TIED_SHARE * weights.sum()).any():
        white[:, smooth], cells[:, smooth] = _against_bulk(cells[:, smooth], weights)
    # Among many columns, the whole row's distance would hide one extreme cell.
    of_rows, of_cells = np.linalg.norm(white, axis=1), np.abs(cells).max(1, initial=0)
    distances = np.maximum(
        _relative_to_limit(scale(of_rows), weights, scale(far_distance(white.shape[1]))),
        _relative_to_limit(scale(of_cells), weights, scale(OUTLIER_SDS + 2)),
    )
    farthest = np.argsort(-distances)[: np.count_nonzero(distances > 1)]
    aside = np.zeros(len(points), bool)
    aside[farthest] = np.cumsum(weights[farthest]) <= most * (1 + FLOAT32_ERROR)
    return aside


def _against_bulk(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows whitened by their bulk, and standardised by it column by column."""
    centre, factor = _bulk(z, weights)
    gaps, white = z - centre, np.zeros_like(z)
    # Most rows may obey an exact relation, as prices with no discount do. The bulk of the rows
    # inside the first one shows that, and the column that follows from others is left out.
    inside = np.linalg.norm(np.linalg.solve(factor, gaps.T), axis=0) <= far_distance(len(centre))
    free = np.diag(_bulk(z, weights * inside)[1]) ** 2 > SINGULAR
    white[:, free] = np.linalg.solve(np.linalg.qr(factor[free].T).R.T, gaps[:, free].T).T
    return white, gaps / np.linalg.norm(factor, axis=1)


def _bulk(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and Cholesky factor of the normal from which a robust fit would start."""
    with jax.enable_x64(True):
        return jax.device_get(bulks_of_samples(pad([Sample(z, weights)]), True)[0])


def _relative_to_limit(distances: np.ndarray, weights: np.ndarray, least: float) -> np.ndarray:
    """Distances over the outlier limit, which is `least` unless a long tail raises it."""
    limit = max(least, quantile(distances, weights))
    while True:
        inside = distances <= limit
        middle, high = quantiles(distances[inside], weights[inside], 0.5, 0.95)
        if (raised := middle + 3 * (high - middle)) <= limit:
            return distances / limit
        limit = raised
