"""The intervals of an axis on which the residuals stand out most."""

from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.additive.terms import Steps, is_common
from jaxbreg.estimators.additive.views import Axis

MOST_STEPS = 8
PER_STEP = 1.5  # nats; smooth differences are the commoner kind


class Residuals(NamedTuple):
    """How much of each row is from x and from y, as observed and as a fit expects."""

    observed: np.ndarray  # (2, n)
    expected: np.ndarray  # (2, n)
    variance: np.ndarray  # (n,)

    @property
    def excess(self) -> np.ndarray:
        return self.observed[0] - self.expected[0]


class Scan:
    def __init__(self, axis: Axis, value: np.ndarray) -> None:
        distinct, self.cells = np.unique(value, return_inverse=True)
        self.axis, self.common = axis, is_common(np.bincount(self.cells + 1))
        # Edge i lies below the i-th distinct value.
        self.edges = np.concatenate([[-np.inf], (distinct[1:] + distinct[:-1]) / 2, [np.inf]])
        self.coarse = np.union1d([0, len(distinct)], np.searchsorted(distinct, axis.knots))
        self.edge_charge = 0.75 * np.log(len(self.coarse))

    def predicted_gain(self, residuals: Residuals) -> float:
        """What the best interval would gain, less its charge, roughly."""
        gain, _ = self._coarse_best(self._by_cell(residuals.excess, residuals.variance))
        return gain - self.axis.charge - 2 * self.edge_charge

    def predicted_gain_of_ties(self, residuals: Residuals) -> float:
        """How far the common values' chi-square exceeds chance, in nats, roughly."""
        if not self.common.any():
            return 0
        excess, variance = self._by_cell(residuals.excess, residuals.variance)[:, self.common]
        return ((excess**2 / (variance + 1)).sum() - len(excess)) / 2 - len(excess) ** 0.5 - 2

    def steps(self, residuals: Residuals) -> Steps:
        """The best interval, and any others that gain more than their charge."""
        sums = self._by_cell(residuals.excess, residuals.variance, *residuals.expected)
        intervals: list[tuple[float, float]] = []
        charge = self.axis.charge
        while len(intervals) < MOST_STEPS:
            # Refit the constant on the rows that are left.
            sums += np.outer([-1, 0, 1, -1], sums[1] * sums[0].sum() / (sums[1].sum() + 1e-9))
            sums[2:] = np.maximum(sums[2:], 0)
            gain, end = self._coarse_best(sums)
            other = self._best_end(sums, end)
            low, high = sorted((other, self._best_end(sums, other)))
            last = len(self.edges) - 1
            if (low == 0 or high == last) and 2 * sums[1, low + 1 : high + 1].sum() > sums[1].sum():
                low, high = (high, last) if low == 0 else (0, low)  # the smaller side of one cut
            cost = PER_STEP + self.edge_charge * np.isfinite(self.edges[[low, high]]).sum()
            if intervals and gain < cost + 3:
                break
            intervals.append((self.edges[low], self.edges[high]))
            charge += cost
            sums[:, low + 1 : high + 1] = 0
        lows, highs = zip(*intervals, strict=True)
        return Steps(self.axis, lows, highs, charge)

    def _by_cell(self, *parts: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(self.cells + 1, part) for part in parts])

    def _coarse_best(self, sums: np.ndarray) -> tuple[float, int]:
        """One Newton step's gain on the best interval between coarse edges, and one of its ends."""
        excess, variance = sums[:2].cumsum(1)[:, self.coarse].astype(np.float32)
        inside = np.abs(variance[:, None] - variance)
        spread = inside - inside * inside / (variance[-1] + 1e-9)
        gains = np.square(excess[:, None] - excess) / (2 * spread + 2)
        return float(gains.max()), self.coarse[gains.argmax() // len(gains)]

    def _best_end(self, sums: np.ndarray, start: int) -> int:
        """By the binomial likelihood, which knows what one stray row costs in a pure interval."""
        below = sums[[0, 2, 3]].cumsum(1)
        inside = (below - below[:, start, None]) * np.sign(np.arange(below.shape[1]) - start)
        gains = -self.edge_charge * np.isfinite(self.edges)
        for excess, of_x, of_y in inside, below[:, -1:] - inside:
            for change, expected in (excess, np.abs(of_x) + 0.01), (-excess, np.abs(of_y) + 0.01):
                observed = np.maximum(expected + change, 1e-9)
                gains += observed * np.log(observed / expected)
        return int(gains.argmax())
