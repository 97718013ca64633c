"""The choice of a kernel sum's width and ridge by cross-validation.

The widths are visited from wide to narrow. At each, one Gram matrix gives a Newton step from the
best fit so far for every ridge, and that step's score on held-out rows. A ridge that promises to
beat the best fit is solved in full, and is scored again at its own minimum. So the held-out values
are exact under least squares, and otherwise are one Newton step from the minimum.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.kernels.problem import FOLDS, KernelProblem, Step
from jaxbreg.core.models.kernel import KernelsOfDistances
from jaxbreg.core.numerics.pytree import floats_as, select
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton, NewtonState
from jaxbreg.core.solvers.stopping import QuadraticModel
from jaxbreg.core.status import Status, first_of, succeeded

# In typical distances between rows. In several columns a fit changes fastest with the middle ones.
WIDTHS = np.array([2, 1, 0.5, 0.32, 0.2, 0.125, 0.06, 0.03])
RIDGES = np.geomspace(1, 1e-7, 8)  # times the score's curvature
#: The best of many noisy scores is too good. So a fit is ranked by its gain less DISCOUNT standard
#: errors, and counts as a difference only if it gains SIGNIFICANT of them.
DISCOUNT, SIGNIFICANT = 0.5, 2.0
HOPELESS = 0.5  # once a width's best is under this share of the best fit, no narrower is tried


class Choice(NamedTuple):
    """A kernel sum that minimises the score under one ridge."""

    model: KernelsOfDistances
    solution: Solution
    place: Array  # the ridge's, in RIDGES
    gain: Array  # over no difference, on held-out rows
    rank: Array  # positive if the fit is significantly better than no difference
    step: Step  # from this fit, for this ridge alone

    @property
    def theta(self) -> Array:
        return self.solution.theta


class _State(NamedTuple):
    best: Choice
    around: Choice  # the fit at which the score is expanded
    level: Array  # the width's place in WIDTHS
    pending: Array  # whether `around` has yet to be scored
    tried: Array  # a mask of the ridges that were solved at this width


def search(problem: KernelProblem) -> Choice:
    """The best fit. If none is significant, it is a strongly shrunk one."""
    dtype = problem.between.dtype
    rough = floats_as(jnp.float32, problem)  # enough to choose by, and twice as fast
    zero, tried = jnp.zeros((), jnp.int32), jnp.zeros(len(RIDGES), bool)
    model, finite = _model(rough, zero), problem.samples.is_finite()
    status = first_of((finite, Status.DIVERGED), otherwise=Status.NON_FINITE)
    unsolved = Solution.at(jnp.zeros_like(model.shift))._replace(status=status)
    lead, size = (FOLDS + 1,) * problem.folded, len(model.shift)
    blank = Step(*(jnp.zeros((*lead, rows, size), jnp.float32) for rows in (size, 1, 1)))
    null = Choice(model, unsolved, zero - 1, jnp.float32(0), jnp.float32(-jnp.inf), blank)
    first = _State(null, null, jnp.where(finite, zero, len(WIDTHS)), jnp.array(False), tried)
    last = lax.while_loop(lambda state: state.level < len(WIDTHS), partial(_visit, rough), first)
    if dtype == jnp.float32:
        return last.best
    best = floats_as(dtype, last.best)
    polished = _solve(problem, best, best.theta)
    usable = succeeded(best.solution.status) & succeeded(polished.status)
    return best._replace(solution=select(usable, polished, best.solution))


def ridge_of(problem: KernelProblem, place: Any) -> Array:
    return problem.score.curvature * jnp.asarray(RIDGES, problem.between.dtype)[place]


def held_out(problem: KernelProblem, choice: Choice) -> Array:
    """Each row's index (2, n) in the fit without it, or without its fold."""
    theta, thetas = choice.theta[None], choice.step.thetas
    # The step was taken in float32, and only its changes from fold to fold are kept.
    thetas = thetas - thetas[-1:] + theta[None] if problem.folded else theta
    return problem.held_out(choice.model, choice.theta, choice.step._replace(thetas=thetas))


def _visit(problem: KernelProblem, state: _State) -> _State:
    """Score each ridge at this width. Then solve for the most promising, or go narrower."""
    best, around, level, pending, tried = state
    model, places = _model(problem, level), jnp.arange(len(RIDGES), dtype=jnp.int32)
    step, gain, error = problem.cross_validated(
        model, ridge_of(problem, places), around.model, around.theta
    )
    significant = gain > SIGNIFICANT * error + 1e-6 * problem.score.curvature  # and the rounding
    # This is about what one more parameter costs. Near ties then go to the smoother fit.
    slight = jnp.where(significant, error**2 / (4 * gain), 0)
    # If no fit is significant, the first that is solved under the strongest ridge stands.
    otherwise = jnp.where(places == 0, -1, -jnp.inf)
    ranks = jnp.where(
        significant & (gain < jnp.inf), gain - DISCOUNT * error - places * slight, otherwise
    )

    own = (lax.dynamic_slice_in_dim(part, around.place, 1, -2) for part in step[1:])
    scored = around._replace(
        gain=gain[around.place], rank=ranks[around.place], step=Step(step.axes, *own)
    )
    better = pending & (scored.rank > best.rank)
    best = lax.cond(better, lambda: scored, lambda: best)
    # Under a weak ridge a score that is not tame may run away, so those come in turn.
    barred = tried | (~problem.score.tame & (places > best.place + 1))
    promises = jnp.where(barred, -jnp.inf, ranks - slight)
    chosen = promises.argmax().astype(places.dtype)

    def solve() -> _State:
        axes, inverses, thetas = problem.whole(step)
        # In these steps the Hessian is nearly the identity, which float32 needs.
        basis = axes * jnp.sqrt(inverses[chosen] * problem.score.curvature)[None]
        found = best._replace(model=dataclasses.replace(model, basis=basis), place=chosen)
        found = found._replace(solution=_solve(problem, found, thetas[chosen]))
        solved = _State(best, found, level, jnp.array(True), tried | (places == chosen))
        return lax.cond(succeeded(found.solution.status), lambda: solved, lambda: retreat(chosen))

    def retreat(place: Array) -> _State:
        """Go back to the best fit, as this ridge and the weaker ones are too weak."""
        return _State(best, best, level, jnp.array(False), tried | (places >= place))

    def narrow() -> _State:
        rank, reset = best.rank, (jnp.array(False), jnp.zeros_like(tried))
        if problem.is_difference:  # its score is in units of its kernels' volume
            volume = (width_of(problem, level + 1) / model.width) ** problem.columns
            rank = jnp.where(rank > 0, jnp.maximum(rank * volume, 1e-30), rank)
            return _State(best._replace(rank=rank), best, level + 1, *reset)
        hopeless = (rank > 0) & (ranks.max() < HOPELESS * rank) & ~tried.any()
        return _State(best, best, jnp.where(hopeless, len(WIDTHS), level + 1), *reset)

    action = jnp.where(pending & ~better, 0, jnp.where(promises[chosen] > best.rank, 1, 2))
    return lax.switch(action, [lambda: retreat(around.place), solve, narrow])


def width_of(problem: KernelProblem, level: Any) -> Array:
    typical = jnp.sqrt(jnp.maximum(2 * problem.columns - 1, 1))  # between standard normal rows
    return typical * jnp.asarray(WIDTHS, typical.dtype)[level]


def _model(problem: KernelProblem, level: Array) -> KernelsOfDistances:
    return problem.model(width_of(problem, level))


def _solve(problem: KernelProblem, choice: Choice, start: Array) -> Solution:
    """The minimum near `start`. The search ends early where the score curves downwards."""
    # Least squares needs one step, and more only where float32 cannot resolve the ridge.
    most = jnp.where(problem.score.tame & problem.score.linear, 4, 25)
    solver = Newton(tolerance=1e-4 if start.dtype == jnp.float64 else 3e-3, radius=1)
    fixed = problem.with_ridge(choice.model, ridge_of(problem, choice.place))

    def searching(state: NewtonState) -> Array:
        return (
            state.solution.unfinished
            & (state.solution.steps < most)
            & (state.quadratic.curvatures.min() >= 0)
        )

    def step(state: NewtonState) -> NewtonState:
        # The Gram matrix is summed before the change of basis, so `Newton.step` may not round it.
        there = QuadraticModel.of(fixed.expand(state.trial), by_cholesky=True)
        return solver.update(fixed, state, there)

    first = solver.init(fixed, Solution.at(start))
    return solver.result(fixed, lax.while_loop(searching, step, first))
