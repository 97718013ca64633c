"""Distances as losses."""

import jax
import numpy as np
import pytest
from helpers import approx
from scipy.spatial.distance import cdist

import jaxbreg as jb
from jaxbreg.core.kernels import losses
from jaxbreg.core.sample import Rows
from scripts.examples import fit_simulator, train_generator

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("loss", "truth"),
    [
        (jb.l1_loss, 0.766),
        pytest.param(jb.kl_loss, 0.5, marks=slow),
        pytest.param(jb.l2_loss, np.sqrt((1 - np.exp(-1 / 4)) / (2 * np.pi)), marks=slow),
    ],
)
def test_values_and_gradients_in_float32(loss, truth, rng, float32):
    x, y = rng.normal(size=(2, 1000, 2)) + [[[1, 0]], [[0, 0]]]
    weights = np.append(np.ones(999), 0)
    x[-1] = np.nan
    with_gradient = jax.jit(jax.value_and_grad(lambda x, w, y: loss(jb.Sample(x, w), y), (0, 1, 2)))
    given = [x, weights, y]
    value, gradients = with_gradient(*given)
    assert value.dtype == np.float32
    assert value == approx(truth, rel=0.15)
    for which, gradient in enumerate(gradients):
        way = np.sign(gradient) / 300
        up, down = (
            with_gradient(*given[:which], given[which] + step, *given[which + 1 :])[0]
            for step in (way, -way)
        )
        assert (up - down) / 2 == approx((gradient * way).sum(), rel=0.03)
    assert with_gradient(y, np.ones(1000), y)[0] == approx(0, abs=1e-4)
    assert np.isfinite(with_gradient(y, np.ones(1000), y)[1][0]).all()
    units = [1e3, 1e-3]
    assert with_gradient(x * units, weights, y * units)[0] == approx(value, rel=1e-3)


@slow
def test_under_vmap_a_bad_replicate_fails_alone(pair):
    x, y = pair
    losses = jax.vmap(lambda shift: jb.l1_loss(x + shift, y))(np.array([0, 1, np.nan, 30]))
    assert losses == approx([0.8, 0.05, np.nan, 2], abs=0.05, nan_ok=True)


@slow
def test_a_simulator_is_recovered_where_moments_fail(float32):
    estimates = fit_simulator.compare(1000, 100)
    assert estimates["kl_loss"] == approx(fit_simulator.TRUTH, abs=0.2)
    assert np.abs(estimates["moments"] - fit_simulator.TRUTH).min() > 0.5


def test_far_samples_are_not_pushed_farther(pair):
    x, y = pair
    shifts = np.array([3, 5, 8, 15, 1e4])
    kl, l2 = (np.array([loss(y + s, x + 1) for s in shifts]) for loss in (jb.kl_loss, jb.l2_loss))
    assert kl == approx(shifts**2 / 2, rel=0.25)
    assert l2 == approx(np.sqrt((1 - np.exp(-(shifts**2) / 4)) / np.pi**0.5), rel=0.06)


def ring(rows, rng, modes=8):
    """Narrow clusters, whose rows take turns."""
    return train_generator.RING[0][np.arange(rows) % modes] + rng.normal(0, 0.02, (rows, 2))


@slow
def test_on_narrow_clusters_l1_is_that_of_their_weights(rng):
    assert jb.l1_loss(ring(1600, rng), ring(800, rng)) < 0.05
    assert jb.l1_loss(ring(1600, rng, modes=4), ring(800, rng)) == approx(1, abs=0.1)


def mmd_by_definition(x, y):
    variance = np.sort(np.square(y - y.mean(0)), 0)[1:].mean(0)
    x, y = (rows / np.sqrt(variance * y.shape[1]) for rows in (x, y))

    def means(a, b):
        squares = cdist(a, b, "sqeuclidean")
        kernels = np.array(
            [(1 + squares / losses.NARROW**2) ** -2, -np.log1p(squares / losses.BROAD**2)]
        )
        return kernels.mean(2) if a is not b else (kernels.sum(2) - [[1], [0]]) / (len(a) - 1)

    (p, xx), (q_at_x, xy), (p_at_y, _), (q, yy) = (means(a, b) for a in (x, y) for b in (x, y))
    overlap = np.mean(2 * q_at_x / (p + q_at_x)) * np.mean(2 * p_at_y / (p_at_y + q))
    return losses.BROAD_WEIGHT / y.shape[1] * (xx.mean() + yy.mean() - 2 * xy.mean()) - np.log(
        overlap
    )


def test_mmd_loss_is_its_definition_however_the_rows_are_written(rng):
    x, y = ring(300, rng, modes=4), ring(350, rng)
    counts = rng.integers(0, 3, 300)
    expected = approx(mmd_by_definition(x.repeat(counts, 0), y))
    assert jb.mmd_loss(rng.permutation(x.repeat(counts, 0)), y) == expected
    x[counts == 0] = np.nan
    assert jb.mmd_loss(jb.Sample(x, counts, counts.sum()), y) == expected
    x, y = (rows * [1e6, 1e-6] + [1.7e9, 0] for rows in (x, y))
    assert jb.mmd_loss(jb.Sample(x, counts, counts.sum()), y) == expected
    assert jb.mmd_loss(y, y) == 0


def test_a_rare_value_has_the_unit_of_a_common_one():
    rows = np.arange(200)
    flags = np.c_[rows % 2, rows < 2, 0 * rows].astype(float)
    assert losses._bulk(Rows.of(jb.Sample(flags)))[1] == approx([0.5**2, 0.99**2, 0])


def test_mmd_loss_has_exact_gradients_and_pulls_from_any_distance(rng):
    at, y = np.c_[ring(300, rng, modes=4), np.ones(300)], ring(200, rng)
    loss = jax.jit(jax.value_and_grad(lambda at, y: jb.mmd_loss(jb.Sample(at[:, :2], at[:, 2]), y)))
    way = 1e-6 * rng.normal(size=at.shape)
    change = (loss(at + way, y)[0] - loss(at - way, y)[0]) / 2
    assert change == approx((loss(at, y)[1] * way).sum(), rel=1e-4)
    for shift in 10, 1e3, 1e6:
        assert loss(at + [shift, 0, 0], y)[1][:, 0].sum() > 1 / shift


@slow
def test_mmd_loss_in_float32_with_outliers_and_constants(rng, float32):
    x, y = np.float32(rng.normal(size=(2, 1000, 3)) * [1, 1, 0] + [[[1, 0, 0.1]], [[0, 0, 0.1]]])
    loss = jax.jit(jax.value_and_grad(jb.mmd_loss))
    clean, _ = loss(x, y)
    assert loss(x + np.float32([0, 0, 1]), y)[0] > 1.2 * clean
    x[0, 0], y[0, 1] = 1e6, -1e6
    value, gradient = loss(x, y)
    assert value == approx(clean, rel=0.05)
    assert np.isfinite(gradient).all()
    x[1] = np.nan
    assert np.isnan(loss(x, y)[0])


@slow
def test_the_gradient_of_mmd_loss_takes_memory_linear_in_the_rows():
    def memory(rows):
        x = jax.ShapeDtypeStruct((rows, 2), np.float32)
        return jax.jit(jax.grad(jb.mmd_loss)).lower(x, x).compile().memory_analysis()

    assert memory(40_000).temp_size_in_bytes < 12 * memory(4000).temp_size_in_bytes


@slow
def test_mmd_loss_is_least_at_the_true_scale(rng):
    def slope(noise, y):
        return jax.grad(lambda scale: jb.mmd_loss(scale * noise, y))

    noise, data = rng.normal(size=(2, 40, 256, 8))
    slopes = [jax.vmap(lambda *pair, at=at: slope(*pair)(at))(noise, data) for at in (0.95, 1.05)]
    assert slopes[0].mean() < 0 < slopes[1].mean()


@slow
def test_a_generator_learns_a_ring_of_narrow_normals(float32):
    points = train_generator.trained_points(jb.mmd_loss, *train_generator.RING, jax.random.key(0))
    share, modes = train_generator.near_modes(points, *train_generator.RING)
    assert modes == 8
    assert share >= 0.65
