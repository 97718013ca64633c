"""Harder two-sample problems with a known L1, in the form of l1_suite.py.

Each truth is a sum over a fine grid or over the values of a discrete law, or a Monte Carlo mean of
the true log-ratio on 400,000 rows. None comes from jaxbreg.
"""

import numpy as np
from l1_suite import CLEAN, TWO_MODES, Case, Mixture, correlation, mapped, pair, shift
from scipy import stats

normal = stats.norm


def rotated(name, case):
    def turn(z):
        return z @ stats.ortho_group.rvs(z.shape[1], random_state=len(name))

    return mapped(name, case, turn)


def collinear(name, case, gap):
    """The signal lives in the small gap between two columns."""
    return mapped(name, case, lambda z: np.c_[z[:, 1] + gap * z[:, 0], z[:, 1:]])


def with_noise(draw, columns):
    return lambda rng, n: np.c_[draw(rng, n), rng.standard_normal((n, columns))]


def drawn(name, p, q, l1):
    return Case(name, lambda rng, n, m: (p(rng, n), q(rng, m)), float(l1))


def by_log_ratio(name, p, q, log_ratio, noise=0):
    rng = np.random.default_rng(0)
    l1 = sum(np.abs(np.tanh(log_ratio(law(rng, 200_000)) / 2)).mean() for law in (p, q))
    return drawn(name, with_noise(p, noise), with_noise(q, noise), l1)


def laws(name, p, q, noise=0):
    """Two multivariate laws from SciPy."""
    draws = [lambda rng, n, law=law: law.rvs(size=n, random_state=rng) for law in (p, q)]
    return by_log_ratio(name, *draws, lambda z: p.logpdf(z) - q.logpdf(z), noise)


class Product:
    def __init__(self, *parts):
        self.parts = parts

    def rvs(self, size, random_state):
        return np.stack([part.rvs(size=size, random_state=random_state) for part in self.parts], 1)

    def logpdf(self, z):
        logs = [
            getattr(part, "logpmf" if hasattr(part.dist, "pmf") else "logpdf")
            for part in self.parts
        ]
        return sum(log(column) for log, column in zip(logs, z.T, strict=True))


def mixed(share, rare, common=None):
    return Mixture([1 - share, share], [common or normal(), rare])


def atom(value):
    return stats.randint(value, value + 1)


def bent(rng, n):
    z = rng.standard_normal((n, 2))
    return z + np.c_[np.zeros(n), 0.5 * (z[:, 0] ** 2 - 1)]


def plain(rng, n):
    return rng.standard_normal((n, 2))


def bend_log_ratio(z):
    return (z[:, 1] ** 2 - (z[:, 1] - 0.5 * (z[:, 0] ** 2 - 1)) ** 2) / 2


def chequered(rng, n):
    """Three quarters of the mass on the dark squares of a 4 by 4 board."""
    z = rng.random((n, 2)) * 4
    move = (z.astype(int).sum(1) % 2 == 1) & (rng.random(n) < 0.5)
    return np.c_[(z[:, 0] + move) % 4, z[:, 1]]


def clustered(where):
    """A tenth of the rows lie in a far cluster, and the rest are shifted."""

    def draw(rng, n):
        z = rng.standard_normal((n, 3)) + [0.25 * np.sign(where), 0, 0]
        return z + np.outer(rng.random(n) < 0.1, [0, where, 50])

    return draw


def normals(d, covariance=1.0, mean=0.0):
    return stats.multivariate_normal(np.full(d, mean), covariance)


BANANA = by_log_ratio("", bent, plain, bend_log_ratio, noise=3)
BOARD = with_noise(chequered, 3), with_noise(lambda rng, n: rng.random((n, 2)) * 4, 3)
CHAIN = 0.3 ** np.abs(np.subtract.outer(*2 * [np.arange(10)]))
SKEWED = stats.gamma(2, -(2**0.5), 2**-0.5)
MARGINS = [
    (stats.poisson(2), stats.poisson(2.5)),
    (stats.bernoulli(0.3), stats.bernoulli(0.4)),
    (stats.lognorm(1), stats.lognorm(1.3)),
    (stats.t(3), stats.t(3, 0.3)),
    (stats.expon(), stats.expon(0, 1.3)),
    *3 * [(normal(), normal())],
]

CASES = [
    rotated("rotated_bimodal_2d", pair("", TWO_MODES, normal(), noise=1)),
    rotated("rotated_bimodal_5d", CLEAN["bimodal_5d"]),
    rotated("rotated_bimodal_10d", pair("", TWO_MODES, normal(), noise=9)),
    rotated("rotated_skew_5d", pair("", SKEWED, normal(), noise=4)),
    rotated("rotated_banana_5d", BANANA),
    rotated("rotated_scale_20d", pair("", normal(), normal(0, 2), noise=19)),
    rotated("rotated_shift_50d", shift("", 1, 50)),
    collinear("collinear_shift", shift("", 1, 4), 1e-3),
    collinear("collinear_bimodal", CLEAN["bimodal_5d"], 1e-2),
    collinear("collinear_null", CLEAN["null_5d"], 1e-4),
    pair("spike", mixed(0.1, normal(0.5, 0.005)), normal()),
    pair("spike_5d", mixed(0.15, normal(-1, 0.02)), normal(), noise=4),
    pair(
        "comb",
        Mixture([0.5] + 5 * [0.1], [normal()] + [normal(c / 2 - 1, 0.1) for c in range(5)]),
        normal(),
    ),
    pair("cauchy_shift", stats.cauchy(), stats.cauchy(1)),
    pair("cauchy_scale", stats.cauchy(), stats.cauchy(0, 3)),
    pair("pareto", stats.pareto(0.5), stats.pareto(1)),
    laws("t1_5d", *(stats.multivariate_t(np.full(5, m), df=1) for m in (0, 0.5))),
    pair("far_cluster", mixed(0.1, normal(50)), normal(), noise=2),
    drawn("far_clusters_and_shift", clustered(30), clustered(-30), 0.2 + 0.9 * shift("", 0.5).l1),
    pair("poisson", stats.poisson(3), stats.poisson(4)),
    pair("overdispersed", stats.nbinom(2, 0.2), stats.poisson(8), noise=2),
    pair(
        "zero_inflated",
        mixed(0.7, atom(0), stats.lognorm(1)),
        mixed(0.85, atom(0), stats.lognorm(1)),
    ),
    pair("point_mass", mixed(0.2, atom(1)), normal(), noise=2),
    laws("mixed_margins", *(Product(*side) for side in zip(*MARGINS, strict=True))),
    laws("chain_10d", normals(10, CHAIN), normals(10)),
    laws("wider_10d", normals(10, 1.4), normals(10)),
    correlation("correlation_20d", 0.5, noise=18),
    drawn("chequerboard_5d", *BOARD, 0.5),
    shift("null_50d", 0, 50),
    laws("null_t1_5d", *2 * [stats.multivariate_t(np.zeros(5), df=1)]),
]
