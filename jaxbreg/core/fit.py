"""One fit, as a differentiable function of its samples."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxbreg.core.arguments import Penalty, checked_method, checked_theta
from jaxbreg.core.implicit import follow_minimum
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import is_eager, jit
from jaxbreg.core.numerics.tracing import Opened, filled
from jaxbreg.core.problem import Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.solvers.choice import checked_solver
from jaxbreg.core.stages import Setup, finish, prepare, solve
from jaxbreg.core.tiles import Tiles, pad

_interceptor: ContextVar[Callable[..., Fit | None]] = ContextVar("fit", default=lambda *_: None)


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
    score, penalty, model, samples = checked_method(score, penalty, model, x, y)
    solver = checked_solver(solver, model, samples, penalty)
    options = {"solver": solver, "init": init, "penalty": penalty}
    if (given := _interceptor.get()(score, model, x, y, options)) is not None:
        return given
    init = None if init is None else checked_theta(model, init, samples, "init")
    method = score, penalty, model, solver
    if not is_eager((method, samples, init)):
        return fit_with_derivatives(*method, samples, init)
    found = _fit_padded(*method, pad(samples, coarse=not model.flexible), init)
    return jax.device_put(without_padding(found, samples)) if found.held_out else found


@contextlib.contextmanager
def intercepting(interceptor: Callable[..., Fit | None]) -> Iterator[None]:
    """Offer each call of `fit` to a batch first, which may answer it or return None."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def without_padding(fit: Fit, samples: Sequence[Sample]) -> Fit:
    """The fit, with its held-out rows cut to the samples' own lengths."""
    masks = zip(fit.held_out, samples, strict=False)
    cut = (np.asarray(mask)[..., : sample.points.shape[-2]] for mask, sample in masks)
    return dataclasses.replace(fit, held_out=tuple(cut))


def fit_values(
    score: Score,
    penalty: Any,
    model: Model,
    solver: Solver,
    samples: Sequence[Sample],
    init: Theta,
    padded: bool,
) -> Fit:
    """`fit` on checked arguments, without derivatives."""
    first, bulks = prepare(model, solver, samples, padded)
    finite = first.samples.is_finite()

    def attempt(model: Model) -> tuple[Fit, Array]:
        setup: Setup = first._replace(model=model)
        problem = Problem(score, penalty, *setup)
        solution = solve(solver, problem, setup.first_solution(init, finite))
        return finish(setup, score.sees_scale, solution)

    if not model.retries:
        return attempt(first.model)[0]

    # A loop, so that the solver compiles once.
    def again(state: tuple[Fit, Array, Array]) -> tuple[Fit, Array, Array]:
        second = state[2]
        model = lax.cond(second, lambda: first.for_retry(bulks).model, lambda: first.model)
        found, retry = attempt(model)
        return found, retry & ~second, jnp.asarray(True)

    unsolved = first.first_solution(None, finite)
    like = jax.eval_shape(lambda: finish(first, True, unsolved)[0])
    state = jax.tree.map(jnp.zeros_like, like), jnp.asarray(True), jnp.asarray(False)
    return lax.while_loop(lambda state: state[1], again, state)[0]


_fit_padded = jit(partial(fit_values, padded=True), serial=True)


@jit
def fit_with_derivatives(
    score: Score, penalty: Any, model: Model, solver: Solver, samples: Sequence[Sample], init: Theta
) -> Fit:
    """`fit` on checked arguments."""
    opened = Opened((score, penalty, model, solver, samples, init))
    found = lax.stop_gradient(opened).apply(partial(fit_values, padded=False))
    found = filled(lax.stop_gradient(found), opened.traces)

    def report(score: Score, penalty: Any, model: Model, samples: Any, found: Fit) -> Fit:
        model, frame, theta = found.model.with_arrays_of(model), found.frame, found.standard_theta
        tiles = Tiles.of([Rows.of(sample) for sample in samples])
        if not found.held_out:
            theta = follow_minimum(Problem(score, penalty, model, frame, tiles), theta)
        return Fit.of(model, frame, tiles, theta, found.status, found.steps, found.held_out)

    return Fit.derived(report, found.status, score, penalty, model, samples, found)
