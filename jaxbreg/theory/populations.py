"""Common laws as weighted samples, on which every expectation is a quadrature.

Each takes `size`, the number of observations that it stands for in a standard error.

>>> p = jb.populations.mixture([jb.populations.normal(), jb.populations.uniform(0, 8)], [3, 1])
>>> print(f"{p.weights @ p.points:.6f}")
1.000000
"""

from collections.abc import Sequence

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.sample import Sample, as_sample, host_weights
from jaxbreg.theory.laws import GRID_REACH, Univariate

POPULATION_NODES = 4001  # Smooth means need far fewer, but a ratio's L1 has a kink.
PANEL_NODES = (
    8  # A law with a kink or an edge has Gauss's rule of this order on each of its panels.
)
# The rules reach this many scales from the centre, to serve functions that grow in the tails.
NORMAL_REACH, LAPLACE_REACH = 14, 40

Scalar = float | Array


def normal(mean: Scalar = 0.0, sd: Scalar = 1.0, *, size: float | None = None) -> Sample:
    """A normal law, out to 14 standard deviations."""
    z = np.linspace(-NORMAL_REACH, NORMAL_REACH, POPULATION_NODES)
    return _placed(z, Univariate().density(z), mean, sd, size)


def multivariate_normal(mean: ArrayLike, cov: ArrayLike, *, size: float | None = None) -> Sample:
    """A normal law with mean (d,) and covariance (d, d), for d up to 3, out to 9 sd."""
    d = np.shape(mean)[0]
    if not 1 <= d <= 3 or np.shape(cov) != (d, d):
        raise ValueError(
            f"Need mean (d,) and cov (d, d) for d ≤ 3, not d = {d} and {np.shape(cov)}."
        )
    if not np.allclose(cov, np.transpose(cov), atol=1e-6 * np.abs(cov).max()):
        raise ValueError("cov must be symmetric.")
    axis = np.linspace(-GRID_REACH, GRID_REACH, [POPULATION_NODES, 121, 41][d - 1])
    z = np.stack(np.meshgrid(*d * [axis]), -1).reshape(-1, d)
    z = z[np.linalg.norm(z, axis=1) <= GRID_REACH]
    return Sample(
        mean + z @ np.linalg.cholesky(np.asarray(cov)).T, np.exp(-(z * z).sum(1) / 2), size
    )


def student_t(
    df: float, location: Scalar = 0.0, scale: Scalar = 1.0, *, size: float | None = None
) -> Sample:
    """Student's t law; Cauchy's at df = 1. It leaves out about 1e-12 of the mass."""
    _require_positive(df, "df")
    u = np.linspace(-1, 1, POPULATION_NODES) * min(np.arcsinh(NORMAL_REACH) + 28 / df, 30)
    z = np.sinh(u)
    return _placed(z, np.cosh(u) * Univariate("t", df=df).density(z), location, scale, size)


def laplace(location: Scalar = 0.0, scale: Scalar = 1.0, *, size: float | None = None) -> Sample:
    """Laplace's law, out to 40 scales."""
    z, weights = _panels(-LAPLACE_REACH, LAPLACE_REACH)
    return _placed(z, weights * Univariate("laplace").density(z), location, scale, size)


def uniform(low: Scalar = 0.0, high: Scalar = 1.0, *, size: float | None = None) -> Sample:
    """The uniform law on an interval."""
    return _placed(*_panels(0, 1), low, high - low, size)


def lognormal(log_mean: float = 0.0, log_sd: float = 1.0, *, size: float | None = None) -> Sample:
    """The law whose logarithm is normal."""
    logs = normal(log_mean, log_sd)
    return Sample(np.e**logs.points, logs.given_weights, size)


def mixture(
    parts: Sequence[Sample | ArrayLike], weights: Sequence[float], *, size: float | None = None
) -> Sample:
    """A mixture of samples or arrays, such as a law and its outliers."""
    if len(parts) != len(weights):
        raise ValueError(f"There are {len(parts)} parts but {len(weights)} weights.")
    samples = list(map(as_sample, parts))
    shares = [weight * host_weights(part) for part, weight in zip(samples, weights, strict=True)]
    return Sample(np.concatenate([part.points for part in samples]), np.concatenate(shares), size)


def _panels(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Gauss's rule on an even number of equal panels, so that one edge lies in the middle."""
    nodes, weights = np.polynomial.legendre.leggauss(PANEL_NODES)
    count = POPULATION_NODES // (2 * PANEL_NODES) * 2
    positions = np.add.outer(np.arange(count), (nodes + 1) / 2).ravel() / count
    return low + (high - low) * positions, np.tile(weights, count)


def _placed(
    z: np.ndarray, weights: np.ndarray, location: Scalar, scale: Scalar, size: float | None
) -> Sample:
    _require_positive(scale, "The width")
    return Sample(location + scale * z, weights, size)


def _require_positive(value: Scalar, name: str) -> None:
    if not is_traced(value) and not value > 0:
        raise ValueError(f"{name} must be positive, not {value}.")
