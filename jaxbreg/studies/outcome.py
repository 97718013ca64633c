"""What one estimator made of one replicate."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxbreg.core.result import Fit
from jaxbreg.core.status import Status

OK, ERROR = "ok", "error: "  # the status of a plain number, and the start of an exception's
STATUSES = {status.name.lower(): status for status in Status}
MOST_MESSAGE = 300  # characters


class Outcome(NamedTuple):
    """A number that is missing is NaN. A failure has neither an estimate nor a p-value."""

    estimate: float = math.nan
    status: str = OK
    lower: float = math.nan
    upper: float = math.nan
    pvalue: float = math.nan
    statistic: float = math.nan

    @classmethod
    def of_error(cls, error: Exception) -> "Outcome":
        text = " ".join(f"{type(error).__name__}: {error}".split())[:MOST_MESSAGE]
        return cls(status=ERROR + text.encode(errors="backslashreplace").decode())

    @property
    def failed(self) -> bool:
        return math.isnan(self.estimate) and math.isnan(self.pvalue)


def explain(status: str) -> str:
    """Why a replicate with this status failed."""
    if STATUSES.get(status, Status.CONVERGED) > Status.RIDGE:
        return f"{status.upper()}: {STATUSES[status].message}"
    return status.removeprefix(ERROR) if status.startswith(ERROR) else "it gave NaN or inf"


def complaint(estimator: str, cause: str) -> str:
    return f"{estimator} failed on every replicate of a setting: {cause}"


def fields_of(result: Any) -> dict[str, Any]:
    """The fields of an `Outcome` in an estimator's result, with any status as its code."""
    if hasattr(result, "pvalue"):
        statistic = getattr(result, "statistic", math.nan)
        scalar = math.nan if statistic is None or np.ndim(statistic) else statistic
        return {"pvalue": _number(result.pvalue), "statistic": scalar}
    if isinstance(result, Fit) and not result.distances:
        raise TypeError('A fit of one density has no L1. Return a number, as in fit.theta["mu"].')
    if hasattr(result, "l1") and hasattr(result, "status"):
        return {"estimate": _number(result.l1), "status": result.status}
    if hasattr(result, "value") and hasattr(result, "interval"):
        result = result.value, result.interval
    if isinstance(result, tuple) and len(result) == 2:
        estimate, given = result
        interval: Any = getattr(given, "l1_interval", given)
        if getattr(interval, "shape", ())[:1] == (2,) or _is_pair(interval):
            return fields_of(estimate) | {
                "lower": _number(interval[0]),
                "upper": _number(interval[1]),
            }
    return {"estimate": _number(result)}


def outcomes(fields: dict[str, Any]) -> list[Outcome]:
    """From fields that have a leading axis of replicates."""
    columns = {name: np.asarray(values, float).ravel() for name, values in fields.items()}
    main = columns.get("estimate", columns.get("pvalue"))
    assert main is not None
    names = {float(code): name for name, code in STATUSES.items()}
    statuses = [names[code] for code in columns.get("status", main[:0]).tolist()] or len(main) * [
        OK
    ]
    missing = np.full(len(main), math.nan)
    numbers = (
        statuses
        if name == "status"
        else np.where(np.isfinite(main), columns.get(name, missing), math.nan).tolist()
        for name in Outcome._fields
    )
    return list(map(Outcome._make, zip(*numbers, strict=True)))


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _number(value: Any) -> Any:
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        return value if hasattr(value, "dtype") else float(value)
    shape = f" of shape {value.shape}" if hasattr(value, "shape") else ""
    raise TypeError(
        "An estimator must return a number, a Fit, a Distance, a test, or a pair (estimate, "
        f"(lower, upper)), not a {type(value).__name__}{shape}."
    )
