"""Two samples, read as one set of rows."""

import dataclasses
from functools import cached_property

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.ranks import TINY, Ranking
from jaxbreg.data.rows import Data, deal

#: The most rows of each sample that a model is fitted to. The others only evaluate it.
FITTED_ROWS = 20_000
HEAVIEST_ROWS = 10  # The range of so many weights shows how heavy an unseen row may be.


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The rows of x and then of y. Each has a weight under p or under q, and 0 under the other."""

    x: Data
    y: Data

    @property
    def samples(self) -> tuple[Data, Data]:
        return self.x, self.y

    @property
    def sizes(self) -> tuple[float, float]:
        return self.x.size, self.y.size

    @property
    def categorical(self) -> tuple[bool, ...]:
        return self.x.categorical

    @cached_property
    def points(self) -> np.ndarray:
        return np.concatenate([self.x.points, self.y.points])

    @cached_property
    def p(self) -> np.ndarray:
        return np.append(self.x.weights, np.zeros_like(self.y.weights))

    @cached_property
    def q(self) -> np.ndarray:
        return np.append(np.zeros_like(self.x.weights), self.y.weights)

    @cached_property
    def observation_share(self) -> np.ndarray:
        return np.append(self.x.observation_share, self.y.observation_share)

    @cached_property
    def groups(self) -> np.ndarray | None:
        return _joined(self.x.groups, self.y.groups)

    @cached_property
    def origins(self) -> np.ndarray | None:
        return _joined(self.x.origins, self.y.origins)

    @property
    def mixture(self) -> np.ndarray:
        """The weights under (p + q) / 2."""
        return np.append(self.x.weights, self.y.weights) / 2

    @property
    def counts(self) -> np.ndarray:
        """How many observations of x, and of y, each row stands for. The shape is (2, n)."""
        return np.stack([self.p * self.x.size, self.q * self.y.size])

    @property
    def has_counts(self) -> bool:
        """Whether some row stands for two observations or more."""
        return bool(np.round(1 / self.observation_share.min()) > 1)

    @property
    def unseen(self) -> np.ndarray:
        """The mass of p, and of q, that a sample may lack without its standard errors showing it.

        That is one observation or group. Uneven weights add a few rows as heavy as any, and more
        if the heaviest rows are far apart, which suggests still heavier ones.
        """
        weights = np.stack([self.p, self.q]) * self.observation_share
        count = min(HEAVIEST_ROWS, len(self.p))
        top = np.partition(weights, -count)[:, -count:]
        heaviest = top.max(1)
        tail = heaviest - np.where(top > 0, top, np.inf).min(1)
        uneven = 2 * np.maximum(heaviest - np.reciprocal(self.sizes, dtype=float), 0) + 6 * tail
        if self.groups is None:
            return heaviest + uneven
        return uneven + [np.bincount(self.groups, side).max() for side in (self.p, self.q)]

    def by_sample(self, values: np.ndarray) -> list[np.ndarray]:
        """A value for each row, split into those of x and those of y."""
        return np.split(values, [len(self.x.weights)])

    def only(self, kept: np.ndarray) -> "Pool":
        """The rows of a mask, which must keep some of each sample."""
        return Pool(*map(Data.only, self.samples, self.by_sample(kept)))

    def resized(self, sizes: np.ndarray) -> "Pool":
        """The same rows, worth these smaller numbers of observations."""
        return Pool(self.x._replace(size=sizes[0]), self.y._replace(size=sizes[1]))

    def thinned(
        self, rng: np.random.Generator, most: int = FITTED_ROWS
    ) -> tuple[np.ndarray, "Pool"]:
        """Up to `most` rows of each sample, ascending, and the pool that they make."""
        (of_x, x), (of_y, y) = (sample.thinned(most, rng) for sample in self.samples)
        return np.append(of_x, len(self.x.weights) + of_y), Pool(x, y)

    def folds(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Each row's fold. A group stays whole, and each fold has its share of both samples."""
        groups = np.arange(len(self.p)) if self.groups is None else self.groups
        side = np.sign(np.bincount(groups, self.p)) - np.sign(np.bincount(groups, self.q))
        return deal(side.astype(np.int8), count, rng)[groups]

    def in_folds(self, count: int, rng: np.random.Generator) -> tuple["Pool", np.ndarray]:
        """The pool and each row's fold, where a row of counts is first split among the folds."""
        if not self.has_counts:
            return self, self.folds(count, rng)
        (x, of_x), (y, of_y) = (sample.split_counts(count, rng) for sample in self.samples)
        return Pool(x, y), np.append(of_x, of_y)

    def observations_in(self, cells: np.ndarray, count: int = 0) -> np.ndarray:
        """How many independent observations, or groups, lie in each of at least `count` cells."""
        if self.groups is None:
            once = is_original(cells, self.origins)
            return np.bincount(cells, once / self.observation_share, count)
        count = max(count, int(cells.max()) + 1)
        return np.bincount(np.unique(self.groups * count + cells) % count, minlength=count)

    def difference(self, on_x: np.ndarray, on_y: np.ndarray) -> tuple[float, float]:
        """E_p[on_x] − E_q[on_y], and its standard error."""
        of_x, of_y = self.p @ on_x, self.q @ on_y
        variance = self.variance(on_x - of_x, self.p) / self.x.size
        variance += self.variance(on_y - of_y, self.q) / self.y.size
        return float(of_x - of_y), float(variance**0.5)

    def variance(self, centred: np.ndarray, weights: np.ndarray) -> float:
        """The variance of the mean of `centred` under p or q, times that sample's size."""
        if self.groups is None:
            return self._independent_variance(centred, weights)
        totals, mass = (np.bincount(self.groups, part) for part in (weights * centred, weights))
        # This is the jackknife's cluster-robust variance (CR3), which holds for few groups too.
        return np.sum(totals**2 / np.maximum(1 - mass, 0.01) ** 2) / np.sum(weights**2)

    def _independent_variance(self, centred: np.ndarray, weights: np.ndarray) -> float:
        return np.average(centred**2, weights=weights**2 * self.observation_share)

    def design_effects(self) -> np.ndarray:
        """How many times the groups raise each column's variance in x and in y, shape (d, 2).

        It is the larger of the effects on the mean and on the spread of the ranks, and at least 1.
        """
        effects = np.ones((self.x.points.shape[1], 2))
        if self.groups is None:
            return effects
        for j, column in enumerate(map(Ranking.of, self.points.T)):
            ranks = column.ranks[column.of_row]
            for values in ranks, np.abs(ranks - 0.5):
                for side, weights in enumerate((self.p, self.q)):
                    centred = values - weights @ values
                    independent = self._independent_variance(centred, weights) + TINY
                    effect = self.variance(centred, weights) / independent
                    effects[j, side] = max(effects[j, side], effect)
        return effects


def _joined(of_x: np.ndarray | None, of_y: np.ndarray | None) -> np.ndarray | None:
    return None if of_x is None or of_y is None else np.append(of_x, of_y)
