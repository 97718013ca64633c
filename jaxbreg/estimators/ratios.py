"""The density ratio p / q and the density difference p − q, as functions of new points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.inputs import Inputs, checked_pair, generator
from jaxbreg.data.pool import Pool
from jaxbreg.estimators.fitted import LARGEST_LOG, STATIC, Fitted, FittedModel
from jaxbreg.estimators.kernels.methods import fit_kernel_difference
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

    def log(self, points: object) -> Any:
        log = self._values(points).clip(-LARGEST_LOG, LARGEST_LOG)
        xp = log.__array_namespace__()
        return log - xp.log1p(self.relative * xp.expm1(log)) if self.relative else log

    def __call__(self, points: object) -> Any:
        log = self.log(points)
        return log.__array_namespace__().exp(log)

    def __repr__(self) -> str:
        below = f"({self.relative:g} p + {1 - self.relative:g} q)" if self.relative else "q"
        return summary(f"Density ratio p / {below}", self.method, left_out=self.encoding.left_out)


@one_blas_thread()
def density_ratio(
    numerator: object,
    denominator: object,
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


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DensityDifference(Fitted):
    """Call it on points (m,) or (m, d) for m values of p − q, in the data's units."""

    def __repr__(self) -> str:
        return summary("Density difference p - q", self.method, left_out=self.encoding.left_out)


@one_blas_thread()
def density_difference(
    x: object,
    y: object,
    *,
    columns: Sequence[str] | None = None,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> DensityDifference:
    """Estimate p − q from draws x of p and y of q, by least squares on Gaussian kernels.

    The estimate integrates to zero. The arguments are as for `l1_distance`, but a method or a
    model must be one of differences, and any score other than least squares needs a model.

    >>> difference = jb.density_difference(x, y)
    >>> difference([-0.5, 1.5]).round(1)
    array([ 0.2, -0.2])
    """
    options = FitOptions(method, score, model, penalty)
    options.require_difference()
    first, second, encoding = checked_pair(x, y, columns, in_order=model is not None)
    if model is not None:
        return DensityDifference(options.fit_model(first, second)[0], encoding)
    pool = Pool(*merge_copies(first, second))
    return DensityDifference(fit_kernel_difference(pool, generator(seed)), encoding)
