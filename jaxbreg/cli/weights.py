"""`jaxbreg weights`."""

import warnings
from pathlib import Path

from jaxbreg.estimators.weights.importance_weights import importance_weights
from jaxbreg.tables.files.messages import note, printable
from jaxbreg.tables.files.options import key
from jaxbreg.tables.files.pairing import Pair
from jaxbreg.tables.files.parts import Parts
from jaxbreg.tables.files.writing import write


def weights(parts: Parts, cap: float | str | None, seed: int, out: Path) -> None:
    pair = Pair.of(parts)
    source, target = pair.samples
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the result's note is printed below
        found = importance_weights(
            source=source, target=target, columns=pair.columns, cap=cap, seed=seed
        )
    name, taken = "weight", set(map(key, parts.source.names))
    while key(name) in taken:
        name = "importance_" + name
    write(parts.source, name, found.weights, out)

    own = parts.reference.weights
    counted = (
        f"{own.size:,.0f} observations"
        if own and own.are_counts
        else f"{len(found.weights):,} rows"
    )
    print(
        f"Effective sample size {found.effective_size:,.0f} of {counted}, largest "
        f"weight {found.weights.max():.3g}\n"
        f"The source does not cover {found.uncovered:.1%} of the target.\n\n"
        "Standardised mean differences"
    )
    width = max(len(printable(column)) for column in ["column", *found.balance])
    print(f"{'column':{width}}  before   after")
    for column, (before, after) in found.balance.items():
        print(f"{printable(column):{width}}  {before:6.3f}  {after:6.3f}")
    note(f"wrote {out}, with the weights in the column {name!r}")
    if own:
        note("they include the source's own weights, and have mean 1")
    if found.note:
        note(f"warning: {found.note}")
