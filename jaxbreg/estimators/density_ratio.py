"""The density ratio p / q, as a function of new points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.data.inputs import Inputs, generator
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.fitted import STATIC, Fitted
from jaxbreg.estimators.fitted_model import FittedModel
from jaxbreg.estimators.learner.terms import ChosenTerms, TermSum
from jaxbreg.estimators.methods import RULSIF_SHARE, FitOptions
from jaxbreg.estimators.printing import summary


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DensityRatio(Fitted):
    """Call it on points (m,) or (m, d) for m finite, positive ratios. `log` gives their logs."""

    relative: float = dataclasses.field(metadata=STATIC)

    @property
    def model(self) -> Model:
        """For arrays, the terms that the search chose, as a `Model` for `fit` and its kin.

        >>> jb.fit(jb.Brier(), jb.density_ratio(x, y).model, x, y).converged.item()
        True
        """
        if self.encoding.by_name or any(field.origin for field in self.encoding.fields):
            raise AttributeError(
                "model needs a ratio that was fitted to arrays of floats, as `jb.fit` takes them. "
                "This one encodes the columns of a table, or very large integers."
            )
        if isinstance(self.function, TermSum):
            return ChosenTerms(jax.device_get(self.function), len(self.encoding.names))
        if isinstance(self.function, FittedModel) and self.function.tuning is None:
            return self.function.model
        raise AttributeError(
            "model needs the default method, or a model that you named. For a model of kernels, "
            "use jb.kernel_fit."
        )

    def log(self, points: Any) -> Any:
        log = self._values(points).clip(-LARGEST_LOG, LARGEST_LOG)
        xp = log.__array_namespace__()
        return log - xp.log1p(self.relative * xp.expm1(log)) if self.relative else log

    def __call__(self, points: Any) -> Any:
        log = self.log(points)
        return log.__array_namespace__().exp(log)

    def __repr__(self) -> str:
        below = f"({self.relative:g} p + {1 - self.relative:g} q)" if self.relative else "q"
        return summary(f"Density ratio p / {below}", self.method, left_out=self.encoding.left_out)


@one_blas_thread()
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
    return DensityRatio(fitted, inputs.encoding, share, ties=inputs.ties())
