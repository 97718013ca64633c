"""`jaxbreg study`: run a config, or what is left of it, and write its results to a folder."""

import contextlib
import sys
from collections.abc import Callable
from importlib import util
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from jaxbreg.applications.cluster import Cluster
from jaxbreg.applications.config import Entry, InputError
from jaxbreg.applications.files import replacing
from jaxbreg.applications.study import folder as files
from jaxbreg.applications.study import replicates, summary
from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.laws import true_l1
from jaxbreg.applications.study.run import Block, blocks, run_block
from jaxbreg.applications.study.shipped import find_config
from jaxbreg.core.batch.driver import Strategy


def study(config: Path, folder: Path, strategy: Strategy, cluster: Cluster) -> None:
    """Every process fits a share of each block. Only the first reads and writes the folder."""
    jax.config.update("jax_threefry_partitionable", True)  # the default; it decides the data
    with contextlib.ExitStack() as held:
        with cluster:
            config = find_config(config)
            design = Design.parse(Entry.read(config))
            described = repr((design._replace(estimators=()), [e[:2] for e in design.estimators]))

            def fit_share(job: Any) -> str:
                if job[0] != described:
                    raise InputError(f"{config} is not the config that process 0 has.")
                block = Block(*job[1:]).share(cluster.rank, cluster.size)
                if not block.length:
                    return ""
                return replicates.as_text(design, block, run_block(design, block, strategy))

            def fit(block: Block) -> str:
                return "".join(cluster.gather(fit_share, [described, *block]))

            if cluster.rank:
                cluster.serve(fit_share)
                return
            truth = true_l1(design.p, design.q)
            held.enter_context(files.claimed(folder, config, design, truth))
            if not (folder / files.WHOLE).exists():
                _run(design, folder, fit, strategy, cluster.size)
        _report(design, folder, truth)


def _run(
    design: Design, folder: Path, fit: Callable[[Block], str], strategy: Strategy, processes: int
) -> None:
    try:
        with (
            files.growing(folder, design) as (done, lines, append),
            tqdm(
                total=design.fits, initial=lines, unit="fit", desc="study", mininterval=0.5
            ) as progress,
        ):
            for block in blocks(design, done, strategy, processes):
                append(fit(block))
                progress.update(block.length * len(design.cells(block.n, block.outliers)))
    except (OSError, KeyboardInterrupt):
        print(f"Stopped. The same command resumes from {folder}.", file=sys.stderr)
        raise


def _report(design: Design, folder: Path, truth: float) -> None:
    errors = files.checked_errors(folder, design, truth)
    with replacing(folder / files.SUMMARY) as output:
        output.write(summary.as_csv(design, errors).encode())
    _draw(folder / files.FIGURE, design, errors)
    print(f"Relative error against the true L1 of {truth:.6g}, over the fits that converged:\n")
    print(summary.format_table(design, errors))
    print(f"Results are in {folder}", file=sys.stderr)


def _draw(path: Path, design: Design, errors: dict[Cell, summary.Errors]) -> None:
    if util.find_spec("matplotlib") is None:
        print("No figure was drawn. For one, run: pip install matplotlib", file=sys.stderr)
    elif any(error.mean > 0 for error in errors.values()):
        from jaxbreg.applications.study.figure import error_figure

        with replacing(path) as file:
            error_figure(design, errors).savefig(file, format="png", dpi=130)
