"""The screen of all pairs of binned columns, for those that are related or whose relation moved."""

import numpy as np

PRIOR_ROWS = 5  # These are added to each bin, so that a rare one cannot dominate its pair.
ROWS_AT_ONCE = 2048  # The indicators of this many rows' bins stay in a core's cache.


def pair_sums(codes: np.ndarray, bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The total weight of the rows in each pair of bins, as a symmetric matrix.

    Args:
        codes: shape (d, n), each row's bin in each column.
        bins: shape (d,), how many bins of each column the matrix has, in turn.
        weights: shape (n,), of either sign.
    """
    levels = np.concatenate([np.arange(count, dtype=codes.dtype) for count in bins])
    sums = np.zeros((len(levels), len(levels)), np.float32)
    for sign in 1, -1:  # A matrix times its own transpose takes half the time of other products.
        signed = np.flatnonzero(sign * weights > 0)
        for first in range(0, len(signed), ROWS_AT_ONCE):
            rows = signed[first : first + ROWS_AT_ONCE]
            indicators = np.repeat(codes.take(rows, 1), bins, axis=0) == levels[:, None]
            roots = indicators * np.sqrt(sign * weights[rows], dtype=np.float32)
            sums += sign * (roots @ roots.T)
    return sums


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
    covariance, variances = np.zeros((bins.sum(), bins.sum()), np.float32), []
    for sign in np.unique(np.sign(weights[weights != 0])).tolist():
        joint = pair_sums(codes, bins, np.maximum(sign * weights, 0))
        shares = np.diag(joint)
        covariance += sign * (joint - np.outer(shares, shares))
        variances.append(shares * (1 - shares))
    precisions = 1 / (np.mean(variances, 0) + PRIOR_ROWS / len(weights))
    squares = np.square(covariance, out=covariance) * precisions * precisions[:, None]
    totals = np.add.reduceat(np.add.reduceat(squares, starts, 0), starts, 1) / (weights @ weights)
    terms = np.outer(bins, bins)
    statistics = (totals - terms) / np.sqrt(2 * terms)
    np.fill_diagonal(statistics, -np.inf)
    return statistics
