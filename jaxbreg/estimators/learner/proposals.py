"""Cheap statistics of a fit's residuals, which say which terms to try and what they may gain."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxbreg.estimators.learner import candidates, scan, sums
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.candidates import Candidate
from jaxbreg.estimators.learner.directions import SEARCHED_TILES, find_directions
from jaxbreg.estimators.learner.interactions import best_pairs, best_triple
from jaxbreg.estimators.learner.rows import (
    TiledPool,
    by_cell,
    counts_by_cell,
    each,
    total,
    total_variance,
)
from jaxbreg.estimators.learner.sums import PAIR_BINS, Residuals
from jaxbreg.estimators.learner.view import CLIPPED, FADED, RANKED

CENTRES, MOST_MONOMIALS = 64, 231

#: A candidate and its hope: the most that it is likely to gain. That only orders the trials.
Proposal = tuple[Candidate, float]


class Proposer:
    def __init__(self, rows: TiledPool, rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        self.axes = list(rows.axes)  # the most promising first
        weights = rows.pool.mixture[rows.order[: rows.length]]
        count = min(CENTRES, len(weights))
        self.centres = rng.choice(len(weights), count, False, weights / weights.sum())
        self.observed = counts_by_cell(rows.cells, rows.counts)
        is_far = any(np.asarray(view.lifted)[FADED, 0].min() < 1 for view in rows.views)
        self.systems = [CLIPPED, RANKED] + [FADED] * is_far
        self.products: list[Proposal] = []  # found by `simple`, and kept for `joint`
        self.tied = {axis: axis.common for axis in rows.columns if len(axis.knots) > 2}

    def simple(self, residuals: list[Residuals]) -> Iterator[Proposal]:
        """Lines, squares, and functions of one axis."""
        families = [list(self._polynomials(system, residuals)) for system in self.systems]
        linear, *quadratic = zip(*families, strict=True)
        # On more than a tile of rows trials are costly, so only the most hopeful system has any.
        kept = None if len(residuals) == 1 else 1
        squares, products = (sorted(own, key=_most_hope)[::-1][:kept] for own in quadratic)
        self.products = list(itertools.chain(*products))
        yield from itertools.chain(*linear, *squares)

        cells = by_cell(self.rows.cells, residuals)
        slots, longest = [axis.slot for axis in self.axes], max(len(a.rows) for a in self.axes)
        gains = scan.best_intervals(*cells[:, slots, :longest])[0] / self.rows.dependence[slots]
        net = {
            axis: gain - axis.charge - 2 * scan.edge_charge(axis)
            for axis, gain in zip(self.axes, gains, strict=True)
        }
        self.axes.sort(key=lambda axis: -net[axis])
        for place, axis in enumerate(self.axes[:2]):
            if net[axis] > -3:
                yield _steps(axis, cells, self.observed)
            if net[axis] > -3 or not place:
                yield from _curves(axis, cells)[: 2 - place]

        def chi_square(axis: Axis) -> float:
            excess, variance = cells[:, axis.slot, 2 * self.tied[axis] + 1]
            variance = variance * self.rows.dependence[axis.slot]
            return (excess**2 / (variance + 1) - 1).sum() / 2 - len(excess) ** 0.5 - 2

        # Many categories that each differ a little make no interval stand out.
        if self.tied and (gain := chi_square(axis := max(self.tied, key=chi_square))) > 0:
            yield candidates.point_masses(axis), 2 * gain + 10

    def joint(self, residuals: list[Residuals], used: list[Axis]) -> Iterator[Proposal]:
        """Functions of several columns, which cost more to find. `used` are the fit's axes."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        yield from self.products
        yield from self._surfaces(rows.columns, 0, np.inf)
        if 1 < len(used) < d:
            yield from self._surfaces(used, 1, np.inf)[-2:]
        for is_rough, (pair, gain) in enumerate(best_pairs(rows, self.axes, residuals)):
            if gain > 10 + (charge := sum(axis.charge for axis in pair) - np.log(2)):
                hope, bins = 3 * gain - charge, [axis.bins(PAIR_BINS) for axis in pair]
                if is_rough:
                    yield candidates.table(pair, bins, charge + 2), hope
                else:
                    yield from self._surfaces(pair, charge, hope)
        if d > 2:
            three, gain = best_triple(rows, self.axes, residuals[:SEARCHED_TILES])
            if gain > 4 + (charge := sum(axis.charge for axis in three) - np.log(6)):
                hope = 3 * len(rows.views) * gain
                halves = [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in three]
                yield candidates.table(three, halves, charge + 1), hope
                yield from self._surfaces(three, charge, hope)[:2]

    def along_directions(self, residuals: list[Residuals], kept: list[Axis]) -> Iterator[Proposal]:
        """Functions of new mixes of the columns, which may replace any mixes not `kept`."""
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        directions, height = find_directions(rows, residuals, self.rng)
        gain, charge = height / total_variance(residuals), 1.5 * d + 1  # for its d fitted numbers
        mixes = [rows.bulk.whitening @ direction for direction in directions]
        if gain > charge and (axes := rows.add_mixes(mixes, charge, kept + self.axes)):
            cells = by_cell(rows.cells, residuals)
            yield _steps(axes[0], cells, counts_by_cell(rows.cells, rows.counts))
            yield from _curves(axes[0], cells)[:2]
            if d > 2:
                yield from self._surfaces(axes, 2 * charge, 6 * gain - 2 * charge)[:2]

    def _surfaces(self, axes: list[Axis], charge: float, hope: float) -> list[Proposal]:
        places = np.asarray(self.rows.views[0].places)[:, self.centres]
        return [(surface, hope) for surface in candidates.surfaces(places, axes, charge)]

    def _polynomials(self, system: int, residuals: list[Residuals]) -> Iterator[list[Proposal]]:
        """Among linear terms, squares and all products: the whole family, and the few best."""
        columns, lifted = self.rows.columns, [view.lifted for view in self.rows.views]
        slopes, means, squares = total(each(sums.products, lifted, np.int32(system), residuals))
        spread = np.maximum(squares - means**2 / (means[0, 0] + 1e-9), 0)
        left, right = (part[1:] for part in np.triu_indices(len(columns) + 1))
        gains = (slopes**2 / (2 * spread + 2))[left, right]
        gains /= np.maximum(self.rows.dependence[left], self.rows.dependence[right])

        def proposal(chosen: np.ndarray, charge: float) -> Proposal:
            chosen, charge = np.sort(chosen), charge + 2 * (system == RANKED)
            found = candidates.polynomial(system, left[chosen], right[chosen], columns, charge)
            # Ranks are not whitened, so the gains of their products overlap more.
            optimism = 1.3 if system == RANKED and left[chosen].any() else 1.5
            return found, optimism * gains[chosen].sum() - len(chosen) - charge

        for family in map(np.flatnonzero, (left == 0, left == right, left > 0)):
            size, linear = len(family), left[family[0]] == 0
            stands_out = gains[family].sum() > size / 2 + 1.5 * size**0.5  # noise gains size / 2
            is_whole = stands_out and (linear or size <= MOST_MONOMIALS)
            found = [proposal(family, 0 if linear else 1)] if is_whole else []
            order = family[np.argsort(-gains[family])][:64]
            counts = np.arange(1, len(order) + 1)
            charges = np.cumsum(np.log((size + 1 - counts) / counts) + 0.5) - 0.5 * linear
            best = (predicted := np.cumsum(gains[order] - 2) - charges).argmax()
            if predicted[best] > 0 or linear:
                found.append(proposal(order[: best + 1], charges[best]))
            yield found


def _most_hope(proposals: list[Proposal]) -> float:
    return max((hope for _, hope in proposals), default=-np.inf)


def _steps(axis: Axis, cells: np.ndarray, observed: np.ndarray) -> Proposal:
    (gain,), _ = scan.best_intervals(*cells[:, [axis.slot]])
    ranges, charge = scan.intervals(axis, cells[:, axis.slot], observed[:, axis.slot])
    return candidates.steps(axis, axis.edges[ranges], charge), (1 + len(ranges) / 2) * gain - charge


def _curves(axis: Axis, cells: np.ndarray) -> list[Proposal]:
    """The most hopeful first, by the cosines in the ranks that each can follow."""
    curves = candidates.curves(cells.shape[1], axis)
    (of_interval,), _ = scan.best_intervals(*cells[:, [axis.slot]])
    excess, variance = cells[:, axis.slot, : len(axis.rows)]
    ranks = (axis.rows.cumsum() - axis.rows / 2) / axis.rows.sum()
    count = max(min(curves[-1].size, len(axis.knots) - 1), 1)
    waves = np.cos(np.outer(np.arange(1, count + 1), np.pi * ranks).astype(np.float32))
    gains = np.cumsum((waves @ excess) ** 2 / (waves**2 @ variance + 1)) / 2
    sizes = np.minimum([curve.size - 1 for curve in curves], count)
    hopes = 1.3 * np.maximum(gains[sizes - 1], of_interval) - 1.2 * sizes - axis.charge
    return sorted(zip(curves, hopes, strict=True), key=lambda proposal: -proposal[1])
