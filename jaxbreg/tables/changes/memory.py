"""The dependence between rows, which makes a mean vary more than their number suggests."""

from typing import NamedTuple

import numpy as np

from jaxbreg.tables.changes.autoregression import CLEAR_LEAD, TINY, Autoregression, with_past
from jaxbreg.tables.changes.features import Features, FeatureSet

CHANGE_COST = 3.5  # nats, when steps compete with an autoregression
LEAST_GAIN = 4.0  # nats, of an autoregression over a constant
# A serial correlation shows dependence at the first number of standard errors. That rises to the
# second, by one for each lead of this many nats that steps have over an autoregression.
STANDARD_ERRORS, NATS_AN_ERROR = (2.0, 4.0), 40.0
LEAST_CORRELATION = 0.04  # a few missed changes give less
OWN_SHARE = 0.4  # of a column's variance. With less, the rest is what other columns predict.
NOISY = 0.25  # a correlation at lag 1, below which a column may hide a drift
PARTS, PART_ROWS = 7, 50
FEWEST_BLOCKS, BLOCK_GROWTH, BLOCK_ERRORS = 20, 4, 1.5


class Memory(NamedTuple):
    """For each of the features' moments, its long-run variance over its variance within segments.

    A missed change looks like dependence, and more are then missed. So the first and finest
    segmentation decides which moments are `dependent`. A later one adds a moment only if its steps
    fit clearly worse than an autoregression.
    """

    inflation: np.ndarray
    dependent: np.ndarray
    moments: np.ndarray
    smooth_cost: np.ndarray  # of an autoregression with no change

    @classmethod
    def of(cls, features: Features, changes: list[int], outer: "Memory | None") -> "Memory":
        """A part of a series has at least the dependence of the `outer` whole."""
        moments, n = features.moments.copy(), features.values.shape[1]
        dependent, correlation, smooth_cost = _dependence(moments, changes)
        # Noise that columns share can hide a slow drift between them.
        free = np.flatnonzero(correlation[: len(moments) // 2] < NOISY)
        tied, own_parts = _own_parts(moments[free])
        if len(tied := free[tied]):
            moments[tied] = own_parts
            drifts, own, smooth_cost[tied] = _dependence(own_parts, changes)
            dependent[tied] |= drifts
            correlation[tied] = np.maximum(correlation[tied], own)
        # Less half a standard error, or noise alone would raise it for independent rows.
        inflation = np.maximum(_inflation(correlation - 0.5 / n**0.5), 1)
        if outer is not None:
            dependent |= outer.dependent
            inflation = np.maximum(inflation, outer.inflation * outer.dependent)
        return cls(_shared(inflation), dependent, moments, smooth_cost).updated(changes)

    @property
    def rows(self) -> int:
        return self.moments.shape[1]

    def updated(self, changes: list[int]) -> "Memory":
        """From an AR(1) fit to the sums of blocks of rows, of whichever length gives the most."""
        lead = _lead_of_steps(self.moments, changes, self.smooth_cost)
        if not (dependent := _shared(self.dependent | (lead < -CLEAR_LEAD))).any():
            return self
        sums, segments = residuals(self.moments[dependent], changes), len(changes) + 1
        squares = np.vecdot(sums, sums) + TINY
        found = _inflation(_correlation(sums, 1, segments))
        while (blocks := sums.shape[1] // BLOCK_GROWTH) >= max(FEWEST_BLOCKS, 2 * segments):
            sums = np.sum([sums[:, i::BLOCK_GROWTH][:, :blocks] for i in range(BLOCK_GROWTH)], 0)
            correlation = _correlation(sums, 1, segments)
            own = np.vecdot(sums, sums) / squares * _inflation(correlation)
            found = np.maximum(found, own * (correlation > BLOCK_ERRORS / blocks**0.5))
        inflation = self.inflation.copy()
        inflation[dependent] = np.maximum(inflation[dependent], found)
        return self._replace(inflation=_shared(inflation), dependent=dependent)

    def by_feature(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """`inflation` and `dependent`. A product forgets as soon as either of its columns does."""
        return self.inflation[features.sources].min(0), self.dependent[features.sources].all(0)


def _own_parts(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which standardised values the others mostly predict, and those ones' residuals, scaled."""
    whitening = FeatureSet.of(slice(None), values).whitening
    precision = whitening.T @ whitening
    tied = np.flatnonzero((np.diag(precision) * OWN_SHARE > 1) & values.any(1))
    left = precision[tied] @ values
    return tied, left / left.std(1, keepdims=True)


def _dependence(values: np.ndarray, changes: list[int]) -> tuple[np.ndarray, ...]:
    """Whether each is more than steps and independent noise.

    Also its correlation at lag 1, and the cost of an autoregression.
    """
    k, n = values.shape
    smooth_cost = np.array([Autoregression.of(with_past(own)).cost for own in values])
    left = residuals(values, changes)
    lead = _lead_of_steps(values, changes, smooth_cost)
    # Neither one noisy segment nor the rows around a missed change may decide alone.
    left /= np.sqrt(np.repeat(*_segment_means(left * left, changes), axis=1) + TINY)
    count = min(max(n // PART_ROWS, 1), PARTS)
    parts, segments = left[:, : n - n % count].reshape(k, count, -1), (len(changes) + 1) / count
    # A part without events has constant residuals, so its variance is taken as at least 1.
    lag_1, lag_2 = (
        np.sort(_correlation(parts, lag, segments, 1))[:, count // 4 : count - count // 4].mean(1)
        for lag in (1, 2)
    )
    errors = np.clip(STANDARD_ERRORS[0] + lead / NATS_AN_ERROR, *STANDARD_ERRORS)
    correlated = np.maximum(lag_1, lag_2) > np.maximum(errors / n**0.5, LEAST_CORRELATION)
    return correlated | (lead < 0), lag_1, smooth_cost


def residuals(values: np.ndarray, changes: list[int]) -> np.ndarray:
    return values - np.repeat(*_segment_means(values, changes), axis=1)


def _lead_of_steps(values: np.ndarray, changes: list[int], smooth_cost: np.ndarray) -> np.ndarray:
    """In nats, over an autoregression. A step that does little for a feature costs it as little."""
    n = values.shape[1]
    means, lengths = _segment_means(values, changes)
    squares = np.maximum(n - np.square(means) @ lengths, TINY * n)
    gains = np.diff(means) ** 2 / (1 / lengths[1:] + 1 / lengths[:-1]) * n / (2 * squares[:, None])
    steps = n / 2 * np.log(squares) + np.minimum(gains, CHANGE_COST).sum(1)
    lead = np.maximum(smooth_cost - steps, smooth_cost + LEAST_GAIN - n / 2 * np.log(n))
    return np.where(values.any(1), lead, np.inf)


def _segment_means(values: np.ndarray, changes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """And the segments' lengths."""
    lengths = np.diff([0, *changes, values.shape[1]])
    return np.add.reduceat(values, [0, *changes], axis=1) / lengths.astype(values.dtype), lengths


def _correlation(left: np.ndarray, lag: int, segments: float, least: float = TINY) -> np.ndarray:
    """Of residuals, with what they lose by having each segment's mean taken out."""
    n = left.shape[-1]
    squares = np.maximum(np.vecdot(left, left), least * n)
    found = np.vecdot(left[..., lag:], left[..., :-lag]) / squares
    return np.clip(found + (segments * (1 + found) + 2 * found) / np.float64(n), 0, 1 - 1 / n)


def _inflation(correlation: np.ndarray) -> np.ndarray:
    return (1 + correlation) / (1 - correlation)


def _shared(by_moment: np.ndarray) -> np.ndarray:
    """A stay in a tail or at any other value lasts as long as the level's memory."""
    return np.maximum.accumulate(by_moment.reshape(2, -1)).ravel()
