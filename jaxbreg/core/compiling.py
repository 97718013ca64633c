"""`jax.jit`, with the precision, sharding and compiler options that jaxbreg's programs need."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxbreg.core.pytree import Frozen

T = TypeVar("T")

# YNNPACK's fused reductions give wrong sums on the CPU in jax 0.10.2 (jax-ml/jax#39103), and can
# crash in 0.11.0. Its plain matrix products are sound. This can go once both are unsupported.
SAFE = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

# For a CPU's loops of small kernels, which lose more by moving to another core than they gain.
SERIAL = {
    # Only optional passes may go here: XLA aborts the process on what a needed one would have
    # removed. The first spreads a kernel over cores, and the second is slow and gains nothing.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,while-loop-invariant-code-motion",
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_prefer_vector_width": 512,
    # These shorten compiling. The last, which halves it, went in jax 0.11.
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 2,
    "xla_cpu_use_fusion_emitters": False,
}


def jit(
    fn: Callable[..., T], static_argnums: int | tuple[int, ...] = (), serial: bool = False
) -> Callable[..., T]:
    """Under a caller's transform the options are left out: JAX takes them only at the top level."""
    body = in_full_precision(fn)
    nested = jax.jit(body, static_argnums=static_argnums)

    @functools.cache
    def top() -> Callable[..., Any]:
        return jax.jit(body, static_argnums=static_argnums, compiler_options=options(serial))

    @functools.wraps(fn)
    def call(*arguments: Any) -> T:
        if not (mesh := explicit_mesh(arguments)):
            return (top() if at_top_level() else nested)(*arguments)
        static = np.atleast_1d(static_argnums)
        hashed = [Frozen(one) if i in static else one for i, one in enumerate(arguments)]
        with jax.sharding.use_abstract_mesh(mesh):
            try:
                return _on_mesh(nested, True, hashed)
            except ValueError:  # a user's function closes over an array with Explicit axes
                return _on_mesh(nested, False, hashed)

    return call


def explicit_mesh(arguments: Any) -> Any:
    """The caller's mesh or that of an argument, if it has Explicit axes."""
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if _may_have_mesh(leaf))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _may_have_mesh(leaf: Any) -> bool:
    """Far quicker than asking for its type."""
    if isinstance(leaf, jax.core.Tracer):
        return True
    return isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_mesh(fn: Callable[..., Any], auto: bool, arguments: Any) -> Any:
    """A loop's state must keep its sharding: leave that to the compiler, or replicate it all."""

    def call(arguments: Any) -> Any:
        return fn(*(one.value if isinstance(one, Frozen) else one for one in arguments))

    if auto:
        return jax.sharding.auto_axes(call, out_sharding=jax.P())(arguments)
    return call(jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, jax.P()), arguments))


def in_full_precision(fn: Callable[..., T]) -> Callable[..., T]:
    """By default a GPU rounds the float32 inputs of a matrix product to TF32."""

    @functools.wraps(fn)
    def call(*arguments: Any, **options: Any) -> T:
        with jax.default_matmul_precision("highest"):
            return fn(*arguments, **options)

    return call


@functools.cache
def options(serial: bool) -> dict[str, Any]:
    """Those that this release of XLA has. It retires some, and then refuses them."""
    wanted = SAFE | SERIAL if serial and jax.default_backend() == "cpu" else SAFE
    if _accepted(wanted):
        return wanted
    return {name: value for name, value in wanted.items() if _accepted({name: value})}


def _accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def at_top_level() -> bool:
    """Whether no JAX transform encloses the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_eager(tree: Any) -> bool:
    """Whether Python can read the values of `tree`, and of what is computed from it."""
    return at_top_level() and not is_traced(tree)
