"""The rival of every change and season: that the time or the past predicts the values."""

import numpy as np

SPANS = np.array([1, 4, 16, 64])  # rows, of the means before a row
PRICE = 2.0  # nats, for each predictor
TINY = 1e-100


def past_means(values: np.ndarray, since: np.ndarray | None = None) -> np.ndarray:
    """For each span, the mean before each row, of at most `since` rows if that is given."""
    rows, sums = np.arange(len(values)), np.concatenate([[0], np.cumsum(values, dtype=float)])
    reach = np.minimum(SPANS[:, None], rows if since is None else since)
    return (sums[:-1] - sums.take(rows - reach, mode="clip")) / np.maximum(reach, 1)


def unpredicted(
    values: np.ndarray, predictors: np.ndarray, price: float = PRICE, signed: int = 0
) -> tuple[np.ndarray, float]:
    """The residuals of a forward selection, and the nats that it paid.

    Slopes are positive, except for the first `signed` predictors.
    """
    rows = np.vstack([predictors, values])
    gram, weights, paid = rows @ rows.T, np.eye(len(rows)), 0.0
    least = 1e-9 * gram.diagonal() + TINY
    lowest = np.where(np.arange(len(predictors)) < signed, -np.inf, 0)
    while True:
        squares = np.maximum(gram.diagonal(), least)
        shares = np.maximum(gram[-1, :-1], lowest) ** 2 / squares[:-1] / squares[-1]
        if shares[best := shares.argmax()] < -np.expm1(-2 * price / len(values)):
            return weights[-1] @ rows, paid
        slopes = gram[best, :, None] / squares[best]
        gram, weights = gram - slopes * gram[best], weights - slopes * weights[best]
        paid += price


def whitened(values: np.ndarray) -> np.ndarray:
    """The residuals of an autoregression with slopes of either sign."""
    values = values - values.mean()
    past = np.vstack([past_means(values), np.concatenate([[0, 0], values[:-2]])])
    return unpredicted(values, past, signed=len(past))[0]


def normal_cost(residuals: np.ndarray) -> float:
    """The negative log likelihood, up to a constant."""
    return len(residuals) / 2 * np.log(residuals @ residuals + 1e-9)


def drift_cost(values: np.ndarray, price: float = PRICE, trends: np.ndarray | None = None) -> float:
    """The cost of the values as a constant, a level that wanders, and a line or other `trends`."""
    values = values - values.mean()
    trends = np.linspace(-1, 1, len(values))[None] if trends is None else trends
    left, paid = unpredicted(values, np.vstack([trends, past_means(values)]), price, len(trends))
    return normal_cost(left) + paid
