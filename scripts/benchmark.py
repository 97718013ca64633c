"""Speed of jaxbreg against scripts/scipy_baseline.py, side by side, in float64.

    python scripts/benchmark.py [table] [long] [batch] [profile]

Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the baseline's fastest setting

import jax
import numpy as np
import scipy_baseline as baseline

import jaxbreg as jb
from jaxbreg.core.batch import chunk, fast, threaded

ROOT = Path(__file__).parents[1]
REPLICATES, ROUNDS = 200, 5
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
    print(f"geometric mean {mean:.1f} (target 20), least {min(ratios):.1f} (target 5)\n")
    return mean >= 20 and min(ratios) >= 5


def profile() -> bool:
    """Where a warm fit's time goes on one core. The confirming pass over the data is its floor."""
    jax.config.update("jax_enable_x64", True)
    stages, spent = ["on the summary", "confirming", "on the data"], Counter()

    def clocked(fn, name):
        def wrapped(*arguments):
            seconds, result = timed(fn, *arguments)
            spent[name or stages[arguments[3]]] += seconds
            return result

        return wrapped

    fill = chunk._fill
    with (
        patch.object(threaded, "map_in_threads", lambda fn, items, spare: list(map(fn, items))),
        patch.object(chunk, "_fill", clocked(lambda *a: list(fill(*a)), "summarising")),
        patch.object(fast, "_run_stage", clocked(fast._run_stage, None)),
    ):
        for n in 1000, 10_000:
            rounds = []
            for _ in range(2 * ROUNDS):
                spent.clear()
                arguments = SCORES[0][0], jb.GaussianDifference(), *paper_data(n)
                spent["all"] = timed(jb.fit_batch, *arguments)[0]
                rounds.append(dict(spent))
            best = min(rounds, key=lambda times: times["all"])
            parts = ", ".join(f"{name} {1e6 * s / REPLICATES:.0f}" for name, s in best.items())
            print(f"n = {n}, microseconds a fit: {parts}")
    return True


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
    print(f"no cache {cold:.1f} s, ratio {theirs / cold:.1f} (target 4), {memory:.2f} GB (under 2)")
    print(f"second run {cached:.1f} s, ratio {theirs / cached:.1f} (target 10)\n")
    return theirs / cold >= 4 and memory < 2 and theirs / cached >= 10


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
    benchmarks = {"table": table, "long": long, "batch": batch, "profile": profile}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {list(benchmarks)}, or all")
    names = parser.parse_args().names or benchmarks
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores\n")
    met = [run() for name, run in benchmarks.items() if name in names]
    sys.exit(not all(met))
