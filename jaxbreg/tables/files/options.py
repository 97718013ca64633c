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
    sheet: str | None = None
    by: str | None = None
    groups: str | None = None
    weights: str | None = None
    weights_are: str | None = None  # "counts" or "sampling"

    @property
    def roles(self) -> dict[str, str]:
        """The columns that describe the rows and are never compared, by their options."""
        roles = {"--by": self.by, "--groups": self.groups, "--weights": self.weights}
        return {option: name for option, name in roles.items() if name is not None}

    def wanted(self, names: Sequence[str]) -> list[str]:
        chosen = names if self.columns is None else meant(self.columns, names)
        wanted = {*chosen} - {*meant(self.ignore, names)} | {*meant([*self.roles.values()], names)}
        return [name for name in names if name in wanted]

    def as_text(self, names: Sequence[str]) -> list[str]:
        labels = [name for name in (self.by, self.groups) if name is not None]
        weights = meant([] if self.weights is None else [self.weights], names)
        return [name for name in meant([*self.categories, *labels], names) if name not in weights]


def meant(asked: Collection[str], names: Sequence[str]) -> list[str]:
    """The names that were asked for: exactly or, failing that, in another spelling."""
    loose = {key(name) for name in asked if name not in names}
    return [name for name in names if name in asked or key(name) in loose]


def key(name: str) -> str:
    """What two spellings of one column's name share."""
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
