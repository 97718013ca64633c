"""The features that a log density ratio is linear in, made from a stretch's own ranks."""

import enum
import itertools
from typing import NamedTuple

import numpy as np

from jaxbreg.core.thinning import some_of
from jaxbreg.data.ranks import middle_ranks

WAVES = {2: 6, 20: 4}  # of each column, for up to this many columns
PAIRED_COLUMNS, PAIRED_WAVE_COLUMNS = 20, 4
PRINCIPAL_AXES, AXIS_ROWS = 8, 4096
CLIPPED_SHARE = 0.1  # of the values, at each end
SPARSE_CODES = 12  # for each row
RIDGE = 0.03


class Kind(enum.Enum):
    """Of feature. Each makes one model."""

    RANKS = enum.auto()
    SQUARES = enum.auto()  # of normal scores
    WAVES = enum.auto()  # cosines of ranks, for any shape
    CLIPPED_VALUES = enum.auto()  # unlike ranks, they show how wide a jump is
    PRODUCTS = enum.auto()  # of two columns' normal scores
    WAVE_PRODUCTS = enum.auto()  # for dependence that is not correlation


class Features(NamedTuple):
    """Values (k, n), each of mean 0 and variance 1 or all 0. The moments come first."""

    values: np.ndarray
    kinds: dict[Kind, slice]
    sources: np.ndarray  # (2, k): the moments whose dependence in time each one shares

    @property
    def moments(self) -> np.ndarray:
        """Every column's ranks, and then every column's squares."""
        return self.values[: self.kinds[Kind.SQUARES].stop]


class Stretch(NamedTuple):
    """Consecutive rows of a series, as values (d, n) and as whole numbers in the same order."""

    values: np.ndarray
    codes: np.ndarray
    axes: np.ndarray | None  # whose products stand in for the columns', if those are too many

    @classmethod
    def of(cls, columns: np.ndarray) -> "Stretch":
        codes = np.array([np.unique(own, return_inverse=True)[1] for own in columns])
        axes = None
        if len(columns) > PAIRED_COLUMNS:
            ranks = _standardise(_ranks(codes[:, some_of(codes.shape[1], AXIS_ROWS)]))
            axes = np.linalg.eigh(ranks @ ranks.T)[1][:, -PRINCIPAL_AXES:].T
        return cls(columns / 2, codes, axes)  # halves, whose differences cannot overflow

    @property
    def rows(self) -> int:
        return self.values.shape[1]

    def between(self, start: int, end: int) -> "Stretch":
        return Stretch(self.values[:, start:end], self.codes[:, start:end], self.axes)

    def features(self) -> Features:
        d, n = self.values.shape
        ranks = _ranks(self.codes)
        # Nearly the normal quantiles, and quicker.
        scores = _standardise(np.log(ranks / (1 - ranks)) + 5 * ranks)
        count = next((own for most, own in WAVES.items() if d <= most), 0)
        orders = np.arange(1, count + 1, dtype=np.float32)
        waves = np.cos(np.pi * orders[:, None, None] * ranks)
        each = np.tile(np.arange(d), (2, 1))
        if self.axes is None:
            factors, pairs = scores, np.array(np.triu_indices(d, 1))
            paired = pairs
        else:
            factors, pairs = self.axes @ scores, np.array(np.triu_indices(len(self.axes)))
            paired = np.abs(self.axes).argmax(1)[pairs]
        made = {
            Kind.RANKS: (ranks, each),
            Kind.SQUARES: (scores * scores, d + each),
            Kind.WAVES: (waves.reshape(-1, n), d + np.tile(each, len(waves))),
            Kind.CLIPPED_VALUES: (_clipped(self.values, ranks), each),
            Kind.PRODUCTS: (factors[pairs[0]] * factors[pairs[1]], d + paired),
        }
        if d <= PAIRED_WAVE_COLUMNS:
            products = waves[[0, 1, 1]][:, pairs[0]] * waves[[1, 0, 1]][:, pairs[1]]
            made[Kind.WAVE_PRODUCTS] = products.reshape(-1, n), d + np.tile(pairs, 3)
        parts, sources = zip(*made.values(), strict=True)
        ends = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        kinds = {kind: slice(a, b) for kind, (a, b) in zip(made, ends, strict=True) if a < b}
        values = _standardise(np.concatenate(parts, dtype=np.float32))
        return Features(values, kinds, np.hstack(sources))


class FeatureSet(NamedTuple):
    """Some standardised features, and a matrix that decorrelates them but for a ridge."""

    features: slice
    whitening: np.ndarray
    freedom: float  # the sum of the whitened features' variances

    @classmethod
    def of(cls, features: slice, values: np.ndarray) -> "FeatureSet":
        """From the values of those features alone."""
        k, n = values.shape
        correlation = (values @ values.T).astype(float) / n
        ridge = RIDGE + np.trace(correlation) / n
        whitening = np.linalg.inv(np.linalg.cholesky(correlation + ridge * np.eye(k)))
        freedom = float(k - ridge * np.square(whitening).sum())
        return cls(features, whitening.astype(np.float32), max(freedom, 1))


def _ranks(codes: np.ndarray) -> np.ndarray:
    """Middle ranks over n. Counting is quicker than sorting, unless the codes are far apart."""
    n, ranks = codes.shape[1], np.empty(codes.shape, np.float32)
    for own, column in zip(ranks, codes, strict=True):
        if column.max() > SPARSE_CODES * max(n, 256):
            column = np.unique(column, return_inverse=True)[1]
        own[:] = middle_ranks(np.bincount(column))[column]
    return np.minimum(ranks, 1 - 1e-7)


def _clipped(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """From 0 to 1."""
    low, high = (
        np.take_along_axis(values, np.abs(ranks - share).argmin(1, keepdims=True), 1)
        for share in (CLIPPED_SHARE, 1 - CLIPPED_SHARE)
    )
    return (np.clip(values, low, high) - low) / np.where(high > low, high - low, 1)


def _standardise(values: np.ndarray) -> np.ndarray:
    """In place. What is constant but for rounding becomes 0."""
    values -= values.mean(1, keepdims=True)
    variances = np.vecdot(values, values) / values.shape[1]
    values *= ((variances > 1e-8) / np.sqrt(variances + 1e-18))[:, None]
    return values
