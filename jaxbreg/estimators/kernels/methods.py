"""The classic kernel methods, with the width and ridge that do best on left-out rows."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.kernels.problem import Witness
from jaxbreg.core.models.kernel import KernelDifference
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import Score
from jaxbreg.core.values import Positive, Signed
from jaxbreg.data.pool import Pool
from jaxbreg.estimators.evaluation import LARGEST_LOG, Evaluation
from jaxbreg.estimators.fitted import STATIC, evaluate
from jaxbreg.estimators.kernels.choice import KernelSum, choose_kernels
from jaxbreg.estimators.named_fit import clipped_log
from jaxbreg.estimators.padded import in_float64

NO_DIFFERENCE = "no difference was found"


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class RelativeLeastSquares(Score):
    """`DensityPower(1)` for the ratio of p to relative · p + (1 − relative) q."""

    relative: float = 0.0

    def data_term(self, g: Signed) -> Array:
        return (2 - self.relative * g.value) * g.value

    def base_term(self, g: Signed) -> Array:
        return (1 - self.relative) * g.value**2


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelLogRatio:
    """`index` is log g or, if linear, g, for g = p / (relative · p + (1 − relative) q)."""

    index: KernelSum
    linear: bool = dataclasses.field(metadata=STATIC)
    relative: float = dataclasses.field(metadata=STATIC)
    name: str = dataclasses.field(metadata=STATIC)

    def describe(self, names: Sequence[str]) -> str:
        return f"{self.name}; {self.index if self.index.weights.any() else NO_DIFFERENCE}"

    def __call__(self, points: Array) -> Array:
        return self.from_index(self.index(points))

    def from_index(self, index: Array) -> Array:
        log = clipped_log(Signed(index) if self.linear else Positive(index))
        if not self.relative:
            return log
        # Near its bound of 1 / relative, g no longer says how large p / q is.
        return log + jnp.log(
            (1 - self.relative) / jnp.maximum(1 - self.relative * jnp.exp(log), 0.02)
        )


def fit_kernel_ratio(
    pool: Pool, rng: np.random.Generator, score: Score, name: str
) -> tuple[KernelLogRatio, Evaluation]:
    """The kernels add up to the ratio under `RelativeLeastSquares`, and otherwise to its log."""
    linear = isinstance(score, RelativeLeastSquares)
    relative = score.relative if isinstance(score, RelativeLeastSquares) else 0.0
    index, found, _, rows, part, held_out = choose_kernels(pool, rng, score, linear)

    def ratio_of(offset: float, weights: np.ndarray) -> KernelLogRatio:
        own = dataclasses.replace(index, offset=offset + linear, weights=weights)
        return KernelLogRatio(own, linear, relative, name)

    best = ratio_of(index.offset, index.weights)
    ratio = best if found else ratio_of(0.0, 0 * index.weights)
    held_out = evaluate(jax.tree_util.Partial(KernelLogRatio.from_index, best), held_out + linear)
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


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class KernelDifferenceFit:
    """p − q is `index` over the volume exp(log_volume)."""

    index: KernelSum
    log_volume: float
    found: bool  # if not, the estimate is 0
    narrowest: bool  # whether the best width was the narrowest tried

    def describe(self, names: Sequence[str]) -> str:
        return f"least-squares density difference; {self.index if self.found else NO_DIFFERENCE}"

    def __call__(self, points: Array) -> Array:
        return self.index(points) * jnp.where(self.found, jnp.exp(-self.log_volume), 0)

    def integrate(self, power: float) -> float:
        """∫ |index|^power dx, over the volume."""
        centres, width, weights = self.index.centres, self.index.width, self.index.weights
        # With this width a kernel is a density, so that θ is the index's own weights.
        unit = (2 * np.pi) ** -0.5
        model, theta = KernelDifference(centres * unit / width, unit), {"weights": weights}
        with in_float64():
            return float(_absolute_power(model, theta, power)) * 2 ** (centres.shape[1] / 2)


@partial(jit, static_argnums=2)
def _absolute_power(model: KernelDifference, theta: Any, power: float) -> Any:
    if power == 2:
        return model.power_integral(theta, 2)
    return model.integrate(theta, lambda g: abs(g.value) ** power)


def fit_kernel_difference(
    pool: Pool, rng: np.random.Generator
) -> tuple[KernelDifferenceFit, Evaluation]:
    index, found, narrowest, rows, part, held_out = choose_kernels(pool, rng, Witness(), True)
    if not index.weights.any():  # for equal samples, any small witness shows the noise
        index = dataclasses.replace(index, weights=1e-12 * np.linspace(-1, 1, len(index.weights)))
    spread = index.scaling.spread[index.scaling.varying]
    log_volume = np.log(spread * index.width * np.pi**0.5).sum()
    evaluation = Evaluation.of(pool, evaluate(index, pool.points), rows, part, held_out)
    return KernelDifferenceFit(index, log_volume, found, narrowest), evaluation._replace(
        rejected=None if found else evaluation.values[rows]
    )
