"""Many searches stepped side by side, without the quick ones waiting for the slow."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def run_in_lanes(
    advance: Callable[[Any, Any], Any],
    searching: Callable[[Any], Array],
    states: Any,
    given: Any,
    active: Array,
    lanes: int,
) -> Any:
    """The states, after advancing each one that is `active` until it is no longer `searching`.

    `states` and `given` have a leading replicate axis. Every iteration regroups: it takes the first
    `lanes` unfinished replicates, and calls `advance(given, states)` on those. Spare lanes hold
    zeros, and their results are dropped.
    """
    count = len(active)
    (fixed, unpack_given), (packed, unpack) = _packed(given), _packed(states)

    def iterate(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        packed, active = carry
        (chosen,) = jnp.nonzero(active, size=lanes, fill_value=count)
        given, states = jax.tree.map(
            lambda part: part.at[chosen].get(mode="fill", fill_value=0), (fixed, packed)
        )
        moved = advance(unpack_given(given), unpack(states))
        return jax.tree.map(
            lambda part, new: part.at[chosen].set(new, mode="drop"),
            carry,
            (_packed(moved)[0], searching(moved)),
        )

    carry = packed, active & searching(states)
    return unpack(lax.while_loop(lambda carry: carry[1].any(), iterate, carry)[0])


def _packed(tree: Any) -> tuple[dict[str, Array], Callable[[dict[str, Array]], Any]]:
    """A matrix for each dtype, and the way back. Leaf by leaf, regrouping costs far more."""
    leaves, structure = jax.tree.flatten(tree)
    groups: dict[str, list[Array]] = {}
    places = []
    for leaf in leaves:
        group = groups.setdefault(str(leaf.dtype), [])
        first = sum(part.shape[1] for part in group)
        group.append(leaf.reshape(len(leaf), -1))
        places.append((str(leaf.dtype), slice(first, first + group[-1].shape[1]), leaf.shape[1:]))

    def unpack(packed: dict[str, Array]) -> Any:
        parts = (packed[kind][:, at].reshape(-1, *shape) for kind, at, shape in places)
        return jax.tree.unflatten(structure, parts)

    return {kind: jnp.concatenate(group, 1) for kind, group in groups.items()}, unpack
