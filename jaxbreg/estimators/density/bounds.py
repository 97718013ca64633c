"""The bounds of a density's columns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.frames.table import Column, as_table
from jaxbreg.data.rounding import narrowest
from jaxbreg.data.scaling import LARGEST, LARGEST_IN_FLOAT32
from jaxbreg.estimators.density.smoothing import Walls, laps_for
from jaxbreg.estimators.fitted import STATIC

NONE = -np.inf, np.inf


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Reflection:
    """The bounds at which kernels are reflected."""

    bounds: Any  # (d, 2), in the data's units
    scaled: Any  # the same, in bandwidths from the centre
    stretch: Any  # (d,): each bandwidth over that given the earlier columns, if they correlate
    sides: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    laps: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def of(
        cls, bounds: np.ndarray, scaled: np.ndarray, whitening: np.ndarray | None
    ) -> "Reflection | None":
        if not (sides := np.isfinite(bounds).sum(1)).any():
            return None
        scaled = np.where(np.isfinite(bounds), scaled, bounds)
        stretch = np.ones(len(bounds)) if whitening is None else np.diag(whitening).copy()
        laps = laps_for(2 * (np.diff(scaled)[:, 0] * stretch).min())
        return cls(bounds, scaled, stretch, tuple(sides.tolist()), laps)

    def widened(self, dtypes: Sequence[np.dtype]) -> "Reflection":
        """So that it also holds each bound as its column's dtype rounds it."""
        xp, own = self.bounds.__array_namespace__(), self.bounds.dtype
        with np.errstate(over="ignore"):
            rounded = xp.stack(
                [
                    self.bounds[j].astype(narrowest([own, t])).astype(own)
                    for j, t in enumerate(dtypes)
                ]
            )
        low, high = xp.minimum(self.bounds, rounded)[:, 0], xp.maximum(self.bounds, rounded)[:, 1]
        return dataclasses.replace(self, bounds=xp.stack([low, high], 1))

    def clipped(self, at: Any) -> Any:
        """Points (m, d) in bandwidths from the centre. `clip` would halve a gradient at a bound."""
        xp, (low, high) = at.__array_namespace__(), self.scaled.T[:, None]
        return xp.where(at < low, low, xp.where(at > high, high, at))

    def holds(self, points: Any) -> Any:
        return ((points >= self.bounds[None, :, 0]) & (points <= self.bounds[None, :, 1])).all(1)

    def walls(self, at: Any) -> Walls:
        """For NumPy or JAX points (m, d), in bandwidths from the centre."""
        xp, far = (
            at.__array_namespace__(),
            LARGEST if at.dtype == np.float64 else LARGEST_IN_FLOAT32,
        )
        low, high = xp.clip(self.scaled, -far, far).T
        above, below = at - low[None], at - high[None]
        offsets = xp.where(above < -below, above, below) * self.stretch[None]
        return Walls(offsets, 2 * (high - low) * self.stretch, self.sides, self.laps)


def checked_bounds(given: Any, points: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Shape (d, 2) for the encoded columns, with infinities where there is no bound."""
    bounds, places = np.tile(NONE, (points.shape[1], 1)), encoding.places
    for field, pair in _pairs(given, encoding):
        place, name = places[field.name][0], repr(field.name) if encoding.by_name else field.name
        low, high = (_number(end, field, none) for end, none in zip(pair, NONE, strict=True))
        if not low < high:
            raise ValueError(f"The bounds of {name} must be a lower and then a higher, not {pair}.")
        if (low, high) == NONE:
            continue
        column = points[:, place]
        least, most = column.min(), column.max()
        # Rounding may have put a value that was on a bound just past it.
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


def _pairs(given: Any, encoding: Encoding) -> list[tuple[Field, tuple[Any, ...]]]:
    """The fields that have bounds."""
    fields = {field.name: field for field in encoding.fields}
    measured = [name for name, field in fields.items() if field.kind in ("number", "date")]
    if given is None:
        return []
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
            by_name = f", in the order {[*fields]} or by name" * encoding.by_name
            raise ValueError(
                f"bounds must be a pair (low, high), with None for no bound, or {len(fields)} such "
                f"pairs, one for each column{by_name}; got {given!r}."
            )
        if name not in measured and pair is not None and any(end is not None for end in pair):
            raise ValueError(f"Column {name!r} holds categories, so it cannot have bounds.")
    return [(fields[name], tuple(pair)) for name, pair in pairs.items() if pair is not None]


def _is_sequence(given: Any) -> bool:
    return isinstance(given, list | tuple) or np.ndim(given) > 0


def _is_pair(given: Any) -> bool:
    return _is_sequence(given) and len(given) == 2 and not any(map(_is_sequence, given))


def _number(end: Any, field: Field, none: float) -> float:
    """A bound in the column's encoding: dates and durations are seconds."""
    if end is None:
        return none
    if table := as_table([end], "bounds"):
        values, *flag = field(table["value"], "bounds")
        return np.nan if np.any(flag) else float(values[0])
    if field.kind == "date" and np.isfinite(end):
        raise ValueError(
            f"Column {field.name!r} holds dates, so its bounds must be dates, not {end}. "
            "Bounds can be given by name, in a dict."
        )
    return float(end - field.origin)
