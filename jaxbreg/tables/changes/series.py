"""A series as the search sees it: columns on scales that suit them, without gaps or outliers."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxbreg.data.frames.encoding import Encoding, Field
from jaxbreg.data.inputs import Inputs
from jaxbreg.data.ranks import Ranking

MOST_INDICATORS = 16  # of one column. More categories share them.
CALENDAR = re.compile(r"year|yr|quarter|qtr|month|week|weekday|day|date|hour", re.IGNORECASE)
STEADY = 0.25
FEWEST_TICKS, EVEN_SHARE = 4, 0.9  # a counter's values, and the share of its steps that are equal
USUAL, FAR = 0.9, 2.0  # A size is far if it is over twice the 90% quantile of such sizes.
SUDDEN = 4.0  # upper quartiles of the moves over as many rows, or 4.6 normal deviations
LOG_PRICE = 3.0  # nats
LASTING = 5  # rows. A shorter excursion is an outlier, unless segments may be that short.
TINY = 1e-30  # This only keeps a divisor from 0.
FLOOR = 1e-10  # A variance under this share of a column's is rounding.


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


def standardised(values: np.ndarray) -> np.ndarray:
    """Along the last axis. What is constant but for rounding becomes 0."""
    values = values - values.mean(-1, keepdims=True)
    variances = np.vecdot(values, values) / values.shape[-1]
    values *= ((variances > FLOOR) / np.sqrt(variances + TINY))[..., None]
    return values


def ranks_of(columns: np.ndarray) -> np.ndarray:
    """Middle ranks (d, n), from 0 to 1. A missing cell has the middle one."""
    ranks = np.full(columns.shape, 0.5, np.float32)
    for filling, column, present in zip(ranks, columns, ~np.isnan(columns), strict=True):
        if present.any():
            ranking = Ranking.of(column[present])
            filling[present] = ranking.ranks[ranking.of_row]
    return ranks


def usual(sizes: np.ndarray) -> float:
    """A unit that a few outliers or changes do not move."""
    return float(np.quantile(np.abs(sizes), USUAL))


def clipped(values: np.ndarray) -> np.ndarray:
    """With the far ones drawn in, and a mean of 0."""
    values = values - np.median(values)
    values = np.clip(values, *FAR * usual(values) * np.array([-1, 1]))
    return values - values.mean()


def rescaled(column: np.ndarray) -> np.ndarray:
    """Its logarithm, if Box and Cox's likelihood of Laplace steps prefers that, in a safe unit."""
    column = column / np.nanmax(np.abs(column))
    if (present := column[~np.isnan(column)]).min() <= 0:
        return column
    steps = np.diff([present, logs := np.log(present)])
    plain, relative = np.abs(steps - np.median(steps, 1, keepdims=True)).mean(1)
    is_relative = relative * np.exp(logs.mean() + LOG_PRICE / len(logs)) < plain
    return np.log(column) if is_relative else column


def filled(column: np.ndarray) -> np.ndarray:
    """A gap lies between the median and its neighbours, nearer to those the more rows are alike."""
    if not (missing := np.isnan(column)).any():
        return column
    rows, centred = np.arange(len(column)), column - (middle := np.nanmedian(column))
    pairs = np.array([centred[:-1], centred[1:]])[:, ~missing[:-1] & ~missing[1:]]
    likeness = max(2 * pairs[0] @ pairs[1] / (np.square(pairs).sum() + TINY), 0)
    between = np.interp(rows, rows[~missing], centred[~missing])
    return np.where(missing, middle + likeness * between, column)


def without_outliers(column: np.ndarray, shortest: int) -> np.ndarray:
    """Hampel's filter: NaN for the cells far from the running median, which keeps every step."""
    values, reach = filled(column), min(shortest, LASTING) - 1
    around = sliding_window_view(np.pad(values, reach, "reflect"), 2 * reach + 1)
    is_far = np.abs(values - np.sort(around)[:, reach]) > FAR * usual(np.diff(values))
    return column if (is_far | np.isnan(column)).all() else np.where(is_far, np.nan, column)


def sharpened(column: np.ndarray) -> np.ndarray:
    """A far move that takes a few rows is made at once, at its largest step."""
    values, column = filled(column), column.copy()
    sizes = np.abs(steps := np.diff(values))
    edges = np.flatnonzero(np.diff(np.sign(steps) * (sizes > usual(steps)), prepend=0, append=0))
    for rows in set(np.diff(edges)) & set(range(2, LASTING + 1)):
        moves = values[rows:] - values[:-rows]
        moves, starts = np.abs(moves - np.median(moves)), edges[:-1][np.diff(edges) == rows]
        for start in starts[moves[starts] > SUDDEN * np.quantile(moves, 0.75)]:
            row, end = start + 1 + sizes[start : start + rows].argmax(), start + rows
            column[start + 1 : row], column[row:end] = values[start], values[end]
    return column
