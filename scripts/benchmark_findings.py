"""`jb.compare`'s findings on halves of real tables, beside evidently's default drift report.

    python scripts/benchmark_findings.py [--tables 30] [--seed 10] [--part 1]

The findings were developed on part 0 of the tables, so change nothing to suit part 1. Time it on an
idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import collections
import os
import sys
import time
import warnings

import numpy as np
import planted_faults

import jaxbreg as jb

os.environ["DO_NOT_TRACK"] = "1"  # turns off evidently's telemetry

NULLS = 4  # pairs of halves of each table


def by_evidently(x, y):
    """The columns that the report calls drifted, and whether it calls the whole table so."""
    from evidently import Report
    from evidently.presets import DataDriftPreset

    with warnings.catch_warnings(action="ignore"):
        report = Report([DataDriftPreset()]).run(current_data=y, reference_data=x)
    whole, *columns = report.dict()["metrics"]
    drifted = set()
    for metric in columns:
        config, value = metric["config"], metric["value"]
        is_pvalue = "p_value" in config["method"]
        if value < config["threshold"] if is_pvalue else value >= config["threshold"]:
            drifted.add(config["column"])
    assert len(drifted) == whole["value"]["count"], "the report is not read as it means"
    return drifted, whole["value"]["share"] >= whole["config"]["drift_share"]


def timed(fn, *arguments):
    began = time.perf_counter()
    return fn(*arguments), time.perf_counter() - began


def trials(count, part, seed):
    """Each fault's name, x, y, and what was planted, which is None for plain halves."""
    rng = np.random.default_rng(seed)
    for _, table in planted_faults.tables(count, part):
        for fault in [*["none"] * NULLS, *planted_faults.FAULTS]:
            x, y, spare = planted_faults.halves(table, rng)
            if fault == "none":
                yield fault, x, y, None
            elif planted := planted_faults.FAULTS[fault](y, spare, rng):
                yield fault, x, planted.y, planted


def main(tables, seed, part):
    results, seconds = collections.defaultdict(list), []
    for fault, x, y, planted in trials(tables, part, seed):
        found, ours = timed(lambda x, y: jb.compare(x, y).findings, x, y)
        try:
            (drifted, whole), theirs = timed(by_evidently, x, y)
            seconds.append((ours, theirs))
        except ValueError as error:
            print(f"evidently failed: {error}")
            drifted, whole = set(), False
        if planted is None:
            results[fault].append([bool(found), bool(found), bool(drifted), whole])
            continue
        right = [any(map(own, found[:1])) for own in (planted.is_described_by, planted.is_named_by)]
        results[fault].append([*right, bool(drifted & planted.columns), whole])
    print("For a fault: the share in which the first finding describes it, and names its column;")
    print("in which evidently flags that column, and the table. For none: any finding or flag.")
    print(f"{'fault':12}{'trials':>7}{'described':>11}{'named':>7}{'column':>8}{'table':>7}")
    results["all faults"] = [one for k, own in results.items() if k != "none" for one in own]
    rates = {fault: np.mean(own, 0) for fault, own in results.items()}
    for fault in filter(rates.__contains__, ["none", *planted_faults.FAULTS, "all faults"]):
        row = "{:11.1%}{:7.1%}{:8.1%}{:7.1%}".format(*rates[fault])
        print(f"{fault:12}{len(results[fault]):7}{row}")
    ours, theirs = np.median(seconds, 0)
    print(f"median time: all of compare {ours:.2f} s, evidently {theirs:.2f} s")
    print("targets: any finding in at most 5% of plain halves; each fault described in 90%")
    return [k for k, own in rates.items() if (own[0] > 0.05 if k == "none" else own[0] < 0.9)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", type=int, default=30)
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument("--part", type=int, default=1, choices=(0, 1))
    missed = main(**vars(parser.parse_args()))
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
