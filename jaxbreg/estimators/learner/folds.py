"""A model as fitted without each fold of the rows, and on all of them."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxbreg.estimators.learner import sums
from jaxbreg.estimators.learner.posterior import Posterior, ScoreExpansion, index_at
from jaxbreg.estimators.learner.rows import TiledPool, each, single

FOLDS = 4
#: What held-out rows must gain from a term, in nats, if it is the first and if it is not.
FIRST_GAIN, LATER_GAIN = 8, 5
LEAST_ERRORS = 1.5  # and in standard errors


class Folds:
    """Arrays of shape (folds + 1, n) have a row for each fold's model, and last the full one's."""

    def __init__(self, rows: TiledPool, labels: np.ndarray, fit: Posterior) -> None:
        self.rows, self.labels, self.fit = rows, labels, fit
        #: What has been added to the smooth terms' index.
        self.added = np.zeros((FOLDS + 1, len(labels)), np.float32)

    @cached_property
    def counts(self) -> list[list[Any]]:
        """Those that each model sees, in tiles."""
        counts = single(self.rows.pool.counts)
        return [self.rows.tiles(counts * (self.labels != k)) for k in range(FOLDS + 1)]

    @cached_property
    def smooth(self) -> np.ndarray:
        """The index of the smooth terms, each fold's by one Newton step from the full fit."""
        fit, features = self.fit, self.fit.features
        without = (ScoreExpansion.at(fit.here.theta, features, own) for own in self.counts[:-1])
        fits = [*(dataclasses.replace(fit, here=here) for here in without), fit]
        return np.stack([self.rows.joined(index_at(own.theta, features)) for own in fits])

    @property
    def index(self) -> np.ndarray:
        return self.smooth + self.added

    def held_out(self, values: np.ndarray) -> np.ndarray:
        """Each row's entry for the model that did not see it."""
        return values[self.labels, np.arange(len(self.labels))]

    def residuals(self, fold: int) -> list[sums.Residuals]:
        """Of one model, on the rows that it sees."""
        if fold == FOLDS and not self.added.any():
            return self.fit.here.residuals
        index = self.rows.tiles(single(self.index[fold]))
        return [found for _, found in each(sums.residuals, index, self.counts[fold])]

    def scores(self, change: Any = 0) -> np.ndarray:
        """Each row's held-out score."""
        index = self.rows.tiles(single(self.held_out(self.index + change)))
        return self.rows.joined(each(sums.scores, index, self.rows.counts)).astype(float)

    def accept(self, change: np.ndarray) -> bool:
        """Makes a change to each model's index, if the held-out rows clearly gain from it."""
        pool = self.rows.pool
        gains = (self.scores() - self.scores(change)) / pool.counts.sum(0)
        gain, error = pool.difference(gains * pool.sizes[0], -gains * pool.sizes[1])
        least = LATER_GAIN if self.fit.groups or self.added.any() else FIRST_GAIN
        if is_better := gain > max(least * self.rows.dependence.max(), LEAST_ERRORS * error):
            self.added += change
        return is_better
