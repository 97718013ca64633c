"""Fits over a range of α and of penalties, and the choice among them by cross-validation."""

import numbers
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxbreg.batch.map_batch import Strategy
from jaxbreg.batch.refit import Refits, cold_start, with_weights
from jaxbreg.core.arguments import (
    SolverLike,
    checked_method,
    checked_penalty,
    checked_solver,
    point_like,
)
from jaxbreg.core.fit import without_padding
from jaxbreg.core.models.base import Model
from jaxbreg.core.numerics.compiling import expecting_nans, is_eager, is_traced, jit
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample, SampleLike, random_part, rest
from jaxbreg.core.scores import Brier, DensityPower, Score
from jaxbreg.core.tiles import Tiles, pad


class Sweep(NamedTuple):
    """The fits for k settings.

    Attributes:
        alpha, penalty: each setting's values, shape (k,), or None if they were not given.
        fits: the fits to all the rows, with a leading axis of k.
        held_out: each setting's cross-validated score; infinite if any of its fits failed.
    """

    alpha: Array | None
    penalty: Array | None
    fits: Fit
    held_out: Array

    @property
    def best(self) -> Array:
        """The index of the least held-out score, so that `fits[best]` is the chosen fit."""
        usable = jnp.isfinite(self.held_out)
        if not is_traced(usable) and not usable.any(-1).all():
            raise ValueError(
                "No setting is best: each failed on all the rows or on a fold. "
                "See fits.status, and try other values or another model."
            )
        return jnp.where(usable, self.held_out, jnp.inf).argmin(-1)


@expecting_nans()
def sweep(
    score: Score,
    model: Model,
    x: SampleLike,
    y: SampleLike | None = None,
    *,
    alpha: ArrayLike | None = None,
    penalty: ArrayLike | None = None,
    folds: int = 5,
    solver: SolverLike = None,
    strategy: Strategy = "auto",
) -> Sweep:
    """Fit every pair of an α and a ridge as one batch, and choose among them.

    Scores of different α cannot be compared, so one bounded score judges all the held-out rows:
    `Brier()` for a log-ratio model, and `DensityPower(1)` for any other. A local score, which
    has no α, is its own judge.

    Args:
        alpha: values to put in place of the score's own, for a ratio or a density.
        penalty: ridges.
        strategy: as for `map_batch`. The other arguments are as for `fit`.

    >>> spoilt = np.where(np.arange(1000) < 100, 9.0, x)
    >>> swept = jb.sweep(jb.DensityPower(), jb.Gaussian(), spoilt, alpha=[0.01, 0.5])
    >>> print(swept.alpha[swept.best])
    0.5
    """
    if alpha is None and penalty is None:
        raise ValueError("Give the values to try: alpha, penalty or both.")
    if not isinstance(folds, numbers.Integral) or folds < 2:
        raise ValueError(f"folds must be a whole number, 2 or more, not {folds!r}.")
    traced_score, _, model, samples = checked_method(score, None, model, x, y)
    if alpha is not None and (model.signed or not hasattr(score, "alpha")):
        raise ValueError(f"{score} on {model} has no alpha that can vary within one program.")
    solver = checked_solver(solver, model, samples, penalty)
    eager = is_eager((score, model, samples, alpha, penalty))
    grid = _grid({"alpha": alpha, "penalty": penalty}, samples[0].points.dtype)
    rows = pad(samples, coarse=not model.flexible) if eager else samples
    count, folds = len(jax.tree.leaves(grid)[0]), int(folds)
    masks = _folds(rows, folds)

    def pose(
        job: tuple[dict[str, Array], Array],
    ) -> tuple[Score, PenaltyFunction | None, Model, list[Array]]:
        (setting, fold), varied = job, traced_score
        if alpha is not None:
            varied = score.with_alpha(setting["alpha"]).traced(point_like(samples), signed=False)
        weights = [
            Rows.of(sample).weights * rest(jnp.asarray(mask)[fold])
            for sample, mask in zip(rows, masks, strict=True)
        ]
        return varied, checked_penalty(setting.get("penalty")), model.for_score(varied), weights

    # No row is in the last fold, so that its fit is to all of them. The others begin at that fit.
    refits = Refits(pose, solver, rows, strategy)
    cold = cold_start(model, samples, count) if eager else None
    on_all_rows = grid, np.full(count, folds)
    fits = refits.starting_at(cold, on_all_rows)
    settings = {name: values.repeat(folds) for name, values in grid.items()}
    of_folds = refits.near(fits, cold, on_all_rows)((settings, np.tile(np.arange(folds), count)))
    judge: Score = Brier() if model.target.is_ratio and not model.signed else DensityPower(1)
    held_out = _held_out(
        traced_score if score.is_local else judge, fits, of_folds, rows, masks, eager
    )
    if eager:
        fits, grid = jax.device_put((without_padding(fits, samples), grid))
    return Sweep(grid.get("alpha"), grid.get("penalty"), fits.named_after(x), held_out)


def _grid(given: dict[str, ArrayLike | None], dtype: np.dtype) -> dict[str, Array]:
    """Every combination of the values that were given, after checking each."""
    xp: ModuleType = jnp if is_traced(given) else np
    axes = {name: xp.asarray(v, dtype).ravel() for name, v in given.items() if v is not None}
    for name, values in given.items():
        if values is not None and not is_traced(values):
            check = DensityPower if name == "alpha" else checked_penalty
            for value in np.ravel(values).tolist() or [np.nan]:  # an empty list fails as NaN does
                check(value)
    return dict(zip(axes, map(xp.ravel, xp.meshgrid(*axes.values(), indexing="ij")), strict=True))


@partial(jit, static_argnums=1)
def _folds(samples: Sequence[Sample], folds: int) -> list[Array]:
    """For each sample, the rows of each fold, and then none. Shape (folds + 1, n)."""
    edges = jnp.asarray(np.minimum(np.arange(folds + 2) / folds, 1), samples[0].points.dtype)
    keys = jax.random.split(jax.random.key(0), len(samples))
    return [
        jax.vmap(partial(random_part, sample, key))(edges[:-1], edges[1:])
        for sample, key in zip(samples, keys, strict=True)
    ]


@partial(jit, static_argnums=5, serial=True)
def _held_out(
    judge: Score,
    fits: Fit,
    of_folds: Fit,
    samples: Sequence[Sample],
    masks: Sequence[Array],
    padded: bool,
) -> Array:
    """Each setting's mean score on the folds. All are in one frame, and so in one unit."""
    count, folds, frame = len(fits.status), len(masks[0]) - 1, fits[0].frame
    tiles, weights = Tiles.of_samples(samples, padded), [Rows.of(s).weights for s in samples]

    def of_fold(job: tuple[Fit, Array]) -> Array:
        fit, fold = job
        theta = fit.model.transform(fit.standard_theta, fit.frame.seen_from(frame))
        tested = with_weights(
            tiles, [w * mask[fold] for w, mask in zip(weights, masks, strict=True)]
        )
        at = judge, fit.model, theta, tested
        # A failed fit is cut off from its derivatives, whose NaN would reach the other settings.
        score, model, theta, tested = select(fit.converged, at, lax.stop_gradient(at))
        return Problem(score, None, model, frame, tested).loss(theta)

    scores = lax.map(of_fold, (of_folds, np.tile(np.arange(folds), count))).reshape(count, folds)
    converged = fits.converged & of_folds.converged.reshape(count, folds).all(1)
    return jnp.where(converged, scores.mean(1), jnp.inf)
