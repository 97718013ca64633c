"""The speed of the engine and of its peers, side by side, in float64."""

import itertools
import os
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the baseline's fastest setting

import jax
import numpy as np

import jaxbreg as jb
from scripts.benchmarks import scipy_baseline as baseline
from scripts.benchmarks.harness import ROOT, Target, in_fresh_process, main, python, timed

ROUNDS = 5
BOOTSTRAP_POINTS = 4_000_000  # a long sample gets fewer than 200 replicates
PEER_TASKS = [
    *("logistic_1d", "logistic_3d", "logistic_10d", "power_ratio_3d"),
    *("difference_2d", "difference_3d", "difference_1d_bfgs", "own_model_1d"),
]
SCORES = [
    (jb.DensityPower(1), baseline.power),
    (jb.DensityPower(3), baseline.power),
    (jb.PseudoSpherical(3), baseline.spherical),
]
# The score, the model, rows, columns and replicates.
STUDIES = {
    "difference, 1,000 rows": (jb.DensityPower(1), jb.GaussianDifference(), 1000, 1, 2000),
    "difference, 10,000 rows": (jb.DensityPower(1), jb.GaussianDifference(), 10_000, 1, 500),
    "ratio, 1,000 rows": (jb.Logistic(), jb.ExpQuadraticRatio(), 1000, 1, 2000),
    "ratio, 3 columns": (jb.Logistic(), jb.ExpQuadraticRatio(), 1000, 3, 500),
}


def geometric_mean(ratios):
    return np.exp(np.mean(np.log(ratios)))


def scipy_batch(loss, alpha, xs, ys):
    with np.errstate(all="ignore"):
        return [
            baseline.normal_l1(
                baseline.solve(loss, baseline.robust_start(x, y), *baseline.pooled(x, y), alpha)
            )
            for x, y in zip(xs, ys, strict=True)
        ]


def batch(replicates=200):
    """Warm `fit_batch`, starts included. The two take turns, so that drift affects both."""
    jax.config.update("jax_enable_x64", True)
    print("score                        n  SciPy fits/s  jaxbreg fits/s  ratio  failed  L1 gap")
    ratios = []
    for n in 1000, 10_000:
        rng = np.random.default_rng(n)
        xs, ys = (rng.normal(mean, 1, (replicates, n)) for mean in (0, 1))
        for score, loss in SCORES:
            arguments = score, jb.GaussianDifference(), xs, ys
            fits = jb.fit_batch(*arguments)
            ours, theirs, their_l1 = 0.0, 0.0, []
            for part in np.array_split(np.arange(replicates), ROUNDS):
                l1, seconds = timed(scipy_batch, loss, score.alpha, xs[part], ys[part])
                theirs, their_l1 = theirs + seconds, their_l1 + l1
                ours += timed(jb.fit_batch, *arguments)[1] / ROUNDS
            ratios.append(theirs / ours)
            print(
                f"{score!s:24}{n:6}{replicates / theirs:14.0f}{replicates / ours:16.0f}"
                f"{ratios[-1]:7.1f}{np.sum(~fits.converged):8}"
                f"{np.nanmedian(np.abs(fits.l1 - np.array(their_l1))):8.0e}"
            )
    yield Target("times faster, geometric mean", geometric_mean(ratios), least=30)
    yield Target("times faster, least", min(ratios), least=15)


def measure_task(name):
    from scripts.benchmarks import batch_peers  # which turns on float64

    return batch_peers.measure(batch_peers.task_named(name))


def peers():
    """The eight batches of batch_peers.py, each in a fresh process."""
    print("task                 jaxbreg fits/s  peer fits/s  ratio  compiling  peer's     gap")
    figures = []
    for name in PEER_TASKS:
        (ours, theirs), (first, their_first), gap = in_fresh_process(measure_task, name)
        figures.append((ours / theirs, first - their_first, gap))
        print(
            f"{name:20}{ours:15.0f}{theirs:13.0f}{ours / theirs:7.1f}"
            f"{first:11.1f}{their_first:8.1f}{gap:8.0e}"
        )
    ratios, compiling, gaps = np.transpose(figures)
    yield Target("times faster, geometric mean", geometric_mean(ratios), least=10)
    yield Target("times faster, least", ratios.min(), least=3.5)
    yield Target("seconds of compiling beyond the peer's", compiling.max(), most=1.9)
    yield Target("gap between the answers", gaps.max(), most=1e-4)


def measure_calls(rows, columns):
    """The first and the warm seconds of each call, for a logistic ratio of two normals."""
    jax.config.update("jax_enable_x64", True)
    x, y = np.random.default_rng(0).normal(size=(2, rows, columns))
    method, samples = (jb.Logistic(), jb.ExpQuadraticRatio()), (0.9 * x + columns**-0.5, y)
    ridge, seconds = {"penalty": 1e-3}, {}  # 200 rows in 10 columns can be separable

    def measure(name, call):
        result, first = timed(call)
        seconds[name] = first, min(timed(call)[1] for _ in range(1 if first > 6 else 3))
        return result

    fit = measure("fit", lambda: jb.fit(*method, *samples, **ridge))
    measure("uncertainty", lambda: jb.uncertainty(*method, fit, *samples, **ridge))
    measure("row_influence", lambda: jb.row_influence(*method, fit, *samples, **ridge))
    count = min(200, BOOTSTRAP_POINTS // rows)
    measure(
        f"bootstrap of {count}", lambda: jb.bootstrap(*method, *samples, replicates=count, **ridge)
    )
    measure("sweep of 3", lambda: jb.sweep(*method, *samples, penalty=[1e-3, 1e-2, 1e-1]))
    return seconds


def calls():
    """Single calls, first and warm, each size in a fresh process. There is no peer."""
    for rows, columns in itertools.product((200, 200_000), (1, 10)):
        for name, (first, warm) in in_fresh_process(measure_calls, rows, columns).items():
            print(f"{rows:7} x {columns:2}  {name:17} {first:6.1f} s, then {warm:8.4f} s")


def measure_study(name, route):
    """The seconds of the first call and of the best of three more, and the mean L1."""
    jax.config.update("jax_enable_x64", True)
    score, model, rows, columns, replicates = STUDIES[name]

    def draw(key):
        x, y = jax.random.normal(key, (2, rows, columns))
        return x, y + 1

    def by_study():
        estimators = {"fit": lambda x, y: jb.fit(score, model, x, y)}
        return jb.study(draw, estimators, replicates=replicates).summary[0]["mean"]

    draw_each = jax.jit(jax.vmap(draw))

    def draw_all():
        return draw_each(jax.random.split(jax.random.key(0), replicates))

    def by_batch():
        return float(np.nanmean(jb.fit_batch(score, model, *(given or draw_all())).l1))

    given = list(map(np.asarray, draw_all())) if route == "given" else None
    runs = [timed(by_study if route == "study" else by_batch) for _ in range(4)]
    means, (first, *warm) = zip(*runs, strict=True)
    return first, min(warm), means[-1]


def study():
    """`jb.study`, which also draws its data and summarises, against `fit_batch`."""
    print(f"{'seconds, first and warm':26}{'study':>14}{'draw, fit_batch':>18}{'fit_batch':>14}")
    ratios, routes = [], ("study", "drawing", "given")
    for name in STUDIES:
        runs = np.array([in_fresh_process(measure_study, name, route) for route in routes])
        assert np.ptp(runs[:, 2]) < 0.01, "the routes disagree"
        ratios.append(runs[0, :2] / runs[1, :2])
        print(f"{name:24}" + "".join(f"{first:10.2f}{warm:6.2f}" for first, warm, _ in runs))
    for call, ratio in zip(("first", "warm"), np.max(ratios, 0), strict=True):
        yield Target(f"times as long as drawing and fit_batch, {call}", ratio, most=1.5)


def groups():
    """The peak memory of eager fits to 10 and to 1,000 different row counts."""
    program = """
import sys, numpy as np, jaxbreg as jb
x, y = np.random.default_rng(0).normal([[0], [1]], 1, (2, 1100))
for n in range(100, 100 + int(sys.argv[1])):
    assert jb.fit(jb.Logistic(), jb.ExpQuadraticRatio(), x[:n], y[: 1200 - n]).converged
"""
    few, many = (python("-c", program, count) for count in (10, 1000))
    print(f"1,000 row counts: {many.seconds:.1f} s")
    yield Target("times the memory of 10", many.gigabytes / few.gigabytes, most=1.1)


def run_config(config, *options, cache=""):
    with tempfile.TemporaryDirectory() as out:
        command = "-m", "jaxbreg", "study", config, "--out", out, *options
        return python(*command, XDG_CACHE_HOME=cache)


def table():
    """All of Table 1, with imports and compilation, timed before and after SciPy's."""
    config = "configs/table1.toml"
    with tempfile.TemporaryDirectory() as cache:
        run_config(config, cache=cache)
        cold, cached = [run_config(config, "--no-cache")], [run_config(config, cache=cache)]
        theirs = python(baseline.__file__).seconds
        cached.append(run_config(config, cache=cache))
        cold.append(run_config(config, "--no-cache"))
    first, second = (np.mean([run.seconds for run in runs]) for runs in (cold, cached))
    print(f"Table 1: SciPy {theirs:.0f} s, no cache {first:.1f} s, second run {second:.1f} s")
    yield Target("times faster, no cache", theirs / first, least=6)
    yield Target("times faster, second run", theirs / second, least=10)
    yield Target("gigabytes", np.mean([run.gigabytes for run in cold]), most=2)


def long():
    """One estimator on 100,000 and on 1,000,000 replicates, with a warm compile cache."""
    text, runs = (ROOT / "configs/million.toml").read_text(), []
    with tempfile.TemporaryDirectory() as scratch:
        for count in 1, 100_000, 1_000_000:
            config = Path(scratch, "study.toml")
            config.write_text(text.replace("1_000_000", str(count)))
            runs.append(run_config(config, cache=scratch))
            print(f"{count:9} replicates: {runs[-1].seconds:.1f} s, {runs[-1].gigabytes:.2f} GB")
    yield Target("growth of the time", runs[2].seconds / runs[1].seconds, least=8, most=12)
    yield Target("gigabytes", max(run.gigabytes for run in runs), most=2)


if __name__ == "__main__":
    # Those that measure a child's memory go first, while this process is small.
    main(table, long, groups, calls, study, peers, batch)
