"""The alternative to a change: a trend, a cycle or a wandering level, which the past predicts."""

from typing import NamedTuple

import numpy as np

SPANS = 1, 2, 4, 16, 64  # of the moving averages before a row
COEFFICIENT_COST = 1.5  # nats
CLEAR_LEAD = 5.0  # nats, of an autoregression over steps
PERSISTENT = 0.3  # the share of a step that the residuals keep
TINY = 1e-6  # a variance, of features whose own is 1


class Autoregression(NamedTuple):
    """Least squares on as many of `with_past`'s predictors as are worth their cost."""

    cost: float  # the negative log likelihood, up to a constant, and the coefficients' cost
    innovation: np.ndarray  # the weights that turn `with_past` into residuals

    @classmethod
    def of(cls, rows: np.ndarray) -> "Autoregression":
        k, n = rows.shape
        factor = np.linalg.cholesky(rows @ rows.T + TINY * n * np.eye(k))
        squares = np.cumsum(factor[-1, ::-1] ** 2)[::-1]  # left by the first 0, 1, … predictors
        costs = n / 2 * np.log(squares) + COEFFICIENT_COST * np.arange(k)
        used, slopes = costs.argmin(), np.zeros(k - 1)
        slopes[:used] = np.linalg.solve(factor[:used, :used].T, factor[-1, :used])
        return cls(costs[used], np.append(-slopes, 1))


def with_past(values: np.ndarray) -> np.ndarray:
    """The time, the means over each span before a row, and last the values, all centred."""
    n, reach = len(values), SPANS[-1]
    sums = np.cumsum(np.concatenate([np.full(reach + 1, values[0]), values[:-1]]), dtype=float)
    past = [(sums[reach:] - sums[reach - span : -span]) / span for span in SPANS]
    rows = np.array([np.arange(n) / n, *past, values])
    rows -= rows.mean(1, keepdims=True)
    return rows


def is_smooth(values: np.ndarray, unexplained: float) -> bool:
    """Whether an autoregression clearly beats a step that leaves this share of a unit variance."""
    n = len(values)
    return Autoregression.of(with_past(values)).cost + CLEAR_LEAD < n / 2 * np.log(n * unexplained)


def step_gain(values: np.ndarray, row: int) -> float:
    """The log likelihood ratio of an autoregression around a step at `row` to one without."""
    own, step = with_past(values), with_past(np.arange(len(values)) >= row)
    step[0] = 0  # the time does not jump
    without = Autoregression.of(own)
    # The jump by ordinary least squares, and by generalised ones.
    filtered = ((w @ own, w @ step) for w in (np.eye(len(own))[-1], without.innovation))
    jumps = (y @ x / (x @ x + TINY) for y, x in filtered)
    return without.cost - min(Autoregression.of(own - jump * step).cost for jump in jumps)


def likeliest_step(values: np.ndarray, row: int, shortest: int) -> int | None:
    """A better row for an upward step, if the noise is so persistent that the jump must tell.

    In the residuals of an autoregression, a step is a spike and then a much smaller step.
    """
    n, own = len(values), with_past(values)
    step = (np.arange(n) >= row) * (values[row:].mean() - values[:row].mean())
    innovation = Autoregression.of(with_past(values - step)).innovation
    if (lasting := max(innovation[1:].sum(), 0)) > PERSISTENT:
        return None
    left, rows = innovation @ own, np.arange(shortest, n - shortest + 1)
    totals = (1 - lasting) * left[rows] - lasting * np.cumsum(left)[rows - 1]
    variances = 1 - lasting**2 + lasting**2 * rows * (n - rows) / n
    return int(rows[np.argmax(totals / np.sqrt(variances))])
