"""Approximate kernel sums, by linear binning and the fast Fourier transform (Wand, 1994)."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.core.thinning import some_of
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import LARGEST
from jaxbreg.estimators.density.bounds import Reflection
from jaxbreg.estimators.density.smoothing import Kernel

CELLS_PER_BANDWIDTH = {1: 64, 2: 8, 3: 3}  # A grid of more columns must be coarser to fit.
MOST_GRID_CELLS = 2**24  # A grid of this size takes 128 MB.
MOST_IMAGES = 2**22  # Memory limits the reflected points that are read from one grid.
FEW_IMAGES = 64  # A point with more images than this, and than the rows, is summed exactly.
CACHED_ROWS = 32_768  # A pass over this many rows stays in the CPU's cache.
CELLS = 2**14  # A quarter of these span the reach of the widest kernel that is cross-validated.


def chunks(count: int, size: int = CACHED_ROWS) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def rough_centre(points: np.ndarray) -> np.ndarray:
    """A point among the rows. Subtracting it only saves digits, so a few rows' median will do."""
    return np.median(points[some_of(len(points), 99)], 0)


def linear_bins(places: np.ndarray, weights: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Each weight shared among the corners of its cell, for places (n, d) inside the grid."""
    cells, moments = None, [weights]
    for place, n in zip(places.T, shape, strict=True):
        below = np.floor(place)
        cells, above = below if cells is None else cells * n + below, place - below
        moments += [moment * above for moment in moments]
    index, size = np.asarray(cells, np.intp), math.prod(shape)
    sums = [np.bincount(index, moment, size).astype(float, copy=False) for moment in moments]
    # Along each axis, from the last, the first moment moves to the next cell.
    for axis in reversed(range(len(shape))):
        stride, half = math.prod(shape[axis + 1 :]), len(sums) // 2
        for whole, moved in zip(sums[:half], sums[half:], strict=True):
            whole -= moved
            whole[stride:] += moved[:-stride]
        del sums[half:]
    return sums[0]


def binned_sum(
    kernel: Kernel,
    rows: np.ndarray,
    weights: np.ndarray,
    at: np.ndarray,
    offsets: np.ndarray,
    reflection: Reflection,
) -> np.ndarray:
    """Σ weights · kernel(at − rows), with the arguments of `kernel_sum`.

    It is NaN for a point that the grid cannot reach, or that is quicker to sum exactly.
    """
    if at.shape[1] not in CELLS_PER_BANDWIDTH:
        raise ValueError(f'The FFT is for up to {len(CELLS_PER_BANDWIDTH)} columns. Use "exact".')
    box = np.transpose([(row.min() - kernel.reach, row.max() + kernel.reach) for row in rows.T])
    # A reflected kernel at a point is the sum of the plain kernel at each of the point's images.
    sides, periods = np.array(reflection.sides), reflection.periods
    repeats = np.where(sides == 2, np.ceil(np.ptp(box, axis=0) / periods), 1)
    count = np.prod(repeats * np.where(sides, 2, 1))
    if count > min(max(len(rows), FEW_IMAGES), MOST_IMAGES):
        return np.full(len(at), np.nan)
    sums = np.empty(len(at))
    for some in chunks(len(at), int(MOST_IMAGES // count)):
        images = at[some, None]
        for j in np.flatnonzero(sides):
            places = at[some, j, None] - offsets[some, j, None] * np.array([0, 2])
            if sides[j] == 2:
                places -= periods[j] * np.floor((places - box[0, j]) / periods[j])
                places = np.hstack([places + k * periods[j] for k in range(int(repeats[j]))])
            images = np.repeat(images, places.shape[1], 1)
            images[..., j] = np.tile(places, images.shape[1] // places.shape[1])
        at_images = _on_grid(kernel, rows, weights, images.reshape(-1, at.shape[1]), box)
        sums[some] = at_images.reshape(len(images), -1).sum(1)
    return sums


def _on_grid(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, at: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """The sums without reflection. They are 0 outside the box (2, d), which no kernel leaves."""
    fineness, reach = CELLS_PER_BANDWIDTH[at.shape[1]], kernel.reach
    near = ((at >= box[0]) & (at <= box[1])).all(1)
    sums = np.where(near, np.nan, 0)
    if near.any():  # The largest grid is centred on the points' median.
        room = MOST_GRID_CELLS ** (1 / at.shape[1]) / 2 / fineness - reach
        near &= (np.abs(at - np.sort(at[near], 0)[near.sum() // 2]) <= room).all(1)
    if not near.any():
        return sums
    origin = at[near].min(0) - reach
    extent = (at[near].max(0) + reach - origin) * fineness + 4
    # A small multiple of a power of two transforms quickly.
    shape = [-(-int(n) // (step := 2 ** (int(n).bit_length() - 3))) * step for n in extent]
    counts = np.zeros(math.prod(shape))
    for some in chunks(len(rows), max(CACHED_ROWS, len(counts))):
        places = rows[some] * fineness
        places -= origin * fineness
        # Rows off the grid end on its edge, out of the kernel's reach from every evaluated point.
        np.clip(places, 0, np.subtract(shape, 2), places)
        counts += linear_bins(places, weights[some], shape)
    spectrum, axes = np.fft.rfftn(counts.reshape(shape)), range(len(shape))
    for axis, n in enumerate(shape):
        decay, factor = kernel.height(np.fft.fftfreq(n) * n / fineness)
        taps = np.exp(-decay) * factor
        gains = np.fft.fft(taps * fineness / taps.sum()).real[: spectrum.shape[axis]]
        spectrum *= np.expand_dims(gains, [other for other in axes if other != axis])
    sums[near] = _interpolated(np.fft.irfftn(spectrum, shape, axes), (at[near] - origin) * fineness)
    return sums


def _interpolated(grid: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The grid's values at places (m, d), linear along each axis."""
    below = places.T.astype(np.intp)
    shares = [(1 - above, above) for above in places.T - below]
    cells, values = np.ravel_multi_index(tuple(below), grid.shape), np.zeros(len(places))
    for corner in itertools.product((0, 1), repeat=grid.ndim):
        heights = grid.ravel()[cells + np.ravel_multi_index(corner, grid.shape)]
        values += math.prod((shares[j][side] for j, side in enumerate(corner)), start=heights)
    return values


def pair_spectra(
    sample: Data, bounds: np.ndarray, spacing: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frequencies per `spacing`, and the spectra of one column's pairs and of its self-pairs.

    A row also pairs with the images of rows. The grid is a circle, so no outlier can widen it.
    """
    (low, high), points, weights = bounds, sample.points, sample.weights
    with np.errstate(over="ignore"):
        period, reach = CELLS * spacing, CELLS * spacing / 4
        if 2 * (high - low) <= period:  # On this circle, one bound gives every image.
            period, reach, bounds = 2 * (high - low), np.inf, bounds[:1]
        every = np.abs(_spectrum(points, weights, rough_centre(points), period)) ** 2
        # Binning shares a row between two cells, so on average a third of its self-pair is at ±1.
        angles = 2 * np.pi * np.arange(len(every))
        selves = (2 + np.cos(angles / CELLS)) / 3 / sample.size
        # A row is as far from another's image as the sum of their distances from the bound.
        for bound in bounds[np.isfinite(bounds)]:
            near = np.abs(points[:, 0] - bound) < reach
            shares = weights[near] ** 2 * sample.observation_share[near]
            every += (_spectrum(points[near], weights[near], bound, period) ** 2).real
            selves += _spectrum(points[near], shares, bound, period / 2).real
        return angles * (spacing / period), every, selves


def _spectrum(
    points: np.ndarray, weights: np.ndarray, origin: np.ndarray, period: float
) -> np.ndarray:
    counts = np.zeros(CELLS + 2)
    for rows in chunks(len(points)):
        turns = np.clip((points[rows] - origin) / period, -LARGEST, LARGEST)
        counts += linear_bins((turns - np.floor(turns)) * CELLS, weights[rows], [CELLS + 2])
    counts[:2] += counts[CELLS:]
    return np.fft.rfft(counts[:CELLS])
