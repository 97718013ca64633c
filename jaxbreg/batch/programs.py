"""Compiling the stages of a batch, side by side and ahead of the threads that run them."""

import functools
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import jax
from jax import Array
from jax.stages import Compiled
from jax.tree_util import Partial, PyTreeDef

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
# JAX traces this again whenever a setting that affects traces has changed, so its jaxpr names them.
_settings = jax.jit(lambda: ())


class Pipeline(NamedTuple):
    """Compiled stages. Each is called on its own arrays, the inputs and every earlier output."""

    workers: "Workers"
    constants: Sequence[list[Array]]
    programs: Sequence[Compiled]
    results: PyTreeDef

    @classmethod
    def compile(
        cls, workers: "Workers", stages: Sequence[Partial], inputs: Signature
    ) -> "Pipeline":
        """The stages, traced on this thread and so under its JAX settings, and then compiled."""
        settings, arguments, started = _settings.trace().jaxpr, [inputs], []
        flat = list(map(jax.tree.flatten, stages))
        for constants, structure in flat:
            stage = Signature(structure, tuple(map(_like, constants)))
            with _tracing:
                program, outputs = _started(settings, workers, stage, *arguments)
            started.append(program)
            arguments.append(outputs)
        programs = [program.result() for program in started]
        return cls(workers, [constants for constants, _ in flat], programs, outputs.structure)

    @expecting_nans()  # a chunk's unused slots hold any numbers
    def __call__(self, *inputs: PyTree) -> PyTree:
        arguments = [jax.tree.leaves(inputs)]
        for constants, program in zip(self.constants, self.programs, strict=True):
            arguments.append(program(constants, *arguments))
        return jax.tree.unflatten(self.results, arguments[-1])


@functools.lru_cache(MAX_PROGRAMS)
def _started(
    settings: Hashable, workers: "Workers", *arguments: Signature
) -> tuple[Future[Compiled], Signature]:
    """A stage's program on lists of leaves, which are quick to pass, and its output's shapes."""
    structures = []

    def on_leaves(*leaves: list[Array]) -> list[Array]:
        stage, inputs, *earlier = map(jax.tree.unflatten, [a.structure for a in arguments], leaves)
        results, structure = jax.tree.flatten(workers.apply(stage, *inputs, *earlier))
        structures.append(structure)
        return results

    traced = jax.jit(on_leaves).trace(*(list(argument.leaves) for argument in arguments))
    program = _compiler.submit(traced.lower().compile, compiler_options(True))
    return program, Signature(structures[0], tuple(workers.shapes_of(traced.out_info)))


def _like(leaf: Array) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def forget_programs() -> None:
    _started.cache_clear()
