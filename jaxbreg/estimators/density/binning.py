"""Kernel sums on a regular grid, by linear binning and the fast Fourier transform."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.estimators.density.smoothing import Kernel, Walls

CELLS_PER_BANDWIDTH = {1: 64, 2: 8, 3: 3}
MOST_CELLS = 2**24
FEW_IMAGES, MOST_IMAGES = 64, 2**22  # of one point, and of all those that share a grid
CHUNK = 32_768  # rows that stay in cache


def binned_sum(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, at: np.ndarray, walls: Walls | None
) -> np.ndarray:
    """Σ weights · kernel(at − rows), approximately, for rows (n, d) and `at` (m, d) in bandwidths.

    It is NaN for a point that the grid cannot reach, or that is quicker to sum exactly.
    """
    if at.shape[1] not in CELLS_PER_BANDWIDTH:
        raise ValueError(f'The FFT is for up to {len(CELLS_PER_BANDWIDTH)} columns. Use "exact".')
    box = np.transpose([(own.min() - kernel.reach, own.max() + kernel.reach) for own in rows.T])
    if walls is None:
        return _on_grid(kernel, rows, weights, at, box)
    # A reflected kernel at a point is the plain kernel at each of the point's images.
    laps = np.where(np.equal(walls.sides, 2), np.ceil(np.ptp(box, axis=0) / walls.periods), 1)
    count = np.prod(laps * np.where(walls.sides, 2, 1))
    if count > min(max(len(rows), FEW_IMAGES), MOST_IMAGES):
        return np.full(len(at), np.nan)
    sums = np.empty(len(at))
    for some in chunks(len(at), int(MOST_IMAGES // count)):
        images = at[some, None]
        for j in np.flatnonzero(walls.sides):
            places = at[some, j, None] - walls.offsets[some, j, None] * np.array([0, 2])
            if walls.sides[j] == 2:
                places -= walls.periods[j] * np.floor((places - box[0, j]) / walls.periods[j])
                places = np.hstack([places + k * walls.periods[j] for k in range(int(laps[j]))])
            images = np.repeat(images, places.shape[1], 1)
            images[..., j] = np.tile(places, images.shape[1] // places.shape[1])
        found = _on_grid(kernel, rows, weights, images.reshape(-1, at.shape[1]), box)
        sums[some] = found.reshape(len(images), -1).sum(1)
    return sums


def _on_grid(
    kernel: Kernel, rows: np.ndarray, weights: np.ndarray, at: np.ndarray, box: np.ndarray
) -> np.ndarray:
    """No kernel reaches outside the box."""
    fineness, reach = CELLS_PER_BANDWIDTH[at.shape[1]], kernel.reach
    spacing, near = 1 / fineness, ((at >= box[0]) & (at <= box[1])).all(1)
    sums = np.where(near, np.nan, 0)
    room = spacing * (MOST_CELLS ** (1 / at.shape[1]) / 2) - reach
    if near.any():
        near &= (np.abs(at - np.sort(at[near], 0)[near.sum() // 2]) <= room).all(1)
    if not near.any():
        return sums
    origin = at[near].min(0) - reach
    extent = (at[near].max(0) + reach - origin) / spacing + 4
    # Multiples of a power of two transform quickly.
    shape = [-(-int(n) // (step := 2 ** (int(n).bit_length() - 3))) * step for n in extent]
    counts = np.zeros(math.prod(shape))
    for some in chunks(len(rows), max(CHUNK, len(counts))):
        # Rows off the grid end on its edge, out of the kernel's reach from every evaluated point.
        places = rows[some] * fineness
        places -= origin * fineness
        np.clip(places, 0, np.subtract(shape, 1.001), places)
        counts += linear_bins(places, weights[some], shape)
    spectrum, axes = np.fft.rfftn(counts.reshape(shape)), range(len(shape))
    for axis, n in enumerate(shape):
        taps = kernel.profile([np.fft.fftfreq(n) * n / fineness])
        gains = np.fft.fft(taps * fineness / taps.sum()).real[: spectrum.shape[axis]]
        spectrum *= np.expand_dims(gains, [other for other in axes if other != axis])
    smooth = np.fft.irfftn(spectrum, shape, axes).ravel()
    corners = _corners((at[near] - origin) / spacing, shape)
    sums[near] = sum(smooth[cells] * shares for cells, shares in corners)
    return sums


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


def chunks(count: int, size: int = CHUNK) -> Iterator[slice]:
    return (slice(first, first + size) for first in range(0, count, size))


def _corners(places: np.ndarray, shape: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    sides = []
    for axis, place in enumerate(places.T):
        cell, stride = place.astype(np.intp), math.prod(shape[axis + 1 :])
        above, first = place - cell, cell * stride
        sides.append([(first, 1 - above), (first + stride, above)])
    for corner in itertools.product(*sides):
        (cells, *more_cells), (shares, *more_shares) = zip(*corner, strict=True)
        yield sum(more_cells, cells), math.prod(more_shares, start=shares)
