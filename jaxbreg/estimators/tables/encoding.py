"""How the columns of tables become columns of numbers."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxbreg.estimators.tables.table import Column, Table

MOST_CATEGORIES = 100_000
ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|uuid|guid|row|no|number)$|^index$|^id[\W_]|^unnamed|^$)|[a-z]I[dD]$"
)


@dataclasses.dataclass(frozen=True)
class Field:
    """One column. A missing number is filled in and flagged; missing text is one more category.

    A category's code is its middle rank among the rows, with the commonest first. So no category
    is far from the others, and the model's steps can give each a ratio of its own.
    """

    name: str
    kind: str
    fill: float  # for a missing cell
    flagged: bool = False
    single: bool = False  # then 0.1 must round alike in every table
    codes: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, columns: Sequence[Column]) -> "Field":
        kind = next((column.kind for column in columns if len(column.present)), "number")
        present = np.concatenate([column.present for column in columns])
        missing = sum(len(column.values) for column in columns) - len(present)
        if kind != "text":
            fill = float(np.median(present)) if len(present) else 0.0
            return cls(name, kind, fill, missing > 0, any(column.single for column in columns))
        counts = Counter[str]()
        for column in (column for column in columns if column.levels):
            own = np.bincount(column.present.astype(int), minlength=len(column.levels))
            counts += Counter(dict(zip(column.levels, own.tolist(), strict=True)))
        if len(counts) > MOST_CATEGORIES:
            raise ValueError(
                f"Column {name!r} has {len(counts):,} categories; the limit is "
                f"{MOST_CATEGORIES:,}. Leave it out, or group them."
            )
        levels = sorted(counts, key=lambda level: (-counts[level], level))
        sizes = np.array([*map(counts.get, levels), missing])
        *codes, fill = ((sizes.cumsum() - sizes / 2) / sizes.sum()).tolist()
        return cls(name, kind, fill, codes=dict(zip(levels, codes, strict=True)))

    def __call__(self, column: Column, sample: str) -> list[np.ndarray]:
        if len(column.present) and column.kind != self.kind:
            example = column.cell(int(np.isnan(column.values).argmin()))
            raise ValueError(
                f"Column {self.name!r} is of the kind {self.kind}, but in {sample} it is "
                f"{column.kind}, such as {example!r}. Convert one, or leave it out."
            )
        for row in np.flatnonzero(np.isinf(column.values))[:1]:
            raise ValueError(
                f"{sample} holds {column.values[row]} in row {row} (counting from 0), column "
                f"{self.name!r}. Every value must be finite or missing."
            )
        missing = np.isnan(column.values)
        if self.kind == "text":  # a category that is new counts as the rarest
            codes = np.array([*(self.codes.get(level, 1.0) for level in column.levels), self.fill])
            return [codes[np.where(missing, -1, column.values).astype(int)]]
        values = np.where(missing, self.fill, column.values)
        return [values.astype(np.float32).astype(float) if self.single else values, 1.0 * missing][
            : 1 + self.flagged
        ]


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The fields in use, and the names of the columns that were left out as identifiers."""

    fields: list[Field]
    left_out: list[str]
    by_name: bool  # if not, the data were arrays

    @classmethod
    def of_array(cls, columns: int) -> "Encoding":
        return cls([Field(f"column {j}", "number", 0.0) for j in range(columns)], [], False)

    @classmethod
    def of(cls, tables: dict[str, Table], chosen: Sequence[str] | None) -> "Encoding":
        every = list(dict.fromkeys(name for table in tables.values() for name in table))
        names = every if chosen is None else list(dict.fromkeys(map(str, chosen)))
        for sample, table in tables.items():
            _require_columns(names, table, sample)
        columns = {name: [table[name] for table in tables.values()] for name in names}
        left_out = [n for n in names if chosen is None and _is_identifier(n, columns[n])]
        if len(left_out) == len(names):
            raise ValueError(
                f"No column is left to compare. Identifiers and free text are left out unless you "
                f"choose them: {left_out}."
            )
        # In order of name, so that the order of the columns cannot matter.
        return cls(
            [Field.of(n, columns[n]) for n in sorted({*names} - {*left_out})], left_out, True
        )

    @property
    def names(self) -> list[str]:
        """Of each encoded column."""
        return [n for f in self.fields for n in (f.name, f"{f.name} missing")[: 1 + f.flagged]]

    @property
    def places(self) -> dict[str, list[int]]:
        """Each field's encoded columns."""
        ends = np.cumsum([1 + field.flagged for field in self.fields]).tolist()
        return {
            f.name: [*range(end - 1 - f.flagged, end)]
            for f, end in zip(self.fields, ends, strict=True)
        }

    def __call__(self, table: Table, sample: str) -> np.ndarray:
        _require_columns([field.name for field in self.fields], table, sample)
        return np.column_stack([part for f in self.fields for part in f(table[f.name], sample)])


def _require_columns(names: Sequence[str], table: Table, sample: str) -> None:
    if lacking := [name for name in names if name not in table]:
        raise ValueError(
            f"{sample} has no column {', '.join(map(repr, lacking))}. Columns match by name, and "
            "columns= chooses among them."
        )


def _is_identifier(name: str, columns: Sequence[Column]) -> bool:
    """Whether its values mostly name one row each, and so say nothing of a distribution."""
    columns = [column for column in columns if len(column.present)]
    if not columns:
        return False
    rows = np.array([len(column.present) for column in columns])
    distinct = np.array([len(np.unique(column.present)) for column in columns])
    named, largest = bool(ID_NAME.search(name)), rows.argmax()
    mostly_unique = distinct[largest] > rows[largest] / 2
    if columns[0].kind == "text":
        return bool(
            mostly_unique and (named or distinct[largest] >= 20) or named and distinct.max() > 1000
        )
    values = np.concatenate([column.present for column in columns])
    if columns[0].kind == "date" or not np.isfinite(values).all() or (values % 1).any():
        return False
    # Unnamed, it must count the rows: each number once, filling a range or in even steps.
    counts = (distinct == rows).all() and rows.max() >= 20
    dense = all(np.ptp(column.present) < 2 * len(values) for column in columns)
    gaps = np.concatenate([np.diff(column.present) for column in columns])
    return bool(
        named
        and mostly_unique
        or counts
        and (dense or 0 < gaps.min() <= gaps.max() < 25 * np.median(gaps))
    )
