"""Forward selection of terms by their evidence.

The evidence charges for every degree of freedom and for every candidate that was searched, so it
seldom finds a term between samples of one law.
"""

from collections.abc import Iterable
from functools import partial
from operator import attrgetter

import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.learner.candidates import width_for
from jaxbreg.estimators.learner.posterior import ROUNDING, Posterior
from jaxbreg.estimators.learner.proposals import Proposal, Proposer, Screen
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import over_tiles
from jaxbreg.estimators.learner.trials import Trial, trial
from jaxbreg.estimators.padded import padded

#: A term needs this many nats of evidence, which Kass and Raftery (1995) call strong.
THRESHOLD = 3.0
#: It must also add this share to the evidence so far. Trees take up smaller remains more cheaply.
LEAST_SHARE = 0.015
#: Past this many coefficients, too, trees gain more for the time.
MOST_COEFFICIENTS = 64


class ForwardSelection:
    """Adds one term at a time to `best`. Terms of several axes are costly to find, so come last."""

    def __init__(self, rows: TiledPool, rng: np.random.Generator) -> None:
        self.rows, self.proposer = rows, Proposer(rows, rng)
        self.best = self.null = Posterior.of_constant(rows)
        #: Whether one term, or none, leaves no sign of more in any axis, pair or triple.
        self.is_complete = False

    @property
    def evidence(self) -> float:
        return self.best.evidence - self.null.evidence

    def run(self) -> Posterior:
        """Search, and return the last fit that was tried, which may have been rejected."""
        tried = self.best
        while self.rows.columns and len(self.best.theta) <= MOST_COEFFICIENTS:
            # With billions of counts, the rounding in the score would pass for evidence.
            threshold = max(THRESHOLD, LEAST_SHARE * self.evidence, ROUNDING * self.null.score)
            screen = Screen.of(self.rows, self.best.residuals)
            best = self._best_trial(self.proposer.simple(screen), None)
            if best is None or best.gain < threshold:
                used = [axis for group in self.best.groups for axis in group.candidate.axes]
                best = self._best_trial(self.proposer.joint(screen, used), best)
            self.is_complete = len(self.best.groups) <= 1 and (best is None or best.gain <= 0)
            # One Newton step can miss half of a gain, so a near miss is still fitted in full.
            if best is None or (best.gain < threshold / 2 and self.best.groups):
                break
            tried = self._extended(best)
            # On dependent rows, a full fit gains more than the trial's cost allowed for.
            is_doubtful = best.group.dependence > 1 and best.gain < threshold
            if is_doubtful or not tried.evidence > self.best.evidence + threshold:
                break
            self.best = tried
        return tried

    def _best_trial(self, proposals: Iterable[Proposal], best: Trial | None) -> Trial | None:
        """Try the proposals in order of their predicted gains, while those can beat the best."""
        for candidate, predicted in sorted(proposals, key=attrgetter("gain"), reverse=True):
            rival = -np.inf if best is None else best.gain
            # The first term is tried even at a loss, since the interval needs a rejected fit.
            if predicted < max(rival, 0 if self.best.groups else -np.inf):
                break
            other = trial(self.rows, self.best, candidate, rival)
            if other.gain > rival:
                best = other
        return best

    def _extended(self, tried: Trial) -> Posterior:
        fit, tiles = self.best, self.rows.tiles
        mixing = np.pad(tried.group.mixing, [(len(fit.theta), 0), (0, 0)])
        mixing = single(padded(mixing, width_for(len(mixing))))
        features = _appended(tiles, fit.features, mixing, tried.features)
        return Posterior.fitted(tiles, [*fit.groups, tried.group], features, tried.theta)


@partial(jit, serial=True)
def _appended(tiles: Tiles, features: Array, mixing: Array, new: Array) -> Array:
    """The features, with combinations of the new ones in place of their padding."""

    def append(features: Array, new: Array) -> tuple[None, Array]:
        return None, (mixing @ new).at[: len(features)].add(features)

    return over_tiles(append, tiles, features, new)[1]
