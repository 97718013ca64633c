"""The samples that a command works on: one for each file, or for each value of a column."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.core.sample import Sample
from jaxbreg.data.frames.identifiers import row_numbers
from jaxbreg.data.frames.table import CellError, Column, Table
from jaxbreg.tables.compare_many import MOST_SAMPLES
from jaxbreg.tables.files.messages import listed, note
from jaxbreg.tables.files.options import Reading, meant
from jaxbreg.tables.files.ordering import in_natural_order
from jaxbreg.tables.files.reading import Source, read_together
from jaxbreg.tables.files.row_weights import RowWeights, note_unweighted, row_weights

# The row labels that pandas and R write, often to only one of the files.
ROW_LABELS = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
WHOLE = re.compile(r"^(-?\d+)\.0$")
MISSING_LABEL = "(missing)"

Roles = dict[str, tuple[str, Column]]  # the name and cells of the column that each option names


@dataclasses.dataclass(frozen=True)
class Part:
    """One sample's columns to compare, and what is known of its rows."""

    label: str  # the file, or the value of the column that splits it
    table: Table
    rows: np.ndarray  # their numbers in their file, from 1
    weights: RowWeights | None = None
    groups: np.ndarray | None = None  # codes that all the parts share
    by: str | None = None

    @property
    def name(self) -> str:
        return self.label if self.by is None else f"{self.by} = {self.label}"

    @property
    def sample(self) -> Any:
        """As the estimators take it."""
        if self.weights is None:
            return self.table
        values, are_counts = self.weights
        return Sample(self.table, values, values.sum() if are_counts else None)

    @property
    def shortfall(self) -> str:
        """Why it is too small to compare, or ""."""
        weights = self.weights or RowWeights(np.ones(len(self.rows)), False)
        counted = weights.values > 0
        if weights.are_counts and weights.size < 2:
            return f"needs at least 2 observations, and has {weights.size:.0f}"
        if not weights.are_counts and counted.sum() < 2:
            kind = "rows" if counted.all() else "rows of weight above 0"
            return f"needs at least 2 {kind}, and has {counted.sum()}"
        if self.groups is not None and len(np.unique(self.groups[counted])) < 2:
            return "needs at least 2 values of --groups, and has 1"
        return ""

    def summary(self) -> dict[str, Any]:
        """For a report."""
        found: dict[str, Any] = {"name": self.name, "rows": len(self.rows)}
        if self.weights is not None:
            found |= {"weights": self.weights.kind, "size": self.weights.size}
        return found

    def take(self, rows: np.ndarray, by: str, label: str) -> "Part":
        return Part(
            label,
            self.table.take(rows),
            self.rows[rows],
            self.weights and self.weights._replace(values=self.weights.values[rows]),
            None if self.groups is None else self.groups[rows],
            by,
        )


@dataclasses.dataclass(frozen=True)
class Parts:
    """The reference, and the samples to compare with it."""

    reference: Part
    others: list[Part]
    columns: list[str] | None  # if the user chose them
    row_labels: list[str]  # the columns that were left out as such
    source: Source  # the first file

    @classmethod
    def read(
        cls,
        paths: Sequence[Path],
        reading: Reading,
        sheets: Sequence[str] = (),
        reference: str | None = None,
    ) -> "Parts":
        if len(paths) > MOST_SAMPLES + 1:
            raise InputError(f"There are {len(paths):,} files. The limit is {MOST_SAMPLES + 1}.")
        sources = read_together(paths, reading, sheets)
        _check_options(reading, [name for source in sources for name in source.names])
        tables = _spelt_alike([source.table for source in sources])
        roles = [_pop_roles(table, reading) for table in tables]
        named = [own["--weights"][0] if "--weights" in own else None for own in roles]
        weights = row_weights(sources, named, reading)
        for source, table in zip(sources, tables, strict=True):
            _require_finite(source, table)
        labels = set[str]()
        if not reading.columns:
            labels.update(*map(_row_labels, tables, roles, weights))
        parts, codes = [], dict[str, int]()
        for k, (source, name) in enumerate(zip(sources, _names(sources), strict=True)):
            table = Table({own: c for own, c in tables[k].items() if own not in labels})
            grouped = roles[k].get("--groups")
            groups = _group_codes(source, *grouped, codes) if grouped else None
            parts.append(Part(name, table, np.arange(source.table.rows) + 1, weights[k], groups))
        if not parts[0].table:
            raise InputError(f"{parts[0].name} has no column left to compare.")
        if reading.weights is not None:
            note_unweighted({p.name: p.weights for p in parts if p.table}, reading.weights)
        columns = list(parts[0].table) if reading.columns else None
        if reading.by is not None:
            parts = _split(parts[0], *roles[0]["--by"], reference, reading)
        if reading.groups is not None:
            _note_groups(parts, reading.groups)
        if shortfall := parts[0].shortfall:
            advice = " Choose another --reference." * (reading.by is not None and len(parts) > 2)
            raise InputError(f"{parts[0].name} {shortfall}.{advice}")
        row_labels = [name or "(unnamed)" for name in sorted(labels)]
        return cls(parts[0], parts[1:], columns, row_labels, sources[0])

    def mismatch(self, other: Part) -> str:
        """Which columns it or the reference lacks, or ""."""
        for part, model in (self.reference, other), (other, self.reference):
            if lacking := [repr(column) for column in model.table if column not in part.table]:
                return f"{part.name} has no column {listed(lacking)}. Use --ignore or --columns."
        return ""


def group_labels(parts: Sequence[Part]) -> list[Any] | None:
    """For the estimators' `groups`."""
    labels = [part.groups for part in parts]
    return labels if any(own is not None for own in labels) else None


def _names(sources: list[Source]) -> list[str]:
    names: list[str] = []
    for name in (source.name for source in sources):
        while name in names:
            name += " again"
        names.append(name)
    return names


def _pop_roles(table: Table, reading: Reading) -> Roles:
    roles = {}
    for option, asked in reading.roles.items():
        if len(fitting := meant([asked], list(table))) > 1:
            raise InputError(f"{option} {asked} may mean any of {fitting}.")
        if fitting:
            roles[option] = fitting[0], table.pop(fitting[0])
    return roles


def _row_labels(table: Table, roles: Roles, weights: RowWeights | None) -> list[str]:
    labels = list(filter(ROW_LABELS.fullmatch, table))
    if weights and weights.are_counts:
        labels += row_numbers(table, [roles["--by"][1]] if "--by" in roles else [])
    return labels


def _group_codes(source: Source, name: str, labels: Column, codes: dict[str, int]) -> np.ndarray:
    for row in np.flatnonzero(labels.missing)[:1].tolist():
        raise InputError(
            f"{source.locate(name, row)}: it is missing, and --groups needs a label in every row. "
            "Give a row that depends on no other a label of its own."
        )
    return np.array([codes.setdefault(label, len(codes)) for label in labels.levels])[labels.codes]


def _require_finite(source: Source, table: Table) -> None:
    for name, column in table.items():
        for row in np.flatnonzero(np.isinf(column.values))[:1]:
            raise InputError(
                f"{source.locate(name, row)}: {column.values[row]} is not a finite number. "
                f"Correct it, or use --missing={column.values[row]}."
            )


def _note_groups(parts: list[Part], column: str) -> None:
    if lacking := [part.name for part in parts if part.groups is None and part.table]:
        note(f"{listed(lacking)}: no column {column!r}, so the rows are taken as independent")
    first, *others = (np.empty(0) if part.groups is None else part.groups for part in parts)
    if shared := len(np.intersect1d(first, np.concatenate(others))):
        note(
            f"{shared:,} values of {column!r} in {parts[0].name} are also in another sample, and "
            "each is taken for the same group there, as in a panel."
        )


def _split(
    whole: Part, by: str, column: Column, reference: str | None, reading: Reading
) -> list[Part]:
    """The reference, and then the other values in order. Missing cells are a value, the last."""
    found = [*column.levels, *[MISSING_LABEL] * bool(column.missing.any())]
    if not 2 <= len(found) <= MOST_SAMPLES + 1:
        raise InputError(
            f"--by needs a column with 2 to {MOST_SAMPLES + 1} values. {by!r} has {len(found):,}: "
            f"{listed(found)}." + " Make a coarser one, such as the month." * (len(found) > 2)
        )
    try:
        order = in_natural_order(column, reading) + [-1] * (len(found) - len(column.levels))
    except CellError as error:
        advice = f"Use {error.option}." if error.option else "Correct it."
        raise InputError(f"--by {by}: {error.cell!r} {error}. {advice}") from None
    parts = [whole.take(np.flatnonzero(column.codes == code), by, found[code]) for code in order]
    if reference is not None:
        fitting = [part for part in parts if _spelling(part.label) == _spelling(reference)]
        if not fitting:
            labels = listed([part.label for part in parts])
            raise InputError(f"--reference {reference} is not a value of {by!r}: {labels}.")
        parts.sort(key=lambda part: part is not fitting[0])
    return parts


def _spelling(label: str) -> str:
    return WHOLE.sub(r"\1", label.casefold())


def _spelt_alike(given: list[Table]) -> list[Table]:
    """Categories that differ only in case, or as 1 and 1.0, are one, in their first spelling."""
    tables = list(map(Table, given))
    for name in {name for table in tables for name in table}:
        spelt: dict[str, str] = {}
        for table in tables:
            if name in table and (levels := table[name].levels):
                own = [spelt.setdefault(_spelling(one), one) for one in levels]
                table[name] = table[name].relabelled(own)
    return tables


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
