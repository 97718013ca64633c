"""A finding's plot. Its words are HTML, so that they wrap and stay legible at any width."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import FITTED_ROWS
from jaxbreg.tables.findings.finding import Finding, percent, shortened
from jaxbreg.tables.histograms import MOST_BARS, HistogramBins, PlottedColumn
from jaxbreg.tables.pairs import Pair
from jaxbreg.tables.report.markup import Content, tag

#: A histogram has a tick at the roundest value in each of these parts of its axis.
TICKS = np.array([[0, 0.15], [0.28, 0.43], [0.57, 0.72], [0.85, 1]])
SIDES = "x", "y"  # These are the style sheet's classes for the two tables' colours.
SCALES = {"linear": "", "log": ", on a log scale", "asinh": ", on a signed log scale"}


def figure(finding: Finding, pair: Pair) -> Element:
    details: dict[str, Any] = finding.details
    chart: Content
    if finding.kind == "absent":
        caption, chart = "Rows that have the column", _bars({"": finding.shares})
    elif finding.kind == "missing":
        caption, chart = "Missing cells", _bars(details["shares"])
    elif finding.kind == "rounded":
        caption, chart = f"Round values of {finding.columns[0]}", _bars({"": finding.shares})
    elif finding.kind in ("segment", "relation"):
        together = {"all of these": finding.shares} if len(finding.columns) > 1 else {}
        caption, chart = "Rows that meet each condition", _bars(details["shares"] | together)
    else:
        caption, chart = _column(finding, pair)
    return tag("figure", tag("figcaption", tag("b", caption), keys(pair.names)), chart)


def keys(names: Iterable[str]) -> list[Element]:
    return [tag(f"span.key.{side}", name) for side, name in zip(SIDES, names, strict=True)]


def gauge(l1: float, interval: tuple[float, float], differs: bool) -> Element:
    """A distance and its interval, on a scale from 0 to 2."""
    low, high = interval
    bar = tag("i", style=f"width:{l1 / 2:.1%}")
    line = tag("b", style=f"left:{min(low / 2, 0.99):.1%};width:{(high - low) / 2:.1%}")
    return tag("div.gauge.differs" if differs else "div.gauge", bar, line)


def _bars(shares: Mapping[str, Sequence[float]], least: float = 1e-12) -> Element:
    """A bar for each table beside each name. The longest stands for a share of `least` or more."""
    shown = list(shares.items())[:MOST_BARS]
    longest = max(least, *(max(both) for _, both in shown))

    def bar(side: str, share: float) -> Element:
        return tag(
            f"div.bar.{side}", tag("i", style=f"--share:{share / longest:.3f}"), percent(share)
        )

    rows = ((tag("span", name), tag("div", map(bar, SIDES, both))) for name, both in shown)
    more = (
        tag("p.small", f"and {len(shares) - MOST_BARS:,} more") if len(shares) > MOST_BARS else ""
    )
    return tag("div", tag("div.bars", rows), more)


def _column(finding: Finding, pair: Pair) -> tuple[str, Content]:
    """A histogram or bars, among which the finding's categories or point mass come first."""
    details: dict[str, Any] = finding.details
    field = pair.field(finding.columns[0])
    places = pair.inputs.encoding.places[field.name]
    samples, remark = [sample.columns(places) for sample in pair.inputs.samples], ""
    if field.kind != "text" and max(len(sample.points) for sample in samples) > FITTED_ROWS:
        samples = [sample.thinned(FITTED_ROWS, random_stream())[1] for sample in samples]
        remark = f", from up to {FITTED_ROWS:,} rows of each"
    shown = PlottedColumn(field, samples)
    codes = [field.codes[word] for word in details.get("categories", [])[: MOST_BARS // 2]]
    first = shown.bars_of(int(np.argmax(shown.rows[:, -1] == code)) for code in codes)
    shares = {shortened(name): shown.shares @ rows for name, rows in first + shown.bars}
    if not shown.bins:
        shares = dict(list(shares.items())[:MOST_BARS])
        if len(shares) < len(shown.rows):
            remark += f", {len(shares)} of {len(shown.rows):,} values"
        return shown.field.name + remark, _bars(shares)
    if "value" in details and not (field.is_time or field.origin):
        shares = {field.label(details["value"]): np.array(finding.shares)} | shares
    caption = shown.field.name + SCALES[shown.bins.scale] + remark
    return caption, [_histogram(shown, shown.bins), _bars(shares, 0.25) if shares else ""]


def _histogram(shown: PlottedColumn, bins: HistogramBins) -> Element:
    places, heights = bins.places(bins.edges), shown.bin_shares(bins) / bins.widths

    def across(values: np.ndarray) -> np.ndarray:
        return 100 * (bins.places(values) - places[0]) / np.ptp(places)

    svg = tag("svg", viewBox="0 0 100 100", preserveAspectRatio="none", role="img")
    svg.append(tag("title", f"Histograms of {shown.field.name}"))
    for side, depths in zip(SIDES, 100 - 98 * heights / heights.max(), strict=True):
        steps = "".join(map("V{:.1f}H{:.1f}".format, depths, across(bins.edges)[1:]))
        svg.append(tag(f"path.{side}", d=f"M0 100{steps}V100"))
    ticks = np.array([shown.field.roundest(*ends) for ends in bins.along(TICKS)])
    labels = [shown.field.label(tick).replace("T", " ") for tick in ticks.tolist()]
    marks = [
        tag("span", t, style=f"left:{x:.1f}%") for x, t in zip(across(ticks), labels, strict=True)
    ]
    # Only the outer two of long labels fit on a narrow screen.
    return tag(
        "div.histogram", svg, tag("div.ticks", marks[:: 3 if max(map(len, labels)) > 6 else 1])
    )
