"""A study as read from its config."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

from jaxbreg.config import Entry
from jaxbreg.studies.configs.estimators import Estimator, parse_estimators
from jaxbreg.theory.laws import Law, NormalLaw, is_resolved, parse_law

T = TypeVar("T", bound=Hashable)

# docs/studies.md states these limits.
MOST_SEED = 2**128 - 1  # the entropy that a SeedSequence holds
MOST_REPLICATES = 10**7
MOST_ROWS = 10**7  # in a sample, which must fit in memory
MOST_OUTLIER_COUNTS = 20  # each is a panel of the figure
MOST_SETTINGS = 200  # each may compile anew
MOST_ESTIMATORS = 100
MOST_FITS = 10**8  # each is a line on disk
MOST_ROWS_FITTED = 10**12  # about a day on a laptop


class Cell(NamedTuple):
    """One row of the summary."""

    estimator: str
    alpha: float | None
    n: int
    outliers: int

    @property
    def fields(self) -> list[str]:
        alpha = "" if self.alpha is None else f"{self.alpha:.12g}"
        return [self.estimator, alpha, str(self.n), str(self.outliers)]


class Design(NamedTuple):
    seed: int
    replicates: int
    sizes: tuple[int, ...]
    outliers: tuple[int, ...]
    p: Law
    q: Law
    outlier: Law
    outliers_in: str  # "p", "q" or "both"
    estimators: tuple[Estimator, ...]
    coverage: float | None  # the level of the intervals to check

    @classmethod
    def parse(cls, config: Entry) -> "Design":
        config.allow(cls._fields)
        sizes, counts = config.get("sizes"), config.get("outliers", 0)
        outliers = _distinct(
            counts, counts.each(lambda item: item.integer(0, MOST_ROWS), MOST_OUTLIER_COUNTS)
        )
        tables, p = config.get("estimators"), parse_law(config.get("p"))
        design = cls(
            seed=config.get("seed", 0).integer(0, MOST_SEED),
            replicates=config.get("replicates").integer(1, MOST_REPLICATES),
            sizes=_distinct(sizes, sizes.each(lambda item: item.integer(2, MOST_ROWS))),
            outliers=outliers,
            p=p,
            q=parse_law(config.get("q")),
            outlier=parse_law(config.get("outlier"))
            if any(outliers) or "outlier" in config
            else (NormalLaw() if p.columns == 1 else p),
            outliers_in=config.get("outliers_in", "both").choice(["both", "p", "q"]),
            estimators=_distinct(tables, sum(tables.each(parse_estimators), [])),
            coverage=config.get("coverage").share() if "coverage" in config else None,
        )
        design._check_totals(config)
        design._check_parts_agree(config)
        for key, law in ("p", design.p), ("q", design.q):
            if not is_resolved(law):
                config.get(key).fail("is too extreme a law for its true L1 to be computed")
        return design

    def _check_parts_agree(self, config: Entry) -> None:
        for key, law in ("q", self.q), ("outlier", self.outlier):
            if law.columns != self.p.columns:
                config.get(key).fail(f"has {law.columns} columns, and `p` has {self.p.columns}")
        for one in self.estimators:
            if one.recipe.corrected and self.outliers_in != "both":
                config.get("outliers_in").fail(f'must be "both" for {one.name} to be valid')
            if self.coverage and one.recipe.level not in (None, self.coverage):
                config.get("coverage").fail(f"must be {one.recipe.level} for {one.name}")

    @property
    def has_tests(self) -> bool:
        return any(one.recipe.is_test for one in self.estimators)

    @property
    def is_model_free(self) -> bool:
        """Whether any estimator is."""
        return any(one.recipe.model_free for one in self.estimators)

    def _check_totals(self, config: Entry) -> None:
        """Values that are each within their limit can still multiply past one."""

        def limit(key: str, what: str, total: int, most: int) -> None:
            if total > most:
                config.get(key).fail(f"{what.format(total)}. The limit is {most:,}.")

        rows = max(self.sizes) + max(self.outliers)
        limit("sizes", "and `outliers` make a sample of {:,} rows", rows, MOST_ROWS)
        limit("sizes", "and `p` make a sample of {:,} numbers", rows * self.p.columns, MOST_ROWS)
        limit("sizes", "and `outliers` make {:,} combinations", len(self.settings), MOST_SETTINGS)
        limit("estimators", "has {:,}, counting each alpha", len(self.estimators), MOST_ESTIMATORS)
        cells = [cell for setting in self.settings for cell in self.cells(*setting)]
        fitted = self.replicates * sum(2 * (cell.n + cell.outliers) for cell in cells)
        others = "with these `sizes`, `outliers` and `estimators`"
        limit("replicates", others + " makes {:,} fits", self.fits, MOST_FITS)
        limit("replicates", others + " makes {:,} rows to fit", fitted, MOST_ROWS_FITTED)

    def estimators_for(self, outliers: int) -> list[Estimator]:
        """All of them, less any whose correction for no outliers would only repeat another."""
        return [e for e in self.estimators if outliers or not any(map(e.corrects, self.estimators))]

    @property
    def settings(self) -> list[tuple[int, int]]:
        """Each (n, outliers), in the order that they run."""
        return [(n, outliers) for outliers in self.outliers for n in self.sizes]

    @property
    def fits(self) -> int:
        return self.replicates * sum(len(self.cells(*setting)) for setting in self.settings)

    def cells(self, n: int, outliers: int) -> list[Cell]:
        return [Cell(name, alpha, n, outliers) for name, alpha in self.estimators_for(outliers)]


def _distinct(entry: Entry, items: Sequence[T]) -> tuple[T, ...]:
    if len(set(items)) < len(items):
        entry.fail("lists the same thing twice")
    return tuple(items)
