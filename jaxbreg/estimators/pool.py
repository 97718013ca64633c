"""Two samples as one set of rows."""

from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.data import Data

#: The most rows of each sample that a model is fitted to. The others only evaluate it.
FITTED_ROWS = 20_000


class Pool(NamedTuple):
    """Rows of both samples. Each has a weight under p or under q, and 0 under the other."""

    points: np.ndarray
    p: np.ndarray
    q: np.ndarray
    observation_share: np.ndarray
    sizes: tuple[float, float]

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
    def samples(self) -> list[Data]:
        return [
            Data(self.points[weights > 0], weights[weights > 0], size)
            for weights, size in zip((self.p, self.q), self.sizes, strict=True)
        ]

    def thinned(
        self, rng: np.random.Generator, most: int = FITTED_ROWS
    ) -> tuple[np.ndarray, "Pool"]:
        """Up to `most` rows of each sample, ascending, and the pool that they make."""
        (of_x, x), (of_y, y) = (sample.thinned(most, rng) for sample in self.samples)
        return np.append(of_x, np.count_nonzero(self.p) + of_y), Pool.of(x, y)

    def take(self, rows: np.ndarray) -> "Pool":
        x, y = (
            Data(self.points, weights, size).take(rows[weights[rows] > 0])
            for weights, size in zip((self.p, self.q), self.sizes, strict=True)
        )
        return Pool.of(x, y)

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
        return np.average(centred**2, weights=weights**2 * self.observation_share)
