"""Cheap statistics of a fit's residuals, which say which terms to try and what they may gain."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.tiles import Tiles
from jaxbreg.estimators.learner import candidates, scan
from jaxbreg.estimators.learner.axes import CELLS, Axis
from jaxbreg.estimators.learner.candidates import Candidate
from jaxbreg.estimators.learner.directions import find_directions
from jaxbreg.estimators.learner.interactions import PAIR_BINS, interactions
from jaxbreg.estimators.learner.rows import TiledPool
from jaxbreg.estimators.learner.sums import Residuals, histograms, over_tiles
from jaxbreg.estimators.learner.view import CLIPPED, FADED, RANKED, View

CENTRES, MOST_MONOMIALS = 64, 231

#: A candidate and its hope: the most that it is likely to gain. That only orders the trials.
Proposal = tuple[Candidate, float]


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
        self.axes = list(rows.axes)  # the most promising first
        weights = rows.pool.mixture
        count = min(CENTRES, len(weights))
        self.centres = rows.positions[
            :, rng.choice(len(weights), count, False, weights / weights.sum())
        ]
        is_far = bool(rows.joined(np.asarray(rows.view.lifted)[:, FADED, 0]).min() < 1)
        self.systems = [CLIPPED, RANKED] + [FADED] * is_far
        self.products: list[Proposal] = []  # found by `simple`, and kept for `joint`
        self.tied = {axis: axis.common for axis in rows.columns if len(axis.knots) > 2}

    def simple(self, screen: Screen) -> Iterator[Proposal]:
        """Lines, squares, and functions of one axis."""
        families = [list(self._polynomials(system, screen)) for system in self.systems]
        linear, *quadratic = zip(*families, strict=True)
        # On more than a tile of rows trials are costly, so only the most hopeful system has any.
        kept = None if len(self.rows.pool.points) <= 2048 else 1
        squares, products = (sorted(own, key=_most_hope)[::-1][:kept] for own in quadratic)
        self.products = list(itertools.chain(*products))
        yield from itertools.chain(*linear, *squares)

        cells = screen.cells
        slots, longest = [axis.slot for axis in self.axes], max(len(a.rows) for a in self.axes)
        gains = scan.best_intervals(*cells[:, slots, :longest])[0] / self.rows.dependence[slots]
        net = {
            axis: gain - axis.cost - 2 * scan.edge_cost(axis)
            for axis, gain in zip(self.axes, gains, strict=True)
        }
        self.axes.sort(key=lambda axis: -net[axis])
        for place, axis in enumerate(self.axes[:2]):
            if net[axis] > -3:
                yield _steps(axis, cells[:, axis.slot], self.rows.observed(axis))
            if net[axis] > -3 or not place:
                yield from _curves(axis, cells[:, axis.slot], cells.shape[1])[: 2 - place]

        def chi_square(axis: Axis) -> float:
            excess, variance = cells[:, axis.slot, 2 * self.tied[axis] + 1]
            variance = variance * self.rows.dependence[axis.slot]
            return (excess**2 / (variance + 1) - 1).sum() / 2 - len(excess) ** 0.5 - 2

        # Many categories that each differ a little make no interval stand out.
        if self.tied and (gain := chi_square(axis := max(self.tied, key=chi_square))) > 0:
            yield candidates.point_masses(axis), 2 * gain + 10

    def joint(self, screen: Screen, used: list[Axis]) -> Iterator[Proposal]:
        """Functions of several columns, which cost more to find. `used` are the fit's axes."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        yield from self.products
        yield from self._surfaces(rows.columns, 0, np.inf)
        if 1 < len(used) < d:
            yield from self._surfaces(used, 1, np.inf)[-2:]
        *pairs, triple = interactions(rows, self.axes, screen.residuals)
        for is_rough, (pair, gain) in enumerate(pairs):
            if gain > 10 + (cost := sum(axis.cost for axis in pair) - np.log(2)):
                hope, bins = 3 * gain - cost, [axis.bins(PAIR_BINS) for axis in pair]
                if is_rough:
                    yield candidates.table(pair, bins, cost + 2), hope
                else:
                    yield from self._surfaces(pair, cost, hope)
        if d > 2:
            three, gain = triple
            if gain > 4 + (cost := sum(axis.cost for axis in three) - np.log(6)):
                hope = 3 * -(-len(rows.pool.points) // 2048) * gain
                halves = [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in three]
                yield candidates.table(three, halves, cost + 1), hope
                yield from self._surfaces(three, cost, hope)[:2]

    def along_directions(self, screen: Screen, kept: list[Axis]) -> Iterator[Proposal]:
        """Functions of new mixes of the columns, which may replace any mixes not `kept`."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        directions, height = find_directions(
            rows, screen.residuals.slope, screen.products[FADED, 0], self.rng
        )
        gain, cost = (
            height / (screen.products[CLIPPED, 1, 0, 0] + 1e-9),
            1.5 * d + 1,
        )  # for its d fitted numbers
        mixes = [rows.bulk.whitening @ direction for direction in directions]
        if gain > cost and (axes := rows.add_mixes(mixes, cost, kept + self.axes)):
            cells = rows.cell_sums(axes[0], *screen.residuals[1:]) * [[-1], [1]]
            yield _steps(axes[0], cells, rows.observed(axes[0]))
            yield from _curves(axes[0], cells, screen.cells.shape[1])[:2]
            if d > 2:
                yield from self._surfaces(axes, 2 * cost, 6 * gain - 2 * cost)[:2]

    def _surfaces(self, axes: list[Axis], cost: float, hope: float) -> list[Proposal]:
        places = np.asarray(self.rows.view.places)[self.centres[0], :, self.centres[1]].T
        return [(surface, hope) for surface in candidates.surfaces(places, axes, cost)]

    def _polynomials(self, system: int, screen: Screen) -> Iterator[list[Proposal]]:
        """Among linear terms, squares and all products: the whole family, and the few best."""
        columns, (slopes, means, squares) = self.rows.columns, screen.products[system]
        spread = np.maximum(squares - means**2 / (means[0, 0] + 1e-9), 0)
        left, right = (part[1:] for part in np.triu_indices(len(columns) + 1))
        gains = (slopes**2 / (2 * spread + 2))[left, right]
        gains /= np.maximum(self.rows.dependence[left], self.rows.dependence[right])

        def proposal(chosen: np.ndarray, cost: float) -> Proposal:
            chosen, cost = np.sort(chosen), cost + 2 * (system == RANKED)
            found = candidates.polynomial(system, left[chosen], right[chosen], columns, cost)
            # Ranks are not whitened, so the gains of their products overlap more.
            optimism = 1.3 if system == RANKED and left[chosen].any() else 1.5
            return found, optimism * gains[chosen].sum() - len(chosen) - cost

        for family in map(np.flatnonzero, (left == 0, left == right, left > 0)):
            size, linear = len(family), left[family[0]] == 0
            stands_out = gains[family].sum() > size / 2 + 1.5 * size**0.5  # noise gains size / 2
            is_whole = stands_out and (linear or size <= MOST_MONOMIALS)
            found = [proposal(family, 0 if linear else 1)] if is_whole else []
            order = family[np.argsort(-gains[family])][:64]
            counts = np.arange(1, len(order) + 1)
            costs = np.cumsum(np.log((size + 1 - counts) / counts) + 0.5) - 0.5 * linear
            best = (predicted := np.cumsum(gains[order] - 2) - costs).argmax()
            if predicted[best] > 0 or linear:
                found.append(proposal(order[: best + 1], costs[best]))
            yield found


def _most_hope(proposals: list[Proposal]) -> float:
    return max((hope for _, hope in proposals), default=-np.inf)


def _steps(axis: Axis, cells: np.ndarray, observed: np.ndarray) -> Proposal:
    (gain,), _ = scan.best_intervals(*cells[:, None])
    ranges, cost = scan.intervals(axis, cells, observed)
    return candidates.steps(axis, axis.edges[ranges], cost), (1 + len(ranges) / 2) * gain - cost


def _curves(axis: Axis, cells: np.ndarray, slots: int) -> list[Proposal]:
    """The most hopeful first, by the cosines in the ranks that each can follow."""
    curves = candidates.curves(slots, axis)
    (of_interval,), _ = scan.best_intervals(*cells[:, None])
    excess, variance = cells[:, : len(axis.rows)]
    ranks = (axis.rows.cumsum() - axis.rows / 2) / axis.rows.sum()
    count = max(min(curves[-1].size, len(axis.knots) - 1), 1)
    waves = np.cos(np.outer(np.arange(1, count + 1), np.pi * ranks).astype(np.float32))
    gains = np.cumsum((waves @ excess) ** 2 / (waves**2 @ variance + 1)) / 2
    sizes = np.minimum([curve.size - 1 for curve in curves], count)
    hopes = 1.3 * np.maximum(gains[sizes - 1], of_interval) - 1.2 * sizes - axis.cost
    return sorted(zip(curves, hopes, strict=True), key=lambda proposal: -proposal[1])
