"""The result of `jb.study`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxbreg.plots.axes import PLAIN, label, legend, name_ticks, new_axes, tick_numbers
from jaxbreg.studies.measures import MEASURES
from jaxbreg.studies.outcome import Outcome, complaint
from jaxbreg.studies.typesetting import latex_table, plain_table, with_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DECIMALS = {"coverage": 3, "rejected": 3}


@dataclasses.dataclass(frozen=True, repr=False)
class Study:
    """The results of a simulation study. It prints as a table.

    Attributes:
        summary: a dict for each setting and estimator, which `pandas.DataFrame` and
            `polars.DataFrame` take. It has `estimator`, the grid's keys, `truth`, `mean`, `bias`,
            `sd`, `rmse`, `coverage`, `rejected` and the count `failed`, and each measure's Monte
            Carlo standard error, as in `bias_se`. What does not apply is None.
        errors: for each estimator that failed on every replicate of a setting, the usual cause.
        keys: the grid's.
    """

    summary: list[dict[str, Any]]
    errors: dict[str, str]
    keys: tuple[str, ...]
    _outcomes: list[list[Outcome]] = dataclasses.field(compare=False)

    @property
    def replicates(self) -> list[dict[str, Any]]:
        """A dict for each estimate: its cell, `replicate`, and the columns of replicates.csv."""
        return [
            {key: row[key] for key in ("estimator", *self.keys)}
            | {"replicate": index}
            | {name: value for name, value in outcome._asdict().items() if name not in self.keys}
            for row, outcomes in zip(self.summary, self._outcomes, strict=True)
            for index, outcome in enumerate(outcomes)
        ]

    def __repr__(self) -> str:
        count = len(self._outcomes[0])
        note = f"{count:,} replicates; Monte Carlo standard errors are in brackets."
        complaints = [complaint(*error) for error in self.errors.items()]
        return "\n".join([plain_table(self._table(MEASURES)), note, *complaints])

    def to_latex(self, *measures: str) -> str:
        """A `tabular` for the booktabs package, of the measures named or of all that apply."""
        return latex_table(self._table(self._checked(measures) or MEASURES), 1 + len(self.keys))

    def plot(
        self, measure: str | None = None, against: str | None = None, ax: "Axes | None" = None
    ) -> "Axes":
        """A measure against one of the grid's keys, with bars of two standard errors.

        By default the measure is the first of `rmse`, `rejected` and `mean` that applies, and the
        key is the one with the most values. Each estimator and other setting has a line.
        """
        defaults = (name for name in ("rmse", "rejected", "mean") if self._rows_with(name))
        (measure,) = self._checked((measure or next(defaults, "failed"),))
        keys = [*self.keys, "estimator"]
        values = {key: list(dict.fromkeys(_text(row[key]) for row in self.summary)) for key in keys}
        against = against or max(self.keys, key=lambda key: len(values[key]), default="estimator")
        if against not in keys:
            raise ValueError(f"against must be one of {keys}, not {against!r}.")
        lines: dict[str, list[dict[str, Any]]] = {}
        for row in self._rows_with(measure):
            rest = [f"{k}={_text(row[k])}" for k in self.keys if k != against and values[k][1:]]
            name = ", ".join([row["estimator"] * (against != "estimator"), *rest]).strip(", ")
            lines.setdefault(name, []).append(row)

        ax, handles = ax or new_axes(), []
        numeric = all(type(row[against]) in (int, float) for row in self.summary)
        for rows in lines.values():
            points = sorted(
                (
                    row[against] if numeric else values[against].index(_text(row[against])),
                    row[measure],
                    2 * (row[measure + "_se"] or 0),
                )
                for row in rows
            )
            x, y, error = zip(*points, strict=True)
            handles.append(ax.errorbar(x, y, error, fmt="o-" if numeric else "o", capsize=2))
        if not numeric:
            name_ticks(ax.xaxis, values[against])
        elif 0 < 10 * min(places := [row[against] for row in self.summary]) <= max(places):
            ax.set_xscale("log")
            tick_numbers(ax.xaxis)
        ax.set_xlabel(label(against), **PLAIN)
        ax.set_ylabel(measure)
        ax.grid(alpha=0.3)
        if any(lines):
            legend(ax, handles, list(lines), longest=60)
        return ax

    def _rows_with(self, measure: str) -> list[dict[str, Any]]:
        return [row for row in self.summary if row[measure] is not None]

    def _checked(self, measures: tuple[str, ...]) -> tuple[str, ...]:
        present = [name for name in MEASURES if self._rows_with(name)]
        for name in measures:
            if name not in present:
                raise ValueError(f"This study has no {name!r}. It has {', '.join(present)}.")
        return measures

    def _table(self, measures: tuple[str, ...]) -> list[list[str]]:
        def cell(row: dict[str, Any], name: str) -> str:
            if row[name] is None or name == "failed":
                return "" if row[name] is None else str(row[name])
            return with_error(row[name], row[name + "_se"], DECIMALS.get(name))

        labels = "estimator", *self.keys
        return [
            [*labels, *measures],
            *(
                [*(_text(row[key]) for key in labels), *(cell(row, name) for name in measures)]
                for row in self.summary
            ),
        ]


def _text(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else " ".join(str(value).split())
