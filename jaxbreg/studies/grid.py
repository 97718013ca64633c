"""A grid's settings, with names for their values that hold from one run to the next."""

import hashlib
import itertools
import json
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np


class Level(NamedTuple):
    """One value of a setting.

    Attributes:
        value: as `draw` takes it.
        name: which seeds its data.
        label: the name, numbered if another value of the setting has it too.
        shown: as a summary gives it, in a type that a data frame can hold.
    """

    value: Any
    name: str
    label: str
    shown: Any


def points(grid: Mapping[str, Any]) -> list[dict[str, Level]]:
    """Every combination. The last key varies fastest."""
    if not isinstance(grid, Mapping) or not all(isinstance(key, str) for key in grid):
        raise TypeError(f'grid must map names to values, as in {{"n": [200, 1000]}}: {grid!r}')
    axes = [_levels(key, values) for key, values in grid.items()]
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*axes)]


def key_data(seed: int, point: dict[str, Level]) -> np.ndarray:
    """The same for a setting in any grid."""
    text = json.dumps([seed, sorted((key, level.name) for key, level in point.items())])
    return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], ">u4").astype(np.uint32)


def _levels(key: str, given: Any) -> list[Level]:
    if isinstance(given, Mapping):
        levels = [Level(value, *3 * [str(name)]) for name, value in given.items()]
    else:
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        values = list(given) if is_list and getattr(given, "shape", None) != () else [given]
        values = sorted(values, key=_name) if isinstance(given, set | frozenset) else values
        names, shown, seen = list(map(_name, values)), _shown(values), Counter[str]()
        levels = []
        for index, (value, name) in enumerate(zip(values, names, strict=True)):
            seen[name] += 1
            label = name if seen[name] == 1 else f"{name} ({seen[name]})"
            levels.append(Level(value, name, label, shown[index] if shown else label))
    if not levels:
        raise ValueError(f"grid[{key!r}] has no values.")
    return levels


def _shown(values: list[Any]) -> list[Any] | None:
    """The values as one kind of plain data, or None if they must be shown as text."""
    plain = list(map(_plain, values))
    kinds = {type(value) for value in plain} - {type(None)}
    if kinds == {int, float}:
        return [None if value is None else float(value) for value in plain]
    if kinds in ({tuple}, {list}):
        inner = {type(v) for one in plain for v in one or ()}
        if inner == {int, float}:
            return [one and type(one)(map(float, one)) for one in plain]
        return (
            plain if len(inner) <= 1 and all(issubclass(k, numbers.Real) for k in inner) else None
        )
    return plain if len(kinds) <= 1 and kinds <= {bool, int, float, str} else None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _name(value: Any) -> str:
    """Equal numbers have one name, whatever their type."""
    value = _plain(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_name, value))})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_name, value)))}}}"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{k}: {_name(v)}' for k, v in value.items()))}}}"
    if isinstance(value, str):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(getattr(value, "__name__", value)))
