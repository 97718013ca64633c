"""The data's quantiles along each axis, and the coordinates that they define."""

import dataclasses

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, equal_bins, middle_ranks, normal_quantiles
from jaxbreg.data.scaling import Bulk, Scaling
from jaxbreg.estimators.learner.view import Coordinates
from jaxbreg.estimators.padded import padded

MIXES = 8  # The view has room for this many directions besides the columns.
KNOTS, COMMON_VALUES, GAPS = 256, 64, 12
#: The quantiles' levels are closer towards the ends, where the normal scores change fastest.
LEVELS = np.sin(np.linspace(0, np.pi / 2, 160)) ** 2
CELLS = 2 * KNOTS


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    """Some of the values on an axis, its knots, which cut it into cells.

    Cell 2i lies below knot i, and cell 2i + 1 is that knot.

    Attributes:
        slot: its place among the view's axes.
        cost: minus the logarithm of its prior probability.
        scores: the normal scores of the knots' middle ranks.
        edges: (cells + 1,), halfway between the data's values.
        rows: how many lie in each cell.
        unordered: whether its values are categories.
    """

    slot: int
    cost: float
    knots: np.ndarray
    scores: np.ndarray
    edges: np.ndarray
    rows: np.ndarray
    unordered: bool = False

    @classmethod
    def of(
        cls, slot: int, cost: float, values: np.ndarray, pool: Pool, unordered: bool = False
    ) -> "Axis":
        """From a value for each of the pool's rows.

        If the values are many, the knots are quantiles, the commonest values, both sides of the
        widest gaps, and each sample's extremes. A step can then end exactly where the data does.
        """
        distinct, mass, tie = Ranking.of(values, pool.mixture)
        rows = np.bincount(tie[is_original(tie, pool.origins)])
        below, kept = np.cumsum(mass), np.arange(len(distinct))
        if len(distinct) >= KNOTS:
            # The levels avoid round numbers, where rounding would decide between two values.
            quantiles = np.searchsorted(below, LEVELS * (below[-1] - 3e-9) + 1e-9)
            common = np.flatnonzero(is_common(rows, rows.sum()))
            common = common[np.argsort(-rows[common], kind="stable")[:COMMON_VALUES]]
            widths = np.diff(distinct / 2)
            widths /= widths.max()
            sizes = widths.round(6) * np.sqrt(np.abs(np.minimum(below, 1 - below)[:-1]))
            gaps = np.argpartition(-sizes, GAPS)[:GAPS]
            ends = [end(part) for part in pool.by_sample(tie) for end in (np.min, np.max)]
            kept = np.unique(np.r_[quantiles, common, gaps, gaps + 1, ends])
        scores = normal_quantiles(middle_ranks(mass)[kept].clip(0, 1))
        between = np.r_[-np.inf, distinct[1:] / 2 + distinct[:-1] / 2, np.inf]
        firsts = np.r_[0, np.c_[kept, kept + 1].ravel(), len(distinct)]
        in_cells = np.diff(np.r_[0, rows.cumsum()][firsts])
        return cls(slot, cost, distinct[kept], scores, between[firsts], in_cells, unordered)

    @property
    def common(self) -> np.ndarray:
        """The knots that many rows share, the commonest first."""
        rows = self.rows[1::2]
        count = np.count_nonzero(is_common(rows, self.rows.sum()))
        return np.argsort(-rows, kind="stable")[: min(count, COMMON_VALUES)]

    def bins(self, most: int) -> np.ndarray:
        """Each cell's bin, ascending. They hold like numbers of rows, as far as ties allow."""
        if np.count_nonzero(self.rows) <= most:
            return np.maximum(np.cumsum(self.rows > 0) - 1, 0)
        # A common value needs only one bin, so it counts for no more than that.
        share = self.rows / self.rows.sum()
        for _ in range(8):
            share = np.minimum(share / share.sum(), 1 / most)
        return equal_bins(middle_ranks(share), most).astype(int)


def is_common(rows: np.ndarray, total: int) -> np.ndarray:
    """Whether values have enough of the rows for a step of their own to be detectable."""
    return rows > max(2, total / 4000)


def slots_for(columns: int) -> int:
    """The length of the padded columns, the constant included."""
    return max(8, 1 << columns.bit_length())


def coordinates_of(
    scaling: Scaling, bulk: Bulk, columns: list[Axis], mixes: list[tuple[np.ndarray, Axis]]
) -> Coordinates:
    """For the columns that vary, and for mixes of them, each with its direction."""
    varying = scaling.varying
    d, slots = len(varying), slots_for(len(varying))

    def in_slots(values: np.ndarray, fill: float = 0) -> np.ndarray:
        return np.pad(values, (1, slots - d - 1), constant_values=fill)

    directions = np.reshape([in_slots(direction) for direction, _ in mixes], (-1, slots))
    knots, scores = np.full((slots + MIXES, KNOTS), np.inf), np.zeros((slots + MIXES, KNOTS))
    for axis in columns + [axis for _, axis in mixes]:
        used = axis.slot, slice(len(axis.knots))
        knots[used], scores[used] = axis.knots, axis.scores
    return Coordinates(
        in_slots(varying.astype(np.int32)),
        in_slots(scaling.centre[varying]),
        in_slots(scaling.spread[varying], np.inf),
        in_slots(bulk.mean),
        in_slots(bulk.whitening),
        np.asarray(bulk.reach),
        padded(directions, MIXES),
        knots,
        scores,
    )
