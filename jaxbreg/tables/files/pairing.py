"""Two samples, checked for a command that works on a pair."""

import dataclasses
from typing import Any

from jaxbreg.config import InputError
from jaxbreg.data.inputs import encoded
from jaxbreg.tables.files.messages import note_left_out
from jaxbreg.tables.files.parts import Part, Parts, group_labels


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two tables with the same columns."""

    parts: tuple[Part, Part]
    columns: list[str] | None  # if the user chose them
    left_out: list[str]

    @classmethod
    def of(cls, parts: Parts) -> "Pair":
        first, (second,) = parts.reference, parts.others
        if mismatch := parts.mismatch(second):
            raise InputError(mismatch)
        if second.shortfall:
            raise InputError(f"{second.name} {second.shortfall}.")
        # The estimators do this again, but their errors would not name the file.
        _, encoding = encoded({part.name: part.sample for part in (first, second)}, parts.columns)
        assert encoding is not None
        note_left_out(left_out := parts.row_labels + encoding.left_out)
        return cls((first, second), parts.columns, left_out)

    @property
    def names(self) -> list[str]:
        return [part.name for part in self.parts]

    @property
    def samples(self) -> tuple[Any, Any]:
        """The tables, with any weights."""
        return self.parts[0].sample, self.parts[1].sample

    @property
    def groups(self) -> list[Any] | None:
        return group_labels(self.parts)
