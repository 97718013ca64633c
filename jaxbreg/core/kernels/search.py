"""`kernel_fit`, and its choice of a kernel sum's width and ridge by cross-validation.

Every kernel fit takes one route: `drawn_centres`, `KernelProblem.of`, and then `search`.

The widths are visited from wide to narrow. At each, one Gram matrix gives a Newton step from the
best fit so far for every ridge, and that step's score on held-out rows. A ridge that is predicted
to beat the best fit is solved in full, and is scored again at its own minimum. So the held-out
values are exact under least squares, and otherwise are one Newton step from the minimum.
"""

import dataclasses
import numbers
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxbreg.core.arguments import as_samples, checked_samples, checked_score
from jaxbreg.core.implicit import follow_minimum
from jaxbreg.core.kernels.problem import FOLDS, KernelProblem, Step, drawn_centres, pooled
from jaxbreg.core.models.base import Theta
from jaxbreg.core.models.kernel import KernelRatio, KernelsOfDistances
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.numerics.pytree import floats_as, select
from jaxbreg.core.outlyingness import Margins
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton, NewtonState
from jaxbreg.core.solvers.stopping import QuadraticModel
from jaxbreg.core.standardise import Affine
from jaxbreg.core.status import Status, first_of, succeeded
from jaxbreg.core.tiles import Tiles, pad

MOST_CENTRES = 500
#: A value beyond this many robust standard deviations does not count towards its column's spread.
SPREAD_REACH = 4.0

#: Widths are in typical distances between rows. They are closest in the middle, where a fit in
#: several columns changes fastest.
KERNEL_WIDTHS = np.array([2, 1, 0.5, 0.32, 0.2, 0.125, 0.06, 0.03])
#: Ridges are in units of the score's curvature.
KERNEL_RIDGES = np.geomspace(1, 1e-7, 8)
#: The best of many noisy scores is too good. So a fit is ranked by its gain less a discount, and
#: counts as a difference only if its gain is significant. Both are in standard errors.
DISCOUNT, SIGNIFICANT_GAIN = 0.5, 2.0
#: Once a width's best fit has under this share of the best merit, no narrower width is tried.
LEAST_MERIT = 0.5


def kernel_fit(
    score: Score,
    x: ArrayLike | Sample,
    y: ArrayLike | Sample,
    *,
    key: Array,
    centres: int | None = None,
    linear: bool = False,
) -> Fit:
    """Fit p / q by Gaussian kernels, with the width and ridge that do best on left-out rows.

    Works under `jit`, `vmap` and `grad`. Derivatives follow the centres and the columns' spreads,
    and hold the choice of width and ridge.

    Args:
        score: any that can fit a `KernelRatio`.
        x, y: draws from p and q, of shape (n,) or (n, d) in any units, or weighted `Sample`s.
        key: chooses the rows that are centres.
        centres: how many. By default 16 for each column, from 32 to 96.
        linear: whether the kernels add up to r − 1, and not to log r.

    Returns:
        A fit whose `model` is a `KernelRatio` with `centres`, `width`, `ridge` and `penalty`.

    >>> fit = jb.kernel_fit(jb.Logistic(), x, y, key=jax.random.key(0))
    >>> print(f"{fit.l1:.1f}")
    0.8
    """
    score = checked_score(score, KernelRatio(np.zeros(1), 1, linear))
    samples = checked_samples(*as_samples(x, y))
    count = min(max(16 * samples[0].points.shape[1], 32), 96) if centres is None else centres
    if not isinstance(count, numbers.Integral) or not 2 <= int(count) <= MOST_CENTRES:
        raise ValueError(f"centres is a whole number from 2 to {MOST_CENTRES}, not {centres!r}.")
    if not isinstance(key, Array | np.ndarray):
        raise TypeError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    eager = is_eager((score, samples, key))
    rows = pad(samples) if eager else samples
    return _fit(score, rows, key, int(count), bool(linear), eager).named_after(x)


@partial(jit, static_argnums=(3, 4, 5), serial=True)
def _fit(
    score: Score, samples: Sequence[Sample], key: Array, count: int, linear: bool, eager: bool
) -> Fit:
    fixed_score, fixed = lax.stop_gradient((score, samples))
    near = _near(pooled(fixed))

    def posed(score: Score, samples: Sequence[Sample]) -> tuple[KernelProblem, Array, Array]:
        centres, spread = drawn_centres(samples, key, count), _spread(pooled(samples), *near)
        return KernelProblem.of(score, samples, centres, linear, spread), centres, spread

    def result(score: Score, samples: Sequence[Sample], best: Choice) -> Fit:
        problem, centres, spread = posed(score, samples)
        ridge, (theta, status, steps) = best.ridge(problem), best.solution
        if not eager:  # Reverse mode cannot differentiate a loop that skips the padding.
            distances = dataclasses.replace(problem.samples, counts=None)
            problem = dataclasses.replace(problem, samples=distances)
            theta = follow_minimum(problem.with_ridge(best.model, ridge), theta)
        widest = float(jnp.finfo(spread.dtype).max) ** 0.9  # A constant column then has no effect.
        width = jnp.where(jnp.isinf(spread), 0, spread) * best.model.width
        model = KernelRatio(centres, jnp.where(width > 0, width, widest), linear, ridge=ridge)
        tiles, theta = Tiles.of_samples(samples, eager), best.model.natural(theta)
        return Fit.of(model, Affine.identity(spread), tiles, theta, status, steps)

    best = lax.stop_gradient(search(posed(fixed_score, fixed)[0]))
    if eager:
        return result(score, samples, best)
    return Fit.derived(result, best.solution.status, score, samples, best)


def _near(rows: Rows) -> tuple[Margins, Array]:
    """The pooled margins, and which values (d, 2n) count towards their column's spread."""
    columns, weights = rows.points.T, rows.weights
    margins = Margins.of(columns, weights)
    gaps = jnp.abs(columns - margins.median[:, None])
    near = gaps <= SPREAD_REACH * margins.spread[:, None]
    only_ties = ~(near & (gaps > 0)).any(1, keepdims=True)
    return margins, near | only_ties


def _spread(rows: Rows, margins: Margins, near: Array) -> Array:
    """The standard deviation of the `near` values, which unlike a quantile is smooth in them."""
    columns, weights = rows.points.T, rows.weights
    varies = (margins.spread > 0) & (columns.max(1) > columns.min(1))
    unit = jnp.where(varies, margins.spread, 1)
    z = jnp.where(near, columns - margins.median[:, None], 0) / unit[:, None]
    mass = near.astype(z.dtype) @ weights
    variance = (z * z) @ weights / mass - jnp.square(z @ weights / mass)
    varies &= variance > 0
    return jnp.where(varies, unit * jnp.sqrt(jnp.where(varies, variance, 1)), jnp.inf)


class Choice(NamedTuple):
    """A kernel sum that minimises the score under one width and one ridge.

    Attributes:
        width_index, ridge_index: places in `KERNEL_WIDTHS` and `KERNEL_RIDGES`.
        gain: its gain over no difference, on held-out rows.
        merit: the discounted gain if that is significant, and otherwise a negative number.
        step: the Newton step from this fit, from which its held-out values follow.
    """

    model: KernelsOfDistances
    solution: Solution
    width_index: Array
    ridge_index: Array
    gain: Array
    merit: Array
    step: Step

    @property
    def theta(self) -> Theta:
        """The offset and the weights, as a `KernelRatio` takes them."""
        return self.model.natural(self.solution.theta)

    @property
    def is_significant(self) -> Array:
        return self.merit > 0

    @property
    def is_narrowest(self) -> Array:
        return self.width_index == len(KERNEL_WIDTHS) - 1

    def ridge(self, problem: KernelProblem) -> Array:
        return _ridges(problem)[self.ridge_index]

    def held_out(self, problem: KernelProblem) -> Array:
        """Each row's index (2, n) in the fit without it, or without its fold."""
        theta, thetas = self.solution.theta, self.step.thetas
        # The step was taken in float32, so only its changes from fold to fold are kept.
        thetas = thetas - thetas[-1:] + theta[None, None] if problem.folded else theta[None]
        return problem.held_out(self.model, theta, self.step._replace(thetas=thetas))


class _State(NamedTuple):
    best: Choice
    current: Choice  # The score is expanded around this fit.
    width_index: Array
    is_unscored: Array  # This says that the current fit has yet to be cross-validated.
    tried: Array  # This masks the ridges that were solved at this width.


def search(problem: KernelProblem) -> Choice:
    """The best fit. If none is significant, it is the widest under the strongest ridge."""
    dtype, width_count = problem.between.dtype, len(KERNEL_WIDTHS)
    rough = floats_as(jnp.float32, problem)  # float32 is enough to choose by, and twice as fast.
    zero, finite = jnp.zeros((), jnp.int32), problem.samples.is_finite()
    model = rough.model(_width(rough, zero))
    status = first_of((finite, Status.DIVERGED), otherwise=Status.NON_FINITE)
    unsolved = Solution.at(jnp.zeros_like(model.shift))._replace(status=status)
    folds, size = (FOLDS + 1,) if problem.folded else (), len(model.shift)
    no_step = Step(*(jnp.zeros((*folds, rows, size), jnp.float32) for rows in (size, 1, 1)))
    null = Choice(model, unsolved, zero, zero - 1, jnp.float32(0), jnp.float32(-jnp.inf), no_step)
    untried = jnp.zeros(len(KERNEL_RIDGES), bool)
    start = _State(null, null, jnp.where(finite, zero, width_count), jnp.array(False), untried)
    end = lax.while_loop(lambda at: at.width_index < width_count, partial(_visit, rough), start)
    if dtype == jnp.float32:
        return end.best
    best = floats_as(dtype, end.best)
    polished = _solve(problem, best, best.solution.theta)
    usable = succeeded(best.solution.status) & succeeded(polished.status)
    return best._replace(solution=select(usable, polished, best.solution))


def _visit(problem: KernelProblem, state: _State) -> _State:
    """Score each ridge at this width. Then solve for the most promising, or go narrower."""
    best, current, width_index, is_unscored, tried = state
    model = problem.model(_width(problem, width_index))
    indices, at = jnp.arange(len(KERNEL_RIDGES), dtype=jnp.int32), current.ridge_index
    step, gain, error = problem.cross_validated(
        model, _ridges(problem), current.model, current.solution.theta
    )
    rounding = 1e-6 * problem.score.curvature
    significant = gain > SIGNIFICANT_GAIN * error + rounding
    # Each weaker ridge costs about as much as one more parameter, so near ties go to smooth fits.
    parameter_cost = jnp.where(significant, error**2 / (4 * gain), 0)
    merits = jnp.where(
        significant & (gain < jnp.inf),
        gain - DISCOUNT * error - indices * parameter_cost,
        jnp.where(indices == 0, -1, -jnp.inf),  # Only the strongest ridge can stand without a gain.
    )

    of_ridge = (lax.dynamic_slice_in_dim(part, at, 1, -2) for part in step[1:])
    scored = current._replace(gain=gain[at], merit=merits[at], step=Step(step.axes, *of_ridge))
    improved = is_unscored & (scored.merit > best.merit)
    best = select(improved, scored, best)
    # A long Newton step may diverge under a weak ridge, so some scores take the ridges in turn.
    barred = tried | (~problem.score.allows_long_steps & (indices > best.ridge_index + 1))
    predicted = jnp.where(barred, -jnp.inf, merits - parameter_cost)
    chosen = predicted.argmax().astype(indices.dtype)

    axes, inverses, thetas = problem.whole(step)
    # In this basis the Hessian is nearly the identity, which float32 needs.
    basis = axes * jnp.sqrt(inverses[chosen] * problem.score.curvature)[None]
    trial = best._replace(
        model=dataclasses.replace(model, basis=basis), width_index=width_index, ridge_index=chosen
    )
    has_lost = is_unscored & ~improved
    solves = ~has_lost & (predicted[chosen] > best.merit)
    solution = _solve(problem, trial, thetas[chosen], solves)
    is_solved, narrows = succeeded(solution.status), ~has_lost & ~solves
    # A fit that lost or failed gives up its ridge and the weaker ones.
    tried_now = jnp.where(is_solved, indices == chosen, indices >= jnp.where(has_lost, at, chosen))

    merit, following = best.merit, width_index + 1
    if problem.is_difference:  # A difference's score is in units of its kernels' volume.
        volume = (_width(problem, following) / model.width) ** problem.columns
        rescaled = jnp.maximum(merit * volume, jnp.finfo(merit.dtype).tiny)
        merit = jnp.where(narrows & (merit > 0), rescaled, merit)
    else:
        stop = (merit > 0) & (merits.max() < LEAST_MERIT * merit) & ~tried.any()
        following = jnp.where(stop, len(KERNEL_WIDTHS), following)
    return _State(
        best._replace(merit=merit),
        select(is_solved, trial._replace(solution=solution), best),
        jnp.where(narrows, following, width_index),
        is_solved,
        ~narrows & (tried | tried_now),
    )


def _width(problem: KernelProblem, index: Array) -> Array:
    """The unit is the typical distance between two standard normal rows."""
    typical = jnp.sqrt(jnp.maximum(2 * problem.columns - 1, 1))
    return typical * jnp.asarray(KERNEL_WIDTHS, typical.dtype)[index]


def _ridges(problem: KernelProblem) -> Array:
    return problem.score.curvature * jnp.asarray(KERNEL_RIDGES, problem.between.dtype)


def _solve(
    problem: KernelProblem, choice: Choice, start: Array, wanted: Array | bool = True
) -> Solution:
    """The minimum near `start`, if it is `wanted`. It fails where the score curves downwards."""
    # Least squares needs one step, and more only where float32 cannot resolve the ridge.
    most_steps = jnp.where(problem.score.allows_long_steps & problem.score.linear, 4, 25)
    solver = Newton(tolerance=1e-4 if start.dtype == jnp.float64 else 3e-3, radius=1)
    fixed = problem.with_ridge(choice.model, choice.ridge(problem))

    def searching(state: NewtonState) -> Array:
        return (
            wanted
            & state.solution.unfinished
            & (state.solution.steps < most_steps)
            & (state.quadratic.curvatures.min() >= 0)
        )

    def step(state: NewtonState) -> NewtonState:
        # A Cholesky factor is quicker than the eigenvectors that `Newton.step` may take.
        there = QuadraticModel.of(fixed.expand(state.trial), by_cholesky=True)
        return solver.update(fixed, state, there)

    first = solver.init(fixed, Solution.at(start))
    return solver.result(fixed, lax.while_loop(searching, step, first))
