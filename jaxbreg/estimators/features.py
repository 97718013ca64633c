"""The features (k, n) of coordinates (d, n) that the learner fits and the test sums."""

import math
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.special import exp

SMALLEST_EXPONENT = -30.0  # A product of smaller kernels could be subnormal, which is slow.
LAST_PLACE = 2.4  # Kernels on one axis reach this far, which is just beyond every row's place.

Scores = TypeVar("Scores", Array, np.ndarray)


def places_of(scores: Scores) -> Scores:
    """Normal scores with their tails drawn in, so that kernels are finest where the rows are."""
    return 2.35 * scores.__array_namespace__().tanh(scores / 2)


def curve_centres(width: float) -> np.ndarray:
    """The centres (k, 1) of kernels that cover the places on one axis, about a width apart."""
    return np.linspace(-LAST_PLACE, LAST_PLACE, round(2 * LAST_PLACE / width) + 1)[:, None]


def take(table: Array, index: Array) -> Array:
    """The table's entries at indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def products(coordinates: Array, factors: Array) -> Array:
    """The products of the coordinates that each column of `factors` (m, k) names."""
    return math.prod(
        (take(coordinates, rows) for rows in factors[1:]), start=take(coordinates, factors[0])
    )


def kernels(coordinates: Array, centres: Array, precisions: Array | float = 1.0) -> Array:
    """Gaussian kernels at `centres` (k, d), with one precision or one for each (k, 1)."""
    # With a spare row, XLA cannot overwrite the product, in a loop that it does not vectorise.
    along = (jnp.pad(centres, [(0, 1), (0, 0)]) @ coordinates)[:-1]
    of_rows = jnp.ones_like(centres[0]) @ jnp.square(coordinates)
    exponent = along - of_rows[None] / 2 - jnp.square(centres).sum(1, keepdims=True) / 2
    return exp(jnp.clip(exponent * precisions, SMALLEST_EXPONENT, 0))
