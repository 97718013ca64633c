"""Other laws, and populations split by a rule, in the form of l1_suite.py."""

import numpy as np
from l1_hard_suite import Product, collinear, drawn, laws, mixed, normals, rotated
from l1_suite import Mixture, mapped, pair, shift
from scipy import special, stats

normal = stats.norm


def split(name, draw, chance):
    """One population, from which a row goes to x with this chance and otherwise to y."""
    chances = chance(draw(np.random.default_rng(0), 400_000))
    share = chances.mean()

    def side(of_x):
        def rows(rng, n):
            z = draw(rng, 20 * n)
            return z[(rng.random(len(z)) < chance(z)) == of_x][:n]

        return rows

    l1 = np.abs(chances / share - (1 - chances) / (1 - share)).mean()
    return drawn(name, side(True), side(False), l1)


def normal_rows(d):
    return lambda rng, n: rng.standard_normal((n, d))


def uniform_rows(d):
    return lambda rng, n: rng.random((n, d))


def customers(rng, n):
    """Age, income, visits, membership and spending, which depend on one another."""
    age = np.round(18 + rng.gamma(3, 8, n))
    income = np.round(np.exp(9 + age / 50 + 0.7 * rng.standard_normal(n)), -2)
    visits = rng.poisson(rng.gamma(2, 1 + 50 / age))
    member = rng.random(n) < special.expit(visits / 4 - 2)
    return np.c_[age, income, visits, member, visits * rng.lognormal(2, 1, n)]


def by_age_and_income(z):
    return special.expit((z[:, 0] - 42) / 20 - np.log(z[:, 1] / 2e4))


def radius(z):
    return np.hypot(z[:, 0], z[:, 1])


CASES = [
    pair("beta", stats.beta(0.5, 0.5), stats.beta(2, 2), noise=1),
    pair("laplace_3d", stats.laplace(0, 0.5**0.5), normal(), noise=2),
    pair("weibull", stats.weibull_min(0.7), stats.weibull_min(1.2), noise=4),
    pair("truncated", stats.truncnorm(-1, 9), normal(), noise=7),
    pair("three_modes", Mixture([0.3, 0.4, 0.3], [normal(c, 0.4) for c in (-2, 0, 2)]), stats.t(5)),
    pair("levy", stats.levy(), stats.levy(0, 3), noise=2),
    pair("binomial", stats.binom(20, 0.5), stats.betabinom(20, 4, 4), noise=3),
    pair("zipf", stats.zipfian(1.2, 200), stats.zipfian(1.6, 200)),
    pair("two_spikes", mixed(0.1, normal(1, 0.01)), mixed(0.1, normal(1.1, 0.01)), noise=2),
    mapped("rounded_shift", shift("", 0.6, 3), lambda z: np.round(z, 1)),
    rotated("rotated_uniform_4d", pair("", stats.uniform(-(3**0.5), 12**0.5), normal(), noise=3)),
    rotated("rotated_exponential_8d", pair("", stats.expon(-1), normal(), noise=7)),
    collinear("collinear_scale", pair("", normal(), normal(0, 1.8), noise=5), 1e-3),
    laws("t3_against_normal_6d", stats.multivariate_t(np.zeros(6), df=3), normals(6)),
    laws("equicorrelated_8d", normals(8, 0.7 * np.eye(8) + 0.3), normals(8)),
    laws("binary_12d", *(Product(*12 * [stats.bernoulli(share)]) for share in (0.3, 0.38))),
    laws("lognormal_10d", *(Product(*10 * [stats.lognorm(1, 0, scale)]) for scale in (1, 1.25))),
    split("ring", normal_rows(4), lambda z: 0.2 + 0.7 * (abs(radius(z) - 1.2) < 0.35)),
    split("quadrants", normal_rows(6), lambda z: 0.5 + 0.3 * np.sign(z[:, 0] * z[:, 1])),
    split("triple_product", normal_rows(3), lambda z: special.expit(2 * z.prod(1))),
    split("diagonal_wave", uniform_rows(3), lambda z: 0.5 + 0.4 * np.sin(9 * (z[:, 0] + z[:, 1]))),
    split("corner", uniform_rows(5), lambda z: 0.4 + 0.55 * (z[:, :3] > 0.4).all(1)),
    split("customers", customers, by_age_and_income),
    split("one_segment", customers, lambda z: 0.4 + 0.5 * z[:, 3] * (z[:, 0] < 45)),
    drawn("null_customers", customers, customers, 0),
]
