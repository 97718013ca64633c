"""A model as fitted without each fold of the rows, and on all of them."""

import dataclasses
from functools import cached_property

import numpy as np

from jaxbreg.estimators.learner.posterior import Posterior
from jaxbreg.estimators.learner.rows import TiledPool

FOLDS = 4
#: A first term decides that the samples differ at all, and many are tried. So held-out rows must
#: gain this many nats from it, and this many standard errors. A later term need only gain.
FIRST_GAIN, FIRST_ERRORS = 8, 1.5


class Folds:
    """Arrays of shape (folds + 1, n) have a row for each fold's model, and last the full one's."""

    def __init__(self, rows: TiledPool, labels: np.ndarray, fit: Posterior) -> None:
        self.rows, self.labels, self.fit = rows, labels, fit
        #: Each model is fitted to these rows.
        self.seen = labels != np.arange(FOLDS + 1)[:, None]
        #: Trees and lookups have added this to the index of the smooth terms.
        self.added = np.zeros(self.seen.shape, np.float32)
        #: The full model has these slopes and curvatures.
        self.residuals = np.array([rows.joined(part) for part in fit.residuals[1:]])

    @cached_property
    def smooth(self) -> np.ndarray:
        """The index of the smooth terms, which keep their features and ridges in each fold."""
        rows, fit = self.rows, self.fit

        def refitted(seen: np.ndarray) -> Posterior:
            weights = np.asarray(rows.tiles.weights) * rows.laid_out(seen)
            tiles = dataclasses.replace(rows.tiles, weights=weights)
            return Posterior.fitted(tiles, fit.groups, fit.features, fit.theta)

        fits = *map(refitted, self.seen[:-1]), fit
        return np.stack([rows.joined(fit.residuals.log_odds) for fit in fits])

    @property
    def index(self) -> np.ndarray:
        return self.smooth + self.added

    def held_out(self, values: np.ndarray) -> np.ndarray:
        """Each row's entry for the model that did not see it."""
        return values[self.labels, np.arange(len(self.labels))]

    def scores(self, *changes: np.ndarray | float) -> np.ndarray:
        """Each row's held-out score, after each of some changes to the models' indices."""
        index = self.index
        return self.rows.expanded(np.array([self.held_out(index + c) for c in changes]))[0]

    def add(self, change: np.ndarray) -> None:
        self.added += change
        self.residuals = self.rows.expanded(self.index)[1:, -1]

    def accept(self, change: np.ndarray) -> bool:
        """Make a change to each model's index, if the held-out rows gain from it."""
        pool, (before, after) = self.rows.pool, self.scores(0, change)
        gains = (before - after) / pool.counts.sum(0)
        gain, error = pool.difference(gains * pool.sizes[0], -gains * pool.sizes[1])
        least = max(FIRST_GAIN * self.rows.dependence.max(), FIRST_ERRORS * error)
        if is_better := gain > (0 if self.fit.groups or self.added.any() else least):
            self.add(change)
        return is_better
