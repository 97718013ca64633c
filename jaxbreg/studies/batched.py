"""A user's function on a block of replicates at once, if a trace can stand for its calls."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

from jaxbreg.batch.map_batch import Strategy, map_batch, trace_of_one
from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import Trace

T = TypeVar("T")

TRIES = 3  # Another thread of the user's program may draw a random number during a call.


def attempt(fn: Callable[..., T], *arguments: object) -> T | None:
    """None if a step towards a batch fails. The plain calls will then meet any real fault."""
    try:
        return fn(*arguments)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None


def without_random_numbers(call: Callable[[], T]) -> T | None:
    """The result of `call`, or None if it moves NumPy's or Python's global generator on."""

    def state() -> bytes:
        return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002

    for _ in range(TRIES):
        before, result = state(), call()
        if state() == before:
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
