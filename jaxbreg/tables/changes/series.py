"""A series as the search sees it: categories as indicators, and no column that counts time."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.inputs import Inputs

MOST_INDICATORS = 16  # of one column. More categories share them.
CALENDAR = re.compile(r"year|yr|quarter|qtr|month|week|weekday|day|date|hour", re.IGNORECASE)
STEADY = 0.25
FEWEST_TICKS, EVEN_SHARE = 4, 0.9  # a counter's values, and the share of its steps that are equal


def checked_series(series: Any, columns: Sequence[str] | None) -> tuple[np.ndarray, Encoding]:
    """Encoded rows (n, d)."""
    (sample,), encoding, (counted,), _ = Inputs.of({"series": series}, columns, in_order=True)
    if not (sample.equally_weighted and counted.all()):
        raise ValueError("A series takes no weights: each of its rows is one time.")
    return sample.points, encoding


class Series(NamedTuple):
    """Columns (d, n), with NaN for missing cells, and the rows' times if a column has them."""

    columns: np.ndarray
    names: list[str]
    time: tuple[str, np.ndarray] | None

    @classmethod
    def of(cls, series: Any, chosen: Sequence[str] | None) -> "Series":
        if hasattr(series, "to_frame") and chosen is None:  # as a table, it may have gaps
            series = series.to_frame("value" if series.name in (None, "") else series.name)
            chosen = list(series.columns)
        points, encoding = checked_series(series, chosen)
        places = encoding.places
        parts = [(own, _columns(own, points[:, places[own.name]].T)) for own in encoding.fields]
        clocks = []
        for counts_time in (_is_calendar, _is_counter) if chosen is None else ():
            found = [counts_time(field, own[0][1]) for field, own in parts]
            varies = [any(_varies(values) for _, values in own) for _, own in parts]
            if (np.array(varies) > found).any():
                clocks += [part for part, is_time in zip(parts, found, strict=True) if is_time]
                parts = [part for part, is_time in zip(parts, found, strict=True) if not is_time]
        names, columns = zip(*(named for _, own in parts for named in own), strict=True)
        times = (
            (name, _as_given(field, values))
            for field, ((name, values), *_) in clocks
            if field.kind != "text" and (values[1:] > values[:-1]).all()
        )
        return cls(np.array(columns), list(names), next(times, None))

    def varying(self, shortest: int) -> np.ndarray:
        """The columns in which enough cells to fill a segment differ from the median."""
        kept = self.columns[_varies(self.columns)]
        middles = np.nanquantile(kept, 0.5, 1, keepdims=True, method="lower")
        return kept[((kept < middles) | (kept > middles)).sum(1) >= shortest]


def _as_given(field: Field, values: np.ndarray) -> np.ndarray:
    if field.origin:
        cells = [field.with_origin(value) for value in values.tolist()]
        return np.array(cells, "datetime64[ns]" if field.kind == "date" else None)
    return (1e6 * values).astype("datetime64[us]") if field.kind == "date" else values


def _varies(values: np.ndarray) -> np.ndarray:
    """Along the last axis, leaving out NaN."""
    return np.fmin.reduce(values, -1) < np.fmax.reduce(values, -1)


def _columns(field: Field, encoded: np.ndarray) -> list[tuple[str, np.ndarray]]:
    if field.kind != "text":
        if len(encoded) == 1:
            return [(field.names[0], encoded[0])]
        values, flags = encoded
        flag = f"{'words' if field.codes else 'gaps'} in {field.name}"
        return [(field.name, np.where(flags == 0, values, np.nan)), (flag, flags)]
    codes, places = np.unique(encoded[0], return_inverse=True)  # the commonest first
    levels = {code: level for level, code in field.codes.items()}
    count = min(len(codes), MOST_INDICATORS) if len(codes) > 2 else 1
    return [
        (
            f"{field.name}: {levels.get(code, '(missing)')}"
            + ", …" * (i + MOST_INDICATORS < len(codes)),
            1.0 * (places % MOST_INDICATORS == i),
        )
        for i, code in enumerate(codes[:count])
    ]


def _is_calendar(field: Field, values: np.ndarray) -> bool:
    return field.kind == "date" or bool(CALENDAR.fullmatch(field.name.strip()))


def _is_counter(field: Field, values: np.ndarray) -> bool:
    """Whether it moves one way on most rows, or ticks evenly and at times starts again."""
    values = values[~np.isnan(values)] / 2
    steps = np.diff(values)
    if field.kind != "number" or (moves := np.count_nonzero(steps)) < FEWEST_TICKS - 1:
        return False
    if moves > len(steps) / 2 and abs(np.sign(steps).sum()) == moves:
        return True
    ticks = steps[(steps != 0) & (values[1:] != values.min())]
    if not len(ticks) or abs(np.sign(ticks).sum()) < len(ticks):
        return False
    are_even = np.isclose(ticks, np.median(ticks), atol=0).mean() >= EVEN_SHARE
    if moves <= len(steps) / 2:  # a slow clock counts in ones at a steady rate, unlike a price
        waits = np.diff(np.flatnonzero(steps))
        are_even &= abs(np.median(ticks)) == 0.5 and not (values % 0.5).any()
        are_even &= np.isclose(waits, np.median(waits), rtol=STEADY).mean() > 0.5
    return bool(are_even and len(np.unique(values)) >= FEWEST_TICKS)
