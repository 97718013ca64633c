"""What a candidate would add to a fit's evidence, by one Newton step from that fit."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.learner.candidates import WIDTHS, Candidate, width_for
from jaxbreg.estimators.learner.posterior import ROUNDING, Group, Posterior
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import Residuals, over_tiles, row_scores
from jaxbreg.estimators.learner.terms import Basis
from jaxbreg.estimators.learner.view import View
from jaxbreg.estimators.padded import padded

#: A term's prior standard deviation in log r, on the rows where it acts, is the best of these.
SIZES = np.geomspace(0.1, 30, 12)
#: A combination of features with less signal than this over its noise would stay near 0.
LEAST_SIGNAL = 0.02
#: The line search tries these multiples of the Newton step.
LENGTHS = np.array([0.1, 0.3, 0.6, 1, 1.5, 2.5])


class Trial(NamedTuple):
    gain: float  # This is net of the candidate's cost.
    group: Group
    features: Array
    theta: np.ndarray  # This is for the fit with the group, after the step.


def trial(rows: TiledPool, fit: Posterior, candidate: Candidate, rival: float) -> Trial:
    """The gain is checked against the score itself, unless it is far behind the `rival` gain."""
    k = candidate.size
    features = _features(rows.tiles, candidate.basis, rows.view)
    sums = _moments(rows.tiles, features, fit.features, fit.residuals)
    slopes, hessian, shared, (power, acted_on) = jax.device_get(sums)
    shared = shared[:k, : len(fit.theta)]

    # The Schur complement is the curvature that is left once the fit's terms have adapted. Along
    # its eigenvectors the coefficients are independent, so every prior size is cheap to try.
    explained = shared @ fit.root.T
    curvatures, axes = np.linalg.eigh(hessian[:k, :k] - explained @ explained.T)
    resolved = curvatures > ROUNDING * np.trace(hessian)
    slopes = slopes[:k] @ axes * resolved

    dependence = rows.dependence[[axis.slot for axis in candidate.axes]].max()
    variances = SIZES**2 * acted_on / (power + 1e-100) / dependence + 1e-100
    signal_to_noise = variances[:, None] * curvatures * resolved
    steps = -slopes * variances[:, None] / (1 + signal_to_noise)
    occam = np.log1p(signal_to_noise).sum(1) / 2 + candidate.cost
    gains = -steps @ slopes / 2 / dependence - occam
    chosen = gains.argmax()
    gain, deviation, step = gains[chosen], variances[chosen] ** 0.5, steps[chosen]
    adaptation, length = -fit.covariance_times(axes @ step @ shared), 1.0
    overstated = -step @ slopes / 2 * (1 - 1 / dependence)

    if gain > max(rival / 4, 0):
        # Where one sample is rare or the samples are far apart, the score is not quadratic.
        parts = (axes @ step, features), (adaptation, fit.features)
        changes = [(single(padded(change, of.shape[1])), of) for change, of in parts]
        rises, variance, observed = jax.device_get(
            _line_search(rows.tiles, changes, fit.residuals, rows.evidence_shares)
        )
        falls = -rises - LENGTHS * (fit.ridges * fit.theta @ adaptation)
        falls -= LENGTHS**2 * (step @ step / deviation**2 + fit.ridges @ adaptation**2) / 2
        # A heavy row counts as several observations in the score, but is the evidence of one.
        overstated = max(falls.max(), 0) * (1 - min(observed / (variance + 1e-100), 1) / dependence)
        gain, length = falls.max() - overstated - occam[chosen], LENGTHS[falls.argmax()]

    room = max(width_for(k), WIDTHS[-2]) - len(fit.theta)
    count = np.clip(np.sum(signal_to_noise[chosen] > LEAST_SIGNAL), 1, max(room, 16))
    mixing = padded(axes.T[-count:] * deviation, count, features.shape[1])
    theta = np.r_[fit.theta + length * adaptation, length * step[-count:] / deviation]
    group = Group(candidate, mixing, 1.0, candidate.cost + overstated, dependence)
    return Trial(gain, group, features, theta)


@partial(jit, serial=True)
def _features(tiles: Tiles, basis: Basis, view: View) -> Array:
    return over_tiles(lambda view: (None, basis(view)), tiles, view)[1]


@partial(jit, serial=True)
def _moments(tiles: Tiles, new: Array, fitted: Array, residuals: Residuals) -> list[Array]:
    """Four sums of the new features.

    They are the score's gradient and Hessian, the Hessian's block against the `fitted` features,
    and the features' sum of squares with the number of observations that they act on.
    """

    def sums(
        new: Array, fitted: Array, residuals: Residuals, weights: Array
    ) -> tuple[list[Array], None]:
        squares = jnp.ones_like(new[:, 0]) @ jnp.square(new)
        blocks = (gram(new, other, residuals.curvature) for other in (new, fitted))
        return [
            new @ residuals.slope,
            *blocks,
            jnp.stack([squares, squares > 1e-6]) @ weights,
        ], None

    return over_tiles(sums, tiles, new, fitted, residuals, tiles.weights)[0]


@partial(jit, serial=True)
def _line_search(
    tiles: Tiles, changes: list[tuple[Array, Array]], residuals: Residuals, evidence_shares: Array
) -> tuple[Array, ...]:
    """The rise in the score at each of `LENGTHS`, for changes in some features' coefficients.

    Also the variance of the score's slope, and what that would be if each row were one observation.
    """
    steps, features = zip(*changes, strict=True)

    def sums(
        features: list[Array], residuals: Residuals, counts: Array, shares: Array
    ) -> tuple[tuple[Array, ...], None]:
        change = jnp.add(*map(jnp.matmul, steps, features))
        lengths = single(np.append(0, LENGTHS))[:, None]
        scores = row_scores(residuals.log_odds[None] + lengths * change[None], counts[:, None])
        squares = jnp.square(residuals.slope * change)
        rises = (scores[1:] - scores[:1]) @ jnp.ones_like(change)
        return (rises, squares.sum(), squares @ shares), None

    return over_tiles(sums, tiles, features, residuals, tiles.points, evidence_shares)[0]
