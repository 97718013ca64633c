"""A fit under the caller's transforms. Derivatives are checked by refitting."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow

import jaxbreg as jb

POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()


def by_refitting(fn, at, direction, step=1e-5):
    return (fn(at + step * direction) - fn(at - step * direction)) / (2 * step)


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def each(fn):
    return lambda s: jax.vmap(fn)(jnp.stack([s, s + 0.1])).sum()


def in_turn(fn):
    return lambda s: jax.lax.scan(lambda a, at: (a + fn(at), None), 0.0, jnp.stack([s, s + 0.1]))[0]


def by_hand(fn):
    return lambda s: fn(s) + fn(s + 0.1)


def slope(fn, h=0.01):
    return lambda s: (8 * (fn(s + h) - fn(s - h)) - fn(s + 2 * h) + fn(s - 2 * h)) / (12 * h)


# Each transform of a function of one number, and the same by loops and finite differences.
TRANSFORMS = {
    "jit": (jax.jit, lambda fn: fn),
    "vmap": (each, by_hand),
    "scan": (in_turn, by_hand),
    "grad": (jax.grad, slope),
    "hessian": (jax.hessian, lambda fn: slope(slope(fn))),
}
POINTS = np.array([-1.2, -0.4, 0.1, 0.3, 0.9, 1.6])
TILT = jb.RatioModel(lambda t, x: t * x - t * t / 2, 0.0)


def tilt(shift):
    return jb.fit(jb.Logistic(), TILT, POINTS * (1 + shift) + shift, POINTS).theta


# A fit is jitted already, so one more `jit` is tried only once in each place.
ORDERS = [
    *itertools.permutations(["vmap", "scan", "grad", "hessian"], 3),
    ("jit", "grad", "vmap"),
    ("hessian", "jit", "scan"),
    ("vmap", "grad", "jit"),
]


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_every_order_of_transforms(order):
    found = expected = tilt
    for name in reversed(order):
        found, expected = (
            way(fn) for way, fn in zip(TRANSFORMS[name], (found, expected), strict=True)
        )
    assert found(jnp.asarray(0.4)) == approx(expected(0.4), rel=1e-4)


@pytest.mark.slow
def test_the_gradient_of_a_batch_of_losses(rng):
    xs, ys = rng.normal(size=(2, 3, 200))

    def loss(shift):
        return jax.vmap(lambda x, y: jb.kl_loss(x + shift, y))(xs, ys).mean()

    value_and_grad = jax.jit(jax.value_and_grad(loss))
    assert value_and_grad(1.0)[1] == approx(slope(lambda s: value_and_grad(s)[0])(1.0), rel=1e-4)


def test_masked_failures_leave_the_other_gradients_right(rng):
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 4, 300))
    ys[2] += 30
    ys[3, 0] = np.nan

    def total(at, mask=True):
        def one(x, y):
            fit = jb.fit(jb.Logistic(), RATIO, x + at[0], y, penalty=lambda t: at[1] * t["t2"] ** 2)
            found = fit.l1 + fit.theta["t1"] + fit.predict(at[:1])[0]
            return jnp.where(fit.converged | ~mask, found, 0)

        return jax.vmap(one)(xs, ys).sum()

    at, both = np.array([0.1, 0.5]), jax.jit(jax.value_and_grad(total))
    expected = [by_refitting(lambda at: both(at, np.True_)[0], at, way) for way in np.eye(2)]
    assert both(at, np.True_)[1] == approx(expected, rel=1e-5)
    assert np.isnan(both(at, np.False_)[1][0])


@pytest.mark.parametrize(
    "method",
    [
        (jb.KullbackLeibler(), jb.Gaussian()),
        slow((POWER, DIFFERENCE)),
        slow((jb.Logistic(), RATIO)),
    ],
)
def test_a_good_fit_passes_debug_nans(method, pair):
    samples = pair[: method[1].target.samples]

    def first(x):
        return jax.tree.leaves(jb.fit(*method, x, *samples[1:]).theta)[0]

    with jax.debug_nans(True):
        assert jb.fit(*method, *samples).converged
        assert np.isfinite(jax.grad(first)(samples[0])).all()


@pytest.mark.slow
def test_the_gradient_of_a_sweeps_score(pair):
    def held_out(ridge):
        return jb.sweep(jb.Logistic(), TILT, *pair, penalty=ridge, folds=2).held_out[0]

    both = jax.jit(jax.value_and_grad(held_out))
    assert both(0.3)[1] == approx(by_refitting(lambda at: both(at)[0], 0.3, 1), rel=1e-5)
