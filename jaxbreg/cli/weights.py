"""`jaxbreg weights`: write a table's rows with the weights that make it match another."""

import argparse
import warnings

from jaxbreg.config import InputError
from jaxbreg.data.inputs import encoded
from jaxbreg.estimators.fitted import left_out_remark
from jaxbreg.estimators.weights.importance_weights import importance_weights
from jaxbreg.tables.files.samples import chosen_columns, read_samples
from jaxbreg.tables.files.source import Reading, name_key
from jaxbreg.tables.files.writing import check_output, write_with_column
from jaxbreg.tables.findings.finding import listed
from jaxbreg.tables.report.markup import as_text, table


def run_weights(options: argparse.Namespace, reading: Reading) -> int:
    paths = options.source, options.target
    check_output(options.out, paths, (".csv", ".tsv", ".parquet"))
    source, target = read_samples(paths, reading)
    for first, second in (source, target), (target, source):
        if lacking := [repr(name) for name in second.table if name not in first.table]:
            raise InputError(
                f"{first.name} has no column {listed(lacking)}. Use --ignore or --columns."
            )
    columns = chosen_columns([source], reading)
    # The estimator encodes them again, but its errors would not name the file.
    encoded({source.name: source.sample, target.name: target.sample}, columns)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # It is the note below.
        result = importance_weights(
            source=source.sample,
            target=target.sample,
            columns=columns,
            cap=options.cap,
            seed=options.seed,
        )
    if remark := left_out_remark([*source.left_out, *result.left_out]):
        reading.note(f"{remark}. Use --columns to choose.")
    name, taken = "weight", set(map(name_key, source.names))
    while name_key(name) in taken:
        name = "importance_" + name
    write_with_column(source, name, result.weights, options.out)

    size = f"{source.size:,.0f} observations" if source.are_counts else f"{len(source.rows):,} rows"
    balance = [(column, f"{a:.3f}", f"{b:.3f}") for column, (a, b) in result.balance.items()]
    print(
        f"Effective sample size {result.effective_size:,.0f} of {size}, largest "
        f"weight {result.weights.max():.3g}\n"
        f"The source does not cover {result.uncovered:.1%} of the target.\n\n"
        "Standardised mean differences\n"
        + as_text(table("columns", ["column", "before", "after"], balance))
    )
    reading.note(f"wrote {options.out}, with the weights in the column {name!r}")
    if source.weights is not None:
        reading.note("they include the source's own weights, and have mean 1")
    if result.note:
        reading.note(f"warning: {result.note}")
    return 0
