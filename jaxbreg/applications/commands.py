"""What each command does with its parsed options. Each imports only what it needs."""

import argparse
import dataclasses
import gc

import jax

from jaxbreg.applications.compile_cache import private_cache
from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.messages import as_input_errors
from jaxbreg.applications.tables.options import Reading
from jaxbreg.extras import require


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
    from jaxbreg.applications.tables.compare import compare
    from jaxbreg.applications.tables.pairing import Pair
    from jaxbreg.applications.tables.writing import check_output

    if (options.b is None) == (options.by is None):
        raise InputError("Give two files, or one file and --by COLUMN.")
    if options.plot:
        require("matplotlib", "--plot")
        check_output(options.plot, filter(None, (options.a, options.b)), (".png", ".svg", ".pdf"))
    if options.b:
        pair = Pair.of_files(options.a, options.b, _reading(options))
    else:
        pair = Pair.of_split(options.a, options.by, _reading(options))
    return compare(
        pair, options.permutations, options.seed, options.json, options.fail_above, options.plot
    )


@as_input_errors()
def _weights(options: argparse.Namespace) -> None:
    from jaxbreg.applications.tables.pairing import Pair
    from jaxbreg.applications.tables.weights import weights
    from jaxbreg.applications.tables.writing import check_output

    check_output(options.out, (options.source, options.target), (".csv", ".tsv", ".parquet"))
    pair = Pair.of_files(options.source, options.target, _reading(options))
    weights(pair, options.cap, options.seed, options.out)


def _reading(options: argparse.Namespace) -> Reading:
    return Reading(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Reading)})


def _study(options: argparse.Namespace) -> None:
    from jaxbreg.applications import cluster
    from jaxbreg.applications.study.command import study

    joined = cluster.join(options.coordinator, options.listen, options.processes, options.rank)
    study(options.config, options.out, options.strategy, joined)


def _verify(options: argparse.Namespace) -> int:
    from jaxbreg.applications.verify.command import verify

    return verify(options.config, options.json)
