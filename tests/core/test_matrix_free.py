"""Fits, influence and standard errors through Hessian-vector products."""

import jax
import numpy as np
import pytest
from helpers import approx
from scipy.special import expit

import jaxbreg as jb


def test_small_models_agree_with_the_dense_result(pair):
    score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    question = score, model, jb.fit(score, model, *pair), *pair
    dense, free = (jb.uncertainty(*question, matrix_free=choice) for choice in (False, True))
    for one, other in zip(*map(jax.tree.leaves, (dense, free)), strict=True):
        assert one == approx(other)


@pytest.fixture(scope="module")
def large():
    """Ridge logistic regression on 10,000 features, which has a closed dual form."""
    rng = np.random.default_rng(0)
    x, y, waves = (
        rng.normal(0, 1, 60),
        rng.normal(1, 1, 60),
        rng.normal(size=(2, 10_000)) * [[1], [9]],
    )

    def features(point):
        return jax.numpy.cos(waves[0] * point + waves[1]) / 70

    model = jb.RatioModel(lambda theta, point: features(point) @ theta, np.zeros(10_000))
    rows = np.cos(waves[0] * np.r_[x, y, 2.5][:, None] + waves[1]) / 70
    return (jb.Logistic(), model, x, y), rows[:-1], rows[-1]


@pytest.mark.slow
def test_ten_thousand_parameters(large):
    (score, model, x, y), rows, outlier = large
    fit = jb.fit(score, model, x, y, penalty=0.01)
    question, theta = (score, model, fit, x, y), np.asarray(fit.theta)
    chance = expit(rows @ theta)
    slopes = (chance - (np.arange(120) < 60))[:, None] * rows
    assert slopes.sum(0) / 60 + 0.01 * theta == approx(0, abs=1e-10)

    def solve(vector):  # by Woodbury's identity
        inner = np.diag(0.01 * 60 / (chance * (1 - chance))) + rows @ rows.T
        return (vector - rows.T @ np.linalg.solve(inner, rows @ vector)) / 0.01

    found = jb.influence(*question, 2.5, penalty=0.01)
    added = (expit(outlier @ theta) - 1) * outlier - slopes[:60].mean(0)
    assert found.status == jb.Status.CONVERGED
    assert found.theta == approx(-solve(added), abs=1e-8)

    errors = jb.uncertainty(*question, of=lambda theta: theta @ outlier, penalty=0.01)
    effects = (slopes @ solve(outlier)).reshape(2, 60)
    assert errors.theta_stderr == approx(np.sqrt(effects.var(1).sum() / 60))
    assert 0.05 < errors.l1_stderr < 0.2
    plain = jb.uncertainty(*question, penalty=0.01)
    assert (plain.covariance, plain.l1_stderr) == (None, approx(errors.l1_stderr))


def test_nothing_the_size_of_the_hessian_is_made(large):
    (score, model, x, y), *_ = large

    def everything(x):
        fit = jb.fit(score, model, x, y, penalty=0.01)
        return jb.influence(score, model, fit, x, y, 2.5, penalty=0.01), jb.row_influence(
            score, model, fit, x, y, penalty=0.01
        )

    assert "10000,10000" not in str(jax.make_jaxpr(everything)(x))
    with pytest.raises(ValueError, match="use Newton"):
        jb.fit(score, model, x, y, solver=jb.BFGS())
