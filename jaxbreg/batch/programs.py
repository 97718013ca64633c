"""Compiling the stages of a batch, side by side and ahead of the threads that run them."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax.tree_util import Partial

from jaxbreg.core.compiling import options

MAX_PROGRAMS = 128  # kept in memory

_compiler = ThreadPoolExecutor(4)
# Tracing holds the GIL. Callers that take turns at it start their compilations sooner.
_tracing = threading.RLock()
_apply = jax.jit(lambda workers, stage, *arguments: workers.apply(stage, *arguments))


class Pipeline(NamedTuple):
    """Compiled stages. Each is called on the workers, the inputs and every earlier output."""

    workers: Any
    stages: Sequence[Partial]
    programs: Sequence[Any]

    @classmethod
    def compile(cls, workers: Any, stages: Sequence[Partial], inputs: Sequence[Any]) -> "Pipeline":
        """It traces on the caller's thread, and so under the caller's JAX settings."""
        arguments, started = list(workers.shapes_of(inputs)), []
        for stage in stages:
            with _tracing:
                traced = _apply.trace(workers, stage, *arguments)
                started.append(_program_of(traced.jaxpr, workers)(traced))
            arguments.append(workers.shapes_of(traced.out_info))
        return cls(workers, stages, [program.result() for program in started])

    def __call__(self, *arguments: Any) -> Any:
        for stage, program in zip(self.stages, self.programs, strict=True):
            arguments += (program(self.workers, stage, *arguments),)
        return arguments[-1]


@functools.lru_cache(MAX_PROGRAMS)
def _program_of(jaxpr: Any, workers: Any) -> Callable[[Any], Future[Any]]:
    """JAX returns one jaxpr for all equal calls, so that is the key."""
    started: list[Future[Any]] = []

    def start(traced: Any) -> Future[Any]:
        if not started:
            started.append(_compiler.submit(traced.lower().compile, options(serial=True)))
        return started[0]

    return start
