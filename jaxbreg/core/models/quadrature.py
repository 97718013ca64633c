"""Integration over the whole space, on nodes around normals that cover the data."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.models.support import WIDER, Listed, Support
from jaxbreg.core.numerics import linalg
from jaxbreg.core.numerics.linalg import matmul
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.sample import Rows
from jaxbreg.core.standardise import Affine, faded_moments, reweighted
from jaxbreg.core.thinning import drawn
from jaxbreg.core.tiles import Tiles

GRID_NODES = 1024, 160**2, 48**3  # The grids share this many nodes in 1, 2 and 3 dimensions.
MOST_COMBINATIONS = 2**20  # A rule on discrete columns may have this many nodes.
EDGE_DEPTH = 20  # g ends at an edge if its last mass is within exp(−this) of its largest.
COARSEST_CELL = 2.5  # A cluster gets its own grid if the others' cells are this much larger there.
SPHERE_COLUMNS = 20  # The spherical rule accepts this many columns.
SPHERE_NODES = 2**17  # The normals share this many nodes on their spheres.
TURNS = 64  # Products of this many random rotations give each sphere its own axes.
WARP = 0.9  # One normal's nodes get a long tail in each column, by z = sinh(WARP u) / WARP.
MOST_NORMALS = 8  # The normals share the nodes, so each new one makes the others coarser.
LEAST_CLUSTER = 0.002  # The search for clusters ends when a smaller share of the weight is left.
SEED_NEIGHBOURS = 4  # A cluster grows from the row that has this many neighbours nearest to it.
CHANCE_ROWS = 10  # A cluster of so few rows may have come about by chance.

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

    def normal(self, index: Array | int) -> Affine:
        return jax.tree.map(lambda part: part[index], self.normals)

    def _fold(self, fn: Callable[[Array, Array, Affine], Array], first: Array) -> Array:
        """`fn(total, index, normal)` over the normals in use."""
        return lax.fori_loop(
            0 * self.used, self.used, lambda i, total: fn(total, i, self.normal(i)), first
        )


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


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Grids(Cover):
    """A grid on each normal. Those of the alternative rule reach farther.

    A grid is even in asinh(z): fine at its centre, and long enough for heavy tails. Each place
    belongs, by a smooth partition of unity, to the grids that are finest there.
    """

    retry_tolerance = 1e-4  # grids on a smooth model are far more exact than this

    def rule(self, alternative: Array | bool = False) -> Rule:
        d = self.normals.centre.shape[1]
        side, spacing = self._layout(alternative)
        index = jnp.arange(GRID_NODES[d - 1], dtype=jnp.int32)
        owner = jnp.minimum(index // side**d, self.used - 1)
        digits = jnp.stack([index // side**axis % side for axis in range(d)], 1)
        growth = exp((2 * digits + 1 - side).astype(spacing.dtype) * spacing / 2)
        z = (growth - 1 / growth) / 2
        centre, factor = (part[owner] for part in self.normals)
        points = centre + (factor * z[:, None]).sum(-1)
        edge = jnp.sinh(side.astype(spacing.dtype) * spacing / 2)

        def fineness(z: Array, log_volume: Array) -> tuple[Array, Array]:
            """s and l such that a grid's part in the partition of unity goes as exp(l) / s³.

            That part is large where the grid is fine, and fades out towards its edge.
            """
            squares = jnp.square(jnp.minimum(jnp.abs(z), 10 * edge)).sum(1)
            return 1 + squares, -6 * log_volume / d - 40 * squares / edge**2

        log_volumes = jax.vmap(lambda normal: normal.log_volume)(self.normals)
        owner_square, owner_log = fineness(z, log_volumes[owner])

        def add(total: Array, _: Array, normal: Affine) -> Array:
            square, log = fineness(normal.standardise(points), normal.log_volume)
            return total + (owner_square / square) ** 3 * exp(log - owner_log)

        volumes = _cell_volume(z, jnp.exp(log_volumes)[owner], spacing)
        weights = volumes / self._fold(add, jnp.zeros_like(owner_log))
        return points, jnp.where(index < self.used * side**d, weights, 0)

    def cell_volume(self, points: Array) -> Array:
        _, spacing = self._layout(False)

        def finest(least: Array, _: Array, normal: Affine) -> Array:
            volume = _cell_volume(normal.standardise(points), jnp.exp(normal.log_volume), spacing)
            return jnp.minimum(least, volume)

        return self._fold(finest, jnp.full_like(points[:, 0], jnp.inf))

    def coarseness(self, cluster: Affine) -> Array:
        distance = jnp.square(cluster.centre).sum()
        cell = jnp.square(cluster.inverse().factor).sum() / len(cluster.centre)
        # A grid that is much narrower than the cluster does not reach its tails.
        return jnp.maximum(cell * (1 + distance), 1 / cell) / COARSEST_CELL**2

    def _layout(self, wider: Array | bool) -> tuple[Array, Array]:
        """The nodes on each axis of a grid, and their spacing in asinh(z)."""
        d, dtype = self.normals.centre.shape[1], self.normals.centre.dtype
        sides = ((GRID_NODES[d - 1] / np.arange(1, MOST_NORMALS + 1)) ** (1 / d) + 1e-6).astype(
            np.int32
        )
        spacings = jnp.asarray(2 * np.minimum(0.65 * np.sqrt(sides), 8) / sides, dtype)
        spacing = spacings[self.used - 1]
        return jnp.asarray(sides)[self.used - 1], jnp.where(wider, WIDER * spacing, spacing)


def _cell_volume(z: Array, volume: Array, spacing: Array) -> Array:
    return volume * jnp.sqrt(1 + z * z).prod(1) * spacing ** z.shape[1]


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
    """Randomised spherical-radial nodes, for more columns than a grid can fill.

    Each sphere about a normal's centre holds the 2d ends of a randomly turned set of axes, which
    integrate cubics on it exactly. The normals share the spheres equally, and a node's weight is
    1 / the density of nodes.
    """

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
        def add(total: Array, index: Array, normal: Affine) -> Array:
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
        density = self._fold(add, jnp.zeros_like(points[:, 0]))
        return 1 / (density * (spheres // self.used * ways).astype(points.dtype))

    def coarseness(self, cluster: Affine) -> Array:
        # Twice the Kullback–Leibler divergence.
        squares = jnp.square(cluster.centre).sum() + jnp.square(cluster.factor).sum()
        return (squares - len(cluster.centre) - 2 * cluster.log_volume) / 2

    @property
    def log_volume(self) -> Array:
        """Weights are in units of the first normal's volume, which itself can overflow float32."""
        return self.normal(0).log_volume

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


def product_rule(support: Support, normal: Affine, alternative: Array | bool) -> Rule:
    """Every combination of the nodes of each column's own rule, about a normal on the line."""
    columns = support.for_columns(len(normal.centre)).columns
    unlisted = sum(not isinstance(column, Listed) for column in columns)
    count = round(GRID_NODES[min(unlisted, 3) - 1] ** (1 / max(min(unlisted, 3), 1)))
    widths = jnp.sqrt(jnp.square(normal.factor).sum(1))
    rules = [c.rule(normal.centre[i], widths[i], count, alternative) for i, c in enumerate(columns)]
    if (size := math.prod(len(weights) for _, weights in rules)) > MOST_COMBINATIONS:
        raise ValueError(
            f"This support needs {size:,} nodes, and the limit is {MOST_COMBINATIONS:,}. Fit fewer "
            "columns at a time, or give the model a quadrature."
        )
    points, weights = (jnp.meshgrid(*parts, indexing="ij") for parts in zip(*rules, strict=True))
    return jnp.stack(points, -1).reshape(size, -1), jnp.ravel(math.prod(weights))


def carries_mass(logs: Array, weights: Array, depth: float | None = None) -> Array:
    """Which nodes' masses are within exp(−depth) of the largest on the first axis, from log g.

    At the default depth even their square roots are lost in rounding.
    """
    depth = -2 * math.log(jnp.finfo(logs.dtype).eps) if depth is None else depth
    masses = jnp.where(logs < jnp.inf, logs + jnp.log(jnp.abs(weights)), -jnp.inf)
    return masses > masses.max(0, keepdims=True) - depth


def has_edge(logs: Array, weights: Array) -> Array:
    """Whether log g stops being a number before it has faded, along nodes on the first axis."""
    ended, heavy = ~(logs > -jnp.inf) & (weights > 0), carries_mass(logs, weights, EDGE_DEPTH)
    return ((heavy[:-1] & ended[1:]) | (ended[:-1] & heavy[1:])).any(0) | ~heavy.any(0)


def crossing_correction(masses: Array) -> Array:
    """What Σ |masses| misses of ∫ |f| at the kinks where f crosses zero, on grids in one dimension.

    It is the first term of the Euler–Maclaurin series, and makes L1 smooth as the kinks move.
    """
    left, right = jnp.abs(masses[:-1]), jnp.abs(masses[1:])
    crossing = masses[:-1] * masses[1:] < -(jnp.finfo(masses.dtype).tiny ** 0.5)
    rise = jnp.where(crossing, left + right, 1)
    return jnp.where(crossing, rise / 6 - left * right / rise, 0).sum()


def trimmed(points: Array, weights: Array, inside: Callable[[Array], Array]) -> Array:
    """The weights of grids in one dimension, with each cell ending where `inside` does."""
    within = inside(points)
    edges = (within[:-1] != within[1:]) & (points[:-1] < points[1:])
    (before,) = jnp.nonzero(edges, size=2 * MOST_NORMALS, fill_value=len(points))
    last = jnp.where(within[before], before, before + 1)
    beyond = 2 * before + 1 - last

    def refine(reach: Array, half: Array) -> tuple[Array, None]:
        further = points[last] + (reach + half) * (points[beyond] - points[last])
        return jnp.where(inside(further), reach + half, reach), None

    halves = 0.5 ** jnp.arange(1, 17, dtype=weights.dtype)
    reach, _ = lax.scan(refine, jnp.zeros(len(last), weights.dtype), halves)
    # The last cell ends at the edge, and its neighbour corrects for the slope (Euler–Maclaurin).
    slope = 1 / 12 - reach * reach / 2
    factors = jnp.ones_like(weights).at[last].add(reach - 0.5 - slope, mode="drop")
    inner = jnp.where(before < len(points), 2 * last - beyond, len(points))
    return weights * factors.at[inner].add(slope, mode="drop")
