"""Choosing a kernel density estimate's bandwidth in each column, and its kernel's correlations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.ranks import quantile, quantiles
from jaxbreg.data.rounding import FLOAT64, reconciled, shared_precision
from jaxbreg.data.rows import Data, deal
from jaxbreg.data.scaling import SINGULAR, Bulk, Scaling, moments
from jaxbreg.estimators.density.binning import pair_spectra
from jaxbreg.estimators.density.kernel_average import (
    FEWEST_PAIRED_ROWS,
    ROW_TILE,
    Bandwidth,
    KernelAverage,
)
from jaxbreg.estimators.density.smoothing import KERNELS, Kernel

SCALED_ROWS = 20_000  # This many rows give a column's spread to 1%.
COVARIANCE_ROWS = 5000  # This many give a correlation to about 0.01.
PAIRED_TERMS = 2**26  # Several columns are scored on pairs of rows that cost this many Gaussians.
MULTIPLES = 3 * 1.25 ** -np.arange(18.0)  # One pass tries these multiples of the rule of thumb.
PASSES = 4  # Each further pass goes on below the last, for clusters far narrower than the spread.
TSALLIS_COLUMNS = 2  # In more columns, a few close pairs of rows would decide the Tsallis score.
TRIMMED = 0.05  # Log scores are winsorised at this share, so that outliers do not decide them.
#: These shares of the identity are tried in the correlations. Nearly collinear columns need little.
SHRINKAGES = np.r_[0, np.geomspace(1e-8, 1, 200)]
OUTLYING = 4  # A covariance keeps rows this many times as far out as a normal's, for long tails.
CORRELATION_GAIN = 0.01  # Correlations that gain fewer nats a row are not worth cross-validating.

#: Each part holds some of a sample's rows, and the estimate that scores them.
Parts = list[tuple[np.ndarray, KernelAverage]]


def chosen_bandwidth(
    sample: Data, numeric: np.ndarray, kernel: str, method: str, bounds: np.ndarray
) -> Bandwidth:
    """The bandwidth by "rule", "cv" or "cv_diagonal". It is 1 in a column that is not `numeric`."""
    widths, correlation, places = np.ones(len(numeric)), None, np.flatnonzero(numeric)
    if not len(places):
        return Bandwidth(widths, "cross-validated")
    sample = sample if numeric.all() else sample.columns(places.tolist())
    _, some = sample.thinned(SCALED_ROWS, random_stream())
    values = _with_ties(some.points)
    scaling = Scaling.of(values, some.weights)
    if not scaling.spread.all():  # Thinning may have dropped the few rows that differ.
        scaling = Scaling.of(_with_ties(sample.points), sample.weights)
    if not scaling.spread.all():
        column = places[scaling.spread.argmin()]
        raise ValueError(
            f"Column {column} is constant, so it has no density. Drop it, or give a bandwidth."
        )
    rule = _rule_of_thumb(sample, kernel, scaling)
    if method == "rule":
        widths[places] = rule
        return Bandwidth(widths, "rule of thumb")

    # No bandwidth may fall below half the spacing of its column's values.
    gaps = [np.diff(np.unique(column)) for column in values.T]
    finest = np.array([np.median(steps) / 2 if len(steps) else np.inf for steps in gaps])
    if len(places) == 1:
        best = _one_column(sample, KERNELS[kernel], bounds[places], rule, finest)
    else:
        continuous = np.array([len(steps) > len(values) / 2 for steps in gaps])
        best = _several_columns(sample, kernel, method, bounds[places], scaling, finest, continuous)
    widths[places] = best.widths
    if best.correlation is not None:
        correlation = np.eye(len(numeric))
        correlation[np.ix_(places, places)] = best.correlation
    return Bandwidth(widths, best.method, correlation)


def deviations_and_correlation(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    deviations = np.sqrt(np.diag(covariance))
    return deviations, covariance / deviations / deviations[:, None]


def _with_ties(points: np.ndarray) -> np.ndarray:
    """The points, with values that differ only by rounding made equal."""
    columns = [reconciled([c], shared_precision([c], [FLOAT64]))[0] for c in points.T]
    return np.transpose(columns)


def _rule_of_thumb(sample: Data, kernel: str, scaling: Scaling) -> np.ndarray:
    """Silverman's rule, with a robust spread for the standard deviation."""
    d, order = len(scaling.spread), KERNELS[kernel].order
    factor = KERNELS[kernel].rule * (4 / (d + 2) / sample.size) ** (1 / (d + 2 * order))
    return scaling.spread * factor


def _multiplied(rule: np.ndarray, multiple: float | None, varied: np.ndarray | int) -> Bandwidth:
    if multiple is None:
        return Bandwidth(rule, "rule of thumb, as cross-validation has no minimum")
    return Bandwidth(rule * multiple**varied, "cross-validated")


def _best_multiple(
    scores_of: Callable[[np.ndarray], np.ndarray], least: float, bounds: np.ndarray
) -> float | None:
    """The best local minimum, since with ties the score falls without end as the bandwidth does.

    Between two bounds the widest kernel counts too, since it is right for a flat density.
    """
    minima = []
    for zoom in range(PASSES):
        multiples = MULTIPLES * (MULTIPLES[-3] / MULTIPLES[0]) ** zoom
        scores = scores_of(multiples)
        before, here, after = scores[:-2], scores[1:-1], scores[2:]
        is_minimum = (here < before) & (here <= after) & np.isfinite(before + after)
        for i in np.flatnonzero(is_minimum & (multiples[1:-1] > least)):
            # The vertex of a parabola through three scores refines the minimum.
            shift = (before[i] - after[i]) / (2 * (before[i] - 2 * here[i] + after[i]))
            minima.append((here[i], multiples[i + 1] * (multiples[1] / multiples[0]) ** shift))
        if not zoom and scores[0] <= scores[1] < np.inf and np.isfinite(bounds).all(1).any():
            minima.append((scores[0], multiples[0]))
        if minima or not scores[-1] <= scores[-2] < np.inf or multiples[-1] < least:
            break
    return min(minima)[1] if minima else None


def _one_column(
    sample: Data, kernel: Kernel, bounds: np.ndarray, rule: np.ndarray, finest: np.ndarray
) -> Bandwidth:
    """The bandwidth with the best leave-one-out Tsallis score, from the spectrum of all pairs."""

    def tsallis_scores(multiples: np.ndarray) -> np.ndarray:
        spacing = multiples[-1] / 4
        frequencies, every, selves = pair_spectra(sample, bounds[0], rule[0] * spacing)
        others, scores = (every - selves) / (1 - 1 / max(sample.size, 2)), []
        for multiple in multiples:
            # The frequency 0 adds the same to every score.
            gains = kernel.transform(frequencies[1:] * (multiple / spacing))
            scores.append(gains @ (gains * every[1:] - 2 * others[1:]))
        return np.array(scores)

    return _multiplied(rule, _best_multiple(tsallis_scores, finest[0] / rule[0], bounds), 1)


def _several_columns(
    whole: Data,
    kernel: str,
    method: str,
    bounds: np.ndarray,
    scaling: Scaling,
    finest: np.ndarray,
    continuous: np.ndarray,
) -> Bandwidth:
    """The best multiple of the rule of thumb or, if it scores better, of the data's covariance.

    The multiple is found on some of the rows, and carries over to the whole sample.
    """
    d, rule = len(finest), _rule_of_thumb(whole, kernel, scaling)
    # A covariance of hundreds of columns needs more rows.
    most = min(SCALED_ROWS, max(COVARIANCE_ROWS, 20 * d))
    _, larger = whole.thinned(most, random_stream())
    # Each bound makes a column's term about 3 times as slow, and a cosine 15 times.
    cost = (3 ** np.isfinite(bounds).sum(1)).sum() * (1 if KERNELS[kernel].order == 2 else 15)
    most = min(max(2 ** int(np.log2(PAIRED_TERMS / cost) / 2), FEWEST_PAIRED_ROWS), ROW_TILE)
    paired, sample = larger.thinned(most, random_stream())
    unit = _rule_of_thumb(sample, kernel, scaling)

    resolved = continuous | (rule > finest)  # The other columns are coarse, and keep their rule.
    rounded = resolved & ~continuous
    z = scaling(larger.points)[:, resolved]
    bulk = Bulk.of(z, larger.weights)
    # On collinear columns a narrower kernel scores better until it is a spike on each row.
    floor = 1 if np.any(bulk.deviations**2 < 2 * SINGULAR) else 0

    # Ties in one column sink the Tsallis score, but the log score only if whole rows are tied.
    varied = resolved if d > TSALLIS_COLUMNS else continuous
    estimate = KernelAverage.of(sample, kernel, Bandwidth(unit, method), bounds)
    plain = [(np.arange(len(paired)), estimate)]
    least = max([floor, *(finest / rule)[varied]])
    scores = partial(_scores, sample, plain, varied)
    multiple = _best_multiple(scores, least, bounds) if varied.any() else None
    product = _multiplied(rule, multiple, varied)
    if (method, kernel) != ("cv", "gaussian") or resolved.sum() < 2:
        return product
    inside = bulk.holds(z, larger.weights, OUTLYING)
    halves = deal(inside, 2, random_stream())
    if not (covariances := _covariances(z[inside], larger.weights[inside], halves[inside])):
        return product

    def following(covariance: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The widths and correlations of a kernel that follows this covariance."""
        full = np.eye(d)
        full[np.ix_(resolved, resolved)] = covariance
        # A kernel that is thinner than a rounded column's spacing would follow its lattice.
        lacking = (finest / rule) ** 2 - 1 / np.diag(np.linalg.inv(full))
        full += np.diag(np.where(rounded, lacking, 0).clip(0))
        deviations, correlation = deviations_and_correlation(full)
        return widths * deviations, correlation

    parts = []
    for half, covariance in enumerate(covariances[:2]):
        if len(scored := np.flatnonzero(halves[paired] == half)):
            widths, correlation = following(covariance, unit)
            bandwidth = Bandwidth(widths, method, correlation)
            parts.append((scored, KernelAverage.of(sample, kernel, bandwidth, bounds)))
    widths, correlation = following(covariances[2], rule)
    given_others = widths / np.sqrt(np.diag(np.linalg.inv(correlation)))
    least = max([floor, *(finest / widths)[resolved], *(finest / given_others)[rounded]])
    best = _best_multiple(partial(_scores, sample, parts, resolved), least, bounds)
    fallback = max(least, 1)
    gains = _at_rows(sample, parts, (best or fallback) ** resolved[None], leave_out=True)[0, 0]
    gains -= _at_rows(sample, plain, (multiple or 1.0) ** varied[None], leave_out=True)[0, 0]
    if sample.weights @ np.clip(gains, *quantiles(gains, sample.weights, TRIMMED, 1 - TRIMMED)) > 0:
        widths = widths if best else widths * fallback**resolved
        return _multiplied(widths, best, resolved)._replace(correlation=correlation)
    return product


def _scores(sample: Data, parts: Parts, varied: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    """The leave-one-out score at each multiple of the bandwidths in the `varied` columns."""
    by_column, weights = multiples[:, None] ** varied, sample.weights
    held_out = _at_rows(sample, parts, by_column, leave_out=True)
    if len(varied) > TSALLIS_COLUMNS:
        floors = np.array([quantile(logs, weights, TRIMMED) for logs in held_out[0]])
        return -np.maximum(held_out[0], floors[:, None]) @ weights
    logs, signs = np.stack([_at_rows(sample, parts, by_column, leave_out=False), held_out], 1)
    return [1, -2] @ (signs * np.exp(logs - logs.max()) @ weights)


def _at_rows(sample: Data, parts: Parts, multiples: np.ndarray, leave_out: bool) -> np.ndarray:
    """`KernelAverage.at_own_rows` for all the rows, each by the estimate of its part."""
    results = np.empty((2, len(multiples), len(sample.points)))
    for scored, estimate in parts:
        results[..., scored] = estimate.at_own_rows(sample, scored, multiples, leave_out)
    return results


def _covariances(z: np.ndarray, weights: np.ndarray, halves: np.ndarray) -> list[np.ndarray]:
    """The covariances without half 0, without half 1 and of all rows; or none, if they don't help.

    They are shrunk towards the diagonal as far as a normal law's held-out log density prefers. So
    the columns may outnumber the rows, and a half is never scored by its own covariance.
    """
    if np.bincount(halves, minlength=2).min() < 3:
        return []
    centred = z - np.average(z, 0, weights)
    spectra = [_spectrum(centred[rows], weights[rows]) for rows in (halves != 0, halves != 1)]
    scores = np.zeros(len(SHRINKAGES))
    for half, (deviations, variances, axes) in enumerate(spectra):
        rows, shrunk = halves == half, np.outer(1 - SHRINKAGES, variances) + SHRINKAGES[:, None]
        squares = weights[rows] @ np.square(centred[rows] / deviations @ axes)
        scores -= (squares / shrunk + weights[rows].sum() * np.log(shrunk)).sum(1) / 2
    if scores.max() < scores[-1] + CORRELATION_GAIN:
        return []
    share = SHRINKAGES[scores.argmax()]
    return [
        np.outer(deviations, deviations) * (axes * ((1 - share) * variances + share) @ axes.T)
        for deviations, variances, axes in (*spectra, _spectrum(centred, weights))
    ]


def _spectrum(z: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns' standard deviations, and their correlations' eigenvalues and eigenvectors."""
    deviations, correlation = deviations_and_correlation(moments(z, weights)[1])
    variances, axes = np.linalg.eigh(correlation)
    # Collinear columns have no density, so across their plane the kernel keeps its width.
    # With few rows a variance of 0 says nothing, and shrinkage replaces it.
    flat = variances < SINGULAR
    is_collinear = len(z) > 2 * np.count_nonzero(~flat) + 1
    return deviations, np.where(flat, 1 if is_collinear else SINGULAR, variances), axes
