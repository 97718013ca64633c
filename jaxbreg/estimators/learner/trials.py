"""What a candidate would add to a fit's evidence, by one Newton step from that fit."""

from typing import Any, NamedTuple

import numpy as np

from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.candidates import WIDTHS, Candidate, width_for
from jaxbreg.estimators.learner.posterior import ROUNDING, Group, Posterior, index_at
from jaxbreg.estimators.learner.rows import TiledPool, each, total
from jaxbreg.estimators.learner.terms import evaluate
from jaxbreg.estimators.padded import padded

#: A term's prior standard deviations in log r, on the rows where it acts.
SIZES = np.geomspace(0.1, 30, 12)
LEAST_SIGNAL = 0.02  # over the noise, for a mix of features to be kept


class Trial(NamedTuple):
    gain: float  # less the charge
    group: Group
    features: list[Any]
    theta: np.ndarray  # of the fit with the group, after the step


def trial(rows: TiledPool, fit: Posterior, candidate: Candidate, rival: float) -> Trial:
    """The gain is checked against the score itself, unless it is far behind the `rival` gain."""
    k, residuals = candidate.size, fit.here.residuals
    features = each(evaluate, candidate.basis, rows.views)
    slopes, own, (power, acted_on) = total(each(sums.moments, features, residuals, rows.counts))
    shared = total(each(sums.shared_curvature, features, fit.features, residuals))
    shared = shared[:k, : len(fit.step)]

    # Along these mixes, what the fit's own terms cannot do is uncorrelated.
    rooted = shared @ fit.root.T
    curvatures, mixes = np.linalg.eigh(own[:k, :k] - rooted @ rooted.T)
    resolved = curvatures > ROUNDING * np.trace(own)
    slopes = (slopes[:k] + shared @ fit.step) @ mixes * resolved

    dependence = rows.dependence[[axis.slot for axis in candidate.axes]].max()
    variances = SIZES**2 * acted_on / (power + 1e-100) / dependence + 1e-100
    signal_to_noise = variances[:, None] * curvatures * resolved
    steps = -slopes * variances[:, None] / (1 + signal_to_noise)
    occam = np.log1p(signal_to_noise).sum(1) / 2 + candidate.charge
    chosen = (gains := -steps @ slopes / 2 / dependence - occam).argmax()
    gain, deviation, step = gains[chosen], variances[chosen] ** 0.5, steps[chosen]
    others, length = -fit.covariance_times(mixes @ step @ shared), 1.0
    excess = -step @ slopes / 2 * (1 - 1 / dependence)

    if gain > max(rival / 4, 0):
        # Where one sample is rare or the samples are far apart, the score is not quadratic.
        changes = index_at(mixes @ step, features), index_at(others, fit.features)
        rises, spread, plain = total(
            each(sums.along, *changes, residuals, rows.counts, rows.heaviness)
        )
        lengths = np.array(sums.LENGTHS)
        falls = -rises - lengths * (fit.ridges * fit.here.theta @ others)
        falls -= lengths**2 * (step @ step / deviation**2 + fit.ridges @ others**2) / 2
        # A heavy row counts as several observations in the score, but is the evidence of one.
        excess = max(falls.max(), 0) * (1 - min(plain / (spread + 1e-100), 1) / dependence)
        gain, length = falls.max() - excess - occam[chosen], lengths[falls.argmax()]

    room = max(width_for(k), WIDTHS[-2]) - len(others)
    count = np.clip(np.sum(signal_to_noise[chosen] > LEAST_SIGNAL), 1, max(room, WIDTHS[0]))
    mixing = padded(mixes.T[-count:] * deviation, count, len(features[0]))
    theta = np.r_[fit.here.theta + length * others, length * step[-count:] / deviation]
    group = Group(candidate, mixing, 1.0, candidate.charge + excess, dependence)
    return Trial(gain, group, features, theta)
