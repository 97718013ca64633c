"""A study's results as they come: their progress, and their way into a folder."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator

from tqdm import tqdm

from jaxbreg.applications.config import InputError
from jaxbreg.applications.study import replicates
from jaxbreg.applications.study.folder import Folder
from jaxbreg.applications.study.outcome import Outcome
from jaxbreg.applications.study.plan import Plan
from jaxbreg.applications.study.run import Block, Rows, Runner

WRITING_SHARE = 0.05  # of the time, at most, within a block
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
    """Refuse the folder unless one stored replicate of each setting comes out the same again."""
    plan, stored = runner.plan, folder.stored()
    for index, setting in enumerate(plan.settings):
        own = enumerate(itertools.islice(stored, plan.replicates))
        # A failure shows less of the code than a number does.
        chosen = min(own, key=lambda one: sum(found.failed for found in one[1]), default=None)
        if chosen is None:
            return
        replicate, before = chosen
        ((now,),) = runner.run(Block(index, replicate, 1, runner.room(index)))
        for labels, old, new in zip(setting.labels, before, now, strict=True):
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
