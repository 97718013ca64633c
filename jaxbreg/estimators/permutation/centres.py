"""Centres for kernels, by k-means on a few rows."""

from typing import NamedTuple

import numpy as np


class Clusters(NamedTuple):
    centres: np.ndarray  # The shape is (k, d).
    radii: np.ndarray  # Each is the root mean squared distance of a cluster's rows.

    @classmethod
    def around(cls, seeds: np.ndarray, points: np.ndarray, steps: int) -> "Clusters":
        """Lloyd's algorithm. A cluster that loses all its rows is dropped."""
        centres = seeds
        for _ in range(steps):
            closeness = np.einsum("kd,dn->kn", centres, points.T.copy())
            closeness -= np.square(centres).sum(1)[:, None] / 2
            _, nearest, counts = np.unique(closeness.argmax(0), False, True, True)
            centres = np.array([np.bincount(nearest, column) / counts for column in points.T]).T
        squares = np.square(points - centres[nearest]).sum(1)
        return cls(centres, np.sqrt(np.bincount(nearest, squares) / counts))

    @property
    def spacing(self) -> float:
        """The median distance from a centre to the nearest other."""
        squares = np.array([np.square(self.centres - centre).sum(1) for centre in self.centres])
        np.fill_diagonal(squares, np.inf)
        return float(np.median(np.sqrt(squares.min(1))))


def spread_seeds(points: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct rows, as k-means++ draws them. The first few of them are well spread too."""
    columns, squares, seeds = points.T.astype(np.float32, "C"), np.full(len(points), np.inf), [0]
    while len(seeds) < most:
        squares = np.minimum(np.square(columns - columns[:, seeds[-1], None]).sum(0), squares)
        if not (totals := squares.cumsum())[-1]:
            break
        seeds.append(int(np.searchsorted(totals, rng.random() * totals[-1], "right")))
    return points[seeds]
