"""What each command does with its parsed options. Each imports only what it needs."""

import argparse
import dataclasses
import gc

import jax

from jaxbreg.cli.compile_cache import private_cache
from jaxbreg.config import InputError
from jaxbreg.extras import require
from jaxbreg.tables.files.messages import as_input_errors
from jaxbreg.tables.files.options import Reading


def run(options: argparse.Namespace) -> int:
    if options.no_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    # JAX's objects live for ever, and scanning them again and again slows tracing by a third.
    gc.freeze()
    gc.set_threshold(200_000)
    command = {"compare": _compare, "weights": _weights, "study": _study, "verify": _verify}
    with private_cache():
        return command[options.command](options) or 0


@as_input_errors()
def _compare(options: argparse.Namespace) -> int:
    from jaxbreg.cli.compare import compare
    from jaxbreg.cli.compare_many import compare_many
    from jaxbreg.tables.files.pairing import Pair
    from jaxbreg.tables.files.parts import Parts
    from jaxbreg.tables.files.writing import check_output

    if bool(options.b) == (options.by is not None):
        raise InputError("Give two files or more, or one file and --by COLUMN.")
    if options.reference is not None and options.b:
        raise InputError(
            "--reference names a value of --by. Among files, the first is the reference."
        )
    paths = [options.a, *options.b]
    if options.plot:
        require("matplotlib", "--plot")
        check_output(options.plot, paths, (".png", ".svg", ".pdf"))
    parts = Parts.read(paths, _reading(options), options.sheets, options.reference)
    settings = options.permutations, options.seed, options.json, options.fail_above, options.plot
    if len(parts.others) > 1:
        return compare_many(parts, *settings)
    return compare(Pair.of(parts), *settings)


@as_input_errors()
def _weights(options: argparse.Namespace) -> None:
    from jaxbreg.cli.weights import weights
    from jaxbreg.tables.files.parts import Parts
    from jaxbreg.tables.files.writing import check_output

    paths = options.source, options.target
    check_output(options.out, paths, (".csv", ".tsv", ".parquet"))
    parts = Parts.read(paths, _reading(options), options.sheets)
    weights(parts, options.cap, options.seed, options.out)


def _reading(options: argparse.Namespace) -> Reading:
    if options.weights_are and options.weights is None:
        raise InputError("--weights-are needs --weights COLUMN.")
    if options.weights_are == "counts" and getattr(options, "groups", None) is not None:
        raise InputError(
            "Counts are of independent observations, and cannot have --groups. If each row is one "
            "observation, use --weights-are sampling."
        )
    names = {field.name for field in dataclasses.fields(Reading)}
    return Reading(**{name: value for name, value in vars(options).items() if name in names})


def _study(options: argparse.Namespace) -> None:
    from jaxbreg.cli.study import study
    from jaxbreg.studies.configs import cluster

    joined = cluster.join(options.coordinator, options.listen, options.processes, options.rank)
    study(options.config, options.out, options.strategy, joined)


def _verify(options: argparse.Namespace) -> int:
    from jaxbreg.cli.verify import verify

    return verify(options.config, options.json)
