"""Calls into the core, in float64 and in a few fixed shapes, so that they seldom compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbreg.core.smoothing import Profile, kernel_sum

TILE = 2048
KERNEL_TILE = 1024


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """JAX computes at once and in float64 here, even inside a caller's `jit`."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def padded(array: np.ndarray, *shape: int) -> np.ndarray:
    """The array, with zeros after it along its first axes."""
    larger = np.zeros(shape + array.shape[len(shape) :], array.dtype)
    larger[tuple(map(slice, array.shape))] = array
    return larger


def in_tiles(fn: Callable[[np.ndarray], Any], rows: np.ndarray, tile: int = TILE) -> np.ndarray:
    """A jitted function that maps rows to rows, for any number of them."""
    with in_float64():
        starts = range(0, max(len(rows), 1), tile)
        parts = [fn(padded(rows[first : first + tile], tile)) for first in starts]
        return np.concatenate(parts)[: len(rows)]


def exact_sum(
    profile: Profile, points: np.ndarray, weights: np.ndarray, bandwidth: np.ndarray, at: np.ndarray
) -> np.ndarray:
    """Σ weights · profile((at − points) / bandwidth), for points (n, d) and `at` (m, d)."""
    centre = np.median(points[:: -(-len(points) // 99)], 0)  # keeps the digits of offset data
    with np.errstate(over="ignore"):
        points, at = (np.clip((rows - centre) / bandwidth, -1e15, 1e15) for rows in (points, at))
    tiles: list[Any] = [
        [padded(part[first : first + KERNEL_TILE], KERNEL_TILE) for part in (points, weights)]
        for first in range(0, len(points), KERNEL_TILE)
    ]

    def at_tile(some: Any) -> np.ndarray:
        return np.sum([kernel_sum(profile, rows, own, some) for rows, own in tiles], 0)

    return in_tiles(at_tile, at, 256)
