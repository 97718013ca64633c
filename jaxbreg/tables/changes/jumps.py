"""Lasting jumps far larger than any other step. Ranks cannot see how large a jump is."""

import numpy as np

LASTING = 5  # rows on each side, at least
USUAL = 0.9  # the quantile of a column's steps that is its unit
LEAST = 3  # units
MOST_JUMPS, TAIL = 20, 20
# Hill's estimate of the tail starts as if so many steps had shown a normal one.
NORMAL_TAIL, PRIOR_STEPS = 0.15, 6


def jumps(columns: np.ndarray, shortest: int, level: float) -> list[int]:
    """Their rows, ascending, in columns (d, n). `level` is about the chance of a false one."""
    lasting, found = max(shortest, LASTING), []
    if columns.shape[1] >= 2 * lasting:
        for column in columns / 2:
            found += _of_column(column, lasting, np.log(len(columns) / level))
    rows: list[int] = []
    for _, row in sorted(found, reverse=True):
        if all(abs(row - other) >= shortest for other in rows):
            rows.append(row)
    return sorted(rows)


def _of_column(values: np.ndarray, lasting: int, threshold: float) -> list[tuple[float, int]]:
    steps = np.abs(np.diff(values))
    unit = np.quantile(steps[steps > 0], USUAL, method="lower") if steps.any() else np.inf
    rows = lasting + np.flatnonzero(steps[lasting - 1 : len(values) - lasting] > unit)
    before, after = (values[rows + np.arange(lasting)[:, None] - back] for back in (lasting, 0))
    gaps = np.maximum(after.min(0) - before.max(0), before.min(0) - after.max(0))
    # Where the series is livelier than usual, the steps beside a jump set its unit.
    units = np.maximum(2 * np.abs(np.diff([before, after], axis=1)).mean(1).max(0), unit)
    rows, logs = rows[gaps > units], np.log(gaps[gaps > units]) - np.log(units[gaps > units])
    order = np.argsort(-logs, kind="stable")[: MOST_JUMPS + TAIL]
    rows, logs = rows[order], logs[order]
    # In a Pareto tail these are independent and exponential, with the tail index for their mean.
    spacings = np.arange(1, len(logs) + 1) * -np.diff(logs, append=0)
    spacings = spacings[: MOST_JUMPS + TAIL - 1]
    for count in range(min(len(spacings), MOST_JUMPS), 0, -1):
        tail = spacings[count : count + TAIL]
        ratio = spacings[count - 1] / (tail.sum() + NORMAL_TAIL * PRIOR_STEPS)
        surprise = (len(tail) + PRIOR_STEPS) * np.log1p(ratio)
        if surprise > threshold + np.log(count * (count + 1)) and logs[count - 1] > np.log(LEAST):
            return list(zip(logs[:count].tolist(), rows[:count].tolist(), strict=True))
    return []
