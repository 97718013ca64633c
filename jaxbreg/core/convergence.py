"""The one stopping rule, shared by every solver and by the fast batch path."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core import krylov
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.models.base import Theta
from jaxbreg.core.problem import Expansion, Problem
from jaxbreg.core.status import Status, first_of, succeeded


class Solution(NamedTuple):
    """A solver's state and result. It is OUT_OF_STEPS until it is anything else."""

    theta: Theta
    status: Array
    steps: Array

    @classmethod
    def at(cls, theta: Theta) -> "Solution":
        return cls(theta, jnp.asarray(Status.OUT_OF_STEPS, jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def unfinished(self) -> Array:
        return self.status == Status.OUT_OF_STEPS.value

    def given_input(self, finite: Array) -> "Solution":
        return self._replace(status=first_of((~finite, Status.NON_FINITE), otherwise=self.status))


class Bowl(NamedTuple):
    """An expansion along the Hessian's principal axes."""

    value: Array
    gradient: Array
    axes: Array  # columns are steps
    slopes: Array
    curvatures: Array  # ascending
    scale: Array  # a typical change of the loss over a unit step

    @classmethod
    def of(cls, expansion: Expansion) -> "Bowl":
        value, gradient, hessian = expansion
        stiffness = jnp.abs(jnp.diagonal(hessian))
        scale = jnp.maximum(jnp.abs(value), stiffness.min())
        # Shorten the stiff coordinates, or one outlier's curvature would round the rest away.
        units = jnp.where((stiffness > scale) & (scale > 0), jnp.sqrt(scale / stiffness), 1)
        balanced = hessian * units[:, None] * units[None]
        finite = jnp.isfinite(balanced).all() & jnp.isfinite(gradient).all()
        curvatures, vectors = jnp.linalg.eigh(jnp.where(finite, balanced, 0))
        axes = units[:, None] * vectors
        value = jnp.where(finite | (value == -jnp.inf), value, jnp.nan)
        return cls(value, gradient, axes, matvec(axes.T, gradient), curvatures, scale)

    @classmethod
    def at(cls, problem: Problem, theta: Theta) -> "Bowl":
        if problem.setting.model.freedom(theta) <= krylov.DENSE_PARAMETERS:
            return cls.of(problem.expand(theta))
        return cls.in_subspace(problem, theta)

    @classmethod
    def in_subspace(cls, problem: Problem, theta: Theta) -> "Bowl":
        """With only the axes that the gradient leads to, and so without forming the Hessian."""
        loss, origin = problem.around(theta)
        (value, gradient), linear = jax.linearize(jax.value_and_grad(loss), origin)
        basis, hessian = krylov.lanczos(lambda step: linear(step)[1], gradient)
        small = cls.of(Expansion(value, matvec(basis, gradient), hessian))
        return small._replace(gradient=gradient, axes=matmul(basis.T, small.axes))

    @property
    def noise(self) -> Array:
        """Slopes and curvatures below this are rounding error."""
        return 8 * jnp.finfo(self.value.dtype).eps * (self.scale + self.curvatures[-1])

    def descend(self, radius: Array | float) -> tuple[Array, Array]:
        """The best move along each axis within `radius`, and the total gain predicted."""
        slopes, curvatures = self.slopes, self.curvatures
        downhill = jnp.where(slopes > 0, -radius, radius).astype(slopes.dtype)
        moves = jnp.where(jnp.abs(slopes) < radius * curvatures, -slopes / curvatures, downhill)
        level = (jnp.abs(slopes) <= self.noise) & (jnp.abs(curvatures) <= self.noise)
        moves = jnp.where(level, 0, moves)
        return moves, -(moves * (slopes + moves * curvatures / 2)).sum()


class Outset(NamedTuple):
    """What the stopping rule remembers of the first bowl."""

    value: Array
    scale: Array
    flat: Array

    @classmethod
    def of(cls, bowl: Bowl) -> "Outset":
        return cls(bowl.value, bowl.scale, jnp.abs(bowl.curvatures).min() <= 100 * bowl.noise)


def default_tolerance(dtype: Any) -> float:
    return 1e-6 if jnp.finfo(dtype).bits == 64 else 1e-3


def judge(
    problem: Problem, theta: Theta, bowl: Bowl, first: Outset, tolerance: float | None
) -> Array:
    """The status of θ, whose expansion is `bowl`, in a search that set out from `first`."""
    eps = float(jnp.finfo(bowl.value.dtype).eps)
    tolerance = default_tolerance(bowl.value.dtype) if tolerance is None else tolerance
    model, _, start, *_ = problem.setting
    moves, gain = bowl.descend(1.0)

    # The gain measures how far g has yet to move, however far θ has.
    steady = gain <= tolerance * jnp.abs(bowl.value) / 10
    settled = steady | (gain <= tolerance**2 * jnp.abs(first.value))
    region = model.diagnose(theta, start, settled)
    # A small gradient alone is weak evidence, and so is a short step under huge curvature.
    short_step = ((jnp.abs(moves) <= tolerance) | (jnp.abs(bowl.slopes) <= bowl.noise)).all()
    stationary = settled & short_step & (jnp.abs(bowl.gradient).max() <= tolerance * bowl.scale)
    flat = stationary & (jnp.abs(bowl.curvatures[0]) <= bowl.noise)
    # Redundant parameters are flat from the start, and leave g as it is if the score sees its
    # scale. Flatness that sets in on the way is an escape to infinity.
    redundant = first.flat & problem.score.sees_scale & (bowl.curvatures[-1] > bowl.noise)
    # A g that dissolves to zero is right for like samples. For others it has lost the data.
    on_ridge = (region == Status.RIDGE.value) & settled
    dissolved = model.vanishes(theta) | (on_ridge & ~steady)
    alike = model.diagnose(start, start, settled) == Status.RIDGE.value
    faded = bowl.scale + bowl.curvatures[-1] <= eps * first.scale
    return first_of(
        (~(jnp.abs(bowl.value) < jnp.inf), Status.DIVERGED),
        (~succeeded(region), region),
        (dissolved, first_of((alike, Status.RIDGE), otherwise=Status.DIVERGED)),
        (on_ridge, Status.RIDGE),
        (faded | (bowl.value < -first.scale / eps), Status.DIVERGED),
        (flat, first_of((redundant, Status.RIDGE), otherwise=Status.DIVERGED)),
        (stationary & (bowl.curvatures[0] > 0), Status.CONVERGED),
        otherwise=Status.OUT_OF_STEPS,
    )


def last_moves(moves: Array) -> Array:
    """The short ones among a finished fit's Newton moves. Taking them squares its error."""
    return jnp.where(jnp.abs(moves) <= 0.01, moves, 0)
