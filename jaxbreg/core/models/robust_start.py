"""Starts for regression that outliers do not move, in x or in y."""

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.outlyingness import Margins, Projections, is_tied
from jaxbreg.core.sample import Rows
from jaxbreg.core.standardise import bulks_of, far_distance
from jaxbreg.core.tiles import Tiles

S_STEPS = 20
WELSCH = 3.0  # exp(-WELSCH r² / 2) has mean 1/2 for normal r, which gives a breakdown point of 1/2


def regression_start(x: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The intercept (), coefficients (d,) and residual standard deviation () of a linear fit.

    It is the S-estimate (Rousseeuw and Yohai, 1984) that reweighting reaches from the least
    outlying rows. x is (n, d), y is (n,), and rows of weight 0 are padding. It has no gradient.
    """
    points, weights = _real_rows(jnp.column_stack([x, y]), weights)
    samples = Tiles.of([Rows(points, weights)])
    margins = Margins.of_tiles(samples)
    (projections,) = unstack(Projections.of(samples, margins))
    median, spread = unstack(margins)[0]
    smooth = jnp.abs(projections.columns(points)).astype(points.dtype)
    cells = jnp.where(projections.scales[:, None] > 0, smooth, _among_ties(points, weights, median))
    central = exp(-jnp.square(jnp.maximum(projections.outlyingness(points), cells.max(0))) / 2)
    unit, info = jnp.where(spread > 0, spread, 1), jnp.finfo(points.dtype)
    limit, eps = float(info.max) ** 0.25, float(info.eps)
    z = jnp.clip((points.T - median[:, None]) / unit[:, None], -limit, limit)
    design, response = linalg.lifted(z)[:-1], z[-1]
    # Each coefficient can fit one row exactly, so the scale must explain that many more.
    inside = jnp.minimum(0.5 + len(design) / 2 / jnp.count_nonzero(weights).astype(z.dtype), 0.9)

    def refit(coef: Array, kept: Array) -> Array:
        gram = linalg.gram(design, design, weights * kept)
        ridge = 100 * eps * jnp.diagonal(gram) + eps**2
        inverse = linalg.invert_lower(linalg.cholesky(gram + jnp.diag(ridge)))
        slope = matvec(design, weights * kept * (response - matvec(design.T, coef)))
        return coef + matvec(inverse.T, matvec(inverse, slope))

    def squares_of(coef: Array) -> Array:
        return jnp.square(response - matvec(design.T, coef))

    # All the rows of a dummy can look far in y. A faint, heavy tail on the weights, at first and in
    # each step, still leads its coefficient to them.
    def step(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        coef, variance, kept = state
        coef = refit(coef, kept)
        squares = squares_of(coef)
        first = (weights * kept) @ squares / (weights @ kept)
        variance = jnp.maximum(jnp.where(index == 0, WELSCH * first, variance), eps**2)
        variance *= (1 - weights @ exp(-WELSCH / 2 * squares / variance)) / (1 - inside)
        relative = squares / jnp.maximum(variance, eps**2)
        return coef, variance, exp(-WELSCH / 2 * relative) + 1e-3 / (1 + relative)

    zeros = jnp.zeros_like(design[:, 0])
    kept = central + 1e-6 * exp(-jnp.square(cells[:-1]).max(0, initial=0) / 2) / (1 + response**2)
    coef, variance, _ = lax.fori_loop(0, S_STEPS, step, (zeros, zeros[0], kept))
    # Outliers inflate the S-scale. The variance under a normal kernel gives the clean rows' own.
    relative = squares_of(coef) / jnp.maximum(variance, eps**2)
    kept = weights * exp(-relative / 2)
    narrowed = jnp.minimum(kept @ relative / kept.sum() / (2 - 2 * inside), 0.5)
    variance *= narrowed / (1 - narrowed)
    slopes = coef[1:] * unit[-1] / unit[:-1]
    intercept = median[-1] + unit[-1] * coef[0] - (slopes * median[:-1]).sum()
    return intercept, slopes, unit[-1] * jnp.sqrt(jnp.maximum(variance, eps**2))


def without_leverage(x: Array, weights: Array) -> Array:
    """The weights (n,), with 0 on the rows whose x (n, d) is outlying. A rare category is not."""
    if not x.shape[1]:
        return weights
    points, shares = _real_rows(x, weights)
    samples = Tiles.of([Rows(points, shares)])
    medians = Margins.of_tiles(samples).median
    tied = is_tied(samples, medians)
    wild = (tied.T & (_among_ties(points, shares, medians[0]) > far_distance(1))).any(0)
    points = jnp.where(tied, 0, points)
    (bulk,) = bulks_of(Tiles.of([Rows(points, shares)]))
    distances = jnp.sqrt(jnp.square(bulk.standardise(points)).sum(1))
    # Skewed columns put many rows beyond a normal's reach.
    typical = Margins.of(jnp.minimum(distances, 1e6)[None], shares).median[0]
    far = distances > jnp.maximum(far_distance(x.shape[1]), 2 * typical)
    return jnp.where(far | wild, 0, weights)


def _among_ties(points: Array, weights: Array, median: Array) -> Array:
    """Each cell's distance from its column's median, (d, n), in a unit that ties do not shrink.

    The unit is a power mean of the distances that are not 0. Its negative power ignores far values,
    and three times it is about a normal's standard deviation.
    """
    gaps = jnp.abs(points.T - median[:, None])
    roots = matvec(lax.rsqrt(jnp.where(gaps > 0, gaps, jnp.inf)), weights)
    off = matvec((gaps > 0).astype(weights.dtype), weights)
    return gaps * jnp.square(roots / jnp.where(off > 0, off, 1))[:, None] / 3


def _real_rows(points: Array, weights: Array) -> tuple[Array, Array]:
    """The rows with their padding set to 0, and weights that sum to 1. Neither has a gradient."""
    points, weights = lax.stop_gradient((points, jnp.maximum(weights, 0).astype(points.dtype)))
    return jnp.where(weights[:, None] > 0, points, 0), weights / weights.sum()
