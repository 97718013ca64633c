"""`jaxbreg study`: run a config, and write its results to a folder."""

import contextlib
import csv
import json
import math
import platform
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import IO, Any

import jax

import jaxbreg as jb
from jaxbreg.applications.config import Entry, InputError
from jaxbreg.applications.study.design import Cell, Design
from jaxbreg.applications.study.laws import true_l1
from jaxbreg.applications.study.run import run
from jaxbreg.applications.study.summary import Errors, cell_fields, format_table

FORMAT = 1
OUTPUTS = "config.toml", "run.json", "replicates.csv", "summary.csv", "errors.png"


def study(config: Path, folder: Path) -> None:
    design = Design.parse(Entry.read(config))
    truth = true_l1(design.p, design.q)
    _claim(folder, config, design, truth)

    errors: defaultdict[Cell, Errors] = defaultdict(Errors)
    limits, coverage = (["lower", "upper"], ["coverage"]) if design.coverage else ([], [])
    with _table(folder / "replicates.csv", "replicate", "l1", "status", *limits) as table:
        for cell, replicates, estimates in run(design):
            errors[cell].add(estimates, truth)
            for index, l1, code, interval in zip(replicates, *estimates, strict=True):
                ends = [_number(end, 17) for end in interval[: len(limits)]]
                status = jb.Status(code).name.lower()
                table.writerow([*cell_fields(cell), index, _number(l1, 17), status, *ends])
    ordered = {
        cell: errors[cell]
        for outliers in design.outliers
        for name, alpha, *_ in design.estimators_for(outliers)
        for cell in (Cell(name, alpha, n, outliers) for n in design.sizes)
    }
    with _table(folder / "summary.csv", "mean_error", "sd_error", "failed", *coverage) as table:
        for cell, error in ordered.items():
            covered = [_number(error.coverage, 6) for _ in coverage]
            moments = _number(error.mean, 6), _number(error.sd, 6)
            table.writerow([*cell_fields(cell), *moments, error.failed, *covered])
    _draw(folder / "errors.png", design, ordered)
    print(f"Relative error against the true L1 of {truth:.6g}, over the fits that converged:\n")
    print(format_table(design, ordered))
    print(f"Results are in {folder}", file=sys.stderr)


def _claim(folder: Path, config: Path, design: Design, truth: float) -> None:
    """Record the config and versions, unless that would overwrite someone else's results."""
    stored = folder / "config.toml"
    if taken := [name for name in OUTPUTS if (folder / name).exists()]:
        try:
            ours = Design.parse(Entry.read(stored)) == design
        except (InputError, FileNotFoundError):
            ours = False
        # A config that is run from its own folder vouches for nothing until a run is recorded.
        ours &= "run.json" in taken or taken == ["config.toml"]
        if not ours:
            raise InputError(f"{folder} already holds another {taken[-1]}. Choose a new --out.")
    folder.mkdir(parents=True, exist_ok=True)
    packages = {name: metadata.version(name) for name in ("jax", "jaxlib", "optax", "numpy")}
    record = {
        "format": FORMAT,
        "true_l1": truth,
        "backend": jax.default_backend(),
        "versions": {"jaxbreg": jb.__version__, "python": platform.python_version(), **packages},
    }
    if not stored.exists():
        stored.write_bytes(config.read_bytes())
    with _replacing(folder / "run.json") as file:
        json.dump(record, file, indent=2)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[str]]:
    """A file that takes its name only once it is whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _table(path: Path, *columns: str) -> Iterator[Any]:
    with _replacing(path) as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow([*Cell._fields, *columns])
        yield table


def _number(value: float, digits: int) -> str:
    return "" if math.isnan(value) else f"{value:.{digits}g}"


def _draw(path: Path, design: Design, errors: dict[Cell, Errors]) -> None:
    if util.find_spec("matplotlib") is None:
        print("No figure was drawn. For one, run: pip install matplotlib", file=sys.stderr)
    elif any(error.mean > 0 for error in errors.values()):
        from jaxbreg.applications.study.figure import error_figure

        error_figure(design, errors).savefig(path, dpi=130)
