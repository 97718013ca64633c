"""What a study runs, and how this process runs it, a block of replicates at a time.

A replicate's outcomes depend only on its setting and its index, so any process may run any block.
"""

import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxbreg.batch.cores import cores, map_in_threads
from jaxbreg.batch.devices import local_devices, replicates_that_fit
from jaxbreg.batch.map_batch import is_wide, trace_of_one
from jaxbreg.batch.memory import ProgramLimit
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.compiling import for_a_batch
from jaxbreg.core.numerics.tracing import Trace
from jaxbreg.studies.draws import DrawnBlock, Draws, attempt, map_trace, pure_trace, uses_jax
from jaxbreg.studies.outcome import Fields, Outcome, as_numbers, called, fields_of, outcomes_from

MOST_REPLICATES = 10**7
BLOCK_BYTES_A_CORE = 16_000_000  # This bounds a block's data.
MOST_BLOCK_OUTCOMES = 2**18  # This bounds a block's results.
FIRST_REPLICATES_A_CORE = 256
BLOCK_SECONDS = 5  # On a CPU, blocks grow until each takes this long.
SIDE_BY_SIDE = 4  # This many estimators run at once, so that their compilations overlap.
CHECKED_REPLICATES = 32
ROUNDING_OF_SPREAD = 1e-4  # Two ways to compute a result may differ by this share of its spread.

#: The outcome in each cell of a setting.
Replicate = list[Outcome]
Blocks = Generator[Iterable[Replicate], None, None]


class Cell(NamedTuple):
    """One estimator at one setting, which makes a row of the summary.

    Attributes:
        shown: the estimator's name and the setting, as the summary gives them.
        labels: the text that names the cell in files, by its headings.
        adjust: changes the estimator's results, so that cells that differ only so share a batch.
    """

    shown: dict[str, object]
    labels: dict[str, str]
    estimator: Callable[..., object]
    truth: float | None
    adjust: Callable[[Fields], Fields]


class PlainCalls(NamedTuple):
    """One replicate's calls of the estimators that are not batched, each with its adjustment."""

    estimators: Sequence[tuple[Callable[..., object], Callable[[Fields], Fields]]]
    arguments: tuple[object, ...]

    def run(self) -> list[Outcome]:
        """Each has its own copy of the arguments, because it may write to them."""
        return [called(fn, copy.deepcopy(self.arguments), adjust) for fn, adjust in self.estimators]


#: It runs a block's plain calls, and gives their outcomes in order.
Caller = Callable[[Iterator[PlainCalls]], Iterator[list[Outcome]]]
_HERE: Caller = partial(map, PlainCalls.run)


@dataclasses.dataclass
class Setting:
    """One point of the grid. All its cells see the same data.

    Attributes:
        can_batch: what has been decided so far, by an estimator's place among the distinct ones.
    """

    draws: Draws
    cells: Sequence[Cell]
    replicates: int
    can_batch: dict[int, bool] = dataclasses.field(default_factory=dict)

    def blocks(self, indices: range, size: int | None = None, caller: Caller = _HERE) -> Blocks:
        """These replicates, in blocks that fit this machine. The first has at most `size`."""
        wide, each = is_wide(self.draws.strategy), self.draws.replicate_bytes
        most = replicates_that_fit(each) if wide else cores() * BLOCK_BYTES_A_CORE // each
        most = min(most, MOST_BLOCK_OUTCOMES // len(self.cells))
        most = even_share(self.replicates, max(most, 1))
        usual = most if wide else even_share(self.replicates, FIRST_REPLICATES_A_CORE * cores())
        size = min(most, size or usual)
        while indices:
            began, block, indices = time.monotonic(), indices[:size], indices[size:]
            # Devices compile for each new shape, so their last block is as long as the others.
            drawn = range(block.start, block.start + size) if wide else block
            yield self._run(self.draws.draw(drawn), len(block), caller)
            if time.monotonic() - began < BLOCK_SECONDS:
                size = min(most, 4 * size)

    def run(self, indices: range, size: int | None = None) -> Iterator[Replicate]:
        """The replicates of those blocks."""
        for block in self.blocks(indices, size):
            yield from block

    def decide(self) -> None:
        """Fill in `can_batch`, so that it holds for the setting's blocks in any process."""
        if not self.can_batch:
            list(self._traces(self.draws.draw(range(1))))

    def _run(self, data: DrawnBlock, count: int, caller: Caller) -> Iterator[Replicate]:
        """Batch the estimators that allow it, and call the others as each replicate is wanted."""
        # Each trace is made on this thread, while others compile and run the earlier ones.
        traces, mapped = self._traces(data), partial(attempt, self._map, data)
        # Programs that span devices could deadlock if they ran side by side.
        if is_wide(self.draws.strategy) and len(local_devices()) > 1:
            results = list(map(mapped, traces))
        else:
            results = map_in_threads(mapped, traces, max(SIDE_BY_SIDE - cores(), 0))  # type: ignore[arg-type]
        batches = dict(zip(self._estimators(), results, strict=True))
        plain = [(c.estimator, c.adjust) for c in self.cells if not batches[id(c.estimator)]]
        calls = (PlainCalls(plain, data.replicate(index)) for index in range(count))
        outcomes = itertools.chain.from_iterable(caller(calls))

        def column(cell: Cell) -> Iterable[Outcome]:
            if fields := batches[id(cell.estimator)]:
                return outcomes_from(cell.adjust(fields))[:count]
            return outcomes  # The plain cells take turns at this one iterator.

        return map(list, zip(*map(column, self.cells), strict=True))

    def _estimators(self) -> dict[int, Callable[..., object]]:
        """The distinct estimators, by identity, because a user's need not be hashable."""
        return {id(cell.estimator): cell.estimator for cell in self.cells}

    def _traces(self, data: DrawnBlock) -> Iterator[Trace | None]:
        """The trace of each distinct estimator, or None if it must be called."""
        # The replicates that decide are the same on any machine, and after any stop.
        most = max(BLOCK_BYTES_A_CORE // self.draws.replicate_bytes, 1)
        first = cache(
            partial(self.draws.draw, range(min(CHECKED_REPLICATES, self.replicates, most)))
        )
        for index, estimator in enumerate(self._estimators().values()):
            trace = None
            with for_a_batch(is_wide(self.draws.strategy)):
                if index not in self.can_batch:
                    # Samples that are drawn one by one may have one shape in some blocks only.
                    example = data if data.listed is None else first()
                    trace = attempt(self._faithful_trace, estimator, example, first)
                    self.can_batch[index] = trace is not None
                if self.can_batch[index] and (trace is None or data.listed is not None):
                    fields = partial(fields_of, estimator)
                    trace = attempt(trace_of_one, fields, data.stacked) if data.stacked else None
            yield trace

    def _faithful_trace(
        self, estimator: Callable[..., object], example: DrawnBlock, first: Callable[[], DrawnBlock]
    ) -> Trace | None:
        """NumPy code may trace and yet differ: in float32, in place, or past an array's end."""
        if example.stacked is None:
            return None
        trace = pure_trace(fields := partial(fields_of, estimator), example.stacked)
        if uses_jax(fields, example.replicate(0)):
            return trace
        batched = as_numbers(outcomes_from(self._map(first(), trace)))
        plain = as_numbers([called(estimator, first().replicate(i)) for i in range(len(batched))])
        spread = np.ptp(np.nan_to_num(plain), axis=0)
        agrees = np.allclose(batched, plain, 1e-6, ROUNDING_OF_SPREAD * spread, equal_nan=True)
        return trace if agrees else None

    def _map(self, data: DrawnBlock, trace: Trace | None) -> Fields:
        if trace is None or data.stacked is None:
            return {}
        return jax.device_get(map_trace(trace, data.stacked, self.draws.strategy))


class Plan(NamedTuple):
    """A whole study. Its replicates are counted across the settings, in the order that they run."""

    settings: Sequence[Setting]
    replicates: int

    @property
    def total(self) -> int:
        return self.replicates * len(self.settings)

    def left(self, done: int = 0) -> Iterator[tuple[Setting, range]]:
        """What follows the first `done` replicates. Programs that pile up meanwhile are freed."""
        programs = ProgramLimit()
        for index in range(done // self.replicates, len(self.settings)):
            programs.enter(index)
            first = max(done - index * self.replicates, 0)
            yield self.settings[index], range(first, self.replicates)

    def outcome_count(self, done: int | None = None) -> int:
        """How many outcomes the study has, or its first `done` replicates."""
        done = self.total if done is None else done
        return sum(
            len(setting.cells) * min(max(done - index * self.replicates, 0), self.replicates)
            for index, setting in enumerate(self.settings)
        )
