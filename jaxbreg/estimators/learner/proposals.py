"""Cheap statistics of a fit's residuals, which say which terms to try and what they may gain."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.core.learner.sums import PAIR_BINS, Residuals
from jaxbreg.core.learner.view import CLIPPED, FADED, RANKED
from jaxbreg.estimators.learner import candidates, scan
from jaxbreg.estimators.learner.axes import Axis
from jaxbreg.estimators.learner.candidates import Candidate
from jaxbreg.estimators.learner.directions import SEARCHED_TILES, find_directions
from jaxbreg.estimators.learner.rows import Rows, by_cell, counts_by_cell, each, total
from jaxbreg.estimators.padded import padded

CENTRES = 64
MOST_MONOMIALS, MOST_PAIRED = 231, 136
# Five low harmonics of the bins, for smooth interactions.
HARMONICS = np.cos(np.outer(np.arange(1, 6), np.arange(PAIR_BINS) + 0.5) * np.pi / PAIR_BINS)

#: A candidate, and the most that it is likely to gain.
Proposal = tuple[Candidate, float]


def _most_hope(proposals: list[Proposal]) -> float:
    return max((hope for _, hope in proposals), default=-np.inf)


class Proposer:
    def __init__(self, rows: Rows, rng: np.random.Generator) -> None:
        self.rows, self.rng, self.axes = rows, rng, list(rows.axes)
        weights = rows.pool.mixture[rows.order[: rows.length]]
        self.centres = rng.choice(
            len(weights), min(CENTRES, len(weights)), False, weights / weights.sum()
        )
        self.observed = counts_by_cell(rows.cells, rows.counts)
        is_far = any(np.asarray(view.lifted)[FADED, 0].min() < 1 for view in rows.views)
        self.systems = [CLIPPED, RANKED] + [FADED] * is_far
        self.products: list[Proposal] = []
        self.tied = {axis: axis.common for axis in rows.columns if len(axis.knots) > 2}

    def simple(self, residuals: list[Residuals]) -> Iterator[Proposal]:
        """Polynomials, and functions of one axis."""
        families = [list(self._polynomials(system, residuals)) for system in self.systems]
        linear, squares, products = zip(*families, strict=True)
        self.products = max(products, key=_most_hope)
        yield from itertools.chain(*linear, max(squares, key=_most_hope))
        excess, variance = by_cell(self.rows.cells, residuals)
        slots, cells = [axis.slot for axis in self.axes], max(len(a.rows) for a in self.axes)
        gains, _ = scan.best_intervals(excess[slots, :cells], variance[slots, :cells])
        gain_of = dict(zip(self.axes, gains, strict=True))
        net = {axis: gain_of[axis] - axis.charge - 2 * scan.edge_charge(axis) for axis in gain_of}
        self.axes.sort(key=lambda axis: -net[axis])
        for axis, widths in zip(self.axes, (2, 1), strict=False):
            if net[axis] > -3:
                yield self._steps(axis, excess, variance, self.observed, gain_of[axis])
            if net[axis] > -3 or widths > 1:
                yield from self._curves(axis, excess, variance, gain_of[axis])[:widths]

        def chi_square(axis: Axis) -> float:
            at = axis.slot, 2 * self.tied[axis] + 1
            return (excess[at] ** 2 / (variance[at] + 1) - 1).sum() / 2 - len(at[1]) ** 0.5 - 2

        # Many categories that each differ a little make no interval stand out.
        if self.tied and (gain := chi_square(axis := max(self.tied, key=chi_square))) > 0:
            yield candidates.point_masses(axis), 2 * gain + 10

    def joint(
        self, residuals: list[Residuals], used: list[Axis], kept: list[Axis]
    ) -> Iterator[Proposal]:
        """Functions of several columns, which cost more to find.

        `used` are the axes of the fit's simpler terms, and `kept` those of all its terms.
        """
        rows, d = self.rows, len(self.rows.columns)
        if d < 2:
            return
        yield from self.products
        variance = sum(float(np.asarray(tile.curvature).sum()) for tile in residuals)
        directions, height = find_directions(rows, residuals, self.rng)
        charge = 1.5 * d + 1  # for the numbers that were fitted in a direction
        if height / variance > charge:
            mixes = [rows.bulk.whitening @ direction for direction in directions]
            if axes := rows.add_mixes(mixes, charge, kept + self.axes):
                excess, spread = by_cell(rows.cells, residuals)
                (gain,), _ = scan.best_intervals(excess[[axes[0].slot]], spread[[axes[0].slot]])
                yield self._steps(
                    axes[0], excess, spread, counts_by_cell(rows.cells, rows.counts), gain
                )
                yield from self._curves(axes[0], excess, spread, gain)[:2]
                hope = 6 * height / variance - 2 * charge
                yield from ((one, hope) for one in self._surfaces(axes, 2 * charge)[: 2 * (d > 2)])
        yield from ((one, np.inf) for one in self._surfaces(rows.columns, 0))
        if 1 < len(used) < d:
            yield from ((one, np.inf) for one in self._surfaces(used, 1)[-2:])
        yield from self._pairs(residuals)
        yield from self._triples(residuals[:SEARCHED_TILES]) if d > 2 else ()

    def _steps(
        self,
        axis: Axis,
        excess: np.ndarray,
        variance: np.ndarray,
        observed: np.ndarray,
        gain: float,
    ) -> Proposal:
        """`gain` is that of its best interval, here and in `_curves`."""
        at = axis.slot
        cells, charge = scan.intervals(axis, excess[at], variance[at], observed[:, at])
        return candidates.steps(axis, axis.edges[cells], charge), (
            1 + len(cells) / 2
        ) * gain - charge

    def _curves(
        self, axis: Axis, excess: np.ndarray, variance: np.ndarray, gain: float
    ) -> list[Proposal]:
        """The most hopeful first, by the cosines in the ranks that each can follow."""
        curves, cells = candidates.curves(len(excess), axis), len(axis.rows)
        ranks = (axis.rows.cumsum() - axis.rows / 2) / axis.rows.sum()
        count = min(curves[-1].size, len(axis.knots) - 1)
        waves = np.cos(np.outer(np.arange(1, count + 1), np.pi * ranks).astype(np.float32))
        gains = (waves @ excess[axis.slot, :cells]) ** 2 / (
            waves**2 @ variance[axis.slot, :cells] + 1
        )
        sizes = np.minimum([curve.size - 1 for curve in curves], count)
        hopes = 1.3 * np.maximum(gains.cumsum()[sizes - 1] / 2, gain) - 1.2 * sizes - axis.charge
        return sorted(zip(curves, hopes, strict=True), key=lambda proposal: -proposal[1])

    def _surfaces(self, axes: list[Axis], charge: float) -> list[Candidate]:
        places = np.asarray(self.rows.views[0].places)[:, self.centres]
        return candidates.surfaces(places, axes, charge)

    def _polynomials(self, system: int, residuals: list[Residuals]) -> Iterator[list[Proposal]]:
        """Among linear terms, squares and all products: the whole family, and the few best."""
        columns, lifted = self.rows.columns, [view.lifted for view in self.rows.views]
        slopes, means, squares = total(each(sums.products, lifted, np.int32(system), residuals))
        spread = np.maximum(squares - means**2 / (means[0, 0] + 1e-9), 0)
        left, right = (part[1:] for part in np.triu_indices(len(columns) + 1))
        gains = (slopes**2 / (2 * spread + 2))[left, right]

        def proposal(chosen: np.ndarray, charge: float) -> Proposal:
            chosen, charge = np.sort(chosen), charge + 2 * (system == RANKED)
            found = candidates.polynomial(system, left[chosen], right[chosen], columns, charge)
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
            predicted = np.cumsum(gains[order] - 2) - charges
            if predicted.max() > 0 or linear:
                found.append(proposal(order[: predicted.argmax() + 1], charges[predicted.argmax()]))
            yield found

    def _paired(self) -> tuple[list[Axis], np.ndarray, np.int32]:
        axes, length = self.axes[:MOST_PAIRED], min(len(self.observed[0]), MOST_PAIRED)
        slots = padded(np.array([axis.slot for axis in axes], np.int32), length)
        return axes, slots, np.int32(len(axes))

    def _pairs(self, residuals: list[Residuals]) -> Iterator[Proposal]:
        """Kernels on the pair with most smooth structure, and a table of the one with most."""
        (axes, slots, count), cells = self._paired(), self.rows.cells
        bins = self.rows.bins(PAIR_BINS, axes)
        both = total(each(sums.pairs, cells, bins, slots, count, residuals))[: count // 2, :count]
        squares = both.real**2 / (both.imag + 1)
        rough = (squares - both.imag / (both.imag + 1)).sum(2) / 2
        scaled = (both.real / np.sqrt(both.imag + 1)).reshape(-1, PAIR_BINS, PAIR_BINS)
        waves = HARMONICS @ scaled @ HARMONICS.T * 2 / PAIR_BINS
        smooth = np.maximum(waves**2 - 1, 0).sum((1, 2)).reshape(rough.shape) / 2
        for gains in smooth, rough:
            shift, first = np.unravel_index(gains.argmax(), gains.shape)
            pair = sorted((axes[first], axes[(first + shift + 1) % count]), key=lambda a: a.slot)
            if gains.max() > 10 + (charge := pair[0].charge + pair[1].charge - np.log(2)):
                table = candidates.table(pair, [axis.bins(PAIR_BINS) for axis in pair], charge + 2)
                found = self._surfaces(pair, charge) if gains is smooth else [table]
                yield from ((one, 3 * gains.max() - charge) for one in found)

    def _triples(self, residuals: list[Residuals]) -> Iterator[Proposal]:
        """The three axes whose signs' product gains most, as in a parity."""
        (axes, slots, count), places = self._paired(), [view.places for view in self.rows.views]
        slopes = total(each(sums.triples, places, slots, count, residuals))[:count, :count, :count]
        variance = sum(float(np.asarray(tile.curvature).sum()) for tile in residuals)
        i, j, k = np.ogrid[:count, :count, :count]
        gains = np.where((i < j) & (j < k), slopes**2 / (2 * variance + 2), 0)
        three = sorted(
            (axes[i] for i in np.unravel_index(gains.argmax(), gains.shape)), key=lambda a: a.slot
        )
        if gains.max() > 4 + (charge := sum(axis.charge for axis in three) - np.log(6)):
            halves = [np.r_[0, np.repeat(axis.scores > 0, 2)] for axis in three]
            found = candidates.table(three, halves, charge + 1), *self._surfaces(three, charge)[:2]
            yield from ((one, 3 * len(self.rows.views) * gains.max()) for one in found)
