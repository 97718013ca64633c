"""A study's blocks on other processes: those of the user's executor, or one for each core.

Without an executor, a study starts in this process, and moves to a pool only if that is quicker and
gives the same results. Whatever then goes wrong there, this process takes over.
"""

import contextlib
import functools
import inspect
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
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np

from jaxbreg import __version__
from jaxbreg.batch.map_batch import is_wide
from jaxbreg.batch.memory import ProgramLimit
from jaxbreg.config import InputError
from jaxbreg.studies.draws import global_generators
from jaxbreg.studies.outcome import ERROR_PREFIX, as_numbers
from jaxbreg.studies.plan import (
    BLOCK_BYTES_A_CORE,
    BLOCK_SECONDS,
    CHECKED_REPLICATES,
    MOST_BLOCK_OUTCOMES,
    ROUNDING_OF_SPREAD,
    Blocks,
    Plan,
    Replicate,
    Setting,
)

T = TypeVar("T")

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

# A worker runs one block at a time. A batch fills its cores or devices, and a user's function need
# not be safe in threads.
_one_block = threading.Lock()
_programs = functools.cache(ProgramLimit)

#: jaxbreg's version, and the two options of JAX's on which the data depend.
Environment = tuple[str, bool, bool]
#: For each cell that raised and each line that warned, the place of its first replicate in a block.
Events = dict[Hashable, int]
Watched = tuple[list[Replicate], Events]


def blocks_on(executor: Executor, plan: Plan, done: int) -> Blocks:
    """As `plan.blocks`, but run by the user's executor. Closing it cancels the waiting blocks."""
    # Deciding watches the global generators, and Dask's threads use one while blocks are out.
    for setting, _ in plan.left(done):
        setting.decide()

    @functools.lru_cache(1)
    def sent(index: int) -> Setting | bytes:
        setting = plan.settings[index]
        return setting if isinstance(executor, ThreadPoolExecutor) else _pickled(setting)

    def submit(index: int, block: range, size: int) -> Future[tuple[list[Replicate], float]]:
        future = executor.submit(run_block, environment, index, sent(index), block, size)
        submitted.add(future)
        return future

    environment = __version__, jax.enable_x64.value, jax.threefry_partitionable.value
    submitted = weakref.WeakSet[Future[Any]]()
    try:
        yield from _in_order(submit, plan, done)
    finally:
        for future in list(submitted):
            future.cancel()


def _in_order(
    submit: Callable[[int, range, int], Future[tuple[T, float]]], plan: Plan, done: int
) -> Iterator[T]:
    """The result of each block that is left, while later blocks are in flight."""
    flying, total = deque[tuple[Future[tuple[T, float]], int]](), plan.total
    began, worked, bytes_a_second = time.monotonic(), 0.0, 0.0
    while flying or done < total:
        busy = worked / (time.monotonic() - began) if worked else 0
        most = FIRST_IN_FLIGHT + IN_FLIGHT_A_WORKER * busy
        if done < total and len(flying) < most:
            index, first = divmod(done, plan.replicates)
            setting = plan.settings[index]
            size = _block_size(setting, bytes_a_second, (total - done) / most)
            block = range(first, plan.replicates)[:size]
            data_bytes = len(block) * setting.draws.replicate_bytes
            flying.append((submit(index, block, size), data_bytes))
            done += len(block)
        else:
            future, data_bytes = flying.popleft()
            result, seconds = future.result()
            worked, bytes_a_second = worked + seconds, data_bytes / seconds
            yield result


def _block_size(setting: Setting, bytes_a_second: float, share: float) -> int:
    """A few seconds' work, or a `share` of what is left, so that the workers finish together."""
    rate = bytes_a_second / setting.draws.replicate_bytes
    wanted = max(min(BLOCK_SECONDS * rate, share), LEAST_BLOCK_SECONDS * rate, 1)
    # Sizes are powers of 4, because a device compiles for each.
    return min(4 ** round(math.log(wanted, 4)), MOST_BLOCK_OUTCOMES // len(setting.cells))


def _pickled(work: object) -> bytes:
    """Only a worker opens these bytes, so a scheduler needs none of the user's modules."""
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
    """A study without an executor.

    Attributes:
        done: how many of the study's replicates have been handed out.
    """

    def __init__(self, plan: Plan, done: int) -> None:
        self.plan, self.done = plan, done
        self._blocks: Iterator[Iterable[Replicate]] = plan.blocks(done)
        self._latest = deque[Replicate](maxlen=CHECKED_REPLICATES)
        self._seconds, self._slowest = deque[float](maxlen=CHECKED_REPLICATES), 0.0

    def blocks(self) -> Blocks:
        """As `plan.blocks`, but on every core if the estimators' plain calls would take long."""
        # Workers must not open a GPU, and a process that is itself a worker has no spare cores.
        if not (is_wide("auto") or multiprocessing.parent_process()):
            yield from self._here_until(lambda: self._useful_workers() > 1)
            try:
                if (useful := self._useful_workers()) > 1 and (most := _most_workers()) > 1:
                    yield from self._on_pool(min(useful, most))
            except Exception as error:
                print(f"The study goes on in one process. {error}", file=sys.stderr)
        yield from self.plan.blocks(self.done)

    def _here_until(self, is_enough: Callable[[], bool]) -> Blocks:
        """Run replicates in this process. After each that has plain calls, it may stop."""

        def timed(block: Iterator[Replicate]) -> Iterator[Replicate]:
            # A block comes with its batches done, and makes its plain calls as it is read.
            began = time.perf_counter()
            for replicate in block:
                self._seconds.append(time.perf_counter() - began)
                self._slowest = max(self._slowest, self._seconds[-1])
                self._latest.append(replicate)
                self.done += 1
                yield replicate
                if is_enough():
                    unfinished.append(block)
                    return
                began = time.perf_counter()

        unfinished: list[Iterable[Replicate]] = []
        while not unfinished and (block := next(self._blocks, None)) is not None:
            if all(self.plan.settings[self.done // self.plan.replicates].can_batch.values()):
                self.done += len(block := list(block))
                yield block
            else:
                yield timed(iter(block))
        self._blocks = itertools.chain(unfinished, self._blocks)

    def _useful_workers(self) -> int:
        """Each worker must have more to do than starting costs it."""
        if len(self._seconds) < TIMED_REPLICATES:
            return 0
        # The slowest call shows what an estimator's first use costs on this machine.
        left, start = self.plan.total - self.done, START_SECONDS + self._slowest
        return int(left * statistics.median_low(self._seconds) / start)

    def _on_pool(self, workers: int) -> Blocks:
        """The remaining blocks. It raises as soon as they might differ from this process's."""
        sent, state = _with_own_modules(self.plan), _state(self.plan)
        if len(sent) > BLOCK_BYTES_A_CORE:
            raise ValueError("Its functions hold too much data to send with each block.")
        yield from self._here_until(lambda: True)
        _require_state(self.plan, state)

        def submit(index: int, block: range, size: int) -> Future[tuple[Watched, float]]:
            return pool.submit(_run_stateless, sent, index, block, size)

        with _local_pool(workers) as pool:
            # As a trial, the workers repeat the last moments' work. This process goes on meanwhile.
            index, last = divmod(self.done - 1, self.plan.replicates)
            count = math.ceil(LEAST_BLOCK_SECONDS / statistics.median_low(self._seconds))
            expected = list(self._latest)[-min(count, last + 1) :]
            repeated = range(last + 1)[-len(expected) :]
            trials = [submit(index, repeated, len(repeated)) for _ in range(workers)]
            yield from self._here_until(lambda: all(trial.done() for trial in trials))
            if self.done == self.plan.total:
                return
            _require_state(self.plan, state)
            for trial in trials:
                (replicates, _), _ = trial.result()
                _require_same(replicates, expected)
            yield from self._checked(_in_order(submit, self.plan, self.done))

    def _checked(self, results: Iterable[Watched]) -> Blocks:
        """The first replicate with each event is run again in this process.

        That shows a warning as usual, and finds an exception that only a worker would raise.
        """
        seen: set[Hashable] = set()
        for replicates, events in results:
            index, first = divmod(self.done, self.plan.replicates)
            for place in sorted({events[event] for event in events.keys() - seen}):
                here = self.plan.settings[index].run(range(first + place, first + place + 1))
                _require_same(list(here), [replicates[place]])
            seen.update(events)
            self.done += len(replicates)
            yield replicates


def _require_same(first: list[Replicate], second: list[Replicate]) -> None:
    if repr(first) != repr(second):  # Unlike the numbers, the texts of two NaNs are equal.
        raise ValueError("An estimator gave other results in a worker.")


def _state(plan: Plan) -> bytes:
    """All that a call of the user's functions could change, as far as pickling can see."""
    functions = [(each.draws.fn, each.draws.setting, each.cells) for each in plan.settings]
    return _with_own_modules(functions) + global_generators()


def _require_state(plan: Plan, state: bytes) -> None:
    if _state(plan) != state:
        raise ValueError("Its functions change a variable or a generator that outlasts the call.")


def _with_own_modules(work: object) -> bytes:
    """A pickle that holds what it needs of the user's own modules, as they are now.

    A worker that imported them would miss changes to their variables, and might find edited files.
    """
    already = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as registered:
        for name, module in sys.modules.copy().items():
            if _is_own(module) and name == module.__name__ and name not in already:
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return _pickled(work)


def _is_own(module: object) -> bool:
    """Whether a module is neither Python's, nor jaxbreg's, nor an installed package's."""
    file = inspect.getattr_static(module, "__file__", None)  # `getattr` could load a lazy module.
    if not isinstance(file, str) or not file.endswith(".py") or "-packages" + os.sep in file:
        return False
    homes = Path(os.__file__).parent, Path(__file__).parents[1]
    return not any(map(Path(file).is_relative_to, homes))


def _most_workers() -> int:
    """One for each core, as far as there is memory for more processes of this one's size."""
    import loky
    import psutil

    room = psutil.virtual_memory().available // psutil.Process().memory_info().rss
    return min(loky.cpu_count(), room)


@contextlib.contextmanager
def _local_pool(workers: int) -> Iterator[Executor]:
    """Processes with this one's settings. They do not run the main script again."""
    import loky

    options = dict(jax.config.values) | {"jax_platforms": "cpu", "jax_default_device": None}
    settings = os.getpid(), options, np.geterr(), list(warnings.filters)
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=settings, env=WORKER_VARIABLES
    )
    try:
        yield pool
    finally:
        pool.shutdown(kill_workers=True)  # loky fails at this if a future has been cancelled.


def _start_worker(
    parent: int, options: dict[str, object], numpy_errors: Any, filters: list[Any]
) -> None:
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
    warnings.filters = filters
    # A worker may meet a cache entry that another is still writing, and then just compiles it.
    warnings.filterwarnings("ignore", "Error reading persistent compilation cache")


# A worker keeps one copy of the user's functions, so that their programs are compiled once.
_loaded = functools.lru_cache(1)(pickle.loads)


def _run_stateless(sent: bytes, index: int, block: range, size: int) -> tuple[Watched, float]:
    """On the pool's worker: the block's replicates and events, and the seconds that they took."""
    began, state = time.perf_counter(), _state(plan := _loaded(sent))
    replicates: list[Replicate] = []
    events: Events = {}
    _programs().enter(index)
    with warnings.catch_warnings(record=True) as warned:
        for place, replicate in enumerate(plan.settings[index].run(block, size)):
            replicates.append(replicate)
            for cell, outcome in enumerate(replicate):
                if outcome.status.startswith(ERROR_PREFIX):
                    events.setdefault((index, cell), place)
            while warned:
                warning = warned.pop()
                events.setdefault((warning.filename, warning.lineno), place)
    _require_state(plan, state)
    return (replicates, events), time.perf_counter() - began
