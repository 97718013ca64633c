"""How far apart two weighted samples are in each column's mean, and how to bring them closer."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.core.scores import KullbackLeibler
from jaxbreg.core.status import Status
from jaxbreg.core.values import Positive
from jaxbreg.estimators.data import Data, effective_size
from jaxbreg.estimators.padded import WIDTHS, LinearSolver
from jaxbreg.estimators.pool import FITTED_ROWS
from jaxbreg.estimators.tables.encoding import Encoding

COMMON_CATEGORIES = 30
TILT = 0.15  # the prior standard deviation of log-weight, for one of a column


def imbalance(
    encoding: Encoding, source: Data, target: Data, ratios: np.ndarray
) -> dict[str, float]:
    """Each field's largest standardised mean difference."""
    found = dict.fromkeys(encoding.places, 0.0)
    for name, values in _standardised(encoding, source, target):
        found[name] = max(found[name], abs(float((source.weights * ratios) @ values)))
    return found


def reweighted_size(source: Data, ratios: np.ndarray) -> float:
    """The effective size of the source once its weights are multiplied by ratios of mean 1."""
    if source.are_counts:  # each of a row's observations has the row's ratio
        return float(source.size / (source.weights @ ratios**2))
    return effective_size(ratios * source.weights) * source.size / effective_size(source.weights)


def calibrated(encoding: Encoding, source: Data, target: Data, ratios: np.ndarray) -> np.ndarray:
    """The ratios, tilted under the KL score towards the target's means.

    A model leaves out what is not significant, but balance counts every gap. The ridge lets the
    tilt close as much of a gap as the sizes of the samples can vouch for.
    """
    weights = source.weights * ratios
    # Bounded, so that no far row is given the work of moving a mean.
    parts = [values for _, values in _standardised(encoding, source, target, bound=5)]
    parts = sorted(parts, key=lambda values: -abs(weights @ values))[: WIDTHS[-1] - 1]
    features = np.column_stack([np.ones(len(ratios)), *parts])
    # The target's means are all 0, so one row stands for it. The source is drawn by its weights.
    rows, counts = np.arange(len(weights)), weights
    if len(weights) > FITTED_ROWS:
        steps = (np.arange(FITTED_ROWS) + 0.5) / FITTED_ROWS
        rows = np.searchsorted(weights.cumsum(), steps * weights.sum())
        counts = np.full(FITTED_ROWS, 1 / FITTED_ROWS)
    goal = counts @ features[rows] - weights @ features + np.eye(features.shape[1])[0]
    is_goal = np.eye(1, len(rows) + 1)[0]
    design = np.vstack([goal, features[rows]])
    solve = LinearSolver(
        KullbackLeibler(), Positive, design, is_goal, np.append(0, counts), is_goal
    )
    noise = 1 / reweighted_size(source, ratios) + 1 / target.size
    fit = solve(np.diag(np.arange(len(goal)) > 0) * noise / TILT**2, np.zeros(len(goal)))
    tilted = ratios * np.exp(features @ fit.theta if fit.status <= Status.RIDGE else 0)
    return tilted / (source.weights @ tilted)


def _standardised(
    encoding: Encoding, source: Data, target: Data, bound: float = np.inf
) -> Iterator[tuple[str, np.ndarray]]:
    """The source's values, flags and common categories, less the target's mean of each.

    The unit is the target's standard deviation or, where that is 0, the source's.
    """
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        parts = [(source.points[:, j], target.points[:, j]) for j in places]
        if field.kind == "text":
            codes = [*list(field.codes.values())[:COMMON_CATEGORIES], field.fill]
            parts = [(1.0 * (parts[0][0] == code), 1.0 * (parts[0][1] == code)) for code in codes]
        for own, other in parts:
            own, other = own - (middle := np.median(other)), other - middle
            if largest := max(np.abs(own).max(), np.abs(other).max()):
                own, other = own / largest, other / largest
                spread = _deviation(other, target.weights) or _deviation(own, source.weights) or 1
                own, other = (np.clip(part / spread, -bound, bound) for part in (own, other))
                yield field.name, own - target.weights @ other


def _deviation(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.sqrt(weights @ (values - weights @ values) ** 2)) if np.ptp(values) else 0.0
