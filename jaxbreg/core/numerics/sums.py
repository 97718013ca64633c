"""Many sums over the same rows, in one pass."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

#: Whether the program being traced will be compiled by XLA's loop emitter. That alone vectorises a
#: reduction with several results, which is three times as fast as a product with a stored matrix.
LOOP_EMITTER = jax.make_user_context(default_value=False)


def most_sums() -> int:
    """Up to this many sums, `row_sums` is faster than a library's matrix product."""
    return 100 if LOOP_EMITTER.value else 30


@jax.custom_jvp
@jax.jit
def row_sums(terms: Sequence[Array], weights: Array) -> Array:
    """The weighted sum of each term. The terms and the weights have shape (n,)."""
    if not LOOP_EMITTER.value:
        return jnp.stack(terms) @ weights
    products, zero = [lax.mul(term, weights) for term in terms], np.zeros((), weights.dtype)
    return jnp.stack(
        lax.reduce(products, len(terms) * [zero], lambda a, b: list(map(lax.add, a, b)), [0])
    )


@row_sums.defjvp
def _row_sums_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda terms, weights: jnp.stack(terms) @ weights, primals, tangents)
