"""Coordinates that do not depend on the data's units, and that outliers do not move."""

from typing import NamedTuple

import numpy as np

from jaxbreg.core.standardise import SD_PER_MAD, far_distance

FAR = 1e100  # squares of this are still finite


def quantile(values: np.ndarray, weights: np.ndarray, level: float = 0.5) -> float:
    """The middle of the interval of weighted quantiles, so that rounding cannot pick an end."""
    order = np.argsort(values)
    below = np.cumsum(weights[order])
    low, high = np.searchsorted(below, below[-1] * (level + np.array([-1e-9, 1e-9])))
    return values[order[low]] / 2 + values[order[high]] / 2


def inverse_volume(log_volume: float) -> float:
    if abs(log_volume) > 690:
        raise ValueError(
            "In these units a density is beyond the range of float64. Rescale the columns."
        )
    return float(np.exp(-log_volume))


class Scaling(NamedTuple):
    """The median and robust standard deviation of each column. A constant one has spread 0."""

    centre: np.ndarray
    spread: np.ndarray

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
        return np.flatnonzero(self.spread)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """The columns that vary, standardised."""
        kept = self.varying
        with np.errstate(over="ignore"):
            return np.clip((points[:, kept] - self.centre[kept]) / self.spread[kept], -FAR, FAR)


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
