"""The integrals of a user's own density or difference follow the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow
from jax.scipy.stats import norm
from scipy import stats

import jaxbreg as jb


def log_mixture(theta, point):
    parts = norm.logpdf(point[None], theta["means"], jnp.exp(theta["logs"])[:, None]).sum(1)
    return jax.nn.logsumexp(jax.nn.log_softmax(jnp.append(theta["odds"], 0)) + parts)


def mixture(rng, d, shares, means, widths, rows=2000):
    """A shuffled sample with exactly these shares, and the true θ."""
    labels = rng.permutation(
        np.repeat(np.arange(len(shares)), np.multiply(shares, rows).astype(int))
    )
    means, widths = np.outer(means, np.ones(d)), np.array(widths, float)
    theta = {
        "odds": np.log(shares[:-1]) - np.log(shares[-1]),
        "means": means,
        "logs": np.log(widths),
    }
    return means[labels] + widths[labels, None] * rng.normal(size=(rows, d)), theta


MIXTURES = {
    "far": ([0.6, 0.2, 0.2], [0, 12, -30], [1, 1, 1]),
    "rare and remote": ([0.95, 0.03, 0.02], [0, 1000, 40], [1, 1, 0.5]),
    "narrow": ([0.6, 0.2, 0.2], [0, 0.7, -1], [1, 0.02, 0.004]),
    "even": ([0.34, 0.33, 0.33], [-50, 0, 50], [1, 0.1, 3]),
    "narrow bulk": ([0.7, 0.2, 0.1], [0, 0, 200], [0.01, 5, 1]),
}


@pytest.mark.parametrize("d", [1, 2, slow(3)])
def test_far_and_narrow_components_have_their_mass(d, rng):
    for case in MIXTURES.values():
        x, theta = mixture(rng, d, *case)
        loss = jb.objective(jb.KullbackLeibler(), jb.DensityModel(log_mixture, theta))
        parts = stats.norm.logpdf(x[:, None], theta["means"], np.array(case[2])[:, None]).sum(2)
        likelihood = np.log(np.exp(parts) @ case[0]).mean()
        assert loss(theta, x) + likelihood + 1 == approx(1, abs=2e-3), case


@pytest.mark.parametrize("d", [1, slow(3), slow(10)])
def test_the_fit_is_the_maximum_likelihood_one(d, rng):
    for name in ("far", "rare and remote", "even")[: 3 if d <= 3 else 1]:
        x, theta = mixture(rng, d, *MIXTURES[name])
        fit = jb.fit(jb.KullbackLeibler(), jb.DensityModel(log_mixture, theta), x)
        assert fit.status == jb.Status.CONVERGED
        shares = jax.nn.softmax(jnp.append(fit.theta["odds"], 0))
        assert shares == approx(MIXTURES[name][0], abs=2e-3 if d <= 3 else 5e-3)


@pytest.mark.slow
def test_a_difference_with_a_far_narrow_part(rng):
    def difference(theta, x):
        return jax.nn.sigmoid(theta[0]) * (norm.pdf(x, 500 + theta[1], 0.1) - norm.pdf(x))

    x, y = np.r_[rng.normal(size=1600), rng.normal(500, 0.1, 400)], rng.normal(size=2000)
    fit = jb.fit(jb.DensityPower(1), jb.DifferenceModel(difference, np.zeros(2)), x, y)
    assert fit.l1 == approx(0.4, abs=0.04)
    assert fit.l1 == approx(2 * jax.nn.sigmoid(fit.theta[0]), rel=1e-4)


@pytest.mark.slow
def test_a_given_theta_and_a_scaled_model_get_a_retrys_nodes_too(rng):
    """The bulk's nodes miss the narrow far part, so a first attempt is wrong."""

    def log_density(theta, x):
        parts = jnp.stack([norm.logpdf(x), norm.logpdf(x, 500, 0.1)])
        return jax.nn.logsumexp(jax.nn.log_softmax(jnp.append(0, theta["odds"])) + parts)

    x, score = np.r_[rng.normal(size=1600), rng.normal(500, 0.1, 400)], jb.KullbackLeibler()
    model, truth = jb.DensityModel(log_density, {"odds": 0.0}), {"odds": np.log(0.2 / 0.8)}
    scaled = jb.fit(score, jb.Scaled(model), x)
    assert list(scaled.theta.values()) == approx([truth["odds"], 1], abs=1e-3)

    def on_odds(weights):
        return jb.influence(score, model, truth, jb.Sample(x, weights), z_p=500.0).theta["odds"]

    # The log-odds of a share s moves by 1 / s under an outlier in that part.
    value, slopes = jax.value_and_grad(on_odds)(np.ones(2000))
    assert value == approx(5, rel=1e-3)
    assert np.isfinite(slopes).all()


def test_an_integral_that_cannot_be_trusted_is_no_estimate(rng):
    def comb(log_width, x):  # thirty narrow teeth, more than there are grids
        return jax.nn.logsumexp(
            norm.logpdf(x, jnp.arange(30.0), 1e-3 * jnp.exp(log_width))
        ) - np.log(30)

    x = rng.integers(0, 30, 3000) + rng.normal(0, 1e-3, 3000)
    fit = jb.fit(jb.KullbackLeibler(), jb.DensityModel(comb, 0.0), x)
    assert fit.status == jb.Status.BAD_INTEGRAL
    assert np.isnan(fit.theta)
    nodes, step = np.linspace(-1, 30, 62_001, retstep=True)
    model = jb.DensityModel(comb, 0.0, quadrature=(nodes, np.full_like(nodes, step)))
    assert jb.fit(jb.KullbackLeibler(), model, x).theta == approx(0, abs=0.06)


@pytest.mark.parametrize("d", [1, slow(2)])
def test_heavy_tails_skew_and_ties_are_trusted(d, rng):
    def student(theta, x):
        return jax.scipy.stats.t.logpdf(x, 2, theta[0], jnp.exp(theta[1])).sum()

    model = jb.DensityModel(student, np.zeros(2))
    draws = rng.standard_t(2, (2000, d))
    for x in draws, draws.round(), np.exp(draws.clip(max=5)):
        _, location, scale = stats.t.fit(x.ravel(), f0=2)
        fit = jb.fit(jb.KullbackLeibler(), model, x)
        assert fit.theta == approx([location, np.log(scale)], abs=2e-3)


def independent_normals(theta, point):
    return norm.logpdf(point, theta[0], jnp.exp(theta[1])).sum()


class Power(jb.Score):
    """The density-power score, with nothing to tell the engine so."""

    def __init__(self, alpha):
        self.alpha = alpha

    def data_term(self, g):
        return (1 + self.alpha) * g.power(self.alpha)

    def base_term(self, g):
        return self.alpha * g.power(1 + self.alpha)


@pytest.mark.slow
def test_ten_columns_are_integrated_to_the_stated_error_or_refused(rng):
    model, z = jb.DensityModel(independent_normals, np.zeros((2, 10))), rng.normal(size=(2000, 10))
    for x in 2 + z * np.linspace(0.5, 2, 10), z / 2 + rng.normal(size=(2000, 1)), np.abs(z):
        mean, log_sd = jb.fit(jb.KullbackLeibler(), model, x).theta
        assert (mean - x.mean(0)) / x.std(0) == approx(0, abs=0.01)
        assert log_sd == approx(np.log(x.std(0)), abs=0.01)

    def corners(log_width, point):  # 1,024 narrow peaks
        return (norm.logpdf(jnp.abs(point), 1, 0.02 * jnp.exp(log_width)) - np.log(2)).sum()

    x = rng.choice([-1, 1], z.shape) + 0.02 * z
    fit = jb.fit(jb.KullbackLeibler(), jb.DensityModel(corners, 0.0), x)
    assert fit.status == jb.Status.BAD_INTEGRAL


@pytest.mark.slow
def test_a_difference_in_ten_columns(rng):
    def shift(mean, point):
        return jnp.exp(norm.logpdf(point).sum()) - jnp.exp(norm.logpdf(point - mean).sum())

    x, y = rng.normal(size=(2, 4000, 10)) + [[[0]], [[0.5]]]
    model = jb.DifferenceModel(shift, np.full(10, 0.2))
    fit = jb.fit(jb.DensityPower(1), model, x, y)
    assert fit.l1 == approx(4 * stats.norm.cdf(np.linalg.norm(fit.theta) / 2) - 2, rel=0.01)
    stderr = jb.uncertainty(jb.DensityPower(1), model, fit, x, y).l1_stderr
    assert abs(fit.l1 - (4 * stats.norm.cdf(10**0.5 / 4) - 2)) < 4 * stderr < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("score", [Power(0.5), jb.Bregman(lambda g: g**1.5)])
def test_a_users_score_on_a_normal_whose_density_underflows(score, rng, float32):
    z = rng.normal(size=(2000, 10))
    expected = jb.fit(jb.DensityPower(0.5), jb.Gaussian(), z).theta["cov"]
    for unit in 1, 100, 1e4:
        found = jb.fit(score, jb.Gaussian(), unit * z).theta["cov"]
        assert found / unit**2 == approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("score", [Power(1), jb.DensityPower(1)])
def test_a_users_density_that_underflows(score, rng, float32):
    z = rng.normal(size=(2000, 10))

    def fitted(unit):
        start = np.outer([0, np.log(unit)], np.ones(10))
        return jb.fit(score, jb.DensityModel(independent_normals, start), unit * z).theta - start

    assert fitted(300) / np.array([[300], [1]]) == approx(fitted(1), abs=1e-3)


@pytest.mark.slow
def test_any_function_of_two_normals_in_ten_columns(rng):
    model, factor = jb.GaussianDifference(), np.eye(10) + rng.normal(0, 0.1, (10, 10))
    theta = {"mu1": np.zeros(10), "mu2": np.full(10, 0.2), "cov1": np.eye(10)}
    theta["cov2"] = factor @ factor.T
    x, y = rng.normal(size=(2, 100, 10))
    own, closed = (
        jax.value_and_grad(jb.objective(score, model))(theta, x, y)
        for score in (jb.Bregman(jnp.square), jb.DensityPower(1))
    )
    assert own[0] == approx(closed[0], rel=1e-9, abs=0)
    assert own[1]["cov2"] == approx(closed[1]["cov2"], rel=1e-6, abs=1e-16)
    assert model.integrate(theta, lambda g: abs(g.value)) == approx(model.l1(theta), rel=0.015)
