"""The estimators that a study can name."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import jaxbreg as jb
from jaxbreg.applications.config import Entry
from jaxbreg.applications.study.one_of import OneOf
from jaxbreg.core.models.base import Target


class Method(NamedTuple):
    """One batch of fits. Estimators that differ only in their correction share it."""

    score: jb.Score
    model: jb.Model


def fit_all(
    model: jb.Model, scores: Sequence[jb.Score], xs: np.ndarray, ys: np.ndarray
) -> list[jb.Fit]:
    """A batch of fits under each score. A density model gives the two-step estimate."""
    if model.target is Target.DENSITY:
        return [jb.two_step(*(jb.fit_batch(s, model, z) for z in (xs, ys))) for s in scores]
    if model.target is Target.DIFFERENCE:
        scores = [OneOf(tuple(scores), index) for index in range(len(scores))]
    return [jb.fit_batch(score, model, xs, ys) for score in scores]


class Estimator(NamedTuple):
    name: str
    alpha: float | None
    method: Method

    @property
    def corrected(self) -> bool:
        """Whether it is told the share of outliers, and divides by 1 − ε."""
        return self.name.endswith("_corrected")


_SCALED = jb.Scaled(jb.GaussianDifference())

# A score class takes alpha from the config; a score takes none.
RECIPES: dict[str, tuple[Callable[[float], jb.Score] | jb.Score, jb.Model]] = {
    "difference_power": (jb.DensityPower, jb.GaussianDifference()),
    "difference_power_scaled": (jb.DensityPower, _SCALED),
    "difference_power_scaled_corrected": (jb.DensityPower, _SCALED),
    "difference_spherical": (jb.PseudoSpherical, jb.GaussianDifference()),
    "ratio_power": (jb.DensityPower, jb.ExpQuadraticRatio()),
    "ratio_kl": (jb.KullbackLeibler(), jb.ExpQuadraticRatio()),
    "ratio_logistic": (jb.Logistic(), jb.ExpQuadraticRatio()),
    "separate_power": (jb.DensityPower, jb.Gaussian()),
    "separate_gamma": (jb.Gamma, jb.Gaussian()),
    "separate_kl": (jb.KullbackLeibler(), jb.Gaussian()),
}


def parse_estimators(entry: Entry) -> list[Estimator]:
    """One estimator for each alpha in a config's table."""
    entry.allow(["name", "alpha"])
    name = entry.get("name").choice(RECIPES)
    score, model = RECIPES[name]
    if isinstance(score, jb.Score):
        if "alpha" in entry:
            entry.get("alpha").fail(f"does not apply to {name}")
        return [Estimator(name, None, Method(score, model))]

    def with_alpha(item: Entry) -> Estimator:
        alpha = item.number(positive=True)
        if model.target is Target.DIFFERENCE and alpha % 2 != 1:
            item.fail(f"must be an odd integer for a density difference, not {alpha:g}")
        return Estimator(name, alpha, Method(score(alpha), model))

    return entry.get("alpha").each(with_alpha)
