"""The data's quantiles along each axis, and the coordinates that they define."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import normal_quantiles
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner.view import Coordinates
from jaxbreg.estimators.padded import padded

MIXES = 8
KNOTS, COMMON_VALUES, GAPS = 256, 64, 12
LEVELS = np.sin(np.linspace(0, np.pi / 2, 160)) ** 2  # of the quantiles, closer towards the ends
CELLS = 2 * KNOTS


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """Some of the values on an axis, its knots, which cut it into cells.

    Cell 2i lies below knot i, and cell 2i + 1 is that knot.
    """

    slot: int  # among the view's axes
    charge: float  # minus the log of its prior probability
    knots: np.ndarray
    scores: np.ndarray  # the normal scores of their middle ranks
    edges: np.ndarray  # (cells + 1,) halfway between the data's values
    rows: np.ndarray  # (cells,) how many lie in each
    unordered: bool = False

    @classmethod
    def of(
        cls, slot: int, charge: float, values: np.ndarray, pool: Pool, ends: Sequence[int]
    ) -> "Axis":
        """From a value for each of the pool's rows. `ends` are rows that must be knots."""
        distinct, tie = np.unique(values, return_inverse=True)
        rows = np.bincount(tie[is_original(tie, pool.origins)])
        mass = np.bincount(tie, pool.mixture)
        below, kept = np.cumsum(mass), np.arange(len(distinct))
        if len(distinct) >= KNOTS:
            # Off the round numbers, where rounding would decide between two values.
            quantiles = np.searchsorted(below, LEVELS * (below[-1] - 3e-9) + 1e-9)
            common = np.flatnonzero(is_common(rows, rows.sum()))
            common = common[np.argsort(-rows[common], kind="stable")[:COMMON_VALUES]]
            widths = np.diff(distinct / 2)
            widths /= widths.max()
            sizes = widths.round(6) * np.sqrt(np.abs(np.minimum(below, 1 - below)[:-1]))
            gaps = np.argpartition(-sizes, GAPS)[:GAPS]
            kept = np.unique(np.r_[quantiles, common, gaps, gaps + 1, tie[ends]])
        ranks = np.clip((below - mass / 2)[kept] / below[-1], 0, 1)
        scores = normal_quantiles(ranks)
        between = np.r_[-np.inf, distinct[1:] / 2 + distinct[:-1] / 2, np.inf]
        firsts = np.r_[0, np.c_[kept, kept + 1].ravel(), len(distinct)]
        in_cells = np.diff(np.r_[0, rows.cumsum()][firsts])
        return cls(slot, charge, distinct[kept], scores, between[firsts], in_cells)

    @property
    def common(self) -> np.ndarray:
        """The knots that many rows share, the commonest first."""
        rows = self.rows[1::2]
        count = np.count_nonzero(is_common(rows, self.rows.sum()))
        return np.argsort(-rows, kind="stable")[: min(count, COMMON_VALUES)]

    def bins(self, most: int) -> np.ndarray:
        """Each cell's bin, ascending. They hold like numbers of rows, as far as ties allow."""
        # A common value needs only one bin, so it counts for no more than that.
        share = self.rows / self.rows.sum()
        for _ in range(8):
            share = np.minimum(share / share.sum(), 1 / most)
        middles = (share.cumsum() - share / 2) / share.sum()
        if np.count_nonzero(self.rows) <= most:
            return np.maximum(np.cumsum(self.rows > 0) - 1, 0)
        return np.minimum(middles * most + 1e-9, most - 1).astype(int)


def is_common(rows: np.ndarray, total: int) -> np.ndarray:
    return rows > max(2, total / 4000)


def slots_for(columns: int) -> int:
    """The length of the padded columns, the constant included."""
    return max(8, 1 << columns.bit_length())


def coordinates_of(
    scaling: Scaling,
    bulk: Bulk,
    mixes: Sequence[np.ndarray],
    quantiles: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Coordinates:
    """`quantiles` has the knots and scores of each column that varies, and then of each mix."""
    varying = scaling.varying
    d, slots = len(varying), slots_for(len(varying))
    own = slice(1, d + 1)

    def in_slots(values: np.ndarray, fill: float = 0) -> np.ndarray:
        found = np.full(slots, fill, values.dtype)
        found[own] = values
        return found

    whitening = np.zeros((slots, slots))
    whitening[own, own] = bulk.whitening
    directions = padded(np.reshape([*map(in_slots, mixes)], (-1, slots)), max(MIXES, len(mixes)))
    longest = max([KNOTS - 1, *(len(knots) for knots, _ in quantiles)])
    shape = slots + len(directions), 1 << longest.bit_length()
    knots, scores = np.full(shape, np.inf), np.zeros(shape)
    places = [*range(1, d + 1), *range(slots, slots + len(mixes))]
    for slot, (values, ranked) in zip(places, quantiles, strict=True):
        knots[slot, : len(values)], scores[slot, : len(values)] = values, ranked
    return Coordinates(
        in_slots(varying.astype(np.int32)),
        in_slots(scaling.centre[varying]),
        in_slots(scaling.spread[varying], np.inf),
        in_slots(bulk.mean),
        whitening,
        np.asarray(bulk.reach),
        directions,
        knots,
        scores,
    )
