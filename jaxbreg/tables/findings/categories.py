"""Findings about a column's missing cells and categories."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.tables.findings.finding import Claim, against, listed, percent, quoted
from jaxbreg.tables.findings.shares import Change, Partition, best
from jaxbreg.tables.findings.variable import Variable

RARE = 1, 3, 8  # the most rows of a rare category


def of_missing(column: Variable, penalty: float, names: Sequence[str]) -> Iterator[Claim]:
    change = column.cells.test(column.is_missing, penalty)
    if change.margin > 0:
        text = f"{column.name} is missing in {against(change.shares, names)}."
        yield column.claim("missing", text, change)


def of_words(column: Variable, penalty: float, names: Sequence[str]) -> Iterator[Claim]:
    """Categories that one table lacks and then, among the other rows, changes of share."""
    cells = column.cells.only(~column.is_missing)
    is_word = ~(column.is_number | column.is_missing)
    # The subsets of each sign, lone categories among them, have 0.4 of the level.
    of_subset, of_rare = penalty - math.log(0.4), penalty - math.log(0.2 / len(RARE))
    lone = [cells.best_subset(is_word & (own == 0), of_subset) for own in cells.mass]
    for change in (lone := [change for change in lone if change.margin > 0]):
        yield _lone(column, column.of_all_rows(change), names)
    for change in lone:
        cells = cells.only(~change.cells)
    rose = cells.shares[1] > cells.shares[0]
    subsets = [cells.best_subset(is_word & own, of_subset) for own in (rose, ~rose)]
    # Of two categories, one falls as the other rises, and the one that rises is named.
    change = subsets[int(subsets[1].margin > subsets[0].margin + 1e-6)]
    rows = cells.observations()
    rare = best(cells.test(is_word & (rows < most + 0.5), of_rare) for most in RARE)
    if rare.margin > max(change.margin, 0) and min(rare.shares) < 0.5:
        yield _rare(column, cells, rare, names)
    elif change.margin > 0:
        yield _shares(column, cells, change, names)


def _words(column: Variable, places: np.ndarray, weights: np.ndarray) -> dict[str, int]:
    """The words in a mask of the cells, the weightiest first, and their places."""
    order = np.flatnonzero(places)[np.argsort(-weights[places], kind="stable")]
    return {column.words[k - len(column.values)]: k for k in order.tolist()}


def _lone(column: Variable, change: Change, names: Sequence[str]) -> Claim:
    words = list(_words(column, change.cells, column.cells.counts))
    kind, has, lacks = ("vanished", "appeared")[change.side], change.side, 1 - change.side
    subject = "A category" if len(words) == 1 else f"{len(words):,} categories"
    text = (
        f"{subject} of {column.name} {kind}: {listed(list(map(quoted, words)))}, in "
        f"{percent(change.shares[has])} of {names[has]} and none of {names[lacks]}."
    )
    return column.claim(kind, text, change, categories=words)


def _rare(column: Variable, cells: Partition, change: Change, names: Sequence[str]) -> Claim:
    gains = cells.shares[change.side] - cells.shares[1 - change.side]
    words = list(_words(column, change.cells & (gains > 0), gains))
    kind = ("vanished", "appeared")[change.side]
    text = (
        f"Rare categories of {column.name} {kind}, such as {listed([*map(quoted, words[:3])])}: "
        f"they are {against(change.shares, names)}.{column.uncounted(cells)}"
    )
    return column.claim(kind, text, change, categories=words)


def _shares(column: Variable, cells: Partition, change: Change, names: Sequence[str]) -> Claim:
    shares = cells.shares
    words = _words(column, change.cells, np.abs(shares[1] - shares[0]))
    text = (
        f"The {'share' if len(words) == 1 else 'joint share'} of "
        f"{listed(list(map(quoted, words)))} in {column.name} {('fell', 'rose')[change.side]}: "
        f"it is {against(change.shares, names)}."
    )
    opposite = (shares[1] - shares[0]) * (1 - 2 * change.side) * ~column.is_number
    if opposite.max() > abs(np.diff(change.shares)) / 2 and np.count_nonzero(cells.counts) > 2:
        word = quoted(column.words[opposite.argmax() - len(column.values)])
        text += f" {word} is {against(shares[:, opposite.argmax()].tolist(), names)}."
    text += column.uncounted(cells)
    each = {word: shares[:, k].tolist() for word, k in words.items()}
    return column.claim("share", text, change, categories=list(words), shares=each)
