"""The estimators that a config can name, as the functions of (x, y) that any study takes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.config import Entry
from jaxbreg.core.arguments import checked_method, checked_solver
from jaxbreg.core.fit import fit_values
from jaxbreg.core.inference.linearised import Arguments
from jaxbreg.core.inference.sandwich import normal_quantile, sandwich
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import jit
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
from jaxbreg.studies.configs.kept import kept
from jaxbreg.studies.outcome import Fields
from jaxbreg.theory.estimators import OneOf, corrected_l1, difference_auto, ratio_robust, two_step


class Recipe(NamedTuple):
    """All that an estimator's name stands for.

    Attributes:
        make: a score's class if there is a `model`, and else a public function of two samples.
            Either takes the config's alpha.
        alpha: how to read that alpha, if there is one.
        model_free: whether it chooses its model for each replicate, and so does not trace.
        level: that of its intervals, if it cannot be chosen.
    """

    make: Callable[..., object]
    model: Model | None = None
    alpha: Callable[[Entry], float] | None = None
    default_alpha: int | None = None
    model_free: bool = False
    level: float | None = None
    is_test: bool = False


# These two import the model-free estimators on first use, which a parametric study is spared.
def _l1_distance(x: Array, y: Array, **options: Any) -> object:
    from jaxbreg.estimators.divergence import l1_distance

    return l1_distance(x, y, **options)


def _two_sample_test(x: Array, y: Array) -> object:
    from jaxbreg.estimators.permutation.two_sample_test import two_sample_test

    return two_sample_test(x, y)


def _distance(**options: Any) -> Recipe:
    return Recipe(partial(_l1_distance, **options), model_free=True, level=0.95)


_DIFFERENCE, _RATIO, _NORMAL = GaussianDifference(), ExpQuadraticRatio(), Gaussian()
_SCALED_POWER = Recipe(DensityPower, Scaled(_DIFFERENCE), Entry.odd_alpha)
RECIPES = {
    "difference_power": Recipe(DensityPower, _DIFFERENCE, Entry.odd_alpha),
    "difference_power_scaled": _SCALED_POWER,
    "difference_power_scaled_corrected": _SCALED_POWER,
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
    "two_sample_test": Recipe(_two_sample_test, model_free=True, is_test=True),
}


class Estimator(NamedTuple):
    name: str
    alpha: float | None

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]

    @property
    def title(self) -> str:
        return self.name if self.alpha is None else f"{self.name}, α = {self.alpha:.12g}"

    @property
    def is_corrected(self) -> bool:
        """Whether it is told the share ε of outliers, and divides another's estimate by 1 − ε."""
        return self != self.uncorrected

    @property
    def uncorrected(self) -> "Estimator":
        return self._replace(name=self.name.removesuffix("_corrected"))

    def function(self, study: Sequence["Estimator"], level: float | None) -> Callable[..., object]:
        """The function of padded samples x and y, with any intervals at this level."""
        if self.recipe.model_free:
            return partial(_on_rows, self._with_alpha())
        if (model := self.recipe.model) is None:
            return partial(_robust, self._with_alpha(), level)
        score = self._score()
        if model is _NORMAL:
            return partial(_separate, score)
        if model.signed:  # Each α would otherwise compile a solver.
            scores = tuple(dict.fromkeys(e._score() for e in study if e.recipe.model is model))
            score = OneOf(scores, scores.index(score))
        return partial(_joint, score, model, level)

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


def corrected(share: float, fields: Fields) -> Fields:
    """An estimate and its interval, corrected for this share of outliers."""
    return {
        name: values if name == "status" else corrected_l1(values, share)
        for name, values in fields.items()
    }


class _PlugIn(NamedTuple):
    l1: Array
    status: Array


_fit_values = jit(fit_values)


def _fit(score: Score, model: Model, samples: tuple[Sample, ...]) -> Fit:
    """`fit` without its derivatives, which take several times as long to trace as its value."""
    solver = checked_solver(None, model, samples, None)
    return _fit_values(score, None, model, solver, samples, None)


def _joint(score: Score, model: Model, level: float | None, x: Sample, y: Sample) -> object:
    """One fit to both samples, with the paper's plug-in L1 and its plain sandwich."""
    checked_score, _, checked_model, samples = checked_method(score, None, model, x, y)
    if level is None:
        return _PlugIn(*kept(_joint_l1, checked_score, checked_model, samples))
    fitted = _fit(checked_score, checked_model, samples)
    arguments = Arguments.checked(score, model, fitted, x, y, None).padded()
    errors, *_ = sandwich(
        arguments, normal_quantile(level), None, matrix_free=False, plug_in=True, plain=True
    )
    return _PlugIn(fitted.l1_plug_in, fitted.status), errors


def _joint_l1(score: Score, model: Model, samples: tuple[Sample, ...]) -> tuple[Array, Array]:
    fitted = _fit(score, model, samples)
    return fitted.l1_plug_in, fitted.status


def _robust(estimator: Callable[..., Any], level: float | None, x: Sample, y: Sample) -> object:
    if level is not None:
        return estimator(x, y, level=level)
    robust = estimator(x, y)
    return _PlugIn(robust.l1, robust.status)


def _separate(score: Score, x: Sample, y: Sample) -> _PlugIn:
    return _PlugIn(*kept(_separate_l1, score, x, y))


def _separate_l1(score: Score, x: Sample, y: Sample) -> tuple[Array, Array]:
    def fit(sample: Sample) -> Fit:
        checked_score, _, model, samples = checked_method(score, None, _NORMAL, sample, None)
        return _fit(checked_score, model, samples)

    # A loop over the two samples compiles one fit, where two calls would compile two.
    fits = lax.map(fit, jax.tree.map(lambda *parts: jnp.stack(parts), x, y))
    joined = two_step(fits[0], fits[1])
    return joined.l1, joined.status


def _on_rows(estimator: Callable[..., object], *samples: Sample) -> object:
    return estimator(*(sample.points[sample.given_weights] for sample in samples))
