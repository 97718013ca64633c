"""Change points' accuracy, false alarms and speed, beside published figures and ruptures.

    python scripts/benchmark_changes.py [NAME ...] [--runs N] [--seed N]

It exits with status 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import ruptures
from published_suite import CHANGES
from scipy import signal, spatial
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score

import jaxbreg as jb

RUNS, SEED = 200, 0
PENALTIES = 0.1, 0.15, 0.2, 0.3, 0.45, 0.6, 1  # the peer's, over log n


def rand_index(true, found, rows):
    labels = (np.searchsorted(changes, np.arange(rows), "right") for changes in (true, found))
    return adjusted_rand_score(*labels)


def joined(*segments):
    return np.concatenate(segments), np.cumsum([len(own) for own in segments])[:-1]


def classes(rng, load):
    """Laid end to end, each in a random order."""
    rows, labels = load(return_X_y=True)
    return joined(*(rng.permutation(rows[labels == own]) for own in np.unique(labels)))


def autoregressive(rng, shape, *slopes, noise=np.random.Generator.standard_normal):
    rows, columns = shape
    shocks = noise(rng, size=(rows + 500, columns))
    return signal.lfilter([1], [1, *-np.array(slopes)], shocks, axis=0)[500:]


def with_steps(noise, sizes):
    """Equally long segments, at these levels."""
    segments = np.array_split(noise, len(sizes))
    return joined(*(own + size for own, size in zip(segments, sizes, strict=True)))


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


def mean_indices(draw, runs):
    """Ours, and the peer's with the penalty that turns out best for this problem."""
    methods = jb.change_points, *(partial(kernel_peer, penalty=own) for own in PENALTIES)
    rng = np.random.default_rng(SEED)
    drawn = (draw(rng) for _ in range(runs))
    indices = [[rand_index(true, f(x), len(x)) for f in methods] for x, true in drawn]
    ours, *theirs = np.mean(indices, 0)
    return ours, max(theirs)


def published():
    problems = {name: (draw, best - 0.02) for name, (draw, best, _) in CHANGES.items()}
    for name, load in ("iris", datasets.load_iris), ("wine", datasets.load_wine):
        problems[name] = partial(classes, load=load), 0.97
    print(f"{'adjusted Rand index':22}jaxbreg ruptures  target")
    met = []
    for name, (draw, target) in problems.items():
        ours, theirs = mean_indices(draw, RUNS)
        print(f"{name:22}{ours:7.3f}{theirs:9.3f}{target:8.3f}", flush=True)
        met.append(ours >= target)
    return all(met)


def irregular(rng):
    levels = np.cumsum(rng.choice([-1, 1], 30) * rng.uniform(1.5, 3, 30))
    return joined(*(rng.normal(level, 1, rng.integers(20, 150)) for level in levels))


def ring(rng, n):
    angles = rng.uniform(0, 2 * np.pi, n)
    return np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.2, (n, 2))


def with_outliers(rng):
    series, changes = with_steps(rng.normal(size=600), [0, 1.2, 0])
    return np.where(rng.random(600) < 0.03, 1e4, series), changes


OTHERS = {
    "30 segments": irregular,
    "3% outliers": with_outliers,
    "Cauchy noise": lambda rng: with_steps(rng.standard_cauchy(900), [0, 1.5, 0]),
    "spread, t(3)": lambda rng: joined(*(s * rng.standard_t(3, 300) for s in (1, 2, 1))),
    "skew only": lambda rng: joined(*(s * (rng.gamma(2, size=400) - 2) for s in (1, -1))),
    "ring, then no tie": lambda rng: joined(ring(rng, 300), rng.permuted(ring(rng, 300), axis=0)),
    "counts": lambda rng: joined(*(rng.poisson(rate, 150) for rate in (0.3, 1, 3, 1.5))),
    "3 of 60 columns": lambda rng: with_steps(
        rng.normal(size=(450, 60)), [0, np.arange(60) < 3, 0]
    ),
    "10 rows in 3,000": lambda rng: joined(
        *(rng.normal(m, 1, n) for m, n in [(0, 2000), (3, 10), (0, 990)])
    ),
    "steps in AR(1), 0.6": lambda rng: with_steps(
        autoregressive(rng, (1200, 2), 0.6), [0, 2, 0, -2]
    ),
    "breast cancer": partial(classes, load=datasets.load_breast_cancer),
}


def others():
    """These have no published figure."""
    print(f"{'adjusted Rand index':22}jaxbreg ruptures")
    for name, draw in OTHERS.items():
        print("{:22}{:7.3f}{:9.3f}".format(name, *mean_indices(draw, RUNS // 4)), flush=True)
    return True


def table(rng):
    amounts = np.where(rng.random(500) < 0.2, np.nan, rng.lognormal(size=500))
    kinds, cities = rng.choice(["a", "b", None], 500), rng.zipf(1.5, 500).astype(str)
    days = pd.date_range("2020", periods=500)
    return pd.DataFrame({"when": days, "amount": amounts, "kind": kinds, "city": cities})


def normal(*shape):
    return lambda rng: rng.normal(size=shape)


NO_CHANGE = {
    **{f"normal, {n} x {d}": normal(n, d) for n, d in [(15, 1), (100, 1), (10_000, 1), (40, 3)]},
    **{f"normal, {n} x {d}": normal(n, d) for n, d in [(600, 5), (400, 20), (150, 150)]},
    "Cauchy": lambda rng: rng.standard_cauchy((800, 2)),
    "lognormal": lambda rng: rng.lognormal(0, 2, (300, 4)),
    "Dirichlet": lambda rng: rng.dirichlet(rng.uniform(0, 0.2, 20), 500),
    "mostly zeros": lambda rng: rng.exponential(size=(1000, 2)) * (rng.random((1000, 2)) < 0.05),
    "five values": lambda rng: rng.integers(5, size=400),
    "shuffled wine": lambda rng: rng.permutation(datasets.load_wine().data),
    "table with gaps": table,
    **{
        f"AR(1), {slope}, {n} x {d}": lambda rng, own=(n, d), a=slope: autoregressive(rng, own, a)
        for slope, n, d in [
            (0.2, 1000, 1),
            (0.5, 200, 1),
            (0.8, 300, 1),
            (0.95, 1000, 1),
            (0.7, 600, 8),
        ]
    },
    "AR(2), cycling": lambda rng: autoregressive(rng, (800, 1), 1.4, -0.6),
    "AR(1), skewed": lambda rng: autoregressive(
        rng, (800, 1), 0.7, noise=np.random.Generator.lognormal
    ),
    "random walk": lambda rng: rng.normal(size=1000).cumsum(),
}


def garch(rng):
    returns, variance = rng.normal(size=1000), 1
    for i in range(len(returns)):
        returns[i] *= variance**0.5
        variance = 0.05 + 0.1 * returns[i] ** 2 + 0.85 * variance
    return returns


# Stationary too, but hard to tell from a series with changes.
AMBIGUOUS = {
    "AR(1), 0.9, 100 x 1": lambda rng: autoregressive(rng, (100, 1), 0.9),
    "AR(1), 0.95, in noise": lambda rng: (
        normal(1000, 1)(rng) + 0.3 * autoregressive(rng, (1000, 1), 0.95)
    ),
    "GARCH(1, 1)": garch,
}


def false_alarms():
    print(f"{'share with a change':24}jaxbreg ruptures")
    rates = {}
    for name, draw in (NO_CHANGE | AMBIGUOUS).items():
        rng = np.random.default_rng(SEED)
        drawn = [draw(rng) for _ in range(RUNS)]
        rates[name] = np.mean([len(jb.change_points(own)) > 0 for own in drawn])
        theirs = (
            np.nan
            if draw is table
            else np.mean([len(kernel_peer(own)) > 0 for own in drawn[: 20_000 // len(drawn[0])]])
        )
        print(
            f"{name:24}{rates[name]:7.3f}{theirs:9.2f}{'  (no target)' * (name in AMBIGUOUS)}",
            flush=True,
        )
    return max(map(rates.get, NO_CHANGE)) <= 0.05


def long_series(rows, columns, changes):
    noise = np.random.default_rng(SEED).normal(size=(rows, columns))
    return with_steps(noise, np.arange(changes + 1) % 2)


def seconds(method, series):
    """Of the processor, since both methods use one core."""
    began = time.process_time()
    method(series)
    return time.process_time() - began


def speed():
    """PELT is quicker the more changes there are. The target is for 4 changes in 1 or 5 columns."""
    print("20,000 rows: columns changes  first call  later  ruptures  times faster")
    ratios = {}
    for case in (1, 0), (1, 4), (5, 0), (5, 4), (5, 9), (5, 39), (20, 4):
        program = (
            "from benchmark_changes import *\n"
            f"print(seconds(jb.change_points, long_series(20_000, *{case})[0]))"
        )
        first = float(
            subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent)
        )
        series = long_series(20_000, *case)[0]
        ours, theirs = (
            min(seconds(jb.change_points, series) for _ in range(3)),
            seconds(kernel_peer, series),
        )
        ratios[case] = theirs / first
        times = f"{first:12.3f}{ours:7.3f}{theirs:10.2f}{theirs / first:8.1f}, {theirs / ours:.1f}"
        print(f"{case[0]:20}{case[1]:8}{times}", flush=True)
    return min(ratios[1, 4], ratios[5, 4]) >= 5


def memory():
    peaks = []
    for rows in 100_000, 1_000_000:
        series, true = long_series(rows, 5, 9)
        tracemalloc.start()
        began, found = time.process_time(), jb.change_points(series)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        took, index = time.process_time() - began, rand_index(true, found, rows)
        print(f"{rows:9,} x 5: {took:.1f} s, {peaks[-1] / 1e6:.0f} MB, index {index:.4f}")
    return peaks[1] < 11 * peaks[0]


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (published, others, false_alarms, speed, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {list(benchmarks)}, or all")
    parser.add_argument("--runs", type=int, default=RUNS, help="of each problem")
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    RUNS, SEED = arguments.runs, arguments.seed
    if unknown := set(arguments.names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    missed = [name for name in arguments.names or benchmarks if not benchmarks[name]()]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
