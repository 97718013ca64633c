"""Where a column is measured from, so that float64 keeps long integers and nanoseconds apart."""

from collections.abc import Sequence

import numpy as np

from jaxbreg.data.frames.table import DAY, LONG, Column

BILLION = 10**9  # An origin is a multiple of this or of a day, so that round values stay round.
MERGED_TIMES = 0.05  # This share of the distinct times may merge with a neighbour.


def origin_of(name: str, columns: Sequence[Column]) -> int:
    """The origin of a column of each sample, in its units or in seconds. Usually it is 0."""
    columns = [column for column in columns if len(column.present)]
    if all(column.exact is None for column in columns):
        return 0
    values = np.concatenate([column.present for column in columns])
    if len(np.unique(values)) == len(values):
        return 0
    is_time = any(column.is_time for column in columns)
    exact = [c for c in columns if c.is_time == is_time and not _has_lost_digits(c)]
    ticks = {tick for column in exact for tick in column.ticks()}
    step = DAY if is_time else BILLION
    median = np.quantile(np.fromiter(ticks, float), 0.5, method="lower")
    middle = int(np.nan_to_num(median)) // (exact[0].unit * step) * step
    if len(exact) < len(columns):  # Floats equal exact values only if those are rounded alike.
        origins = [0]
    elif not is_time and np.ptp(values) < LONG:  # A new point's last digits then count too.
        origins = [middle]
    else:
        origins = [0, middle]
    # Over months, float64 resolves only several nanoseconds. A few times that close are no loss.
    needed = len(ticks) * (1 - MERGED_TIMES) if is_time else len(ticks)
    for origin in origins:
        measured = np.concatenate([column.minus(origin) for column in exact])
        kept = len(np.unique(measured[~np.isnan(measured)]))
        if kept == len(ticks) or (origin == origins[-1] and kept >= needed):
            return origin
    raise ValueError(
        f"Some values of {name!r} differ only in their last digits, which float64 cannot keep "
        "apart beside its other values. If they are codes, make the column a categorical (in a "
        "file, use --categories). Otherwise round them, or leave it out."
    )


def _has_lost_digits(column: Column) -> bool:
    return column.single or (column.exact is None and np.abs(column.present).max() >= LONG)
