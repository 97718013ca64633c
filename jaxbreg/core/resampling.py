"""What a sample's weights mean when its observations are counted, redrawn or split.

Without a `size` they are sampling weights, and each row is one observation. With one, they are
counts: a row of weight w stands for w · size observations.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.sample import Rows, Sample

LEAST_DRAWS = 1024  # that a bootstrap of counts may make, however few the rows


def variance_weights(weights: Array, size: Array | None) -> Array:
    """v, such that the mean of centred values f under these weights has variance Σ v f²."""
    return weights * weights if size is None else weights / size


def bootstrap_weights(sample: Sample, key: Array) -> Array:
    """The weights (n,) after drawing the sample's observations anew, with replacement.

    A size far above the row count is not drawn in full. Fewer draws are shrunk to its variance.
    """
    weights, rows = Rows.of(sample).weights, len(sample.points)
    real = (weights != 0).astype(weights.dtype)
    if sample.given_size is None:
        chances, size, most = real / real.sum(), real.sum(), rows
    else:
        chances, size, most = weights, jnp.maximum(sample.given_size, 1), max(rows, LEAST_DRAWS)
    draws = jnp.minimum(jnp.round(size), most)
    shrink = jnp.where(size > most + 0.5, jnp.sqrt(most / size), 1)
    unequal = None if sample.given_weights is None else chances
    chosen = jax.random.choice(key, rows, (most,), p=unequal)
    counts = jnp.zeros_like(weights).at[chosen].add(jnp.arange(most) < draws)
    drawn = counts / draws * weights / jnp.where(chances > 0, chances, 1)
    return (1 - shrink) * weights + shrink * drawn


def random_part(sample: Sample, key: Array, start: Array | float, stop: Array | float) -> Array:
    """The observations whose random place in [0, 1) lies from `start` up to `stop`.

    Returns a mask of the rows or, for counts, the share of each row. With one key, ranges that do
    not overlap give disjoint sets of rows; counts are thinned independently for each range.
    """
    weights = jax.lax.stop_gradient(Rows.of(sample).weights)
    real = weights != 0
    if sample.given_size is not None:
        counts = jnp.maximum(jnp.round(weights * jax.lax.stop_gradient(sample.given_size)), 1)
        key = jax.random.fold_in(key, jnp.asarray(start * 2**20, jnp.uint32))
        drawn = jax.random.binomial(key, counts, stop - start, dtype=weights.dtype)
        return jnp.where(real, drawn / counts, 0)
    # A row's draw depends on its rank among the rows of nonzero weight, so padding changes nothing.
    draws = jax.vmap(lambda rank: jax.random.bits(jax.random.fold_in(key, rank), dtype=jnp.uint32))
    order = jnp.argsort(jnp.where(real, draws(real.cumsum()) >> 1, jnp.uint32(2**31)))
    places = (jnp.arange(len(real), dtype=weights.dtype) + 0.5) / real.sum().astype(weights.dtype)
    return jnp.zeros_like(real).at[order].set((start <= places) & (places < stop))


def rest(part: Array) -> Array:
    """What `random_part` left of each row."""
    return ~part if part.dtype == bool else 1 - part
