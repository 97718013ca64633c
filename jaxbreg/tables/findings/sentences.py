"""What the findings about a column's numbers or dates say."""

from collections.abc import Sequence

import numpy as np

from jaxbreg.tables.findings.conversions import APART, Conversion
from jaxbreg.tables.findings.finding import Claim, against, percent, plain
from jaxbreg.tables.findings.shares import Change, Partition
from jaxbreg.tables.findings.variable import Variable

FEW_VALUES = 10  # such a column's values are like categories
NEW = 4  # times as common as in the other table
UNITS_OF_TIME = {86_400: "day", 3600: "hour", 60: "minute", 1: "second"}


def shifted(
    column: Variable, cells: Partition, change: Change, kind: str, where: str, names: Sequence[str]
) -> Claim:
    text, medians = _medians(column, cells, names)
    deciles = np.transpose([column.quantiles(cells, level) for level in (0.1, 0.9)]).tolist()
    if kind == "spread":
        verb = f"is {('more', 'less')[change.side]} spread out in {names[1]}"
        of_x, of_y = (" to ".join(map(column.shown, own)) for own in deciles)
        text = f"Its middle 80% runs from {of_y} in {names[1]}, and from {of_x} in {names[0]}."
    elif kind == "shape":
        kind, verb = "moved", "changed shape"
    else:
        rose = change.cells[0] != change.side
        verb = f"moved {(('down', 'up'), ('earlier', 'later'))[column.is_date][int(rose)]}"
    text = f"{column.name} {verb}: it is {where} in {against(change.shares, names)}. {text}"
    exact = [list(map(column.exact, own)) for own in deciles]
    return column.claim(
        kind, text + column.uncounted(cells), change, medians=medians, deciles=exact
    )


def with_offset(column: Variable, claim: Claim, shift: Conversion, names: Sequence[str]) -> Claim:
    """A small part moved far and a larger part moved less look alike, unless it is moved apart."""
    if shift.share < 1 and shift.distance < APART:
        return claim
    amount, unit = abs(shift.offset), ""
    if column.is_time:
        seconds = next((own for own in UNITS_OF_TIME if amount > 1.5 * own), 1)
        amount, unit = amount / seconds, f" {UNITS_OF_TIME[seconds]}s"
    found, alike = claim.finding, _alike(shift, names)
    text = (
        f"{found.text} {alike[0].upper()}{alike[1:]} {'plus' if shift.offset > 0 else 'minus'} "
        f"about {plain(float(f'{amount:.3g}'))}{unit}."
    )
    return claim.but(text=text, details={**found.details, "offset": shift.offset})


def rescaled(
    column: Variable, cells: Partition, unit: Conversion, evidence: Change, names: Sequence[str]
) -> Claim:
    side, factor, offset, share, distance, _ = unit
    ratio = max(factor, 1 / factor)
    how = "times " if factor > 1 else "divided by "
    how += f"{ratio:,.0f}" if 999 < ratio < 1e15 else f"{ratio:.3g}"
    how += f", {'plus' if offset > 0 else 'minus'} {abs(offset):.3g}" if offset else ""
    of_medians, medians = _medians(column, cells, names)
    text = f"{column.name} looks rescaled, as by a change of units: {_alike(unit, names)} {how}."
    text += f" {of_medians}" * (share == 1) + column.uncounted(cells)
    size = max(share * distance * float(cells.mass.sum(1).min()), evidence.size)
    rows = evidence.cells if evidence.side == side else ~evidence.cells & column.is_number
    change = evidence._replace(cells=rows, shares=(share * (1 - side), share * side), size=size)
    return column.claim("rescaled", text, change, factor=factor, offset=offset, medians=medians)


def rounded(
    column: Variable, cells: Partition, change: Change, step: float, names: Sequence[str]
) -> Claim:
    round_value = "a whole number" if step == 1 else f"a multiple of {step:,}"
    if column.is_time:
        round_value = f"a whole {UNITS_OF_TIME[int(step)]}"
    text = (
        f"{column.name} looks rounded in {names[change.side]}: it is {round_value} in "
        f"{against(change.shares, names)}.{column.uncounted(cells)}"
    )
    return column.claim("rounded", text, change, step=step)


def point_mass(column: Variable, cells: Partition, point: Change, names: Sequence[str]) -> Claim:
    (value, shown), whole = (
        column.value(column.values[point.cells.argmax()]),
        column.of_all_rows(point),
    )
    if whole.side == point.side and whole.size > point.size / 2:
        point, cells = whole, column.cells
    is_new = point.shares[point.side] > NEW * point.shares[1 - point.side]
    kind, head = "share", f"{column.name} is"
    if len(column.values) > (2 if is_new else FEW_VALUES):
        verb = (("shrank", "grew"), ("vanished", "appeared"))[is_new][point.side]
        kind, head = "point mass", f"A point mass {verb} in {column.name}: it is exactly"
    text = f"{head} {shown} in {against(point.shares, names)}.{column.uncounted(cells)}"
    return column.claim(kind, text, point, value=value)


def outside(column: Variable, change: Change, names: Sequence[str]) -> Claim:
    side, ranges = change.side, column.values[column.limits].tolist()
    whole = column.of_all_rows(change._replace(cells=column.outside(1 - side)))
    spans = [" to ".join(map(column.shown, own)) for own in ranges]
    text = (
        f"{column.name} is outside the range of {names[1 - side]}, {spans[1 - side]}, in "
        f"{percent(whole.shares[side])} of {names[side]}, where it runs from {spans[side]}."
    )
    exact = [list(map(column.exact, own)) for own in ranges]
    # A point mass out there is a finding of its own, so it does not add to the size.
    whole = whole._replace(size=column.of_all_rows(change).size)
    return column.claim("range", text, whole, ranges=exact)


def _medians(column: Variable, cells: Partition, names: Sequence[str]) -> tuple[str, list]:
    of_x, of_y = map(column.shown, medians := column.quantiles(cells, 0.5))
    text = f"Its median is {of_y} in {names[1]} and {of_x} in {names[0]}."
    return text, list(map(column.exact, medians))


def _alike(unit: Conversion, names: Sequence[str]) -> str:
    subject = "its" if unit.share == 1 else f"about {percent(unit.share)} of its"
    return f"{subject} values in {names[unit.side]} are like those in {names[1 - unit.side]}"
