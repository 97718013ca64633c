"""Speed of jaxbreg and of its peers, side by side, in float64.

    python scripts/benchmark.py [table] [long] [groups] [calls] [peers] [batch]

Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the baseline's fastest setting

import jax
import numpy as np
import scipy_baseline as baseline

import jaxbreg as jb

ROOT = Path(__file__).parents[1]
REPLICATES, ROUNDS = 200, 5
PEER_TASKS = [
    *("logistic_1d", "logistic_3d", "logistic_10d", "power_ratio_3d"),
    *("difference_2d", "difference_3d", "difference_1d_bfgs", "own_model_1d"),
]
SCORES = [
    (jb.DensityPower(1), baseline.power),
    (jb.DensityPower(3), baseline.power),
    (jb.PseudoSpherical(3), baseline.spherical),
]


def timed(fn, *arguments):
    began = time.perf_counter()
    result = jax.block_until_ready(fn(*arguments))
    return time.perf_counter() - began, result


def paper_data(n):
    rng = np.random.default_rng(n)
    return [rng.normal(mean, 1, (REPLICATES, n)) for mean in (0, 1)]


def scipy_batch(loss, alpha, xs, ys):
    with np.errstate(all="ignore"):
        return [
            baseline.normal_l1(
                baseline.solve(loss, baseline.robust_start(x, y), *baseline.pooled(x, y), alpha)
            )
            for x, y in zip(xs, ys, strict=True)
        ]


def batch() -> bool:
    """Warm `fit_batch`, starts included. The two take turns, so that drift affects both."""
    jax.config.update("jax_enable_x64", True)
    print("score                        n  SciPy fits/s  jaxbreg fits/s  ratio  failed  L1 gap")
    ratios = []
    for n in 1000, 10_000:
        xs, ys = paper_data(n)
        for score, loss in SCORES:
            arguments = score, jb.GaussianDifference(), xs, ys
            fits = jb.fit_batch(*arguments)
            ours, theirs, their_l1 = 0.0, 0.0, []
            for part in np.split(np.arange(REPLICATES), ROUNDS):
                seconds, l1 = timed(scipy_batch, loss, score.alpha, xs[part], ys[part])
                theirs, their_l1 = theirs + seconds, their_l1 + l1
                ours += timed(jb.fit_batch, *arguments)[0] / ROUNDS
            ratios.append(theirs / ours)
            print(
                f"{score!s:24}{n:6}{REPLICATES / theirs:14.0f}{REPLICATES / ours:16.0f}"
                f"{ratios[-1]:7.1f}{np.sum(~fits.converged):8}"
                f"{np.nanmedian(np.abs(fits.l1 - np.array(their_l1))):8.0e}"
            )
    mean = np.exp(np.mean(np.log(ratios)))
    print(f"geometric mean {mean:.1f} (target 18), least {min(ratios):.1f} (target 5)\n")
    return mean >= 18 and min(ratios) >= 5


def peers() -> bool:
    """The eight batches of scripts/batch_peers.py, each in a fresh process."""
    rows = [json.loads(output(__file__, "--task", name)) for name in PEER_TASKS]
    print("task                 jaxbreg fits/s  peer fits/s  ratio  compiling  peer's     gap")
    for name, ((ours, theirs), (first, their_first), gap) in zip(PEER_TASKS, rows, strict=True):
        print(
            f"{name:20}{ours:15.0f}{theirs:13.0f}{ours / theirs:7.1f}"
            f"{first:11.1f}{their_first:8.1f}{gap:8.0e}"
        )
    ratios = [ours / theirs for (ours, theirs), *_ in rows]
    mean, extra = np.exp(np.mean(np.log(ratios))), max(a - b for _, (a, b), _ in rows)
    print(f"geometric mean {mean:.1f} (target 8), least {min(ratios):.1f} (target 2)")
    print(f"compiling takes up to {extra:.1f} s longer than the peer's (target 2.5)\n")
    return mean >= 8 and min(ratios) >= 2 and extra <= 2.5 and max(r[2] for r in rows) <= 1e-4


def one_task(name):
    import batch_peers

    (task,) = (t for t in batch_peers.tasks(np.random.default_rng(0)) if t.name == name)
    print(json.dumps([np.asarray(part).tolist() for part in batch_peers.measure(task)]))


def calls() -> bool:
    """Single calls, first and warm, each size in a fresh process. There is no peer."""
    for rows, columns in itertools.product((200, 200_000), (1, 10)):
        print(output("scripts/time_calls.py", str(rows), str(columns)))
    return True


def groups() -> bool:
    """Peak memory of eager fits to 10 and to 1,000 different row counts."""
    program = """
import sys, numpy as np, jaxbreg as jb
x, y = np.random.default_rng(0).normal([[0], [1]], 1, (2, 1100))
for n in range(100, 100 + int(sys.argv[1])):
    assert jb.fit(jb.Logistic(), jb.ExpQuadraticRatio(), x[:n], y[: 1200 - n]).converged
"""
    (_, few), (seconds, many) = (fresh_process("-c", program, count) for count in ("10", "1000"))
    print(
        f"1,000 row counts: {seconds:.1f} s, {many / few:.2f} times the memory of 10 (under 1.1)\n"
    )
    return many / few < 1.1


def output(*arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=ROOT, text=True)


def fresh_study(config, *options, cache=""):
    with tempfile.TemporaryDirectory() as out:
        command = "-m", "jaxbreg", "study", str(config), "--out", out, *options
        return fresh_process(*command, XDG_CACHE_HOME=cache)


def fresh_process(*arguments, **variables):
    """Seconds and peak gigabytes of a Python command."""
    environment = os.environ | variables
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    began = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {' '.join(arguments)} failed")
    kilobyte = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - began, usage.ru_maxrss * kilobyte / 1e9


def table() -> bool:
    """All of Table 1, with imports and compilation, timed before and after SciPy's."""
    config = "configs/table1.toml"
    with tempfile.TemporaryDirectory() as cache:
        fresh_study(config, cache=cache)
        before = fresh_study(config, "--no-cache"), fresh_study(config, cache=cache)
        theirs, _ = fresh_process("scripts/scipy_baseline.py")
        after = fresh_study(config, cache=cache), fresh_study(config, "--no-cache")
    (cold, memory), (cached, _) = np.mean([before, after[::-1]], 0)
    print(f"Table 1: SciPy {theirs:.0f} s")
    print(f"no cache {cold:.1f} s, ratio {theirs / cold:.1f} (target 6), {memory:.2f} GB (under 2)")
    print(f"second run {cached:.1f} s, ratio {theirs / cached:.1f} (target 10)\n")
    return theirs / cold >= 6 and memory < 2 and theirs / cached >= 10


def long() -> bool:
    """One estimator on 100,000 and on 1,000,000 replicates, with a warm compile cache."""
    text, runs = (ROOT / "configs/million.toml").read_text(), []
    with tempfile.TemporaryDirectory() as scratch:
        for count in 1, 100_000, 1_000_000:
            config = Path(scratch, "study.toml")
            config.write_text(text.replace("1_000_000", str(count)))
            runs.append(fresh_study(config, cache=scratch))
            print(f"{count:9} replicates: {runs[-1][0]:.1f} s, {runs[-1][1]:.2f} GB")
    growth = runs[2][0] / runs[1][0]
    print(f"time grows {growth:.1f} times (target 8 to 12), memory target under 2 GB\n")
    return 8 <= growth <= 12 and max(memory for _, memory in runs) < 2


if __name__ == "__main__":
    # Studies go first: a child's peak memory starts from that of this process.
    benchmarks = {run.__name__: run for run in (table, long, groups, calls, peers, batch)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {list(benchmarks)}, or all")
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        sys.exit(one_task(options.task))
    names = options.names or benchmarks
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores\n")
    met = [run() for name, run in benchmarks.items() if name in names]
    sys.exit(not all(met))
