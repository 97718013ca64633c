"""A model's declared structure gives the derivatives that plain autodiff does."""

import jax
import numpy as np
import pytest
from helpers import approx, slow
from scipy import special as exact
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures

import jaxbreg as jb
from jaxbreg.core.arguments import bind, checked_penalty
from jaxbreg.core.numerics import special
from jaxbreg.core.problem import Problem
from jaxbreg.core.stages import prepare
from jaxbreg.core.tiles import Tiles

CENTRES = np.array([[0.0, 0], [1, 0], [0, 1]])
RATIO = jb.Logistic(), jb.ExpQuadraticRatio()


@pytest.mark.parametrize(
    ("score", "model", "d"),
    [
        (jb.DensityPower(0.3), jb.ExpQuadraticRatio(), 2),
        (jb.Gamma(0.5), jb.Gaussian(), 2),
        slow(jb.PseudoSpherical(1), jb.GaussianDifference(), 2),
        slow(jb.DensityPower(3), jb.Scaled(jb.GaussianDifference()), 1),
        (jb.Brier(), jb.KernelRatio(CENTRES, 1.0), 2),
        (jb.DensityPower(1), jb.KernelDifference(CENTRES, 1.0), 2),
    ],
    ids=str,
)
def test_the_hessian_is_that_of_the_loss(score, model, d, rng):
    x, y = rng.normal([[[0]], [[0.7]]], [[[1]], [[1.3]]], (2, 60, d))
    model, samples = bind(model, x, y if model.target.samples == 2 else None)

    @jax.jit
    def both(samples):
        setup, _ = prepare(model, Tiles.of_samples(samples))
        problem = Problem(score, checked_penalty(0.1), *setup)
        step = np.cos(np.arange(model.parameter_count(setup.start))) / 5
        theta = setup.model.move(setup.start, step)
        loss, origin = problem.around(theta)
        (value, gradient), linear = jax.linearize(jax.value_and_grad(loss), origin)
        found = problem.expand(theta)
        return (*found[:2], found.hessian @ step), (value, gradient, linear(step)[1])

    for found, expected in zip(*both(samples), strict=True):
        assert found == approx(expected, rel=1e-9, abs=1e-12)


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # its successor needs Python 3.12
def test_approximate_hessians_leave_the_minimum_exact(rng):
    """The last replicates are nearly collinear, exactly so, and hold a wild value."""
    xs, ys = rng.standard_t(6, (2, 6, 900, 3)) + [[[[0.4]]], [[[0]]]]
    for z in xs, ys:
        z[3, :, 2] = z[3, :, 0] ** 2 + 1e-2 * z[3, :, 2]
        z[4, :, 2] = z[4, :, 0] > 0
    ys[5, 0] = 1e4
    fits = jb.fit_batch(*RATIO, xs, ys)
    assert fits.status.tolist() == [0, 0, 0, 0, jb.Status.RIDGE, 0]
    for x, y, fit in zip(xs[:4], ys[:4], fits, strict=False):
        features = PolynomialFeatures(2, include_bias=False).fit_transform(np.r_[x, y])
        features /= features.std(0)
        peer = LogisticRegression(C=1e30, solver="newton-cholesky", tol=1e-13)
        peer.fit(features, np.arange(1800) < 900)
        assert fit.l1 == approx(
            2 * abs(2 * peer.predict_proba(features)[:, 1] - 1).mean(), abs=1e-8
        )


def test_with_a_ridge_columns_may_outnumber_rows(rng):
    x, y = rng.normal([[[0]], [[0.5]]], 1, (2, 6, 8))
    with pytest.raises(ValueError, match="needs 9 rows, or a penalty"):
        jb.fit(*RATIO, x, y)
    fit = jb.fit(*RATIO, x, y, penalty=0.1)
    assert fit.status == jb.Status.CONVERGED
    slopes = jax.grad(jb.objective(*RATIO, penalty=0.1))(fit.theta, x, y)
    assert max(np.abs(slope).max() for slope in slopes.values()) < 1e-9


def test_elementary_functions_keep_their_digits(rng):
    x = np.r_[rng.uniform(-700, 700, 500), rng.normal(size=500), 0, np.inf, -np.inf, np.nan]
    with np.errstate(invalid="ignore"):
        truths = np.exp(x), exact.expit(x), np.logaddexp(0, x)
    for fn, truth in zip((special.exp, special.sigmoid, special.softplus), truths, strict=True):
        assert jax.jit(fn)(x) == approx(truth, rel=2e-15, abs=0, nan_ok=True)
