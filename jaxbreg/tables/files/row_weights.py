"""The column that `--weights` names: its values, and whether they are counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.data.rows import effective_size
from jaxbreg.tables.files.messages import listed, note
from jaxbreg.tables.files.options import Reading
from jaxbreg.tables.files.reading import Source


class RowWeights(NamedTuple):
    values: np.ndarray
    are_counts: bool

    @property
    def kind(self) -> str:
        return "counts" if self.are_counts else "sampling"

    @property
    def size(self) -> float:
        """The observations, or how many equally weighted rows they are worth."""
        if self.are_counts or not self.values.any():
            return float(self.values.sum())
        return effective_size(self.values / self.values.max())


def row_weights(
    sources: Sequence[Source], names: Sequence[str | None], reading: Reading
) -> list[RowWeights | None]:
    """Of each file, from the column of that name if it has one."""
    values = [
        None if name is None else _checked(source, name, reading)
        for source, name in zip(sources, names, strict=True)
    ]
    every = np.concatenate([[], *(weights for weights in values if weights is not None)])
    # Zeros and ones only choose rows, so they mean the same under both readings.
    if not reading.weights_are and not (every % 1).any() and (every > 1).any():
        raise InputError(
            f"The weights in {reading.weights!r} are whole numbers, which can be read in two ways. "
            "Use --weights-are counts if a row stands for that many observations, or "
            "--weights-are sampling if each row is one observation, as in a survey."
        )
    are_counts = reading.weights_are == "counts"
    return [None if weights is None else RowWeights(weights, are_counts) for weights in values]


def _checked(source: Source, name: str, reading: Reading) -> np.ndarray:
    column = source.table[name]
    values = column.values if column.kind == "number" else np.full(len(column.values), np.nan)
    is_valid, rule = (values >= 0) & (values < np.inf), "a weight must be a number"
    if reading.weights_are == "counts":
        is_valid, rule = is_valid & (values == values.round()), "a count must be a whole number"
    if not is_valid.all():
        row = int(is_valid.argmin())
        cell = _shown(column.cell(row))
        raise InputError(f"{source.locate(name, row)}: it is {cell}, and {rule}, 0 or more.")
    return values


def note_unweighted(files: dict[str, RowWeights | None], column: str) -> None:
    if lacking := [file for file, weights in files.items() if weights is None]:
        note(f"{listed(lacking)}: no column {column!r}, so the rows weigh the same")


def _shown(cell: str | float | None) -> str:
    return "missing" if cell is None else f"{cell:.10g}" if isinstance(cell, float) else repr(cell)
