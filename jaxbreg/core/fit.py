"""One fit, as a differentiable function of its samples, and the objective that it minimises."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array, lax

from jaxbreg.core.arguments import (
    Penalty,
    SolverLike,
    checked_method,
    checked_penalty,
    checked_solver,
    checked_theta,
    require_match,
    theta_template,
)
from jaxbreg.core.implicit import follow_minimum
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import IN_BATCH, is_eager, jit
from jaxbreg.core.numerics.tracing import Opened, filled
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample, SampleLike
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.stages import Roughness, Turn, in_turns, take_turn
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.tiles import Tiles, pad

# With fewer rows times parameters, a single fit gains too little to repay compiling a rough search.
ROUGH_WORK = 2**17


def fit(
    score: Score,
    model: Model,
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    solver: SolverLike = None,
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
    init = None if init is None else checked_theta(model, init, samples, "init")
    method = score, penalty, model, solver
    if not is_eager((method, samples, init)):
        return fit_with_derivatives(*method, samples, init).named_after(x)
    padded, exact = pad(samples, coarse=not model.flexible), _is_small(model, samples)
    fitted = _fit_once(*method, padded, init, exact).named_after(x)
    return jax.device_put(without_padding(fitted, samples)) if fitted.held_out else fitted


def without_padding(fit: Fit, samples: Sequence[Sample]) -> Fit:
    """The fit, with its held-out rows cut to the samples' own lengths."""
    masks = zip(fit.held_out, samples, strict=False)
    cut = (np.asarray(mask)[..., : sample.points.shape[-2]] for mask, sample in masks)
    return dataclasses.replace(fit, held_out=tuple(cut))


def fit_values(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    samples: Sequence[Sample],
    init: Theta,
    exact: bool = False,
) -> Fit:
    """`fit` on checked arguments, without derivatives. If `exact`, it compiles no rough search."""
    count = model.parameter_count(theta_template(model, samples))
    tiles = Tiles.of_samples(samples, True, count)
    held_out = solver.held_out_rows(samples)
    exact = exact or (_is_small(model, samples) and not IN_BATCH.value)
    roughness = None if exact else Roughness.of(model, solver, samples)
    attempt = partial(take_turn, score, penalty, model, solver, tiles, init, held_out, roughness)
    return in_turns(model, Turn.ROUGH if roughness else Turn.EXACT, attempt)


_fit_once = jit(fit_values, static_argnums=6, serial=True)


def _is_small(model: Model, samples: Sequence[Sample]) -> bool:
    rows = max(len(sample.points) for sample in samples)
    return rows * model.parameter_count(theta_template(model, samples)) < ROUGH_WORK


@jit
def fit_with_derivatives(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    samples: Sequence[Sample],
    init: Theta,
) -> Fit:
    """`fit` on checked arguments. The search has no derivatives, and they are added afterwards."""
    opened = Opened((score, penalty, model, solver, samples, init))
    fitted = lax.stop_gradient(opened).apply(fit_values)
    fitted = filled(lax.stop_gradient(fitted), opened.traces)

    def differentiable(
        score: Score,
        penalty: PenaltyFunction | None,
        model: Model,
        samples: Sequence[Sample],
        fitted: Fit,
    ) -> Fit:
        # The caller's model still has the derivatives of its arrays, which the fit's has lost.
        model = model.with_tuning(fitted.model.tuning)
        frame, theta, tiles = fitted.frame, fitted.standard_theta, Tiles.of_samples(samples)
        if not fitted.held_out:
            theta = follow_minimum(Problem(score, penalty, model, frame, tiles), theta)
        return Fit.of(model, frame, tiles, theta, fitted.status, fitted.steps, fitted.held_out)

    return Fit.derived(differentiable, fitted.status, score, penalty, model, samples, fitted)


def objective(score: Score, model: Model, *, penalty: Penalty = None) -> Callable[..., Array]:
    """The pure, jitted function `loss(theta, x, y)` whose local minimum `fit` finds.

    `x` and `y` are arrays of shape (n,) or (n, d), or `Sample`s; a density takes no `y`.
    `penalty` is a function of θ, or a number λ for the ridge (λ/2)‖θ‖², added to the score.

    >>> loss = jb.objective(jb.DensityPower(1), jb.GaussianDifference())
    >>> theta = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> print(f"{loss(theta, [0.0], [1.0]):.4f}")
    -0.5031
    """
    require_match(score, model)
    checked_penalty(penalty)

    def loss(theta: Theta, x: SampleLike, y: SampleLike | None = None) -> Array:
        *method, bound, samples = checked_method(score, penalty, model, x, y)
        return _loss(*method, bound, checked_theta(bound, theta, samples), samples)

    return loss


@partial(jit, serial=True)
def _loss(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    theta: Theta,
    samples: Sequence[Sample],
) -> Array:
    tiles = Tiles.of_samples(samples)
    if model.tuning.has_nodes:  # nothing checks them here, so they are a retry's finer ones
        model = model.with_tuning(model.tuning.second(tiles, bulks_of(tiles)))
    return Problem(score, penalty, model, None, tiles).loss(theta)
