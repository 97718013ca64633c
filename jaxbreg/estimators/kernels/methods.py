"""The classic kernel methods, with the width and ridge that do best on left-out rows."""

import dataclasses
import functools
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxbreg.core.kernels.problem import Witness
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio, linked
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import Score
from jaxbreg.core.values import Signed
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.evaluation import LARGEST_LOG, Evaluation
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.fitted_model import FittedModel, log_ratio
from jaxbreg.estimators.kernels.choice import choose_kernels
from jaxbreg.estimators.padded import in_float64


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeLeastSquares(Score):
    """`DensityPower(1)` for the ratio of p to relative · p + (1 − relative) q."""

    relative: float = 0.0

    def data_term(self, g: Signed) -> Array:
        return (2 - self.relative * g.value) * g.value

    def base_term(self, g: Signed) -> Array:
        return (1 - self.relative) * g.value**2


def fit_kernel_ratio(
    pool: Pool, rng: np.random.Generator, score: Score, name: str
) -> tuple[FittedModel, Evaluation]:
    """The kernels add up to the ratio under `RelativeLeastSquares`, and otherwise to its log."""
    linear = isinstance(score, RelativeLeastSquares)
    relative = score.relative if isinstance(score, RelativeLeastSquares) else 0.0
    scaling, centres, theta, tuning, found, _, rows, part, held_out = choose_kernels(
        pool, rng, score, linear
    )
    model = KernelRatio(centres, tuning[0], linear)
    best = FittedModel(name, model, theta, scaling, relative=relative, tuning=tuning)
    ratio = best if found else _without_difference(best)
    held_out = evaluate(_log_ratio_of_index(linear, relative), held_out)
    values = evaluate(ratio, pool.points)
    excess = _excess(values[rows], part) if found else 0
    evaluation = Evaluation.of(pool, values - excess, rows, part, held_out - excess)
    return ratio, evaluation._replace(rejected=None if found else evaluate(best, part.points))


def _excess(logs: np.ndarray, pool: Pool) -> float:
    """What to take from the log-ratios so that r / (1 + r) has mean 1/2 under (p + q) / 2.

    The true ratio has. KLIEP and uLSIF instead give r mean 1 under q, which leaves r near 1 on a
    sample y that lies apart from x, and so would hide half of a distance.
    """
    low, high = -LARGEST_LOG, LARGEST_LOG
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if pool.mixture @ np.tanh((logs - middle) / 2) > 0 else (low, middle)
        )
    return middle


@functools.cache
def _log_ratio_of_index(linear: bool, relative: float) -> Partial:
    return Partial(lambda index: log_ratio(linked(index, linear), relative))


def _without_difference(best: FittedModel) -> FittedModel:
    return dataclasses.replace(best, theta=jax.tree.map(np.zeros_like, best.theta), log_volume=0.0)


class KernelDifferenceFit(NamedTuple):
    """The best kernel sum for p − q, and what the search learned about it."""

    best: FittedModel
    significant: bool
    narrowest: bool  # whether its width was the narrowest tried

    @property
    def function(self) -> FittedModel:
        """The estimate of p − q, which is 0 unless the best fit is significant."""
        return self.best if self.significant else _without_difference(self.best)

    def integrate(self, power: float) -> float:
        """∫ |f|^power dx over the volume, where f is the best fit times that volume."""
        with in_float64():
            integral = float(_absolute_power(self.best.model, self.best.theta, power))
        # The model's unit of volume is a kernel's integral, and the fit's is that of its square.
        return integral * 2 ** (len(self.best.scaling.kept) / 2)


@partial(jit, static_argnums=2)
def _absolute_power(model: KernelDifference, theta: Any, power: float) -> Any:
    if power == 2:
        return model.power_integral(theta, 2)
    return model.integrate(theta, lambda g: abs(g.value) ** power)


def fit_kernel_difference(
    pool: Pool, rng: np.random.Generator
) -> tuple[KernelDifferenceFit, Evaluation]:
    scaling, centres, theta, tuning, found, narrowest, rows, part, held_out = choose_kernels(
        pool, rng, Witness(), True
    )
    weights, width = theta["weights"], tuning[0]
    if not weights.any():  # for equal samples, any small witness shows the noise
        weights = 1e-12 * np.linspace(-1, 1, len(weights))
    # In these units a kernel's integral is 1, which cannot overflow in many columns.
    unit = width * (2 * np.pi) ** 0.5
    witness = FittedModel(
        "least-squares density difference",
        KernelDifference(centres / unit, width / unit),
        {"weights": weights},
        Scaling(scaling.centre, scaling.spread * unit),
        tuning=tuning,
    )
    evaluation = Evaluation.of(pool, evaluate(witness, pool.points), rows, part, held_out)
    log_volume = float(np.log(scaling.spread[scaling.varying] * width * np.pi**0.5).sum())
    best = dataclasses.replace(witness, log_volume=log_volume)
    return KernelDifferenceFit(best, found, narrowest), evaluation._replace(
        rejected=None if found else evaluation.values[rows]
    )
