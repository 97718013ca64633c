"""A search that begins on a few rows and in float32 ends where an exact one does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.core.arguments import checked_method
from jaxbreg.core.numerics.compiling import for_our_options, jit
from jaxbreg.core.numerics.precision import in_float32
from jaxbreg.core.numerics.special import softplus
from jaxbreg.core.numerics.sums import weighted_sums
from jaxbreg.core.problem import Effort, Problem
from jaxbreg.core.stages import Roughness, Turn, finish, in_turns, prepare, solve, take_turn
from jaxbreg.core.thinning import one_of_each_equal_group, one_of_each_group
from jaxbreg.core.tiles import Tiles

RATIO, ROWS = jb.ExpQuadraticRatio(), 12_000  # enough for a search on thinned rows in two columns


@partial(jit, serial=True)
def _exact_fit(score, model, samples):
    def attempt(turn, _=True):
        setup, first = prepare(model, Tiles.of_samples(samples, True), is_retry=turn == Turn.RETRY)
        solution = solve(jb.Newton(), Problem(score, None, *setup), first, None)
        return finish(setup, score.sees_scale, solution, turn)

    return in_turns(model, Turn.EXACT, attempt)


def exact_fit(score, model, x, y=None):
    score, _, model, samples = checked_method(score, None, model, x, y)
    return _exact_fit(score, model, samples)


def with_cluster(x, share, place):
    count = int(share * len(x))
    return np.r_[place + 0.1 * x[:count], x[count:]]


CHANGES = {
    "none": lambda x: x,
    "sorted": lambda x: x[np.argsort(x[:, 0])],
    "periodic": lambda x: x + np.tile([[0.5], [-0.5]], (ROWS // 2, 1)),
    "far from zero": lambda x: x + 1e7,
    "collinear": lambda x: x @ [[1, 1], [0, 1e-5]],
    "a rare far cluster": partial(with_cluster, share=0.001, place=12.0),
    "nearly half far off": partial(with_cluster, share=0.48, place=30.0),
    "skewed": np.exp,
    "binary": lambda x: 1.0 * (x > 0),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("score", "model"),
    [
        (jb.Logistic(), RATIO),
        pytest.param(jb.DensityPower(0.1), RATIO, marks=pytest.mark.slow),
        pytest.param(jb.DensityPower(1), jb.GaussianDifference(), marks=pytest.mark.slow),
    ],
)
def test_a_batch_ends_where_an_exact_search_does(score, model, change, rng):
    xs, ys = (
        np.stack([CHANGES[change](rng.normal(mean, sd, (ROWS, 2))) for _ in range(3)])
        for mean, sd in ((0.5, 0.9), (0, 1))
    )
    fits = jb.fit_batch(score, model, xs, ys)
    for index, pair in enumerate(zip(xs, ys, strict=True)):
        exact = exact_fit(score, model, *pair)
        assert fits.status[index] == exact.status
        assert fits.l1[index] == approx(exact.l1, abs=1e-6, nan_ok=True)


@pytest.mark.slow
def test_a_flat_valley_is_finished_exactly_and_not_begun_again(rng):
    """This score hardly sees the gap between the normals, so float32 often loses its curvature."""
    xs, ys = rng.normal([[[0]], [[1]]], 1, (2, 40, 5000))
    score, model = jb.PseudoSpherical(3), jb.GaussianDifference()

    @partial(jit, serial=True)
    def rough_turn(score, model, samples):
        tiles, rough = Tiles.of_samples(samples, True), Roughness.of(model, jb.Newton(), samples)
        return take_turn(score, None, model, jb.Newton(), tiles, None, (), rough, Turn.ROUGH)

    agreements = []
    for x, y in zip(xs, ys, strict=True):
        traced, _, bound, samples = checked_method(score, None, model, x, y)
        (fit, turn), exact = rough_turn(traced, bound, samples), exact_fit(score, model, x, y)
        agreements.append(turn == Turn.DONE and fit.l1 == approx(exact.l1, abs=1e-5))
    # About 1 search in 50 ends on a ridge, and is begun again.
    assert sum(agreements) >= 35


def test_a_row_that_thinning_skips_still_counts(rng):
    xs, ys = rng.normal([[[[0.5]]], [[[0]]]], 1, (2, 3, ROWS, 2))
    xs[0, 777, 1], ys[1, -1, 0] = np.nan, np.inf
    fits = jb.fit_batch(jb.Logistic(), RATIO, xs, ys)
    assert fits.status.tolist() == [jb.Status.NON_FINITE] * 2 + [jb.Status.CONVERGED]


@pytest.mark.slow
def test_a_few_heavy_rows_decide_the_start(rng):
    """Nine rows in ten lie elsewhere, and have almost none of the weight."""
    heavy = rng.random((4, 5000)) < 0.1
    xs = rng.normal(size=heavy.shape) + np.where(heavy, 0, 50)
    weighted = jb.Sample(xs, np.where(heavy, 1, 1e-3))
    fits = jb.fit_batch(jb.Gamma(0.5), jb.Gaussian(), weighted)
    assert np.abs(fits.theta["mu"]).max() < 0.3  # six standard errors


def test_thinned_rows_stand_for_all(rng):
    weights = rng.dirichlet(np.full(5000, 0.3)) * (rng.random(5000) < 0.8)
    values = np.argsort(np.argsort(weights)) / 5000
    chosen, shares = one_of_each_group(256, jnp.asarray(weights))
    assert (weights[chosen] > 0).all()
    # The values' weighted standard deviation is 0.15, which makes a standard error of 0.012.
    assert shares @ values[chosen] == approx(np.average(values, weights=weights), abs=0.05)


@pytest.mark.parametrize("rows", [100, 257, 3100])
def test_equal_weights_thin_alike_with_and_without_padding(rows):
    chosen, sizes = one_of_each_equal_group(256, jnp.asarray(rows, jnp.int32))
    padded, shares = one_of_each_group(256, jnp.where(jnp.arange(4096) < rows, 1.0, 0))
    assert chosen[sizes > 0].tolist() == padded[sizes > 0].tolist()
    assert sizes / rows == approx(shares)


def test_a_function_with_its_own_constants_runs_in_float32(rng):
    table, x = rng.normal(size=100), jnp.asarray(rng.normal(size=100))

    def fn(x):
        return jax.lax.cond(x[0] < 10, softplus, jnp.sin, x * table) + jnp.sort(x)

    rough, exact = in_float32(fn, x), fn(x)
    assert rough.dtype == np.float64
    assert (rough == rough.astype(np.float32)).all()
    assert rough == approx(exact, abs=1e-5)


@pytest.mark.slow
def test_row_order_does_not_choose_between_two_modes(rng):
    x = np.r_[rng.normal(-3, 1, 10_400), rng.normal(3, 1, 9600)]
    model = jb.DensityModel(lambda mu, x: jax.scipy.stats.norm.logpdf(x - mu), 0.0)
    shuffled = np.stack([rng.permutation(x) for _ in range(20)])
    fits = jb.fit_batch(jb.DensityPower(0.9), model, shuffled)
    assert fits.theta == approx(20 * [exact_fit(jb.DensityPower(0.9), model, x).theta], abs=1e-5)


def test_a_search_of_one_parameter_leaves_a_concave_start(rng):
    x = np.r_[rng.normal(-2, 1, 600), rng.normal(2, 1, 400)]
    model = jb.RatioModel(lambda t, x: 2 * jnp.exp(-((x - t) ** 2)), 0.0)
    fit = jb.fit(jb.Logistic(), model, x, rng.normal(0, 2.5, 1000))
    assert fit.converged and abs(fit.theta) > 1


@pytest.mark.slow
def test_refits_ignore_an_outlier_that_they_leave_out(rng):
    x, y = rng.normal(0, [[1.1], [1]], (2, 500))
    y[0] = 300
    assert jb.bootstrap(jb.KullbackLeibler(), RATIO, x, y, replicates=40).failed == 0
    assert np.isfinite(jb.sweep(jb.DensityPower(), RATIO, x, y, alpha=[0.1, 0.5]).held_out).all()


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (40,)])
def test_sums_in_one_pass_match_a_product(shape, rng):
    values, weights = rng.normal(size=(*shape, 1000)), rng.random(1000)
    with for_our_options():
        sums, slopes = jax.jvp(partial(weighted_sums, values), (weights,), (weights**2,))
    assert sums == approx(values @ weights)
    assert slopes == approx(values @ weights**2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_softplus_keeps_every_digit(dtype):
    x = np.r_[np.linspace(-80, 80, 1601), -np.inf, np.inf, np.nan].astype(dtype)
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(0, x.astype(float))
    np.testing.assert_allclose(jax.jit(softplus)(x), expected, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("effort", [None, Effort.SINGLE])
def test_nodes_read_as_rows_give_the_derivatives_of_the_loss(effort, rng):
    def log_density(theta, x):
        return jax.scipy.stats.t.logpdf(x, 4, theta["mu"], jnp.exp(theta["log_width"]))

    model = jb.Scaled(jb.DensityModel(log_density, {"mu": 0.3, "log_width": 0.2}))
    score, _, model, samples = checked_method(
        jb.DensityPower(0.5), None, model, rng.normal(size=300), None
    )

    @jit
    def both(score, model, samples):
        setup, first = prepare(model, Tiles.of_samples(samples, True))
        problem = Problem(score, None, *setup)
        loss, origin = problem.around(first.theta)
        expansion = problem._replace(effort=effort and jnp.int32(effort)).expand(first.theta)
        return expansion, (loss(origin), jax.grad(loss)(origin), jax.hessian(loss)(origin))

    for found, expected in zip(*both(score, model, samples), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 if effort else 1e-12)


class Squeezed(jb.Model):
    """A model of one column, which drops every axis of length 1."""

    target, has_scale = jb.Target.RATIO, True

    def evaluate(self, theta, points):
        return jb.Positive(theta[0] + theta[1] * points.squeeze())

    def start(self, bulks):
        return jnp.zeros(2)


def by_booleans(theta, x):
    return theta[0] + theta[1] * ((x > 0) @ np.array([True]))


@pytest.mark.slow
@pytest.mark.parametrize("model", [Squeezed(), jb.RatioModel(by_booleans, np.zeros(2))])
def test_a_model_that_cannot_be_fused_is_read_as_it_is(model, rng):
    xs, ys = rng.normal([[[[0.5]]], [[[0]]]], 1, (2, 2, 1000, 1))
    found = jb.fit_batch(jb.Logistic(), model, xs, ys)
    assert found.theta[0] == approx(exact_fit(jb.Logistic(), model, xs[0], ys[0]).theta, abs=1e-6)


@pytest.mark.slow
def test_a_rough_search_promotes_no_types(rng):
    xs, ys = rng.normal([[[[0.5]]], [[[0]]]], 1, (2, 2, ROWS, 2))
    with jax.numpy_dtype_promotion("strict"):
        batch = jb.fit_batch(jb.Logistic(), RATIO, xs, ys)
        mapped = jb.map_batch(partial(jb.fit, jb.Logistic(), RATIO), xs, ys)
    assert batch.l1 == approx(mapped.l1)
