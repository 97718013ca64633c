"""The default model: smooth terms by their evidence, and then lookups and trees on held-out rows."""

import dataclasses
import math

import jax
import numpy as np

from jaxbreg.core.learner import sums
from jaxbreg.core.learner.terms import Term, TermSum
from jaxbreg.core.learner.view import CLIPPED
from jaxbreg.estimators.evaluation import Evaluation
from jaxbreg.estimators.learner.boosting import boosted
from jaxbreg.estimators.learner.folds import FOLDS, Folds
from jaxbreg.estimators.learner.lookups import add_lookups
from jaxbreg.estimators.learner.posterior import Posterior, index_at
from jaxbreg.estimators.learner.rows import Rows, each, single, total
from jaxbreg.estimators.learner.search import Search
from jaxbreg.estimators.learner.segments import with_segments
from jaxbreg.estimators.padded import padded
from jaxbreg.estimators.pool import FITTED_ROWS, Pool

#: With this many nats of evidence, more rows would move a distance by about 2% of itself.
AMPLE_EVIDENCE = 1000
DEBUG = {}

def learn(pool: Pool, rng: np.random.Generator) -> tuple[TermSum, Evaluation]:
    """log(p / q), and its values on the rows."""
    with jax.core.eval_context(), jax.enable_x64(True):
        pool, labels = pool.in_folds(FOLDS, rng)
        # A small difference needs more rows. It has few terms, so they cost little.
        for most in FITTED_ROWS, 8 * FITTED_ROWS:
            kept, part = pool.thinned(rng, most)
            search = Search(Rows(part.as_independent(), rng), rng)
            tried = search.run()
            if search.evidence > AMPLE_EVIDENCE or len(kept) == len(pool.points):
                break
        function, evaluation = _completed(search, tried, labels[kept], rng)
        evaluation = evaluation._replace(pool=part, fitted_pool=part)
        if len(kept) == len(pool.points):
            return function, evaluation
        extended, values = with_segments(function, search.rows, pool)
        if pool.groups is not None:  # the other rows share groups with the fitted ones
            return extended, evaluation
        if len(extended.terms) > len(function.terms) and evaluation.rejected is not None:
            evaluation = evaluation._replace(rejected=None, values=values[kept], held_out=values[kept])
        return extended, evaluation.among(pool, kept, values)


def _completed(
    search: Search, tried: Posterior, labels: np.ndarray, rng: np.random.Generator
) -> tuple[TermSum, Evaluation]:
    rows, pool = search.rows, search.rows.pool
    fit = search.best.converged(rows.counts, 0.01)
    # The fit is of the odds of x against y, which are the ratio times the ratio of the sizes.
    odds = math.log(pool.sizes[0] / pool.sizes[1])
    # Twicing removes most of the ridge's bias, which an average of ratios would keep.
    theta = fit.theta + fit.covariance_times(fit.ridges * fit.theta)
    terms: list[Term] = list(fit.terms(theta))
    names = [(group.candidate.name, group.candidate.axes) for group in fit.groups]

    folds = Folds(rows, labels, fit)
    smooth = folds.index
    for axis, lookup in add_lookups(folds):
        terms.append(lookup)
        names.append(("an effect for each repeated value of", (axis,)))
    used = list(dict.fromkeys(axis for _, axes in names if len(axes) <= 8 for axis in axes))
    if len(rows.columns) > 1 and (trees := boosted(rows, labels, folds.index[:-1], folds.scores().sum(), used, rng)):
        if folds.accept(np.r_[trees.change, trees.change.mean(0)[None]]):
            terms += trees.terms
            names.append(("trees on", tuple(trees.axes)))

    labelled = tuple(rows.coordinates.label(name, [axis.slot for axis in axes]) for name, axes in names)
    intercept = np.asarray(theta[0] - odds if fit.groups else 0.0)
    function = TermSum(rows.coordinates, intercept, tuple(terms), labelled)
    left_out, deviation = _left_out(rows, fit)
    held_out = folds.held_out(folds.index)
    if pool.groups is None:
        held_out = held_out + left_out - folds.held_out(smooth)
    held_out = held_out + _optimism(rows, fit)
    DEBUG.update(folds=folds.index - odds, smooth=smooth - odds, labels=labels, left_out=left_out - odds, k=len(theta), groups=len(fit.groups))
    values, every = (folds.index[-1] - odds) * bool(terms), np.arange(len(labels))
    rejected = None if terms else rows.joined(index_at(tried.theta, tried.features)) - odds
    return function, Evaluation(
        pool, values.astype(float), held_out.astype(float) - odds, deviation, every, pool, rejected, _unexplained(rows, fit)
    )


def _left_out(rows: Rows, fit: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """Each row's index in a fit without it, to one Newton step, and the index's standard error."""
    width = len(fit.features[0])
    leverage = rows.joined(each(sums.leverages, single(padded(fit.root, width, width)), fit.features))
    index, slope, curvature = rows.joined(map(np.stack, fit.here.residuals)).astype(float)
    share = rows.pool.observation_share * leverage
    return index + share * slope / np.maximum(1 - share * curvature, 1e-3), np.sqrt(leverage)


def _optimism(rows: Rows, fit: Posterior) -> np.ndarray:
    """How far each row's index would fall back if the row had not helped to choose the terms.

    A term's charge is about 1.5 nats for each number that was chosen in it.
    """
    _, slope, curvature = rows.joined(map(np.stack, fit.here.residuals)).astype(float)
    chosen = sum(group.candidate.charge for group in fit.groups) / 1.5
    return chosen / (curvature.sum() + chosen + 1) * slope * rows.pool.observation_share


def _unexplained(rows: Rows, fit: Posterior) -> float:
    """The most variance that small slopes in all the columns could add to the log-ratio."""
    lifted, d = [view.lifted for view in rows.views], len(rows.columns)
    slopes, means, _ = total(each(sums.products, lifted, np.int32(CLIPPED), fit.here.residuals))
    excess = max((slopes[0, 1:] ** 2 / (np.diag(means)[1:] + 1)).sum() - d, 0)
    # The upper 97.5% limit for the non-centrality of a chi-square.
    return float((excess + 7.7 * (d > 1) + 1.96 * math.sqrt(2 * d + 4 * excess + 15 * (d > 1))) / (means[0, 0] + 1))
