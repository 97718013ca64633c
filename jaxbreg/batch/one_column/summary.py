"""Preparation of one-column replicates in NumPy, which needs no compiling for each size.

Every array has a row for each replicate. A summary is a weighted sample of about a hundred points
on which a smooth function has very nearly the mean that it has on the full sample.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.core.numerics.arrays import HALF_WEIGHT
from jaxbreg.core.standardise import SD_PER_MAD, SD_PER_MEAN_DEVIATION
from jaxbreg.core.thinning import some_of

# The summary interpolates on panels of Chebyshev nodes around the middle. Points reach the
# nodes through the first three moments of narrow bins. Points beyond the panels are kept.
PANELS = 7
PANEL_WIDTH = 1.6  # robust standard deviations
NODES = 16
BINS = 128

PROBES = 127  # rows from which the panels are first placed


class Replicates(NamedTuple):
    """Finite points (R, n), and weights (R, n) that sum to 1, or None for equal ones."""

    points: np.ndarray
    weights: np.ndarray | None


def cleaned(points: np.ndarray, weights: np.ndarray | None) -> tuple[Replicates, np.ndarray]:
    """The host's version of `Rows.of`, and whether each replicate was finite. Others become 0."""
    finite = np.ones(len(points), bool)
    if weights is not None:
        stand_in = np.take_along_axis(points, weights.argmax(1, keepdims=True), 1)
        points = np.where(weights != 0, points, stand_in)
        total = weights.sum(1, keepdims=True, dtype=float)
        finite = np.isfinite(total[:, 0]) & (total[:, 0] > 0)
        weights = np.where(finite[:, None], weights / total, 1 / points.shape[1])
    finite &= np.isfinite(points).all(1)
    if not finite.all():
        points = np.where(finite[:, None], points, 0)
    return Replicates(points, weights), finite


class Summary(NamedTuple):
    """Summaries padded to a common length, their own lengths, and the samples' exact margins."""

    rows: Replicates
    lengths: np.ndarray
    median: np.ndarray  # (R, 1), as is spread
    spread: np.ndarray


def summarise(sample: Replicates) -> Summary:
    """The panels are placed by a few rows. Their bins then bracket the medians, which is far
    quicker than a selection.
    """
    probes = np.sort(sample.points[:, some_of(sample.points.shape[1], PROBES)]).astype(float)
    low, centre, high = (probes[:, [probes.shape[1] * k // 4]] for k in (1, 2, 3))
    guess = SD_PER_MAD * (high - low) / 2
    rows, lengths, masses = _on_panels(sample, centre, guess)
    median, spread = _margins(sample, masses, centre, PANEL_WIDTH * guess / BINS)
    good = (abs(median - centre) <= spread) & (guess <= 1.8 * spread) & (spread <= 1.8 * guess)
    if not good.all():
        centre, guess = np.where(good, (centre, guess), (median, spread))
        rows, lengths, _ = _on_panels(sample, centre, guess)
    return Summary(rows, lengths, median, spread)


def _margins(
    sample: Replicates, masses: np.ndarray, centre: np.ndarray, bin_width: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The host's version of `Margins.of`, given the weight in each bin around `centre`."""
    points, weights = sample
    if weights is not None and weights.min() < 0:
        weights = np.maximum(weights, 0)
        weights /= weights.sum(1, keepdims=True)
    totals, radii = masses.cumsum(1), np.arange(BINS)
    middle = (totals <= HALF_WEIGHT).sum(1, keepdims=True)
    first = centre + bin_width * (middle - masses.shape[1] / 2)
    median = _median(points, weights, first, first + bin_width)

    below, above = (
        np.take_along_axis(totals, ends.clip(0, totals.shape[1] - 1), 1)
        for ends in (middle - radii - 1, middle + radii)
    )
    radius = (above - below <= HALF_WEIGHT).sum(1, keepdims=True)
    deviations = points - median
    np.abs(deviations, out=deviations)
    spread = SD_PER_MAD * _median(
        deviations, weights, (radius - 1) * bin_width, (radius + 1) * bin_width
    )
    if not spread.all():
        mean = np.average(deviations, 1, weights, keepdims=True)
        spread = np.where(spread > 0, spread, SD_PER_MEAN_DEVIATION * mean)
    return median, spread.astype(median.dtype)


def _median(values: np.ndarray, weights: np.ndarray | None, low: Any, high: Any) -> np.ndarray:
    """The first value past half the weight. It is quick if that lies from `low` up to `high`."""
    count, n = values.shape

    def share(chosen: np.ndarray) -> np.ndarray:
        total = np.count_nonzero(chosen, 1) / n if weights is None else np.vecdot(weights, chosen)
        return total[:, None]

    under, over = values < low, values >= high
    below = share(under)
    inside = np.flatnonzero(~(under | over))
    masses = np.full(len(inside), 1 / n) if weights is None else weights.ravel()[inside]
    row = inside // n
    beneath = below + np.bincount(row, masses, count)[:, None] <= HALF_WEIGHT
    missed = (below > HALF_WEIGHT) | beneath
    if missed.any():  # no value is beyond a NaN
        return _median(values, weights, *np.where(missed, np.nan, (low, high)))

    column = np.arange(len(row)) - np.searchsorted(row, np.arange(count))[row]
    found = np.full((count, column.max() + 1), np.inf, values.dtype)
    shares = np.zeros(found.shape)
    found[row, column], shares[row, column] = values.ravel()[inside], masses
    order = found.argsort()
    totals = below + np.take_along_axis(shares, order, 1).cumsum(1)
    rank = (totals <= HALF_WEIGHT).sum(1, keepdims=True)
    return np.take_along_axis(found, np.take_along_axis(order, rank.clip(max=column.max()), 1), 1)


def _on_panels(
    sample: Replicates, centre: np.ndarray, spread: np.ndarray
) -> tuple[Replicates, np.ndarray, np.ndarray]:
    """The summaries, their lengths, and the weight in each bin."""
    points, weights = sample
    count, n = points.shape
    bins = PANELS * BINS
    width = PANEL_WIDTH * spread.astype(float)

    # The first and last bins catch the points to keep.
    position = np.subtract(points, centre, dtype=float)
    position *= BINS / np.maximum(width, 1e-300)
    position += bins / 2 + 1
    all_inside = position.min() >= 1 and position.max() < bins + 1
    kept_at = np.flatnonzero(False if all_inside else ~((position >= 1) & (position < bins + 1)))
    position.flat[kept_at] = np.where(position.flat[kept_at] < 1, 0, bins + 1)
    cell = position.astype(np.intp)
    offset = np.subtract(position, cell, out=position).ravel()
    cell += (bins + 2) * np.arange(count)[:, None]
    cell = cell.ravel()

    # As the parts of a complex number, two moments are added up in one pass.
    mass = 1.0 if weights is None else weights.ravel()
    higher = np.empty(len(offset), complex)
    np.multiply(np.multiply(mass, offset, out=higher.real), offset, out=higher.imag)
    nodes, shares = _interpolation()
    node_weights = np.zeros((count, PANELS, NODES))
    moments = [np.zeros((count, bins + 2), kind) for kind in (float, complex)]
    for amount, moment, share in zip((mass, higher), moments, shares, strict=True):
        np.add.at(moment.ravel(), cell, amount)
        # One product for each replicate, or its rounding would depend on the size of the chunk.
        node_weights += moment[:, 1:-1].view(float).reshape(count, PANELS, -1) @ share

    row = kept_at // n
    kept = np.bincount(row, minlength=count)
    column = len(nodes) + np.arange(len(row)) - (kept.cumsum() - kept)[row]
    summary_points = centre.astype(float).repeat(len(nodes) + kept.max(), 1)
    summary_points[:, : len(nodes)] += width * nodes
    summary_points[row, column] = points[row, kept_at % n]
    summary_weights = np.zeros_like(summary_points)
    summary_weights[:, : len(nodes)] = node_weights.reshape(count, -1)
    summary_weights[row, column] = 1 if weights is None else weights[row, kept_at % n]
    if weights is None:
        summary_weights /= n
        moments[0] /= n
    return Replicates(summary_points, summary_weights), len(nodes) + kept, moments[0]


@functools.cache
def _interpolation() -> tuple[np.ndarray, list[np.ndarray]]:
    """All nodes, in panel widths; and a node's share of each bin's mass and higher moments."""
    chebyshev = np.polynomial.chebyshev
    nodes = chebyshev.chebpts1(NODES)
    # Within a bin, stand in for each Lagrange polynomial with a quadratic in the offset.
    offsets = (chebyshev.chebpts1(3) + 1) / 2
    probes = 2 * (np.arange(BINS) + offsets[:, None]) / BINS - 1
    to_lagrange = np.linalg.inv(chebyshev.chebvander(nodes, NODES - 1))
    values = chebyshev.chebvander(probes, NODES - 1) @ to_lagrange
    shares = np.tensordot(np.linalg.inv(np.vander(offsets, increasing=True)), values, 1)
    every_node = np.add.outer(np.arange(PANELS) - (PANELS - 1) / 2, nodes / 2).ravel()
    return every_node, [shares[0], shares[1:].swapaxes(0, 1).reshape(2 * BINS, NODES)]
