"""What a study runs, whether it was written in Python or as a config."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.core.numerics.pytree import PyTree

MOST_REPLICATES = 10**7


class DrawnBlock(NamedTuple):
    """Consecutive replicates of an estimator's arguments, in one form or both.

    Attributes:
        stacked: the arguments with a leading axis of replicates, if they are arrays of one shape.
        listed: each replicate's arguments, if they were drawn one by one.
    """

    stacked: tuple[PyTree, ...] | None
    listed: Sequence[tuple[object, ...]] | None = None

    def replicate(self, index: int) -> tuple[object, ...]:
        """A copy, so that an estimator that writes to its arguments does not change another's."""
        if self.listed is None:
            return jax.tree.map(lambda part: np.array(np.asarray(part)[index]), self.stacked)
        return tuple(
            np.array(argument) if isinstance(argument, jax.Array) else copy.deepcopy(argument)
            for argument in self.listed[index]
        )


class DataSource(Protocol):
    """The data of one setting. A replicate depends on its index, and not on its block."""

    def draw(self, replicates: range) -> DrawnBlock: ...

    def replicate_bytes(self) -> int: ...


class Cell(NamedTuple):
    """One estimator at one setting, which makes a row of the summary.

    Attributes:
        labels: the text that names the cell in files. The estimator's name comes first.
    """

    labels: tuple[str, ...]
    estimator: Callable[..., object]
    truth: float | None


class Setting(NamedTuple):
    """One point of the grid. All its cells see the same data."""

    source: DataSource
    cells: Sequence[Cell]


class Plan(NamedTuple):
    """A whole study.

    Attributes:
        settings: in the order that they run.
        label_names: the headings of a cell's labels.
        columns: the fields of an `Outcome` that are stored, by their headings.
        significance: a test rejects if its p-value is at most this.
        keeps_outcomes: whether the result holds every outcome, so that memory grows with them.
    """

    settings: Sequence[Setting]
    replicates: int
    strategy: Strategy
    label_names: Sequence[str]
    columns: Mapping[str, str]
    significance: float
    keeps_outcomes: bool

    def outcome_count(self, done: int | None = None) -> int:
        """How many outcomes the study has, or its first `done` replicates across the settings."""
        done = self.replicates * len(self.settings) if done is None else done
        return sum(
            len(setting.cells) * min(max(done - index * self.replicates, 0), self.replicates)
            for index, setting in enumerate(self.settings)
        )
