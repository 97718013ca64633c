"""What the reports say and draw: of two tables, and of one reference against many.

The words in a plot are HTML, so that they wrap and stay legible at any width.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import FITTED_ROWS
from jaxbreg.estimators.permutation.two_sample_test import is_least
from jaxbreg.tables.compare import ColumnDistance, Comparison, Pair, left_out_of_comparison
from jaxbreg.tables.compare_many import SampleDistance
from jaxbreg.tables.findings.finding import LEVEL, Finding, duration, percent, shortened
from jaxbreg.tables.histograms import MOST_BARS, HistogramBins, PlottedColumn
from jaxbreg.tables.report.markup import Content, table, tag

OPEN_FINDINGS, OPEN_COLUMNS = 10, 30  # The others are folded away.
SHOWN_ROWS, SHOWN_CELLS = 5, 4
LEAST_LOG_RATIO = math.log(1.5)  # A row is atypical if it is so much likelier in its own sample.
DISJOINT = 1.9  # A column with a larger L1 hides every other difference.
DISTANCE_HEADS = "L1", "from 0 to 2", "95% interval", "adjusted p"
LEGEND = (
    "L1 is twice the share of probability that differs. KS is the largest gap between the "
    "distribution functions. Wasserstein is how far the values must move on average, in the "
    "column's own units."
)

#: A histogram has a tick at the roundest value in each of these parts of its axis.
TICKS = np.array([[0, 0.15], [0.28, 0.43], [0.57, 0.72], [0.85, 1]])
SIDES = "x", "y"  # These are the style sheet's classes for the two tables' colours.
SCALES = {"linear": "", "log": ", on a log scale", "asinh": ", on a signed log scale"}


def pair_report(
    comparison: Comparison,
    sources: Sequence[str] | None = None,
    row_numbers: Sequence[np.ndarray] | None = None,
    plotted: int | None = None,
) -> Iterator[Content]:
    """`sources` says what the two tables are. The other arguments are those of `particulars`."""
    distance, (x, y) = comparison.distance, comparison.pair.names
    sources = sources or [f"{len(logs):,} rows" for logs in comparison.log_ratios]
    differ = comparison.test.pvalue <= LEVEL
    if differ or comparison.findings:
        yield tag("h1", f"{x} and {y} differ")
    else:
        yield tag("h1", f"No difference was found between {x} and {y}")
    yield (tag("p", key) for key in keys(map("{}: {}".format, (x, y), sources)))
    first, *others = _verdict(comparison)
    scale = gauge(distance.value, distance.interval, differ)
    yield tag("div.verdict", tag("p", tag("strong", first)), scale, (tag("p", t) for t in others))
    yield _notes(distance.note, _left_out(comparison.left_out))
    yield particulars(comparison, row_numbers, plotted)


def particulars(
    comparison: Comparison, row_numbers: Sequence[np.ndarray] | None, plotted: int | None
) -> Iterator[Content]:
    """The findings, of which so many or all are `plotted`, the columns and the least typical rows.

    Without `row_numbers`, rows count from 0.
    """
    pair, findings, columns = comparison.pair, comparison.findings, comparison.columns
    if findings:
        figures = [figure(finding, pair) for finding in findings[:plotted]]
        items = [
            tag("div.finding", tag("p", tag("b", f"{k + 1}. "), finding.text), figures[k : k + 1])
            for k, finding in enumerate(findings)
        ]
        yield tag("h2", "Findings, the largest first"), _folded(items, OPEN_FINDINGS, list)
    if columns:
        heads = ["column", *DISTANCE_HEADS, "KS", "Wasserstein"]
        rows = [[c.name, *_distance_cells(c), *_gaps(c, comparison)] for c in columns]
        yield tag("h2", "Columns, the farthest first"), tag("aside.small", LEGEND)
        yield _folded(rows, OPEN_COLUMNS, lambda some: table("columns", heads, some))
    if len(pair.inputs.encoding.fields) > 1 and columns and columns[0].l1 > DISJOINT:
        yield _notes(f"{columns[0].name} alone tells them apart. To see past it, leave it out.")
    for side in 0, 1:
        yield _least_typical(comparison, side, row_numbers)


def many_report(
    reference: str,
    rows: Sequence[SampleDistance],
    sizes: Sequence[int],
    left_out: Sequence[str],
    sections: Mapping[str, Content],
) -> Iterator[Content]:
    """`sections` has the `particulars` of samples, by their names."""
    tests = [row.test for row in rows if row.test]
    count = f"{sum(row.pvalue <= LEVEL for row in rows)} of {len(tests)}"
    yield tag("h1", f"Different from the reference at the {LEVEL:.0%} level: {count}")
    yield tag("p", f"Reference: {reference}")
    most = max(test.permutations for test in tests)
    if any(is_least(test.pvalue, most) for test in tests):
        least = min(len(tests) / (most + 1), 1)
        yield tag("p", f"The least possible adjusted p is {least:.3g}, with {most:,} permutations.")
    yield _notes(_left_out(left_out))

    def cells(k: int, row: SampleDistance) -> list[Content]:
        name = tag("a", row.name, href=f"#sample-{k}") if row.name in sections else row.name
        if not row.test:
            return [name, f"{sizes[k]:,}", "", "", "", "", "Not compared"]
        leading = row.column or ("(no single one)" if row.pvalue <= LEVEL else "")
        return [name, f"{sizes[k]:,}", *_distance_cells(row), shortened(leading)]

    heads = ["sample", "rows", *DISTANCE_HEADS, "leading column"]
    yield tag("h2", "Samples"), table("samples", heads, map(cells, range(len(rows)), rows))
    for note in dict.fromkeys(row.note for row in rows if row.note):
        yield _notes(f"{', '.join(row.name for row in rows if row.note == note)}: {note}")
    if explained := [row for row in rows if row.findings]:
        yield tag("h2", "The largest finding of each")
        yield (tag("p", f"{row.name}: {row.findings[0]}") for row in explained)
    for k, row in enumerate(rows):
        if row.name in sections:
            yield tag("section", tag("h1", row.name), sections[row.name], id=f"sample-{k}")


def least_typical(comparison: Comparison, side: int) -> dict[int, float]:
    """The rows of one table that are least like the other, and how many times likelier in it."""
    logs = (1 - 2 * side) * comparison.log_ratios[side]
    rows = np.argsort(-logs.round(9), kind="stable")[:SHOWN_ROWS].tolist()
    return {row: math.exp(min(logs[row], 50)) for row in rows if logs[row] > LEAST_LOG_RATIO}


def _verdict(comparison: Comparison) -> Iterator[str]:
    distance, test = comparison.distance, comparison.test
    l1, (low, high) = distance.value, distance.interval
    yield f"L1 distance {l1:.3f} of at most 2, 95% interval {low:.3f} to {high:.3f}"
    most = f"{high / 2:.1%}"
    if l1 > 0:
        yield f"About {l1 / 2:.1%} of the probability differs ({low / 2:.1%} to {most})."
    elif comparison.findings != comparison.pair.absent:
        yield f"Only the findings show a difference, of up to {most} of the probability."
    else:
        yield f"No difference was measured. Up to {most} of the probability might differ."
    least = ", the least possible" if is_least(test.pvalue, test.permutations) else ""
    yield f"p = {test.pvalue:.3g}{least} with {test.permutations:,} permutations"
    if comparison.pair.absent:
        yield "These figures are for the columns that both tables have."


def _left_out(columns: Sequence[str]) -> str:
    remark = left_out_of_comparison(columns)
    return remark[:1].upper() + remark[1:]


def _notes(*texts: str) -> Content:
    return [tag("p.note", text) for text in texts if text]


def _folded(items: list, shown: int, laid_out: Callable[[list], Content]) -> Iterator[Content]:
    yield laid_out(items[:shown])
    if rest := items[shown:]:
        yield tag("details", tag("summary", f"and {len(rest):,} more"), laid_out(rest))


def _distance_cells(row: ColumnDistance | SampleDistance) -> list[Content]:
    differs, pvalue = row.pvalue <= LEVEL, f"{row.pvalue:.3g}"
    return [
        f"{row.l1:.3f}",
        gauge(row.l1, row.interval, differs),
        "{:.3f} to {:.3f}".format(*row.interval),
        tag("strong", pvalue) if differs else pvalue,
    ]


def _gaps(column: ColumnDistance, comparison: Comparison) -> list[str]:
    """KS and Wasserstein. The distance between dates or times has its unit."""
    if column.wasserstein is None:
        return ["", ""]
    is_time = comparison.pair.field(column.name).is_time
    amount, unit = duration(column.wasserstein) if is_time else (column.wasserstein, "")
    return [f"{column.ks:.3f}", f"{float(f'{amount:.3g}'):,.12g}{unit}"]


def _least_typical(
    comparison: Comparison, side: int, numbers: Sequence[np.ndarray] | None
) -> Content:
    pair, inputs, rows = comparison.pair, comparison.pair.inputs, []
    named = [column.name for column in comparison.columns]
    named += [name for finding in comparison.findings for name in finding.columns]
    leading = [name for name in dict.fromkeys(named) if name in inputs.encoding.places]
    leading, places = leading[:SHOWN_CELLS], inputs.encoding.places
    for row, ratio in least_typical(comparison, side).items():
        point = inputs.samples[side].points[np.count_nonzero(inputs.counted[side][:row])]
        cells = (shortened(pair.field(name).cell(point[places[name]])) for name in leading)
        times = f"{ratio:.3g}" if ratio < 999 else "over 1,000"
        rows.append([str(numbers[side][row] if numbers else row), times, *cells])
    this, other = pair.names[side], pair.names[1 - side]
    heads = ["row" if numbers else "row (from 0)", f"times as likely in {this}", *leading]
    title = tag("h2", f"Rows of {this} that are least like {other}")
    return [title, table("rows", heads, rows)] if rows else ""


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
