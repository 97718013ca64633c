"""`jax.jit`, with the precision, sharding and compiler options that jaxbreg's programs need."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import AbstractMesh
from jax.tree_util import PyTreeDef

from jaxbreg.core.numerics.device import (
    FOR_A_CPU,
    WIDE_BATCH,
    exact_precision,
    on_gpu,
    platform_in_use,
)
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.sums import LOOP_EMITTER
from jaxbreg.core.numerics.tracing import Opened, Trace, filled

T = TypeVar("T")

MAX_PROGRAMS = 128  # kept in memory, for each function
#: Whether the program being traced will run on many replicates, and so repays more compiling.
IN_BATCH = jax.make_user_context(default_value=False)

# YNNPACK's fused reductions give wrong sums on the CPU in jax 0.10.2 (jax-ml/jax#39103), and can
# crash in 0.11.0. Its plain matrix products are sound. This can go once both are unsupported.
SAFE = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

# These suit a CPU's loops of small kernels, which lose more by moving between cores than they gain.
SERIAL = {
    # This pass spreads a kernel over cores. Only optional passes may go here: XLA aborts the
    # process on what a needed one would have removed.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_prefer_vector_width": 512,
    # These shorten compiling. The last, which halves it, went in jax 0.11.
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 2,
    "xla_cpu_use_fusion_emitters": False,
}


class Signature(NamedTuple):
    """What a call is compiled for: a pytree's structure, and a description of each leaf.

    As a dict's key it also tells apart classes that a user has given to `register_dataclass`.
    Their trees are equal, but the hashes are not.
    """

    structure: PyTreeDef
    leaves: tuple[Hashable, ...]

    @classmethod
    def of(cls, descriptions: PyTree) -> "Signature":
        leaves, structure = jax.tree.flatten(descriptions)
        return cls(structure, tuple(leaves))


class Jitted(Generic[T]):
    """`jax.jit`, which takes the constants of each `Trace` as arguments, and keeps few programs.

    Under a caller's transform the options are left out: JAX takes them only at the top level.
    """

    def __init__(self, fn: Callable[..., T], static: Sequence[int], serial: bool) -> None:
        functools.update_wrapper(self, fn)
        self._fn, self._static, self._serial = fn, static, serial
        # JAX's caches refer weakly to a function, so its programs are freed once it is dropped.
        self._kept = functools.lru_cache(MAX_PROGRAMS)(self._jit)

    def __call__(self, *arguments: PyTree) -> T:
        jitted, leaves, traces = self._look_up(arguments)
        require_narrow_integers(leaves)
        if mesh := _explicit_mesh(leaves):
            return filled(_on_mesh(mesh, jitted(None), leaves), traces)
        return filled(jitted(platform_in_use() if at_top_level() else None)(*leaves), traces)

    def eval_shape(self, *arguments: PyTree) -> T:
        jitted, leaves, traces = self._look_up(arguments)
        return filled(jitted(None).eval_shape(*leaves), traces)

    def _look_up(
        self, arguments: Sequence[PyTree]
    ) -> tuple[Callable[[str | None], Any], list[Array], Sequence[Trace]]:
        opened = Opened([None if i in self._static else tree for i, tree in enumerate(arguments)])
        leaves, structure = jax.tree.flatten(opened)
        signature = Signature(structure, tuple(getattr(leaf, "shape", ()) for leaf in leaves))
        return self._kept(signature, *(arguments[i] for i in self._static)), leaves, opened.traces

    def _jit(self, signature: Signature, *static: Hashable) -> Callable[[str | None], Any]:
        """Maps a top-level call's platform, or else None, to the jitted function of the leaves."""
        settings = dict(zip(self._static, static, strict=True))

        @in_full_precision
        def call(*arguments: PyTree) -> T:
            return self._fn(*(settings.get(i, tree) for i, tree in enumerate(arguments)))

        @functools.cache
        def jitted(platform: str | None) -> Callable[..., T]:
            def body(*leaves: Array) -> T:
                with for_our_options(self._serial) if platform else contextlib.nullcontext():
                    return jax.tree.unflatten(signature.structure, leaves).apply(call)

            body.__name__ = getattr(self._fn, "func", self._fn).__name__
            options = compiler_options(self._serial) if platform else None
            return jax.jit(body, compiler_options=options)

        return jitted


def jit(
    fn: Callable[..., T], static_argnums: int | tuple[int, ...] = (), serial: bool = False
) -> Jitted[T]:
    return Jitted(fn, np.atleast_1d(static_argnums).tolist(), serial)


def require_narrow_integers(tree: object) -> None:
    """Refuse a NumPy integer that JAX would silently wrap to 32 bits, as it does with x64 off."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "iu":
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            if dtype != leaf.dtype and (wrapped := leaf.astype(dtype) != leaf).any():
                raise ValueError(
                    f"{dtype} cannot hold {np.extract(wrapped, leaf)[0]}. Subtract an offset or "
                    "convert to floats, or call jax.config.update('jax_enable_x64', True) first."
                )


def _explicit_mesh(leaves: Sequence[Array]) -> AbstractMesh | None:
    """The caller's mesh or that of an argument, if it has Explicit axes."""
    arrays = (leaf for leaf in leaves if _may_have_mesh(leaf))
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def _may_have_mesh(leaf: object) -> bool:
    """A first test, which is far quicker than asking JAX for the leaf's type."""
    if isinstance(leaf, jax.core.Tracer):
        return True
    return isinstance(leaf, jax.Array) and isinstance(leaf.sharding, jax.NamedSharding)


def _on_mesh(mesh: AbstractMesh, fn: Callable[..., T], leaves: Sequence[Array]) -> T:
    with jax.sharding.use_abstract_mesh(mesh):
        try:
            return _resharded(fn, True, leaves)
        except ValueError:  # a user's function closes over an array with Explicit axes
            return _resharded(fn, False, leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _resharded(fn: Callable[..., T], auto: bool, leaves: Sequence[Array]) -> T:
    """`fn` with its sharding left to the compiler or all replicated, so that loops keep theirs."""
    if auto:
        return jax.sharding.auto_axes(lambda leaves: fn(*leaves), out_sharding=jax.P())(leaves)
    return fn(*(jax.sharding.reshard(leaf, jax.P()) for leaf in leaves))


def in_full_precision(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn` with exact matrix products."""

    @functools.wraps(fn)
    def call(*arguments: object, **options: object) -> T:
        with jax.default_matmul_precision(exact_precision()):
            return fn(*arguments, **options)

    return call


@contextlib.contextmanager
def expecting_nans() -> Iterator[None]:
    """Turn off JAX's checks for NaN and inf, for results in which they are valid answers."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def compiler_options(serial: bool) -> dict[str, Any]:
    return accepted_options(serial and platform_in_use() == "cpu")


@functools.cache
def accepted_options(serial: bool) -> dict[str, Any]:
    """The options that this release of XLA accepts. It refuses those that it has retired."""
    wanted = SAFE | SERIAL if serial else SAFE
    if _accepted(wanted):
        return wanted
    return {name: value for name, value in wanted.items() if _accepted({name: value})}


@contextlib.contextmanager
def for_our_options(serial: bool = True) -> Iterator[None]:
    """The context in which to trace a program that we compile, with the SERIAL options or not."""
    by_loops = "xla_cpu_use_fusion_emitters" in compiler_options(serial and not on_gpu())
    with LOOP_EMITTER(by_loops), FOR_A_CPU(jax.default_backend() == "cpu" and not on_gpu()):
        yield


@contextlib.contextmanager
def for_a_batch(wide: bool) -> Iterator[None]:
    """The context in which to trace one replicate's function, for the GPU strategy or the CPU's."""
    device = jax.default_device.value if wide else jax.local_devices(backend="cpu")[0]
    with jax.default_device(device), WIDE_BATCH(wide), for_our_options(not wide), IN_BATCH(True):
        yield


def _accepted(options: dict[str, Any]) -> bool:
    try:
        jax.jit(lambda: ()).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def stored(tree: T) -> T:
    """The same values, computed once, where a CPU would repeat their arithmetic in a later loop.

    XLA removes optimisation barriers before it fuses, but it never fuses across a conditional. The
    barriers here only keep the conditional from being simplified away.
    """
    if on_gpu():
        return tree
    hidden = lax.optimization_barrier
    return lax.cond(hidden(True), lambda: hidden(tree), lambda: jax.tree.map(jnp.zeros_like, tree))


def at_top_level() -> bool:
    """Whether no JAX transform encloses the caller."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_eager(tree: object) -> bool:
    """Whether Python can read the values of `tree`, and of what is computed from it."""
    return at_top_level() and not is_traced(tree)
