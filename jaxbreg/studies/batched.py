"""A user's function on a block of replicates at once, if a trace can stand for its calls."""

import contextlib
import threading
from collections.abc import Callable, Sequence

import jax

from jaxbreg.batch.map_batch import Strategy, map_batch, trace_of_one
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import Trace
from jaxbreg.studies.state import without_random_numbers

#: A user's function need not be safe in threads, so threads take turns at calling it.
TURNS = threading.RLock()


def pure_trace(fn: Callable[..., PyTree], stacked: Sequence[PyTree]) -> Trace:
    """The trace of `fn` on one replicate. It raises if `fn` does not trace, or is not pure."""

    def checked(*arguments: PyTree) -> PyTree:
        if not is_traced(result := fn(*arguments)):  # It may have caught a tracer's error.
            raise ValueError(f"The trace of {fn} does not depend on its arguments.")
        return result

    with TURNS:
        trace = trace_of_one(checked, stacked)
        again = without_random_numbers(lambda: trace_of_one(checked, stacked))
    if again is None or not trace.has_constants_of(again):
        raise ValueError(f"{fn} differs from one call to the next.")
    return trace


def next_trace(fn: Callable[..., PyTree], stacked: Sequence[PyTree]) -> Trace:
    """Another trace of a function that has been found to be pure."""
    with TURNS:
        return trace_of_one(fn, stacked)


def map_trace(trace: Trace, stacked: Sequence[PyTree], strategy: Strategy) -> PyTree:
    # Arguments go as their leaves, because `map_batch` would take a list for the replicates.
    results = map_batch(trace.on_leaves(), *jax.tree.leaves(stacked), strategy=strategy)
    return jax.tree.unflatten(trace.outputs, results)


def uses_jax(fn: Callable[..., PyTree], arguments: Sequence[object]) -> bool:
    """Whether JAX computes `fn`'s result even from NumPy arrays. Nothing is compiled."""
    answers = []
    with TURNS, contextlib.suppress(Exception):
        jax.eval_shape(lambda: answers.append(is_traced(fn(*arguments))))
    return any(answers)
