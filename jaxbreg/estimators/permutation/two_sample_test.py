"""An exact permutation test of whether two samples share a law."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.groups import dependence_note
from jaxbreg.data.inputs import checked_pair, generator, whole_number
from jaxbreg.data.pool import Pool
from jaxbreg.data.rows import Data
from jaxbreg.estimators.fitted import summary
from jaxbreg.estimators.permutation.evidence import log_evidence
from jaxbreg.estimators.permutation.models import models
from jaxbreg.estimators.permutation.relabelling import (
    Units,
    observation_counts,
    without_copies,
)

MOST_PERMUTATIONS = 99_999


@dataclasses.dataclass(frozen=True, repr=False)
class TwoSampleTest:
    """A test's result.

    Attributes:
        pvalue: the share of all labellings, the true one included, that do at least as well.
        statistic: the logarithm of the evidence for a difference.
        permutations: the number of random labellings.
        columns: each column's own p-value, adjusted for their number by step-down max-T.
        left_out: the columns taken for identifiers or free text.
        observations: how many x and y gave. Sampling weights and copies leave fewer than the rows.
        note: says so if neighbouring rows seem to depend on each other, and `groups` was not given.
    """

    pvalue: float
    statistic: float
    permutations: int
    columns: dict[str, float]
    left_out: list[str]
    observations: tuple[int, int]
    note: str = ""

    def __repr__(self) -> str:
        least = ", the least possible" if is_least(self.pvalue, self.permutations) else ""
        return summary(
            f"Two-sample test: p = {self.pvalue:.3g}{least}",
            f"{self.permutations:,} permutations of the evidence over many log-ratio models",
            "{:,} observations against {:,}".format(*self.observations),
            self.note,
            left_out=self.left_out,
        )


def two_sample_test(
    x: object,
    y: object,
    *,
    columns: Sequence[str] | None = None,
    groups: object = None,
    permutations: int = 999,
    seed: int = 0,
) -> TwoSampleTest:
    """Test whether x and y, arrays of shape (n,) or (n, d) or tables, are draws from one law.

    The p-value is exact, and at least 1 / (permutations + 1). A `Sample` of counts is tested as
    its raw rows. One with sampling weights is thinned at random to equally weighted rows.

    Args:
        columns: the columns of tables to compare.
        groups: a label for each row of x and of y, as a pair, or the name of a column of labels.
            Rows with one label depend on each other, and are relabelled together. A label in
            both samples pairs its rows, which are then permuted within it.

    >>> jb.two_sample_test(x, y, permutations=99).pvalue
    0.01
    """
    return run_test(*checked_pair(x, y, columns, groups=groups), permutations, generator(seed))


@one_blas_thread()
def run_test(
    x: Data, y: Data, encoding: Encoding, permutations: int, rng: np.random.Generator
) -> TwoSampleTest:
    permutations = whole_number(permutations, "permutations", 1, MOST_PERMUTATIONS)
    note = dependence_note(x, y)
    x, y, copies = without_copies(x, y)
    counts = [observation_counts(sample, rng) for sample in (x, y)]
    rows, units = Units.of(x, y, counts, rng).compact(copies)
    if units.splits_groups:
        note = (
            "The groups are too few to swap whole, so their rows were swapped. A chance change in "
            "all of a group's rows will look real."
        )
    pool, signs = Pool(x, y), units.labellings(permutations, rng)
    points, origins = pool.points[rows], None if pool.origins is None else pool.origins[rows]
    with jax.core.eval_context():
        observations = units.totals / copies[rows]
        alternatives = models(points, observations, origins, x.categorical, units, rng)
        by_column, joint = log_evidence(alternatives, points.shape[1], units, signs)
    statistics = np.logaddexp.reduce([*by_column, joint])
    by_field = {
        name: np.logaddexp.reduce(by_column[places]) for name, places in encoding.places.items()
    }
    return TwoSampleTest(
        _pvalue(statistics, statistics[0]),
        float(statistics[0]),
        permutations,
        _step_down(by_field),
        encoding.left_out,
        (int(counts[0].sum()), int(counts[1].sum())),
        note,
    )


def is_least(pvalue: float, permutations: int) -> bool:
    return round(pvalue * (permutations + 1)) == 1


def _pvalue(statistics: np.ndarray, observed: float) -> float:
    # Labellings that tie but for float32's rounding count as ties.
    return float(np.mean(statistics >= observed - 1e-4 * (1 + abs(observed))))


def _step_down(statistics: dict[str, np.ndarray]) -> dict[str, float]:
    """Westfall and Young's max-T: a column is set against the largest of it and the weaker ones."""
    names = sorted(statistics, key=lambda name: statistics[name][0])
    largest = np.maximum.accumulate([statistics[name] for name in names])
    pvalues = [
        _pvalue(null, statistics[name][0]) for name, null in zip(names, largest, strict=True)
    ]
    return dict(zip(names[::-1], np.maximum.accumulate(pvalues[::-1]).tolist(), strict=True))
