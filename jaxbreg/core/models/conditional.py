"""A user's conditional density, which each row integrates on nodes around its own peak."""

import dataclasses
import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.models.base import Theta
from jaxbreg.core.models.integrated import Integrated
from jaxbreg.core.models.quadrature import Rule, carries_mass, has_edge
from jaxbreg.core.models.support import ColumnSupport, Listed, Support, grid
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Integral, Positive, RowTerms

ROW_NODES = 128
SEARCH_NODES, SEARCH_REACH = 33, 6.0  # a pass of the search narrows by up to 7, or widens by 30
SEARCH_PASSES = 40


@pytree_dataclass
class ConditionalModel(Integrated):
    """The density exp(fn(theta, x, y)) of a response y given x: any regression.

    Args:
        fn: log p(y | x) at one row. y is a scalar, and x has the shape of a row: () or (d,).
        init: the first θ, which may be any pytree. The fit is the minimum nearest to it.
        quadrature: values of y (m,) and their weights (m,), in place of nodes around each peak.
        support: where y lives: a tuple (low, high) with None for no end, "counts" or a list.

    >>> line = jb.ConditionalModel(lambda t, x, y: jax.scipy.stats.t.logpdf(y - t * x, 3), 0.0)
    >>> print(f"{jb.fit(jb.DensityPower(0.5), line, x, 2 * x + y - 1).theta:.0f}")
    2
    """

    target = Target.CONDITIONAL

    def for_points(self, shape: tuple[int, ...]) -> Self:
        if len(self.support.columns) > 1:
            raise ValueError(f"The support of {self} is that of its response, one column.")
        support = Support(self.support.columns, of_response=True)
        return dataclasses.replace(super().for_points(shape), support=support)

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._inside(theta, points, -jnp.inf))

    def row_terms(self, theta: Theta, points: Array) -> RowTerms:
        nodes, weights = self._rule(theta, points)
        integral = Integral.on_nodes(self._at_nodes(theta, points, nodes), weights)
        return RowTerms(lambda term: term(self.evaluate(theta, points)), integral)

    def moments(self, theta: Theta, points: Array) -> tuple[Array, Array]:
        nodes, weights = self._rule(theta, points)
        shares = jax.nn.softmax(self._at_nodes(theta, points, nodes) + jnp.log(weights), 0)
        mean = (shares * nodes).sum(0)
        return mean, jnp.sqrt((shares * jnp.square(nodes - mean[None])).sum(0))

    def check(self, theta: Theta, samples: Tiles) -> tuple[Array, Array]:
        def faults(points: Array) -> Array:
            rule = partial(self._response.rule, *self._peaks(theta, points), ROW_NODES)
            nodes, weights = jax.vmap(rule)(jnp.arange(2) == 1)
            logs = jax.vmap(partial(self._at_nodes, theta, points))(nodes)
            kept = jax.vmap(carries_mass)(logs, weights)
            first, second = jnp.where(kept, jnp.exp(logs) * weights, 0).sum(1)
            gap = 0 * logs[0, 0] if self.tuning.is_local else jnp.abs(second / first - 1)
            edge = has_edge(logs[0], weights[0]) & (not self._response.is_discrete)
            # A mass that two rules put 10% apart is most likely infinite.
            return jnp.stack([jnp.fmin(gap, 1), *jnp.array([edge | ~(gap < 0.1), edge], gap.dtype)])

        error, improper, edges = samples.means(faults)[0]
        return jnp.where(edges > 0, jnp.inf, error), improper > 0.5

    @property
    def _response(self) -> ColumnSupport:
        return self.support.columns[0]

    def _argument_shapes(self, point: jax.ShapeDtypeStruct) -> tuple[Theta, ...]:
        return *super()._argument_shapes(point), point.update(shape=())

    def _call(self, theta: Theta, points: Array) -> Array:
        return in_blocks(lambda rows: self._at_nodes(theta, rows, rows[None, :, -1])[0], points)

    def _at_nodes(self, theta: Theta, points: Array, nodes: Array) -> Array:
        """log g at values (m, n) of each row's y. What depends on x alone is computed once."""

        def at(x: Array, y: Array) -> Array:
            return self._number(self._function(theta, x, y), y)

        x = points[:, :-1].reshape(-1, *self.point_shape)
        return jax.vmap(jax.vmap(at), (None, 0))(x, nodes)

    def _rule(self, theta: Theta, points: Array) -> Rule:
        """Nodes and weights (m, n) for each row."""
        if self.quadrature is not None:
            nodes, weights = self._given_rule((), theta)
            return jnp.tile(nodes, len(points)), jnp.tile(weights[:, None], len(points))
        theta, points = lax.stop_gradient((theta, points))
        centres, widths = self._peaks(theta, points)
        nodes, weights = self._response.rule(centres, widths, ROW_NODES)
        # The nodes reach the extremes of the floats, where g's derivatives need not be numbers.
        kept = carries_mass(self._at_nodes(theta, points, nodes), weights)
        stand_in = jnp.where(kept, nodes, -jnp.inf).max(0, keepdims=True)
        return jnp.where(kept, nodes, stand_in), jnp.where(kept, weights, 0)

    def _peaks(self, theta: Theta, points: Array) -> tuple[Array, Array]:
        """Each row's mode on the support's line, and the width of a normal as high and as heavy.

        The search zooms in from the row's own y, which for most rows is near the mode.
        """
        response = self._response

        def zoom(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            centres, widths, _, passes = state
            places, spacings = grid(centres, widths, SEARCH_NODES, SEARCH_REACH)
            nodes, slopes = response.from_line(places)
            logs = lax.stop_gradient(self._at_nodes(theta, points, nodes)) + jnp.log(slopes)
            logs = jnp.where(logs < jnp.inf, logs, -jnp.inf)
            masses = jnp.exp(logs - logs.max(0, keepdims=True)) * spacings
            # As powers of two, the widths do not move with every small change of θ.
            found = jnp.exp2(jnp.round(jnp.log2(masses.sum(0) / math.sqrt(2 * math.pi))))
            modes = jnp.take_along_axis(places, logs.argmax(0)[None], 0)[0]
            moved = (
                (jnp.abs(modes - centres) > widths) | (found < widths / 2) | (found > 2 * widths)
            )
            new = jnp.where(found > 0, modes, centres), jnp.where(found > 0, found, widths)
            return *new, (moved & (found > 0)).any(), passes + 1

        centres = response.to_line(response.nearest(points[:, -1]))
        state = centres, jnp.ones_like(centres), jnp.asarray(True), jnp.zeros((), jnp.int32)
        if isinstance(response, Listed):
            return state[:2]
        return lax.while_loop(lambda state: state[2] & (state[3] < SEARCH_PASSES), zoom, state)[:2]
