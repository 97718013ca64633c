"""How the fast path's programs are compiled and called."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_OPTIONS: dict[str, Any] = {
    # Misled by the size of the buffers, the first pass spreads each tile over threads and halves
    # the speed. The second takes a fifth of the compile time and gains nothing here.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,while-loop-invariant-code-motion",
    # Both of these hand tiny kernels to other cores, which are busy with chunks of their own.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_parallel_codegen_split_count": 1,  # splitting costs more than it saves
    "xla_cpu_prefer_vector_width": 512,
}


def trace(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Every program is traced through here. The command line puts its cache in this place."""
    return fn(*arguments)


def program(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, tuned for many small kernels on one core."""
    body = functools.wraps(fn)(lambda *arguments: trace(fn, *arguments))
    jitted = functools.cache(lambda: jax.jit(body, compiler_options=_known_options()))
    return lambda *arguments: jitted()(*arguments)


@functools.cache
def _known_options() -> dict[str, Any]:
    """XLA retires options from release to release, and refuses those that it no longer has."""
    known = dict(_OPTIONS)
    while True:
        try:
            jax.jit(lambda: 0).lower().compile(known)
            return known
        except jax.errors.JaxRuntimeError as error:
            if not (refused := [name for name in known if name in str(error)]):
                raise
            del known[refused[0]]
