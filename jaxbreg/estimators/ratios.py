"""The density ratio p / q and difference p − q, by the user's method, score or model, or ours."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.core.arguments import Penalty, checked_score
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelRatio
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import DensityPower, KullbackLeibler, Logistic, Score
from jaxbreg.core.status import Status
from jaxbreg.core.targets import Target
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.inputs import Inputs, checked_pair, generator
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data, as_samples
from jaxbreg.estimators.fitted import (
    LARGEST_LOG,
    STATIC,
    Fitted,
    FittedModel,
    Function,
    evaluate,
    summary,
)
from jaxbreg.estimators.kernel_methods import (
    RelativeLeastSquares,
    fit_kernel_difference,
    fit_kernel_ratio,
)
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.learner.terms import ChosenTerms, TermSum
from jaxbreg.estimators.padded import in_float64
from jaxbreg.estimators.readout import Evaluation
from jaxbreg.estimators.telescoping import fit_telescope

#: Each classic method has a name in print, and a score.
CLASSICS = {
    "ulsif": ("uLSIF", RelativeLeastSquares()),
    "rulsif": ("relative uLSIF", RelativeLeastSquares()),
    "kliep": ("KLIEP", KullbackLeibler()),
    "logistic": ("kernel logistic regression", Logistic()),
}
METHODS = [*CLASSICS, "lsdd", "telescoping"]
RULSIF_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The options that every estimator shares. With none given, the default model is fitted."""

    method: str | None = None
    score: Score | None = None
    model: Model | None = None
    penalty: Penalty = None

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {self.method!r}.")
        if self.method and (self.score or self.model):
            raise ValueError("A method fixes the score and the model. Name it, or them.")
        if self.penalty is not None and self.model is None:
            raise ValueError("penalty is for a model that you name. Otherwise the data chooses it.")
        if self.model is not None and getattr(self.model, "target", Target.DENSITY).samples == 1:
            raise ValueError(f"model must be a ratio or a difference model, not {self.model!r}.")

    @property
    def is_difference(self) -> bool:
        return self.method == "lsdd" or (
            self.model is not None and self.model.target is Target.DIFFERENCE
        )

    @property
    def score_of_model(self) -> Score:
        return self.score or (DensityPower(1) if self.model and self.model.signed else Logistic())

    def require_difference(self) -> None:
        if (self.method or self.model) and not self.is_difference:
            raise ValueError(
                f"This needs a difference, and {self.model or self.method} fits a ratio."
            )
        if self.model is None and self.score not in (None, DensityPower(1)):
            raise ValueError(f"For a difference under {self.score}, name a model too.")

    def fit_ratio(
        self, x: Data, y: Data, rng: np.random.Generator, relative: float = RULSIF_SHARE
    ) -> tuple[Function, Evaluation]:
        """log(p / q), and its values on the rows. `relative` is the share for "rulsif"."""
        if self.is_difference:
            raise ValueError(f"This needs a ratio, and {self.model or 'lsdd'} fits a difference.")
        if self.model is not None:
            ratio, result = self.fit_model(x, y)
            return ratio, _evaluation(ratio, result, Pool(x, y))
        pool = Pool(*merge_copies(x, y))
        if self.method == "telescoping":
            return fit_telescope(pool, rng)
        if self.method is not None:
            name, score = CLASSICS[self.method]
            score = RelativeLeastSquares(relative) if self.method == "rulsif" else score
            return fit_kernel_ratio(pool, rng, score, name)
        if self.score is not None:
            score = checked_score(self.score, KernelRatio(np.zeros(1), 1))
            return fit_kernel_ratio(pool, rng, score, str(self.score))
        return learn(pool, rng)

    def fit_model(self, x: Data, y: Data) -> tuple[FittedModel, Fit]:
        assert self.model is not None
        score = self.score_of_model
        with in_float64():
            result = fit(score, self.model, *as_samples(x, y), penalty=self.penalty)
            converged, result = bool(result.converged), jax.device_get(result)
        if not converged:
            status = Status(int(result.status))
            raise ValueError(f"{self.model} could not be fitted. {status.name}: {status.message}.")
        if result.held_out and x.groups is not None:
            raise ValueError("A network holds out single rows, so it cannot be used with groups=.")
        extent = np.max([np.abs(s.points - result.frame.centre).max(0) for s in (x, y)], 0)
        return FittedModel.of(f"{score}; {result.model}", result, extent), result


def _evaluation(ratio: FittedModel, result: Fit, pool: Pool) -> Evaluation:
    optimism = 0.0
    if result.held_out:  # A network is evaluated only on rows that it was not trained on.
        pool = Pool(*map(Data.only, pool.samples, map(np.asarray, result.held_out)))
    else:  # This approximates leave-one-out, as AIC does, with every row at the mean leverage.
        sizes = pool.sizes / pool.design_effects().max(0)
        optimism = result.model.parameter_count(result.theta) * sum(1 / size for size in sizes) / 2
    values = evaluate(ratio, pool.points)
    return Evaluation(pool, values, values - optimism * np.sign(pool.p - pool.q))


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
