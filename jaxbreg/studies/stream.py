"""A study's results as they come: their progress, and their way into a folder."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from jaxbreg.config import InputError
from jaxbreg.studies import replicates
from jaxbreg.studies.folder import Folder
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.studies.run import CHECKED_REPLICATES, Block, Rows, Runner

WRITING_SHARE = 0.05  # of the time, at most, within a block
CHECK_SECONDS = 1  # for a setting, after its first replicate
SAME = 1e-5  # the relative change in a stored number that rounding may account for


def progress_bar(plan: Plan, done: int, delay: float) -> tqdm:
    return tqdm(
        total=plan.fits, initial=done, unit="fit", desc="study", mininterval=0.5, delay=delay
    )


def in_memory(runner: Runner, delay: float) -> Iterator[list[Outcome]]:
    """Every replicate in turn. The progress bar appears after `delay` seconds."""
    with progress_bar(runner.plan, 0, delay) as progress:
        for block in runner.blocks(0):
            for rows in runner.run(block):
                progress.update(sum(map(len, rows)))
                yield from rows


def into_folder(
    folder: Folder, runner: Runner, run: Callable[[Block], Iterable[Rows]], delay: float
) -> None:
    """Add the replicates that the folder lacks, from `run` of each of the runner's blocks."""
    with folder.growing() as (done, lines, append), progress_bar(runner.plan, lines, delay) as bar:
        waiting: list[str] = []

        def write() -> float:
            """When the next write is due."""
            began, text = time.monotonic(), "".join(waiting)
            waiting.clear()
            if text:
                append(text)
            return began + (time.monotonic() - began) / WRITING_SHARE

        for block in runner.blocks(done):
            due = 0.0
            try:
                for rows in run(block):
                    waiting.append(replicates.as_text(runner.plan, done, rows))
                    done += len(rows)
                    due = write() if time.monotonic() >= due else due
                    bar.update(sum(map(len, rows)))
            finally:
                write()


def recompute_some(folder: Folder, runner: Runner) -> None:
    """Refuse the folder unless some stored replicates of each setting come out the same again.

    Those are the first few, as time allows, and the one with most failures.
    """
    plan, stored = runner.plan, folder.stored()
    for index in range(len(plan.settings)):
        own, room = enumerate(itertools.islice(stored, plan.replicates)), runner.room(index)
        if not (first := list(itertools.islice(own, min(CHECKED_REPLICATES, room)))):
            return
        worst = max(itertools.chain(first, own), key=lambda one: sum(f.failed for f in one[1]))
        again = itertools.chain.from_iterable(runner.run(Block(index, 0, len(first), room)))
        deadline = None
        for (replicate, before), now in zip(first, again, strict=True):
            _require_same(folder, plan, index, replicate, before, now)
            if time.monotonic() > (deadline := deadline or time.monotonic() + CHECK_SECONDS):
                break
        if worst[0] > replicate:
            ((now,),) = runner.run(Block(index, worst[0], 1, room))
            _require_same(folder, plan, index, *worst, now)


def _require_same(
    folder: Folder, plan: Plan, setting: int, replicate: int, before: Any, now: list[Outcome]
) -> None:
    for labels, old, new in zip(plan.settings[setting].labels, before, now, strict=True):
        if changed := [name for name in plan.columns.values() if _differs(name, old, new)]:
            cell = ", ".join(map("=".join, zip(plan.label_names, labels, strict=True)))
            raise InputError(
                f"{folder.path} holds the results of other code: for {cell}, replicate "
                f"{replicate} had {_shown(changed[0], old)}, and now has "
                f"{_shown(changed[0], new)}. Its draw or estimator has changed, or uses "
                f"random numbers without a seed. Choose a new {folder.option}."
            )


def _differs(name: str, old: Outcome, new: Outcome) -> bool:
    a, b = getattr(old, name), getattr(new, name)
    if name == "status":  # an error's text may hold an address or a time
        return False
    return not (math.isclose(a, b, rel_tol=SAME) or (math.isnan(a) and math.isnan(b)))


def _shown(name: str, outcome: Outcome) -> str:
    return f"a failure ({outcome.status})" if outcome.failed else f"{name} {getattr(outcome, name)}"
