"""Findings about a column's numbers or dates: first the tests, and then their sentences."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.data.gaps import FEWEST_REPEATS, Gaps
from jaxbreg.tables.findings.conversions import Conversion, conversion
from jaxbreg.tables.findings.finding import (
    TIE_BREAK,
    UNITS_OF_TIME,
    Change,
    Detection,
    Partition,
    duration,
    g_test,
    percent,
    strongest,
)
from jaxbreg.tables.findings.variable import Condition, Variable, between, rule_details

NUMBER_TESTS = 8  # A column's level is divided among the tests of this file.
MOST_SET_ASIDE = 4  # Each costs another round of tests.
# One fault makes several tests significant. A simpler description is chosen if it has this share
# of its rival's significance.
NEARLY = 0.8
ONE_VALUE = 0.8  # A rescaled part is a point mass instead if one value makes up this much of it.
FEWER_VALUES = 0.8  # Rounding leaves under this share of the distinct values, and a shift all.
TAIL_SIGNIFICANCE = 6  # A change of spread needs this in each tail, since one tail is a shift.
SAME_OFFSET = 0.2  # The deciles moved alike if their moves differ by under this share of one.
DECILES = np.arange(1, 10) / 10
FEW_VALUES = 10  # A column with no more values than this is described like categories.
NUMBER_WORDS = ("low", "high"), ("down", "up")
TIME_WORDS = ("early", "late"), ("earlier", "later")


def of_numbers(column: Variable, level: float) -> Iterator[Detection]:
    """Point masses and values outside the other table's range, and then one change in the rest.

    Each of the former is set aside and the rest is tested again, so that it hides nothing. The
    sentences are still about all the numbers, so a change that they do not show is not told.
    """
    cells, level = column.numbers, level / NUMBER_TESTS
    for set_aside in range(MOST_SET_ASIDE + 1):
        if np.count_nonzero(cells.counts) < 2 or not cells.sizes.all():
            return
        point, outside = _point(cells, level), _outside(column, cells, level)
        shift, where = _shift(column, cells, level)
        rounding, step = _rounding(column, cells, level)
        evidence = strongest([point, shift, outside, rounding])
        if evidence.margin <= 0:
            return
        histograms = column.values, cells.shares[:, column.is_number], cells.sizes
        linear = conversion(*histograms)
        has_zero = not (column.is_date or column.field.origin)  # A factor needs a true zero.
        # A part that is all one value is a point mass, whatever factor would also make it.
        is_rescaled = (
            linear and linear.factor != 1 and np.ptp(point.shares) < ONE_VALUE * linear.share
        )
        if linear and is_rescaled and has_zero and column.numbers.restated(shift):
            yield _say_rescaled(column, linear, shift.with_test_of(evidence), where)
            return

        gaps, distinct = Gaps.between(*histograms), np.count_nonzero(cells.mass, axis=1)
        are_new = gaps.unmatched.min() > 0.5  # Each table lacks most of the other's values.
        has_moved = strongest([shift, outside]).margin > 0
        rival = max(cells.test(shift.cells, 1).significance, outside.significance)
        # New values are moved ones, unless there are fewer of them, as rounding would leave.
        may_be_rounded = not are_new or distinct[rounding.side] < FEWER_VALUES * distinct.max()
        # Any other change to some of the values also makes them more or less round.
        is_side_effect = rounding.size <= 0.5 and (set_aside or has_moved or point.margin > 0)
        is_strongest = NEARLY * rounding.significance > max(rival, point.significance)
        if may_be_rounded and is_strongest and not is_side_effect:
            yield from _say_rounded(column, rounding, step)
            if np.abs(np.diff(column.quantiles(0.1, 0.5, 0.9), axis=0)).max() > step:
                yield from _say_shifted(column, shift, where)
            return

        # A shift makes new values, which are then not point masses.
        is_shifted = has_moved and linear and linear.factor == 1 and distinct.sum() > 4
        is_point = point.margin > 0 and not is_shifted
        stands_out = is_point and _stands_out(cells, point)
        # If each value moves slightly, the distribution functions part by about one value's share.
        is_slight = gaps.on_different_grids and gaps.ks < 2 * cells.shares.max()
        if are_new and is_slight and not stands_out:
            yield _say_other_grid(column, evidence)
            return
        explains_all = point.significance >= NEARLY * rival and not (are_new and has_moved)
        if stands_out or (is_point and explains_all):
            yield from _say_point_mass(column, point)
            cells = cells.only(~point.cells)
        elif outside.margin > 0 and not _is_part_of(outside, shift, column, cells, level):
            yield _say_outside(column, outside)
            cells = cells.only(~outside.cells)
        else:
            yield from _say_shifted(column, shift, where)
            return
    # However many values are set aside, they must not hide a change in the others.
    yield from _say_shifted(column, *_shift(column, cells, level))


def _point(cells: Partition, level: float) -> Change:
    """Tests the repeated value whose share differs most."""
    repeated = np.flatnonzero((cells.observations > FEWEST_REPEATS - 0.5) & cells.shares.any(0))
    chosen = np.zeros(len(cells.counts), bool)
    if len(repeated):
        shares = cells.shares[:, repeated]
        # A tie goes to a value that one table lacks, and then to one that rose.
        preference = 2 * (shares.min(0) == 0) + (shares[1] > shares[0])
        chosen[repeated[np.argmax(g_test(shares, cells.sizes) + TIE_BREAK * preference)]] = True
    if np.count_nonzero(cells.counts) == 2:  # With two values, every other test is this one.
        return cells.test(chosen, NUMBER_TESTS * level)
    return cells.test(chosen, level / max(len(repeated), 1))


def _stands_out(cells: Partition, point: Change) -> bool:
    """Whether a value is four times as common as in the other table, and as its neighbours."""
    share, cell = point.shares[point.side], int(point.cells.argmax())
    others = np.flatnonzero(cells.shares[point.side] * ~point.cells)
    place = int(np.searchsorted(others, cell))
    neighbours = cells.shares[point.side, others[max(place - 3, 0) : place + 3]]
    is_peak = not len(neighbours) or share > 4 * np.median(neighbours)
    return share > 4 * point.shares[1 - point.side] and is_peak


def _is_far(column: Variable, change: Change) -> bool:
    """Whether most of its values are further from the other table's range than that is wide."""
    low, high = column.values[column.limits[1 - change.side]] / 4  # Quarters cannot overflow.
    values = column.values[change.cells[column.is_number]] / 4
    return bool(np.median(np.maximum(values - high, low - values)) > high - low)


def _outside(column: Variable, cells: Partition, level: float) -> Change:
    """Tests the values of y outside the range of x or, if clearly stronger, the reverse."""
    changes = []
    for side in (0, 1):
        outside = column.outside(side) & (cells.counts > 0)
        # The range is chosen from the data, and k rows can be divided between its two ends in
        # k + 1 ways, which share the level.
        ways = 1 + cells.counts @ outside
        changes.append(cells.test(outside, level / ways))
    of_y, of_x = changes
    return of_x if NEARLY * of_x.margin > max(of_y.margin, 0) else of_y


def _is_part_of(
    outside: Change, shift: Change, column: Variable, cells: Partition, level: float
) -> bool:
    """Whether the values outside a range are only the far end of a change in the others."""
    if shift.margin <= 0 or not column.numbers.restated(shift):
        return False
    if outside.size > 0.5:
        return True
    gained = shift.cells if shift.side == outside.side else ~shift.cells
    if _is_far(column, outside) or cells.measure(outside.cells & gained).size < outside.size / 2:
        return False
    return _shift(column, cells.only(~outside.cells), level)[0].margin > 0


def _rounding(column: Variable, cells: Partition, level: float) -> tuple[Change, float]:
    """Tests the multiples of each step. It returns the best test, and its largest step."""
    tests = [(cells.measure(np.zeros(len(column.places), bool)), 1.0)]
    if np.count_nonzero(cells.counts) > FEW_VALUES:
        multiples = column.multiples.items()
        tests += [(cells.test(mask, level / len(multiples)), step) for step, mask in multiples]
    return max(reversed(tests), key=lambda test: test[0].margin)


def _shift(column: Variable, cells: Partition, level: float) -> tuple[Change, Condition]:
    """The range of values that describes a change, with the best test of ranges or of ranks."""
    k = len(column.values)
    edges = column.edges(cells.counts[:k])
    if not len(edges) or not cells.sizes.all():
        return cells.test(np.zeros(len(column.places), bool), level), ("", {})
    bins = np.pad(np.searchsorted(edges, column.values), (0, len(column.places) - k))
    below, all_below = (
        np.pad([np.bincount(bins, side).cumsum() for side in part.shares], [(0, 0), (1, 0)])
        for part in (cells, column.numbers)
    )
    ranks, end = cells.sizes @ below / cells.sizes.sum(), len(edges) + 1
    firsts, stops = np.array(np.triu_indices(end, 1)) + 1
    shares, of_all = (sums[:, stops] - sums[:, firsts] for sums in (below, all_below))
    moves, is_cut = shares[1] - shares[0], stops == end
    # The sentence gives the shares of all the numbers, so those must show the change too.
    strengths = g_test(shares, cells.sizes) * ((of_all[1] - of_all[0]) * moves > moves**2 / 2)

    def inside(first: int, stop: int) -> np.ndarray:
        return (first <= bins) & (bins < stop) & column.is_number

    # Wilcoxon's and Mood's scores find a small change in all the values sooner than a range does.
    middles = ((ranks[:-1] + ranks[1:]) / 2)[bins]
    tests = [
        cells.test(middles, level),
        cells.test(np.square(2 * middles - 1), level),
    ]
    for family in is_cut, ~is_cut:
        j = np.argmax(strengths * family)
        tests.append(cells.test(inside(firsts[j], stops[j]), level / max(family.sum(), 1)))
    best = strongest(tests)

    # If one table has clearly more in both tails, the range lies between their best cuts.
    signed = np.sign(below[1] - below[0]) * g_test(below, cells.sizes)
    first, stop = (int(np.abs(signed * half).argmax()) for half in (ranks < 0.5, ranks > 0.5))
    if signed[first] * signed[stop] > 0 or np.abs(signed[[first, stop]]).min() < TAIL_SIGNIFICANCE:
        is_simple = best is tests[0] or max(strengths * is_cut) >= NEARLY * strengths.max()
        strengths *= is_cut == is_simple
        # The most significant range is often a thin tail, which would understate the change.
        j = np.argmax(np.abs(moves) * (strengths > strengths.max() / 2))
        first, stop = int(firsts[j]), int(stops[j])
        # The text names the side of a cut that y has more of, unless that holds most rows.
        if stop == end and ranks[first] < (1 / 3 if moves[j] > 0 else 2 / 3):
            first, stop = 0, first
    where = between(list(map(column.labelled, edges)), first, stop)
    return cells.measure(inside(first, stop)).with_test_of(best), where


def _say_shifted(column: Variable, shift: Change, where: Condition) -> Iterator[Detection]:
    """The verb is the strongest that the medians and the deciles bear out."""
    if shift.margin <= 0 or not (change := column.numbers.restated(shift)):
        return
    (x, y), (words, limits) = column.names, where
    (summary, medians), quantiles = _medians(column), column.quantiles(0.1, 0.5, 0.9)
    spans, deciles = _spans(column, quantiles[:, ::2])
    details = {"medians": medians, "deciles": deciles, **rule_details({column.name: where})}
    kind, verb, widths = "moved", "changed shape", np.ptp(quantiles / 2, 1)
    if len(limits) == 1:
        # The values rose if y has more of the upper side of the cut, or less of the lower.
        is_upper = int("above" in limits)
        rose = int(is_upper == change.side)
        ends, ways = TIME_WORDS if column.is_date else NUMBER_WORDS
        verb = f"has {('fewer', 'more')[change.side]} {ends[is_upper]} values in {y}"
        lower, higher = quantiles[[1 - rose, rose], 1]
        if lower < higher and column.shown(lower) != column.shown(higher):
            verb = f"moved {ways[rose]}"
    elif change.cells[np.searchsorted(column.values, quantiles[change.side, 1])]:
        kind = "spread"
        if widths[change.side] < widths[1 - change.side] and spans[0] != spans[1]:
            verb = f"is {('more', 'less')[change.side]} spread out in {y}"
            summary = f"Its middle 80% runs from {spans[1]} in {y}, and from {spans[0]} in {x}."
    (halves,) = np.diff(column.quantiles(*DECILES) / 2, axis=0)
    if np.ptp(halves) < SAME_OFFSET * abs(halves[4]):
        offset = 2 * float(halves[4])
        amount, unit = duration(abs(offset)) if column.field.is_time else (abs(offset), "")
        how = f"{'plus' if offset > 0 else 'minus'} about {float(f'{amount:.3g}'):.12g}{unit}"
        summary += f" Its deciles in {y} are those in {x} {how}."
        details["offset"] = offset
    text = f"{column.name} {verb}: it is {words} in {column.against(change, column.numbers)}"
    yield column.detection(kind, f"{text} {summary}", change, **details)


def _say_other_grid(column: Variable, evidence: Change) -> Detection:
    (x, y), (summary, medians) = column.names, _medians(column)
    change = column.cells.measure(column.is_number & (column.cells.mass[0] == 0))
    text = (
        f"{column.name} lies on another grid in {y}: {percent(change.shares[1])} of {y} has a "
        f"value that {x} lacks. {summary}"
    )
    return column.detection("moved", text, change.with_test_of(evidence), medians=medians)


def _say_rescaled(
    column: Variable, linear: Conversion, shift: Change, where: Condition
) -> Detection:
    _, side, factor, offset, share, distance = linear
    change = column.numbers.measure(shift.cells).with_test_of(shift)
    ratio = max(factor, 1 / factor)
    how = "times " if factor > 1 else "divided by "
    how += f"{ratio if round(ratio, 3) % 1 == 0 else float(f'{ratio:.3g}'):,.12g}"
    if offset:
        how += f", {'plus' if offset > 0 else 'minus'} {abs(offset):.3g}"
    summary, medians = _medians(column)
    text = (
        f"{column.name} looks rescaled: {'its' if share == 1 else 'some of its'} values in "
        f"{column.names[side]} are like those in {column.names[1 - side]} {how}. It is {where[0]} "
        f"in {column.against(change, column.numbers)}{f' {summary}' if share == 1 else ''}"
    )
    size = max(share * distance * float(column.numbers.mass.sum(1).min()), change.size)
    details: dict[str, object] = {"factor": factor, "offset": offset, "share": share}
    details |= rule_details({column.name: where})
    return column.detection(
        "rescaled", text, change._replace(size=size), medians=medians, **details
    )


def _say_rounded(column: Variable, tested: Change, step: float) -> Iterator[Detection]:
    round_value = "a whole number" if step == 1 else f"a multiple of {step:,}"
    if column.field.is_time:
        round_value = f"a whole {UNITS_OF_TIME[int(step)]}"
    if tested.margin > 0 and (change := column.numbers.restated(tested)):
        verb = "looks rounded" if change.size > 0.5 else "has more round values"
        text = (
            f"{column.name} {verb} in {column.names[change.side]}: it is {round_value} in "
            f"{column.against(change, column.numbers)}"
        )
        yield column.detection("rounded", text, change, step=step)


def _say_point_mass(column: Variable, point: Change) -> Iterator[Detection]:
    # Shares of all the rows are easier to read, if they show the change.
    among = column.cells if column.cells.restated(point) else column.numbers
    if not (change := among.restated(point)):
        return
    value, label = column.labelled(column.values[point.cells.argmax()])
    is_new = not min(change.shares)
    kind, head = "share", f"{column.name} is"
    if len(column.values) > (2 if is_new else FEW_VALUES):
        verb = (("vanished", "appeared") if is_new else ("shrank", "grew"))[point.side]
        kind, head = "point mass", f"A point mass {verb} in {column.name}: it is exactly"
    text = f"{head} {label} in {column.against(change, among)}"
    yield column.detection(kind, text, change, value=value)


def _say_outside(column: Variable, tested: Change) -> Detection:
    side, names = tested.side, column.names
    change = column.cells.measure(column.outside(1 - side)).with_test_of(tested)
    spans, ranges = _spans(column, column.values[column.limits])
    text = (
        f"{column.name} is outside the range of {names[1 - side]}, {spans[1 - side]}, in "
        f"{percent(change.shares[side])} of {names[side]}, where it runs from {spans[side]}."
    )
    # A point mass outside the range is a separate finding, so it does not add to the size.
    change = change._replace(size=column.cells.measure(tested.cells).size)
    return column.detection("range", text, change, ranges=ranges)


def _medians(column: Variable) -> tuple[str, list[float | str]]:
    medians = column.quantiles(0.5)[:, 0].tolist()
    (of_x, of_y), (x, y) = map(column.shown, medians), column.names
    both = f"{of_x} in both" if of_x == of_y else f"{of_y} in {y} and {of_x} in {x}"
    return f"Its median is {both}.", list(map(column.field.exact, medians))


def _spans(column: Variable, limits: np.ndarray) -> tuple[list[str], list[list[float | str]]]:
    """Each table's pair of limits, in words and exactly."""
    texts = [" to ".join(map(column.shown, pair)) for pair in limits.tolist()]
    return texts, [list(map(column.field.exact, pair)) for pair in limits.tolist()]
