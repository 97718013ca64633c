"""The GPU strategy gives the CPU strategy's results. Without a GPU it runs on three CPU devices."""

import contextlib
import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbreg as jb
from jaxbreg.batch import devices
from jaxbreg.batch.lanes import run_in_lanes
from jaxbreg.cli.main import main

DIFFERENCE = jb.DensityPower(1), jb.GaussianDifference()
RATIO = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
STUDY = """
replicates = 11
sizes = [200, 700]
outliers = [0, 3]
p = { law = "mixture", parts = [{ law = "t", df = 9 }, { law = "laplace" }] }
q = { law = "normal", mean = 0.5, sd = 1.5 }
outlier = { law = "uniform", low = 4, high = 5 }
estimators = [{ name = "ratio_power", alpha = 0.1 }]
"""


def assert_same(found, expected, tolerance=1e-7):
    assert found.status.tolist() == expected.status.tolist()
    np.testing.assert_allclose(found.l1, expected.l1, atol=tolerance)


@pytest.mark.slow
def test_easy_slow_failed_and_pinned_fits_in_several_uneven_chunks(rng, monkeypatch):
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 101, 1000))
    ys[60:] -= 1
    xs[3, 0], xs[4], xs[5, :50] = np.nan, 0, 100
    monkeypatch.setattr(devices, "device_memory", lambda: 2**23)
    assert devices.replicates_that_fit(16_000) < 101
    found, expected = (jb.fit_batch(*DIFFERENCE, xs, ys, strategy=s) for s in ("gpu", "cpu"))
    assert_same(found[:60], expected[:60])
    assert_same(found[60:], expected[60:], 1e-4)  # a ridge stops once L1 has settled
    assert found.status[3:5].tolist() == [jb.Status.NON_FINITE, jb.Status.COLLAPSED]
    assert found.pinned.any()
    assert found.pinned.tolist() == expected.pinned.tolist()


def test_devices_do_not_share_gradients_at_a_common_start(rng):
    """In float32, with BFGS, two columns, weights, an init and a penalty."""
    xs, ys = jnp.asarray(rng.normal([[[[0]]], [[[0.5]]]], 1, (2, 7, 300, 2)), "float32")
    weights = rng.poisson(2, (7, 300))
    model = jb.RatioModel(lambda t, x: t[0] + (t[1:] * x).sum(), np.zeros(3))
    options = {"solver": jb.BFGS(), "init": np.full(3, 0.1), "penalty": 0.2}
    model = jax.device_put(model, jax.devices()[0])
    found = jb.fit_batch(
        jb.Logistic(), model, jb.Sample(xs, weights), ys, strategy="gpu", **options
    )
    loss = jb.objective(jb.Logistic(), model, penalty=0.2)
    slopes = jax.vmap(jax.grad(loss))(found.theta, jb.Sample(xs, weights), ys)
    assert found.theta.dtype == np.float32
    assert np.abs(slopes).max() < 1e-5


def test_a_slow_search_holds_up_no_other():
    def advance(_, states):
        left, _ = states
        jax.debug.callback(lambda: turns.append(1))
        return left - 1, states[1] + 1

    turns, lengths = [], jnp.tile(jnp.array([40, 1, 1, 1]), 4).at[5].set(9)
    states, active = (lengths, 0 * lengths), jnp.arange(16) != 5
    left, taken = run_in_lanes(advance, lambda states: states[0] > 0, states, (), active, 4)
    assert taken.tolist() == jnp.where(active, lengths, 0).tolist()
    assert left.tolist() == jnp.where(active, 0, 9).tolist()
    jax.effects_barrier()
    assert len(turns) < 50  # four fixed groups would take 160


def test_chunks_shrink_until_their_work_fits(rng, monkeypatch):
    """Each replicate is small, and needs a megabyte for a moment."""
    needed, scratch_bytes = [], devices._scratch_bytes
    monkeypatch.setattr(devices, "device_memory", lambda: 2**25)
    monkeypatch.setattr(
        devices, "_scratch_bytes", lambda found: needed.append(scratch_bytes(found)) or needed[-1]
    )
    xs = rng.normal(size=(200, 360))
    found = jb.map_batch(
        lambda x: jnp.linalg.norm(jnp.cos(jnp.outer(x, x)) @ jnp.outer(x, x)), xs, strategy="gpu"
    )
    expected = [np.linalg.norm(np.cos(np.outer(x, x)) @ np.outer(x, x)) for x in xs]
    np.testing.assert_allclose(found, expected)
    assert needed[0] > 2**25 > 8 * needed[-1]


@pytest.mark.slow
def test_a_sweep_on_devices(pair):
    options = {"alpha": [0.1, 0.3], "penalty": [0.001, 0.1]}
    found, expected = (jb.sweep(*RATIO, *pair, strategy=s, **options) for s in ("gpu", "cpu"))
    assert_same(found.fits, expected.fits)
    np.testing.assert_allclose(found.held_out, expected.held_out)


@pytest.mark.slow
@pytest.mark.parametrize("within", [False, True])
def test_arrays_with_explicit_axes(within, rng):
    mesh = jax.make_mesh((len(jax.devices()),), ("all",))
    sharding = jax.NamedSharding(mesh, jax.P("all"))
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 2 * mesh.size, 100 * mesh.size))
    expected = jb.fit_batch(*RATIO, xs, ys, strategy="cpu")

    def l1(x, y):
        return jb.fit(*RATIO, x, y).l1

    slope, errors = jax.grad(l1)(xs[0], ys[0]), jb.uncertainty(*RATIO, expected, xs, ys).l1_stderr
    x, y, xs, ys = jax.device_put((xs[0], ys[0], xs, ys), sharding)
    with jax.set_mesh(mesh) if within else contextlib.nullcontext():
        for strategy in "cpu", "gpu":
            assert_same(fits := jb.fit_batch(*RATIO, xs, ys, strategy=strategy), expected)
            means = jb.map_batch(jnp.mean, xs, strategy=strategy)
            np.testing.assert_allclose(means, np.mean(np.asarray(xs), 1))
        np.testing.assert_allclose(jb.uncertainty(*RATIO, fits, xs, ys).l1_stderr, errors)
        np.testing.assert_allclose(jax.jit(jax.vmap(l1))(xs, ys), expected.l1)
        np.testing.assert_allclose([l1(x, y), jax.jit(l1)(x, y)], np.asarray(expected.l1)[0])
        np.testing.assert_allclose(jax.jit(jax.grad(l1))(x, y), slope, atol=1e-12)
        fit = jb.fit(*RATIO, x, y)
        np.testing.assert_allclose(
            jb.uncertainty(*RATIO, fit, x, y).l1_stderr, np.asarray(errors)[0]
        )
        assert np.isfinite(
            [jb.objective(*RATIO)(fit.theta, x, y), *np.asarray(fit.predict(x))]
        ).all()


def test_a_users_model_gets_no_tf32(pair):
    model = jb.RatioModel(lambda t, x: t @ jnp.stack([1, x]), np.zeros(2))
    text = (
        jax.jit(jax.grad(lambda x: jb.fit(jb.Logistic(), model, x, pair[1]).l1))
        .lower(pair[0])
        .as_text()
    )
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_the_bootstrap_draws_the_same_weights(pair):
    found, expected = (
        jb.bootstrap(*RATIO, *pair, replicates=3, strategy=s) for s in ("gpu", "cpu")
    )
    assert_same(found.fits, expected.fits)
    assert len(set(found.fits.l1.tolist())) == 3


@pytest.mark.slow
def test_a_study_draws_the_same_data_on_devices(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    rows = []
    for strategy in "gpu", "cpu":
        options = ["--out", str(tmp_path / strategy), "--strategy", strategy]
        assert main(["study", str(tmp_path / "study.toml"), *options]) == 0
        rows.append(
            list(csv.DictReader((tmp_path / strategy / "replicates.csv").read_text().split()))
        )
    l1 = np.array([[float(row.pop("l1")) for row in table] for table in rows])
    assert rows[0] == rows[1]
    assert l1.shape == (2, 44)
    np.testing.assert_allclose(*l1, atol=1e-7)


def test_an_unknown_strategy_is_refused():
    with pytest.raises(ValueError, match='"auto", "cpu" or "gpu"'):
        jb.fit_batch(*RATIO, np.ones((2, 9)), np.ones((2, 9)), strategy="tpu")
