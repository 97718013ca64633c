"""Studies that are stopped, resumed, or cached, and a batch that spans processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from jaxbreg.cli.main import main

STUDY = """
replicates = 1501
sizes = [2000, 60]
p = { law = "normal" }
q = { law = "normal", mean = 1 }
estimators = [{ name = "ratio_power", alpha = [0.1, 0.2] }]
"""
pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and file modes")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A config, the results of an unbroken run in `whole`, and the cache that it left."""
    home = tmp_path_factory.mktemp("long")
    (home / "study.toml").write_text(STUDY)
    assert finish(start(home, home / "whole")) == 0
    return home


def start(home, out, *options, config="study.toml", program=("-m", "jaxbreg"), **variables):
    environment = os.environ | {"XDG_CACHE_HOME": str(home), "JAX_PLATFORMS": "cpu"} | variables
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    arguments = [sys.executable, *program, "study", home / config, "--out", out, *options]
    return psutil.Popen(
        arguments, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def after(setup):
    return "-c", f"{setup}; import runpy; runpy.run_module('jaxbreg', run_name='__main__')"


def finish(process, says=""):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        if process.poll() is None:
            process.kill()
    assert "Traceback" not in output, output
    assert says in output, output
    return process.returncode


def wait_for_results(process, out):
    log = out / "replicates.partial"
    while not (log.exists() and log.stat().st_size > 1000):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def resume(home, out):
    return main(["study", str(home / "study.toml"), "--out", str(out)])


def assert_whole(home, out):
    for name in "summary.csv", "replicates.csv":
        assert (out / name).read_text().splitlines() == (home / "whole" / name).read_text().split()
    assert not list(out.glob("*.partial"))


@posix
@pytest.mark.parametrize(("how", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_stopped_study_resumes(how, status, home, tmp_path, capsys):
    # A shell's background jobs, and so perhaps these tests, inherit an order to ignore Ctrl-C.
    listening = after("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
    process = start(home, tmp_path, program=listening)
    wait_for_results(process, tmp_path)
    process.suspend()
    assert resume(home, tmp_path) == 2
    assert "Another study is running" in capsys.readouterr().err
    process.send_signal(getattr(signal, how))
    process.resume()
    assert finish(process) == status
    assert not (tmp_path / "summary.csv").exists()
    assert resume(home, tmp_path) == 0
    assert_whole(home, tmp_path)


@posix
def test_a_study_that_runs_out_of_room_resumes(home, tmp_path):
    limited = after("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, 2 * [200_001])")
    assert finish(start(home, tmp_path, program=limited), "same command resumes") == 2
    assert (tmp_path / "replicates.partial").stat().st_size == 200_001
    assert resume(home, tmp_path) == 0
    assert_whole(home, tmp_path)


@posix
def test_the_cache_is_private_is_used_and_mends_itself(home, tmp_path):
    cache = home / "jaxbreg"
    assert cache.stat().st_mode & 0o777 == 0o700
    before = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    *_, emptied, cut = sorted(before, key=lambda path: path.stat().st_size)
    os.truncate(emptied, 0)
    os.truncate(cut, 4096)
    suspect = {path for path in before if path.stat().st_size % 4096 == 0}
    assert finish(start(home, tmp_path / "out")) == 0
    assert_whole(home, tmp_path / "out")
    assert all(path.stat().st_size > 4096 for path in (emptied, cut))
    assert {p for p in cache.iterdir() if p.stat().st_mtime_ns != before.get(p)} == suspect


@posix
def test_the_cache_can_be_off_and_is_never_shared(home, tmp_path):
    off = start(home, home / "whole", "--no-cache", XDG_CACHE_HOME=str(tmp_path))
    assert finish(off) == 0
    assert not (tmp_path / "jaxbreg").exists()
    (tmp_path / "jaxbreg").mkdir()
    (tmp_path / "jaxbreg").chmod(0o777)
    shared = start(home, home / "whole", XDG_CACHE_HOME=str(tmp_path))
    assert finish(shared, "other users can write") == 0


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


SHARDED = """
import json, sys, jax, numpy as np, jaxbreg as jb
jax.config.update("jax_cpu_collectives_implementation", None)
address, rank = sys.argv[-2:]
jax.distributed.initialize(
    address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
xs = np.random.default_rng(0).normal(np.arange(6)[:, None], 1, (6, 100))
sharding = jax.NamedSharding(jax.make_mesh((2,), ("r",)), jax.P("r"))
spread = jax.make_array_from_callback(xs.shape, sharding, lambda rows: xs[rows])
means = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), spread).theta["mu"]
(own,) = means.addressable_shards
print(json.dumps([means.shape, own.data.tolist(), xs[own.index].mean(1).tolist()]))
"""


def test_fit_batch_follows_an_array_that_spans_processes(home, tmp_path, address):
    both = [start(home, tmp_path, address, rank, program=("-c", SHARDED)) for rank in "01"]
    for process in both:
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0, output
        shape, means, expected = json.loads(output.splitlines()[-1])
        assert (shape, len(means)) == ([6], 3)
        assert means == pytest.approx(expected, abs=1e-4)
