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
    last = jnp.where(rough, exact - (Effort.CHECK in problem.efforts), exact)
    most = jnp.where(rough, solver.max_steps // STEP_SHARE, solver.max_steps)

    def turn(index: Array, carry: tuple[Solution, PyTree]) -> tuple[Solution, PyTree]:
        (entry, state), at_effort = carry, problem._replace(effort=efforts[index])
        on_few_rows = efforts[index] == Effort.THINNED
        limit = jnp.where(on_few_rows & problem.warm, -1, most)
        state = lax.while_loop(
            lambda state: state.solution.unfinished & (state.solution.steps < limit),
            partial(solver.step, at_effort),
            solver.resume(at_effort, entry._replace(steps=0 * entry.steps), state),
        )
        theta, status, steps = solver.result(at_effort, state)
        converged = status == Status.CONVERGED.value
        # A few rows may have no minimum where all the rows have one, so their failure is dropped.
        dropped = on_few_rows & ~converged
        status = first_of(
            (index == last, status),
            (converged | dropped, Status.OUT_OF_STEPS),
            otherwise=Status.DIVERGED,
        )
        theta, steps = select(dropped, entry.theta, theta), entry.steps + jnp.maximum(steps, 0)
        return select(entry.unfinished, Solution(theta, status, steps), entry), state

    # Under `vmap` the replicates share the index, so that each step reads the rows at one effort.
    carry = first, solver.init(problem, first)
    return lax.fori_loop(jnp.where(rough, 0, exact), last + 1, turn, carry)[0]
