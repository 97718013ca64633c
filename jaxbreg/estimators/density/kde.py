"""Kernel density estimates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.inputs import checked_one, new_points
from jaxbreg.data.rounding import FLOAT64, precision
from jaxbreg.estimators.density.bandwidth import chosen_bandwidth, deviations_and_correlation
from jaxbreg.estimators.density.bounds import Poles, checked_bounds, flattened_bounds
from jaxbreg.estimators.density.kernel_average import (
    POINT_TILE,
    Bandwidth,
    ColumnRoles,
    KernelAverage,
    Strata,
    best_smoothing,
)
from jaxbreg.estimators.density.smoothing import KERNELS
from jaxbreg.estimators.fitted import Fitted, summary

LARGEST_LOG_VOLUME = 690  # The density of a kernel with more volume would underflow in float64.
PRINTED_COLUMNS = 10  # The bandwidths of this many columns fit on a line.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KDE(Fitted):
    """A kernel density estimate, to call or to take the `log` of. `method` is its bandwidth's."""

    function: KernelAverage | Strata
    tile = POINT_TILE

    @property
    def _average(self) -> KernelAverage:
        return self.function.average if isinstance(self.function, Strata) else self.function

    @property
    def bandwidth(self) -> np.ndarray:
        """The kernel's scale (d,) in each column, or a discrete column's smoothing."""
        return self._average.scaling.spread

    @property
    def bandwidth_matrix(self) -> np.ndarray:
        """A Gaussian kernel's covariance (d, d). Its diagonal is `bandwidth` squared."""
        whitening = self._average.whitening
        root = np.eye(len(self.bandwidth)) if whitening is None else np.linalg.inv(whitening)
        return (root * self.bandwidth).T @ (root * self.bandwidth)

    @property
    def bounds(self) -> np.ndarray:
        """Each column's bounds (d, 2), with infinities where there is none."""
        return self._average.reflection.bounds

    @property
    def kernel(self) -> str:
        return self._average.kernel

    @property
    def weights(self) -> np.ndarray:
        """The weights of the rows that count, which sum to 1."""
        return self._average.weights[: self._average.count]

    def __call__(self, points: object, method: str = "exact") -> Any:
        """The density at points (m,) or (m, d). In many columns it underflows: use `log`.

        "exact" takes time in proportion to m times the rows. "fft", for up to 3 columns and not
        under a JAX transform, takes time in proportion to their sum, and is accurate relative to
        the density's peak.
        """
        if method not in ("exact", "fft"):
            raise ValueError(f'method must be "exact" or "fft", not {method!r}.')
        values = self._evaluate(points, by_fft=method == "fft")
        if not is_traced(values) and (
            self._average.log_volume > LARGEST_LOG_VOLUME or not np.isfinite(values).all()
        ):
            raise ValueError(
                "In these units a density is beyond the range of float64. Use .log, or rescale "
                "the columns."
            )
        return values

    def log(self, points: object) -> Any:
        """The log density (m,), finite however far the points (m,) or (m, d) are from the rows.

        It is −inf outside the bounds, and where a "second_derivative" estimate is not positive.

        >>> jb.kde([-1.0, 0.0], bandwidth=1).log([100.0]).round(1)
        array([-5001.6])
        """
        return self._evaluate(points, in_logs=True)

    def _evaluate(self, points: object, by_fft: bool = False, in_logs: bool = False) -> Any:
        rows, reflection = new_points(points, self.encoding), self._average.reflection
        if any(reflection.sides):  # A point that is a bound but for its dtype's rounding is inside.
            reflection = reflection.widened(_precisions(points, rows))
        average = dataclasses.replace(self._average, reflection=reflection, in_logs=in_logs)
        if isinstance(self.function, Strata):
            return dataclasses.replace(self.function, average=average)(rows, by_fft)
        return average.by_fft(rows) if by_fft else KDE(average, self.encoding)._values(points)

    def __repr__(self) -> str:
        def listed(texts: list[str]) -> str:
            more = ["…"] if len(texts) > PRINTED_COLUMNS else []
            return ", ".join(texts[:PRINTED_COLUMNS] + more)

        widths = listed([f"{width:.3g}" for width in self.bandwidth])
        bounds = listed([f"({low:g}, {high:g})" for low, high in self.bounds])
        correlated = "" if self._average.whitening is None else " with correlated columns"
        return summary(
            f"Kernel density estimate from {len(self.weights):,} rows",
            f"{self.kernel} kernel{correlated}, bandwidth {widths} ({self.method})",
            f"reflected at the bounds {bounds}" if np.isfinite(self.bounds).any() else "",
            "after a power transformation that flattens a pole" if self._average.poles else "",
            left_out=self.encoding.left_out,
        )


@one_blas_thread()
def kde(
    x: object,
    *,
    kernel: str = "gaussian",
    bandwidth: object = "cv",
    bounds: object = None,
    weights: ArrayLike | None = None,
    columns: Sequence[str] | None = None,
) -> KDE:
    """Estimate the density of x, of shape (n,) or (n, d), by a mean of kernels.

    For a table it is a density in the numbers, and a probability in the categories and in which
    cells are missing.

    Args:
        kernel: "gaussian", "laplace" or "second_derivative". The last has less bias on smooth
            densities, but its estimate can dip below 0.
        bandwidth: "cv" for cross-validation, which lets a Gaussian kernel follow the data's
            covariance; "cv_diagonal", which does not; "rule" for a robust rule of thumb; or the
            kernel's scale in the data's units, as one number or one for each column. For a table
            those follow its order or that of `columns`, or come by name in a dict or a Series.
            A matrix (d, d) is a Gaussian kernel's covariance.
        bounds: (low, high) for every column, with None for no bound, or a pair for each column,
            in order or by name. The kernels are reflected there, so all the mass is inside.
            With cross-validation, a pole at a bound is first flattened by a power transformation.
        weights: one for each row, not negative. A `Sample` brings its own.
        columns: for a table, as for `l1_distance`.

    >>> density = jb.kde(x)
    >>> density([-1.5, 0.0]).round(1)
    array([0.1, 0.4])
    >>> jb.kde(abs(x), bounds=(0, None))([-0.1, 0.0]).round(1)
    array([0. , 0.8])
    """
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {[*KERNELS]}, not {kernel!r}.")
    sample, encoding = checked_one(x, weights, columns, reconcile=False)
    limits, roles = checked_bounds(bounds, sample.points, encoding), ColumnRoles.of(encoding)
    sample, poles = roles.filled(sample), None
    if isinstance(bandwidth, str) and bandwidth in ("cv", "cv_diagonal", "rule"):
        rows = roles.for_bandwidth(sample).expanded()
        if bandwidth != "rule" and (poles := Poles.of(rows, limits)):
            rows = rows._replace(points=poles(rows.points))
        flat_limits = flattened_bounds(limits, poles)
        chosen = chosen_bandwidth(rows, ~roles.discrete, kernel, bandwidth, flat_limits)
    else:
        chosen = _checked_bandwidth(bandwidth, kernel, encoding)
    if not roles.discrete.any():
        return KDE(KernelAverage.of(sample, kernel, chosen, limits, poles), encoding)
    flat = sample._replace(points=poles(sample.points)) if poles else sample
    chosen.widths[roles.discrete] = best_smoothing(flat, roles, chosen.widths)
    average = KernelAverage.of(sample, kernel, chosen, limits, poles)
    return KDE(Strata(average, roles, sample.points[:, roles.discrete], sample.size), encoding)


def _precisions(given: object, rows: np.ndarray) -> list[np.dtype]:
    """The narrowest float type that each column of the points has been through."""
    dtype = getattr(given, "dtype", None)
    if not (isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)):
        dtype = FLOAT64  # A table or a list shows its dtypes only by its values.
    if is_traced(rows):
        return [dtype] * rows.shape[1]
    return [precision(column, dtype) for column in rows.T]


def _checked_bandwidth(given: object, kernel: str, encoding: Encoding) -> Bandwidth:
    d = len(encoding.names)
    if not isinstance(given, str):
        widths = np.array(_in_column_order(given, encoding), float)
        if widths.shape in ((), (d,)) and ((widths > 0) & (widths < np.inf)).all():
            return Bandwidth(np.full(d, widths), "given")
        if widths.shape == (d, d):
            return _from_matrix(widths, kernel)
    columns = f", for {encoding.names}" if encoding.by_name else ""
    raise ValueError(
        f'bandwidth must be "cv", "cv_diagonal", "rule", a {d} by {d} matrix, or 1 or {d} positive '
        f"numbers{columns}; got {given!r}."
    )


def _in_column_order(given: object, encoding: Encoding) -> object:
    """A dict, a Series or a data frame as nested lists. Anything else is in order already."""
    if not (encoding.by_name and hasattr(given, "items")):
        return given
    by_name = {str(name): value for name, value in given.items()}
    return [_in_column_order(by_name.get(name, np.nan), encoding) for name in encoding.names]


def _from_matrix(matrix: np.ndarray, kernel: str) -> Bandwidth:
    if np.isfinite(matrix).all() and (np.diag(matrix) > 0).all():
        widths, correlation = deviations_and_correlation(matrix)
        if np.count_nonzero(matrix) == len(matrix):
            return Bandwidth(widths, "given")
        if kernel != "gaussian":
            raise ValueError(f"Only a Gaussian kernel can have correlated columns, not {kernel!r}.")
        is_definite = np.linalg.eigvalsh(correlation)[0] > matrix.size * np.finfo(float).eps
        if is_definite and np.allclose(correlation, correlation.T):
            return Bandwidth(widths, "given", correlation)
    raise ValueError("A bandwidth matrix must be symmetric and positive definite.")
