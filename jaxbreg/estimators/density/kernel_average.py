"""A kernel density estimate as a pure function."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.thinning import some_of
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.binning import chunks
from jaxbreg.estimators.density.bounds import NONE, Reflection
from jaxbreg.estimators.density.poles import Poles
from jaxbreg.estimators.density.smoothing import KERNELS, Term, Walls, kernel_sum
from jaxbreg.estimators.fitted import STATIC
from jaxbreg.estimators.padded import padded

KERNEL_TILE = 1024


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelAverage:
    """A weighted mean of kernels, one on each row.

    The rows are in bandwidths from a centre, and whitened if the kernel's columns correlate. They
    are padded with rows of weight 0 to a power of two of tiles, so that few row counts need
    compiling.

    The whitening is triangular in some order of the columns. So the kernel is a product of each
    column's law given the earlier ones, and reflecting each of those keeps the mass at 1.
    """

    scaling: Scaling  # its spread is the bandwidth
    rows: np.ndarray
    weights: np.ndarray
    kernel: str = dataclasses.field(metadata=STATIC)
    method: str = dataclasses.field(metadata=STATIC)
    whitening: np.ndarray | None = None
    reflection: Reflection | None = None
    poles: Poles | None = None  # whose map comes before the scaling

    @classmethod
    def of(
        cls,
        points: np.ndarray,
        weights: np.ndarray,
        kernel: str,
        bandwidth: np.ndarray,
        method: str,
        correlation: np.ndarray | None = None,
        bounds: np.ndarray | None = None,
        poles: Poles | None = None,
    ) -> "KernelAverage":
        points = poles(points) if poles else points
        scaling = Scaling(np.median(points[some_of(len(points), 99)], 0), bandwidth)
        bounds = np.tile(NONE, (len(bandwidth), 1)) if bounds is None else bounds
        whitening = None if correlation is None else _whitening(correlation, bounds)
        length = KERNEL_TILE << ((len(points) - 1) // KERNEL_TILE).bit_length()
        rows = np.zeros((length, len(bandwidth)))
        for some in chunks(len(points)):
            own = scaling(points[some])
            rows[some][: len(own)] = own if whitening is None else own @ whitening
        reflection = Reflection.of(bounds, _scaled(bounds.T, poles, scaling).T, whitening)
        weights = padded(weights, length)
        return cls(scaling, rows, weights, kernel, method, whitening, reflection, poles)

    def marginal(self, columns: np.ndarray) -> "KernelAverage":
        """The estimate with the same kernel in only these columns."""
        scaling = Scaling(self.scaling.centre[columns], self.scaling.spread[columns])
        poles = jax.tree.map(lambda part: part[:, columns], self.poles)
        bounds, rows, whitening = self.bounds[columns], self.rows[:, columns], None
        if self.whitening is not None:
            root = np.linalg.inv(self.whitening)[:, columns]
            whitening = _whitening(root.T @ root, bounds)
            rows = self.rows @ (root @ whitening)
        reflection = Reflection.of(bounds, _scaled(bounds.T, poles, scaling).T, whitening)
        return KernelAverage(
            scaling, rows, self.weights, self.kernel, self.method, whitening, reflection, poles
        )

    @property
    def bounds(self) -> np.ndarray:
        if self.reflection:
            return self.reflection.bounds
        return np.tile(NONE, (self.rows.shape[1], 1))

    def describe(self, names: Sequence[str]) -> str:
        return self.method

    @property
    def log_volume(self) -> Any:
        """Of the unit cube of the rows' coordinates, in the data's units."""
        xp = self.scaling.spread.__array_namespace__()
        whitened = 0 if self.whitening is None else xp.log(xp.diag(self.whitening)).sum()
        return xp.log(self.scaling.spread).sum() - whitened

    def placed(self, points: Any) -> tuple[Any, Walls | None]:
        """NumPy or JAX points (m, d) in the rows' coordinates, and the bounds as seen from them."""
        at, walls = _scaled(points, self.poles, self.scaling), None
        if self.reflection:
            at = self.reflection.clipped(at)  # rounding may have put a point just past a bound
            walls = self.reflection.walls(at)
        return at if self.whitening is None else at @ self.whitening, walls

    def log_slope(self, points: Any) -> Any:
        """Of the map that flattens the poles, at NumPy or JAX points (m, d)."""
        return self.poles.log_slope(points) if self.poles else 0.0

    def __call__(self, points: Array) -> Array:
        return self._sums(points, -self.log_volume).factor * jnp.exp(self.log_slope(points))

    def log(self, points: Array) -> Array:
        decay, factor = self._sums(points, None)
        is_zero = factor <= 0
        log = jnp.log(jnp.where(is_zero, 1, factor)) - decay - self.log_volume
        return jnp.where(is_zero, -jnp.inf, log + self.log_slope(points))

    def _sums(self, points: Array, decay: Array | None) -> Term:
        """In the rows' coordinates, with `decay` as for `kernel_sum`."""
        largest, profile = float(jnp.finfo(points.dtype).max), KERNELS[self.kernel].profile
        far = largest**0.4  # a row may overflow in float32
        rows = jnp.clip(self.rows, -far, far).reshape(-1, KERNEL_TILE, self.rows.shape[1])
        tiles = rows, self.weights.reshape(-1, 1, KERNEL_TILE)

        def sums(some: Array) -> Term:
            at, walls = self.placed(some)
            at, zeros = jnp.clip(at, -far, far), jnp.zeros_like(at[:, 0])

            @jax.checkpoint  # or a gradient would keep every pair of a point and a row
            def add(total: Term, tile: tuple[Array, Array]) -> tuple[Term, None]:
                def more() -> Term:
                    own = kernel_sum(profile, *tile, at, walls, decay)
                    if decay is None:
                        return total.plus(own)
                    return total._replace(factor=total.factor + own.factor)

                return lax.cond(tile[1].any(), more, lambda: total), None

            start = Term(zeros + (largest / 2 if decay is None else decay), zeros)
            return lax.scan(add, start, tiles)[0]

        found = in_blocks(sums, points)
        inside = self.reflection.holds(points) if self.reflection else True
        return found._replace(factor=jnp.where(inside, found.factor, 0))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class LogKernelAverage:
    average: KernelAverage

    def describe(self, names: Sequence[str]) -> str:
        return self.average.describe(names)

    def __call__(self, points: Array) -> Array:
        return self.average.log(points)


def _scaled(points: Any, poles: Poles | None, scaling: Scaling) -> Any:
    return scaling(poles(points) if poles else points)


def _whitening(correlation: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Bounded columns come first, since reflection is most accurate in the first."""
    order = np.argsort(~np.isfinite(bounds).any(1), kind="stable")
    places, whitening = np.ix_(order, order), np.empty_like(correlation)
    whitening[places] = np.triu(np.linalg.inv(np.linalg.cholesky(correlation[places]).T))
    return whitening
