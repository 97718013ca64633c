"""Notes and errors that quote users' text."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from jaxbreg.config import InputError
from jaxbreg.estimators.printing import left_out_remark

LISTED = 8


def printable(text: object) -> str:
    """Users' text cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    print(f"jaxbreg: {printable(text)}", file=sys.stderr)


def note_left_out(columns: Sequence[str]) -> None:
    if columns:
        note(f"{left_out_remark(columns)}. Use --columns to choose.")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - LISTED:,} more" * (len(names) > LISTED)
    return ", ".join(names[:LISTED]) + more


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    """The estimators raise ValueError for bad input."""
    try:
        yield
    except ValueError as error:
        raise InputError(printable(error)) from None
