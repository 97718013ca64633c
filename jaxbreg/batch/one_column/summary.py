"""Preparation of one-column replicates in NumPy, which needs no compiling for each size.

Every array has a row for each replicate. A summary is a weighted sample of about a hundred points
on which a smooth function has very nearly the mean that it has on the full sample.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxbreg.core.standardise import HALF, SD_PER_MAD, SD_PER_MEAN_DEVIATION

# The summary interpolates on panels of Chebyshev nodes around the median. Points reach the
# nodes through the first three moments of narrow bins. Points beyond the panels are kept.
PANELS = 7
PANEL_WIDTH = 1.6  # robust standard deviations
NODES = 16
BINS = 128

PROBES = 127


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


def margins(sample: Replicates) -> tuple[np.ndarray, np.ndarray]:
    """The host's version of `Margins.of`: medians and spreads, each (R, 1)."""
    points, weights = sample
    if weights is not None:
        weights = np.maximum(weights, 0)
        weights /= weights.sum(1, keepdims=True)
    deviations = points.copy()
    centre = _median(deviations, weights)
    deviations -= centre
    spread = SD_PER_MAD * _median(np.abs(deviations, out=deviations), weights)
    if not spread.all():
        mean = np.average(deviations, 1, weights, keepdims=True)
        spread = np.where(spread > 0, spread, SD_PER_MEAN_DEVIATION * mean)
    return centre, spread.astype(centre.dtype)


def _median(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The first value past half the weight. Without weights, this reorders the values."""
    if weights is not None:
        return _weighted_median(values, weights)
    middle = values.shape[1] // 2
    values.partition(middle)
    return values[:, [middle]]


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Bisection among a few values brackets it, and only the bracket is sorted."""
    count, n = values.shape
    probes = np.sort(values[:, :: -(-n // PROBES)])
    edges = np.hstack([np.full((count, 1), -np.inf), probes, np.full((count, 1), np.nan)])

    def reaching(edge: np.ndarray) -> np.ndarray:
        return values >= np.take_along_axis(edges, edge, 1)  # none reaches the last, not even ∞

    low, high = np.zeros((count, 1), int), np.full((count, 1), edges.shape[1] - 1)
    below = np.zeros((count, 1))
    while (high - low).max() > 1:
        middle = (low + high) // 2
        share = np.vecdot(weights, ~reaching(middle))[:, None]
        low, high = np.where(share <= HALF, (middle, high), (low, middle))
        below = np.where(share <= HALF, share, below)

    inside = np.flatnonzero(reaching(low) & ~reaching(high) & (weights > 0))
    row = inside // n
    column = np.arange(len(row)) - np.searchsorted(row, np.arange(count))[row]
    found = np.full((count, column.max() + 1), np.inf, values.dtype)
    found[row, column] = values.ravel()[inside]
    masses, order = np.zeros(found.shape), found.argsort(kind="stable")
    masses[row, column] = weights.ravel()[inside]
    middle = (below + np.take_along_axis(masses, order, 1).cumsum(1) <= HALF).sum(1, keepdims=True)
    last = np.bincount(row)[:, None] - 1
    return np.take_along_axis(found, np.take_along_axis(order, np.minimum(middle, last), 1), 1)


def summarise(
    sample: Replicates, centre: np.ndarray, spread: np.ndarray
) -> tuple[Replicates, np.ndarray]:
    """Each replicate's summary, padded to a common length, and the lengths without padding."""
    points, weights = sample
    count, n = points.shape
    bins = PANELS * BINS
    width = PANEL_WIDTH * spread.astype(float)

    # Bin 0 catches the points to keep.
    position = np.subtract(points, centre, dtype=float)
    position *= BINS / np.maximum(width, 1e-300)
    position += bins / 2 + 1
    all_inside = position.min() >= 1 and position.max() < bins + 1
    kept_at = np.flatnonzero(False if all_inside else ~((position >= 1) & (position < bins + 1)))
    position.flat[kept_at] = 0
    cell = position.astype(np.intp)
    offset = np.subtract(position, cell, out=position).ravel()
    cell += (bins + 1) * np.arange(count)[:, None]
    cell = cell.ravel()

    # As the parts of a complex number, two moments are added up in one pass.
    mass = 1.0 if weights is None else weights.ravel()
    higher = np.empty(len(offset), complex)
    np.multiply(np.multiply(mass, offset, out=higher.real), offset, out=higher.imag)
    nodes, shares = _interpolation()
    node_weights = np.zeros((count, PANELS, NODES))
    for amount, share in zip((mass, higher), shares, strict=True):
        moments = np.zeros((count, bins + 1), np.result_type(amount, float))
        np.add.at(moments.ravel(), cell, amount)
        # One product for each replicate, or its rounding would depend on the size of the chunk.
        node_weights += moments[:, 1:].view(float).reshape(count, PANELS, -1) @ share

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
    return Replicates(summary_points, summary_weights), len(nodes) + kept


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
