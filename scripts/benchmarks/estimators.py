"""The accuracy and speed of the model-free estimators, beside their peers in the same run."""

import contextlib
import io
import tempfile
import warnings
from functools import partial

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from densratio import densratio
from KDEpy import FFTKDE
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

import jaxbreg as jb
from scripts.benchmarks.harness import Target, main, python, side_by_side
from scripts.problems import synthetic

PEER_SEEDS = 2  # of the L1 suites, since the peers are slow
LINE = "{:7.3f}{:7.2f}{:7.3f}{:11.3f}{:7.3f}{:10.3f}"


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


def suite(cases, seeds, peers):
    """Each case's mean absolute error, and the intervals' coverage and mean width."""
    print(f"{'case':24}  L1   error  cover  width  densratio  SciPy  boosting")
    figures = []
    for case in cases:
        draws = [case.draw(case.rng(seed), 1000, 1000) for seed in range(seeds)]
        distances = [jb.l1_distance(x, y) for x, y in draws]
        low, high = np.transpose([distance.interval for distance in distances])
        their_errors = [
            np.mean([abs(peer(x, y) - case.l1) for x, y in draws[:PEER_SEEDS]]) if peers else np.nan
            for peer in (l1_by_densratio, l1_by_scipy, l1_by_boosting)
        ]
        error = np.mean([abs(distance.value - case.l1) for distance in distances])
        coverage = np.mean((low <= case.l1) & (case.l1 <= high))
        figures.append([error, coverage, np.mean(high - low), *their_errors])
        print(f"{case.name:24}{case.l1:5.2f}" + LINE.format(*figures[-1]))
    for name, summary in ("mean", np.mean), ("largest", np.max):
        print(f"{name:29}" + LINE.format(*summary(figures, 0)))
    return np.array(figures)[:, 0], *np.mean(figures, 0)[1:3]


def l1(seeds=20, peers=True):
    cases = synthetic.basic()
    errors, coverage, width = suite(cases, seeds, peers)
    yield Target("mean error", errors.mean(), most=0.03)
    yield Target("largest error", errors.max(), most=0.06)
    yield Target("error of null cases", errors[[not case.l1 for case in cases]].max(), most=0.015)
    yield Target("coverage", coverage, least=0.92)
    yield Target("width", width, most=0.2)


def hard(seeds=20, peers=True):
    yield Target("mean error", suite(synthetic.hard(), seeds, peers)[0].mean(), most=0.045)


def unseen(seeds=20, peers=True):
    yield Target("mean error", suite(synthetic.unseen(), seeds, peers)[0].mean(), most=0.045)


def ratios(seeds=20, peers=True):
    """The squared error of the normalised weights on the denominator's rows, times 1e6."""

    def error(method, d, seed):
        rng = np.random.default_rng([d, seed])
        x, y = rng.normal(np.eye(d)[0], 1, (1000, d)), rng.normal(0, 1, (100, d))
        truth, weights = (w / w.sum() for w in (np.exp(y[:, 0]), method(x, y)(y)))
        return 1e6 * np.mean((weights - truth) ** 2)

    print(" d  jaxbreg  densratio")
    for d in 1, 5, 10, 20:
        ours = np.mean([error(jb.density_ratio, d, seed) for seed in range(seeds)])
        theirs = np.mean([error(ulsif, d, seed) for seed in range(seeds)]) if peers else np.nan
        print(f"{d:2}{ours:9.1f}{theirs:11.1f}")
        if peers:
            yield Target(f"error in {d} columns", ours, most=theirs)


def fresh_call(imports, call, rows=1000, columns=1, warm=False):
    """The seconds of a call in a process that imports nothing else, and its peak gigabytes."""
    program = f"""
import time, numpy as np
{imports}
rng = np.random.default_rng(0)
x, y = rng.normal(size=(2, {rows}, {columns}))
x[:, 0] += 1
{call if warm else ""}
began = time.perf_counter()
{call}
print(time.perf_counter() - began)
"""
    process = python("-c", program)
    return float(process.output.split()[-1]), process.gigabytes


def speed():
    print("n = m = 1,000      densratio  l1_distance  density_ratio")
    for d in 1, 5, 20:
        x, y = synthetic.shift("", 1, d).draw(np.random.default_rng(0), 1000, 1000)
        methods = ulsif, jb.l1_distance, jb.density_ratio
        theirs, *ours = side_by_side(*(partial(method, x, y) for method in methods))
        print(f"warm, d = {d:2}{theirs:15.2f} s", *(f"{t:6.3f} s {theirs / t:4.1f}x" for t in ours))
        yield Target(f"times faster, warm, {d} columns", theirs / max(ours), least=10)
    theirs, _ = fresh_call("from densratio import densratio", "densratio(x, y, verbose=False)")
    names = "l1_distance", "density_ratio"
    ours = [fresh_call("import jaxbreg as jb", f"jb.{name}(x, y)")[0] for name in names]
    print(f"first call{theirs:17.2f} s", *(f"{t:6.2f} s {t / theirs:4.1f}x" for t in ours))
    yield Target("times as long, first call", max(ours) / theirs, most=5)


def rows(most_rows=1_000_000):
    """Calls on 10 columns, which are warm but for the longest."""
    sizes = most_rows // 100, most_rows // 10, most_rows
    for name in "l1_distance", "density_ratio", "two_sample_test":
        call = f"jb.{name}(x, y)"
        runs = {n: fresh_call("import jaxbreg as jb", call, n, 10, n < most_rows) for n in sizes}
        print(f"{name:16}", *(f"{n:,}: {t:.1f} s, {gb:.2f} GB;" for n, (t, gb) in runs.items()))
        _, (shorter, _), (longer, gigabytes) = runs.values()
        yield Target(f"{name}, growth of the time", longer / shorter, most=12)
        yield Target(f"{name}, gigabytes", gigabytes, most=4)


def kde():
    x = np.random.default_rng(0).normal(size=1_000_000)
    few, at = x[:20_000], np.linspace(-6, 6, 2048)
    theirs, ours = side_by_side(lambda: stats.gaussian_kde(few)(at), lambda: jb.kde(few)(at))
    print(f"exact: SciPy {theirs:.3f} s, jaxbreg {ours:.3f} s")
    yield Target("exact, times faster than SciPy", theirs / ours, least=5)
    peer, given, chosen = side_by_side(
        lambda: FFTKDE(bw=0.07).fit(x).evaluate(at),
        lambda: jb.kde(x, bandwidth=0.07)(at, "fft"),
        lambda: jb.kde(x)(at, "fft"),
        rounds=15,
    )
    print(f"FFT: KDEpy {peer:.4f} s, jaxbreg {given:.4f} s")
    yield Target("FFT, times as long as KDEpy", given / peer, most=2)
    print(f"with the bandwidth cross-validated too: {chosen:.4f} s")
    their_log, our_log = side_by_side(
        lambda: stats.gaussian_kde(few).logpdf(at), lambda: jb.kde(few).log(at)
    )
    print(f"log: SciPy {their_log:.3f} s, jaxbreg {our_log:.3f} s")
    yield from kde_accuracy()
    yield from kde_poles()


def kde_accuracy():
    rng, ratios = np.random.default_rng(0), []
    edge = np.mean([jb.kde(x, bounds=(0, None))([0.0]) for x in rng.exponential(size=(100, 2000))])
    yield Target("mean density at 0 of 2,000 exponential draws", edge, least=0.85, most=1.15)
    for d, rho in (2, 0.0), (2, 0.9), (2, 0.99), (5, 0.9):
        law, errors = stats.multivariate_normal(cov=rho + (1 - rho) * np.eye(d)), []
        for _ in range(10):
            x, at = law.rvs(1000, rng), law.rvs(2000, rng)
            fitted = np.array([jb.kde(x)(at), stats.gaussian_kde(x.T)(at.T)])
            errors.append(2 * np.maximum(1 - fitted / law.pdf(at), 0).mean(1))
        ours, theirs = np.mean(errors, 0)
        ratios.append(ours / theirs)
        print(f"{d} columns, correlation {rho}: L1 error {ours:.3f}, SciPy {theirs:.3f}")
    yield Target("times SciPy's error", max(ratios), most=1.3)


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
            fitted = np.array([jb.kde(x, bounds=bounds, bandwidth=h)(at) for h in ("cv", rule)])
            errors.append(2 * np.maximum(1 - fitted / law.pdf(at), 0).mean(1))
        ours, theirs = np.mean(errors, 0)
        ratios.append(ours / theirs)
        print(f"{name}: L1 error {ours:.3f}, reflected with Silverman's rule {theirs:.3f}")
    yield Target("times the rule's error", max(ratios), most=1.3)


def tables(table_rows=100_000):
    """`jaxbreg compare` on 20 mixed columns, against 5-fold boosting on the frames in memory."""
    frames, rows = [], table_rows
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
        command, runs = ["-m", "jaxbreg", "compare", *paths, "--no-cache"], []
        theirs, ours = side_by_side(
            lambda: cross_val_score(HistGradientBoostingClassifier(random_state=0), both, labels),
            lambda: runs.append(python(*command)),
            rounds=2,
        )
    print(f"boosting {theirs:.1f} s, compare {ours:.1f} s")
    yield Target("times as long", ours / theirs, most=3)
    yield Target("gigabytes", max(run.gigabytes for run in runs), most=2)


def changes(window=50):
    series = np.random.default_rng(0).normal(size=(1000, 1))
    fixed = {"sigma_range": [1.0], "lambda_range": [0.1], "verbose": False}

    def loop():
        with warnings.catch_warnings(action="ignore"):
            for at in range(window, len(series) - window + 1):
                densratio(series[at - window : at], series[at : at + window], **fixed)

    theirs, ours = side_by_side(loop, lambda: jb.change_scores(series, window))
    print(f"densratio loop {theirs:.2f} s, jaxbreg {ours:.4f} s")
    yield Target("times faster", theirs / ours, least=20)


def information(information_rows=50_000):
    """Mutual information of correlated normal pairs, as KL from the joint law to the product."""
    pairs, truth, errors = 20, 4.0, []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        joint, apart = synthetic.correlated_pairs(rng, truth, pairs, information_rows)
        network = eqx.nn.MLP(2 * pairs, "scalar", 64, 2, jax.nn.silu, key=jax.random.key(seed))
        model = jb.RatioModel(eqx.nn.MLP.__call__, network)
        fit = jb.fit(jb.Logistic(), model, joint, apart)
        estimates = (
            np.log(fit.predict(joint[fit.held_out[0]])).mean(),
            jb.divergence(joint, apart, model=model).value,
        )
        print("mean held-out log-ratio {:.2f}, divergence {:.2f}".format(*estimates))
        errors += [abs(value / truth - 1) for value in estimates]
    yield Target(f"relative error, for a truth of {truth}", max(errors), most=0.1)


if __name__ == "__main__":
    # Those that measure a child's memory go first, while this process is small.
    main(tables, rows, speed, kde, changes, l1, hard, unseen, ratios, information)
