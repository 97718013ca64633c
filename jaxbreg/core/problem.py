"""One fit's minimisation problem, in standardised coordinates."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.numerics.calculus import Expansion, expand, with_jacobian
from jaxbreg.core.numerics.linalg import identity, invert_lower, matmul, matvec
from jaxbreg.core.numerics.precision import in_float32
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.sums import fused_sums
from jaxbreg.core.passes import Pass, by_autodiff, by_features, unpacked
from jaxbreg.core.sample import Rows
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine, standardiser
from jaxbreg.core.targets import ScoreTerm
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, Integral, Local, Positive, RowTerms, Signed, Values

UNDERFLOW_COLUMNS = 3  # in more, a density can be so small that a user's score of it underflows

PenaltyFunction = Callable[[Theta], Array]


class Effort(enum.IntEnum):
    """How a step reads the rows. Only the last two can end a search."""

    THINNED = 0  # a few hundred rows, in float32
    SINGLE = 1  # every row, in float32
    CHECK = 2  # every row in the data's own precision, for the gradient alone
    EXACT = 3  # the same, for the Hessian too


class Problem(NamedTuple):
    """What a solver minimises. θ is in the coordinates of `frame`, and the samples are not.

    Derivatives are in the step that `model.move` takes.
    """

    score: Score
    penalty: PenaltyFunction | None
    model: Model
    frame: Affine | None  # None for the data's own coordinates
    samples: Tiles
    start: Theta = None  # from the data; collapse is judged against it
    held_out: tuple[Array, ...] = ()  # the rows that a solver must not train on
    thinned: Tiles | None = None  # a few hundred rows that stand for the samples
    warm: Array | bool = False  # whether the search begins at a given θ, and so skips those rows
    given: Theta = None  # that θ, or `start`; None if there was no `init`
    effort: Array | None = None  # an `Effort`; None is EXACT, and compiles no other

    def loss(self, theta: Theta) -> Array:
        """The objective, up to a positive factor and a constant."""
        return self.combine(self._means(theta), self.base(theta)) + self._penalty(theta)

    def integrals(self, theta: Theta) -> tuple[Array, Array]:
        """The score's A and N."""
        return self.model.target.integrals(self._means(theta), self.base(theta))

    def around(self, theta: Theta) -> tuple[Callable[[Array], Array], Array]:
        """The loss as a function of the step from θ, for autodiff, and the zero step."""
        plain = self._replace(samples=self.samples.differentiable())
        return lambda step: plain.loss(self.model.move(theta, step)), self.zero_step(theta)

    def zero_step(self, theta: Theta) -> Array:
        return jnp.zeros(self.model.parameter_count(theta), self.samples.points.dtype)

    @property
    def efforts(self) -> list[Effort]:
        """The efforts that a rough search takes in turn, followed by the exact search's."""
        thinned = [] if self.thinned is None else [Effort.THINNED]
        single = [Effort.SINGLE, Effort.CHECK] if self.samples.points.dtype == np.float64 else []
        return [*thinned, *single, Effort.EXACT]

    @property
    def eps(self) -> Array | float:
        """The relative rounding error in a row's term."""
        dtype = self.samples.points.dtype
        if self.effort is None:
            return float(jnp.finfo(dtype).eps)
        single, own = (jnp.asarray(jnp.finfo(kind).eps, dtype) for kind in (jnp.float32, dtype))
        return jnp.where(self.effort < Effort.CHECK, single, own)

    def structure(self, theta: Theta) -> Structure | None:
        """The model's structure, if the score reads g and not its derivatives in x."""
        return None if self.score.is_local else self.model.structure(theta)

    def evaluate(self, theta: Theta, z: Array) -> Any:
        """What the score's terms take, at standardised points (n, d)."""
        model, frame = self.model, self.frame
        if not self.score.is_local:
            return model.row_terms(theta, z) if model.target.by_row else model.evaluate(theta, z)
        # A local score's minimum depends on the axes of its derivatives, so they are the data's.
        # An unpenalised normal's does not, and standardised axes suit columns of unlike scales.
        if frame is None or (model.spans_normals and self.penalty is None):
            axes = identity(z[0])
        else:
            axes = invert_lower(frame.factor).T
        random = slice(-1 if model.target.has_response else 0, None)

        def distances(z: Array) -> Array:
            point = z[None] if frame is None else frame.place(z[None])
            return model.known_support.distances(point)[0, random]

        return Local.of(
            lambda point: model.evaluate(theta, point[None])[0][0],
            z,
            axes[random],
            None if model.known_support.is_whole else distances,
        )

    def terms(self) -> list[ScoreTerm]:
        """For each sample, the function of g whose mean the score needs."""
        in_units = functools.cache(lambda term: lambda g: term(self._in_units(g)))
        return list(map(in_units, self.model.target.terms(self.score)))

    def expand(self, theta: Theta, order: int = 2, sums: Expansion | None = None) -> Expansion:
        """The loss and its derivatives. `sums` is what `read` gives, if that has been called."""
        means, slopes, curvatures = self.read(theta, order) if sums is None else sums
        structure, origin = self.structure(theta), self.zero_step(theta)
        change, square = (
            (None, None) if structure is None else (structure.change, structure.square_integral)
        )

        on_nodes = self._base_on_nodes(theta, order)

        def base_at(step: Array) -> Array:
            if on_nodes is not None:
                return on_nodes.at(step)
            moved = self.model.move(theta, step)
            return self.base(moved, None if square is None else lambda: square(step))

        def loss(step: Array) -> tuple[Array, Array]:
            """The loss with the means taken to first order. Their curvature is added below."""
            near = means + matvec(slopes, step if change is None else change(step).ravel())
            base = base_at(step)
            return self.combine(near, base) + self._penalty(self.model.move(theta, step)), base

        expansion, base = expand(loss, origin, order)
        if order == 1:
            return expansion
        factors = jax.grad(self.combine)(means, base)
        curvature = jnp.asarray(sum(factors[i] * curvatures[i] for i in range(len(means))))
        if change is not None:
            jacobian = with_jacobian(change)(origin)[1].reshape(len(origin), -1)
            curvature = matmul(jacobian, curvature, jacobian.T)
        return expansion._replace(hessian=expansion.hessian + curvature)

    def read(self, theta: Theta, order: int = 2) -> Expansion:
        """Each sample's mean term and its derivatives: the only pass over the rows.

        The derivatives are in the coefficients of the model's features, if it has any.
        """
        structure, terms = self.structure(theta), self.terms()
        if structure is None:
            passes = functools.cache(partial(self._by_autodiff, theta))  # shared by equal terms
            return self._sums(list(map(passes, terms)), order)
        return self._sums(len(terms) * [partial(by_features, structure, terms)], order)

    def _base_on_nodes(self, theta: Theta, order: int) -> Expansion | None:
        """The expansion of `base`, if the model's nodes can be read as a sample's rows are."""
        if not self._has_base or (rule := self.model.nodes_near(theta)) is None:
            return None
        volume = jnp.asarray(self.model.tuning.log_volume, rule[1].dtype)

        def term(g: Values) -> Array:
            """The integral over one node. Its powers are taken of a mass, against underflow."""
            mass = g.times_exp(volume)
            integral = Integral(lambda term: term(mass), mass.power).times_exp(-volume, volume)
            return self.score.base(self._in_units(integral))

        padded, count = self.samples.counts is not None, self.model.parameter_count(theta)
        nodes = Tiles.of([Rows(*rule)], padded, count)
        on_nodes = self._replace(frame=None, samples=nodes, thinned=None)
        return unstack(on_nodes._sums([self._by_autodiff(theta, term)], order))[0]

    def _by_autodiff(self, theta: Theta, term: ScoreTerm) -> Pass:
        def terms(z: Array, step: Array) -> Array:
            return term(self.evaluate(self.model.move(theta, step), z))

        plain = partial(by_autodiff, terms, self.zero_step(theta))

        def fused(order: int, points: Array, weights: Array, sample: Array) -> Expansion:
            return fused_sums(partial(plain, order, sample=sample), points, weights)

        # Only a rough search repays the tracing, and it is never differentiated.
        return plain if self.effort is None else fused

    def _sums(self, passes: Sequence[Pass], order: int) -> Expansion:
        """Each sample's total of its pass, at the problem's effort."""
        standardise = standardiser(self.frame)
        # With `jit`, both precisions share one trace.
        jitted = functools.cache(lambda fn, order: jax.jit(partial(fn, order)))

        def total(effort: Effort) -> Expansion:
            def tile(fn: Pass, points: Array, *rest: Array) -> Expansion:
                run = jitted(fn, 1 if effort == Effort.CHECK else order)
                z = standardise(points)  # before rounding, which would lose data far from 0
                return in_float32(run, z, *rest) if effort < Effort.CHECK else run(z, *rest)

            rows = self.thinned if effort == Effort.THINNED else self.samples
            assert rows is not None
            bound = functools.cache(lambda fn: partial(tile, fn))  # a shared pass compiles once
            sums = rows.sums(list(map(bound, passes)), np.arange(len(rows), dtype=np.int32))
            return unpacked(sums, order)

        if self.effort is None:
            return total(Effort.EXACT)
        efforts = [effort for effort in self.efforts if order == 2 or effort != Effort.CHECK]
        index = sum((self.effort > effort).astype(jnp.int32) for effort in efforts[:-1])
        return lax.switch(index, [partial(total, effort) for effort in efforts])

    def _means(self, theta: Theta) -> Array:
        standardise = standardiser(self.frame)

        def tile(term: ScoreTerm, points: Array, weights: Array) -> Array:
            return term(self.evaluate(theta, standardise(points))) @ weights

        bound = functools.cache(lambda term: partial(tile, term))  # a shared term compiles once
        return self.samples.sums(list(map(bound, self.terms())))

    @property
    def _has_base(self) -> bool:
        return self.model.target.per_volume and not self.score.is_local

    def base(self, theta: Theta, square: Callable[[], Array] | None = None) -> Array:
        """The integral of the score's base term over space, if the target needs it."""
        if not self._has_base:
            return jnp.zeros((), self.samples.points.dtype)

        def power_integral(k: Exponent) -> Array:
            return square() if square and k == 2 else self.model.power_integral(theta, k)

        integral = Integral(partial(self.model.integrate, theta), power_integral)
        return self.score.base(self._in_units(integral))

    def combine(self, means: Array, base: Array) -> Array:
        """The score, from the samples' mean terms and `base`."""
        return self.model.target.combine(self.score, means, base)

    def _penalty(self, theta: Theta) -> Array | float:
        """The penalty on θ in natural units, rescaled as standardising rescales the score."""
        if self.penalty is None or self.frame is None:
            return 0.0 if self.penalty is None else self.penalty(theta)
        penalty = self.penalty(self.model.transform(theta, self.frame))
        volume = self.model.target.log_volume(self.frame)
        if volume is None or self.score.degree is None:
            return penalty
        return penalty * jnp.exp(jnp.asarray(self.score.degree, volume.dtype) * volume)

    def _log_volume(self) -> Array | None:
        """The log-volume of the model's unit cube, in the units that the score sees. None is 0.

        The minimum of a score without a `degree` depends on g's units, so it gets natural ones. In
        many columns, g is magnified against underflow wherever that leaves the minimum as it is.
        """
        target = self.model.target
        if self.frame is None or self.score.is_local:
            return None
        if (volume := target.log_volume(self.frame)) is None:
            return None
        bulk, d = self.model.tuning.log_volume, len(self.frame.centre)
        magnify = target.per_volume and d > UNDERFLOW_COLUMNS and self.penalty is None
        if self.score.degree is not None:
            return -bulk if magnify and isinstance(bulk, Array) else None
        if not magnify:
            return volume
        log_peak = -(volume + bulk + d / 2 * math.log(2 * math.pi))
        return volume - _safe_magnification(self.score, log_peak, self.model.signed)

    def _in_units(self, g: Any) -> Any:
        """`Values`, `RowTerms` or an `Integral`, in the units that the score sees."""
        if (volume := self._log_volume()) is None:
            return g
        has_measure = isinstance(g, Integral | RowTerms)
        return g.times_exp(-volume, volume) if has_measure else g.times_exp(-volume)


def _safe_magnification(score: Score, log_peak: Array, signed: bool) -> Array:
    """The logarithm of a factor that lifts g clear of underflow and leaves the score's minimum.

    At such small values nearly every score is a power of g, which a factor only rescales. The peak
    is lifted to 1, or else to a small value, if the score has the same exponent there.
    """
    log_tiny = math.log(jnp.finfo(log_peak.dtype).tiny)
    high, low = 0.0, log_tiny / 8
    peaks = jnp.stack([high, low, jnp.maximum(log_peak, log_tiny / 3.6)])
    logs = (peaks[:, None] - jnp.arange(3, dtype=peaks.dtype)[None]).ravel()
    terms = score.base_term_from_zero(Signed(jnp.exp(logs)) if signed else Positive(logs))
    steps = jnp.diff(lax.stop_gradient(terms).reshape(3, 3))
    resolved = (jnp.abs(steps) > jnp.finfo(steps.dtype).tiny).all(1)
    # For a power of g, successive differences have one ratio, which shows the exponent.
    ratios = jnp.where(resolved, steps[:, 1], 0) / jnp.where(resolved, steps[:, 0], 1)
    at_high, at_low, at_peak = ratios
    is_power = ~resolved[2] | (jnp.abs(at_peak - at_low) < 0.01 * at_low)
    lifted = jnp.where(jnp.abs(at_high - at_low) < 1e-4 * at_low, high, low)
    return jnp.where(is_power, jnp.maximum(lifted - lax.stop_gradient(log_peak), 0), 0)
