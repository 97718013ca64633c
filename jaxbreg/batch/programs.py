"""Compiling the stages of a batch, side by side and ahead of the threads that run them."""

import functools
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.stages import Compiled, Wrapped
from jax.tree_util import Partial

from jaxbreg.core.numerics.compiling import (
    MAX_PROGRAMS,
    Signature,
    compiler_options,
    expecting_nans,
)
from jaxbreg.core.numerics.pytree import PyTree

if TYPE_CHECKING:
    from jaxbreg.batch.map_batch import Workers

_compiler = ThreadPoolExecutor(4)
# Tracing holds the GIL. Callers that take turns at it start their compilations sooner.
_tracing = threading.RLock()


class Pipeline(NamedTuple):
    """Compiled stages. Each is called on the workers, the inputs and every earlier output."""

    workers: "Workers"
    stages: Sequence[Partial]
    programs: Sequence[Compiled]

    @classmethod
    def compile(
        cls, workers: "Workers", stages: Sequence[Partial], inputs: Sequence[PyTree]
    ) -> "Pipeline":
        """The stages, traced on this thread and so under its JAX settings, and then compiled."""
        arguments, started = list(workers.shapes_of(inputs)), []
        for stage in stages:
            with _tracing:
                apply, programs = _kept(Signature.of((workers, stage, arguments))[0])
                traced = apply.trace(workers, stage, *arguments)
                if traced.jaxpr not in programs:
                    lowered = traced.lower()
                    programs[traced.jaxpr] = _compiler.submit(
                        lowered.compile, compiler_options(True)
                    )
                started.append(programs[traced.jaxpr])
            arguments.append(workers.shapes_of(traced.out_info))
        return cls(workers, stages, [program.result() for program in started])

    @expecting_nans()  # a chunk's unused slots hold any numbers
    def __call__(self, *arguments: PyTree) -> PyTree:
        for stage, program in zip(self.stages, self.programs, strict=True):
            arguments += (program(self.workers, stage, *arguments),)
        return arguments[-1]


@functools.lru_cache(MAX_PROGRAMS)
def _kept(signature: Signature) -> tuple[Wrapped, dict[ClosedJaxpr, Future[Compiled]]]:
    """A function to trace, and its programs by jaxpr. JAX gives equal calls the same jaxpr."""
    return jax.jit(lambda workers, stage, *arguments: workers.apply(stage, *arguments)), {}


def forget_programs() -> None:
    _kept.cache_clear()
