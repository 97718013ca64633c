"""Densities on an interval, on the counts, and on a list of values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow
from jax.scipy import stats as laws
from jax.scipy.special import gammaln
from scipy import integrate, optimize, stats

import jaxbreg as jb

KL = jb.KullbackLeibler()


def gamma(t, x):
    return laws.gamma.logpdf(x, jnp.exp(t[0]), scale=jnp.exp(t[1]))


def weibull(t, x):
    shape, scale = jnp.exp(t)
    return jnp.log(shape / scale) + (shape - 1) * jnp.log(x / scale) - (x / scale) ** shape


def beta(t, x):
    return laws.beta.logpdf(x, *jnp.exp(t))


def lognormal(t, x):
    return laws.norm.logpdf(jnp.log(x), t[1], jnp.exp(t[0])) - jnp.log(x)


def poisson(t, k):
    return laws.poisson.logpmf(k, jnp.exp(t[0]))


def negative_binomial(t, k):
    size, mean = jnp.exp(t)
    return laws.nbinom.logpmf(k, size, size / (size + mean))


def fit_negative_binomial(k):
    def loss(log_size):
        size = np.exp(log_size)
        return -stats.nbinom.logpmf(k, size, size / (size + k.mean())).mean()

    return np.exp(optimize.minimize_scalar(loss, (-1, 1)).x), k.mean()


# Each model, its support, SciPy's estimate, and laws to draw from.
FAMILIES = {
    gamma: (
        (0, None),
        lambda x: stats.gamma.fit(x, floc=0)[::2],
        [stats.gamma(a, scale=s) for a, s in [(0.1, 1), (0.6, 2), (3, 1e4), (400, 1e-3)]],
    ),
    weibull: (
        (0, None),
        lambda x: stats.weibull_min.fit(x, floc=0)[::2],
        [stats.weibull_min(c, scale=s) for c, s in [(0.4, 2), (1.5, 300), (8, 1)]],
    ),
    beta: (
        (0, 1),
        lambda x: stats.beta.fit(x, floc=0, fscale=1)[:2],
        [stats.beta(a, b) for a, b in [(0.5, 0.5), (0.2, 3), (2, 0.4), (300, 100)]],
    ),
    lognormal: (
        (0, None),
        lambda x: stats.lognorm.fit(x, floc=0)[::2],
        [stats.lognorm(s, scale=m) for s, m in [(1, 1), (4, 10), (0.05, 3)]],
    ),
    poisson: ("counts", lambda k: [k.mean()], [stats.poisson(m) for m in (0.05, 3, 80, 3000)]),
    negative_binomial: (
        "counts",
        fit_negative_binomial,
        [stats.nbinom(n, n / (n + m)) for n, m in [(2, 5), (0.3, 40), (1, 2000), (20, 300)]],
    ),
}


@pytest.mark.parametrize(
    "fn", [gamma, negative_binomial, *map(slow, [weibull, beta, lognormal, poisson])]
)
def test_the_likelihood_is_scipys(fn, rng):
    support, estimate, cases = FAMILIES[fn]
    model = jb.DensityModel(fn, np.zeros(1 if fn is poisson else 2), support=support)
    for law in cases:
        x = law.rvs(2000, random_state=rng)
        assert np.exp(jb.fit(KL, model, x).theta) == approx(estimate(x), rel=1e-3), law.args


@pytest.mark.slow
def test_a_pole_in_float32_and_in_batches(rng, float32):
    xs = rng.gamma(0.6, 2, (3, 3000))
    model = jb.DensityModel(gamma, np.zeros(2), support=(0, None))
    expected = [stats.gamma.fit(x, floc=0)[::2] for x in xs]
    xs[2, 0], expected[2] = -1, [np.nan, np.nan]
    for strategy in "cpu", "gpu":
        fits = jb.fit_batch(KL, model, xs, strategy=strategy)
        assert np.exp(fits.theta) == approx(expected, rel=1e-3, nan_ok=True)
        assert fits.status[2] == jb.Status.NON_FINITE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "law"),
    [
        (gamma, stats.gamma(3, scale=1e4)),
        (weibull, stats.weibull_min(1.5, scale=300)),
        (beta, stats.beta(0.5, 0.5)),
    ],
)
def test_float32_from_a_far_start_and_beside_an_end(fn, law, rng, float32):
    support, estimate, _ = FAMILIES[fn]
    x = np.append(law.rvs(3000, random_state=rng), 1 - 1e-9)
    fit = jb.fit(KL, jb.DensityModel(fn, np.zeros(2), support=support), x)
    assert np.exp(fit.theta) == approx(estimate(x), rel=5e-3 if fn is beta else 1e-3)


def test_a_robust_poisson_fit_is_the_minimum_of_the_sum(rng):
    k = np.r_[rng.poisson(3, 1800), rng.poisson(40, 200)]

    def loss(rate):
        base = (stats.poisson.pmf(np.arange(99), rate) ** 1.5).sum()
        return 0.5 * base - 1.5 * (stats.poisson.pmf(k, rate) ** 0.5).mean()

    model = jb.DensityModel(poisson, np.ones(1), support="counts")
    fit = jb.fit(jb.DensityPower(0.5), model, k)
    rate = optimize.minimize_scalar(loss, (2, 4)).x
    assert np.exp(fit.theta[0]) == approx(rate, rel=1e-6)
    assert fit.predict([2, 2.5, -1]) == approx([stats.poisson.pmf(2, rate), 0, 0], rel=1e-5)


@pytest.mark.slow
def test_a_pole_that_would_lead_a_power_score_is_named(rng):
    model = jb.DensityModel(beta, np.zeros(2), support=(0, 1))
    for shapes in (0.4, 2), (2, 0.4):
        x = rng.beta(*shapes, 3000)
        assert jb.fit(jb.DensityPower(0.5), model, x).status == jb.Status.POLE
        assert np.exp(jb.fit(jb.DensityPower(0.1), model, x).theta) == approx(shapes, rel=0.2)


@pytest.mark.slow
def test_derivatives_pass_the_nodes_at_the_ends_of_the_floats(rng):
    x, score = rng.weibull(0.8, 500), jb.DensityPower(0.2)
    model = jb.DensityModel(weibull, np.zeros(2), support=(0, None))
    slopes = jax.grad(lambda log: jb.fit(score, model, x * jnp.exp(log)).theta[1])(0.0)
    assert slopes == approx(1, rel=1e-5)
    fit = jb.fit(score, model, x)
    assert np.isfinite(jb.uncertainty(score, model, fit, x).theta_stderr).all()
    assert jb.influence(score, model, fit, x, z_p=-1.0).status == jb.Status.NON_FINITE


@pytest.mark.slow
@pytest.mark.parametrize("second", [(0, 1), [0.5, 1.5, 4.0]])
def test_each_column_has_its_own_support(second, rng):
    is_listed = isinstance(second, list)
    y = rng.choice(second, 2000, p=[0.2, 0.3, 0.5]) if is_listed else rng.beta(0.5, 1, 2000)
    x = np.c_[rng.gamma(0.7, 2, 2000), y]

    def other(t, y):  # the KL score finds the constant too
        return t[0] * jnp.log(y) + t[1]

    model = jb.DensityModel(
        lambda t, x: gamma(t[:2], x[0]) + other(t[2:], x[1]),
        np.zeros(4),
        support=[(0, None), second],
    )
    theta = jb.fit(KL, model, x).theta
    assert np.exp(theta[:2]) == approx(stats.gamma.fit(x[:, 0], floc=0)[::2], rel=1e-3)
    if is_listed:
        chances = np.exp(other(theta[2:], np.array(second)))
        assert [chances.sum(), chances @ np.log(second)] == approx([1, np.log(y).mean()], rel=1e-3)
    else:
        assert theta[2] + 1 == approx(-1 / np.log(y).mean(), rel=1e-3)


@pytest.mark.slow
def test_the_l1_of_a_difference_is_taken_on_its_support(rng):
    def fitted(law, support, x, y):
        def difference(t, z):
            return law(z, jnp.exp(t[0])) - law(z, jnp.exp(t[1]))

        model = jb.DifferenceModel(difference, np.array([0.5, 1.5]), support=support)
        return jb.fit(jb.DensityPower(1), model, x, y)

    fit = fitted(laws.poisson.pmf, "counts", *rng.poisson([[2], [4]], (2, 2000)))
    first, second = stats.poisson.pmf(np.arange(60), np.exp(fit.theta)[:, None])
    assert fit.l1 == approx(np.abs(first - second).sum())
    assert np.exp(fit.theta) == approx([2, 4], rel=0.15)

    fit = fitted(laws.gamma.pdf, (0, None), *rng.gamma([[2], [4]], 1, (2, 2000)))
    a, b = (stats.gamma(shape).pdf for shape in np.exp(fit.theta))
    assert fit.l1 == approx(integrate.quad(lambda z: abs(a(z) - b(z)), 0, 60)[0], rel=1e-4)


def half_normal(t, z):
    return jnp.where(z >= 0, -((z - t[0]) ** 2) / (2 * jnp.exp(2 * t[1])), -jnp.inf)


def smooth_poisson(t, k):
    return k * t[0] - jnp.exp(t[0]) - gammaln(k + 1)


@pytest.mark.parametrize(
    ("score", "fn", "law"),
    [
        (KL, gamma, stats.gamma(0.6)),
        slow(KL, lognormal, stats.lognorm(1)),
        slow(KL, lognormal, stats.lognorm(0.05)),
        slow(KL, beta, stats.beta(0.5, 0.5)),
        slow(jb.DensityPower(0.5), poisson, stats.poisson(3)),
        slow(KL, smooth_poisson, stats.poisson(3)),
        slow(KL, negative_binomial, stats.nbinom(2, 0.3)),
        (jb.Hyvarinen(), half_normal, stats.halfnorm()),
    ],
)
def test_a_missing_support_is_named(score, fn, law, rng):
    fit = jb.fit(score, jb.DensityModel(fn, np.zeros(2)), law.rvs(2000, random_state=rng))
    assert not fit.converged
    assert "support=" in repr(fit)


@pytest.mark.parametrize(
    ("fn", "support", "law", "truth"),
    [
        (gamma, (0, None), stats.gamma(0.5, scale=3), np.log([0.5, 3])),
        slow(beta, (0, 1), stats.beta(0.5, 2), np.log([0.5, 2])),
        slow(half_normal, (0, None), stats.halfnorm(scale=2), [0, np.log(2)]),
        slow(half_normal, (1, 3), stats.truncnorm(-1, 3, 1.5, 0.5), [1.5, np.log(0.5)]),
    ],
)
def test_score_matching_on_an_interval(fn, support, law, truth):
    quantiles = law.ppf((np.arange(30_000) + 0.5) / 30_000)
    fit = jb.fit(jb.Hyvarinen(), jb.DensityModel(fn, np.zeros(2), support=support), quantiles)
    assert fit.theta == approx(truth, abs=0.02)


@pytest.mark.parametrize("natural", [True, slow(False)])
def test_score_matching_in_raw_units(natural, rng, float32):
    def normal(t, z):
        return t[0] * z - t[1] * z**2 / 2 if natural else -((z - t[0]) ** 2) / jnp.exp(2 * t[1]) / 2

    model = jb.DensityModel(normal, np.array([0.0, 1.0]))
    for mean, sd in (5e4, 1.2e4), (3e-4, 1e-4), (170, 10):
        x = rng.normal(mean, sd, 1000)
        a, b = jb.fit(jb.Hyvarinen(), model, x).theta
        found = [a / b, b**-0.5] if natural else [a, np.exp(b)]
        assert found == approx([x.mean(), x.std()], rel=2e-3)


@pytest.mark.parametrize("support", [(1, 0), "count", [], (0, 1, None), [np.nan, 1], 3, [(0, "a")]])
def test_a_support_that_means_nothing_is_refused(support):
    with pytest.raises(ValueError, match="support must be"):
        jb.DensityModel(gamma, np.zeros(2), support=support)


@pytest.mark.parametrize(
    ("score", "support", "message"),
    [
        (KL, (0, None), "from 0 to inf, but x holds -1"),
        (KL, "counts", "counts .* holds 0.5. 2 of its 4"),
        (KL, [0.5, 2], r"values \[0.5, 2. \], but x holds -1"),
        (KL, [(0, 1), (0, 1)], "describes 2 columns, but there are 1"),
        (jb.Hyvarinen(), "counts", "continuous"),
    ],
)
def test_rows_outside_the_support_are_refused(score, support, message):
    x = jb.Sample([0.5, -1.0, 2.0, 2.0, -7.0], [1, 1, 1, 1, 0])
    with pytest.raises(ValueError, match=message):
        jb.fit(score, jb.DensityModel(gamma, np.zeros(2), support=support), x)
