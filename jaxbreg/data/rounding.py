"""Values that differ only by floating-point rounding, which must count as one value.

Otherwise 0.3 and 0.1 * 3 are two point masses, and so are 4.99 in float32 and in float64.
A gap or a cast that overflows here is infinite, which rightly keeps the values apart.
"""

from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from jaxbreg.core.thinning import some_of

FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
PROBED_VALUES, MOST_TIES = 64, 10_000
FLOAT32_ERROR, FLOAT64_ERROR = 4e-7, 1e-12  # A little arithmetic leaves these relative errors.
MOST_OFFSET = 250  # An offset of more spreads than this must not make continuous values equal.
RESIDUE = FLOAT64_ERROR  # Subtracting two equal numbers is taken to leave no more than this.
LARGEST_RESIDUE = 1e-8  # A residue is also less than this share of any real value in its column.
SEPARATION = 1000  # The gaps between real values are this many times those that rounding leaves.


def precision(values: np.ndarray, dtype: np.dtype) -> np.dtype:
    """The narrowest float type that a column has been through: its own, or one that it shows.

    A column shows a type if that type holds each value to its last digit, and some value has too
    many digits for that to be chance. Whole numbers and cents therefore show nothing.
    """
    distinct = np.unique(values)
    probed = distinct[some_of(len(distinct), PROBED_VALUES)].tolist()
    for narrow in FLOAT16, FLOAT32:
        fits = narrow.itemsize < dtype.itemsize and all(_is_of(narrow, value) for value in probed)
        if fits and any(map(_is_long, probed)):
            return narrow
    return dtype


@np.errstate(over="ignore")
def shared_precision(columns: Sequence[np.ndarray], dtypes: Sequence[np.dtype]) -> np.dtype:
    """The precision at which to compare one column of each sample."""
    dtype = narrowest([*map(precision, columns, dtypes)])
    return FLOAT32 if dtype == FLOAT64 and _has_float32_pairs(np.concatenate(columns)) else dtype


@np.errstate(over="ignore")
def reconciled(columns: Sequence[np.ndarray], dtype: np.dtype) -> Sequence[np.ndarray]:
    """One column of each sample, at the precision `dtype`, with near-equal values made equal.

    If that joins no two values, the columns come back as they are.
    """
    distinct = np.unique(np.concatenate(columns))
    rounded = _rounded(distinct, dtype)
    tolerance = _tolerance(rounded, rounded, dtype)
    apart = np.diff(rounded) > tolerance[1:]
    if apart.all():
        return columns
    starts = np.append(True, apart)
    group = starts.cumsum() - 1
    low, high = rounded[starts][group], rounded[np.append(apart, True)][group]
    # A long chain of close values is finely resolved data, not one value.
    joined = np.where(high - low <= tolerance, np.clip(0, low, high), rounded)
    # Searching only the values that change is far faster in a long column, where few do.
    changed = joined != distinct
    old, new = np.append(distinct[changed], np.inf), np.append(joined[changed], np.inf)
    places = (np.searchsorted(old, column) for column in columns)
    return [np.where(old[at] == v, new[at], v) for at, v in zip(places, columns, strict=True)]


def reconciled_times(columns: Sequence[np.ndarray], origin: int) -> Sequence[np.ndarray]:
    """As `reconciled`, for two samples' seconds from an origin, if they have been through floats.

    Times are whole ticks of a clock, so a nanosecond can be a real delay. Near-equal times are
    joined only if they differ in both directions, and by far less than the gaps between times.
    """
    dtype = shared_precision([column + origin for column in columns], len(columns) * [FLOAT64])
    # A short duration errs by a whole tick, which is more than its float does.
    joined = reconciled([column.round(6) + origin for column in columns], dtype)
    values, places = np.unique(np.concatenate(joined), return_inverse=True)
    exact = np.full((2, len(values)), np.nan)
    for side, rows, column in zip(
        exact, np.split(places, [len(columns[0])]), columns, strict=False
    ):
        side[rows] = column
    errors = np.nan_to_num(exact[1] - exact[0])
    if errors.min() < 0 < errors.max() and SEPARATION * np.abs(errors).max() < np.median(
        np.diff(values)
    ):
        return [column - origin for column in joined]
    return columns


@np.errstate(over="ignore")
def tied_values(column: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The commonest repeated values, ascending, in `dtype` if NumPy can save them in it."""
    distinct, counts = np.unique(column, return_counts=True)
    ties = np.sort(distinct[np.argsort(-counts)[: min(np.count_nonzero(counts > 2), MOST_TIES)]])
    narrow = ties.astype(dtype if dtype in (FLOAT16, FLOAT32) else FLOAT64)
    return narrow if (narrow == ties).all() else ties


@np.errstate(over="ignore")
def snapped(values: np.ndarray, dtype: np.dtype, ties: np.ndarray) -> np.ndarray:
    """Values of the precision `dtype`, with each that rounds like one of `ties` replaced by it."""
    dtype = narrowest([dtype, precision(ties, ties.dtype)])
    ties = ties.astype(float)
    nearest = ties[np.searchsorted(ties[1:] / 2 + ties[:-1] / 2, values)]
    gaps = np.abs(_rounded(values, dtype) - _rounded(nearest, dtype))
    # The tolerance is always float32's, since a few new values cannot show their own precision.
    tolerance = _tolerance(nearest, ties, narrowest([dtype, FLOAT32]))
    return np.where(gaps <= tolerance, nearest, values)


def narrowest(dtypes: Sequence[np.dtype]) -> np.dtype:
    return min(dtypes, key=lambda dtype: dtype.itemsize)


def _is_of(dtype: np.dtype, value: float) -> bool:
    last_digit = 10.0 ** int(_decimal(value).as_tuple().exponent)
    return abs(value) <= float(np.finfo(dtype).max) and (
        abs(float(dtype.type(value)) - value) <= 0.51 * last_digit
    )


def _has_float32_pairs(values: np.ndarray) -> bool:
    """Whether well-separated values come in pairs that agree to float32's precision.

    That is the only trace of float32 left after arithmetic in float64, such as a change of units.
    """
    # A long column of well-separated values must have many ties, and a part of it shows that.
    if len(values) > 10 * MOST_TIES:
        part = values[some_of(len(values), MOST_TIES)]
        if len(np.unique(part)) > 0.99 * MOST_TIES:
            return False
    distinct = np.unique(values)
    if len(distinct) < 3:
        return False
    gaps = np.diff(distinct)
    equal, close = (gaps <= _tolerance(distinct, distinct, d)[1:] for d in (FLOAT64, FLOAT32))
    paired = close & ~equal
    if close.all() or paired.mean() < 0.1:
        return False
    wide = np.maximum(SEPARATION * gaps[paired].max(), FLOAT32_ERROR * np.abs(distinct[1:]))
    members = np.r_[distinct[:-1][paired][:PROBED_VALUES], distinct[1:][paired][:PROBED_VALUES]]
    return bool((close | (gaps > wide)).all()) and any(_is_long(value, 11) for value in members)


def _is_long(value: float, least: int = 7) -> bool:
    """Whether it has `least` significant digits, 3 decimal places and 10 significant bits."""
    _, digits, exponent = _decimal(value).as_tuple()
    return bool(len(digits) >= least and int(exponent) <= -3 and np.frexp(value)[0] * 2**9 % 1)


def _decimal(value: float) -> Decimal:
    return Decimal(f"{value:.12g}")  # Spreadsheets and fast parsers spoil the last few digits.


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    rounded = values.astype(dtype).astype(float)
    return np.where(np.isfinite(rounded), rounded, values)


def _tolerance(values: np.ndarray, distinct: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """How far arithmetic may have moved each value of a column with these `distinct`, ascending.

    It is a few units in the last place, or more if that is still nothing beside the column's
    spread. It is below 1, so that whole numbers stay apart.
    """
    quartile, size = len(distinct) // 4, np.abs(values)
    spread = distinct[-1 - quartile] / 2 - distinct[quartile] / 2
    relative = FLOAT32_ERROR if dtype == FLOAT32 else FLOAT64_ERROR
    accumulated = relative * np.minimum(size, MOST_OFFSET * spread)
    # Zero has no last place. Tiny values are residues if all others are many times larger.
    magnitudes = np.abs(distinct)
    tiny = magnitudes < RESIDUE
    largest = LARGEST_RESIDUE * magnitudes[~tiny].min(initial=np.inf)
    if magnitudes[tiny].max(initial=0) < largest < np.inf:
        accumulated[size < RESIDUE] = 2 * min(RESIDUE, largest)
    return np.minimum(np.maximum(4 * np.spacing(size), accumulated), 0.5)
