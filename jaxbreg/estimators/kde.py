"""Kernel density estimates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.compiling import is_traced
from jaxbreg.core.smoothing import KERNELS, kernel_sum
from jaxbreg.core.tiles import in_blocks
from jaxbreg.estimators.bandwidth import cross_validated, rule_of_thumb
from jaxbreg.estimators.binning import binned_sum
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.fitted import STATIC, Fitted
from jaxbreg.estimators.inputs import checked_one, new_points
from jaxbreg.estimators.padded import KERNEL_TILE, padded
from jaxbreg.estimators.printing import summary
from jaxbreg.estimators.scaling import Scaling, inverse_volume
from jaxbreg.estimators.tables.encoding import Encoding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelAverage:
    """A weighted mean of kernels, one on each row.

    The rows are in bandwidths from a centre. They are padded with rows of weight 0 to a power of
    two of tiles, so that few row counts need compiling.
    """

    scaling: Scaling  # its spread is the bandwidth
    rows: np.ndarray
    weights: np.ndarray
    kernel: str = dataclasses.field(metadata=STATIC)
    method: str = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls,
        points: np.ndarray,
        weights: np.ndarray,
        kernel: str,
        bandwidth: np.ndarray,
        method: str,
    ) -> "KernelAverage":
        scaling = Scaling(np.median(points[:: -(-len(points) // 99)], 0), bandwidth)
        length = KERNEL_TILE << ((len(points) - 1) // KERNEL_TILE).bit_length()
        return cls(
            scaling, padded(scaling(points), length), padded(weights, length), kernel, method
        )

    def describe(self, names: Sequence[str]) -> str:
        return self.method

    def __call__(self, points: Array) -> Array:
        far = float(jnp.finfo(points.dtype).max) ** 0.4  # a row may overflow in float32
        rows = jnp.clip(self.rows, -far, far).reshape(-1, KERNEL_TILE, self.rows.shape[1])
        tiles = rows, self.weights.reshape(-1, KERNEL_TILE)

        def sums(at: Array) -> Array:
            @jax.checkpoint  # or a gradient would keep every pair of a point and a row
            def add(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
                def more() -> Array:
                    return total + kernel_sum(KERNELS[self.kernel].profile, *tile, at)

                return lax.cond(tile[1].any(), more, lambda: total), None

            return lax.scan(add, jnp.zeros_like(at[:, 0]), tiles)[0]

        return in_blocks(sums, self.scaling(points)) * jnp.exp(-jnp.log(self.scaling.spread).sum())


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class KDE(Fitted):
    """A kernel density estimate. `bandwidth` has shape (d,), and `method` says how it was set."""

    function: KernelAverage
    tile = 256

    @property
    def bandwidth(self) -> np.ndarray:
        return self.function.scaling.spread

    @property
    def kernel(self) -> str:
        return self.function.kernel

    @property
    def weights(self) -> np.ndarray:
        """Those of the rows that count, which sum to 1."""
        return np.trim_zeros(self.function.weights, "b")

    def __call__(self, points: Any, method: str = "exact") -> Any:
        """The density at points (m,) or (m, d).

        "exact" takes time in proportion to m times the rows. "fft", for up to 3 columns and not
        under a JAX transform, takes time in proportion to their sum, and is accurate relative to
        the density's peak.
        """
        if method not in ("exact", "fft"):
            raise ValueError(f'method must be "exact" or "fft", not {method!r}.')
        if not is_traced(self.bandwidth):
            inverse_volume(np.log(self.bandwidth).sum())  # raises if float64 cannot hold it
        return self._values(points) if method == "exact" else self._binned(points)

    def _binned(self, points: Any) -> np.ndarray:
        at, kernel = new_points(points, self.encoding), KERNELS[self.kernel]
        if is_traced((at, self.function)):
            raise TypeError(
                '"fft" sizes its grid by the points, so it cannot be traced. Use "exact".'
            )
        weights, unit = self.weights, np.ones_like(self.bandwidth)
        rows, at = self.function.rows[: len(weights)], self.function.scaling(at)
        sums = binned_sum(kernel, rows, weights, unit, at)
        sums = np.maximum(sums, 0) if kernel.order == 2 else sums
        return sums * inverse_volume(np.log(self.bandwidth).sum())

    def __repr__(self) -> str:
        widths = ", ".join(f"{width:.3g}" for width in self.bandwidth)
        head = f"Kernel density estimate from {len(self.weights):,} rows"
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
    return KDE(KernelAverage.of(sample.points, sample.weights, kernel, widths, method), encoding)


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
