"""What to read from a file, and how."""

import dataclasses
import re
from collections.abc import Collection, Sequence


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options that say what to read, and how where a file leaves doubt."""

    columns: Sequence[str] | None = None
    ignore: Collection[str] = ()
    categories: Collection[str] = ()
    missing: Collection[str] = ()
    encoding: str | None = None
    delimiter: str | None = None
    skip: int | None = None
    decimal: str | None = None
    dates: str | None = None

    def wanted(self, names: Sequence[str]) -> list[str]:
        chosen = names if self.columns is None else meant(self.columns, names)
        ignored = meant(self.ignore, names)
        return [name for name in chosen if name not in ignored]


def meant(asked: Collection[str], names: Sequence[str]) -> list[str]:
    """The names that were asked for: exactly or, failing that, in another spelling."""
    loose = {key(name) for name in asked if name not in names}
    return [name for name in names if name in asked or key(name) in loose]


def key(name: str) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
