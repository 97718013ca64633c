"""Searching roughly, and checking exactly: any solver, run at each `Effort` in turn."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.problem import Effort, Problem
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.status import Status, first_of

STEP_SHARE = 5  # a rough effort may take one in so many of the solver's steps


def solve_by_efforts(solver: Solver, problem: Problem, first: Solution, rough: Array) -> Solution:
    """A rough search, which counts only if it ends CONVERGED, or if not `rough`, an exact one.

    Both are turns of one loop, so that the solver compiles once.
    """
    efforts, exact = jnp.asarray(problem.efforts, jnp.int32), len(problem.efforts) - 1

    def turn(index: Array, carry: tuple[Solution, PyTree]) -> tuple[Solution, PyTree]:
        (entry, state), effort = carry, efforts[index]
        at_effort = problem._replace(effort=effort)
        most = jnp.where(rough, solver.max_steps // STEP_SHARE, solver.max_steps)
        state = lax.while_loop(
            lambda state: state.solution.unfinished & (state.solution.steps < most),
            partial(solver.step, at_effort),
            solver.resume(at_effort, entry._replace(steps=0 * entry.steps), state),
        )
        theta, status, steps = solver.result(at_effort, state)
        converged = status == Status.CONVERGED.value
        status = first_of(
            (effort >= Effort.CHECK, status),
            (converged | (effort == Effort.THINNED), Status.OUT_OF_STEPS),
            otherwise=Status.DIVERGED,
        )
        # A few rows may have no minimum where all the rows have one, so their failure is dropped.
        theta = select(converged | (effort > Effort.THINNED), theta, entry.theta)
        return select(entry.unfinished, Solution(theta, status, entry.steps + steps), entry), state

    last = jnp.where(rough, exact - (Effort.CHECK in problem.efforts), exact)
    carry = first, solver.init(problem, first)
    return lax.fori_loop(jnp.where(rough, 0, exact), last + 1, turn, carry)[0]
