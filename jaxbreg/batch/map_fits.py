"""`map_batch` for a function that may call `fit`, with those calls made by `fit_batch`.

The function is traced up to its first fit, whose samples `map_batch` computes. It is then traced
again with that fit's result as an input, up to the next fit or to its end.
"""

import contextlib
import pickle
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, map_batch, trace_of_one
from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.core.fit import intercepting
from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.program import needed_for
from jaxbreg.core.numerics.pytree import Frozen
from jaxbreg.core.numerics.tracing import Opened, Trace, filled
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import as_sample

_tracing = threading.RLock()  # a user's function need not be safe in threads


class Batch:
    """Replicates of some arguments. Functions that make the same fit to them share it."""

    def __init__(self, arguments: tuple[Any, ...], strategy: Strategy) -> None:
        self.arguments, self.strategy = arguments, strategy
        self._fits: dict[Any, Future[Fit]] = {}

    def map(self, fn: Callable[..., Any]) -> Any:
        """`fn` of each replicate, stacked. It raises if `fn` does not trace, or is not pure."""
        fits: list[Fit] = []
        stage = self._trace(fn, fits)
        try:
            while stage.is_fit:
                fits.append(self._fit(stage))
                stage = self._trace(fn, fits)
        except Exception as error:  # such as a model that is built from the data
            raise_if_out_of_memory(error)
            stage = self._trace(fn, None)
        return stage.outputs(self.strategy)

    def _trace(self, fn: Callable[..., Any], fits: Sequence[Fit] | None) -> "_Stage":
        with _tracing:
            (stage, state), (again, later) = (
                (_Stage(fn, self.arguments, fits), global_random_state()) for _ in range(2)
            )
        if state != later or not stage.trace.has_constants_of(again.trace):
            raise ValueError(f"{fn} differs from one call to the next.")
        return stage

    def _fit(self, stage: "_Stage") -> Fit:
        samples, method = stage.outputs(self.strategy)
        arrays, structure = jax.tree.flatten(samples)
        if not set(map(id, arrays)) <= set(map(id, jax.tree.leaves(self.arguments))):
            return self._fit_batch(samples, method)
        key = structure, tuple(map(id, arrays)), Frozen(jax.tree.flatten(method))
        own: Future[Fit] = Future()
        if (shared := self._fits.setdefault(key, own)) is own:
            try:
                own.set_result(self._fit_batch(samples, method))
            except BaseException as error:
                own.set_exception(error)
        return shared.result()

    def _fit_batch(self, samples: Any, method: Opened) -> Fit:
        score, model, options = filled(method.hollow, method.traces)
        return fit_batch(score, model, *samples, strategy=self.strategy, **options)


def global_random_state() -> bytes:
    """It differs after two calls of a function that draws from NumPy's or Python's, unseeded."""
    return pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002


def uses_jax(fn: Callable[..., Any], arguments: Sequence[Any]) -> bool:
    """Whether JAX computes `fn`'s result even from NumPy arrays. Nothing is compiled."""
    found = [False]

    def on_fit(*_: Any) -> None:
        raise _Reached

    def probe() -> None:
        try:
            found[0] = is_traced(fn(*arguments))
        except _Reached:
            found[0] = True

    with _tracing, intercepting(on_fit), contextlib.suppress(Exception):
        jax.eval_shape(probe)
    return found[0]


class _Reached(BaseException):
    """Ends a trace at a fit. No `except Exception` in the user's function can catch it."""


class _Stage:
    """`fn` as far as the first fit that is not among `fits`. With None, it fits for itself."""

    def __init__(self, fn: Callable[..., Any], arguments: Any, fits: Sequence[Fit] | None) -> None:
        arrays, structure = jax.tree.flatten((arguments, fits or []))
        calls: list[tuple[Any, Any]] = []

        def replay(*leaves: Any) -> list[Any]:
            given, done = jax.tree.unflatten(structure, leaves)
            level = get_opaque_trace_state()

            def on_fit(score: Any, model: Any, x: Any, y: Any, options: Any) -> Fit | None:
                # Under the user's own `grad` or `vmap`, a fit must stay in the program.
                if fits is None or get_opaque_trace_state() != level or not is_traced((x, y)):
                    return None
                if done:
                    return done.pop(0)
                samples = [as_sample(one) for one in (x, y) if one is not None]
                calls.append((samples, Opened((score, model, options))))
                raise _Reached

            with intercepting(on_fit), contextlib.suppress(_Reached):
                result = fn(*given)
            each, method = calls[0] if calls else (result, None)
            if not is_traced(each):  # as when `fn` has caught the error that a tracer gave it
                raise ValueError(f"The trace of {fn} does not depend on its arguments.")
            own, shared = jax.tree.leaves(each), jax.tree.leaves(method)
            self._structure = jax.tree.structure((each, method))
            self._own = len(own)
            self._known = [_COMPUTED if is_traced(leaf) else leaf for leaf in shared]
            return own + list(filter(is_traced, shared))

        self.trace, self._arrays = trace_of_one(replay, arrays), arrays
        self.is_fit = bool(calls)

    def outputs(self, strategy: Strategy) -> Any:
        """`fn`'s results, or else the samples and the other arguments of the fit."""
        found = iter(_mapped(self.trace, self._arrays, strategy))
        own = [next(found) for _ in range(self._own)]
        shared = [_common(next(found)) if leaf is _COMPUTED else leaf for leaf in self._known]
        each, method = jax.tree.unflatten(self._structure, own + shared)
        return (each, method) if self.is_fit else each


_COMPUTED = object()


def _mapped(trace: Trace, arrays: Sequence[Any], strategy: Strategy) -> list[Any]:
    """A trace's outputs for all replicates. One that is an input is neither computed nor copied."""
    jaxpr = trace.program.jaxpr
    inputs = dict(zip(map(id, jaxpr.invars[len(trace.constants) :]), arrays, strict=True))
    wanted = [place for place, name in enumerate(jaxpr.outvars) if id(name) not in inputs]
    _, needed = needed_for(jaxpr, [jaxpr.outvars[place] for place in wanted])
    used = {place: arrays[place] for place, name in enumerate(inputs) if name in needed}

    def compute(_: Array, given: dict[int, Array]) -> dict[int, Array]:
        blanks = (jnp.zeros(like.shape, like.dtype) for like in trace.shapes)
        found = trace(*(given.get(place, blank) for place, blank in enumerate(blanks)))
        return {place: found[place] for place in wanted}

    made = map_batch(compute, np.arange(len(arrays[0])), used, strategy=strategy) if wanted else {}
    return [inputs.get(id(name), made.get(place)) for place, name in enumerate(jaxpr.outvars)]


def _common(replicates: Any) -> Any:
    """The value that all replicates share, as they do an `init` made by `jnp.zeros`."""
    values = np.asarray(replicates)
    if not (values == values[:1]).all():
        raise ValueError("fit_batch takes one score and one model for all replicates.")
    return jax.device_put(values[0])
