"""The estimators that a config can name, as the functions of (x, y) that any study takes."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from jax import Array

from jaxbreg.batch.uncertainty import uncertainty
from jaxbreg.config import Entry
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import (
    DensityPower,
    Gamma,
    KullbackLeibler,
    Logistic,
    PseudoSpherical,
    Score,
)
from jaxbreg.estimators.l1_distance import l1_distance
from jaxbreg.estimators.permutation.two_sample_test import two_sample_test
from jaxbreg.theory.estimators import corrected_l1, two_step
from jaxbreg.theory.one_of import OneOf
from jaxbreg.theory.robust import difference_auto, ratio_robust


class Recipe(NamedTuple):
    """All that an estimator's name stands for.

    Attributes:
        make: a score's class if there is a `model`, and else a public function of two samples.
            Either takes the config's alpha.
        alpha: how to read that alpha, if there is one.
        corrected: whether the estimator is told the share of outliers, and divides by 1 − ε.
        model_free: whether it chooses its model for each replicate, and so does not trace.
        level: that of its intervals, if it cannot be chosen.
    """

    make: Callable[..., object]
    model: Model | None = None
    alpha: Callable[[Entry], float] | None = None
    default_alpha: int | None = None
    corrected: bool = False
    model_free: bool = False
    level: float | None = None
    is_test: bool = False


def _distance(**options: Any) -> Recipe:
    return Recipe(partial(l1_distance, **options), model_free=True, level=0.95)


_DIFFERENCE, _RATIO, _NORMAL = GaussianDifference(), ExpQuadraticRatio(), Gaussian()
_SCALED_POWER = Recipe(DensityPower, Scaled(_DIFFERENCE), Entry.odd_alpha)
RECIPES = {
    "difference_power": Recipe(DensityPower, _DIFFERENCE, Entry.odd_alpha),
    "difference_power_scaled": _SCALED_POWER,
    "difference_power_scaled_corrected": _SCALED_POWER._replace(corrected=True),
    "difference_spherical": Recipe(PseudoSpherical, _DIFFERENCE, Entry.odd_alpha),
    "difference_auto": Recipe(difference_auto, alpha=Entry.odd_alpha, default_alpha=1),
    "ratio_power": Recipe(DensityPower, _RATIO, Entry.alpha),
    "ratio_kl": Recipe(KullbackLeibler, _RATIO),
    "ratio_logistic": Recipe(Logistic, _RATIO),
    "ratio_robust": Recipe(ratio_robust),
    "separate_power": Recipe(DensityPower, _NORMAL, Entry.alpha),
    "separate_gamma": Recipe(Gamma, _NORMAL, Entry.alpha),
    "separate_kl": Recipe(KullbackLeibler, _NORMAL),
    "l1_distance": _distance(),
    "l1_distance_auto": _distance(contamination="auto"),
    "kernel_logistic": _distance(method="logistic"),
    **{method: _distance(method=method) for method in ("ulsif", "rulsif", "kliep", "lsdd")},
    "two_sample_test": Recipe(two_sample_test, model_free=True, is_test=True),
}


class Estimator(NamedTuple):
    name: str
    alpha: float | None

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]

    def labels(self, n: int, outliers: int) -> tuple[str, ...]:
        alpha = "" if self.alpha is None else f"{self.alpha:.12g}"
        return self.name, alpha, str(n), str(outliers)

    def corrects(self, other: "Estimator") -> bool:
        """Whether this estimator is `other` with a correction for outliers."""
        plain = self.recipe._replace(corrected=False)
        return self.recipe.corrected and (other.recipe, other.alpha) == (plain, self.alpha)

    def function(
        self, study: Sequence["Estimator"], level: float | None, share: float
    ) -> Callable[..., object]:
        """The function of (x, y), for intervals at this level and this share of outliers."""
        if (model := self.recipe.model) is None:
            return self._with_alpha()
        score = self._score()
        if model is _NORMAL:
            return partial(_separate, score)
        if model.signed:  # Each α would otherwise compile a solver.
            scores = tuple(dict.fromkeys(e._score() for e in study if e.recipe.model is model))
            score = OneOf(scores, scores.index(score))
        return partial(_joint, score, model, level, share if self.recipe.corrected else None)

    def _with_alpha(self) -> Callable[..., object]:
        make = self.recipe.make
        return make if self.alpha is None else partial(make, alpha=self.alpha)

    def _score(self) -> Score:
        score = self._with_alpha()()
        assert isinstance(score, Score)
        return score


def parse_estimators(entry: Entry) -> list[Estimator]:
    """One estimator for each alpha in a config's table."""
    entry.allow(["name", "alpha"])
    recipe = RECIPES[name := entry.get("name").choice(RECIPES)]
    if recipe.alpha is not None:
        alphas = entry.get("alpha", recipe.default_alpha).each(recipe.alpha)
        return [Estimator(name, alpha) for alpha in alphas]
    if "alpha" in entry:
        entry.get("alpha").fail(f"does not apply to {name}")
    return [Estimator(name, None)]


def _joint(
    score: Score,
    model: Model,
    level: float | None,
    share: float | None,
    x: Sample | Array,
    y: Sample | Array,
) -> object:
    """One fit to both samples, with the paper's plug-in L1, corrected for any `share`."""

    def corrected(l1: Array) -> Array:
        return l1 if share is None else corrected_l1(l1, share)

    fitted = fit(score, model, x, y)
    estimate = SimpleNamespace(l1=corrected(fitted.l1_plug_in), status=fitted.status)
    if level is None:
        return estimate
    errors = uncertainty(score, model, fitted, x, y, level=level, plug_in=True)
    return estimate, [corrected(end) for end in errors.l1_interval]


def _separate(score: Score, x: Sample | Array, y: Sample | Array) -> Fit:
    return two_step(fit(score, _NORMAL, x), fit(score, _NORMAL, y))
