"""Distances as losses."""

import jax
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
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


@slow
@pytest.mark.parametrize("name", ["l1_loss", "l2_loss", "kl_loss"])
def test_a_generator_learns_a_ring_of_narrow_normals(name, float32):
    share, modes = train_generator.train(getattr(jb, name), seed=0)
    assert modes == 8
    assert share >= 0.8


@slow
def test_on_narrow_clusters_the_value_is_near_and_the_gradient_exact(rng):
    def ring(modes, rows):
        return train_generator.MODES[rng.integers(0, modes, rows)] + rng.normal(0, 0.1, (rows, 2))

    x, y, half = ring(8, 1500), ring(8, 700), ring(4, 1500)
    assert jb.l1_loss(x, y) < 0.15
    assert 0.7 < jb.l1_loss(half, y) < 1.4
    assert 0.5 < jb.l2_loss(half, y) / (8 * 4 * np.pi * 0.01) ** -0.5 < 2
    assert jb.l1_loss(1e3 * half + 1e4, 1e3 * y + 1e4) == approx(jb.l1_loss(half, y), rel=0.03)
    padded = jb.Sample(np.vstack([np.full((30, 2), np.nan), half]), np.arange(1530) >= 30)
    assert jb.l1_loss(padded, y) == approx(jb.l1_loss(half, y))

    loss = jax.jit(jax.value_and_grad(lambda at: jb.l1_loss(jb.Sample(at[:, :2], at[:, 2]), y)))
    at, way = np.c_[half, np.ones(1500)], 1e-6 * rng.normal(size=(1500, 3))
    assert (loss(at + way)[0] - loss(at - way)[0]) / 2 == approx(
        (loss(at)[1] * way).sum(), rel=1e-4
    )
