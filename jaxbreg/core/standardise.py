"""Standardised coordinates, taken from the bulk of the data so that outliers do not move them.

A sample's bulk is a normal that describes most of its rows. A fit's frame is the coordinate frame
that it is solved in. Both are held as an `Affine` map from standardised points.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.numerics.pytree import select, unstack
from jaxbreg.core.numerics.sums import weighted_sums
from jaxbreg.core.outlyingness import FAR, Margins, Projections, fade, faded_sums, mean_and_factor
from jaxbreg.core.sample import Sample
from jaxbreg.core.tiles import Tiles

# A row is far if it lies this many standard deviations beyond a typical one.
OUTLIER_SDS = 3.5
OUTLYING_SDS = 3.0  # a row farther out in some projection is no part of the bulk
MAX_PASSES = 6  # of reweighting
SETTLED_SDS = 0.1  # a pass that moves a bulk by less, in its standard deviations, is the last


def far_distance(d: int, sds: float = OUTLIER_SDS) -> float:
    """The standardised distance beyond which a row of d columns is far from a normal bulk."""
    return sds + d**0.5


class Affine(NamedTuple):
    """The map x = centre + factor z, and so also the normal with that mean and Cholesky factor."""

    centre: Array  # (d,)
    factor: Array  # (d, d), lower triangular

    @classmethod
    def identity(cls, like: Array) -> "Affine":
        return cls(jnp.zeros_like(like), linalg.identity(like))

    @property
    def covariance(self) -> Array:
        return matmul(self.factor, self.factor.T)

    @property
    def log_volume(self) -> Array:
        return linalg.log_det_lower(self.factor)

    def standardise(self, points: Array) -> Array:
        """z for points x of shape (n, d)."""
        return standardiser(self)(points)

    def is_far(self, points: Array, sds: float = OUTLIER_SDS) -> Array:
        """Which of the points (n, d) this normal would not have drawn."""
        z = self.standardise(points)
        return (z * z).sum(1) > far_distance(z.shape[1], sds) ** 2

    def place(self, z: Array) -> Array:
        """x for standardised points z of shape (n, d)."""
        return self.centre[None] + matmul(z, self.factor.T)

    def after(self, inner: "Affine") -> "Affine":
        """The composition that applies `inner` first, and then this map."""
        return Affine(self.place(inner.centre[None])[0], matmul(self.factor, inner.factor))

    def seen_from(self, outer: "Affine") -> "Affine":
        """This map in the coordinates of `outer`, so that `outer.after` gives it back."""
        inverse = linalg.invert_lower(outer.factor)
        return Affine(matvec(inverse, self.centre - outer.centre), matmul(inverse, self.factor))

    def inverse(self) -> "Affine":
        return Affine.identity(self.centre).seen_from(self)


def standardiser(frame: Affine | None) -> Callable[[Array], Array]:
    """The map from x (n, d) to a finite z. It inverts the factor once, ahead of any loop."""
    if frame is None:
        return lambda points: points
    inverse = linalg.invert_lower(frame.factor)
    limit = float(jnp.finfo(inverse.dtype).max) ** 0.75  # leaves room to divide by a small width
    return lambda x: (
        jnp.clip(linalg.transform_columns(inverse, x.T - frame.centre[:, None]), -limit, limit).T
    )


class _Pass(NamedTuple):
    """The state of the reweighting, stacked over the samples."""

    bulks: Affine  # in units of the margins
    projections: Projections | None
    moving: Array
    passes: Array


def bulks_of(samples: Tiles, searches: bool = True) -> Sequence[Affine]:
    """A normal for the bulk of each sample: the reweighted moments of its rows, less the outlying.

    Unless it `searches` projections for those, a cluster can inflate it, which only a start minds.
    """
    # No minimum depends on where its search began, so neither do its derivatives.
    samples = lax.stop_gradient(samples)
    median, spread = margins = Margins.of_tiles(samples)
    (count, d), eps = median.shape, float(jnp.finfo(median.dtype).eps)
    enough_rows = (
        d == 1 or samples.sums(lambda _, w: weighted_sums(w != 0, jnp.ones_like(w))) > 2 * d
    )
    widest = spread.max(0, keepdims=True)
    spread = jnp.where(spread > 0, spread, jnp.where(widest > 0, widest, 1))

    def in_natural_units(bulks: Affine) -> Affine:
        return Affine(median + spread * bulks.centre, spread[:, :, None] * bulks.factor)

    def improved(bulk: Affine, moments: Array, enough: Array) -> tuple[Affine, Array]:
        step = reweighted(moments)
        centre, factor = bulk.after(step)
        # Ties must not shrink a column to nothing, nor collinear columns magnify their rounding.
        thinnest = jnp.sqrt(jnp.maximum(0.04 - jnp.square(jnp.tril(factor, -1)).sum(1), eps**1.3))
        floor = jnp.where(jnp.eye(d, dtype=bool), thinnest[:, None], -jnp.inf)
        usable = jnp.isfinite(factor).all() & enough
        moved = (jnp.abs(step.factor - linalg.identity(centre)) > SETTLED_SDS).any()
        return select(usable, Affine(centre, jnp.maximum(factor, floor)), bulk), usable & moved

    def improve(state: _Pass) -> _Pass:
        bulks, projections, moving, passes = state
        centres, factors = in_natural_units(bulks)
        whitenings = jax.vmap(linalg.invert_lower)(factors)
        moments = samples.sums(_inner_moments, projections, centres, whitenings)
        bulks, moving = jax.vmap(improved)(bulks, moments, moving)
        if projections is not None:  # rows that a narrow half left out may now come back
            projections = jax.vmap(Projections.under)(projections, *bulks)
        return _Pass(bulks, projections, moving, passes + 1)

    unit = Affine(0 * spread, jnp.broadcast_to(linalg.identity(median[0]), (count, d, d)))
    projections = Projections.of(samples, margins) if searches else None
    first = _Pass(unit, projections, jnp.broadcast_to(enough_rows, count), jnp.zeros((), jnp.int32))
    last = lax.while_loop(lambda at: at.moving.any() & (at.passes < MAX_PASSES), improve, first)
    return unstack(in_natural_units(last.bulks))


@partial(jit, static_argnums=1, serial=True)
def bulks_of_samples(samples: Sequence[Sample], padded: bool) -> Sequence[Affine]:
    """`bulks_of` as a program of its own, for samples that may come from `pad`."""
    return bulks_of(Tiles.of_samples(samples, padded))


def _inner_moments(
    points: Array, weights: Array, projections: Projections | None, centre: Array, whitening: Array
) -> Array:
    if projections is not None:
        weights = jnp.where(projections.outlyingness(points) > OUTLYING_SDS, 0, weights)
    return faded_moments(points, weights, centre, whitening)


def faded_moments(points: Array, weights: Array, centre: Array, whitening: Array) -> Array:
    """Σ w [1, z] [1, z]ᵀ for standardised rows z, with weights that fade with their distance."""
    z = linalg.transform_columns(whitening, points.T - centre[:, None])
    return faded_sums(jnp.clip(z, -FAR, FAR), weights)


def reweighted(moments: Array) -> Affine:
    """The normal with these `faded_moments`, corrected so that a normal sample's is unchanged."""
    mean, factor = mean_and_factor(moments)
    return Affine(mean, (1 + fade(len(mean))) ** 0.5 * factor)


def overlap(bulks: Sequence[Affine]) -> Affine:
    """A frame for the region where both samples have mass, which is where they are compared."""
    if len(bulks) == 1:
        return bulks[0]
    second = bulks[1].seen_from(bulks[0])
    shrink, _ = linalg.invert_identity_plus(second.covariance)
    covariance = 2 * matmul(second.covariance, shrink)
    return bulks[0].after(Affine(matvec(shrink, second.centre), linalg.cholesky(covariance)))


def plain_bulk(samples: Tiles, columns: Callable[[Array], Array] = jnp.transpose) -> Affine:
    """The mean and covariance of one sample's `columns` (d, n), for a fit that is not robust."""
    samples = lax.stop_gradient(dataclasses.replace(samples, weights=jnp.abs(samples.weights)))
    centre = samples.means(columns)[0]
    eps = float(jnp.finfo(centre.dtype).eps)
    spread = samples.means(lambda points: jnp.abs(columns(points) - centre[:, None]))[0]
    # A constant column has only rounding for a spread, which must not be magnified.
    sizes = jnp.abs(centre)
    spread = jnp.where(spread > 8 * eps * sizes, spread, jnp.where(sizes > 0, sizes, 1))

    def products(points: Array, weights: Array) -> Array:
        z = (columns(points) - centre[:, None]) / spread[:, None]
        return linalg.gram(z, z, weights)

    covariance = samples.sums(products)[0]
    rounding = 100 * eps * jnp.maximum(jnp.diagonal(covariance), 1)
    factor = linalg.cholesky(covariance + jnp.diag(rounding))
    # Nor must what is left of a column that the earlier ones explain. The last may be a response.
    is_explained = (jnp.square(jnp.diagonal(factor)) < 10 * rounding).at[-1].set(False)
    return Affine(centre, spread[:, None] * jnp.where(jnp.diag(is_explained), 1, factor))
