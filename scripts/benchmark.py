"""Speed of jaxbreg against scripts/scipy_baseline.py, side by side, in float64.

    python scripts/benchmark.py [batch] [table]

Run it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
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
SCORES = [
    (jb.DensityPower(1), baseline.power),
    (jb.DensityPower(3), baseline.power),
    (jb.PseudoSpherical(3), baseline.spherical),
]


def timed(fn, *arguments):
    began = time.perf_counter()
    result = jax.block_until_ready(fn(*arguments))
    return time.perf_counter() - began, result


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
        rng = np.random.default_rng(n)
        xs, ys = (rng.normal(mean, 1, (REPLICATES, n)) for mean in (0, 1))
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


def fresh_process(*arguments):
    """Seconds and peak gigabytes of a Python command with no compile cache."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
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
    """All of Table 1, with imports and compilation."""
    with tempfile.TemporaryDirectory() as out:
        ours, memory = fresh_process("-m", "jaxbreg", "study", "configs/table1.toml", "--out", out)
    theirs, _ = fresh_process("scripts/scipy_baseline.py")
    print(f"Table 1: SciPy {theirs:.0f} s, jaxbreg {ours:.1f} s, ratio {theirs / ours:.1f}", end="")
    print(f" (target 4), peak memory {memory:.2f} GB (target under 2)\n")
    return theirs / ours >= 4 and memory < 2


if __name__ == "__main__":
    # The table goes first: a child's peak memory starts from that of this process.
    benchmarks = {"table": table, "batch": batch}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help="table or batch; both by default")
    names = parser.parse_args().names or benchmarks
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    print(f"jax {jax.__version__}, {os.cpu_count()} cores\n")
    met = [run() for name, run in benchmarks.items() if name in names]
    sys.exit(not all(met))
