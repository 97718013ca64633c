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


def in_parts(array: np.ndarray, length: int, axis: int = 0) -> Iterator[np.ndarray]:
    """Parts of one length along the first or the last axis. Zeros fill up the last part."""
    for part in np.split(array, range(length, array.shape[axis], length), axis):
        yield padded(part, *part.shape[:axis], length)


def in_tiles(fn: Callable[[np.ndarray], Any], rows: np.ndarray, tile: int = TILE) -> np.ndarray:
    """A jitted function that maps rows to rows, for any number of them."""
    with in_float64():
        return np.concatenate([*map(fn, in_parts(rows, tile))])[: len(rows)]
