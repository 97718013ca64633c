"""`jaxbreg study`: run a config, or what is left of it, and write its results to a folder."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import util
from pathlib import Path

import jax

from jaxbreg.atomic import replacing
from jaxbreg.batch.map_batch import Strategy
from jaxbreg.cli.scheduler import dask_executor
from jaxbreg.config import Entry, InputError
from jaxbreg.studies.configs.design import Design, find_config
from jaxbreg.studies.configs.report import error_figure, printed_table, summary_rows
from jaxbreg.studies.folder import CONFIG, FIGURE, GROWING, WHOLE, Folder
from jaxbreg.studies.plan import Plan
from jaxbreg.studies.stream import run_study
from jaxbreg.studies.summary import Tally
from jaxbreg.theory.laws import true_l1


@jax.enable_x64(True)
@jax.threefry_partitionable(True)  # The data depend on this default.
def study(config: Path, out: Path, strategy: Strategy, scheduler: str | None) -> None:
    config = find_config(config)
    design = Design.parse(Entry.read(config))
    plan = design.plan(strategy)
    folder = _folder(out, config, design, plan)
    with contextlib.nullcontext() if scheduler is None else dask_executor(scheduler) as executor:
        try:
            tallies = run_study(plan, folder, executor, quiet_seconds=0)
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
