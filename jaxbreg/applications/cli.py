"""The `jaxbreg` command."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

import jaxbreg as jb
from jaxbreg.applications import cluster
from jaxbreg.applications.compile_cache import private_cache
from jaxbreg.applications.config import InputError
from jaxbreg.applications.study.command import study
from jaxbreg.applications.verify.command import verify


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("jaxbreg", description=jb.__doc__)
    parser.add_argument("--version", action="version", version=jb.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("study", help="run a simulation study of L1 estimators")
    command.add_argument("config", type=Path, help="a TOML file, such as configs/table1.toml")
    command.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the results")
    command.add_argument(
        "--strategy",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="how to batch the fits; by default, to suit JAX's backend",
    )
    group = command.add_argument_group(
        "several processes", "Give an address. JAX detects the rest under Slurm, MPI or Kubernetes."
    )
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--rank", type=int, metavar="K", help="this one's number, from 0")
    group.add_argument(
        "--listen", metavar="HOST:PORT", help="where process 0 listens; --coordinator by default"
    )
    command.set_defaults(run=_study)

    command = commands.add_parser("verify", help="check the paper's theorems numerically")
    command.add_argument("config", type=Path, nargs="?", help="a TOML file of other settings")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.set_defaults(run=lambda options: verify(options.config, options.json))

    for command in commands.choices.values():
        command.add_argument("--no-cache", action="store_true", help="use no compile cache")

    options = parser.parse_args(arguments)
    if options.no_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    gc.freeze()  # JAX's own objects live for ever, and scanning them slows tracing by a fifth
    try:
        with private_cache():
            return options.run(options) or 0
    except (InputError, OSError, MemoryError) as error:
        print(f"jaxbreg: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxbreg: interrupted", file=sys.stderr)
        return 130


def _study(options: argparse.Namespace) -> None:
    joined = cluster.join(options.coordinator, options.listen, options.processes, options.rank)
    study(options.config, options.out, options.strategy, joined)
