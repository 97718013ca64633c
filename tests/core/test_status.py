"""A status tells the truth, and a failure never looks like an estimate."""

import jax
import numpy as np
import optax
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg import Status

POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()


def assert_failed(fit, status):
    assert Status(int(fit.status)) == status
    assert not fit.converged
    assert np.isnan([fit.l1, *fit.theta.values(), *fit.predict([0.0])]).all()
    assert status.message in repr(fit)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_input(bad, pair):
    x, y = pair
    assert_failed(jb.fit(POWER, DIFFERENCE, x, np.r_[y[1:], bad]), Status.NON_FINITE)


@pytest.mark.parametrize("solver", [jb.Newton(2), jb.BFGS(2), jb.Optax(optax.sgd(1e-9), 50)])
def test_out_of_steps(solver, pair):
    assert_failed(jb.fit(jb.Logistic(), RATIO, *pair, solver=solver), Status.OUT_OF_STEPS)


def test_collapse_onto_tied_points(pair):
    x, y = pair
    assert_failed(jb.fit(POWER, DIFFERENCE, np.r_[x[:550], np.zeros(450)], y), Status.COLLAPSED)
    assert_failed(jb.fit(POWER, DIFFERENCE, np.zeros(1000), y), Status.COLLAPSED)
    assert_failed(jb.fit(POWER, jb.Gaussian(), np.ones(1000)), Status.COLLAPSED)


@pytest.mark.parametrize("score", [jb.DensityPower(0.1), jb.Logistic(), jb.KullbackLeibler()])
def test_a_ratio_of_disjoint_samples_diverges(score, pair):
    x, y = pair
    assert_failed(jb.fit(score, RATIO, x, y + 20), Status.DIVERGED)


def test_a_difference_of_disjoint_samples_is_near_two_and_never_above(pair):
    x, y = pair
    for model in DIFFERENCE, jb.Scaled(DIFFERENCE):
        assert 1.9 < jb.fit(POWER, model, x, y + 1000).l1 <= 2


@pytest.mark.parametrize("model", [DIFFERENCE, jb.Scaled(DIFFERENCE), RATIO])
def test_the_same_rows_are_no_distance_apart(model, pair):
    x, _ = pair
    score = jb.DensityPower(0.1) if model is RATIO else POWER
    for first, second in (x, x), (x, np.sort(x)), (np.ones(1000), np.ones(1000)):
        assert jb.fit(score, model, first, second).l1 == approx(0, abs=1e-9)


def test_the_spherical_score_is_undefined_on_the_same_rows(pair):
    assert_failed(jb.fit(jb.PseudoSpherical(1), DIFFERENCE, pair[0], pair[0]), Status.DIVERGED)


@pytest.mark.parametrize("score", [POWER, jb.DensityPower(3)])
def test_samples_of_one_law_are_near_zero_apart(score, rng):
    l1 = [jb.fit(score, DIFFERENCE, *rng.normal(size=(2, 1000))).l1 for _ in range(30)]
    assert np.max(l1) < 0.2


def test_equal_medians_and_deviations_do_not_hide_a_difference(rng):
    x = rng.normal(size=1000)
    x -= np.sort(x)[500]
    y = np.where(abs(x) > np.sort(abs(x))[520], 2.5 * x, x)
    assert jb.fit(jb.DensityPower(3), DIFFERENCE, x, y).l1 > 0.1


def test_redundant_parameters_are_a_ridge(rng):
    x, y = rng.random(1000) < 0.3, rng.random(1000) < 0.5  # for two values, x² is x
    fit = jb.fit(jb.Logistic(), RATIO, x, y)
    assert fit.status == Status.RIDGE
    assert fit.l1 == approx(2 * abs(x.mean() - y.mean()))


def test_a_scale_that_the_score_cannot_see_is_no_estimate(pair):
    model = jb.RatioModel(lambda t, x: t["a"] + t["b"] * x, {"a": 0.0, "b": 0.0})
    assert_failed(jb.fit(jb.PseudoSpherical(0.2), model, *pair), Status.DIVERGED)


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("outlier", [1e6, -1e30])
def test_one_wild_value_barely_moves_a_difference(outlier, x64, pair):
    x, y = pair
    with jax.enable_x64(x64):
        clean, spoilt = (jb.fit(POWER, DIFFERENCE, x, z).l1 for z in (y, np.r_[y[1:], outlier]))
        assert float(spoilt) == approx(float(clean), abs=0.005)


def test_an_outliers_curvature_is_not_mistaken_for_convergence(pair):
    x, y = pair[0], np.r_[pair[1][1:], 1e6]
    fit = jb.fit(jb.Logistic(), RATIO, x, y)
    assert fit.l1 == approx(jb.fit(jb.Logistic(), RATIO, *pair).l1, abs=0.02)


@pytest.mark.parametrize("x64", [True, False])
def test_a_poor_init_gives_the_right_estimate_or_none(x64, pair):
    def fit_from(mu):
        init = {"mu1": mu, "mu2": mu + 1, "sigma1": 1, "sigma2": 1}
        return jb.fit(POWER, DIFFERENCE, *pair, init=init)

    with jax.enable_x64(x64):
        best = approx(jb.fit(POWER, DIFFERENCE, *pair).l1, abs=1e-4)
        for mu in 2, 3:  # still within the data
            assert fit_from(mu).l1 == best
        for mu in 6, 8, 10, 40:
            fit = fit_from(mu)
            assert (fit.l1 == best) if fit.converged else np.isnan(fit.l1)
