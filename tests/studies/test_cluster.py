"""How processes find one another and stop together. Threads stand in for them, on loopback."""

import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jaxbreg.cli.main import main
from jaxbreg.config import InputError
from jaxbreg.studies.configs import cluster, launcher

SLURM = {"SLURM_NTASKS": "8", "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 20)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "JOB_COMPLETION_")):
            monkeypatch.delenv(name)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def start(port):
    """Start one process of a job. Its future holds its results, or its error's text."""

    def process(rank, size, work):
        try:
            with cluster.join(f"127.0.0.1:{port}", None, size, rank) as joined:
                if rank:
                    return joined.serve(lambda job: work(joined, job))
                return [joined.gather(lambda job: work(joined, job), job) for job in (1, 2)]
        except InputError as error:
            return str(error)

    def submit(rank, size, work=lambda joined, job: 10 * job + joined.rank):
        return pool.submit(process, rank, size, work)

    with ThreadPoolExecutor(4) as pool:
        yield submit


def test_results_come_in_order_of_rank_whoever_starts_first(start):
    futures = [start(rank, 3) for rank in (2, 1, 0)]
    assert [future.result() for future in futures] == [None, None, [[10, 11, 12], [20, 21, 22]]]


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_process_stops_all(failing, start):
    def work(joined, job):
        if joined.rank == failing:
            raise InputError("no room")

    assert all("no room" in f.result() for f in [start(rank, 3, work) for rank in range(3)])


@pytest.mark.parametrize("killed", [0, 1])
def test_a_process_that_dies_without_a_word_stops_all(killed, start):
    def work(joined, job):
        for link in joined.links.values() if joined.rank == killed else []:
            link.connection.shutdown(socket.SHUT_RDWR)

    futures = [start(rank, 2, work) for rank in range(2)]
    assert futures[1 - killed].result() == f"The connection to process {killed} was lost."


@pytest.mark.parametrize(
    ("rank", "message"), [(0, "Only 1 of 2 processes joined"), (1, "Could not join process 0")]
)
def test_a_process_that_is_left_alone_says_so_in_time(rank, message, start, monkeypatch):
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 0.3)
    assert message in start(rank, 2).result(timeout=10)


def test_a_port_that_never_answers_is_given_up(start, port, monkeypatch):
    monkeypatch.setattr(cluster, "JOIN_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", port)):
        assert "within 0.3 seconds" in start(1, 2).result(timeout=10)
        assert f"Cannot listen at 127.0.0.1:{port}" in start(0, 2).result()


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(0, 3), (1, 3), (1, 3)], "Two processes have --rank 1"),
        ([(0, 2), (1, 3)], "--processes 3"),
    ],
)
def test_processes_that_disagree_are_all_told(places, message, start):
    assert all(message in future.result() for future in [start(*place) for place in places])


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.0\r\n\r\n", b'{"value": [1]}\n'])
def test_a_health_check_is_ignored(sent, start, port, monkeypatch):
    monkeypatch.setattr(cluster, "GREETING_SECONDS", 0.5)
    leader = start(0, 2)
    while not leader.done():
        with socket.socket() as stranger:
            if stranger.connect_ex(("127.0.0.1", port)) == 0:
                stranger.sendall(sent)
                assert start(1, 2).result() is None
                break
        time.sleep(0.01)
    assert leader.result() == [[10, 11], [20, 21]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rank 0", "need --coordinator"),
        ("--listen 8", "HOST:PORT"),
        ("--coordinator 127.0.0.1:65536", "HOST:PORT"),
        ("--listen 127.0.0.1:8476", "Give --coordinator, --processes and --rank"),
        ("--listen 127.0.0.1:8476 --processes 2 --rank 1", "Give --coordinator"),
        ("--coordinator 127.0.0.1:8476 --processes 2 --rank 2", "below --processes"),
    ],
)
def test_options_that_place_no_process_are_refused(options, message, capsys):
    assert main(["study", "study.toml", "--out", "out", *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM | {"SLURM_STEP_NODELIST": "node1"}, ("node1", 8, 5, 1)),
        (SLURM | {"SLURM_STEP_NODELIST": "big,node[1-3]"}, ("big", 8, 5, 1)),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[007,010-012],big"}, ("gpu007", 8, 5, 1)),
        (SLURM | {"SLURM_STEP_NODELIST": "r[2-3]n[05-08]-ib"}, ("r2n05-ib", 8, 5, 1)),
        (SLURM, 4 * (None,)),  # a batch script that does not call srun
        (
            MPI | {"OMPI_MCA_orte_hnp_uri": "7.0;tcp://127.0.0.1,127.0.0.2:9"},
            ("127.0.0.1", 4, 3, 0),
        ),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "7.0;tcp6://[::1]:9"}, ("::1", 4, 3, 0)),
        (MPI | SLURM | {"SLURM_STEP_NODELIST": "node1"}, (None, 4, 3, 0)),
    ],
)
def test_a_launcher_is_detected(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert launcher.detect(None) == expected


def test_a_kubernetes_job_is_detected(monkeypatch):
    jobs = {("my-study", "lab"): SimpleNamespace(spec=SimpleNamespace(parallelism=6))}
    batch = SimpleNamespace(read_namespaced_job=lambda *name: jobs[name])
    api = SimpleNamespace(
        config=SimpleNamespace(load_incluster_config=lambda: None),
        client=SimpleNamespace(BatchV1Api=lambda: batch),
    )
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    monkeypatch.setattr(socket, "getfqdn", lambda: "my-study-2.pods.lab.svc.cluster.local")
    monkeypatch.setitem(sys.modules, "kubernetes", None)
    assert launcher.detect(3) == ("my-study-0.pods", 3, 2, None)
    monkeypatch.setitem(sys.modules, "kubernetes", api)
    assert launcher.detect(None) == ("my-study-0.pods", 6, 2, None)


@pytest.mark.parametrize(("visible", "chosen"), [("0,1,2,3", "1"), ("3", None)])
def test_a_task_takes_one_gpu_unless_it_sees_only_one(visible, chosen, port, monkeypatch):
    task = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_STEP_NODELIST": "127.0.0.1"}
    for name, value in (SLURM | task | {"CUDA_VISIBLE_DEVICES": visible}).items():
        monkeypatch.setenv(name, value)
    settings = {}
    monkeypatch.setattr(cluster.jax.config, "update", settings.__setitem__)
    cluster.join(None, f"127.0.0.1:{port}", None, None)
    assert settings.get("jax_cuda_visible_devices") == chosen
    assert settings.keys() <= cluster.jax.config.values.keys()
