"""Segments with a level or a trend in autoregressive noise, chosen by a penalised likelihood.

The noise starts afresh in each segment, so a column that wanders may jump at a change.
"""

import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from jaxbreg.tables.changes.cleaning import clipped, filled
from jaxbreg.tables.changes.memory import PRICE, TINY, past_means, unpredicted
from jaxbreg.tables.changes.search import (
    best_splits,
    blocks,
    eliminate,
    rows_since,
    search_cost,
    windows_of,
    without_weakest,
)

CHANGE_PRICE = 2.5  # nats, beyond those of the level of the test and of the search
SLOPE_PRICE, BEND_PRICE = 2.5, 10.0  # nats. A bend costs more than a change, so a kink stays one.
SLACK = 2.0  # nats by which a change may fall short, and still be scored
TERMS = 2, 6  # of a segment's polynomial at most: a line or a curve
DROPPED = 0.2  # the share of the changes that the next segmentation lacks
FREEDOMS = 6, 100  # of Student's t
RESOLUTION = 0.1  # of the variance of the steps. A closer fit than this earns little.
FLOOR = 1e-11  # of a variance, where a column's own is 1


class Lines(NamedTuple):
    """Prais and Winsten's regression on a line, for any segment of columns (n, d), from sums."""

    values: np.ndarray
    phi: np.ndarray
    variance: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, phi: np.ndarray, variance: np.ndarray) -> "Lines":
        shocks = values - phi * np.roll(values, 1, 0)
        terms = [shocks, np.arange(len(values))[:, None] * shocks, shocks**2]
        return cls(values, phi, variance + FLOOR, np.cumsum(terms, 1))

    def squares(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The sums of squares that a level leaves, and that a line leaves."""
        rest, first = 1 - self.phi, 1 - self.phi**2
        total, moment, squares = self.sums.take(end - 1, 1) - self.sums.take(start, 1)
        m, opening = (end - start - 1.0)[..., None], self.values.take(start, 0)
        # x is the filtered constant, u the filtered time, and y the filtered values.
        u_sum = m * (rest * (m + 1) / 2 + self.phi)
        xx, xu, xy = first + rest**2 * m, rest * u_sum, first * opening + rest * total
        uu = u_sum**2 / m + rest**2 * (m * (m * m - 1) / 12)
        uy = rest * (moment - start[..., None] * total) + self.phi * total
        level = squares + first * opening**2 - xy**2 / xx
        return np.array([level, level - (uy - xu * xy / xx) ** 2 / (uu - xu**2 / xx)])

    def gains(self, start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Each column's log likelihood ratio for a change, net of its slopes and its jump."""
        parts = self.squares(start, split), self.squares(split, end), self.squares(start, end)
        local = (parts[0][1] + parts[1][1]) / np.maximum(end - start - 4, 1)[..., None]
        scale = 2 * np.maximum(self.variance, local)  # A lively stretch is not cut up.
        price = (SLOPE_PRICE + np.log(len(self.phi))) * scale
        before, after, whole = (np.minimum(level, line + price) for level, line in parts)
        return (whole - before - after) / scale - self.jump_costs(start, split, end)

    def jump_costs(self, start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        """A fresh start hides one innovation. It pays for that, or for choosing its row."""
        steps = self.values.take(split, 0) - self.values.take(split - 1, 0)
        return np.minimum(
            self.phi**4 * steps**2 / (2 * self.variance), np.log(end - start)[..., None]
        )


def trend_changes(
    columns: np.ndarray, shortest: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the best segments of columns (d, n), and the innovations that they leave.

    Changes are eliminated until none is left. The noise is refitted whenever all look needed.
    """
    (d, n), present = columns.shape, ~np.isnan(columns)
    values = np.array([filled(column) for column in columns]).T.copy()
    values = (values - values.mean(0)) / (scale := values.std(0) + TINY)
    steps = np.array([clipped(own) for own in np.diff(values.T)])
    lines, weights = Lines.of(values, np.zeros(d), steps.var(1) / 2), _weights(steps)
    price, choice = threshold + CHANGE_PRICE, np.log(d)

    def gain(start: np.ndarray, split: np.ndarray, end: np.ndarray) -> np.ndarray:
        gains = lines.gains(start, split, end)
        # A column takes part if it pays for being chosen. The rest only break ties.
        return np.maximum(gains - choice, gains / 100) @ weights - search_cost(n, start, split, end)

    def scored(ends: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The penalised cost, the ends and the innovations. The search goes on with this noise."""
        nonlocal lines
        noise = zip(present, RESOLUTION * steps.var(1), lines.phi, lines.variance, strict=True)
        fits = (
            min((_fit(column, ends, terms, choice, *own) for terms in TERMS), key=itemgetter(0))
            for column, own in zip(values.T, noise, strict=True)
        )
        costs, phi, variance, shocks = map(np.array, zip(*fits, strict=True))
        lines = Lines.of(values, phi, variance)
        costs += lines.jump_costs(*windows_of(ends)).sum(0)
        # As in Benjamini and Hochberg's test, the k-th change has k times the level.
        prices = price + np.log(n / np.diff(ends) / np.arange(len(ends) - 1).clip(1))
        return costs @ weights + prices.sum(), ends, shocks

    move = partial(best_splits, gain, shortest)
    best = scored(ends := eliminate(blocks(n, shortest), move, price - SLACK))
    while len(ends) > 2:
        evidence = gain(*windows_of(ends))
        # Those that the new noise explains go, or else the weakest, so that the loop ends.
        least = np.quantile(evidence, DROPPED) if evidence.min() > price - SLACK else price - SLACK
        ends = eliminate(without_weakest(ends, evidence, least), move, price - SLACK)
        best = min(best, scored(ends), key=itemgetter(0))
    return best[1], best[2] * scale[:, None]


def _weights(steps: np.ndarray) -> np.ndarray:
    """Columns that move together share one vote."""
    units = steps / (np.linalg.norm(steps, axis=1, keepdims=True) + TINY)
    return 1 / np.maximum((units @ units.T) ** 2 - 2 / steps.shape[1], 0).sum(1).clip(1)


def _fit(
    values: np.ndarray,
    ends: np.ndarray,
    terms: int,
    choice: float,
    present: np.ndarray,
    floor: float,
    phi: float,
    variance: float,
) -> tuple[float, float, float, np.ndarray]:
    """One column's cost, AR(1) slope, variance and innovations, by Cochrane and Orcutt's rounds."""
    n, lengths, eye = len(values), np.diff(ends), np.eye(terms + 1)
    since = rows_since(ends)
    powers = np.vander(2 * since / np.repeat(lengths, lengths) - 1, terms, True).T
    prices = np.cumsum([0, SLOPE_PRICE + choice, BEND_PRICE + choice, *[PRICE] * terms])[:terms]

    def filtered(rows: np.ndarray) -> np.ndarray:
        return np.where(since, rows - phi * np.roll(rows, 1, -1), (1 - phi**2) ** 0.5 * rows)

    for _ in range(2):
        white = filtered(np.vstack([powers, values]))
        grams = np.array([np.add.reduceat(own * white, ends[:-1], 1) for own in white]).T
        # The last row of a Cholesky factor holds what each further power explains, then the rest.
        factors = np.linalg.cholesky(grams * (1 + 1e-10 * eye) + FLOOR * eye)
        parts, rest = factors[:, -1, :-1], factors[:, -1, -1:]
        local = np.maximum(variance, rest**2 / (lengths[:, None] - terms).clip(1))
        degrees = (prices - (parts**2).cumsum(1) / (2 * local)).argmin(1)
        parts = parts * (np.arange(terms) <= degrees[:, None])
        slopes = np.linalg.solve(factors[:, :-1, :-1].mT, parts[..., None])[..., 0]
        residuals = values - (np.repeat(slopes.T, lengths, 1) * powers).sum(0)
        before = np.roll(residuals, 1) * (since > 0)
        phi = before @ residuals / (before @ before + TINY)
        # Each fitted coefficient biases the slope down by about this much.
        phi = np.clip(phi + (degrees + 1).sum() * (1 + phi) / n, 0, 1 - 1 / n)
        variance = np.mean(filtered(residuals)[present] ** 2) + FLOOR
    # The last row is in the model already, so only the rest of a longer mean can add to it.
    longer = past_means(residuals, since)[1:]
    longer -= np.outer(longer @ before / (before @ before + TINY), before)
    shocks, paid = unpredicted(filtered(residuals), longer, PRICE + choice)
    cost = _student_cost(shocks[present] ** 2 + floor + FLOOR) + paid + prices[degrees].sum()
    return cost, phi, variance, shocks


def _student_cost(squares: np.ndarray) -> float:
    """The negative log likelihood under the better t law, so that one large shock is no change."""
    costs = []
    for nu in FREEDOMS:
        scale = np.sqrt(squares).mean() ** 2
        for _ in range(4):
            scale *= np.mean((nu + 1) * squares / (nu * scale + squares)) ** (1 + 2 / nu)
        constant = math.lgamma(nu / 2) - math.lgamma((nu + 1) / 2) + np.log(nu * scale) / 2
        costs.append(np.sum(constant + (nu + 1) / 2 * np.log1p(squares / (nu * scale))))
    return min(costs)
