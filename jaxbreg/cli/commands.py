"""What each command does with its parsed options. Each imports only what it needs."""

import argparse
import dataclasses

import jax

from jaxbreg.cli.compile_cache import private_cache
from jaxbreg.config import InputError


def run(options: argparse.Namespace) -> int:
    if options.no_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    command = {"compare": _on_tables, "weights": _on_tables, "study": _study, "verify": _verify}
    with private_cache():
        return command[options.command](options) or 0


def _on_tables(options: argparse.Namespace) -> int | None:
    from jaxbreg.cli.compare import run_compare
    from jaxbreg.cli.printing import note, printable
    from jaxbreg.cli.weights import run_weights
    from jaxbreg.tables.files.source import Reading

    if options.weights_are and options.weights is None:
        raise InputError("--weights-are needs --weights COLUMN.")
    if options.weights_are == "counts" and getattr(options, "groups", None) is not None:
        raise InputError(
            "Counts are of independent observations, and cannot have --groups. If each row is one "
            "observation, use --weights-are sampling."
        )
    names = {field.name for field in dataclasses.fields(Reading)}
    given = {name: value for name, value in vars(options).items() if name in names}
    command = run_compare if options.command == "compare" else run_weights
    try:
        return command(options, Reading(note=note, **given))
    except ValueError as error:  # The estimators raise this for bad input.
        raise InputError(printable(error)) from None


def _study(options: argparse.Namespace) -> None:
    from jaxbreg.cli.study import study

    study(options.config, options.out, options.strategy, options.scheduler)


def _verify(options: argparse.Namespace) -> int:
    from jaxbreg.cli.verify import verify

    return verify(options.config, options.json)
