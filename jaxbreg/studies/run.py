"""Run a study's estimators, a block of replicates at a time."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.batch.cores import cores, map_in_threads
from jaxbreg.batch.devices import local_devices, replicates_that_fit
from jaxbreg.batch.map_batch import Strategy, is_wide
from jaxbreg.batch.map_fits import Batch, uses_jax
from jaxbreg.batch.memory import ProgramLimit, raise_if_out_of_memory
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.studies.outcome import Outcome, fields_of, outcomes
from jaxbreg.studies.plan import DrawnBlock, Plan

BYTES_A_CORE = 16_000_000  # of data in a block
FIRST_REPLICATES_A_CORE = 256  # later blocks grow until they last BLOCK_SECONDS
BLOCK_SECONDS = 5
MOST_LINES = 2**18  # of results, from one process for one block
SIDE_BY_SIDE = 4  # estimators, so that their compilations overlap
CHECKED_REPLICATES, AGREEMENT = 32, 1e-4  # of the range of their results

#: For each of some consecutive replicates, every estimator's outcome.
Rows = list[list[Outcome]]


class Block(NamedTuple):
    """Consecutive replicates of one setting. `room` is the length of a full block."""

    setting: int
    first: int
    length: int
    room: int

    def share(self, rank: int, processes: int) -> "Block":
        start, stop = (self.length * edge // processes for edge in (rank, rank + 1))
        room = -(-self.room // processes)
        return self._replace(first=self.first + start, length=stop - start, room=room)


class Runner:
    """Runs a plan in this process, which is one of `processes`."""

    def __init__(self, plan: Plan, strategy: Strategy, processes: int = 1) -> None:
        self.plan, self.strategy, self.processes = plan, strategy, processes
        self.wide = is_wide(strategy)
        self._traces: dict[tuple[int, int], bool] = {}  # by setting and estimator, once known
        self._programs = ProgramLimit()

    def blocks(self, done: int) -> Iterator[Block]:
        """The work that is left after the first `done` replicates, counted through the settings."""
        total = self.plan.replicates
        for setting in range(done // total, len(self.plan.settings)):
            most = self.room(setting)
            # On devices every block has one length, because each shape compiles anew.
            start = most if self.wide else FIRST_REPLICATES_A_CORE * cores() * self.processes
            first, room = max(done - setting * total, 0), min(most, even_share(total, start))
            while first < total:
                began = time.monotonic()
                yield Block(setting, first, min(room, total - first), room)
                first += room
                room = min(most, 4 * room) if time.monotonic() - began < BLOCK_SECONDS else room

    def room(self, index: int) -> int:
        """The most replicates of this setting in a block."""
        setting = self.plan.settings[index]
        each = max(setting.source.replicate_bytes(self.wide), 1)
        most = replicates_that_fit(each) if self.wide else max(1, cores() * BYTES_A_CORE // each)
        most = min(most, max(1, MOST_LINES // len(setting.labels)))
        return even_share(self.plan.replicates, most * self.processes)

    def run(self, block: Block) -> Iterator[Rows]:
        """The block's results: all at once, or one by one if an estimator does not trace."""
        self._programs.enter(block.setting)
        source, estimators, _ = self.plan.settings[block.setting]
        drawn = block.room if self.wide else block.length
        try:
            data = source.draw(range(block.first, block.first + drawn), self.wide)
        except Exception as error:
            raise_if_out_of_memory(error)
            raise
        columns = self._batched(block.setting, data)
        if all(columns):
            yield list(map(list, zip(*columns, strict=True)))[: block.length]
            return
        for index in range(block.length):
            yield [
                [
                    column[index] if column else _call(estimator, data.one(index))
                    for estimator, column in zip(estimators, columns, strict=True)
                ]
            ]

    def _batched(self, setting: int, data: DrawnBlock) -> list[list[Outcome]]:
        """Each estimator's outcomes, or none if it does not trace."""
        estimators = self.plan.settings[setting].estimators
        if data.stacked is None:
            return [[] for _ in estimators]
        batch = Batch(data.stacked, self.strategy)

        def attempt(index: int) -> list[Outcome]:
            if not self._traces.get(cell := (setting, index), True):
                return []
            try:
                found = outcomes(batch.map(partial(_traced_fields, estimators[index])))
                if cell not in self._traces:
                    self._traces[cell] = self._keeps_meaning(setting, estimators[index], data)
            except Exception as error:  # if it is a real fault, the plain calls will meet it too
                raise_if_out_of_memory(error)
                self._traces[cell] = False
            return found if self._traces[cell] else []

        indices = range(len(estimators))
        # Side by side, programs that span devices could deadlock.
        if len(indices) == 1 or (self.wide and len(local_devices()) > 1):
            return list(map(attempt, indices))
        return map_in_threads(attempt, indices, max(SIDE_BY_SIDE - cores(), 0))

    def _keeps_meaning(self, setting: int, estimator: Callable[..., Any], data: DrawnBlock) -> bool:
        """NumPy code may trace and yet differ: in float32, in place, or past an array's end.

        The same replicates decide in every run, so that a resumed one is computed alike.
        """
        if uses_jax(partial(_traced_fields, estimator), data.one(0)):
            return True
        count = min(CHECKED_REPLICATES, self.room(setting))
        first = self.plan.settings[setting].source.draw(range(count), self.wide)
        assert first.stacked is not None
        traced = outcomes(
            Batch(first.stacked, self.strategy).map(partial(_traced_fields, estimator))
        )
        plain = [_call(estimator, first.one(index)) for index in range(count)]
        ours, theirs = (
            np.array([(one.estimate, *one[2:]) for one in own]) for own in (traced, plain)
        )
        spread = np.ptp(np.nan_to_num(theirs), axis=0)
        return np.allclose(ours, theirs, 1e-6, AGREEMENT * spread, equal_nan=True)


def _traced_fields(estimator: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    if isinstance(estimator, jax.stages.Wrapped):  # `jax.jit` would hide its fits from the batch
        estimator = getattr(estimator, "__wrapped__", estimator)
    return fields_of(estimator(*arguments))


def _call(estimator: Callable[..., Any], arguments: Iterable[Any]) -> Outcome:
    try:
        return outcomes(fields_of(estimator(*arguments)))[0]
    except Exception as error:
        raise_if_out_of_memory(error)
        return Outcome.of_error(error)
