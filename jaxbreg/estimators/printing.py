"""How results print."""

from collections.abc import Sequence


def summary(head: str, *details: str, left_out: Sequence[str]) -> str:
    return "\n  ".join([head, *filter(None, [*details, left_out_remark(left_out)])])


def left_out_remark(names: Sequence[str]) -> str:
    return f"left out as identifiers or free text: {', '.join(names)}" if names else ""
