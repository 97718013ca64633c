"""Two-sample problems whose L1 distance, the integral of |p - q|, is known. NumPy and SciPy only.

    for case in basic():
        x, y = case.draw(case.rng(seed), 1000, 1000)   # shapes (n, d) and (m, d)
        error = estimate(x, y) - case.l1

`l1` is the distance between the distributions as sampled. Where both samples hold a share
`contamination` of the same outliers, the clean pair is `l1 / (1 - contamination)` apart.
Each truth is a closed form, a sum over a fine grid or over the values of a discrete law, or a Monte
Carlo mean of the true log-ratio on 400,000 rows. None comes from jaxbreg.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

normal = stats.norm


@dataclass(frozen=True)
class Case:
    name: str
    draw: Callable  # (rng, n, m) -> (x, y)
    l1: float
    contamination: float = 0.0

    def rng(self, seed):
        return np.random.default_rng([zlib.crc32(self.name.encode()), seed])


class Mixture:
    def __init__(self, weights, parts):
        self.weights, self.parts = weights, parts

    def rvs(self, size, random_state):
        which = random_state.choice(len(self.parts), size, p=self.weights)
        draws = [part.rvs(size=size, random_state=random_state) for part in self.parts]
        return np.stack(draws)[which, np.arange(size)]

    def cdf(self, z):
        return sum(w * part.cdf(z) for w, part in zip(self.weights, self.parts, strict=True))


def pair(name, p, q, l1=None, noise=0):
    """p against q, beside `noise` standard normal columns, which leave L1 unchanged."""
    if l1 is None:
        grid = np.sinh(np.linspace(-12, 12, 200_001))
        l1 = np.abs(np.diff(p.cdf(grid) - q.cdf(grid))).sum()

    def rows(law, rng, n):
        signal = np.reshape(law.rvs(size=n, random_state=rng), (n, -1))
        return np.hstack([signal, rng.standard_normal((n, noise))])

    return Case(name, lambda rng, n, m: (rows(p, rng, n), rows(q, rng, m)), float(l1))


def shift(name, delta, d=1):
    return pair(name, normal(), normal(delta), 4 * normal.cdf(delta / 2) - 2, noise=d - 1)


def correlation(name, rho, noise=0):
    p, q = (stats.multivariate_normal([0, 0], [[1, r], [r, 1]]) for r in (rho, -rho))
    return pair(name, p, q, 4 / np.pi * np.arcsin(rho), noise)


def mapped(name, case, transform):
    """A one-to-one map of both samples leaves L1 unchanged."""
    return replace(case, name=name, draw=lambda *args: tuple(map(transform, case.draw(*args))))


def contaminated(case, share=0.05):
    """Replace a share of each sample's rows by N(0, 100^2) in every column."""

    def draw(rng, n, m):
        samples = case.draw(rng, n, m)
        for sample in samples:
            rows = rng.choice(len(sample), round(share * len(sample)), replace=False)
            sample[rows] = rng.normal(0, 100, (len(rows), sample.shape[1]))
        return samples

    return Case(case.name + "+outliers", draw, (1 - share) * case.l1, share)


TWO_MODES = Mixture([0.5, 0.5], [normal(-0.9, 0.19**0.5), normal(0.9, 0.19**0.5)])

CLEAN = {
    case.name: case
    for case in [
        shift("null", 0),
        shift("null_5d", 0, 5),
        shift("shift", 1),
        shift("small_shift", 0.2),
        pair("scale", normal(), normal(0, 2)),
        pair("bimodal", TWO_MODES, normal()),
        pair("t3_shift", stats.t(3), stats.t(3, 1)),
        pair("lognormal", stats.lognorm(1), stats.lognorm(1, scale=np.exp(0.5))),
        pair("uniform_shift", stats.uniform(), stats.uniform(0.3), 0.6),
        shift("near_disjoint", 4),
        correlation("correlation", 0.5),
        shift("shift_5d", 1, 5),
        shift("shift_20d", 1, 20),
        pair("bimodal_5d", TWO_MODES, normal(), noise=4),
        mapped("wild_scales", shift("", 1, 2), lambda z: z * [1e-3, 1e6]),
    ]
}


def basic():
    """Shifts, scales, modes and correlations, a few of them with outliers."""
    return [
        *CLEAN.values(),
        *(
            contaminated(CLEAN[name])
            for name in ("null", "shift", "bimodal", "correlation", "shift_5d")
        ),
    ]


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


def hard():
    """Rotated, collinear, spiked, heavy-tailed and discrete laws."""
    banana = by_log_ratio("", bent, plain, bend_log_ratio, noise=3)
    board = with_noise(chequered, 3), with_noise(lambda rng, n: rng.random((n, 2)) * 4, 3)
    chain = 0.3 ** np.abs(np.subtract.outer(*2 * [np.arange(10)]))
    skewed = stats.gamma(2, -(2**0.5), 2**-0.5)
    margins = [
        (stats.poisson(2), stats.poisson(2.5)),
        (stats.bernoulli(0.3), stats.bernoulli(0.4)),
        (stats.lognorm(1), stats.lognorm(1.3)),
        (stats.t(3), stats.t(3, 0.3)),
        (stats.expon(), stats.expon(0, 1.3)),
        *3 * [(normal(), normal())],
    ]

    return [
        rotated("rotated_bimodal_2d", pair("", TWO_MODES, normal(), noise=1)),
        rotated("rotated_bimodal_5d", CLEAN["bimodal_5d"]),
        rotated("rotated_bimodal_10d", pair("", TWO_MODES, normal(), noise=9)),
        rotated("rotated_skew_5d", pair("", skewed, normal(), noise=4)),
        rotated("rotated_banana_5d", banana),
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
        drawn(
            "far_clusters_and_shift", clustered(30), clustered(-30), 0.2 + 0.9 * shift("", 0.5).l1
        ),
        pair("poisson", stats.poisson(3), stats.poisson(4)),
        pair("overdispersed", stats.nbinom(2, 0.2), stats.poisson(8), noise=2),
        pair(
            "zero_inflated",
            mixed(0.7, atom(0), stats.lognorm(1)),
            mixed(0.85, atom(0), stats.lognorm(1)),
        ),
        pair("point_mass", mixed(0.2, atom(1)), normal(), noise=2),
        laws("mixed_margins", *(Product(*side) for side in zip(*margins, strict=True))),
        laws("chain_10d", normals(10, chain), normals(10)),
        laws("wider_10d", normals(10, 1.4), normals(10)),
        correlation("correlation_20d", 0.5, noise=18),
        drawn("chequerboard_5d", *board, 0.5),
        shift("null_50d", 0, 50),
        laws("null_t1_5d", *2 * [stats.multivariate_t(np.zeros(5), df=1)]),
    ]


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


def unseen():
    """Other laws, and populations split by a rule."""
    return [
        pair("beta", stats.beta(0.5, 0.5), stats.beta(2, 2), noise=1),
        pair("laplace_3d", stats.laplace(0, 0.5**0.5), normal(), noise=2),
        pair("weibull", stats.weibull_min(0.7), stats.weibull_min(1.2), noise=4),
        pair("truncated", stats.truncnorm(-1, 9), normal(), noise=7),
        pair(
            "three_modes",
            Mixture([0.3, 0.4, 0.3], [normal(c, 0.4) for c in (-2, 0, 2)]),
            stats.t(5),
        ),
        pair("levy", stats.levy(), stats.levy(0, 3), noise=2),
        pair("binomial", stats.binom(20, 0.5), stats.betabinom(20, 4, 4), noise=3),
        pair("zipf", stats.zipfian(1.2, 200), stats.zipfian(1.6, 200)),
        pair("two_spikes", mixed(0.1, normal(1, 0.01)), mixed(0.1, normal(1.1, 0.01)), noise=2),
        mapped("rounded_shift", shift("", 0.6, 3), lambda z: np.round(z, 1)),
        rotated(
            "rotated_uniform_4d", pair("", stats.uniform(-(3**0.5), 12**0.5), normal(), noise=3)
        ),
        rotated("rotated_exponential_8d", pair("", stats.expon(-1), normal(), noise=7)),
        collinear("collinear_scale", pair("", normal(), normal(0, 1.8), noise=5), 1e-3),
        laws("t3_against_normal_6d", stats.multivariate_t(np.zeros(6), df=3), normals(6)),
        laws("equicorrelated_8d", normals(8, 0.7 * np.eye(8) + 0.3), normals(8)),
        laws("binary_12d", *(Product(*12 * [stats.bernoulli(share)]) for share in (0.3, 0.38))),
        laws(
            "lognormal_10d", *(Product(*10 * [stats.lognorm(1, 0, scale)]) for scale in (1, 1.25))
        ),
        split("ring", normal_rows(4), lambda z: 0.2 + 0.7 * (abs(radius(z) - 1.2) < 0.35)),
        split("quadrants", normal_rows(6), lambda z: 0.5 + 0.3 * np.sign(z[:, 0] * z[:, 1])),
        split("triple_product", normal_rows(3), lambda z: special.expit(2 * z.prod(1))),
        split(
            "diagonal_wave", uniform_rows(3), lambda z: 0.5 + 0.4 * np.sin(9 * (z[:, 0] + z[:, 1]))
        ),
        split("corner", uniform_rows(5), lambda z: 0.4 + 0.55 * (z[:, :3] > 0.4).all(1)),
        split("customers", customers, by_age_and_income),
        split("one_segment", customers, lambda z: 0.4 + 0.5 * z[:, 3] * (z[:, 0] < 45)),
        drawn("null_customers", customers, customers, 0),
    ]


def correlated_pairs(rng, nats, pairs, rows):
    """Normal pairs with this mutual information, and the same with the pairs broken."""
    rho = np.sqrt(1 - np.exp(-2 * nats / pairs))
    a, noise = rng.normal(size=(2, rows, pairs))
    b = rho * a + np.sqrt(1 - rho**2) * noise
    return np.c_[a, b], np.c_[a, rng.permutation(b)]
