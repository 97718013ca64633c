"""Kernel density estimates."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.inputs import checked_one, new_points
from jaxbreg.data.rounding import FLOAT64, precision
from jaxbreg.data.rows import Data
from jaxbreg.estimators.density.bandwidth import Bandwidth, cross_validated, rule_of_thumb
from jaxbreg.estimators.density.binning import binned_sum
from jaxbreg.estimators.density.bounds import checked_bounds
from jaxbreg.estimators.density.covariance import split
from jaxbreg.estimators.density.kernel_average import KernelAverage, LogKernelAverage
from jaxbreg.estimators.density.poles import Poles
from jaxbreg.estimators.density.smoothing import KERNELS
from jaxbreg.estimators.density.strata import Layout, Strata, best_smoothing, exact
from jaxbreg.estimators.fitted import Fitted, evaluate
from jaxbreg.estimators.printing import summary

LARGEST_LOG = 690  # of a density that float64 holds with room to spare
PRINTED_COLUMNS = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KDE(Fitted):
    """A kernel density estimate, to call or to take the `log` of. `method` is its bandwidth's."""

    function: KernelAverage | Strata
    tile = 256

    @property
    def _average(self) -> KernelAverage:
        return self.function.average if isinstance(self.function, Strata) else self.function

    @property
    def bandwidth(self) -> np.ndarray:
        """Shape (d,): the kernel's scale in each column, or a discrete column's smoothing."""
        return self._average.scaling.spread

    @property
    def bandwidth_matrix(self) -> np.ndarray:
        """Shape (d, d): a Gaussian kernel's covariance. Its diagonal is `bandwidth` squared."""
        whitening = self._average.whitening
        root = np.eye(len(self.bandwidth)) if whitening is None else np.linalg.inv(whitening)
        return (root * self.bandwidth).T @ (root * self.bandwidth)

    @property
    def bounds(self) -> np.ndarray:
        """Shape (d, 2), with infinities where there is none."""
        return self._average.bounds

    @property
    def kernel(self) -> str:
        return self._average.kernel

    @property
    def weights(self) -> np.ndarray:
        """Those of the rows that count, which sum to 1."""
        weights = self._average.weights
        return weights[: bisect.bisect(weights, False, key=lambda weight: weight == 0)]

    def __call__(self, points: Any, method: str = "exact") -> Any:
        """The density at points (m,) or (m, d). In many columns it underflows: use `log`.

        "exact" takes time in proportion to m times the rows. "fft", for up to 3 columns and not
        under a JAX transform, takes time in proportion to their sum, and is accurate relative to
        the density's peak.
        """
        if method not in ("exact", "fft"):
            raise ValueError(f'method must be "exact" or "fft", not {method!r}.')
        function = self._widened_for(points)
        if isinstance(function, Strata):
            sums = self._binned if method == "fft" else exact
            found = function(new_points(points, self.encoding), sums)
        elif method == "fft":
            found = self._binned(function, new_points(points, self.encoding))
        else:
            found = dataclasses.replace(self, function=function)._values(points)
        if not is_traced(found) and (
            self._average.log_volume > LARGEST_LOG or not np.isfinite(found).all()
        ):
            raise ValueError(
                "In these units a density is beyond the range of float64. Use .log, or rescale "
                "the columns."
            )
        return found

    def log(self, points: Any) -> Any:
        """The log density (m,), finite however far the points (m,) or (m, d) are from the rows.

        It is −inf outside the bounds, and where a "second_derivative" estimate is not positive.

        >>> jb.kde([-1.0, 0.0], bandwidth=1).log([100.0]).round(1)
        array([-5001.6])
        """
        function = self._widened_for(points)
        if isinstance(function, Strata):
            return function.log(new_points(points, self.encoding))
        return _LogKDE(LogKernelAverage(function), self.encoding)(points)

    def _widened_for(self, points: Any) -> KernelAverage | Strata:
        """With bounds that hold the points that are a bound but for their own dtype's rounding."""
        if not (reflection := self._average.reflection):
            return self.function
        rows, dtype = new_points(points, self.encoding), getattr(points, "dtype", None)
        if not (isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)):
            dtype = FLOAT64  # a table or a list shows its dtypes only by its values
        dtypes = [
            dtype if is_traced(rows) else precision(rows[:, j], dtype) for j in range(rows.shape[1])
        ]
        average = dataclasses.replace(self._average, reflection=reflection.widened(dtypes))
        if isinstance(self.function, Strata):
            return dataclasses.replace(self.function, average=average)
        return average

    def _binned(self, function: KernelAverage, at: np.ndarray) -> np.ndarray:
        if is_traced((at, function)):
            raise TypeError(
                '"fft" sizes its grid by the points, so it cannot be traced. Use "exact".'
            )
        inside = function.reflection.holds(at) if function.reflection else slice(None)
        kernel, rows, found = KERNELS[self.kernel], slice(len(self.weights)), np.zeros(len(at))
        sums = binned_sum(
            kernel, function.rows[rows], function.weights[rows], *function.placed(at[inside])
        )
        sums = np.maximum(sums, 0) if kernel.order == 2 else sums
        with np.errstate(over="ignore", invalid="ignore"):
            found[inside] = sums * np.exp(function.log_slope(at[inside]) - function.log_volume)
        if (left := np.isnan(found)).any():
            found[left] = evaluate(function, at[left], self.tile)
        return found

    def __repr__(self) -> str:
        def listed(texts: list[str]) -> str:
            return ", ".join(texts[:PRINTED_COLUMNS]) + ", …" * (len(texts) > PRINTED_COLUMNS)

        widths = listed([f"{width:.3g}" for width in self.bandwidth])
        bounds = listed([f"({low:g}, {high:g})" for low, high in self.bounds])
        correlated = " with correlated columns" * (self._average.whitening is not None)
        return summary(
            f"Kernel density estimate from {len(self.weights):,} rows",
            f"{self.kernel} kernel{correlated}, bandwidth {widths} ({self.method})",
            f"reflected at the bounds {bounds}" * bool(self._average.reflection),
            "after a power transformation that flattens a pole" if self._average.poles else "",
            left_out=self.encoding.left_out,
        )


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class _LogKDE(Fitted):
    tile = KDE.tile


@one_blas_thread()
def kde(
    x: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "cv",
    bounds: Any = None,
    weights: Any = None,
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
    bounds = checked_bounds(bounds, sample.points, encoding)
    layout, poles = Layout.of(encoding), None
    sample = layout.filled(sample)
    if isinstance(bandwidth, str) and bandwidth in ("cv", "cv_diagonal", "rule"):
        rows = layout.for_choosing(sample).expanded()
        poles = None if bandwidth == "rule" else Poles.of(rows, bounds)
        chosen = _chosen(rows, ~layout.discrete, kernel, bandwidth, bounds, poles)
    else:
        chosen = _given(bandwidth, kernel, encoding)
    widths, method, correlation = chosen
    if layout.discrete.any():
        widths[layout.discrete] = best_smoothing(_flattened(sample, poles), layout, widths)
    average = KernelAverage.of(*sample[:2], kernel, widths, method, correlation, bounds, poles)
    if not layout.discrete.any():
        return KDE(average, encoding)
    return KDE(Strata(average, layout, sample.points[:, layout.discrete], sample.size), encoding)


def _flattened(sample: Data, poles: Poles | None) -> Data:
    return sample._replace(points=poles(sample.points)) if poles else sample


def _chosen(
    sample: Data,
    numeric: np.ndarray,
    kernel: str,
    method: str,
    bounds: np.ndarray,
    poles: Poles | None,
) -> Bandwidth:
    """For every column, though only the `numeric` ones (d,) have a say or a meaning."""
    widths, correlation, places = np.ones(len(numeric)), None, np.flatnonzero(numeric)
    if not len(places):
        return Bandwidth(widths, "cross-validated")
    sample = _flattened(sample, poles)
    sample = sample if numeric.all() else sample.columns(places.tolist())
    found = Bandwidth(rule_of_thumb(sample, KERNELS[kernel]), "rule of thumb")
    if not found.widths.all():
        column = places[found.widths.argmin()]
        raise ValueError(
            f"Column {column} is constant, so it has no density. Drop it, or give a bandwidth."
        )
    if method != "rule":
        bounds = np.where(np.isfinite(bounds), poles(bounds.T).T, bounds) if poles else bounds
        may_correlate = (method, kernel) == ("cv", "gaussian")
        found = cross_validated(sample, kernel, found.widths, bounds[places], may_correlate)
    widths[places] = found.widths
    if found.correlation is not None:
        correlation = np.eye(len(numeric))
        correlation[np.ix_(places, places)] = found.correlation
    return Bandwidth(widths, found.method, correlation)


def _given(given: Any, kernel: str, encoding: Encoding) -> Bandwidth:
    d, names = len(encoding.names), encoding.names
    if not isinstance(given, str):
        widths = np.array(_in_order(given, encoding), float)
        if widths.shape in ((), (d,)) and ((widths > 0) & (widths < np.inf)).all():
            return Bandwidth(np.full(d, widths), "given")
        if widths.shape == (d, d):
            return _from_matrix(widths, kernel)
    which = f", for {names}" * encoding.by_name
    raise ValueError(
        f'bandwidth must be "cv", "cv_diagonal", "rule", a {d} by {d} matrix, or 1 or {d} positive '
        f"numbers{which}; got {given!r}."
    )


def _in_order(given: Any, encoding: Encoding) -> Any:
    if not (encoding.by_name and hasattr(given, "items")):
        return given
    by_name = {str(name): value for name, value in given.items()}
    return [_in_order(by_name.get(name, np.nan), encoding) for name in encoding.names]


def _from_matrix(matrix: np.ndarray, kernel: str) -> Bandwidth:
    if np.isfinite(matrix).all() and (np.diag(matrix) > 0).all():
        widths, correlation = split(matrix)
        if np.count_nonzero(matrix) == len(matrix):
            return Bandwidth(widths, "given")
        if kernel != "gaussian":
            raise ValueError(f"Only a Gaussian kernel can have correlated columns, not {kernel!r}.")
        if np.allclose(correlation, correlation.T) and np.linalg.eigvalsh(correlation)[0] > 1e-14:
            return Bandwidth(widths, "given", correlation)
    raise ValueError("A bandwidth matrix must be symmetric and positive definite.")
