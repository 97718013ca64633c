"""A study's result: its measures, tallied in constant memory, and their tables and plot."""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbreg.plots.axes import legend, name_ticks, new_axes, tick_numbers, write
from jaxbreg.studies.outcome import Outcome, failure_cause, failure_notices
from jaxbreg.studies.plan import Cell, Plan, Replicate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURES = "mean", "bias", "sd", "rmse", "coverage", "rejected", "failed"
SUMMARY_COLUMNS = "truth", *MEASURES, *(name + "_se" for name in MEASURES)
TALLIED_AT_ONCE = 1024  # It is fixed, so that rounding does not depend on how the study was run.
#: A row of a summary: the estimator, the setting, and the measures.
Row = dict[str, Any]

DASHES = "-", "--", ":", "-."
_ESCAPES = {mark: "\\" + mark for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
# pdfLaTeX stops at these. It does take accented Latin letters.
_SIGNS = "≥≤≠≈±×∞→√∈∼ℓ"
_COMMANDS = "geq leq neq approx pm times infty to surd in sim ell"
_ESCAPES |= {s: f"$\\{c}$" for s, c in zip(_SIGNS, _COMMANDS.split(), strict=True)} | {"−": "$-$"}


class RunningMoments:
    """The mean and spread of values that come in batches, with their standard errors.

    It sums the powers of the values in the first batch's units, so that none overflows or cancels.
    """

    def __init__(self) -> None:
        self.count, self._origin, self._unit, self._sums = 0, math.nan, 1.0, np.zeros(5)

    def add(self, values: np.ndarray) -> None:
        if len(values) and not self.count:
            self._origin = float(values.mean())
            self._unit = float(np.ptp(values)) or abs(self._origin) or 1.0
        self.count += len(values)
        scaled = (values - self._origin) / self._unit
        self._sums += np.vander(scaled, len(self._sums), increasing=True).sum(0)

    @property
    def mean(self) -> float:
        return self._origin + self._unit * float(self._sums[1]) / (self.count or 1)

    def mean_and_error(self) -> tuple[float, float]:
        return self.mean, self.sd()[0] / math.sqrt(self.count or 1)

    def sd(self) -> tuple[float, float]:
        """The standard deviation and its standard error."""
        bessel = math.sqrt(self.count / (self.count - 1)) if self.count > 1 else math.nan
        value, error = self.root_mean_square(self.mean)
        return bessel * value, bessel * error

    def root_mean_square(self, centre: float) -> tuple[float, float]:
        """The value about `centre`, and its standard error by the delta method for any law."""
        if self.count < 2:
            return abs(self.mean - centre), math.nan
        # The moments r are about the origin, and the moments m about the mean.
        _, r1, r2, r3, r4 = (self._sums / self.count).tolist()
        m2, m3 = max(r2 - r1**2, 0), r3 - 3 * r1 * r2 + 2 * r1**3
        m4 = r4 - 4 * r1 * r3 + 6 * r1**2 * r2 - 3 * r1**4
        shift = (self.mean - centre) / self._unit
        if not (root := math.hypot(math.sqrt(m2), shift)):
            return 0.0, 0.0
        variance = ((m4 - m2**2) / root + 4 * shift / root * (m3 + shift * m2)) / (4 * root)
        return self._unit * root, self._unit * math.sqrt(max(variance, 0) / (self.count - 1))


class Tally:
    """The running totals of one cell. A failed replicate counts only in `failed`."""

    def __init__(self, cell: Cell, significance: float, keeps_outcomes: bool) -> None:
        self.cell, self._significance, self._keeps_outcomes = cell, significance, keeps_outcomes
        self.estimates, self.absolute_errors = RunningMoments(), RunningMoments()
        self.count = self.failed = self.tests = self.rejections = self.intervals = self.covering = 0
        self.usual_status = ""
        self.outcomes: list[Outcome] = []

    def add(self, outcomes: Sequence[Outcome]) -> None:
        estimates, statuses, lower, upper, pvalues, _ = zip(*outcomes, strict=True)
        values, low, high, p = np.array([estimates, lower, upper, pvalues])
        estimated, tested = ~np.isnan(values), ~np.isnan(p)
        self.count += len(outcomes)
        self.failed += int((~estimated & ~tested).sum())
        self.tests += int(tested.sum())
        self.rejections += int((p <= self._significance).sum())
        self.estimates.add(values[estimated])
        if (truth := self.cell.truth) is not None:
            self.absolute_errors.add(np.abs(values[estimated] - truth))
            self.intervals += int((~np.isnan(low) | ~np.isnan(high)).sum())
            self.covering += int(((low <= truth) & (truth <= high) & estimated).sum())
        self.usual_status = self.usual_status or Counter(statuses).most_common(1)[0][0]
        if self._keeps_outcomes:
            self.outcomes += outcomes

    def measures(self) -> dict[str, float | None]:
        """Each of `SUMMARY_COLUMNS`, or None where it does not apply."""
        estimates, replicates = self.estimates, self.count
        truth = self.cell.truth if estimates.count else None
        mean, mean_error = estimates.mean_and_error()
        pairs = {
            "mean": (mean, mean_error),
            "sd": estimates.sd(),
            "failed": (self.failed, replicates * _share(self.failed, replicates)[1]),
        }
        if self.tests:
            pairs["rejected"] = _share(self.rejections, self.tests)
        if truth is not None:
            pairs |= {"bias": (mean - truth, mean_error), "rmse": estimates.root_mean_square(truth)}
            if self.intervals:
                pairs["coverage"] = _share(self.covering, estimates.count)
        row = dict.fromkeys(SUMMARY_COLUMNS) | {"truth": truth}
        for name, pair in pairs.items():
            row[name], row[name + "_se"] = (None if math.isnan(part) else part for part in pair)
        return row


def tally_cells(
    plan: Plan, replicates: Iterable[Replicate], significance: float, keeps_outcomes: bool
) -> list[Tally]:
    """A tally of each cell in the plan's order, from all the study's replicates in theirs."""
    tallies, remaining = [], iter(replicates)
    for setting in plan.settings:
        current = [Tally(cell, significance, keeps_outcomes) for cell in setting.cells]
        tallies += current
        for first in range(0, plan.replicates, TALLIED_AT_ONCE):
            batch = itertools.islice(remaining, min(TALLIED_AT_ONCE, plan.replicates - first))
            for tally, outcomes in zip(current, zip(*batch, strict=True), strict=True):
                tally.add(outcomes)
    next(remaining, None)  # A generator makes its last checks when it ends.
    return tallies


def _share(events: int, count: int) -> tuple[float, float]:
    share = events / count
    return share, math.sqrt(share * (1 - share) / count)


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """The results of a simulation study. It prints as a table.

    Attributes:
        summary: a dict for each setting and estimator, which `pandas.DataFrame` and
            `polars.DataFrame` take. It has `estimator`, the grid's keys, `truth`, `mean`, `bias`,
            `sd`, `rmse`, `coverage`, `rejected` and the count `failed`, and each measure's Monte
            Carlo standard error, as in `bias_se`. What does not apply is None.
        errors: for each estimator that failed on every replicate of a setting, the usual cause.
        keys: the names of the grid's settings.
    """

    summary: list[Row]
    errors: dict[str, str]
    keys: tuple[str, ...]
    tallies: Sequence[Tally] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, tallies: Sequence[Tally]) -> "Study":
        errors = {
            str(tally.cell.shown["estimator"]): failure_cause(tally.usual_status)
            for tally in tallies
            if not (tally.estimates.count or tally.tests)
        }
        summary = [tally.cell.shown | tally.measures() for tally in tallies]
        return cls(summary, errors, tuple(tallies[0].cell.shown)[1:], tallies)

    @property
    def replicates(self) -> list[Row]:
        """A dict for each estimate: its cell, `replicate`, and the columns of replicates.csv."""
        return [
            tally.cell.shown | {"replicate": index, **outcome._asdict()}
            for tally in self.tallies
            for index, outcome in enumerate(tally.outcomes)
        ]

    def __repr__(self) -> str:
        note = f"{self.tallies[0].count:,} replicates; Monte Carlo standard errors are in brackets."
        return "\n".join([plain_table(self._table(MEASURES)), note, *failure_notices(self.errors)])

    def to_latex(self, *measures: str) -> str:
        """A `tabular` for the booktabs package, of the measures named or of all that apply."""
        return _latex_table(self._table(self._checked(measures) or MEASURES), 1 + len(self.keys))

    def plot(
        self, measure: str | None = None, against: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """A measure against one of the grid's keys, with bars of two standard errors.

        By default the measure is the first of `rmse`, `rejected` and `mean` that applies, and the
        key is the one with the most values. Each estimator and other setting has a line.
        """
        defaults = (name for name in ("rmse", "rejected", "mean") if name in self._applicable())
        (measure,) = self._checked((measure or next(defaults, "failed"),))
        keys = [*self.keys, "estimator"]
        counts = {key: len(_levels(self.summary, key)) for key in self.keys}
        against = against or max(counts, key=counts.__getitem__, default="estimator")
        if against not in keys:
            raise ValueError(f"against must be one of {keys}, not {against!r}.")
        ax = ax or new_axes()
        measured = {row["estimator"] for row in self.summary if row[measure] is not None}
        rows = [row for row in self.summary if row["estimator"] in measured]
        _draw_measure(ax, rows, self.keys, measure, against)
        return ax

    def _applicable(self) -> list[str]:
        names = [name for name in self.summary[0] if f"{name}_se" in self.summary[0]]
        return [name for name in names if any(row[name] is not None for row in self.summary)]

    def _checked(self, measures: tuple[str, ...]) -> tuple[str, ...]:
        present = self._applicable()
        for name in measures:
            if name not in present:
                raise ValueError(f"This study has no {name!r}. It has {', '.join(present)}.")
        return measures

    def _table(self, measures: tuple[str, ...]) -> list[list[str]]:
        def cell(row: Row, name: str) -> str:
            if row[name] is None or name == "failed":
                return "" if row[name] is None else str(row[name])
            is_share = name in ("coverage", "rejected")
            return _with_error(row[name], row[name + "_se"], 3 if is_share else None)

        labels = "estimator", *self.keys
        return [
            [*labels, *measures],
            *(
                [*(_text(row[key]) for key in labels), *(cell(row, name) for name in measures)]
                for row in self.summary
            ),
        ]


def _draw_measure(
    ax: "Axes", rows: Sequence[Row], keys: Sequence[str], measure: str, against: str
) -> None:
    """Each estimator has a line for each value of the other `keys`. A measure of None is a gap."""
    names = _levels(rows, against)
    is_numeric = all(type(row[against]) in (int, float) for row in rows)
    places = [row[against] if is_numeric else names.index(_text(row[against])) for row in rows]
    varying = [key for key in keys if key != against and len(_levels(rows, key)) > 1]
    points: dict[str, list[tuple[float, float, float]]] = {}
    for row, place in zip(rows, places, strict=True):
        name = [] if against == "estimator" else [row["estimator"]]
        name += [f"{key}={_text(row[key])}" for key in varying]
        point = place, row[measure], row[measure + "_se"] or 0
        points.setdefault(", ".join(name), []).append(point)

    lines = []
    for index, line in enumerate(points.values()):
        x, y, error = np.array(sorted(line, key=lambda point: point[0]), float).T
        # The colours repeat after ten lines, and named values have no order to join them in.
        dashes = DASHES[index // 10 % len(DASHES)] if is_numeric else ""
        lines.append(ax.errorbar(x, y, 2 * error, capsize=2, marker="o", ms=4, ls=dashes))
    if not is_numeric:
        name_ticks(ax.xaxis, names)
    elif 0 < 10 * min(places) <= max(places):
        ax.set_xscale("log")
        tick_numbers(ax.xaxis)
    write(ax.xaxis.label, ax, against)
    ax.set_ylabel(measure)
    ax.grid(color="gainsboro")
    if any(points):
        legend(ax, lines, list(points))


def _levels(rows: Sequence[Row], key: str) -> list[str]:
    return list(dict.fromkeys(_text(row[key]) for row in rows))


def _text(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else " ".join(str(value).split())


def plain_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row holds the headings. A column with nothing under its heading is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    )


def _latex_table(rows: Sequence[Sequence[str]], labels: int) -> str:
    """A booktabs table. The first `labels` columns hold text, and the rest numbers."""
    typeset = [
        [*map(_latex_text, row[:labels]), *map(_latex_numbers, row[labels:])] for row in rows[1:]
    ]
    whole = zip(map(_latex_text, rows[0]), *typeset, strict=True)
    columns = [column for column in whole if any(column[1:])]
    head, *body = (" & ".join(row) + r" \\" for row in zip(*columns, strict=True))
    begin = r"\begin{tabular}{l" + "r" * (len(columns) - 1) + "}"
    return "\n".join(
        [begin, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    )


def _with_error(value: float, error: float | None, decimals: int | None = None) -> str:
    """The value and its error in brackets, by default to the error's second digit."""
    if decimals is None and error and math.isfinite(error):
        decimals = 1 - math.floor(math.log10(error))
    if decimals is not None and 0 <= decimals <= 7:
        return f"{value:.{decimals}f}" + ("" if error is None else f" ({error:.{decimals}f})")
    digits = 4 if decimals is None or not value else decimals + math.log10(abs(value)) + 1
    text = f"{value:.{int(min(max(digits, 1), 15))}g}"
    return text if error is None else f"{text} ({error:.2g})"


def _latex_text(text: str) -> str:
    escaped = "".join(_ESCAPES.get(mark) or _symbol(mark) for mark in " ".join(text.split()))
    # After a row's end, [ or * would be read as an argument of \\. Two hyphens would join.
    return re.sub(r"^[\[*]|-(?=-)", r"{\g<0>}", escaped)


def _symbol(mark: str) -> str:
    """A Greek letter, or a raised or lowered figure, as a command."""
    if (kind := unicodedata.decomposition(mark).partition(">")[0][1:]) in ("super", "sub"):
        return rf"\text{kind}script{{{_latex_text(unicodedata.normalize('NFKC', mark))}}}"
    if ("α" <= mark <= "ω" and mark not in "ος") or mark in "ΓΔΘΛΞΠΣΥΦΨΩ":
        name = unicodedata.name(mark).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.capitalize() if mark.isupper() else name.lower()}$"
    return mark


def _latex_numbers(text: str) -> str:
    powers = re.sub(r"e([-+]\d+)", lambda power: rf"$\times 10^{{{int(power[1])}}}$", text)
    return re.sub("^-", "$-$", powers)
