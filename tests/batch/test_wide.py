"""A GPU's branches give a CPU's results. Without a GPU they run on three CPU devices."""

import contextlib
import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbreg as jb
from jaxbreg.batch import devices
from jaxbreg.batch.memory import raise_if_out_of_memory
from jaxbreg.batch.programs import Pipeline
from jaxbreg.cli.main import main
from jaxbreg.core.numerics import compiling, device, lanes, linalg
from jaxbreg.core.numerics.compiling import for_a_batch
from jaxbreg.core.numerics.sums import fused_sums
from jaxbreg.studies.configs.design import padded_rows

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
    monkeypatch.setattr(lanes, "BYTES_TO_FILL_A_GPU", 2**15)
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


def test_a_slow_search_holds_up_no_other(monkeypatch):
    def count_to(length):
        def step(taken):
            jax.debug.callback(lambda _: steps.append(1), taken)
            return taken + stride

        stride = jnp.where(length > 20, 2, 1)
        return lanes.loop_in_lanes(lambda taken: taken < length, step, 0 * length)

    monkeypatch.setattr(lanes, "lane_count", lambda *_: 4)
    steps, lengths = [], jnp.tile(jnp.array([80, 1, 1, 1]), 4).at[5].set(0)
    with device.WIDE_BATCH(True):
        assert jax.vmap(count_to)(lengths).tolist() == lengths.tolist()
    jax.effects_barrier()
    assert len(steps) < 200  # a plain `vmap` would take 640


def test_a_branch_under_vmap_runs_only_if_some_replicate_needs_it():
    def doubled_if_odd(number):
        def doubled():
            jax.debug.callback(lambda: runs.append(1))
            return 2 * number

        return lanes.where_needed(number % 2 == 1, doubled, number)

    runs, each = [], jax.vmap(jax.vmap(doubled_if_odd))
    assert each(jnp.array([[2, 4], [6, 8]])).tolist() == [[2, 4], [6, 8]]
    jax.effects_barrier()
    assert not runs
    assert each(jnp.array([[2, 4], [3, 8]])).tolist() == [[2, 4], [6, 8]]


@pytest.mark.parametrize(("rows", "wide"), [(1, True), (300, True), (300, False)])
def test_fused_sums_are_plain_sums(rows, wide, rng):
    """With more sums than one kernel takes, and inputs of four dtypes."""

    def sums(matrix, shift, flag, points, weights):
        z = (
            jnp.where(flag, jnp.tanh(matrix.astype(float) @ points.T), jnp.eye(10, 3) @ points.T)
            + shift
        )
        first = jax.lax.switch(shift, [jnp.sin, jnp.exp], z[2:7:2].sum(0) + z[shift])
        mapped = jax.lax.map(lambda row: jnp.maximum(row, first) @ weights, z[:3])
        return {"gram": (z * weights[None]) @ z.T, "mapped": mapped, "max": z.max(0) @ weights}

    def fused(matrix, shift, flag, *rows):
        with for_a_batch(wide):
            return fused_sums(lambda *rows: sums(matrix, shift, flag, *rows), *rows)

    matrix = rng.normal(size=(10, 3)).astype("float32")
    given = matrix, np.int32(1), True, rng.random((rows, 3)), rng.random(rows)
    assert str(jax.make_jaxpr(fused)(*given)).count("dot_general") <= (not wide)
    jax.tree.map(np.testing.assert_allclose, jax.jit(fused)(*given), jax.jit(sums)(*given))


def test_sums_that_are_not_arithmetic_are_taken_as_they_are(rng):
    points, weights = rng.normal(size=(50, 3)), rng.random(50)
    found = fused_sums(lambda points, weights: jnp.sort(points)[:, 1] @ weights, points, weights)
    np.testing.assert_allclose(found, np.median(points, 1) @ weights)


@pytest.mark.parametrize("size", [2, 4])
def test_small_matrices_written_out(size, rng):
    def factored(matrix):
        factor = linalg.cholesky(matrix)
        inverse = linalg.invert_lower(factor)
        return factor, linalg.matmul(inverse.T, inverse), 2 * linalg.log_det_lower(factor)

    matrix = np.cov(rng.normal(size=(size, 9)))
    expected = np.linalg.cholesky(matrix), np.linalg.inv(matrix), np.linalg.slogdet(matrix)[1]
    with device.WIDE_BATCH(True):
        jax.tree.map(np.testing.assert_allclose, jax.jit(factored)(matrix), expected)
        assert not jax.jit(linalg.is_positive_definite)(np.ones((size, size)))


@pytest.mark.parametrize(
    "words", ["CUDA_ERROR_OUT_OF_MEMORY: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_a_librarys_lack_of_memory_is_recognised(words):
    with pytest.raises(MemoryError):
        raise_if_out_of_memory(jax.errors.JaxRuntimeError(f"INTERNAL: {words}"))


def student(theta, x):
    """A difference of two densities, which is integrated by quadrature."""
    first, second = ((1 + (x.sum() - at) ** 2 / 4) ** -2.5 for at in theta)
    return 0.375 * (first - second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "columns"),
    [
        (DIFFERENCE, 2),
        (RATIO, 3),
        ((jb.Logistic(), jb.ExpQuadraticRatio()), 8),
        ((jb.DensityPower(1), jb.DifferenceModel(student, np.array([0.5, 0.0]))), 1),
    ],
)
def test_a_single_fit_on_a_gpus_branches(method, columns, rng):
    x, y = rng.normal([[[0.5]], [[0]]], 1, (2, 20_000, columns))
    x = jb.Sample(x, rng.poisson(2, len(x)))
    expected = jb.fit(*method, x, y)
    with device.WIDE_BATCH(True):
        assert_same(jb.fit(*method, x, y), expected, 1e-6)
    assert expected.converged


def test_tuning_follows_the_device_in_use(monkeypatch):
    def tuning():
        return device.on_gpu(), compiling.compiler_options(True)

    cpu = jax.local_devices(backend="cpu")[0]
    with jax.default_device(cpu):
        expected = tuning()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert tuning() == (True, compiling.SAFE) != expected
    for context in jax.default_device(cpu), jax.default_device("cpu"), compiling.for_a_batch(False):
        with context:
            assert tuning() == expected


@pytest.mark.slow
def test_a_retry_is_as_wide_as_its_own_replicates(rng, monkeypatch):
    """Between samples of one law, some fits collapse and are tried again pinned."""
    slots, call = [], Pipeline.__call__
    monkeypatch.setattr(Pipeline, "__call__", lambda *a: slots.append(len(a[1])) or call(*a))
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 120, 1000))
    ys[:30] -= 1
    retried = jb.fit_batch(*DIFFERENCE, xs, ys, strategy="gpu").pinned.sum()
    spare = len(devices.local_devices())
    assert 120 <= slots[0] < 120 + spare
    assert 0 < retried <= slots[1] < 2 * retried + spare


def test_each_chunk_is_sent_before_the_last_ones_work(monkeypatch):
    events, take, call = [], devices.replicates_at, Pipeline.__call__

    def taken(tree, indices):
        if isinstance(tree, tuple):
            events.append("send")
        return take(tree, indices)

    monkeypatch.setattr(devices, "replicates_at", taken)
    monkeypatch.setattr(Pipeline, "__call__", lambda *a: events.append("work") or call(*a))
    monkeypatch.setattr(devices, "replicates_that_fit", lambda _: 12)
    numbers = np.arange(34.0)
    assert jb.map_batch(jnp.square, numbers, strategy="gpu").tolist() == (numbers**2).tolist()
    assert events == ["send", "send", "work", "send", "work", "work"]


def test_a_study_on_devices_pads_little():
    lengths = [n + outliers for n in (1000, 2000, 5000, 10_000) for outliers in (0, 10, 100)]
    padded = [padded_rows(rows, lengths, "gpu") for rows in lengths]
    assert sorted(set(padded)) == [1100, 2100, 5100, 10_100]
    assert sum(padded) < 1.02 * sum(lengths)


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
