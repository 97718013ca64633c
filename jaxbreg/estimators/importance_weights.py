"""Weights that give one sample the distribution of another."""

import dataclasses
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.estimators.balance import calibrated, imbalance, reweighted_size
from jaxbreg.estimators.coverage import uncovered_share
from jaxbreg.estimators.data import Data
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.inputs import Inputs, generator
from jaxbreg.estimators.methods import FitOptions
from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.printing import summary
from jaxbreg.estimators.scaling import Scaling

# Past either limit, the weighted source does not represent the target, and a warning is issued.
MOST_UNCOVERED, FEWEST_ROWS = 0.3, 10
# A little under a tenth, so that the target's sampling noise does not hide a tenth.
NOTED_UNCOVERED = 0.08


@dataclasses.dataclass(frozen=True, repr=False)
class Weights:
    """Importance weights.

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
    balance: dict[str, tuple[float, float]]
    overlap: float
    uncovered: float
    method: str
    note: str
    left_out: list[str]

    def __repr__(self) -> str:
        head = (
            f"Importance weights for {len(self.weights):,} rows: effective size "
            f"{self.effective_size:,.0f}, largest {self.weights.max():.3g}, "
            f"overlap {self.overlap:.0%}"
        )
        return summary(head, self.method, self.note, left_out=self.left_out)


def importance_weights(
    *,
    source: Any,
    target: Any,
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
        cap: the largest weight allowed, at least 1, or None. "auto" lowers the few largest
            where that gains more in effective size than it loses in the columns' balance. For
            a table of counts it limits the weight of one observation.
        columns, method, score, model, penalty, seed: as for `l1_distance`.

    >>> found = jb.importance_weights(source=x, target=y)
    >>> print(f"{np.average(x, weights=found.weights):.0f} {found.weights.mean():.1f}")
    1 1.0
    """
    if cap not in (None, "auto") and not (isinstance(cap, numbers.Real) and float(cap) >= 1):
        raise ValueError(f'Weights have mean 1, so cap must be at least 1, or "auto"; got {cap!r}.')
    inputs = Inputs.of({"source": source, "target": target}, columns, in_order=model is not None)
    (given, wanted), encoding = inputs.samples, inputs.encoding
    options = FitOptions(method, score, model, penalty)
    ratio, evaluation = options.fit_ratio(wanted, given, generator(seed))
    logs = evaluate(ratio, given.points)
    ratios = np.exp(np.maximum(logs - logs.max(), -2 * LARGEST_LOG))
    ratios /= given.weights @ ratios
    limit = _best_cap(ratios, given, wanted) if cap == "auto" else float(cap or np.inf)
    # A cap that the user gives is on the final weight of an observation, own weight included.
    own = given.weights * len(ratios)
    scale = 1 if cap == "auto" or given.are_counts else own

    def capped(ratios: np.ndarray) -> np.ndarray:
        return _capped(ratios * scale, given.weights / scale, limit) / scale

    ratios, uncovered = capped(ratios), uncovered_share(evaluation)
    if (
        not (method or score or model)
        and evaluation.rejected is None
        and uncovered <= MOST_UNCOVERED
    ):
        ratios = capped(calibrated(encoding, given, wanted, ratios))

    size, note = reweighted_size(given, ratios), ""
    lacking = f"{uncovered:.0%} of the target lies where the source has no rows"
    if uncovered > MOST_UNCOVERED or size < min(FEWEST_ROWS, given.size / 10):
        note = (
            f"The samples barely overlap: {lacking}, and the weights are worth {size:.0f} rows. "
            "They cannot make up for rows that the source lacks."
        )
        warnings.warn(note, stacklevel=2)
    elif uncovered >= NOTED_UNCOVERED:
        note = f"{lacking}. No weights can stand in for that part."
    before, after = (imbalance(encoding, given, wanted, r) for r in (np.ones(len(ratios)), ratios))
    return Weights(
        weights=inputs.by_given_row(0, ratios * own, 0.0),
        effective_size=size,
        balance={n: (before[n], after[n]) for n in sorted(before, key=lambda n: -before[n])},
        overlap=float(1 - evaluation.pool.mixture @ np.abs(np.tanh(evaluation.values / 2))),
        uncovered=uncovered,
        method=ratio.describe(encoding.names),
        note=note,
        left_out=encoding.left_out,
    )


def _best_cap(ratios: np.ndarray, source: Data, target: Data) -> float:
    """The cap with the least mean squared error in the columns' standardised means.

    Means do not show every difference, so the cap may move at most 1 / √(the target's size) of
    the mass, which is about the target's own sampling error.
    """
    pool = Pool.of(target, source)
    _, some = pool.thinned(generator(0))
    z = np.clip(Scaling.of(some.points, some.mixture)(pool.points), -5, 5)
    z -= pool.p @ z
    # A column may be constant in the target, so a little of the source's variance is added.
    variance, z = (pool.p + pool.q / 100) @ z**2 + 1e-12, z[len(target.points) :]

    def error(cap: float) -> float:
        capped = _capped(ratios, source.weights, cap)
        gaps = ((source.weights * capped) @ z) ** 2 / variance
        return gaps.sum() / max(len(gaps), 1) + 1 / reweighted_size(source, capped)

    caps = np.geomspace(max(ratios.max(), 1), 1, 40)[1:]
    allowed = (c for c in caps if source.weights @ np.maximum(ratios - c, 0) <= target.size**-0.5)
    return min([np.inf, *allowed], key=error)


def _capped(ratios: np.ndarray, weights: np.ndarray, cap: float) -> np.ndarray:
    """min(c · ratios, cap), with the c that keeps their mean at 1."""
    if cap >= ratios.max():
        return ratios
    order = np.argsort(ratios)
    free = np.cumsum((weights * ratios)[order])  # the mean of those up to each row
    capped = np.cumsum(weights[order][::-1])[::-1] - weights[order]  # the mass above it
    # Each choice of capped rows gives a lower bound on c, and the right choice attains it.
    return np.minimum(ratios * max(((1 - cap * capped) / free).max(), 1), cap)
