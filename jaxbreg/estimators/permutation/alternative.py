"""A model of the log-ratio, as the test scores it.

Each is made from the pooled rows without their labels, so it treats every labelling alike.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.estimators.permutation.unit_sums import UnitSums


class Alternative(NamedTuple):
    """Features summed over units, and the prior weights of two kinds of effect on them.

    Attributes:
        sums: shape (units, features).
        dense: the weight of a small effect of every feature. They should be nearly uncorrelated.
        sparse: the weight of an effect of any single feature.
        column: the column that it is a model of, or −1 for a model of several.
    """

    sums: np.ndarray
    dense: float = 0.0
    sparse: float = 0.0
    column: int = -1

    def scaled(self, share: float) -> "Alternative":
        return self._replace(dense=share * self.dense, sparse=share * self.sparse)


def components(sums: np.ndarray, bases: np.ndarray, summed: UnitSums) -> Iterator[np.ndarray]:
    """The principal components of each `sums @ basis`, largest first, less those of rounding."""
    for mixes in np.asarray(_principal_components(sums, bases)):
        variances = summed.variances(mixes)
        yield mixes[:, variances >= 1e-5 * variances.max()][:, ::-1]


def smooth_tests(
    components: np.ndarray, weights: dict[int, float], summed: UnitSums
) -> Iterator[Alternative]:
    """Neyman's smooth tests: the first k components made equally large, for each k in `weights`.

    A kernel's own spectrum would spend most of the prior on what wider kernels cover.
    """
    variances = summed.variances(components) + 1e-12
    equal = components * np.sqrt(variances[0] / variances).astype(np.float32)
    for count, weight in weights.items():
        yield Alternative(equal[:, :count], weight)


@partial(jit, serial=True)
def _principal_components(sums: Array, bases: Array) -> Array:
    """Uncorrelated mixes of `sums @ basis`, for each of bases (models, features, mixes)."""
    features = jnp.einsum("uf,mfk->muk", sums, bases)
    _, axes = jnp.linalg.eigh(jnp.einsum("muj,muk->mjk", features, features))
    return features @ axes
