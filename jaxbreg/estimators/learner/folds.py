"""A model as fitted without each fold of the rows, and on all of them."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.estimators.learner.posterior import Expansion, Posterior, index_at
from jaxbreg.estimators.learner.rows import Rows, each, single

import os
FOLDS = int(os.environ.get("FOLDS", 4))
#: What held-out rows must gain from a term, in nats and in standard errors.
LEAST_GAIN, LEAST_ERRORS = 5, 1.5


class Folds:
    """`index` has shape (folds + 1, n). Its last row is of the fit to all rows."""

    def __init__(self, rows: Rows, labels: np.ndarray, fit: Posterior) -> None:
        self.rows, self.labels = rows, labels
        self.counts = [rows.tiles(single(rows.pool.counts * (labels != k))) for k in range(FOLDS)]
        thetas = [
            dataclasses.replace(fit, here=Expansion.at(fit.here.theta, fit.features, own)).theta
            for own in self.counts
        ]
        self.counts.append(rows.counts)
        self.index = np.stack([rows.joined(index_at(t, fit.features)) for t in [*thetas, fit.theta]])

    def held_out(self, values: np.ndarray) -> np.ndarray:
        """Each row's entry for the model that did not see it."""
        return values[self.labels, np.arange(len(self.labels))]

    @cached_property
    def residuals(self) -> list[list[sums.Residuals]]:
        """Of each model, on the rows that it saw."""
        return [
            [found for _, found in each(sums.residuals, self.rows.tiles(single(index)), counts)]
            for index, counts in zip(self.index, self.counts, strict=True)
        ]

    @cached_property
    def sides(self) -> list[list[Any]]:
        return [[np.asarray(tile) for tile in counts] for counts in self.counts]

    def scores(self, change: Any = 0) -> np.ndarray:
        """Each row's held-out score."""
        index = self.rows.tiles(single(self.held_out(self.index + change)))
        return self.rows.joined(each(sums.scores, index, self.rows.counts)).astype(float)

    def gain(self, change: np.ndarray) -> tuple[float, float]:
        """What held-out rows gain from a change to each model, and its standard error."""
        pool = self.rows.pool
        gains = (self.scores() - self.scores(change)) / pool.counts.sum(0)
        return pool.difference(gains * pool.sizes[0], -gains * pool.sizes[1])

    def accept(self, change: np.ndarray) -> bool:
        """Makes the change, if the held-out rows clearly gain from it."""
        gain, error = self.gain(change)
        if not gain > max(LEAST_GAIN, LEAST_ERRORS * error):
            return False
        self.index = self.index + change
        self.__dict__.pop("residuals", None)
        return True
