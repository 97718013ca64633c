"""Integrals of normals, against high-precision arithmetic and numerical integration."""

from math import comb

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from helpers import approx
from scipy import integrate, stats

import jaxbreg as jb

MODEL = jb.GaussianDifference()
power_integral = jax.jit(MODEL.power_integral, static_argnums=1)
l1 = jax.jit(MODEL.l1)


def binomial_sum(theta, k):
    """The textbook formula, with enough digits to survive its cancellation."""

    def exact(array):
        return mp.matrix(np.asarray(array, float).tolist())

    with mp.workdps(120):
        gap = exact(np.atleast_1d(theta["mu1"])) - exact(np.atleast_1d(theta["mu2"]))
        if "sigma1" in theta:
            one, two = (exact([[theta[key]]]) ** 2 for key in ("sigma1", "sigma2"))
        else:
            one, two = exact(theta["cov1"]), exact(theta["cov2"])
        total = 0
        for j in range(k + 1):
            i, mixed = k - j, j * one + (k - j) * two
            size = mp.det(one) ** (1 - i) * mp.det(two) ** (1 - j) / mp.det(mixed)
            decay = mp.exp(-i * j * (gap.T * mixed**-1 * gap)[0] / 2)
            total += (-1) ** j * comb(k, j) * mp.sqrt(size) * decay
        return float(total * (2 * mp.pi) ** (-len(gap) * (k - 1) / 2))


def normals_apart(separation, d, rng, dtype):
    shift, stretch = rng.normal(size=d), rng.normal(size=(d, d))
    length = np.sqrt((shift**2).sum() + (stretch**2).sum()) / separation
    values, vectors = np.linalg.eigh((stretch + stretch.T) / (2 * length))
    factor, mean = 1.3 * np.eye(d) + 0.2 * np.tril(np.ones((d, d))), np.full(d, 0.25)
    other, other_mean = factor @ vectors * np.exp(values), mean + factor @ shift / length
    if d == 1:
        theta = {"mu1": mean, "mu2": other_mean, "sigma1": factor, "sigma2": abs(other)}
    else:
        theta = {"mu1": mean, "mu2": other_mean, "cov1": factor @ factor.T, "cov2": other @ other.T}
        theta["cov2"] = (theta["cov2"] + theta["cov2"].T) / 2
    return {key: value.squeeze().astype(dtype) for key, value in theta.items()}


@pytest.mark.parametrize(("d", "k"), [(1, 2), (1, 4), (1, 6), (3, 2), (3, 4)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 3e-4)])
def test_power_integral_keeps_its_digits_at_every_separation(d, k, dtype, tolerance, rng):
    for separation in 4 * [1e-5, 1e-3, 0.03, 0.1, 0.3, 0.6, 0.8, 1, 1.5, 2, 4]:
        theta = normals_apart(separation, d, rng, dtype)
        value = power_integral(theta, k)
        assert value.dtype == dtype
        assert value == approx(binomial_sum(theta, k), rel=tolerance, abs=0)


def test_power_integral_is_the_integral():
    theta = {"mu1": -0.3, "mu2": 0.9, "sigma1": 0.8, "sigma2": 1.5}
    expected, _ = integrate.quad(
        lambda x: (stats.norm.pdf(x, -0.3, 0.8) - stats.norm.pdf(x, 0.9, 1.5)) ** 4, -20, 20
    )
    assert power_integral(theta, 4) == approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("mu2", "sigma2"), [(1, 1), (-1, 1), (0, 2), (0, 0.01), (0.9, 1.5), (1, 1 + 1e-9), (10, 1)]
)
def test_l1_in_one_dimension(mu2, sigma2):
    grid = np.sinh(np.linspace(-4, 4, 2_000_001))
    expected = np.abs(np.diff(stats.norm.cdf(grid) - stats.norm.cdf(grid, mu2, sigma2))).sum()
    theta = {"mu1": 0.0, "mu2": float(mu2), "sigma1": 1.0, "sigma2": float(sigma2)}
    assert l1(theta) == approx(expected, abs=1e-7)


def test_l1_gradient_keeps_the_widths_when_they_are_equal():
    gradient = jax.grad(l1)({"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0})
    assert list(gradient.values()) == approx([-0.70413, 0.70413, -0.35207, -0.35207], 1e-4)


@pytest.mark.parametrize("d", [1, 2])
def test_equal_normals_are_no_distance_apart(d, rng):
    theta = normals_apart(1, d, rng, np.float64)
    theta = {key: theta[key[:-1] + "1"] for key in theta}
    assert l1(theta) == approx(0, abs=1e-12)
    assert power_integral(theta, 4) == 0


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 2e-5)])
def test_l1_in_several_dimensions(dtype, tolerance, rng):
    """Three cases that have closed forms, each seen through a random linear map."""
    d, eye = 4, np.eye(4)
    linear = rng.normal(size=(d, d)) + 3 * eye

    def mapped(mean, cov1, cov2):
        theta = {"mu1": np.zeros(d), "mu2": linear @ mean}
        theta |= {"cov1": linear @ cov1 @ linear.T, "cov2": linear @ cov2 @ linear.T}
        return l1({key: jnp.asarray(value, dtype) for key, value in theta.items()})

    for mu, sigma in [(1, 1), (0, 2), (0.01, 1.01), (3, 0.2), (12, 1)]:
        alone = l1({"mu1": 0.0, "mu2": float(mu), "sigma1": 1.0, "sigma2": float(sigma)})
        value = mapped(mu * eye[0], eye, np.diag([sigma**2, 1, 1, 1]))
        assert value == approx(alone, abs=tolerance)

    correlation = np.zeros((d, d))
    correlation[0, 1] = correlation[1, 0] = 0.5
    value = mapped(np.zeros(d), eye + correlation, eye - correlation)
    assert value == approx(4 / np.pi * np.arcsin(0.5), abs=tolerance)

    radius = d * np.log(4) / (1 - 1 / 4)
    expected = 2 * (stats.chi2.cdf(radius, d) - stats.chi2.cdf(radius / 4, d))
    assert mapped(np.zeros(d), eye, 4 * eye) == approx(expected, abs=tolerance)


def test_l1_gradient_in_several_dimensions(rng):
    theta = normals_apart(1, 2, rng, np.float64)
    direction = normals_apart(1, 2, rng, np.float64)
    ahead, behind = ({k: theta[k] + h * direction[k] for k in theta} for h in (1e-4, -1e-4))
    slope = jax.jvp(l1, (theta,), (direction,))[1]
    assert slope == approx((l1(ahead) - l1(behind)) / 2e-4, rel=1e-4)
