"""The CPU strategy: each core takes a chunk of replicates, and fits them one by one."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, PyTreeDef
from threadpoolctl import ThreadpoolController

from jaxbreg.batch.programs import Pipeline
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.compiling import Signature, for_a_batch
from jaxbreg.core.numerics.pytree import PyTree

T = TypeVar("T")
Result = TypeVar("Result")

_blas_lock, _blas_limit, _blas_callers = threading.Lock(), contextlib.ExitStack(), 0


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Cores:
    """Workers that take chunks of up to `size` replicates, on threads."""

    size: int
    chunk_bytes: ClassVar[int] = 2**21  # about the size of a core's cache

    @classmethod
    def for_replicates(cls, count: int, replicate_bytes: int) -> Self:
        """Workers whose size hardly depends on the count, so that other counts do not compile."""
        most = 64 if count < 4096 else 256
        return cls(min(most, max(1, cls.chunk_bytes // max(replicate_bytes, 1))))

    def apply(self, stage: Partial, *arguments: PyTree) -> PyTree:
        with for_a_batch(wide=False):
            return stage(self, *arguments)

    def each(self, fn: Callable[..., T], active: Array, *arguments: PyTree) -> T:
        """`fn` of the replicates that are `active`, which come first in a chunk."""
        if len(active) == 1:  # a long replicate is not copied in and out
            result = fn(*jax.tree.map(lambda part: part[0], arguments))
            return jax.tree.map(lambda part: jnp.asarray(part)[None], result)
        # With `jit`, one trace serves both to find the shapes and as the loop's body.
        at_slot = jax.jit(
            lambda index: fn(*jax.tree.map(lambda part: _row(part, index), arguments))
        )

        def fill(index: Array, results: T) -> T:
            return jax.tree.map(
                lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, index, 0),
                results,
                at_slot(index),
            )

        first = jnp.zeros((), jnp.uint32)
        empty = jax.tree.map(
            lambda like: jnp.zeros((len(active), *like.shape), like.dtype),
            at_slot.eval_shape(first),
        )
        return lax.fori_loop(first, active.sum(dtype=first.dtype), fill, empty)

    def shapes_of(self, tree: PyTree) -> PyTree:
        return jax.tree.map(shape_of, tree)

    @contextlib.contextmanager
    def laid_out(self, replicates: PyTree) -> Iterator[PyTree]:
        """The stages' input for some replicates."""
        yield in_slots(replicates, self.size)

    @property
    def capacity(self) -> int:
        """The most replicates that a chunk holds."""
        return self.size

    def share(self, count: int) -> int:
        """How many of these replicates go in each chunk. Each costs Python a millisecond."""
        return even_share(-(-count // cores()), self.capacity)

    def run(
        self, stages: Sequence[Partial], arguments: PyTree, indices: np.ndarray
    ) -> list[PyTree]:
        """The last stage's results for consecutive chunks of these replicates, on the host."""
        stages, arguments = jax.device_get((stages, arguments))
        # Once glibc has freed a block this large it reuses smaller ones, which saves page faults.
        np.empty(2**25 - 2**20, np.uint8)

        def run_chunk(chosen: np.ndarray) -> PyTree:
            with self.laid_out(replicates_at(arguments, chosen)) as chunk:
                results = pipeline(np.arange(self.size) < len(chosen), chunk)
                return jax.tree.map(lambda part: np.asarray(part)[: len(chosen)], results)

        share = self.share(len(indices))
        chunks = [indices[first : first + share] for first in range(0, len(indices), share)]
        leaves, structure = jax.tree.flatten(arguments)
        like = _chunk_shapes(
            self, structure, tuple((a.shape[1:], shape_of(a).dtype) for a in leaves)
        )
        with jax.set_mesh(None), jax.default_device(jax.local_devices(backend="cpu")[0]):
            pipeline = Pipeline.compile(self, stages, like)
            with one_blas_thread():
                return map_in_threads(run_chunk, chunks)


@functools.lru_cache(64)
def _chunk_shapes(workers: Cores, structure: PyTreeDef, shapes: Sequence[tuple]) -> Signature:
    """The shapes of a chunk's mask and data. They come from laying one out, which can be slow."""
    ones = jax.tree.unflatten(structure, [np.ones((1, *shape), dtype) for shape, dtype in shapes])
    with workers.laid_out(ones) as chunk:
        return Signature.of(workers.shapes_of((np.zeros(workers.size, bool), chunk)))


def shape_of(
    part: Array | np.ndarray, sharding: jax.NamedSharding | None = None
) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(part.dtype)
    return jax.ShapeDtypeStruct(part.shape, dtype, sharding=sharding)


def _row(part: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(part, index, keepdims=False)


def replicates_at(tree: T, indices: np.ndarray) -> T:
    """Some replicates. Consecutive ones are not copied."""
    consecutive = (np.diff(indices) == 1).all()
    chosen = slice(indices[0], indices[-1] + 1) if consecutive else indices
    return jax.tree.map(lambda part: part[chosen], tree)


def put_at(tree: T, indices: np.ndarray, new: T) -> None:
    """Overwrite some replicates of a tree of host arrays."""
    for part, rows in zip(jax.tree.leaves(tree), jax.tree.leaves(new), strict=True):
        part[indices] = rows


def in_slots(tree: T, size: int) -> T:
    """Host arrays, followed by zeros up to `size` along their first axis."""

    def filled(part: np.ndarray) -> np.ndarray:
        if len(part) == size:
            return part
        slots = np.zeros((size, *part.shape[1:]), part.dtype)
        slots[: len(part)] = part
        return slots

    return jax.tree.map(filled, tree)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(fn: Callable[[T], Result], items: Sequence[T], spare: int = 0) -> list[Result]:
    """`fn` of each item, on every core, with the caller's choice of precision and device."""
    x64, device = jax.enable_x64.value, jax.default_device.value
    context = contextvars.copy_context()  # which holds NumPy's handling of errors

    def run(item: T) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):
            return context.copy().run(fn, item)

    with ThreadPoolExecutor(cores() + spare) as pool:
        return list(pool.map(run, items))


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """A context or a decorator. BLAS's idle threads would spin against XLA's.

    The limit is process-wide, so the last caller to leave lifts it.
    """
    global _blas_callers
    with _blas_lock:
        if not _blas_callers:
            _blas_limit.enter_context(
                _blas_libraries("scipy.linalg" in sys.modules).limit(limits=1)
            )
        _blas_callers += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_callers -= 1
            if not _blas_callers:
                _blas_limit.close()


@functools.cache
def _blas_libraries(with_scipy: bool) -> ThreadpoolController:
    """The BLAS libraries, which are slow to find. JAX loads SciPy's on first using LAPACK."""
    return ThreadpoolController().select(user_api="blas")
