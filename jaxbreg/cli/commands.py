"""What each command does with its parsed options. Each imports only what it needs."""

import argparse
import contextlib
import dataclasses
import os
import sys
from pathlib import Path

import jax

from jaxbreg.config import InputError

PAGE_BYTES = 4096


def run(options: argparse.Namespace) -> int:
    if options.no_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    _use_private_cache()
    if options.command == "study":
        from jaxbreg.cli.study import study

        study(options.config, options.out, options.strategy, options.scheduler)
        return 0
    if options.command == "verify":
        from jaxbreg.cli.verify import verify

        return verify(options.config, options.json)
    return _on_tables(options)


def _on_tables(options: argparse.Namespace) -> int:
    from jaxbreg.tables.files.source import Reading
    from jaxbreg.tables.report.markup import printable

    def note(text: str) -> None:
        print(f"jaxbreg: {printable(text)}", file=sys.stderr)

    if options.command == "compare":
        from jaxbreg.cli.compare import run_compare as command
    else:
        from jaxbreg.cli.weights import run_weights as command

    if options.weights_are and options.weights is None:
        raise InputError("--weights-are needs --weights COLUMN.")
    if options.weights_are == "counts" and getattr(options, "groups", None) is not None:
        raise InputError(
            "Counts are of independent observations, and cannot have --groups. If each row is one "
            "observation, use --weights-are sampling."
        )
    names = {field.name for field in dataclasses.fields(Reading)}
    given = {name: value for name, value in vars(options).items() if name in names}
    try:
        return command(options, Reading(note=note, **given))
    except ValueError as error:  # The estimators raise this for bad input.
        raise InputError(printable(error)) from None


def _use_private_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has other instructions."""
    values = jax.config.values
    if not values["jax_enable_compilation_cache"] or values["jax_compilation_cache_dir"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbreg"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if sys.platform != "win32":  # Whoever can write to the cache can run code as its user.
            if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
                raise OSError(f"{folder} belongs to another user")
            if folder.stat().st_mode & 0o022:
                raise OSError(f"other users can write to {folder}")
    except (OSError, RuntimeError) as error:
        print(f"jaxbreg: running without a compile cache: {error}", file=sys.stderr)
        return
    # JAX never replaces an entry that a crash or a full disk cut short, and warns in every run.
    # Such a file holds whole pages. A sound one seldom does, and is only compiled again.
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may have removed it.
            if entry.stat().st_size % PAGE_BYTES == 0:
                entry.unlink()
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
