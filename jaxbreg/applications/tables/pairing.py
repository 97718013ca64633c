"""The two tables that a command works on."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxbreg.applications.config import InputError
from jaxbreg.applications.tables.messages import note
from jaxbreg.applications.tables.options import Reading, key, meant
from jaxbreg.applications.tables.reading import Source, read, read_together
from jaxbreg.estimators.printing import left_out_remark
from jaxbreg.estimators.tables.encoding import Encoding
from jaxbreg.estimators.tables.table import Table

ROW_LABELS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
WHOLE = re.compile(r"^(-?\d+)\.0$")


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two tables with the same columns."""

    names: tuple[str, str]
    tables: tuple[Table, Table]
    rows: tuple[np.ndarray, np.ndarray]  # their numbers in their files, from 1
    columns: list[str] | None  # if the user chose them
    left_out: list[str]
    source: Source  # the first file

    @classmethod
    def of_files(cls, first: Path, second: Path, reading: Reading) -> "Pair":
        source, other = read_together([first, second], reading)
        _check_options(reading, [*source.names, *other.names])
        tables = source.table, other.table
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
        table = Table(source.table)
        if len(fitting := meant([by], list(table))) != 1:
            raise InputError(f"--by {by} may mean any of {fitting}.")
        groups = table.pop(by := fitting[0])
        if len(groups.levels) != 2 or groups.missing.any():
            found = [*groups.levels, *["(missing)"] * bool(groups.missing.any())]
            raise InputError(
                f"--by needs a column with two values and no missing cell. {by!r} has "
                f"{len(found)}: {', '.join(found[:8])}{', ...' * (len(found) > 8)}."
            )
        levels = sorted(groups.levels)
        rows = [np.flatnonzero(groups.codes == groups.levels.index(level)) for level in levels]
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
        tables = _spelt_alike(*tables)
        columns = list(tables[0]) if reading.columns else None
        encoding = Encoding.of(dict(zip(names, tables, strict=True)), columns)
        for name, table in zip(names, tables, strict=True):
            encoding(table, name)  # so that any error names the file
        if left_out := [name or "(unnamed)" for name in labels] + encoding.left_out:
            note(f"{left_out_remark(left_out)}. Use --columns to choose.")
        return cls(names, tables, (rows[0] + 1, rows[1] + 1), columns, left_out, source)


def _without(table: Table, names: Sequence[str]) -> Table:
    return Table({name: column for name, column in table.items() if name not in names})


def _spelt_alike(first: Table, second: Table) -> tuple[Table, Table]:
    """Categories that differ only in case, or as 1 and 1.0, are one, in their first spelling."""
    tables = Table(first), Table(second)
    for name in first:
        spelt: dict[str, str] = {}
        for table in tables:
            if levels := table[name].levels:
                own = [spelt.setdefault(WHOLE.sub(r"\1", one.casefold()), one) for one in levels]
                table[name] = table[name].relabelled(own)
    return tables


def _check_options(reading: Reading, names: list[str]) -> None:
    for name in *(reading.columns or ()), *reading.ignore, *reading.categories:
        if not meant([name], names):
            guesses = "".join(
                f" Did you mean {n!r}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise InputError(f"There is no column {name!r}.{guesses}")
