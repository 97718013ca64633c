"""A fit on all the rows of a long sample, with steps for segments too rare for its part to show."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.data.pool import Pool
from jaxbreg.estimators.learner import candidates, scan
from jaxbreg.estimators.learner.axes import CELLS, Axis
from jaxbreg.estimators.learner.lookups import effects_of
from jaxbreg.estimators.learner.rows import WIDE, TiledPool, single
from jaxbreg.estimators.learner.sums import expand_rows, histograms
from jaxbreg.estimators.learner.terms import Linear, TermSum
from jaxbreg.estimators.padded import TILE, padded

MOST_SEGMENTS = 4
#: A segment must gain this many nats, and the fit must be off there by this much in log r. Smaller
#: errors are a smooth term's, which a step would only imitate.
LEAST_GAIN, LEAST_EFFECT = 5, 1


def with_segments(function: TermSum, rows: TiledPool, pool: Pool) -> tuple[TermSum, np.ndarray]:
    """The function, and its values on the pool of which `rows` are a part."""
    # No row or group may count for more than one observation, or it would pass for a segment.
    counts = pool.counts / (pool.counts.sum(0) * pool.observation_share).max()
    if pool.groups is not None:
        counts /= np.bincount(pool.groups)[pool.groups]
    values = np.zeros(len(pool.points))
    length = TILE if len(rows.columns) < WIDE else TILE // 8
    cells = _add(function, values, pool.points, counts, length)
    for _ in range(MOST_SEGMENTS if rows.columns else 0):
        by_axis = {axis: _segments(axis, *cells[:, :, axis.slot]) for axis in rows.columns}
        axis, (gain, bounds, effects) = max(by_axis.items(), key=lambda item: item[1][0])
        if gain < LEAST_GAIN:
            break
        steps = candidates.steps(axis, bounds, 0)
        term = Linear(steps.basis, padded(effects, candidates.WIDTHS[0]))
        label = rows.coordinates.label(steps.name, [axis.slot])
        alone = TermSum(function.coordinates, np.zeros(()), (term,), (label,))
        cells = _add(alone, values, pool.points, counts, length)
        function = dataclasses.replace(
            function, terms=(*function.terms, term), labels=(*function.labels, label)
        )
    return function, values


def _segments(
    axis: Axis, residuals: np.ndarray, observed: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain, bounds and effects of the intervals on which the fit is far off."""
    ranges, cost = scan.intervals(axis, residuals, observed)
    below = np.pad(np.r_[observed, residuals[:1]].cumsum(1), [(0, 0), (1, 0)])
    *seen, excess = below[:, ranges[:, 1]] - below[:, ranges[:, 0]]
    effects = effects_of(np.array(seen), excess, 0.5)
    large = np.abs(effects) > LEAST_EFFECT
    # A step gains about excess · effect / 2. The effect of a nearly empty interval is unreliable,
    # so each row in excess counts for one nat at most.
    gain = np.minimum(excess * effects / 2, np.abs(excess)) @ large - cost
    return gain, axis.edges[ranges[large]], effects[large]


def _add(
    function: TermSum, values: np.ndarray, points: np.ndarray, counts: np.ndarray, length: int
) -> np.ndarray:
    """Add the function to `values`, and return each cell's residuals and counts there."""
    odds = np.log(counts[0].sum() / counts[1].sum())
    cells = np.zeros((2, 2, len(function.coordinates.knots), CELLS))
    function = jax.device_put(function)
    for part in (slice(first, first + length) for first in range(0, len(points), length)):
        view = function.coordinates(padded(points[part], length))
        values[part] += np.asarray(function.at(view))[: len(values[part])]
        index, weights = padded(values[part] + odds, length), padded(counts[:, part], 2, length)
        cells += np.asarray(_cell_sums(view.cells, single(index), single(weights)))
    return cells


@partial(jit, serial=True)
def _cell_sums(cells: Array, index: Array, counts: Array) -> Array:
    _, (_, slope, curvature) = expand_rows(index, counts)
    return jnp.stack([histograms(cells, CELLS, *pair) for pair in ((-slope, curvature), counts)])
