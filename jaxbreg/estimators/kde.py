"""Kernel density estimates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.core.smoothing import KERNELS
from jaxbreg.estimators.bandwidth import cross_validated, rule_of_thumb
from jaxbreg.estimators.binning import binned_sum
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.inputs import checked_one, new_points
from jaxbreg.estimators.padded import exact_sum
from jaxbreg.estimators.scaling import inverse_volume
from jaxbreg.estimators.summary import summary
from jaxbreg.estimators.tables.encoding import Encoding


@dataclasses.dataclass(frozen=True, repr=False)
class KDE:
    """A kernel density estimate. `bandwidth` has shape (d,), and `method` says how it was set."""

    points: np.ndarray
    weights: np.ndarray
    kernel: str
    bandwidth: np.ndarray
    method: str
    encoding: Encoding

    def __call__(self, points: Any, method: str = "exact") -> np.ndarray:
        """The density at points (m,) or (m, d).

        "exact" takes time in proportion to m times the rows. "fft", for up to 3 columns, takes
        time in proportion to their sum, and is accurate relative to the density's peak.
        """
        at, kernel = new_points(points, self.encoding), KERNELS[self.kernel]
        if method == "exact":
            sums = exact_sum(kernel.profile, self.points, self.weights, self.bandwidth, at)
        elif method == "fft":
            sums = binned_sum(kernel, self.points, self.weights, self.bandwidth, at)
            sums = np.maximum(sums, 0) if kernel.order == 2 else sums
        else:
            raise ValueError(f'method must be "exact" or "fft", not {method!r}.')
        return sums * inverse_volume(np.log(self.bandwidth).sum())

    def __repr__(self) -> str:
        widths = ", ".join(f"{width:.3g}" for width in self.bandwidth)
        head = f"Kernel density estimate from {len(self.points):,} rows"
        return summary(
            head,
            f"{self.kernel} kernel, bandwidth {widths} ({self.method})",
            left_out=self.encoding.left_out,
        )


def kde(
    x: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Any = "cv",
    weights: Any = None,
    columns: Sequence[str] | None = None,
) -> KDE:
    """Estimate the density of x, of shape (n,) or (n, d), with a product of kernels.

    Args:
        kernel: "gaussian", "laplace" or "second_derivative". The last has less bias on smooth
            densities, but its estimate can dip below 0.
        bandwidth: "cv" for cross-validation, "rule" for a robust rule of thumb, or the kernel's
            scale in the data's units, as one number or one for each column. For a table those
            follow its order or that of `columns`, or come by name in a dict or a Series.
        weights: one for each row, not negative. A `Sample` brings its own.
        columns: for a table, as for `l1_distance`.

    >>> density = jb.kde(x)
    >>> density([-1.5, 0.0]).round(1)
    array([0.1, 0.4])
    """
    if kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {[*KERNELS]}, not {kernel!r}.")
    sample, encoding = checked_one(x, weights, columns)
    widths, method = _bandwidth(sample.expanded(), kernel, bandwidth, encoding)
    return KDE(sample.points, sample.weights, kernel, widths, method, encoding)


def _bandwidth(sample: Data, kernel: str, given: Any, encoding: Encoding) -> tuple[np.ndarray, str]:
    d, names = sample.points.shape[1], encoding.names
    if not isinstance(given, str):
        named = encoding.by_name and hasattr(given, "items")
        by_name = {str(name): width for name, width in given.items()} if named else {}
        widths = np.array([by_name.get(name, np.nan) for name in names] if named else given, float)
        if widths.shape in ((), (d,)) and ((widths > 0) & (widths < np.inf)).all():
            return np.full(d, widths), "given"
    elif given == "cv" and (best := cross_validated(sample, KERNELS[kernel])) is not None:
        return best, "cross-validated"
    elif given in ("cv", "rule"):
        why = ", as cross-validation has no minimum" * (given == "cv")
        return rule_of_thumb(sample, KERNELS[kernel]), "rule of thumb" + why
    which = f", for {names}" * encoding.by_name
    raise ValueError(
        f'bandwidth must be "cv", "rule", or 1 or {d} positive numbers{which}; got {given!r}.'
    )
