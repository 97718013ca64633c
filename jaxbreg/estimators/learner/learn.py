"""The default model: smooth terms by their evidence, then trees and lookups by held-out rows."""

import dataclasses
import math

import jax
import numpy as np
from jax import Array

from jaxbreg.data.pool import FITTED_ROWS, Pool
from jaxbreg.data.ranks import Z
from jaxbreg.estimators.learner.boosting import KEPT, TRIED_AXES, add_trees
from jaxbreg.estimators.learner.folds import FOLDS, Folds, add_lookups, effects_of
from jaxbreg.estimators.learner.posterior import Posterior
from jaxbreg.estimators.learner.proposals import steps
from jaxbreg.estimators.learner.rows import TiledPool, expand_tile, histograms, total
from jaxbreg.estimators.learner.screens import intervals
from jaxbreg.estimators.learner.search import select_terms
from jaxbreg.estimators.learner.terms import Linear, Term, TermSum, width_for
from jaxbreg.estimators.learner.view import CLIPPED, Axis
from jaxbreg.estimators.padded import in_float64, in_parts, padded
from jaxbreg.estimators.readout import Evaluation

#: With this many nats of evidence, more rows would move a distance by about 2% of itself.
AMPLE_EVIDENCE = 1000
MOST_ROWS = 8 * FITTED_ROWS
MOST_SEGMENTS = 4
#: A segment must gain this many nats, and the fit must be off there by this much in log r. Smaller
#: errors are a smooth term's, which a step would only imitate.
LEAST_GAIN, LEAST_EFFECT = 5, 1


def learn(pool: Pool, rng: np.random.Generator) -> tuple[TermSum, Evaluation]:
    """log(p / q), and its values on the rows."""
    with in_float64():
        pool, labels = pool.in_folds(FOLDS, rng)
        # A small difference needs more rows. It has few terms, so they cost little.
        # Rows of counts hold too much to drop, so they get the larger limit at once.
        for most in [MOST_ROWS] if pool.has_counts else [FITTED_ROWS, MOST_ROWS]:
            kept, part = pool.thinned(rng, most)
            null = Posterior.of_constant(TiledPool(part, rng))
            fit, tried, is_complete = select_terms(null, rng)
            if fit.evidence - null.evidence > AMPLE_EVIDENCE or len(kept) == len(pool.points):
                break
        rows, folds = fit.rows, Folds(fit, labels[kept])
        function = _completed(folds, len(rows.columns) > 1 and not is_complete, rng)
        evaluation = _evaluation(folds, part, None if function.terms else tried)
        if len(kept) == len(pool.points):
            return function, evaluation
        function, values = _with_segments(function, rows, pool)
    if pool.groups is not None:  # The other rows share groups with the fitted ones.
        return function, evaluation
    if function.terms and evaluation.rejected is not None:
        evaluation = evaluation._replace(held_out=evaluation.values, rejected=None)
    return function, evaluation.among(pool, kept, values)


def _completed(folds: Folds, try_trees: bool, rng: np.random.Generator) -> TermSum:
    """The smooth terms, with the trees and lookups that `folds` accepts."""
    rows, fit = folds.rows, folds.fit
    names = [(term.name, term.axes) for term in fit.chosen]
    # Trees favour the terms' axes, unless a term has more axes than a tree can try.
    used = [axis for _, axes in names if len(axes) <= TRIED_AXES for axis in axes]
    # Twicing (Tukey, 1977) removes most of the ridge's bias, which an average of ratios would keep.
    theta = fit.theta + fit.covariance_times(fit.ridges * fit.theta)
    terms: list[Term] = []
    trees, split = add_trees(folds, used, rng) if try_trees else ([], [])
    if trees:
        theta = KEPT * fit.theta + (1 - KEPT) * rows.odds * (np.arange(len(theta)) == 0)
        terms += trees
        names.append(("trees on", tuple(split)))
    for axes, lookup in add_lookups(folds):
        terms.append(lookup)
        names.append(("an effect for each repeated value of", axes))
    return TermSum(
        rows.coordinates,
        np.asarray(theta[0] - rows.odds if fit.chosen else 0.0),
        (*fit.terms(theta), *terms),
        tuple(rows.coordinates.label(name, [a.slot for a in axes]) for name, axes in names),
        tuple(term.mixing[:, : term.size] for term in fit.chosen),
    )


def _evaluation(folds: Folds, pool: Pool, rejected: Posterior | None) -> Evaluation:
    rows, fit = folds.rows, folds.fit
    (index, slope, curvature), leverage = fit.residuals.astype(float), fit.leverages()
    if pool.groups is None and not folds.added.any():  # One Newton step leaves a row out.
        share = pool.observation_share * leverage
        held_out = index + share * slope / np.maximum(1 - share * curvature, 1e-3)
    else:
        held_out = folds.held_out(folds.index)
    # Each row also helped to choose each mix, whose d coefficients have about the mean leverage.
    mixes = set(fit.axes) - set(rows.columns)
    mix_leverage = len(mixes) * len(rows.columns) / (curvature.sum() + len(rows.columns) + 1)
    held_out = held_out + mix_leverage * slope * pool.observation_share
    return Evaluation(
        pool,
        np.zeros_like(index) if rejected else index - rows.odds + folds.added[-1],
        held_out - rows.odds,
        np.sqrt(leverage + mix_leverage),
        rejected.residuals[0].astype(float) - rows.odds if rejected else None,
        _unexplained(rows, fit),
    )


def _unexplained(rows: TiledPool, fit: Posterior) -> float:
    """The most variance that small slopes in all the columns could add to the log-ratio."""
    d, (slopes, means, _) = len(rows.columns), fit.product_sums[CLIPPED]
    variances = (np.diag(means)[1:] + 1) * rows.dependence[1 : rows.slots]
    excess = max((slopes[0, 1:] ** 2 / variances).sum() - d, 0)
    # This χ² has the variance 2d + 4λ, so its non-centrality λ is at most this, at Z deviations.
    highest = excess + 2 * Z**2 + Z * math.sqrt(2 * d + 4 * excess + 4 * Z**2)
    return float(highest / (means[0, 0] / rows.dependence.max() + 1)) if d > 1 else 0


def _with_segments(function: TermSum, rows: TiledPool, pool: Pool) -> tuple[TermSum, np.ndarray]:
    """The function with steps for segments too rare for its `rows` to show, and its values."""
    # No row or group may count for more than one observation, or it would pass for a segment.
    counts = pool.counts / (pool.counts.sum(0) * pool.observation_share).max()
    if pool.groups is not None:
        counts /= np.bincount(pool.groups)[pool.groups]
    values = np.zeros(len(pool.points))
    cells = _add(function, values, pool, counts, rows)
    for _ in range(MOST_SEGMENTS if rows.columns else 0):
        by_axis = {axis: _segments(axis, *cells[:, :, axis.slot]) for axis in rows.columns}
        axis, (gain, bounds, effects) = max(by_axis.items(), key=lambda item: item[1][0])
        if gain < LEAST_GAIN:
            break
        segments = steps(axis, bounds, 0)
        term = Linear(segments.basis, padded(effects, width_for(len(effects))))
        label = rows.coordinates.label(segments.name, [axis.slot])
        alone = TermSum(function.coordinates, np.zeros(()), (term,), (label,))
        cells = _add(alone, values, pool, counts, rows)
        function = dataclasses.replace(
            function, terms=(*function.terms, term), labels=(*function.labels, label)
        )
    return function, values


def _segments(
    axis: Axis, residuals: np.ndarray, observed: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The gain, bounds and effects of the intervals on which the fit is far off."""
    ranges, cost = intervals(axis, residuals, observed)
    below = np.pad(np.r_[observed, residuals[:1]].cumsum(1), [(0, 0), (1, 0)])
    *seen, excess = below[:, ranges[:, 1]] - below[:, ranges[:, 0]]
    effects = effects_of(np.array(seen), excess, 0.5)
    large = np.abs(effects) > LEAST_EFFECT
    # A step gains about excess · effect / 2. The effect of a nearly empty interval is unreliable,
    # so each row in excess counts for one nat at most.
    gain = np.minimum(excess * effects / 2, np.abs(excess)) @ large - cost
    return gain, axis.edges[ranges[large]], effects[large]


def _add(
    function: TermSum, values: np.ndarray, pool: Pool, counts: np.ndarray, rows: TiledPool
) -> np.ndarray:
    """Add the function to `values`, and return each cell's residuals and counts there."""
    odds, function = np.log(counts[0].sum() / counts[1].sum()), jax.device_put(function)

    def of_tile(points: np.ndarray, counts: np.ndarray, values: np.ndarray) -> list[Array]:
        view = function.coordinates(points)
        values += np.asarray(function.at(view))[: len(values)]
        _, (_, slope, curvature) = expand_tile(*rows.tiled(values + odds), counts)
        return [histograms(view.cells, *pair) for pair in ((-np.asarray(slope), curvature), counts)]

    parts = np.split(values, range(rows.length, len(values), rows.length))
    tiles = in_parts(pool.points, rows.length), rows.tiled(counts), parts
    return np.array(total(map(of_tile, *tiles)))
