"""A kernel density estimate's bandwidth for each column, and the kernel's correlations."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxbreg.data import rounding
from jaxbreg.data.ranks import quantile, quantiles
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import SINGULAR, Bulk, Scaling
from jaxbreg.estimators.density.covariance import Covariances, split
from jaxbreg.estimators.density.kernel_average import KernelAverage
from jaxbreg.estimators.density.pair_sums import BinnedPairs, ExactPairs
from jaxbreg.estimators.density.smoothing import KERNELS, Kernel

SCALED_ROWS, COVARIANCE_ROWS = 20_000, 5000
#: All pairs are summed among the most of these rows that cost no more than so many plain terms.
PAIRED_ROWS, PAIRED_TERMS = (1000, 512, 256, 128, 64), 64_000_000
# The multiples of the rule of thumb that one pass tries. Each further pass goes on below them.
MULTIPLES, PASSES = 3 * 1.25 ** -np.arange(18.0), 4
TSALLIS_COLUMNS = 2  # in more, a few close pairs of rows decide that score
TRIMMED = 0.05  # the share of the rows, the least likely, that the log score leaves out


class Bandwidth(NamedTuple):
    widths: np.ndarray
    method: str
    correlation: np.ndarray | None = None


def rule_of_thumb(sample: Data, kernel: Kernel) -> np.ndarray:
    """Silverman's rule, with the median absolute deviation for the standard deviation.

    It is 0 for a constant column.
    """
    points, weights, *_ = sample
    some = _thinned(sample, SCALED_ROWS)
    spread = Scaling.of(_reconciled(some.points), some.weights).spread
    if not spread.all():
        spread = Scaling.of(_reconciled(points), weights).spread
    return spread * _rule_factor(kernel, sample)


def _rule_factor(kernel: Kernel, sample: Data) -> float:
    d = sample.points.shape[1]
    return kernel.rule * (4 / (d + 2) / sample.size) ** (1 / (d + 2 * kernel.order))


def cross_validated(
    sample: Data, kernel: str, rule: np.ndarray, bounds: np.ndarray, may_correlate: bool
) -> Bandwidth:
    """The best multiple of the rule of thumb or, if it scores better, of the data's covariance."""
    some = _reconciled(_thinned(sample, SCALED_ROWS).points)
    gaps = [np.diff(np.unique(column)) for column in some.T]
    # No bandwidth may fall below half the spacing of its column's values.
    finest = np.array([np.median(own) / 2 if len(own) else np.inf for own in gaps])
    if len(rule) == 1:
        return _scaled(rule, _one_column(sample, KERNELS[kernel], bounds[0], rule[0], finest[0]))
    free = np.array([len(own) > len(some) / 2 for own in gaps])
    return _several_columns(sample, kernel, bounds, rule, finest, free, may_correlate)


def _scaled(
    rule: np.ndarray,
    multiple: float | None,
    free: np.ndarray | int = 1,
    correlation: np.ndarray | None = None,
) -> Bandwidth:
    if multiple is None:
        return Bandwidth(rule, "rule of thumb, as cross-validation has no minimum", correlation)
    return Bandwidth(rule * multiple**free, "cross-validated", correlation)


def _best_multiple(
    scores_of: Callable[[np.ndarray], np.ndarray], finest: float, bounds: np.ndarray
) -> float | None:
    """The best local minimum, since with ties the score falls without end as the bandwidth does.

    Between two bounds the widest kernel counts too, since it is right for a flat density.
    """
    minima = []
    for multiples in (MULTIPLES * (MULTIPLES[-3] / MULTIPLES[0]) ** zoom for zoom in range(PASSES)):
        scores = scores_of(multiples)
        before, here, after = scores[:-2], scores[1:-1], scores[2:]
        is_minimum = (here < before) & (here <= after) & np.isfinite(before + after)
        for i in np.flatnonzero(is_minimum & (multiples[1:-1] > finest)):
            shift = (before[i] - after[i]) / (2 * (before[i] - 2 * here[i] + after[i]))
            minima.append((here[i], multiples[i + 1] * (multiples[1] / multiples[0]) ** shift))
        is_widest = multiples[0] == MULTIPLES[0] and scores[0] <= scores[1] < np.inf
        if is_widest and np.isfinite(bounds).all(-1).any():
            minima.append((scores[0], multiples[0]))
        if minima or not scores[-1] <= scores[-2] < np.inf or multiples[-1] < finest:
            break
    return min(minima)[1] if minima else None


def _one_column(
    sample: Data, kernel: Kernel, bounds: np.ndarray, rule: float, finest: float
) -> float | None:
    def tsallis_scores(multiples: np.ndarray) -> np.ndarray:
        pairs = BinnedPairs.of(sample, bounds, rule * multiples[-1] / 4)
        (squares, _), (heights, own) = (
            np.transpose([pairs.sums(profile, rule * multiple) for multiple in multiples])
            for profile in (kernel.convolved, kernel.profile)
        )
        return (squares - 2 * (heights - own) / (1 - 1 / max(sample.size, 2))) / multiples

    return _best_multiple(tsallis_scores, finest / rule, bounds)


def _several_columns(
    whole: Data,
    kernel: str,
    bounds: np.ndarray,
    rule: np.ndarray,
    finest: np.ndarray,
    free: np.ndarray,
    may_correlate: bool,
) -> Bandwidth:
    """The multiples are found on some of the rows, and carry over to all."""
    larger = _thinned(whole, min(SCALED_ROWS, max(COVARIANCE_ROWS, 20 * len(rule))))
    # Each bound makes a column's term about 3 times as slow, and a cosine 15 times.
    cost = (3 ** np.isfinite(bounds).sum(1)).sum() * (1 if KERNELS[kernel].order == 2 else 15)
    most = next((n for n in PAIRED_ROWS if n * n * cost <= PAIRED_TERMS), PAIRED_ROWS[-1])
    paired, sample = larger.thinned(most, np.random.default_rng(0))
    spread = rule / _rule_factor(KERNELS[kernel], whole)
    unit = spread * _rule_factor(KERNELS[kernel], sample)

    def pairs(scored: np.ndarray, widths: np.ndarray, correlation: np.ndarray | None) -> ExactPairs:
        estimate = KernelAverage.of(*sample[:2], kernel, widths, "", correlation, bounds)
        return ExactPairs(sample, estimate, np.flatnonzero(scored))

    # Coarse counts stay out of the covariance.
    joined = free | (rule > finest)
    z = Scaling(np.median(larger.points, 0), spread)(larger.points)[:, joined]
    bulk = Bulk.of(z, larger.weights)
    # On collinear columns a narrower kernel scores better until it is a spike on each row.
    floor = float(np.any(bulk.deviations**2 < 2 * SINGULAR))

    # Ties in one column sink the Tsallis score, but the log score only if whole rows are tied.
    varied = joined if len(rule) > TSALLIS_COLUMNS else free
    plain = _Trial([pairs(np.ones(len(paired), bool), unit, None)], varied)
    multiple = plain.best(max(floor, *(finest / rule)[varied]), bounds) if varied.any() else None
    product = _scaled(rule, multiple, varied)
    may_correlate &= bool(joined.sum() > 1)
    if not (found := may_correlate and Covariances.of(z, larger.weights, bulk)):
        return product

    def shape(covariance: np.ndarray, widths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        every = np.eye(len(rule))
        every[np.ix_(joined, joined)] = covariance
        # Otherwise a thin kernel would follow the lattice of rounded columns.
        lacking = (finest / rule) ** 2 - 1 / np.diag(np.linalg.inv(every))
        every += np.diag(np.where(joined & ~free, lacking, 0).clip(0))
        deviations, correlation = split(every)
        return widths * deviations, correlation

    # Each row is scored with a covariance that it had no part in.
    halves = [(half[paired], covariance) for half, covariance in found.held_out]
    tilted = _Trial([pairs(rows, *shape(own, unit)) for rows, own in halves if rows.any()], joined)
    widths, correlation = shape(found.whole, rule)
    narrowest = widths / np.sqrt(np.diag(np.linalg.inv(correlation)))  # given the other columns
    least = max([floor, *(finest / widths)[joined], *(finest / narrowest)[joined & ~free]])
    other, stand_in = tilted.best(least, bounds), max(least, 1)
    if not _is_better(tilted.held_out(other or stand_in), plain.held_out(multiple or 1), sample):
        return product
    return _scaled(widths * (1 if other else stand_in**joined), other, joined, correlation)


class _Trial(NamedTuple):
    """One shape of kernel, whose `free` columns' bandwidths are multiplied."""

    parts: list[ExactPairs]
    free: np.ndarray

    @property
    def kernel(self) -> Kernel:
        return KERNELS[self.parts[0].estimate.kernel]

    def best(self, finest: float, bounds: np.ndarray) -> float | None:
        by_logs = len(self.free) > TSALLIS_COLUMNS
        return _best_multiple(self._log_scores if by_logs else self._tsallis_scores, finest, bounds)

    def held_out(self, multiple: float) -> np.ndarray:
        """Each row's log density from the others."""
        return self._logs(np.array([multiple]), leave_out=True)[0][0]

    def _logs(self, multiples: np.ndarray, leave_out: bool) -> np.ndarray:
        """Shape (2, multiples, rows): the logs of the sizes, and the signs."""
        profile = self.kernel.profile if leave_out else self.kernel.convolved
        found = np.empty((2, len(multiples), len(self.parts[0].sample.points)))
        for part in self.parts:
            found[..., part.scored] = part.logs(profile, multiples[:, None] ** self.free, leave_out)
        return found

    def _tsallis_scores(self, multiples: np.ndarray) -> np.ndarray:
        (square, signs), (held_out, held_out_signs) = (
            self._logs(multiples, leave_out) for leave_out in (False, True)
        )
        top, weights = max(square.max(), held_out.max()), self.parts[0].sample.weights
        squares = signs * np.exp(square - top)
        return (squares - 2 * held_out_signs * np.exp(held_out - top)) @ weights

    def _log_scores(self, multiples: np.ndarray) -> np.ndarray:
        logs, weights = self._logs(multiples, leave_out=True)[0], self.parts[0].sample.weights
        return -np.array(
            [np.maximum(own, quantile(own, weights, TRIMMED)) @ weights for own in logs]
        )


def _is_better(logs: np.ndarray, others: np.ndarray, sample: Data) -> bool:
    """By the mean gain in log density, clipped so that outliers do not decide it."""
    gains, weights = logs - others, sample.weights
    low, high = quantiles(gains, weights, TRIMMED, 1 - TRIMMED)
    return weights @ np.clip(gains, low, high) > 0


def _reconciled(points: np.ndarray) -> np.ndarray:
    """With values that differ only by rounding made equal, so that they count as ties."""
    dtypes = (rounding.shared_precision([own], [rounding.FLOAT64]) for own in points.T)
    return np.vstack([*map(rounding.reconciled, points.T[:, None], dtypes)]).T


def _thinned(sample: Data, most: int) -> Data:
    return sample.thinned(most, np.random.default_rng(0))[1]
