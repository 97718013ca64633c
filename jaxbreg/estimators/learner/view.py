"""The coordinates that terms are functions of.

An axis is a column, or one of a few mixes of the standardised columns. Axis 0 is the constant,
and the columns are padded, so that few shapes need compiling.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import floats_as
from jaxbreg.estimators.features import places_of, take

#: The systems of `View.lifted`.
CLIPPED, FADED, RANKED = range(3)
MIXES = 8  # The view has room for this many directions besides the columns.
KNOTS = 256  # An axis has fewer knots than this.
CELLS = 2 * KNOTS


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
        places: (A, n). Normal scores with their tails drawn in.
        lifted: (3, C, n). The whitened rows with far ones clipped to the bulk's edge; the same,
            fading to 0 beyond it; and the normal scores. Each has the constant as row 0.
    """

    values: Array
    cells: Array
    places: Array
    lifted: Array


def slots_for(columns: int) -> int:
    """The length of the padded columns, the constant included."""
    return max(8, 1 << columns.bit_length())


def in_slots(rows: Sequence[np.ndarray], slots: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The table, with each of these rows written at the start of its slot."""
    for slot, row in zip(slots, rows, strict=True):
        table[slot, : len(row)] = row
    return table


def lookup(tables: Array, index: Array) -> Array:
    """Each row of `index` (A, n) in its own row of `tables` (A, K)."""
    starts = tables.shape[1] * jnp.arange(len(tables), dtype=index.dtype)
    return take(tables.ravel(), starts[:, None] + index)


@partial(jit, serial=True)
def view_of(coordinates: Coordinates, columns: Array) -> View:
    _, centre, spread, mean, whitening, reach, mixes, knots, scores = floats_as(
        columns.dtype, coordinates
    )
    far = float(jnp.finfo(columns.dtype).max) ** 0.25  # whitened squares stay finite
    z = jnp.clip((columns / 2 - centre[:, None] / 2) / spread[:, None] * 2, -far, far)
    white = whitening @ (z - mean[:, None])
    distance = jnp.sqrt(jnp.maximum(jnp.ones_like(mean) @ jnp.square(white) / reach**2, 1))[None]
    values = jnp.concatenate([columns, mixes @ z])
    cells, ranked = _locate(knots, scores, values)
    is_constant = jnp.arange(len(z))[:, None] == 0
    clipped = jnp.where(is_constant, 1, white / distance)
    systems = clipped, clipped * jnp.maximum(3 - 2 * distance, 0), is_constant + ranked[: len(z)]
    return View(values, cells, places_of(ranked), jnp.stack(systems))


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
