"""Fitted functions in files. It imports `estimators` and all below it."""

from typing import Any, TypeAlias

#: A record holds plain values, arrays, lists and other records. Users' text is never a key.
Record: TypeAlias = dict[str, Any]
