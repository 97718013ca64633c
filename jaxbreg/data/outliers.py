"""Removing the outliers of a sample."""

import numbers

import numpy as np

from jaxbreg.core.standardise import OUTLIER_SDS
from jaxbreg.data.ranks import quantile, quantiles
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import Bulk, Scaling


def without_outliers(sample: Data, contamination: float | str) -> tuple[Data, float]:
    """The rest of the sample, and the share set aside, which is at most `contamination`."""
    most = 0.5 if contamination == "auto" else contamination
    if not isinstance(most, numbers.Real) or not 0 <= float(most) <= 0.5:
        raise ValueError(f'contamination is a share from 0 to 0.5, or "auto"; got {most!r}.')
    if not most:
        return sample, 0.0
    sample = sample.expanded()
    points, weights, *_ = sample
    z = Scaling.of(points, weights, if_tied=0.25)(points)
    bulk = Bulk.of(z, weights)
    # A rare category is not far, however small its column's variance.
    bulk = bulk._replace(deviations=np.maximum(bulk.deviations, 1))
    white = np.abs(bulk.whiten(z))
    # Among many columns, the whole row's distance would hide one extreme cell.
    distances = np.maximum(
        _relative_to_limit(bulk.distances(z), weights, bulk.reach),
        _relative_to_limit(white.max(1, initial=0), weights, OUTLIER_SDS + 2),
    )
    farthest = np.argsort(-distances)[: np.count_nonzero(distances > 1)]
    aside = np.zeros(len(points), bool)
    aside[farthest] = np.cumsum(weights[farthest]) <= float(most) * (1 + 1e-7)  # float32's rounding
    return sample.only(~aside), float(weights[aside].sum())


def _relative_to_limit(distances: np.ndarray, weights: np.ndarray, least: float) -> np.ndarray:
    """Distances over the outlier limit, which is `least` unless a long tail raises it."""
    limit = max(least, quantile(distances, weights))
    for _ in range(10):
        inside = distances <= limit
        middle, high = quantiles(distances[inside], weights[inside], 0.5, 0.95)
        limit = max(limit, middle + 3 * (high - middle))
    return distances / limit
