"""The sums over pairs of rows that cross-validate a kernel density estimate."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.thinning import some_of
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import LARGEST
from jaxbreg.estimators.density.binning import chunks, linear_bins
from jaxbreg.estimators.density.kernel_average import KernelAverage
from jaxbreg.estimators.density.smoothing import Profile, Term, Walls, kernel_sum, laps_for
from jaxbreg.estimators.padded import in_float64, padded

CELLS = 2**14
FEWEST_ROWS, MOST_POINTS = 64, 256  # of a tile of pairs
TAIL = 30  # bandwidths, beyond which no kernel counts


class BinnedPairs(NamedTuple):
    """One column's weight of pairs at each lag, a row and another's image included."""

    lags: np.ndarray
    every: np.ndarray
    own: np.ndarray  # the pairs of an observation with itself

    @classmethod
    def of(cls, sample: Data, bounds: np.ndarray, spacing: float) -> "BinnedPairs":
        """The grid is periodic, so that no outlier can widen it."""
        points, weights, *_ = sample
        period = 2 * min(bounds[1] / 2 - bounds[0] / 2, CELLS * spacing) / (spacing / 2)
        if period < CELLS:  # it must be a whole number of cells
            spacing, period = spacing * period / np.ceil(period), np.ceil(period)
        centre, counts = np.median(points[some_of(len(points), 99)]), np.zeros(CELLS + 2)
        for rows in chunks(len(points)):
            with np.errstate(over="ignore"):
                turns = np.clip((points[rows] - centre) / (spacing * CELLS), -LARGEST, LARGEST)
            counts += linear_bins((turns - np.floor(turns)) * CELLS, weights[rows], [CELLS + 2])
        counts[:2] += counts[CELLS:]
        # Of all pairs and of a row's own, at lags from −CELLS / 2.
        pairs, middle = np.zeros((2, CELLS)), CELLS // 2
        pairs[0] = np.fft.fftshift(np.fft.irfft(np.abs(np.fft.rfft(counts[:CELLS])) ** 2))
        # Binning shares a row between two cells, so on average a third of its own pair is at ±1.
        pairs[1, middle - 1 : middle + 2] = np.array([1, 4, 1]) / 6 / sample.size
        mirrored = np.zeros((2, middle))
        for bound in bounds[np.isfinite(bounds)]:
            mirrored += _mirrored(sample, bound, spacing)
        found = pairs[:, middle:] * np.r_[1, np.full(middle - 1, 2)] + mirrored
        for shift in range(int(period), CELLS, int(period)) if period < CELLS else ():
            found[:, max(shift - middle, 0) :] += (
                2 * pairs[:, max(middle - shift, 0) : CELLS - shift]
            )
            found[:, shift:] += mirrored[:, : max(middle - shift, 0)]
        return cls(np.arange(middle) * spacing, *found)

    def sums(self, profile: Profile, bandwidth: float) -> tuple[float, float]:
        """Of the kernel over all pairs, and over the pairs of an observation with itself."""
        near = slice(np.searchsorted(self.lags, TAIL * bandwidth))
        heights = profile([self.lags[near] / bandwidth])
        return self.every[near] @ heights, self.own[near] @ heights


def _mirrored(sample: Data, bound: float, spacing: float) -> np.ndarray:
    """A row is as far from another's image as the sum of their distances from the bound."""
    middle = CELLS // 2
    with np.errstate(over="ignore"):
        places = np.abs(sample.points - bound) / spacing
    near = places[:, 0] < middle - 1
    places, weights = places[near], sample.weights[near]
    own = weights**2 * sample.observation_share[near]
    every = np.fft.irfft(np.fft.rfft(linear_bins(places, weights, [CELLS])) ** 2)
    return np.array([every, linear_bins(2 * places, own, [CELLS])])[:, :middle]


@dataclasses.dataclass(frozen=True)
class ExactPairs:
    """The estimate from some rows, at those of them that are `scored`."""

    sample: Data
    estimate: KernelAverage
    scored: np.ndarray

    def logs(
        self, profile: Profile, multiples: np.ndarray, leave_out: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Logs of sizes, and signs, (k, scored), for k multiples (k, d) of the bandwidths."""
        points, weights, *_ = self.sample
        length = FEWEST_ROWS << ((len(points) - 1) // FEWEST_ROWS).bit_length()
        rows, tile = self.estimate.rows[:length], min(length // 2, MOST_POINTS)
        left_out = weights * self.sample.observation_share * leave_out
        found = []
        for some in chunks(len(self.scored), tile):
            own = self.scored[np.minimum(np.arange(some.start, some.stop), len(self.scored) - 1)]
            at, walls = self.estimate.placed(points[own])
            if walls:
                laps = laps_for((walls.periods / multiples).min())
                walls = dataclasses.replace(walls, laps=laps)
            others = np.tile(padded(weights, length), (tile, 1))
            others[np.arange(tile), own] -= left_out[own]
            others /= np.maximum(others.sum(1, keepdims=True), np.finfo(float).tiny)
            with in_float64():
                given = jax.device_put((rows, others, at, walls))
                found.append([_sums(profile, *given, multiple) for multiple in multiples])
        decay, factor = np.concatenate(found, 2).swapaxes(0, 1)[..., : len(self.scored)]
        volumes = self.estimate.log_volume + np.log(multiples).sum(1, keepdims=True)
        with np.errstate(divide="ignore"):
            return np.log(np.abs(factor)) - decay - volumes, np.sign(factor)


def _scaled_sum(
    profile: Profile, rows: Array, weights: Array, at: Array, walls: Walls | None, multiple: Array
) -> Term:
    def narrowed(lengths: Array) -> Array:
        return lengths / jax.numpy.broadcast_to(multiple, lengths.shape)

    rows, at, walls = jax.tree.map(narrowed, (rows, at, walls))
    return kernel_sum(profile, rows, weights, at, walls)


_sums = jit(_scaled_sum, static_argnums=0, serial=True)
