"""One fit's minimisation problem, in standardised coordinates."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.frame import Frame, Margins, find_bulks
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.objective import integrals, values_at
from jaxbreg.core.sample import Measure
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


class Problem(NamedTuple):
    """Every θ here is in the coordinates of `frame`. The samples stay in natural units."""

    score: Score
    model: Model
    penalty: Callable[[Theta], Array] | None
    samples: Sequence[Measure]
    frame: Frame
    start: Theta  # from the data; collapse is judged against it
    pinned: Array  # whether the model's placement is held still

    @classmethod
    def of(
        cls,
        score: Score,
        model: Model,
        penalty: Any,
        samples: Sequence[Measure],
        margins: Sequence[Margins],
    ) -> "Problem":
        # The minimiser does not depend on the frame or the start, so neither do its derivatives.
        bulks = find_bulks(*jax.lax.stop_gradient((samples, margins)))
        frame = model.frame(bulks)
        start = model.start([bulk.seen_from(frame) for bulk in bulks])
        return cls(score, model, penalty, samples, frame, start, jnp.asarray(False))

    def first_theta(self, init: Theta) -> Theta:
        if init is None:
            return self.start
        theta = self.model.transform(init, self.frame.inverse())
        return select(self.model.vanishes(theta), self.start, theta)

    def move(self, theta: Theta, step: Array) -> Theta:
        return self.model.move(theta, jnp.where(self.pinned & self.model.placement(theta), 0, step))

    def chased_noise(self, theta: Theta, status: Array) -> Array:
        """Whether a fit collapsed although L1 was near 0 from start to end.

        Between samples of one law nothing says where the difference lies, and it drifts onto
        a few points. Such a fit is run again with its placement pinned.
        """
        if not (self.score.sees_scale and self.model.placement(theta).any()):
            return jnp.asarray(False)
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), self.start, theta)
        small = (jax.vmap(self.model.l1)(both) < NOISE_L1).all()
        return (status == Status.COLLAPSED.value) & small & ~self.pinned

    def loss(self, theta: Theta) -> Array:
        """The objective, up to a positive factor and a constant."""
        terms = integrals(self.score, self.model, theta, self.samples, self.frame)
        value = self.score.combine(*terms)
        if self.penalty is None:
            return value
        penalty = self.penalty(self.model.transform(theta, self.frame))
        if self.model.target is Target.RATIO or self.score.degree is None:
            return value + penalty
        degree = jnp.asarray(self.score.degree, value.dtype)
        return value + penalty * jnp.exp(degree * self.frame.log_volume)

    def around(self, theta: Theta) -> tuple[Callable[[Array], Array], Array]:
        """The loss as a function of the step from θ, and the zero step."""
        origin = jnp.zeros(self.model.freedom(theta), self.frame.centre.dtype)
        return lambda step: self.loss(self.move(theta, step)), origin

    def slope(self, theta: Theta) -> tuple[Array, Array]:
        """The value and the gradient."""
        loss, origin = self.around(theta)
        return _with_gradient(loss, len(origin))(origin)

    def expand(self, theta: Theta) -> Expansion:
        loss, origin = self.around(theta)
        (value, gradient), (_, hessian) = with_jacobian(_with_gradient(loss, len(origin)))(origin)
        return Expansion(value, gradient, hessian)

    def l1(self, theta: Theta) -> Array:
        """The L1 distance that θ implies, held to at most 2; NaN for a single density."""
        if self.model.target is Target.DENSITY:
            return jnp.full_like(self.frame.centre[0], jnp.nan)
        if self.model.target is Target.DIFFERENCE:
            return jnp.minimum(self.model.l1(theta), 2)

        def departure(points: Array) -> Array:
            return jnp.abs(1 - values_at(self.model, theta, points, self.frame).value)

        return jnp.minimum(self.samples[1].expect(departure), 2)


def _with_gradient(loss: Callable[[Array], Array], size: int) -> Callable[[Array], Any]:
    return with_jacobian(loss) if size <= FEW_PARAMETERS else jax.value_and_grad(loss)


def with_jacobian(fn: Callable[[Array], Any]) -> Callable[[Array], tuple[Any, Any]]:
    """`fn`'s output and its forward-mode derivatives, stacked on a new first axis."""

    def both(at: Array) -> tuple[Any, Any]:
        basis = jnp.eye(len(at), dtype=at.dtype)
        return jax.vmap(lambda way: jax.jvp(fn, (at,), (way,)), out_axes=(None, 0))(basis)

    return both


def select(condition: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
