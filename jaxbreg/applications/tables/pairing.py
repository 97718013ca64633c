"""The two tables that a command works on."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.messages import note
from jaxbreg.applications.tables.options import Reading, key
from jaxbreg.applications.tables.reading import Source, read
from jaxbreg.estimators.printing import left_out_remark
from jaxbreg.estimators.tables.encoding import Encoding
from jaxbreg.estimators.tables.table import Column, Table

ROW_LABELS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two tables with the same columns, less any identifiers."""

    names: tuple[str, str]
    tables: tuple[Table, Table]
    rows: tuple[np.ndarray, np.ndarray]  # their numbers in their files, from 1
    columns: list[str]
    left_out: list[str]
    source: Source  # the first file

    @classmethod
    def of_files(cls, first: Path, second: Path, reading: Reading) -> "Pair":
        source, other = read(first, reading), read(second, reading)
        _check_options(reading, [*source.names, *other.names])
        spelt = {key(name): name for name in source.names}
        tables = source.table, Table({spelt.get(key(n), n): c for n, c in other.table.items()})
        rows = [np.arange(table.rows) for table in tables]
        names = str(first), str(second) + " again" * (first == second)
        return cls._of(names, tables, rows, source, reading)

    @classmethod
    def of_split(cls, path: Path, by: str, reading: Reading) -> "Pair":
        columns = None if reading.columns is None else [*reading.columns, by]
        ignore = [name for name in reading.ignore if key(name) != key(by)]
        wider = dataclasses.replace(
            reading, columns=columns, ignore=ignore, categories=[*reading.categories, by]
        )
        source = read(path, wider)
        _check_options(wider, source.names)
        by = next(name for name in source.names if key(name) == key(by))
        table = Table(source.table)
        groups = table.pop(by)
        if len(groups.levels) != 2 or len(groups.present) < len(groups.values):
            found = [*groups.levels, *["(missing)"] * (len(groups.present) < len(groups.values))]
            raise InputError(
                f"--by needs a column with two values and no missing cell. {by!r} has "
                f"{len(found)}: {', '.join(found[:8])}{', ...' * (len(found) > 8)}."
            )
        levels = sorted(groups.levels)
        rows = [np.flatnonzero(groups.values == groups.levels.index(level)) for level in levels]
        names = f"{by} = {levels[0]}", f"{by} = {levels[1]}"
        return cls._of(names, (table.take(rows[0]), table.take(rows[1])), rows, source, reading)

    @classmethod
    def _of(
        cls,
        names: tuple[str, str],
        tables: tuple[Table, Table],
        rows: Sequence[np.ndarray],
        source: Source,
        reading: Reading,
    ) -> "Pair":
        # The row labels that pandas and R write, often to only one of the files.
        labels = sorted(
            {
                n
                for table in tables
                for n in table
                if ROW_LABELS.fullmatch(n) and not reading.columns
            }
        )
        tables = _without(tables[0], labels), _without(tables[1], labels)
        for name, table, other in zip(names, tables, tables[::-1], strict=True):
            if lacking := [repr(column) for column in other if column not in table]:
                raise InputError(
                    f"{name} has no column {', '.join(lacking)}. Use --ignore or --columns."
                )
            if table and table.rows < 2:
                raise InputError(f"{name} needs at least 2 rows, and has {table.rows}.")
        for name, column in tables[0].items():
            kinds = {table[name].kind for table in tables if len(table[name].present)}
            if len(kinds) > 1:
                raise InputError(
                    f"Column {name!r} holds {column.kind} values in {names[0]}, but "
                    f"{tables[1][name].kind} values in {names[1]}. Use --categories or --ignore."
                )
        tables = _spelt_alike(*tables)
        encoding = Encoding.of(
            dict(zip(names, tables, strict=True)), reading.columns and list(tables[0])
        )
        for name, table in zip(names, tables, strict=True):
            encoding(table, name)  # so that any error names the file
        if left_out := [name or "(unnamed)" for name in labels] + encoding.left_out:
            note(f"{left_out_remark(left_out)}. Use --columns to choose.")
        return cls(
            names,
            tables,
            (rows[0] + 1, rows[1] + 1),
            list(encoding.places),
            left_out,
            source,
        )


def _without(table: Table, names: Sequence[str]) -> Table:
    return Table({name: column for name, column in table.items() if name not in names})


def _spelt_alike(first: Table, second: Table) -> tuple[Table, Table]:
    """Categories that differ only in case are one, in the spelling that comes first."""
    tables = Table(first), Table(second)
    for name in first:
        spelt: dict[str, str] = {}
        for table in tables:
            if levels := table[name].levels:
                own = [spelt.setdefault(level.casefold(), level) for level in levels]
                _, codes, merged, _ = Column.of_text([*own, None])
                values = codes[np.nan_to_num(table[name].values, nan=-1).astype(int)]
                table[name] = Column("text", values, merged)
    return tables


def _check_options(reading: Reading, names: list[str]) -> None:
    for name in *(reading.columns or ()), *reading.ignore, *reading.categories:
        if key(name) not in map(key, names):
            guesses = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise InputError(f"There is no column {name!r}.{guesses}")
