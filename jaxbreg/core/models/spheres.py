"""Randomised spherical-radial integration, for more columns than a grid can fill.

Each sphere about a normal's centre holds the 2d ends of a randomly turned set of axes, which
integrate cubics on it exactly. So a function that is near a normal has little random error.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.models.cover import MOST_NORMALS, Cover, Rule
from jaxbreg.core.numerics.linalg import matmul
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.standardise import Affine
from jaxbreg.core.tiles import Tiles

SPHERE_COLUMNS = 20  # the most columns that the rule accepts
SPHERE_NODES = 2**17  # shared by all the normals
TURNS = 64  # the number of random rotations, whose products give each sphere its own axes
WARP = 0.9  # one normal's nodes get a long tail in each column, by z = sinh(WARP u) / WARP


def log_sphere_area(d: int) -> float:
    return math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)


def directions(d: int, nodes: int, dtype: np.dtype, alternative: Array | bool = False) -> Array:
    """Unit vectors (spheres, 2d, d): about `nodes` in all, on a multiple of `TURNS` spheres."""
    if d > SPHERE_COLUMNS:
        raise ValueError(
            f"This integral has no closed form, and quadrature stops at {SPHERE_COLUMNS} columns; "
            f"the data has {d}. Use a ratio model, Hyvarinen for a density, a power score on "
            "normals, or give your own model a quadrature."
        )
    # The barrier keeps XLA from multiplying the constants out while it compiles, which is slow.
    left, right, spare = lax.optimization_barrier(jnp.asarray(_rotations(d).astype(dtype)))
    right = jnp.where(alternative, spare, right)[: max(1, round(nodes / (2 * d * TURNS)))]
    axes = matmul(left[None, :TURNS], right[:, None]).reshape(-1, d, d)
    return jnp.concatenate([axes, -axes], 1)


@functools.cache
def _rotations(d: int) -> np.ndarray:
    count = max(TURNS, SPHERE_NODES // (2 * d * TURNS) + 1)
    q, r = np.linalg.qr(np.random.default_rng(0).normal(size=(3, count, d, d)))
    return q * np.sign(np.diagonal(r, axis1=2, axis2=3))[:, :, None]


class Radii(NamedTuple):
    """Spheres whose log-radii, from `low` to `high` about log √d, crowd within ±`width`."""

    d: int
    low: float
    high: float
    width: float

    def at(self, shares: Array) -> Array:
        """The radii that have these shares of the spheres inside them."""
        first, last = self._ends
        return self._middle * jnp.exp(self.width * jnp.sinh(first + shares * (last - first)))

    def log_density(self, squares: Array) -> Array:
        """The logarithm of the nodes' density in space, at these squared radii."""
        (first, last), d = self._ends, self.d
        log = jnp.log(squares / self._middle**2) / 2
        constant = math.log(last - first) + log_sphere_area(d) + d * math.log(self._middle)
        inside = (self.low <= log) & (log <= self.high)
        return jnp.where(
            inside, -constant - d * log - jnp.log(self.width**2 + log**2) / 2, -jnp.inf
        )

    @property
    def _middle(self) -> float:
        return 0.9 * self.d**0.5  # a little inside a normal's, towards those of its powers

    @property
    def _ends(self) -> tuple[float, float]:
        return math.asinh(self.low / self.width), math.asinh(self.high / self.width)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Spheres(Cover):
    """An equal share of the spheres on each normal. A node's weight is 1 / the density of nodes."""

    warped: Array = MOST_NORMALS  # type: ignore[assignment]  # the index of that normal, if any

    retry_tolerance = 2e-3  # looser than the grids', to allow for the random error

    @classmethod
    def on(cls, bulks: Sequence[Affine]) -> Self:
        return dataclasses.replace(super().on(bulks), warped=jnp.asarray(MOST_NORMALS, jnp.int32))

    @classmethod
    def around(cls, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        """Two more normals serve models of independent columns with short or long tails."""
        cover = super().around(samples, bulks)
        scales = jnp.sqrt(jnp.diagonal(bulks[0].covariance))
        cover = cover.covering(Affine(bulks[0].centre, jnp.diag(scales)))
        long_tailed = Affine(bulks[0].centre, 0.75 * jnp.diag(scales))
        slot = jnp.minimum(cover.used, MOST_NORMALS - 1)
        normals = jax.tree.map(lambda a, b: a.at[slot].set(b), cover.normals, long_tailed)
        return cls(normals, slot + 1, slot)

    def rule(self, alternative: Array | bool = False) -> Rule:
        ways = self._directions(alternative)
        index, each = jnp.arange(len(ways), dtype=jnp.int32), len(ways) // self.used
        owner = jnp.minimum(index // each, self.used - 1)
        shares = ((index % each).astype(ways.dtype) + 0.5) / each.astype(ways.dtype)
        z = self._radii.at(shares)[:, None, None] * ways
        warped = jnp.sinh(WARP * jnp.clip(z, -20, 20)) / WARP
        z = jnp.where((owner == self.warped)[:, None, None], warped, z)
        centre, factor = (part[owner] for part in self.normals)
        points = (centre[:, None] + matmul(z, factor.mT)).reshape(-1, ways.shape[-1])
        weights = self.cell_volume(points)
        spare = jnp.repeat(index >= each * self.used, ways.shape[1])
        return points, jnp.where(spare | ~jnp.isfinite(weights), 0, weights)

    def cell_volume(self, points: Array) -> Array:
        def add(index: Array, total: Array) -> Array:
            normal = jax.tree.map(lambda part: part[index], self.normals)
            z = normal.standardise(points)

            def unwarped() -> tuple[Array, Array]:
                slopes = jnp.sqrt(1 + jnp.square(WARP * z))
                u = jnp.log(jnp.abs(WARP * z) + slopes) / WARP
                return (u * u).sum(1), jnp.log(slopes).sum(1)

            squares, log_stretch = lax.cond(
                index == self.warped, unwarped, lambda: ((z * z).sum(1), jnp.zeros_like(total))
            )
            log_volume = normal.log_volume - self.log_volume + log_stretch
            return total + jnp.exp(self._radii.log_density(squares) - log_volume)

        spheres, ways, _ = jax.eval_shape(self._directions, False).shape
        density = lax.fori_loop(0 * self.used, self.used, add, jnp.zeros_like(points[:, 0]))
        return 1 / (density * (spheres // self.used * ways).astype(points.dtype))

    def coarseness(self, cluster: Affine) -> Array:
        # Twice the Kullback–Leibler divergence.
        squares = jnp.square(cluster.centre).sum() + jnp.square(cluster.factor).sum()
        return (squares - len(cluster.centre) - 2 * cluster.log_volume) / 2

    @property
    def log_volume(self) -> Array:
        """Weights are in units of the first normal's volume, which itself can overflow float32."""
        return Affine(*(part[0] for part in self.normals)).log_volume

    def noise(self, masses: Array) -> Array:
        """Two standard errors, from the gaps between neighbouring spheres, which are random."""
        sums = masses.reshape(-1, 2 * self._radii.d).sum(1)
        return jnp.sqrt(2 * jnp.square(jnp.diff(sums)).sum())

    def _directions(self, alternative: Array | bool) -> Array:
        return directions(self._radii.d, SPHERE_NODES, self.normals.centre.dtype, alternative)

    @property
    def _radii(self) -> Radii:
        d = self.normals.centre.shape[1]
        return Radii(d, -min(2.5, 25 / d), min(5, 40 / d), 0.2)  # so that r^d is within float32
