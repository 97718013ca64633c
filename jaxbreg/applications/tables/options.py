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

    def wants(self, name: str) -> bool:
        chosen = self.columns is None or key(name) in map(key, self.columns)
        return chosen and key(name) not in map(key, self.ignore)


def key(name: str) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
