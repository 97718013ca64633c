"""The command line's cache of compiled programs."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import jax


def use_private_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has other instructions."""
    values = jax.config.values
    if values["jax_compilation_cache_dir"] or not values["jax_enable_compilation_cache"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbreg"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(folder)
    except (OSError, RuntimeError) as error:
        print(f"jaxbreg: running without a compile cache: {error}", file=sys.stderr)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _replace_damaged_entries(folder)


def _require_private(folder: Path) -> None:
    """Whoever can write to the cache can run code as its user."""
    if sys.platform == "win32":
        return
    if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
        raise OSError(f"{folder} belongs to another user")
    if folder.stat().st_mode & 0o022:
        raise OSError(f"other users can write to {folder}")


def _replace_damaged_entries(folder: Path) -> None:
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
