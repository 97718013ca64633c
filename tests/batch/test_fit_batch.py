"""`fit_batch` gives what `fit` gives, and its convergence holds on the full data."""

import jax
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.core.outlyingness import Margins

POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()
SHAPE = 12, 1000
margins = jax.jit(jax.vmap(Margins.of))

DATA = {
    "normal": lambda rng, m: rng.normal(m, 1, SHAPE),
    "shifted": lambda rng, m: rng.normal(m + 1e6, 1, SHAPE),
    "scaled": lambda rng, m: rng.normal(m, 1, SHAPE) * 1e-7,
    "unequal widths": lambda rng, m: rng.normal(0, 1 + 30 * m, SHAPE),
    "heavy tails": lambda rng, m: rng.standard_cauchy(SHAPE) + m,
    "skewed": lambda rng, m: rng.lognormal(m, 1, SHAPE),
    "two modes": lambda rng, m: rng.normal(m, 1, SHAPE) + 5 * (rng.random(SHAPE) < 0.4),
    "far mode": lambda rng, m: rng.normal(m, 1, SHAPE) + 40 * (rng.random(SHAPE) < 0.3),
    "outliers": lambda rng, m: rng.normal(m, 1 + 99 * (rng.random(SHAPE) < 0.05)),
    "counts": lambda rng, m: rng.poisson(8 + 3 * m, SHAPE).astype(float),
    "mostly zero": lambda rng, m: rng.normal(m, 1, SHAPE) * (rng.random(SHAPE) < 0.3),
    "one law": lambda rng, m: rng.normal(0, 1, SHAPE),
}


def loop(score, model, *samples, **options):
    fits = [jb.fit(score, model, *one, **options) for one in zip(*samples, strict=True)]
    return jax.tree.map(lambda *parts: np.stack(parts), *fits)


def assert_same(batch, plain, tolerance=1e-7):
    assert batch.status.tolist() == plain.status.tolist()
    np.testing.assert_allclose(batch.l1, plain.l1, atol=tolerance)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(("score", "model"), [(POWER, DIFFERENCE), (jb.DensityPower(0.1), RATIO)])
def test_a_rough_search_agrees_with_exact_single_fits(score, model, data, rng):
    xs, ys = (DATA[data](rng, mean) for mean in (0, 1))
    tolerance = (
        1e-4 if data in ("one law", "mostly zero") else 1e-7
    )  # a ridge stops once L1 has settled
    assert_same(jb.fit_batch(score, model, xs, ys), loop(score, model, xs, ys), tolerance)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("n", [2, 7, 1000])
def test_medians_are_exact(data, n, rng):
    points = DATA[data](rng, 1)[:, :n]
    points[0].sort()
    counts = rng.poisson(1, points.shape) + (np.arange(n) == 0)
    for repeats in np.ones_like(counts), counts:
        rows = [np.sort(row.repeat(times)) for row, times in zip(points, repeats, strict=True)]
        medians = np.array([row[len(row) // 2] for row in rows])
        mads = np.array(
            [np.sort(abs(row - at))[len(row) // 2] for row, at in zip(rows, medians, strict=True)]
        )
        centre, spread = np.array(margins(points[:, None], 1.0 * repeats))[..., 0]
        assert centre == approx(medians, rel=1e-12, abs=1e-12 * points.std())
        assert spread[mads > 0] == approx(mads[mads > 0] / 0.6744897502)


def test_row_counts_share_their_programs(rng):
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiled.append(event)
    )
    for n, m in (1000, 1000), (1025, 300), (9000, 17_000):
        compiled.clear()
        xs, ys = rng.normal(0, 1, (5, n)), rng.normal(1, 1, (5, m))
        fits = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
        assert n == 1000 or not any("backend_compile" in event for event in compiled)
        slopes = jax.vmap(jax.grad(jb.objective(POWER, DIFFERENCE)))(fits.theta, xs, ys)
        assert np.abs(list(slopes.values())).max() < 1e-7


def test_a_bad_replicate_harms_no_other(rng):
    xs, ys = (DATA["normal"](rng, mean) for mean in (0, 1))
    clean = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
    xs[1, 5], ys[2, 0], xs[3], xs[4, 0] = np.nan, np.inf, 0, 1e308
    given = xs.copy()
    fits = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
    np.testing.assert_array_equal(xs, given)
    assert fits.status[:5].tolist() == [0, 5, 5, 3, 0]
    assert np.isnan(fits.l1[1:4]).all()
    assert fits.l1[5:].tolist() == clean.l1[5:].tolist()
    assert "9 CONVERGED, 1 COLLAPSED, 2 NON_FINITE" in repr(fits)


def test_weights_padding_and_unequal_sizes(rng):
    xs, ys = rng.normal(0, 1, SHAPE), rng.normal(1, 1, (12, 777))
    weights = rng.poisson(1, SHAPE).astype(float)
    xs[weights == 0], weights[0] = np.nan, 0
    batch = jb.fit_batch(jb.DensityPower(0.1), RATIO, jb.Sample(xs, weights), ys)
    assert_same(batch, loop(jb.DensityPower(0.1), RATIO, map(jb.Sample, xs, weights), ys))
    assert batch.converged.tolist() == [False] + 11 * [True]


def test_results_do_not_depend_on_the_chunking(rng):
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 130, 300))
    whole = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
    part = jb.fit_batch(POWER, DIFFERENCE, xs[45:70], ys[45:70])
    np.testing.assert_allclose(whole.l1[45:70], part.l1, atol=1e-13)
    assert whole.predict([0.0, 1.0]).shape == (130, 2)


@pytest.mark.slow
def test_a_sample_longer_than_the_usual_buffer(rng):
    xs = rng.normal(3, 2, (2, 1_100_000))
    fits = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), xs)
    assert fits.theta["sigma"].tolist() == approx(xs.std(1), rel=1e-9)


def test_init_penalty_and_step_limit_apply(rng):
    xs, ys = (DATA["normal"](rng, mean) for mean in (0, 1))
    arguments, options = (jb.Logistic(), RATIO, xs, ys), {"penalty": 0.1, "solver": jb.Newton(2)}
    assert (jb.fit_batch(*arguments, **options).status == jb.Status.OUT_OF_STEPS).all()
    plain = loop(*arguments, penalty=0.1)
    for init in plain.theta, {key: value[0] for key, value in plain.theta.items()}:
        fits = jb.fit_batch(*arguments, init=init, **options)
        assert fits.l1[0] == approx(plain.l1[0])


def test_replicates_may_differ_in_size(rng):
    xs = [rng.normal(size=n) for n in (30, 500, 71)]
    weights = rng.random(71)
    fits = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), [*xs[:2], jb.Sample(xs[2], weights)])
    assert fits.theta["mu"] == approx([xs[0].mean(), xs[1].mean(), np.average(xs[2], 0, weights)])
    with pytest.raises(ValueError, match="not in columns"):
        jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), [xs[0], np.ones((5, 2))])


def test_several_columns(rng):
    xs = rng.normal(size=(19, 300, 3))
    fits = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), xs)
    np.testing.assert_allclose(fits.theta["mu"], xs.mean(1), atol=1e-7)


@pytest.mark.slow
def test_a_users_model_with_a_kink_and_a_vector_of_parameters(rng):
    model = jb.RatioModel(lambda t, x: t[0] + t[1] * abs(x - 0.3), np.zeros(2))
    xs, ys = rng.normal(0, [[[1]], [[2]]], (2, *SHAPE))
    assert_same(jb.fit_batch(jb.Logistic(), model, xs, ys), loop(jb.Logistic(), model, xs, ys))


@pytest.mark.slow
def test_float32(rng):
    xs, ys = (DATA["outliers"](rng, mean) for mean in (0, 1))
    exact = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
    xs[0, 0], xs[1] = 1e300, 1 + 1e-9 * xs[1]  # more than float32 can hold
    with jax.enable_x64(False):
        fits = jb.fit_batch(POWER, DIFFERENCE, xs, ys)
    assert fits[0].status == fits[1].status == jb.Status.NON_FINITE
    assert fits.l1.dtype == np.float32
    np.testing.assert_allclose(fits.l1[2:], exact.l1[2:], atol=1e-4)


def test_mistakes_say_what_is_needed(pair):
    with pytest.raises(ValueError, match=r"\(R, n\) or \(R, n, d\)"):
        jb.fit_batch(POWER, DIFFERENCE, *pair)
    with pytest.raises(ValueError, match="x has 2 replicates but y has 3"):
        jb.fit_batch(POWER, DIFFERENCE, np.ones((2, 9)), np.ones((3, 9)))
    with pytest.raises(TypeError, match="use jax.vmap of fit"):
        jax.jit(lambda xs: jb.fit_batch(POWER, DIFFERENCE, xs, xs))(np.ones((2, 9)))


def test_an_index_past_the_end_is_an_error(rng):
    fits = jb.fit_batch(POWER, DIFFERENCE, *rng.normal([[[0]], [[1]]], 1, (2, *SHAPE)))
    beyond = 12, np.int64(99), np.int8(-13), np.array([0, 12]), jax.numpy.array([12]), (12,)
    for index in (*beyond, np.ones(3, bool)):
        with pytest.raises(IndexError):
            fits[index]
    assert fits[np.array([11, -12])].l1 == approx(np.asarray(fits.l1)[[11, 0]])
    assert jax.jit(lambda index: fits[index].l1)(3) == fits.l1[3]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["cpu", "gpu"])
def test_good_batches_and_their_errors_pass_debug_nans(strategy, rng):
    method, xs = (jb.KullbackLeibler(), jb.Gaussian()), rng.normal(size=(5, 200))
    before = jax.debug_nans.value
    jax.config.update("jax_debug_nans", True)  # a context would not reach the workers' threads
    try:
        fits = jb.fit_batch(*method, xs, strategy=strategy)
        errors = jb.uncertainty(*method, fits, xs), jb.uncertainty(*method, fits[0], xs[0])
        rows = jb.row_influence(*method, fits[0], xs[0])
        draws = jb.bootstrap(*method, xs[0], replicates=5, strategy=strategy)
        swept = jb.sweep(*method, xs[0], penalty=[0.0], strategy=strategy)
    finally:
        jax.config.update("jax_debug_nans", before)
    assert fits.theta["mu"] == approx(xs.mean(1))
    assert errors[0].theta_stderr["mu"] == approx(xs.std(1) / 200**0.5, rel=0.01)
    assert errors[1].theta_stderr["mu"] == approx(xs[0].std() / 200**0.5, rel=0.01)
    assert rows.x.theta["mu"] == approx(xs[0] - xs[0].mean(), abs=1e-5)
    assert [draws.fit.theta["mu"], swept.fits.theta["mu"][0]] == approx(2 * [xs[0].mean()])
