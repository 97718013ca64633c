"""The GPU strategy gives the CPU strategy's results. Without a GPU it runs on three CPU devices."""

import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbreg as jb
from jaxbreg.applications.cli import main
from jaxbreg.batch.lanes import run_in_lanes
from jaxbreg.core.batch import wide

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


def test_easy_slow_failed_and_pinned_fits_in_several_uneven_chunks(rng, monkeypatch):
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 101, 1000))
    ys[60:] -= 1
    xs[3, 0], xs[4], xs[5, :50] = np.nan, 0, 100
    monkeypatch.setattr(wide, "device_memory", lambda: 2**23)
    assert wide.replicates_that_fit(16_000) < 101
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
    states, due = (lengths, 0 * lengths), jnp.arange(16) != 5
    left, taken = run_in_lanes(advance, lambda states: states[0] > 0, states, (), due, 4)
    assert taken.tolist() == jnp.where(due, lengths, 0).tolist()
    assert left.tolist() == jnp.where(due, 0, 9).tolist()
    jax.effects_barrier()
    assert len(turns) < 50  # four fixed groups would take 160


def test_chunks_shrink_until_they_fit(rng, monkeypatch):
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 200, 1000))

    def fit_chunk(sharding, lanes, shared, each):
        (x, y), *_ = jax.device_get(each)
        if len(x.points) > 60:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return jb.fit_batch(*RATIO, x, y, strategy="cpu")

    monkeypatch.setattr(wide, "_fit_chunk", fit_chunk)
    assert_same(*(jb.fit_batch(*RATIO, xs, ys, strategy=s) for s in ("gpu", "cpu")))


def test_the_bootstrap_draws_the_same_weights(pair):
    found, expected = (
        jb.bootstrap(*RATIO, *pair, replicates=3, strategy=s) for s in ("gpu", "cpu")
    )
    assert_same(found.fits, expected.fits)
    assert len(set(found.fits.l1.tolist())) == 3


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
