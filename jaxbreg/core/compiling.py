"""`jax.jit`, with the compiler options that jaxbreg's programs need."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import get_opaque_trace_state

F = TypeVar("F", bound=Callable[..., Any])

# YNNPACK's fused reductions give wrong sums on the CPU in jax 0.10.2 (jax-ml/jax#39103), and can
# crash in 0.11.0. Its plain matrix products are sound. This can go once both are unsupported.
SAFE = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def jit(fn: F, static_argnums: int | tuple[int, ...] = ()) -> F:
    """Under a caller's transform the options are left out: JAX takes them only at the top level."""
    nested = jax.jit(fn, static_argnums=static_argnums)
    top = jax.jit(fn, static_argnums=static_argnums, compiler_options=SAFE)

    @functools.wraps(fn)
    def call(*arguments: Any) -> Any:
        return (top if at_top_level() else nested)(*arguments)

    return cast(F, call)


def at_top_level() -> bool:
    """Whether no JAX transform encloses the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()
