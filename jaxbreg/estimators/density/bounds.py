"""The bounds of a density's columns: how they are given, and its poles and reflection there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
from jax import Array

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.frames.table import Column, as_table
from jaxbreg.data.ranks import quantiles
from jaxbreg.data.rounding import narrowest
from jaxbreg.data.rows import Data
from jaxbreg.data.scaling import LARGEST, LARGEST_IN_FLOAT32, Scaling
from jaxbreg.estimators.fitted import STATIC

UNBOUNDED = -np.inf, np.inf
POLE_ERRORS = 2  # A pole must show by this many standard errors, so a finite density seldom does.
UNRESOLVED_ROWS = 3  # The estimate levels off nearer to a pole than this many rows.
LEAST_SHIFT = 1e-30  # A smaller shift would underflow in float32.
GAUSSIAN_END = 7.5  # A Gaussian is below 1e-12 of its peak beyond this many bandwidths.
FLAT_PERIOD = 2 * math.pi / GAUSSIAN_END  # Its images then have a flat sum, by Poisson's formula.

#: The same formulas serve the host, which bins, and JAX, which sums exactly.
AnyArray: TypeAlias = Array | np.ndarray


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Poles:
    """A change of variable that flattens a density's poles at its bounds.

    A density that grows as r^(a − 1), at a distance r from a bound, is level there as a density of
    r^a, which reflected kernels can follow. The map is the shifted power of Wand, Marron and
    Ruppert (1991). Each field has shape (2, d), for the lower and the upper bounds.
    """

    bounds: np.ndarray
    units: np.ndarray  # Each is the median row less the bound. The map's slope is about 1 there.
    shifts: np.ndarray  # These are in those units.
    powers: np.ndarray  # A power of 1 is no pole.

    @classmethod
    def of(cls, sample: Data, bounds: np.ndarray) -> "Poles | None":
        fields = np.ones((4, *bounds.T.shape))
        for j, side in np.argwhere(np.isfinite(bounds)):
            if pole := _pole(sample, sample.points[:, j] - bounds[j, side]):
                fields[:, side, j] = bounds[j, side], *pole
        return cls(*fields) if (fields[-1] < 1).any() else None

    def __call__(self, points: AnyArray) -> np.ndarray:
        """The points (m, d) after the map, which keeps their order and their units."""
        xp, is_pole = points.__array_namespace__(), self.powers[None] < 1
        with np.errstate(over="ignore"):
            terms = (self.units / self.powers)[None] * self._distances(points) ** self.powers[None]
        return xp.where(is_pole.any(1), xp.where(is_pole, terms, 0).sum(1), points)

    def log_slope(self, points: AnyArray) -> AnyArray:
        """The logarithm (m,) of the map's Jacobian."""
        xp, is_pole = points.__array_namespace__(), self.powers[None] < 1
        terms = xp.where(is_pole, self._distances(points) ** (self.powers[None] - 1), 0)
        return xp.log(xp.where(is_pole.any(1), terms.sum(1), 1)).sum(1)

    def _distances(self, points: AnyArray) -> AnyArray:
        xp, far = points.__array_namespace__(), np.finfo(points.dtype).max ** 0.9
        with np.errstate(over="ignore"):
            distances = (points[:, None] - self.bounds[None]) / self.units[None]
        return xp.where(distances < 0, 0, xp.minimum(distances, far)) + self.shifts[None]


def _pole(sample: Data, offsets: np.ndarray) -> tuple[float, float, float] | None:
    """The unit, shift and power, if rows at these offsets from a bound show a pole there.

    The power is Hill's (1975) estimate, from the nearest n^(2/3) of the n rows, or half of a few.
    """
    weights, off = sample.weights, offsets != 0
    if not off.any():
        return None
    distances, share = np.abs(offsets), min(sample.size ** (-1 / 3), 0.5)
    unresolved = min(UNRESOLVED_ROWS / sample.size, share)
    shift, reach, unit = quantiles(distances[off], weights[off], unresolved, share, 0.5)
    if not (near := distances < reach).any():
        return None
    # A row on the bound was rounded to it, from within half of the least distance.
    logs = np.log(reach) - np.log(np.where(off, distances, distances[off].min() / 2)[near])
    inverse = np.average(logs, weights=weights[near])
    if inverse <= 1 + POLE_ERRORS / sample.only(near).size ** 0.5:
        return None
    return np.sign(offsets[off][0]) * unit, max(shift / unit, LEAST_SHIFT), 1 / inverse


def flattened_bounds(bounds: np.ndarray, poles: Poles | None) -> np.ndarray:
    return np.where(np.isfinite(bounds), poles(bounds.T).T, bounds) if poles else bounds


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Reflection:
    """The bounds at which kernels are reflected."""

    bounds: np.ndarray  # These (d, 2) are in the data's units.
    scaled: np.ndarray  # These are the same, in bandwidths from the centre.
    stretch: np.ndarray  # Given the earlier columns, a correlated kernel is this much narrower.
    sides: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # Each column has 0, 1 or 2 bounds.
    periods_summed: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, bounds: np.ndarray, poles: Poles | None, scaling: Scaling, whitening: np.ndarray | None
    ) -> "Reflection":
        sides = np.isfinite(bounds).sum(1)
        scaled = np.where(np.isfinite(bounds), scaling(flattened_bounds(bounds, poles).T).T, bounds)
        stretch = np.ones(len(bounds)) if whitening is None else np.diag(whitening).copy()
        return cls(bounds, scaled, stretch, tuple(sides.tolist()), 0).for_widths(1)

    def for_widths(self, multiples: np.ndarray | float) -> "Reflection":
        """A copy that sums enough periods of images for these multiples of the bandwidths."""
        shortest = max(np.min(self.periods / multiples), FLAT_PERIOD)
        return dataclasses.replace(self, periods_summed=math.ceil(GAUSSIAN_END / shortest))

    @property
    def periods(self) -> np.ndarray:
        """Twice the interval between each column's bounds, (d,), after which images repeat."""
        low, high = self._finite_bounds
        return 2 * (high - low) * self.stretch

    @property
    def _finite_bounds(self) -> np.ndarray:
        far = LARGEST if self.scaled.dtype == np.float64 else LARGEST_IN_FLOAT32
        return self.scaled.clip(-far, far).T

    def widened(self, dtypes: Sequence[np.dtype]) -> "Reflection":
        """A copy that also holds each bound as its column's dtype rounds it."""
        xp, wide = self.bounds.__array_namespace__(), self.bounds.dtype
        with np.errstate(over="ignore"):
            pairs = [self.bounds[j].astype(narrowest([wide, t])) for j, t in enumerate(dtypes)]
        rounded = xp.stack([pair.astype(wide) for pair in pairs])
        low, high = xp.minimum(self.bounds, rounded)[:, 0], xp.maximum(self.bounds, rounded)[:, 1]
        return dataclasses.replace(self, bounds=xp.stack([low, high], 1))

    def holds(self, points: AnyArray) -> AnyArray:
        xp, (low, high) = points.__array_namespace__(), self.bounds.T[:, None]
        return ~xp.any((points < low) | (points > high), 1)

    def relative_to(self, at: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Scaled points (m, d), put inside if rounding left them out, and each less its bound.

        The offsets are from the nearer bound, in the kernel's widths given the earlier columns.
        """
        xp, (low, high) = at.__array_namespace__(), self.scaled.T[:, None]
        at = xp.where(at < low, low, xp.where(at > high, high, at))  # `clip` halves a gradient.
        low, high = self._finite_bounds
        above, below = at - low[None], at - high[None]
        return at, xp.where(above < -below, above, below) * self.stretch[None]


def checked_bounds(given: object, points: np.ndarray, encoding: Encoding) -> np.ndarray:
    """The bounds (d, 2) of the encoded columns, with infinities where there is none."""
    bounds, places = np.tile(UNBOUNDED, (points.shape[1], 1)), encoding.places
    for field, pair in _bounded_fields(given, encoding):
        place, name = places[field.name][0], repr(field.name) if encoding.by_name else field.name
        low, high = (_encoded(end, field, none) for end, none in zip(pair, UNBOUNDED, strict=True))
        if not low < high:
            raise ValueError(f"The bounds of {name} must be a lower and then a higher, not {pair}.")
        if (low, high) == UNBOUNDED:
            continue
        column = points[:, place]
        least, most = column.min(), column.max()
        # Rounding to float32 may have put a value that was on a bound just past it.
        slack = 1e-6 * (most / 2 - least / 2)
        if least < low - slack or most > high + slack:
            outside = (column < low - slack) | (column > high + slack)
            value = Column.of_values("date" if field.kind == "date" else "number", column[outside])
            raise ValueError(
                f"x has {outside.sum():,} of its values in {name} outside the bounds {pair}, such "
                f"as {value.cell(0)}. Widen the bounds, or drop those rows."
            )
        bounds[place] = min(low, least), max(high, most)
    return bounds


def _bounded_fields(given: object, encoding: Encoding) -> list[tuple[Field, tuple[object, ...]]]:
    if given is None:
        return []
    fields = {field.name: field for field in encoding.fields}
    measured = [name for name, field in fields.items() if field.kind in ("number", "date")]
    if hasattr(given, "items") and encoding.by_name:
        pairs = {str(name): pair for name, pair in given.items()}
    elif _is_pair(given):
        pairs = dict.fromkeys(measured or fields, given)
    elif _is_sequence(given) and len(given) == len(fields):
        pairs = dict(zip(fields, given, strict=True))
    else:
        pairs = {next(iter(fields)): given}
    for name, pair in pairs.items():
        if name not in fields:
            raise ValueError(f"bounds names {name!r}, but the columns are {[*fields]}.")
        if pair is not None and not _is_pair(pair):
            order = f", in the order {[*fields]} or by name" if encoding.by_name else ""
            raise ValueError(
                f"bounds must be a pair (low, high), with None for no bound, or {len(fields)} such "
                f"pairs, one for each column{order}; got {given!r}."
            )
        if name not in measured and pair is not None and any(end is not None for end in pair):
            raise ValueError(f"Column {name!r} holds categories, so it cannot have bounds.")
    return [(fields[name], tuple(pair)) for name, pair in pairs.items() if pair is not None]


def _is_sequence(given: Any) -> TypeGuard[Sequence[object]]:
    return isinstance(given, list | tuple) or np.ndim(given) > 0


def _is_pair(given: object) -> bool:
    return _is_sequence(given) and len(given) == 2 and not any(map(_is_sequence, given))


def _encoded(end: Any, field: Field, if_none: float) -> float:
    """A number, date or duration in its column's encoding, in which the last two are seconds."""
    if end is None:
        return if_none
    if table := as_table([end], "bounds"):
        values, *flag = field(table["value"], "bounds")
        return np.nan if np.any(flag) else float(values[0])
    if field.kind == "date" and np.isfinite(end):
        raise ValueError(
            f"Column {field.name!r} holds dates, so its bounds must be dates, not {end}. "
            "Bounds can be given by name, in a dict."
        )
    return float(end - field.origin)
