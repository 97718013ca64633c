"""Change points' accuracy, false alarms and speed, beside published figures and ruptures."""

import json
import os
import time
import tracemalloc
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import ruptures
from scipy import spatial
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import jaxbreg as jb
from scripts.benchmarks.harness import Target, in_fresh_process, main, timed
from scripts.problems import series as problems
from scripts.problems.published import CHANGES

PENALTIES = 0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 1  # the peer's, over log n


def rand_index(true, reported, rows):
    labels = (np.searchsorted(changes, np.arange(rows), "right") for changes in (true, reported))
    return adjusted_rand_score(*labels)


def kernel_peer(series, penalty=0.6):
    """PELT in C, on standardised columns, with the median width."""
    z = np.reshape(series, (len(series), -1))
    z = (z - z.mean(0)) / np.maximum(z.std(0), 1e-12)
    # Left to itself, ruptures takes the median of all n² distances.
    squares = spatial.distance.pdist(z[:: 1 + len(z) // 500], "sqeuclidean")
    search = ruptures.KernelCPD(
        "rbf", min_size=5, params={"gamma": 1 / np.median(squares[squares > 0])}
    )
    return search.fit(z).predict(pen=penalty * np.log(len(z)))[:-1]


def mean_indices(draw, runs, seed, peers):
    """Ours, and the peer's with the penalty that turns out best for this problem."""
    methods = [jb.change_points]
    if peers:
        methods += [partial(kernel_peer, penalty=penalty) for penalty in PENALTIES]
    rng = np.random.default_rng(seed)
    drawn = (draw(rng) for _ in range(runs))
    indices = [[rand_index(true, f(x), len(x)) for f in methods] for x, true in drawn]
    ours, *theirs = np.mean(indices, 0)
    return ours, max(theirs, default=np.nan)


def published(runs=200, seed=0, peers=True):
    cases = {name: (draw, best - 0.02) for name, (draw, best, _) in CHANGES.items()}
    for name, load in ("iris", datasets.load_iris), ("wine", datasets.load_wine):
        cases[name] = partial(problems.classes, load=load), 0.97
    print(f"{'adjusted Rand index':22}jaxbreg ruptures")
    for name, (draw, least) in cases.items():
        ours, theirs = mean_indices(draw, runs, seed, peers)
        print(f"{name:22}{ours:7.3f}{theirs:9.3f}")
        yield Target(name, ours, least=least)


def others(runs=200, seed=0, peers=True):
    """These have no published figure, and take a quarter of the runs."""
    print(f"{'adjusted Rand index':22}jaxbreg ruptures")
    for name, draw in problems.OTHERS.items():
        print("{:22}{:7.3f}{:9.3f}".format(name, *mean_indices(draw, runs // 4, seed, peers)))


def small_steps(runs=200, seed=0):
    rng, shares = np.random.default_rng(seed), []
    for name, draw in problems.SMALL_STEPS.items():
        found = [problems.share_found(jb.change_points, *draw(rng)) for _ in range(runs)]
        shares.append(np.mean(found))
        print(f"{name:22}{shares[-1]:7.2f}")
    yield Target("mean share of small steps found", np.mean(shares), least=0.85)


def false_alarms(runs=200, seed=0, peers=True):
    print(f"{'share with a change':24}jaxbreg ruptures")
    rates = {}
    for name, draw in (problems.NO_CHANGE | problems.AMBIGUOUS).items():
        rng = np.random.default_rng(seed)
        drawn = [draw(rng) for _ in range(runs)]
        rates[name], theirs = np.mean([len(jb.change_points(x)) > 0 for x in drawn]), np.nan
        if peers and draw is not problems.table:
            theirs = np.mean([len(kernel_peer(x)) > 0 for x in drawn[: 20_000 // len(drawn[0])]])
        remark = "  (no target)" if name in problems.AMBIGUOUS else ""
        print(f"{name:24}{rates[name]:7.3f}{theirs:9.2f}{remark}")
    yield Target("largest share", max(map(rates.get, problems.NO_CHANGE)), most=0.05)


def trends(runs=200, seed=0):
    rates = problems.alarm_rates(jb.change_points, np.random.default_rng(seed), runs)
    print(rates)
    yield Target("largest share with a false change", rates["false"].max(), most=0.07)
    yield Target("least share of steps found alone", rates["found"].min(), least=0.9)


def covering(marks, found, rows):
    """The mean overlap of each marked segment with its best match (van den Burg and Williams)."""

    def segments(changes):
        return list(pairwise(sorted({0, rows, *changes})))

    def overlap(a, b):
        both = max(0, min(a[1], b[1]) - max(a[0], b[0]))
        return both / (a[1] - a[0] + b[1] - b[0] - both)

    def covered(a):
        return (a[1] - a[0]) * max(overlap(a, b) for b in segments(found))

    return np.mean([sum(map(covered, segments(own))) / rows for own in marks])


def f1(marks, found, margin=5):
    """Precision is against all annotators, and recall against each. Row 0 counts as a change."""
    found, truths = {0, *found}, [{0, *own} for own in marks]

    def hits(truth):
        free = set(found)
        for row in sorted(truth):
            near = sorted((abs(row - own), own) for own in free if abs(row - own) <= margin)
            free -= {own for _, own in near[:1]}
        return len(found) - len(free)

    precision = hits(set().union(*truths)) / len(found)
    recall = np.mean([hits(truth) / len(truth) for truth in truths])
    return 2 * precision * recall / (precision + recall)


def mean_peer(table):
    """PELT for changes in the mean of the standardised series, at a penalty of 3 log n."""
    z = ((table - table.mean()) / table.std()).interpolate().to_numpy()
    return ruptures.KernelCPD("linear", min_size=1).fit(z).predict(pen=3 * np.log(len(z)))[:-1]


def marked():
    """MARKED_SERIES names a JSON file of {name: {"columns": [[...]], "marks": [[...]]}}."""
    if not (path := os.environ.get("MARKED_SERIES")):
        print("Set MARKED_SERIES to a file of marked series; see docs/changes.md.")
        return
    methods = {"jaxbreg": jb.change_points, "PELT": mean_peer, "no change": lambda table: []}
    rows = []
    for series in json.loads(Path(path).read_text()).values():
        table, marks = pd.DataFrame(np.array(series["columns"], float).T), series["marks"]
        for name, find in methods.items():
            found = find(table)
            rows.append((name, covering(marks, found, len(table)), f1(marks, found)))
    means = pd.DataFrame(rows, columns=["method", "covering", "F1"]).groupby("method").mean()
    print(means.round(3))
    yield Target("covering", means.covering["jaxbreg"], least=0.6)
    yield Target("F1", means.F1["jaxbreg"], least=0.7)


def long_series(rows, columns, changes, seed):
    noise = np.random.default_rng(seed).normal(size=(rows, columns))
    return problems.with_steps(noise, np.arange(changes + 1) % 2)


def processor_seconds(method, *shape):
    """Both methods use one core."""
    return timed(method, long_series(*shape)[0], clock=time.process_time)[1]


def our_seconds(*shape):
    return processor_seconds(jb.change_points, *shape)


def speed(rows=20_000, seed=0):
    """PELT is quicker the more changes there are, so only a few changes have a target."""
    print(f"{rows:6,} rows: columns changes  first call  later  ruptures  times faster")
    for columns, changes in (1, 0), (1, 4), (5, 0), (5, 4), (5, 9), (5, 39), (20, 4):
        shape = rows, columns, changes, seed
        first = in_fresh_process(our_seconds, *shape)
        ours = min(our_seconds(*shape) for _ in range(3))
        theirs = processor_seconds(kernel_peer, *shape)
        times = f"{first:12.3f}{ours:7.3f}{theirs:10.2f}{theirs / first:8.1f}, {theirs / ours:.1f}"
        print(f"{columns:20}{changes:8}{times}")
        if changes == 4 and columns <= 5:
            yield Target(f"times faster, first call, {columns} columns", theirs / first, least=5)


def memory(rows=100_000, seed=0):
    peaks = []
    for length in rows, 10 * rows:
        series, true = long_series(length, 5, 9, seed)
        tracemalloc.start()
        changes, seconds = timed(jb.change_points, series, clock=time.process_time)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        index = rand_index(true, changes, length)
        print(f"{length:9,} x 5: {seconds:.1f} s, {peaks[-1] / 1e6:.0f} MB, index {index:.4f}")
    yield Target("growth of the memory", peaks[1] / peaks[0], most=11)


if __name__ == "__main__":
    main(published, others, small_steps, false_alarms, trends, marked, speed, memory)
