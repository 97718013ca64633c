"""Numbers that are written as text, with thousands marks, currencies and units."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from jaxbreg.data.frames.table import CellError, parsed_number

CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹]|USD|EUR|GBP|CHF)"
SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£"}
# An amount is a figure with any sign, currency and unit. Its separators are settled later.
AMOUNT = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])?(?P<before>{CURRENCY})? ?(?P<late_sign>-)?"
    r"(?P<figure>(?:\d[\d.,' ]*|[.,]\d+)(?<! )(?:[eE][-+]?\d+)?)(?!(?:st|nd|rd|th)$)"
    r" ?(?P<after>[%$€£¥₹]|[^\W\d_]{1,7}|°[CF]?)?(?P<last_sign>-)?(?(open)\))"
)
FIGURES = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def match_amount(word: str) -> re.Match[str] | None:
    """Telephone numbers and network addresses only look like amounts."""
    match = AMOUNT.fullmatch(word)
    if match and match["figure"].count(".") != 3:
        return match if any(form.fullmatch(match["figure"]) for form in FIGURES.values()) else None
    return None


def unit(match: re.Match[str]) -> str:
    """An amount's unit, such as "kg", "$", "$k" or ""."""
    before, after = match["before"] or "", match["after"] or ""
    return SYMBOLS.get(before, before) + SYMBOLS.get(after, after).casefold().replace("chf", "CHF")


def shared_units(tables: Sequence[Collection[str]]) -> tuple[str, ...]:
    """The units of one column's numbers. 5, 5k and 5% are not one number, but 5 and $5 are."""
    by_table = list(map(Counter, tables))
    counts = sum(by_table, Counter[str]())
    # A label such as 1A is the only one with its letter, which is then no unit.
    ranked = sorted(
        (u for u in counts if counts[u] > 1 or not u.isalpha()), key=lambda u: (-counts[u], u)
    )
    named = next(filter(None, ranked), "")
    has_one_unit_each = all(len(units) <= 1 for units in by_table)
    is_currency = bool(re.fullmatch(CURRENCY, named)) and ranked[0] in ("", named)
    if has_one_unit_each or is_currency:
        return "", named
    return (ranked[0] if ranked else "",)


def possible_marks(matches: Collection[re.Match[str]]) -> list[str]:
    """The decimal marks under which every amount is a number."""
    return [
        mark
        for mark, form in FIGURES.items()
        if all(form.fullmatch(match["figure"]) for match in matches)
    ]


def read_amounts(
    matches: dict[str, re.Match[str]], given: str | None, usual: str | None
) -> dict[str, float]:
    """Each cell's number. The `given` decimal mark must hold, and the `usual` one settles doubt."""
    marks = possible_marks(matches.values())
    mark = given or (marks[0] if len(marks) == 1 else usual)
    plain, values = str.maketrans(dict.fromkeys(".,' ") | {mark or ".": "."}), {}
    for cell, match in matches.items():
        figure = match["figure"]
        if marks and not mark and ("." in figure or "," in figure):
            raise CellError(
                cell, "has a decimal mark or a thousands mark", "--decimal . or --decimal ,"
            )
        if not FIGURES[mark or "."].fullmatch(figure):
            raise CellError(
                cell, f"is not a number with the decimal mark {mark or '.'!r}", "--decimal"
            )
        negative = match[0][0] in "-(" or match["late_sign"] or match["last_sign"]
        number = parsed_number(figure.translate(plain))
        value = number / 100 if match["after"] == "%" else number
        values[cell] = -value if negative else value
    return values
