"""Weights that make one sample stand in for another."""

import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxbreg.core.models.base import Model
from jaxbreg.core.objective import Penalty
from jaxbreg.core.scores import Score
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.inputs import checked_pair, effective_size, generator, row_weights
from jaxbreg.estimators.methods import Choice

# Past either of these, the weighted source no longer speaks for the target.
MOST_UNCOVERED, LEAST_OVERLAP = 0.2, 0.1


@dataclasses.dataclass(frozen=True, repr=False)
class Weights:
    """Importance weights.

    Attributes:
        weights: one for each source row, in order, non-negative and with mean 1. They multiply
            any weights that the source came with.
        effective_size: how many equally weighted rows they are worth.
        overlap: ∫ min(p, q), from 0 to 1.
        uncovered: the share of the target that lies beyond all of the source.
        method: the score and model that were chosen.
        note: a warning if the samples barely overlap, or "".
    """

    weights: np.ndarray
    effective_size: float
    overlap: float
    uncovered: float
    method: str
    note: str

    def __repr__(self) -> str:
        head = (
            f"Importance weights for {len(self.weights):,} rows: effective size "
            f"{self.effective_size:,.0f}, largest {self.weights.max():.3g}, overlap {self.overlap:.0%}"
        )
        return "\n  ".join(filter(None, [head, self.method, self.note]))


def importance_weights(
    *,
    source: Any,
    target: Any,
    cap: float | None = None,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> Weights:
    """Weights for the source's rows under which it is distributed as the target is.

    It warns if the two barely overlap.

    Args:
        source, target: arrays of shape (n,) or (n, d), or weighted `Sample`s.
        cap: the largest weight allowed, at least 1. It trades bias for effective size.
        method, score, model, penalty, seed: as for `l1_distance`.

    >>> found = jb.importance_weights(source=x, target=y)
    >>> print(f"{np.average(x, weights=found.weights):.0f} {found.weights.mean():.1f}")
    1 1.0
    """
    if cap is not None and not cap >= 1:
        raise ValueError(f"Weights have mean 1, so cap must be at least 1, not {cap}.")
    wanted, given = checked_pair(target, source, ("target", "source"))
    ratio, evaluation = Choice(method, score, model, penalty).fit_ratio(
        wanted, given, generator(seed)
    )
    pool, logs, *_ = evaluation
    own = logs[len(wanted.points) :]
    kept = _normalised(np.exp(np.maximum(own - own.max(), -2 * LARGEST_LOG)), given.weights, cap)
    counted = row_weights(source, "source") > 0
    weights = np.zeros(len(counted))
    weights[counted] = kept

    overlap = float(1 - pool.mixture @ np.abs(np.tanh(logs / 2)))
    uncovered = float(pool.p[evaluation.beyond_reach() & (logs > 1)].sum())
    note = ""
    if uncovered > MOST_UNCOVERED or overlap < LEAST_OVERLAP:
        note = (
            f"The samples barely overlap: they share {overlap:.0%} of their mass, and "
            f"{uncovered:.0%} of the target lies beyond all of the source. Weights cannot make up "
            "for rows that the source lacks."
        )
        warnings.warn(note, stacklevel=2)
    counts = given.left_out < 1 - 1e-9  # then each row is several observations
    size = (
        given.size / (given.weights @ kept**2) if counts else effective_size(kept * given.weights)
    )
    return Weights(weights, float(size), overlap, uncovered, ratio.description, note)


def _normalised(ratios: np.ndarray, weights: np.ndarray, cap: float | None) -> np.ndarray:
    """min(c · ratios, cap), with the c that gives them a mean of 1."""
    if cap is None or cap == np.inf:
        return ratios / (weights @ ratios)
    order = np.argsort(ratios)
    free = np.cumsum((weights * ratios)[order])  # the mean of those up to each row
    capped = np.cumsum(weights[order][::-1])[::-1] - weights[order]  # the mass above it
    # Capping any set of rows gives a c that is too small, unless it is the right set.
    return np.minimum(ratios * max(((1 - cap * capped) / free).max(), 1), cap)
