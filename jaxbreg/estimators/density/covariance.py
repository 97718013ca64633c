"""A covariance for a kernel to follow, which outliers and noise do not mislead."""

from typing import NamedTuple

import numpy as np

from jaxbreg.data.rows import deal
from jaxbreg.data.scaling import SINGULAR, Bulk, moments

#: The shares of the identity to try mixing into the correlations.
SHRINKAGES = np.r_[0, np.geomspace(1e-8, 1e-2, 13), np.linspace(0.03, 1, 20)]
OUTLYING = 4  # times the reach of a normal bulk, so that a long tail still counts
LEAST_GAIN = 0.01  # in a normal law's log density, below which correlation is not worth a trial


class Spectrum(NamedTuple):
    deviations: np.ndarray  # of the columns
    variances: np.ndarray  # the correlations' eigenvalues
    axes: np.ndarray

    @classmethod
    def of(cls, centred: np.ndarray, weights: np.ndarray) -> "Spectrum":
        deviations, correlation = split(moments(centred, weights)[1])
        variances, axes = np.linalg.eigh(correlation)
        # Collinear columns have no density, so across their plane the kernel keeps its width.
        # With few rows a variance of 0 says nothing, and shrinkage replaces it.
        flat = variances < SINGULAR
        is_collinear = len(centred) > 2 * np.count_nonzero(~flat) + 1
        return cls(deviations, np.where(flat, 1 if is_collinear else SINGULAR, variances), axes)

    def shrunk(self, share: float) -> np.ndarray:
        axes = self.axes * self.deviations[:, None]
        return (axes * ((1 - share) * self.variances + share)) @ axes.T

    def log_densities(self, centred: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """A normal law's, summed with weights, for each of `SHRINKAGES`, less a constant."""
        variances = np.outer(1 - SHRINKAGES, self.variances) + SHRINKAGES[:, None]
        squares = weights @ np.square(centred / self.deviations @ self.axes)
        return -(squares / variances + weights.sum() * np.log(variances)).sum(1) / 2


class Covariances(NamedTuple):
    """Of all the rows, and for each half of them, of the other half."""

    whole: np.ndarray
    held_out: list[tuple[np.ndarray, np.ndarray]]  # which rows, and the others' covariance

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray, bulk: Bulk) -> "Covariances | None":
        """For robustly standardised rows. None if the correlations do not help held-out rows."""
        inside = bulk.holds(z, weights, OUTLYING)
        first = deal(inside, 2, np.random.default_rng(0)) == 0
        if min((inside & first).sum(), (inside & ~first).sum()) < 3:
            return None
        centred = z - np.average(z[inside], 0, weights[inside])

        def part(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return centred[rows & inside], weights[rows & inside]

        halves = [(half, Spectrum.of(*part(~half))) for half in (first, ~first)]
        scores = np.sum([other.log_densities(*part(half)) for half, other in halves], 0)
        if scores.max() < scores[-1] + LEAST_GAIN:
            return None
        share = SHRINKAGES[scores.argmax()]
        return cls(
            Spectrum.of(*part(inside)).shrunk(share),
            [(half, other.shrunk(share)) for half, other in halves],
        )


def split(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviations and the correlations."""
    deviations = np.sqrt(np.diag(covariance))
    return deviations, covariance / deviations / deviations[:, None]
