"""The data of one setting, from a user's `draw`."""

import contextlib
import dataclasses
import numbers
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.batch.map_batch import Strategy, total_bytes
from jaxbreg.batch.map_fits import Batch, global_random_state
from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.core.sample import Sample
from jaxbreg.studies.plan import DrawnBlock


@dataclasses.dataclass
class Draws:
    """Replicate i is `fn(fold_in(key, i), **setting)`, drawn in a batch if that traces."""

    fn: Callable[..., Any]
    setting: dict[str, Any]
    key: np.ndarray
    strategy: Strategy

    def draw(self, replicates: range, wide: bool) -> DrawnBlock:
        if self._traced_bytes is not None:
            return DrawnBlock(self._batch(replicates))
        listed = list(map(self._one, replicates))
        return DrawnBlock(_stacked(listed), listed)

    def replicate_bytes(self, wide: bool) -> int:
        return self._plain_bytes if self._traced_bytes is None else self._traced_bytes

    @cached_property
    def _traced_bytes(self) -> int | None:
        try:
            return total_bytes(self._batch(range(1)))
        except Exception as error:  # if it is a real fault, a plain call will meet it too
            raise_if_out_of_memory(error)
            return None

    @cached_property
    def _plain_bytes(self) -> int:
        (first, state), (again, later) = (
            (_as_arrays(self._one(0)), global_random_state()) for _ in range(2)
        )
        if state != later or [part.tobytes() for part in first] != [
            part.tobytes() for part in again
        ]:
            raise ValueError(
                "draw gave different data for the same key. Take all its random numbers from the "
                "key: for NumPy, rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))."
            )
        return sum(part.nbytes for part in first)

    def _batch(self, replicates: range) -> tuple[Any, ...]:
        def arrays(index: Array) -> Any:
            return jax.tree.map(jnp.asarray, self._one(index))

        return Batch((np.array(replicates, np.uint32),), self.strategy).map(arrays)

    def _one(self, index: Any) -> tuple[Any, ...]:
        try:
            found = self.fn(_key_of(self.key, index), **self.setting)
        except Exception as error:
            raise_if_out_of_memory(error)
            error.add_note(f"jb.study was drawing the data for {self.setting}.")
            raise
        is_pair = isinstance(found, np.ndarray | Array) and found.ndim > 1 and len(found) == 2
        return tuple(found) if is_pair or isinstance(found, tuple | list) else (found,)


@jax.jit
def _key_of(data: Array, index: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(data, impl="threefry2x32"), index)


def _parts(tree: Any) -> list[Any]:
    """The leaves, with a `Sample`'s points as they were given: they may be a table."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Sample))
    return jax.tree.leaves(
        [(a.given_points, a.given_weights) if isinstance(a, Sample) else a for a in leaves]
    )


def _as_arrays(tree: Any) -> list[np.ndarray]:
    """The numbers and the text of whichever parts have any."""
    arrays = []
    for part in _parts(tree):
        with contextlib.suppress(TypeError, ValueError):
            if (array := np.asarray(part)).ndim or array.dtype != object:
                arrays.append(array.astype(str) if array.dtype == object else array)
    return arrays


def _stacked(listed: list[tuple[Any, ...]]) -> tuple[Any, ...] | None:
    """None unless the replicates are arrays of one shape, whose values JAX can hold."""

    def stack(*parts: Any) -> np.ndarray:
        array = np.stack(parts)
        kind, narrow = array.dtype.kind, jax.dtypes.canonicalize_dtype(array.dtype)
        if kind not in "biuf" or (kind != "f" and (array.astype(narrow) != array).any()):
            raise TypeError(array.dtype)
        return array

    if not all(isinstance(a, np.ndarray | Array | numbers.Real) for a in _parts(listed)):
        return None
    try:
        return jax.tree.map(stack, *listed)
    except (TypeError, ValueError):
        return None
