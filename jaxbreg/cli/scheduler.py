"""The Dask cluster that `jaxbreg study --scheduler` names. Its user starts and secures it."""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from pathlib import Path

from jaxbreg.config import InputError
from jaxbreg.extras import require

CONNECT_SECONDS = 30


@contextlib.contextmanager
def dask_executor(scheduler: str) -> Iterator[Executor]:
    """An executor on the scheduler with this address or file, under Dask's own TLS settings."""
    distributed = require("distributed", "--scheduler")
    address = scheduler if _is_address(scheduler) else _address_in(Path(scheduler))

    async def greet() -> None:
        """A client would wait for ever on a port that accepts and never answers."""
        security = distributed.Security().get_connection_args("client")
        await (await distributed.comm.connect(address, CONNECT_SECONDS, **security)).close()

    try:
        asyncio.run(asyncio.wait_for(greet(), CONNECT_SECONDS))
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error) or f"no answer within {CONNECT_SECONDS} seconds"
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {reason}") from None
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}.", file=sys.stderr)
        try:
            yield client.get_executor(pure=False)
        except (CancelledError, distributed.KilledWorker) as error:
            raise InputError(
                f"The cluster at {address} lost a block, and the same command resumes: {error!r}"
            ) from None


def _is_address(text: str) -> bool:
    return "://" in text or (":" in text and text.rpartition(":")[2].isdecimal())


def _address_in(file: Path) -> str:
    """A job script starts the scheduler beside the study, so its file may be yet to come."""
    deadline = time.monotonic() + CONNECT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return json.loads(file.read_bytes())["address"]
        time.sleep(0.1)
    raise InputError(
        f"No Dask scheduler wrote its address to {file} within {CONNECT_SECONDS} seconds. "
        "Give --scheduler its file, or an address such as tcp://node1:8786."
    )
