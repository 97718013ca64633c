"""The estimators that a config can name."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.batch.uncertainty import uncertainty
from jaxbreg.config import Entry
from jaxbreg.core.fit import fit
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.ratio import ExpQuadraticRatio
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import DensityPower, Gamma, KullbackLeibler, Logistic, PseudoSpherical
from jaxbreg.estimators.divergence import Distance
from jaxbreg.estimators.l1_distance import l1_distance
from jaxbreg.estimators.permutation.two_sample_test import two_sample_test
from jaxbreg.theory.corrected_l1 import corrected_l1
from jaxbreg.theory.difference_auto import difference_auto
from jaxbreg.theory.one_of import OneOf
from jaxbreg.theory.ratio_robust import ratio_robust
from jaxbreg.theory.two_step import two_step

_DIFFERENCE, _RATIO, _NORMAL = GaussianDifference(), ExpQuadraticRatio(), Gaussian()


class Context(NamedTuple):
    """What an estimator may know of its study.

    Attributes:
        level: that of the intervals to give, if any.
        share: of outliers in each sample.
        peers: the scores of all the study's estimators of this model.
    """

    level: float | None
    share: float
    peers: Sequence[Any]


def _joint(estimator: "Estimator", context: Context, x: Any, y: Any) -> Any:
    """One fit to both samples, read out as the paper does."""
    score, model = estimator.score, estimator.recipe.model
    if model.signed:  # each α would otherwise compile a solver
        score = OneOf(tuple(context.peers), context.peers.index(score))
    fitted = fit(score, model, x, y)
    found = [fitted.l1_plug_in]
    if context.level is not None:
        errors = uncertainty(score, model, fitted, x, y, level=context.level, plug_in=True)
        found.extend(errors.l1_interval)
    if estimator.recipe.corrected:
        share = np.array([context.share])  # as an array, it is no part of the compiled program
        found = [corrected_l1(value[None], share) for value in found]
    reported = dataclasses.replace(fitted, distances=(found[0], found[0]))
    return reported if context.level is None else (reported, found[1:])


def _separate(estimator: "Estimator", context: Context, x: Any, y: Any) -> Fit:
    return two_step(*(fit(estimator.score, _NORMAL, sample) for sample in (x, y)))


def _call(
    function: Callable[..., Any],
    estimator: "Estimator",
    context: Context,
    x: Any,
    y: Any,
    **given: Any,
) -> Any:
    """A public function of two samples."""
    options = given if estimator.alpha is None else given | {"alpha": estimator.alpha}
    found = function(x, y, **options)
    return found.value if isinstance(found, Distance) and context.level is None else found


class Recipe(NamedTuple):
    """All that a name stands for.

    Attributes:
        score: a score, or its class, which takes the config's alpha.
        alpha: how to read that alpha, if there is one.
        corrected: whether it is told the share of outliers, and divides by 1 − ε.
        model_free: whether it chooses its model for each replicate, and so does not trace.
        level: that of its intervals, if it cannot be chosen.
    """

    run: Callable[..., Any]
    score: Any = None
    model: Any = None
    alpha: Callable[[Entry], float] | None = None
    default_alpha: int | None = None
    corrected: bool = False
    model_free: bool = False
    level: float | None = None
    is_test: bool = False


def _distance(**options: Any) -> Recipe:
    return Recipe(partial(_call, l1_distance, **options), model_free=True, level=0.95)


_SCALED = Recipe(_joint, DensityPower, Scaled(_DIFFERENCE), Entry.odd_integer)
RECIPES = {
    "difference_power": Recipe(_joint, DensityPower, _DIFFERENCE, Entry.odd_integer),
    "difference_power_scaled": _SCALED,
    "difference_power_scaled_corrected": _SCALED._replace(corrected=True),
    "difference_spherical": Recipe(_joint, PseudoSpherical, _DIFFERENCE, Entry.odd_integer),
    "difference_auto": Recipe(
        partial(_call, difference_auto), alpha=Entry.odd_integer, default_alpha=1
    ),
    "ratio_power": Recipe(_joint, DensityPower, _RATIO, Entry.alpha),
    "ratio_kl": Recipe(_joint, KullbackLeibler(), _RATIO),
    "ratio_logistic": Recipe(_joint, Logistic(), _RATIO),
    "ratio_robust": Recipe(partial(_call, ratio_robust)),
    "separate_power": Recipe(_separate, DensityPower, alpha=Entry.alpha),
    "separate_gamma": Recipe(_separate, Gamma, alpha=Entry.alpha),
    "separate_kl": Recipe(_separate, KullbackLeibler()),
    "l1_distance": _distance(),
    "l1_distance_auto": _distance(contamination="auto"),
    "kernel_logistic": _distance(method="logistic"),
    **{method: _distance(method=method) for method in ("ulsif", "rulsif", "kliep", "lsdd")},
    "two_sample_test": Recipe(partial(_call, two_sample_test), model_free=True, is_test=True),
}


class Estimator(NamedTuple):
    name: str
    alpha: float | None

    @property
    def recipe(self) -> Recipe:
        return RECIPES[self.name]

    @property
    def score(self) -> Any:
        kind = self.recipe.score
        return kind(self.alpha) if isinstance(kind, type) else kind

    def corrects(self, other: "Estimator") -> bool:
        """Whether it is `other` with a correction for outliers."""
        plain = self.recipe._replace(corrected=False)
        return self.recipe.corrected and (other.recipe, other.alpha) == (plain, self.alpha)

    def bound(self, study: Sequence["Estimator"], level: float | None, share: float) -> Any:
        """The function of (x, y)."""
        peers = dict.fromkeys(one.score for one in study if one.recipe.model == self.recipe.model)
        return partial(self.recipe.run, self, Context(level, share, list(peers)))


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
