"""The paper's correction of L1 for far outliers."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.arguments import checked_share


def corrected_l1(l1: ArrayLike, contamination: ArrayLike) -> Array:
    """Undo the shrinkage of a scale model's L1 by far outliers: l1 / (1 − ε), at most 2.

    Args:
        l1: estimates, of any shape.
        contamination: ε, the share of outliers among all the rows of each sample. It must be
            the same in both samples.

    >>> print(f"{jb.corrected_l1(0.7, contamination=100 / 1100):.2f}")
    0.77
    """
    return jnp.minimum(jnp.asarray(l1) / (1 - checked_share(contamination)), 2)
