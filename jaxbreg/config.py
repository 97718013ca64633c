"""TOML configs, with every mistake reported by its key."""

import difflib
import math
import sys
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NoReturn, TypeGuard, TypeVar

T = TypeVar("T")

MOST_CONFIG_BYTES, MOST_NESTING, MOST_ITEMS = 2**20, 32, 100
MOST_ALPHA = 100  # A difference's integral has a term for each power up to alpha + 1.


class InputError(ValueError):
    """The user's mistake, to be shown without a traceback."""


class Entry:
    """A value from a config, which knows the key it came from."""

    def __init__(self, value: object, key: str = "", source: str = "config") -> None:
        self.value, self.key, self.source = value, key, source

    @classmethod
    def read(cls, path: Path) -> "Entry":
        with path.open("rb") as file:
            content = file.read(MOST_CONFIG_BYTES + 1)
        if len(content) > MOST_CONFIG_BYTES:
            raise InputError(f"{path} is too large for a config. The limit is 1 MiB.")
        try:
            config = cls(tomllib.loads(content.decode("utf-8-sig")), source=str(path))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it so.") from None
        except RecursionError:
            raise InputError(f"{path} is nested more than {MOST_NESTING} levels deep.") from None
        except ValueError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None
        config._check_extent(level=0)
        return config

    def fail(self, problem: str) -> NoReturn:
        raise InputError(f"{self.source}: `{self.key}` {problem}")

    def table(self) -> dict[str, object]:
        if not isinstance(self.value, dict):
            self.fail(f"must be a table of keys, not {self.value!r}")
        return self.value

    def get(self, name: str, default: object = None) -> "Entry":
        """This table's entry for `name`, which must be there unless it has a default."""
        entry = self._child(name, self.table().get(name, default))
        if entry.value is None:
            entry.fail("is missing")
        return entry

    def __contains__(self, name: str) -> bool:
        return name in self.table()

    def allow(self, names: Collection[str]) -> None:
        """Refuse any other key in this table."""
        for name in self.table():
            if name not in names:
                self._child(name, None).fail(f"is not a known key. {_suggest(name, names)}")

    def each(self, parse: Callable[["Entry"], T], most: int = MOST_ITEMS) -> list[T]:
        """The items of a list. A single value stands for a list of one."""
        if not isinstance(self.value, list):
            return [parse(self)]
        if not self.value:
            self.fail("is empty")
        if len(self.value) > most:
            self.fail(f"has {len(self.value):,} items. The limit is {most}.")
        return [parse(item) for item in self._items(self.value)]

    def integer(self, least: int, most: int) -> int:
        if not (_is_number(self.value) and self.value % 1 == 0 and least <= self.value <= most):
            self.fail(f"must be a whole number from {least} to {most:,}, not {self.value!r}")
        return int(self.value)

    def number(self, positive: bool = False) -> float:
        if not _is_number(self.value) or not math.isfinite(self.value):
            self.fail(f"must be a finite number, not {self.value!r}")
        if positive and self.value <= 0:
            self.fail(f"must be positive, not {self.value!r}")
        return float(self.value)

    def alpha(self) -> float:
        if self.number(positive=True) > MOST_ALPHA:
            self.fail(f"must be at most {MOST_ALPHA}, not {self.value!r}")
        return self.number()

    def odd_alpha(self) -> int:
        if self.alpha() % 2 != 1:
            self.fail(f"must be an odd integer for a density difference, not {self.value!r}")
        return int(self.number())

    def share(self) -> float:
        if self.number(positive=True) >= 1:
            self.fail(f"must lie between 0 and 1, not {self.value!r}")
        return self.number()

    def choice(self, options: Collection[str]) -> str:
        if not isinstance(self.value, str) or self.value not in options:
            self.fail(f"cannot be {self.value!r}. {_suggest(str(self.value), options)}")
        return self.value

    def _check_extent(self, level: int) -> None:
        """TOML allows nesting that would exhaust the stack, and integers that overflow a float."""
        if level > MOST_NESTING:
            self.fail(f"is nested more than {MOST_NESTING} levels deep")
        if isinstance(self.value, dict):
            for name, value in self.value.items():
                self._child(name, value)._check_extent(level + 1)
        elif isinstance(self.value, list):
            for item in self._items(self.value):
                item._check_extent(level + 1)
        elif isinstance(self.value, int) and abs(self.value) > sys.float_info.max:
            self.fail("is too large a number")

    def _items(self, values: list[object]) -> list["Entry"]:
        return [Entry(item, f"{self.key}[{i}]", self.source) for i, item in enumerate(values)]

    def _child(self, name: str, value: object) -> "Entry":
        return Entry(value, f"{self.key}.{name}" if self.key else name, self.source)


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def _suggest(word: str, options: Collection[str]) -> str:
    guesses = [f"Did you mean {near}? " for near in difflib.get_close_matches(word, options, 1)]
    return f"{''.join(guesses)}Choose from: {', '.join(options)}."
