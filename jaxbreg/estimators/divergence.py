"""Distances and divergences between two samples."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.batch.uncertainty import uncertainty
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.gaps import grid_note
from jaxbreg.data.groups import dependence_note
from jaxbreg.data.inputs import checked_pair, generator
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data, as_samples
from jaxbreg.data.scaling import without_outliers
from jaxbreg.estimators import readout
from jaxbreg.estimators.fitted import FittedModel, Function, summary
from jaxbreg.estimators.kernel_methods import difference_norm
from jaxbreg.estimators.ratios import FitOptions
from jaxbreg.estimators.readout import (
    JENSEN_SHANNON,
    KL,
    L1,
    PEARSON,
    SQUARED_HELLINGER,
    Estimate,
    Phi,
)
from jaxbreg.estimators.telescoping import Telescope, kl_of_chain

# Each divergence's name in print, its φ, and what turns E_q φ(r) into it.
NAMED: dict[str, tuple[str, Phi, Callable[[float], float]]] = {
    "l1": ("L1 distance", L1, float),
    "kl": ("Kullback-Leibler divergence", KL, float),
    "js": ("Jensen-Shannon divergence", JENSEN_SHANNON, float),
    "pearson": ("Pearson divergence", PEARSON, float),
    "hellinger": ("Hellinger distance", SQUARED_HELLINGER, math.sqrt),
}


@dataclasses.dataclass(frozen=True, repr=False)
class Distance:
    """An estimate of a distance or a divergence. `float(distance)` is its value.

    Attributes:
        value: the estimate, which is never negative. Unless `bounded`, the truth may be far more.
        interval: a 95% interval. Its upper end is infinite where the data cannot bound it.
        name, method: what was estimated, and the score and model that were chosen.
        contamination: the shares of x and of y that were set aside.
        note: why the value cannot be bounded, the rows may not be independent, or L1 is large
            although the values moved little; or "".
        left_out: the columns taken for identifiers or free text.
    """

    value: float
    interval: tuple[float, float]
    name: str
    method: str
    contamination: tuple[float, float]
    note: str
    left_out: list[str]

    @property
    def bounded(self) -> bool:
        return self.interval[1] < math.inf

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        low, high = self.interval
        lines = [f"{self.name} {self.value:.3g}, 95% interval {low:.3g} to {high:.3g}", self.method]
        if any(self.contamination):
            lines.append("set aside {:.1%} of x and {:.1%} of y".format(*self.contamination))
        return summary(*lines, self.note, left_out=self.left_out)


def l1_distance(
    x: object,
    y: object,
    *,
    columns: Sequence[str] | None = None,
    groups: object = None,
    contamination: float | str = 0.0,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> Distance:
    """Estimate ∫|p − q|, which is from 0 to 2, with a 95% interval.

    Args:
        x, y: draws from p and q, as arrays of shape (n,) or (n, d), weighted `Sample`s, or
            pandas, polars or pyarrow tables.
        columns: those of the tables to use. By default, all but identifiers and free text.
        groups: labels for the rows of x and of y, as a pair of shapes (n,) and (m,), or the name
            of a column. Rows with one label may depend on each other.
        contamination: the most far-lying mass to set aside from each sample, or "auto" for all
            of it. By default every row counts.
        method: a classic kernel method: "ulsif", "rulsif", "kliep", "logistic" or "lsdd". Or
            "telescoping", a chain of ratios for samples that barely overlap.
        score: a score, to fit to `model`, or else to a cross-validated `KernelRatio`.
        model, penalty: a ratio or difference model, and its penalty, as for `fit`. A model gets
            a table's columns in the order of `columns`, or else of x.
        seed: for the choice of kernel centres, directions and subsamples.

    >>> distance = jb.l1_distance(x, y)
    >>> print(f"{distance.value:.1f}", distance.interval[0] < 0.766 < distance.interval[1])
    0.8 True
    """
    return divergence(
        x,
        y,
        "l1",
        columns=columns,
        groups=groups,
        contamination=contamination,
        method=method,
        score=score,
        model=model,
        penalty=penalty,
        seed=seed,
    )


@one_blas_thread()
def divergence(
    x: object,
    y: object,
    kind: str | Callable[[Any], Any] = "kl",
    *,
    columns: Sequence[str] | None = None,
    groups: object = None,
    contamination: float | str = 0.0,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> Distance:
    """Estimate a divergence of p from q. The other arguments are as for `l1_distance`.

    Args:
        kind: "kl" for KL(p‖q) or "js", both in nats; "pearson" for ∫(r − 1)² q; "hellinger" for
            √(1 − ∫√(pq)); "l2", "l1.5" and so on for (∫|p − q|^s)^(1/s) in the data's units; or
            a convex function φ of an array of ratios r = p / q, with φ(1) = 0, for ∫ φ(r) q.

    >>> print(f"{jb.divergence(x, y, 'kl').value:.1f}")
    0.6
    >>> jb.divergence(x, y + 20, "kl").bounded
    False
    """
    options = FitOptions(method, score, model, penalty)
    *samples, encoding = checked_pair(x, y, columns, in_order=model is not None, groups=groups)
    (x, x_share), (y, y_share) = (without_outliers(sample, contamination) for sample in samples)
    dependence = dependence_note(x, y)
    name, fitted, (value, low, high, note) = _estimate(x, y, kind, options, generator(seed))
    if name == "L1 distance":
        note = f"{note} {grid_note(value, Pool(x, y), encoding, generator(seed))}".strip()
    how, note = fitted.describe(encoding.names), f"{note} {dependence}".strip()
    return Distance(value, (low, high), name, how, (x_share, y_share), note, encoding.left_out)


def _estimate(
    x: Data, y: Data, kind: Any, options: FitOptions, rng: np.random.Generator
) -> tuple[str, Function, Estimate]:
    """The name of what is estimated, the fit, and the estimate."""
    power = _power(kind)
    if power == 1 and options.model is not None:
        return "L1 distance", *_l1_of_model(x, y, options)
    if power > 1 or (power == 1 and options.is_difference):
        options.require_difference()
        if options.model is not None:
            raise ValueError("An L_s distance with s above 1 fits its own kernels. Name no model.")
        return f"L{power:g} distance", *difference_norm(power, Pool(*merge_copies(x, y)), rng)
    name, phi, finish = (
        ("Divergence", Phi(kind), float)
        if callable(kind)
        else NAMED["l1" if power else kind.lower()]
    )
    ratio, evaluation = options.fit_ratio(x, y, rng)
    if isinstance(ratio, Telescope) and phi is KL:
        return name, ratio, kl_of_chain(ratio, evaluation)
    return name, ratio, readout.from_ratio(phi, evaluation).map(finish)


def _power(kind: Any) -> float:
    """s for an L_s distance, and 0 for any other kind."""
    if callable(kind):
        return 0
    if (named := re.fullmatch(r"l(\d+(\.\d+)?)", str(kind).lower())) and 1 <= float(named[1]) <= 20:
        return float(named[1])
    if str(kind).lower() not in NAMED:
        raise ValueError(
            f'kind must be one of {[*NAMED]}, "l" and a power up to 20 such as "l2", or a convex '
            f"function; got {kind!r}."
        )
    return 0


def _l1_of_model(x: Data, y: Data, options: FitOptions) -> tuple[FittedModel, Estimate]:
    function, fit = options.fit_model(x, y)
    if np.isnan(fit.l1):
        raise ValueError(f'{options.model} has no L1 beyond two columns. Use method="lsdd".')
    assert options.model is not None
    with jax.enable_x64(True):
        errors = uncertainty(
            options.score_of_model,
            options.model,
            fit,
            *as_samples(x, y),
            penalty=options.penalty,
        )
        low, high = np.asarray(errors.l1_interval)
    value, pool = float(fit.l1), Pool(x, y)
    widening = np.sqrt(pool.design_effects().max())
    low, high = (value + widening * (end - value) for end in (low, high))
    return function, Estimate.within(value, low, high, 2)
