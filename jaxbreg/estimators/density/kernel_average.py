"""A kernel density estimate as a pure function, and the ways to evaluate it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.binning import binned_sum, chunks, rough_centre
from jaxbreg.estimators.density.bounds import Poles, Reflection
from jaxbreg.estimators.density.smoothing import (
    KERNELS,
    AnyArray,
    Height,
    Profile,
    RelativeBounds,
    kernel_sum,
    periods_to_sum,
)
from jaxbreg.estimators.fitted import STATIC, evaluate
from jaxbreg.estimators.padded import in_float64, padded

ROW_TILE, POINT_TILE = 1024, 256  # The pairs of this many rows and points stay in the CPU's cache.
FEWEST_PAIRED_ROWS = 64  # Cross-validation pads its rows to at least this many, to compile less.


class Bandwidth(NamedTuple):
    """A kernel's scale (d,) in each column, how that was chosen, and its correlations (d, d)."""

    widths: np.ndarray
    method: str
    correlation: np.ndarray | None = None


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelAverage:
    """A weighted mean of kernels, one on each row.

    The rows are mapped by the poles, put in bandwidths from a centre, and whitened if the kernel's
    columns correlate. Rows of weight 0 pad them to `whole_tiles`.

    The whitening is triangular in some order of the columns. So the kernel is a product of each
    column's law given the earlier ones, and reflecting each of those keeps the mass at 1.
    """

    scaling: Scaling  # Its spread is the bandwidth.
    rows: np.ndarray
    weights: np.ndarray
    kernel: str = dataclasses.field(metadata=STATIC)
    method: str = dataclasses.field(metadata=STATIC)
    whitening: np.ndarray | None
    reflection: Reflection
    poles: Poles | None
    in_logs: bool = dataclasses.field(default=False, metadata=STATIC)  # A call then gives the log.

    @classmethod
    def of(
        cls,
        sample: Data,
        kernel: str,
        bandwidth: Bandwidth,
        bounds: np.ndarray,
        poles: Poles | None = None,
    ) -> "KernelAverage":
        widths, method, correlation = bandwidth
        points = poles(sample.points) if poles else sample.points
        scaling = Scaling(rough_centre(points), widths)
        whitening = None if correlation is None else _whitening(correlation, bounds)
        rows = np.zeros((whole_tiles(len(points)), len(widths)))
        for some in chunks(len(points)):
            scaled = scaling(points[some])
            rows[some][: len(scaled)] = scaled if whitening is None else scaled @ whitening
        weights = padded(sample.weights, len(rows))
        reflection = Reflection.of(bounds, poles, scaling, whitening)
        return cls(scaling, rows, weights, kernel, method, whitening, reflection, poles)

    def marginal(self, columns: np.ndarray) -> "KernelAverage":
        """The estimate with the same kernel in only these columns."""
        scaling = Scaling(self.scaling.centre[columns], self.scaling.spread[columns])
        poles = jax.tree.map(lambda part: part[:, columns], self.poles)
        bounds, rows, whitening = self.reflection.bounds[columns], self.rows[:, columns], None
        if self.whitening is not None:
            root = np.linalg.inv(self.whitening)[:, columns]
            whitening = _whitening(root.T @ root, bounds)
            rows = self.rows @ (root @ whitening)
        average = dataclasses.replace(self, scaling=scaling, rows=rows, whitening=whitening)
        reflection = Reflection.of(bounds, poles, scaling, whitening)
        return dataclasses.replace(average, reflection=reflection, poles=poles)

    @property
    def count(self) -> int:
        """The number of rows before the padding."""
        return len(self.weights) - int((self.weights > 0)[::-1].argmax())

    @property
    def log_volume(self) -> Array:
        """The log volume, in the data's units, of a unit cube in the rows' coordinates."""
        xp = self.scaling.spread.__array_namespace__()
        whitened = 0 if self.whitening is None else xp.log(xp.diag(self.whitening)).sum()
        return xp.log(self.scaling.spread).sum() - whitened

    def describe(self, names: Sequence[str]) -> str:
        return self.method

    def __call__(self, points: Array) -> Array:
        decay, factor = self._sums(points, None if self.in_logs else -self.log_volume)
        factor = jnp.where(self.reflection.holds(points), factor, 0)
        if not self.in_logs:
            return factor * jnp.exp(self._log_slope(points))
        is_zero = factor <= 0
        log = jnp.log(jnp.where(is_zero, 1, factor)) - decay - self.log_volume
        return jnp.where(is_zero, -jnp.inf, log + self._log_slope(points))

    def by_fft(self, points: np.ndarray) -> np.ndarray:
        """The density on the host, from binned rows wherever a grid reaches."""
        if is_traced((points, self)):
            raise TypeError(
                '"fft" sizes its grid by the points, so it cannot be traced. Use "exact".'
            )
        inside = self.reflection.holds(points)
        kernel, rows, values = KERNELS[self.kernel], slice(self.count), np.zeros(len(points))
        at, bounds = self._placed(within := points[inside])
        sums = binned_sum(kernel, self.rows[rows], self.weights[rows], at, bounds)
        if kernel.order == 2:  # Only the transform's rounding can make such a sum negative.
            sums = np.maximum(sums, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            values[inside] = sums * np.exp(self._log_slope(within) - self.log_volume)
        if (unreached := np.isnan(values)).any():
            values[unreached] = evaluate(self, points[unreached], POINT_TILE)
        return values

    def at_own_rows(
        self, sample: Data, scored: np.ndarray, multiples: np.ndarray, leave_out: bool
    ) -> np.ndarray:
        """The log absolute values and signs (2, k, m) at m rows, for k multiples (k, d) of widths.

        With `leave_out` they are the density from the other observations of the estimate's sample.
        Otherwise the kernel is convolved with itself, so that their mean is ∫ f².
        """
        kernel, length = KERNELS[self.kernel], whole_tiles(len(sample.points), FEWEST_PAIRED_ROWS)
        profile = kernel.profile if leave_out else kernel.convolved
        tile, sums = min(length // 2, POINT_TILE), []
        for some in chunks(len(scored), tile):
            rows = scored.take(np.arange(some.start, some.stop), mode="clip")
            at, bounds = self._placed(sample.points[rows])
            periods_summed = periods_to_sum(np.min(bounds.periods / multiples))
            bounds = dataclasses.replace(bounds, periods_summed=periods_summed)
            weights = np.tile(self.weights[:length], (tile, 1))
            if leave_out:
                weights[np.arange(tile), rows] *= 1 - sample.observation_share[rows]
                weights /= np.maximum(weights.sum(1, keepdims=True), np.finfo(float).tiny)
            with in_float64():
                arrays = jax.device_put((self.rows[:length], weights, at, bounds))
                sums.append([_compiled_sum(profile, *arrays, multiple) for multiple in multiples])
        decay, factor = np.concatenate([*map(np.array, sums)], 2).swapaxes(0, 1)[..., : len(scored)]
        volumes = self.log_volume + np.log(multiples).sum(1, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.array([np.log(np.abs(factor)) - decay - volumes, np.sign(factor)])

    def _placed(self, points: AnyArray) -> tuple[Any, RelativeBounds]:
        """The points (m, d) in the rows' coordinates, and the bounds as seen from them."""
        at = self.scaling(self.poles(points) if self.poles else points)
        at, bounds = self.reflection.relative_to(at)
        return at if self.whitening is None else at @ self.whitening, bounds

    def _log_slope(self, points: AnyArray) -> AnyArray | float:
        return self.poles.log_slope(points) if self.poles else 0.0

    def _sums(self, points: Array, decay: Array | None) -> Height:
        """The density in the rows' coordinates, with `decay` as for `kernel_sum`."""
        largest, profile = float(jnp.finfo(points.dtype).max), KERNELS[self.kernel].profile
        far = largest**0.4  # The square of this distance is finite, even in float32.
        rows = jnp.clip(self.rows, -far, far).reshape(-1, ROW_TILE, self.rows.shape[1])
        tiles = rows, self.weights.reshape(-1, 1, ROW_TILE)

        def sums(block: Array) -> Height:
            at, bounds = self._placed(block)
            at, zeros = jnp.clip(at, -far, far), jnp.zeros_like(at[:, 0])

            @jax.checkpoint  # Otherwise a gradient would keep every pair of a point and a row.
            def add(total: Height, tile: tuple[Array, Array]) -> tuple[Height, None]:
                def with_tile() -> Height:
                    more = kernel_sum(profile, *tile, at, bounds, decay)
                    if decay is None:
                        return total.plus(more)
                    return total._replace(factor=total.factor + more.factor)

                return lax.cond(tile[1].any(), with_tile, lambda: total), None

            start = Height(zeros + (largest / 2 if decay is None else decay), zeros)
            return lax.scan(add, start, tiles)[0]

        return in_blocks(sums, points)


def whole_tiles(count: int, tile: int = ROW_TILE) -> int:
    """The rows in a power of two of tiles, so that few row counts need compiling."""
    return tile << ((count - 1) // tile).bit_length()


def _whitening(correlation: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Bounded columns come first, since reflection is most accurate in the first column."""
    order = np.argsort(~np.isfinite(bounds).any(1), kind="stable")
    places, whitening = np.ix_(order, order), np.empty_like(correlation)
    whitening[places] = np.triu(np.linalg.inv(np.linalg.cholesky(correlation[places]).T))
    return whitening


def _sum_at_multiple(
    profile: Profile,
    rows: Array,
    weights: Array,
    at: Array,
    bounds: RelativeBounds,
    multiple: Array,
) -> Height:
    lengths = rows, at, bounds
    rows, at, bounds = jax.tree.map(lambda a: a / jnp.broadcast_to(multiple, a.shape), lengths)
    return kernel_sum(profile, rows, weights, at, bounds)


_compiled_sum = jit(_sum_at_multiple, static_argnums=0, serial=True)
