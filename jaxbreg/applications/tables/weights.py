"""`jaxbreg weights`."""

import warnings
from pathlib import Path

from jaxbreg.applications.tables.messages import note, printable
from jaxbreg.applications.tables.options import key
from jaxbreg.applications.tables.pairing import Pair
from jaxbreg.applications.tables.writing import write
from jaxbreg.estimators.importance_weights import importance_weights


def weights(pair: Pair, cap: float | str | None, seed: int, out: Path) -> None:
    source, target = pair.tables
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # the result's note is printed below
        found = importance_weights(
            source=source, target=target, columns=pair.columns, cap=cap, seed=seed
        )
    name, taken = "weight", set(map(key, pair.source.names))
    while key(name) in taken:
        name = "importance_" + name
    write(pair.source, name, found.weights, out)

    print(
        f"Effective sample size {found.effective_size:,.0f} of {source.rows:,} rows, largest "
        f"weight {found.weights.max():.3g}\n"
        f"The source does not cover {found.uncovered:.1%} of the target.\n\n"
        "Standardised mean differences"
    )
    width = max(len(printable(column)) for column in ["column", *found.balance])
    print(f"{'column':{width}}  before   after")
    for column, (before, after) in found.balance.items():
        print(f"{printable(column):{width}}  {before:6.3f}  {after:6.3f}")
    note(f"wrote {out}, with the weights in the column {name!r}")
    if found.note:
        note(f"warning: {found.note}")
