"""Kernel models, against closed forms and quadrature."""

import numpy as np
import pytest
from helpers import approx
from scipy import stats
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb

CENTRES, GRID = np.linspace(-2, 3, 6), np.linspace(-12, 12, 4801)


def features(points, width):
    return np.c_[np.ones(len(points)), np.exp(-((points[:, None] - CENTRES) ** 2) / 2 / width**2)]


def test_the_difference_is_the_least_squares_closed_form(pair):
    basis = [stats.norm.pdf(at[:, None], CENTRES) for at in (*pair, GRID)]
    on_x, on_y, on_grid = (b - b.mean(1, keepdims=True) for b in basis)
    gram = on_grid.T @ on_grid * 0.005
    expected = on_grid @ np.linalg.solve(gram + 5e-4 * np.eye(6), on_x.mean(0) - on_y.mean(0))
    model = jb.KernelDifference(CENTRES, width=1.0)
    fit = jb.fit(jb.DensityPower(1), model, *pair, penalty=1e-3)
    assert fit.predict(GRID) == approx(expected, abs=1e-8)
    assert np.trapezoid(fit.predict(GRID), GRID) == approx(0, abs=1e-10)
    assert fit.l1 == approx(np.trapezoid(np.abs(expected), GRID), rel=2e-3)
    assert model.power_integral(fit.theta, 4) == approx(np.trapezoid(expected**4, GRID), rel=2e-3)


def test_the_difference_has_no_l1_beyond_two_columns(rng):
    model = jb.KernelDifference(rng.normal(size=(4, 3)), 1.0)
    assert np.isnan(model.l1({"weights": np.arange(4.0)}))


def test_the_linear_ratio_is_ulsif(pair):
    on_x, on_y = (features(sample, 1.5) for sample in pair)
    theta = np.linalg.solve(on_y.T @ on_y / 1000 + 0.005 * np.eye(7), on_x.mean(0) - on_y.mean(0))
    model = jb.KernelRatio(CENTRES, 1.5, linear=True)
    fit = jb.fit(jb.DensityPower(1), model, *pair, penalty=0.01)
    assert fit.predict(pair[0]) == approx(1 + on_x @ theta, abs=1e-7)
    with pytest.raises(ValueError, match="negative in places"):
        jb.fit(jb.KullbackLeibler(), model, *pair)


@pytest.mark.parametrize(
    ("centres", "width", "message"),
    [(np.ones((4, 2)), 1, "centres must have shape"), (CENTRES, 0, "width must be")],
)
def test_bad_kernels_are_named(centres, width, message, pair):
    with pytest.raises(ValueError, match=message):
        jb.fit(jb.Logistic(), jb.KernelRatio(centres, width), *pair)


def test_the_log_linear_ratio_is_logistic_regression(pair):
    peer = LogisticRegression(fit_intercept=False, tol=1e-12, solver="newton-cholesky")
    peer.fit(features(np.concatenate(pair), 1.5), np.arange(2000) < 1000)
    theta = jb.fit(jb.Logistic(), jb.KernelRatio(CENTRES, width=1.5), *pair, penalty=1e-3).theta
    assert np.append(theta["offset"], theta["weights"]) == approx(peer.coef_[0], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "rulsif"])
def test_relative_ratios(method, pair):
    at = np.array([-1.0, 0, 1, 2])
    truth = 1 / (0.5 + 0.5 * np.exp(at - 0.5))
    assert jb.density_ratio(*pair, method=method, relative=0.5)(at) == approx(truth, abs=0.15)


@pytest.mark.slow
def test_the_default_difference_is_close_and_integrates_to_zero(pair):
    difference = jb.density_difference(10 * pair[0], 10 * pair[1])(20 * GRID)
    truth = stats.norm.pdf(20 * GRID, 0, 10) - stats.norm.pdf(20 * GRID, 10, 10)
    assert np.abs(difference - truth).max() < 0.2 * truth.max()
    assert np.trapezoid(difference, 20 * GRID) == approx(0, abs=1e-8)


def test_a_higher_power_leaves_zero(pair):
    fit = jb.fit(jb.DensityPower(3), jb.KernelDifference(CENTRES, 1.0), *pair, penalty=1e-5)
    assert fit.l1 == approx(0.766, abs=0.1)


def test_many_rows_in_float32(rng, float32):
    """At this size jax 0.10.2 miscompiles a sum of products under `vmap`."""
    x, y = rng.normal([[0], [1]], 1, (2, 20_000))
    fit = jb.fit(jb.Logistic(), jb.KernelRatio(CENTRES[1:], 1.5), x, y, penalty=1e-4)
    assert fit.l1 == approx(0.766, abs=0.03)
