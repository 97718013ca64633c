"""`jaxbreg study`: run a config, or what is left of it, and write its results to a folder."""

import contextlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import jax

from jaxbreg.atomic import replacing
from jaxbreg.batch.map_batch import Strategy
from jaxbreg.config import Entry, InputError
from jaxbreg.studies import stream
from jaxbreg.studies.configs import summary
from jaxbreg.studies.configs.cluster import Cluster
from jaxbreg.studies.configs.data import Samples
from jaxbreg.studies.configs.design import Cell, Design
from jaxbreg.studies.configs.shipped import find_config
from jaxbreg.studies.folder import CONFIG, FIGURE, Folder
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan, Setting
from jaxbreg.studies.run import Block, Rows, Runner
from jaxbreg.theory.laws import true_l1


@jax.enable_x64(True)
def study(config: Path, out: Path, strategy: Strategy, cluster: Cluster) -> None:
    """Every process fits a share of each block. Only the first reads and writes the folder."""
    jax.config.update("jax_threefry_partitionable", True)  # the default; it decides the data
    with contextlib.ExitStack() as held:
        with cluster:
            config = find_config(config)
            design = Design.parse(Entry.read(config))
            runner = Runner(plan_of(design), strategy, cluster.size)

            def run_share(job: Any) -> Rows:
                if job[0] != repr(design):
                    raise InputError(f"{config} is not the config that process 0 has.")
                block = Block(*job[1:]).share(cluster.rank, cluster.size)
                return [row for rows in runner.run(block) for row in rows] if block.length else []

            def run_shared(block: Block) -> Iterable[Rows]:
                shares = cluster.gather(run_share, [repr(design), *block])
                yield [list(map(Outcome._make, row)) for rows in shares for row in rows]

            if cluster.rank:
                cluster.serve(run_share)
                return
            folder = _folder(out, config, design, runner.plan)
            held.enter_context(folder.claimed())
            if not (out / CONFIG).exists():
                with replacing(out / CONFIG) as file:
                    file.write(config.read_bytes())
            if not folder.is_whole:
                _run(design, folder, runner, run_shared if cluster.size > 1 else runner.run)
        _report(design, folder)


def plan_of(design: Design) -> Plan:
    settings = [
        Setting(
            Samples(design, n, outliers),
            [
                one.bound(design.estimators, design.coverage, outliers / (n + outliers))
                for one in design.estimators_for(outliers)
            ],
            [cell.fields for cell in design.cells(n, outliers)],
        )
        for n, outliers in design.settings
    ]
    extra = ["lower", "upper"] * bool(design.coverage) + ["pvalue"] * design.has_tests
    columns = {"l1": "estimate", "status": "status"} | {name: name for name in extra}
    return Plan(settings, design.replicates, Cell._fields, columns)


def _folder(out: Path, config: Path, design: Design, plan: Plan) -> Folder:
    def describes(entry: Callable[[], Entry]) -> bool:
        try:
            return Design.parse(entry()) == design
        except (InputError, KeyError):
            return False

    identity = {"true_l1": true_l1(design.p, design.q), "config": Entry.read(config).value}
    folder = Folder(
        out, plan, identity, lambda old: describes(lambda: Entry(old["config"])), "--out"
    )
    if (out / CONFIG).exists() and not describes(partial(Entry.read, out / CONFIG)):
        raise folder.foreign(CONFIG)
    return folder


def _run(
    design: Design, folder: Folder, runner: Runner, run: Callable[[Block], Iterable[Rows]]
) -> None:
    # A config fixes a parametric estimator. How a model is chosen may change between releases.
    if design.is_model_free:
        stream.recompute_some(folder, runner)
    try:
        stream.into_folder(folder, runner, run, delay=0)
    except (OSError, KeyboardInterrupt):
        print(f"Stopped. The same command resumes from {folder.path}.", file=sys.stderr)
        raise


def _report(design: Design, folder: Folder) -> None:
    errors = folder.summarise(partial(summary.tally, design), partial(summary.as_csv, design))
    _draw(folder.path / FIGURE, design, errors)
    print(summary.report(design, errors))
    print(f"Results are in {folder.path}", file=sys.stderr)


def _draw(path: Path, design: Design, errors: dict[Cell, summary.Errors]) -> None:
    if util.find_spec("matplotlib") is None:
        print("No figure was drawn. For one, run: pip install matplotlib", file=sys.stderr)
    elif any(error.mean > 0 for error in errors.values()):
        from jaxbreg.studies.configs.figure import error_figure

        with replacing(path) as file:
            error_figure(design, errors).savefig(file, format="png", dpi=130)
