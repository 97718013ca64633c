"""Notes and errors that quote users' text."""

import contextlib
import sys
from collections.abc import Iterator

from jaxbreg.applications.config import InputError


def printable(text: object) -> str:
    """Users' text cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def note(text: str) -> None:
    print(f"jaxbreg: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    """The estimators raise ValueError for bad input."""
    try:
        yield
    except ValueError as error:
        raise InputError(printable(error)) from None
