"""A user's density, difference or conditional density, integrated on nodes that a fit checks."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.models.base import Attempt, Model, Theta, alpha_of, is_strong_pole
from jaxbreg.core.models.custom import STATIC, Custom, StepSizes
from jaxbreg.core.models.quadrature import (
    GRID_NODES,
    TURNS,
    Cover,
    Grids,
    Rule,
    Spheres,
    carries_mass,
    crossing_correction,
    has_edge,
    product_rule,
    trimmed,
)
from jaxbreg.core.models.scaled import unscaled
from jaxbreg.core.models.support import REACH, ColumnSupport, Listed, Support, grid
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.pytree import pytree_dataclass, select
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine, bulks_of
from jaxbreg.core.status import Status, first_of, is_estimate
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Integral, Positive, RowTerms, Signed, Values

MASS_TOLERANCE = 0.01  # A fit fails if its model's mass may have a larger relative error.

ROW_NODES = 128  # Each row of a regression is integrated on this many nodes around its peak.
SEARCH_NODES, SEARCH_REACH = 33, 6.0  # A pass of the search for it narrows by 7, or widens by 30.
SEARCH_PASSES = 40


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Nodes(StepSizes):
    """A model's quadrature, unless the user gave one. It is laid on the support's line.

    `is_local` and `alpha` are the score's, and the second is kept only where g may have a pole.
    `rule` holds the cover's nodes once they are `tabulated`.
    """

    support: Support = dataclasses.field(default=Support(), metadata=STATIC)
    has_nodes: bool = dataclasses.field(default=False, metadata=STATIC)
    is_local: bool = dataclasses.field(default=False, metadata=STATIC)
    alpha: Array | None = None
    bulk: Affine | None = None
    cover: Cover | None = None
    rule: Rule | None = None

    @property
    def log_volume(self) -> Array | float:
        return 0.0 if self.cover is None else self.cover.log_volume

    def first(self, model: Model, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        tuned = super().first(model, samples, bulks)
        if not model.target.per_volume:
            return tuned
        bulks = self._on_line(samples.thinned(GRID_NODES[0]), bulks)[1]
        cover = self._kind(bulks).on(bulks) if self.has_nodes else None
        return dataclasses.replace(tuned, bulk=bulks[0], cover=cover)

    def second(self, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        samples, bulks = self._on_line(samples, bulks)
        return dataclasses.replace(self, cover=self._kind(bulks).around(samples, bulks))

    def tabulated(self) -> Self:
        if self.cover is None or self.rule is not None:
            return self
        return dataclasses.replace(self, rule=self.nodes())

    def nodes(self, alternative: Array | bool = False) -> Rule:
        assert self.cover is not None
        if self.support.is_discrete:
            return product_rule(self.support, self.cover.normal(0), alternative)
        places, weights = self.cover.rule(alternative)
        points, volumes = self.support.from_line(places, alternative)
        return points, weights * volumes

    def assess(self, model: Model, attempt: Attempt) -> tuple[Array, Array]:
        estimated = is_estimate(attempt.status)
        is_finite = attempt.status != Status.NON_FINITE.value
        start, end, samples = lax.stop_gradient((attempt.start, attempt.theta, attempt.samples))
        (model, end), (_, start) = unscaled(model, end), unscaled(model, start)
        assert isinstance(model, Integrated)
        status, retry = super().assess(model, attempt)
        if model.quadrature is None or self.is_local:
            # A search that failed may have run anywhere, so the model is then judged at its start.
            error, improper = model.check(select(estimated, end, start), samples)
            inexact = is_finite & jnp.where(estimated, ~(error <= MASS_TOLERANCE), improper)
            status = first_of((inexact, Status.BAD_INTEGRAL), otherwise=status)
            if self.cover is not None:
                retry = is_finite & ~(estimated & (error <= self.cover.retry_tolerance))
        if self.alpha is not None and self.probes is not None:
            powers = self.support.end_powers(lambda at: model.evaluate(end, at)[0], self.probes)
            at_pole = is_finite & is_strong_pole(powers, self.alpha).any()
            status = first_of((at_pole, Status.POLE), otherwise=status)
        return status, retry

    def _kind(self, bulks: Sequence[Affine]) -> type[Cover]:
        is_few = len(bulks[0].centre) <= len(GRID_NODES)
        return Grids if is_few or self.support.is_discrete else Spheres

    def _on_line(self, samples: Tiles, bulks: Sequence[Affine]) -> tuple[Tiles, Sequence[Affine]]:
        if self.support.is_whole:
            return samples, bulks
        places = jax.vmap(self.support.to_line)(lax.stop_gradient(samples.points).mT).mT
        samples = dataclasses.replace(samples, points=places)
        return samples, bulks_of(samples)


@dataclasses.dataclass(frozen=True, repr=False)
class Integrated(Custom):
    """A user's model that is integrated over its support."""

    quadrature: Rule | None = None
    support: Support = dataclasses.field(default=Support(), metadata=STATIC, kw_only=True)
    tuning: Nodes = dataclasses.field(default=Nodes(), kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "support", Support.of(self.support))

    @property
    def known_support(self) -> Support:
        return self.support

    def for_score(self, score: Score) -> Self:
        has_nodes = self.target.per_volume and self.quadrature is None and not score.is_local
        may_have_pole = self.support.has_ends and not self.signed and hasattr(score, "alpha")
        alpha = alpha_of(score) if may_have_pole else None
        return self.with_tuning(
            Nodes(support=self.support, has_nodes=has_nodes, is_local=score.is_local, alpha=alpha)
        )

    @abc.abstractmethod
    def check(self, theta: Theta, samples: Tiles) -> tuple[Array, Array]:
        """The relative error in the model's mass, and whether it has an edge or is undefined."""

    def units(self, theta: Theta) -> Array:
        """A density's units are measured at each θ, as log g is steep far from the data."""
        if self.signed or self.tuning.probes is None:
            return super().units(theta)
        return self.tuning.units_at(self, lax.stop_gradient(theta))

    def _inside(self, theta: Theta, points: Array, outside: float) -> Array:
        """The user's function, which is never called outside the support."""
        if self.support.is_whole:
            return self._call(theta, points)
        values = self._call(theta, self.support.nearest(points))
        return jnp.where(self.support.contains(points), values, outside)

    def _given_rule(self, shape: tuple[int, ...], like: Theta) -> Rule:
        """The user's quadrature, whose points each have this shape."""
        assert self.quadrature is not None
        dtype = jnp.result_type(*jax.tree.leaves(like))
        points, weights = (jnp.asarray(part, dtype) for part in self.quadrature)
        if weights.ndim != 1 or points.size != weights.size * math.prod(shape):
            raise ValueError(
                f"quadrature needs points of shape (m, *{shape}) and weights of "
                f"shape (m,), not {points.shape} and {weights.shape}."
            )
        return points.reshape(len(weights), -1), weights


class _OverSpace(Integrated):
    """A model of all the columns, with one rule for all the rows."""

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self._sum(theta, fn) * jnp.exp(self.tuning.log_volume)

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        log_volume = self.tuning.log_volume
        total = self._sum(theta, lambda g: g.times_exp(log_volume).power(exponent))
        return total * jnp.exp((1 - jnp.asarray(exponent, total.dtype)) * log_volume)

    def l1(self, theta: Theta) -> Array:
        return self._absolute_total(self._masses(theta, *self.nodes_near(theta)))

    def check(self, theta: Theta, samples: Tiles) -> tuple[Array, Array]:
        edge, undefined = self._probe(theta)
        if self.tuning.cover is None:  # Score matching has no nodes, and is wrong at any edge.
            return jnp.where(edge, jnp.inf, 0), edge | undefined
        error, total = self._mass_error(theta, self.tuning.cover, samples)
        # An edge that the user did not declare is allowed only if the two rules agree closely,
        # since a pole there spoils both alike. Whole numbers beside an edge are probably counts.
        are_whole = samples.means(lambda points: (points != points.round()).any(1)).sum() == 0
        strictness = MASS_TOLERANCE / Grids.retry_tolerance / jnp.minimum(total, 1)
        at_edge = jnp.where(are_whole, jnp.inf, strictness * error)
        return jnp.where(edge, at_edge, error), edge | undefined

    def _probe(self, theta: Theta) -> tuple[Array, Array]:
        """Whether g has an edge, and whether it is undefined, along the axes through the bulk."""
        bulk = self.tuning.bulk
        if self.support.is_discrete:
            return jnp.asarray(False), jnp.asarray(False)
        assert bulk is not None

        def along(axis: Array) -> tuple[Array, Array]:
            steps, spacings = grid(0 * axis[0], 1 + 0 * axis[0], GRID_NODES[0], REACH)
            points, volumes = self.support.from_line(bulk.centre[None] + jnp.outer(steps, axis))
            values = self._call(theta, points)
            # A difference has no logarithm, and an edge only where it is not a number.
            logs = 0 * values if self.signed else values
            return has_edge(logs, spacings * volumes), ~(logs < jnp.inf).all(where=volumes > 0)

        edges, undefined = lax.map(along, jnp.diag(jnp.sqrt(jnp.square(bulk.factor).sum(1))))
        return edges.any(), undefined.any()

    def _mass_error(self, theta: Theta, cover: Cover, samples: Tiles) -> tuple[Array, Array]:
        """An estimate of the error in ∫ |g| dx, relative to that if it passes 1, and the integral.

        It is the largest of the gap to a second rule, the rule's random error, and the share of
        rows on peaks that lie between the nodes.
        """

        def summary(alternative: Array) -> Array:
            masses = self._masses(theta, *self._usable(theta, *self.tuning.nodes(alternative)))
            sizes = jnp.abs(masses)
            return jnp.stack([self._absolute_total(masses), sizes.max(), cover.noise(sizes)])

        def on_missed_peak(points: Array) -> Array:
            places = self.support.to_line(points)
            volumes = cover.cell_volume(places) * self.support.from_line(places)[1]
            mass = jnp.abs(self._masses(theta, points, volumes))
            return (mass > 4 * largest + MASS_TOLERANCE).astype(mass.dtype)

        (total, largest, noise), (second_total, _, _) = lax.map(summary, jnp.arange(2) == 1)
        error = jnp.maximum(jnp.abs(total - second_total), noise) / jnp.maximum(total, 1)
        missed = 0 if self.support.is_discrete else samples.means(on_missed_peak).sum()
        return jnp.maximum(error, missed), total

    def _sum(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        def total(rule: Rule) -> Array:
            return fn(self.evaluate(theta, rule[0])) @ rule[1]

        rule = self.nodes_near(theta)
        if not isinstance(self.tuning.cover, Spheres):
            return total(rule)
        # The sum is taken in parts, or a Hessian would hold nodes × columns × parameters numbers.
        parts = jax.tree.map(lambda part: part.reshape(TURNS, -1, *part.shape[1:]), rule)
        return lax.map(jax.checkpoint(total), parts).sum()

    def _masses(self, theta: Theta, points: Array, weights: Array) -> Array:
        return self.evaluate(theta, points).times_exp(self.tuning.log_volume).value * weights

    def _absolute_total(self, masses: Array) -> Array:
        """∫ |g| dx, from g times the weight at each node."""
        return jnp.abs(masses).sum() + (crossing_correction(masses) if self._on_a_line else 0)

    @property
    def _on_a_line(self) -> bool:
        """Whether the nodes are our own grids in one column, which lie in order."""
        is_grid = self.tuning.cover is not None and not self.support.is_discrete
        return is_grid and math.prod(self.point_shape) == 1

    def nodes_near(self, theta: Theta) -> Rule:
        if self.quadrature is not None:
            return self._usable(theta, *self._given_rule(self.point_shape, theta))
        if (rule := self.tuning.tabulated().rule) is None:
            raise ValueError(f"{self} integrates around the data: use the model of a fit.")
        return self._usable(theta, *rule)

    def _usable(self, theta: Theta, points: Array, weights: Array) -> Rule:
        """The rule, without the nodes or parts of cells where g has no mass at this θ."""
        fixed = lax.stop_gradient(theta)
        if self.support.is_whole:
            if self.signed or not self._on_a_line:
                return points, weights
            return points, trimmed(points[:, 0], weights, lambda x: self._call(fixed, x) > -jnp.inf)
        # The nodes reach the extremes of the floats, where g's derivatives need not be numbers.
        values = self._call(fixed, points)
        kept = carries_mass(jnp.log(jnp.abs(values)) if self.signed else values, weights)
        stand_in = points[kept.argmax()][None]
        return jnp.where(kept[:, None], points, stand_in), jnp.where(kept, weights, 0)


@pytree_dataclass
class DifferenceModel(_OverSpace):
    """The density difference fn(theta, point), which should integrate to zero.

    Args:
        fn, init: as for `RatioModel`, but `fn` gives the difference itself.
        quadrature: points (m,) or (m, d) and weights (m,) such that the weighted sum of a
            function is its integral. By default, nodes on the data's clusters, in up to 20 columns.
        support: where it lives, if not on the whole space: a tuple (low, high) with None for no
            end, "counts", a list of values, or a list with one of those for each column.

    >>> pdf = jax.scipy.stats.norm.pdf
    >>> shift = jb.DifferenceModel(lambda t, x: pdf(x) - pdf(x - t), init=0.5)
    >>> print(f"{jb.fit(jb.DensityPower(1), shift, x, y).l1:.1f}")
    0.8
    """

    target = Target.DIFFERENCE

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        return Signed(self._inside(theta, points, 0))


@pytree_dataclass
class DensityModel(_OverSpace):
    """The density exp(fn(theta, point)), used as it is: nothing normalises it.

    The arguments are as for `DifferenceModel`, but `fn` gives the logarithm. Under `Hyvarinen` its
    constant does not matter, and nothing is integrated.

    >>> waiting = jb.DensityModel(lambda t, x: jax.lax.log(t) - t * x, init=1.0, support=(0, None))
    >>> print(f"{jb.fit(jb.KullbackLeibler(), waiting, [1.0, 2.0, 9.0]).theta:.2f}")
    0.25
    """

    target = Target.DENSITY

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._inside(theta, points, -jnp.inf))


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
            measured = jnp.exp2(jnp.round(jnp.log2(masses.sum(0) / math.sqrt(2 * math.pi))))
            modes = jnp.take_along_axis(places, logs.argmax(0)[None], 0)[0]
            moved = (
                (jnp.abs(modes - centres) > widths)
                | (measured < widths / 2)
                | (measured > 2 * widths)
            )
            new = jnp.where(measured > 0, modes, centres), jnp.where(measured > 0, measured, widths)
            return *new, (moved & (measured > 0)).any(), passes + 1

        centres = response.to_line(response.nearest(points[:, -1]))
        state = centres, jnp.ones_like(centres), jnp.asarray(True), jnp.zeros((), jnp.int32)
        if isinstance(response, Listed):
            return state[:2]
        return lax.while_loop(lambda state: state[2] & (state[3] < SEARCH_PASSES), zoom, state)[:2]
