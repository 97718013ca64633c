"""L1 between the clean parts of two samples, without being told how much is outliers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.batch.driver import Strategy, fit_batch, map_replicates
from jaxbreg.core.compiling import jit
from jaxbreg.core.fit import fit
from jaxbreg.core.frame import bulks_of
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.objective import bind, checked_score
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Brier, DensityPower
from jaxbreg.core.status import succeeded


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
    _, samples = bind(model, x, y, batched)
    fitter = _fitter(batched, strategy)
    masses = [fitter(DensityPower(0.5), Scaled(Gaussian()), sample) for sample in samples]
    shares = [jnp.clip(1 - mass.theta["scale"], 0, 0.5) for mass in masses]
    found = fitter(score, model, *map(_each(_less_far_mass, batched), samples, shares))
    failure = jnp.maximum(*(mass.status for mass in masses))
    status = jnp.where(succeeded(failure), found.status, failure)
    return RobustFit(found.l1, status, jnp.stack(shares, -1), found)


@jit
def _less_far_mass(sample: Sample, share: Array) -> Sample:
    """The sample less `share` of mass at infinity. To a normal, all far outliers lie there."""
    points, weights = Rows.of(sample)
    far = jnp.full_like(points[:1], float(jnp.finfo(points.dtype).max) ** 0.75)
    return Sample(jnp.concatenate([points, far]), jnp.append(weights, -share))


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
    _, samples = bind(ExpQuadraticRatio(), x, y, batched)
    inside, shares = _each(_inside_window, batched)(samples)
    found = _fitter(batched, strategy)(Brier(), ExpQuadraticRatio(), *inside)
    return RobustFit(found.l1, found.status, shares, found)


@jit
def _inside_window(samples: Sequence[Sample]) -> tuple[list[Sample], Array]:
    rows = [Rows.of(sample) for sample in samples]
    inside, shares = [], []
    for (points, weights), bulk in zip(rows, bulks_of(rows), strict=True):
        # Non-finite rows stay, for the fit to report.
        far = bulk.is_far(points) & jnp.isfinite(points).all(1)
        inside.append(Sample(points, jnp.where(far, 0, weights)))
        shares.append(jnp.where(far, weights, 0).sum())
    return inside, jnp.stack(shares)


def _fitter(batched: bool, strategy: Strategy) -> Callable[..., Fit]:
    return partial(fit_batch, strategy=strategy) if batched else fit


def _each(fn: Callable[..., Any], batched: bool) -> Callable[..., Any]:
    return partial(_map, fn) if batched else fn


_map = jit(map_replicates, static_argnums=0)
