"""Many searches stepped side by side, without the quick ones waiting for the slow."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.pytree import PyTree, packed_by_dtype

T = TypeVar("T")


def run_in_lanes(
    advance: Callable[[PyTree, T], T],
    searching: Callable[[T], Array],
    states: T,
    given: PyTree,
    active: Array,
    lanes: int,
) -> T:
    """The states, after advancing each one that is `active` until it is no longer `searching`.

    `states` and `given` have a leading replicate axis. Every iteration regroups: it takes the first
    `lanes` unfinished replicates, and calls `advance(given, states)` on those. Spare lanes hold
    zeros, and their results are dropped.
    """
    count = len(active)
    (fixed, unpack_given), (packed, unpack) = packed_by_dtype(given), packed_by_dtype(states)

    def iterate(carry: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        packed, active = carry
        (chosen,) = jnp.nonzero(active, size=lanes, fill_value=count)
        given, states = jax.tree.map(
            lambda part: part.at[chosen].get(mode="fill", fill_value=0), (fixed, packed)
        )
        moved = advance(unpack_given(given), unpack(states))
        return jax.tree.map(
            lambda part, new: part.at[chosen].set(new, mode="drop"),
            carry,
            (packed_by_dtype(moved)[0], searching(moved)),
        )

    carry = packed, active & searching(states)
    return unpack(lax.while_loop(lambda carry: carry[1].any(), iterate, carry)[0])
