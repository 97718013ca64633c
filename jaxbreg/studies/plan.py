"""What a study runs, whether it was written in Python or as a config."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np


class DrawnBlock(NamedTuple):
    """Consecutive replicates of an estimator's arguments, in one form or both.

    Attributes:
        stacked: the arguments with a leading axis of replicates, if they are arrays of one shape.
        listed: each replicate's own, if they were drawn one by one.
    """

    stacked: tuple[Any, ...] | None
    listed: Sequence[tuple[Any, ...]] | None = None

    def one(self, index: int) -> tuple[Any, ...]:
        """A copy, so that an estimator that writes to its arguments spoils no other's."""
        if self.listed is None:
            return jax.tree.map(lambda part: np.array(np.asarray(part)[index]), self.stacked)
        return tuple(
            np.array(one) if isinstance(one, jax.Array) else copy.deepcopy(one)
            for one in self.listed[index]
        )


class DataSource(Protocol):
    """The data of one setting. `wide` is whether the batch runs on devices."""

    def draw(self, replicates: range, wide: bool) -> DrawnBlock: ...

    def replicate_bytes(self, wide: bool) -> int: ...


class Setting(NamedTuple):
    """One point of the grid. Each estimator makes a cell, which `labels` names in the files."""

    source: DataSource
    estimators: Sequence[Callable[..., Any]]
    labels: Sequence[Sequence[str]]


class Plan(NamedTuple):
    """Settings in the order that they run.

    Attributes:
        label_names: the headings of a cell's labels.
        columns: the fields of an `Outcome` that are stored, by their headings.
    """

    settings: Sequence[Setting]
    replicates: int
    label_names: Sequence[str]
    columns: dict[str, str]

    @property
    def fits(self) -> int:
        return self.replicates * sum(len(setting.labels) for setting in self.settings)
