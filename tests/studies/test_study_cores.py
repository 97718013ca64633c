"""Without an executor, a long study's calls of jaxbreg's own estimators move to a pool."""

import contextlib
import functools
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import jax
import loky
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest

import jaxbreg as jb
from jaxbreg.studies import executors
from jaxbreg.studies.configs.estimators import RECIPES, Estimator, corrected
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import PlainCalls

STAYS = "The study goes on in one process."
X = np.arange(5.0)


def draw(key, shift):
    x, y = jax.random.normal(key, (2, 40))
    return x, y + shift


def gap(x, y):
    return float(y.mean() - x.mean())


class Mine(jb.Logistic):
    pass


def study(estimators, draw=draw):
    return jb.study(draw, estimators, {"shift": [0, 1]}, replicates=12)


def alone(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loky, "cpu_count", lambda: 1)
        return repr(study(*arguments).replicates)


@pytest.fixture
def workers(monkeypatch):
    """Any study counts as long. It holds the ids of the processes that were started."""
    started = set()

    class Noted(loky.ProcessPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            started.update(self._processes)
            return future

    monkeypatch.setattr(executors.LocalRun, "_useful_workers", lambda run: 2 * bool(run._seconds))
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(loky, "ProcessPoolExecutor", Noted)
    yield started
    assert not any(map(psutil.pid_exists, started))


@pytest.mark.slow
def test_workers_give_the_results_of_one_process_and_run_none_of_the_users_code(
    workers, monkeypatch, capsys
):
    here, drawn, run = [], set(), PlainCalls.run

    def sometimes_empty(key, shift):
        x, y = map(np.asarray, draw(key, shift))
        drawn.add(x[0])
        return x if x[0] < 1 else x[:0], y

    # The seeds of a permutation test give other numbers under this option.
    estimators = {"l1": jb.l1_distance, "test": partial(jb.two_sample_test, seed=3)}
    monkeypatch.setattr(PlainCalls, "run", lambda calls: here.append(calls) or run(calls))
    with jax.threefry_partitionable(False):
        pooled = repr(study(estimators, sometimes_empty).replicates)
        assert (len(workers), len(drawn)) == (2, 24)
        assert sum(len(calls.arguments[0]) > 0 for calls in here) < 8
        assert pooled == alone(estimators, sometimes_empty)
    assert "error: " in pooled
    assert STAYS not in capsys.readouterr().err


@pytest.mark.slow
def test_a_dead_worker_loses_nothing(workers, capsys):
    def killing(key, shift):
        if shift and workers and psutil.pid_exists(worker := min(workers)):
            psutil.Process(worker).kill()
        return draw(key, shift)

    estimators = {"mean": lambda x, y: x.mean(), "l1": jb.l1_distance}
    assert repr(study(estimators, killing).replicates) == alone(estimators)
    assert STAYS in capsys.readouterr().err


def test_a_worker_leaves_a_call_that_warns_or_raises_to_the_studys_process():
    def in_worker(estimator):
        calls = PlainCalls([(estimator, dict)], (X, X + 1))
        return executors._run_calls(0, executors._pickled(calls))

    assert repr(in_worker(gap)) == repr([Outcome(1.0)])
    assert in_worker(lambda x, y: x[99]) is None
    with warnings.catch_warnings(action="ignore"):
        assert in_worker(lambda x, y: np.log(x).max()) is None


def test_jaxbregs_estimators_may_be_sent_with_plain_data():
    own = [
        jb.l1_distance,
        jb.two_sample_test,
        partial(jb.l1_distance, score=jb.Logistic(), model=jb.ExpQuadraticRatio()),
        *(Estimator(name, None).function([], None) for name in RECIPES if RECIPES[name].model_free),
    ]
    table = {"a": X, "b": list("abcde")}
    data = X, jb.Sample(jax.numpy.asarray(X), X), pd.DataFrame(table), pl.DataFrame(table)
    calls = PlainCalls([(fn, partial(corrected, 0.1)) for fn in own], data)
    assert executors._own_pickle(calls)


@pytest.mark.parametrize(
    ("estimator", "data"),
    [
        (gap, X),
        (np.savetxt, X),
        (functools.wraps(jb.l1_distance)(lambda x, y: 0.0), X),
        (partial(jb.l1_distance, score=Mine()), X),
        (partial(jb.map_batch, gap), X),
        (partial(jb.map_batch, jax.jit(gap)), X),
        (partial(jb.l1_distance, seed=np.random.default_rng(0)), X),
        (jb.l1_distance, np.array([Mine()])),
    ],
)
def test_the_users_code_is_never_sent(estimator, data):
    with pytest.raises(Exception, match="not jaxbreg's own|not the same object"):
        executors._own_pickle(PlainCalls([(jb.l1_distance, dict), (estimator, dict)], (data, X)))


def test_a_study_that_is_the_users_or_batched_or_on_a_gpu_starts_no_worker(
    workers, monkeypatch, capsys
):
    study({"gap": gap, "mean": lambda x, y: x.mean()})
    monkeypatch.setattr(executors, "_own_pickle", executors._pickled)
    study({"mean": lambda x, y: x.mean()})
    monkeypatch.setattr(executors, "is_wide", lambda strategy: True)
    study({"gap": gap})
    assert not workers
    assert STAYS not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "usual", "is_long"), [(9, 0.1, False), (1, 1, True), (30, 1, False)]
)
def test_workers_are_wanted_only_if_the_rest_repays_their_start(first, usual, is_long, monkeypatch):
    seconds, asked = [], []

    def timed(x, y):
        float(x[0])
        seconds.append(usual if seconds else first)
        return 0.0

    monkeypatch.setattr(time, "perf_counter", lambda: sum(seconds))
    monkeypatch.setattr(executors, "_own_pickle", executors._pickled)
    monkeypatch.setattr(executors, "_most_workers", lambda: asked.append(len(seconds)) or 1)
    study({"timed": timed})
    assert asked == [executors.TIMED_REPLICATES] * is_long


SCRIPT = """
import pathlib, psutil, jax, jaxbreg as jb
print("started")

def draw(key, setting):
    if len(psutil.Process().children()) > 2:  # The workers have finished a setting.
        pathlib.Path("pooled").touch()
    return jax.random.normal(key, (2, 40))

jb.study(draw, {"l1": jb.l1_distance}, {"setting": range(2000)}, replicates=50)
"""


@pytest.mark.slow
@pytest.mark.skipif(loky.cpu_count() < 2, reason="needs two cores")
def test_a_script_needs_no_guard_and_leaves_no_process_if_it_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(Path(jb.__file__).parents[1])}
    variables |= {"LOKY_MAX_CPU_COUNT": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-u", "script.py"]
    with psutil.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as script:
        deadline = time.monotonic() + 120
        while not (tmp_path / "pooled").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        children = script.children()
        script.kill()
        script.wait()
        try:
            # The pipe closes when the last process that inherited it has ended.
            assert script.communicate(timeout=60)[0].split() == [b"started"]
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
    assert (tmp_path / "pooled").exists()
