"""A study's blocks, run by any `concurrent.futures.Executor` and collected in order."""

import functools
import math
import time
from collections import deque
from concurrent.futures import Executor, Future
from typing import NamedTuple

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


class Job(NamedTuple):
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


def blocks_on(executor: Executor, runner: Runner, done: int) -> Blocks:
    """As `runner.blocks`, but run by the executor. Closing it cancels the blocks that wait."""
    plan, flying = runner.plan, deque[Future[TimedBlock]]()
    began, worked, size = time.monotonic(), 0.0, 1
    total = len(plan.settings) * plan.replicates
    try:
        while flying or done < total:
            busy = worked / (time.monotonic() - began) if worked else 0
            if done < total and len(flying) < FIRST_IN_FLIGHT + IN_FLIGHT_A_WORKER * busy:
                job = _job(runner, done, size)
                flying.append(executor.submit(run_job, job))
                done += job.block.length
            else:
                replicates, seconds = flying.popleft().result()
                worked += seconds
                # Sizes are powers of 4, because a device compiles for each.
                size = 4 ** int(math.log(max(len(replicates) * BLOCK_SECONDS / seconds, 1), 4))
                yield [replicates]
    finally:
        for future in flying:
            future.cancel()


def _job(runner: Runner, done: int, size: int) -> Job:
    plan = runner.plan
    setting, first = divmod(done, plan.replicates)
    size = min(size, plan.replicates, MOST_BLOCK_OUTCOMES // len(plan.settings[setting].cells))
    return Job(
        plan._replace(settings=[plan.settings[setting]]),
        Block(setting, first, min(size, plan.replicates - first), size),
        runner.decide(setting),
        __version__,
        jax.enable_x64.value,
        jax.threefry_partitionable.value,
    )


def run_job(job: Job) -> TimedBlock:
    """On a worker: the block's replicates, and the seconds that they took."""
    if job.version != __version__:
        raise InputError(f"A worker has jaxbreg {__version__}, and the study has {job.version}.")
    began, (setting, first, length, capacity) = time.perf_counter(), job.block
    _programs().enter(setting)
    with jax.enable_x64(job.x64), jax.threefry_partitionable(job.partitionable):
        runner = Runner(job.plan, call_on_worker)
        runner.can_batch = [job.can_batch]
        size, stop = min(capacity, runner.capacity(0)), first + length
        parts = (Block(0, i, min(size, stop - i), size) for i in range(first, stop, size))
        replicates = [row for part in parts for rows in runner.run(part) for row in rows]
    return replicates, time.perf_counter() - began


_programs = functools.cache(ProgramLimit)  # A worker has one for all its blocks.
