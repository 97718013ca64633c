"""A fit to first order in the weights of its samples.

Influence functions, each row's influence and standard errors are all this one derivative.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core import krylov, linalg
from jaxbreg.core.convergence import Bowl, default_tolerance
from jaxbreg.core.frame import bulks_of
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.models.frozen import thaw
from jaxbreg.core.objective import Mean, Penalty, as_function, bind, checked_score, checked_theta
from jaxbreg.core.problem import Expansion, Problem, Setting
from jaxbreg.core.result import Fit, implied_l1, ratio_l1_term
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status, first_of, succeeded

LEAST_GAIN = 1e-5  # a relative fall in the score that shows θ is not its minimum


class Question(NamedTuple):
    """Checked arguments that can cross `jit`: a score and model, at a θ or a fit, on samples."""

    score: Score
    model: Model
    penalty: Any
    at: Theta | Fit
    samples: Sequence[Sample]

    @classmethod
    def of(
        cls,
        score: Score,
        model: Model,
        at: Any,
        x: Any,
        y: Any,
        penalty: Penalty,
        batched: bool = False,
    ) -> "Question":
        score = checked_score(score, model)
        model, samples = bind(model, x, y, batched)
        if not isinstance(at, Fit):
            return cls(
                score, model, as_function(penalty), checked_theta(model, at, samples), samples
            )
        *replicates, _, d = samples[0].points.shape
        if str(at.model) != str(model) or at.frame.centre.shape != (*replicates, d):
            raise ValueError(
                f"The fit is of {at.model} with (replicates, columns) {at.frame.centre.shape}, "
                f"but the call has {model} with {(*replicates, d)}."
            )
        dtype = at.frame.centre.dtype
        samples = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), samples)
        return cls(score, model, as_function(penalty), at, samples)


class Effect(NamedTuple):
    """Derivatives in ε, as a sample moves a share ε of its weight to each of n points."""

    step: Array  # (n, freedom), as `Model.move` takes it
    l1: Array  # (n,)


@dataclasses.dataclass(frozen=True)
class Linearised:
    problem: Problem
    rows: Sequence[Rows]
    theta: Theta  # in the problem's frame
    fit_status: Array
    matrix_free: bool
    plug_in: bool  # whether L1 is `Fit.l1_plug_in`

    @classmethod
    def of(
        cls, question: Question, matrix_free: bool = False, plug_in: bool = False
    ) -> "Linearised":
        score, model, penalty, at, samples = question
        rows = [Rows.of(sample) for sample in samples]
        if isinstance(at, Fit):
            setting = Setting(at.model, at.frame, at.standard_theta, at.pinned)
            theta, status = at.standard_theta, at.status
        else:
            setting = Setting.of(model, rows, bulks_of(rows))
            theta, status = model.transform(at, setting.frame.inverse()), first_of(otherwise=0)
        matrix_free |= setting.model.freedom(theta) > krylov.DENSE_PARAMETERS
        problem = Problem.of(score, penalty, rows, setting)
        return cls(problem, rows, theta, status, matrix_free, plug_in)

    def effect(self, index: int, points: Array) -> Effect:
        """For the sample with this index, at points of shape (n, d). It takes n solves."""

        def slope(point: Array) -> Array:
            return self._gradient(lambda theta: self._added_loss(index, point[None], theta)[0])

        step = -self._solve(jax.vmap(slope)(points) - self._usual_slopes[index][None])
        return Effect(step, matvec(step, self._l1_gradient) + self._direct_l1(index, points))

    def effects_on(self, of: Callable[[Theta], Any] | None) -> list[tuple[Any, Array]]:
        """Each sample's rows' effects on k numbers `of(θ)` and on L1. It takes k + 1 solves.

        The first is (rows, k). Without `of` it is of θ itself, or None if θ is too large.
        """
        gradients = self._l1_gradient[None]
        if (shown := self._shown(of)) is not None:
            gradients = jnp.vstack([gradients, self._gradient(lambda t: ravel_pytree(shown(t))[0])])
        steps, effects = self._solve(gradients), []
        for index, (points, _) in enumerate(self.rows):
            rates = self._along(partial(self._added_loss, index, points), steps)
            changes = (matvec(steps, self._usual_slopes[index])[:, None] - rates).T
            on_theta = None if shown is None else changes[:, 1:] * self._theta_validity
            effects.append((on_theta, changes[:, 0] + self._direct_l1(index, points)))
        return effects

    def shaped_as(self, of: Callable[[Theta], Any] | None, flat: Array) -> Any:
        """k numbers as the pytree that `effects_on` flattened."""
        shown = self._shown(of)
        return None if shown is None else ravel_pytree(shown(self.theta))[1](flat)

    def in_natural_units(self, steps: Array) -> Array:
        """Steps (n, freedom) as changes to the flattened θ; NaN if θ is not determined."""
        return (
            self._along(lambda t: ravel_pytree(self._natural(t))[0], steps) * self._theta_validity
        )

    def unflatten(self, flat: Array) -> Theta:
        return ravel_pytree(self.theta)[1](flat)

    @cached_property
    def condition(self) -> Array:
        """The condition number of the score's Hessian in the standardised θ."""
        if self.matrix_free:  # the extremes within a subspace, and so a lower bound
            sizes = jnp.abs(jnp.linalg.eigvalsh(krylov.lanczos(self._times, 0 * self._origin)[1]))
            return sizes.max() / sizes.min()
        turn = self._along(lambda theta: ravel_pytree(theta)[0], linalg.identity(self._origin)).T
        units = self.problem.setting.model.units(self.theta)
        back = linalg.invert_lower(jnp.linalg.qr(turn / units[:, None], mode="r").T)
        sizes = jnp.abs(jnp.linalg.eigvalsh(matmul(back, self._expansion.hessian, back.T)))
        singular = self.problem.setting.model.vanishes(self.theta) | (sizes.min() == 0)
        return jnp.where(singular, jnp.inf, sizes.max() / sizes.min())

    @cached_property
    def status(self) -> Array:
        model = self.problem.setting.model
        bowl = (
            Bowl.in_subspace(self.problem, self.theta)
            if self.matrix_free
            else Bowl.of(self._expansion)
        )
        finite = self.rows[0].is_finite() & self.rows[-1].is_finite()
        finite &= jnp.isfinite(self._flat).all()
        ridge = model.diagnose(self.theta, self.theta, finite) == Status.RIDGE.value
        # Looser than any solver's own rule, which a θ rounded to natural units might just miss.
        allowed = jnp.where(ridge, 10 * default_tolerance(bowl.value.dtype), LEAST_GAIN)
        at_minimum = bowl.descend(1.0)[1] <= allowed * jnp.abs(bowl.value)
        at_minimum |= model.vanishes(self.theta)
        return first_of(
            (~succeeded(self.fit_status), self.fit_status),
            (~finite, Status.NON_FINITE),
            (~model.integrates_well(self.theta, self.rows), Status.BAD_INTEGRAL),
            (~at_minimum | ~jnp.isfinite(bowl.value), Status.NOT_A_MINIMUM),
            (ridge | ~(self.condition < self._eps**-0.5), Status.RIDGE),
            otherwise=self.fit_status,
        )

    @cached_property
    def l1_validity(self) -> Array:
        """1 where L1 has a derivative, else NaN. It has none where g is zero, or for a density."""
        model = self.problem.setting.model
        smooth = (
            succeeded(self.status)
            & ~model.vanishes(self.theta)
            & (model.target is not Target.DENSITY)
        )
        return jnp.where(smooth, jnp.ones_like(self._flat[0]), jnp.nan)

    @cached_property
    def _theta_validity(self) -> Array:
        determined = succeeded(self.status) & (self.condition * self._eps < 0.1)
        return jnp.where(determined, jnp.ones_like(self._flat[0]), jnp.nan)

    def _added_loss(self, index: int, points: Array, theta: Theta) -> Array:
        """What unit weight at each point adds to the score, to first order around the minimum."""
        prices, price_slopes = self._prices
        current = prices + matvec(price_slopes, ravel_pytree(theta)[0] - self._flat)
        total = jnp.zeros_like(points[:, 0])
        for price, integral in zip(current, self.problem.integrals, strict=True):
            if isinstance(integral, Mean) and (sign := integral.sign_of(self.rows[index])):
                total += sign * price * integral.term(theta, points)
        return total

    def _direct_l1(self, index: int, points: Array) -> Array | float:
        """A ratio's L1 averages over the rows, and so moves with them even if θ stays."""
        model, frame, *_ = self.problem.setting
        if model.target is not Target.RATIO or (self.plug_in and index == 0):
            return 0.0
        term = partial(ratio_l1_term, model, frame, self.theta, self.plug_in)
        return term(points) - self.rows[index].expect(term)

    @cached_property
    def _usual_slopes(self) -> list[Array]:
        """The slope of each sample's mean added loss: the effect of the weight taken from it."""

        def slope(index: int, rows: Rows) -> Array:
            return self._gradient(lambda t: rows.expect(lambda at: self._added_loss(index, at, t)))

        usual = [slope(*each) for each in enumerate(self.rows)]
        if self.problem.penalty is None:
            # Shrinking all weights alike cannot move a score that is blind to scale. Saying so
            # exactly keeps rounding error out of an influence that redescends to zero.
            usual[-1] = jnp.where(self.problem.score.sees_scale, usual[-1], -sum(usual[:-1]))
        return usual

    @cached_property
    def _prices(self) -> tuple[Array, Array]:
        """The score's derivatives in A and N, and theirs in θ."""
        found = [jax.value_and_grad(integral)(self.theta) for integral in self.problem.integrals]
        values = jnp.stack([value for value, _ in found])
        slopes = jnp.stack([ravel_pytree(gradient)[0] for _, gradient in found])
        prices = jax.grad(lambda values: self.problem.score.combine(*values))
        return prices(values), matmul(jax.jacfwd(prices)(values), slopes)

    @cached_property
    def _expansion(self) -> Expansion:
        return self.problem.expand(self.theta)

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
        model, frame, *_ = self.problem.setting
        if model.target is Target.DENSITY:
            return self._origin
        return self._gradient(
            lambda theta: implied_l1(model, frame, theta, self.rows, self.plug_in)
        )

    def _gradient(self, fn: Callable[[Theta], Array]) -> Array:
        """In the step."""
        return jax.jacrev(lambda step: fn(self.problem.setting.move(self.theta, step)))(
            self._origin
        )

    def _along(self, fn: Callable[[Theta], Array], steps: Array) -> Array:
        """The rate of change of `fn` along each of some steps."""

        def moved(step: Array) -> Array:
            return fn(self.problem.setting.move(self.theta, step))

        return jax.vmap(lambda step: jax.jvp(moved, (self._origin,), (step,))[1])(steps)

    def _natural(self, theta: Theta) -> Theta:
        return self.problem.setting.model.transform(theta, self.problem.setting.frame)

    def _shown(self, of: Callable[[Theta], Any] | None) -> Callable[[Theta], Any] | None:
        if of is not None:
            return lambda theta: of(thaw(self._natural(theta)))
        return self._natural if len(self._origin) <= krylov.DENSE_PARAMETERS else None

    @cached_property
    def _origin(self) -> Array:
        return self.problem.setting.no_step()

    @cached_property
    def _flat(self) -> Array:
        return ravel_pytree(self.theta)[0]

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self.rows[0].points.dtype).eps)
