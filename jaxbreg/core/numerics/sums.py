"""Many sums over the same rows, in one pass."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

#: Whether the program being traced will be compiled by XLA's loop emitter. That alone vectorises a
#: reduction with several results, which is three times as fast as a product with a stored matrix.
LOOP_EMITTER = jax.make_user_context(default_value=False)
FUSED_ROWS = 9  # XLA stores an array with many more rows before it sums them


def most_sums() -> int:
    """Up to this many sums, `row_sums` is faster than a library's matrix product."""
    return 100 if LOOP_EMITTER.value else 30


def weighted_sums(values: Array, weights: Array) -> Array:
    """`values @ weights`, for values of shape (..., n)."""
    values = values.astype(weights.dtype)
    if not LOOP_EMITTER.value or values.size > FUSED_ROWS * len(weights):
        return values @ weights
    return row_sums(list(values.reshape(-1, len(weights))), weights).reshape(values.shape[:-1])


@jax.custom_jvp
def row_sums(terms: Sequence[Array], weights: Array) -> Array:
    """The weighted sum of each term. The terms and the weights have shape (n,)."""
    if not LOOP_EMITTER.value:
        return jnp.stack(terms) @ weights
    # XLA would split a single sum into several kernels, so the weights' own is taken beside it.
    products = [lax.mul(term, weights) for term in terms] + [weights] * (len(terms) == 1)
    zeros = len(products) * [np.zeros((), weights.dtype)]
    sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), [0])
    return jnp.stack(sums) if len(terms) > 1 else (sums[0] + 0 * sums[1])[None]


@row_sums.defjvp
def _row_sums_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda terms, weights: jnp.stack(terms) @ weights, primals, tangents)
