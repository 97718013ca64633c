"""Fitting by the user's method, score or model, or else by the default model."""

import dataclasses

import jax
import numpy as np

from jaxbreg.core.arguments import Penalty, checked_score
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.kernel import KernelRatio
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import DensityPower, KullbackLeibler, Logistic, Score
from jaxbreg.core.status import Status
from jaxbreg.core.targets import Target
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data, as_samples
from jaxbreg.estimators.fitted import FittedModel, Function, evaluate
from jaxbreg.estimators.kernels.methods import RelativeLeastSquares, fit_kernel_ratio
from jaxbreg.estimators.kernels.telescoping import fit_telescope
from jaxbreg.estimators.learner.learn import learn
from jaxbreg.estimators.padded import in_float64
from jaxbreg.estimators.readout import Evaluation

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
