"""The density ratio p / q, as a function of new points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.estimators.evaluation import LARGEST_LOG, LogRatio
from jaxbreg.estimators.inputs import Inputs, generator, new_points
from jaxbreg.estimators.methods import RULSIF_SHARE, FitOptions
from jaxbreg.estimators.printing import summary
from jaxbreg.estimators.tables.encoding import Encoding


@dataclasses.dataclass(frozen=True, repr=False)
class DensityRatio:
    """Call it on points (m,) or (m, d) for m finite, positive ratios. `log` gives their logs."""

    fitted: LogRatio
    encoding: Encoding
    relative: float
    ties: Sequence[np.ndarray] = ()  # each column's repeated values

    @property
    def method(self) -> str:
        return self.fitted.describe(self.encoding.names)

    def log(self, points: Any) -> np.ndarray:
        at = new_points(points, self.encoding, self.ties)
        log = np.clip(self.fitted(at), -LARGEST_LOG, LARGEST_LOG)
        return log - np.log1p(self.relative * np.expm1(log))

    def __call__(self, points: Any) -> np.ndarray:
        return np.exp(self.log(points))

    def __repr__(self) -> str:
        below = f"({self.relative:g} p + {1 - self.relative:g} q)" if self.relative else "q"
        return summary(f"Density ratio p / {below}", self.method, left_out=self.encoding.left_out)


def density_ratio(
    numerator: Any,
    denominator: Any,
    *,
    columns: Sequence[str] | None = None,
    relative: float | None = None,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> DensityRatio:
    """Estimate p / q from draws of p and of q.

    Args:
        numerator, denominator: arrays of shape (n,) or (n, d), weighted `Sample`s or tables.
        relative: a share α, for p / (αp + (1 − α)q), which is at most 1 / α. It is 0 by default,
            and 0.1 for "rulsif".
        columns, method, score, model, penalty, seed: as for `l1_distance`.

    >>> ratio = jb.density_ratio(x, y)
    >>> ratio([0.0, 0.5, 1.0]).round(1)
    array([1.7, 1. , 0.6])
    """
    share = RULSIF_SHARE * (method == "rulsif") if relative is None else float(relative)
    if not 0 <= share < 1:
        raise ValueError(f"relative is a share, at least 0 and below 1; got {relative}.")
    given = {"numerator": numerator, "denominator": denominator}
    inputs = Inputs.of(given, columns, in_order=model is not None)
    x, y = inputs.samples
    fitted, _ = FitOptions(method, score, model, penalty).fit_ratio(x, y, generator(seed), share)
    return DensityRatio(fitted, inputs.encoding, share, inputs.ties())
