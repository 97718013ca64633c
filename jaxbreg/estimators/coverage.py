"""The part of a target that lies where a source has no rows."""

import numpy as np

from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.scaling import Bulk, Scaling

NEIGHBOURS = 30  # source observations on each side of a gap, which give the ratio to expect in it
ROWS_A_COLUMN, MOST_ROWS = 50, 5000  # of the source, to find its correlations from
FALSE_GAPS = 0.01  # the chance of finding any gap between samples that overlap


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
    """Mahalanobis distances under q. With few rows, q's own would come out too small."""
    _, source = pool.samples[1].thinned(MOST_ROWS, np.random.default_rng(0))
    if not 2 <= pool.points.shape[1] <= source.size / ROWS_A_COLUMN:
        return []
    scaling = Scaling.of(source.points, source.weights)
    bulk = Bulk.of(scaling(source.points), source.weights)
    # In float32, so that equal rows still tie where the product rounds them differently.
    return [np.log1p(np.linalg.norm(bulk.whiten(scaling(pool.points)), axis=1)).astype(np.float32)]


def _in_gaps(values: np.ndarray, pool: Pool, level: float) -> np.ndarray:
    """The rows in runs of p alone that are too long for the mix of p and q on either side."""
    _, rank = np.unique(values, return_inverse=True)
    observations = 1 / pool.observation_share
    of_q = np.bincount(rank, observations * (pool.q > 0))
    covered = of_q > 0
    # Slot 2i is the gap below the i-th value of q, and slot 2i + 1 is that value.
    slot = (2 * covered.cumsum() - covered)[rank]
    of_p = np.bincount(slot, observations * (pool.p > 0), 2 * covered.sum() + 1)
    p_below, q_below = (np.append(0, part.cumsum()) for part in (of_p, of_q[covered]))
    first = np.maximum(np.searchsorted(q_below, q_below - NEIGHBOURS, "right") - 1, 0)
    last = np.minimum(np.searchsorted(q_below, q_below + NEIGHBOURS), len(q_below) - 1)
    run, q_near = of_p[::2], q_below[last] - q_below[first]
    p_near = p_below[2 * last + 1] - p_below[2 * first] - run
    log_chance = _log_orderings(p_near, q_near) - _log_orderings(p_near + run, q_near)
    is_gap = log_chance < np.log(level / (np.count_nonzero(run) or 1))
    return (slot % 2 == 0) & is_gap[slot // 2]


def _log_orderings(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """log C(a + b, a), by Stirling's formula."""
    a, b = a + 0.5, b + 0.5
    return a * np.log1p(b / a) + b * np.log1p(a / b) + np.log(1 / a + 1 / b) / 2
