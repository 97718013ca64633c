"""A fitted log-ratio's values on the rows, in one form for every method."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Scaling

#: Log-ratios are clipped here, far beyond what any sample could resolve.
LARGEST_LOG = 50.0


class LogRatio(Protocol):
    def describe(self, names: Sequence[str]) -> str:
        """The score and the model, given the columns' names."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """log(p / q) at points (m, d)."""


class Evaluation(NamedTuple):
    """A fitted function on every row of a pool."""

    pool: Pool
    values: np.ndarray
    held_out: np.ndarray  # each from a fit without that row
    deviation: np.ndarray  # the standard error of a value; 0 if it is not known
    fitted: np.ndarray  # the rows that the fit saw
    fitted_pool: Pool  # those rows, weighted as the fit saw them
    #: Where the fit is a constant, the values of the best model that was rejected.
    rejected: np.ndarray | None = None
    #: The most variance that the true function may have beyond the fitted one's.
    unexplained: float = 0

    @classmethod
    def of(
        cls, pool: Pool, values: np.ndarray, fitted: np.ndarray, part: Pool, held_out: np.ndarray
    ) -> "Evaluation":
        """`held_out` is for the fitted rows. The others were held out anyway."""
        everywhere = values.copy()
        everywhere[fitted] = held_out
        return cls(pool, values, everywhere, np.zeros_like(values), fitted, part)

    def among(self, pool: Pool, fitted: np.ndarray, values: np.ndarray) -> "Evaluation":
        """On a larger pool with these values, in which this one's rows are the `fitted` ones."""
        held_out, deviation = values.copy(), np.zeros_like(values)
        held_out[fitted] += self.held_out - self.values
        deviation[fitted] = self.deviation
        return self._replace(
            pool=pool, values=values, held_out=held_out, deviation=deviation, fitted=fitted
        )

    def on_fitted(self) -> "Evaluation":
        rows = self.fitted
        return self._replace(
            pool=self.fitted_pool,
            values=self.values[rows],
            held_out=self.held_out[rows],
            deviation=self.deviation[rows],
            fitted=np.arange(len(rows)),
        )

    def beyond_range(self, sign: int = 1) -> np.ndarray:
        """The rows of x whose log-ratio exceeds 1 and every y's. With sign −1, the reverse."""
        own, other = (self.pool.p, self.pool.q)[::sign]
        return (own > 0) & (
            sign * self.values > max((sign * self.values[other > 0]).max() + 1e-4, 1)
        )

    def far_outside(self, sign: int = 1) -> np.ndarray:
        """The rows of x far outside y's range in a column, if there are more than chance gives."""
        own, other = (weights > 0 for weights in (self.pool.p, self.pool.q)[::sign])
        _, some = self.fitted_pool.thinned(random_stream(), 2500)
        margins = 3 * Scaling.of(some.points, some.mixture).spread
        found = np.zeros_like(own)
        for column, margin in zip(self.pool.points.T, margins, strict=True):
            for far in column > column[other].max() + margin, column < column[other].min() - margin:
                if own.mean() ** np.count_nonzero(far) < 0.003 / len(margins):
                    found |= far
        return found
