"""Forward selection of terms by their evidence.

The evidence costs for every degree of freedom, and so seldom finds a term between samples of
one law.
"""

from collections.abc import Iterable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.candidates import WIDTHS, Candidate, width_for
from jaxbreg.estimators.learner.posterior import Group, Posterior
from jaxbreg.estimators.learner.proposals import Proposal, Proposer, Screen
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import over_tiles
from jaxbreg.estimators.learner.terms import Monomials
from jaxbreg.estimators.learner.trials import Trial, trial
from jaxbreg.estimators.learner.view import take
from jaxbreg.estimators.padded import padded

#: The evidence in nats, beyond its cost, that the first term needs, and each one after.
FIRST_THRESHOLD, LATER_THRESHOLD = 3.0, 2.5
NEGLIGIBLE, MUCH_EVIDENCE = 5e-3, 250  # a share of the evidence so far, and nats
CLEAR = 15  # nats a feature, from which a simple term is taken without looking further
CLOSE = 0.75  # of the best gain, from which another candidate is worth a closer look
MOST_ROUNDS = 30
#: Past so many coefficients of kernels and tables, trees gain more for the time; and in all.
MOST_FLEXIBLE, MOST_COEFFICIENTS = 56, 192


class ForwardSelection:
    def __init__(self, rows: TiledPool, rng: np.random.Generator) -> None:
        self.rows, self.proposer = rows, Proposer(rows, rng)
        self.best = self.null = Posterior.of_constant(rows)
        self.known: dict[Candidate, float] = {}  # each one's gain when it was last tried
        #: Whether one term or none leaves no sign of more, in any axis, pair or triple.
        self.is_complete = False

    @property
    def evidence(self) -> float:
        return self.best.evidence - self.null.evidence

    @property
    def threshold(self) -> float:
        if not self.best.groups:
            return FIRST_THRESHOLD
        # The more evidence there is, the better trees can take up what is left.
        share = NEGLIGIBLE * np.clip(self.evidence / MUCH_EVIDENCE, 1, 4)
        return max(LATER_THRESHOLD, share * self.evidence)

    def run(self) -> Posterior:
        """Leaves the fit in `best`, and returns the last one that was tried."""
        joint: list[Proposal] = []
        joint_gain, pursued, tried = np.inf, 0.0, self.best
        for _ in range(MOST_ROUNDS if self.rows.columns else 0):
            threshold, screen = self.threshold, Screen.of(self.rows, self.best.residuals)
            trials = self._ranked([*self.proposer.simple(screen), *joint], [])
            gain, size = (trials[0].gain, len(trials[0].group.mixing)) if trials else (0, 1)
            # Joint terms are costly to find, so the last ones serve while the gains hold up.
            if gain < threshold or gain < min(CLEAR * size, joint_gain / 4):
                joint = list(self.proposer.joint(screen, self._axes(3)))
                if self.evidence >= 1.5 * pursued or self._has_direction():
                    joint += self.proposer.along_directions(screen, self._axes(np.inf))
                    pursued = max(self.evidence, 1)
                trials = self._ranked(joint, trials)
                joint_gain = trials[0].gain if trials else 0
            is_plain = len(self.best.groups) <= 1 and threshold <= FIRST_THRESHOLD
            self.is_complete = is_plain and not (trials and trials[0].gain > 0)
            if not trials or (trials[0].gain < threshold / 2 and self.best.groups):
                break
            tried = max(map(self._extended, self._shortlist(trials)), key=lambda fit: fit.evidence)
            # Refitting gains more on dependent rows than their cost allowed for.
            is_doubtful = tried.groups[-1].dependence > 1 and trials[0].gain < threshold
            if is_doubtful or not tried.evidence > self.best.evidence + threshold:
                break
            self.best = self._pruned(tried)
            if self._is_full():
                break
        return tried

    def _has_direction(self) -> bool:
        return any(axis not in self.rows.axes for axis in self._axes(np.inf))

    def _is_full(self) -> bool:
        flexible = (g for g in self.best.groups if len(g.candidate.axes) > 1 and _is_local(g))
        count = sum(len(group.mixing) for group in flexible)
        return count > MOST_FLEXIBLE or len(self.best.theta) > MOST_COEFFICIENTS

    def _axes(self, most: float) -> list[Axis]:
        """Those of the fit's local terms that have at most so many."""
        axes = (group.candidate.axes for group in self.best.groups if _is_local(group))
        return list(dict.fromkeys(axis for some in axes if len(some) <= most for axis in some))

    def _ranked(self, proposals: Iterable[Proposal], trials: list[Trial]) -> list[Trial]:
        """The best first. A gain seldom rises, so a candidate far behind is not tried again."""
        done = {one.group.candidate for one in trials}
        hopes = {
            candidate: min(hope, 1.2 * self.known.get(candidate, np.inf) + 3)
            for candidate, hope in proposals
            if candidate not in done
        }
        for candidate in sorted(hopes, key=lambda one: -hopes[one]):
            best = max((one.gain for one in trials), default=-np.inf)
            later = max(best, self.threshold - LATER_THRESHOLD)
            if hopes[candidate] < (later if self.best.groups else min(best, CLOSE * best)):
                break
            trials = [*trials, trial(self.rows, self.best, candidate, best)]
            self.known[candidate] = trials[-1].gain
        return sorted(trials, key=lambda one: -one.gain)

    def _shortlist(self, trials: list[Trial]) -> list[Trial]:
        """The best, and simpler ones close behind: one Newton step favours flexible terms."""
        shortlist = trials[:1]
        for other in trials[1:] if len(self.best.groups) < 2 else ():
            simpler = len(other.group.mixing) <= len(shortlist[-1].group.mixing)
            novel = all(other.group.candidate.kind != t.group.candidate.kind for t in shortlist)
            if simpler and novel and other.gain > CLOSE * trials[0].gain:
                shortlist.append(other)
        return shortlist

    def _extended(self, tried: Trial) -> Posterior:
        fit, k = self.best, len(self.best.theta)
        mixing = np.pad(tried.group.mixing, [(k, 0), (0, 0)])
        features = self._rebuilt(fit.features, np.arange(k), mixing, tried.features)
        return self._fitted([*fit.groups, tried.group], features, tried.theta)

    def _pruned(self, fit: Posterior) -> Posterior:
        """Drop an earlier term that later ones have made needless."""
        for at, (group, own) in enumerate(zip(fit.groups[:-1], fit.slices, strict=False)):
            block = fit.root[:, own].T @ fit.root[:, own]
            gradient = np.linalg.solve(block, fit.theta[own])
            support = (fit.theta[own] @ gradient + np.linalg.slogdet(group.ridge * block)[1]) / 2
            if support < group.cost:
                kept = np.delete(np.arange(len(fit.theta)), own)
                theta = fit.theta - fit.root.T @ (fit.root[:, own] @ gradient)
                nothing = np.zeros((len(kept), WIDTHS[0]))
                features = self._rebuilt(fit.features, kept, nothing, self.null.features)
                fewer = self._fitted(fit.groups[:at] + fit.groups[at + 1 :], features, theta[kept])
                if fewer.evidence > fit.evidence:
                    return self._pruned(fewer)
        return fit

    def _fitted(self, groups: list[Group], features: Array, theta: np.ndarray) -> Posterior:
        tiles = self.rows.tiles
        return Posterior.fitted(tiles, groups, features, theta).with_best_ridges(tiles)

    def _rebuilt(self, features: Array, kept: np.ndarray, mixing: np.ndarray, new: Array) -> Array:
        width = width_for(len(mixing))
        places = padded(kept.astype(np.int32) + 1, width) - 1
        return _combined(self.rows.tiles, features, places, single(padded(mixing, width)), new)


def _is_local(group: Group) -> bool:
    return not isinstance(group.candidate.basis, Monomials)


@partial(jit, serial=True)
def _combined(tiles: Tiles, features: Array, kept: Array, mixing: Array, new: Array) -> Array:
    """The `kept` features, where that is not negative, plus combinations of the new ones."""

    def combine(features: Array, new: Array) -> tuple[None, Array]:
        old = jnp.where(kept[:, None] < 0, 0, take(features, jnp.maximum(kept, 0)))
        return None, old + mixing @ new

    return over_tiles(combine, tiles, features, new)[1]
