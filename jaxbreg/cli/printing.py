"""How the commands on tables print. Reports go to standard output, and notes to standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from jaxbreg.estimators.printing import left_out_remark


def printable(text: object) -> str:
    """Text with its control characters escaped, so that users' names cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


def note(text: str) -> None:
    print(f"jaxbreg: {printable(text)}", file=sys.stderr)


def note_left_out(columns: Sequence[str]) -> None:
    if columns:
        note(f"{left_out_remark(columns)}. Use --columns to choose.")


def aligned(rows: Sequence[tuple[str, str]]) -> Iterator[str]:
    """Each name, padded to the longest, and then the rest of its line."""
    width = max(len(printable(name)) for name, _ in rows)
    return (f"{printable(name):{width}}  {rest}".rstrip() for name, rest in rows)
