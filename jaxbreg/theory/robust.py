"""L1 between the clean parts of two samples, whose shares of outliers are unknown."""

from collections.abc import Sequence
from functools import partial
from operator import call
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, map_batch
from jaxbreg.core.arguments import bind, checked_score, checked_solver
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Brier, DensityPower
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.status import succeeded
from jaxbreg.core.tiles import Tiles, pad

SampleOrBatch = Sample | ArrayLike | Sequence[Sample | ArrayLike]


class RobustFit(NamedTuple):
    """An estimate of L1 between two clean distributions. A batch adds a leading axis.

    Attributes:
        l1: the estimate; NaN unless `converged`.
        status: a `Status` code.
        contamination: the share of x and of y that was set aside, shape (2,).
        fit: the fitted difference or ratio of the clean distributions.
    """

    l1: Array
    status: Array
    contamination: Array
    fit: Fit

    @property
    def converged(self) -> Array:
        return succeeded(self.status)


def difference_auto(
    x: SampleOrBatch,
    y: SampleOrBatch,
    *,
    alpha: int = 1,
    batched: bool = False,
    strategy: Strategy = "auto",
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
    samples = _bound_samples(model, x, y, batched)
    fitter = partial(fit_batch, strategy=strategy) if batched else fit
    apply = partial(map_batch, strategy=strategy) if batched else call
    masses = [fitter(DensityPower(0.5), Scaled(Gaussian()), sample) for sample in samples]
    shares = [jnp.clip(1 - mass.theta["scale"], 0, 0.5) for mass in masses]
    clean = fitter(score, model, *map(partial(apply, _less_far_mass), samples, shares))
    failure = jnp.maximum(*(mass.status for mass in masses))
    status = jnp.where(succeeded(failure), clean.status, failure)
    return RobustFit(clean.l1, status, jnp.stack(shares, -1), clean)


@jit
def _less_far_mass(sample: Sample, share: Array) -> Sample:
    """The sample less `share` of mass at infinity, which is where a normal sees far outliers."""
    points, weights = Rows.of(sample)
    far = jnp.full_like(points[:1], float(jnp.finfo(points.dtype).max) ** 0.75)
    return Sample(jnp.concatenate([points, far]), jnp.append(weights, -share))


def ratio_robust(
    x: SampleOrBatch, y: SampleOrBatch, *, batched: bool = False, strategy: Strategy = "auto"
) -> RobustFit:
    """An exp-quadratic density ratio that survives outliers.

    It drops the rows far from their sample's bulk, and fits the bounded Brier score to the rest.
    The arguments are as for `difference_auto`.

    >>> spoilt = np.where(np.arange(1000) < 100, -50.0, y)
    >>> print(f"{jb.ratio_robust(x, spoilt).l1:.1f}")
    0.8
    """
    fitter = partial(fit_batch, strategy=strategy) if batched else fit
    apply = partial(map_batch, strategy=strategy) if batched else call
    inliers, shares = apply(_without_far_rows, _bound_samples(ExpQuadraticRatio(), x, y, batched))
    clean = fitter(Brier(), ExpQuadraticRatio(), *inliers)
    return RobustFit(clean.l1, clean.status, shares, clean)


@jit
def _without_far_rows(samples: Sequence[Sample]) -> tuple[list[Sample], Array]:
    """The samples with weight 0 on their far rows, and the share that each has lost."""
    rows = [Rows.of(sample) for sample in samples]
    inliers, shares = [], []
    for (points, weights), bulk in zip(rows, bulks_of(Tiles.of(rows)), strict=True):
        # Non-finite rows stay, so that the fit reports them.
        far = bulk.is_far(points) & jnp.isfinite(points).all(1)
        inliers.append(Sample(points, jnp.where(far, 0, weights)))
        shares.append(jnp.where(far, weights, 0).sum())
    return inliers, jnp.stack(shares)


def _bound_samples(
    model: Model, x: SampleOrBatch, y: SampleOrBatch, batched: bool
) -> Sequence[Sample]:
    _, samples = bind(model, x, y, batched)
    checked_solver(None, model, samples, None)  # It must count the rows before they are padded.
    return pad(samples, coarse=False) if is_eager(samples) and not batched else samples
