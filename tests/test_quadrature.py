"""The integrals of a user's own density or difference follow the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx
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


@pytest.mark.parametrize("d", [1, 2, 3])
def test_far_and_narrow_components_have_their_mass(d, rng):
    for case in MIXTURES.values():
        x, theta = mixture(rng, d, *case)
        loss = jb.objective(jb.KullbackLeibler(), jb.DensityModel(log_mixture, theta))
        parts = stats.norm.logpdf(x[:, None], theta["means"], np.array(case[2])[:, None]).sum(2)
        likelihood = np.log(np.exp(parts) @ case[0]).mean()
        assert loss(theta, x) + likelihood + 1 == approx(1, abs=2e-3), case


@pytest.mark.parametrize("d", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_the_fit_is_the_maximum_likelihood_one(d, rng):
    for name in "far", "rare and remote", "even":
        x, theta = mixture(rng, d, *MIXTURES[name])
        fit = jb.fit(jb.KullbackLeibler(), jb.DensityModel(log_mixture, theta), x)
        assert fit.status == jb.Status.CONVERGED
        shares = jax.nn.softmax(jnp.append(fit.theta["odds"], 0))
        assert shares == approx(MIXTURES[name][0], abs=2e-3)


def test_a_difference_with_a_far_narrow_part(rng):
    def difference(theta, x):
        return jax.nn.sigmoid(theta[0]) * (norm.pdf(x, 500 + theta[1], 0.1) - norm.pdf(x))

    x, y = np.r_[rng.normal(size=1600), rng.normal(500, 0.1, 400)], rng.normal(size=2000)
    fit = jb.fit(jb.DensityPower(1), jb.DifferenceModel(difference, np.zeros(2)), x, y)
    assert fit.l1 == approx(0.4, abs=0.04)
    assert fit.l1 == approx(2 * jax.nn.sigmoid(fit.theta[0]), rel=1e-4)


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


@pytest.mark.parametrize("d", [1, 2])
def test_heavy_tails_skew_and_ties_are_trusted(d, rng):
    def student(theta, x):
        return jax.scipy.stats.t.logpdf(x, 2, theta[0], jnp.exp(theta[1])).sum()

    model = jb.DensityModel(student, np.zeros(2))
    draws = rng.standard_t(2, (2000, d))
    for x in draws, draws.round(), np.exp(draws.clip(max=5)):
        _, location, scale = stats.t.fit(x.ravel(), f0=2)
        fit = jb.fit(jb.KullbackLeibler(), model, x)
        assert fit.theta == approx([location, np.log(scale)], abs=2e-3)
