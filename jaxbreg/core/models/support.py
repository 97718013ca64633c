"""Where a density lives, and the quadrature rules that follow from that.

Each column's support is the image of the real line, on which nodes are laid evenly in asinh. For an
interval that gives the double-exponential rules of Takahasi and Mori (1974), whose nodes crowd
towards the ends and so integrate a pole there.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.sample import Sample

#: (low, high) with None for no end, "counts", a list of values, or one of these for each column.
SupportLike: TypeAlias = str | ArrayLike | Sequence["SupportLike | float | None"] | None

REACH = 9.0  # Nodes reach sinh of this many widths from their centre, enough for a Cauchy's tails.
COUNTS_REACH = 4.0  # Counts need less, since their tails are short in logarithms.
WIDER = 1.15  # The alternative rule, which checks the first, has this multiple of its reach.
END_MARGIN = 16  # A cautious rule stays this many times as far from an end.


@dataclasses.dataclass(frozen=True)
class Interval:
    """One column's values between two ends, which may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    is_discrete = False

    def __str__(self) -> str:
        return f"the interval from {self.low:g} to {self.high:g}"

    def nearest(self, x: Array) -> Array:
        return x.clip(self.low, self.high)

    def to_line(self, x: Array) -> Array:
        """The place of each value on the line. A value at an end is moved just inside."""
        if self == REAL:
            return x
        first, last = self.inner_ends(x.dtype)
        x = jnp.where(x <= self.low, first, jnp.where(x >= self.high, last, x))
        above = jnp.log(x - self.low) if self.low > -math.inf else 0
        below = jnp.log(self.high - x) if self.high < math.inf else 0
        return jnp.asarray(above - below)

    def from_line(self, u: Array, cautious: Array | bool = False) -> tuple[Array, Array]:
        """The values at these places, and dx/du, which is 0 where the floats run out.

        A `cautious` map stops sooner, and so shows whether the mass beyond matters.
        """
        if self == REAL:
            return u, jnp.ones_like(u)
        width, sign = self.high - self.low, 1 if self.low > -math.inf else -1
        if width < math.inf:
            gap = width * jax.nn.sigmoid(-jnp.abs(u))
            x, slope = jnp.where(u < 0, self.low + gap, self.high - gap), gap * (1 - gap / width)
        else:
            slope = jnp.exp(sign * u)
            x = self.low + slope if sign > 0 else self.high - slope
        ends = self.inner_ends(u.dtype), self.inner_ends(u.dtype, END_MARGIN)
        inner = jnp.clip(x, *jnp.where(cautious, *jnp.asarray(ends[::-1], u.dtype)))
        return inner, jnp.where(inner == x, slope, 0)

    def distance(self, x: Array) -> Array:
        """A smooth distance to the nearer end, or 1 if there is none."""
        if self.high - self.low < math.inf:
            return (x - self.low) * (self.high - x) / (self.high - self.low)
        if self == REAL:
            return jnp.ones_like(x)
        return x - self.low if self.low > -math.inf else self.high - x

    def rule(
        self, centre: Array, width: Array, count: int, alternative: Array | bool = False
    ) -> tuple[Array, Array]:
        """Nodes and weights (count, ...), in order, around centres on the line of shape (...)."""
        u, spacings = grid(centre, width, count, jnp.where(alternative, WIDER * REACH, REACH))
        x, slopes = self.from_line(u, alternative)
        return x, slopes * spacings

    def inner_ends(self, dtype: np.dtype, margin: int = 1) -> tuple[float, float]:
        """The extreme values at which a density's second derivatives can still be computed."""
        info = jnp.finfo(dtype)
        least = float(info.tiny) ** 0.42

        def inner(end: float, inwards: int) -> float:
            if math.isinf(end):
                return -inwards / least
            return end + inwards * margin * max(least, abs(end) * float(info.eps))

        return inner(self.low, 1), inner(self.high, -1)


REAL = Interval()


@dataclasses.dataclass(frozen=True)
class Counts:
    """The whole numbers from 0."""

    is_discrete = True

    def __str__(self) -> str:
        return "the counts 0, 1, 2, ..."

    def nearest(self, x: Array) -> Array:
        return x.round().clip(0)

    def to_line(self, x: Array) -> Array:
        return jnp.log1p(x)

    def from_line(self, u: Array, cautious: Array | bool = False) -> tuple[Array, Array]:
        size = jnp.exp(jnp.minimum(u, -math.log(jnp.finfo(u.dtype).eps)))
        return self.nearest(size - 1), size

    def rule(
        self, centre: Array, width: Array, count: int, alternative: Array | bool = False
    ) -> tuple[Array, Array]:
        """The first counts one by one, and then the trapezoid rule on a grid of the others."""
        first = count // 2
        reach = jnp.where(alternative, WIDER * COUNTS_REACH, COUNTS_REACH)
        later = jnp.maximum(self.from_line(grid(centre, width, count, reach)[0])[0], first)
        early = jax.lax.broadcasted_iota(later.dtype, (first + 1, *later.shape[1:]), 0)
        x = jnp.concatenate([early, later])
        padded = jnp.concatenate([x[:1] - 1, x, x[-1:] + 1])
        return x, (padded[2:] - padded[:-2]) / 2


@dataclasses.dataclass(frozen=True)
class Listed:
    """A few values, in ascending order."""

    values: tuple[float, ...]

    is_discrete = True

    def __str__(self) -> str:
        return f"the values {np.array2string(np.array(self.values), threshold=8, separator=', ')}"

    def nearest(self, x: Array) -> Array:
        xp, values = x.__array_namespace__(), np.array(self.values, x.dtype)
        method = {} if xp is np else {"method": "compare_all"}
        return xp.take(values, xp.searchsorted((values[1:] + values[:-1]) / 2, x, **method))

    def to_line(self, x: Array) -> Array:
        return x

    def from_line(self, u: Array, cautious: Array | bool = False) -> tuple[Array, Array]:
        return self.nearest(u), jnp.ones_like(u)

    def rule(
        self, centre: Array, width: Array, count: int, alternative: Array | bool = False
    ) -> tuple[Array, Array]:
        x = jnp.add.outer(jnp.asarray(self.values, centre.dtype), jnp.zeros_like(centre))
        return x, jnp.ones_like(x)


ColumnSupport: TypeAlias = Interval | Counts | Listed


def grid(centre: Array, width: Array, count: int, reach: Array | float) -> tuple[Array, Array]:
    """Places (count, ...) that are even in asinh of their distance, and the spacing at each."""
    even = jnp.asarray(np.linspace(-1, 1, count), centre.dtype).reshape(count, *centre.ndim * [1])
    reach = jnp.asarray(reach, centre.dtype)
    spacings = 2 * reach / (count - 1) * jnp.cosh(reach * even)
    return centre[None] + width[None] * jnp.sinh(reach * even), width[None] * spacings


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Support:
    """The support of each column, or one for all. Its methods take points of shape (n, d)."""

    columns: tuple[ColumnSupport, ...] = (REAL,)
    of_response: bool = False  # whether its one column is the last, and the others are free

    @classmethod
    def of(cls, given: "SupportLike | Support") -> "Support":
        if isinstance(given, Support):
            return given
        if isinstance(given, list | tuple) and any(map(np.iterable, given)):
            return cls(tuple(map(_column_support, given)))
        return cls((_column_support(given),))

    @property
    def is_whole(self) -> bool:
        return all(column == REAL for column in self.columns)

    @property
    def is_discrete(self) -> bool:
        """Whether any column is."""
        return any(column.is_discrete for column in self.columns)

    @property
    def has_ends(self) -> bool:
        return any(column != REAL and not column.is_discrete for column in self.columns)

    def for_columns(self, d: int) -> Self:
        if self.of_response:
            return type(self)((d - 1) * (REAL,) + self.columns)
        if len(self.columns) not in (1, d):
            raise ValueError(f"support= describes {len(self.columns)} columns, but there are {d}.")
        return type(self)(self.columns * (d // len(self.columns)))

    def require(self, sample: Sample, name: str) -> None:
        """Raise if the host can see that a row of the sample lies outside."""
        points, weights = sample.points, sample.given_weights
        columns = self.for_columns(points.shape[-1]).columns
        if not isinstance(points, np.ndarray) or not isinstance(weights, np.ndarray | None):
            return
        for index, column in enumerate(columns):
            if column == REAL:
                continue
            values: Any = points[..., index] if weights is None else points[weights != 0, index]
            outside = values[(column.nearest(values) != values) & np.isfinite(values)]
            if outside.size:
                raise ValueError(
                    f"The model's support is {column}, but {name} holds {outside[0]:g}. "
                    f"{outside.size} of its {values.size} values lie outside."
                )

    def keep_inside(self, rounded: Sample, given: Sample) -> None:
        """In a rounded copy, move back any value that now lies on an end, where a pole may be."""
        points = rounded.points
        if (
            self.is_whole
            or not isinstance(points, np.ndarray)
            or points.dtype == given.points.dtype
        ):
            return
        exact = np.reshape(given.points, points.shape)
        for index, column in enumerate(self.for_columns(points.shape[-1]).columns):
            if isinstance(column, Interval):
                ends = zip((column.low, column.high), column.inner_ends(points.dtype), strict=True)
                for end, inner in ends:
                    values, original = points[..., index], exact[..., index]
                    was_inside = (column.low < original) & (original < column.high)
                    values[(values == end) & was_inside] = inner

    def nearest(self, points: Array) -> Array:
        if self.is_whole:
            return points
        return jnp.stack([column.nearest(x) for column, x in self._each(points)], 1)

    def contains(self, points: Array) -> Array:
        """Which points are inside. A NaN is, so that it stays a NaN."""
        gaps = (jnp.abs(c.nearest(x) - x) for c, x in self._each(points) if c != REAL)
        return ~(sum(gaps, jnp.zeros_like(points[:, 0])) > 0)

    def to_line(self, points: Array) -> Array:
        if self.is_whole:
            return points
        return jnp.stack([column.to_line(x) for column, x in self._each(points)], 1)

    def from_line(self, places: Array, cautious: Array | bool = False) -> tuple[Array, Array]:
        """The points at these places, and the volume (n,) that a unit cube there maps to."""
        if self.is_whole:
            return places, jnp.ones_like(places[:, 0])
        x, slopes = zip(*(c.from_line(u, cautious) for c, u in self._each(places)), strict=True)
        return jnp.stack(x, 1), jnp.asarray(math.prod(slopes))

    def distances(self, points: Array) -> Array:
        """Each column's `Interval.distance`."""
        return jnp.stack([column.distance(x) for column, x in self._each(points)], 1)  # type: ignore[union-attr]

    def end_powers(self, log_density: Callable[[Array], Array], points: Array) -> Array:
        """The power of the distance from each finite end that a density goes as, at each point."""
        d, dtype = points.shape[1], points.dtype
        ends = [
            (np.arange(d) == index, [column.inner_ends(dtype, m)[side] for m in (1, END_MARGIN)])
            for index, column in enumerate(self.for_columns(d).columns)
            if isinstance(column, Interval)
            for side in np.flatnonzero(np.isfinite([column.low, column.high]))
        ]
        moved, values = map(np.array, zip(*ends, strict=True))
        beside = jnp.where(
            moved[None, :, None], values.T[..., None, None].astype(dtype), points[None, None]
        )
        near, far = log_density(beside.reshape(-1, d)).reshape(2, -1)
        return (far - near) / math.log(END_MARGIN)

    def _each(self, points: Array) -> list[tuple[ColumnSupport, Array]]:
        return list(zip(self.for_columns(points.shape[1]).columns, unstack(points.T), strict=True))


def _column_support(given: object) -> ColumnSupport:
    if given is None:
        return REAL
    if isinstance(given, str) and given == "counts":
        return Counts()
    items = np.array(given, object, ndmin=1).tolist() if np.iterable(given) else []
    if items and all(item is None or isinstance(item, numbers.Real) for item in items):
        is_listed = all(item is not None and math.isfinite(item) for item in items)
        if len(items) == 2 and (isinstance(given, tuple) or not is_listed):
            low, high = -math.inf if items[0] is None else items[0], items[1]
            if low < (high := math.inf if high is None else high):
                return Interval(float(low), float(high))
        elif is_listed:
            return Listed(tuple(sorted(set(map(float, items)))))
    raise ValueError(
        'support must be a tuple (low, high) with low < high and None for no end, "counts", a list '
        f"of values, or a list with one of those for each column; got {given!r}."
    )
