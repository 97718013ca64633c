"""The part of a target that lies where a source has no rows."""

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import FITTED_ROWS, Pool
from jaxbreg.data.ranks import Ranking, quantiles
from jaxbreg.data.rounding import FLOAT32_ERROR
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.readout import Evaluation

GAP_NEIGHBOURS = 30  # This many source rows on each side of a gap give the ratio to expect in it.
FALSE_GAPS = 0.01  # This is the chance of finding any gap between samples that overlap.
ROWS_A_COLUMN = 50  # With fewer, the source's rows would seem nearer to its centre than new ones.
NOTED_UNCOVERED = 0.08  # This is under a tenth, so that sampling noise does not hide a tenth.
# A mean is matched with the target's values up to this many of the source's ranges beyond it: far
# for the few values of a tail, and hardly at all for an uncovered part.
TAIL_REACH, UNCOVERED_REACH = 3, 0.25


@np.errstate(over="ignore")  # A step that overflows is too wide to be a grid's.
def on_source_grid(target: Data, source: Data, rng: np.random.Generator) -> Data:
    """The target, with the numbers near a grid of the source rounded to it at random.

    Bands adjusted for inflation, or amounts rounded in another unit, never meet the source's.
    The source still covers them, and a ratio would be spent on telling the two grids apart.
    """
    points = target.points.copy()
    for j, column in enumerate(source.points.T):
        grid, observations, _ = Ranking.of(column, 1 / source.observation_share)
        is_repeated = observations.round() > 1
        if any(source.categorical[j : j + 1]) or not is_repeated.any():
            continue
        values = points[:, j]
        place = np.interp(values, grid, np.arange(len(grid)))
        nearest = place.round().astype(int)
        # A value is near within half of a neighbouring step, as its own may be a hole in the grid.
        gap, steps = np.searchsorted(grid, values), np.pad(np.diff(grid), 2)
        reach = np.maximum(steps[gap], steps[gap + 2]) / 2 * (1 + FLOAT32_ERROR)
        # Steps that are wide beside the grid's spread separate distinct values, such as two doses.
        reach = np.minimum(reach, np.ptp(np.quantile(grid / 4, [0.25, 0.75])))
        distance = np.abs(values - grid[nearest])
        is_near = is_repeated[nearest] & (distance > 0) & (distance <= reach)
        values[is_near] = grid[(place[is_near] + rng.random(is_near.sum())).astype(int)]
    return target._replace(points=points)


@np.errstate(over="ignore")
def without_far_values(target: Data, source: Data, rng: np.random.Generator) -> Data:
    """The target, with each value far beyond the source's range replaced by its column's others.

    No source row is like such a value, and matching its pull on a mean would spoil the rest.
    """
    points = target.points.copy()
    low, high = source.points.min(0) / 2, source.points.max(0) / 2  # Halves cannot overflow.
    for j in np.flatnonzero(high > low):
        values = points[:, j]
        beyond = np.maximum(low[j] - values / 2, values / 2 - high[j]) / (high[j] - low[j])
        is_part = target.weights @ (beyond > UNCOVERED_REACH) >= NOTED_UNCOVERED
        far = beyond > (UNCOVERED_REACH if is_part else TAIL_REACH)
        if far.any() and not far.all():
            levels = (rng.permutation(far.sum()) + 0.5) / far.sum()
            values[far] = quantiles(values[~far], target.weights[~far], *levels)
    return target._replace(points=points)


def uncovered_share(evaluation: Evaluation) -> float:
    """The share of p beyond all of q, or in a gap of q along a column or the fitted log-ratio.

    The distance from q's centre, in its own correlations, is searched for gaps too.
    """
    pool = evaluation.pool
    uncovered = evaluation.beyond_range() | evaluation.far_outside()
    axes = [*pool.points.T, evaluation.values, *_radii(pool)]
    for values in axes:
        uncovered |= _in_gaps(values, pool, FALSE_GAPS / len(axes))
    return float(pool.p[uncovered].sum())


def _radii(pool: Pool) -> list[np.ndarray]:
    """The rows' Mahalanobis distances under q, if it has enough rows for a covariance."""
    _, source = pool.y.thinned(FITTED_ROWS, random_stream())
    if not 2 <= pool.points.shape[1] <= source.size / ROWS_A_COLUMN:
        return []
    scaling = Scaling.of(source.points, source.weights)
    bulk = Bulk.of(scaling(source.points), source.weights)
    # In float32, equal rows still tie where the matrix product rounds them differently.
    return [np.log1p(bulk.distances(scaling(pool.points))).astype(np.float32)]


def _in_gaps(values: np.ndarray, pool: Pool, level: float) -> np.ndarray:
    """The rows in runs of p alone that are too long for the mix of p and q on either side."""
    observations = 1 / pool.observation_share
    _, of_q, rank = Ranking.of(values, observations * (pool.q > 0))
    covered = of_q > 0
    # Slot 2i is the gap below the i-th value of q, and slot 2i + 1 is that value.
    slot = (2 * covered.cumsum() - covered)[rank]
    of_p = np.bincount(slot, observations * (pool.p > 0), 2 * covered.sum() + 1)
    p_below, q_below = (np.append(0, part.cumsum()) for part in (of_p, of_q[covered]))
    first = np.maximum(np.searchsorted(q_below, q_below - GAP_NEIGHBOURS, "right") - 1, 0)
    last = np.minimum(np.searchsorted(q_below, q_below + GAP_NEIGHBOURS), len(q_below) - 1)
    run, q_near = of_p[::2], q_below[last] - q_below[first]
    p_near = p_below[2 * last + 1] - p_below[2 * first] - run
    log_chance = _log_orderings(p_near, q_near) - _log_orderings(p_near + run, q_near)
    is_gap = log_chance < np.log(level / (np.count_nonzero(run) or 1))
    return (slot % 2 == 0) & is_gap[slot // 2]


def _log_orderings(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """log C(a + b, a), by Stirling's formula."""
    a, b = a + 0.5, b + 0.5
    return a * np.log1p(b / a) + b * np.log1p(a / b) + np.log(1 / a + 1 / b) / 2
