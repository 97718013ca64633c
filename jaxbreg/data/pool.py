"""Two samples as one set of rows."""

from typing import NamedTuple

import numpy as np

from jaxbreg.data.ranks import middle_ranks
from jaxbreg.data.rows import Data

#: The most rows of each sample that a model is fitted to. The others only evaluate it.
FITTED_ROWS = 20_000


class Pool(NamedTuple):
    """Rows of both samples. Each has a weight under p or under q, and 0 under the other."""

    points: np.ndarray
    p: np.ndarray
    q: np.ndarray
    observation_share: np.ndarray
    sizes: tuple[float, float]
    groups: np.ndarray | None = None
    categorical: tuple[bool, ...] = ()
    origins: np.ndarray | None = None

    @classmethod
    def of(cls, x: Data, y: Data) -> "Pool":
        from_x = np.arange(len(x.points) + len(y.points)) < len(x.points)
        weights = np.concatenate([x.weights, y.weights])
        return cls(
            np.concatenate([x.points, y.points]),
            weights * from_x,
            weights * ~from_x,
            np.concatenate([x.observation_share, y.observation_share]),
            (x.size, y.size),
            _joined(x.groups, y.groups),
            x.categorical,
            _joined(x.origins, y.origins),
        )

    @property
    def mixture(self) -> np.ndarray:
        """Weights under (p + q) / 2."""
        return (self.p + self.q) / 2

    @property
    def counts(self) -> np.ndarray:
        """How many observations of x, and of y, each row stands for. Shape (2, n)."""
        return np.stack([self.p * self.sizes[0], self.q * self.sizes[1]])

    @property
    def has_counts(self) -> bool:
        """Whether some row stands for two observations or more."""
        return bool(self.observation_share.min() < 0.6)

    @property
    def unseen(self) -> np.ndarray:
        """The mass of p, and of q, that a sample may lack without its standard errors showing it.

        That is one observation or group. Uneven weights add a few rows as heavy as any, and more
        if the heaviest rows are far apart, which suggests still heavier ones.
        """
        weights = np.stack([self.p, self.q]) * self.observation_share
        top = np.partition(weights, -min(10, len(self.p)))[:, -10:]
        heaviest = top.max(1)
        tail = heaviest - np.where(top > 0, top, np.inf).min(1)
        uneven = 2 * np.maximum(heaviest - np.reciprocal(self.sizes, dtype=float), 0) + 6 * tail
        if self.groups is None:
            return heaviest + uneven
        return uneven + [np.bincount(self.groups, own).max() for own in (self.p, self.q)]

    @property
    def samples(self) -> list[Data]:
        both = Data(self.points, self.mixture, 0, self.groups, self.categorical, self.origins)
        return [
            both.take(weights > 0, weights[weights > 0], size)
            for weights, size in zip((self.p, self.q), self.sizes, strict=True)
        ]

    def in_folds(self, count: int, rng: np.random.Generator) -> tuple["Pool", np.ndarray]:
        """The pool and each row's fold. A group stays whole, and a row of counts is split."""
        n = len(self.points)
        if self.has_counts:
            observations = np.round(1 / self.observation_share).astype(int)
            parts = rng.multinomial(observations, np.full(count, 1 / count))
            rows, labels = np.nonzero(parts)
            shares = parts[rows, labels] / observations[rows]
            split = self._replace(
                points=self.points[rows],
                p=self.p[rows] * shares,
                q=self.q[rows] * shares,
                observation_share=1 / parts[rows, labels],
            )
            return split, labels
        groups = np.arange(n) if self.groups is None else self.groups
        # Dealt in turn from x's to y's, so that each fold has its share of both.
        side = np.sign(np.bincount(groups, self.p)) - np.sign(np.bincount(groups, self.q))
        labels = np.empty(len(side), int)
        order = rng.permutation(len(side))
        labels[order[np.argsort(side[order].astype(np.int8), kind="stable")]] = (
            np.arange(len(side)) % count
        )
        return self, labels[groups]

    def design_effects(self) -> np.ndarray:
        """How many times the groups raise each column's variance in x and in y, shape (d, 2).

        It is the larger of those for the mean and the spread of its ranks, and at least 1.
        """
        effects = np.ones((self.points.shape[1], 2))
        ungrouped = self._replace(groups=None)
        for j, column in enumerate(self.points.T if self.groups is not None else ()):
            _, tie, rows = np.unique(column, return_inverse=True, return_counts=True)
            ranks = middle_ranks(rows)[tie]
            for values in ranks, np.abs(ranks - 0.5):
                for side, weights in enumerate((self.p, self.q)):
                    centred = values - weights @ values
                    plain = ungrouped.variance(centred, weights) + 1e-12
                    effects[j, side] = max(
                        effects[j, side], self.variance(centred, weights) / plain
                    )
        return effects

    def thinned(
        self, rng: np.random.Generator, most: int = FITTED_ROWS
    ) -> tuple[np.ndarray, "Pool"]:
        """Up to `most` rows of each sample, ascending, and the pool that they make."""
        (of_x, x), (of_y, y) = (sample.thinned(most, rng) for sample in self.samples)
        return np.append(of_x, np.count_nonzero(self.p) + of_y), Pool.of(x, y)

    def difference(self, on_x: np.ndarray, on_y: np.ndarray) -> tuple[float, float]:
        """E_p[on_x] − E_q[on_y], and its standard error."""
        means = self.p @ on_x, self.q @ on_y
        variance = 0.0
        for weights, values, mean, size in zip(
            (self.p, self.q), (on_x, on_y), means, self.sizes, strict=True
        ):
            variance += self.variance(values - mean, weights) / size
        return float(means[0] - means[1]), float(variance**0.5)

    def variance(self, centred: np.ndarray, weights: np.ndarray) -> float:
        """The variance of the mean of `centred` under p or q, times that sample's size."""
        if self.groups is None:
            return np.average(centred**2, weights=weights**2 * self.observation_share)
        totals, mass = (np.bincount(self.groups, part) for part in (weights * centred, weights))
        # Centring takes its share of each group's total, and more so the fewer they are.
        return np.sum(totals**2 / np.maximum(1 - mass, 0.01) ** 2) / np.sum(weights**2)


def _joined(of_x: np.ndarray | None, of_y: np.ndarray | None) -> np.ndarray | None:
    return None if of_x is None or of_y is None else np.append(of_x, of_y)
