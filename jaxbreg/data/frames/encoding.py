"""How the columns of tables become columns of numbers, except those that only name the rows."""

import dataclasses
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbreg.data.frames.cells import Cells, Format, Locale, match_amount
from jaxbreg.data.frames.table import (
    DAY,
    LONG,
    MOST_CATEGORIES,
    SECOND,
    CellError,
    Column,
    Table,
    clock_label,
    label_of,
    moment_label,
)
from jaxbreg.data.ranks import middle_ranks

BILLION = 10**9  # An origin is a multiple of this or of a day, so that round values stay round.
MERGED_TIMES = 0.05  # This share of the distinct times may merge with a neighbour.

ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|uuid|guid)$|^id[\W_]|^unnamed|^$)|[a-z]I[dD]$")
# Measurements have these names too: copy_number, NO, price index.
COUNTER_NAME = re.compile(r"(^|[\W_])(row|no\.?|nr|number|index|#)$", re.IGNORECASE)
FEWEST_ROWS = 20  # With fewer rows, the values alone are no evidence.
NEARLY_ALL = 0.9  # Free text has this share of distinct cells, and row numbers of consecutive ones.
MANY_LABELS = 1000  # Text with a name like id and more values is an identifier, even if they recur.
LONGEST_SERIES = 200  # So many consecutive numbers may be years, ages and the like.
UNLISTED = 3  # One list may lack so many values, which are too few to make row numbers differ.


@dataclasses.dataclass(frozen=True)
class Field:
    """One column, as one or two columns of numbers.

    A category's code is its middle rank among the rows, with the commonest first. So no category
    is far from the others, and the model's steps can give each a ratio of its own. Missing text is
    one more category. Among numbers, a word or a missing cell is filled in and flagged: the flag
    is 0 for a number, 1 for a missing cell, and a word's code in between. Of an identifier, only
    the flag is kept.
    """

    name: str
    kind: str  # that of its columns, or "identifier"
    fill: float  # A missing cell gets this value.
    flagged: bool = False
    single: bool = False  # If any table has float32, all are rounded to it.
    codes: dict[str, float] = dataclasses.field(default_factory=dict)
    format: Format | None = None  # if its values were read from text
    style: str = ""  # that of its columns, if they agree
    origin: int = 0  # This is taken off each value, whose last digits would otherwise be lost.

    @classmethod
    def of(cls, name: str, columns: Sequence[Column], form: Format | None) -> "Field":
        kind = next((column.kind for column in columns if not column.missing.all()), "number")
        missing = sum(np.count_nonzero(column.missing) for column in columns)
        counts = Counter[str]()
        for column in columns:
            counts += Counter(dict(zip(column.levels, column.counts.tolist(), strict=True)))
        if len(counts) > MOST_CATEGORIES:
            raise ValueError(
                f"Column {name!r} has {len(counts):,} categories; the limit is "
                f"{MOST_CATEGORIES:,}. Leave it out, or group them."
            )
        codes, fill = category_codes(counts, int(missing))
        if kind == "text":
            return cls(name, kind, fill, codes=codes)
        origin = origin_of(name, columns)
        present = np.concatenate([c.minus(origin)[~np.isnan(c.values)] for c in columns])
        fill = float(np.median(present)) if len(present) else 0.0
        single = any(column.single for column in columns)
        style, *others = {column.style for column in columns if len(column.present)} or {""}
        flagged = bool(missing or codes)
        return cls(name, kind, fill, flagged, single, codes, form, "" if others else style, origin)

    @property
    def is_time(self) -> bool:
        return self.kind == "date" or self.style == "clock"

    def with_origin(self, value: float) -> str | float:
        """An encoded value as the user wrote it."""
        if self.kind == "date":
            return moment_label(self.origin * SECOND + round(value * SECOND))
        return self.origin + (value if self.is_time else math.floor(value))

    def exact(self, value: float) -> float | str:
        """An encoded value as a number or an ISO date."""
        if self.origin:
            return self.with_origin(value)
        if self.kind == "date":
            return moment_label(round(value * 1e6) * 1000)
        return float(label_of(value) if self.single else value) + 0.0

    def label(self, value: float) -> str:
        """An encoded value as text."""
        if self.style == "truth":
            return "true" if value else "false"
        if self.style == "clock":
            return clock_label(self.origin + value)
        plain = self.kind != "date" and not self.origin
        return str(float(label_of(value)) + 0.0 if plain else self.exact(value)).removesuffix(".0")

    def roundest(self, low: float, high: float) -> float:
        """The roundest number or time, from `low` up to but not including `high`."""
        low, middle = float(low), float(low / 2 + high / 2)
        if self.is_time and abs(middle) < 1e15:
            starts = "YMDhms" if self.kind == "date" and not self.origin else "Dhms"
            times = np.array([low, middle, high]).astype("M8[s]")
            rounded = (times.astype(f"M8[{unit}]").astype("M8[s]").astype(float) for unit in starts)
            candidates = itertools.chain(*map(np.ndarray.tolist, rounded))
        else:
            candidates = itertools.chain([0.0])
        digits = (float(f"{value:.{k}g}") for k in range(1, 15) for value in (middle, low))
        values: Iterable[float] = itertools.chain(candidates, digits)
        if self.single:
            values = (float(np.float32(value)) for value in values)
        return next((value for value in values if low <= value < high), low)

    def cell(self, row: np.ndarray) -> str:
        """A row of its encoded columns as text."""
        if self.kind == "identifier" and not row[0]:
            return "(filled)"
        if self.kind in ("text", "identifier") or row[1:].any():
            return next((word for word, code in self.codes.items() if code == row[-1]), "(missing)")
        return self.label(float(row[0]))

    @property
    def names(self) -> list[str]:
        """The names of its encoded columns."""
        flag = f"{self.name} {'as a word' if self.codes else 'missing'}"
        if self.kind == "identifier":
            return [flag]
        return [self.name, flag] if self.flagged else [self.name]

    def __call__(self, column: Column, sample: str) -> list[np.ndarray]:
        if self.kind == "identifier":
            return [1.0 * _read(self.name, column, self.format, sample).missing]
        column = self._in_own_kind(column, sample)
        if (is_infinite := np.isinf(column.values)).any():
            row = is_infinite.argmax()
            raise ValueError(
                f"{sample} holds {column.values[row]} in row {row} (counting from 0), column "
                f"{self.name!r}. Every value must be finite or missing."
            )
        codes = [self.codes.get(level, 1.0) for level in column.levels]  # A new one is the rarest.
        if self.kind == "text":
            return [np.array([*codes, self.fill])[column.codes]]
        values = np.where(np.isnan(column.values), self.fill, column.minus(self.origin))
        values = values.astype(np.float32).astype(float) if self.single else values
        flags = np.array([*codes, 0.0])[column.codes] + column.missing
        return [values, flags] if self.flagged else [values]

    def _in_own_kind(self, given: Column, sample: str) -> Column:
        column = given.as_text() if self.kind == "text" else given
        if column.kind == "text" and self.kind != "text":
            typical = Column.of_values(
                "date" if self.kind == "date" else "number", np.r_[self.fill + self.origin]
            )
            form = self.format or Format.of([Cells(column)], [typical])
            column = _read(self.name, column, form, sample)
        is_wrong = ~np.isnan(column.values) & (column.kind != self.kind)
        if not self.codes:  # The field has no flag for words.
            is_wrong |= column.codes >= 0
        if is_wrong.any():
            raise ValueError(_clash(self.name, self.kind, sample, column, is_wrong.argmax()))
        return column


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The fields in use, and the names of the columns that were left out as identifiers."""

    fields: list[Field]
    left_out: list[str]
    by_name: bool  # This is false for arrays.

    @classmethod
    def of_array(cls, columns: int) -> "Encoding":
        return cls([Field(f"column {j}", "number", 0.0) for j in range(columns)], [], False)

    @classmethod
    def of(
        cls, tables: dict[str, Table], chosen: Sequence[str] | None, weighted: bool = False
    ) -> "Encoding":
        every = list(dict.fromkeys(name for table in tables.values() for name in table))
        names = every if chosen is None else list(dict.fromkeys(map(str, chosen)))
        for sample, table in tables.items():
            _require_columns(names, table, sample)
        columns = {name: {sample: t[name] for sample, t in tables.items()} for name in names}
        formats, fields, left_out = _formats(columns), {}, []
        for name, given in columns.items():
            form = formats.get(name)
            read = {sample: _read(name, column, form, sample) for sample, column in given.items()}
            read = _with_shared_categories(read)
            parts = list(read.values())
            if (
                chosen is not None
                or not is_identifier(name, parts)
                or (weighted and lists_values(name, list(tables.values())))
            ):
                _require_one_kind(name, read)
                fields[name] = Field.of(name, parts, form)
                continue
            left_out.append(name)
            if any(column.missing.any() for column in parts):
                fields[name] = Field(name, "identifier", 0.0, format=form)
        if not fields:
            raise ValueError(
                f"No column is left to compare. Identifiers and free text are left out unless you "
                f"choose them: {left_out}."
            )
        # The fields are in order of name, so that the order of the columns cannot matter.
        return cls([fields[name] for name in sorted(fields)], left_out, True)

    @property
    def names(self) -> list[str]:
        """The name of each encoded column."""
        return [name for field in self.fields for name in field.names]

    @property
    def places(self) -> dict[str, list[int]]:
        """Each field's encoded columns."""
        places = itertools.count()
        return {field.name: [next(places) for _ in field.names] for field in self.fields}

    def __call__(self, table: Table, sample: str) -> np.ndarray:
        _require_columns([field.name for field in self.fields], table, sample)
        return np.column_stack([part for f in self.fields for part in f(table[f.name], sample)])


def category_codes(counts: dict[str, int], missing: float) -> tuple[dict[str, float], float]:
    """Each level's middle rank, the commonest first, and that of the missing cells after them."""
    levels = sorted(counts, key=lambda level: (-counts[level], level))
    sizes = np.array([*map(counts.get, levels), missing])
    *ranks, fill = middle_ranks(sizes).tolist() if sizes.any() else [0.0] * len(sizes)
    return dict(zip(levels, ranks, strict=True)), fill


def _require_columns(names: Sequence[str], table: Table, sample: str) -> None:
    if lacking := [name for name in names if name not in table]:
        raise ValueError(
            f"{sample} has no column {', '.join(map(repr, lacking))}. Columns match by name, and "
            "columns= chooses among them."
        )


def _formats(columns: dict[str, dict[str, Column]]) -> dict[str, Format]:
    """The formats of text that holds dates, times or measurements. Other text is categories."""
    formats = {}
    for name, by_sample in columns.items():
        texts = [Cells(column) for column in by_sample.values() if column.kind == "text"]
        typed = [column for column in by_sample.values() if len(column.present)]
        if not texts or any(cells.column.categorical for cells in texts):
            continue
        form = Format.of(texts, typed)
        is_measured = form.pattern == "amount" and any(map(_are_measurements, texts))
        if is_measured or form.pattern in ("date", "clock") or (typed and form.pattern != "text"):
            formats[name] = form
    order = Locale(order=Locale.agreed(form.usual for form in formats.values()).order)
    return {name: f._replace(usual=f.usual.otherwise(order)) for name, f in formats.items()}


def _are_measurements(cells: Cells) -> bool:
    """Whole numbers that recur are more likely codes, since someone chose to hold them as text."""
    matches = cells.matches("amount")
    has_fractions = any(not match["figure"].isdecimal() for match in matches.values())
    return len(matches) >= FEWEST_ROWS and (has_fractions or len(matches) > cells.rows(matches) / 2)


def _read(name: str, column: Column, form: Format | None, sample: str) -> Column:
    if form is None or column.kind != "text":
        return column
    try:
        return Cells(column).read(form)
    except CellError as error:
        row = column.row_of(error.cell)
        raise ValueError(
            f"{sample}, row {row} (counting from 0), column {name!r}: {error.cell!r} {error}. "
            "Convert the column to dates, numbers or a categorical."
        ) from None


def _with_shared_categories(columns: dict[str, Column]) -> dict[str, Column]:
    """Numbers that are categories in one table are so in each."""
    if any(c.categorical and any(map(match_amount, c.levels)) for c in columns.values()):
        return {sample: column.as_text() for sample, column in columns.items()}
    return columns


def _require_one_kind(name: str, columns: dict[str, Column]) -> None:
    """Numbers and words may mix, but only numbers in one table and only words in another cannot."""
    filled = {sample: column for sample, column in columns.items() if not column.missing.all()}
    kinds = {s: c.kind if len(c.present) else "text" for s, c in filled.items()}
    for (sample, kind), (other, other_kind) in itertools.combinations(kinds.items(), 2):
        share_words = filled[sample].counts.any() and filled[other].counts.any()
        if kind != other_kind and not (share_words and "text" in (kind, other_kind)):
            row = np.argmin(filled[other].missing)
            raise ValueError(_clash(name, kind, other, filled[other], row))


def _clash(name: str, kind: str, sample: str, column: Column, row: np.integer) -> str:
    other_kind = "text" if column.codes[row] >= 0 else column.kind
    return (
        f"Column {name!r} is of the kind {kind}, but in {sample} it is {other_kind}, such as "
        f"{column.cell(int(row))!r}. Convert one, or leave it out."
    )


def origin_of(name: str, columns: Sequence[Column]) -> int:
    """The origin of a column of each sample, in its units or in seconds. Usually it is 0."""
    columns = [column for column in columns if len(column.present)]
    if all(column.exact is None for column in columns):
        return 0
    values = np.concatenate([column.present for column in columns])
    if len(np.unique(values)) == len(values):
        return 0
    is_time = any(column.is_time for column in columns)
    exact = [c for c in columns if c.is_time == is_time and not _has_lost_digits(c)]
    ticks = {tick for column in exact for tick in column.ticks()}
    step = DAY if is_time else BILLION
    median = np.quantile(np.fromiter(ticks, float), 0.5, method="lower")
    middle = int(np.nan_to_num(median)) // (exact[0].unit * step) * step
    if len(exact) < len(columns):  # Floats equal exact values only if those are rounded alike.
        origins = [0]
    elif not is_time and np.ptp(values) < LONG:  # A new point's last digits then count too.
        origins = [middle]
    else:
        origins = [0, middle]
    # Over months, float64 resolves only several nanoseconds. A few times that close are no loss.
    needed = len(ticks) * (1 - MERGED_TIMES) if is_time else len(ticks)
    for origin in origins:
        measured = np.concatenate([column.minus(origin) for column in exact])
        kept = len(np.unique(measured[~np.isnan(measured)]))
        if kept == len(ticks) or (origin == origins[-1] and kept >= needed):
            return origin
    raise ValueError(
        f"Some values of {name!r} differ only in their last digits, which float64 cannot keep "
        "apart beside its other values. If they are codes, make the column a categorical (in a "
        "file, use --categories). Otherwise round them, or leave it out."
    )


def _has_lost_digits(column: Column) -> bool:
    return column.single or (column.exact is None and np.abs(column.present).max() >= LONG)


def is_identifier(name: str, columns: Sequence[Column]) -> bool:
    """Whether a column is one, by its name and by its cells in each table."""
    columns = [column for column in columns if not column.missing.all()]
    if not columns or any(c.kind == "date" or not c.is_whole for c in columns):
        return False
    rows = np.array([np.count_nonzero(~column.missing) for column in columns])
    distinct = np.array([column.distinct for column in columns])
    named, hinted = bool(ID_NAME.search(name)), bool(COUNTER_NAME.search(name))
    # This must hold in every table, since a column overwritten with a constant is a difference.
    mostly_distinct = bool((distinct > rows / 2).all())
    if all(column.kind == "text" for column in columns):
        if rows.max() >= FEWEST_ROWS and (distinct >= NEARLY_ALL * rows).all():
            return True
        if named and distinct.min() > MANY_LABELS:
            return True
        return mostly_distinct and bool(named or hinted or distinct.sum() > MOST_CATEGORIES)
    if named:
        return mostly_distinct
    numbers = [column.present_in_full for column in columns]
    never_repeat = all(len(np.unique(cells)) == n for cells, n in zip(numbers, rows, strict=True))
    return never_repeat and _counts_rows(numbers, hinted)


def lists_values(name: str, tables: Sequence[Table]) -> bool:
    """Whether weighted tables have a row for each value of a column, as for each age or county.

    Such a column never repeats, and the tables share its values, but that is also true of two
    surveys' row numbers. It is taken for a list if each value has the same other cells in every
    table or, where it is short, if the tables hold nearly the same values.
    """
    column = [table[name] for table in tables]
    others = [[table[other] for table in tables] for other in tables[0] if other != name]
    values = _distinct_rows([column])
    shortest, *longer = sorted(_distinct_rows([[part]]) for part in column)
    mostly_shared = not longer or values < sum(longer) + shortest / 2
    if _is_named(name) or not mostly_shared:
        return False
    is_consistent = _distinct_rows([column, *others]) == values
    if values <= LONGEST_SERIES:
        return is_consistent or values <= shortest + UNLISTED
    return is_consistent and _distinct_rows(others) <= values / 2


def row_numbers(table: Table, by: Sequence[Column]) -> list[str]:
    """The columns that only number the rows of a table of counts, whose raw rows have none.

    The other columns must tell the rows apart without them. If a second column never repeats
    either, that or the numbers may be what was counted, so the numbers then need a name like id.
    """
    unique = [name for name, column in table.items() if column.distinct == table.rows]
    numbers = [n for n in unique if ID_NAME.search(n) or (np.diff(table[n].values) == 1).all()]

    def told_apart_without(names: list[str]) -> bool:
        others = [[column] for name, column in table.items() if name not in names]
        return bool(others) and _distinct_rows(others + [[column] for column in by]) == table.rows

    return [name for name in numbers if told_apart_without(numbers if _is_named(name) else unique)]


def _is_named(name: str) -> bool:
    return bool(ID_NAME.search(name) or COUNTER_NAME.search(name))


def _distinct_rows(columns: Sequence[Sequence[Column]]) -> int:
    """The number of distinct rows in all the tables, given each column's part in each table."""
    keys = np.zeros(1, int)
    for parts in columns:
        for cells in _numbers(parts), _word_codes(parts):
            distinct, codes = np.unique(cells, return_inverse=True)
            keys = np.unique(keys * len(distinct) + codes, return_inverse=True)[1]
    return int(keys.max(initial=0)) + 1


def _numbers(parts: Sequence[Column]) -> np.ndarray:
    return np.concatenate([part.values if part.exact is None else part.exact for part in parts])


def _word_codes(parts: Sequence[Column]) -> np.ndarray:
    """Equal words have equal codes in every part, and any other cell has -1."""
    shared: dict[str, int] = {}
    codes = [[shared.setdefault(word, len(shared)) for word in part.levels] for part in parts]
    return np.concatenate([np.r_[c, -1][part.codes] for c, part in zip(codes, parts, strict=True)])


def _counts_rows(tables: list[np.ndarray], hinted: bool) -> bool:
    """Whether numbers that never repeat are consecutive, in each table or in all together."""
    every = np.unique(np.concatenate(tables))
    if len(every) < 2:
        return False
    consecutive = np.mean(np.diff(every) == 1)
    if hinted and consecutive >= 0.5:
        return bool(len(every) >= FEWEST_ROWS or consecutive == 1)
    counts_from_start = every[0] in (0, 1) and len(every) >= FEWEST_ROWS
    return bool(consecutive >= NEARLY_ALL and (counts_from_start or len(every) > LONGEST_SERIES))
