"""L1 between the clean parts of two samples, by a difference of normals."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.core.arguments import checked_score
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import DensityPower
from jaxbreg.core.status import succeeded
from jaxbreg.theory.robust import RobustFit, checked_pair, each_replicate, fitter_for


def difference_auto(
    x: Any, y: Any, *, alpha: int = 1, batched: bool = False, strategy: Strategy = "auto"
) -> RobustFit:
    """The density-power difference of two normals, with each sample's outlier share estimated.

    The share is the mass that a scaled normal, fitted to that sample alone, leaves over.

    Args:
        x, y: as for `fit`, or if `batched`, as for `fit_batch`.
        strategy: for a batch, as for `fit_batch`.

    >>> spoilt = np.where(np.arange(1000) < 100, 50.0, x)
    >>> print(jb.difference_auto(spoilt, y).contamination.round(1))
    [0.1 0. ]
    """
    score, model = DensityPower(alpha), GaussianDifference()
    checked_score(score, model)
    samples = checked_pair(model, x, y, batched)
    fitter = fitter_for(batched, strategy)
    masses = [fitter(DensityPower(0.5), Scaled(Gaussian()), sample) for sample in samples]
    shares = [jnp.clip(1 - mass.theta["scale"], 0, 0.5) for mass in masses]
    found = fitter(
        score, model, *map(each_replicate(_less_far_mass, batched, strategy), samples, shares)
    )
    failure = jnp.maximum(*(mass.status for mass in masses))
    status = jnp.where(succeeded(failure), found.status, failure)
    return RobustFit(found.l1, status, jnp.stack(shares, -1), found)


@jit
def _less_far_mass(sample: Sample, share: Array) -> Sample:
    """The sample less `share` of mass at infinity. To a normal, all far outliers lie there."""
    points, weights = Rows.of(sample)
    far = jnp.full_like(points[:1], float(jnp.finfo(points.dtype).max) ** 0.75)
    return Sample(jnp.concatenate([points, far]), jnp.append(weights, -share))
