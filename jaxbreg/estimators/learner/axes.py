"""An axis's cells between the data's quantiles, and the ranges of cells where a fit is worst."""

import dataclasses

import numpy as np

from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import Ranking, equal_bins, middle_ranks, normal_quantiles
from jaxbreg.estimators.learner.view import CELLS, KNOTS

COMMON_VALUES, GAPS = 64, 12  # At most this many of each give an axis knots.
#: The quantiles' levels are closer towards the ends, where the normal scores change fastest.
LEVELS = np.sin(np.linspace(0, np.pi / 2, 160)) ** 2
MOST_STEPS = 8
PER_STEP = 1.5  # Each step costs this many nats more, since smooth differences are commoner.
FURTHER_GAIN = 3  # A further step must gain this many nats beyond its cost.
#: The scan tries intervals of these numbers of cells, and the best is then refined.
SPANS = np.unique(np.geomspace(1, CELLS / 2, 14).astype(int))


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


def edge_cost(axis: Axis) -> float:
    """Neighbouring knots make like steps, so an edge costs less than a choice among them all."""
    return 0.75 * np.log(len(axis.knots) + 1)


def best_intervals(excess: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One Newton step's gain on a good interval of each axis (A, cells), and where it ends."""
    excess, variance = (part.cumsum(1).astype(np.float32) for part in (excess, variance))
    whole = variance[:, -1:] + np.float32(1e-9)
    gains = np.square(excess) / (2 * (variance - variance * variance / whole) + 2)
    for span in SPANS[excess.shape[1] > SPANS]:
        inside = variance[:, span:] - variance[:, :-span]
        of_span = np.square(excess[:, span:] - excess[:, :-span])
        of_span /= 2 * (inside - inside * inside / whole) + 2
        np.maximum(gains[:, span:], of_span, out=gains[:, span:])
    return gains.max(1), gains.argmax(1) + 1


def intervals(axis: Axis, cells: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, float]:
    """The best range of cells and any others that gain more than their cost, and that cost.

    `cells` has each one's excess of x over what a fit expects, and its variance. `observed` has its
    counts of x and of y.
    """
    (excess, variance), last = cells, len(axis.rows)
    sums = np.stack([excess, variance, observed[0] - excess, observed[1] + excess])[:, :last]
    per_edge = edge_cost(axis) * np.isfinite(axis.edges)
    ranges: list[tuple[int, int]] = []
    cost = axis.cost
    while len(ranges) < MOST_STEPS:
        # Refit the constant on the rows that are left.
        sums += np.outer([-1, 0, 1, -1], sums[1] * sums[0].sum() / (sums[1].sum() + 1e-9))
        sums[2:] = np.maximum(sums[2:], 0)
        (gain,), (end,) = best_intervals(sums[:1], sums[1:2])
        other = _best_end(sums, end, per_edge)
        low, high = sorted((other, _best_end(sums, other, per_edge)))
        is_one_cut = not per_edge[[low, high]].all()
        if is_one_cut and 2 * sums[1, low:high].sum() > sums[1].sum():  # Take the smaller side.
            low, high = (0, low) if per_edge[low] else (high, last)
        step_cost = PER_STEP + per_edge[[low, high]].sum()
        if ranges and gain < step_cost + FURTHER_GAIN:
            break
        ranges.append((low, high))
        cost += step_cost
        sums[:, low:high] = 0
    return np.array(ranges), cost


def _best_end(sums: np.ndarray, start: int, per_edge: np.ndarray) -> int:
    """The other end of the best interval from `start`.

    It maximises the binomial likelihood, since a Newton step understates what one stray row costs
    in an interval that is otherwise pure.
    """
    below = np.c_[np.zeros(3), sums[[0, 2, 3]].cumsum(1)]
    inside = (below - below[:, start, None]) * np.sign(np.arange(below.shape[1]) - start)
    gains = -per_edge
    for excess, of_x, of_y in inside, below[:, -1:] - inside:
        for change, expected in (excess, np.abs(of_x) + 0.01), (-excess, np.abs(of_y) + 0.01):
            observed = np.maximum(expected + change, 1e-9)
            gains = gains + observed * np.log(observed / expected)
    return int(gains.argmax())
