"""One fit, as a differentiable function of its samples."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbreg.core.compiling import jit
from jaxbreg.core.convergence import Solution
from jaxbreg.core.frame import bulks_of
from jaxbreg.core.implicit import follow_minimum, without_derivative
from jaxbreg.core.minibatch import Minibatch
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.objective import (
    Penalty,
    as_function,
    bind,
    checked_score,
    checked_theta,
    theta_template,
)
from jaxbreg.core.problem import Problem, Setting, select
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton, Optax, Solver

MAX_PARAMETERS = 5000


def fit(
    score: Score,
    model: Model,
    x: Any,
    y: Any = None,
    *,
    solver: Solver | optax.GradientTransformation | None = None,
    init: Theta = None,
    penalty: Penalty = None,
) -> Fit:
    """Minimise `objective(score, model)` locally, from a start that outliers do not move.

    Works under `jit`, `vmap` and `grad`. A numerical failure is a status, not an exception.

    Args:
        x: draws from p, as an array of shape (n,) or (n, d), or a `Sample`.
        y: draws from q, of shape (m,) or (m, d). A density model takes none.
        solver: `Newton()`, `BFGS()`, `Minibatch()` or an optax optimiser. The default is Newton,
            but a `RatioModel` of over 50 parameters with no penalty is trained by `Minibatch`.
        init: a θ to start from, in natural units.
        penalty: as for `objective`.

    >>> fit = jb.fit(jb.DensityPower(1), jb.GaussianDifference(), x, y)
    >>> print(f"{fit.l1:.1f}")
    0.8
    """
    score = checked_score(score, model)
    model, samples = bind(model, x, y)
    solver = checked_solver(solver, model, samples, penalty)
    init = None if init is None else checked_theta(model, init, samples, "init")
    return fit_checked(score, model, as_function(penalty), solver, samples, init)


def checked_solver(given: Any, model: Model, samples: Sequence[Sample], penalty: Any) -> Solver:
    """The solver to use. The checks of size catch replicates or rows taken for columns."""
    hint = "Rows are observations; for many replicates use fit_batch."
    for name, sample in zip("xy", samples, strict=False):
        *_, n, d = sample.points.shape
        if n <= d:
            raise ValueError(f"{name} has {n} rows of {d} columns and needs {d + 1} rows. {hint}")
    count = model.freedom(theta_template(model, samples))
    if count > MAX_PARAMETERS and not model.flexible:
        raise ValueError(
            f"{model} has {count} parameters on {d} columns; the limit is {MAX_PARAMETERS}. {hint}"
        )
    overfits, solver = model.flexible and penalty is None, given
    if given is None:
        solver = Minibatch() if overfits else Newton(1000) if model.flexible else Newton()
    elif isinstance(given, optax.GradientTransformation):
        solver = Minibatch(given) if overfits else Optax(given)
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be jb.Newton(), jb.BFGS() or an optax optimiser: {given!r}")
    solver.check(model, count)
    return solver


@jit
def fit_checked(
    score: Score, model: Model, penalty: Any, solver: Solver, samples: Sequence[Sample], init: Theta
) -> Fit:
    rows = [Rows.of(sample) for sample in samples]
    held_out = solver.held_out_rows(samples)
    setting = Setting.of(model, rows, bulks_of(rows))._replace(held_out=held_out)
    frozen = Problem.of(*lax.stop_gradient((score, penalty, rows, setting)))

    def solve(setting: Setting, theta: Theta, due: Array) -> Solution:
        return solver.solve(frozen._replace(setting=setting), theta)

    solution, pinned = lax.stop_gradient(
        solve_or_pin(solve, frozen.score, frozen.setting, lax.stop_gradient(init), True)
    )
    problem = Problem.of(score, penalty, rows, setting._replace(pinned=pinned))
    theta, status, steps = solution.given_input(rows[0].is_finite() & rows[-1].is_finite())
    theta = (
        without_derivative(theta, (score, penalty, rows))
        if held_out
        else follow_minimum(problem, theta)
    )
    return Fit.of(setting.model, setting.frame, theta, status, steps, rows, pinned, held_out)


def solve_or_pin(
    solve: Callable[[Setting, Theta, Array], Solution],
    score: Score,
    setting: Setting,
    init: Theta,
    due: Array | bool,
    each: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
) -> tuple[Solution, Array]:
    """Solve where `due`, and again with the placement pinned where that chased noise.

    Also returns where it did. For a batch, `each` maps a function over the replicates.
    """

    def attempt(carry: tuple[Solution, Array, Array]) -> tuple[Solution, Array, Array]:
        earlier, pinned, due = carry
        now = setting._replace(pinned=pinned)
        solution = each(select)(due, solve(now, each(Setting.first_theta)(now, init), due), earlier)
        again = each(Setting.chased_noise)(now, solution.theta, solution.status) & score.sees_scale
        return solution, pinned | again, again

    # A loop, so that the solver compiles once.
    carry = each(Solution.at)(setting.start), setting.pinned, jnp.asarray(due)
    return lax.while_loop(lambda carry: carry[2].any(), attempt, carry)[:2]
