"""One form for the tables of every library and file type."""

import datetime
import numbers
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbreg.extras import require

MOST_ROWS, MOST_COLUMNS, MOST_CELLS = 20_000_000, 2000, 200_000_000


class Column(NamedTuple):
    """Floats, with NaN where a cell is missing. Dates are seconds, and text indexes `levels`."""

    kind: Literal["number", "date", "text"]
    values: np.ndarray
    levels: Sequence[str] = ()
    single: bool = False  # whether it was stored in float32

    @classmethod
    def of_text(cls, cells: Iterable[str | None]) -> "Column":
        codes: dict[str, int] = {}
        values = [np.nan if cell is None else codes.setdefault(cell, len(codes)) for cell in cells]
        return cls("text", np.array(values, float), list(codes))

    @property
    def present(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]

    def cell(self, row: int) -> str | float | None:
        value = float(self.values[row])
        if np.isnan(value):
            return None
        if self.kind == "date":
            return str(np.datetime64(round(value), "s")).removesuffix("T00:00:00")
        return self.levels[int(value)] if self.kind == "text" else value


class Table(dict[str, Column]):
    """Columns of one length, by name."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.values())).values) if self else 0

    def take(self, rows: np.ndarray) -> "Table":
        return Table({name: c._replace(values=c.values[rows]) for name, c in self.items()})


def check_size(rows: int, columns: int, name: str) -> None:
    if rows > MOST_ROWS or columns > MOST_COLUMNS or rows * columns > MOST_CELLS:
        raise ValueError(
            f"{name} has {rows:,} rows and {columns:,} columns. The limits are {MOST_ROWS:,} rows, "
            f"{MOST_COLUMNS:,} columns and {MOST_CELLS:,} cells."
        )


def as_table(given: Any, name: str, wanted: Collection[str] | None = None) -> Table | None:
    """A data frame, or one column of text or dates, as a table. None for anything else."""
    if isinstance(given, Table):
        return given
    if hasattr(given, "collect_schema") or hasattr(given, "columns"):
        return _from_frame(given, name, wanted)
    listed = isinstance(given, list | tuple) and any(isinstance(cell, str) for cell in given)
    if listed or (hasattr(given, "dtype") and np.ndim(given) == 1 and _holds_objects(given)):
        if hasattr(given, "to_frame"):
            return Table(value=_from_frame(given.to_frame(), name, None).popitem()[1])
        dates = not listed and np.asarray(given).dtype.kind == "M"
        cells = np.asarray(given).astype("datetime64[us]") if dates else np.asarray(given, object)
        return Table(value=_from_objects(cells.tolist(), name))
    return None


def _holds_objects(given: Any) -> bool:
    return not hasattr(given, "aval") and np.asarray(given[:100]).dtype.kind in "OUM"


def _from_frame(given: Any, name: str, wanted: Collection[str] | None) -> Table:
    nw = require("narwhals", "Reading data frames")
    frame = nw.from_native(given)
    frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
    check_size(len(frame), len(frame.columns), name)
    table = Table()
    for series in frame.iter_columns():
        dtype, label = series.dtype, str(series.name)
        if wanted is not None and label not in wanted:
            continue
        if dtype.is_float() or dtype.is_integer():
            table[label] = Column("number", _floats(series), single=dtype == nw.Float32)
        elif dtype == nw.Datetime:
            table[label] = Column("date", _floats(series.dt.timestamp("us")) / 1e6)
        else:
            cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
            where = f"Column {label!r} of {name}"
            table[label] = _from_objects([None if null else cell for cell, null in cells], where)
    return table


def _floats(series: Any) -> np.ndarray:
    return np.where(
        series.is_null().to_numpy(), np.nan, np.asarray(series.fill_null(0).to_numpy(), float)
    )


def _from_objects(cells: list[Any], where: str) -> Column:
    kinds = {type(cell) for cell in cells if cell is not None}
    if any(issubclass(kind, list | dict | tuple | np.ndarray) for kind in kinds):
        raise ValueError(f"{where} holds lists or records. Flatten it, or leave it out.")
    for kind, types, convert in _CONVERSIONS:
        if all(issubclass(one, types) for one in kinds):
            return Column(
                kind, np.array([np.nan if c is None else convert(c) for c in cells], float)
            )
    if sum(isinstance(cell, numbers.Real) and cell == cell for cell in cells) > len(cells) / 2:
        word = next(
            cell for cell in cells if cell is not None and not isinstance(cell, numbers.Real)
        )
        raise ValueError(f"{where} holds numbers, and also {word!r}. Make it all one or the other.")
    return Column.of_text(None if cell is None or cell != cell else str(cell) for cell in cells)


def seconds(moment: datetime.date) -> float:
    """Since 1970. A time without a zone is taken as UTC."""
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time())
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


_CONVERSIONS: list[tuple[Any, Any, Any]] = [
    ("number", (numbers.Real, np.bool_, Decimal), float),
    ("date", datetime.date, seconds),
    ("number", datetime.timedelta, datetime.timedelta.total_seconds),
    (
        "number",
        datetime.time,
        lambda time: seconds(datetime.datetime.combine(datetime.date(1970, 1, 1), time)),
    ),
]
