"""A fit under the caller's transforms. Derivatives are checked by refitting."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import approx

import jaxbreg as jb

POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()


def by_refitting(fn, at, direction, step=1e-5):
    return (fn(at + step * direction) - fn(at - step * direction)) / (2 * step)


def test_gradient_in_the_points_and_nan_for_a_failed_replicate_only(pair, rng):
    x, y = pair

    def l1(x):
        return jb.fit(POWER, DIFFERENCE, x, y).l1

    good, bad = jax.jit(jax.vmap(jax.grad(l1)))(np.stack([x, np.r_[np.nan, x[1:]]]))
    direction = rng.normal(size=1000)
    assert good @ direction == approx(by_refitting(l1, x, direction), rel=1e-5)
    assert np.isnan(bad).all()


def test_gradient_in_the_weights_whichever_solver_ran(pair, rng):
    x, y = pair

    def l1(weights):  # y is used twice, to fit and to average
        return jb.fit(jb.Logistic(), RATIO, x, jb.Sample(y, weights), solver=jb.BFGS()).l1

    weights, direction = rng.uniform(0.5, 2, 1000), rng.normal(size=1000)
    expected = by_refitting(l1, weights, direction)
    assert jax.grad(l1)(weights) @ direction == approx(expected, rel=1e-5)


def test_forward_derivatives_in_alpha_and_the_penalty(pair):
    def sigma(at):
        score = jb.DensityPower(at[0])
        return jb.fit(score, jb.Gaussian(), 3 * pair[0], penalty=at[1]).theta["sigma"]

    at = jnp.array([0.5, 0.001])
    expected = [by_refitting(jax.jit(sigma), at, way, 1e-6) for way in np.eye(2)]
    assert jax.jacfwd(sigma)(at).tolist() == approx(expected, rel=1e-5)


def test_second_derivatives():
    x = jnp.array([0.0, 1.0, 3.0, 7.0])
    found = jax.hessian(lambda x: jb.fit(jb.KullbackLeibler(), jb.Gaussian(), x).theta["sigma"])(x)
    assert np.asarray(found) == approx(np.asarray(jax.hessian(jnp.std)(x)), abs=1e-8)


def test_l1_keeps_its_value_and_derivative_on_the_ridge(rng):
    def fit(x, y):
        return jb.fit(POWER, jb.Scaled(DIFFERENCE), x, y)

    draws = (rng.normal([[0], [1]], 1, (2, 1000)) for _ in range(500))
    x, y = next(pair for pair in draws if fit(*pair).status == jb.Status.RIDGE)
    assert fit(x, y).converged
    assert fit(x, y).l1 == approx(0.766, abs=0.12)
    slope = jax.jvp(lambda x: fit(x, y).l1, (x,), (np.ones(1000),))[1]
    assert slope == approx(by_refitting(lambda x: fit(x, y).l1, x, 1, 1e-2), rel=0.01)


def test_scores_and_models_cross_jit_as_arguments(pair):
    @jax.jit
    def loss(score, model, theta):
        return jb.objective(score, model)(theta, *pair)

    theta = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    expected = jb.objective(jb.DensityPower(3), DIFFERENCE)(theta, *pair)
    assert loss(jb.DensityPower(3.0), DIFFERENCE, theta) == approx(expected)
