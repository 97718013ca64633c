"""Branches and loops under `vmap`, where JAX's own make every replicate do the work of any."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxbreg.core.numerics.arrays import BYTES_TO_FILL_A_GPU, even_share
from jaxbreg.core.numerics.device import WIDE_BATCH
from jaxbreg.core.numerics.pytree import PyTree, packed_by_dtype, select

T = TypeVar("T")

REPLICATES_A_LANE = 8  # so the last few searches waste at most an eighth of a full step


def where_needed(needed: Array, fn: Callable[[], T], otherwise: T) -> T:
    """`fn()` if it is `needed`. Under `vmap` it runs only if some replicate needs it."""
    return lax.cond(in_any(needed), lambda: select(needed, fn(), otherwise), lambda: otherwise)


@custom_vmap
def in_any(flag: Array) -> Array:
    """The flag, or under `vmap`, whether any replicate has it."""
    return flag


@in_any.def_vmap
def _in_any_replicate(count: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any(flags.any()), False


def loop_in_lanes(unfinished: Callable[[T], Array], step: Callable[[T], T], first: T) -> T:
    """`lax.while_loop`. In a wide batch, a slow replicate holds one lane, and not all the others.

    A caller's own `vmap` keeps JAX's loop, as its replicates may lie on several devices.
    """
    if not WIDE_BATCH.value:
        return lax.while_loop(unfinished, step, first)
    # The trace turns what `step` closes over into arguments, whose rows can then be gathered.
    traced = jax.make_jaxpr(lambda state: (moved := step(state), unfinished(moved)))(first)
    start = first, unfinished(first)

    def advance(given: list[Array], carry: tuple[T, Array]) -> tuple[T, Array]:
        moved = jax.core.eval_jaxpr(traced.jaxpr, given, *jax.tree.leaves(carry[0]))
        return jax.tree.unflatten(structure, moved)

    def loop(given: list[Array], carry: tuple[T, Array]) -> tuple[T, Array]:
        return lax.while_loop(lambda carry: carry[1], partial(advance, given), carry)

    structure, batchable = jax.tree.structure(start), custom_vmap(loop)
    batchable.def_vmap(partial(_in_lanes, advance))
    return batchable(list(traced.consts), start)[0]


def lane_count(replicates: int, total_bytes: int) -> int:
    """How many replicates take a step together."""
    groups = min(REPLICATES_A_LANE, max(1, total_bytes // BYTES_TO_FILL_A_GPU))
    return even_share(replicates, -(-replicates // groups))


def _in_lanes(
    advance: Callable[[list[Array], tuple[T, Array]], tuple[T, Array]],
    count: int,
    batched: list[PyTree],
    given: list[Array],
    carry: tuple[T, Array],
) -> tuple[tuple[T, Array], PyTree]:
    """The loop of `count` replicates. Each turn gathers some unfinished ones and steps them."""

    def for_each(part: Array, is_batched: bool) -> Array:
        return part if is_batched else jnp.broadcast_to(part, (count, *part.shape))

    states, active = jax.tree.map(for_each, carry, batched[1])
    own = list(zip(given, batched[0], strict=True))
    lanes = lane_count(count, sum(part.nbytes for part, is_batched in own if is_batched))
    advance_all = jax.vmap(advance, ([0 if is_batched else None for _, is_batched in own], 0))
    packed, unpack = packed_by_dtype(states)

    def turn(carry: tuple[dict[str, Array], Array]) -> tuple[dict[str, Array], Array]:
        packed, active = carry
        ranks = jnp.where(active, active.cumsum(dtype=jnp.int32) - 1, lanes)
        places = jnp.arange(count, dtype=jnp.int32)
        chosen = jnp.full(lanes, count, jnp.int32).at[ranks].set(places, mode="drop")
        # Spare lanes repeat the first, so that they take no branch that a real one does not.
        read = jnp.where(chosen < count, chosen, chosen[0])

        def rows(part: Array) -> Array:
            return part.at[read].get(mode="promise_in_bounds", wrap_negative_indices=False)

        moved, unfinished = advance_all(
            [rows(part) if is_batched else part for part, is_batched in own],
            (unpack(jax.tree.map(rows, packed)), rows(active)),
        )
        return jax.tree.map(
            lambda part, new: part.at[chosen].set(new, mode="drop", wrap_negative_indices=False),
            carry,
            (packed_by_dtype(moved)[0], unfinished),
        )

    packed, active = lax.while_loop(lambda carry: carry[1].any(), turn, (packed, active))
    return (unpack(packed), active), jax.tree.map(lambda _: True, carry)
