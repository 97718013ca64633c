"""Findings about a column's numbers or dates: first the tests, and then their sentences."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxbreg.tables.findings.conversions import APART, Conversion, conversion
from jaxbreg.tables.findings.finding import Detection, percent, plain
from jaxbreg.tables.findings.shares import Change, Partition, g_test, strongest
from jaxbreg.tables.findings.variable import Variable, between

# These parts of the level add up to 1. The second line's are for the tests of `_shift`.
POINT_PART, OUTSIDE_PART, ROUNDED_PART = 0.1, 0.1, 0.02
CUT_PART, CENTRE_PART, WINDOW_PART, LOCATION_PART, SCALE_PART = 0.25, 0.2, 0.08, 0.17, 0.08
MOST_POINTS = 3  # Each point mass costs another round of tests.
FEWEST_REPEATS = 4  # A rarer value cannot be significant, and would only dilute the level.
# One fault makes several tests significant. A simpler description is chosen if it has this share
# of its rival's significance, and a less likely one only if it leads by this much.
NEARLY, CLEAR_LEAD = 0.8, 4
# A value that is 10 times as common as in the other table stands out if it is 4 times as common as
# its neighbours, or 1.5 of that table's ranges from the middle of it.
OVER_OTHER_TABLE, OVER_NEIGHBOURS, RANGES_AWAY = 10, 4, 1.5
LOW_RANK, HIGH_RANK = 0.4, 0.6  # A central range starts below the first and ends above the second.
TAIL_SIGNIFICANCE = 6  # A change of spread needs this in each tail, since one tail is a shift.
WIDER = 1.05  # The deciles in the text must be so much wider apart to bear out "more spread out".
DECILES = 0.1, 0.9
MUCH_ROUNDING = 0.3  # A fault in a tenth of the rows cannot change the roundness of so many.
ROUND_STEPS = 0.01, 0.1, 1, 5, 10, 100, 1000  # Each is a multiple of the one before.
UNITS_OF_TIME = {86_400: "day", 3600: "hour", 60: "minute", 1: "second"}
FEW_VALUES = 10  # A column with no more values than this is described like categories.
APPEARED = 4  # A point mass that is so many times as common has "appeared", and not just "grown".


class Shift(NamedTuple):
    """The range of values whose share differs most."""

    change: Change  # It has the best test of all, which may be that of a rank score.
    range_significance: float  # This is from the best test of a range.
    kind: str  # This is "moved", "spread" or "shape".
    where: str


def of_numbers(column: Variable, level: float) -> Iterator[Detection]:
    """Each point mass is set aside and the other values are tested again, so that it hides none."""
    cells = column.cells.only(column.is_number)
    for set_aside in range(MOST_POINTS + 1):
        if np.count_nonzero(cells.counts) < 2 or not cells.sizes.all():
            return
        point, shift = _point(cells, level), _shift(column, cells, level)
        outside = _outside(column, cells, level)
        rounding, step = _rounding(column, cells, level)
        evidence = strongest([point, shift.change, outside, rounding])
        if evidence.margin <= 0:
            return
        linear = conversion(column.values, cells.shares[:, column.is_number], cells.sizes)
        has_zero = not (column.is_date or column.field.origin)
        if linear and linear.factor != 1 and has_zero:
            yield _say_rescaled(column, cells, linear, evidence)
            return

        has_moved = strongest([shift.change, outside]).margin > 0
        rival = max(shift.range_significance, outside.significance)
        # Any change to some values spoils their roundness, so that is seldom the fault itself.
        is_alone = not has_moved and point.margin <= 0
        leads = rounding.significance > max(rival, point.significance) + CLEAR_LEAD
        if rounding.margin > 0 and leads and (is_alone or rounding.size > MUCH_ROUNDING):
            yield _say_rounded(column, cells, rounding, step)
            if not set_aside:
                for detection in of_numbers(column.rounded(step), level):
                    yield detection.extended("This is with both rounded alike.")
            return

        # A shift makes new values, which are then not point masses.
        may_be_shifted = has_moved and np.count_nonzero(cells.counts) > 2
        offset = linear if may_be_shifted and linear and linear.factor == 1 else None
        if offset or set_aside == MOST_POINTS or not _is_point_mass(column, cells, point, rival):
            yield from _moves(column, cells, level, shift, outside, offset)
            return
        yield _say_point_mass(column, cells, point)
        cells = cells.only(~point.cells)


def _moves(
    column: Variable,
    cells: Partition,
    level: float,
    shift: Shift,
    outside: Change,
    offset: Conversion | None,
) -> list[Detection]:
    """The values that left the range, and any shift that those do not explain."""
    detections, is_explained = [], False
    if outside.margin > 0:
        detections.append(_say_outside(column, outside))
        is_weaker = shift.change.significance < outside.significance + CLEAR_LEAD
        is_explained = is_weaker and shift.kind != "spread"
    if is_explained:
        cells = cells.only(~outside.cells)
        shift = _shift(column, cells, level)
    if shift.change.margin > 0 and not (is_explained and offset):
        detections.append(_say_shifted(column, cells, shift))
    # A small part moved far looks like a larger part moved less, unless it has moved apart.
    if offset and (offset.share == 1 or offset.distance >= APART):
        sentence = _say_offset(column, offset)
        detections[-1] = detections[-1].extended(sentence, offset=offset.offset)
    return detections


def _point(cells: Partition, level: float) -> Change:
    """Tests the repeated value whose share differs most."""
    repeated = np.flatnonzero((cells.observations() > FEWEST_REPEATS - 0.5) & cells.shares.any(0))
    chosen = np.zeros(len(cells.counts), bool)
    if len(repeated):
        shares = cells.shares[:, repeated]
        # A tie goes to a value that one table lacks, and then to one that rose.
        preference = 2 * (shares.min(0) == 0) + (shares[1] > shares[0])
        chosen[repeated[np.argmax(g_test(shares, cells.sizes) + 1e-6 * preference)]] = True
    if np.count_nonzero(cells.counts) == 2:  # With two values, every other test is this one.
        return cells.test(chosen, level)
    return cells.test(chosen, POINT_PART * level / max(len(repeated), 1))


def _is_point_mass(column: Variable, cells: Partition, point: Change, rival: float) -> bool:
    """Whether one value is the fault, and not just a part of a range with `rival` significance."""
    if point.margin <= 0:
        return False
    share, cell = point.shares[point.side], int(point.cells.argmax())
    others = np.flatnonzero(cells.shares[point.side] * ~point.cells)
    place = int(np.searchsorted(others, cell))
    neighbours = cells.shares[point.side, others[max(place - 3, 0) : place + 3]]
    low, high = column.values[column.limits[1 - point.side]] / 4  # Quarters cannot overflow.
    is_far = abs(column.values[cell] / 4 - (low + high) / 2) > RANGES_AWAY * (high - low)
    is_peak = not len(neighbours) or share > OVER_NEIGHBOURS * np.median(neighbours)
    stands_out = share > OVER_OTHER_TABLE * point.shares[1 - point.side] and (is_far or is_peak)
    return stands_out or point.significance >= NEARLY * rival


def _outside(column: Variable, cells: Partition, level: float) -> Change:
    """Tests the values of y outside the range of x or, if clearly stronger, the reverse."""
    changes = []
    for side in (0, 1):
        outside = column.outside(side) & (cells.counts > 0)
        # The range is chosen from the data, and k rows can be divided between its two ends in
        # k + 1 ways. The level is shared among those, up to a count that leaves no doubt.
        ways = 1 + min(cells.counts @ outside, 20) / 2
        changes.append(cells.test(outside, OUTSIDE_PART * level / ways))
    of_y, of_x = changes
    return of_x if NEARLY * of_x.margin > max(of_y.margin, 0) else of_y


def _rounding(column: Variable, cells: Partition, level: float) -> tuple[Change, float]:
    """Tests the multiples of each step. It returns the best test, and its largest step."""
    steps = sorted(UNITS_OF_TIME)[1:] if column.field.is_time else ROUND_STEPS
    tolerance = 2e-7 if column.field.single else 1e-14
    places, tests = np.arange(len(column.values)), []
    for step in steps:
        multiples = column.values[places].clip(-1e300, 1e300) / step
        places = places[np.abs(multiples - multiples.round()) <= tolerance * np.abs(multiples)]
        chosen = np.zeros(len(column.places), bool)
        chosen[places] = True
        tests.append((cells.test(chosen, ROUNDED_PART * level / len(steps)), step))
    return max(reversed(tests), key=lambda test: test[0].margin)


def _shift(column: Variable, cells: Partition, level: float) -> Shift:
    """Tests ranges of bins and scores of the ranks, and picks the range that describes them."""
    k = len(column.values)
    edges = column.edges(cells.counts[:k])
    if not len(edges) or not cells.sizes.all():
        return Shift(cells.test(np.zeros(len(column.places), bool), level), 0, "moved", "")
    bins = np.pad(np.searchsorted(edges, column.values), (0, len(column.places) - k))
    below = np.pad([np.bincount(bins, side).cumsum() for side in cells.shares], [(0, 0), (1, 0)])
    ranks = cells.sizes @ below / cells.sizes.sum()

    def inside(first: int, stop: int) -> np.ndarray:
        return (first <= bins) & (bins < stop) & column.is_number

    def best_range(ranges: np.ndarray, part: float) -> tuple[Change, int, int]:
        significances = g_test(below[:, ranges[:, 1]] - below[:, ranges[:, 0]], cells.sizes)
        first, stop = ranges[significances.argmax()].tolist()
        return cells.test(inside(first, stop), part * level / len(ranges)), first, stop

    inner, end = np.arange(1, len(edges) + 1), len(edges) + 1
    lower, upper = np.meshgrid(inner[ranks[inner] < LOW_RANK], inner[ranks[inner] > HIGH_RANK])
    windows = np.vstack([np.c_[inner[:-width], inner[width:]] for width in (1, 2, 4)])
    cut = best_range(np.c_[inner, np.full_like(inner, end)], CUT_PART)
    centre = best_range(np.c_[lower.ravel(), upper.ravel()], CENTRE_PART) if lower.size else None
    window = best_range(windows, WINDOW_PART) if windows.size else None
    ranges = [test for test in (cut, centre, window) if test]
    # Wilcoxon's and Mood's scores find a small change in all the values sooner than a range does.
    middles = ((ranks[:-1] + ranks[1:]) / 2)[bins]
    location = cells.test(middles, LOCATION_PART * level)
    scale = cells.test(np.square(2 * middles - 1), SCALE_PART * level)
    best = strongest([location, scale, *(change for change, _, _ in ranges)])
    change, first, stop = cut if best is location else max(ranges, key=lambda test: test[0].margin)

    central = _between_tails(below, ranks, cells.sizes)
    if not central and best is scale and centre:
        central = centre[1:]
    if not central and (stop == end or cut[0].significance > NEARLY * change.significance):
        (change, first, stop), kind = cut, "moved"
        # The text names the side of the cut that y has more of, unless that is most rows.
        if ranks[first] < (0.3 if change.side else 0.7):
            first, stop = 0, first
        change = cells.measure(inside(first, stop))
    else:
        first, stop = central or (first, stop)
        change = cells.measure(inside(first, stop))
        widths = np.ptp(column.quantile_values(cells, *DECILES), 1)
        deciles_agree = central and WIDER * widths[change.side] < widths[1 - change.side]
        kind = "spread" if deciles_agree or ranks[stop] - ranks[first] > HIGH_RANK else "shape"
    where, _ = between(list(map(column.labelled, edges)), first, stop)
    range_significance = max(test.significance for test, _, _ in ranges)
    return Shift(change.with_test_of(best), range_significance, kind, where)


def _between_tails(
    below: np.ndarray, ranks: np.ndarray, sizes: np.ndarray
) -> tuple[int, int] | None:
    """The best cut of each tail, if one table has clearly more in both."""
    signed = np.sign(below[1] - below[0]) * g_test(below, sizes)
    low, high = (np.abs(signed * tail).argmax() for tail in (ranks < LOW_RANK, ranks > HIGH_RANK))
    if signed[low] * signed[high] < 0 and np.abs(signed[[low, high]]).min() > TAIL_SIGNIFICANCE:
        return int(low), int(high)
    return None


def _say_shifted(column: Variable, cells: Partition, shift: Shift) -> Detection:
    (change, _, kind, where), (x, y) = shift, column.names
    summary, medians = _medians(column, cells)
    spans, deciles = _spans(column, column.quantile_values(cells, *DECILES))
    if kind == "spread":
        verb = f"is {('more', 'less')[change.side]} spread out in {y}"
        summary = f"Its middle 80% runs from {spans[1]} in {y}, and from {spans[0]} in {x}."
    elif kind == "shape":
        kind, verb = "moved", "changed shape"
    else:
        down, up = ("earlier", "later") if column.is_date else ("down", "up")
        # The values fell if y has more of a range that holds the lowest, or less of another.
        verb = f"moved {down if change.cells[0] == change.side else up}"
    text = f"{column.name} {verb}: it is {where} in {column.against(change)}. {summary}"
    text += column.left_out(cells)
    return column.detection(kind, text, change, medians=medians, deciles=deciles)


def _say_offset(column: Variable, shift: Conversion) -> str:
    amount, unit = abs(shift.offset), ""
    if column.field.is_time:
        seconds = next((length for length in UNITS_OF_TIME if amount > 1.5 * length), 1)
        amount, unit = amount / seconds, f" {UNITS_OF_TIME[seconds]}s"
    alike, sign = _alike(column, shift), "plus" if shift.offset > 0 else "minus"
    return f"{alike[0].upper()}{alike[1:]} {sign} about {plain(float(f'{amount:.3g}'))}{unit}."


def _say_rescaled(
    column: Variable, cells: Partition, unit: Conversion, evidence: Change
) -> Detection:
    side, factor, offset, share, distance, _ = unit
    ratio = max(factor, 1 / factor)
    how = "times " if factor > 1 else "divided by "
    how += f"{ratio:,.0f}" if 999 < ratio < 1e15 else f"{ratio:.3g}"
    if offset:
        how += f", {'plus' if offset > 0 else 'minus'} {abs(offset):.3g}"
    text = f"{column.name} looks rescaled, as by a change of units: {_alike(column, unit)} {how}."
    summary, medians = _medians(column, cells)
    if share == 1:
        text += f" {summary}"
    text += column.left_out(cells)
    change = evidence._replace(
        cells=evidence.cells if evidence.side == side else ~evidence.cells & column.is_number,
        shares=(0.0, share) if side else (share, 0.0),
        size=max(share * distance * float(cells.mass.sum(1).min()), evidence.size),
    )
    return column.detection("rescaled", text, change, factor=factor, offset=offset, medians=medians)


def _say_rounded(column: Variable, cells: Partition, change: Change, step: float) -> Detection:
    round_value = "a whole number" if step == 1 else f"a multiple of {step:,}"
    if column.field.is_time:
        round_value = f"a whole {UNITS_OF_TIME[int(step)]}"
    text = (
        f"{column.name} looks rounded in {column.names[change.side]}: it is {round_value} in "
        f"{column.against(change)}.{column.left_out(cells)}"
    )
    return column.detection("rounded", text, change, step=step)


def _say_point_mass(column: Variable, cells: Partition, point: Change) -> Detection:
    value, label = column.labelled(column.values[point.cells.argmax()])
    # Shares of the whole tables are easier to read, if they still show the change.
    whole = column.of_all_rows(point)
    if whole.side == point.side and whole.size > point.size / 2:
        point, cells = whole, column.cells
    is_new = point.shares[point.side] > APPEARED * point.shares[1 - point.side]
    kind, head = "share", f"{column.name} is"
    if len(column.values) > (2 if is_new else FEW_VALUES):
        verb = (("vanished", "appeared") if is_new else ("shrank", "grew"))[point.side]
        kind, head = "point mass", f"A point mass {verb} in {column.name}: it is exactly"
    text = f"{head} {label} in {column.against(point)}.{column.left_out(cells)}"
    return column.detection(kind, text, point, value=value)


def _say_outside(column: Variable, change: Change) -> Detection:
    side, names = change.side, column.names
    whole = column.of_all_rows(change._replace(cells=column.outside(1 - side)))
    spans, ranges = _spans(column, column.values[column.limits])
    text = (
        f"{column.name} is outside the range of {names[1 - side]}, {spans[1 - side]}, in "
        f"{percent(whole.shares[side])} of {names[side]}, where it runs from {spans[side]}."
    )
    # A point mass outside the range is a separate finding, so it does not add to the size.
    whole = whole._replace(size=column.of_all_rows(change).size)
    return column.detection("range", text, whole, ranges=ranges)


def _medians(column: Variable, cells: Partition) -> tuple[str, list[float | str]]:
    medians = column.quantile_values(cells, 0.5)[:, 0].tolist()
    of_x, of_y = map(column.shown, medians)
    text = f"Its median is {of_y} in {column.names[1]} and {of_x} in {column.names[0]}."
    return text, list(map(column.exact, medians))


def _spans(column: Variable, limits: np.ndarray) -> tuple[list[str], list[list[float | str]]]:
    """Each table's pair of limits, in words and exactly."""
    texts = [" to ".join(map(column.shown, pair)) for pair in limits.tolist()]
    return texts, [list(map(column.exact, pair)) for pair in limits.tolist()]


def _alike(column: Variable, linear: Conversion) -> str:
    subject = "its" if linear.share == 1 else f"about {percent(linear.share)} of its"
    changed, other = column.names[linear.side], column.names[1 - linear.side]
    return f"{subject} values in {changed} are like those in {other}"
