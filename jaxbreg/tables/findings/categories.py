"""Findings about missing cells and categories."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.data.pool import Pool
from jaxbreg.tables.findings.finding import (
    TIE_BREAK,
    Change,
    Detection,
    against,
    listed,
    percent,
    quoted,
    shares_of,
    strongest,
)
from jaxbreg.tables.findings.variable import Variable

RARE_ROWS = 1, 3, 8  # Categories with at most so many rows are pooled, since none can show alone.
TOGETHER = 0.8  # Columns go missing together if the rows that lack all make this much of each move.


def of_missing(column: Variable, level: float) -> Iterator[Detection]:
    change = column.cells.test(column.is_missing, level)
    if change.margin > 0:
        text = f"{column.name} is missing in {column.against(change, column.cells)}"
        yield column.detection("missing", text, change, shares={column.name: list(change.shares)})


def missing_together(
    detections: list[Detection], pool: Pool, names: Sequence[str]
) -> Iterator[Detection]:
    """The findings on missing cells, with one for each set of columns that go missing together."""
    moves, left = pool.q - pool.p, sorted(detections, key=lambda other: -other.finding.size)
    while left:
        (first, *others), left = left, []
        members, rows, move = [first.finding], first.rows, moves @ first.rows
        for other in others:
            if min(moves @ (rows & other.rows) / move, moves @ other.rows / move) > TOGETHER:
                members, rows = [*members, other.finding], rows & other.rows
            else:
                left.append(other)
        if len(members) == 1:
            yield first
            continue
        shares = dict(sorted((member.columns[0], list(member.shares)) for member in members))
        joint = shares_of(rows, pool).with_test_of(first.change)
        text = f"{listed(list(shares))} are missing together in {against(joint.shares, names)}."
        yield Detection.of("missing", list(shares), text, joint, shares=shares)


def of_words(column: Variable, level: float) -> Iterator[Detection]:
    """Categories that one table lacks and then, among the other rows, changes of share."""
    cells, is_word = column.filled, ~(column.is_number | column.is_missing)
    absent = [cells.best_subset(is_word & (mass == 0), level / 3) for mass in cells.mass]
    for change in absent:
        if change.margin > 0:
            yield _in_one_table(column, column.cells.measure(change.cells).with_test_of(change))
            cells, is_word = cells.only(~change.cells), is_word & ~change.cells
    rows, rare_level = cells.observations, level / 3 / len(RARE_ROWS)
    rare = strongest(cells.test(is_word & (rows < most + 0.5), rare_level) for most in RARE_ROWS)
    is_up = cells.shares[1] > cells.shares[0]
    tests = [cells.best_subset(is_word & way, level / 3) for way in (is_up, ~is_up)]
    tests += [rare] if min(rare.shares) < 0.5 else []
    if shown := [c for test in tests if test.margin > 0 and (c := column.filled.restated(test))]:
        # Of two categories, one falls as the other rises, and the one that rises is named.
        change = max(shown, key=lambda change: change.margin + TIE_BREAK * change.side)
        kind = ("vanished", "appeared")[change.side] if change.cells is rare.cells else "share"
        yield _shares(column, change, kind)


def _words(column: Variable, change: Change) -> dict[str, int]:
    """The words of a change and their cells, from the one that moved furthest in its direction."""
    gains = column.filled.shares[change.side] - column.filled.shares[1 - change.side]
    order = np.flatnonzero(change.cells)[np.argsort(-gains[change.cells], kind="stable")]
    return {column.words[k - len(column.values)]: k for k in order.tolist()}


def _in_one_table(column: Variable, change: Change) -> Detection:
    words = list(_words(column, change))
    kind, has, lacks = ("vanished", "appeared")[change.side], change.side, 1 - change.side
    subject = "A category" if len(words) == 1 else f"{len(words):,} categories"
    text = (
        f"{subject} of {column.name} {kind}: {listed(list(map(quoted, words)))}, in "
        f"{percent(change.shares[has])} of {column.names[has]} and none of {column.names[lacks]}."
    )
    return column.detection(kind, text, change, categories=words)


def _shares(column: Variable, change: Change, kind: str) -> Detection:
    cells, words = column.filled, _words(column, change)
    text = (
        f"The {'share' if len(words) == 1 else 'joint share'} of "
        f"{listed(list(map(quoted, words)))} in {column.name} {('fell', 'rose')[change.side]}: "
        f"it is {column.against(change, cells)}"
    )
    # If one other category makes up most of the opposite move, as in a swap, it is named too.
    losses = cells.shares[1 - change.side] - cells.shares[change.side]
    k = np.argmax(losses * ~column.is_number * cells.shares.all(0))
    is_swap = not column.is_number[k] and losses[k] > abs(np.diff(change.shares)) / 2
    if is_swap and np.count_nonzero(cells.counts) > 2:
        word = quoted(column.words[k - len(column.values)])
        text += f" {word} is {against(cells.shares[:, k].tolist(), column.names)}."
    shares = {word: cells.shares[:, cell].tolist() for word, cell in words.items()}
    return column.detection(kind, text, change, categories=list(words), shares=shares)
