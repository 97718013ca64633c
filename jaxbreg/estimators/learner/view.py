"""The coordinates that terms are functions of.

An axis is a column, or one of a few mixes of the standardised columns. Axis 0 is the constant,
and the columns are padded, so that few shapes need compiling.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import floats_as
from jaxbreg.data.copies import is_original
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import ROUNDING, Ranking, equal_bins, middle_ranks, normal_quantiles
from jaxbreg.estimators.padded import rounded_up

#: The systems of `View.lifted`.
CLIPPED, FADED, RANKED = range(3)
MIXES = 8  # The view has room for this many directions besides the columns.
FEWEST_SLOTS = 8  # Columns are padded to at least this many, so narrow tables share a compilation.
KNOTS = 256  # An axis has fewer knots than this.
CELLS = 2 * KNOTS
LAST_PLACE = 2.35  # Places lie within this distance of 0. Saved files assume it.
MOST_COMMON = 64  # So many common values get knots and steps, which leaves room for the quantiles.
GAPS = 12  # So many of the widest gaps give an axis knots.
#: The quantiles' levels are closer towards the ends, where the normal scores change fastest.
LEVELS = np.sin(np.linspace(0, np.pi / 2, 160)) ** 2


class Coordinates(NamedTuple):
    columns: Any  # (C,) the place of each among the points' columns
    centre: Any  # (C,)
    spread: Any  # (C,), infinite for the constant and for padding
    mean: Any  # (C,) of the standardised bulk
    whitening: Any  # (C, C)
    reach: Any  # the whitened distance at which the bulk ends
    mixes: Any  # (A − C, C)
    knots: Any  # (A, K) ascending values on each axis, padded with infinity to a power of 2
    scores: Any  # (A, K) their normal scores

    @classmethod
    def of(
        cls,
        columns: np.ndarray,
        centre: np.ndarray,
        spread: np.ndarray,
        mean: np.ndarray,
        whitening: np.ndarray,
        reach: float,
        mixes: np.ndarray,
        knots: Sequence[np.ndarray],
        scores: Sequence[np.ndarray],
    ) -> Self:
        """From the same fields with no constant and no padding."""
        d, first_mix = len(columns), slots_for(len(columns))
        slots, around = np.r_[1 : d + 1, first_mix : first_mix + len(mixes)], (1, first_mix - d - 1)
        room = max(MIXES, len(mixes))
        shape = first_mix + room, 1 << max([KNOTS - 1, *map(len, knots)]).bit_length()
        return cls(
            np.pad(columns.astype(np.int32), around),
            np.pad(centre, around),
            np.pad(spread, around, constant_values=np.inf),
            np.pad(mean, around),
            np.pad(whitening, around),
            np.asarray(reach),
            np.pad(mixes, [(0, room - len(mixes)), around]),
            in_slots(knots, slots, np.full(shape, np.inf)),
            in_slots(scores, slots, np.zeros(shape)),
        )

    @property
    def slots(self) -> np.ndarray:
        """The place of each axis among the padded ones."""
        return np.flatnonzero(np.isfinite(self.knots[:, 0])).astype(np.int32)

    def __call__(self, points: Any) -> "View":
        """The view of points (n, d)."""
        return view_of(self, points.T[self.columns])

    def label(self, name: str, axes: Iterable[int]) -> tuple[str, tuple[int, ...]]:
        """A term's name, and its axes as columns of the points. A mix is −1."""
        return name, tuple(int(self.columns[i]) if i < len(self.columns) else -1 for i in axes)


class View(NamedTuple):
    """Rows in each system of coordinates.

    Attributes:
        values: (A, n). Columns keep their units, so that a tie stays exact.
        cells: (A, n). Cell 2i lies below knot i, and cell 2i + 1 is that knot.
        places: (A, n). Normal scores with their tails drawn in, so that kernels are finest
            where the rows are.
        lifted: (3, C, n). The whitened rows with far ones clipped to the bulk's edge; the same,
            fading to 0 beyond it; and the normal scores. Each has the constant as row 0.
    """

    values: Array
    cells: Array
    places: Array
    lifted: Array


def slots_for(columns: int) -> int:
    """The length of the padded columns, the constant included."""
    return rounded_up(columns + 1, FEWEST_SLOTS)


def in_slots(rows: Sequence[np.ndarray], slots: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The table, with each of these rows written at the start of its slot."""
    for slot, row in zip(slots, rows, strict=True):
        table[slot, : len(row)] = row
    return table


def take(table: Array, index: Array) -> Array:
    """The table's entries at indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def lookup(tables: Array, index: Array) -> Array:
    """Each row of `index` (A, n) in its own row of `tables` (A, K)."""
    starts = tables.shape[1] * jnp.arange(len(tables), dtype=index.dtype)
    return take(tables.ravel(), starts[:, None] + index)


@partial(jit, serial=True)
def view_of(coordinates: Coordinates, columns: Array) -> View:
    _, centre, spread, mean, whitening, reach, mixes, knots, scores = floats_as(
        columns.dtype, coordinates
    )
    far = float(jnp.finfo(columns.dtype).max) ** 0.25  # Whitened squares stay finite.
    z = jnp.clip((columns / 2 - centre[:, None] / 2) / spread[:, None] * 2, -far, far)
    white = whitening @ (z - mean[:, None])
    distance = jnp.sqrt(jnp.maximum(jnp.ones_like(mean) @ jnp.square(white) / reach**2, 1))[None]
    values = jnp.concatenate([columns, mixes @ z])
    cells, ranked = _locate(knots, scores, values)
    is_constant = jnp.arange(len(z))[:, None] == 0
    clipped = jnp.where(is_constant, 1, white / distance)
    systems = clipped, clipped * jnp.maximum(3 - 2 * distance, 0), is_constant + ranked[: len(z)]
    return View(values, cells, LAST_PLACE * jnp.tanh(ranked / 2), jnp.stack(systems))


def _locate(knots: Array, scores: Array, values: Array) -> tuple[Array, Array]:
    """The values' cells, and their scores by linear interpolation."""

    def bisect(turn: Array, below: Array) -> Array:
        step = jnp.int32(knots.shape[1] // 2) >> turn.astype(jnp.int32)
        return below + step * (lookup(knots, below + step - 1) < values)

    turns = knots.shape[1].bit_length() - 1
    below = lax.fori_loop(0, turns, bisect, jnp.zeros(values.shape, jnp.int32))
    before = jnp.maximum(below - 1, 0)
    low, high, first, last = (lookup(of, at) for of in (knots, scores) for at in (before, below))
    inside = ((gap := high / 2 - low / 2) > 0) & (high < jnp.inf)
    share = jnp.where(inside, values / 2 - low / 2, 0) / jnp.where(inside, gap, 1)
    return 2 * below + (high == values), first + share * (last - first)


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
            quantiles = np.searchsorted(below, LEVELS * (below[-1] - 3 * ROUNDING) + ROUNDING)
            common = np.flatnonzero(is_common(rows, rows.sum()))
            common = common[np.argsort(-rows[common], kind="stable")[:MOST_COMMON]]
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

    @cached_property
    def common(self) -> np.ndarray:
        """The knots that many rows share, the commonest first."""
        rows = self.rows[1::2]
        count = np.count_nonzero(is_common(rows, self.rows.sum()))
        return np.argsort(-rows, kind="stable")[: min(count, MOST_COMMON)]

    def bins(self, most: int) -> np.ndarray:
        """Each cell's bin, ascending. They hold like numbers of rows, as far as ties allow."""
        if np.count_nonzero(self.rows) <= most:
            return np.maximum(np.cumsum(self.rows > 0) - 1, 0)
        # A common value needs only one bin, so it counts for no more than a bin's rows.
        descending = np.sort(self.rows)[::-1]
        left = descending[::-1].cumsum()[::-1]  # These remain once each commoner one has a bin.
        in_bin = (left[:most] / np.arange(most, 0, -1)).min()
        return equal_bins(middle_ranks(np.minimum(self.rows, in_bin)), most).astype(int)


def is_common(rows: np.ndarray, total: int) -> np.ndarray:
    """Whether values have enough of the rows for a step of their own to be detectable."""
    return rows > max(2, total / 4000)
