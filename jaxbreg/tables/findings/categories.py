"""Findings about a column's missing cells and categories."""

from collections.abc import Iterator

import numpy as np

from jaxbreg.tables.findings.finding import LISTED, Detection, against, listed, percent, quoted
from jaxbreg.tables.findings.shares import Change, Partition, strongest
from jaxbreg.tables.findings.variable import Variable

# The subsets that rose have the first part of the level, and so do those that fell.
SUBSET_PART, RARE_PART = 0.4, 0.2
RARE_ROWS = 1, 3, 8  # Categories with at most so many rows are pooled, since none can show alone.


def of_missing(column: Variable, level: float) -> Iterator[Detection]:
    change = column.cells.test(column.is_missing, level)
    if change.margin > 0:
        text = f"{column.name} is missing in {column.against(change)}."
        yield column.detection("missing", text, change)


def of_words(column: Variable, level: float) -> Iterator[Detection]:
    """Categories that one table lacks and then, among the other rows, changes of share."""
    cells = column.cells.only(~column.is_missing)
    is_word = ~(column.is_number | column.is_missing)
    absent = [cells.best_subset(is_word & (mass == 0), SUBSET_PART * level) for mass in cells.mass]
    for change in absent:
        if change.margin > 0:
            yield _in_one_table(column, column.of_all_rows(change))
            cells = cells.only(~change.cells)
    is_up = cells.shares[1] > cells.shares[0]
    rose, fell = (cells.best_subset(is_word & way, SUBSET_PART * level) for way in (is_up, ~is_up))
    # Of two categories, one falls as the other rises, and the one that rises is named.
    change = fell if fell.margin > rose.margin + 1e-6 else rose
    rows, rare_level = cells.observations(), RARE_PART * level / len(RARE_ROWS)
    rare = strongest(cells.test(is_word & (rows < most + 0.5), rare_level) for most in RARE_ROWS)
    if rare.margin > max(change.margin, 0) and min(rare.shares) < 0.5:
        yield _rare(column, cells, rare)
    elif change.margin > 0:
        yield _shares(column, cells, change)


def _words(column: Variable, mask: np.ndarray, weights: np.ndarray) -> dict[str, int]:
    """The words in a mask of the cells, the heaviest first, and their cells."""
    order = np.flatnonzero(mask)[np.argsort(-weights[mask], kind="stable")]
    return {column.words[k - len(column.values)]: k for k in order.tolist()}


def _in_one_table(column: Variable, change: Change) -> Detection:
    words = list(_words(column, change.cells, column.cells.counts))
    kind, has, lacks = ("vanished", "appeared")[change.side], change.side, 1 - change.side
    subject = "A category" if len(words) == 1 else f"{len(words):,} categories"
    text = (
        f"{subject} of {column.name} {kind}: {listed(list(map(quoted, words)))}, in "
        f"{percent(change.shares[has])} of {column.names[has]} and none of {column.names[lacks]}."
    )
    return column.detection(kind, text, change, categories=words)


def _rare(column: Variable, cells: Partition, change: Change) -> Detection:
    gains = cells.shares[change.side] - cells.shares[1 - change.side]
    words = list(_words(column, change.cells & (gains > 0), gains))
    kind, examples = ("vanished", "appeared")[change.side], list(map(quoted, words[:LISTED]))
    text = (
        f"Rare categories of {column.name} {kind}, such as {listed(examples)}: "
        f"they are {column.against(change)}.{column.left_out(cells)}"
    )
    return column.detection(kind, text, change, categories=words)


def _shares(column: Variable, cells: Partition, change: Change) -> Detection:
    rises = cells.shares[1] - cells.shares[0]
    words = _words(column, change.cells, np.abs(rises))
    text = (
        f"The {'share' if len(words) == 1 else 'joint share'} of "
        f"{listed(list(map(quoted, words)))} in {column.name} {('fell', 'rose')[change.side]}: "
        f"it is {column.against(change)}."
    )
    # If one other category makes up most of the opposite move, as in a swap, it is named too.
    opposite = np.where(column.is_number, 0, -rises if change.side else rises)
    k = opposite.argmax()
    if opposite[k] > abs(np.diff(change.shares)) / 2 and np.count_nonzero(cells.counts) > 2:
        word = quoted(column.words[k - len(column.values)])
        text += f" {word} is {against(cells.shares[:, k].tolist(), column.names)}."
    text += column.left_out(cells)
    shares = {word: cells.shares[:, cell].tolist() for word, cell in words.items()}
    return column.detection("share", text, change, categories=list(words), shares=shares)
