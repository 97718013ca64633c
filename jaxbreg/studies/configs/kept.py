"""Traces that are kept beside JAX's compiled programs.

JAX finds a program in its cache by the program's text, so each run would trace the fits again.
A config's estimators are all jaxbreg's own code, so a digest of that code can name their traces.
"""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path

import jax
import jaxlib
from jax import Array, export

from jaxbreg import __version__
from jaxbreg.atomic import replacing
from jaxbreg.core.numerics.compiling import IN_BATCH
from jaxbreg.core.numerics.device import WIDE_BATCH
from jaxbreg.core.numerics.lapack import one_matrix_at_a_time
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import Trace

# Programs are cached by their traces. An exported function's are equal only under one `jit`.
_loaded: dict[Path, Callable[..., tuple[Array, ...]]] = {}


def kept(fn: Callable[..., tuple[Array, ...]], *arguments: PyTree) -> tuple[Array, ...]:
    """`fn(*arguments)`, which in a CPU's batch replays the trace of an earlier run."""
    options = dict(jax.config.values)
    folder = options["jax_enable_compilation_cache"] and options["jax_compilation_cache_dir"]
    # A wide batch is a `vmap`, which an exported function does not support.
    if not folder or not IN_BATCH.value or WIDE_BATCH.value:
        return fn(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    call = fn.__name__, structure, list(map(jax.typeof, leaves))
    name = hashlib.sha256(repr((_code(), options, call)).encode()).hexdigest()
    if (path := Path(folder, f"{name}-trace")) not in _loaded:
        try:
            content = zlib.decompress(path.read_bytes())
        except (OSError, zlib.error):  # The file is missing or damaged.
            trace = Trace(lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), *leaves)
            jitted = jax.jit(one_matrix_at_a_time(trace))
            content = bytes(export.export(jitted, platforms=["cpu"])(*leaves).serialize())
            with contextlib.suppress(OSError), replacing(path) as file:
                file.write(zlib.compress(content))
        _loaded[path] = jax.jit(export.deserialize(bytearray(content)).call)
    return _loaded[path](*leaves)


@functools.cache
def _code() -> tuple[str, ...]:
    """The versions that make a trace, and a digest of jaxbreg's source, which may be edited."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    return jax.__version__, jaxlib.__version__, __version__, digest
