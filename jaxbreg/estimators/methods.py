"""From what the user named, or did not, to a fitted ratio."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model, Target
from jaxbreg.core.objective import Penalty
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import DensityPower, KullbackLeibler, Logistic, Score
from jaxbreg.core.status import Status
from jaxbreg.estimators.additive.model import fit_additive
from jaxbreg.estimators.copies import merge_copies
from jaxbreg.estimators.data import Data, effective_size
from jaxbreg.estimators.evaluation import LARGEST_LOG, Evaluation, LogRatio
from jaxbreg.estimators.kernel_fits import fit_kernel_ratio
from jaxbreg.estimators.padded import in_tiles
from jaxbreg.estimators.pool import Pool

# Each classic method's name in print, score, and whether its model is linear.
CLASSICS = {
    "ulsif": ("uLSIF", DensityPower(1), True),
    "rulsif": ("relative uLSIF", DensityPower(1), True),
    "kliep": ("KLIEP", KullbackLeibler(), False),
    "logistic": ("kernel logistic regression", Logistic(), False),
}
RULSIF_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Choice:
    """The options that every estimator shares. With none given, the default model is fitted."""

    method: str | None = None
    score: Score | None = None
    model: Model | None = None
    penalty: Penalty = None

    def __post_init__(self) -> None:
        if self.method is not None and self.method not in (*CLASSICS, "lsdd"):
            raise ValueError(f"method must be one of {[*CLASSICS, 'lsdd']}, not {self.method!r}.")
        if self.method and (self.score or self.model):
            raise ValueError("A method fixes the score and the model. Name it, or them.")
        if self.penalty is not None and self.model is None:
            raise ValueError("penalty is for a model that you name. Otherwise the data chooses it.")
        if (
            self.model is not None
            and getattr(self.model, "target", Target.DENSITY) is Target.DENSITY
        ):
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
    ) -> tuple[LogRatio, Evaluation]:
        pool = Pool.of(x, y) if self.model else Pool.of(*merge_copies(x, y))
        if self.is_difference:
            raise ValueError(f"This needs a ratio, and {self.model or 'lsdd'} fits a difference.")
        if self.model is not None:
            ratio = NamedLogRatio(self.fit_model(x, y))
            return ratio, ratio.evaluate(pool)
        if self.method is not None:
            name, score, linear = CLASSICS[self.method]
            return fit_kernel_ratio(
                pool, rng, score, linear, relative * (self.method == "rulsif"), name
            )
        if self.score is not None:
            return fit_kernel_ratio(pool, rng, self.score, False, 0, str(self.score))
        return fit_additive(pool, rng)

    def fit_model(self, x: Data, y: Data) -> "NamedFit":
        assert self.model is not None
        score = self.score_of_model
        with jax.enable_x64(True):
            found = jax.device_get(fit(score, self.model, *as_samples(x, y), penalty=self.penalty))
        if not found.converged:
            status = Status(int(found.status))
            raise ValueError(f"{self.model} could not be fitted. {status.name}: {status.message}.")
        return NamedFit(str(score), found)


def as_samples(*samples: Data) -> list[Sample]:
    """For the core, which reads a size as counts. With one column, a function gets scalars."""
    return [
        Sample(
            points[:, 0] if points.shape[1] == 1 else points,
            weights,
            None if math.isclose(size, effective_size(weights)) else size,
        )
        for points, weights, size in samples
    ]


@dataclasses.dataclass(frozen=True)
class NamedFit:
    """A fit of the user's own choice of model."""

    score: str
    fit: Fit

    def describe(self, names: Sequence[str]) -> str:
        return f"{self.score}; {self.fit.model}"

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return in_tiles(lambda tile: _predict(self.fit, tile), points)


@dataclasses.dataclass(frozen=True)
class NamedLogRatio:
    ratio: NamedFit

    def describe(self, names: Sequence[str]) -> str:
        return self.ratio.describe(names)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.log(np.clip(self.ratio(points), np.exp(-LARGEST_LOG), np.exp(LARGEST_LOG)))

    def evaluate(self, pool: Pool) -> Evaluation:
        fit, pull = self.ratio.fit, 0.0
        if fit.held_out:  # a network is judged on those rows alone
            pool = pool.take(np.flatnonzero(np.concatenate(fit.held_out)))
        else:  # how far a row draws the fit its way, at the mean leverage
            pull = fit.model.freedom(fit.theta) * sum(1 / size for size in pool.sizes) / 2
        values = self(pool.points)
        held_out = values - pull * np.sign(pool.p - pool.q)
        return Evaluation.of(pool, values, np.arange(len(values)), pool, held_out)


_predict: Any = jax.jit(Fit.predict)
