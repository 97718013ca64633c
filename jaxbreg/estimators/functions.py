"""Density ratios and differences, as functions of new points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.core.models.base import Model
from jaxbreg.core.objective import Penalty
from jaxbreg.core.scores import Score
from jaxbreg.estimators.copies import merge_copies
from jaxbreg.estimators.evaluation import LARGEST_LOG, LogRatio
from jaxbreg.estimators.inputs import Inputs, checked_pair, generator, new_points
from jaxbreg.estimators.kernel_fits import KernelDifferenceFit, fit_kernel_difference
from jaxbreg.estimators.methods import RULSIF_SHARE, Choice, NamedFit
from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.summary import summary
from jaxbreg.estimators.tables.encoding import Encoding


@dataclasses.dataclass(frozen=True, repr=False)
class DensityRatio:
    """Call it on points (m,) or (m, d) for m finite, positive ratios. `log` gives their logs."""

    fitted: LogRatio
    encoding: Encoding
    relative: float
    ties: Sequence[np.ndarray] = ()  # each column's repeated values

    @property
    def method(self) -> str:
        return self.fitted.describe(self.encoding.names)

    def log(self, points: Any) -> np.ndarray:
        at = new_points(points, self.encoding, self.ties)
        log = np.clip(self.fitted(at), -LARGEST_LOG, LARGEST_LOG)
        return log - np.log1p(self.relative * np.expm1(log))

    def __call__(self, points: Any) -> np.ndarray:
        return np.exp(self.log(points))

    def __repr__(self) -> str:
        below = f"({self.relative:g} p + {1 - self.relative:g} q)" if self.relative else "q"
        return summary(f"Density ratio p / {below}", self.method, left_out=self.encoding.left_out)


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
    fitted, _ = Choice(method, score, model, penalty).fit_ratio(x, y, generator(seed), share)
    return DensityRatio(fitted, inputs.encoding, share, inputs.ties())


@dataclasses.dataclass(frozen=True, repr=False)
class DensityDifference:
    """Call it on points (m,) or (m, d) for m values of p − q, in the data's units."""

    fitted: KernelDifferenceFit | NamedFit
    encoding: Encoding

    @property
    def method(self) -> str:
        return self.fitted.describe(self.encoding.names)

    def __call__(self, points: Any) -> np.ndarray:
        return self.fitted(new_points(points, self.encoding))

    def __repr__(self) -> str:
        return summary("Density difference p - q", self.method, left_out=self.encoding.left_out)


def density_difference(
    x: Any,
    y: Any,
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
    choice = Choice(method, score, model, penalty)
    choice.require_difference()
    first, second, encoding = checked_pair(x, y, columns, in_order=model is not None)
    if model is not None:
        return DensityDifference(choice.fit_model(first, second), encoding)
    fitted, _ = fit_kernel_difference(Pool.of(*merge_copies(first, second)), generator(seed))
    return DensityDifference(fitted, encoding)
