"""Findings about a column's numbers or dates."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.tables.findings import sentences
from jaxbreg.tables.findings.bins import between
from jaxbreg.tables.findings.conversions import conversion
from jaxbreg.tables.findings.finding import Claim
from jaxbreg.tables.findings.shares import Change, Partition, best, surprise
from jaxbreg.tables.findings.variable import Variable

# The parts of a column's level.
POINTS, RANGE, ROUNDED = 0.1, 0.1, 0.02
CUTS, CENTRES, WINDOWS, TREND, WIDTH = 0.25, 0.2, 0.08, 0.17, 0.08
MOST_POINTS, FEWEST_REPEATS = 3, 4
# A value is a point mass if it has this share of the surprise of the best range of values; or if
# it is `NEW` times as common as in the other table, and either `PEAK` times as common as its
# neighbours or `FAR` of that table's ranges from the middle of it.
AS_SURPRISING, NEW, PEAK, FAR = 0.8, 10, 4, 1.5
LEAD = 4  # in surprise, by which a shift must beat the values that left the range
EACH_TAIL = 6  # in surprise
WIDER, MOST = 1.05, 0.3
STEPS = 0.01, 0.1, 1, 5, 10, 100, 1000
STEPS_OF_TIME = 60, 3600, 86_400


class Shift(NamedTuple):
    """The range of values whose share differs most."""

    change: Change  # with the surprise of the best evidence, which may be a score's
    own_surprise: float
    kind: str  # "moved", "spread" or "shape"
    where: str


def of_numbers(column: Variable, penalty: float, names: Sequence[str]) -> Iterator[Claim]:
    """Each point mass is set aside, and the other values are looked at again."""
    cells = column.cells.only(column.is_number)
    for attempt in range(MOST_POINTS + 1):
        if np.count_nonzero(cells.counts) < 2 or not cells.sizes.all():
            return
        point, shift = _point(cells, penalty), _shift(column, cells, penalty)
        outside, (rounded, step) = (
            _outside(column, cells, penalty),
            _rounded(column, cells, penalty),
        )
        if (evidence := best([point, shift.change, outside, rounded])).margin <= 0:
            return
        unit = conversion(column.values, cells.shares[:, column.is_number], cells.sizes)
        if unit and unit.factor != 1 and not (column.is_date or column.field.origin):
            yield sentences.rescaled(column, cells, unit, evidence, names)
            return
        rival = max(shift.own_surprise, outside.surprise)
        # Any change to some values spoils their roundness, so that alone is seldom the finding.
        is_all = rounded.size > MOST or best([point, shift.change, outside]).margin <= 0
        if rounded.margin > 0 and is_all and rounded.surprise > max(rival, point.surprise) + LEAD:
            yield sentences.rounded(column, cells, rounded, step, names)
            for claim in of_numbers(column.rounded(step), penalty, names) if not attempt else ():
                yield claim.but(text=f"{claim.finding.text} This is with both rounded alike.")
            return
        # A shift makes new values, which are then not point masses.
        is_shift = unit and unit.factor == 1 and best([shift.change, outside]).margin > 0
        offset = unit if is_shift and np.count_nonzero(cells.counts) > 2 else None
        if offset or attempt == MOST_POINTS or not _is_point_mass(column, cells, point, rival):
            break
        yield sentences.point_mass(column, cells, point, names)
        cells = cells.only(~point.cells)
    claims = [sentences.outside(column, outside, names)] if outside.margin > 0 else []
    repeats = claims and shift.kind != "spread" and shift.change.surprise < outside.surprise + LEAD
    if repeats:
        cells = cells.only(~outside.cells)
        shift = _shift(column, cells, penalty)
    if shift.change.margin > 0 and not (repeats and offset):
        claims.append(
            sentences.shifted(column, cells, shift.change, shift.kind, shift.where, names)
        )
    if offset:
        claims[-1] = sentences.with_offset(column, claims[-1], offset, names)
    yield from claims


def _point(cells: Partition, penalty: float) -> Change:
    """The repeated value whose share differs most. Of two, one that a table lacks, or that rose."""
    shares = cells.shares
    repeated = np.flatnonzero((cells.observations() > FEWEST_REPEATS - 0.5) & shares.any(0))
    chosen = np.zeros(shares.shape[1], bool)
    if len(repeated):
        own = shares[:, repeated]
        preference = 2 * (own.min(0) == 0) + (own[1] > own[0])
        chosen[repeated[np.argmax(surprise(own, cells.sizes) + 1e-6 * preference)]] = True
    if np.count_nonzero(cells.counts) == 2:  # then every other test is this one
        return cells.test(chosen, penalty)
    return cells.test(chosen, penalty + math.log(max(len(repeated), 1) / POINTS))


def _is_point_mass(column: Variable, cells: Partition, point: Change, rival: float) -> bool:
    if point.margin <= 0:
        return False
    own, other = point.shares[point.side], point.shares[1 - point.side]
    cell = int(point.cells.argmax())
    others = np.flatnonzero(cells.shares[point.side] * ~point.cells)
    place = int(np.searchsorted(others, cell))
    neighbours = cells.shares[point.side, others[max(place - 3, 0) : place + 3]]
    low, high = column.values[column.limits[1 - point.side]] / 4
    is_far = abs(column.values[cell] / 4 - (low + high) / 2) > FAR * (high - low)
    is_peak = not len(neighbours) or own > PEAK * np.median(neighbours)
    stands_out = own > NEW * other and (is_far or is_peak)
    return stands_out or point.surprise >= AS_SURPRISING * rival


def _outside(column: Variable, cells: Partition, penalty: float) -> Change:
    """The values of y outside the range of x, or those of x outside the range of y."""
    found = []
    for side in (0, 1):
        outside = column.outside(side) & (cells.counts > 0)
        # Runs of one table from the two ends can make up k rows in k + 1 ways.
        ways = 1 + min(cells.counts @ outside, 20) / 2
        found.append(cells.test(outside, penalty + math.log(ways / RANGE)))
    return found[int(AS_SURPRISING * found[1].margin > max(found[0].margin, 0))]


def _rounded(column: Variable, cells: Partition, penalty: float) -> tuple[Change, float]:
    """The multiples of some step."""
    steps, found = STEPS_OF_TIME if column.is_time else STEPS, []
    places, tolerance = np.arange(len(column.values)), 2e-7 if column.field.single else 1e-14
    for step in steps:  # each is a multiple of the one before
        multiples = column.values[places].clip(-1e300, 1e300) / step
        places = places[np.abs(multiples - multiples.round()) <= tolerance * np.abs(multiples)]
        chosen = np.zeros(len(column.places), bool)
        chosen[places] = True
        found.append((cells.test(chosen, penalty + math.log(len(steps) / ROUNDED)), step))
    return max(reversed(found), key=lambda one: one[0].margin)


def _shift(column: Variable, cells: Partition, penalty: float) -> Shift:
    k = len(column.values)
    edges = column.edges(cells.counts[:k])
    if not (count := len(edges)) or not cells.sizes.all():
        return Shift(cells.test(np.zeros(len(column.places), bool), penalty), 0, "moved", "")
    of_cell = np.pad(np.searchsorted(edges, column.values), (0, len(column.places) - k))
    below = np.pad([np.bincount(of_cell, own).cumsum() for own in cells.shares], [(0, 0), (1, 0)])
    ranks = cells.sizes @ below / cells.sizes.sum()
    # Ranges of bins, from the first up to the second.
    inner = np.arange(1, count + 1)
    lower, upper = np.meshgrid(inner[ranks[inner] < 0.4], inner[ranks[inner] > 0.6])
    families = [
        (CUTS, np.c_[inner, np.full(count, count + 1)]),
        (CENTRES, np.c_[lower.ravel(), upper.ravel()]),
        (WINDOWS, np.vstack([np.c_[inner[:-width], inner[width:]] for width in (1, 2, 4)])),
    ]
    tried = []
    for part, ranges in families:
        if len(ranges):
            found = surprise(below[:, ranges[:, 1]] - below[:, ranges[:, 0]], cells.sizes)
            first, stop = ranges[found.argmax()].tolist()
            inside = (first <= of_cell) & (of_cell < stop) & column.is_number
            tried.append((cells.test(inside, penalty + math.log(len(ranges) / part)), first, stop))
    # Scores of the ranks find a small change in all the values sooner than any range does.
    middles = ((ranks[:-1] + ranks[1:]) / 2)[of_cell]
    trend = cells.test(middles, penalty - math.log(TREND))
    width = cells.test(np.square(2 * middles - 1), penalty - math.log(WIDTH))
    strongest = best([trend, width, *(change for change, *_ in tried)])
    change, first, stop = tried[0] if strongest is trend else max(tried, key=lambda t: t[0].margin)

    # It is a change of spread if one table has more in both tails, by the best cut for each.
    signed = np.sign(below[1] - below[0]) * surprise(below, cells.sizes)
    low, high = (np.abs(signed * own).argmax() for own in (ranks < 0.4, ranks > 0.6))
    both_tails = signed[low] * signed[high] < 0 and min(np.abs(signed[[low, high]])) > EACH_TAIL
    if both_tails or (strongest is width and len(tried) == len(families)):
        first, stop = (low, high) if both_tails else tried[1][1:]
        change = cells.test((first <= of_cell) & (of_cell < stop) & column.is_number, np.inf)
        widths = np.ptp([column.quantiles(cells, level) for level in (0.1, 0.9)], 0)
        agrees = WIDER * widths[change.side] < widths[1 - change.side]
        kind = "spread" if agrees or ranks[stop] - ranks[first] > 0.6 else "shape"
    elif stop > count or tried[0][0].surprise > AS_SURPRISING * change.surprise:
        (change, first, stop), kind = tried[0], "moved"
        # Of a cut, name the side that y has more of, unless that is most rows.
        if ranks[first] < (0.7, 0.3)[change.side]:
            first, stop = 0, first
            change = cells.test(~change.cells & column.is_number, change.penalty)
    else:
        kind = "spread" if ranks[stop] - ranks[first] > 0.6 else "shape"
    change = change._replace(surprise=strongest.surprise, penalty=strongest.penalty)
    where = between(list(map(column.value, edges)), first, stop)[1]
    return Shift(change, max(one.surprise for one, *_ in tried), kind, where)
