"""A cross-validated kernel ratio, as a differentiable function of its samples."""

import dataclasses
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.arguments import checked_samples, checked_score
from jaxbreg.core.implicit import follow_minimum
from jaxbreg.core.kernels.problem import KernelProblem
from jaxbreg.core.kernels.search import Choice, ridge_of, search
from jaxbreg.core.models.kernel import KernelRatio, RidgeKernelRatio
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine, Margins
from jaxbreg.core.thinning import drawn
from jaxbreg.core.tiles import Tiles, pad, padded_length

MOST_CENTRES = 500
REACH = 4.0  # robust standard deviations, beyond which a value does not count towards the spread


def kernel_fit(
    score: Score, x: Any, y: Any, *, key: Array, centres: int | None = None, linear: bool = False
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
    samples = checked_samples(as_sample(x), as_sample(y))
    count = min(max(16 * samples[0].points.shape[1], 32), 96) if centres is None else centres
    if not isinstance(count, numbers.Integral) or not 2 <= int(count) <= MOST_CENTRES:
        raise ValueError(f"centres is a whole number from 2 to {MOST_CENTRES}, not {centres!r}.")
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    eager = is_eager((score, samples, key))
    return _fit(score, pad(samples) if eager else samples, key, int(count), bool(linear), eager)


@partial(jit, static_argnums=(3, 4, 5), serial=True)
def _fit(
    score: Score, samples: Sequence[Sample], key: Array, count: int, linear: bool, eager: bool
) -> Fit:
    fixed_score, fixed = lax.stop_gradient((score, samples))
    tiles, sizes = laid_out(fixed)
    rows, near = drawn_rows(tiles.weights, key, count), _near(tiles)

    def problem_of(score: Score, tiles: Tiles) -> tuple[KernelProblem, Array, Array]:
        centres, spread = tiles.points[rows[0], :, rows[1]], _spread(tiles, *near)
        return KernelProblem.of(score, tiles, sizes, centres, spread, linear), centres, spread

    found = lax.stop_gradient(search(problem_of(fixed_score, tiles)[0]))

    def report(score: Score, samples: Sequence[Sample], found: Choice) -> Fit:
        tiles = laid_out(samples)[0]
        tiles = tiles if eager else dataclasses.replace(tiles, counts=None)
        kernels, centres, spread = problem_of(score, tiles)
        ridge = ridge_of(kernels, found.place)
        problem = kernels.with_ridge(found.model, ridge)
        theta = found.theta if eager else follow_minimum(problem, found.theta)
        widest = float(jnp.finfo(spread.dtype).max) ** 0.9  # a constant column has no effect
        width = jnp.where(jnp.isinf(spread), 0, spread) * found.model.width
        model = RidgeKernelRatio(centres, jnp.where(width > 0, width, widest), linear, ridge)
        frame = Affine.identity(spread)
        return Fit.of(model, frame, tiles, found.model.natural(theta), *found.solution[1:])

    if eager:
        return report(score, samples, found)
    return Fit.derived(report, found.solution.status, score, samples, found)


def laid_out(samples: Sequence[Sample]) -> tuple[Tiles, Array]:
    """The samples in tiles that fit a cache, and for each its size if it holds counts, or 0."""
    length = padded_length(max(len(sample.points) for sample in samples), coarse=False)

    def padded(rows: Rows) -> Rows:
        extra = length - len(rows.weights)
        points = jnp.pad(rows.points, [(0, extra), (0, 0)], "edge") if extra else rows.points
        return Rows(points, jnp.pad(rows.weights, (0, extra)))

    tiles = Tiles.of([padded(Rows.of(sample)) for sample in samples], padded=True)
    sizes = [0 if sample.given_size is None else sample.given_size for sample in samples]
    return tiles, jnp.asarray(sizes, tiles.weights.dtype)


def drawn_rows(weights: Array, key: Array, count: int) -> tuple[Array, Array]:
    """The sample and the row of `count` draws, one from each equal part of the pooled weight."""
    uniforms = jax.random.uniform(key, (count,), jnp.float32)
    return jnp.divmod(drawn(weights.ravel(), uniforms), weights.shape[1])


def _near(tiles: Tiles) -> tuple[Margins, Array]:
    """The pooled margins, and which values (d, 2n) count towards their column's spread."""
    columns, weights = jnp.hstack(list(tiles.points)), tiles.weights.ravel()
    margins = Margins.of(columns, weights)
    gaps = jnp.abs(columns - margins.median[:, None])
    near = gaps <= REACH * margins.spread[:, None]
    only_ties = ~(near & (gaps > 0)).any(1, keepdims=True)
    return margins, near | only_ties


def _spread(tiles: Tiles, margins: Margins, near: Array) -> Array:
    """The standard deviation of the `near` values, which unlike a quantile is smooth in them."""
    columns, weights = jnp.hstack(list(tiles.points)), tiles.weights.ravel()
    varies = (margins.spread > 0) & (columns.max(1) > columns.min(1))
    unit = jnp.where(varies, margins.spread, 1)
    z = jnp.where(near, columns - margins.median[:, None], 0) / unit[:, None]
    mass = near.astype(z.dtype) @ weights
    variance = (z * z) @ weights / mass - jnp.square(z @ weights / mass)
    varies &= variance > 0
    return jnp.where(varies, unit * jnp.sqrt(jnp.where(varies, variance, 1)), jnp.inf)
