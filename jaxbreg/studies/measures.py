"""How an estimator did over a setting's replicates, with Monte Carlo standard errors."""

import math
from collections.abc import Sequence

import numpy as np

from jaxbreg.studies.outcome import Outcome

MEASURES = "mean", "bias", "sd", "rmse", "coverage", "rejected", "failed"
COLUMNS = "truth", *MEASURES, *(name + "_se" for name in MEASURES)


def measure(
    outcomes: Sequence[Outcome], truth: float | None, significance: float
) -> dict[str, float | None]:
    """Each of `COLUMNS`, over the replicates that did not fail. None where it does not apply."""
    columns = Outcome._make(zip(*outcomes, strict=True))
    estimates, lower, upper, pvalues = map(
        np.array, (columns.estimate, columns.lower, columns.upper, columns.pvalue)
    )
    estimated, tested = ~np.isnan(estimates), ~np.isnan(pvalues)
    failed = ~(estimated | tested)
    found: dict[str, tuple[float, float]] = {}
    found["failed"] = int(failed.sum()), len(failed) * _share(failed)[1]
    if tested.any():
        found["rejected"] = _share(pvalues[tested] <= significance)
    if estimated.any():
        values = estimates[estimated]
        found["mean"] = mean, mean_se = _mean(values)
        found["sd"] = _root_mean_square(values - mean, lost=1)
        if truth is not None:
            found["bias"], found["rmse"] = (
                (mean - truth, mean_se),
                _root_mean_square(values - truth),
            )
            if not np.isnan([lower, upper]).all():
                found["coverage"] = _share(((lower <= truth) & (truth <= upper))[estimated])
    row = {"truth": truth if estimated.any() else None}
    for name, (value, error) in found.items():
        row |= {name: value, name + "_se": error}
    return {name: _or_none(row.get(name)) for name in COLUMNS}


def _or_none(value: float | None) -> float | None:
    return None if value is None or math.isnan(value) else value


def _mean(values: np.ndarray) -> tuple[float, float]:
    mean = float(values.mean())
    return mean, _root_mean_square(values - mean, lost=1)[0] / len(values) ** 0.5


def _share(events: np.ndarray) -> tuple[float, float]:
    share = float(events.mean())
    return share, math.sqrt(share * (1 - share) / len(events))


def _root_mean_square(values: np.ndarray, lost: int = 0) -> tuple[float, float]:
    """With `lost` degrees of freedom. Its error is by the delta method, and assumes no law."""
    count, unit = len(values), float(np.abs(values).max())
    if count == 1:
        return math.nan if lost else unit, math.nan
    if unit == 0:
        return 0.0, 0.0
    squares = np.square(values / unit) * (count / (count - lost))
    root = math.sqrt(squares.mean())
    return unit * root, unit * float(squares.std(ddof=1)) / (2 * root * count**0.5)
