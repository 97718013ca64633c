"""The evidence for a change, in nats, and what a search must pay for it."""

from typing import Any

import numpy as np


def surprise(chi_square: Any, freedom: Any) -> Any:
    """−log of Chernoff's bound on the chance of exceeding it."""
    ratio = np.maximum(chi_square / freedom, 1)
    return freedom / 2 * (ratio - 1 - np.log(ratio))


def search_cost(rows: int, before: Any, after: Any) -> Any:
    """The logarithm of how many separate splits with sides this long the rows could hold."""
    return np.log(rows / before + rows / after)
