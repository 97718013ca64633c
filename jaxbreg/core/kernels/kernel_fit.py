"""A cross-validated kernel ratio, as a differentiable function of its samples."""

import dataclasses
import numbers
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxbreg.core.arguments import as_samples, checked_samples, checked_score
from jaxbreg.core.implicit import follow_minimum
from jaxbreg.core.kernels.problem import KernelProblem, drawn_centres, pooled
from jaxbreg.core.kernels.search import Choice, search
from jaxbreg.core.margins import Margins
from jaxbreg.core.models.kernel import KernelRatio, RidgeKernelRatio
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.tiles import Tiles, pad

MOST_CENTRES = 500
#: A value beyond this many robust standard deviations does not count towards its column's spread.
SPREAD_REACH = 4.0


def kernel_fit(
    score: Score,
    x: ArrayLike | Sample,
    y: ArrayLike | Sample,
    *,
    key: Array,
    centres: int | None = None,
    linear: bool = False,
) -> Fit:
    """Fit p / q by Gaussian kernels, with the width and ridge that do best on left-out rows.

    Works under `jit`, `vmap` and `grad`. Derivatives follow the centres and the columns' spreads,
    and hold the choice of width and ridge.

    Args:
        score: any that can fit a `KernelRatio`.
        x, y: draws from p and q, of shape (n,) or (n, d) in any units, or weighted `Sample`s.
        key: chooses the rows that are centres.
        centres: how many. By default 16 for each column, from 32 to 96.
        linear: whether the kernels add up to r − 1, and not to log r.

    Returns:
        A fit whose `model` is a `KernelRatio` with `centres`, `width`, `ridge` and `penalty`.

    >>> fit = jb.kernel_fit(jb.Logistic(), x, y, key=jax.random.key(0))
    >>> print(f"{fit.l1:.1f}")
    0.8
    """
    score = checked_score(score, KernelRatio(np.zeros(1), 1, linear))
    samples = checked_samples(*as_samples(x, y))
    count = min(max(16 * samples[0].points.shape[1], 32), 96) if centres is None else centres
    if not isinstance(count, numbers.Integral) or not 2 <= int(count) <= MOST_CENTRES:
        raise ValueError(f"centres is a whole number from 2 to {MOST_CENTRES}, not {centres!r}.")
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    eager = is_eager((score, samples, key))
    rows = pad(samples) if eager else samples
    return _fit(score, rows, key, int(count), bool(linear), eager).named_after(x)


@partial(jit, static_argnums=(3, 4, 5), serial=True)
def _fit(
    score: Score, samples: Sequence[Sample], key: Array, count: int, linear: bool, eager: bool
) -> Fit:
    fixed_score, fixed = lax.stop_gradient((score, samples))
    near = _near(pooled(fixed))

    def posed(score: Score, samples: Sequence[Sample]) -> tuple[KernelProblem, Array, Array]:
        centres, spread = drawn_centres(samples, key, count), _spread(pooled(samples), *near)
        return KernelProblem.of(score, samples, centres, linear, spread), centres, spread

    def result(score: Score, samples: Sequence[Sample], best: Choice) -> Fit:
        problem, centres, spread = posed(score, samples)
        ridge, (theta, status, steps) = best.ridge(problem), best.solution
        if not eager:  # Reverse mode cannot differentiate a loop that skips the padding.
            distances = dataclasses.replace(problem.samples, counts=None)
            problem = dataclasses.replace(problem, samples=distances)
            theta = follow_minimum(problem.with_ridge(best.model, ridge), theta)
        widest = float(jnp.finfo(spread.dtype).max) ** 0.9  # A constant column then has no effect.
        width = jnp.where(jnp.isinf(spread), 0, spread) * best.model.width
        model = RidgeKernelRatio(centres, jnp.where(width > 0, width, widest), linear, ridge)
        tiles, theta = Tiles.of_samples(samples, eager), best.model.natural(theta)
        return Fit.of(model, Affine.identity(spread), tiles, theta, status, steps)

    best = lax.stop_gradient(search(posed(fixed_score, fixed)[0]))
    if eager:
        return result(score, samples, best)
    return Fit.derived(result, best.solution.status, score, samples, best)


def _near(rows: Rows) -> tuple[Margins, Array]:
    """The pooled margins, and which values (d, 2n) count towards their column's spread."""
    columns, weights = rows.points.T, rows.weights
    margins = Margins.of(columns, weights)
    gaps = jnp.abs(columns - margins.median[:, None])
    near = gaps <= SPREAD_REACH * margins.spread[:, None]
    only_ties = ~(near & (gaps > 0)).any(1, keepdims=True)
    return margins, near | only_ties


def _spread(rows: Rows, margins: Margins, near: Array) -> Array:
    """The standard deviation of the `near` values, which unlike a quantile is smooth in them."""
    columns, weights = rows.points.T, rows.weights
    varies = (margins.spread > 0) & (columns.max(1) > columns.min(1))
    unit = jnp.where(varies, margins.spread, 1)
    z = jnp.where(near, columns - margins.median[:, None], 0) / unit[:, None]
    mass = near.astype(z.dtype) @ weights
    variance = (z * z) @ weights / mass - jnp.square(z @ weights / mass)
    varies &= variance > 0
    return jnp.where(varies, unit * jnp.sqrt(jnp.where(varies, variance, 1)), jnp.inf)
