"""Calls into the core, in float64 and in a few fixed shapes, so that they seldom compile."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxbreg.core.inference.leave_one_out import Design, LinearFit, fit_linear
from jaxbreg.core.models.linear import Link
from jaxbreg.core.scores import Score
from jaxbreg.core.smoothing import Profile, kernel_sum

# Round sample sizes lie well inside the multiples of this.
TILE = 2560
WIDTHS = 8, 32, 64, 128, 256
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


class LinearSolver:
    """`fit_linear` for one design, under any number of penalties."""

    def __init__(
        self,
        score: Score,
        link: Link,
        features: np.ndarray,
        data_weights: np.ndarray,
        base_weights: np.ndarray,
        observation_share: np.ndarray,
    ) -> None:
        self.score, self.link, self.shape = score, link, features.shape
        rows = TILE << ((len(features) - 1) // TILE).bit_length()
        self.width = next(width for width in WIDTHS if width >= features.shape[1])
        columns = (
            padded(column, rows) for column in (data_weights, base_weights, observation_share)
        )
        with jax.enable_x64(True):
            *design, self.observation_share = jax.device_put(
                (padded(features, rows, self.width), *columns)
            )
        self.design = Design(*design)

    def __call__(self, penalty: np.ndarray, init: np.ndarray) -> LinearFit:
        n, k = self.shape
        square: Any = np.eye(self.width)
        square[:k, :k] = penalty
        start: Any = padded(init, self.width)
        with jax.enable_x64(True):
            fit = fit_linear(
                self.score,
                self.link,
                self.design,
                square,
                start,
                self.observation_share,
            )
        theta, status, value, inverse, *by_row = map(np.asarray, fit)
        return LinearFit(theta[:k], status, value, inverse[:k, :k], *(part[:n] for part in by_row))
