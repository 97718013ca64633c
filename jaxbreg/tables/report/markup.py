"""A report is a tree of HTML elements, which is written as a page or as lines of text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element, tostring

# These are the control characters, the marks that reverse the text after them, and surrogates.
UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
#: A notebook's MathJax skips these classes, and the style sheet reaches nothing outside them.
PAGE = "div.jaxbreg.tex2jax_ignore.mathjax_ignore"

Content: TypeAlias = str | Element | Iterable["Content"]


def printable(text: object) -> str:
    """Text with its control characters escaped, so that users' names cannot steer its display."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def tag(name: str, *content: Content, **attributes: str) -> Element:
    """An element. The name "p.note" has the class "note", and an attribute's _ is a hyphen."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    element = Element(name, {k.replace("_", "-"): printable(v) for k, v in attributes.items()})
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif not isinstance(content, str):
        for part in content:
            _fill(element, part)
    elif len(element):
        element[-1].tail = (element[-1].tail or "") + printable(content)
    else:
        element.text = (element.text or "") + printable(content)


def table(kind: str, heads: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """A table whose first column names its rows. A narrow screen puts each head by its cell."""
    head = tag("tr", (tag("th", text, scope="col") for text in heads))
    body = (
        tag(
            "tr",
            tag("th", name, scope="row", data_head=heads[0]),
            (tag("td", cell, data_head=text) for text, cell in zip(heads[1:], cells, strict=True)),
        )
        for name, *cells in rows
    )
    return tag("div.scroll", tag(f"table.{kind}", tag("thead", head), tag("tbody", body)))


def as_html(report: Content) -> str:
    page, style = tag(PAGE, report), tag("style")
    style.text = Path(__file__).with_name("style.css").read_text("utf-8")
    head = tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", page.findtext("h1", "")),
        style,
    )
    whole = tag("html", head, tag("body", page), lang="en")
    return f"<!DOCTYPE html>\n{tostring(whole, 'unicode', method='html')}\n"


def as_text(report: Content) -> str:
    """The report without its figures, and without what the page folds away."""
    return "\n".join(_lines(tag("div", report))).strip("\n")


def _lines(element: Element) -> Iterator[str]:
    if element.tag == "table":
        rows = [["".join(cell.itertext()) for cell in row] for row in element.iter("tr")]
        columns = [_padded(cells) for cells in zip(*rows, strict=True) if any(cells[1:])]
        yield from ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
    elif element.tag == "details":
        yield f"{element.findtext('summary')}, which --json lists"
    elif element.tag == "h2":
        yield from ("", f"{element.text}:")
    elif element.tag in ("h1", "p"):
        yield "".join(element.itertext())
    elif element.tag not in ("figure", "aside"):
        if element.get("class") == "verdict":
            yield ""
        for child in element:
            yield from _lines(child)


def _padded(cells: Sequence[str]) -> list[str]:
    """A column's head and cells at one width. Figures are set to the right."""
    are_figures = all(re.fullmatch(r"(over )?[-\d.,e+]*( \w+| to \S+)?", c) for c in cells[1:])
    return [f"{cell:{'>' if are_figures else '<'}{max(map(len, cells))}}" for cell in cells]
