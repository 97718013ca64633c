"""The `jaxbreg` command. Parsing needs no JAX, and each command imports only what it needs."""

import argparse
import contextlib
import csv
import dataclasses
import gc
import io
import os
import stat
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxbreg
from jaxbreg.config import InputError

FILES = (
    "Tables are CSV, TSV, .xlsx, JSON Lines, Parquet or .npy, plain or in gzip. "
    "The name - is standard input."
)
PAGE_BYTES = 4096


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(_parser().parse_args(arguments))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        # Python flushes both again at exit.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141  # A shell reports this for SIGPIPE.


def _run(options: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A console may lack some letters.
    # The commands keep every core busy themselves, and BLAS's own threads would only wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # JAX's objects live for ever. Scanning them again and again slows importing and tracing.
    gc.set_threshold(200_000)
    try:
        _set_compile_cache(options.no_cache)
        gc.freeze()
        return _command(options)
    except BrokenPipeError:
        raise
    except (InputError, ModuleNotFoundError, OSError, MemoryError) as error:
        print(f"jaxbreg: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxbreg: interrupted", file=sys.stderr)
        return 130


def _command(options: argparse.Namespace) -> int:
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


def _set_compile_cache(is_off: bool) -> None:
    """Keep compiled programs in the user's cache folder, unless JAX has other instructions."""
    import jax

    if is_off:
        jax.config.update("jax_enable_compilation_cache", False)
    values = jax.config.values
    if not values["jax_enable_compilation_cache"] or values["jax_compilation_cache_dir"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxbreg"
        folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
        if sys.platform != "win32":  # Whoever can write to the cache can run code as its user.
            if {folder.lstat().st_uid, folder.stat().st_uid} != {os.getuid()}:
                raise OSError(f"{folder} belongs to another user")
            if folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("jaxbreg", description=jaxbreg.__doc__)
    parser.add_argument("--version", action="version", version=jaxbreg.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_table_commands(commands)
    _add_research_commands(commands)
    for command in commands.choices.values():
        command.add_argument("--no-cache", action="store_true", help="use no compile cache")
    return parser


def _add_table_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    compare = commands.add_parser(
        "compare", help="say whether, how much and where tables differ", epilog=FILES
    )
    compare.add_argument("a", type=Path, metavar="A", help="a table, which is the reference")
    compare.add_argument(
        "b", type=Path, metavar="B", nargs="*", help="another, or several for a row each"
    )
    compare.add_argument("--by", metavar="COLUMN", help="split A by this column's values")
    compare.add_argument(
        "--reference", metavar="VALUE", help="the value of --by to compare with, if not the first"
    )
    compare.add_argument(
        "--groups", metavar="COLUMN", help="labels of rows that depend on each other"
    )
    compare.add_argument("--json", action="store_true", help="print one JSON object")
    compare.add_argument(
        "--fail-above",
        type=_distance,
        metavar="X",
        help="exit 1 if the whole 95%% interval is above X, or a table lacks a column",
    )
    compare.add_argument(
        "--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf figure"
    )
    compare.add_argument(
        "--report", type=Path, metavar="FILE", help="write a .html page that stands alone"
    )
    compare.add_argument(
        "--permutations",
        type=int,
        metavar="N",
        help="999, or 199 for many rows, or 100 for each of many samples",
    )

    weights = commands.add_parser(
        "weights", help="weight one table's rows to match another", epilog=FILES
    )
    weights.add_argument("source", type=Path, metavar="SOURCE", help="the table to weight")
    weights.add_argument("target", type=Path, metavar="TARGET", help="the table to match")
    weights.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a .csv, .tsv or .parquet file"
    )
    weights.add_argument(
        "--cap", type=_cap, default="auto", metavar="W", help="the largest weight, none or auto"
    )

    for command in compare, weights:
        command.add_argument(
            "--seed", type=int, default=0, metavar="N", help="for the random choices"
        )
        command.add_argument("--weights", metavar="COLUMN", help="survey weights or counts")
        command.add_argument(
            "--weights-are", choices=["counts", "sampling"], help="needed for whole numbers"
        )
        command.add_argument(
            "--sheet",
            action="append",
            default=[],
            dest="sheets",
            metavar="NAME",
            help="of workbooks; once, or once for each file",
        )
        group = command.add_argument_group("columns", "NAMES are separated by commas.")
        for option, text in [
            ("--columns", "use these alone, even identifiers and batches' times"),
            ("--ignore", "leave these out"),
            ("--categories", "read these as categories"),
        ]:
            group.add_argument(option, type=_names, action="extend", metavar="NAMES", help=text)
        command.set_defaults(ignore=[], categories=[])
        group = command.add_argument_group("text files", "Needed only where a file leaves doubt.")
        group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or ,")
        group.add_argument("--dates", choices=["dmy", "mdy", "ymd"], help="the order in 01/02/2024")
        group.add_argument(
            "--missing", action="append", default=[], metavar="TEXT", help="a missing cell"
        )
        group.add_argument("--delimiter", type=_delimiter, metavar="CHAR", help="such as ; or tab")
        group.add_argument(
            "--encoding", type=_encoding, metavar="NAME", help="if not Unicode, such as cp1251"
        )
        group.add_argument("--skip", type=_count, metavar="N", help="the lines above the header")


def _add_research_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    command = commands.add_parser("study", help="run a simulation study of L1 estimators")
    command.add_argument(
        "config", type=Path, help="a TOML file, or the name of a shipped one, such as table1"
    )
    command.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    command.add_argument(
        "--strategy",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="how to batch the fits; by default, to suit JAX's backend",
    )
    command.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run on a Dask cluster: its scheduler's address, or the scheduler's file",
    )

    command = commands.add_parser("verify", help="check the paper's theorems numerically")
    command.add_argument("config", type=Path, nargs="?", help="a TOML file of other settings")
    command.add_argument("--json", action="store_true", help="print one JSON object")


def _names(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True)) or [""]


def _distance(text: str) -> float:
    if not 0 <= float(text) <= 2:
        raise argparse.ArgumentTypeError(f"an L1 distance is from 0 to 2, not {text}")
    return float(text)


def _cap(text: str) -> float | str | None:
    return {"auto": "auto", "none": None}[text] if text in ("auto", "none") else float(text)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number, 0 or more, not {text!r}")
    return int(text)


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an encoding of text") from None
    return text


def _delimiter(text: str) -> str:
    if len(mark := "\t" if text in ("tab", r"\t") else text) != 1 or mark in '"\r\n':
        raise argparse.ArgumentTypeError(f"give one character or tab, not {text!r}")
    return mark
