"""The test's power and the weights' errors, beside published figures and peers.

    python scripts/benchmark_published.py [NAME ...] [--runs N] [--seed N]

It exits with status 1 if a target is missed.
"""

import argparse
import sys
import warnings
from functools import partial

import numpy as np
import published_suite
from benchmark_estimators import ulsif
from causaldata import cps_mixtape, nsw_mixtape
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb

RUNS, SEED = 400, 0


def rejections(draw, runs, permutations=999):
    """At 5%. `draw` returns x, y and any groups."""
    rng, rejected = np.random.default_rng(SEED), 0
    for run in range(runs):
        x, y, *groups = draw(rng)
        test = jb.two_sample_test(x, y, groups=groups or None, permutations=permutations, seed=run)
        rejected += test.pvalue <= 0.05
    return rejected / runs


def most_for_level(runs):
    return 0.05 + 2.5 * (0.05 * 0.95 / runs) ** 0.5


def power():
    """For 250 rows against 250 of N(1, variance 2)."""
    base, runs, met = stats.norm(1, 2**0.5), RUNS * 5 // 2, []
    for name, law, low, high in [
        ("the same law", base, 0, most_for_level(runs)),
        ("Laplace(1, 1)", stats.laplace(1, 1), 0.7, 1),
        ("1 + t(4)", stats.t(4, 1), 0.5, 1),
    ]:
        rate = rejections(lambda rng, law=law: (law.rvs(250, rng), base.rvs(250, rng)), runs)
        print(f"{name:14}{rate:6.3f} (target {low:.2f} to {high:.3f})")
        met.append(low <= rate <= high)
    return all(met)


def published():
    rates = []
    for name, (draw, best, whose) in published_suite.POWER.items():
        rates.append([rejections(draw, RUNS), best])
        print(f"{name:18}{rates[-1][0]:6.3f}; best published {best} ({whose})", flush=True)
    ours, best = np.transpose(rates)
    print(f"mean {ours.mean():.3f} against {best.mean():.3f}; target: above, and each within 0.08")
    return ours.mean() > best.mean() and (ours >= best - 0.08).all()


def visits(rng, subjects, sizes, shift):
    """Half of the variance is the subject's. Each sample has a range of subjects."""
    effects = rng.normal(size=max(own.stop for own in subjects))
    labels = [
        np.repeat(own, size(rng, len(own))) for own, size in zip(subjects, sizes, strict=True)
    ]
    x, y = ((effects[own] + rng.normal(size=len(own))) / 2**0.5 for own in labels)
    return x + shift, y, *labels


def groups():
    def each(size):
        return lambda rng, count: size

    def uneven(rng, count):
        return rng.geometric(1 / 15, count)

    met = []
    print(f"{'':38}level  shift  power")
    for name, subjects, sizes, shift in [
        ("50 subjects of 20 visits each", (range(50), range(50, 100)), 2 * [each(20)], 0.5),
        ("20 against 80, of uneven sizes", (range(20), range(20, 100)), 2 * [uneven], 0.8),
        ("50 against 1,000 single rows", (range(50), range(50, 1050)), [each(20), each(1)], 0.5),
        ("the same 50, before and after", 2 * [range(50)], 2 * [each(20)], 0.12),
        ("25 of 50 in both, of uneven sizes", (range(50), range(25, 75)), 2 * [uneven], 0.3),
    ]:
        level, found = (
            rejections(partial(visits, subjects=subjects, sizes=sizes, shift=own), runs, 199)
            for own, runs in ((0, RUNS * 5 // 2), (shift, RUNS // 2))
        )
        print(f"{name:37}{level:6.3f}{shift:7.2f}{found:7.2f}", flush=True)
        met.append(level <= most_for_level(RUNS * 5 // 2) and found >= 0.5)
    return all(met)


def by_jaxbreg(source, target):
    with warnings.catch_warnings(action="ignore"):
        return jb.importance_weights(source=source, target=target).weights


def by_logistic(source, target):
    rows = (np.r_[source, target] - source.mean(0)) / source.std(0)
    model = LogisticRegression(C=1e6).fit(rows, np.arange(len(rows)) >= len(source))
    return np.exp(model.decision_function(rows[: len(source)]))


def by_entropy(source, target):
    """Entropy balancing of the columns' means."""
    z = (source - target.mean(0)) / target.std(0)

    def dual(theta):
        return special.logsumexp(z @ theta), special.softmax(z @ theta) @ z

    return special.softmax(z @ optimize.minimize(dual, np.zeros(z.shape[1]), jac=True, tol=1e-9).x)


def outcome_errors(name, draw, runs):
    """Each method's RMSE in the treated rows' mean outcome, from the weighted untreated rows."""
    rng, errors = np.random.default_rng(SEED), []
    for _ in range(runs):
        rows, treated, outcome = draw(rng)
        weights = (
            by(rows[~treated], rows[treated]) for by in (by_jaxbreg, by_logistic, by_entropy)
        )
        errors.append(
            [np.average(outcome[~treated], 0, w) - outcome[treated].mean() for w in weights]
        )
    found = np.sqrt(np.mean(np.square(errors), 0))
    print("{:22} jaxbreg {:.3f}, logistic {:.3f}, entropy {:.3f}".format(name, *found), flush=True)
    return found


def kang_schafer():
    def draw(rng, which):
        *covariates, treated, outcome = published_suite.kang_schafer(rng)
        return covariates[which], treated, outcome

    true, distorted = (
        outcome_errors(f"{name} covariates", partial(draw, which=which), RUNS // 2)[0]
        for which, name in enumerate(["true", "distorted"])
    )
    print("best published: 0.082 and 2.71; targets: 0.15 and 3")
    return true <= 0.15 and distorted <= 3


#: A function of five normal columns, which both selects the treated rows and moves the outcome.
SELECTIONS = {
    "a square": lambda z: 0.8 * (1 - z[:, 0] ** 2),
    "a product": lambda z: 0.8 * z[:, 0] * z[:, 1],
    "a wave": lambda z: 1.2 * np.sin(2.5 * z[:, 0]),
    "a corner": lambda z: 2.0 * ((z[:, 0] > 0.3) & (z[:, 1] < 0)) - 0.4,
}


def selection():
    def draw(rng, hidden):
        z = rng.normal(size=(2000, 5))
        treated = rng.random(2000) < special.expit(hidden(z) + 0.4 * z[:, 2])
        return z, treated, hidden(z) + z.sum(1) + rng.normal(0, 0.5, 2000)

    found = [
        outcome_errors(name, partial(draw, hidden=own), RUNS // 8)
        for name, own in SELECTIONS.items()
    ]
    print("target: under half of the better peer's error in each")
    return all(ours < min(peers) / 2 for ours, *peers in found)


def balance():
    """Weight the CPS rows to the treated NSW rows. Differences are in the latter's deviations."""
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    nsw, cps = (data.load_pandas().data for data in (nsw_mixtape, cps_mixtape))
    target, source = nsw[nsw.treat == 1][columns].to_numpy(float), cps[columns].to_numpy(float)
    found = jb.importance_weights(source=source, target=target)
    gaps = {}
    for name, weights in [
        ("unweighted", np.ones(len(source))),
        ("densratio", ulsif(target, source)(source)),
        ("jaxbreg", found.weights),
    ]:
        means = np.average(source, 0, weights)
        gaps[name] = np.max(np.abs(means - target.mean(0)) / target.std(0, ddof=1))
        size = weights.sum() ** 2 / (weights @ weights)
        print(f"{name:11} largest difference {gaps[name]:.2f}, effective size {size:.0f}")
    print(f"targets: under 0.25, over 100\n{found}")
    return gaps["jaxbreg"] < 0.25 and found.effective_size > 100


if __name__ == "__main__":
    benchmarks = {
        run.__name__: run for run in (power, published, groups, kang_schafer, selection, balance)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {list(benchmarks)}, or all")
    parser.add_argument("--runs", type=int, default=RUNS, help="of each published power problem")
    parser.add_argument("--seed", type=int, default=SEED)
    arguments = parser.parse_args()
    names, RUNS, SEED = arguments.names or benchmarks, arguments.runs, arguments.seed
    if unknown := set(names) - set(benchmarks):
        parser.error(f"no benchmark is called {unknown.pop()}")
    missed = []
    for name in filter(names.__contains__, benchmarks):
        print(f"\n== {name}", flush=True)
        missed += [] if benchmarks[name]() else [name]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)
