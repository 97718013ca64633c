"""TOML configs, with every mistake reported by its key."""

import difflib
import math
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """The user's mistake, to be shown without a traceback."""


class Entry:
    """A value from a config, which knows the key it came from."""

    def __init__(self, value: Any, key: str = "", source: str = "config") -> None:
        self.value, self.key, self.source = value, key, source

    @classmethod
    def read(cls, path: Path) -> "Entry":
        try:
            return cls(tomllib.loads(path.read_text(encoding="utf-8-sig")), source=str(path))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self.source}: `{self.key}` {problem}")

    def get(self, name: str, default: Any = None) -> "Entry":
        """This table's entry for `name`, which must be there unless it has a default."""
        entry = self._child(name, self._table().get(name, default))
        if entry.value is None:
            entry.fail("is missing")
        return entry

    def __contains__(self, name: str) -> bool:
        return name in self._table()

    def allow(self, names: Collection[str]) -> None:
        """Refuse any other key in this table."""
        for name in self._table():
            if name not in names:
                self._child(name, None).fail(f"is not a known key. {_suggest(name, names)}")

    def each(self, parse: Callable[["Entry"], T]) -> list[T]:
        """The items of a list. A single value stands for a list of one."""
        if not isinstance(self.value, list):
            return [parse(self)]
        if not self.value:
            self.fail("is empty")
        return [
            parse(Entry(item, f"{self.key}[{index}]", self.source))
            for index, item in enumerate(self.value)
        ]

    def integer(self, least: int) -> int:
        if type(self.value) not in (int, float) or not (
            self.value % 1 == 0 and self.value >= least
        ):
            self.fail(f"must be a whole number of at least {least}, not {self.value!r}")
        return int(self.value)

    def number(self, positive: bool = False) -> float:
        if type(self.value) not in (int, float) or not math.isfinite(self.value):
            self.fail(f"must be a finite number, not {self.value!r}")
        if positive and self.value <= 0:
            self.fail(f"must be positive, not {self.value!r}")
        return float(self.value)

    def odd_integer(self) -> int:
        if self.number(positive=True) % 2 != 1:
            self.fail(f"must be an odd integer for a density difference, not {self.value!r}")
        return int(self.value)

    def share(self) -> float:
        if self.number(positive=True) >= 1:
            self.fail(f"must lie between 0 and 1, not {self.value!r}")
        return self.value

    def choice(self, options: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in options:
            self.fail(f"cannot be {self.value!r}. {_suggest(str(self.value), options)}")
        return self.value

    def _table(self) -> dict[str, Any]:
        if not isinstance(self.value, dict):
            self.fail(f"must be a table of keys, not {self.value!r}")
        return self.value

    def _child(self, name: str, value: Any) -> "Entry":
        return Entry(value, f"{self.key}.{name}" if self.key else name, self.source)


def _suggest(word: str, options: Collection[str]) -> str:
    guesses = [f"Did you mean {near}? " for near in difflib.get_close_matches(word, options, 1)]
    return f"{''.join(guesses)}Choose from: {', '.join(options)}."
