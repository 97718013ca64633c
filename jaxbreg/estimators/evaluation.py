"""A fitted log-ratio's values on the rows, in one form for every method."""

from typing import NamedTuple

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Scaling

#: Log-ratios are clipped here, far beyond what any sample could resolve.
LARGEST_LOG = 50.0


class Evaluation(NamedTuple):
    """A fitted function on every row of a pool.

    Attributes:
        held_out: each row's value from a fit without it.
        deviation: each value's standard error, or 0 if that is not known.
        fitted, fitted_pool: the rows that the fit saw, and those rows as it weighted them.
        rejected: where the fit is a constant, the values of the best model that was rejected.
        unexplained: the most variance that the true function may have beyond the fitted one's.
    """

    pool: Pool
    values: np.ndarray
    held_out: np.ndarray
    deviation: np.ndarray
    fitted: np.ndarray
    fitted_pool: Pool
    rejected: np.ndarray | None = None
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
        this, other = (self.pool.p, self.pool.q)[::sign]
        return (this > 0) & (
            sign * self.values > max((sign * self.values[other > 0]).max() + 1e-4, 1)
        )

    def far_outside(self, sign: int = 1) -> np.ndarray:
        """The rows of x far outside y's range in a column, if there are more than chance gives."""
        this, other = (weights > 0 for weights in (self.pool.p, self.pool.q)[::sign])
        _, some = self.fitted_pool.thinned(random_stream(), 2500)
        margins = 3 * Scaling.of(some.points, some.mixture).spread
        outside = np.zeros_like(this)
        for column, margin in zip(self.pool.points.T, margins, strict=True):
            for far in column > column[other].max() + margin, column < column[other].min() - margin:
                if this.mean() ** np.count_nonzero(far) < 0.003 / len(margins):
                    outside |= far
        return outside
