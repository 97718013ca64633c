"""A kernel density estimate's discrete columns: categories, and whether a cell holds a number.

Their kernel keeps a row's own value with the chance 1 − λ, and otherwise draws one by the column's
frequencies. It is Aitchison and Aitken's (1976), but for those frequencies, which keep each
column's shares as they are. So within a stratum, which is one value of every discrete column, the
estimate is a plain one of reweighted rows, in the columns that hold numbers there.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.rows import Data
from jaxbreg.estimators.density.kernel_average import KernelAverage, LogKernelAverage
from jaxbreg.estimators.fitted import evaluate
from jaxbreg.estimators.padded import padded

#: λ is chosen by so many steps of the EM algorithm, on the pairs of so many points and rows.
STEPS, SCORED_POINTS, PAIRED_ROWS = 20, 200, 2000

Sums = Callable[[KernelAverage, np.ndarray], np.ndarray]
exact = functools.partial(evaluate, tile=32)  # a stratum may have few points


class Layout(NamedTuple):
    """Which encoded columns (d,) are discrete, and which are numbers that a flag follows."""

    discrete: np.ndarray
    flagged: np.ndarray

    @classmethod
    def of(cls, encoding: Encoding) -> "Layout":
        discrete, flagged = np.zeros((2, len(encoding.names)), bool)
        for field in encoding.fields:
            first, *flag = encoding.places[field.name]
            discrete[first], discrete[flag] = field.kind in ("text", "identifier"), True
            flagged[first] = bool(flag)
        return cls(discrete, flagged)

    def gaps(self, points: np.ndarray) -> np.ndarray:
        """Which cells (m, d) of the columns of numbers hold none."""
        return self.flagged & (np.roll(points, -1, -1) != 0)

    def filled(self, sample: Data) -> Data:
        """With a draw from its column in each gap, so that the filling makes no spike."""
        if not self.flagged.any():
            return sample
        points, rng = sample.points.copy(), np.random.default_rng(0)
        for column, gaps in zip(points.T, self.gaps(points).T, strict=True):
            if gaps.any() and not gaps.all():
                weights = sample.weights[~gaps]
                column[gaps] = rng.choice(column[~gaps], gaps.sum(), p=weights / weights.sum())
        return sample._replace(points=points)

    def for_choosing(self, sample: Data) -> Data:
        """The rows to choose a bandwidth by: the complete ones, if they can stand for all."""
        if not self.flagged.any():
            return sample
        gaps = self.gaps(sample.points)
        complete = gaps.sum(1) == 0
        if complete.all() or not complete.any():
            return sample
        has_number = (~gaps & ~self.discrete).any(1)
        varies = np.ptp(sample.points[complete], axis=0)[~self.discrete].all()
        are_most = 2 * sample.weights @ complete >= sample.weights @ has_number
        return sample.only(complete if varies and are_most else has_number)


class Stratum(NamedTuple):
    rows: np.ndarray  # the indices of the points that lie in it
    log_share: float
    density: KernelAverage | None  # of the columns that hold numbers, if any do
    numbers: np.ndarray  # the points, in those columns


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Strata:
    """A density with discrete columns. It works on the host, as its points are a table's rows."""

    average: KernelAverage  # with every column; a discrete one's bandwidth is its λ
    layout: Layout
    codes: np.ndarray  # (n, k): each row's discrete values
    size: float

    def describe(self, names: Sequence[str]) -> str:
        return self.average.describe(names)

    def __call__(self, points: Any, sums: Sums = exact) -> Any:
        found = np.empty(len(points))
        for rows, log_share, density, numbers in self._split(points):
            found[rows] = np.exp(log_share) * (sums(density, numbers) if density else 1)
        return found

    def log(self, points: np.ndarray) -> np.ndarray:
        found = np.empty(len(points))
        for rows, log_share, density, numbers in self._split(points):
            found[rows] = log_share + (exact(LogKernelAverage(density), numbers) if density else 0)
        return found

    def _split(self, points: np.ndarray) -> Iterator[Stratum]:
        average, layout = self.average, self.layout
        weights, smoothing = average.weights[: len(self.codes)], average.scaling.spread
        smoothing, log_weights = smoothing[layout.discrete], np.log(weights)
        marginal = functools.cache(lambda *columns: average.marginal(np.array(columns)))
        keys, inverse = np.unique(points[:, layout.discrete], axis=0, return_inverse=True)
        for i, key in enumerate(keys):
            rows, same = np.flatnonzero(inverse == i), self.codes == key
            # The values that no row has count as one more row, so that their logarithm is finite.
            counts = np.where(same.any(0), self.size * (weights @ same), 1)
            drawn = smoothing * counts / (self.size + 1)
            logs = log_weights + same @ np.log1p((1 - smoothing) / drawn)
            own = np.exp(logs - logs.max())
            log_share = np.log(drawn).sum() + logs.max() + np.log(own.sum())
            columns = np.flatnonzero(~layout.gaps(points[rows[0]]) & ~layout.discrete)
            density = None
            if len(columns):
                own = padded(own / own.sum(), len(average.weights))
                density = dataclasses.replace(marginal(*columns), weights=own)
            yield Stratum(rows, log_share, density, points[np.ix_(rows, columns)])


def best_smoothing(sample: Data, layout: Layout, widths: np.ndarray) -> np.ndarray:
    """The discrete columns' λ with the best leave-one-out log score, for these bandwidths (d,)."""
    rng = np.random.default_rng(0)
    _, rows = sample.thinned(PAIRED_ROWS, rng)
    scored, some = rows.thinned(SCORED_POINTS, rng)
    # A product of Gaussians stands in for the numbers' kernel.
    logs = np.tile(np.log(rows.weights), (len(scored), 1))
    has_number = ~layout.gaps(some.points) & ~layout.discrete
    for j in np.flatnonzero(has_number.any(0)):
        with np.errstate(over="ignore"):
            gaps = np.abs(some.points[:, j, None] - rows.points[:, j]) / widths[j]
        logs -= has_number[:, j, None] * np.minimum(gaps, 1e3) ** 2 / 2
    logs[np.arange(len(scored)), scored] += np.log(
        np.maximum(1 - rows.observation_share[scored], 1e-300)
    )
    own = some.points[:, layout.discrete]
    same = (own[:, None] == rows.points[:, layout.discrete]).astype(np.float32)
    shares, smoothing = rows.weights @ same, np.full(own.shape[1], 0.5)
    for _ in range(STEPS):
        odds = (1 - smoothing) / (smoothing * shares)
        joint = logs + np.einsum("mnk,mk->mn", same, np.log1p(odds, dtype=same.dtype))
        chances = np.exp(joint - joint.max(1, keepdims=True), dtype=same.dtype)
        matched = (chances[:, None] @ same)[:, 0] / chances.sum(1, keepdims=True)
        kept = some.weights @ (matched * odds / (1 + odds))
        smoothing = np.clip(1 - kept, 1 / (rows.size + 1), 1)
    # Smoothing adds a fixed number of rows to a stratum, so its odds fall as the rows grow.
    added = smoothing * rows.size
    return added / (added + (1 - smoothing) * sample.size)
