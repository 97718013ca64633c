"""Kernel density estimates, against SciPy, Fourier transforms and brute force."""

import numpy as np
import pytest
from helpers import approx
from scipy import optimize, stats

import jaxbreg as jb
from jaxbreg.core.smoothing import KERNELS

GRID = np.linspace(-40, 40, 16_001)


def test_the_gaussian_estimate_is_scipys(rng):
    x, weights, at = rng.normal(size=1500), rng.random(1500), np.linspace(-5, 5, 300)
    peer = stats.gaussian_kde(x, 0.2, weights)
    found = jb.kde(x, bandwidth=peer.covariance.item() ** 0.5, weights=weights)
    assert found(at) == approx(peer(at), rel=1e-10)


def test_several_columns_take_a_product(rng):
    x, at = rng.normal(size=(50, 3)), rng.normal(size=(4, 3))
    expected = stats.laplace.pdf(at[:, None], x, [0.5, 1, 2]).prod(2).mean(1)
    assert jb.kde(x, kernel="laplace", bandwidth=[0.5, 1, 2])(at) == approx(expected)


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("gaussian", lambda w: np.exp(-(w**2) / 2)),
        ("laplace", lambda w: 1 / (1 + w**2)),
        ("second_derivative", lambda w: 1 / (1 + w**4)),
    ],
)
def test_each_kernel_has_its_fourier_transform(name, transform):
    omega = np.array([0, 0.7, 2.0])
    for power, profile in enumerate(KERNELS[name][:2], 1):
        found = np.trapezoid(profile([GRID]) * np.cos(omega[:, None] * GRID), GRID)
        assert found == approx(transform(omega) ** power, abs=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("d", "tolerance"), [(1, 1e-3), (2, 0.02)])
def test_the_fft_agrees_with_the_exact_sum(kernel, d, tolerance, rng):
    x = np.vstack([rng.normal(size=(999, d)), np.full(d, 1e9)])
    density = jb.kde(x + 1e6, kernel=kernel, bandwidth=0.3, weights=rng.random(1000))
    at = np.vstack([rng.normal(0, 2, (200, d)), np.full(d, 1e9)]) + 1e6
    assert density(at, "fft") == approx(density(at), abs=tolerance * density(at).max())


@pytest.mark.parametrize("d", [1, 2])
def test_the_bandwidth_minimises_the_leave_one_out_score(d, rng):
    x = rng.normal(size=(300, d)) + 3 * (rng.random((300, 1)) < 0.5)
    found = jb.kde(x).bandwidth
    gaps, others = x[:, None] - x, ~np.eye(300, dtype=bool)

    def score(multiple):
        square, held_out = (
            stats.norm.pdf(gaps, 0, found * multiple * c).prod(2) for c in (2**0.5, 1)
        )
        return square.mean() - 2 * held_out[others].mean()

    assert optimize.minimize_scalar(score, bounds=(0.3, 3)).x == approx(1, abs=0.03)


def test_ties_do_not_collapse_the_bandwidth(rng):
    x = rng.normal(size=2000)
    for tied in x.round(1), x.round(0), np.repeat(x[:400], 5), np.where(x > 1, x, 0):
        assert 0.1 < jb.kde(tied).bandwidth[0] < 0.8


def test_far_clusters_do_not_inflate_the_bandwidth(rng):
    x = rng.normal(size=2000) + 1000 * (np.arange(2000) % 2)
    assert 0.1 < jb.kde(x).bandwidth[0] < 0.5


def test_the_estimate_does_not_follow_later_changes_to_the_data(rng):
    x = rng.normal(size=50)
    density = jb.kde(x)
    before = density([0.0])
    x += 5
    assert density([0.0]) == before


@pytest.mark.parametrize("law", [stats.norm(3, 2), stats.cauchy()])
def test_the_log_score_estimate_is_a_density_and_close(law, rng):
    density = jb.penalised_density(law.rvs(2000, rng))
    at = np.sinh(np.linspace(-14, 14, 40_001))
    assert density(at).min() >= 0
    assert np.trapezoid(density(at), at) == approx(1, abs=1e-4)
    assert np.trapezoid(np.abs(density(at) - law.pdf(at)), at) < 0.08


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jb.kde(x, kernel="box"), "kernel must be"),
        (lambda x: jb.kde(x, bandwidth=-1), "bandwidth must be"),
        (lambda x: jb.kde(np.c_[x, 0 * x]), "Column 1 is constant"),
        (lambda x: jb.kde(x, weights=-x), "cannot be negative"),
        (lambda x: jb.kde(x)(np.ones((3, 2))), r"shape \(m, 1\)"),
        (lambda x: jb.kde(jb.Sample(x), weights=x * x), "not both"),
        (lambda x: jb.penalised_density(np.c_[x, x]), "one column"),
    ],
)
def test_mistakes_are_named(call, message, pair):
    with pytest.raises(ValueError, match=message):
        call(pair[0])


def test_few_or_rounded_rows_give_no_spikes(rng):
    for _ in range(40):
        assert jb.kde(rng.normal(size=100).round(1)).bandwidth[0] > 0.05
    assert jb.kde(np.c_[rng.normal(size=1000), rng.poisson(2, 1000)]).bandwidth[0] > 0.1
    assert jb.penalised_density(rng.normal(size=10))(np.linspace(-1, 1, 50)).min() > 0.03
    between = jb.penalised_density(rng.normal(40, 3, 1000).round())([40, 40.5])
    assert between == approx([0.133, 0.131], abs=0.02)
