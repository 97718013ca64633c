"""Standardised coordinates, taken from the bulk of the data so that outliers do not move them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core import linalg
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.sample import Measure, Rows
from jaxbreg.core.values import exp

# A normal's standard deviation, in median and in mean absolute deviations.
SD_PER_MAD = 1.482602218505602
SD_PER_MEAN_DEVIATION = 1.2533141373155
# Half the weight, with room for rounding.
HALF = 0.5 + 1e-6
# A row is far if it lies this many standard deviations beyond a typical one.
FAR = 3.5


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
        return (z * z).sum(1) > (FAR + z.shape[1] ** 0.5) ** 2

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


class Margins(NamedTuple):
    """Each column's median and robust standard deviation, which is 0 for a constant column."""

    median: Array
    spread: Array

    @classmethod
    def of(cls, rows: Rows) -> "Margins":
        weights = jnp.maximum(rows.weights, 0)
        weights /= weights.sum()
        median = jax.vmap(_weighted_median, (1, None))
        centre = median(rows.points, weights)
        deviations = jnp.abs(rows.points - centre[None])
        mad, mean = median(deviations, weights), matvec(deviations.T, weights)
        return cls(centre, jnp.where(mad > 0, SD_PER_MAD * mad, SD_PER_MEAN_DEVIATION * mean))


def _weighted_median(values: Array, weights: Array) -> Array:
    """The first value past half the weight, found bit by bit: XLA sorts several times slower."""
    bits = jnp.finfo(values.dtype).bits
    unsigned = jnp.dtype(f"uint{bits}").type
    sign = unsigned(1 << (bits - 1))
    raw = lax.bitcast_convert_type(values, unsigned)
    keys = jnp.where(raw >= sign, ~raw, raw | sign)  # ordered as the values are

    def refine(found: Array, bit: Array) -> tuple[Array, None]:
        below = jnp.where(keys < (found | bit), weights, 0).sum()
        return jnp.where(below <= HALF, found | bit, found), None

    key, _ = lax.scan(refine, jnp.zeros((), unsigned), sign >> jnp.arange(bits, dtype=unsigned))
    return lax.bitcast_convert_type(jnp.where(key >= sign, key ^ sign, ~key), values.dtype)


def find_bulks(samples: Sequence[Measure], margins: Sequence[Margins]) -> tuple[Frame, ...]:
    """A normal that describes the bulk of each sample."""
    widest = jnp.maximum(margins[0].spread, margins[-1].spread)
    stand_in = jnp.where(widest > 0, widest, 1)
    return tuple(
        _reweighted(sample, Frame(median, jnp.diag(jnp.where(spread > 0, spread, stand_in))))
        for sample, (median, spread) in zip(samples, margins, strict=True)
    )


def bulks_of(samples: Sequence[Rows]) -> tuple[Frame, ...]:
    # No minimum depends on where its search began, so neither do its derivatives.
    samples = lax.stop_gradient(samples)
    return find_bulks(samples, [Margins.of(sample) for sample in samples])


def reweighted_step(sample: Measure, bulk: Frame) -> tuple[Frame, Array]:
    """Mean and covariance under weights that fade with distance from `bulk`, in its coordinates.

    They are corrected so that a normal sample's own frame stays as it is. Also returns the total
    of those weights.
    """
    fade = 0.4 / len(bulk.centre) ** 0.5
    eps = float(jnp.finfo(bulk.centre.dtype).eps)

    def moments(points: Array) -> Array:
        z = jnp.clip(bulk.standardise(points), -1e3, 1e3).T
        lifted = jnp.concatenate([jnp.ones_like(z[:1]), z])
        return lifted[:, None] * lifted[None] * exp(-fade / 2 * (z * z).sum(0))[None, None]

    sums = sample.expect(moments)
    mean = sums[0, 1:] / sums[0, 0]
    inner = (1 + fade) * (sums[1:, 1:] / sums[0, 0] - jnp.outer(mean, mean))
    return Frame(mean, linalg.cholesky(inner + 100 * eps * linalg.identity(inner))), sums[0, 0]


def _reweighted(sample: Measure, margins: Frame) -> Frame:
    d, eps = len(margins.centre), float(jnp.finfo(margins.centre.dtype).eps)

    def improve(_: int, bulk: Frame) -> Frame:
        centre, factor = bulk.after(reweighted_step(sample, margins.after(bulk))[0])
        # Ties must not shrink a column to nothing, nor collinear columns magnify their rounding.
        thinnest = jnp.sqrt(jnp.maximum(0.25 - jnp.square(jnp.tril(factor, -1)).sum(1), eps**1.3))
        better = Frame(centre, factor + jnp.diag(jnp.maximum(thinnest - jnp.diagonal(factor), 0)))
        usable = jnp.isfinite(better.factor).all()
        return jax.tree.map(lambda new, old: jnp.where(usable, new, old), better, bulk)

    # Margins already describe one column; several need passes to find their correlations.
    unit = Frame.identity(margins.centre)
    return margins.after(improve(0, unit) if d == 1 else lax.fori_loop(0, 6, improve, unit))


def overlap(bulks: Sequence[Frame]) -> Frame:
    """A frame for the region where both samples have mass, which is where they are compared."""
    if len(bulks) == 1:
        return bulks[0]
    second = bulks[1].seen_from(bulks[0])
    shrink, _ = linalg.invert_identity_plus(second.covariance)
    covariance = 2 * matmul(second.covariance, shrink)
    return bulks[0].after(Frame(matvec(shrink, second.centre), linalg.cholesky(covariance)))
