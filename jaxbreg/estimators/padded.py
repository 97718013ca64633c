"""Calls into the core, in float64 and in a few fixed shapes, so that they seldom compile."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.ratio import InverseLink, LinearModel
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.tiles import Tiles

TILE = 2048
CONVEX_SOLVER = Newton(60, 1e-4, radius=100)  # A convex score can afford a long first step.


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """JAX computes at once and in float64 here, even inside a caller's `jit`."""
    with jax.core.eval_context(), jax.enable_x64(True):
        yield


def rounded_up(count: int, least: int, factor: int = 2) -> int:
    """The smallest length that holds `count`, among `least` times the powers of `factor`."""
    while least < count:
        least *= factor
    return least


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


@partial(jit, static_argnums=1, serial=True)
def fit_linear(
    score: Score, link: InverseLink, features: Tiles, ridges: Array, init: Array
) -> tuple[Solution, Array]:
    """The minimum of the score of link(θ · features) plus ridges · θ² / 2.

    Also a matrix such that the inverse of the Hessian there is root @ root.T.
    """
    problem = Problem(score, lambda theta: ridges @ theta**2 / 2, LinearModel(link), None, features)
    state = CONVEX_SOLVER.search(problem, CONVEX_SOLVER.init(problem, Solution.at(init)))
    quadratic = state.quadratic
    deviations = jnp.maximum(quadratic.curvatures, quadratic.noise) ** -0.5
    return CONVEX_SOLVER.result(problem, state), quadratic.axes * deviations[None]
