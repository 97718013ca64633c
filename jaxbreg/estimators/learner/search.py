"""Forward selection of terms by their evidence.

The evidence charges for every degree of freedom, and so seldom finds a term between samples of
one law.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.core.learner.terms import Monomials, evaluate
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.candidates import WIDTHS, Candidate, width_for
from jaxbreg.estimators.learner.posterior import Expansion, Group, Posterior, index_at
from jaxbreg.estimators.learner.proposals import Proposal, Proposer
from jaxbreg.estimators.learner.rows import Rows, each, single, total
from jaxbreg.estimators.padded import padded

#: The evidence in nats, beyond its charge, that the first term needs, and each one after.
FIRST_THRESHOLD, LATER_THRESHOLD = 3.0, 2.5
NEGLIGIBLE = 5e-3  # of the evidence so far
CLEAR = 15  # nats a feature, from which a simple term is taken without looking further
CLOSE = 0.75  # of the best gain, from which another candidate is worth a closer look
MOST_ROUNDS = 30
MOST_COEFFICIENTS = 64  # past which trees gain more for the time
# A term's prior standard deviations in log r, on the rows where it acts.
SIZES = np.geomspace(0.1, 30, 12)


class Trial(NamedTuple):
    """A group that a fit might take, by one Newton step from that fit."""

    gain: float  # in evidence, less its charge
    group: Group
    features: list[Any]
    theta: np.ndarray


class Search:
    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self.rows, self.proposer = rows, Proposer(rows, rng)
        self.best = self.null = Posterior.of_constant(rows)
        self.known: dict[Candidate, float] = {}  # each one's gain when it was last tried
        pool = rows.pool
        self.heaviness = rows.tiles(single(pool.counts.sum(0) * pool.observation_share), 1)

    @property
    def evidence(self) -> float:
        return self.best.evidence - self.null.evidence

    def run(self) -> Posterior:
        """Leaves the fit in `best`, and returns the last one that was tried."""
        joint: list[Proposal] = []
        joint_gain, tried = np.inf, self.best
        for _ in range(MOST_ROUNDS if self.rows.columns else 0):
            threshold = max(LATER_THRESHOLD, NEGLIGIBLE * self.evidence)
            threshold = threshold if self.best.groups else FIRST_THRESHOLD
            residuals = self.best.here.residuals
            trials = self._ranked([*self.proposer.simple(residuals), *joint], [])
            gain, size = (trials[0].gain, len(trials[0].group.mixing)) if trials else (0, 1)
            # Joint terms are costly to find, so the last ones serve while the gains hold up.
            if gain < threshold or gain < min(CLEAR * size, joint_gain / 4):
                joint = list(self.proposer.joint(residuals, self._axes(3), self._axes(np.inf)))
                trials = self._ranked(joint, trials)
                joint_gain = trials[0].gain if trials else 0
            if not trials or (trials[0].gain < threshold / 2 and self.best.groups):
                break
            tried = max(map(self._extended, self._shortlist(trials)), key=lambda fit: fit.evidence)
            if not tried.evidence > self.best.evidence + threshold:
                break
            self.best = self._pruned(tried)
            if len(self.best.theta) > MOST_COEFFICIENTS:
                break
        return tried

    def _axes(self, most: float) -> list[Axis]:
        """Those of the fit's terms of at most so many."""
        groups = (group.candidate for group in self.best.groups)
        axes = (
            c.axes for c in groups if len(c.axes) <= most and not isinstance(c.basis, Monomials)
        )
        return list(dict.fromkeys(axis for some in axes for axis in some))

    def _ranked(self, proposals: Iterable[Proposal], trials: list[Trial]) -> list[Trial]:
        """The best first. A gain seldom rises, so a candidate far behind is not tried again."""
        done = {trial.group.candidate for trial in trials}
        hopes = {one: hope for one, hope in proposals if one not in done}
        hopes = {
            one: min(hope, 1.2 * self.known.get(one, np.inf) + 3) for one, hope in hopes.items()
        }
        for candidate in sorted(hopes, key=lambda one: -hopes[one]):
            best = max((trial.gain for trial in trials), default=-np.inf)
            if hopes[candidate] < (max(best, 0) if self.best.groups else min(best, CLOSE * best)):
                break
            trials = [*trials, self._trial(candidate, best)]
            self.known[candidate] = trials[-1].gain
        return sorted(trials, key=lambda trial: -trial.gain)

    def _shortlist(self, trials: list[Trial]) -> list[Trial]:
        """The best, and simpler ones close behind: one Newton step favours flexible terms."""
        shortlist = trials[:1]
        for trial in trials[1:] if len(self.best.groups) < 2 else ():
            simpler = len(trial.group.mixing) <= len(shortlist[-1].group.mixing)
            kinds = [other.group.candidate.kind for other in shortlist]
            if (
                simpler
                and trial.group.candidate.kind not in kinds
                and trial.gain > CLOSE * trials[0].gain
            ):
                shortlist.append(trial)
        return shortlist

    def _trial(self, candidate: Candidate, rival: float) -> Trial:
        fit, k, rows = self.best, candidate.size, self.rows
        residuals, features = fit.here.residuals, each(evaluate, candidate.basis, rows.views)
        moments = each(sums.moments, features, residuals, rows.counts)
        shared = total(each(sums.shared_curvature, features, fit.features, residuals))
        slopes, own, (power, acted_on) = total(moments)
        shared = shared[:k, : len(fit.step)]
        rooted = shared @ fit.root.T
        curvatures, axes = np.linalg.eigh(own[:k, :k] - rooted @ rooted.T)
        resolved = curvatures > 1e-6 * np.trace(own)
        slopes = (slopes[:k] + shared @ fit.step) @ axes * resolved
        variances = SIZES**2 * acted_on / (power + 1e-100)
        signal_to_noise = variances[:, None] * curvatures * resolved
        steps = -slopes * variances[:, None] / (1 + signal_to_noise)
        occam = np.log1p(signal_to_noise).sum(1) / 2 + candidate.charge
        chosen = (gains := -steps @ slopes / 2 - occam).argmax()
        gain, variance, step, charge = (
            gains[chosen],
            variances[chosen],
            steps[chosen],
            candidate.charge,
        )
        others, length = -fit.covariance_times(axes @ step @ shared), 1.0
        if gain > max(rival / 4, 0):
            # Where one sample is rare or the samples are far apart, the score is not quadratic.
            changes = index_at(axes @ step, features), index_at(others, fit.features)
            rises, spread, plain = total(
                each(sums.along, *changes, residuals, rows.counts, self.heaviness)
            )
            lengths = np.array(sums.LENGTHS)
            falls = -rises - lengths * (fit.ridges * fit.here.theta @ others)
            falls -= lengths**2 * (step @ step / variance + fit.ridges @ others**2) / 2
            # A heavy row counts as several observations in the score, but is the evidence of one.
            excess = max(falls.max(), 0) * max(1 - plain / (spread + 1e-100), 0)
            gain, charge = falls.max() - excess - occam[chosen], charge + excess
            length = lengths[falls.argmax()]
        wanted = max(int(np.count_nonzero(signal_to_noise[chosen] > 0.02)), 1)
        room = max(width_for(k), WIDTHS[-2]) - len(others)
        kept = slice(k - min(wanted, max(room, WIDTHS[0])), k)
        mixing = padded(axes.T[kept] * variance**0.5, k - kept.start, len(features[0]))
        theta = np.r_[
            fit.here.theta + length * others, length * step[kept] / (variance**0.5 + 1e-100)
        ]
        return Trial(float(gain), Group(candidate, mixing, 1.0, charge), features, theta)

    def _extended(self, trial: Trial) -> Posterior:
        fit, k = self.best, len(self.best.step)
        mixing = np.r_[np.zeros((k, trial.group.mixing.shape[1])), trial.group.mixing]
        features = _rebuilt(fit.features, np.arange(k), mixing, trial.features)
        return self._fitted([*fit.groups, trial.group], features, trial.theta)

    def _pruned(self, fit: Posterior) -> Posterior:
        """Drop an earlier term that later ones have made needless."""
        for at, (group, own) in enumerate(zip(fit.groups[:-1], fit.slices, strict=False)):
            block = fit.root[:, own].T @ fit.root[:, own]
            gradient = np.linalg.solve(block, fit.theta[own])
            support = (fit.theta[own] @ gradient + np.linalg.slogdet(group.ridge * block)[1]) / 2
            if support < group.charge:
                kept = np.delete(np.arange(len(fit.theta)), own)
                theta = fit.theta - fit.root.T @ (fit.root[:, own] @ gradient)
                nothing = np.zeros((len(kept), WIDTHS[0]))
                features = _rebuilt(fit.features, kept, nothing, self.null.features)
                fewer = self._fitted(fit.groups[:at] + fit.groups[at + 1 :], features, theta[kept])
                if fewer.evidence > fit.evidence:
                    return self._pruned(fewer)
        return fit

    def _fitted(self, groups: list[Group], features: list[Any], theta: np.ndarray) -> Posterior:
        start = Posterior(groups, features, Expansion.at(theta, features, self.rows.counts))
        return start.converged(self.rows.counts, max(0.05, NEGLIGIBLE * self.evidence / 4))


def _rebuilt(
    features: list[Any], kept: np.ndarray, mixing: np.ndarray, new: list[Any]
) -> list[Any]:
    width = width_for(len(mixing))
    places = padded(kept.astype(np.int32) + 1, width) - 1
    return each(sums.extended, features, places, single(padded(mixing, width)), new)
