"""What every way of fitting a ratio hands on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.scaling import Scaling

#: No sample can tell a log-ratio beyond this from infinity.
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
    #: Where the fit is a constant, the values of the best model that was turned down.
    rival: np.ndarray | None = None

    @classmethod
    def of(
        cls, pool: Pool, values: np.ndarray, fitted: np.ndarray, part: Pool, held_out: np.ndarray
    ) -> "Evaluation":
        """`held_out` is for the fitted rows. The others were held out anyway."""
        everywhere = values.copy()
        everywhere[fitted] = held_out
        return cls(pool, values, everywhere, np.zeros_like(values), fitted, part)

    def on_fitted(self) -> "Evaluation":
        rows = self.fitted
        return self._replace(
            pool=self.fitted_pool,
            values=self.values[rows],
            held_out=self.held_out[rows],
            deviation=self.deviation[rows],
            fitted=np.arange(len(rows)),
        )

    def beyond_reach(self, sign: int = 1) -> np.ndarray:
        """The rows of x whose log-ratio exceeds 1 and every y's. With sign −1, the reverse."""
        own, other = (self.pool.p, self.pool.q)[::sign]
        return (own > 0) & (
            sign * self.values > max((sign * self.values[other > 0]).max() + 1e-9, 1)
        )

    def stranded(self, sign: int = 1) -> np.ndarray:
        """The rows of x that lie far past all of y in some column, if too many do for chance."""
        own, other = (weights > 0 for weights in (self.pool.p, self.pool.q)[::sign])
        _, some = self.fitted_pool.thinned(np.random.default_rng(0), 2500)
        margins = 3 * Scaling.of(some.points, some.mixture).spread
        found = np.zeros_like(own)
        for column, margin in zip(self.pool.points.T, margins, strict=True):
            for far in column > column[other].max() + margin, column < column[other].min() - margin:
                if own.mean() ** np.count_nonzero(far) < 0.003 / len(margins):
                    found |= far
        return found
