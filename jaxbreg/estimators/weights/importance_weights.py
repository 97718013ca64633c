"""Weights that give one sample the distribution of another."""

import dataclasses
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.data.inputs import Inputs, generator
from jaxbreg.data.rows import Data
from jaxbreg.estimators.fitted import LARGEST_LOG, STATIC, Fitted, evaluate, summary
from jaxbreg.estimators.ratios import FitOptions
from jaxbreg.estimators.weights.calibration import Tilt, balance, fit_tilt, reweighted_size
from jaxbreg.estimators.weights.overlap import (
    NOTED_UNCOVERED,
    on_source_grid,
    uncovered_share,
    without_far_values,
)

# Past either limit, the weighted source does not represent the target, and a warning is issued.
MOST_UNCOVERED, FEWEST_EFFECTIVE_ROWS = 0.3, 10
# A cap biases an outcome by at least this many standard deviations for each unit of mass it moves.
LEAST_BIAS = 0.25


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Weights(Fitted):
    """Importance weights. Call it on new rows (m,) or (m, d), or a table, for their m weights.

    Those are on the scale of `weights`, and under the same cap. If the source had weights of its
    own, multiply them by the new rows' own, in units of the source's mean weight.

    Attributes:
        weights: one for each source row, in order, non-negative and with mean 1. They are final:
            they include the source's own weights. A row of weight 0 keeps 0, outside the mean.
        effective_size: how many equally weighted rows they are worth.
        balance: each column's standardised mean difference before and after, the largest first.
        overlap: ∫ min(p, q), from 0 to 1.
        uncovered: the share of the target that lies where the source has no rows.
        method: the score and model that were chosen.
        note: what the weights cannot make up for, if 8% or more is uncovered or few rows carry
            them; or "".
        left_out: the columns taken for identifiers or free text.
    """

    weights: np.ndarray
    effective_size: float
    overlap: float
    uncovered: float
    balance: dict[str, tuple[float, float]] = dataclasses.field(metadata=STATIC)
    note: str = dataclasses.field(metadata=STATIC)
    # A weight is min(exp(min(log-ratio, ceiling) + tilt + offset), cap).
    ceiling: float
    tilt: Tilt | None
    offset: float
    cap: float

    @property
    def method(self) -> str:
        parts = filter(None, [self.function, self.tilt])
        return "; ".join(part.describe(self.encoding.names) for part in parts)

    @property
    def left_out(self) -> list[str]:
        return self.encoding.left_out

    def __call__(self, points: object) -> Any:
        logs = self._values(points).clip(-LARGEST_LOG, self.ceiling)
        if self.tilt is not None:
            logs = logs + Fitted(self.tilt, self.encoding, ties=self.ties)(points)
        return logs.__array_namespace__().exp(logs + self.offset).clip(None, self.cap)

    def __repr__(self) -> str:
        head = (
            f"Importance weights for {len(self.weights):,} rows: effective size "
            f"{self.effective_size:,.0f}, largest {self.weights.max():.3g}, "
            f"overlap {self.overlap:.0%}"
        )
        return summary(head, self.method, self.note, left_out=self.left_out)


@one_blas_thread()
def importance_weights(
    *,
    source: object,
    target: object,
    columns: Sequence[str] | None = None,
    cap: float | str | None = "auto",
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> Weights:
    """Weights for the source's rows under which it is distributed as the target is.

    It warns if the two barely overlap.

    Args:
        source, target: arrays of shape (n,) or (n, d), weighted `Sample`s or tables.
        cap: the largest weight allowed, at least 1, or None. "auto" lowers the few largest ratios
            where that gains more in variance than it risks in bias. For a table of counts a
            number limits the weight of one observation.
        columns, method, score, model, penalty, seed: as for `l1_distance`.

    >>> reweighted = jb.importance_weights(source=x, target=y)
    >>> print(f"{np.average(x, weights=reweighted.weights):.0f} {reweighted.weights.mean():.1f}")
    1 1.0
    >>> bool(np.allclose(reweighted(x[:3]), reweighted.weights[:3]))
    True
    """
    if cap not in (None, "auto") and not (isinstance(cap, numbers.Real) and float(cap) >= 1):
        raise ValueError(f'Weights have mean 1, so cap must be at least 1, or "auto"; got {cap!r}.')
    inputs = Inputs.of({"source": source, "target": target}, columns, in_order=model is not None)
    (q, p), encoding = inputs.samples, inputs.encoding  # The ratio is p / q, target over source.
    options, rng = FitOptions(method, score, model, penalty), generator(seed)
    is_default = not (method or score or model)
    ratio, evaluation = options.fit_ratio(on_source_grid(p, q, rng) if is_default else p, q, rng)
    logs = np.clip(evaluate(ratio, q.points), -LARGEST_LOG, LARGEST_LOG)
    ceiling = _best_ceiling(logs, q) if cap == "auto" else LARGEST_LOG
    uncapped_size, logs = reweighted_size(q, np.exp(logs)), np.minimum(logs, ceiling)

    tilt = None
    if is_default:
        goal = without_far_values(p, q, rng)
        tilt, tilts = fit_tilt(encoding, q, goal, np.exp(logs), uncapped_size, rng)
        logs = logs + tilts

    # The user's cap is on the final weight of an observation, which includes its design weight.
    limit, design = np.inf if cap in (None, "auto") else float(cap), q.weights * len(logs)
    scale = 1 if q.are_counts else design
    ratios = np.exp(np.maximum(logs - logs.max(), -2 * LARGEST_LOG))
    factor = _factor_under_cap(ratios * scale, q.weights / scale, limit)
    ratios = np.minimum(factor * ratios, limit / scale)

    size, uncovered, note = reweighted_size(q, ratios), uncovered_share(evaluation), ""
    lacking = f"{uncovered:.0%} of the target lies where the source has no rows"
    if uncovered > MOST_UNCOVERED or size < min(FEWEST_EFFECTIVE_ROWS, q.size / 10):
        note = (
            f"The samples barely overlap: {lacking}, and the weights are worth {size:.0f} rows. "
            "They cannot make up for rows that the source lacks."
        )
        warnings.warn(note, stacklevel=3)  # The decorator is a frame between this and the caller.
    elif uncovered >= NOTED_UNCOVERED:
        note = f"{lacking}. No weights can stand in for that part."
    return Weights(
        ratio,
        encoding,
        ties=inputs.ties(),
        weights=inputs.by_given_row(0, ratios * design, 0.0),
        effective_size=size,
        overlap=float(1 - evaluation.pool.mixture @ np.abs(np.tanh(evaluation.values / 2))),
        uncovered=uncovered,
        balance=balance(encoding, q, p, ratios),
        note=note,
        ceiling=ceiling,
        tilt=tilt,
        offset=float(np.log(factor) - logs.max()),
        cap=limit,
    )


def _best_ceiling(logs: np.ndarray, source: Data) -> float:
    """The limit on the log-ratio with the least mean squared error in a standardised outcome.

    The variance is 1 / the effective size. The bias is in proportion to the mass that moves. It is
    least if the weight is on few rows, since their mass then goes to others like them.
    """
    ratios = np.exp(logs)
    mean = (source.weights * ratios).sum()
    bias = LEAST_BIAS + reweighted_size(source, ratios) / source.size

    def error(ceiling: float) -> float:
        capped = np.minimum(ratios, np.exp(ceiling))
        moved = 1 - (source.weights * capped).sum() / mean
        return (bias * moved) ** 2 + 1 / reweighted_size(source, capped)

    return float(min(np.linspace(logs.max(), np.log(mean), 40), key=error))


def _factor_under_cap(ratios: np.ndarray, weights: np.ndarray, cap: float) -> float:
    """The c for which min(c · ratios, cap) has mean 1."""
    if cap * (mean := (weights * ratios).sum()) >= ratios.max():
        return float(1 / mean)
    order = np.argsort(ratios)
    free = np.cumsum((weights * ratios)[order])  # The rows up to each add this to the mean.
    capped = np.cumsum(weights[order][::-1])[::-1] - weights[order]  # The rest have this mass.
    # Each choice of capped rows gives a lower bound on c, and the right choice attains it.
    return float(((1 - cap * capped) / free).max())
