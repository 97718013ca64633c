"""The samples that a command works on: one for each file, or for each value of a column.

The files are read together, so that a cell means the same in each.
"""

import dataclasses
import difflib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.frames.cells import FIGURES, MISSING, Cells, Format, Locale
from jaxbreg.data.frames.dates import MONTH, MONTHS
from jaxbreg.data.frames.encoding import row_numbers
from jaxbreg.data.frames.table import LONG, CellError, Column, Table, from_frame, parsed_number
from jaxbreg.tables.compare_many import MOST_SAMPLES
from jaxbreg.tables.files.formats import flat_columns, read_stored
from jaxbreg.tables.files.layout import check_sums, check_totals
from jaxbreg.tables.files.source import (
    STANDARD_INPUT,
    Reading,
    Source,
    TypedCell,
    meant,
    name_key,
    name_of,
)
from jaxbreg.tables.findings.finding import listed

# pandas and R write these row labels, often to only one of the files.
ROW_LABELS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
WHOLE = re.compile(r"^(-?\d+)\.0$")
MISSING_LABEL = "(missing)"
WEEKDAYS = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
WORD, FULL_YEAR = re.compile(r"\d+|[^\W\d_]+"), re.compile(r"(19|20)\d\d")


def read_samples(paths: Sequence[Path], reading: Reading) -> list[Source]:
    """The reference, and then the samples to compare with it."""
    if len(paths) > MOST_SAMPLES + 1:
        raise InputError(f"There are {len(paths):,} files. The limit is {MOST_SAMPLES + 1}.")
    sources = read_together(paths, reading)
    _check_options(reading, [name for source in sources for name in source.names])
    _spell_alike(sources)
    if reading.weights is not None:
        sources = [_with_weights(source, reading) for source in sources]
        _check_kind_of_weights(sources, reading)
    if reading.groups is not None:
        codes: dict[str, int] = {}
        sources = [_with_groups(source, reading, codes) for source in sources]
    by = None if reading.by is None else _pop_column(sources[0], "--by", reading)
    for source in sources:
        _require_finite(source)
    if not reading.columns:
        sources = _without_row_labels(sources, [by[1]] if by else [])
    _fill_omitted_keys(sources)
    for source in sources[: 1 if len(sources) > 2 else 2]:
        if not source.table:
            raise InputError(f"{source.name} has no column left to compare.")
    sources = _split(sources[0], *by, reading) if by else _named_apart(sources)
    _note_roles(sources, reading)
    for source in sources[: 1 if len(sources) > 2 else 2]:  # One of many only gets a remark.
        if source.shortfall:
            advice = " Choose another --reference." if by and len(sources) > 2 else ""
            raise InputError(f"{source.name} {source.shortfall}.{advice}")
    return sources


def chosen_columns(sources: Sequence[Source], reading: Reading) -> list[str] | None:
    """The estimators' `columns`, under the reference's names for them."""
    return _every_column(sources) if reading.columns else None


def _every_column(sources: Sequence[Source]) -> list[str]:
    return list(dict.fromkeys(name for source in sources for name in source.table))


def _fill_omitted_keys(sources: list[Source]) -> None:
    for source, name in itertools.product(sources, _every_column(sources)):
        if source.omits_keys and name not in source.table:
            blank = np.broadcast_to(np.nan, len(source.rows))
            source.table[name] = Column.of_values("number", blank)


def _named_apart(sources: list[Source]) -> list[Source]:
    named: dict[str, Source] = {}
    for source in sources:
        label = source.label
        while label in named:
            label += " again"
        named[label] = dataclasses.replace(source, label=label)
    return list(named.values())


def _pop_column(source: Source, option: str, reading: Reading) -> tuple[str, Column] | None:
    """Take the column that an option names out of those to compare, if the source has it."""
    asked = reading.roles[option]
    if len(fitting := meant([asked], list(source.table))) > 1:
        raise InputError(f"{option} {asked} may mean any of {fitting}.")
    return (fitting[0], source.table.pop(fitting[0])) if fitting else None


def _with_weights(source: Source, reading: Reading) -> Source:
    if not (named := _pop_column(source, "--weights", reading)):
        return source
    (name, column), are_counts = named, reading.weights_are == "counts"
    weights = column.values if column.kind == "number" else np.full(len(column.values), np.nan)
    is_valid, rule = (weights >= 0) & (weights < np.inf), "a weight must be a number"
    if are_counts:
        is_valid, rule = is_valid & (weights == weights.round()), "a count must be a whole number"
    if not is_valid.all():
        cell = column.cell(row := int(is_valid.argmin()))
        shown = "missing" if cell is None else repr(cell).removesuffix(".0")
        raise InputError(f"{source.locate(name, row)}: it is {shown}, and {rule}, 0 or more.")
    return dataclasses.replace(source, weights=weights, are_counts=are_counts)


def _check_kind_of_weights(sources: list[Source], reading: Reading) -> None:
    every = np.concatenate([[], *(s.weights for s in sources if s.weights is not None)])
    # Zeros and ones only choose rows, so they mean the same under both readings.
    if not reading.weights_are and not (every % 1).any() and (every > 1).any():
        raise InputError(
            f"The weights in {reading.weights!r} are whole numbers, which can be read in two ways. "
            "Use --weights-are counts if a row stands for that many observations, or "
            "--weights-are sampling if each row is one observation, as in a survey."
        )


def _with_groups(source: Source, reading: Reading, codes: dict[str, int]) -> Source:
    if not (named := _pop_column(source, "--groups", reading)):
        return source
    name, labels = named
    if labels.missing.any():
        raise InputError(
            f"{source.locate(name, int(labels.missing.argmax()))}: it is missing, and --groups "
            "needs a label in every row. Give a row that depends on no other a label of its own."
        )
    shared = np.array([codes.setdefault(label, len(codes)) for label in labels.levels])
    return dataclasses.replace(source, groups=shared[labels.codes])


def _without_row_labels(sources: list[Source], by: list[Column]) -> list[Source]:
    labels = set[str]()
    for source in sources:
        labels.update(filter(ROW_LABELS.fullmatch, source.table))
        if source.are_counts:
            labels.update(row_numbers(source.table, by))
    for source, name in itertools.product(sources, labels):
        source.table.pop(name, None)
    left_out = [name or "(unnamed)" for name in sorted(labels)]
    return [dataclasses.replace(source, left_out=left_out) for source in sources]


def _require_finite(source: Source) -> None:
    counted = True if source.weights is None else source.weights > 0
    for name, column in source.table.items():
        if (is_infinite := np.isinf(column.values) & counted).any():
            value = column.values[row := int(is_infinite.argmax())]
            raise InputError(
                f"{source.locate(name, row)}: {value} is not a finite number. "
                f"Correct it, or use --missing={value}."
            )


def _note_roles(sources: list[Source], reading: Reading) -> None:
    """Say which files lack the column of weights or of groups, and which samples share groups."""
    unweighted = [source.name for source in sources if source.table and source.weights is None]
    if reading.weights is not None and unweighted:
        lack = f"{listed(unweighted)}: no column {reading.weights!r}"
        reading.note(f"{lack}, so the rows weigh the same")
    ungrouped = [source.name for source in sources if source.table and source.groups is None]
    if reading.groups is not None and ungrouped:
        lack = f"{listed(ungrouped)}: no column {reading.groups!r}"
        reading.note(f"{lack}, so the rows are taken as independent")
    first, *others = (np.empty(0) if s.groups is None else s.groups for s in sources)
    if shared := len(np.intersect1d(first, np.concatenate(others))):
        reading.note(
            f"{shared:,} values of {reading.groups!r} in {sources[0].name} are also in another "
            "sample, and each is taken for the same group there, as in a panel."
        )


def _split(whole: Source, by: str, column: Column, reading: Reading) -> list[Source]:
    """The reference, and then the other values in order. Missing cells are a value, the last."""
    missing = [-1] if column.missing.any() else []
    labels = [*column.levels, MISSING_LABEL] if missing else column.levels
    if not 2 <= len(labels) <= MOST_SAMPLES + 1:
        advice = " Make a coarser one, such as the month." if len(labels) > 2 else ""
        raise InputError(
            f"--by needs a column with 2 to {MOST_SAMPLES + 1} values. {by!r} has "
            f"{len(labels):,}: {listed(labels)}.{advice}"
        )
    try:
        codes = _in_natural_order(column, reading) + missing
    except CellError as error:
        raise InputError(f"--by {by}: {error.cell!r} {error}. {error.advice}") from None
    parts = [whole.part(np.flatnonzero(column.codes == code), by, labels[code]) for code in codes]
    if (reference := reading.reference) is not None:
        fitting = [part for part in parts if _spelling(part.label) == _spelling(reference)]
        if not fitting:
            values = listed([part.label for part in parts])
            raise InputError(f"--reference {reference} is not a value of {by!r}: {values}.")
        parts.sort(key=lambda part: part is not fitting[0])
    return parts


def _spelling(label: str) -> str:
    return WHOLE.sub(r"\1", label.casefold())


def _spell_alike(sources: list[Source]) -> None:
    """Give categories that differ only in case, or as 1 and 1.0, their first spelling."""
    first: dict[tuple[str, str], str] = {}
    for source in sources:
        for name, column in source.table.items():
            if column.levels:
                labels = [first.setdefault((name, _spelling(word)), word) for word in column.levels]
                source.table[name] = column.relabelled(labels)


def _check_options(reading: Reading, names: list[str]) -> None:
    roles = [*reading.roles.values()]
    for name in *(reading.columns or ()), *reading.ignore, *reading.categories, *roles:
        if not meant([name], names):
            guesses = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise InputError(f"There is no column {name!r}.{guesses}")
    if len({meant([name], names)[0] for name in roles}) < len(roles):
        raise InputError(f"{' and '.join(reading.roles)} each need a column of their own.")


def _in_natural_order(column: Column, reading: Reading) -> list[int]:
    """The codes of its levels: numbers and dates by value, and then words.

    It raises a `CellError` for dates or numbers that can be read in two ways.
    """
    labels, calendar = column.levels, _calendar(column.levels)
    by_words = sorted(range(len(labels)), key=lambda code: _words(labels[code], calendar))
    cells = Cells(Column.of_text(labels))
    form = Format.of([cells], [], reading.dates)
    try:
        values = cells.read(form, Locale(reading.decimal, reading.dates)).values
    except CellError:
        if len(labels) > 2:
            raise
        return by_words  # Two labels have no sequence to get wrong.
    words = "".join(itertools.compress(labels, np.isnan(values)))
    if any(map(str.isdigit, words)):  # 2024-9 is no date, but belongs beside 2024-10, which is.
        return by_words
    return sorted(by_words, key=np.nan_to_num(values, nan=np.inf).item)


def _calendar(labels: Sequence[str]) -> dict[str, int]:
    """The places of months and weekdays, if most labels have one. Else MAR may be Morocco."""
    words = [WORD.findall(label.casefold()) for label in labels]
    places: dict[str, int] = {}
    for pattern, names in (MONTH, MONTHS), (WEEKDAY, WEEKDAYS):
        matches = [[word for word in some if re.fullmatch(pattern, word)] for some in words]
        if sum(map(bool, matches)) > len(labels) / 2:
            places |= {word: names.index(word[:3]) + 1 for some in matches for word in some}
    return places


def _words(label: str, calendar: dict[str, int]) -> tuple[list[tuple[int, object]], str]:
    """A key to sort by: any year, as in Q1 2024, and then each number, month, weekday or word."""
    words = WORD.findall(label.casefold())
    words = list(filter(FULL_YEAR.fullmatch, words))[:1] + words
    numbers = (int(word) if word.isdecimal() else calendar.get(word) for word in words)
    return [(1, w) if n is None else (0, n) for w, n in zip(words, numbers, strict=True)], label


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
        source = read_stored(path, dataclasses.replace(reading, sheets=sheet), name)
        if source.stored is not None:
            check_totals(source)
            source = _with_table(source, reading, absent)
        elif not sources or len(paths) < 3:
            raise InputError(f"{name} has no rows of data.")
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
