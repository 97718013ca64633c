"""The core's cross-validated kernel sum, for the rows of a pool."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.kernels.kernel_fit import laid_out
from jaxbreg.core.kernels.problem import FOLDS, KernelProblem
from jaxbreg.core.kernels.search import SIGNIFICANT, WIDTHS, held_out, ridge_of, search, width_of
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import pad
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.padded import in_float64, padded

CENTRES = 100


class Chosen(NamedTuple):
    """The best kernel sum for some rows of a pool."""

    scaling: Scaling
    centres: np.ndarray
    theta: dict[str, np.ndarray]
    tuning: tuple[float, float]
    found: bool  # whether it is significantly better than no difference
    narrowest: bool  # whether its width was the narrowest tried
    rows: np.ndarray
    part: Pool  # those rows, weighted as the fit saw them
    held_out: np.ndarray  # their indices


def choose_kernels(pool: Pool, rng: np.random.Generator, score: Score, linear: bool) -> Chosen:
    rows, part = pool.thinned(rng)
    scaling = Scaling.of(part.points, part.mixture)
    if not scaling.kept:  # the search needs a column, even a constant one
        scaling = Scaling(scaling.centre, np.eye(len(scaling.centre))[0])
    z = scaling(part.points)
    # Few rows are drawn with replacement, so that there is one shape to compile.
    centres = z[rng.choice(len(rows), CENTRES, len(rows) < CENTRES, part.mixture)]
    sides = part.p > 0, part.q > 0
    samples = pad(
        [
            Sample(z[side], own.weights, own.size * own.are_counts or None)
            for side, own in zip(sides, part.samples, strict=True)
        ]
    )
    folds = None if part.groups is None else _folds(part, rng, len(samples[0].points))
    with in_float64():
        # In two programs, so that another number of columns compiles only the small one.
        problem = _problem(score, samples, centres, folds, linear)
        result = jax.device_get(_search(problem))
    if result.status > Status.RIDGE:
        raise ValueError(f"No kernel fit converged: {Status.DIVERGED.message}.")
    indices, terms = (
        np.concatenate([own[: side.sum()] for own, side in zip(by_row, sides, strict=True)])
        for by_row in (result.held_out, result.terms)
    )
    found = bool(result.significant)
    if part.groups is not None:  # the search's standard errors take the rows to be independent
        found &= bool(result.gain > SIGNIFICANT * part.difference(terms, -terms)[1])
    theta = {"offset": result.offset, "weights": result.weights}
    tuning = float(result.width), float(result.ridge)
    return Chosen(
        scaling, centres, theta, tuning, found, bool(result.narrowest), rows, part, indices
    )


def _folds(pool: Pool, rng: np.random.Generator, length: int) -> np.ndarray:
    """Each row's fold, padded to shape (2, length)."""
    labels = pool.folds(FOLDS, rng)
    own = labels[pool.p > 0], labels[pool.q > 0]
    if any(np.ptp(folds) == 0 for folds in own):
        raise ValueError("Cross-validation holds out whole groups, so each sample needs several.")
    return np.stack([padded(folds, length) for folds in own])


@partial(jit, static_argnums=4, serial=True)
def _problem(score: Score, samples: Any, centres: Array, folds: Any, linear: bool) -> KernelProblem:
    spread = jnp.ones_like(centres[0])
    return KernelProblem.of(score, *laid_out(samples), centres, spread, linear, folds)


class _Result(NamedTuple):
    width: Any
    ridge: Any
    offset: Any
    weights: Any
    status: Any
    significant: Any
    narrowest: Any
    gain: Any
    held_out: Any
    terms: Any  # each row's held-out score


@partial(jit, serial=True)
def _search(problem: KernelProblem) -> _Result:
    best = search(problem)
    theta, indices = best.model.natural(best.theta), held_out(problem, best)
    return _Result(
        best.model.width,
        ridge_of(problem, best.place),
        theta["offset"],
        theta["weights"],
        best.solution.status,
        best.rank > 0,
        best.model.width < 1.01 * width_of(problem, len(WIDTHS) - 1),
        best.gain,
        indices,
        problem.row_scores(indices) if problem.folded else indices,
    )
