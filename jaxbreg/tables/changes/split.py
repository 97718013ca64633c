"""One split of a stretch: the held-out log density ratio of its sides, and the evidence for it."""

from typing import NamedTuple

import numpy as np

from jaxbreg.tables.changes.autoregression import TINY, is_smooth, likeliest_step, step_gain
from jaxbreg.tables.changes.evidence import search_cost, surprise
from jaxbreg.tables.changes.features import Features, FeatureSet
from jaxbreg.tables.changes.memory import Memory

MOST_MOVES, NEAR = 4, 0.02  # a move by less than this share of the shorter side needs no new fit
STACKED, STACKED_SHARE = 3, 0.25  # models, and their least evidence as a share of the best one's
FREEDOM_A_ROW = 3.0  # of a long-run variance, for each effective row
# An autoregression takes up a part of any true step, so the step is allowed this many nats, over
# the root of the inflation: persistent noise has more jumps of its own that pass for steps.
STEP_ALLOWANCE = 4.0
MOST_LEVERAGE = 0.95
NEWTON_STEPS, RIDGE = 20, 0.03


class Split(NamedTuple):
    """The first row of the later side, and the evidence in nats, net of the search."""

    row: int
    evidence: float


class Sides(NamedTuple):
    """A stretch with at most one change."""

    features: Features
    models: list[FeatureSet]
    memory: Memory

    @classmethod
    def of(cls, features: Features, memory: Memory) -> "Sides":
        models = [FeatureSet.of(own, features.values[own]) for own in features.kinds.values()]
        return cls(features, models, memory)

    def split(self, row: int, shortest: int) -> Split:
        """Fits the ratio at `row`, moves to the split that it makes likeliest, and repeats."""
        n = self.features.values.shape[1]
        near = 0 if self.memory.dependent.any() else NEAR  # a jump is seen only at its own row
        for _ in range(MOST_MOVES):
            row, evidence = self._fit(last := row, shortest)
            if abs(row - last) <= near * min(row, n - row):
                return Split(row, evidence)
        return Split(last, evidence)

    def _fit(self, row: int, shortest: int) -> Split:
        """Where the fit at `row` puts the change, and the least of three measures of evidence."""
        values = self.features.values
        k, n = values.shape
        inflation, dependent = self.memory.by_feature(self.features)
        labels = (
            np.repeat(np.array([row - n, row], np.float32), [row, n - row])
            / (n * row * (n - row)) ** 0.5
        )
        gaps, cost = values @ labels, search_cost(self.memory.rows, row, n - row)
        z = _normal_deviates(gaps, n, inflation, self.memory.rows)

        j = int(np.abs(z).argmax())
        models = [*self.models, FeatureSet(slice(j, j + 1), np.ones((1, 1), np.float32), 1)]
        charges = np.append(np.zeros(len(self.models)), np.log(k))
        wald = [
            surprise(np.square(w @ z[own]).sum(), freedom) for own, w, freedom in models
        ] - charges
        best, *others = np.argsort(-wald, kind="stable")[:STACKED]
        if wald[best] < cost:
            return Split(row, wald[best] - cost)

        used = [best, *(i for i in others if wald[i] > max(STACKED_SHARE * wald[best], cost))]
        fits = [_ridge(models[i], values, labels, inflation) for i in used]
        gain, log_ratio = _logistic(np.array([held_out for _, held_out in fits]), row)
        (own, _, freedom), fitted = models[best], fits[0][0]
        shares = z[own] ** 2 / (z[own] @ z[own])
        # Dependent rows count for less, in proportion to the noise that the step leaves.
        unexplained = max(1 - (fitted @ labels) ** 2 / n, TINY)
        own_inflation = shares @ inflation[own]
        gain /= max(own_inflation * unexplained, 1)
        evidence = min(wald[best], _held_out_surprise(gain, freedom) - charges[best])
        moved = shortest + int(np.cumsum(log_ratio, dtype=float)[shortest - 1 : -shortest].argmin())
        if shares @ dependent[own] > 0.5 or is_smooth(fitted, unexplained):
            allowance = STEP_ALLOWANCE / own_inflation**0.5 - charges[best] / 2
            evidence = min(evidence, step_gain(fitted, row) + allowance)
            moved = likeliest_step(fitted, row, shortest) or moved
        return Split(moved, evidence - cost)


def _normal_deviates(gaps: np.ndarray, n: int, inflation: np.ndarray, rows: int) -> np.ndarray:
    """Of Student's t for each feature. Dependence leaves few rows to estimate its variance."""
    squares = np.square(gaps, dtype=float)
    t_squared = squares / (np.maximum(1 - squares / n, TINY) * inflation)
    freedom = FREEDOM_A_ROW * rows / inflation + 1
    return np.sign(gaps) * np.sqrt(freedom * np.log1p(t_squared / freedom))


def _ridge(
    model: FeatureSet, values: np.ndarray, labels: np.ndarray, inflation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares on the labels: the fitted values, and those with each row left out. Scaled."""
    weighted = model.whitening * np.float32((inflation[model.features] * len(labels)) ** -0.5)
    basis = weighted @ values[model.features]
    fitted, leverage = (basis @ labels) @ basis, np.einsum("kn,kn->n", basis, basis)
    held_out = (fitted - leverage * labels) / (1 - np.minimum(leverage, MOST_LEVERAGE))
    return fitted / fitted.std(), held_out / (held_out.std() + 1e-20)


def _logistic(inputs: np.ndarray, row: int) -> tuple[float, np.ndarray]:
    """The log ratio that is linear in the inputs, under the logistic score, and its gain on 0."""
    n = inputs.shape[1]
    signs = np.repeat(np.array([-1, 1], np.float32), [row, n - row])
    design = signs * np.vstack([np.ones_like(signs), inputs])
    offset = signs * np.float32(np.log((n - row) / row))

    def loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        margins = theta @ design + offset
        losses = np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)
        return float(losses.sum() + RIDGE / 2 * theta @ theta), 1 - np.exp(-losses)

    theta = np.zeros(len(design), np.float32)
    null, errors = value, _ = loss(theta)
    for _ in range(NEWTON_STEPS):
        descent = design @ errors - RIDGE * theta
        hessian = (design * (errors * (1 - errors))) @ design.T + RIDGE * np.eye(len(design))
        step = np.linalg.solve(hessian, descent).astype(np.float32)
        if step @ descent < 0.1 + 0.01 * (null - value):
            break
        while (tried := loss(theta + step))[0] > value:
            step /= 2
        theta, (value, errors) = theta + step, tried
    return null - value, signs * (theta @ design)


def _held_out_surprise(gain: float, freedom: float) -> float:
    """A χ² with k degrees of freedom beyond the one refitted gives a gain of (χ² − k)² / 2χ²."""
    k = max(freedom - 1, 1e-3)
    return surprise(k + gain + np.sqrt(gain * (gain + 2 * k)), k)
