"""Several processes on one job. Process 0 leads, and each of the others connects to it.

Replicates are independent, so only jobs and results pass between processes, as lines of JSON.
`jax.distributed` is not used: its only public way to send anything is a collective, which opens a
port on each host's public address.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxbreg.config import InputError
from jaxbreg.studies.configs import launcher

JOIN_SECONDS = 300
GREETING_SECONDS = 5  # after which a silent connection is taken for a stranger's
MOST_MESSAGE_BYTES = 2**28  # several times the largest block of results
# Probes of an idle connection find a host that has gone in 40 + 6 × 10 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 40, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}

Address = tuple[str, int]


def join(
    coordinator: str | None, listen: str | None, processes: int | None, rank: int | None
) -> "Cluster":
    """Connect to the other processes, if there is an address. The launcher supplies the rest."""
    if (given := listen or coordinator) is None:
        if (processes, rank) != (None, None):
            raise InputError("--processes and --rank need --coordinator HOST:PORT, or --listen.")
        return Cluster()
    own, leader = _address(given), _address(coordinator) if coordinator else None
    if None in (leader, processes, rank):
        launch = launcher.detect(processes)
        leader = leader or ((launch.host, own[1]) if launch.host else None)
        processes = launch.processes if processes is None else processes
        rank = launch.rank if rank is None else rank
        _use_one_gpu(launch.local_rank)
    if processes is None or rank is None or (rank and leader is None):
        raise InputError(
            "Cannot tell this process's place in the job from Slurm, Open MPI or Kubernetes. "
            "Give --coordinator, --processes and --rank."
        )
    if not 0 <= rank < processes:
        raise InputError(f"--rank must be from 0 and below --processes, {processes}, not {rank}.")
    print(f"Waiting up to {JOIN_SECONDS} seconds for the other processes.", file=sys.stderr)
    cluster, deadline = Cluster(rank, processes), time.monotonic() + JOIN_SECONDS
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(cluster)
        if leader and rank:
            _connect(cluster, leader, deadline)
        else:
            _accept(cluster, own, deadline)
        on_failure.pop_all()
    return cluster


class Link:
    """A connection to another process. A message has either a value or an error."""

    def __init__(self, connection: socket.socket, name: str) -> None:
        self.connection, self.name, self.lines = connection, name, connection.makefile("rb")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # the next `receive` says why the other end has gone
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, seconds: float | None = None) -> Any:
        try:
            self.connection.settimeout(seconds)
            message = json.loads(self.lines.readline(MOST_MESSAGE_BYTES))
            self.connection.settimeout(None)
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError) and seconds is not None:
                raise
            message = None
        match message:
            case {"value": value}:
                return value
            case {"error": reason}:
                raise InputError(f"{self.name} stopped: {reason}")
        raise InputError(f"The connection to {self.name} was lost.")

    def close(self) -> None:
        self.lines.close()
        self.connection.close()


@dataclasses.dataclass
class Cluster:
    """A process that leaves the `with` block, for whatever reason, stops the others too."""

    rank: int = 0
    size: int = 1
    links: dict[int, Link] = dataclasses.field(default_factory=dict)  # by the other end's rank

    def gather(self, work: Callable[[Any], Any], job: Any) -> list[Any]:
        """In process 0: the result of `work(job)` in each process. Both must suit JSON."""
        self.send(value=job)
        return [work(job), *(self.links[rank].receive() for rank in range(1, self.size))]

    def serve(self, work: Callable[[Any], Any]) -> None:
        """In any other process: work on each job, until process 0 is done."""
        while (job := self.links[0].receive()) is not None:
            self.send(value=work(job))

    def send(self, **message: Any) -> None:
        for link in self.links.values():
            link.send(**message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        if error:
            self.send(error=str(error) or kind.__name__)
        elif self.rank == 0:
            self.send(value=None)
        for link in self.links.values():
            link.close()


def _connect(cluster: Cluster, address: Address, deadline: float) -> None:
    failure = f"Could not join process 0 at {_text(address)} within {JOIN_SECONDS} seconds"
    while not cluster.links:
        try:
            connection = socket.create_connection(address, _seconds_until(deadline))
            cluster.links[0] = Link(connection, "process 0")
        except UnicodeError:
            raise InputError(f"{address[0]!r} is not a host's name.") from None
        except OSError as error:  # it may not have started yet
            if time.monotonic() >= deadline:
                raise InputError(f"{failure}: {error}") from None
            time.sleep(0.1)
    cluster.send(value={"rank": cluster.rank, "processes": cluster.size})
    try:
        cluster.links[0].receive(_seconds_until(deadline))
    except TimeoutError:
        raise InputError(f"{failure}: it did not report that all had joined.") from None


def _accept(cluster: Cluster, address: Address, deadline: float) -> None:
    with _server(address) as server:
        while len(cluster.links) < cluster.size - 1:
            server.settimeout(_seconds_until(deadline))
            try:
                link = Link(server.accept()[0], "a new process")
            except TimeoutError:
                first = next(rank for rank in range(1, cluster.size) if rank not in cluster.links)
                raise InputError(
                    f"Only {1 + len(cluster.links)} of {cluster.size} processes joined at "
                    f"{_text(address)} within {JOIN_SECONDS} seconds. Process {first} did not."
                ) from None
            _admit(cluster, link)
    cluster.send(value="joined")


def _admit(cluster: Cluster, link: Link) -> None:
    try:
        greeting = link.receive(GREETING_SECONDS)
    except (InputError, TimeoutError):
        greeting = None
    match greeting:
        case {"rank": int(rank), "processes": int(size)} if 0 < rank < size:
            if size != cluster.size:
                problem = f"Process {rank} has --processes {size}, and process 0 {cluster.size}."
            elif rank in cluster.links:
                problem = f"Two processes have --rank {rank}."
            else:
                link.name, cluster.links[rank] = f"process {rank}", link
                return
            link.send(error=problem)
            link.close()
            raise InputError(problem)
    link.close()  # a stranger, such as a health check


def _server(address: Address) -> socket.socket:
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        family = min(entry[0] for entry in found)  # IPv4, if the name has both
        return socket.create_server(address, family=family, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot listen at {_text(address)}. The address must be this host's, and the port "
            f"free. {error}"
        ) from None


def _use_one_gpu(local_rank: int | None) -> None:
    """Give each of a host's processes its own GPU, unless the launcher has done so."""
    for platform, variable in ("cuda", "CUDA_VISIBLE_DEVICES"), ("rocm", "ROCR_VISIBLE_DEVICES"):
        sees_one = re.fullmatch("[^,]+", os.environ.get(variable, ""))
        if local_rank is not None and not sees_one:
            jax.config.update(f"jax_{platform}_visible_devices", str(local_rank))


def _address(text: str) -> Address:
    parts = re.fullmatch(r"([^][]+|\[[^][]+\]):(\d{1,5})", text)
    if not parts or not 0 < int(parts[2]) < 2**16:
        raise InputError(f"An address is HOST:PORT, such as 127.0.0.1:8476, not {text!r}.")
    return parts[1].strip("[]"), int(parts[2])


def _text(address: Address) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)  # 0 would make a socket non-blocking
