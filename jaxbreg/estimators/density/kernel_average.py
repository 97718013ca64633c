"""A kernel density estimate as a pure function, and the ways to evaluate it.

A table's categories, and whether each cell holds a number, are discrete columns. Their kernel keeps
a row's own value with the chance 1 − λ, and otherwise draws one by the column's frequencies. It is
Aitchison and Aitken's (1976), but for those frequencies, which keep each column's shares as they
are. So within a stratum, which is one value of every discrete column, the estimate is a plain one
of reweighted rows, in the columns that hold numbers there.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.outlyingness import FAR
from jaxbreg.core.thinning import random_stream
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.density.binning import binned_sum, chunks, rough_centre
from jaxbreg.estimators.density.bounds import AnyArray, Poles, Reflection
from jaxbreg.estimators.density.smoothing import KERNELS, Height, Kernel, kernel_sum
from jaxbreg.estimators.fitted import STATIC, evaluate
from jaxbreg.estimators.padded import in_float64, padded

ROW_TILE, POINT_TILE = 1024, 256  # The pairs of this many rows and points stay in the CPU's cache.
FEWEST_PAIRED_ROWS = 64  # Cross-validation pads its rows to at least this many, to compile less.

EM_STEPS = 20  # The score is flat near the best λ, so the EM algorithm need not converge.
EM_POINTS, EM_ROWS = 200, 2000  # Each step reads every pair of these, so they bound its time.
STRATUM_TILE = 32  # A stratum may have few points, so they are evaluated in small tiles.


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
        at, offsets = self._placed(within := points[inside])
        sums = binned_sum(kernel, self.rows[rows], self.weights[rows], at, offsets, self.reflection)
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
        kernel = kernel if leave_out else kernel.convolved
        reflection = self.reflection.for_widths(multiples)
        tile, sums = min(length // 2, POINT_TILE), []
        for some in chunks(len(scored), tile):
            rows = scored.take(np.arange(some.start, some.stop), mode="clip")
            at, offsets = self._placed(sample.points[rows])
            weights = np.tile(self.weights[:length], (tile, 1))
            if leave_out:
                weights[np.arange(tile), rows] *= 1 - sample.observation_share[rows]
                weights /= np.maximum(weights.sum(1, keepdims=True), np.finfo(float).tiny)
            with in_float64():
                arrays = jax.device_put((self.rows[:length], weights, at, offsets, reflection))
                sums.append([_sum_at_multiple(kernel, *arrays, each) for each in multiples])
        decay, factor = np.concatenate([*map(np.array, sums)], 2).swapaxes(0, 1)[..., : len(scored)]
        volumes = self.log_volume + np.log(multiples).sum(1, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.array([np.log(np.abs(factor)) - decay - volumes, np.sign(factor)])

    def _placed(self, points: AnyArray) -> tuple[Any, Any]:
        """The points (m, d) in the rows' coordinates, and their offsets from the bounds."""
        at = self.scaling(self.poles(points) if self.poles else points)
        at, offsets = self.reflection.relative_to(at)
        return at if self.whitening is None else at @ self.whitening, offsets

    def _log_slope(self, points: AnyArray) -> AnyArray | float:
        return self.poles.log_slope(points) if self.poles else 0.0

    def _sums(self, points: Array, decay: Array | None) -> Height:
        """The density in the rows' coordinates, with `decay` as for `kernel_sum`."""
        largest, kernel = float(jnp.finfo(points.dtype).max), KERNELS[self.kernel]
        far = largest**0.4  # The square of this distance is finite, even in float32.
        rows = jnp.clip(self.rows, -far, far).reshape(-1, ROW_TILE, self.rows.shape[1])
        tiles = rows, self.weights.reshape(-1, 1, ROW_TILE)

        def sums(block: Array) -> Height:
            at, offsets = self._placed(block)
            at, zeros = jnp.clip(at, -far, far), jnp.zeros_like(at[:, 0])

            @jax.checkpoint  # Otherwise a gradient would keep every pair of a point and a row.
            def add(total: Height, tile: tuple[Array, Array]) -> tuple[Height, None]:
                def with_tile() -> Height:
                    more = kernel_sum(kernel, *tile, at, offsets, self.reflection, decay)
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


@functools.partial(jit, static_argnums=0, serial=True)
def _sum_at_multiple(
    kernel: Kernel,
    rows: Array,
    weights: Array,
    at: Array,
    offsets: Array,
    reflection: Reflection,
    multiple: Array,
) -> Height:
    """`kernel_sum` with this multiple (d,) of the bandwidths."""
    rows, at, offsets = (lengths / multiple[None] for lengths in (rows, at, offsets))
    reflection = dataclasses.replace(reflection, stretch=reflection.stretch / multiple)
    return kernel_sum(kernel, rows, weights, at, offsets, reflection)


class ColumnRoles(NamedTuple):
    """Which encoded columns (d,) are discrete, and which are numbers that a flag follows."""

    discrete: np.ndarray
    flagged: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding) -> "ColumnRoles":
        discrete, flagged = np.zeros((2, len(encoding.names)), bool)
        for field in encoding.fields:
            first, *flag = encoding.places[field.name]
            discrete[first], discrete[flag] = field.kind in ("text", "identifier"), True
            flagged[first] = bool(flag)
        return cls(discrete, flagged)

    def has_number(self, points: np.ndarray) -> np.ndarray:
        """Which cells (m, d) hold a number."""
        return ~self.discrete & ~(self.flagged & (np.roll(points, -1, -1) != 0))

    def filled(self, sample: Data) -> Data:
        """The sample with each missing number drawn from its column, so that none makes a spike."""
        if not self.flagged.any():
            return sample
        points, rng = sample.points.copy(), random_stream()
        for column, present in zip(points.T, self.has_number(points).T, strict=True):
            if present.any() and not present.all():
                chances = sample.weights[present] / sample.weights[present].sum()
                column[~present] = rng.choice(column[present], np.sum(~present), p=chances)
        return sample._replace(points=points)

    def for_bandwidth(self, sample: Data) -> Data:
        """The rows to choose a bandwidth by: the complete ones, if they can stand for all."""
        if not self.flagged.any():
            return sample
        present = self.has_number(sample.points)[:, ~self.discrete]
        complete, partial = present.all(1), present.any(1)
        if complete.all() or not complete.any():
            return sample
        varies = np.ptp(sample.points[complete], axis=0)[~self.discrete].all()
        are_most = 2 * sample.weights @ complete >= sample.weights @ partial
        return sample.only(np.where(varies and are_most, complete, partial))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Strata:
    """A density with discrete columns. It works on the host, as its points are a table's rows."""

    average: KernelAverage  # It has every column. A discrete column's bandwidth is its λ.
    roles: ColumnRoles
    codes: np.ndarray  # These (n, k) are each row's discrete values.
    size: float

    def describe(self, names: Sequence[str]) -> str:
        return self.average.describe(names)

    def __call__(self, points: AnyArray, by_fft: bool = False) -> Any:
        """The density (m,) at points (m, d), or its logarithm if the average is `in_logs`."""
        points, in_logs = np.asarray(points), self.average.in_logs
        marginal = functools.cache(lambda *columns: self.average.marginal(np.array(columns)))
        log_shares, within = np.empty(len(points)), np.full(len(points), 0.0 if in_logs else 1.0)
        strata, of_point = np.unique(points[:, self.roles.discrete], axis=0, return_inverse=True)
        for i, stratum in enumerate(strata):
            members = np.flatnonzero(of_point == i)
            log_shares[members], weights = self._log_share_and_weights(stratum)
            if len(columns := np.flatnonzero(self.roles.has_number(points[members[0]]))):
                density = dataclasses.replace(marginal(*columns), weights=weights)
                at = points[np.ix_(members, columns)]
                within[members] = (
                    density.by_fft(at) if by_fft else evaluate(density, at, STRATUM_TILE)
                )
        return log_shares + within if in_logs else np.exp(log_shares) * within

    @functools.cached_property
    def _log_weights(self) -> np.ndarray:
        return np.log(self.average.weights[: len(self.codes)])

    def _log_share_and_weights(self, stratum: np.ndarray) -> tuple[float, np.ndarray]:
        """The log probability of these discrete values (k,), and the rows' weights given them."""
        weights, same = self.average.weights, self.codes == stratum
        smoothing = self.average.scaling.spread[self.roles.discrete]
        # The values that no row has count as one more row, so that their logarithm is finite.
        counts = np.where(same.any(0), self.size * (weights[: len(same)] @ same), 1)
        drawn = smoothing * counts / (self.size + 1)
        logs = self._log_weights + same @ np.log1p((1 - smoothing) / drawn)
        relative = np.exp(logs - logs.max())
        log_share = np.log(drawn).sum() + logs.max() + np.log(relative.sum())
        return log_share, padded(relative / relative.sum(), len(weights))


def best_smoothing(sample: Data, roles: ColumnRoles, widths: np.ndarray) -> np.ndarray:
    """The discrete columns' λ with the best leave-one-out log score, for these bandwidths (d,)."""
    rng = random_stream()
    _, rows = sample.thinned(EM_ROWS, rng)
    places, scored = rows.thinned(EM_POINTS, rng)
    # A product of Gaussians stands in for the numbers' kernel.
    logs = np.tile(np.log(rows.weights), (len(places), 1))
    has_number = roles.has_number(scored.points)
    for j in np.flatnonzero(has_number.any(0)):
        with np.errstate(over="ignore"):
            gaps = np.abs(scored.points[:, j, None] - rows.points[:, j]) / widths[j]
        logs -= has_number[:, j, None] * np.minimum(gaps, FAR) ** 2 / 2
    left_in = np.maximum(1 - rows.observation_share[places], np.finfo(float).tiny)
    logs[np.arange(len(places)), places] += np.log(left_in)
    codes = scored.points[:, roles.discrete]
    same = (codes[:, None] == rows.points[:, roles.discrete]).astype(np.float32)
    shares, smoothing = rows.weights @ same, np.full(codes.shape[1], 0.5)
    for _ in range(EM_STEPS):
        odds = (1 - smoothing) / (smoothing * shares)
        joint = logs + np.einsum("mnk,mk->mn", same, np.log1p(odds, dtype=same.dtype))
        chances = np.exp(joint - joint.max(1, keepdims=True), dtype=same.dtype)
        matched = (chances[:, None] @ same)[:, 0] / chances.sum(1, keepdims=True)
        kept = scored.weights @ (matched * odds / (1 + odds))
        smoothing = np.clip(1 - kept, 1 / (rows.size + 1), 1)
    # Smoothing adds a fixed number of rows to a stratum, so its odds fall as the rows grow.
    added = smoothing * rows.size
    return added / (added + (1 - smoothing) * sample.size)
