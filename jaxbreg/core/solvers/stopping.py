"""The loss's quadratic model, and the stopping rule that every solver shares."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Theta
from jaxbreg.core.numerics import krylov, linalg
from jaxbreg.core.numerics.calculus import FEW_VARIABLES, Expansion
from jaxbreg.core.numerics.lanes import where_needed
from jaxbreg.core.numerics.linalg import matmul, matvec
from jaxbreg.core.problem import Effort, Problem
from jaxbreg.core.status import Status, first_of

EIGEN_PARAMETERS = 40  # beyond this, eigenvectors cost as much as a pass over the rows
# The steps at which the two rough efforts end. The first is the noise in a few hundred rows. After
# the second the Hessian changes so little that each step on gradients alone gains two digits.
THINNED_STEP, SHORT_STEP = 0.2, 0.01


class QuadraticModel(NamedTuple):
    """An expansion along axes that make its Hessian diagonal."""

    value: Array
    gradient: Array
    axes: Array  # columns are steps
    slopes: Array
    curvatures: Array
    scale: Array  # a typical change of the loss over a unit step

    @classmethod
    def of(
        cls, expansion: Expansion, by_cholesky: Array | bool = False, is_local: bool = False
    ) -> "QuadraticModel":
        """The principal axes, or if `by_cholesky` and the Hessian allows it, conjugate ones."""
        value, gradient, hessian = expansion
        stiffness = jnp.abs(jnp.diagonal(hessian))
        scale = jnp.maximum(jnp.abs(value), stiffness.min())
        # Shorten the stiff coordinates, or one outlier's curvature would round the rest away.
        rescaled = stiffness > scale
        if is_local:  # its size is that of g's squared slope, which sets a unit in any coordinates
            scale, rescaled = jnp.where(value == 0, scale, jnp.abs(value)), stiffness > 0
        units = jnp.where(rescaled & (scale > 0), jnp.sqrt(scale / stiffness), 1)
        balanced = hessian * units[:, None] * units[None]
        finite = jnp.isfinite(balanced).all() & jnp.isfinite(gradient).all()
        balanced = jnp.where(finite, balanced, 0)
        curvatures, vectors = (
            _principal_axes(balanced)
            if by_cholesky is False
            else _conjugate_axes(balanced, by_cholesky)
        )
        axes = units[:, None] * vectors
        value = jnp.where(finite | (value == -jnp.inf), value, jnp.nan)
        return cls(value, gradient, axes, matvec(axes.T, gradient), curvatures, scale)

    @classmethod
    def blank(cls, zero_step: Array) -> "QuadraticModel":
        zero, few = zero_step[0], zero_step[: krylov.subspace_size(len(zero_step))]
        return cls(zero, zero_step, jnp.outer(zero_step, few), few, few, zero)

    @classmethod
    def at(cls, problem: Problem, theta: Theta, last: "QuadraticModel") -> "QuadraticModel":
        """The model at θ. Under `Effort.CHECK`, it keeps the Hessian of the `last`."""
        count = problem.model.parameter_count(theta)
        if count > krylov.DENSE_PARAMETERS:
            return cls.in_subspace(problem, theta)
        by_cholesky: Array | bool = count > EIGEN_PARAMETERS
        if problem.effort is None:
            return cls.of(problem.expand(theta), by_cholesky, problem.score.is_local)
        if count > FEW_VARIABLES:
            by_cholesky |= problem.effort != Effort.EXACT

        expansion = problem.expand(theta)
        return lax.cond(
            problem.effort == Effort.CHECK,
            lambda: last.moved(*expansion[:2]),
            lambda: cls.of(expansion, by_cholesky, problem.score.is_local),
        )

    @classmethod
    def in_subspace(cls, problem: Problem, theta: Theta) -> "QuadraticModel":
        """The model within a Krylov subspace of the gradient, which needs no Hessian matrix."""
        loss, origin = problem.around(theta)
        (value, gradient), linear = jax.linearize(jax.value_and_grad(loss), origin)
        basis, hessian = krylov.lanczos(lambda step: linear(step)[1], gradient)
        small = cls.of(Expansion(value, matvec(basis, gradient), hessian))
        return small._replace(gradient=gradient, axes=matmul(basis.T, small.axes))

    def moved(self, value: Array, gradient: Array) -> "QuadraticModel":
        """The model at a point so near that the Hessian is the same."""
        value = jnp.where(jnp.isfinite(gradient).all(), value, jnp.nan)
        return self._replace(value=value, gradient=gradient, slopes=matvec(self.axes.T, gradient))

    @property
    def noise(self) -> Array:
        """Slopes and curvatures below this are rounding error."""
        return 8 * jnp.finfo(self.value.dtype).eps * (self.scale + self.curvatures.max())

    def descend(self, radius: Array | float) -> tuple[Array, Array]:
        """The best move along each axis within `radius`, and the total gain predicted."""
        slopes, curvatures = self.slopes, self.curvatures
        downhill = jnp.where(slopes > 0, -radius, radius).astype(slopes.dtype)
        moves = jnp.where(jnp.abs(slopes) < radius * curvatures, -slopes / curvatures, downhill)
        level = (jnp.abs(slopes) <= self.noise) & (jnp.abs(curvatures) <= self.noise)
        moves = jnp.where(level, 0, moves)
        return moves, -(moves * (slopes + moves * curvatures / 2)).sum()


def _principal_axes(hessian: Array) -> tuple[Array, Array]:
    curvatures, axes = jnp.linalg.eigh(hessian, symmetrize_input=False)
    return curvatures, axes


def _conjugate_axes(hessian: Array, wanted: Array | bool) -> tuple[Array, Array]:
    """Unit axes from a Cholesky factor, unless the Hessian is indefinite or nearly singular."""
    inverse = linalg.invert_lower(linalg.cholesky(hessian))
    curvatures = 1 / jnp.square(inverse).sum(1)
    regular = curvatures.min() > 10 * jnp.finfo(hessian.dtype).eps ** 0.5 * curvatures.max()
    conjugate = curvatures, inverse.T * jnp.sqrt(curvatures)[None]
    return where_needed(~(regular & wanted), lambda: _principal_axes(hessian), conjugate)


class Initial(NamedTuple):
    """What the stopping rule remembers of the first quadratic model."""

    value: Array
    scale: Array
    flat: Array  # whether some direction had no curvature, and none such had a slope

    @classmethod
    def of(cls, quadratic: QuadraticModel) -> "Initial":
        sizes = jnp.abs(quadratic.curvatures)
        # A loss that starts at 0, with a redundant parameter, has only its curvature for a scale.
        scale = jnp.where(quadratic.scale > 0, quadratic.scale, sizes.max())
        noise = quadratic.noise
        unbounded = ((sizes <= noise) & (jnp.abs(quadratic.slopes) > 100 * noise)).any()
        return cls(quadratic.value, scale, (sizes.min() <= 100 * noise) & ~unbounded)


def default_tolerance(dtype: np.dtype) -> float:
    return 1e-6 if jnp.finfo(dtype).bits == 64 else 1e-3


def step_tolerance(problem: Problem, tolerance: float | None) -> Array | float:
    """The solver's tolerance, or the looser one at which a rough effort ends."""
    dtype = problem.samples.points.dtype
    tolerance = default_tolerance(dtype) if tolerance is None else tolerance
    if problem.effort is None:
        return tolerance
    return jnp.asarray(np.maximum([THINNED_STEP, SHORT_STEP, 0, 0], tolerance), dtype)[
        problem.effort
    ]


def judge(
    problem: Problem,
    theta: Theta,
    quadratic: QuadraticModel,
    initial: Initial,
    given: float | None,
) -> Array:
    """The status of θ, from the quadratic models there and at the start of the search."""
    value, gradient, axes, slopes, curvatures, scale = quadratic
    eps, noise = float(jnp.finfo(value.dtype).eps), quadratic.noise
    tolerance = step_tolerance(problem, given)
    moves, gain = quadratic.descend(1.0)

    # The predicted gain measures how far g has yet to move, even where θ is poorly determined.
    steady = gain <= tolerance * jnp.abs(value) / 10
    settled = steady | (gain <= tolerance**2 * jnp.abs(initial.value))
    verdict = problem.model.diagnose(theta, problem.start, settled, steady)
    if problem.given is not None:  # a user may start at a minimum far narrower than the data
        own = problem.model.diagnose(theta, problem.given, settled, steady)
        verdict = jnp.where(verdict == Status.COLLAPSED.value, own, verdict)
    # A small gradient alone is weak evidence, and so is a short step under huge curvature.
    short_step = ((jnp.abs(moves) <= tolerance) | (jnp.abs(slopes) <= noise)).all()
    is_local = problem.score.is_local
    stationary = settled & short_step
    if is_local:  # a column in large units adds little to it, so θ itself must have stopped too
        here, there = (
            ravel_pytree(at)[0] for at in (theta, problem.model.move(theta, matvec(axes, moves)))
        )
        sizes = jnp.abs(here) + problem.model.units(theta)
        stationary &= (jnp.abs(there - here) <= tolerance * sizes).all()
    else:
        stationary &= (jnp.abs(gradient) <= tolerance * scale).all()
    flat = jnp.abs(curvatures.min()) <= noise
    if problem.model.is_well_conditioned:  # a slope lost in rounding still asks for a long step
        flat |= jnp.abs(moves).max() > step_tolerance(problem, SHORT_STEP)
    flat &= stationary
    # A flat direction is either redundant parameters or an escape to infinity. It counts as the
    # first if it was flat from the start and cannot be a scale of g that the score does not see.
    # Poor units can flatten a local score too, so there the parameters must be ones it never reads.
    unread = (jnp.abs(curvatures) <= noise).sum() <= (gradient == 0).sum()
    determines_g = (
        unread if is_local else problem.score.sees_scale | problem.model.is_well_conditioned
    )
    redundant = initial.flat & determines_g & (curvatures.max() > noise)
    # A local score grows as a power of the error, so it may fall by any factor from a poor start.
    faded = scale + jnp.abs(curvatures).max() <= eps * initial.scale
    ran_away = (faded | (value < -initial.scale / eps)) & (not is_local)
    return first_of(
        (~(jnp.abs(value) < jnp.inf), Status.DIVERGED),
        (verdict != Status.OUT_OF_STEPS.value, verdict),
        (ran_away, Status.DIVERGED),
        (flat, first_of((redundant, Status.RIDGE), otherwise=Status.DIVERGED)),
        (stationary & (curvatures.min() > 0), Status.CONVERGED),
        otherwise=Status.OUT_OF_STEPS,
    )


def decrease(
    here: tuple[Array, Array], there: tuple[Array, Array], step: Array, rounding: Array
) -> Array:
    """The fall in the loss between two (value, gradient) pairs.

    Once rounding swamps the values, the gradients still measure it, by the trapezoid rule.
    """
    fall = here[0] - there[0]
    blurred = jnp.abs(fall) < 256 * rounding
    return jnp.where(blurred, -((here[1] + there[1]) * step).sum() / 2, fall)


def last_moves(problem: Problem, moves: Array) -> Array:
    """A finished fit's Newton moves, with any long one left out. Taking them squares its error."""
    return jnp.where(jnp.abs(moves) <= step_tolerance(problem, SHORT_STEP), moves, 0)
