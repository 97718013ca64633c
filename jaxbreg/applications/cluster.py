"""Several processes on one job, joined by `jax.distributed`. Process 0 leads.

Replicates are independent, so only small messages pass between processes. They go through the
coordinator's key-value store: a collective would open a port on the host's public address.
"""

import dataclasses
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, Self

import jax
from jax._src.clusters import ClusterEnv
from jax._src.distributed import global_state

from jaxbreg.applications.config import InputError


def join(
    coordinator: str | None, listen: str | None, processes: int | None, rank: int | None
) -> "Cluster":
    """Connect to the other processes, if there is an address. JAX detects what is not given."""
    address = listen or coordinator
    if address is None:
        if (processes, rank) != (None, None):
            raise InputError("--processes and --rank need --coordinator HOST:PORT, or --listen.")
        return Cluster()
    for given in filter(None, (coordinator, listen)):
        if not (port := re.fullmatch(r".+:(\d+)", given)) or not 0 < int(port[1]) < 2**16:
            raise InputError(f"An address is HOST:PORT, such as 127.0.0.1:8476, not {given!r}.")
    os.environ["JAX_COORDINATOR_PORT"] = address.rsplit(":")[-1]  # for a detected coordinator
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    given_all = None not in (coordinator, processes, rank)
    print("Waiting for the other processes.", file=sys.stderr)
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python is deaf while JAX waits
    try:
        if (_detected_rank(address) if rank is None else rank) == 0:
            _check_free(address)
        jax.distributed.initialize(
            coordinator,
            processes,
            rank,
            cluster_detection_method="deactivate" if given_all else None,
            coordinator_bind_address=address,
        )
    except ValueError as error:
        raise InputError(
            f"{error} Outside a cluster that JAX detects, give --coordinator, --processes and "
            "a --rank from 0."
        ) from None
    except (OSError, jax.errors.JaxRuntimeError) as error:
        raise InputError(
            f"Cannot meet at {address}. Is it free, and this host's? {error}"
        ) from None
    finally:
        signal.signal(signal.SIGINT, on_interrupt)
    return Cluster(jax.process_index(), jax.process_count())


def _detected_rank(address: str) -> int | None:
    return ClusterEnv.auto_detect_unset_distributed_params(address, None, None, None, None, None)[2]


def _check_free(address: str) -> None:
    """JAX's coordinator can crash the process, with no exception, where it cannot listen."""
    host, port = address.rsplit(":", 1)
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    socket.create_server((host.strip("[]"), int(port)), family=family).close()


@dataclasses.dataclass
class Cluster:
    """A process that leaves the `with` block, for whatever reason, stops the others too."""

    rank: int = 0
    size: int = 1
    turn: int = 0

    def gather(self, work: Callable[[Any], Any], job: Any) -> list[Any]:
        """In process 0: the result of `work(job)` in each process. Both must suit JSON."""
        self._send({"value": job})
        results = [work(job)]
        return results + [self._receive(rank, self.turn - 1) for rank in range(1, self.size)]

    def serve(self, work: Callable[[Any], Any]) -> None:
        """In any other process: work on each job, until process 0 is done."""
        while (job := self._receive(0, self.turn)) is not None:
            self._send({"value": work(job)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        self._send({"error": str(error) or kind.__name__} if error else {"value": None})
        if self.size > 1:
            jax.distributed.shutdown()  # now, as the others will not wait long for it

    def _send(self, message: dict[str, Any]) -> None:
        for other in [0] if self.rank else range(1, self.size):
            _store().key_value_set(_key(self.rank, other, self.turn), json.dumps(message))
        self.turn += 1

    def _receive(self, sender: int, turn: int) -> Any:
        key, text = _key(sender, self.rank, turn), None
        while text is None:
            try:  # A blocking read would be deaf to Ctrl-C.
                text = _store().key_value_try_get(key)
            except jax.errors.JaxRuntimeError as error:
                if "NOT_FOUND" not in str(error):
                    raise InputError(f"Process 0 cannot be reached: {error}") from None
                time.sleep(0.02)
        _store().key_value_delete(key)
        message = json.loads(text)
        if "error" in message:
            raise InputError(f"process {sender} stopped: {message['error']}")
        return message["value"]


def _key(sender: int, receiver: int, turn: int) -> str:
    return f"jaxbreg/{sender}/{receiver}/{turn}"


def _store() -> Any:
    return global_state.client
