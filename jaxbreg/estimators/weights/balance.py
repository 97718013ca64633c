"""How far apart two weighted samples are in each column's mean."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.rows import Data

COMMON_CATEGORIES = 30  # Rarer categories have too few rows for their shares to be matched.


class Margin(NamedTuple):
    """An encoded column, or the indicator of one category in it, with the target's mean of it.

    `spread` is the target's standard deviation or, where that is 0, the source's.
    """

    field: str
    column: int
    category: float  # This is the category's code, or NaN for the column itself.
    mean: float = 0.0
    spread: float = 1.0

    def __call__(self, points: np.ndarray) -> np.ndarray:
        column = points[:, self.column]
        values = column if np.isnan(self.category) else column == self.category
        return (values - self.mean) / self.spread


def varying_margins(encoding: Encoding, source: Data, target: Data) -> Iterator[Margin]:
    """The values, flags and common categories that vary."""
    for field, places in zip(encoding.fields, encoding.places.values(), strict=True):
        if field.kind == "text":
            codes = [*list(field.codes.values())[:COMMON_CATEGORIES], field.fill]
            margins = [Margin(field.name, places[0], code) for code in codes]
        else:
            margins = [Margin(field.name, j, np.nan) for j in places]
        for margin in margins:
            middle = np.median(margin(target.points))
            x, y = margin(source.points) - middle, margin(target.points) - middle
            # In units of the largest value, no square can overflow.
            if unit := max(np.abs(x).max(), np.abs(y).max()):
                x, y = x / unit, y / unit
                spread = _deviation(y, target.weights) or _deviation(x, source.weights) or 1
                mean = middle + unit * (target.weights * y).sum()
                yield margin._replace(mean=mean, spread=unit * spread)


def _deviation(values: np.ndarray, weights: np.ndarray) -> float:
    centred = values - (weights * values).sum()
    return float(np.sqrt((weights * centred**2).sum())) if np.ptp(values) else 0.0


def balance(
    encoding: Encoding, source: Data, target: Data, ratios: np.ndarray
) -> dict[str, tuple[float, float]]:
    """Each field's largest standardised mean difference, before and after. The largest is first."""
    largest = {name: np.zeros(2) for name in encoding.places}
    for margin in varying_margins(encoding, source, target):
        values = source.weights * margin(source.points)
        gaps = np.abs([values.sum(), (values * ratios).sum()])
        largest[margin.field] = np.maximum(largest[margin.field], gaps)
    names = sorted(largest, key=lambda name: -largest[name][0])
    return {name: (float(largest[name][0]), float(largest[name][1])) for name in names}


def reweighted_size(source: Data, ratios: np.ndarray) -> float:
    """The effective size of the source once its weights are multiplied by these ratios."""
    weights = ratios * source.weights
    if source.are_counts:  # Each of a row's observations has the row's ratio.
        return float(source.size * weights.sum() ** 2 / (weights * ratios).sum())
    return source.size_with(weights)
