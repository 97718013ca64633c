"""A fit to first order in the weights of its samples.

Influence functions, each row's influence and standard errors are all this one derivative. Its
costly part is a program of its own, which they share.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.arguments import Penalty, checked_method, checked_theta, theta_template
from jaxbreg.core.models.base import Model, Theta, tabulated
from jaxbreg.core.models.custom import call_thawed
from jaxbreg.core.numerics import krylov, linalg
from jaxbreg.core.numerics.calculus import Expansion, expand_columns, with_jacobian
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.numerics.pytree import Node, PyTree, pytree_dataclass
from jaxbreg.core.numerics.tracing import Trace, traced
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.sample import Sample, SampleLike, in_order, matched
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.stopping import QuadraticModel, default_tolerance
from jaxbreg.core.stages import Turn, finish, in_turns, prepare
from jaxbreg.core.standardise import Affine, bulks_of_samples, standardiser
from jaxbreg.core.status import Status, first_of, succeeded
from jaxbreg.core.targets import ScoreTerm
from jaxbreg.core.tiles import Tiles, pad

MINIMUM_SLACK = 1e-5  # a relative fall in the score that shows θ is not its minimum


class Arguments(NamedTuple):
    """Checked arguments that can cross `jit`: a score and model, at a θ or a fit, on samples."""

    score: Score
    model: Model
    penalty: PenaltyFunction | None
    at: Theta | Fit
    samples: Sequence[Sample]

    @classmethod
    def checked(
        cls,
        score: Score,
        model: Model,
        at: Theta | Fit,
        x: SampleLike,
        y: SampleLike | None,
        penalty: Penalty,
        batched: bool = False,
    ) -> "Arguments":
        if isinstance(at, Fit):
            x, y = in_order(x, at.columns, "x"), matched(y, at.columns, "y")
            at = at.named_after(None)
        score, penalty, model, samples = checked_method(score, penalty, model, x, y, batched)
        if not isinstance(at, Fit):
            return cls(score, model, penalty, checked_theta(model, at, samples), samples)
        *replicates, _, d = samples[0].points.shape
        if _kind(at.model) != _kind(model) or at.frame.centre.shape != (*replicates, d):
            raise ValueError(
                f"The fit is of {at.model} with (replicates, columns) {at.frame.centre.shape}, "
                f"but the call has {model} with {(*replicates, d)}."
            )
        dtype = at.frame.centre.dtype
        samples = jax.tree.map(lambda leaf: leaf.astype(dtype, copy=False), samples)
        return cls(score, model, penalty, at, samples)

    def traced(self, of: Callable[[Theta], PyTree] | None) -> Trace | None:
        """A user's function of θ, as it is now."""
        if of is None:
            return None
        return traced(partial(call_thawed, of), theta_template(self.model, self.samples))

    def padded(self) -> "Arguments":
        """The arguments with padded samples if the call is eager, so few row counts compile."""
        if not is_eager(self):
            return self
        at, samples = self.at, pad(self.samples, coarse=not self.model.flexible)
        if isinstance(at, Fit) and at.held_out:
            length = len(samples[0].points)
            masks = tuple(np.pad(mask, (0, length - len(mask))) for mask in at.held_out)
            at = dataclasses.replace(at, held_out=masks)
        return self._replace(at=at, samples=samples)

    def bulks(self) -> Sequence[Affine]:
        return bulks_of_samples(self.samples, is_eager(self))


def _kind(model: Node) -> object:
    """The model's class, with those of any models inside it."""
    return type(model), [_kind(part) for part in vars(model).values() if isinstance(part, Node)]


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Minimum:
    """A problem at its minimum θ, which is in the problem's frame."""

    problem: Problem
    theta: Theta
    distance: int = dataclasses.field(metadata={"static": True})  # L1's index in `Fit.distances`

    @property
    def origin(self) -> Array:
        return self.problem.zero_step(self.theta)

    def moved(self, step: Array) -> Theta:
        return self.problem.model.move(self.theta, step)

    def natural(self, step: Array) -> Theta:
        """θ in natural units, after a step."""
        assert self.problem.frame is not None
        return self.problem.model.transform(self.moved(step), self.problem.frame)

    def along(self, fn: Callable[[Array], PyTree], steps: Array) -> PyTree:
        """The rate of change of a function of the step along each of some steps."""
        return jax.vmap(lambda step: jax.jvp(fn, (self.origin,), (step,))[1])(steps)

    def change(self, step: Array) -> Array:
        """A step in the coordinates of the derivatives that `Problem.read` gives."""
        structure = self.problem.structure(self.theta)
        if structure is None or structure.change is None:
            return step
        return structure.change(step).ravel()

    def in_steps(self, gradients: Array) -> Array:
        """Rows of gradients in those coordinates, as gradients in the step."""
        return jax.vmap(jax.vjp(self.change, self.origin)[1])(gradients)[0]

    def values(self, index: int, points: Array, step: Array) -> Array:
        """One sample's term of the score at each point, after a step."""
        z = standardiser(self.problem.frame)(points)
        return self.problem.terms()[index](self.problem.evaluate(self.moved(step), z))

    def terms(self, index: int, points: Array) -> Expansion:
        """What `Problem.read` sums for one sample: each point's term (n,) and gradient (r, n)."""
        if (structure := self.problem.structure(self.theta)) is None:
            at_point = jax.value_and_grad(lambda step, at: self.values(index, at[None], step)[0])
            values, gradients = jax.vmap(at_point, (None, 0))(self.origin, points)
            return Expansion(values, gradients.T)
        term = self.problem.terms()[index]
        indices, features = structure.design(standardiser(self.problem.frame)(points))
        values, slopes, _ = expand_columns(
            lambda at: term(structure.link(at)), indices, 1, len(features)
        )
        return Expansion(
            values, jnp.vstack([rows * slopes[a][None] for a, rows in enumerate(features)])
        )

    def l1_terms(self, theta: Theta, index: Array | int, points: Array) -> Array:
        """Each point's part in L1. A ratio's is a sum of the samples' means of these."""
        model, frame = self.problem.model, self.problem.frame
        if not model.target.is_ratio:
            return jnp.zeros_like(points[:, 0])

        def means(term: ScoreTerm) -> Array:
            values = term(values_at(model, frame, theta, points))
            return jnp.stack([jnp.where(i == index, values, 0) for i in (0, 1)])

        return model.target.distances(lambda: model.l1(theta), means)[self.distance]

    def l1_expansion(self) -> Expansion:
        """Each sample's mean of `l1_terms`, and the gradient of L1 in the step."""
        model, samples = self.problem.model, self.problem.samples
        if not model.target.is_ratio:
            l1 = jax.grad(lambda step: model.l1(self.moved(step)))
            zeros = jnp.zeros(len(samples), self.origin.dtype)
            return Expansion(zeros, l1(self.origin) if len(samples) == 2 else self.origin)

        @jax.value_and_grad
        def mean(step: Array, points: Array, weights: Array, index: Array) -> Array:
            return self.l1_terms(self.moved(step), index, points) @ weights

        means, gradients = samples.sums(partial(mean, self.origin), jnp.arange(2))
        return Expansion(means, gradients.sum(0))

    def hessian_product(self) -> krylov.Product:
        loss, origin = self.problem.around(self.theta)
        return jax.linearize(jax.grad(loss), origin)[1]

    def condition(self, hessian: Array | None) -> Array:
        """The condition number of the score's Hessian in the standardised θ."""
        if hessian is None:  # the extremes within a subspace, and so a lower bound
            hessian = krylov.lanczos(self.hessian_product(), self.origin)[1]
            sizes = jnp.abs(jnp.linalg.eigvalsh(hessian))
            return sizes.max() / sizes.min()
        model = self.problem.model
        jacobian = with_jacobian(lambda step: ravel_pytree(self.moved(step))[0])(self.origin)[1]
        back = linalg.invert_lower(
            jnp.linalg.qr(jacobian.T / model.units(self.theta)[:, None], "r").T
        )
        sizes = jnp.abs(jnp.linalg.eigvalsh(matmul(back, hessian, back.T)))
        singular = model.vanishes(self.theta) | (sizes.min() == 0)
        return jnp.where(singular, jnp.inf, sizes.max() / sizes.min())

    def status(self, quadratic: QuadraticModel, condition: Array, fit_status: Array) -> Array:
        model, true, dtype = self.problem.model, jnp.asarray(True), quadratic.value.dtype
        finite = self.problem.samples.is_finite() & jnp.isfinite(ravel_pytree(self.theta)[0]).all()
        ridge = model.diagnose(self.theta, self.theta, true, true) == Status.RIDGE.value
        # This rule is looser than the solvers', which a θ rounded to natural units might just miss.
        allowed = jnp.where(ridge, 10 * default_tolerance(dtype), MINIMUM_SLACK)
        at_minimum = quadratic.descend(1.0)[1] <= allowed * jnp.abs(quadratic.value)
        at_minimum |= model.vanishes(self.theta)
        failed = ~succeeded(fit_status)
        return first_of(
            (failed & (finite | (fit_status != Status.BAD_INTEGRAL.value)), fit_status),
            (~finite, Status.NON_FINITE),
            (~at_minimum | ~jnp.isfinite(quadratic.value), Status.NOT_A_MINIMUM),
            (ridge | ~(condition < float(jnp.finfo(dtype).eps) ** -0.5), Status.RIDGE),
            otherwise=fit_status,
        )


class Linearised(NamedTuple):
    """The part of the derivative that does not depend on where weight is added."""

    minimum: Minimum
    inverse_hessian: Array | None  # None if it is matrix-free
    means: Expansion  # each sample's mean of `Minimum.terms`
    factors: Array  # the score's derivative in each sample's mean term
    factor_gradients: Array  # in the step, (samples, parameters)
    l1: Expansion
    condition: Array
    status: Array
    # These are 1 where there is a derivative, and otherwise NaN.
    theta_validity: Array
    l1_validity: Array

    @staticmethod
    def of(arguments: Arguments, matrix_free: bool = False, plug_in: bool = False) -> "Linearised":
        """The derivative, for arguments that have been `padded`."""
        return _linearised(arguments, is_eager(arguments), matrix_free, plug_in)

    def effect(self, index: int, points: Array) -> tuple[Array, Array]:
        """The step (n, parameters) and L1's change (n,), by the share of a sample at each point.

        It takes n solves.
        """
        minimum, count = self.minimum, len(self.factors)
        values, gradients, _ = minimum.terms(index, points)
        owners = np.r_[:count, len(points) * [index]]
        gradients = jnp.vstack([self.means.gradient, gradients.T])
        slopes = self.factors[owners, None] * minimum.in_steps(gradients)
        slopes += self.factor_gradients[owners] * jnp.append(self.means.value, values)[:, None]
        mean_slope = slopes[index]
        if minimum.problem.penalty is None and index == count - 1:
            # Shrinking all weights alike cannot move a score that is blind to scale. Saying so
            # exactly keeps rounding error out of an influence that redescends to zero.
            sees_scale = minimum.problem.score.sees_scale
            mean_slope = jnp.where(sees_scale, mean_slope, -slopes[:index].sum(0))
        step = self._solve(mean_slope[None] - slopes[count:])
        return step, matvec(step, self.l1.gradient) + self._direct_l1(index, points)

    def row_effects(self, of: Callable[[Theta], PyTree] | None) -> list["RowEffects"]:
        """Each sample's effects on the k numbers that `shaped_as` takes. It takes k + 1 solves."""
        minimum = self.minimum
        gradients = jax.jacrev(lambda step: ravel_pytree(self._reported(of, step))[0])
        steps = -self._solve(jnp.vstack([self.l1.gradient, gradients(minimum.origin)]))
        changes = minimum.along(minimum.change, steps)

        def of_sample(index: int) -> RowEffects:
            by_term = matvec(steps, self.factor_gradients[index])
            mixing = jnp.column_stack([self.factors[index] * changes, by_term])
            mean, mean_gradient = self.means.value[index], self.means.gradient[index]
            centres = matvec(mixing, jnp.append(mean_gradient, mean))

            def on_number(points: Array, which: Array | int) -> Array:
                """The effects on one number need the terms' slopes along one step only."""
                at_points = partial(minimum.values, index, points)
                values, slopes = jax.jvp(at_points, (minimum.origin,), (steps[which],))
                return self.factors[index] * slopes + by_term[which] * values - centres[which]

            def factors(points: Array) -> tuple[Array, Array]:
                if self.inverse_hessian is None:
                    effects = jax.lax.map(partial(on_number, points), jnp.arange(len(steps)))
                    return effects, jnp.zeros_like(points[:, 0])
                values, gradients, _ = minimum.terms(index, points)
                return gradients - mean_gradient[:, None], values - mean

            if self.inverse_hessian is None:  # the factors are then the effects themselves
                mixing = jnp.eye(len(steps), len(steps) + 1, dtype=mean.dtype)
            return RowEffects(
                mixing[1:] * self.theta_validity,
                factors,
                lambda points: on_number(points, 0) + self._direct_l1(index, points),
            )

        return list(map(of_sample, range(len(self.factors))))

    def shaped_as(self, of: Callable[[Theta], PyTree] | None, flat: Array) -> PyTree:
        """k numbers as a pytree like `of(θ)`. Without `of` it is θ, or None if θ is too large."""
        return ravel_pytree(self._reported(of, self.minimum.origin))[1](flat)

    def in_natural_units(self, steps: Array) -> Theta:
        """Steps (n, parameters) as n changes to θ; NaN if θ is not determined."""
        changes = self.minimum.along(self.minimum.natural, steps)
        return jax.tree.map(lambda change: change * self.theta_validity, changes)

    def _direct_l1(self, index: int, points: Array) -> Array:
        """A ratio's L1 averages over the rows, and so moves with them even if θ stays."""
        return self.minimum.l1_terms(self.minimum.theta, index, points) - self.l1.value[index]

    def _solve(self, vectors: Array) -> Array:
        """The inverse Hessian times each row."""
        if self.inverse_hessian is None:
            return jax.lax.map(partial(krylov.solve, self.minimum.hessian_product()), vectors)
        return matmul(vectors, self.inverse_hessian)

    def _reported(self, of: Callable[[Theta], PyTree] | None, step: Array) -> PyTree:
        if of is not None:
            return of(self.minimum.natural(step))
        return self.minimum.natural(step) if len(step) <= krylov.DENSE_PARAMETERS else None


class RowEffects(NamedTuple):
    """The effects of one sample's rows: `mixing @ factors(points)` on k numbers, and `l1(points)`.

    So the numbers' covariance needs only the factors' Gram matrix.
    """

    mixing: Array  # (k, r)
    factors: Callable[[Array], tuple[Array, Array]]  # (r − 1, n), and the last apart
    l1: Callable[[Array], Array]  # (n,)


@partial(jit, static_argnums=(1, 2, 3), serial=True)
def _linearised(arguments: Arguments, padded: bool, matrix_free: bool, plug_in: bool) -> Linearised:
    problem, theta, fit_status = _located(arguments, padded)
    problem = problem._replace(model=tabulated(problem.model))
    minimum = Minimum(problem, theta, int(plug_in))
    matrix_free |= len(minimum.origin) > krylov.DENSE_PARAMETERS
    order = 1 if matrix_free else 2
    sums = problem.read(theta, order)
    expansion, by_means = with_jacobian(
        lambda means: problem.expand(theta, order, sums._replace(value=means))
    )(sums.value)
    quadratic = (
        QuadraticModel.in_subspace(problem, theta) if matrix_free else QuadraticModel.of(expansion)
    )
    condition = minimum.condition(expansion.hessian)
    status = minimum.status(quadratic, condition, fit_status)

    def validity(valid: Array) -> Array:
        return jnp.where(succeeded(status) & valid, jnp.ones_like(condition), jnp.nan)

    return Linearised(
        minimum,
        None if matrix_free else linalg.pseudo_inverse(expansion.hessian),
        sums._replace(hessian=None),
        by_means.value,
        by_means.gradient,
        minimum.l1_expansion(),
        condition,
        status,
        validity(condition * linalg.flatness(condition.dtype) < 1),
        # L1 has no derivative where g is zero, and a density has no L1.
        validity(~problem.model.vanishes(theta) & (len(problem.samples) == 2)),
    )


def _located(arguments: Arguments, padded: bool) -> tuple[Problem, Theta, Array]:
    """The problem, θ in its frame, and the status of the fit, or of one that had ended at θ."""
    score, model, penalty, at, samples = arguments
    tiles = Tiles.of_samples(samples, padded)
    if isinstance(at, Fit):
        theta = at.standard_theta
        return Problem(score, penalty, at.model, at.frame, tiles, theta), theta, at.status
    setup, _ = prepare(model, tiles)
    theta = model.transform(at, setup.frame.inverse())
    status = jnp.asarray(Status.CONVERGED, jnp.int32)
    if model.tuning.has_nodes:  # they are checked and refined as after a search
        solution = Solution.at(theta)._replace(status=status)

        def attempt(turn: Array | Turn, _: Array | bool = True) -> tuple[Fit, Array]:
            return finish(
                prepare(model, tiles, is_retry=turn == Turn.RETRY)[0], True, solution, turn
            )

        fit = in_turns(model, Turn.EXACT, attempt)
        setup, status = setup._replace(model=model.with_tuning(fit.model.tuning)), fit.status
    return Problem(score, penalty, *setup), theta, status
