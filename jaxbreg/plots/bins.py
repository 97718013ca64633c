"""A histogram's scale and bins, chosen so that no bin holds most of a sample."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.data.ranks import quantile
from jaxbreg.data.rows import Data

#: A linear scale is crowded if one of so many bins holds this share, with the rows off the axis.
TRIAL_BINS, CROWDED = 30, 0.15
MOST_BINS, FEW_VALUES = 60, 100
GAIN = 1.4  # by how much another scale must lower that share
TAIL, REACH = 0.002, 1.5  # the axis ends at this quantile, or so many interdecile ranges out


class Scale(NamedTuple):
    """One of matplotlib's scales. A unit of "log", or of "asinh" far from 0, is a factor of 10."""

    name: str = "linear"
    width: float = 1.0  # of the part of "asinh" that is nearly linear

    def __call__(self, values: np.ndarray) -> np.ndarray:
        if self.name == "asinh":
            return np.arcsinh(values / self.width) / np.log(10)
        return np.log10(values) if self.name == "log" else values

    def inverse(self, places: np.ndarray) -> np.ndarray:
        if self.name == "asinh":
            return self.width * np.sinh(places * np.log(10))
        return 10.0**places if self.name == "log" else places

    def spaced(self, first: float, last: float, count: int) -> np.ndarray:
        low, high = self(np.array([first, last]))
        return self.inverse(np.linspace(low, high, count))


class HistogramBins(NamedTuple):
    """Edges that are evenly spaced on a scale, as far as the values' rounding allows."""

    scale: Scale
    edges: np.ndarray
    step: float  # to which the values are rounded, or 0

    @classmethod
    def of(cls, samples: Sequence[Data], may_bend: bool) -> "HistogramBins":
        """For samples of one column, with two values or more between them."""
        values = np.unique(np.concatenate([sample.points for sample in samples]))
        step, scale = _step(values), Scale()

        def crowding(scale: Scale, count: int = TRIAL_BINS) -> np.ndarray:
            edges = _edges(samples, scale, step, count)
            shares = [np.histogram(p[:, 0], edges, weights=w)[0] for p, w, *_ in samples]
            return np.array([own.max() + 1 - own.sum() for own in shares])

        if may_bend and (linear := crowding(scale).mean()) > CROWDED:
            bent = [Scale("log")]
            if values[0] <= step / 2:
                sizes = np.abs(np.concatenate([sample.points for sample in samples]))
                bent = [Scale("asinh", w) for w in np.quantile(sizes[sizes > 0], [0.05, 0.2, 0.5])]
            best = min(bent, key=lambda scale: crowding(scale).mean())
            scale = best if GAIN * crowding(best).mean() < linear else scale
        count = int(np.clip(round(min(sample.size for sample in samples)) ** 0.5, 10, MOST_BINS))
        while count < MOST_BINS and crowding(scale, count).max() > 2 * CROWDED:
            count = min(count * 3 // 2, MOST_BINS)  # one sample may be much the narrower
        return cls(scale, _edges(samples, scale, step, count), step)

    @property
    def widths(self) -> np.ndarray:
        return np.diff(self.scale(self.edges))

    @property
    def grid(self) -> np.ndarray:
        return self.scale.spaced(self.edges[0], self.edges[-1], 400)

    @property
    def values(self) -> np.ndarray:
        """Those that the data could hold, if they are few, or else the grid."""
        if np.ptp(self.edges) <= FEW_VALUES * self.step:
            return np.arange(self.edges[0] + self.step / 2, self.edges[-1], self.step)
        return self.grid


def _step(values: np.ndarray) -> float:
    """The spacing of a lattice that holds all the sorted values, or 0."""
    gaps = np.diff(values)
    multiples = gaps / gaps.min()
    if multiples.max() < 1e9 and np.abs(multiples - multiples.round()).max() < 0.01:
        return float(np.ptp(values) / multiples.round().sum())
    return float(not (values % 1).any() and np.abs(values).max() < 1e12)


def _edges(samples: Sequence[Data], scale: Scale, step: float, count: int) -> np.ndarray:
    """Without far tails. A bin holds a whole number of steps, or its neighbours would alternate."""
    ends = []
    for points, weights, *_ in samples:
        places = scale(points[:, 0])
        low, high, least, most = (quantile(places, weights, q) for q in (0.1, 0.9, TAIL, 1 - TAIL))
        reach = REACH * (high - low) or np.inf
        ends += [max(least, low - reach), min(most, high + reach)]
    values = np.concatenate([sample.points[:, 0] for sample in samples])
    inside = values[(scale(values) >= min(ends)) & (scale(values) <= max(ends))]
    inside = inside if len(inside) and np.ptp(inside) else values
    first, last = inside.min() - step / 2, inside.max() + step / 2
    if step and scale.name == "linear":
        width = step * np.ceil(round((last - first) / step) / count)
        return first + width * np.arange(np.ceil((last - first) / width - 1e-6) + 1)
    edges = scale.spaced(first, last, count + 1)
    edges[[0, -1]] = first, last
    return np.unique(first + step * np.round((edges - first) / step) if step else edges)
