"""Networks as ratio models."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, slow

import jaxbreg as jb

AT = np.array([-0.5, 0.5, 1.5])


def call(network, point):
    return network(point)


def layers(theta, point):
    return jnp.tanh(theta["in"] * point + theta["bias"]) @ theta["out"]


PLAIN = jb.RatioModel(
    layers, {"in": np.ones(30), "bias": np.linspace(-3, 3, 30), "out": np.zeros(30)}
)


def equinox():
    return jb.RatioModel(call, eqx.nn.MLP("scalar", "scalar", 32, 1, key=jax.random.key(0)))


@pytest.mark.parametrize(
    ("build", "score"),
    [
        (equinox, jb.DensityPower(1)),
        slow(equinox, jb.KullbackLeibler()),
        (lambda: PLAIN, jb.PseudoSpherical(0.5)),
    ],
)
def test_any_pytree_is_trained_without_overfitting(build, score, pair):
    model = build()
    fit = jb.fit(score, model, *pair)
    assert (fit.status, fit.converged) == (jb.Status.STOPPED_EARLY, True)
    assert np.log(fit.predict(AT)) == approx(0.5 - AT, abs=0.5)
    assert np.exp(model.fn(jb.thaw(fit.theta), jnp.asarray(0.5))).item() == approx(
        fit.predict([0.5])[0]
    )
    errors = jb.uncertainty(score, model, fit, *pair)
    assert errors.l1_stderr == approx(np.sqrt(2 * (1 - 0.383**2) / 200), rel=0.1)
    assert errors.l1_interval[0] < 0.766 < errors.l1_interval[1]


def test_a_module_can_be_differentiated_in_the_callers_own_step(pair):
    model = equinox()
    loss = jb.objective(jb.Logistic(), model)
    gradient = eqx.filter_grad(loss)(model.init, *pair)
    x_logs, y_logs = (jax.vmap(model.init)(sample) for sample in pair)
    expected = jax.nn.sigmoid(y_logs).mean() - jax.nn.sigmoid(-x_logs).mean()
    assert gradient.layers[-1].bias == approx([expected])


def test_outliers_huge_ratios_and_wild_units(pair):
    x, y = pair
    model, score = equinox(), jb.DensityPower(1)
    held_out = np.flatnonzero(jb.fit(score, model, x, y).held_out[0])[0]
    assert jb.fit(score, model, np.where(np.arange(1000) == held_out, 9999, x), y).l1 > 0.6
    assert jb.fit(score, model, 3 * x, y).l1 > 0.8  # of 1.04, with a standard error of 0.09
    assert jb.fit(score, model, x + 1000, y + 1000).status == jb.Status.UNDERFITTED


def test_progress_is_reported_and_held_out_rows_are_not_trained_on(pair):
    reports = []
    solver = jb.Minibatch(optax.sgd(0.01), max_steps=30, callback=lambda *a: reports.append(a))
    x, y = pair
    fit = jax.block_until_ready(jb.fit(jb.Logistic(), PLAIN, x, y, solver=solver))
    steps, _, held_out = zip(*reports, strict=True)
    assert steps == (10, 20, 30)
    on_x, on_y = x[fit.held_out[0]], y[fit.held_out[1]]
    assert len(on_x) == len(on_y) == 200
    assert min(held_out) == approx(
        jb.objective(jb.Logistic(), PLAIN)(fit.theta, on_x, on_y), abs=0.01
    )
    jb.fit(jb.Logistic(), PLAIN, np.where(fit.held_out[0], -3, x), y, solver=solver).l1.item()
    assert [report[1] for report in reports[:3]] == [report[1] for report in reports[3:]]


def test_an_early_stop_has_no_derivative_and_bad_data_no_estimate(pair):
    x, y = pair

    def value(x):
        fit = jb.fit(jb.Logistic(), PLAIN, x, y, solver=jb.Minibatch(max_steps=10))
        return fit.predict([0.0])[0]

    with_slope = jax.jit(lambda x: jax.jvp(value, (x,), (x,)))
    assert np.isnan(with_slope(x)).tolist() == [False, True]
    assert np.isnan(with_slope(np.append(x[1:], np.nan))[0])


@pytest.mark.slow
def test_mutual_information_from_held_out_rows(rng):
    a, b = rng.normal(size=(2, 4000, 2))
    b = 0.8 * a + 0.6 * b
    model = jb.RatioModel(call, eqx.nn.MLP(4, "scalar", 32, 1, jax.nn.silu, key=jax.random.key(0)))
    found = jb.divergence(np.c_[a, b], np.c_[a, rng.permutation(b)], "kl", model=model)
    assert found.value == approx(-2 * np.log(0.6), rel=0.15)


def test_what_cannot_be_trained_is_refused(pair):
    with pytest.raises(ValueError, match="log-ratio"):
        jb.fit(jb.DensityPower(1), jb.GaussianDifference(), *pair, solver=jb.Minibatch())
    with pytest.raises(ValueError, match="held_out is a share"):
        jb.Minibatch(held_out=20)
