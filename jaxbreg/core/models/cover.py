"""Normals that cover the data, on which the nodes of an integral over all space are laid."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.models.clusters import densest_cluster
from jaxbreg.core.sample import Rows
from jaxbreg.core.standardise import Frame
from jaxbreg.core.tiles import Tiles

MOST_FRAMES = 8
LEAST_CLUSTER = 0.002  # a share of the weight


@dataclasses.dataclass(frozen=True)
class Cover(abc.ABC):
    """A quadrature rule on the first `used` frames, which are stacked along a leading axis."""

    frames: Frame
    used: Array

    #: The error in a model's mass that prompts a search for clusters.
    retry_tolerance: ClassVar[float]

    @classmethod
    def on(cls, bulks: Sequence[Frame]) -> Self:
        """For the first bulk, and for the second if it needs a frame of its own."""
        slots = jax.tree.map(
            lambda part: jnp.broadcast_to(part, (MOST_FRAMES, *part.shape)), bulks[0]
        )
        first = cls(slots, jnp.ones((), jnp.int32))
        return first if len(bulks) == 1 else first.covering(bulks[1])

    @classmethod
    def around(cls, samples: Tiles, bulks: Sequence[Frame]) -> Self:
        """For the bulks, and then for each cluster of rows that needs a frame of its own."""
        points, weights = map(jnp.concatenate, zip(*lax.stop_gradient(samples).rows(), strict=True))

        def peel(state: tuple[Self, Array, Array]) -> tuple[Self, Array, Array]:
            cover, left, turns = state
            cluster = densest_cluster(Rows(points, left), bulks[0])
            return cover.covering(cluster), jnp.where(cluster.is_far(points), left, 0), turns + 1

        def unfinished(state: tuple[Self, Array, Array]) -> Array:
            return (state[1].sum() > LEAST_CLUSTER) & (state[2] < 2 * MOST_FRAMES)

        state = cls.on(bulks), jnp.maximum(weights, 0), jnp.zeros((), jnp.int32)
        return lax.while_loop(unfinished, peel, state)[0]

    @abc.abstractmethod
    def rule(self, other: Array | bool = False) -> tuple[Array, Array]:
        """Points (m, d) and weights (m,) whose weighted sum is an integral. Frames come in turn.

        The `other` rule has other nodes: it is for checking the first.
        """

    @abc.abstractmethod
    def cell_volume(self, points: Array) -> Array:
        """The weight that a node would have at each of the points (n, d)."""

    @abc.abstractmethod
    def coarseness(self, cluster: Frame) -> Array:
        """How poorly nodes on the unit normal serve this cluster. Above 1, it needs its own."""

    @property
    def log_unit(self) -> Array:
        """The logarithm of the volume that a weight of 1 stands for."""
        return jnp.zeros((), self.frames.centre.dtype)

    def noise(self, masses: Array) -> Array:
        """The random error in the sum of these values at the nodes."""
        return jnp.zeros((), masses.dtype)

    def covering(self, cluster: Frame) -> Self:
        """With a frame for the cluster, if it needs one and there is room."""
        each = jax.vmap(lambda frame: self.coarseness(cluster.seen_from(frame)))(self.frames)
        best = jnp.where(jnp.arange(MOST_FRAMES, dtype=jnp.int32) < self.used, each, jnp.inf).min()
        needed = (best > 1) & jnp.isfinite(best) & (self.used < MOST_FRAMES)
        slot = jnp.where(needed, self.used, MOST_FRAMES)
        frames = jax.tree.map(lambda a, b: a.at[slot].set(b, mode="drop"), self.frames, cluster)
        return dataclasses.replace(self, frames=frames, used=self.used + needed.astype(jnp.int32))
