"""Where a series changes."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.data.inputs import whole_number
from jaxbreg.tables.changes.features import Stretch
from jaxbreg.tables.changes.jumps import jumps
from jaxbreg.tables.changes.search import search
from jaxbreg.tables.changes.series import Series

MARGIN = 1.8  # nats, for the several models. It was set by simulation, to keep under the level.
JUMPS = 0.1  # their part of the level


def change_points(
    series: Any, *, level: float = 0.05, min_size: int = 5, columns: Sequence[str] | None = None
) -> np.ndarray:
    """The rows at which the distribution of a series changes, however many there are.

    It sees changes in level, spread, shape, categories and the dependence between columns. Each
    is placed and tested by the held-out log density ratio of the segments on its two sides. Serial
    correlation is allowed for, so a series that only wanders has no changes.

    Args:
        series: shape (n,) or (n, d), or a table, in order of time.
        level: about the most that a series with no change risks getting one. Lower finds fewer.
        min_size: the fewest rows in a segment.
        columns: those of a table to use. By default, all but identifiers and those that count
            time: dates, columns named like `year` or `month`, and counters.

    Returns:
        Integers, shape (k,): the first row of each new segment, ascending and counting from 0.

    >>> jb.change_points(np.r_[x[:200], 5 + x[200:400], x[400:500]]).tolist()
    [200, 400]
    """
    if not (isinstance(level, numbers.Real) and 0 < float(level) <= 0.5):
        raise ValueError(f"level must be a probability above 0 and at most 0.5, not {level!r}.")
    shortest = whole_number(min_size, "min_size", 2)
    if not len(varying := Series.of(series, columns).varying()):
        return np.empty(0, int)
    whole, found = Stretch.of(varying), jumps(varying, shortest, JUMPS * level)
    with one_blas_thread():
        for start, end in itertools.pairwise([0, *found, whole.rows]):
            threshold = MARGIN + math.log(whole.rows / (end - start) / level)
            found += [start + row for row in search(whole.between(start, end), shortest, threshold)]
    return np.array(sorted(found), int)
