"""Calls into the core, in float64 and in a few fixed shapes, so that they seldom compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

TILE = 2048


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
