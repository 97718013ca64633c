"""What one estimator made of one replicate."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeGuard, cast

import numpy as np
from jax.typing import ArrayLike

from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.core.result import Fit
from jaxbreg.core.status import Status

# An outcome's status is a fit's in lower case, OK for any other result, or an exception's text.
FIT_STATUSES = {status.name.lower(): status for status in Status}
OK, ERROR_PREFIX = "ok", "error: "
MOST_ERROR_CHARACTERS = 300
NUMBERS = "estimate", "lower", "upper", "pvalue", "statistic"

#: Some fields of an `Outcome`, by name, for one replicate or for many.
Fields = dict[str, ArrayLike]


class Outcome(NamedTuple):
    """A number that is missing is NaN. A failure has neither an estimate nor a p-value."""

    estimate: float = math.nan
    status: str = OK
    lower: float = math.nan
    upper: float = math.nan
    pvalue: float = math.nan
    statistic: float = math.nan

    @property
    def failed(self) -> bool:
        return math.isnan(self.estimate) and math.isnan(self.pvalue)


def as_numbers(outcomes: Sequence[Outcome], names: Sequence[str] = NUMBERS) -> np.ndarray:
    """A row for each outcome. It leaves out the status, as an error's text may hold an address."""
    return np.array([[getattr(outcome, name) for name in names] for outcome in outcomes])


def failure_cause(status: str) -> str:
    """Why a replicate with this status failed."""
    if status.startswith(ERROR_PREFIX):
        return status.removeprefix(ERROR_PREFIX)
    if FIT_STATUSES.get(status, Status.CONVERGED) > Status.RIDGE:
        return f"{status.upper()}: {FIT_STATUSES[status].message}"
    return "it gave NaN or inf"


def failure_notices(causes: Mapping[str, str]) -> list[str]:
    return [f"{name} failed on every replicate of a setting: {causes[name]}" for name in causes]


def called(
    estimator: Callable[..., object],
    arguments: Sequence[object],
    adjust: Callable[[Fields], Fields] = dict,
) -> Outcome:
    """The outcome of a plain call, in which an exception is a failure."""
    try:
        return outcomes_from(adjust(fields_of(estimator, *arguments)))[0]
    except Exception as error:
        raise_if_out_of_memory(error)
        text = " ".join(f"{type(error).__name__}: {error}".split())[:MOST_ERROR_CHARACTERS]
        return Outcome(status=ERROR_PREFIX + text.encode(errors="backslashreplace").decode())


def fields_of(estimator: Callable[..., object], *arguments: object) -> Fields:
    """The fields of an `Outcome` in an estimator's result, with any status as its code."""
    return _fields(estimator(*arguments))


def _fields(result: object) -> Fields:
    if hasattr(result, "pvalue"):
        statistic = getattr(result, "statistic", math.nan)
        scalar = math.nan if statistic is None or np.ndim(statistic) else statistic
        return {"pvalue": _number(result.pvalue), "statistic": scalar}
    if isinstance(result, Fit) and not result.distances:
        raise TypeError('A fit of one density has no L1. Return a number, as in fit.theta["mu"].')
    if hasattr(result, "l1") and hasattr(result, "status"):
        ends = dict(zip(("lower", "upper"), getattr(result, "l1_interval", ()), strict=False))
        return {"estimate": _number(result.l1), "status": result.status} | ends
    if hasattr(result, "value") and hasattr(result, "interval"):
        result = result.value, result.interval
    if isinstance(result, tuple) and len(result) == 2:
        estimate, given = result
        if _is_pair(interval := getattr(given, "l1_interval", given)):
            ends = {"lower": _number(interval[0]), "upper": _number(interval[1])}
            return _fields(estimate) | ends
    return {"estimate": _number(result)}


def outcomes_from(fields: Fields) -> list[Outcome]:
    """An outcome for each replicate along the fields' leading axis."""
    given = {name: np.asarray(values, float).ravel() for name, values in fields.items()}
    finite = np.isfinite(given["estimate" if "estimate" in given else "pvalue"])
    columns = {
        name: np.where(finite, given.get(name, math.nan), math.nan).tolist()
        for name in Outcome._fields
    }
    if "status" in given:
        names = {float(code): name for name, code in FIT_STATUSES.items()}
        columns["status"] = [names[code] for code in given["status"].tolist()]
    else:
        columns["status"] = len(finite) * [OK]
    return list(map(Outcome._make, zip(*columns.values(), strict=True)))


def _is_pair(value: object) -> TypeGuard[Sequence[object]]:
    shape = (len(value),) if isinstance(value, tuple | list) else getattr(value, "shape", ())
    return shape[:1] == (2,)


def _number(value: object) -> ArrayLike:
    if hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        return cast(ArrayLike, value) if hasattr(value, "dtype") else float(value)
    shape = f" of shape {value.shape}" if hasattr(value, "shape") else ""
    raise TypeError(
        "An estimator must return a number, a Fit, a Distance, a test, or a pair (estimate, "
        f"(lower, upper)), not a {type(value).__name__}{shape}."
    )
