"""A study's blocks on other processes: those of the user's executor, or one for each core.

Without an executor, only calls of jaxbreg's own estimators leave this process. A user's function
may write files, log or keep state, which no check can rule out.
"""

import contextlib
import functools
import inspect
import io
import itertools
import math
import multiprocessing
import os
import pickle
import signal
import statistics
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxbreg import __version__
from jaxbreg.batch.map_batch import is_wide
from jaxbreg.batch.memory import ProgramLimit
from jaxbreg.config import InputError
from jaxbreg.studies.draws import attempt
from jaxbreg.studies.outcome import ERROR_PREFIX, Outcome, as_numbers
from jaxbreg.studies.plan import (
    BLOCK_SECONDS,
    CHECKED_REPLICATES,
    MOST_BLOCK_OUTCOMES,
    ROUNDING_OF_SPREAD,
    Blocks,
    PlainCalls,
    Plan,
    Replicate,
    Setting,
)

# An executor does not tell how many workers it has, so they are counted by the work that they do.
FIRST_IN_FLIGHT, IN_FLIGHT_A_WORKER = 8, 4
LEAST_BLOCK_SECONDS = 0.3
START_SECONDS = 6  # A new worker loses about this long to imports and compiling.
TIMED_REPLICATES = 4  # The first ones may compile, so fewer do not show the pace.
WORKER_VARIABLES = {
    # A worker has one core, and no GPU.
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"),
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    # loky would take compiled programs for a leak, and restart the worker.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize),
}
# A pickle for the pool may name only these packages, and jaxbreg.
DATA_PACKAGES = "builtins", "datetime", "functools", "jax", "numpy", "pandas", "polars", "pyarrow"

# A worker runs one block at a time. A batch fills its cores or devices, and a user's function need
# not be safe in threads.
_one_block = threading.Lock()
_programs = functools.cache(ProgramLimit)

#: jaxbreg's version, and the two options of JAX's on which the data depend.
Environment = tuple[str, bool, bool]


def blocks_on(executor: Executor, plan: Plan, done: int) -> Blocks:
    """The blocks after the first `done` replicates, in order. Closing it cancels the rest."""
    # Deciding watches the global generators, and Dask's threads use one while blocks are out.
    for setting, _ in plan.left(done):
        setting.decide()

    @functools.lru_cache(1)
    def sent(index: int) -> Setting | bytes:
        setting = plan.settings[index]
        return setting if isinstance(executor, ThreadPoolExecutor) else _pickled(setting)

    environment = __version__, jax.enable_x64.value, jax.threefry_partitionable.value
    flying, total = deque[tuple[int, Future[tuple[list[Replicate], float]]]](), plan.total
    # One setting may be far slower than the last, so each has its own replicates a second.
    began, worked, rates = time.monotonic(), 0.0, dict[int, float]()
    try:
        while flying or done < total:
            busy = worked / (time.monotonic() - began) if worked else 0
            most = FIRST_IN_FLIGHT + IN_FLIGHT_A_WORKER * busy
            if done < total and len(flying) < most:
                index, first = divmod(done, plan.replicates)
                size = _block_size(plan.settings[index], rates.get(index, 0), (total - done) / most)
                block = range(first, plan.replicates)[:size]
                future = executor.submit(run_block, environment, index, sent(index), block, size)
                flying.append((index, future))
                done += len(block)
            else:
                index, future = flying[0]
                replicates, seconds = future.result()
                flying.popleft()
                worked, rates[index] = worked + seconds, len(replicates) / seconds
                yield replicates
    finally:
        for _, future in flying:
            future.cancel()


def _block_size(setting: Setting, rate: float, share: float) -> int:
    """A few seconds' work, or a `share` of what is left, so that the workers finish together."""
    wanted = max(min(BLOCK_SECONDS * rate, share), LEAST_BLOCK_SECONDS * rate, 1)
    # Sizes are powers of 4, because a device compiles for each.
    return min(4 ** round(math.log(wanted, 4)), MOST_BLOCK_OUTCOMES // len(setting.cells))


def _pickled(work: object) -> bytes:
    """Only a worker opens these bytes, so a scheduler needs none of the user's modules."""
    import cloudpickle

    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise TypeError(
            f"A draw, setting or estimator cannot be sent to another process: {error}."
        ) from error


def run_block(
    environment: Environment, index: int, sent: Setting | bytes, block: range, size: int
) -> tuple[list[Replicate], float]:
    """On an executor's worker: the block's replicates, and the seconds that they took."""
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
            if not np.allclose(once, again, ROUNDING_OF_SPREAD, 0, equal_nan=True):
                raise ValueError(
                    "An estimator gave two results for the same data, so an executor's blocks "
                    "could repeat its random numbers. Seed them inside each call."
                )
        return replicates, time.perf_counter() - began


class LocalRun:
    """A study without an executor. It draws and batches here. A pool may make its plain calls."""

    def __init__(self, plan: Plan, done: int) -> None:
        self._plan, self._done = plan, done
        self._seconds, self._slowest = deque[float](maxlen=CHECKED_REPLICATES), 0.0
        self._pool: Any = None
        # Workers must not open a GPU, and a process that is itself a worker has no spare cores.
        self._may_start = not (is_wide("auto") or multiprocessing.parent_process())

    def blocks(self) -> Blocks:
        """The blocks that are left. Closing it ends the pool's workers."""
        try:
            for setting, indices in self._plan.left(self._done):
                end = self._done + len(indices)
                yield from setting.blocks(indices, caller=self._outcomes)
                self._done = end
        finally:
            self._end_pool()

    def _outcomes(self, block: Iterator[PlainCalls]) -> Iterator[list[Outcome]]:
        for calls in block:
            if self._pool or self._wants_pool(calls):
                rest = [calls, *block]
                for each, outcomes in itertools.zip_longest(rest, self._from_pool(rest)):
                    yield outcomes or each.run()
            else:
                began, outcomes = time.perf_counter(), calls.run()
                self._seconds.append(time.perf_counter() - began)
                self._slowest = max(self._slowest, self._seconds[-1])
                self._done += 1
                yield outcomes

    def _wants_pool(self, calls: PlainCalls) -> bool:
        """It is decided once, when the rest of the study first seems long enough."""
        if not self._may_start or self._useful_workers() < 2:
            return False
        self._may_start = False
        return attempt(_own_pickle, calls) is not None and _most_workers() > 1

    def _useful_workers(self) -> int:
        """Each worker must have more to do than starting costs it."""
        if len(self._seconds) < TIMED_REPLICATES:
            return 0
        # The slowest call shows what an estimator's first use costs on this machine.
        left, start = self._plan.total - self._done, START_SECONDS + self._slowest
        return int(left * statistics.median_low(self._seconds) / start)

    def _from_pool(self, block: list[PlainCalls]) -> Iterator[list[Outcome] | None]:
        """The workers' outcomes. If anything goes wrong they end early, and so does the pool."""
        try:
            self._pool = self._pool or _new_pool(min(self._useful_workers(), _most_workers()))
            index = self._done // self._plan.replicates
            for future in [self._pool.submit(_run_calls, index, _own_pickle(c)) for c in block]:
                yield future.result()
        except Exception as error:
            print(f"The study goes on in one process. {error}", file=sys.stderr)
            self._end_pool()

    def _end_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=True)  # loky fails at this if a future has been cancelled.


class _OwnPickler(pickle.Pickler):
    """It refuses any class or function but those of jaxbreg and of plain data."""

    def reducer_override(self, part: object) -> Any:
        if inspect.isclass(part) or inspect.isroutine(part):
            module = getattr(part, "__module__", None) or "builtins"
            is_data = module.partition(".")[0] in DATA_PACKAGES
            # A generator is no plain data, because each call would move it on.
            if not (is_data or module.startswith("jaxbreg.")) or module.startswith("numpy.random"):
                raise TypeError(f"{part!r} is not jaxbreg's own.")
        return NotImplemented


def _own_pickle(calls: PlainCalls) -> bytes:
    """It raises unless the estimators are jaxbreg's functions, and are given none of the user's."""
    for fn, _ in calls.estimators:
        while isinstance(fn, functools.partial):
            fn = fn.func
        if not (inspect.isfunction(fn) and str(fn.__module__).startswith("jaxbreg.")):
            raise TypeError(f"{fn!r} is not jaxbreg's own.")
    _OwnPickler(file := io.BytesIO()).dump(calls)
    return file.getvalue()


def _most_workers() -> int:
    """One for each core, as far as there is memory for more processes of this one's size."""
    import loky
    import psutil

    room = psutil.virtual_memory().available // psutil.Process().memory_info().rss
    return min(loky.cpu_count(), room)


def _new_pool(workers: int) -> Executor:
    """Processes with this one's settings. They do not run the main script again."""
    import loky

    options = dict(jax.config.values) | {"jax_platforms": "cpu", "jax_default_device": None}
    settings = os.getpid(), options, np.geterr()
    return loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=settings, env=WORKER_VARIABLES
    )


def _start_worker(parent: int, options: dict[str, object], numpy_errors: Any) -> None:
    import psutil

    def end_with_parent() -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        os._exit(1)

    # The study's process ends its workers, after Ctrl-C too. If it is killed, they end themselves.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    for name, value in dict(jax.config.values).items():
        if options.get(name, value) != value:
            jax.config.update(name, options[name])
    np.seterr(**numpy_errors)


def _run_calls(index: int, sent: bytes) -> list[Outcome] | None:
    """On the pool's worker: None if a call warns or raises, for the study's process to repeat."""
    _programs().enter(index)
    calls = pickle.loads(sent)
    with warnings.catch_warnings(record=True, action="always") as warned:
        outcomes = calls.run()
    has_raised = any(outcome.status.startswith(ERROR_PREFIX) for outcome in outcomes)
    return None if warned or has_raised else outcomes
