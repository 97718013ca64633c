"""A fit to first order in the weights of its samples.

Influence functions, each row's influence and standard errors are all this one derivative.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.arguments import Penalty, checked_method, checked_theta, theta_template
from jaxbreg.core.models.base import Model, Theta, tabulated
from jaxbreg.core.models.frozen import call_thawed
from jaxbreg.core.numerics import krylov, linalg
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.calculus import Expansion, with_jacobian
from jaxbreg.core.numerics.compiling import is_eager
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.numerics.pytree import Node, PyTree
from jaxbreg.core.numerics.tracing import Trace, traced
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit, distances, values_at
from jaxbreg.core.sample import Rows, Sample, SampleLike
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.stopping import QuadraticModel, default_tolerance
from jaxbreg.core.stages import Turn, finish, in_turns, prepare
from jaxbreg.core.standardise import standardiser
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
        score, penalty, model, samples = checked_method(score, penalty, model, x, y, batched)
        if not isinstance(at, Fit):
            at = checked_theta(model, at, samples)
            return cls(score, model, penalty, at, samples)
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


def _kind(model: Node) -> object:
    """The model's class, with those of any models inside it."""
    return type(model), [_kind(part) for part in vars(model).values() if isinstance(part, Node)]


class Effect(NamedTuple):
    """Derivatives in ε, as a sample moves a share ε of its weight to each of n points."""

    step: Array  # (n, parameters), as `Model.move` takes it
    l1: Array  # (n,)


@dataclasses.dataclass(frozen=True)
class Linearised:
    """A problem at its minimum θ. Each part of the derivative is computed once, when needed."""

    problem: Problem
    rows: Sequence[Rows]
    theta: Theta  # in the problem's frame
    fit_status: Array
    matrix_free: bool
    distance: int  # the index of L1 in `Fit.distances`

    @classmethod
    def of(
        cls, arguments: Arguments, matrix_free: bool = False, plug_in: bool = False
    ) -> "Linearised":
        score, model, penalty, at, samples = arguments
        rows = [Rows.of(sample) for sample in samples]
        if isinstance(at, Fit):
            theta, status = at.standard_theta, at.status
            problem = Problem(score, penalty, at.model, at.frame, Tiles.of(rows), theta)
        else:
            setup, _ = prepare(model, Tiles.of(rows))
            theta = model.transform(at, setup.frame.inverse())
            status = jnp.asarray(Status.CONVERGED, jnp.int32)
            if model.tuning.has_nodes:  # they are checked and refined as if a fit had ended at θ
                solution = Solution.at(theta)._replace(status=status)
                fit = in_turns(
                    model,
                    Turn.EXACT,
                    lambda turn: finish(
                        prepare(model, setup.samples, is_retry=turn == Turn.RETRY)[0],
                        True,
                        solution,
                        turn,
                    ),
                )
                setup, status = (
                    setup._replace(model=model.with_tuning(fit.model.tuning)),
                    fit.status,
                )
            problem = Problem(score, penalty, *setup)
        problem = problem._replace(model=tabulated(problem.model))
        matrix_free |= model.parameter_count(theta) > krylov.DENSE_PARAMETERS
        return cls(problem, rows, theta, status, matrix_free, int(plug_in))

    def effect(self, index: int, points: Array) -> Effect:
        """The effect of adding each of the points (n, d) to one sample. It takes n solves."""

        def slope(point: Array) -> Array:
            return jax.grad(lambda step: self._added_loss(index, point[None], step)[0])(
                self._origin
            )

        step = -self._solve(jax.vmap(slope)(points) - self._mean_slopes[index][None])
        return Effect(step, matvec(step, self._l1_gradient) + self._direct_l1(index, points))

    def effects_on(self, of: Callable[[Theta], PyTree] | None) -> list[tuple[PyTree, Array]]:
        """Each sample's rows' effects on k numbers `of(θ)` and on L1. It takes k + 1 solves.

        The effects on `of(θ)` have shape (rows, k). Without `of` they are those on θ itself, or
        None if θ is too large.
        """
        gradients = self._l1_gradient[None]
        if (reported := self._reported(of)) is not None:
            gradients = jnp.vstack(
                [gradients, self._gradient(lambda t: ravel_pytree(reported(t))[0])]
            )
        steps, effects = self._solve(gradients), []
        for index, (points, _) in enumerate(self.rows):
            mean_slope = matvec(steps, self._mean_slopes[index])

            def changes(points: Array, index: int = index, mean_slope: Array = mean_slope) -> Array:
                rates = self._along(lambda step: self._added_loss(index, points, step), steps)
                return (mean_slope[:, None] - rates).T

            row_effects = in_blocks(changes, points)
            on_theta = None if reported is None else row_effects[:, 1:] * self._theta_validity
            effects.append((on_theta, row_effects[:, 0] + self._direct_l1(index, points)))
        return effects

    def shaped_as(self, of: Callable[[Theta], PyTree] | None, flat: Array) -> PyTree:
        """k numbers as the pytree that `effects_on` flattened."""
        reported = self._reported(of)
        return None if reported is None else ravel_pytree(reported(self.theta))[1](flat)

    def in_natural_units(self, steps: Array) -> Array:
        """Steps (n, parameters) as changes to the flattened θ; NaN if θ is not determined."""
        changes = self._along(lambda step: ravel_pytree(self._natural(self._moved(step)))[0], steps)
        return changes * self._theta_validity

    def unflatten(self, flat: Array) -> Theta:
        return ravel_pytree(self.theta)[1](flat)

    @cached_property
    def condition(self) -> Array:
        """The condition number of the score's Hessian in the standardised θ."""
        if self.matrix_free:  # the extremes within a subspace, and so a lower bound
            sizes = jnp.abs(jnp.linalg.eigvalsh(krylov.lanczos(self._times, 0 * self._origin)[1]))
            return sizes.max() / sizes.min()
        model = self.problem.model
        jacobian = with_jacobian(lambda step: ravel_pytree(self._moved(step))[0])(self._origin)[1]
        back = linalg.invert_lower(
            jnp.linalg.qr(jacobian.T / model.units(self.theta)[:, None], "r").T
        )
        sizes = jnp.abs(jnp.linalg.eigvalsh(matmul(back, self._expansion.hessian, back.T)))
        singular = model.vanishes(self.theta) | (sizes.min() == 0)
        return jnp.where(singular, jnp.inf, sizes.max() / sizes.min())

    @cached_property
    def status(self) -> Array:
        model, true = self.problem.model, jnp.asarray(True)
        quadratic = (
            QuadraticModel.in_subspace(self.problem, self.theta)
            if self.matrix_free
            else QuadraticModel.of(self._expansion)
        )
        finite = self.problem.samples.is_finite() & jnp.isfinite(ravel_pytree(self.theta)[0]).all()
        ridge = model.diagnose(self.theta, self.theta, true, true) == Status.RIDGE.value
        # This rule is looser than the solvers', which a θ rounded to natural units might just miss.
        allowed = jnp.where(ridge, 10 * default_tolerance(quadratic.value.dtype), MINIMUM_SLACK)
        at_minimum = quadratic.descend(1.0)[1] <= allowed * jnp.abs(quadratic.value)
        at_minimum |= model.vanishes(self.theta)
        failed = ~succeeded(self.fit_status)
        return first_of(
            (failed & (finite | (self.fit_status != Status.BAD_INTEGRAL.value)), self.fit_status),
            (~finite, Status.NON_FINITE),
            (~at_minimum | ~jnp.isfinite(quadratic.value), Status.NOT_A_MINIMUM),
            (ridge | ~(self.condition < self._eps**-0.5), Status.RIDGE),
            otherwise=self.fit_status,
        )

    @cached_property
    def l1_validity(self) -> Array:
        """1 where L1 has a derivative, else NaN. It has none where g is zero, or for a density."""
        model = self.problem.model
        smooth = succeeded(self.status) & ~model.vanishes(self.theta) & (len(self.rows) == 2)
        return jnp.where(smooth, jnp.ones_like(self._origin[0]), jnp.nan)

    @cached_property
    def _theta_validity(self) -> Array:
        determined = succeeded(self.status) & (
            self.condition * linalg.flatness(self._origin.dtype) < 1
        )
        return jnp.where(determined, jnp.ones_like(self._origin[0]), jnp.nan)

    def _added_loss(self, index: int, points: Array, step: Array) -> Array:
        """What unit weight at each point adds to the score, to first order in the step."""
        factors, slopes = self._factors
        z = standardiser(self.problem.frame)(points)
        if (structure := self.problem.structure(self.theta)) is None:
            g = self.problem.evaluate(self._moved(step), z)
        else:
            indices, features = structure.design(z)
            change = step[None] if structure.change is None else structure.change(step)
            g = structure.link(indices + jnp.stack([change[a] @ f for a, f in enumerate(features)]))
        return (factors[index] + slopes[:, index] @ step) * self.problem.terms()[index](g)

    def _direct_l1(self, index: int, points: Array) -> Array | float:
        """A ratio's L1 averages over the rows, and so moves with them even if θ stays."""
        model, frame = self.problem.model, self.problem.frame
        if model.target.per_volume:
            return 0.0

        def with_means(at: Array) -> Array:
            """L1, were this sample's means those at each point, and the other's 0."""

            def means(term: ScoreTerm) -> Array:
                values = term(values_at(model, frame, self.theta, at))
                return jnp.stack([values if i == index else jnp.zeros_like(values) for i in (0, 1)])

            return model.target.distances(lambda: model.l1(self.theta), means)[self.distance]

        return with_means(points) - with_means(self.rows[index].points) @ self.rows[index].weights

    @cached_property
    def _mean_slopes(self) -> list[Array]:
        """The slope of each sample's mean added loss: the effect of the weight taken from it."""
        (factors, slopes), (means, gradients) = self._factors, self._means
        mean_slopes = [
            factors[index] * gradients[index] + slopes[:, index] * means[index]
            for index in range(len(self.rows))
        ]
        if self.problem.penalty is None:
            # Shrinking all weights alike cannot move a score that is blind to scale. Saying so
            # exactly keeps rounding error out of an influence that redescends to zero.
            sees_scale = self.problem.score.sees_scale
            mean_slopes[-1] = jnp.where(sees_scale, mean_slopes[-1], -sum(mean_slopes[:-1]))
        return mean_slopes

    @cached_property
    def _sums(self) -> Expansion:
        return self.problem.read(self.theta, 1 if self.matrix_free else 2)

    @cached_property
    def _means(self) -> tuple[Array, Array]:
        """Each sample's mean term, and its gradient in the step."""
        means, gradients, _ = self._sums
        structure = self.problem.structure(self.theta)
        if structure is None or structure.change is None:
            return means, gradients
        change = structure.change
        return means, jax.jacrev(lambda step: gradients @ change(step).ravel())(self._origin)

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        """The score's derivatives in the samples' means, and their own derivatives in the step."""
        means, gradients = self._means
        base, base_gradient = jax.value_and_grad(lambda step: self.problem.base(self._moved(step)))(
            self._origin
        )
        factors = jax.grad(self.problem.combine)
        by_means, by_base = jax.jacfwd(factors, (0, 1))(means, base)
        return factors(means, base), (by_means @ gradients + jnp.outer(by_base, base_gradient)).T

    @cached_property
    def _expansion(self) -> Expansion:
        return self.problem.expand(self.theta, sums=self._sums)

    @cached_property
    def _inverse_hessian(self) -> Array:
        return linalg.pseudo_inverse(self._expansion.hessian)

    @cached_property
    def _times(self) -> krylov.Product:
        loss, origin = self.problem.around(self.theta)
        return jax.linearize(jax.grad(loss), origin)[1]

    def _solve(self, vectors: Array) -> Array:
        """The inverse Hessian times each row."""
        if self.matrix_free:
            return jax.lax.map(partial(krylov.solve, self._times), vectors)
        return matmul(vectors, self._inverse_hessian)

    @cached_property
    def _l1_gradient(self) -> Array:
        if len(self.rows) == 1:
            return self._origin
        _, _, model, frame, samples, *_ = self.problem
        return self._gradient(lambda theta: distances(model, frame, theta, samples)[self.distance])

    def _gradient(self, fn: Callable[[Theta], Array]) -> Array:
        """The gradient in the step of a function of θ."""
        return jax.jacrev(lambda step: fn(self._moved(step)))(self._origin)

    def _along(self, fn: Callable[[Array], Array], steps: Array) -> Array:
        """The rate of change of a function of the step along each of some steps."""
        return jax.vmap(lambda step: jax.jvp(fn, (self._origin,), (step,))[1])(steps)

    def _moved(self, step: Array) -> Theta:
        return self.problem.model.move(self.theta, step)

    def _natural(self, theta: Theta) -> Theta:
        assert self.problem.frame is not None
        return self.problem.model.transform(theta, self.problem.frame)

    def _reported(self, of: Callable[[Theta], PyTree] | None) -> Callable[[Theta], PyTree] | None:
        if of is not None:
            return lambda theta: of(self._natural(theta))
        return self._natural if len(self._origin) <= krylov.DENSE_PARAMETERS else None

    @cached_property
    def _origin(self) -> Array:
        return self.problem.zero_step(self.theta)

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self._origin.dtype).eps)
