"""The coordinates that terms are functions of."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.scaling import Bulk


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """A column, or a direction among the standardised columns, with the data's quantiles on it."""

    direction: np.ndarray
    knots: np.ndarray  # distinct values of the data, closer in rank towards the ends
    scores: np.ndarray  # the normal scores of their middle ranks
    column: int | None  # None for a mix of columns
    charge: float  # minus the log of its prior probability

    @classmethod
    def of(
        cls,
        direction: np.ndarray,
        z: np.ndarray,
        weights: np.ndarray,
        column: int | None,
        charge: float,
    ) -> "Axis":
        values, tie = np.unique(_project(z, direction), return_inverse=True)
        mass = np.bincount(tie, weights)
        below = np.cumsum(mass)
        levels = np.sin(np.linspace(0, np.pi / 2, int(4 * len(z) ** 0.5))) ** 2
        # Off the round numbers, where rounding would decide between two values.
        kept = np.unique(np.searchsorted(below, levels * (below[-1] - 3e-9) + 1e-9))
        ranks = np.clip((below - mass / 2)[kept] / below[-1], 0, 1)
        scores = 4.91 * (ranks**0.14 - (1 - ranks) ** 0.14)  # Tukey's approximation
        return cls(direction, values[kept], scores, column, charge)


def _project(z: np.ndarray, direction: np.ndarray) -> np.ndarray:
    # Column by column, because BLAS can round equal rows differently and so break their tie.
    return sum(z[:, j] * direction[j] for j in np.flatnonzero(direction))  # type: ignore[return-value]


class Projection(NamedTuple):
    value: np.ndarray
    score: np.ndarray


class View:
    """Standardised rows in each system of coordinates, worked out when first needed."""

    def __init__(self, z: np.ndarray, bulk: Bulk, columns: list[Axis]) -> None:
        self.z, self.bulk, self.columns = z, bulk, columns
        self._along: dict[Axis, Projection] = {}

    @classmethod
    def of(cls, z: np.ndarray, weights: np.ndarray) -> "View":
        d = z.shape[1]
        columns = [Axis.of(unit, z, weights, j, np.log(d)) for j, unit in enumerate(np.eye(d))]
        return cls(z, Bulk.of(z, weights), columns)

    def at(self, z: np.ndarray) -> "View":
        """The same coordinates for other rows."""
        return View(z, self.bulk, self.columns)

    def along(self, axis: Axis) -> Projection:
        if axis not in self._along:
            value = _project(self.z, axis.direction)
            self._along[axis] = Projection(value, np.interp(value, axis.knots, axis.scores))
        return self._along[axis]

    def scores(self, axes: Sequence[Axis]) -> np.ndarray:
        return np.stack([self.along(axis).score for axis in axes], 1)

    def places(self, axes: Sequence[Axis]) -> np.ndarray:
        """Normal scores with their tails drawn in, so that kernels are finest where rows are."""
        return 2.35 * np.tanh(self.scores(axes) / 2)

    @cached_property
    def _white(self) -> tuple[np.ndarray, np.ndarray]:
        white = self.bulk.whiten(self.z)
        return white, np.linalg.norm(white, axis=1, keepdims=True) / self.bulk.reach

    @property
    def far(self) -> np.ndarray:
        return self._white[1][:, 0] > 1

    @cached_property
    def clipped(self) -> np.ndarray:
        """A column of ones, and the whitened rows with far ones drawn in to the bulk's edge."""
        white, distance = self._white
        return np.hstack([np.ones_like(distance), white / np.maximum(distance, 1)])

    @cached_property
    def faded(self) -> np.ndarray:
        """As `clipped`, but falling to 0 beyond the bulk, so that far rows have no effect."""
        return self.clipped * np.clip(3 - 2 * self._white[1], 0, 1)

    @cached_property
    def ranked(self) -> np.ndarray:
        """A column of ones, and each column's normal scores."""
        return np.hstack([np.ones((len(self.z), 1)), self.scores(self.columns)])
