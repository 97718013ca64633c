"""Normals that cover the data, on which the nodes of an integral over all space are laid."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics import linalg
from jaxbreg.core.sample import Rows
from jaxbreg.core.standardise import Affine, faded_moments, reweighted
from jaxbreg.core.thinning import drawn
from jaxbreg.core.tiles import Tiles

MOST_NORMALS = 8  # they share the nodes, so each new one makes the others coarser
LEAST_CLUSTER = 0.002  # the search for clusters ends when a smaller share of the weight is left
SEED_NEIGHBOURS = 4  # a cluster grows from the row whose so many neighbours are nearest
CHANCE_ROWS = 10  # a cluster of so few rows may have come about by chance

#: A quadrature rule: points (m, d) and weights (m,) whose weighted sum is an integral.
Rule = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Cover(abc.ABC):
    """A quadrature rule on the first `used` normals, which are stacked along a leading axis."""

    normals: Affine
    used: Array

    #: The error in a model's mass that prompts a search for clusters.
    retry_tolerance: ClassVar[float]

    @classmethod
    def on(cls, bulks: Sequence[Affine]) -> Self:
        """A cover of the first bulk, and of the second if that needs nodes of its own."""
        slots = jax.tree.map(
            lambda part: jnp.broadcast_to(part, (MOST_NORMALS, *part.shape)), bulks[0]
        )
        first = cls(slots, jnp.ones((), jnp.int32))
        return first if len(bulks) == 1 else first.covering(bulks[1])

    @classmethod
    def around(cls, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        """A cover of the bulks, and of each cluster of rows that needs nodes of its own."""
        points, weights = map(jnp.concatenate, zip(*lax.stop_gradient(samples).rows(), strict=True))

        def peel(state: tuple[Self, Array, Array]) -> tuple[Self, Array, Array]:
            cover, left, turns = state
            cluster = densest_cluster(Rows(points, left), bulks[0])
            return cover.covering(cluster), jnp.where(cluster.is_far(points), left, 0), turns + 1

        def unfinished(state: tuple[Self, Array, Array]) -> Array:
            return (state[1].sum() > LEAST_CLUSTER) & (state[2] < 2 * MOST_NORMALS)

        state = cls.on(bulks), jnp.maximum(weights, 0), jnp.zeros((), jnp.int32)
        return lax.while_loop(unfinished, peel, state)[0]

    @abc.abstractmethod
    def rule(self, alternative: Array | bool = False) -> Rule:
        """The nodes of each normal in turn. The `alternative` rule has others, to check these."""

    @abc.abstractmethod
    def cell_volume(self, points: Array) -> Array:
        """The weight that a node would have at each of the points (n, d)."""

    @abc.abstractmethod
    def coarseness(self, cluster: Affine) -> Array:
        """How poorly nodes on the unit normal serve this cluster. Above 1, it needs its own."""

    @property
    def log_volume(self) -> Array:
        """The logarithm of the volume that a weight of 1 stands for."""
        return jnp.zeros((), self.normals.centre.dtype)

    def noise(self, masses: Array) -> Array:
        """The random error in the sum of these values at the nodes."""
        return jnp.zeros((), masses.dtype)

    def covering(self, cluster: Affine) -> Self:
        """The cover with this cluster added, if it needs nodes of its own and there is room."""
        each = jax.vmap(lambda normal: self.coarseness(cluster.seen_from(normal)))(self.normals)
        best = jnp.where(jnp.arange(MOST_NORMALS, dtype=jnp.int32) < self.used, each, jnp.inf).min()
        needed = (best > 1) & jnp.isfinite(best) & (self.used < MOST_NORMALS)
        slot = jnp.where(needed, self.used, MOST_NORMALS)
        normals = jax.tree.map(lambda a, b: a.at[slot].set(b, mode="drop"), self.normals, cluster)
        return dataclasses.replace(self, normals=normals, used=self.used + needed.astype(jnp.int32))


def densest_cluster(rows: Rows, bulk: Affine) -> Affine:
    """A normal for the rows around the highest mode, with distances in the units of `bulk`.

    Its width is 0 if the rows are all tied.
    """
    d = rows.points.shape[1]
    uniforms = np.random.default_rng(0).random(256 if d == 1 else 512, np.float32)
    some = rows.points[drawn(rows.weights, uniforms)]
    z = bulk.standardise(some)
    gaps = sum(jnp.square(column[:, None] - column[None]) for column in z.T)

    def next_neighbour(_: int, reach: Array) -> Array:  # ties count once
        further = jnp.where(gaps > reach[None], gaps, jnp.inf).min(0)
        return jnp.where(further < jnp.inf, further, reach)

    reach = lax.fori_loop(0, SEED_NEIGHBOURS, next_neighbour, jnp.zeros_like(z[:, 0]))
    seed = Affine(some[reach.argmin()], bulk.factor * jnp.sqrt(reach.min()))
    rows_per_weight = rows.weights.sum() / jnp.square(rows.weights).sum()
    least_volume = seed.log_volume + d * math.log(0.01)

    def improve(_: int, cluster: Affine) -> Affine:
        moments = faded_moments(*rows, cluster.centre, linalg.invert_lower(cluster.factor))
        step, mass = reweighted(moments), moments[0, 0]
        # Few rows may be a chance clump. Widening lets the search escape it.
        doubt = jnp.minimum(CHANCE_ROWS / (mass * rows_per_weight), 4)
        covariance = (1 + doubt) * step.covariance + doubt / 20 * linalg.identity(step.centre)
        better = cluster.after(Affine(step.centre, linalg.cholesky(covariance)))
        usable = better.log_volume > least_volume  # else it is shrinking onto tied rows
        return jax.tree.map(lambda new, old: jnp.where(usable, new, old), better, cluster)

    return lax.fori_loop(0, 10, improve, seed)
