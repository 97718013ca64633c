"""The command line's cache of compiled programs.

JAX's cache saves compiling a program, but only after tracing it, which takes as long as the fits
of Table 1. So the fast path's traces are stored too, and found by their arguments' types.
"""

import contextlib
import dataclasses
import functools
import gzip
import hashlib
import os
import pickle
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax import export

import jaxbreg as jb
from jaxbreg.applications.files import replacing
from jaxbreg.core.batch import programs


@contextlib.contextmanager
def private_cache() -> Iterator[None]:
    """Keep compiled programs in the user's cache folder, unless JAX has other instructions."""
    values = jax.config.values
    wanted = values["jax_enable_compilation_cache"] and not values["jax_compilation_cache_dir"]
    if not wanted or (folder := _private_folder()) is None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    plain, programs.trace = programs.trace, functools.partial(_stored_trace, folder)
    try:
        with warnings.catch_warnings():
            _discard_damaged_entries(folder)
            yield
    finally:
        programs.trace = plain


def _private_folder() -> Path | None:
    """Whoever can write to the cache can run code as its user."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbreg"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":
            if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
                raise OSError(f"{folder} belongs to another user")
            if folder.stat().st_mode & 0o022:
                raise OSError(f"other users can write to {folder}")
    except (OSError, RuntimeError) as error:
        print(f"jaxbreg: running without a compile cache: {error}", file=sys.stderr)
        return None
    return folder


def _discard_damaged_entries(folder: Path) -> None:
    """JAX keeps an entry that a crash or a full disk cut short, and warns of it in every run."""
    show = warnings.showwarning

    def on_warning(message: Any, *where: Any, **options: Any) -> None:
        failed = re.match(r"Error \w+ persistent compilation cache entry for '(\w+)'", str(message))
        if not failed:
            show(message, *where, **options)
            return
        for entry in folder.glob(f"{failed[1]}-*"):
            entry.unlink(missing_ok=True)

    warnings.showwarning = on_warning


def _stored_trace(folder: Path, fn: Callable[..., Any], *arguments: Any) -> Any:
    types = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type),
        arguments,
    )
    key = repr((fn.__name__, jax.tree.flatten(types), _surroundings()))
    path = folder / f"trace-{hashlib.sha256(key.encode()).hexdigest()}"
    try:
        exported = pickle.loads(gzip.decompress(path.read_bytes()))  # gzip has a checksum
    except (OSError, EOFError, zlib.error):
        exported = export.export(jax.jit(fn), platforms=["cpu"])(*types)
        # The rule for derivatives is a closure, and fits in a batch have none.
        stored = pickle.dumps(dataclasses.replace(exported, _get_vjp=None))
        with contextlib.suppress(OSError), replacing(path) as file:
            file.write(gzip.compress(stored, 1))
        exported = pickle.loads(stored)  # as later runs will see it, so that JAX's cache agrees
    return exported.call(*arguments)


@functools.cache
def _surroundings() -> list[Any]:
    """All that shapes a program besides its arguments."""
    sources = sorted(Path(jb.__file__).parent.rglob("*.py"))
    return [
        hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest(),
        [sys.version, *map(metadata.version, ("jax", "jaxlib", "numpy"))],
    ]
