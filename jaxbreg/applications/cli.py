"""The `jaxbreg` command."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import jaxbreg as jb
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
    command.set_defaults(run=lambda options: study(options.config, options.out))

    command = commands.add_parser("verify", help="check the paper's theorems numerically")
    command.add_argument("config", type=Path, nargs="?", help="a TOML file of other settings")
    command.add_argument("--json", action="store_true", help="print one JSON object")
    command.set_defaults(run=lambda options: verify(options.config, options.json))

    options = parser.parse_args(arguments)
    gc.freeze()  # JAX's own objects live for ever, and scanning them slows tracing by a fifth
    try:
        return options.run(options) or 0
    except (InputError, OSError, MemoryError) as error:
        print(f"jaxbreg: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxbreg: interrupted", file=sys.stderr)
        return 130
