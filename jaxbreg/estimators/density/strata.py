"""A kernel density estimate's discrete columns: categories, and whether a cell holds a number.

Their kernel keeps a row's own value with the chance 1 − λ, and otherwise draws one by the column's
frequencies. It is Aitchison and Aitken's (1976), but for those frequencies, which keep each
column's shares as they are. So within a stratum, which is one value of every discrete column, the
estimate is a plain one of reweighted rows, in the columns that hold numbers there.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.rows import Data
from jaxbreg.estimators.density.kernel_average import KernelAverage
from jaxbreg.estimators.density.smoothing import AnyArray
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.padded import padded

EM_STEPS = 20  # The score is flat near the best λ, so the EM algorithm need not converge.
EM_POINTS, EM_ROWS = 200, 2000  # Each step reads every pair of these, so they bound its time.
STRATUM_TILE = 32  # A stratum may have few points, so they are evaluated in small tiles.


class ColumnRoles(NamedTuple):
    """Which encoded columns (d,) are discrete, and which are numbers that a flag follows."""

    discrete: np.ndarray
    flagged: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding) -> "ColumnRoles":
        discrete, flagged = np.zeros((2, len(encoding.names)), bool)
        for field in encoding.fields:
            first, *flag = encoding.places[field.name]
            discrete[first], discrete[flag] = field.kind in ("text", "identifier"), True
            flagged[first] = bool(flag)
        return cls(discrete, flagged)

    def has_number(self, points: np.ndarray) -> np.ndarray:
        """Which cells (m, d) hold a number."""
        return ~self.discrete & ~(self.flagged & (np.roll(points, -1, -1) != 0))

    def filled(self, sample: Data) -> Data:
        """The sample with each missing number drawn from its column, so that none makes a spike."""
        if not self.flagged.any():
            return sample
        points, rng = sample.points.copy(), random_stream()
        for column, present in zip(points.T, self.has_number(points).T, strict=True):
            if present.any() and not present.all():
                chances = sample.weights[present] / sample.weights[present].sum()
                column[~present] = rng.choice(column[present], np.sum(~present), p=chances)
        return sample._replace(points=points)

    def for_bandwidth(self, sample: Data) -> Data:
        """The rows to choose a bandwidth by: the complete ones, if they can stand for all."""
        if not self.flagged.any():
            return sample
        present = self.has_number(sample.points)[:, ~self.discrete]
        complete, partial = present.all(1), present.any(1)
        if complete.all() or not complete.any():
            return sample
        varies = np.ptp(sample.points[complete], axis=0)[~self.discrete].all()
        are_most = 2 * sample.weights @ complete >= sample.weights @ partial
        return sample.only(np.where(varies and are_most, complete, partial))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Strata:
    """A density with discrete columns. It works on the host, as its points are a table's rows."""

    average: KernelAverage  # It has every column. A discrete column's bandwidth is its λ.
    roles: ColumnRoles
    codes: np.ndarray  # These (n, k) are each row's discrete values.
    size: float

    def describe(self, names: Sequence[str]) -> str:
        return self.average.describe(names)

    def __call__(self, points: AnyArray, by_fft: bool = False) -> Any:
        """The density (m,) at points (m, d), or its logarithm if the average is `in_logs`."""
        points, in_logs = np.asarray(points), self.average.in_logs
        marginal = functools.cache(lambda *columns: self.average.marginal(np.array(columns)))
        log_shares, within = np.empty(len(points)), np.full(len(points), 0.0 if in_logs else 1.0)
        strata, of_point = np.unique(points[:, self.roles.discrete], axis=0, return_inverse=True)
        for i, stratum in enumerate(strata):
            members = np.flatnonzero(of_point == i)
            log_shares[members], weights = self._log_share_and_weights(stratum)
            if len(columns := np.flatnonzero(self.roles.has_number(points[members[0]]))):
                density = dataclasses.replace(marginal(*columns), weights=weights)
                at = points[np.ix_(members, columns)]
                within[members] = (
                    density.by_fft(at) if by_fft else evaluate(density, at, STRATUM_TILE)
                )
        return log_shares + within if in_logs else np.exp(log_shares) * within

    @functools.cached_property
    def _log_weights(self) -> np.ndarray:
        return np.log(self.average.weights[: len(self.codes)])

    def _log_share_and_weights(self, stratum: np.ndarray) -> tuple[float, np.ndarray]:
        """The log probability of these discrete values (k,), and the rows' weights given them."""
        weights, same = self.average.weights, self.codes == stratum
        smoothing = self.average.scaling.spread[self.roles.discrete]
        # The values that no row has count as one more row, so that their logarithm is finite.
        counts = np.where(same.any(0), self.size * (weights[: len(same)] @ same), 1)
        drawn = smoothing * counts / (self.size + 1)
        logs = self._log_weights + same @ np.log1p((1 - smoothing) / drawn)
        relative = np.exp(logs - logs.max())
        log_share = np.log(drawn).sum() + logs.max() + np.log(relative.sum())
        return log_share, padded(relative / relative.sum(), len(weights))


def best_smoothing(sample: Data, roles: ColumnRoles, widths: np.ndarray) -> np.ndarray:
    """The discrete columns' λ with the best leave-one-out log score, for these bandwidths (d,)."""
    rng = random_stream()
    _, rows = sample.thinned(EM_ROWS, rng)
    places, scored = rows.thinned(EM_POINTS, rng)
    # A product of Gaussians stands in for the numbers' kernel.
    logs = np.tile(np.log(rows.weights), (len(places), 1))
    has_number = roles.has_number(scored.points)
    for j in np.flatnonzero(has_number.any(0)):
        with np.errstate(over="ignore"):
            gaps = np.abs(scored.points[:, j, None] - rows.points[:, j]) / widths[j]
        logs -= has_number[:, j, None] * np.minimum(gaps, 1e3) ** 2 / 2
    left_in = np.maximum(1 - rows.observation_share[places], 1e-300)
    logs[np.arange(len(places)), places] += np.log(left_in)
    codes = scored.points[:, roles.discrete]
    same = (codes[:, None] == rows.points[:, roles.discrete]).astype(np.float32)
    shares, smoothing = rows.weights @ same, np.full(codes.shape[1], 0.5)
    for _ in range(EM_STEPS):
        odds = (1 - smoothing) / (smoothing * shares)
        joint = logs + np.einsum("mnk,mk->mn", same, np.log1p(odds, dtype=same.dtype))
        chances = np.exp(joint - joint.max(1, keepdims=True), dtype=same.dtype)
        matched = (chances[:, None] @ same)[:, 0] / chances.sum(1, keepdims=True)
        kept = scored.weights @ (matched * odds / (1 + odds))
        smoothing = np.clip(1 - kept, 1 / (rows.size + 1), 1)
    # Smoothing adds a fixed number of rows to a stratum, so its odds fall as the rows grow.
    added = smoothing * rows.size
    return added / (added + (1 - smoothing) * sample.size)
