"""The stored cells of several files as tables, in which a cell means the same in each."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.amounts import FIGURES
from jaxbreg.data.frames.cells import MISSING, Cells, Format, Locale
from jaxbreg.data.frames.table import LONG, CellError, Column, Table, from_frame, parsed_number
from jaxbreg.tables.files.formats import flat_columns, read_stored
from jaxbreg.tables.files.layout import NoRowsError, check_sums, check_totals
from jaxbreg.tables.files.opening import STANDARD_INPUT, name_of
from jaxbreg.tables.files.source import Reading, Source, TypedCell, name_key
from jaxbreg.tables.findings.finding import listed


def read_together(paths: Sequence[Path], reading: Reading) -> list[Source]:
    """The files, with the first one's names for their columns. Among many, one may be empty."""
    sheets = reading.sheets
    if paths.count(STANDARD_INPUT) > 1:
        raise InputError("Standard input can be only one of the files.")
    if len(sheets) not in (0, 1, len(paths)):
        raise InputError(f"Give --sheet once, or once for each of the {len(paths)} files.")
    absent = MISSING | {word.casefold() for word in reading.missing}
    sources: list[Source] = []
    for path, sheet in zip(paths, itertools.cycle([[title] for title in sheets] or [[]])):
        name = f"{name_of(path)} [{sheet[0]}]" if len(sheets) > 1 else name_of(path)
        try:
            source = read_stored(path, dataclasses.replace(reading, sheets=sheet), name)
            check_totals(source)
            source = _with_table(source, reading, absent)
        except NoRowsError:
            if not sources or len(paths) < 3:
                raise
            source = Source(name, np.arange(0))
        if sources:
            # The stored cells are most of the memory, and only the first file's are written.
            source = dataclasses.replace(_named_like(source, sources[0]), stored=None)
        sources.append(source)
    texts = [
        {name: Cells(column, absent) for name, column in s.table.items() if column.kind == "text"}
        for s in sources
    ]
    formats = {}
    for name in {name for of_file in texts for name in of_file}:
        cells = [of_file[name] for of_file in texts if name in of_file]
        typed = [s.table[name] for s in sources if name in s.table]
        # Beside stored values, even categories are read, so that 1.0 is 1 and True is true.
        as_text = all(column.categorical and column.kind == "text" for column in typed)
        formats[name] = Format() if as_text else Format.of(cells, typed, reading.dates)
    return [_interpreted(*both, formats, reading) for both in zip(sources, texts, strict=True)]


def _with_table(source: Source, reading: Reading, absent: Collection[str]) -> Source:
    """The source with its wanted columns, whose text is not yet read, except for plain numbers."""
    wanted, as_text, decimal = reading.wanted(source.names), reading.as_text(source.names), None
    assert source.stored is not None
    if not isinstance(source.stored, dict):
        stored = flat_columns(source.stored).rename_columns(source.names)
        table = from_frame(stored, source.name, wanted)
    else:
        table, columns = Table(), dict(zip(source.names, source.stored.values(), strict=True))
        for name in wanted:
            cells, may_be_plain = columns[name], name not in as_text and reading.decimal != ","
            numbers = _plain_numbers(cells, absent) if may_be_plain else None
            table[name] = Column.of_text(cells) if numbers is None else Column.of_numbers(numbers)
            if numbers is not None and not decimal and _has_written_points(cells):
                decimal = "."
    # Only the options make a categorical, so that one table in two formats does not differ.
    for name, column in table.items():
        table[name] = column._replace(categorical=name in as_text)
    return dataclasses.replace(source, table=table, decimal=decimal)


def _plain_numbers(cells: Sequence[str], absent: Collection[str]) -> np.ndarray | None:
    """Numbers as a program writes them, with no doubt about their points. Most columns are."""
    try:
        numbers = np.array([np.nan if c.casefold() in absent else float(c) for c in cells])
    except ValueError:
        return None
    given = list(itertools.compress(cells, ~np.isnan(numbers)))
    joined = "".join(given)
    if "_" in joined:  # Python alone reads 2024_01 as a number.
        return None
    has_points = "." in joined and _has_written_points(given)
    if has_points and all(FIGURES[","].fullmatch(c.strip().lstrip("+-")) for c in given):
        return None  # The points may mark thousands.
    if (np.abs(numbers) >= LONG).any():
        return np.array(
            [np.nan if c.casefold() in absent else parsed_number(c) for c in cells], object
        )
    return numbers


def _has_written_points(cells: Sequence[str]) -> bool:
    return any("." in cell and cell != "." and type(cell) is not TypedCell for cell in cells)


def _named_like(source: Source, model: Source) -> Source:
    """A name that the model lacks takes the model's spelling, if only one fits."""
    extra = [name for name in source.table if name not in model.table]
    lacking = [name for name in model.table if name not in source.table]
    keys = Counter(map(name_key, extra + lacking))
    spelt = {name_key(name): name for name in lacking if keys[name_key(name)] == 2}
    names = {name: spelt.get(name_key(name), name) for name in extra}
    table = Table({names.get(name, name): column for name, column in source.table.items()})
    return dataclasses.replace(source, table=table)


def _interpreted(
    source: Source, texts: dict[str, Cells], formats: dict[str, Format], reading: Reading
) -> Source:
    shown = [Locale(source.decimal), *(c.shown(formats[name]) for name, c in texts.items())]
    # 1.234 has its usual meaning, unless semicolons hint that the comma is a decimal mark.
    has_comma = any(cells.has_comma(formats[name]) for name, cells in texts.items())
    plain = source.delimiter != ";" and not has_comma
    usual = Locale.agreed(shown).otherwise(Locale("." if plain else None))
    table = Table(source.table)
    for name, cells in texts.items():
        form = formats[name]
        form = form._replace(usual=usual.otherwise(Locale(order=form.usual.order)))
        try:
            table[name] = column = cells.read(form, Locale(reading.decimal, reading.dates))
        except CellError as error:
            where = source.locate(name, cells.column.row_of(error.cell))
            raise InputError(f"{where}: {error.cell!r} {error}. {error.advice}") from None
        if column.levels and not column.categorical:
            words = listed([*map(repr, column.levels)])
            reading.note(
                f"{source.locate(name, column.row_of(column.levels[0]))}: among the {column.kind}s "
                f"are words, each read as a value of its own: {words}. "
                "See --missing and --categories."
            )
        if form.pattern == "date" and form.first_year and cells.has_short_years(reading.dates):
            years = f"{form.first_year} to {form.first_year + 99}"
            reading.note(f"{source.name}, column {name!r}: two-digit years are read as {years}")
    for name, column in table.items():
        if column.categorical:
            table[name] = column.as_text()._replace(categorical=True)
    source = dataclasses.replace(source, table=table, decimal=reading.decimal or usual.decimal)
    check_sums(source)
    return source
