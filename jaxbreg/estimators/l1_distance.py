"""The L1 distance between two samples."""

from collections.abc import Sequence
from typing import Any

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.estimators.divergence import Distance, divergence


def l1_distance(
    x: Any,
    y: Any,
    *,
    columns: Sequence[str] | None = None,
    groups: Any = None,
    contamination: float | str = 0.0,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> Distance:
    """Estimate ∫|p − q|, which is from 0 to 2, with a 95% interval.

    Args:
        x, y: draws from p and q, as arrays of shape (n,) or (n, d), weighted `Sample`s, or
            pandas, polars or pyarrow tables.
        columns: those of the tables to use. By default, all but identifiers and free text.
        groups: labels for the rows of x and of y, as a pair of shapes (n,) and (m,), or the name
            of a column. Rows with one label may depend on each other.
        contamination: the most far-lying mass to set aside from each sample, or "auto" for all
            of it. By default every row counts.
        method: a classic kernel method: "ulsif", "rulsif", "kliep", "logistic" or "lsdd". Or
            "telescoping", a chain of ratios for samples that barely overlap.
        score: a score, to fit to `model`, or else to a cross-validated `KernelRatio`.
        model, penalty: a ratio or difference model, and its penalty, as for `fit`. A model gets
            a table's columns in the order of `columns`, or else of x.
        seed: for the choice of kernel centres, directions and subsamples.

    >>> distance = jb.l1_distance(x, y)
    >>> print(f"{distance.value:.1f}", distance.interval[0] < 0.766 < distance.interval[1])
    0.8 True
    """
    return divergence(
        x,
        y,
        "l1",
        columns=columns,
        groups=groups,
        contamination=contamination,
        method=method,
        score=score,
        model=model,
        penalty=penalty,
        seed=seed,
    )
