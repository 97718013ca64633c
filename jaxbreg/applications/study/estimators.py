"""The estimators that a study can name."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jaxbreg as jb
from jaxbreg.applications.config import Entry
from jaxbreg.applications.one_of import OneOf
from jaxbreg.core.batch.driver import Strategy
from jaxbreg.core.models.base import Target

_SCALED = jb.Scaled(jb.GaussianDifference())

# A route is a model, or a function that chooses its own. It comes with a score, or with a
# function that makes one from the config's alpha.
Route = jb.Model | Callable[..., jb.RobustFit]
RECIPES: dict[str, tuple[Callable[[float], jb.Score] | jb.Score, Route]] = {
    "difference_power": (jb.DensityPower, jb.GaussianDifference()),
    "difference_power_scaled": (jb.DensityPower, _SCALED),
    "difference_power_scaled_corrected": (jb.DensityPower, _SCALED),
    "difference_spherical": (jb.PseudoSpherical, jb.GaussianDifference()),
    "difference_auto": (jb.DensityPower, jb.difference_auto),
    "ratio_power": (jb.DensityPower, jb.ExpQuadraticRatio()),
    "ratio_kl": (jb.KullbackLeibler(), jb.ExpQuadraticRatio()),
    "ratio_logistic": (jb.Logistic(), jb.ExpQuadraticRatio()),
    "ratio_robust": (jb.Brier(), jb.ratio_robust),
    "separate_power": (jb.DensityPower, jb.Gaussian()),
    "separate_gamma": (jb.Gamma, jb.Gaussian()),
    "separate_kl": (jb.KullbackLeibler(), jb.Gaussian()),
}


class Method(NamedTuple):
    """One batch of fits. Estimators that differ only in their correction share it."""

    score: jb.Score
    route: Route


class Estimator(NamedTuple):
    name: str
    alpha: float | None
    method: Method

    @property
    def corrected(self) -> bool:
        """Whether it is told the share of outliers, and divides by 1 − ε."""
        return self.name.endswith("_corrected")


class Estimates(NamedTuple):
    """Arrays with a row for each replicate. `interval` is NaN where there is none."""

    l1: np.ndarray
    status: np.ndarray
    interval: np.ndarray


def estimate(
    route: Route, scores: Sequence[Any], xs: Any, ys: Any, level: float | None, strategy: Strategy
) -> list[Estimates]:
    """One route's estimates under each score, with intervals at `level` if it has them."""
    found, fit_batch = [], partial(jb.fit_batch, strategy=strategy)
    for index, score in enumerate(scores):
        fits: jb.Fit | jb.RobustFit
        interval = None
        if not isinstance(route, jb.Model):
            options = {"alpha": score.alpha} if isinstance(score, jb.DensityPower) else {}
            fits = route(xs, ys, batched=True, strategy=strategy, **options)
        elif route.target is Target.DENSITY:
            fits = jb.two_step(fit_batch(score, route, xs), fit_batch(score, route, ys))
        else:
            shared = OneOf(tuple(scores), index) if route.target is Target.DIFFERENCE else score
            fits = fit_batch(shared, route, xs, ys)
            if level is not None:
                errors = jb.uncertainty(shared, route, fits, xs, ys, level=level, plug_in=True)
                interval = errors.l1_interval
        ends = np.full((len(fits.l1), 2), np.nan) if interval is None else np.asarray(interval)
        l1 = fits.l1_plug_in if isinstance(fits, jb.Fit) else fits.l1  # the paper's readout
        found.append(Estimates(np.asarray(l1), np.asarray(fits.status), ends))
    return found


def parse_estimators(entry: Entry) -> list[Estimator]:
    """One estimator for each alpha in a config's table."""
    entry.allow(["name", "alpha"])
    name = entry.get("name").choice(RECIPES)
    score, route = RECIPES[name]
    if isinstance(score, jb.Score):
        if "alpha" in entry:
            entry.get("alpha").fail(f"does not apply to {name}")
        return [Estimator(name, None, Method(score, route))]

    def with_alpha(item: Entry) -> Estimator:
        alpha = item.odd_integer() if name.startswith("difference") else item.number(positive=True)
        return Estimator(name, alpha, Method(score(alpha), route))

    return entry.get("alpha", 1 if route is jb.difference_auto else None).each(with_alpha)
