"""What a study runs, as read from its config."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jaxbreg.applications.config import Entry
from jaxbreg.applications.study.estimators import Estimator, parse_estimators
from jaxbreg.applications.study.laws import Law, Normal, mass, parse_law, true_l1

T = TypeVar("T", bound=Hashable)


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
    estimators: tuple[Estimator, ...]
    coverage: float | None  # the level of the intervals to check

    @classmethod
    def parse(cls, config: Entry) -> "Design":
        config.allow(cls._fields)
        sizes, counts = config.get("sizes"), config.get("outliers", 0)
        outliers = _distinct(counts, counts.each(lambda item: item.integer(0)))
        tables = config.get("estimators")
        design = cls(
            seed=config.get("seed", 0).integer(0),
            replicates=config.get("replicates").integer(1),
            sizes=_distinct(sizes, sizes.each(lambda item: item.integer(2))),
            outliers=outliers,
            p=parse_law(config.get("p")),
            q=parse_law(config.get("q")),
            outlier=parse_law(config.get("outlier"))
            if any(outliers) or "outlier" in config
            else Normal(),
            estimators=_distinct(tables, sum(tables.each(parse_estimators), [])),
            coverage=config.get("coverage").share() if "coverage" in config else None,
        )
        with np.errstate(all="ignore"):
            for key, law in ("p", design.p), ("q", design.q):
                if not abs(mass(law) - 1) < 1e-4:
                    config.get(key).fail("is too extreme a law for its true L1 to be computed")
        if true_l1(design.p, design.q) < 1e-9:
            config.get("q").fail("is the same law as `p`, and an error relative to 0 is undefined")
        return design

    def estimators_for(self, outliers: int) -> list[Estimator]:
        """All of them, less any whose correction for no outliers would only repeat another."""
        plain = [one.method for one in self.estimators if not one.corrected]
        return [e for e in self.estimators if outliers or not (e.corrected and e.method in plain)]

    @property
    def settings(self) -> list[tuple[int, int]]:
        """Each (n, outliers), in the order that they run."""
        return [(n, outliers) for outliers in self.outliers for n in self.sizes]

    def cells(self, n: int, outliers: int) -> list[Cell]:
        return [Cell(name, alpha, n, outliers) for name, alpha, _ in self.estimators_for(outliers)]


def _distinct(entry: Entry, items: Sequence[T]) -> tuple[T, ...]:
    if len(set(items)) < len(items):
        entry.fail("lists the same thing twice")
    return tuple(items)
