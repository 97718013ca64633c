"""A study's blocks, run by any `concurrent.futures.Executor` and collected in order."""

import functools
import math
import pickle
import threading
import time
from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from importlib import import_module, util

import jax
import numpy as np

from jaxbreg import __version__
from jaxbreg.batch.memory import ProgramLimit
from jaxbreg.config import InputError
from jaxbreg.studies.outcome import as_numbers
from jaxbreg.studies.plan import (
    BATCH_AGREEMENT,
    BLOCK_SECONDS,
    MOST_BLOCK_OUTCOMES,
    Blocks,
    Plan,
    Replicate,
    Setting,
)

# An executor does not tell how many workers it has, so they are counted by the work that they do.
FIRST_IN_FLIGHT, IN_FLIGHT_A_WORKER = 8, 4
LEAST_BLOCK_SECONDS = 0.3

# A worker runs one block at a time. A batch fills its cores or devices, and a user's function need
# not be safe in threads.
_one_block = threading.Lock()
_programs = functools.cache(ProgramLimit)

#: jaxbreg's version, and the two options of JAX's on which the data depend.
Environment = tuple[str, bool, bool]
TimedBlock = tuple[list[Replicate], float]


def blocks_on(executor: Executor, plan: Plan, done: int) -> Blocks:
    """As `plan.blocks`, but run by the executor. Closing it cancels the blocks that wait."""
    # Deciding watches the global generators, and Dask's threads use one while blocks are out.
    for setting, _ in plan.left(done):
        setting.decide()

    @functools.lru_cache(1)
    def sent(index: int) -> Setting | bytes:
        setting = plan.settings[index]
        return setting if isinstance(executor, ThreadPoolExecutor) else _pickled(setting)

    environment = __version__, jax.enable_x64.value, jax.threefry_partitionable.value
    flying, total = deque[tuple[Future[TimedBlock], int]](), len(plan.settings) * plan.replicates
    began, worked, bytes_a_second = time.monotonic(), 0.0, 0.0
    try:
        while flying or done < total:
            busy = worked / (time.monotonic() - began) if worked else 0
            most = FIRST_IN_FLIGHT + IN_FLIGHT_A_WORKER * busy
            if done < total and len(flying) < most:
                index, first = divmod(done, plan.replicates)
                setting = plan.settings[index]
                size = _block_size(setting, bytes_a_second, (total - done) / most)
                block = range(first, plan.replicates)[:size]
                future = executor.submit(run_block, environment, index, sent(index), block, size)
                flying.append((future, len(block) * setting.draws.replicate_bytes))
                done += len(block)
            else:
                future, data_bytes = flying.popleft()
                replicates, seconds = future.result()
                worked, bytes_a_second = worked + seconds, data_bytes / seconds
                yield replicates
    finally:
        for future, _ in flying:
            future.cancel()


def _block_size(setting: Setting, bytes_a_second: float, share: float) -> int:
    """A few seconds' work, or a `share` of what is left, so that the workers finish together."""
    rate = bytes_a_second / setting.draws.replicate_bytes
    wanted = max(min(BLOCK_SECONDS * rate, share), LEAST_BLOCK_SECONDS * rate, 1)
    # Sizes are powers of 4, because a device compiles for each.
    return min(4 ** round(math.log(wanted, 4)), MOST_BLOCK_OUTCOMES // len(setting.cells))


def _pickled(setting: Setting) -> bytes:
    """Only a worker opens these bytes, so a scheduler needs none of the user's modules."""
    # A process pool's own `pickle` would refuse lambdas, and miss a notebook's functions.
    pickler = import_module("cloudpickle") if util.find_spec("cloudpickle") else pickle
    try:
        return pickler.dumps(setting)
    except Exception as error:
        advice = " For lambdas, run: pip install cloudpickle" if pickler is pickle else ""
        raise TypeError(
            f"A draw, setting or estimator cannot be sent to another process: {error}.{advice}"
        ) from error


def run_block(
    environment: Environment, index: int, sent: Setting | bytes, block: range, size: int
) -> TimedBlock:
    """On a worker: the block's replicates, and the seconds that they took."""
    version, x64, partitionable = environment
    if version != __version__:
        raise InputError(f"A worker has jaxbreg {__version__}, and the study has {version}.")
    with _one_block, jax.enable_x64(x64), jax.threefry_partitionable(partitionable):
        began = time.perf_counter()
        # JAX's arrays would be rounded to float32 if they were loaded with x64 off.
        setting = pickle.loads(sent) if isinstance(sent, bytes) else sent
        _programs().enter(index)
        replicates = list(setting.run(block, size))
        if block.start == 0 and not all(setting.can_batch.values()):
            once, again = map(as_numbers, [replicates[0], *setting.run(range(1), size)])
            if not np.allclose(once, again, BATCH_AGREEMENT, 0, equal_nan=True):
                raise ValueError(
                    "An estimator gave two results for the same data, so an executor's blocks "
                    "could repeat its random numbers. Seed them inside each call."
                )
        return replicates, time.perf_counter() - began
