"""A simulation study of any estimators on any data."""

import contextlib
import math
import numbers
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from jaxbreg.batch.map_batch import Strategy, is_wide
from jaxbreg.studies.draws import Draws
from jaxbreg.studies.layout import Layout, grid_points
from jaxbreg.studies.outcome import Outcome, failure_notices
from jaxbreg.studies.plan import MOST_REPLICATES, Cell, Plan, Replicate, Setting
from jaxbreg.studies.results import SUMMARY_COLUMNS, Study, tally_cells

QUIET_SECONDS = 2  # A shorter study shows no progress.
WRITE_SECONDS = 0.25  # Within a block, results are written this often.

Truth = SupportsFloat | Callable[..., SupportsFloat | None] | None


def study(
    draw: Callable[..., object],
    estimators: Mapping[str, Callable[..., object]],
    grid: Mapping[str, object] | None = None,
    truth: Truth | Mapping[str, Truth] = None,
    replicates: int = 500,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    *,
    significance: float = 0.05,
    strategy: Strategy = "auto",
    executor: Executor | None = None,
    _layout: Layout | None = None,
) -> Study:
    """Run each estimator on the same replicates of each setting, and summarise how they did.

    Estimators that JAX can trace run in batches, on all cores or devices. Others are called once a
    replicate, on NumPy arrays. If those are all jaxbreg's own, a long study calls them in a process
    on each core. Your functions run in this process, unless you give an `executor`. An exception,
    a NaN or a failed fit is counted as a failure.

    Args:
        draw: `draw(key, **setting)` returns `(x, y)`, or whatever else the estimators take. All
            its random numbers must come from the JAX key.
        estimators: by name, functions of `(x, y)`. Each returns a number, a `Fit`, a `Distance`,
            a test, or a pair of an estimate and either `(lower, upper)` or an `Uncertainty`.
        grid: each setting's name and its values, as a list or as a dict that names them. Every
            combination is run.
        truth: a number, or `truth(**setting)`; or a dict of these by estimator. None if unknown.
        seed: with the setting and a replicate's index, it fixes that replicate's data.
        out: a folder for the results as they come. The same call resumes from it.
        significance: a test rejects if its p-value is at most this.
        strategy: as for `map_batch`.
        executor: runs blocks of replicates elsewhere, such as on a Dask cluster. For every core of
            this host, give `loky.get_reusable_executor()`.

    >>> def draw(key, n):
    ...     x, y = jax.random.normal(key, (2, n))
    ...     return x, y + 1
    >>> result = jb.study(draw, {"gap": lambda x, y: y.mean() - x.mean()}, {"n": [50, 200]}, 1.0)
    >>> [(row["n"], round(row["rmse"], 1)) for row in result.summary]
    [(50, 0.2), (200, 0.1)]
    """
    from jaxbreg.studies.folder import Folder, check_code  # Only a study needs file locks.

    points = grid_points({} if grid is None else grid)
    keys = tuple(points[0])
    _check_functions(draw, estimators)
    _check_options(keys, replicates, seed, significance)
    is_wide(strategy)  # It refuses an unknown strategy.
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {executor!r}. "
            "For a Dask client, give client.get_executor()."
        )
    replicates, seed, settings = int(replicates), int(seed), []
    layout = _layout or Layout(seed, replicates, list(estimators), points)
    for point in points:
        values = {key: level.value for key, level in point.items()}
        truths, cells = _truths(truth, list(estimators), values), []
        for name, fn in estimators.items():
            if adjust := layout.adjustment(name, point):
                shown = {"estimator": name} | {key: level.shown for key, level in point.items()}
                cells.append(Cell(shown, layout.labels(name, point), fn, truths[name], adjust))
        draws = Draws(draw, values, layout.key(seed, point), strategy)
        settings.append(Setting(draws, cells, replicates))
    plan = Plan(settings, replicates)
    if out is None:
        outcomes: list[Replicate] = []
        _run(plan, executor, 0, outcomes.extend)
        result = Study.of(tally_cells(plan, outcomes, significance, keeps_outcomes=True))
    else:
        with (folder := Folder(Path(out).expanduser(), plan, layout)).claimed():
            if layout.code_may_change(folder.is_whole):
                check_code(folder)
            if not folder.is_whole:
                with folder.growing() as (done, append):
                    _run(plan, executor, done, append)
            result = folder.summarise(significance)
    for notice in failure_notices(result.errors):
        warnings.warn(notice, RuntimeWarning, stacklevel=2)
    return result


def _run(
    plan: Plan, executor: Executor | None, done: int, append: Callable[[list[Replicate]], None]
) -> None:
    """Append each replicate after the first `done`, by the end of its block at the latest."""
    from tqdm import tqdm

    from jaxbreg.studies.executors import LocalRun, blocks_on

    blocks = LocalRun(plan, done).blocks() if executor is None else blocks_on(executor, plan, done)
    total, initial = plan.outcome_count(), plan.outcome_count(done)
    bar = tqdm(
        total=total, initial=initial, unit="fit", desc="study", mininterval=0.5, delay=QUIET_SECONDS
    )
    with bar, contextlib.closing(blocks):
        for block in blocks:
            unwritten, written_at = [], time.monotonic()
            try:
                for replicate in block:
                    unwritten.append(replicate)
                    bar.update(len(replicate))
                    if time.monotonic() > written_at + WRITE_SECONDS:
                        # The list is emptied first, so that a failed write is not tried again.
                        writing, unwritten = unwritten, []
                        append(writing)
                        written_at = time.monotonic()
            finally:
                if unwritten:
                    append(unwritten)


def _check_functions(draw: object, estimators: object) -> None:
    if not callable(draw):
        raise TypeError(f"draw must be a function of (key, **setting), not {draw!r}.")
    if not isinstance(estimators, Mapping) or not estimators:
        raise TypeError('estimators must map names to functions, as in {"mine": estimator}.')
    for name, estimator in estimators.items():
        if not (isinstance(name, str) and callable(estimator)):
            raise TypeError(f"An estimator is a name and a function, not {name!r}: {estimator!r}.")


def _check_options(
    keys: Sequence[str], replicates: object, seed: object, significance: object
) -> None:
    for key in keys:
        if key in ("estimator", "replicate", *SUMMARY_COLUMNS, *Outcome._fields):
            raise ValueError(f"The results have their own column {key!r}. Rename that setting.")
    if not (isinstance(replicates, numbers.Integral) and 1 <= int(replicates) <= MOST_REPLICATES):
        raise ValueError(
            f"replicates must be a whole number from 1 to {MOST_REPLICATES:,}, not {replicates!r}."
        )
    if not isinstance(seed, numbers.Integral):
        raise ValueError(f"seed must be a whole number, not {seed!r}.")
    if not (isinstance(significance, numbers.Real) and 0 < float(significance) < 1):
        raise ValueError(f"significance is a probability such as 0.05, not {significance!r}.")


def _truths(
    truth: Truth | Mapping[str, Truth], names: list[str], setting: dict[str, object]
) -> dict[str, float | None]:
    def number(given: Truth) -> float | None:
        value = given(**setting) if callable(given) else given
        if value is None:
            return None
        if not hasattr(value, "__float__") or np.ndim(value):  # type: ignore[arg-type]
            raise TypeError(f"The truth for {setting} must be a number or None, not {value!r}.")
        return None if math.isnan(value) else float(value)

    if not isinstance(truth, Mapping):
        return dict.fromkeys(names, number(truth))
    if unknown := [name for name in truth if name not in names]:
        raise ValueError(f"truth names {unknown[0]!r}, which is not among the estimators.")
    return {name: number(truth.get(name)) for name in names}
