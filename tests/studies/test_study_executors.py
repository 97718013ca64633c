"""A study on an executor has the results of one process. Dask listens on loopback alone."""

import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import loky
import numpy as np
import psutil
import pytest

import jaxbreg as jb
from jaxbreg.cli import study as command
from jaxbreg.cli.main import main
from jaxbreg.studies import executors
from jaxbreg.studies.outcome import Outcome

# Without a dashboard Dask still serves its health checks, so that port is kept private too.
PRIVATE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
CONFIG = """
replicates = 30
sizes = [100, 200]
p = { law = "normal" }
q = { law = "normal", mean = 1 }
estimators = [{ name = "separate_kl" }]
"""


def draw(key, shift):
    x, y = jax.random.normal(key, (2, 20))
    return x, y + shift


def gap(x, y):
    return y.mean() - x.mean()


def fussy(x, y):
    if x[0] > 0.5:
        raise ValueError("too large")
    return gap(x, y)


def reseeding(x, y):
    np.random.seed(int(1000 * abs(x[0])))  # noqa: NPY002
    return np.mean([np.random.choice(x) for _ in range(20)])  # noqa: NPY002


def study(estimators=(), **options):
    estimators = {"gap": gap, "fussy": fussy, "reseeding": reseeding} | dict(estimators)
    return jb.study(draw, estimators, {"shift": [0, 1]}, lambda shift: shift, 40, **options)


def results(folder):
    return [(folder / name).read_text() for name in ("replicates.csv", "summary.csv")]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert study(out=folder).summary[1]["failed"] > 0
    return results(folder)


@pytest.mark.parametrize(
    "pool",
    [
        ThreadPoolExecutor,
        pytest.param(loky.get_reusable_executor, marks=pytest.mark.slow),
        pytest.param(
            partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn")),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_pool_gives_the_results_of_one_process(pool, alone, tmp_path):
    with pool(2) as executor:
        study({"gap": lambda x, y: gap(x, y)}, out=tmp_path, executor=executor)
    assert results(tmp_path) == alone


def test_a_study_whose_executor_breaks_resumes(alone, tmp_path):
    class Breaking(ThreadPoolExecutor):
        left = 9

        def submit(self, *arguments):
            self.left -= 1
            return super().submit(*arguments if self.left > 0 else (os.read, -1, 1))

    with Breaking(2) as executor, pytest.raises(OSError, match="Bad file descriptor"):
        study(out=tmp_path, executor=executor)
    assert (tmp_path / "replicates.partial").read_text().count("\n") == 1 + 8 * 3
    with ThreadPoolExecutor(2) as executor:
        study(out=tmp_path, executor=executor)
    assert results(tmp_path) == alone


def test_threads_take_turns_at_an_estimator_that_keeps_state():
    shared = []

    def remembering(x, y):
        shared.append(float(x[0]))
        time.sleep(0.002)
        return shared[-1]

    run = partial(jb.study, partial(draw, shift=0), {"first": remembering}, replicates=12)
    with ThreadPoolExecutor(3) as executor:
        assert run(executor=executor).summary == run().summary


def test_an_executor_may_use_the_global_generator_while_blocks_are_out():
    """Dask does, on another thread, for each result that it gathers."""

    class Noted(ThreadPoolExecutor):
        has_blocks = False

        def submit(self, *arguments):
            self.has_blocks = True
            return super().submit(*arguments)

    def interrupted(key, shift):
        if executor.has_blocks:
            random.random()
        return draw(key, shift)

    with Noted(1) as executor:
        result = jb.study(interrupted, {"gap": gap}, {"shift": [0, 1]}, None, 3, executor=executor)
    assert result.summary == jb.study(draw, {"gap": gap}, {"shift": [0, 1]}, None, 3).summary


def test_samples_of_many_lengths_are_not_batched_in_a_block_of_one(monkeypatch):
    def ragged(key):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return rng.normal(size=(2, rng.integers(20, 90)))

    run = partial(jb.study, ragged, {"gap": gap}, replicates=12)
    batches = []
    monkeypatch.setattr("jaxbreg.studies.plan.map_trace", lambda *given: batches.append(given))
    with ThreadPoolExecutor(1) as executor:
        assert run(executor=executor).summary == run().summary
    assert not batches


def test_the_last_seconds_of_a_study_are_shared_among_the_workers(monkeypatch):
    lengths = []

    def a_tenth_of_a_second_each(environment, index, setting, block, size):
        lengths.append(len(block))
        return len(block) * [[Outcome(1.0)]], len(block) / 10

    monkeypatch.setattr(executors, "run_block", a_tenth_of_a_second_each)
    with ThreadPoolExecutor(1) as executor:
        jb.study(draw, {"gap": gap}, {"shift": 0}, replicates=72, executor=executor)
    assert sum(lengths) == 72
    assert 1 < max(lengths) <= 16


def test_a_slow_setting_does_not_get_the_long_blocks_of_a_quick_one(monkeypatch):
    """A stop loses the blocks that are out, so none may take long."""
    lengths = [], []

    def quick_and_then_slow(environment, index, setting, block, size):
        lengths[index].append(len(block))
        return len(block) * [[Outcome(1.0)]], len(block) * (0.001, 2)[index]

    monkeypatch.setattr(executors, "run_block", quick_and_then_slow)
    with ThreadPoolExecutor(1) as executor:
        jb.study(draw, {"gap": gap}, {"shift": [0, 1]}, replicates=300, executor=executor)
    assert max(lengths[0]) > 100
    assert 2 * max(lengths[1]) <= 2 * executors.BLOCK_SECONDS


def test_a_block_larger_than_a_workers_memory_is_divided(alone, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbreg.studies.plan.BLOCK_BYTES_A_CORE", 500)
    with ThreadPoolExecutor(1) as executor:
        study(out=tmp_path, executor=executor)
    assert results(tmp_path) == alone


def test_what_an_executor_cannot_get_right_is_refused(monkeypatch):
    rng = np.random.default_rng(0)
    with pytest.raises(TypeError, match="get_executor"):
        study(executor=4)
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(ValueError, match="Seed them inside each call"):
            study({"noisy": lambda x, y: rng.choice(x)}, executor=executor)
        run_block = executors.run_block
        monkeypatch.setattr(
            executors, "run_block", lambda _, *rest: run_block(("9", True, True), *rest)
        )
        with pytest.raises(ValueError, match="the study has 9"):
            study(executor=executor)


class Elsewhere(Executor):
    """It is sent pickles, and its worker has x64 off, as a new process does."""

    def submit(self, fn, *arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(jax.enable_x64(False)(fn), *arguments)


def test_a_worker_keeps_the_precision_of_arrays_that_it_is_sent():
    third = jax.numpy.ones(()) / 3
    estimators = {"third": lambda x, y: 0 * x[0] + third}
    result = jb.study(draw, estimators, {"shift": 0}, replicates=1, executor=Elsewhere())
    assert result.summary[0]["mean"] == 1 / 3


def test_what_cannot_be_sent_to_a_process_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="cannot be sent to another process.*lock"):
        study({"locked": lambda x, y: lock.locked()}, executor=Elsewhere())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from distributed import LocalCluster

    file = str(tmp_path_factory.mktemp("dask") / "scheduler.json")
    options = {"scheduler_kwargs": {"dashboard": False, "scheduler_file": file}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **PRIVATE, **options) as cluster:
        processes = psutil.Process(), *psutil.Process().children()
        links = [link for process in processes for link in process.net_connections()]
        assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {"127.0.0.1"}
        yield cluster


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_dask_loses_nothing_when_a_worker_is_killed(cluster, alone, tmp_path):
    mark = tmp_path / "killed"

    def fatal(x, y):
        if y.mean() > 1.2 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return fussy(x, y)

    with cluster.get_client() as client:
        study({"fussy": fatal}, out=tmp_path / "out", executor=client.get_executor())
    assert mark.exists()
    assert results(tmp_path / "out") == alone


def run_config(folder, out, *options):
    (folder / "study.toml").write_text(CONFIG)
    return main(["study", str(folder / "study.toml"), "--out", str(folder / out), *options])


@pytest.mark.slow
def test_the_command_takes_a_schedulers_address_or_file(cluster, tmp_path, monkeypatch):
    assert run_config(tmp_path, "alone") == 0
    monkeypatch.delattr("jaxbreg.studies.plan.Setting._run")  # Only the workers can run a block.
    file = cluster.scheduler.scheduler_file
    for out, given in ("address", cluster.scheduler_address), ("file", file):
        assert run_config(tmp_path, out, "--scheduler", str(given)) == 0
        assert results(tmp_path / out) == results(tmp_path / "alone")


@pytest.mark.slow
def test_a_scheduler_that_goes_away_is_named(tmp_path, monkeypatch, capsys):
    from distributed import LocalCluster

    with LocalCluster(n_workers=0, **PRIVATE, scheduler_kwargs={"dashboard": False}) as empty:
        address, sent = empty.scheduler_address, []

        def closing(setting, *_):
            sent.append(setting)
            if len(sent) == 4:
                empty.close()
            return 1

        monkeypatch.setattr(executors, "_block_size", closing)
        monkeypatch.setattr(command, "CONNECT_SECONDS", 2)
        assert run_config(tmp_path, "out", "--scheduler", address) == 2
    message = capsys.readouterr().err
    assert f"Waiting for a worker to join {address}" in message
    assert f"The cluster at {address} lost a block" in message
    assert run_config(tmp_path, "out") == 0


def test_a_scheduler_that_is_not_there_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(command, "CONNECT_SECONDS", 0.3)
    with socket.socket() as unused, socket.create_server(("127.0.0.1", 0)) as silent:
        unused.bind(("127.0.0.1", 0))
        address, mute = (f"127.0.0.1:{port.getsockname()[1]}" for port in (unused, silent))
        for given in address, mute, f"nonsense://{address}", str(tmp_path / "dask.json"):
            assert run_config(tmp_path, "out", "--scheduler", given) == 2
            assert given in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert run_config(tmp_path, "out", "--scheduler", address) == 2
    assert "pip install distributed" in capsys.readouterr().err
