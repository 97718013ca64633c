"""Standardised coordinates, taken from the bulk of the data so that outliers do not move them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.numerics.pytree import select, unstack
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.tiles import Tiles

# A normal's standard deviation, in median and in mean absolute deviations.
SD_PER_MAD = 1.482602218505602
SD_PER_MEAN_DEVIATION = 1.2533141373155
# Half the weight, with room for rounding.
HALF = 0.5 + 1e-6
# A row is far if it lies this many standard deviations beyond a typical one.
OUTLIER_SDS = 3.5
MEDIAN_SLACK = 0.01  # of the weight
INTERPOLATIONS = 16
MAX_PASSES = 6
SETTLED = 0.1  # a pass that moves a bulk by less, in its standard deviations, is the last


def far_distance(d: int) -> float:
    """The standardised distance beyond which a row of d columns is far from a normal bulk."""
    return OUTLIER_SDS + d**0.5


class Frame(NamedTuple):
    """The map x = centre + factor z, and so also the normal with that mean and Cholesky factor."""

    centre: Array  # (d,)
    factor: Array  # (d, d), lower triangular

    @classmethod
    def identity(cls, like: Array) -> "Frame":
        return cls(jnp.zeros_like(like), linalg.identity(like))

    @property
    def covariance(self) -> Array:
        return matmul(self.factor, self.factor.T)

    @property
    def log_volume(self) -> Array:
        return linalg.log_det_lower(self.factor)

    def standardise(self, points: Array) -> Array:
        """z for points x of shape (n, d)."""
        return matmul(points - self.centre[None], linalg.invert_lower(self.factor).T)

    def is_far(self, points: Array) -> Array:
        """Which of the points (n, d) this normal would not have drawn."""
        z = self.standardise(points)
        return (z * z).sum(1) > far_distance(z.shape[1]) ** 2

    def place(self, z: Array) -> Array:
        """x for standardised points z of shape (n, d)."""
        return self.centre[None] + matmul(z, self.factor.T)

    def after(self, inner: "Frame") -> "Frame":
        """`inner`, given in this frame's coordinates, in natural units."""
        return Frame(self.place(inner.centre[None])[0], matmul(self.factor, inner.factor))

    def seen_from(self, outer: "Frame") -> "Frame":
        """This frame in the coordinates of `outer`."""
        factor = matmul(linalg.invert_lower(outer.factor), self.factor)
        return Frame(outer.standardise(self.centre[None])[0], factor)

    def inverse(self) -> "Frame":
        return Frame.identity(self.centre).seen_from(self)


def standardiser(frame: Frame | None) -> Callable[[Array], Array]:
    """`frame.standardise` for use in a loop over tiles, with its results kept finite."""
    if frame is None:
        return lambda points: points
    inverse = linalg.invert_lower(frame.factor)
    limit = float(jnp.finfo(inverse.dtype).max) ** 0.75  # leaves room to divide by a small width
    return lambda x: (
        jnp.clip(linalg.transform_columns(inverse, x.T - frame.centre[:, None]), -limit, limit).T
    )


class Margins(NamedTuple):
    """Each column's median and robust standard deviation, which is 0 for a constant column."""

    median: Array
    spread: Array

    @classmethod
    def of(cls, columns: Array, weights: Array) -> "Margins":
        """For columns of shape (d, n)."""
        weights = jnp.maximum(weights, 0)
        weights /= weights.sum()

        # One column must match the batches' summaries. Several are refined by more passes.
        slack = 1.5 * jnp.where(weights > 0, weights, 1).min()
        slack = slack if len(columns) == 1 else jnp.maximum(slack, MEDIAN_SLACK)

        def median(centre: Array, of_deviations: Array) -> tuple[Array, tuple[Array, Array]]:
            values = jnp.where(of_deviations, jnp.abs(columns - centre[:, None]), columns)
            mean = values @ weights
            found = _weighted_median(values, weights, mean, slack)
            return found, (found, mean)

        first = jnp.zeros_like(columns[:, 0])
        (centre, mad), (_, mean) = lax.scan(median, first, jnp.arange(2) == 1)[1]
        return cls(centre, jnp.where(mad > 0, SD_PER_MAD * mad, SD_PER_MEAN_DEVIATION * mean))


def _weighted_median(values: Array, weights: Array, mean: Array, slack: Array) -> Array:
    """Each row's first value past half the weight, less `slack`. XLA sorts far slower than this.

    Interpolation narrows a bracket quickly on smooth data. Ties and outliers defeat it, so it gives
    way to bisection of the floats' bits, which takes at most one pass a bit.
    """
    info = jnp.finfo(values.dtype)
    unsigned = jnp.dtype(f"uint{info.bits}").type
    sign = unsigned(1 << (info.bits - 1))

    def key(value: Array) -> Array:
        """Keys are ordered as their values are."""
        raw = lax.bitcast_convert_type(value, unsigned)
        return jnp.where(raw >= sign, ~raw, raw | sign)

    def narrow(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (low, high), (below_low, below_high), passes = state
        share = jnp.clip((HALF - below_low) / (below_high - below_low), 0.1, 0.9)
        between, middle = low + share * (high - low), key(low) + ((key(high) - key(low)) >> 1)
        middle = jnp.where(middle >= sign, middle ^ sign, ~middle)
        useful = (passes < INTERPOLATIONS) & (low < between) & (between < high)
        pivot = jnp.where(useful, between, lax.bitcast_convert_type(middle, values.dtype))
        below = (values < pivot[:, None]).astype(weights.dtype) @ weights
        moved = jnp.stack([below <= HALF, below > HALF]) & is_wide(state)[None]
        ends, shares = select(moved, (pivot[None], below[None]), state[:2])
        return ends, shares, passes + 1

    def is_wide(state: tuple[Array, Array, Array]) -> Array:
        (low, high), (below_low, below_high), _ = state
        return (below_high - below_low > slack) & (key(high) - key(low) > 1) & (low < high)

    reach = 2.5 * (jnp.abs(values - mean[:, None]) @ weights)  # by Markov's inequality
    ends = jnp.stack(
        [jnp.where(reach < info.max, mean + way * reach, way * jnp.inf) for way in (-1, 1)]
    )
    state = ends, jnp.stack([jnp.zeros_like(mean), jnp.ones_like(mean)]), jnp.zeros((), jnp.int32)
    low = lax.while_loop(lambda state: is_wide(state).any(), narrow, state)[0][0]
    if len(values) > 1:
        return low
    return jnp.where((values < low[:, None]) | (weights == 0)[None], jnp.inf, values).min(1)


def bulks_of(samples: Tiles) -> Sequence[Frame]:
    """A normal that describes the bulk of each sample."""
    # No minimum depends on where its search began, so neither do its derivatives.
    samples = lax.stop_gradient(samples)
    margins = lax.map(lambda one: Margins.of(*one), (samples.points, samples.weights))
    d = samples.points.shape[1]
    return find_bulks(samples, margins, d == 1 or (samples.weights != 0).sum(1) > 2 * d)


def find_bulks(samples: Tiles, margins: Margins, enough_rows: Array | bool) -> Sequence[Frame]:
    """The margins, stacked by sample, refined by a reweighted mean and covariance."""
    median, spread = margins
    (count, d), eps = median.shape, float(jnp.finfo(median.dtype).eps)
    widest = spread.max(0, keepdims=True)
    spread = jnp.where(spread > 0, spread, jnp.where(widest > 0, widest, 1))

    def in_natural_units(bulks: Frame) -> Frame:
        return Frame(median + spread * bulks.centre, spread[:, :, None] * bulks.factor)

    def improved(bulk: Frame, moments: Array, enough: Array) -> tuple[Frame, Array]:
        step = reweighted(moments)
        centre, factor = bulk.after(step)
        # Ties must not shrink a column to nothing, nor collinear columns magnify their rounding.
        thinnest = jnp.sqrt(jnp.maximum(0.25 - jnp.square(jnp.tril(factor, -1)).sum(1), eps**1.3))
        floor = jnp.where(jnp.eye(d, dtype=bool), thinnest[:, None], -jnp.inf)
        usable = jnp.isfinite(factor).all() & enough
        moved = (jnp.abs(step.factor - linalg.identity(centre)) > SETTLED).any()
        return select(usable, Frame(centre, jnp.maximum(factor, floor)), bulk), usable & moved

    def improve(state: tuple[Frame, Array, Array]) -> tuple[Frame, Array, Array]:
        bulks, moving, passes = state
        centres, factors = in_natural_units(bulks)
        moments = samples.sums(faded_moments, centres, jax.vmap(linalg.invert_lower)(factors))
        bulks, moving = jax.vmap(improved)(bulks, moments, moving)
        return bulks, moving, passes + 1

    unit = Frame(0 * spread, jnp.broadcast_to(linalg.identity(median[0]), (count, d, d)))
    state = unit, jnp.broadcast_to(enough_rows, count), jnp.zeros((), jnp.int32)
    # Margins already describe one column; several need passes to find their correlations.
    if d == 1:
        return unstack(in_natural_units(improve(state)[0]))
    bulks = lax.while_loop(lambda s: s[1].any() & (s[2] < MAX_PASSES), improve, state)[0]
    return unstack(in_natural_units(bulks))


def faded_moments(points: Array, weights: Array, centre: Array, whitening: Array) -> Array:
    """Σ w [1, z] [1, z]ᵀ for standardised rows z, with weights that fade with their distance."""
    z = jnp.clip(linalg.transform_columns(whitening, points.T - centre[:, None]), -1e3, 1e3)
    lifted = linalg.lifted_rows(z, np.arange(len(z) + 1))
    faded = weights * exp(-_fade(len(z)) / 2 * linalg.column_sums(z * z))
    return linalg.gram(lifted, lifted, faded)


def reweighted(moments: Array) -> Frame:
    """The normal with these `faded_moments`, corrected so that a normal sample's frame stays."""
    eps, mean = float(jnp.finfo(moments.dtype).eps), moments[0, 1:] / moments[0, 0]
    inner = (1 + _fade(len(mean))) * (moments[1:, 1:] / moments[0, 0] - jnp.outer(mean, mean))
    return Frame(mean, linalg.cholesky(inner + 100 * eps * linalg.identity(inner)))


def _fade(d: int) -> float:
    return 0.4 / d**0.5


def overlap(bulks: Sequence[Frame]) -> Frame:
    """A frame for the region where both samples have mass, which is where they are compared."""
    if len(bulks) == 1:
        return bulks[0]
    second = bulks[1].seen_from(bulks[0])
    shrink, _ = linalg.invert_identity_plus(second.covariance)
    covariance = 2 * matmul(second.covariance, shrink)
    return bulks[0].after(Frame(matvec(shrink, second.centre), linalg.cholesky(covariance)))
