"""The test's power and the weights' errors, beside published figures and peers."""

import warnings
from functools import partial

import numpy as np
from causaldata import cps_mixtape, nsw_mixtape
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb
from scripts.benchmarks.estimators import ulsif
from scripts.benchmarks.harness import Target, main
from scripts.problems import published as problems


def rejections(draw, runs, seed, permutations=999):
    """At 5%. `draw` returns x, y and any groups."""
    rng, rejected = np.random.default_rng(seed), 0
    for run in range(runs):
        x, y, *groups = draw(rng)
        test = jb.two_sample_test(x, y, groups=groups or None, permutations=permutations, seed=run)
        rejected += test.pvalue <= 0.05
    return rejected / runs


def most_for_level(runs):
    return 0.05 + 2.5 * (0.05 * 0.95 / runs) ** 0.5


def power(runs=400, seed=0):
    """Of 250 rows against 250 of N(1, variance 2), in 2.5 times the runs."""
    base, runs = stats.norm(1, 2**0.5), runs * 5 // 2
    for name, law, least, most in [
        ("the same law", base, 0, most_for_level(runs)),
        ("Laplace(1, 1)", stats.laplace(1, 1), 0.7, 1),
        ("1 + t(4)", stats.t(4, 1), 0.5, 1),
    ]:
        rate = rejections(lambda rng, law=law: (law.rvs(250, rng), base.rvs(250, rng)), runs, seed)
        yield Target(name, rate, least, most)


def published(runs=400, seed=0):
    rates = []
    for name, (draw, best, whose) in problems.POWER.items():
        rates.append([rate := rejections(draw, runs, seed), best])
        print(f"{name:18}{rate:6.3f}; best published {best} ({whose})")
        yield Target(name, rate, least=best - 0.08)
    ours, best = np.mean(rates, 0)
    yield Target("mean", ours, least=best)


def visits(rng, subjects, sizes, shift):
    """Half of the variance is the subject's. Each sample has a range of subjects."""
    effects = rng.normal(size=max(span.stop for span in subjects))
    labels = [
        np.repeat(span, size(rng, len(span))) for span, size in zip(subjects, sizes, strict=True)
    ]
    x, y = ((effects[who] + rng.normal(size=len(who))) / 2**0.5 for who in labels)
    return x + shift, y, *labels


def groups(runs=400, seed=0):
    def each(size):
        return lambda rng, count: size

    def uneven(rng, count):
        return rng.geometric(1 / 15, count)

    print(f"{'':38}level  shift  power")
    for name, subjects, sizes, shift in [
        ("50 subjects of 20 visits each", (range(50), range(50, 100)), 2 * [each(20)], 0.5),
        ("20 against 80, of uneven sizes", (range(20), range(20, 100)), 2 * [uneven], 0.8),
        ("50 against 1,000 single rows", (range(50), range(50, 1050)), [each(20), each(1)], 0.5),
        ("the same 50, before and after", 2 * [range(50)], 2 * [each(20)], 0.12),
        ("25 of 50 in both, of uneven sizes", (range(50), range(25, 75)), 2 * [uneven], 0.3),
    ]:
        draw = partial(visits, subjects=subjects, sizes=sizes)
        level = rejections(partial(draw, shift=0), runs * 5 // 2, seed, 199)
        rate = rejections(partial(draw, shift=shift), runs // 2, seed, 199)
        print(f"{name:37}{level:6.3f}{shift:7.2f}{rate:7.2f}")
        yield Target(f"{name}, level", level, most=most_for_level(runs * 5 // 2))
        yield Target(f"{name}, power", rate, least=0.5)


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


def outcome_errors(name, draw, runs, seed):
    """Each method's RMSE in the treated rows' mean outcome, from the weighted untreated rows."""
    rng, errors = np.random.default_rng(seed), []
    for _ in range(runs):
        rows, treated, outcome = draw(rng)
        weights = (
            by(rows[~treated], rows[treated]) for by in (by_jaxbreg, by_logistic, by_entropy)
        )
        errors.append(
            [np.average(outcome[~treated], 0, w) - outcome[treated].mean() for w in weights]
        )
    rmse = np.sqrt(np.mean(np.square(errors), 0))
    print("{:22} jaxbreg {:.3f}, logistic {:.3f}, entropy {:.3f}".format(name, *rmse))
    return rmse


def kang_schafer(runs=400, seed=0):
    """The best published errors are 0.082 and 2.71."""

    def draw(rng, which):
        *covariates, treated, outcome = problems.kang_schafer(rng)
        return covariates[which], treated, outcome

    for which, (name, most) in enumerate(
        {"true covariates": 0.15, "distorted covariates": 3}.items()
    ):
        ours, *_ = outcome_errors(name, partial(draw, which=which), runs // 2, seed)
        yield Target(name, ours, most=most)


#: A function of five normal columns, which both selects the treated rows and moves the outcome.
SELECTIONS = {
    "a square": lambda z: 0.8 * (1 - z[:, 0] ** 2),
    "a product": lambda z: 0.8 * z[:, 0] * z[:, 1],
    "a wave": lambda z: 1.2 * np.sin(2.5 * z[:, 0]),
    "a corner": lambda z: 2.0 * ((z[:, 0] > 0.3) & (z[:, 1] < 0)) - 0.4,
}


def selection(runs=400, seed=0):
    """The target is half of the better peer's error."""

    def draw(rng, hidden):
        z = rng.normal(size=(2000, 5))
        treated = rng.random(2000) < special.expit(hidden(z) + 0.4 * z[:, 2])
        return z, treated, hidden(z) + z.sum(1) + rng.normal(0, 0.5, 2000)

    for name, hidden in SELECTIONS.items():
        ours, *theirs = outcome_errors(name, partial(draw, hidden=hidden), runs // 8, seed)
        yield Target(name, ours, most=min(theirs) / 2)


def balance(peers=True):
    """Weight the CPS rows to the treated NSW rows. Differences are in the latter's deviations."""
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
    nsw, cps = (data.load_pandas().data for data in (nsw_mixtape, cps_mixtape))
    target, source = nsw[nsw.treat == 1][columns].to_numpy(float), cps[columns].to_numpy(float)
    result, gaps = jb.importance_weights(source=source, target=target), {}
    by_method = {"unweighted": np.ones(len(source)), "jaxbreg": result.weights}
    if peers:
        by_method["densratio"] = ulsif(target, source)(source)
    for name, weights in by_method.items():
        means = np.average(source, 0, weights)
        gaps[name] = np.max(np.abs(means - target.mean(0)) / target.std(0, ddof=1))
        size = weights.sum() ** 2 / (weights @ weights)
        print(f"{name:11} largest difference {gaps[name]:.2f}, effective size {size:.0f}")
    print(result)
    yield Target("largest difference", gaps["jaxbreg"], most=0.25)
    yield Target("effective size", result.effective_size, least=100)


if __name__ == "__main__":
    main(power, published, groups, kang_schafer, selection, balance)
