"""A fit on all the rows of a long sample, with steps for segments too rare for its part to show."""

import dataclasses

import jax
import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.estimators.learner import candidates, scan, sums
from jaxbreg.estimators.learner.axes import CELLS, Axis
from jaxbreg.estimators.learner.lookups import effects_of
from jaxbreg.estimators.learner.rows import TiledPool, by_cell, counts_by_cell, single
from jaxbreg.estimators.learner.terms import Linear, TermSum
from jaxbreg.estimators.padded import padded

MOST_SEGMENTS = 4
LEAST_GAIN, LEAST_EFFECT = 5, 1


def with_segments(function: TermSum, rows: TiledPool, pool: Pool) -> tuple[TermSum, np.ndarray]:
    """The function, and its values on the pool of which `rows` are a part."""
    # No row or group may count for more than one observation, or it would pass for a segment.
    counts = pool.counts / (pool.counts.sum(0) * pool.observation_share).max()
    if pool.groups is not None:
        counts /= np.bincount(pool.groups)[pool.groups]
    values = np.zeros(len(pool.points))
    cells = _add(function, values, pool.points, counts, rows.length)
    for _ in range(MOST_SEGMENTS if rows.axes else 0):
        found = {axis: _segments(axis, *cells[:, :, axis.slot]) for axis in rows.axes}
        gain, bounds, effects = found[axis := max(found, key=lambda one: found[one][0])]
        if gain < LEAST_GAIN:
            break
        steps = candidates.steps(axis, bounds, 0)
        term = Linear(steps.basis, padded(effects, candidates.WIDTHS[0]))
        label = rows.coordinates.label(steps.name, [axis.slot])
        alone = TermSum(function.coordinates, np.zeros(()), (term,), (label,))
        cells = _add(alone, values, pool.points, counts, rows.length)
        function = dataclasses.replace(
            function, terms=(*function.terms, term), labels=(*function.labels, label)
        )
    return function, values


def _segments(
    axis: Axis, residuals: np.ndarray, observed: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain, bounds and effects of the intervals on which the fit is far off."""
    ranges, charge = scan.intervals(axis, residuals, observed)
    below = np.pad(np.r_[observed, residuals[:1]].cumsum(1), [(0, 0), (1, 0)])
    *seen, excess = below[:, ranges[:, 1]] - below[:, ranges[:, 0]]
    effects = effects_of(np.array(seen), excess, 0.5)
    large = np.abs(effects) > LEAST_EFFECT
    # Half the gain to first order, but at most a nat a row, which a rare cell cannot exaggerate.
    gain = np.minimum(excess * effects / 2, np.abs(excess)) @ large - charge
    return gain, axis.edges[ranges[large]], effects[large]


def _add(
    function: TermSum, values: np.ndarray, points: np.ndarray, counts: np.ndarray, length: int
) -> np.ndarray:
    """Adds the function to `values`, and returns each cell's residuals and counts there."""
    odds = np.log(counts[0].sum() / counts[1].sum())
    cells = np.zeros((2, 2, len(function.coordinates.knots), CELLS))
    function = jax.device_put(function)
    for own in (slice(first, first + length) for first in range(0, len(points), length)):
        view = function.coordinates(padded(points[own], length))
        values[own] += np.asarray(function.at(view))[: len(values[own])]
        weights = single(padded(counts[:, own], 2, length))
        _, residuals = sums.residuals(single(padded(values[own] + odds, length)), weights)
        cells += by_cell([view.cells], [residuals]), counts_by_cell([view.cells], [weights])
    return cells
