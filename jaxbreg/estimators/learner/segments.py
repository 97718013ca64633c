"""A fit on all the rows of a long sample, with steps for segments too rare for its part to show."""

import dataclasses

import jax
import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.core.learner.terms import Linear, TermSum
from jaxbreg.estimators.learner import candidates, scan
from jaxbreg.estimators.learner.axes import CELLS
from jaxbreg.estimators.learner.lookups import effects_of
from jaxbreg.estimators.learner.rows import Rows, by_cell, counts_by_cell, single
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.pool import Pool

MOST_SEGMENTS = 4
LEAST_GAIN, LEAST_EFFECT = 5, 1


def with_segments(function: TermSum, rows: Rows, pool: Pool) -> tuple[TermSum, np.ndarray]:
    """The function, and its values on the pool of which `rows` are a part."""
    # No row may count for more than one observation, or it would pass for a segment.
    counts = pool.counts / (pool.counts.sum(0) * pool.observation_share).max()
    if pool.groups is not None:
        counts /= np.bincount(pool.groups)[pool.groups]
    for left in range(MOST_SEGMENTS, -1, -1):
        values, residuals, observed = _read(function, pool.points, counts, rows.length)
        found = []
        for axis in rows.axes if left else ():
            at = axis.slot
            cells, charge = scan.intervals(axis, residuals[:, at], observed[:, at])
            below = np.pad(np.r_[observed[:, at], residuals[:1, at]].cumsum(1), [(0, 0), (1, 0)])
            *seen, more = below[:, cells[:, 1]] - below[:, cells[:, 0]]
            effects = effects_of(np.array(seen), more, 0.5)
            large = np.abs(effects) > LEAST_EFFECT
            # Half a step's gain to first order, which a rare cell cannot exaggerate.
            gain = np.minimum(more * effects / 2, np.abs(more)) @ large - charge
            found.append((gain, axis, axis.edges[cells[large]], effects[large]))
        if not found or (best := max(found, key=lambda one: one[0]))[0] < LEAST_GAIN:
            break
        _, axis, bounds, effects = best
        step = candidates.steps(axis, bounds, 0)
        function = dataclasses.replace(
            function,
            terms=(*function.terms, Linear(step.basis, padded(effects, candidates.WIDTHS[0]))),
            labels=(*function.labels, rows.coordinates.label(step.name, [axis.slot])),
        )
    return function, values


def _read(
    function: TermSum, points: np.ndarray, counts: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, and sums over each axis's cells of the residuals and of the counts."""
    values, odds = np.empty(len(points)), np.log(counts[0].sum() / counts[1].sum())
    excess, observed = np.zeros((2, 2, len(function.coordinates.knots), CELLS))
    function = jax.device_put(function)
    for first in range(0, len(points), length):
        own = slice(first, first + length)
        view = function.coordinates(padded(points[own], length))
        index = np.asarray(function.at(view))
        values[own] = index[: len(values[own])]
        weights = single(padded(counts[:, own], 2, length))
        excess += by_cell([view.cells], [sums.residuals(single(index + odds), weights)[1]])
        observed += counts_by_cell([view.cells], [weights])
    return values, excess, observed
