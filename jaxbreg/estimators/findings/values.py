"""Findings about a column's numbers or dates."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbreg.estimators.findings.bins import between
from jaxbreg.estimators.findings.categories import remaining
from jaxbreg.estimators.findings.finding import Claim, against, label, percent
from jaxbreg.estimators.findings.conversions import APART, Conversion, conversion
from jaxbreg.estimators.findings.shares import Cells, Change, best, surprise
from jaxbreg.estimators.findings.variable import Variable

# The parts of a column's level.
POINTS, RANGE, CUTS, CENTRES, WINDOWS, TREND, WIDTH = 0.1, 0.1, 0.25, 0.2, 0.1, 0.17, 0.08
MOST_POINTS, FEWEST_REPEATS, FEW_VALUES = 3, 4, 10
# A value is a point mass if it has this share of the surprise of the best range of values; or if
# it is so many times as common as in the other table, and as its neighbours are.
AS_SURPRISING, NEW, PEAK = 0.8, 10, 4
LEAD = 4  # in surprise, by which a shift must beat the values that left the range


class Shift(NamedTuple):
    """The range of values whose share differs most, or the values outside it."""

    change: Change
    own_surprise: float  # `change` has that of the best evidence, which may be a score's
    kind: str
    where: str


def of_numbers(column: Variable, penalty: float, names: Sequence[str]) -> Iterator[Claim]:
    """Each point mass is set aside, and the other values are looked at again."""
    cells = column.cells.only(column.is_number)
    for attempt in range(MOST_POINTS + 1):
        if np.count_nonzero(cells.counts) < 2 or not cells.sizes.all():
            return
        point, shift = _point(cells, penalty), _shift(column, cells, penalty)
        beyond = _beyond(cells, penalty)
        if (strongest := best([point, shift.change, *beyond])).margin <= 0:
            return
        unit = conversion(column.values, cells.shares[:, column.is_number], cells.sizes)
        if unit and unit.factor != 1 and not column.is_date:
            yield _rescaled(column, cells, unit, strongest, names)
            return
        # A shift makes new values and leaves the range, which are then not findings of their own.
        if unit and unit.factor == 1 and np.count_nonzero(cells.counts) > 2:
            shift = shift._replace(change=_as_sure(shift.change, strongest), kind="moved")
            yield _with_offset(column, _shifted(column, cells, shift, names), unit, names)
            return
        rival = max(shift.own_surprise, *(change.surprise for change in beyond))
        if attempt == MOST_POINTS or not _is_point_mass(cells, point, rival):
            break
        yield _point_mass(column, cells, point, names)
        cells = cells.only(~point.cells)
    if beyond := [change for change in beyond if change.margin > 0]:
        outside = max(beyond, key=lambda change: round(change.size, 9))
        yield _range(column, cells, outside, names)
        if shift.change.surprise < outside.surprise + LEAD:  # it only says the same again
            cells = cells.only(~outside.cells)
            shift = _shift(column, cells, penalty)
    if shift.change.margin > 0:
        yield _shifted(column, cells, shift, names)


def _point(cells: Cells, penalty: float) -> Change:
    """The repeated value whose share differs most, or of two that tie, the one that rose."""
    shares, repeated = cells.shares, np.flatnonzero(cells.counts > FEWEST_REPEATS - 0.5)
    chosen = np.zeros(shares.shape[1], bool)
    if len(repeated):
        own = shares[:, repeated]
        chosen[repeated[np.argmax(surprise(own, cells.sizes) + 1e-6 * (own[1] > own[0]))]] = True
    if np.count_nonzero(cells.counts) == 2:  # then every other test is this one
        return cells.test(chosen, penalty)
    return cells.test(chosen, penalty + math.log(max(len(repeated), 1) / POINTS))


def _is_point_mass(cells: Cells, point: Change, rival: float) -> bool:
    if point.margin <= 0:
        return False
    own, other = point.shares[point.side], point.shares[1 - point.side]
    present = cells.shares[point.side] > 0
    place = np.count_nonzero(present[: point.cells.argmax()])
    neighbours = np.pad(cells.shares[point.side, present], 1)[[place, place + 2]]
    stands_out = own > NEW * other and own > PEAK * neighbours.max()
    return stands_out or point.surprise >= AS_SURPRISING * rival


def _beyond(cells: Cells, penalty: float) -> list[Change]:
    """The values of y outside the range of x, and those of x outside the range of y."""
    found, places = [], np.arange(cells.mass.shape[1])
    for mass in cells.mass:
        low, high = np.flatnonzero(mass)[[0, -1]]
        outside = ((places < low) | (places > high)) & (cells.counts > 0)
        # Runs of one table from both ends can make up k rows in k + 1 ways.
        ways = 1 + min(cells.counts @ outside, 20) / 2
        found.append(cells.test(outside, penalty + math.log(ways / RANGE)))
    return found


def _shift(column: Variable, cells: Cells, penalty: float) -> Shift:
    k = len(column.values)
    edges = column.edges(cells.counts[:k])
    if not (count := len(edges)) or not cells.sizes.all():
        return Shift(cells.test(np.zeros(len(column.places), bool), penalty), 0, "moved", "")
    of_cell = np.pad(np.searchsorted(edges, column.values), (0, len(column.places) - k))
    below = np.pad([np.bincount(of_cell, own).cumsum() for own in cells.shares], [(0, 0), (1, 0)])
    ranks = cells.sizes @ below / cells.sizes.sum()
    # Ranges of bins, from the first up to the second.
    inner, ends = np.arange(1, count + 1), np.full(count, count + 1)
    lower, upper = np.meshgrid(inner[ranks[inner] < 0.4], inner[ranks[inner] > 0.6])
    families = [
        (CUTS, np.c_[inner, ends]),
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
    change, first, stop = max(tried, key=lambda one: one[0].margin)
    if strongest is trend:
        change, first, stop = tried[0]

    # It is a change of spread if the rows that a range lost or gained went to both sides of it.
    gains = below[1] - below[0]
    sides = np.array([gains[first], -gains[stop]]) * (1 - 2 * change.side)
    is_centre = ranks[first] < 0.4 and ranks[stop] > 0.6 and sides.min() > sides.max() / 5
    kind = "spread" if is_centre else "moved" if stop > count else "shape"
    # Of a cut, name the side that y has more of, unless that is most rows.
    if stop > count and ranks[first] < (0.7, 0.3)[change.side]:
        first, stop = 0, first
        change = cells.test(~change.cells & column.is_number, change.penalty)
    own = max(one.surprise for one, *_ in tried)
    return Shift(
        _as_sure(change, strongest),
        own,
        kind,
        between(list(map(column.exact, edges)), first, stop)[1],
    )


def _as_sure(change: Change, evidence: Change) -> Change:
    return change._replace(surprise=evidence.surprise, penalty=evidence.penalty)


def _quantiles(column: Variable, cells: Cells, level: float) -> list[float]:
    return [column.values[np.searchsorted(own.cumsum(), level - 1e-9)] for own in cells.shares]


def _medians(column: Variable, cells: Cells, names: Sequence[str]) -> tuple[str, list]:
    of_x, of_y = medians = _quantiles(column, cells, 0.5)
    text = (
        f"Its median is {column.shown(of_y)} in {names[1]} and {column.shown(of_x)} in {names[0]}."
    )
    return text, list(map(column.exact, medians))


def _shifted(column: Variable, cells: Cells, shift: Shift, names: Sequence[str]) -> Claim:
    change, _, kind, where = shift
    text, medians = _medians(column, cells, names)
    deciles = np.transpose([_quantiles(column, cells, level) for level in (0.1, 0.9)])
    if kind == "spread":
        verb = f"is {('more', 'less')[change.side]} spread out in {names[1]}"
        of_x, of_y = (" to ".join(map(column.shown, own)) for own in deciles.tolist())
        text = f"Its middle 80% runs from {of_y} in {names[1]}, and from {of_x} in {names[0]}."
    elif kind == "shape":
        kind, verb = "moved", "changed shape"
    else:
        below = cells.shares.cumsum(1)
        rose = bool(cells.counts @ (below[0] - below[1]) > 0)
        verb = f"moved {(('down', 'up'), ('earlier', 'later'))[column.is_date][rose]}"
    text = f"{column.name} {verb}: it is {where} in {against(change.shares, names)}. {text}"
    return Claim.of(
        kind,
        [column.name],
        text + remaining(column, cells),
        change,
        cells.of_row,
        medians=medians,
        deciles=[list(map(column.exact, own)) for own in deciles.tolist()],
    )


def _point_mass(column: Variable, cells: Cells, point: Change, names: Sequence[str]) -> Claim:
    value = column.exact(column.values[point.cells.argmax()])
    whole = column.cells.test(point.cells, np.inf)
    if whole.side == point.side and whole.size > point.size / 2:
        point, note = point._replace(shares=whole.shares, size=whole.size), ""
    else:
        note = remaining(column, cells)
    is_new = point.shares[point.side] > PEAK * point.shares[1 - point.side]
    if len(column.values) > (2 if is_new else FEW_VALUES):
        verb = (("shrank", "grew"), ("vanished", "appeared"))[is_new][point.side]
        kind, head = "point mass", f"A point mass {verb} in {column.name}: it is exactly"
    else:
        kind, head = "share", f"{column.name} is"
    text = f"{head} {label(value)} in {against(point.shares, names)}.{note}"
    return Claim.of(kind, [column.name], text, point, column.cells.of_row, value=value)


def _range(column: Variable, cells: Cells, change: Change, names: Sequence[str]) -> Claim:
    whole, side = column.cells.test(change.cells, np.inf), change.side
    ranges = [column.values[np.flatnonzero(own)[[0, -1]]].tolist() for own in cells.mass]
    spans = [" to ".join(map(column.shown, own)) for own in ranges]
    text = (
        f"{column.name} is outside the range of {names[1 - side]}, {spans[1 - side]}, in "
        f"{percent(whole.shares[side])} of {names[side]}, where it runs from {spans[side]}."
    )
    change = change._replace(shares=whole.shares, size=whole.size)
    exact = [list(map(column.exact, own)) for own in ranges]
    return Claim.of("range", [column.name], text, change, cells.of_row, ranges=exact)


def _rescaled(
    column: Variable, cells: Cells, unit: Conversion, evidence: Change, names: Sequence[str]
) -> Claim:
    side, factor, offset, share, distance, _ = unit
    ratio = max(factor, 1 / factor)
    times = "times " if factor > 1 else "divided by "
    times += f"{ratio:,.0f}" if 999 < ratio < 1e15 else f"{ratio:.4g}"
    times += f", {'plus' if offset > 0 else 'minus'} {abs(offset):.4g}" if offset else ""
    subject = "its values" if share == 1 else f"about {percent(share)} of its values"
    text, medians = _medians(column, cells, names)
    text = (
        f"{column.name} looks rescaled, as by a change of units: {subject} in {names[side]} are "
        f"like those in {names[1 - side]} {times}." + f" {text}" * (share == 1)
    )
    size = max(share * distance * float(cells.mass.sum(1).min()), evidence.size)
    change = evidence._replace(shares=(share * (1 - side), share * side), size=size)
    details = {"factor": factor, "offset": offset, "medians": medians}
    return Claim.of("rescaled", [column.name], text, change, cells.of_row, **details)


def _with_offset(column: Variable, claim: Claim, unit: Conversion, names: Sequence[str]) -> Claim:
    """A small part moved far and a larger part moved less look alike, unless it is moved apart."""
    if unit.share < 1 and unit.distance < APART:
        return claim
    amount, suffix = abs(unit.offset), ""
    if column.is_date:
        seconds, suffix = (86_400, " days") if amount > 2 * 86_400 else (3600, " hours")
        amount /= seconds
    how = f"{'plus' if unit.offset > 0 else 'minus'} about {label(float(f'{amount:.3g}'))}{suffix}"
    found, subject = (
        claim.finding,
        "Its" if unit.share == 1 else f"About {percent(unit.share)} of its",
    )
    text = f"{subject} values in {names[unit.side]} are like those in {names[1 - unit.side]} {how}."
    return claim.but(text=f"{found.text} {text}", details={**found.details, "offset": unit.offset})
