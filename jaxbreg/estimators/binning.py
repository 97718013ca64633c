"""Kernel sums on a regular grid, by linear binning and the fast Fourier transform."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.core.smoothing import Kernel
from jaxbreg.estimators.padded import exact_sum

CELLS_PER_BANDWIDTH = {1: 64, 2: 8, 3: 3}
MOST_CELLS = 2**24
CHUNK = 32_768  # rows that stay in cache


def binned_sum(
    kernel: Kernel, points: np.ndarray, weights: np.ndarray, bandwidth: np.ndarray, at: np.ndarray
) -> np.ndarray:
    """Σ weights · kernel((at − points) / bandwidth), approximately."""
    if len(bandwidth) not in CELLS_PER_BANDWIDTH:
        raise ValueError(f'The FFT is for up to {len(CELLS_PER_BANDWIDTH)} columns. Use "exact".')
    fineness, reach = CELLS_PER_BANDWIDTH[len(bandwidth)], kernel.reach * bandwidth
    # Points too far from the others for the grid to reach are summed exactly.
    spacing, sums = bandwidth / fineness, np.empty(len(at))
    room = spacing * (MOST_CELLS ** (1 / len(bandwidth)) / 2) - reach
    near = (np.abs(at - np.sort(at, 0)[len(at) // 2 :][:1]) <= room).all(1)
    if not near.all():
        sums[~near] = exact_sum(kernel.profile, points, weights, bandwidth, at[~near])
    if not near.any():
        return sums
    origin = at[near].min(0) - reach
    extent = (at[near].max(0) + reach - origin) / spacing + 4
    # Multiples of a power of two transform quickly.
    shape = [-(-int(n) // (step := 2 ** (int(n).bit_length() - 3))) * step for n in extent]
    counts = np.zeros(math.prod(shape))
    for rows in chunks(len(points), max(CHUNK, len(counts))):
        # Rows off the grid end on its edge, out of the kernel's reach from every evaluated point.
        places = np.clip((points[rows] - origin) / spacing, 0, np.subtract(shape, 1.001))
        counts += linear_bins(places, weights[rows], shape)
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
    size = math.prod(shape)
    return sum(
        np.bincount(cells, weights * shares, size) for cells, shares in _corners(places, shape)
    )  # type: ignore[return-value]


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
