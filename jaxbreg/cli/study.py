"""`jaxbreg study`: run a config, or what is left of it, here or on the user's Dask cluster."""

import asyncio
import contextlib
import json
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from importlib import util
from pathlib import Path

import jax

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.config import InputError
from jaxbreg.extras import require
from jaxbreg.plots.axes import save_figure
from jaxbreg.studies.configs.design import Design, find_config
from jaxbreg.studies.configs.report import ConfigLayout, error_figure, printed_table
from jaxbreg.studies.folder import FIGURE, GROWING
from jaxbreg.studies.results import Study
from jaxbreg.studies.study import study as run_study

CONNECT_SECONDS = 30


@jax.enable_x64(True)
@jax.threefry_partitionable(True)  # The data depend on this default.
def study(config: Path, out: Path, strategy: Strategy, scheduler: str | None) -> None:
    design = (layout := ConfigLayout(find_config(config))).design
    cluster = contextlib.nullcontext() if scheduler is None else _dask_executor(scheduler)
    with cluster as executor, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* failed on every replicate")  # The table says so.
        try:
            result = run_study(
                **design.arguments(strategy), out=out, executor=executor, _layout=layout
            )
        except (OSError, KeyboardInterrupt):
            if (out / GROWING).exists():
                print(f"Stopped. The same command resumes from {out}.", file=sys.stderr)
            raise
    _plot_errors(out / FIGURE, design, result)
    print(printed_table(design, result))
    print(f"Results are in {out}", file=sys.stderr)


def _plot_errors(path: Path, design: Design, result: Study) -> None:
    if util.find_spec("matplotlib") is None:
        print("No figure was drawn. For one, run: pip install matplotlib", file=sys.stderr)
    elif any(tally.absolute_errors.mean > 0 for tally in result.tallies):
        save_figure(error_figure(design, result), path)


@contextlib.contextmanager
def _dask_executor(scheduler: str) -> Iterator[Executor]:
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
