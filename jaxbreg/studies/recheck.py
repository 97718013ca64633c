"""Whether a folder's results are those of this code, found by computing some of them again.

Another device adds in another order. That moves most of an estimator's results a little, and can
tip a few into another minimum or model. Changed code moves most of them far, or only some and the
others not at all.
"""

import itertools
import math
import time
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jaxbreg.config import InputError
from jaxbreg.studies.folder import Folder
from jaxbreg.studies.outcome import ERROR_PREFIX, NUMBERS, Outcome, as_numbers
from jaxbreg.studies.plan import CHECKED_REPLICATES, Replicate, Setting

RECOMPUTE_SECONDS = 1  # A setting whose replicates agree gets this long, after the first.
# Rounding may move a number by these shares of its size and of its spread over the replicates.
ROUNDING_OF_SIZE, ROUNDING_OF_SPREAD = 1e-5, 1e-4


def check_code(folder: Folder) -> None:
    """Refuse the results of other code, unless they are finished and from another release."""
    names = [name for name in NUMBERS if name in folder.layout.columns.values()]
    stored = folder.stored()
    changes = (
        change
        for setting, indices in folder.plan.left()
        for change in _changes(setting, itertools.islice(stored, len(indices)), names)
    )
    if not (change := next(changes, None)):
        return
    message = f"{folder.path} holds the results of other code: {change}."
    if release := folder.other_release():
        message += f" They are from jaxbreg {release}, whose estimators may differ from these."
    else:
        message += " Its draw or estimator has changed, or uses random numbers without a seed."
    if not (release and folder.is_whole):
        raise InputError(f"{message} Choose a new {folder.layout.option}.")
    advice = f"The stored results are returned. For new ones, choose a new {folder.layout.option}."
    warnings.warn(f"{message} {advice}", stacklevel=3)


def _changes(setting: Setting, stored: Iterator[Replicate], names: Sequence[str]) -> Iterator[str]:
    """Compare the first replicates, as time allows, and the one with most failures."""
    if not (first := list(itertools.islice(stored, CHECKED_REPLICATES))):
        return
    numbered = enumerate(itertools.chain(first, stored))
    worst, worst_stored = max(numbered, key=lambda pair: sum(outcome.failed for outcome in pair[1]))
    spreads = np.apply_along_axis(_spread, 0, [as_numbers(old, names) for old in first])

    def is_close(old: Replicate, new: Replicate) -> np.ndarray:
        before, now = as_numbers(old, names), as_numbers(new, names)
        return np.isclose(now, before, ROUNDING_OF_SIZE, ROUNDING_OF_SPREAD * spreads, True)

    pairs, deadline, agrees = {}, math.inf, True
    for index, new in enumerate(setting.run(range(len(first)))):
        pairs[index] = first[index], new
        agrees &= bool(is_close(*pairs[index]).all())
        deadline = min(deadline, time.monotonic() + RECOMPUTE_SECONDS)
        if agrees and time.monotonic() > deadline:
            break
    if worst not in pairs:
        pairs[worst] = worst_stored, next(setting.run(range(worst, worst + 1)))
    close = {index: is_close(*pair) for index, pair in pairs.items()}
    for place, cell in enumerate(setting.cells):
        outcomes = {index: (old[place], new[place]) for index, (old, new) in pairs.items()}
        moved = [index for index in pairs if not close[index][place].all()]
        numbers = (as_numbers(outcomes[index], names) for index in pairs if index not in moved)
        rounds_otherwise = any(not np.array_equal(old, new, True) for old, new in numbers)
        raises = any(o.status.startswith(ERROR_PREFIX) for index in moved for o in outcomes[index])
        if len(moved) > (len(pairs) / 2 if rounds_otherwise and not raises else 0):
            name = names[close[moved[0]][place].argmin()]
            was, now = (_shown(name, outcome) for outcome in outcomes[moved[0]])
            labels = ", ".join(map("=".join, cell.labels.items()))
            yield f"for {labels}, replicate {moved[0]} had {was}, and now has {now}"


def _spread(values: np.ndarray) -> float:
    """The interquartile range, which a few wild results do not widen."""
    finite = values[np.isfinite(values)]
    return float(np.ptp(np.quantile(finite, [0.25, 0.75]))) if len(finite) else 0.0


def _shown(name: str, outcome: Outcome) -> str:
    return f"a failure ({outcome.status})" if outcome.failed else f"{name} {getattr(outcome, name)}"
