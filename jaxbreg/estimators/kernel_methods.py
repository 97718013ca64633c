"""The classic kernel methods, with the width and ridge that do best on held-out rows."""

import dataclasses
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array

from jaxbreg.core.kernels.problem import FOLDS, KernelProblem, Witness, drawn_centres
from jaxbreg.core.kernels.search import SIGNIFICANT_GAIN, Choice, search
from jaxbreg.core.models.base import Theta
from jaxbreg.core.models.kernel import KernelDifference, KernelRatio, linked
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import pad
from jaxbreg.core.values import Signed
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import TINY
from jaxbreg.data.scaling import Scaling, inverse_volume
from jaxbreg.estimators.fitted import LARGEST_LOG, FittedModel, evaluate, log_ratio
from jaxbreg.estimators.padded import in_float64, padded
from jaxbreg.estimators.readout import Estimate, Evaluation, Z

CLASSIC_CENTRES = 100
LSDD = "least-squares density difference"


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
    rows, part = pool.thinned(rng)
    best, held_out, significant, _ = _searched(part, rng, score, linear, name, relative)
    function = best if significant else _no_difference(best)
    values = evaluate(function, pool.points)
    excess = _excess(values[rows], part) if significant else 0
    rejected = None if significant else evaluate(best, part.points)
    evaluation = Evaluation(part, values[rows] - excess, held_out - excess, rejected=rejected)
    return function, evaluation.among(pool, rows, values - excess)


def fit_kernel_difference(pool: Pool, rng: np.random.Generator) -> FittedModel:
    """The least-squares density difference."""
    best, _, significant, _ = _searched(pool.thinned(rng)[1], rng, Witness(), True, LSDD)
    if not significant:
        return _no_difference(best)
    inverse_volume(best.log_volume)  # This raises if float64 cannot hold the difference.
    return best


def difference_norm(
    power: float, pool: Pool, rng: np.random.Generator
) -> tuple[FittedModel, Estimate]:
    """That difference, and (∫ |p − q|^power)^(1 / power) as minus its pseudo-spherical score.

    That is a lower bound by Hölder's inequality, which does not depend on the fit's scale. For
    L1 it needs only the fit's sign: in several columns, the integral of |f| is mostly error.
    """
    rows, part = pool.thinned(rng)
    best, held_out, significant, narrowest = _searched(part, rng, Witness(), True, LSDD)
    values = evaluate(dataclasses.replace(best, log_volume=0.0), pool.points)
    held_out = Evaluation(part, values[rows], held_out).among(pool, rows, values).held_out
    exponent, norm = 1 - 1 / power, 1.0
    if exponent:
        with in_float64():
            integral = float(_absolute_power(best.model, best.theta, power))
        # The model's unit of volume is a kernel's integral, and the fit's is that of its square.
        norm = max(integral * 2 ** (len(best.scaling.kept) / 2), sys.float_info.min) ** exponent

    def bound(on: Pool, values: np.ndarray) -> tuple[float, float]:
        terms = np.sign(values) * np.abs(values) ** (power - 1) / norm
        return on.difference(terms, terms)

    (unseen, error), (seen, error_of_fit) = bound(pool, held_out), bound(part, values[rows])
    estimate = Estimate.within(
        (bound(pool, values)[0] + unseen) / 2 if significant else 0,
        unseen - Z * error,
        seen + Z * error_of_fit,
        math.inf if exponent else 2,
    ).map(lambda value: abs(value) * inverse_volume(best.log_volume * exponent))
    if narrowest and exponent and estimate.low > 0:
        estimate = estimate.unbounded("the samples differ in point masses, or in spikes as narrow")
    return best if significant else _no_difference(best), estimate


def _no_difference(kernel_sum: FittedModel) -> FittedModel:
    zeros = jax.tree.map(np.zeros_like, kernel_sum.theta)
    return dataclasses.replace(kernel_sum, theta=zeros, log_volume=0.0)


def _searched(
    pool: Pool,
    rng: np.random.Generator,
    score: Score,
    linear: bool,
    name: str,
    relative: float = 0.0,
) -> tuple[FittedModel, np.ndarray, bool, bool]:
    """The best kernel sum in standardised columns, and each row's held-out value.

    Also whether it beats no difference, and whether its width is the narrowest that was tried.
    """
    scaling = Scaling.of(pool.points, pool.mixture)
    if not scaling.kept:  # The search needs a column, even a constant one.
        scaling = Scaling(scaling.centre, np.eye(len(scaling.centre))[0])
    samples = pad(
        [
            Sample(scaling(s.points), s.weights, s.size if s.are_counts else None)
            for s in pool.samples
        ]
    )
    folds = None if pool.groups is None else _folds(pool, rng, len(samples[0].points))
    with in_float64():
        # These are two programs, so that another number of columns compiles only the small one.
        problem, centres = _posed(score, samples, rng.integers(2**31), folds, linear)
        centres, (best, ridge, *by_row) = jax.device_get((centres, _solved(problem, relative)))
    if best.solution.status > Status.RIDGE:
        raise ValueError(f"No kernel fit converged: {Status.DIVERGED.message}.")
    held_out, terms = (
        np.append(x[: len(pool.x.points)], y[: len(pool.y.points)]) for x, y in by_row
    )
    significant = bool(best.is_significant)
    if pool.groups is not None:  # The search's standard errors take the rows to be independent.
        significant &= bool(best.gain > SIGNIFICANT_GAIN * pool.difference(terms, -terms)[1])
    width = float(best.model.width)
    function = FittedModel(
        name,
        KernelRatio(centres, width, linear),
        best.theta,
        scaling,
        relative=relative,
        tuning=(width, float(ridge)),
    )
    if problem.is_difference:
        function = _as_difference(function, centres, width)
    return function, held_out, significant, bool(best.is_narrowest)


def _as_difference(kernel_sum: FittedModel, centres: np.ndarray, width: float) -> FittedModel:
    """The sum, over the integral of a kernel's square, in which unit the search measured p − q."""
    weights, scaling = kernel_sum.theta["weights"], kernel_sum.scaling
    if not weights.any():  # For equal samples, any small witness shows the noise.
        weights = TINY * np.linspace(-1, 1, len(weights))
    # With this unit of length a kernel's integral is 1, which cannot overflow in many columns.
    unit = width * (2 * np.pi) ** 0.5
    return dataclasses.replace(
        kernel_sum,
        model=KernelDifference(centres / unit, width / unit),
        theta={"weights": weights},
        scaling=Scaling(scaling.centre, scaling.spread * unit),
        log_volume=float(np.log(scaling.spread[scaling.varying] * width * np.pi**0.5).sum()),
    )


def _folds(pool: Pool, rng: np.random.Generator, length: int) -> np.ndarray:
    """Each row's fold, padded to shape (2, length)."""
    by_sample = pool.by_sample(pool.folds(FOLDS, rng))
    if any(np.ptp(folds) == 0 for folds in by_sample):
        raise ValueError("Cross-validation holds out whole groups, so each sample needs several.")
    return np.stack([padded(folds, length) for folds in by_sample])


def _excess(logs: np.ndarray, pool: Pool) -> float:
    """What to take from the log-ratios so that r / (1 + r) has mean 1/2 under (p + q) / 2.

    The true ratio has that mean. KLIEP and uLSIF instead give r mean 1 under q, which leaves r near
    1 on a sample y that lies apart from x, and so would hide half of a distance.
    """
    mixture = pool.mixture
    return bisected(lambda c: mixture @ np.tanh((logs - c) / 2) <= 0, -LARGEST_LOG, LARGEST_LOG)


def bisected(is_past: Callable[[float], bool], low: float, high: float) -> float:
    """The point between `low` and `high` from which `is_past` holds, to float32's precision."""
    for _ in range(np.finfo(np.float32).nmant):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return (low + high) / 2


@partial(jit, static_argnums=4, serial=True)
def _posed(
    score: Score, samples: Sequence[Sample], seed: Array, folds: Array | None, linear: bool
) -> tuple[KernelProblem, Array]:
    centres = drawn_centres(samples, jax.random.key(seed), CLASSIC_CENTRES)
    return KernelProblem.of(score, samples, centres, linear, folds=folds), centres


@partial(jit, serial=True)
def _solved(problem: KernelProblem, relative: Array) -> tuple[Choice, Array, Array, Array]:
    """The best fit, its ridge, and each row's held-out value and term of the score, both (2, n)."""
    best = search(problem)
    values = index = best.held_out(problem)
    if not problem.is_difference:
        values = log_ratio(linked(index, problem.score.linear), relative)
    return best, best.ridge(problem), values, problem.row_scores(index)


@partial(jit, static_argnums=2)
def _absolute_power(model: KernelDifference, theta: Theta, power: float) -> Array:
    if power == 2:
        return model.power_integral(theta, 2)
    return model.integrate(theta, lambda g: abs(g.value) ** power)
