"""The data of one setting, and a user's function on a block of it at once.

A `draw` or an estimator is batched only if its trace can stand for its calls.
"""

import contextlib
import copy
import dataclasses
import numbers
import pickle
import random
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.batch.map_batch import Strategy, map_batch, trace_of_one
from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import Trace
from jaxbreg.core.sample import Sample

T = TypeVar("T")

TRIES = 3  # Another thread of the user's program may draw a random number during a call.


class DrawnBlock(NamedTuple):
    """Consecutive replicates of an estimator's arguments, in one form or both.

    Attributes:
        stacked: the arguments with a leading axis of replicates, if they are arrays of one shape.
        listed: each replicate's arguments, if they were drawn one by one.
    """

    stacked: tuple[PyTree, ...] | None
    listed: Sequence[tuple[object, ...]] | None = None

    def replicate(self, index: int) -> tuple[object, ...]:
        """A copy, so that an estimator that writes to its arguments does not change another's."""
        if self.listed is None:
            return jax.tree.map(lambda part: np.array(np.asarray(part)[index]), self.stacked)
        return tuple(
            np.array(argument) if isinstance(argument, jax.Array) else copy.deepcopy(argument)
            for argument in self.listed[index]
        )


@dataclasses.dataclass
class Draws:
    """Replicate i is `fn(fold_in(key, i), **setting)`, drawn in a batch if that traces.

    Attributes:
        key: the data of a random key, or of an array of them.
    """

    fn: Callable[..., object]
    setting: dict[str, object]
    key: np.ndarray
    strategy: Strategy

    def draw(self, replicates: range) -> DrawnBlock:
        if not self.is_batched:
            listed = list(map(self._replicate, replicates))
            return DrawnBlock(_stacked(listed), listed)
        indices = [np.arange(replicates.start, replicates.stop, dtype=np.uint32)]
        try:
            return DrawnBlock(
                map_trace(trace_of_one(self._arrays, indices), indices, self.strategy)
            )
        except Exception as error:
            raise_if_out_of_memory(error)
            raise

    @property
    def is_batched(self) -> bool:
        return self._traced_bytes is not None

    @cached_property
    def replicate_bytes(self) -> int:
        """If `fn` does not trace, a replicate is drawn twice to check that its key decides it."""
        if self._traced_bytes is not None:
            return max(self._traced_bytes, 1)

        def contents() -> list[bytes]:
            return [part.tobytes() for part in _as_arrays(self._replicate(0))]

        if (first := contents()) != without_random_numbers(contents):
            raise ValueError(
                "draw gave different data for the same key. Take all its random numbers from the "
                "key: for NumPy, rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))."
            )
        return max(sum(map(len, first)), 1)

    @cached_property
    def _traced_bytes(self) -> int | None:
        """The size of a replicate, or None if `fn` does not trace."""
        if (trace := attempt(pure_trace, self._arrays, [np.zeros(1, np.uint32)])) is None:
            return None
        shapes = jax.tree.leaves(jax.eval_shape(trace, np.uint32(0)))
        return sum(like.size * like.dtype.itemsize for like in shapes)

    def _arrays(self, index: Array) -> PyTree:
        return jax.tree.map(jnp.asarray, self._replicate(index))

    def _replicate(self, index: int | Array) -> tuple[object, ...]:
        try:
            data = self.fn(_key_of(self.key, index), **self.setting)
        except Exception as error:
            raise_if_out_of_memory(error)
            error.add_note(f"jb.study was drawing the data for {self.setting}.")
            raise
        if isinstance(data, np.ndarray | Array) and data.ndim > 1 and len(data) == 2:
            return tuple(data)
        return tuple(data) if isinstance(data, tuple | list) else (data,)


@jax.jit
def _key_of(data: Array, index: Array) -> Array:
    keys = jax.random.wrap_key_data(data, impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (0, None))(keys.ravel(), index).reshape(keys.shape)


def _parts(tree: PyTree) -> list[object]:
    """The leaves, with a `Sample`'s points as they were given, because they may be a table."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Sample))
    return jax.tree.leaves(
        [(a.given_points, a.given_weights) if isinstance(a, Sample) else a for a in leaves]
    )


def _as_arrays(tree: PyTree) -> list[np.ndarray]:
    """The parts that hold numbers or text, as arrays whose bytes can be compared."""
    arrays = []
    for part in _parts(tree):
        with contextlib.suppress(TypeError, ValueError):
            if (array := np.asarray(part)).ndim or array.dtype != object:
                arrays.append(array.astype(str) if array.dtype == object else array)
    return arrays


def _stacked(listed: list[tuple[object, ...]]) -> tuple[object, ...] | None:
    """The replicates stacked, or None unless they are arrays of one shape that JAX can hold."""

    def stack(*parts: ArrayLike) -> np.ndarray:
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


def attempt(fn: Callable[..., T], *arguments: object) -> T | None:
    """None if a step towards a batch fails. The plain calls will then meet any real fault."""
    try:
        return fn(*arguments)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None


def _global_generators() -> bytes:
    """The states of NumPy's and Python's own generators of random numbers."""
    return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002


def without_random_numbers(call: Callable[[], T]) -> T | None:
    """The result of `call`, or None if it moves NumPy's or Python's global generator on."""
    for _ in range(TRIES):
        before, result = _global_generators(), call()
        if _global_generators() == before:
            return result
    return None


def pure_trace(fn: Callable[..., PyTree], stacked: Sequence[PyTree]) -> Trace:
    """The trace of `fn` on one replicate. It raises if `fn` does not trace, or is not pure."""

    def checked(*arguments: PyTree) -> PyTree:
        if not is_traced(result := fn(*arguments)):  # It may have caught a tracer's error.
            raise ValueError(f"The trace of {fn} does not depend on its arguments.")
        return result

    trace = trace_of_one(checked, stacked)
    again = without_random_numbers(lambda: trace_of_one(checked, stacked))
    if again is None or not trace.has_constants_of(again):
        raise ValueError(f"{fn} differs from one call to the next.")
    return trace


def map_trace(trace: Trace, stacked: Sequence[PyTree], strategy: Strategy) -> PyTree:
    # Arguments go as their leaves, because `map_batch` would take a list for the replicates.
    results = map_batch(trace.on_leaves(), *jax.tree.leaves(stacked), strategy=strategy)
    return jax.tree.unflatten(trace.outputs, results)


def uses_jax(fn: Callable[..., PyTree], arguments: Sequence[object]) -> bool:
    """Whether JAX computes `fn`'s result even from NumPy arrays. Nothing is compiled."""
    answers = []
    attempt(jax.eval_shape, lambda: answers.append(is_traced(fn(*arguments))))
    return any(answers)
