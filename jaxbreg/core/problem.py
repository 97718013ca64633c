"""One fit's minimisation problem, in standardised coordinates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.frame import Frame
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.objective import Integrals
from jaxbreg.core.sample import Measure, Rows
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status

NOISE_L1 = 0.25
# Up to here forward mode is as fast as reverse mode, and compiles in half the time.
FEW_PARAMETERS = 6


class Expansion(NamedTuple):
    """The loss around some θ, as a function of `model.move`'s step."""

    value: Array
    gradient: Array
    hessian: Array


class Setting(NamedTuple):
    """A model and the coordinates it is solved in. Every θ in this module is in `frame`."""

    model: Model
    frame: Frame
    start: Theta  # from the data; collapse is judged against it
    pinned: Array  # whether the model's placement is held still
    held_out: tuple[Array, ...] = ()  # the rows that a solver must not train on

    @classmethod
    def of(cls, model: Model, samples: Sequence[Rows], bulks: Sequence[Frame]) -> "Setting":
        model, frame = model.located(samples, lambda: bulks), model.frame(bulks)
        start = model.start([bulk.seen_from(frame) for bulk in bulks])
        return cls(model, frame, start, jnp.asarray(False))

    def first_theta(self, init: Theta) -> Theta:
        if init is None:
            return self.start
        theta = self.model.transform(init, self.frame.inverse())
        return select(self.pinned | self.model.vanishes(theta), self.start, theta)

    def no_step(self) -> Array:
        return jnp.zeros(self.model.freedom(self.start), self.frame.centre.dtype)

    def move(self, theta: Theta, step: Array) -> Theta:
        return self.model.move(theta, jnp.where(self.pinned & self.model.placement(theta), 0, step))

    def chased_noise(self, theta: Theta, status: Array) -> Array:
        """Whether a fit collapsed although L1 was near 0 from start to end.

        Between samples of one law nothing says where the difference lies, and it drifts onto
        a few points. Such a fit is run again with its placement pinned.
        """
        if not self.model.placement(theta).any():
            return jnp.asarray(False)
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), self.start, theta)
        small = (jax.vmap(self.model.l1)(both) < NOISE_L1).all()
        return (status == Status.COLLAPSED.value) & small & ~self.pinned


class Problem(NamedTuple):
    """What a solver minimises."""

    score: Score
    penalty: Callable[[Theta], Array] | None
    integrals: Integrals
    setting: Setting

    @classmethod
    def of(
        cls, score: Score, penalty: Any, samples: Sequence[Measure], setting: Setting
    ) -> "Problem":
        integrals = Integrals.of(score, setting.model, samples, setting.frame)
        return cls(score, penalty, integrals, setting)

    def loss(self, theta: Theta) -> Array:
        """The objective, up to a positive factor and a constant."""
        model, frame, *_ = self.setting
        value = self.score.combine(self.integrals.data(theta), self.integrals.base(theta))
        if self.penalty is None:
            return value
        penalty = self.penalty(model.transform(theta, frame))
        if model.target is Target.RATIO or self.score.degree is None:
            return value + penalty
        degree = jnp.asarray(self.score.degree, value.dtype)
        return value + penalty * jnp.exp(degree * frame.log_volume)

    def around(self, theta: Theta) -> tuple[Callable[[Array], Array], Array]:
        """The loss as a function of the step from θ, and the zero step."""
        return lambda step: self.loss(self.setting.move(theta, step)), self.setting.no_step()

    def slope(self, theta: Theta) -> tuple[Array, Array]:
        """The value and the gradient."""
        loss, origin = self.around(theta)
        return jax.value_and_grad(loss)(origin)

    def expand(self, theta: Theta) -> Expansion:
        loss, origin = self.around(theta)
        if len(origin) > FEW_PARAMETERS:
            (value, gradient), (_, hessian) = with_jacobian(jax.value_and_grad(loss))(origin)
            return Expansion(value, gradient, hessian)
        # Expanding the loss and the step apart, and joining them by the chain rule, keeps XLA
        # from copying the step's arithmetic into every kernel of the loss.
        flat, unravel = ravel_pytree(theta)
        value, gradient, hessian = _second_order(lambda at: self.loss(unravel(at)), flat)
        _, turn, bend = _second_order(
            lambda step: ravel_pytree(self.setting.move(theta, step))[0], origin
        )
        hessian = matmul(turn, hessian, turn.T) + (bend * gradient[None, None]).sum(-1)
        return Expansion(value, matvec(turn, gradient), hessian)


def _second_order(fn: Callable[[Array], Array], at: Array) -> tuple[Array, Array, Array]:
    (value, first), (_, second) = with_jacobian(with_jacobian(fn))(at)
    return value, first, second


def with_jacobian(fn: Callable[[Array], Any]) -> Callable[[Array], tuple[Any, Any]]:
    """`fn`'s output and its forward-mode derivatives, stacked on a new first axis."""

    def both(at: Array) -> tuple[Any, Any]:
        basis = jnp.eye(len(at), dtype=at.dtype)
        return jax.vmap(lambda way: jax.jvp(fn, (at,), (way,)), out_axes=(None, 0))(basis)

    return both


def select(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
