"""The arithmetic of a permutation test: features summed over each unit's rows, then scored.

A unit is a set of rows that is relabelled as one. `sums` has shape (units, features), and each
`add_` function adds one tile of rows to it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.numerics.compiling import jit

SMALLEST_EXPONENT, LARGEST_EXPONENT = -20.0, 80.0  # float32 has no subnormals or overflow here


class Tile(NamedTuple):
    """Each row's unit and weight. Padding has weight 0."""

    units: Any
    weights: Any


@partial(jit, serial=True)
def add_counts(sums: Array, tile: Tile, cells: Array) -> Array:
    """The indicator of each row's cell. A cell out of range is ignored."""
    return sums.at[tile.units, cells].add(tile.weights, mode="drop", wrap_negative_indices=False)


# The serial options leave this loop unvectorised on jax 0.10, and four times as slow.
@jit
def add_kernels(sums: Array, tile: Tile, points: Array, centres: Array, widths: Array) -> Array:
    """Gaussian kernels at points (rows, d), with centres (features, d) and widths (features,)."""
    products, precisions = points @ centres.T, widths**-2
    of_points, of_centres = jnp.square(points).sum(1), jnp.square(centres).sum(1)
    exponent = (products - of_points[:, None] / 2 - of_centres[None] / 2) * precisions[None]
    return _added(sums, tile, jnp.exp(jnp.clip(exponent, SMALLEST_EXPONENT, 0)))


@partial(jit, serial=True)
def add_products(sums: Array, tile: Tile, points: Array, factors: Array) -> Array:
    """Products of three columns of the points, whose indices are `factors` (3, features)."""
    first, second, third = (points.at[:, own].get(mode="promise_in_bounds") for own in factors)
    return _added(sums, tile, first * second * third)


def _added(sums: Array, tile: Tile, features: Array) -> Array:
    return sums.at[tile.units].add(features * tile.weights[:, None], mode="promise_in_bounds")


@partial(jit, serial=True)
def whitened(points: Array, mean: Array, whitening: Array, reach: Array) -> Array:
    """Whitened rows, with far ones drawn in to `reach`. The last column, padding, becomes 1."""
    white = (points - mean[None]) @ whitening
    white /= jnp.maximum(jnp.linalg.norm(white, axis=1, keepdims=True) / reach, 1)
    return jnp.where(jnp.arange(len(mean))[None] == len(mean) - 1, 1, white)


@partial(jit, serial=True)
def principal_components(sums: Array, bases: Array) -> Array:
    """Uncorrelated mixes of `sums @ basis`, for each of bases (models, features, mixes)."""
    features = jnp.einsum("uf,mfk->muk", sums, bases)
    _, axes = jnp.linalg.eigh(jnp.einsum("muj,muk->mjk", features, features))
    return features @ axes


@partial(jit, serial=True)
def gains(
    signs: Array, sums: Array, dense: Array, sparse: Array, members: Array
) -> tuple[Array, Array]:
    """Σ dense · score² and Σ exp(sparse · score²) over each model's features.

    Their shapes are (outputs, labellings) and (models, labellings).

    Args:
        signs: (labellings, units), 1 for x and −1 for y.
        dense, sparse: (features, outputs) and (features,).
        members: (features, models), the weights of the second sum.
    """
    squares = jnp.square(signs.astype(sums.dtype) @ sums / 2)
    factors = jnp.exp(jnp.minimum(squares * sparse[None], LARGEST_EXPONENT))
    return (squares @ dense).T, (factors @ members).T
