"""A study's blocks, run by any `concurrent.futures.Executor` and collected in order."""

import dataclasses
import functools
import math
import pickle
import time
from collections import deque
from concurrent.futures import Executor, Future
from importlib import import_module, util
from typing import Self

import jax

from jaxbreg import __version__
from jaxbreg.batch.memory import ProgramLimit
from jaxbreg.config import InputError
from jaxbreg.studies.calls import call_on_worker
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.studies.run import BLOCK_SECONDS, MOST_BLOCK_OUTCOMES, Block, Blocks, Runner

# An executor does not tell how many workers it has, so they are counted by the work that they do.
FIRST_IN_FLIGHT, IN_FLIGHT_A_WORKER = 8, 4

TimedBlock = tuple[list[list[Outcome]], float]


@dataclasses.dataclass(frozen=True)
class Job:
    """All that a worker needs to run a block as the study's own process would.

    Attributes:
        plan: it has only the block's setting.
        x64, partitionable: JAX's options of those names, on which the data depend.
    """

    plan: Plan
    block: Block
    can_batch: dict[int, bool]
    version: str
    x64: bool
    partitionable: bool

    @classmethod
    def of(cls, runner: Runner, block: Block) -> Self:
        plan = runner.plan._replace(settings=[runner.plan.settings[block.setting]])
        options = jax.enable_x64.value, jax.threefry_partitionable.value
        return cls(plan, block, runner.decide(block.setting), __version__, *options)

    def __reduce__(self) -> tuple[object, ...]:
        """A process pool's own `pickle` would refuse lambdas, and miss a notebook's functions."""
        pickler = import_module("cloudpickle") if util.find_spec("cloudpickle") else pickle
        try:
            return _loaded, (pickler.dumps(vars(self)),)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            advice = " For lambdas, run: pip install cloudpickle" if pickler is pickle else ""
            raise TypeError(
                f"A draw, setting or estimator cannot be sent to another process: {error}.{advice}"
            ) from error


def _loaded(fields: bytes) -> Job:
    return Job(**pickle.loads(fields))


def blocks_on(executor: Executor, runner: Runner, done: int) -> Blocks:
    """As `runner.blocks`, but run by the executor. Closing it cancels the blocks that wait."""
    plan, flying = runner.plan, deque[tuple[Future[TimedBlock], int]]()
    began, worked, bytes_a_second = time.monotonic(), 0.0, 0.0
    total = len(plan.settings) * plan.replicates
    try:
        while flying or done < total:
            busy = worked / (time.monotonic() - began) if worked else 0
            if done < total and len(flying) < FIRST_IN_FLIGHT + IN_FLIGHT_A_WORKER * busy:
                block, data_bytes = _next_block(plan, done, bytes_a_second)
                flying.append((executor.submit(run_job, Job.of(runner, block)), data_bytes))
                done += block.length
            else:
                future, data_bytes = flying.popleft()
                replicates, seconds = future.result()
                worked, bytes_a_second = worked + seconds, data_bytes / seconds
                yield [replicates]
    finally:
        for future, _ in flying:
            future.cancel()


def _next_block(plan: Plan, done: int, bytes_a_second: float) -> tuple[Block, int]:
    """A block that takes a worker a few seconds at this rate, and the size of its data."""
    setting, first = divmod(done, plan.replicates)
    source, cells = plan.settings[setting]
    each = max(source.replicate_bytes(), 1)
    # Sizes are powers of 4, because a device compiles for each.
    size = 4 ** round(math.log(max(BLOCK_SECONDS * bytes_a_second / each, 1), 4))
    size = min(size, plan.replicates, MOST_BLOCK_OUTCOMES // len(cells))
    length = min(size, plan.replicates - first)
    return Block(setting, first, length, size), length * each


def run_job(job: Job) -> TimedBlock:
    """On a worker: the block's replicates, and the seconds that they took."""
    if job.version != __version__:
        raise InputError(f"A worker has jaxbreg {__version__}, and the study has {job.version}.")
    began, (setting, first, length, capacity) = time.perf_counter(), job.block
    _programs().enter(setting)
    with jax.enable_x64(job.x64), jax.threefry_partitionable(job.partitionable):
        runner = Runner(job.plan, call_on_worker)
        runner.can_batch = [job.can_batch]
        replicates = list(runner.replicates(0, range(first, first + length), capacity))
    return replicates, time.perf_counter() - began


_programs = functools.cache(ProgramLimit)  # A worker has one for all its blocks.
