"""Run a study's estimators, a block of replicates at a time."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxbreg.batch.cores import cores, map_in_threads
from jaxbreg.batch.devices import local_devices, replicates_that_fit
from jaxbreg.batch.map_batch import is_wide
from jaxbreg.batch.map_fits import Batch, uses_jax
from jaxbreg.batch.memory import ProgramLimit, raise_if_out_of_memory
from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.studies.outcome import Outcome, outcome_fields, outcomes_from
from jaxbreg.studies.plan import DrawnBlock, Plan

BLOCK_BYTES_A_CORE = 16_000_000  # This bounds a block's data.
MOST_BLOCK_OUTCOMES = 2**18  # This bounds a block's results, in each process.
FIRST_REPLICATES_A_CORE = 256
BLOCK_SECONDS = 5  # On a CPU, blocks grow until each takes this long.
SIDE_BY_SIDE = 4  # This many estimators run at once, so that their compilations overlap.
CHECKED_REPLICATES = 32
BATCH_AGREEMENT = 1e-4  # Batched NumPy code may differ by this share of its results' range.


class Block(NamedTuple):
    """The unit of work: `length` consecutive replicates of one setting, from index `first`.

    Its outcomes depend only on the plan, so any process may run any block, in any order. On
    devices it is padded to `capacity` replicates, because each new shape compiles again.
    """

    setting: int
    first: int
    length: int
    capacity: int


class Runner:
    """Divides a plan into blocks that `processes` processes can share, and runs blocks here."""

    def __init__(self, plan: Plan, processes: int = 1) -> None:
        self.plan, self._processes, self._wide = plan, processes, is_wide(plan.strategy)
        self._can_batch: dict[tuple[int, int], bool] = {}  # The key is a setting and a cell.
        self._programs = ProgramLimit()

    def blocks(self, done: int) -> Iterator[Block]:
        """The work that is left after the first `done` replicates, counted across the settings."""
        total = self.plan.replicates
        for setting in range(done // total, len(self.plan.settings)):
            most = self.capacity(setting)
            start = most if self._wide else FIRST_REPLICATES_A_CORE * cores() * self._processes
            first, size = max(done - setting * total, 0), min(most, even_share(total, start))
            while first < total:
                began = time.monotonic()
                yield Block(setting, first, min(size, total - first), size)
                first += size
                if time.monotonic() - began < BLOCK_SECONDS:
                    size = min(most, 4 * size)

    def capacity(self, setting: int) -> int:
        """The most replicates of this setting in a block."""
        source, cells = self.plan.settings[setting]
        each = max(source.replicate_bytes(), 1)
        most = replicates_that_fit(each) if self._wide else cores() * BLOCK_BYTES_A_CORE // each
        most = max(1, min(most, MOST_BLOCK_OUTCOMES // len(cells)))
        return even_share(self.plan.replicates, most * self._processes)

    def run(self, block: Block) -> Iterator[list[list[Outcome]]]:
        """The block's replicates in order, each as a list of its cells' outcomes.

        They come in one list, or one at a time if an estimator cannot be batched.
        """
        self._programs.enter(block.setting)
        source, cells = self.plan.settings[block.setting]
        drawn = block.capacity if self._wide else block.length
        try:
            data = source.draw(range(block.first, block.first + drawn))
        except Exception as error:
            raise_if_out_of_memory(error)
            raise
        columns = self._batched(block.setting, data)
        if all(columns):
            yield list(map(list, zip(*columns, strict=True)))[: block.length]
            return
        for index in range(block.length):
            outcomes = [
                column[index] if column else _call(cell.estimator, data.replicate(index))
                for cell, column in zip(cells, columns, strict=True)
            ]
            yield [outcomes]

    def _batched(self, setting: int, data: DrawnBlock) -> list[list[Outcome]]:
        """Each cell's outcomes, or an empty list if its estimator cannot be batched."""
        cells = self.plan.settings[setting].cells
        if data.stacked is None:
            return [[] for _ in cells]
        batch = Batch(data.stacked, self.plan.strategy)

        def attempt(index: int) -> list[Outcome]:
            key, estimator = (setting, index), cells[index].estimator
            if not self._can_batch.get(key, True):
                return []
            try:
                outcomes = outcomes_from(batch.map(partial(_traced_fields, estimator)))
                if key not in self._can_batch:
                    self._can_batch[key] = self._agrees_with_plain_calls(setting, estimator, data)
            except Exception as error:  # The plain calls will meet a real fault too.
                raise_if_out_of_memory(error)
                self._can_batch[key] = False
            return outcomes if self._can_batch[key] else []

        # Programs that span devices could deadlock if they ran side by side.
        if len(cells) == 1 or (self._wide and len(local_devices()) > 1):
            return list(map(attempt, range(len(cells))))
        return map_in_threads(attempt, range(len(cells)), max(SIDE_BY_SIDE - cores(), 0))

    def _agrees_with_plain_calls(
        self, setting: int, estimator: Callable[..., object], data: DrawnBlock
    ) -> bool:
        """NumPy code may trace and yet differ: in float32, in place, or past an array's end.

        The setting's first replicates decide, so that a resumed study makes the same choice.
        """
        fields = partial(_traced_fields, estimator)
        if uses_jax(fields, data.replicate(0)):
            return True
        count = min(CHECKED_REPLICATES, self.capacity(setting))
        first = self.plan.settings[setting].source.draw(range(count))
        assert first.stacked is not None
        batched = _numbers(outcomes_from(Batch(first.stacked, self.plan.strategy).map(fields)))
        plain = _numbers([_call(estimator, first.replicate(index)) for index in range(count)])
        spread = np.ptp(np.nan_to_num(plain), axis=0)
        return np.allclose(batched, plain, 1e-6, BATCH_AGREEMENT * spread, equal_nan=True)


def _traced_fields(estimator: Callable[..., object], *arguments: object) -> dict[str, ArrayLike]:
    if isinstance(estimator, jax.stages.Wrapped):  # `jax.jit` would hide its fits from the batch.
        estimator = getattr(estimator, "__wrapped__", estimator)
    return outcome_fields(estimator(*arguments))


def _call(estimator: Callable[..., object], arguments: tuple[object, ...]) -> Outcome:
    try:
        return outcomes_from(outcome_fields(estimator(*arguments)))[0]
    except Exception as error:
        raise_if_out_of_memory(error)
        return Outcome.of_error(error)


def _numbers(outcomes: list[Outcome]) -> np.ndarray:
    return np.array([(estimate, *rest) for estimate, _, *rest in outcomes])
