"""Searching roughly, and checking exactly: any solver, run at each `Effort` in turn."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.lanes import in_any
from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.problem import Effort, Problem
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.solvers.stopping import SHORT_STEP, QuadraticModel
from jaxbreg.core.status import Status

STEP_SHARE = 5  # a rough search may take one in so many of the solver's steps at each effort
# The largest condition numbers at which a float32 Hessian may steer, and vouch for a minimum.
PASSING_CONDITION, FINAL_CONDITION = 1e5, 1e4

_Carry = tuple[Array, Solution, PyTree]


def solve_by_efforts(solver: Solver, problem: Problem, first: Solution, rough: Array) -> Solution:
    """A rough search, which counts only if it ends CONVERGED, or if not `rough`, an exact one.

    Each effort goes on from where the last one converged or could no longer be trusted. They are
    turns of one loop, so that the solver compiles once.
    """
    efforts = jnp.asarray(problem.efforts, jnp.int32)
    # Exact steps may finish a search that has kept to their path, which thinned rows do not.
    goes_on = ~rough | (problem.thinned is None) | (Effort.CHECK not in problem.efforts)
    end = jnp.where(goes_on, len(efforts), len(efforts) - 1)
    most = jnp.where(rough, solver.max_steps // STEP_SHARE, solver.max_steps)

    def turn(carry: _Carry) -> _Carry:
        index, entry, earlier = carry
        effort = efforts[index]
        at_effort, on_few_rows = problem._replace(effort=effort), effort == Effort.THINNED
        limit = jnp.where(on_few_rows & problem.warm, -1, most)

        def searching(state: PyTree) -> Array:
            lacks_hessian = (state.solution.steps < 0) & (effort != Effort.CHECK)
            trusted = lacks_hessian | _can_steer(effort, state.quadratic)
            return state.solution.unfinished & (state.solution.steps < limit) & trusted

        state = solver.resume(at_effort, entry, earlier)
        state = lax.while_loop(searching, partial(solver.step, at_effort), state)
        theta, status, steps = solver.result(at_effort, state)
        converged = (status == Status.CONVERGED.value) & _can_steer(effort, state.quadratic)
        is_final = (effort == Effort.EXACT) | ((effort == Effort.CHECK) & converged)
        status = jnp.where(is_final, status, Status.OUT_OF_STEPS.value)
        found = Solution(theta, status, entry.steps + jnp.maximum(steps, 0))
        # A few rows may have no minimum where all the rows have one, so their failure is dropped.
        kept = entry.unfinished & (converged | ~on_few_rows)
        return index + 1, select(kept, found, entry), state

    # Under `vmap` the replicates share the index, so that each step reads the rows at one effort.
    def unfinished(carry: _Carry) -> Array:
        return (carry[0] < end) & in_any(carry[1].unfinished)

    carry = jnp.where(rough, 0, len(efforts) - 1), first, solver.init(problem, first)
    return lax.while_loop(unfinished, turn, carry)[1]


def _can_steer(effort: Array, quadratic: QuadraticModel) -> Array:
    """Whether this effort's next step can be trusted."""
    sizes, is_check = jnp.abs(quadratic.curvatures), effort == Effort.CHECK
    limit = jnp.where(is_check, FINAL_CONDITION, PASSING_CONDITION).astype(sizes.dtype)
    resolved = (effort == Effort.EXACT) | (sizes.min() * limit > sizes.max())
    # Where the loss is concave, the luck of a few rows could choose between two minima.
    resolved &= (effort != Effort.THINNED) | (quadratic.curvatures.min() > 0)
    is_near = (jnp.abs(quadratic.slopes) <= SHORT_STEP * quadratic.curvatures).all()
    return resolved & (is_near | ~is_check)
