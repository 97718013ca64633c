"""A model of the log-ratio, as the test scores it.

Each is made from the pooled rows without their labels, so it treats every labelling alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.permutation.sums import principal_components
from jaxbreg.estimators.permutation.unit_sums import UnitSums


class Alternative(NamedTuple):
    """Features summed over units, and the prior weights of two kinds of effect on them."""

    sums: np.ndarray  # (units, features)
    dense: float = 0.0  # that each has a small one; they should be nearly uncorrelated
    sparse: float = 0.0  # that a single one has any
    column: int = -1  # if it is a model of one column

    def scaled(self, share: float) -> "Alternative":
        return self._replace(dense=share * self.dense, sparse=share * self.sparse)


def components(sums: np.ndarray, bases: np.ndarray, summed: UnitSums) -> Iterator[np.ndarray]:
    """The principal components of each `sums @ basis`, largest first, less those of rounding."""
    for found in np.asarray(principal_components(sums, bases)):
        variances = summed.variances(found)
        yield found[:, variances >= 1e-5 * variances.max()][:, ::-1]


def smooth_tests(
    components: np.ndarray, weights: dict[int, float], summed: UnitSums
) -> Iterator[Alternative]:
    """Neyman's: the first k components made equally large, for each k that `weights` has.

    A kernel's own spectrum would spend most of the prior on what wider kernels cover.
    """
    variances = summed.variances(components) + 1e-12
    equal = components * np.sqrt(variances[0] / variances).astype(np.float32)
    for count, weight in weights.items():
        yield Alternative(equal[:, :count], weight)
