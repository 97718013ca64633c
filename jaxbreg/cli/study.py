"""`jaxbreg study`: run a config, or what is left of it, and write its results to a folder."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import util
from pathlib import Path

import jax

from jaxbreg.atomic import replacing
from jaxbreg.batch.map_batch import Strategy
from jaxbreg.config import Entry, InputError
from jaxbreg.studies.configs.cluster import Cluster
from jaxbreg.studies.configs.design import Design, find_config
from jaxbreg.studies.configs.report import error_figure, printed_table, summary_rows
from jaxbreg.studies.folder import CONFIG, FIGURE, GROWING, WHOLE, Folder
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.studies.run import Block, Runner
from jaxbreg.studies.stream import run_study
from jaxbreg.studies.summary import Tally
from jaxbreg.theory.laws import true_l1


@jax.enable_x64(True)
def study(config: Path, out: Path, strategy: Strategy, cluster: Cluster) -> None:
    """Every process fits a share of each block. Only the first reads and writes the folder."""
    jax.config.update("jax_threefry_partitionable", True)  # The data depend on this default.
    with cluster:
        config = find_config(config)
        design = Design.parse(Entry.read(config))
        runner = Runner(design.plan(strategy), cluster.size)

        def run_share(job: tuple[str, Block]) -> list[list[Outcome]]:
            if job[0] != repr(design):
                raise InputError(f"{config} is not the config that process 0 has.")
            setting, first, length, capacity = job[1]
            start, stop = (length * (cluster.rank + edge) // cluster.size for edge in (0, 1))
            share = Block(setting, first + start, stop - start, -(-capacity // cluster.size))
            return [row for rows in runner.run(share) for row in rows] if share.length else []

        def run_on_cluster(block: Block) -> Iterator[list[list[Outcome]]]:
            shares = cluster.gather(run_share, (repr(design), block))
            yield [list(map(Outcome._make, row)) for rows in shares for row in rows]

        if cluster.rank:
            cluster.serve(run_share)
            return
        folder = _folder(out, config, design, runner.plan)
        try:
            tallies = run_study(runner, folder, 0, run_on_cluster if cluster.size > 1 else None)
        except (OSError, KeyboardInterrupt):
            if (out / GROWING).exists():
                print(f"Stopped. The same command resumes from {out}.", file=sys.stderr)
            raise
    _save_figure(out / FIGURE, design, tallies)
    print(printed_table(design, tallies))
    print(f"Results are in {out}", file=sys.stderr)


def _folder(out: Path, config: Path, design: Design, plan: Plan) -> Folder:
    def is_this_design(read: Callable[[], Entry]) -> bool:
        try:
            return Design.parse(read()) == design
        except InputError:
            return False

    folder = Folder(
        out,
        plan,
        option="--out",
        identity={"true_l1": true_l1(design.p, design.q), "config": Entry.read(config).value},
        owns=lambda record: is_this_design(partial(Entry, record.get("config"))),
        summary=partial(summary_rows, design),
        # A config fixes a parametric estimator, but a later release may choose models otherwise.
        code_may_change=design.is_model_free and not (out / WHOLE).exists(),
        config=config.read_bytes(),
    )
    if (out / CONFIG).exists() and not is_this_design(partial(Entry.read, out / CONFIG)):
        raise folder.foreign(CONFIG)
    return folder


def _save_figure(path: Path, design: Design, tallies: Sequence[Tally]) -> None:
    if util.find_spec("matplotlib") is None:
        print("No figure was drawn. For one, run: pip install matplotlib", file=sys.stderr)
    elif any(tally.absolute_errors.mean > 0 for tally in tallies):
        with replacing(path) as file:
            error_figure(design, tallies).savefig(file, format="png", dpi=130)
