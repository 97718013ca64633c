"""L1 between the clean parts of two samples, whose shares of outliers are unknown."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, map_batch
from jaxbreg.batch.uncertainty import uncertainty
from jaxbreg.core.arguments import checked_method, checked_solver
from jaxbreg.core.fit import fit
from jaxbreg.core.models import quadratic
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.compiling import expecting_nans, is_eager, jit
from jaxbreg.core.numerics.special import sigmoid
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample, SampleLike
from jaxbreg.core.scores import DensityPower, Logistic, Score
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.status import succeeded
from jaxbreg.core.tiles import Tiles, pad

# A row is set aside this far beyond √d standard deviations, as one normal row in 2,000 is.
ASIDE_SDS = 2.5


class RobustFit(NamedTuple):
    """An estimate of L1 between two clean distributions. A batch adds a leading axis.

    Attributes:
        l1: the estimate; NaN unless `converged`.
        status: a `Status` code.
        contamination: the share of x and of y that was set aside, shape (2,).
        fit: the fitted difference or ratio of the clean distributions.
        l1_stderr: the standard error of `l1`.
        l1_interval: its lower and upper confidence limits, shape (2,).
    """

    l1: Array
    status: Array
    contamination: Array
    fit: Fit
    l1_stderr: Array
    l1_interval: Array

    @property
    def converged(self) -> Array:
        return succeeded(self.status)


def difference_auto(
    x: SampleLike,
    y: SampleLike,
    *,
    alpha: int = 1,
    level: float = 0.95,
    batched: bool = False,
    strategy: Strategy = "auto",
) -> RobustFit:
    """The density-power difference of two normals, fitted to the rows near each sample's bulk.

    Args:
        x, y: as for `fit`, or if `batched`, as for `fit_batch`.
        level: that of the interval.
        strategy: for a batch, as for `fit_batch`.

    >>> spoilt = np.where(np.arange(1000) < 100, 50.0, x)
    >>> print(jb.difference_auto(spoilt, y).contamination.round(1))
    [0.1 0. ]
    """
    return _on_inliers(DensityPower(alpha), GaussianDifference(), x, y, level, batched, strategy)[0]


def ratio_robust(
    x: SampleLike,
    y: SampleLike,
    *,
    level: float = 0.95,
    batched: bool = False,
    strategy: Strategy = "auto",
) -> RobustFit:
    """An exp-quadratic density ratio that survives outliers.

    It fits the logistic score to the rows near each sample's bulk. `l1` is the fit's, less
    what the ratio has learnt of the noise. The arguments are as for `difference_auto`.

    >>> spoilt = np.where(np.arange(1000) < 100, -50.0, y)
    >>> found = jb.ratio_robust(x, spoilt)
    >>> print(f"{found.l1:.1f} {found.l1_stderr:.2f}")
    0.8 0.03
    """
    found, inliers = _on_inliers(Logistic(), ExpQuadraticRatio(), x, y, level, batched, strategy)
    with expecting_nans():
        l1, stderr, interval = _for_each(batched, strategy)(_less_noise, found, inliers)
    return found._replace(l1=l1, l1_stderr=stderr, l1_interval=interval)


def _for_each(batched: bool, strategy: Strategy) -> Callable:
    return partial(map_batch, strategy=strategy) if batched else call


def _on_inliers(
    score: Score,
    model: Model,
    x: SampleLike,
    y: SampleLike,
    level: float,
    batched: bool,
    strategy: Strategy,
) -> tuple[RobustFit, Sequence[Sample]]:
    """The fit to the samples less their far rows, and those samples."""
    *_, samples = checked_method(score, None, model, x, y, batched)
    checked_solver(None, model, samples, None)  # It must count the rows before they are padded.
    if is_eager(samples) and not batched:
        samples = pad(samples, coarse=False)
    inliers, shares = _for_each(batched, strategy)(_without_far_rows, samples)
    clean = (partial(fit_batch, strategy=strategy) if batched else fit)(score, model, *inliers)
    # So few clean rows lie near the cut that the choice of rows adds nothing to the error.
    errors = uncertainty(
        score, model, lax.stop_gradient(clean), *lax.stop_gradient(inliers), level=level
    )
    found = RobustFit(
        clean.l1, clean.status, shares, clean.named_after(x), errors.l1_stderr, errors.l1_interval
    )
    return found, inliers


@jit
def _without_far_rows(samples: Sequence[Sample]) -> tuple[Sequence[Sample], Array]:
    """The samples with weight 0 on their far rows, and the share that each has lost."""
    rows = [Rows.of(sample) for sample in samples]
    inliers, shares = [], []
    for sample, (points, weights), bulk in zip(
        samples, rows, bulks_of(Tiles.of(rows)), strict=True
    ):
        # Non-finite rows stay, so that the fit reports them.
        far = bulk.is_far(points, ASIDE_SDS) & jnp.isfinite(points).all(1)
        shares.append(jnp.where(far, weights, 0).sum())
        size = None if sample.given_size is None else sample.given_size * (1 - shares[-1])
        inliers.append(Sample(points, jnp.where(far, 0, weights), size))
    return tuple(inliers), jnp.stack(shares)


@jit
def _less_noise(found: RobustFit, samples: Sequence[Sample]) -> tuple[Array, Array, Array]:
    """A ratio's L1, its standard error and its interval, less the part that is overfitting.

    If log r has a variance s² from the laws and v from noise, the fit separates its own rows in
    proportion to s² + v, and new rows to s². L1 grows as the square root of that.
    """
    own, new = _separations(found.fit, samples)
    noise = found.l1**2 * jnp.clip(1 - new / jnp.where(own > 0, own, 1), 0, 1)

    def corrected(l1: Array) -> Array:
        square = l1**2 - noise
        return jnp.where(square <= 0, 0, jnp.sqrt(jnp.where(square <= 0, 1, square)))

    l1 = corrected(found.l1)
    return l1, corrected(found.l1 + found.l1_stderr) - l1, corrected(found.l1_interval)


def _separations(ratio: Fit, samples: Sequence[Sample]) -> Array:
    """The mean of (r − 1) / (r + 1) under x less that under y: as fitted, and leaving each row out.

    One Newton step stands in for each refit (Pregibon, 1981).
    """
    tiles = Tiles.of_samples(samples)

    def at_rows(points: Array) -> tuple[Array, Array, Array]:
        z = ratio.frame.standardise(points)
        log = ExpQuadraticRatio().evaluate(ratio.standard_theta, z).log
        return log, sigmoid(log) * sigmoid(-log), quadratic.features(z.T)

    def hessian(points: Array, weights: Array) -> Array:
        _, curvature, features = at_rows(points)
        return linalg.gram(features, features, weights * curvature)

    inverse = linalg.pseudo_inverse(tiles.sums(hessian).sum(0))

    def means(sample: Sample, sign: int, points: Array, weights: Array) -> Array:
        log, curvature, features = at_rows(points)
        size = sample.given_size  # a counted row loses only one of its observations
        observation = weights if size is None else 1 / jnp.asarray(size, weights.dtype)
        reach = observation * (features * linalg.matmul(inverse, features)).sum(0)
        pull = sigmoid(-sign * log) * reach / jnp.maximum(1 - curvature * reach, 1e-3)
        return jnp.tanh(jnp.stack([sign * log, sign * log - pull]) / 2) @ weights

    return tiles.sums([partial(means, samples[0], 1), partial(means, samples[1], -1)]).sum(0)
