"""Which of a file's rows are its header and its data, and which are titles, units and footnotes."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.cells import AMOUNT, MISSING, tidied
from jaxbreg.data.frames.dates import CLOCK, DATE
from jaxbreg.data.frames.table import Column, Table
from jaxbreg.data.rounding import FLOAT32_ERROR
from jaxbreg.tables.files.source import Reading, Source

TOTAL = re.compile(
    r"(\w+ )?(?P<sub>sub-?)?totals?( ?\(.*\))?:?|(sum|summe|gesamt|average|avg|mean|median):?",
    re.IGNORECASE,
)
# These may be a diagnosis, a ticker or an answer, so the row's numbers must agree.
EVERYTHING = re.compile(r"(all|overall):?", re.IGNORECASE)
MARGIN_LABELS = "All", "Overall"  # pandas names its margins so, and people their last rows.
UNIT = re.compile(
    r"[(\[].+[)\]]|[%$€£¥₹]|°[CF]?|USD|EUR|GBP|CHF|(?!n/)[^\W\d]{1,4}/[^\W\d]{1,3}\^?\d?"
    r"|[kcmμn]?(?:[gmslLVWJ]|Hz|Pa|Wh|mol)[23]?|mmHg|bpm|ppm|lbs?|oz|ft|in|mi|mph|[kMG]B"
    r"|sec|min|h|hrs?|(?:second|minute|hour|day|week|month|year|yr)s?|percent|(?i:y+-m+-d+)"
)
LOOKED_AT = 100  # So many rows tell what the columns hold.
MARGIN = 5  # So many rows may be titles that are as wide as the table, or totals under it.
ROUNDED_SHARE = 0.05  # A total that may be off by more of its terms' range would fit by chance.

Row = list[str]


def under_header(
    numbered: Iterable[tuple[int, Row]], reading: Reading, name: str, merged: Collection[int] = ()
) -> Source:
    """The table among a file's rows. Cells are `merged` on some lines, as above two columns."""
    lines, rows = _filled_rows(numbered, reading, name)
    first = _header_place(lines, rows) if rows and reading.skip is None else 0
    if len(rows) <= first + 1:
        return Source(name)
    first, top, header = _whole_header(lines, rows, first, merged)
    if first:
        _check_header(rows[first - 1 : first + LOOKED_AT], lines[first], name)
        reading.note(
            f"{name}: the table starts on line {lines[first]}. Use --skip to say otherwise."
        )
    if top > first + 1:
        reading.note(f"{name}: lines {lines[first]} to {lines[top - 1]} are read as one header")
    if reading.skip is None and not _is_header(header, rows[top : top + 5]):
        top = first
    if top == first or header == list(map(str, range(len(header)))):
        header = [f"column {j}" for j in range(len(header))]
    if top > first and _are_units(rows[top], rows[top + 1 : top + 1 + LOOKED_AT]):
        units = ", ".join(filter(None, rows[top]))
        reading.note(f"{name}, line {lines[top]}: left out a row of units, {units}")
        top += 1
    data_rows = _with_blank_lines if len(header) == 1 else _without_footnotes_and_headers
    lines, rows = data_rows(lines[first:], rows[first:], top - first, reading, name)
    if not rows:
        return Source(name)
    _check_rows(lines, rows, header, name)
    every = zip(header, itertools.zip_longest(*rows, fillvalue=""), strict=False)
    # A trailing delimiter makes a column with no name and no cells.
    kept = [(key, cells) for key, cells in every if key.strip() or any(map(str.strip, cells))]
    return Source.of(name, [key for key, _ in kept], dict(kept), len(rows), lines)


def check_totals(source: Source) -> None:
    """Refuse a row at either end whose first cell is a label such as Total."""
    stored, count = source.stored, len(source.rows)
    assert stored is not None
    if isinstance(stored, dict):
        columns = list(stored.values())
        if not source.names[0] and columns[0][-1].isdecimal():  # pandas numbers the rows so.
            del columns[0]
    else:  # The label of a row of typed cells is in its first column of text.
        columns = [column for column in stored.columns if "string" in str(column.type)]
    for row in _outer_rows(count):
        label, cells = next(((str(c[row]), c) for c in columns if _is_given(str(c[row]))), ("", ()))
        total = TOTAL.fullmatch(label.strip())
        # A label that recurs may be a category, so then only its numbers can tell.
        if total and (total["sub"] or [*map(str, cells)].count(label) == 1):
            raise InputError(
                f"{source.locate(None, row)}: {label!r} looks like a row of totals. Remove it."
            )


def check_sums(source: Source) -> None:
    """Refuse numbers that add up or average the rows above or below them, whatever their labels."""
    for name, column in source.table.items():
        values = np.nan_to_num(column.values, posinf=0, neginf=0)
        for rows in np.arange(len(values)), np.arange(len(values))[::-1]:
            if (place := _first_sum(values[rows])) is not None:
                raise InputError(
                    f"{source.locate(name, rows[place])}: it is the sum of the other rows, or of "
                    "a group. Remove such rows, or leave the column out with --ignore."
                )
    for row in _outer_rows(len(source.rows)):
        if _sums_up(source.table, row):
            raise InputError(
                f"{source.locate(None, row)}: its numbers are the sums or the means of the other "
                "rows. Remove it."
            )
    if label := _margin_label(source.table):
        raise InputError(
            f"{source.locate(None, len(source.rows) - 1)}: {label!r} looks like a row of totals. "
            "Remove it."
        )


def _outer_rows(count: int) -> list[int]:
    return [*range(count)[:1], *range(1, count)[-MARGIN:]]


def _others(row: int) -> slice:
    """The rows that this one may sum up: those above it, or all below the first."""
    return np.s_[:row] if row else np.s_[1:]


def _own_word(column: Column, row: int) -> str:
    """The cell's word, if no other row has it."""
    code = column.codes[row]
    return column.levels[code] if code >= 0 and (column.codes == code).sum() == 1 else ""


def _lacks_label(table: Table, row: int) -> bool:
    gaps = (column.missing for column in table.values() if column.kind != "number")
    return any(missing[row] and not missing[_others(row)].any() for missing in gaps)


def _figures(table: Table, row: int) -> Iterator[tuple[float, np.ndarray]]:
    """Each of a row's numbers, and the terms that it may sum up."""
    for name, column in table.items():
        value, terms = float(column.values[row]), column.values[_others(row)]
        if name and column.kind == "number" and np.isfinite(value):
            yield value, terms[np.isfinite(terms)]


def _are_whole(value: float, terms: np.ndarray) -> bool:
    return value.is_integer() and not (terms % 1).any()


@np.errstate(over="ignore", invalid="ignore")
def _is_rounded_from(exact: float, value: float, terms: np.ndarray) -> bool:
    """A figure may be rounded to its last decimal, but whole numbers must fit exactly."""
    if _are_whole(value, terms):
        return bool(exact == value)
    places = -int(Decimal(f"{value:.12g}").as_tuple().exponent)
    error = max(10.0**-places / 2 if places > 0 else 0, FLOAT32_ERROR * abs(value))
    return math.isclose(exact, value, abs_tol=min(error, ROUNDED_SHARE * np.ptp(terms)))


@np.errstate(over="ignore", invalid="ignore")
def _sums_up(table: Table, row: int) -> bool:
    """Whether most of a row's numbers are the sums of other rows or, by its label, their means.

    Ordinary rows are often near the mean, and one number may be a sum by chance. So the row needs
    a label that is missing or like All, or two sums, or a large sum in the first or last row.
    """
    words = (_own_word(column, row) for column in table.values())
    is_named = any(EVERYTHING.fullmatch(word) or TOTAL.fullmatch(word) for word in words)
    is_marked, figures = is_named or _lacks_label(table, row), list(_figures(table, row))
    fitting, is_clear = 0, is_marked
    for value, terms in figures:
        if not terms.size or (not is_named and (np.count_nonzero(terms) < 3 or value in terms)):
            continue
        is_sum, largest = _is_rounded_from(terms.sum(), value, terms), np.abs(terms).max()
        if is_marked:
            fitting += is_sum or _is_rounded_from(terms.mean(), value, terms)
        elif is_sum and abs(value) > largest:
            fitting += 1
            is_digit = value.is_integer() and abs(value) < 10
            is_outermost = row in (0, len(next(iter(table.values())).values) - 1)
            is_clear |= fitting > 1 or (is_outermost and not is_digit and abs(value) > 2 * largest)
    return is_clear and fitting > len(figures) / 2


def _margin_label(table: Table) -> str | None:
    """The last row's label, if it is a pivot table's margin, which pools rows that we cannot see.

    A pooled mean lies among those of the groups, and a pooled extreme is one of theirs.
    """
    for column in table.values():
        row = len(column.values) - 1
        if not row or (label := _own_word(column, row)) not in MARGIN_LABELS:
            continue
        if _lacks_label(table, row) or any(name.split()[-1:] == [label] for name in table):
            return label
        groups = np.where(column.codes < 0, column.values, column.codes)[:row]
        fits = [_may_be_pooled(value, terms) for value, terms in _figures(table, row) if terms.size]
        if len(np.unique(groups)) == row and fits and all(fits):
            return label
    return None


@np.errstate(over="ignore", invalid="ignore")
def _may_be_pooled(value: float, terms: np.ndarray) -> bool:
    if value in (terms.min(), terms.max()) or _is_rounded_from(terms.sum(), value, terms):
        return True
    return bool(terms.min() < value < terms.max()) and not _are_whole(value, terms)


def _first_sum(values: np.ndarray) -> int | None:
    """The first of a chain of values that each add up the rows since the last.

    A few numbers may add up by chance, and those that double or repeat in a cycle always do. So
    only sums over twice their largest term count. They must have ten terms in all, and reach the
    end or have five values.
    """
    rest, added, sums = values, 0, dict[float, int]()
    for _ in range(2 * MARGIN):  # Each link costs a pass over the column.
        terms = np.cumsum(rest != 0) - 1
        fits = np.abs(2 * rest - np.cumsum(rest)) < 1e-4 * np.abs(rest)
        if not (fits := fits & (terms > 0)).any():
            break
        largest = np.maximum.accumulate(np.abs(np.r_[0, rest[:-1]]))
        is_clear = fits & (np.abs(rest) > 2 * largest)
        place = int((is_clear if is_clear.any() else fits).argmax())
        if is_clear[place]:
            sums.setdefault(rest[place], len(values) - len(rest) + place)
            added += terms[place]
            if added >= 10 and (place >= len(rest) - MARGIN or len(sums) >= 5):
                return min(sums.values())
        rest = rest[place + 1 :]
    return None


def is_figure(cell: str) -> bool:
    """Whether it is a number, date or time. With letters after it, as in 5k, it may be a name."""
    cell = tidied(cell)
    if DATE.fullmatch(cell) or CLOCK.fullmatch(cell):
        return True
    return bool(AMOUNT.fullmatch(cell)) and not cell[-1].isalpha()


def _filled_rows(
    numbered: Iterable[tuple[int, Row]], reading: Reading, name: str
) -> tuple[list[int], list[Row]]:
    """The lines and rows that are not empty."""
    lines, rows, empty = [], [], 0
    for line, row in numbered:
        if any(map(str.strip, row)) or row == [""]:
            lines.append(line)
            rows.append(row)
        elif len(row) > 1:
            empty += 1
    if empty:
        reading.note(f"{name}: skipped {empty:,} rows with nothing in any cell")
    if any(len(row) > 1 for row in rows[-LOOKED_AT:]):  # A lone "" is a cell only in one column.
        return [*itertools.compress(lines, map(any, rows))], [*filter(any, rows)]
    return lines, rows


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_given(cell: str) -> bool:
    return tidied(cell).casefold() not in MISSING


def _is_name(cell: str) -> bool:
    """Whether it is a word, and neither a number nor a unit."""
    return cell[:1].isalpha() and cell.casefold() != "inf" and not UNIT.fullmatch(tidied(cell))


def _holds_figures(cells: Iterable[str], share: float = 1) -> bool:
    given = list(filter(_is_given, cells))
    return bool(given) and sum(map(is_figure, given)) >= share * len(given)


def _holds_categories(cells: Sequence[str]) -> bool:
    return len(cells) >= 20 and len(set(cells)) <= len(cells) / 4


def _header_place(lines: list[int], rows: list[Row]) -> int:
    """The place of the first row below any titles."""
    width = Counter(map(len, rows[-LOOKED_AT:])).most_common(1)[0][0]
    fullest = max(map(_filled, rows[:LOOKED_AT]))

    def is_narrow(row: Row) -> bool:
        return len(row) < width - 1  # A header may lack the name of the rows' labels.

    def is_short_title(row: Row) -> bool:
        if row[0].startswith("sep="):  # Excel reads such a line as the delimiter.
            return True
        if _filled(row) == fullest or is_figure(row[0]):
            return False
        is_padded = bool(row[0].strip()) and _filled(row) <= fullest / 2
        return is_narrow(row) or is_padded

    def is_set_apart(place: int) -> bool:
        """Whether the row above this one is plainly no part of the table."""
        before, line, after = lines[place - 1 : place + 2]
        follows_gap = line > before + 1 and after == line + 1
        # A comma splits the title "Sales, March 2024" into as many cells as two columns have.
        follows_dated_title = width == 2 and place == first + 1 and is_figure(rows[first][-1])
        return follows_gap or follows_dated_title or rows[place - 1][0].startswith("# ")

    def heads_table(place: int) -> bool:
        """Whether this row is the header, although those above it are as wide as the table."""
        row, below = rows[place], rows[place + 1 : place + 1 + LOOKED_AT]
        columns = list(zip(*below, strict=False))
        if is_narrow(row) or any(map(is_figure, row)) or not all(map(_is_given, row)):
            return False
        if any(name in cells for name, cells in zip(row, columns, strict=False)):
            return False  # Values recur, and names do not.
        has_figures = any(map(_holds_figures, columns))
        if width == 1:
            return has_figures and _is_name(row[0])
        if is_set_apart(place):
            return has_figures or any(map(_holds_categories, columns))
        return has_figures and _filled(row) > _filled(rows[place - 1])

    first = next((i for i, row in enumerate(rows[:LOOKED_AT]) if not is_short_title(row)), 0)
    later = range(first + 1, min(first + 1 + MARGIN, len(rows) - 1))
    return next(filter(heads_table, later), first)


def _whole_header(
    lines: list[int], rows: list[Row], place: int, merged: Collection[int]
) -> tuple[int, int, Row]:
    """The header's first place, the place after its last, and the names that its rows make.

    A row heads the next if its cells are merged, or if it repeats a name, as pandas writes it.
    pandas also gives the names of its index a row of their own, in which all else is empty.
    """
    first, end = place, place + 1
    while first and lines[first] - 1 in merged:
        first -= 1
    while True:
        columns = itertools.zip_longest(*rows[first:end], fillvalue="")
        names = [" ".join(dict.fromkeys(filter(None, parts))) for parts in columns]
        if end + 1 >= len(rows) or any(is_figure(c) and not _is_year(c) for c in rows[end]):
            return first, end, names
        repeats = any(left == right and _is_name(left) for left, right in itertools.pairwise(names))
        below = itertools.chain(*rows[end + 1 : end + 3])
        if not (lines[end - 1] in merged or (repeats and any(map(is_figure, below)))):
            break
        end += 1
    index = list(itertools.takewhile(bool, rows[end]))
    is_index = end > first + 1 and _filled(rows[end]) == len(index) < len(names)
    if is_index and all(row[:1] != index[:1] for row in rows[end + 1 :]):
        return first, end + 1, index + names[len(index) :]
    return first, end, names


def _is_year(cell: str) -> bool:
    return cell.isdecimal() and 1900 <= int(cell) <= 2100


def _is_header(row: Row, below: list[Row]) -> bool:
    """Whether a first row names the columns. Figures do so only as 0, 1, 2 or as a run of years."""
    given = list(filter(_is_given, row))
    if not given or not all(map(is_figure, given)):
        return True
    if len(row) == 1 or not row[0].isdecimal():
        return False
    start = int(row[0])
    if row != [str(start + j) for j in range(len(row))]:
        return False
    has_years_below = any(other[0][:2] == row[0][:2] for other in below)
    return start == 0 or (_is_year(row[0]) and not has_years_below)


def _are_units(row: Row, below: list[Row]) -> bool:
    """Whether the words of a row are the units of the figures below, and not odd values."""
    columns = zip(row, zip(*below, strict=False), strict=False)
    words = [(cell, cells) for cell, cells in columns if _is_given(cell) and not is_figure(cell)]
    unique = [(tidied(word), cells) for word, cells in words if word not in cells]
    known = {word for word, cells in unique if UNIT.fullmatch(word) and _holds_figures(cells, 0.8)}
    if any(map(is_figure, row)):  # The figure may be a ratio's unit, 1.
        return len(known) > 1
    if known:
        return True
    if len(unique) < len(words):  # Values recur, and units do not.
        return False
    unknown = {word for word, cells in unique if _holds_figures(cells)}
    stands_alone = len(row) > 1 and sum(map(_is_given, row)) == 1
    return len(unknown) >= (1 if stands_alone else 2)


def _without_footnotes_and_headers(
    lines: list[int], rows: list[Row], top: int, reading: Reading, name: str
) -> tuple[list[int], list[Row]]:
    """The data from the place `top` on. Footnotes are lone texts at the end, after a blank line."""
    end = len(rows)
    for place in range(end - 1, top, -1):
        text, *rest = rows[place]
        if any(rest) or is_figure(text):
            break
        if lines[place] > lines[place - 1] + 1 and all(row[0] != text for row in rows[:place]):
            reading.note(f"{name}: left out the footnotes from line {lines[place]} on")
            end = place
            break
    header = rows[:top]
    kept = [place for place in range(top, end) if rows[place] not in header]
    if repeats := end - top - len(kept):
        reading.note(f"{name}: left out {repeats:,} repeats of the header")
    return [lines[place] for place in kept], [rows[place] for place in kept]


def _with_blank_lines(
    lines: list[int], rows: list[Row], top: int, reading: Reading, name: str
) -> tuple[list[int], list[Row]]:
    """One column's data from the place `top` on. A blank line above a value is a missing cell."""
    gaps = [
        range(lines[place] + 1 + rows[place][0].count("\n"), lines[place + 1])
        for place in range(max(top - 1, 0), len(rows) - 1)
    ]
    if len(gaps) > 3 and all(len(gap) == 1 for gap in gaps[1:]):
        raise InputError(
            f"{name}: every other line is blank, which may be spacing or missing cells. "
            "Remove the blank lines, or write NA in them."
        )
    if blank := {line: [""] for gap in gaps for line in gap}:
        reading.note(f"{name}: read {len(blank):,} blank lines as missing cells")
    by_line = dict(zip(lines[top:], rows[top:], strict=True)) | blank
    lines = sorted(by_line)
    return lines, [by_line[line] for line in lines]


def _check_header(rows: list[Row], line: int, name: str) -> None:
    """One column of cells like a|b, under its name, looks like a table under a title."""
    title, header, *below = rows
    words = [(j, word) for j, word in enumerate(header) if _is_name(word) and _is_given(word)]
    recurs = any(row[j : j + 1] == [word] for row in below if row != header for j, word in words)
    if len(title) == 1 and (recurs or below.count(header) > 4):
        raise InputError(
            f"{name}, line {line}: it may be the header, or data. Use --skip, or --delimiter tab "
            "for a single column."
        )


def _check_rows(lines: list[int], rows: list[Row], names: Row, name: str) -> None:
    width = len(names)
    for line, row in zip(lines, rows, strict=True):
        if len(row) != width and (_filled(row[width:]) or any(names[len(row) :])):
            raise InputError(
                f"{name}, line {line}: it has {len(row)} cells, but the header has {width}. "
                "Correct it, or use --delimiter or --skip."
            )
