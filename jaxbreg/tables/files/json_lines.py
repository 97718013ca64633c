"""The records of a JSON Lines file, as rows of text."""

import json
import re
from collections import Counter
from typing import Any

from jaxbreg.config import InputError
from jaxbreg.data.frames.table import check_size, parsed_number
from jaxbreg.tables.files.options import Reading
from jaxbreg.tables.files.splitting import as_text


def record_rows(
    text: str, reading: Reading, name: str
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Every key, and each record's line and cells. A key that a record lacks is an empty cell."""
    decode = json.JSONDecoder(object_pairs_hook=_flattened, parse_float=parsed_number).decode
    keys: dict[str, Any] = {}
    records = {}
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        if not line.strip():
            continue
        try:
            if not isinstance(record := decode(line), dict):
                raise ValueError("it is not an object")
        except (ValueError, RecursionError) as error:
            problem = re.sub(r"line 1 (column \d+).*", r"\1", str(error))
            raise InputError(
                f"{name}, line {number}: {problem}. JSON Lines has one whole object on each line."
            ) from None
        keys |= record
        records[number] = record
        check_size(len(records), len(keys), name)
    # A null in place of an object leaves its keys empty, and is no column itself.
    parents = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    names = [
        key
        for key in keys
        if key not in parents or any(own.get(key) is not None for own in records.values())
    ]
    return names, [
        (number, [as_text(record.get(key), reading.decimal) for key in names])
        for number, record in records.items()
    ]


def _flattened(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """{"a": {"b": 1}} has the column a.b."""
    flat: list[tuple[str, Any]] = []
    for key, value in pairs:
        if isinstance(value, dict):
            flat += [(f"{key}.{inner}", own) for inner, own in value.items()] or [(key, None)]
        else:
            flat.append((key, value))
    if len(record := dict(flat)) < len(flat):
        raise ValueError(f"the key {Counter(key for key, _ in flat).most_common(1)[0][0]!r} recurs")
    return record
