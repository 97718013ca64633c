"""The screen of all pairs of binned columns, for those that are related or whose relation moved."""

import numpy as np

PRIOR_ROWS = 5  # These are added to each bin, so that a rare one cannot dominate its pair.


def associations(codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """How strongly each pair of columns is related, in standard errors. The shape is (d, d).

    It is a χ² of the correlations between the indicators of their bins, less its mean under
    independence. The diagonal is −inf.

    Args:
        codes: shape (d, n), each row's bin in each column.
        weights: shape (n,). Positive ones sum to 1. Any negative ones sum to −1, and are a second
            sample, whose covariances are subtracted. The statistic is then that of a change.
    """
    # The second bin of only two says nothing that the first does not.
    tops = codes.max(1).astype(int)
    bins = tops + (tops != 1)
    starts = bins.cumsum() - bins
    levels = np.concatenate([np.arange(count, dtype=codes.dtype) for count in bins])
    indicators = np.repeat(codes, bins, axis=0) == levels[:, None]
    covariance, variances = np.zeros((len(levels),) * 2, np.float32), []
    for sign in np.unique(np.sign(weights)).tolist():
        rows = sign * weights > 0
        part, shares = indicators[:, rows], np.abs(weights[rows]).astype(np.float32)
        centred = (part - (part @ shares)[:, None]) * np.sqrt(shares)
        covariance += sign * (centred @ centred.T)
        variances.append(np.vecdot(centred, centred))
    precisions = 1 / (np.mean(variances, 0) + PRIOR_ROWS / len(weights))
    squares = np.square(covariance, out=covariance) * precisions * precisions[:, None]
    totals = np.add.reduceat(np.add.reduceat(squares, starts, 0), starts, 1) / (weights @ weights)
    terms = np.outer(bins, bins)
    statistics = (totals - terms) / np.sqrt(2 * terms)
    np.fill_diagonal(statistics, -np.inf)
    return statistics
