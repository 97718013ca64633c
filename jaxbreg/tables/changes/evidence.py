"""The evidence for a change, in nats, and what a search must pay for it."""

from typing import Any

import numpy as np

COMMON = 0.7  # nats off a threshold, for each factor of e in the number of clear changes


def surprise(chi_square: Any, freedom: Any) -> Any:
    """−log of Chernoff's bound on the chance of exceeding it."""
    ratio = np.maximum(chi_square / freedom, 1)
    return freedom / 2 * (ratio - 1 - np.log(ratio))


def search_cost(rows: int, before: Any, after: Any) -> Any:
    """The logarithm of how many separate splits with sides this long the rows could hold."""
    return np.log(rows / before + rows / after)


def lowered(threshold: float, evidence: np.ndarray) -> float:
    """Where changes are common, one more is less surprising, as under a false discovery rate."""
    return threshold - COMMON * np.log(max((evidence >= threshold).sum(), 1))


def weakest(evidence: np.ndarray, threshold: float) -> np.ndarray:
    """Which changes to drop. One gains rows when its neighbour goes, so the stronger one waits."""
    around = np.concatenate([[np.inf], evidence, [np.inf]])
    return (evidence < threshold) & (evidence <= around[:-2]) & (evidence < around[2:])
