"""A simulation study of any estimators on any data."""

import itertools
import math
import numbers
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.studies import grid as grids
from jaxbreg.studies.draws import Draws
from jaxbreg.studies.measures import COLUMNS, measure
from jaxbreg.studies.outcome import Outcome, complaint, explain
from jaxbreg.studies.plan import Plan, Setting
from jaxbreg.studies.replicates import csv_line
from jaxbreg.studies.results import Study
from jaxbreg.studies.run import Runner

MOST_REPLICATES = 10**7
QUIET_SECONDS = 2  # a shorter study shows no progress


def study(
    draw: Callable[..., Any],
    estimators: Mapping[str, Callable[..., Any]],
    grid: Mapping[str, Any] | None = None,
    truth: Any = None,
    replicates: int = 500,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    *,
    significance: float = 0.05,
    strategy: Strategy = "auto",
) -> Study:
    """Run each estimator on the same replicates of each setting, and summarise how they did.

    Estimators that JAX can trace run in batches, on all cores or devices. Others are called once a
    replicate, on NumPy arrays. An exception, a NaN or a failed fit is counted as a failure.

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

    >>> def draw(key, n):
    ...     x, y = jax.random.normal(key, (2, n))
    ...     return x, y + 1
    >>> found = jb.study(draw, {"gap": lambda x, y: y.mean() - x.mean()}, {"n": [50, 200]}, 1.0)
    >>> [(row["n"], round(row["rmse"], 1)) for row in found.summary]
    [(50, 0.2), (200, 0.1)]
    """
    # Only a study needs the progress bar and file locks.
    from jaxbreg.studies import stream
    from jaxbreg.studies.folder import Folder

    points = grids.points({} if grid is None else grid)
    keys = tuple(points[0])
    _check(draw, estimators, keys, replicates, seed, significance)
    replicates, seed, names = int(replicates), int(seed), list(estimators)
    values = [{key: level.value for key, level in point.items()} for point in points]
    truths = [_truths(truth, names, setting) for setting in values]
    labels = [[level.label for level in point.values()] for point in points]
    settings = [
        Setting(
            Draws(draw, setting, grids.key_data(seed, point), strategy),
            list(estimators.values()),
            [[name, *own] for name in names],
        )
        for point, setting, own in zip(points, values, labels, strict=True)
    ]
    plan = Plan(settings, replicates, ["estimator", *keys], {f: f for f in Outcome._fields})
    runner = Runner(plan, strategy)

    def tally(rows: Iterable[list[Outcome]]) -> Study:
        rows, summary, errors, cells = list(rows), [], {}, []
        for index, (point, known) in enumerate(zip(points, truths, strict=True)):
            own = zip(*rows[index * replicates : (index + 1) * replicates], strict=True)
            for name, outcomes in zip(names, own, strict=True):
                shown = {key: level.shown for key, level in point.items()}
                row = {"estimator": name} | shown | measure(outcomes, known[name], significance)
                if row["failed"] == replicates:
                    ((usual, _),) = Counter(one.status for one in outcomes).most_common(1)
                    errors[name] = explain(usual)
                summary.append(row)
                cells.append(list(outcomes))
        return Study(summary, errors, keys, cells)

    if out is None:
        found = tally(stream.in_memory(runner, QUIET_SECONDS))
    else:
        identity = {
            "seed": seed,
            "replicates": replicates,
            "estimators": names,
            "settings": [list(keys), *labels],
        }
        folder = Folder(
            Path(out).expanduser(),
            plan,
            {"study": identity},
            lambda old: old.get("study") == identity,
            "out=",
        )
        with folder.claimed():
            stream.recompute_some(folder, runner)
            if not folder.is_whole:
                stream.into_folder(folder, runner, runner.run, QUIET_SECONDS)
            found = folder.summarise(tally, _as_csv)
    for error in found.errors.items():
        warnings.warn(complaint(*error), RuntimeWarning, stacklevel=2)
    return found


def _check(
    draw: Any, estimators: Any, keys: tuple[str, ...], replicates: Any, seed: Any, significance: Any
) -> None:
    if not callable(draw):
        raise TypeError(f"draw must be a function of (key, **setting), not {draw!r}.")
    if not isinstance(estimators, Mapping) or not estimators:
        raise TypeError('estimators must map names to functions, as in {"mine": estimator}.')
    for name, estimator in estimators.items():
        if not (isinstance(name, str) and callable(estimator)):
            raise TypeError(f"An estimator is a name and a function, not {name!r}: {estimator!r}.")
    if taken := [
        key for key in keys if key in ("estimator", "replicate", *COLUMNS, *Outcome._fields)
    ]:
        raise ValueError(f"The results have their own column {taken[0]!r}. Rename that setting.")
    if not (isinstance(replicates, numbers.Integral) and 1 <= int(replicates) <= MOST_REPLICATES):
        raise ValueError(
            f"replicates must be a whole number from 1 to {MOST_REPLICATES:,}, not {replicates!r}."
        )
    if not isinstance(seed, numbers.Integral):
        raise ValueError(f"seed must be a whole number, not {seed!r}.")
    if not (isinstance(significance, numbers.Real) and 0 < float(significance) < 1):
        raise ValueError(f"significance is a probability such as 0.05, not {significance!r}.")


def _truths(truth: Any, names: list[str], setting: dict[str, Any]) -> dict[str, float | None]:
    def number(given: Any) -> float | None:
        value = given(**setting) if callable(given) else given
        if value is None:
            return None
        if not hasattr(value, "__float__") or np.ndim(value):
            raise TypeError(f"The truth for {setting} must be a number or None, not {value!r}.")
        return None if math.isnan(value) else float(value)

    if not isinstance(truth, Mapping):
        return dict.fromkeys(names, number(truth))
    if unknown := [name for name in truth if name not in names]:
        raise ValueError(f"truth names {unknown[0]!r}, which is not among the estimators.")
    return {name: number(truth.get(name)) for name in names}


def _as_csv(found: Study) -> str:
    rows = itertools.chain([found.summary[0]], (row.values() for row in found.summary))
    return "".join(csv_line("" if c is None else str(c) for c in row) + "\n" for row in rows)
