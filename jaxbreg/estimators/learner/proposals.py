"""Cheap statistics of a fit's residuals, which say which terms to try and what they may gain."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from jaxbreg.data.ranks import middle_ranks
from jaxbreg.estimators.learner import candidates
from jaxbreg.estimators.learner.axes import Axis, best_intervals, edge_cost, intervals
from jaxbreg.estimators.learner.candidates import Candidate
from jaxbreg.estimators.learner.interactions import (
    PAIR_BINS,
    find_direction,
    pair_gains,
    triple_gains,
)
from jaxbreg.estimators.learner.posterior import Posterior
from jaxbreg.estimators.learner.rows import TiledPool, single, sums_by_cell
from jaxbreg.estimators.learner.view import CLIPPED, FADED, RANKED

CENTRES = 64  # Kernels of several axes sit on this many rows.
MOST_MONOMIALS = 231  # These are all the products of 21 columns, which fit the widest basis.
MOST_CHOSEN = 64  # A sparse polynomial has at most this many monomials.
#: A screen sums its features' separate gains, which together can be this many times as large.
OPTIMISM = 1.5
RANK_COST = 2  # A polynomial is likelier in the values than in the ranks, by this many nats.
#: The screens of a pair and a triple must exceed its cost by so many nats, which noise seldom does.
PAIR_NOISE, TRIPLE_NOISE = 10, 4
MOST_AXES = 136  # The time for triples grows as the cube of their number.


class Proposer:
    def __init__(self, rows: TiledPool, rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        self.axes = list(rows.columns)  # `simple` puts the most promising first.
        weights = rows.pool.mixture
        count = min(CENTRES, len(weights))
        self.centres = rng.choice(len(weights), count, replace=False, p=weights / weights.sum())
        fading = rows.joined(np.asarray(view.lifted)[FADED, 0] for view in rows.views)
        self.systems = [CLIPPED, RANKED, FADED] if fading.min() < 1 else [CLIPPED, RANKED]
        self.tied = {axis: axis.common for axis in rows.columns if len(axis.knots) > 2}

    def simple(self, fit: Posterior) -> Iterator[Candidate]:
        """Lines, squares, and functions of one axis."""
        left, right = self._factors
        for system in self.systems:
            yield from self._polynomials(fit, system, left == 0)
        yield from self._in_best_system(fit, left == right)

        slots, longest = [axis.slot for axis in self.axes], max(len(a.rows) for a in self.axes)
        gains, _ = best_intervals(*fit.cell_sums[:, slots, :longest])
        net = {
            axis: gain / self.rows.dependence[axis.slot] - axis.cost - 2 * edge_cost(axis)
            for axis, gain in zip(self.axes, gains, strict=True)
        }
        self.axes.sort(key=net.__getitem__, reverse=True)
        yield from self._of_axis(self.axes[0], fit.cell_sums[:, self.axes[0].slot])

        def chi_square(axis: Axis) -> float:
            """Half of the χ² of its common values, less what noise gives."""
            excess, variance = fit.cell_sums[:, axis.slot, 2 * self.tied[axis] + 1]
            variance = variance * self.rows.dependence[axis.slot]
            return (excess**2 / (variance + 1) - 1).sum() / 2 - len(excess) ** 0.5 - 2

        # Many categories that each differ a little make no interval stand out.
        if self.tied and chi_square(axis := max(self.tied, key=chi_square)) > 0:
            yield candidates.point_masses(axis)

    def joint(self, fit: Posterior) -> Iterator[Candidate]:
        """Functions of several columns. A new mix of them replaces any that the fit lacks."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        yield from self._in_best_system(fit, self._factors[0] > 0)
        yield from self._surfaces(rows.columns, 0)

        axes = self.axes[:MOST_AXES]
        smooth, rough = pair_gains(fit, axes)
        for pair, cost in _standing_out(smooth, axes, PAIR_NOISE):
            yield from self._surfaces(pair, cost)
        for pair, cost in _standing_out(rough, axes, PAIR_NOISE):
            yield candidates.table(pair, [axis.bins(PAIR_BINS) for axis in pair], cost + 2)
        for triple, cost in _standing_out(triple_gains(fit, axes), axes, TRIPLE_NOISE):
            halves = [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in triple]
            yield candidates.table(triple, halves, cost + 1)

        direction, height = find_direction(fit, self.rng)
        cost = 1.5 * d + 1  # The direction is d fitted numbers.
        stands_out = height > cost * fit.product_sums[CLIPPED, 1, 0, 0]
        if stands_out and (axis := rows.add_mix(rows.bulk.whitening @ direction, cost, fit.axes)):
            slopes, curvatures = sums_by_cell(rows.cells[axis.slot], fit.residuals[1:])
            yield from self._of_axis(axis, np.array([-slopes, curvatures]))

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The two factors of each monomial, where 0 is the constant."""
        left, right = np.triu_indices(len(self.rows.columns) + 1)
        return left[1:], right[1:]

    def _in_best_system(self, fit: Posterior, family: np.ndarray) -> list[Candidate]:
        """Quadratics are costly to try, so only the most promising system has any."""
        options = (list(self._polynomials(fit, system, family)) for system in self.systems)
        return max(options, key=lambda some: max((c.predicted for c in some), default=-np.inf))

    def _polynomials(self, fit: Posterior, system: int, family: np.ndarray) -> Iterator[Candidate]:
        """The whole of a family of monomials if it stands out from noise, and its few best."""
        left, right = (factors[family] for factors in self._factors)
        slopes, means, squares = fit.product_sums[system][:, left, right]
        spreads = np.maximum(squares - means**2 / (fit.product_sums[system, 1, 0, 0] + 1e-9), 0)
        dependence = np.maximum(self.rows.dependence[left], self.rows.dependence[right])
        gains, size, is_linear = slopes**2 / (2 * spreads + 2) / dependence, len(left), not left[0]

        def proposal(chosen: np.ndarray, cost: float) -> Candidate:
            cost += RANK_COST if system == RANKED else 0
            basis = left[chosen], right[chosen], self.rows.columns
            gain = OPTIMISM * gains[chosen].sum() - len(chosen) - cost
            return candidates.polynomial(system, *basis, cost)._replace(predicted=gain)

        # Noise gains half a nat a feature, with a standard deviation of 0.7.
        if gains.sum() > size / 2 + 1.5 * size**0.5 and (is_linear or size <= MOST_MONOMIALS):
            yield proposal(np.arange(size), 0 if is_linear else 1)
        # A subset costs the logarithm of the number like it, and half a nat for each member.
        order = np.argsort(-gains)[:MOST_CHOSEN]
        counts = np.arange(1, len(order) + 1)
        costs = np.cumsum(np.log((size + 1 - counts) / counts) + 0.5) - 0.5 * is_linear
        net = np.cumsum(gains[order] - 2) - costs
        if net.max() > 0 or is_linear:
            yield proposal(np.sort(order[: net.argmax() + 1]), costs[net.argmax()])

    def _of_axis(self, axis: Axis, cells: np.ndarray) -> Iterator[Candidate]:
        """Steps, and the two most promising widths of curve, from one axis's `cell_sums`."""
        (interval_gain,), _ = best_intervals(*cells[:, None])
        observed = sums_by_cell(self.rows.cells[axis.slot], self.rows.pool.counts)
        ranges, cost = intervals(axis, cells, observed)
        steps = candidates.steps(axis, axis.edges[ranges], cost)
        yield steps._replace(predicted=(1 + len(ranges) / 2) * interval_gain - cost)

        # A curve of k kernels can follow about k − 1 cosines in the ranks.
        curves = candidates.curves(len(self.rows.dependence), axis)
        count = max(min(curves[-1].size, len(axis.knots) - 1), 1)
        angles = np.outer(np.arange(1, count + 1), np.pi * middle_ranks(axis.rows))
        waves, (excess, variance) = np.cos(single(angles)), cells[:, : len(axis.rows)]
        gains = np.cumsum((waves @ excess) ** 2 / (waves**2 @ variance + 1)) / 2
        sizes = np.minimum([curve.size - 1 for curve in curves], count)
        predicted = OPTIMISM * (np.maximum(gains[sizes - 1], interval_gain) - sizes) - axis.cost
        for best in np.argsort(-predicted, kind="stable")[:2]:
            yield curves[best]._replace(predicted=predicted[best])

    def _surfaces(self, axes: list[Axis], cost: float) -> list[Candidate]:
        """Kernels of several axes, whose gain no screen predicts."""
        places = self.rows.joined(view.places for view in self.rows.views)[:, self.centres]
        return candidates.surfaces(places, axes, cost)


def _standing_out(
    gains: np.ndarray, axes: list[Axis], noise: float
) -> Iterator[tuple[list[Axis], float]]:
    """The pair or triple of axes with the largest gain and its cost, if it gains beyond noise."""
    best = [axes[i] for i in np.unravel_index(gains.argmax(), gains.shape)]
    # The axes have this prior probability in any order.
    cost = sum(axis.cost for axis in best) - math.log(math.factorial(len(best)))
    if gains.max() > cost + noise:
        yield best, cost
