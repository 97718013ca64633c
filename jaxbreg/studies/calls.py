"""Estimators that do not trace, called once a replicate, and in threads while that is safe.

Threads work in rounds. A round counts only if it changed no state and reproduced a replicate of
the round before. Otherwise it is run again on one thread, and so is all that follows.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Sequence

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.batch.cores import cores, map_in_threads
from jaxbreg.studies.batched import TURNS
from jaxbreg.studies.outcome import Outcome, same_numbers
from jaxbreg.studies.state import own_state, random_state, spare_random_numbers

FIRST_ROUND = 8  # It is the same on any machine, so that one that is dropped has the same effects.
ROUND_SECONDS = 5  # Rounds grow until each takes this long.
QUICK_SECONDS = 1e-3  # Threads would only slow a replicate that takes less.

Replicate = Callable[[int], list[Outcome]]


def call_in_threads(
    replicate: Replicate, count: int, estimators: Sequence[object]
) -> Iterator[list[list[Outcome]]]:
    """`replicate` of each index below `count`, some at a time, as one thread would give them."""
    # The first call may only fill a cache, as a data frame's does, so a second is watched too.
    done, size, is_safe = 0, FIRST_ROUND, False
    while not is_safe and done < min(count, 2):
        last, is_safe = _watched(replicate, done, estimators)
        done += 1
        yield [last]
    while is_safe and done < count:
        indices, began = range(done - 1, min(done + size, count)), time.monotonic()
        if not (results := _round(replicate, indices, estimators, last)):
            break
        yield results
        done, last, each = indices.stop, results[-1], (time.monotonic() - began) / len(indices)
        if each < QUICK_SECONDS:
            break
        size = max(FIRST_ROUND * cores(), min(4 * size, int(ROUND_SECONDS / each)))
    for index in range(done, count):
        yield [replicate(index)]


def call_on_worker(
    replicate: Replicate, count: int, estimators: Sequence[object]
) -> Iterator[list[list[Outcome]]]:
    """The same on one thread of an executor, whose other threads may be running other blocks."""
    first, is_safe = _watched(replicate, 0, estimators)
    if is_safe:
        yield [first, *map(replicate, range(1, count))]
        return
    with TURNS:
        if not same_numbers(replicate(0), first):
            raise ValueError(
                "An estimator gave two results for the same data, so an executor's blocks would "
                "repeat its random numbers or lose their seed. Seed them inside each call."
            )
        results = [first, *map(replicate, range(1, count))]
    yield results


def _watched(
    replicate: Replicate, index: int, estimators: Sequence[object]
) -> tuple[list[Outcome], bool]:
    """One replicate, and whether it ran without touching any state."""
    with TURNS:
        before = own_state(estimators)
        with spare_random_numbers(), one_blas_thread():
            seeded, outcomes = random_state(), replicate(index)
            is_random = random_state() != seeded
        if is_random:
            return replicate(index), False
        return outcomes, before is not None and own_state(estimators) == before


def _round(
    replicate: Replicate, indices: range, estimators: Sequence[object], first: list[Outcome]
) -> list[list[Outcome]]:
    """The replicates after the `first`, which is run again, or none if threads proved unsafe."""
    is_first_round, glimpses = indices.start < FIRST_ROUND, set()

    def glimpsing(index: int) -> list[Outcome]:
        outcomes = replicate(index)
        if is_first_round:  # Other calls are under way, so even state that they restore shows.
            glimpses.add((own_state(estimators), random_state()))
        return outcomes

    before = own_state(estimators)
    # `catch_warnings` is itself unsafe, so threads that use it can leave their filters behind.
    with spare_random_numbers(), one_blas_thread(), warnings.catch_warnings():
        seeded = random_state()
        again, *results = map_in_threads(glimpsing, indices)
        is_random = random_state() != seeded
    has_changed, differs = own_state(estimators) != before, not same_numbers(again, first)
    # The global generators have been restored, but nothing else can be.
    if has_changed or (differs and not is_random and not is_first_round):
        warnings.warn(
            "An estimator turned out to keep state only after it had run in threads, so results "
            "may differ from one thread's. Create that state inside each call.",
            RuntimeWarning,
            stacklevel=2,
        )
    return [] if is_random or has_changed or differs or glimpses - {(before, seeded)} else results
