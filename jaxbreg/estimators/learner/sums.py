"""The sums over a tile of rows that a search for terms needs.

`counts` (2, n) says how many observations of x and of y each row stands for. The index is the
log-odds of x against y, so that the logistic score is minus a log-likelihood.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.calculus import expand_columns
from jaxbreg.core.numerics.compiling import jit, stored
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.scores import Logistic
from jaxbreg.core.values import Positive
from jaxbreg.estimators.learner.view import FADED, View, lookup, take

SCORE = Logistic()
PAIR_BINS = 8
LENGTHS = 0.1, 0.3, 0.6, 1, 1.5, 2.5  # of a Newton step


class Residuals(NamedTuple):
    """Each row's index, and the score's derivatives in it."""

    log_odds: Array
    slope: Array
    curvature: Array


def row_scores(index: Array, counts: Array) -> Array:
    g = Positive(index)
    return SCORE.combine(counts[0] * SCORE.data_term(g), counts[1] * SCORE.base_term(g))


def expand_rows(index: Array, counts: Array) -> tuple[Array, Residuals]:
    values, slope, curvature = expand_columns(lambda at: row_scores(at[0], counts), index[None], 2)
    return values, Residuals(index, slope[0], curvature[0, 0])


def scatter(cells: Array, first: Array, second: Array, into: Array) -> Array:
    """Add two numbers for each row to its cells (..., n). As one complex number, in one pass."""
    both = jnp.broadcast_to(lax.complex(first, second), cells.shape)
    return into.at[cells].add(both, mode="promise_in_bounds", wrap_negative_indices=False)


def _by_axis(cells: Array, size: int, first: Array, second: Array) -> Array:
    starts = size * jnp.arange(len(cells), dtype=cells.dtype)[:, None]
    zeros = jnp.zeros(len(cells) * size, jnp.complex64)
    return scatter(starts + cells, first, second, zeros).reshape(len(cells), size)


scores = jit(row_scores, serial=True)


@partial(jit, serial=True)
def residuals(index: Array, counts: Array) -> tuple[Array, Residuals]:
    values, found = expand_rows(index.astype(counts.dtype), counts)
    return values.sum(), found


@partial(jit, serial=True)
def index_of(theta: Array, features: Array) -> Array:
    return theta @ features


@partial(jit, serial=True)
def moments(features: Array, found: Residuals, counts: Array) -> tuple[Array, Array, Array]:
    """The score's gradient and Hessian in the features' coefficients, and the features' power.

    That is their sum of squares, and the number of observations that they act on.
    """
    squares = jnp.ones_like(features[:, 0]) @ jnp.square(features)
    power = jnp.stack([squares, squares > 1e-6]) @ (counts[0] + counts[1])
    return features @ found.slope, gram(features, features, found.curvature), power


@partial(jit, serial=True)
def shared_curvature(new: Array, features: Array, found: Residuals) -> Array:
    return gram(new, features, found.curvature)


@partial(jit, serial=True)
def along(
    first: Array, second: Array, found: Residuals, counts: Array, heaviness: Array
) -> tuple[Array, Array, Array]:
    """How the score changes at each of `LENGTHS` of a change in the index, given in two parts.

    Also the variance of its slope, and what that would be if each row were one observation.
    """
    change, lengths = first + second, jnp.asarray((0, *LENGTHS), first.dtype)
    scores = row_scores(found.log_odds[None] + lengths[:, None] * change[None], counts[:, None])
    squares = jnp.square(found.slope * change)
    return (
        (scores[1:] - scores[:1]) @ jnp.ones_like(change),
        squares.sum(),
        squares @ (1 / heaviness),
    )


@partial(jit, serial=True)
def extended(features: Array, kept: Array, mixing: Array, new: Array) -> Array:
    """The `kept` features, where that is not negative, and mixes of the new ones."""
    return jnp.where(kept[:, None] < 0, 0, take(features, jnp.maximum(kept, 0))) + mixing @ new


@partial(jit, serial=True)
def leverages(covariance_root: Array, features: Array) -> Array:
    """The variance of each row's index."""
    return jnp.ones_like(features[:, 0]) @ jnp.square(covariance_root @ features)


@partial(jit, static_argnums=3, serial=True)
def histograms(cells: Array, first: Array, second: Array, size: int) -> Array:
    """Two sums over the cells of each axis, as real and imaginary parts. Shape (A, size)."""
    return _by_axis(cells, size, first, second)


@partial(jit, serial=True)
def products(lifted: Array, system: Array, found: Residuals) -> tuple[Array, Array, Array]:
    """For each product of two coordinates: the slope, and its two weighted moments."""
    own = lifted[system]
    return (
        gram(own, own, found.slope),
        gram(own, own, found.curvature),
        gram(own**2, own**2, found.curvature),
    )


@partial(jit, serial=True)
def pairs(cells: Array, bins: Array, axes: Array, count: Array, found: Residuals) -> Array:
    """Slopes and curvatures in the joint bins of the first `count` of `axes` (P,).

    Entry (s, i) of the result, (P / 2, P, bins²), pairs axis i with the one s + 1 after it,
    in a cycle.
    """
    own = take(lookup(bins, cells), axes)

    def add(shift: Array, sums: Array) -> Array:
        other = take(own, (jnp.arange(len(axes)) + shift + 1) % count)
        joint = PAIR_BINS * own + other
        return sums.at[shift].set(_by_axis(joint, PAIR_BINS**2, found.slope, found.curvature))

    zeros = jnp.zeros((len(axes) // 2, len(axes), PAIR_BINS**2), jnp.complex64)
    return lax.fori_loop(0, count // 2, add, zeros)


@partial(jit, serial=True)
def triples(places: Array, axes: Array, count: Array, found: Residuals) -> Array:
    """The slope for the product of every three axes' signs about their medians. (P, P, P)."""
    signs = jnp.where(take(places, axes) > 0, 1, -1).astype(places.dtype)

    def add(i: Array, sums: Array) -> Array:
        return sums.at[i].set(gram(signs, signs, signs[i] * found.slope))

    return lax.fori_loop(0, count, add, jnp.zeros(3 * (len(axes),), places.dtype))


@partial(jit, serial=True)
def waves(view: View, frequencies: Array, found: Residuals) -> tuple[Array, Array]:
    """Σ slope · (1, z) · cos(ω · z), and the same with sin, for whitened z and each ω (m, C)."""
    faded = view.lifted[FADED]
    lifted = jnp.where(jnp.arange(len(faded))[:, None] == 0, 1, faded)
    weighted = (lifted * (found.slope * faded[0])[None]).T
    weighted, turns = stored((weighted, frequencies / (2 * jnp.pi) @ faded))
    return _sine(turns + 0.25) @ weighted, _sine(turns) @ weighted


def _sine(turns: Array) -> Array:
    """sin(2π turns) to 0.001. XLA's own is not vectorised."""
    rest = turns - jnp.floor(turns + 0.5)
    parabola = 8 * rest * (1 - 2 * jnp.abs(rest))
    return parabola * (0.775 + 0.225 * jnp.abs(parabola))
