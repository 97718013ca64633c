"""A fit to first order in the weights of its samples.

Influence functions, each row's influence and standard errors are all this one derivative.
"""

import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core import linalg
from jaxbreg.core.convergence import Bowl, default_tolerance
from jaxbreg.core.frame import bulks_of
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.objective import Mean, Penalty, as_function, bind, check_pairing, checked_theta
from jaxbreg.core.problem import Expansion, Problem, Setting
from jaxbreg.core.result import Fit, implied_l1, ratio_departure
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
        check_pairing(score, model)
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

    @classmethod
    def of(cls, question: Question) -> "Linearised":
        score, model, penalty, at, samples = question
        rows = [Rows.of(sample) for sample in samples]
        if isinstance(at, Fit):
            setting = Setting(at.model, at.frame, at.standard_theta, at.pinned)
            theta, status = at.standard_theta, at.status
        else:
            setting = Setting.of(model, bulks_of(rows))
            theta, status = model.transform(at, setting.frame.inverse()), first_of(otherwise=0)
        return cls(Problem.of(score, penalty, rows, setting), rows, theta, status)

    def effect(self, index: int, points: Array) -> Effect:
        """For the sample with this index, at points of shape (n, d)."""
        slopes = self._slopes(index, points) - self._usual_slopes[index][None]
        step = -matmul(slopes, self._turn, self._inverse_hessian)
        l1 = matvec(step, self._l1_gradient)
        model, frame, *_ = self.problem.setting
        if model.target is Target.RATIO and index == 1:  # L1 averages over y as well
            departure = partial(ratio_departure, model, frame, self.theta)
            l1 += departure(points) - self.rows[index].expect(departure)
        return Effect(step, l1)

    def in_natural_units(self, steps: Array) -> Array:
        """Steps (n, freedom) as changes to the flattened θ; NaN if θ is not determined."""
        change = matmul(steps, self._natural_jacobian.T)
        determined = succeeded(self.status) & (self.condition * self._eps < 0.1)
        return change * jnp.where(determined, 1, jnp.nan)

    def unflatten(self, flat: Array) -> Theta:
        return ravel_pytree(self.theta)[1](flat)

    @cached_property
    def condition(self) -> Array:
        """The condition number of the score's Hessian in the standardised θ."""
        units = self.problem.setting.model.units(self.theta)
        back = linalg.invert_lower(jnp.linalg.qr(self._turn / units[:, None], mode="r").T)
        sizes = jnp.abs(jnp.linalg.eigvalsh(matmul(back, self._expansion.hessian, back.T)))
        singular = self.problem.setting.model.vanishes(self.theta) | (sizes.min() == 0)
        return jnp.where(singular, jnp.inf, sizes.max() / sizes.min())

    @cached_property
    def status(self) -> Array:
        model, bowl = self.problem.setting.model, Bowl.of(self._expansion)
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
            (~at_minimum | ~jnp.isfinite(bowl.value), Status.NOT_A_MINIMUM),
            (ridge | ~(self.condition < self._eps**-0.5), Status.RIDGE),
            otherwise=self.fit_status,
        )

    @cached_property
    def l1_validity(self) -> Array:
        """1 where L1 has a derivative, else NaN. It has none where g is zero."""
        smooth = succeeded(self.status) & ~self.problem.setting.model.vanishes(self.theta)
        return jnp.where(smooth, jnp.ones_like(self._flat[0]), jnp.nan)

    def _slopes(self, index: int, points: Array) -> Array:
        """For unit weight added at each point, the change in the score's gradient in θ."""
        prices, price_slopes = self._prices

        def added_loss(flat: Array, point: Array) -> Array:
            current = prices + matvec(price_slopes, flat - self._flat)
            total = jnp.zeros_like(flat[0])
            for price, integral in zip(current, self.problem.integrals, strict=True):
                if isinstance(integral, Mean) and (sign := integral.sign_of(self.rows[index])):
                    total += sign * price * integral.term(self.unflatten(flat), point[None])[0]
            return total

        return jax.vmap(jax.grad(added_loss), (None, 0))(self._flat, points)

    @cached_property
    def _usual_slopes(self) -> list[Array]:
        """Each sample's mean of `_slopes`: the effect of the weight that is taken from it."""
        usual = [matvec(self._slopes(i, x).T, weights) for i, (x, weights) in enumerate(self.rows)]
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
    def _l1_gradient(self) -> Array:
        model, frame, *_ = self.problem.setting
        if model.target is Target.DENSITY:
            return jnp.full_like(self._turn[0], jnp.nan)
        gradient = jax.grad(implied_l1, 2)(model, frame, self.theta, self.rows)
        return matvec(self._turn.T, ravel_pytree(gradient)[0])

    @cached_property
    def _turn(self) -> Array:
        """The flattened θ's derivative in the step."""
        setting = self.problem.setting
        return jax.jacfwd(lambda u: ravel_pytree(setting.move(self.theta, u))[0])(setting.no_step())

    @cached_property
    def _natural_jacobian(self) -> Array:
        model, frame, *_ = self.problem.setting
        natural = jax.jacfwd(lambda t: ravel_pytree(model.transform(self.unflatten(t), frame))[0])
        return matmul(natural(self._flat), self._turn)

    @cached_property
    def _flat(self) -> Array:
        return ravel_pytree(self.theta)[0]

    @property
    def _eps(self) -> float:
        return float(jnp.finfo(self.rows[0].points.dtype).eps)
