"""Forward selection of terms by their evidence.

The evidence charges for every degree of freedom and for every candidate that was searched, so it
seldom finds a term between samples of one law. A candidate is tried by one Newton step.
"""

import dataclasses
from collections.abc import Iterable
from functools import partial
from operator import attrgetter

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.data.ranks import TINY
from jaxbreg.estimators.learner.posterior import ROUNDING, STRONG_EVIDENCE, Candidate, Posterior
from jaxbreg.estimators.learner.proposals import joint_candidates, simple_candidates
from jaxbreg.estimators.learner.rows import Residuals, row_scores, single, total
from jaxbreg.estimators.learner.terms import Basis, width_for
from jaxbreg.estimators.learner.view import View
from jaxbreg.estimators.padded import padded

#: A term must add this share to the evidence so far. Trees take up smaller remains more cheaply.
LEAST_SHARE = 0.015
#: Past this many coefficients, trees gain more for the time. The last term may double them.
MOST_COEFFICIENTS = 64
LEAST_ROOM = (
    16  # A term may always keep this many combinations, so that a late one is still of use.
)
#: A term's prior standard deviation in log r, on the rows where it acts, is the best of these.
SIZES = 2.0 ** np.arange(-3, 6)
#: A combination of features with less signal than this over its noise would stay near 0.
LEAST_SIGNAL = 0.02
#: The line search tries these multiples of the Newton step.
LENGTHS = 2.0 ** np.arange(-3, 2)


def select_terms(null: Posterior, rng: np.random.Generator) -> tuple[Posterior, Posterior, bool]:
    """The best fit, the last one that was tried, and whether the best is complete.

    It is complete if one term, or none, leaves no sign of more in any axis, pair or triple.
    """
    fit, tried, is_complete = null, null, False
    while null.rows.columns and len(fit.theta) <= MOST_COEFFICIENTS:
        # With billions of counts, the rounding in the score would pass for evidence.
        so_far = fit.evidence - null.evidence
        threshold = max(STRONG_EVIDENCE, LEAST_SHARE * so_far, ROUNDING * null.score)
        best = _best_trial(fit, simple_candidates(fit), None)
        if best is None or best.gain < threshold:  # Terms of several axes are costly to find.
            best = _best_trial(fit, joint_candidates(fit, rng), best)
        is_complete = len(fit.chosen) <= 1 and (best is None or best.gain <= 0)
        # One Newton step can miss half of a gain, so a near miss is still fitted in full.
        if best is None or (best.gain < threshold / 2 and fit.chosen):
            break
        tried = _extended(fit, best)
        # On dependent rows, a full fit gains more than the trial's cost allowed for.
        is_doubtful = fit.rows.dependence_in(best.axes) > 1 and best.gain < threshold
        if is_doubtful or not tried.evidence > fit.evidence + threshold:
            break
        fit = tried
    return fit, tried, is_complete


def _best_trial(
    fit: Posterior, candidates: Iterable[Candidate], best: Candidate | None
) -> Candidate | None:
    """Try the candidates in order of their predicted gains, while those can beat the best."""
    for candidate in sorted(candidates, key=attrgetter("gain"), reverse=True):
        rival = -np.inf if best is None else best.gain
        # The first term is tried even at a loss, since the interval needs a rejected fit.
        if candidate.gain < max(rival, 0 if fit.chosen else -np.inf):
            break
        if (other := _trial(fit, candidate, rival)).gain > rival:
            best = other
    return best


def _extended(fit: Posterior, trial: Candidate) -> Posterior:
    mixing = np.pad(trial.mixing, [(len(fit.theta), 0), (0, 0)])
    append = partial(_appended, single(padded(mixing, width_for(len(mixing)))))
    new = (_features(trial.basis, view) for view in fit.rows.views)
    chosen, features = [*fit.chosen, trial], [*map(append, fit.features, new)]
    start = dataclasses.replace(fit, chosen=chosen, features=features, theta=trial.theta)
    return start.fitted(fit.rows.counts)


@partial(jit, serial=True)
def _appended(mixing: Array, features: Array, new: Array) -> Array:
    """The features, with combinations of the new ones in place of their padding."""
    return (mixing @ new).at[: len(features)].add(features)


def _trial(fit: Posterior, candidate: Candidate, rival: float) -> Candidate:
    """The gain is checked against the score itself, unless it is far behind the `rival` gain."""
    rows, k = fit.rows, candidate.size
    features = [_features(candidate.basis, view) for view in rows.views]
    tiles = features, fit.features, fit.tiles, rows.counts
    slopes, hessian, shared, (power, acted_on) = total([*map(_moments, *tiles)])
    shared = shared[:k, : len(fit.theta)]

    # The Schur complement is the curvature that is left once the fit's terms have adapted. Along
    # its eigenvectors the coefficients are independent, so every prior size is cheap to try.
    explained = shared @ fit.root.T
    curvatures, axes = np.linalg.eigh(hessian[:k, :k] - explained @ explained.T)
    resolved = curvatures > ROUNDING * np.trace(hessian)
    slopes = slopes[:k] @ axes * resolved

    dependence = rows.dependence_in(candidate.axes)
    variances = SIZES**2 * acted_on / (power + TINY) / dependence + TINY
    signal_to_noise = variances[:, None] * curvatures * resolved
    steps = -slopes * variances[:, None] / (1 + signal_to_noise)
    occam = np.log1p(signal_to_noise).sum(1) / 2 + candidate.cost
    gains = -steps @ slopes / 2 / dependence - occam
    best = gains.argmax()
    gain, deviation, step = gains[best], variances[best] ** 0.5, steps[best]
    adaptation, length = -fit.covariance_times(axes @ step @ shared), 1.0
    overstated = -step @ slopes / 2 * (1 - 1 / dependence)

    if gain > max(rival / 4, 0):
        # Where one sample is rare or the samples are far apart, the score is not quadratic.
        parts = (axes @ step, features), (adaptation, fit.features)
        search = partial(_line_search, [single(padded(part, len(of[0]))) for part, of in parts])
        rises, variance, observed = total([*map(search, *tiles, rows.evidence_shares)])
        falls = -rises - LENGTHS * (fit.ridges * fit.theta @ adaptation)
        falls -= LENGTHS**2 * (step @ step / deviation**2 + fit.ridges @ adaptation**2) / 2
        # A heavy row counts as several observations in the score, but is the evidence of one.
        overstated = max(falls.max(), 0) * (1 - min(observed / (variance + TINY), 1) / dependence)
        gain, length = falls.max() - overstated - occam[best], LENGTHS[falls.argmax()]

    room = max(width_for(k), 2 * MOST_COEFFICIENTS) - len(fit.theta)
    count = np.clip(np.sum(signal_to_noise[best] > LEAST_SIGNAL), 1, max(room, LEAST_ROOM))
    mixing = padded(axes.T[-count:] * deviation, count, width_for(k))
    theta = np.r_[fit.theta + length * adaptation, length * step[-count:] / deviation]
    cost = candidate.cost + overstated
    return candidate._replace(cost=cost, gain=gain, mixing=mixing, theta=theta)


@partial(jit, serial=True)
def _features(basis: Basis, view: View) -> Array:
    return basis(view)


@partial(jit, serial=True)
def _moments(new: Array, fitted: Array, residuals: Residuals, counts: Array) -> list[Array]:
    """Four sums of the new features.

    They are the score's gradient and Hessian, the Hessian's block against the `fitted` features,
    and the features' sum of squares with the number of observations that they act on.
    """
    squares = jnp.ones_like(new[:, 0]) @ jnp.square(new)
    blocks = (gram(new, other, residuals.curvature) for other in (new, fitted))
    sizes = jnp.stack([squares, squares > ROUNDING]) @ (counts[0] + counts[1])
    return [new @ residuals.slope, *blocks, sizes]


@partial(jit, serial=True)
def _line_search(
    steps: list[Array],
    new: Array,
    fitted: Array,
    residuals: Residuals,
    counts: Array,
    shares: Array,
) -> tuple[Array, ...]:
    """The rise in the score at each of `LENGTHS`, for steps in both sets of coefficients.

    Also the variance of the score's slope, and what that would be if each row were one observation.
    """
    change, lengths = steps[0] @ new + steps[1] @ fitted, single(np.append(0, LENGTHS))[:, None]
    scores = row_scores(residuals.log_odds[None] + lengths * change[None], counts[:, None])
    squares = jnp.square(residuals.slope * change)
    return (scores[1:] - scores[:1]) @ jnp.ones_like(change), squares.sum(), squares @ shares
