"""Tables as plain text and as LaTeX."""

import math
import re
import unicodedata
from collections.abc import Sequence

_ESCAPES = {mark: "\\" + mark for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def plain_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the headings. A column with nothing under its heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    )


def latex_table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A booktabs table. The first `labels` columns hold text, and the rest numbers."""
    typeset = [[*map(_text, row[:labels]), *map(_numbers, row[labels:])] for row in rows[1:]]
    whole = zip(map(_text, rows[0]), *typeset, strict=True)
    columns = [column for column in whole if any(column[1:])]
    head, *body = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    begin = r"\begin{tabular}{l" + "r" * (len(columns) - 1) + "}"
    return "\n".join(
        [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    )


def with_error(value: float, error: float | None, decimals: int | None = None) -> str:
    """The value and its error in brackets, by default to the error's second digit."""
    if decimals is None and error and math.isfinite(error):
        decimals = 1 - math.floor(math.log10(error))
    if decimals is not None and 0 <= decimals <= 7:
        return f"{value:.{decimals}f}" + ("" if error is None else f" ({error:.{decimals}f})")
    digits = 4 if decimals is None or not value else decimals + math.log10(abs(value)) + 1
    text = f"{value:.{int(min(max(digits, 1), 15))}g}"
    return text if error is None else f"{text} ({error:.2g})"


def _text(text: str) -> str:
    escaped = "".join(_ESCAPES.get(mark) or _greek(mark) for mark in " ".join(text.split()))
    # After a row's end, [ or * would be read as an argument of \\. Two hyphens would join.
    return re.sub(r"^[\[*]|-(?=-)", r"{\g<0>}", escaped)


def _greek(mark: str) -> str:
    """A Greek letter as a symbol, because pdfLaTeX has no Greek text."""
    if "α" <= mark <= "ω" and mark not in "ος":
        return "$\\" + unicodedata.name(mark).split()[-1].lower().replace("lamda", "lambda") + "$"
    return mark


def _numbers(text: str) -> str:
    powers = re.sub(r"e([-+]\d+)", lambda power: rf"$\times 10^{{{int(power[1])}}}$", text)
    return re.sub("^-", "$-$", powers)
