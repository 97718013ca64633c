"""Where the command line keeps JAX's cache of compiled programs."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

PAGE_BYTES = 4096


@contextlib.contextmanager
def private_cache() -> Iterator[None]:
    """Keep compiled programs in the user's cache folder, unless JAX has other instructions."""
    values = jax.config.values
    wanted = values["jax_enable_compilation_cache"] and not values["jax_compilation_cache_dir"]
    if wanted and (folder := _private_folder()):
        _discard_cut_entries(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    yield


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


def _discard_cut_entries(folder: Path) -> None:
    """JAX never replaces an entry that a crash or a full disk cut short, and warns in every run.

    Such a file holds a whole number of pages. A sound one seldom does, and is only compiled again.
    """
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if entry.stat().st_size % PAGE_BYTES == 0:
                entry.unlink()
