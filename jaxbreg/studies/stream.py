"""Run a whole study: its blocks in turn, their progress, and their way into a folder."""

import contextlib
import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

from tqdm import tqdm

from jaxbreg.config import InputError
from jaxbreg.studies.executors import blocks_on
from jaxbreg.studies.folder import Folder
from jaxbreg.studies.outcome import Outcome
from jaxbreg.studies.plan import Plan
from jaxbreg.studies.run import CHECKED_REPLICATES, Block, Runner
from jaxbreg.studies.summary import Tally, tally_cells

WRITING_SHARE = 0.05  # Within a block, writing takes at most this share of the time.
RECOMPUTE_SECONDS = 1  # Each setting gets this long, after its first replicate.
RECOMPUTED_TOLERANCE = 1e-5  # Rounding may account for this relative change in a stored number.


def run_study(
    plan: Plan, folder: Folder | None, executor: Executor | None, quiet_seconds: float
) -> list[Tally]:
    """Tally every cell, running only the replicates that the folder lacks.

    Args:
        quiet_seconds: how long to wait before showing progress.
    """
    runner = Runner(plan)
    if folder is None:
        replicates: list[list[Outcome]] = []
        _run_blocks(runner, executor, 0, replicates.extend, quiet_seconds)
        return tally_cells(plan, replicates)
    with folder.claimed():
        if folder.code_may_change:
            _check_code(folder, runner)
        if not folder.is_whole:
            with folder.growing() as (done, append):
                _run_blocks(runner, executor, done, append, quiet_seconds)
        return folder.summarise()


def _run_blocks(
    runner: Runner,
    executor: Executor | None,
    done: int,
    append: Callable[[list[list[Outcome]]], None],
    delay: float,
) -> None:
    """Append each replicate after the first `done`, by the end of its block at the latest."""
    blocks = runner.blocks(done) if executor is None else blocks_on(executor, runner, done)
    total, initial = runner.plan.outcome_count(), runner.plan.outcome_count(done)
    bar = tqdm(total=total, initial=initial, unit="fit", desc="study", mininterval=0.5, delay=delay)
    with bar, contextlib.closing(blocks):
        for block in blocks:
            unwritten, due = [], 0.0
            try:
                for replicates in block:
                    unwritten += replicates
                    if (began := time.monotonic()) >= due:
                        # The list is emptied first, so that a failed write is not tried again.
                        writing, unwritten = unwritten, []
                        append(writing)
                        due = began + (time.monotonic() - began) / WRITING_SHARE
                    bar.update(sum(map(len, replicates)))
            finally:
                if unwritten:
                    append(unwritten)


def _check_code(folder: Folder, runner: Runner) -> None:
    """Refuse the results of other code, unless they are finished and from another release."""
    if not (change := next(_changes(folder, runner), None)):
        return
    message = f"{folder.path} holds the results of other code: {change}."
    if release := folder.other_release():
        message += f" They are from jaxbreg {release}, whose estimators may differ from these."
    else:
        message += " Its draw or estimator has changed, or uses random numbers without a seed."
    if not (release and folder.is_whole):
        raise InputError(f"{message} Choose a new {folder.option}.")
    advice = f"The stored results are returned. For new ones, choose a new {folder.option}."
    warnings.warn(f"{message} {advice}", stacklevel=4)


def _changes(folder: Folder, runner: Runner) -> Iterator[str]:
    """Compute some stored replicates of each setting again, and describe each that differs.

    Those are the first few, as time allows, and the one with most failures.
    """
    plan, stored = runner.plan, folder.stored()
    for setting in range(len(plan.settings)):
        numbered = enumerate(itertools.islice(stored, plan.replicates))
        capacity = runner.capacity(setting)
        if not (first := list(itertools.islice(numbered, min(CHECKED_REPLICATES, capacity)))):
            return
        worst, worst_outcomes = max(
            itertools.chain(first, numbered),
            key=lambda pair: sum(outcome.failed for outcome in pair[1]),
        )
        again = itertools.chain.from_iterable(runner.run(Block(setting, 0, len(first), capacity)))
        deadline = math.inf
        for (index, before), now in zip(first, again, strict=True):
            yield from _differences(plan, setting, index, before, now)
            deadline = min(deadline, time.monotonic() + RECOMPUTE_SECONDS)
            if time.monotonic() > deadline:
                break
        if worst > index:
            ((now,),) = runner.run(Block(setting, worst, 1, capacity))
            yield from _differences(plan, setting, worst, worst_outcomes, now)


def _differences(
    plan: Plan, setting: int, index: int, before: list[Outcome], now: list[Outcome]
) -> Iterator[str]:
    # A status is not compared, because an error's text may hold an address or a time.
    fields = [name for name in plan.columns.values() if name != "status"]
    for cell, old, new in zip(plan.settings[setting].cells, before, now, strict=True):
        if changed := [name for name in fields if _differ(getattr(old, name), getattr(new, name))]:
            labels = ", ".join(map("=".join, zip(plan.label_names, cell.labels, strict=True)))
            yield (
                f"for {labels}, replicate {index} had {_shown(changed[0], old)}, "
                f"and now has {_shown(changed[0], new)}"
            )


def _differ(old: float, new: float) -> bool:
    both_missing = math.isnan(old) and math.isnan(new)
    return not (both_missing or math.isclose(old, new, rel_tol=RECOMPUTED_TOLERANCE))


def _shown(name: str, outcome: Outcome) -> str:
    return f"a failure ({outcome.status})" if outcome.failed else f"{name} {getattr(outcome, name)}"
