"""The classic kernel methods, with the width and ridge that do best on left-out rows."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.arguments import checked_score
from jaxbreg.core.compiling import jit
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio
from jaxbreg.core.scores import DensityPower, Score
from jaxbreg.core.values import Positive, Signed
from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.fitted import STATIC, evaluate
from jaxbreg.estimators.kernel_grid import CENTRES, RIDGES, Candidate, Grid
from jaxbreg.estimators.named_fit import clipped_log
from jaxbreg.estimators.padded import LinearSolver
from jaxbreg.estimators.pool import Pool
from jaxbreg.estimators.scaling import Scaling

NO_DIFFERENCE = "no difference was found"

_overlaps = jit(KernelDifference.overlaps, static_argnums=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KernelSum:
    """offset + Σ weights · kernels, in standardised columns."""

    scaling: Scaling
    centres: np.ndarray
    width: float
    ridge: float
    offset: float
    weights: np.ndarray

    def __str__(self) -> str:
        return (
            f"{len(self.centres)} kernels of width {self.width:.2g} standard deviations, "
            f"ridge {self.ridge:.2g}"
        )

    def __call__(self, points: Array) -> Array:
        if not self.scaling.kept:  # every column is constant
            return jnp.full(len(points), self.offset + self.weights.sum())
        kernels = KernelRatio(self.centres, self.width).kernels(self.scaling(points))
        return self.offset + kernels @ self.weights


@jax.tree_util.register_dataclass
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
    pool: Pool, rng: np.random.Generator, score: Score, linear: bool, relative: float, name: str
) -> tuple[KernelLogRatio, Evaluation]:
    checked_score(score, KernelRatio(np.zeros(CENTRES), 1, linear))
    grid = Grid.of(pool, rng)
    part, link = grid.part, Signed if linear else Positive
    base = relative * part.p + (1 - relative) * part.q

    def path(width: float) -> Iterator[Candidate]:
        features = np.hstack([np.ones((len(part.p), 1)), grid.kernels(width)])
        solve = LinearSolver(score, link, features, part.p, base, part.observation_share)
        shrunk = np.diag(np.arange(features.shape[1]) > 0) * (np.var(features, 0).mean() + 1e-9)
        constant = fit = solve(shrunk * 1e12, np.eye(features.shape[1])[0] * linear)
        for ridge in RIDGES:
            fit = solve(ridge * shrunk, fit.theta)
            yield Candidate(width, ridge, fit, fit.held_out_score - constant.held_out_score)

    (width, ridge, fit, *_), found = grid.best(path)
    theta = fit.theta if found else np.eye(len(fit.theta))[0] * linear
    index = KernelSum(grid.scaling, grid.centres, width, ridge, theta[0], theta[1:])
    ratio = KernelLogRatio(index, linear, relative, name)
    logs = jax.tree_util.Partial(KernelLogRatio.from_index, ratio)
    evaluation = Evaluation.of(
        pool, evaluate(ratio, pool.points), grid.rows, part, evaluate(logs, fit.held_out)
    )
    return ratio, evaluation._replace(rejected=None if found else evaluate(logs, fit.index))


@jax.tree_util.register_dataclass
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
        with jax.enable_x64(True):
            return float(_absolute_power(model, theta, power)) * 2 ** (centres.shape[1] / 2)


@partial(jit, static_argnums=2)
def _absolute_power(model: KernelDifference, theta: Any, power: float) -> Any:
    if power == 2:
        return model.power_integral(theta, 2)
    return model.integrate(theta, lambda g: abs(g.value) ** power)


def fit_kernel_difference(
    pool: Pool, rng: np.random.Generator
) -> tuple[KernelDifferenceFit, Evaluation]:
    """The score is quadratic, so the solver's first step is the closed form."""
    grid = Grid.of(pool, rng)
    part, (k, d) = grid.part, grid.centres.shape
    centring, signed = np.eye(k) - 1 / k, part.p - part.q

    def path(width: float) -> Iterator[Candidate]:
        model = KernelDifference(grid.centres, width)
        with jax.enable_x64(True):
            gram = centring @ np.asarray(_overlaps(model, np.float64)) @ centring
        features = grid.kernels(width) @ centring
        solve = LinearSolver(
            DensityPower(1), Signed, features, signed, 0 * signed, part.observation_share
        )
        shrunk = (np.diag(gram).mean() + 1e-9) * np.eye(k)
        for ridge in RIDGES:
            fit = solve(2 * gram + ridge * shrunk, np.zeros(k))
            scores = fit.held_out_score + part.mixture * (fit.theta @ gram @ fit.theta)
            # Each width's scores are in units of its own kernel's volume.
            yield Candidate(width, ridge, fit, scores, -d * np.log(width))

    (width, ridge, fit, *_), found = grid.best(path)
    index = KernelSum(grid.scaling, grid.centres, width, ridge, 0, centring @ fit.theta)
    log_volume = np.log(grid.scaling.spread[grid.scaling.varying] * width * np.pi**0.5).sum()
    difference = KernelDifferenceFit(index, log_volume, found, width == grid.widths[-1])
    evaluation = Evaluation.of(pool, evaluate(index, pool.points), grid.rows, part, fit.held_out)
    return difference, evaluation._replace(rejected=None if found else fit.index)
