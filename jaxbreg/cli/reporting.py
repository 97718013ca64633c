"""What the reports of `jaxbreg compare` share."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from jaxbreg.tables.files.messages import printable


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    # Without a terminal, a bar still shows once the work has taken a while.
    with tqdm(
        desc="compare", delay=2, mininterval=1, leave=False, bar_format="{l_bar}{bar}| {elapsed}"
    ) as bar:

        def progress(done: int, steps: int) -> None:
            bar.total = steps
            bar.update(done - bar.n)

        yield progress


def print_report(
    report: dict[str, Any], lines: Callable[[dict[str, Any]], Iterable[str]], as_json: bool
) -> None:
    print(
        json.dumps(report, indent=2, allow_nan=False)
        if as_json
        else "\n".join(map(printable, lines(report)))
    )


def described(sample: dict[str, Any]) -> str:
    """From a `Part`'s summary."""
    sizes = {"counts": ", {:,.0f} observations", "sampling": ", effective size {:,.0f}", None: ""}
    size = sizes[sample.get("weights")].format(sample.get("size"))
    return f"{sample['name']}, {sample['rows']:,} rows{size}"


def reworded(note: str, x: str, y: str) -> str:
    """An estimator's note, with the command's names for the samples and for `groups=`."""
    for old, new in ("rows of x ", f"rows of {x} "), (" of y are ", f" of {y} are "):
        note = note.replace(old, new)
    return note.replace("with groups=.", "with --groups COLUMN.")
