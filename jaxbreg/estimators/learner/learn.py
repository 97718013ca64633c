"""The default model: smooth terms by their evidence, then trees and lookups by held-out rows."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.tiles import Tiles
from jaxbreg.data.pool import FITTED_ROWS, Pool
from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.learner.boosting import KEPT, TRIED_AXES, add_trees
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.lookups import add_lookups
from jaxbreg.estimators.learner.posterior import Posterior
from jaxbreg.estimators.learner.proposals import Screen
from jaxbreg.estimators.learner.rows import TiledPool, single
from jaxbreg.estimators.learner.search import ForwardSelection
from jaxbreg.estimators.learner.segments import with_segments
from jaxbreg.estimators.learner.sums import over_tiles
from jaxbreg.estimators.learner.terms import Term, TermSum
from jaxbreg.estimators.learner.view import CLIPPED
from jaxbreg.estimators.padded import in_float64, padded

#: With this many nats of evidence, more rows would move a distance by about 2% of itself.
AMPLE_EVIDENCE = 1000
MOST_ROWS = 8 * FITTED_ROWS


def learn(pool: Pool, rng: np.random.Generator) -> tuple[TermSum, Evaluation]:
    """log(p / q), and its values on the rows."""
    with in_float64():
        pool, labels = pool.in_folds(FOLDS, rng)
        # A small difference needs more rows. It has few terms, so they cost little.
        # Rows of counts hold too much to drop, so they get the larger limit at once.
        for most in [MOST_ROWS] if pool.has_counts else [FITTED_ROWS, MOST_ROWS]:
            kept, part = pool.thinned(rng, most)
            search = ForwardSelection(TiledPool(part, rng), rng)
            tried = search.run()
            if search.evidence > AMPLE_EVIDENCE or len(kept) == len(pool.points):
                break
        rows = search.rows
        folds = Folds(rows, labels[kept], search.best.with_best_ridges(rows.tiles))
        function = _completed(folds, len(rows.columns) > 1 and not search.is_complete, rng)
        evaluation = _evaluation(folds, part, None if function.terms else tried)
        if len(kept) == len(pool.points):
            return function, evaluation
        function, values = with_segments(function, rows, pool)
    if pool.groups is not None:  # The other rows share groups with the fitted ones.
        return function, evaluation
    if function.terms and evaluation.rejected is not None:
        evaluation = evaluation._replace(held_out=evaluation.values, rejected=None)
    return function, evaluation.among(pool, kept, values)


def _completed(folds: Folds, try_trees: bool, rng: np.random.Generator) -> TermSum:
    """The smooth terms, with the trees and lookups that `folds` accepts."""
    rows, fit = folds.rows, folds.fit
    names = [(group.candidate.name, group.candidate.axes) for group in fit.groups]
    # A term in more axes than a tree draws does not single any of them out.
    used = [axis for _, axes in names if len(axes) <= TRIED_AXES for axis in axes]
    # Twicing (Tukey, 1977) removes most of the ridge's bias, which an average of ratios would keep.
    theta = fit.theta + fit.covariance_times(fit.ridges * fit.theta)
    terms: list[Term] = []
    if trees := try_trees and add_trees(folds, used, rng):
        theta = KEPT * fit.theta + (1 - KEPT) * rows.odds * (np.arange(len(theta)) == 0)
        terms += trees.terms
        names.append(("trees on", tuple(trees.axes)))
    for axes, lookup in add_lookups(folds):
        terms.append(lookup)
        names.append(("an effect for each repeated value of", axes))
    return TermSum(
        rows.coordinates,
        np.asarray(theta[0] - rows.odds if fit.groups else 0.0),
        (*fit.terms(theta), *terms),
        tuple(rows.coordinates.label(name, [a.slot for a in axes]) for name, axes in names),
        tuple(group.mixing[:, : group.candidate.size] for group in fit.groups),
    )


def _evaluation(folds: Folds, pool: Pool, rejected: Posterior | None) -> Evaluation:
    rows, fit = folds.rows, folds.fit
    index, slope, curvature = (rows.joined(part).astype(float) for part in fit.residuals)
    root = single(padded(fit.root, *2 * fit.features.shape[1:2]))
    leverage = rows.joined(_leverages(rows.tiles, root, fit.features)).astype(float)
    if pool.groups is None and not folds.added.any():  # One Newton step leaves a row out.
        share = pool.observation_share * leverage
        held_out = index + share * slope / np.maximum(1 - share * curvature, 1e-3)
    else:
        held_out = folds.held_out(folds.index)
    # Each row also helped to choose any direction, whose numbers have about the mean leverage.
    chosen = {axis for group in fit.groups for axis in group.candidate.axes} - set(rows.columns)
    extra = len(chosen) * len(rows.columns) / (curvature.sum() + len(rows.columns) + 1)
    held_out = held_out + extra * slope * pool.observation_share
    return Evaluation(
        pool,
        np.zeros_like(index) if rejected else index - rows.odds + folds.added[-1],
        held_out - rows.odds,
        np.sqrt(leverage + extra),
        np.arange(len(index)),
        pool,
        rows.joined(rejected.residuals.log_odds).astype(float) - rows.odds if rejected else None,
        _unexplained(rows, fit),
    )


@partial(jit, serial=True)
def _leverages(tiles: Tiles, root: Array, features: Array) -> Array:
    """The variance of each row's index, where rootᵀ root is the coefficients' covariance."""
    ones = jnp.ones_like(root[0])
    return over_tiles(lambda tile: (None, ones @ jnp.square(root @ tile)), tiles, features)[1]


def _unexplained(rows: TiledPool, fit: Posterior) -> float:
    """The most variance that small slopes in all the columns could add to the log-ratio."""
    d, (slopes, means, _) = len(rows.columns), Screen.of(rows, fit.residuals).products[CLIPPED]
    variances = (np.diag(means)[1:] + 1) * rows.dependence[1 : rows.slots]
    excess = max((slopes[0, 1:] ** 2 / variances).sum() - d, 0)
    # This χ² has the variance 2d + 4λ, so its non-centrality λ is at most this, at two deviations.
    highest = excess + 8 + 2 * math.sqrt(2 * d + 4 * excess + 16)
    return float(highest / (means[0, 0] / rows.dependence.max() + 1)) if d > 1 else 0
