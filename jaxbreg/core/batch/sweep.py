"""Fits over a range of α and of penalties, and the choice among them by cross-validation."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxbreg.core.batch.driver import map_replicates
from jaxbreg.core.compiling import jit
from jaxbreg.core.fit import checked_solver, fit_checked
from jaxbreg.core.models.base import Model, Target
from jaxbreg.core.objective import Integrals, as_function, bind, checked_score
from jaxbreg.core.resampling import rest, split
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Brier, DensityPower, Score
from jaxbreg.core.solvers import Solver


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
        if not isinstance(usable, jax.core.Tracer) and not usable.any(-1).all():
            raise ValueError(
                "No setting is best: each failed on all the rows or on a fold. "
                "See fits.status, and try other values or another model."
            )
        return jnp.where(usable, self.held_out, jnp.inf).argmin(-1)


def sweep(
    score: Score,
    model: Model,
    x: Any,
    y: Any = None,
    *,
    alpha: Any = None,
    penalty: Any = None,
    folds: int = 5,
    solver: Solver | optax.GradientTransformation | None = None,
) -> Sweep:
    """Fit every pair of an α and a ridge in one compiled program, and choose among them.

    Scores of different α cannot be compared, so one bounded score judges all the held-out rows:
    `Brier()` for a log-ratio model, and `DensityPower(1)` for any other.

    Args:
        alpha: values to put in place of the score's own, for a ratio or a density.
        penalty: ridges. The other arguments are as for `fit`.

    >>> spoilt = np.where(np.arange(1000) < 100, 9.0, x)
    >>> found = jb.sweep(jb.DensityPower(), jb.Gaussian(), spoilt, alpha=[0.01, 0.5])
    >>> print(found.alpha[found.best])
    0.5
    """
    if alpha is None and penalty is None:
        raise ValueError("Give the values to try: alpha, penalty or both.")
    if not isinstance(folds, int) or folds < 2:
        raise ValueError(f"folds must be a whole number, 2 or more, not {folds!r}.")
    score = checked_score(score, model)
    if alpha is not None and (model.signed or not hasattr(score, "alpha")):
        raise ValueError(f"{score} on {model} has no alpha that can vary within one program.")
    model, samples = bind(model, x, y)
    given = {name: v for name, v in (("alpha", alpha), ("penalty", penalty)) if v is not None}
    axes = {name: jnp.asarray(v, samples[0].points.dtype).ravel() for name, v in given.items()}
    for name, axis in axes.items():
        if not isinstance(axis, jax.core.Tracer):
            for value in np.asarray(axis).tolist() or [np.nan]:
                (DensityPower if name == "alpha" else as_function)(value)
    grid = dict(zip(axes, map(jnp.ravel, jnp.meshgrid(*axes.values(), indexing="ij")), strict=True))
    solver = checked_solver(solver, model, samples, penalty)
    fits, held_out = _sweep(score, model, solver, samples, grid, folds)
    return Sweep(grid.get("alpha"), grid.get("penalty"), fits, held_out)


@partial(jit, static_argnums=5)
def _sweep(
    score: Any, model: Model, solver: Solver, samples: Sequence[Sample], grid: Any, folds: int
) -> tuple[Fit, Array]:
    rows = [Rows.of(sample) for sample in samples]
    keys = jax.random.split(jax.random.key(0), len(rows))
    judge = Brier() if model.target is Target.RATIO and not model.signed else DensityPower(1)

    def one(setting: dict[str, Array], fold: Array) -> tuple[Fit, Array]:
        inside = [
            split(sample, key, fold / folds, jnp.minimum(fold + 1, folds) / folds)
            for sample, key in zip(samples, keys, strict=True)
        ]
        own = score.with_alpha(setting["alpha"]) if "alpha" in setting else score
        training = [Sample(*r.only(rest(mask))) for r, mask in zip(rows, inside, strict=True)]
        fit = fit_checked(own, model, as_function(setting.get("penalty")), solver, training, None)
        tested = [r.only(mask) for r, mask in zip(rows, inside, strict=True)]
        data, base = Integrals.of(judge, fit.model, tested, fit.frame)
        return fit, judge.combine(data(fit.standard_theta), base(fit.standard_theta))

    # No row is in the last fold, so that its fit is to all of them.
    count = len(jax.tree.leaves(grid)[0])
    settings = jax.tree.map(lambda values: jnp.repeat(values, folds + 1), grid)
    found = map_replicates(
        one, settings, jnp.tile(jnp.arange(folds + 1, dtype=rows[0].points.dtype), count)
    )
    fits, scores = jax.tree.map(lambda part: part.reshape(count, folds + 1, *part.shape[1:]), found)
    return fits[:, -1], jnp.where(fits.converged.all(1), scores[:, :-1].mean(1), jnp.inf)
