"""Without an executor, a long study of plain calls moves to a pool, and nothing else changes."""

import contextlib
import os
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import wait
from pathlib import Path

import jax
import loky
import numpy as np
import psutil
import pytest

import jaxbreg as jb
from jaxbreg.studies import executors

OFFSET, CALLS = 0.0, []
STAYS = "The study goes on in one process."


def draw(key, shift):
    x, y = jax.random.normal(key, (2, 20))
    return x, y + shift


def gap(x, y):
    return float(y.mean() - x.mean()) + OFFSET


def noting(x, y):
    CALLS.append(float(x[0]))
    return 0.0


def study(estimators, **options):
    return jb.study(draw, estimators, {"shift": [0, 100]}, replicates=20, **options)


@pytest.fixture
def pools(monkeypatch):
    """Any study counts as long, and waits for its workers to start. It lists their processes."""
    workers = []

    class Awaited(loky.ProcessPoolExecutor):
        def submit(self, *arguments):
            future = super().submit(*arguments)
            if len(workers) < 2:
                wait([future])
                workers.append(sorted(self._processes)[len(workers)])
            return future

    monkeypatch.setattr(executors.LocalRun, "_useful_workers", lambda run: min(len(run._latest), 2))
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)
    monkeypatch.setattr(loky, "ProcessPoolExecutor", Awaited)
    yield workers
    assert not any(map(psutil.pid_exists, workers))


def alone(estimators):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loky, "cpu_count", lambda: 1)
        return repr(study(estimators).replicates)


@pytest.mark.slow
def test_workers_have_the_settings_results_exceptions_and_warnings_of_one_process(
    pools, monkeypatch, tmp_path, capsys
):
    def fussy(x, y):
        if y[0] > 50:
            warnings.warn("far" if x[0] > 0 else "too far", stacklevel=1)
        return np.float64(1) / (x[1] > -1)

    def settings(x, y):
        (tmp_path / str(os.getpid())).touch()
        return float(x[0]) * 0 + len(f"{jax.config.jax_compilation_cache_dir} {draw_type()}")

    def draw_type():
        return jax.numpy.ones(()).dtype, jax.config.jax_default_matmul_precision

    monkeypatch.setattr(sys.modules[__name__], "OFFSET", 1 / 3)
    estimators = {"gap": gap, "fussy": fussy, "settings": settings, "mean": lambda x, y: x.mean()}
    with jax.default_matmul_precision("highest"), np.errstate(divide="raise"):
        with warnings.catch_warnings(record=True) as warned:
            warnings.filterwarnings("default", "far")  # The other one is an error in these tests.
            pooled = repr(study(estimators).replicates)
        assert {(str(each.message), each.filename) for each in warned} == {("far", __file__)}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "far")
            assert pooled == alone(estimators)
    assert "UserWarning: too far" in pooled
    assert "FloatingPointError" in pooled
    assert STAYS not in capsys.readouterr().err
    assert {int(file.name) for file in tmp_path.iterdir()} & set(pools)


def test_what_keeps_state_or_cannot_be_sent_starts_no_worker(pools, capsys):
    def seeded():
        rng, lock = np.random.default_rng(0), threading.Lock()
        np.random.seed(0)  # noqa: NPY002
        return [
            lambda x, y: rng.choice(x),
            lambda x, y: np.random.choice(x),  # noqa: NPY002
            lambda x, y: gap(x, y) + lock.locked(),
            noting,
        ]

    CALLS.clear()
    for place in range(4):
        pooled = repr(study({"a": seeded()[place]}).replicates)
        assert STAYS in capsys.readouterr().err
        assert pooled == alone({"a": seeded()[place]})
    assert CALLS[:40] == CALLS[40:]
    assert not pools


def test_a_study_that_is_batched_or_on_a_gpu_starts_no_worker(pools, monkeypatch):
    study({"mean": lambda x, y: x.mean()})
    monkeypatch.setattr(executors, "is_wide", lambda strategy: True)
    study({"gap": gap})
    assert not pools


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
    monkeypatch.setattr(executors, "_most_workers", lambda: asked.append(len(seconds)) or 1)
    study({"timed": timed})
    assert asked == [executors.TIMED_REPLICATES] * is_long


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["state", "exception", "death", "difference"])
def test_this_process_takes_over_from_workers_in_trouble(trouble, pools, capsys):
    """All but the last show only in the second setting, when the workers have the study."""

    def estimator():
        rng, parent = np.random.default_rng(0), os.getpid()

        def estimate(x, y):
            is_late, is_worker = y[0] > 50, os.getpid() != parent
            if trouble == "state" and is_late:
                return rng.normal()
            if trouble == "exception" and is_late and is_worker:
                raise LookupError("Only the study's process has it.")
            if trouble == "death" and is_late and is_worker:
                os._exit(1)
            return gap(x, y) + (trouble == "difference" and is_worker)

        return {"a": estimate}

    assert repr(study(estimator()).replicates) == alone(estimator())
    assert STAYS in capsys.readouterr().err
    assert pools


SCRIPT = """
import os, pathlib, time, jax, jaxbreg as jb
print("started")

def slow(x):
    time.sleep(0.05 + 0 * float(x))
    pathlib.Path(f"{os.getpid()}.pid").touch()
    return 0.0

jb.study(lambda key: jax.random.normal(key), {"slow": slow}, replicates=100_000)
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
        while len(list(tmp_path.glob("*.pid"))) < 3 and time.monotonic() < deadline:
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
    assert len(list(tmp_path.glob("*.pid"))) == 3
