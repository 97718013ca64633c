"""L1 between the clean parts of two samples, by a ratio."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Brier
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.tiles import Tiles
from jaxbreg.theory.robust import RobustFit, checked_pair, each_replicate, fitter_for


def ratio_robust(
    x: Any, y: Any, *, batched: bool = False, strategy: Strategy = "auto"
) -> RobustFit:
    """An exp-quadratic density ratio that survives outliers.

    It drops the rows far from their sample's bulk, and fits the bounded Brier score to the rest.
    The arguments are as for `difference_auto`.

    >>> spoilt = np.where(np.arange(1000) < 100, -50.0, y)
    >>> print(f"{jb.ratio_robust(x, spoilt).l1:.1f}")
    0.8
    """
    samples = checked_pair(ExpQuadraticRatio(), x, y, batched)
    inside, shares = each_replicate(_inside_window, batched, strategy)(samples)
    found = fitter_for(batched, strategy)(Brier(), ExpQuadraticRatio(), *inside)
    return RobustFit(found.l1, found.status, shares, found)


@jit
def _inside_window(samples: Sequence[Sample]) -> tuple[list[Sample], Array]:
    rows = [Rows.of(sample) for sample in samples]
    inside, shares = [], []
    for (points, weights), bulk in zip(rows, bulks_of(Tiles.of(rows)), strict=True):
        # Non-finite rows stay, for the fit to report.
        far = bulk.is_far(points) & jnp.isfinite(points).all(1)
        inside.append(Sample(points, jnp.where(far, 0, weights)))
        shares.append(jnp.where(far, weights, 0).sum())
    return inside, jnp.stack(shares)
