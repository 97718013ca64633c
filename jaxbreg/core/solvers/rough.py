"""Searching roughly, and checking exactly: any solver, run at each `Effort` in turn."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.problem import Effort, Problem
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.status import Status

STEP_SHARE = 5  # a rough effort may take one in so many of the solver's steps


def solve_by_efforts(solver: Solver, problem: Problem, first: Solution, rough: Array) -> Solution:
    """A search at each effort in turn until one ends it, or if not `rough`, at the last alone.

    They are turns of one loop, so that the solver compiles once.
    """
    efforts, exact = jnp.asarray(problem.efforts, jnp.int32), len(problem.efforts) - 1
    most = jnp.where(rough, solver.max_steps // STEP_SHARE, solver.max_steps)

    def turn(carry: tuple[Solution, PyTree, Array]) -> tuple[Solution, PyTree, Array]:
        entry, state, index = carry
        effort = efforts[index]
        at_effort = problem._replace(effort=effort)
        state = lax.while_loop(
            lambda state: state.solution.unfinished & (state.solution.steps < most),
            partial(solver.step, at_effort),
            solver.resume(at_effort, entry._replace(steps=0 * entry.steps), state),
        )
        theta, status, steps = solver.result(at_effort, state)
        converged = status == Status.CONVERGED.value
        # A few rows may have no minimum where all the rows have one, so their failure is dropped.
        dropped = ~converged & (effort == Effort.THINNED)
        final = (effort == Effort.EXACT) | (converged & (effort == Effort.CHECK))
        solution = Solution(
            select(dropped, entry.theta, theta),
            jnp.where(final, status, entry.status),
            entry.steps + steps,
        )
        return solution, state, jnp.where(converged | dropped | final, index + 1, exact)

    carry = first, solver.init(problem, first), jnp.where(rough, 0, exact).astype(jnp.int32)
    return lax.while_loop(lambda at: at[0].unfinished & (at[2] <= exact), turn, carry)[0]
