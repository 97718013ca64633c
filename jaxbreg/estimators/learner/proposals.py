"""Cheap statistics of a fit's residuals, which say which terms to try and what they may gain."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.tiles import Tiles
from jaxbreg.data.ranks import middle_ranks
from jaxbreg.estimators.learner import candidates, scan
from jaxbreg.estimators.learner.axes import CELLS, Axis
from jaxbreg.estimators.learner.candidates import Candidate
from jaxbreg.estimators.learner.directions import find_direction
from jaxbreg.estimators.learner.interactions import PAIR_BINS, interactions
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.sums import Residuals, histograms, over_tiles
from jaxbreg.estimators.learner.view import CLIPPED, FADED, RANKED, View

CENTRES = 64  # Kernels of several axes sit on this many rows.
MOST_MONOMIALS = 231  # These are all the products of 21 columns, which fit the widest basis.
MOST_CHOSEN = 64  # A sparse polynomial has at most this many monomials.
#: A screen sums its features' separate gains, which together can be this many times as large.
OPTIMISM = 1.5
RANK_COST = 2  # A polynomial is likelier in the values than in the ranks, by this many nats.
#: The screens of a pair and a triple must exceed its cost by so many nats, which noise seldom does.
PAIR_NOISE, TRIPLE_NOISE = 10, 4


class Proposal(NamedTuple):
    """A candidate, and the most that it is likely to gain. That only orders the trials."""

    candidate: Candidate
    gain: float


class Screen(NamedTuple):
    """A fit's residuals, and their sums.

    Attributes:
        cells: (2, axes, cells), the excess of x over what the fit expects, and its variance.
        products: (systems, 3, C, C). For each product of two coordinates, its sum with the slopes,
            and its sum and that of its square with the curvatures.
    """

    residuals: Residuals
    cells: np.ndarray
    products: np.ndarray

    @classmethod
    def of(cls, rows: TiledPool, residuals: Residuals) -> Self:
        return cls(residuals, *jax.device_get(_screen(rows.tiles, rows.view, residuals)))


@partial(jit, serial=True)
def _screen(tiles: Tiles, view: View, residuals: Residuals) -> tuple[Array, Array]:
    def sums(view: View, residuals: Residuals) -> tuple[tuple[Array, Array], None]:
        _, slope, curvature = residuals

        def products(z: Array) -> Array:
            parts = (z, slope), (z, curvature), (z**2, curvature)
            return jnp.stack([gram(rows, rows, weights) for rows, weights in parts])

        cells = histograms(view.cells, CELLS, -slope, curvature)
        return (cells, jax.lax.map(products, view.lifted)), None

    return over_tiles(sums, tiles, view, residuals)[0]


class Proposer:
    def __init__(self, rows: TiledPool, rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        self.axes = list(rows.columns)  # `simple` puts the most promising first.
        weights = rows.pool.mixture
        centres = rng.choice(
            len(weights), min(CENTRES, len(weights)), False, weights / weights.sum()
        )
        self.centres = rows.positions[:, centres]
        has_far_rows = rows.joined(np.asarray(rows.view.lifted)[:, FADED, 0]).min() < 1
        self.systems = [CLIPPED, RANKED, FADED] if has_far_rows else [CLIPPED, RANKED]
        self.tied = {axis: axis.common for axis in rows.columns if len(axis.knots) > 2}

    def simple(self, screen: Screen) -> Iterator[Proposal]:
        """Lines, squares, and functions of one axis."""
        left, right = self._factors
        for system in self.systems:
            yield from self._polynomials(screen, system, left == 0)
        yield from self._in_best_system(screen, left == right)

        slots, longest = [axis.slot for axis in self.axes], max(len(a.rows) for a in self.axes)
        gains, _ = scan.best_intervals(*screen.cells[:, slots, :longest])
        net = {
            axis: gain / self.rows.dependence[axis.slot] - axis.cost - 2 * scan.edge_cost(axis)
            for axis, gain in zip(self.axes, gains, strict=True)
        }
        self.axes.sort(key=net.__getitem__, reverse=True)
        yield from self._of_axis(self.axes[0], screen.cells[:, self.axes[0].slot])

        def chi_square(axis: Axis) -> float:
            """Half of the χ² of its common values, less what noise gives."""
            excess, variance = screen.cells[:, axis.slot, 2 * self.tied[axis] + 1]
            variance = variance * self.rows.dependence[axis.slot]
            return (excess**2 / (variance + 1) - 1).sum() / 2 - len(excess) ** 0.5 - 2

        # Many categories that each differ a little make no interval stand out.
        if self.tied and chi_square(axis := max(self.tied, key=chi_square)) > 0:
            yield Proposal(candidates.point_masses(axis), np.inf)

    def joint(self, screen: Screen, used: list[Axis]) -> Iterator[Proposal]:
        """Functions of several columns. A new mix of them replaces any that is not `used`."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        yield from self._in_best_system(screen, self._factors[0] > 0)
        yield from self._surfaces(rows.columns, 0)

        smooth, rough, triple = interactions(rows, self.axes, screen.residuals)
        if smooth.gain > smooth.cost + PAIR_NOISE:
            yield from self._surfaces(smooth.axes, smooth.cost)
        if rough.gain > rough.cost + PAIR_NOISE:
            bins = [axis.bins(PAIR_BINS) for axis in rough.axes]
            yield Proposal(candidates.table(rough.axes, bins, rough.cost + 2), np.inf)
        if triple.gain > triple.cost + TRIPLE_NOISE:
            halves = [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in triple.axes]
            yield Proposal(candidates.table(triple.axes, halves, triple.cost + 1), np.inf)

        slopes, moments = screen.residuals.slope, screen.products[FADED, 0]
        direction, height = find_direction(rows, slopes, moments, self.rng)
        cost = 1.5 * d + 1  # The direction is d fitted numbers.
        stands_out = height > cost * screen.products[CLIPPED, 1, 0, 0]
        if stands_out and (axis := rows.add_mix(rows.bulk.whitening @ direction, cost, used)):
            slopes, curvatures = rows.cell_sums(axis, *screen.residuals[1:])
            yield from self._of_axis(axis, np.array([-slopes, curvatures]))

    @cached_property
    def _factors(self) -> tuple[np.ndarray, np.ndarray]:
        """The two factors of each monomial, where 0 is the constant."""
        left, right = np.triu_indices(len(self.rows.columns) + 1)
        return left[1:], right[1:]

    def _in_best_system(self, screen: Screen, family: np.ndarray) -> list[Proposal]:
        """Quadratics are costly to try, so only the most promising system has any."""
        options = (list(self._polynomials(screen, system, family)) for system in self.systems)
        return max(options, key=lambda proposals: max((p.gain for p in proposals), default=-np.inf))

    def _polynomials(self, screen: Screen, system: int, family: np.ndarray) -> Iterator[Proposal]:
        """The whole of a family of monomials if it stands out from noise, and its few best."""
        left, right = (factors[family] for factors in self._factors)
        slopes, means, squares = screen.products[system][:, left, right]
        spreads = np.maximum(squares - means**2 / (screen.products[system, 1, 0, 0] + 1e-9), 0)
        dependence = np.maximum(self.rows.dependence[left], self.rows.dependence[right])
        gains, size, is_linear = slopes**2 / (2 * spreads + 2) / dependence, len(left), not left[0]

        def proposal(chosen: np.ndarray, cost: float) -> Proposal:
            cost += RANK_COST if system == RANKED else 0
            basis = left[chosen], right[chosen], self.rows.columns
            gain = OPTIMISM * gains[chosen].sum() - len(chosen) - cost
            return Proposal(candidates.polynomial(system, *basis, cost), gain)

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

    def _of_axis(self, axis: Axis, cells: np.ndarray) -> Iterator[Proposal]:
        """Steps, and the two most promising widths of curve, from one axis's `Screen.cells`."""
        (interval_gain,), _ = scan.best_intervals(*cells[:, None])
        ranges, cost = scan.intervals(axis, cells, self.rows.observed(axis))
        steps = candidates.steps(axis, axis.edges[ranges], cost)
        yield Proposal(steps, (1 + len(ranges) / 2) * interval_gain - cost)

        # A curve of k kernels can follow about k − 1 cosines in the ranks.
        curves = candidates.curves(len(self.rows.dependence), axis)
        count = max(min(curves[-1].size, len(axis.knots) - 1), 1)
        angles = np.outer(np.arange(1, count + 1), np.pi * middle_ranks(axis.rows))
        waves, (excess, variance) = np.cos(single(angles)), cells[:, : len(axis.rows)]
        gains = np.cumsum((waves @ excess) ** 2 / (waves**2 @ variance + 1)) / 2
        sizes = np.minimum([curve.size - 1 for curve in curves], count)
        predicted = OPTIMISM * (np.maximum(gains[sizes - 1], interval_gain) - sizes) - axis.cost
        for best in np.argsort(-predicted, kind="stable")[:2]:
            yield Proposal(curves[best], predicted[best])

    def _surfaces(self, axes: list[Axis], cost: float) -> Iterator[Proposal]:
        """Kernels of several axes, whose gain no screen predicts."""
        samples, positions = self.centres
        places = np.asarray(self.rows.view.places)[samples, :, positions].T
        return (Proposal(surface, np.inf) for surface in candidates.surfaces(places, axes, cost))
