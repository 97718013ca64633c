"""Accuracy and speed of the model-free estimators, beside their peers in the same run.

    python scripts/benchmark_estimators.py [NAME ...]

Time it on an idle machine. It exits with status 1 if a target is missed.
"""

import argparse
import contextlib
import io
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import equinox as eqx
import jax
import l1_hard_suite
import l1_suite
import l1_unseen_suite
import numpy as np
import pandas as pd
from densratio import densratio
from KDEpy import FFTKDE
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

import jaxbreg as jb

SEEDS, PEER_SEEDS = 20, 2


def ulsif(numerator, denominator):
    """densratio's default call, without its printing."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return densratio(numerator, denominator).compute_density_ratio


def l1_by_densratio(x, y):
    return np.abs(1 - ulsif(x, y)(y)).mean()


def l1_by_scipy(x, y):
    pool = np.vstack([x, y]).T
    p, q = (stats.gaussian_kde(sample.T)(pool) for sample in (x, y))
    return 2 * np.mean(np.abs(p - q) / (p + q))


def l1_by_boosting(x, y):
    labels = np.arange(len(x) + len(y)) < len(x)
    model = HistGradientBoostingClassifier(random_state=0)
    return max(4 * cross_val_score(model, np.vstack([x, y]), labels).mean() - 2, 0)


def suite(cases):
    """Each case's mean absolute error, and the intervals' coverage and mean width."""
    print(f"{'case':24}  L1   error  cover  width  densratio  SciPy  boosting")
    rows = []
    for case in cases:
        draws = [case.draw(case.rng(seed), 1000, 1000) for seed in range(SEEDS)]
        found = [jb.l1_distance(x, y) for x, y in draws]
        low, high = np.array([one.interval for one in found]).T
        peers = [
            np.mean([abs(peer(x, y) - case.l1) for x, y in draws[:PEER_SEEDS]])
            if PEER_SEEDS
            else np.nan
            for peer in (l1_by_densratio, l1_by_scipy, l1_by_boosting)
        ]
        error = np.mean([abs(one.value - case.l1) for one in found])
        rows.append(
            [error, np.mean((low <= case.l1) & (case.l1 <= high)), np.mean(high - low), *peers]
        )
        print(f"{case.name:24}{case.l1:5.2f}" + LINE.format(*rows[-1]), flush=True)
    for name, summary in ("mean", np.mean), ("largest", np.max):
        print(f"{name:29}" + LINE.format(*summary(rows, 0)))
    return np.array(rows)[:, 0], *np.mean(rows, 0)[1:3]


LINE = "{:7.3f}{:7.2f}{:7.3f}{:11.3f}{:7.3f}{:10.3f}"


def l1():
    errors, coverage, width = suite(l1_suite.CASES)
    null = errors[[case.l1 == 0 for case in l1_suite.CASES]].max()
    print("targets: mean 0.030, largest 0.06, null cases 0.015, cover 0.92, width 0.2")
    return (
        errors.mean() <= 0.03
        and errors.max() <= 0.06
        and null <= 0.015
        and coverage >= 0.92
        and width < 0.2
    )


def hard(cases=l1_hard_suite.CASES):
    errors, *_ = suite(cases)
    print("target: mean 0.045")
    return errors.mean() <= 0.045


def unseen():
    return hard(l1_unseen_suite.CASES)


def ratios():
    """Squared error of the normalised weights on the denominator's rows, times 1e6."""
    print(" d  jaxbreg  densratio")
    met = []
    for d in 1, 5, 10, 20:
        errors = []
        for seed in range(SEEDS):
            rng = np.random.default_rng([d, seed])
            x, y = rng.normal(np.eye(d)[0], 1, (1000, d)), rng.normal(0, 1, (100, d))
            truth, *found = (
                w / w.sum() for w in (np.exp(y[:, 0]), jb.density_ratio(x, y)(y), ulsif(x, y)(y))
            )
            errors.append([np.mean((weights - truth) ** 2) for weights in found])
        ours, theirs = 1e6 * np.mean(errors, 0)
        print(f"{d:2}{ours:9.1f}{theirs:11.1f}")
        met.append(ours < theirs)
    return all(met)


def side_by_side(*calls, rounds=5):
    """Median seconds of each warm call. They take turns, so that drift affects all."""
    times = np.zeros((rounds + 1, len(calls)))
    for turn, which in np.ndindex(times.shape):
        began = time.perf_counter()
        calls[which]()
        times[turn, which] = time.perf_counter() - began
    return np.median(times[1:], 0)


def fresh(imports, call, rows=1000, columns=1, warm=False):
    """Seconds for a call in a new process, and the process's peak gigabytes."""
    program = f"""
import resource, time, numpy as np
{imports}
rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, {rows}, {columns}))
x[:, 0] += 1
{call if warm else ""}
began = time.perf_counter()
{call}
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    return [float(word) for word in output.split()[-2:]]


def speed():
    print("n = m = 1,000      densratio  l1_distance  density_ratio")
    met = []
    for d in 1, 5, 20:
        x, y = l1_suite.shift("", 1, d).draw(np.random.default_rng(0), 1000, 1000)
        theirs, *ours = side_by_side(
            *(lambda f=f, x=x, y=y: f(x, y) for f in (ulsif, jb.l1_distance, jb.density_ratio))
        )
        print(f"warm, d = {d:2}{theirs:15.2f} s", *(f"{t:6.3f} s {theirs / t:4.1f}x" for t in ours))
        met.append(theirs / max(ours) >= 10)
    theirs, _ = fresh("from densratio import densratio", "densratio(x, y, verbose=False)")
    ours = [
        fresh("import jaxbreg as jb", f"jb.{f}(x, y)")[0] for f in ("l1_distance", "density_ratio")
    ]
    print(f"first call{theirs:17.2f} s", *(f"{t:6.2f} s {t / theirs:4.1f}x" for t in ours))
    print("targets: warm at least 10x faster, the first call at most 5x slower")
    return all(met) and max(ours) <= 5 * theirs


def rows():
    """Warm calls on 10 columns."""
    met = []
    for name in "l1_distance", "density_ratio", "two_sample_test":
        sizes = 10_000, 100_000, 1_000_000
        runs = [fresh("import jaxbreg as jb", f"jb.{name}(x, y)", n, 10, n < 1e6) for n in sizes]
        print(
            f"{name:16}",
            *(f"{n:,}: {t:.1f} s, {gb:.2f} GB;" for n, (t, gb) in zip(sizes, runs, strict=True)),
        )
        met.append(runs[2][0] <= 12 * runs[1][0] and runs[2][1] < 4)
    print("targets: time at most linear, under 4 GB")
    return all(met)


def kde():
    x = np.random.default_rng(0).normal(size=1_000_000)
    few, at = x[:20_000], np.linspace(-6, 6, 2048)
    theirs, ours = side_by_side(lambda: stats.gaussian_kde(few)(at), lambda: jb.kde(few)(at))
    print(
        f"exact: SciPy {theirs:.3f} s, jaxbreg {ours:.3f} s, {theirs / ours:.1f}x faster (target 5)"
    )
    peer, given, chosen = side_by_side(
        lambda: FFTKDE(bw=0.07).fit(x).evaluate(at),
        lambda: jb.kde(x, bandwidth=0.07)(at, "fft"),
        lambda: jb.kde(x)(at, "fft"),
        rounds=15,
    )
    print(f"FFT: KDEpy {peer:.4f} s, jaxbreg {given:.4f} s, {given / peer:.1f}x as long (target 2)")
    print(f"with the bandwidth cross-validated too: {chosen:.4f} s")
    their_log, our_log = side_by_side(
        lambda: stats.gaussian_kde(few).logpdf(at), lambda: jb.kde(few).log(at)
    )
    print(f"log: SciPy {their_log:.3f} s, jaxbreg {our_log:.3f} s")
    return all([theirs / ours >= 5, given / peer <= 2, kde_accuracy(), kde_poles()])


def kde_accuracy():
    rng, ratios = np.random.default_rng(0), []
    edge = np.mean([jb.kde(x, bounds=(0, None))([0.0]) for x in rng.exponential(size=(100, 2000))])
    print(f"2,000 exponential draws, mean density at 0: {edge:.3f} (target 0.85 to 1.15)")
    for d, rho in (2, 0.0), (2, 0.9), (2, 0.99), (5, 0.9):
        law, errors = stats.multivariate_normal(cov=rho + (1 - rho) * np.eye(d)), []
        for _ in range(10):
            x, at = law.rvs(1000, rng), law.rvs(2000, rng)
            found = np.array([jb.kde(x)(at), stats.gaussian_kde(x.T)(at.T)])
            errors.append(2 * np.maximum(1 - found / law.pdf(at), 0).mean(1))
        ours, theirs = np.mean(errors, 0)
        ratios.append(ours / theirs)
        print(f"{d} columns, correlation {rho}: L1 error {ours:.3f}, SciPy {theirs:.3f}")
    print("target: at most 1.3 times SciPy's error")
    return abs(edge - 1) <= 0.15 and max(ratios) <= 1.3


def kde_poles():
    rng, ratios = np.random.default_rng(0), []
    for name, law, bounds in (
        ("chi-squared(1)", stats.chi2(1), (0, None)),
        ("gamma(0.2)", stats.gamma(0.2), (0, None)),
        ("beta(0.5, 0.5)", stats.beta(0.5, 0.5), (0, 1)),
        ("exponential", stats.expon(), (0, None)),
    ):
        at, errors = law.ppf((np.arange(2000) + 0.5) / 2000), []
        for x in law.rvs((20, 2000), rng):
            rule = 0.9 * min(x.std(), stats.iqr(x) / 1.34) * len(x) ** -0.2
            found = np.array([jb.kde(x, bounds=bounds, bandwidth=own)(at) for own in ("cv", rule)])
            errors.append(2 * np.maximum(1 - found / law.pdf(at), 0).mean(1))
        ours, theirs = np.mean(errors, 0)
        ratios.append(ours / theirs)
        print(f"{name}: L1 error {ours:.3f}, reflected with Silverman's rule {theirs:.3f}")
    print("target: at most 1.3 times the rule's error")
    return max(ratios) <= 1.3


def tables(rows=100_000):
    """`jaxbreg compare` on 20 mixed columns, against 5-fold boosting on the frames in memory."""
    frames = []
    for side in 0, 1:
        rng = np.random.default_rng(side)
        columns = {
            "amount": rng.lognormal(6 + side / 2, 1, rows).round(2),
            "age": rng.normal(40, 12, rows).astype(int),
            "member": rng.random(rows) < 0.4,
            "joined": pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 1000, rows), "D"),
            "score": np.where(rng.random(rows) < 0.05 + side / 10, np.nan, rng.normal(size=rows)),
        }
        for j in range(10):
            columns[f"x{j}"] = rng.normal(side / 10 * (j < 3), 1, rows).round(5)
        for j in range(5):
            codes = np.minimum(rng.zipf(1.5 + side / 10 * (j < 2), rows), 5 + 40 * j)
            columns[f"kind{j}"] = np.char.add("k", codes.astype(str))
        frames.append(pd.DataFrame(columns))
    both = pd.concat(frames).astype({"joined": int} | {f"kind{j}": "category" for j in range(5)})
    labels = np.arange(2 * rows) < rows
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{name}.csv" for name in "ab"]
        for frame, path in zip(frames, paths, strict=True):
            frame.to_csv(path, index=False)
        command = [sys.executable, "-m", "jaxbreg", "compare", *paths, "--no-cache"]
        theirs, ours = side_by_side(
            lambda: cross_val_score(HistGradientBoostingClassifier(random_state=0), both, labels),
            lambda: subprocess.run(command, capture_output=True, check=True),
            rounds=2,
        )
    memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"boosting {theirs:.1f} s, compare {ours:.1f} s, {ours / theirs:.1f}x as long (target 3)")
    print(f"{memory:.2f} GB (target under 2)")
    return ours <= 3 * theirs and memory < 2


def changes(window=50):
    series = np.random.default_rng(0).normal(size=(1000, 1))
    fixed = {"sigma_range": [1.0], "lambda_range": [0.1], "verbose": False}

    def loop():
        with warnings.catch_warnings(action="ignore"):
            for at in range(window, len(series) - window + 1):
                densratio(series[at - window : at], series[at : at + window], **fixed)

    theirs, ours = side_by_side(loop, lambda: jb.change_scores(series, window))
    print(f"densratio loop {theirs:.2f} s, jaxbreg {ours:.4f} s, {theirs / ours:.0f}x (target 20)")
    return theirs / ours >= 20


def information(rows=50_000, pairs=20, truth=4.0):
    """Mutual information of correlated normal pairs, as KL from the joint law to the product."""
    rho, errors = np.sqrt(1 - np.exp(-2 * truth / pairs)), []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        a, noise = rng.normal(size=(2, rows, pairs))
        b = rho * a + np.sqrt(1 - rho**2) * noise
        joint, apart = np.c_[a, b], np.c_[a, rng.permutation(b)]
        network = eqx.nn.MLP(2 * pairs, "scalar", 64, 2, jax.nn.silu, key=jax.random.key(seed))
        model = jb.RatioModel(eqx.nn.MLP.__call__, network)
        fit = jb.fit(jb.Logistic(), model, joint, apart)
        found = (
            np.log(fit.predict(joint[fit.held_out[0]])).mean(),
            jb.divergence(joint, apart, model=model).value,
        )
        print("mean held-out log-ratio {:.2f}, divergence {:.2f}".format(*found))
        errors += [abs(value / truth - 1) for value in found]
    print(f"target: within 10% of {truth}")
    return max(errors) <= 0.1


if __name__ == "__main__":
    # Processes go first: a child's peak memory starts from that of this process.
    benchmarks = {
        run.__name__: run
        for run in (
            tables,
            rows,
            speed,
            kde,
            changes,
            l1,
            hard,
            unseen,
            ratios,
            information,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {list(benchmarks)}, or all")
    parser.add_argument("--peer-seeds", type=int, default=PEER_SEEDS, help="for the L1 suites")
    arguments = parser.parse_args()
    names, PEER_SEEDS = arguments.names or benchmarks, arguments.peer_seeds
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    missed = []
    for name in filter(names.__contains__, benchmarks):
        print(f"\n== {name}", flush=True)
        missed += [] if benchmarks[name]() else [name]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
