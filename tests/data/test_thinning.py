"""Wherever rows are thinned, their order does not matter and their weights do."""

import jax
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.core.sample import Rows
from jaxbreg.core.thinning import drawn, thinned


def ring(count, rng):
    """Eight narrow clusters, whose rows take turns."""
    angles = np.arange(count) % 8 * np.pi / 4
    return 2 * np.c_[np.cos(angles), np.sin(angles)] + rng.normal(0, 0.02, (count, 2))


@pytest.mark.parametrize("period", [2, 3, 8])
def test_each_phase_of_periodic_rows_keeps_its_share(period, rng):
    phases = np.arange(6144) % period
    weights = (1 + phases) / (1 + phases).sum()
    shares = np.bincount(phases, weights)
    some = thinned(Rows(*jax.device_put((phases[:, None], weights))), 1024)
    assert np.bincount(some.points[:, 0], some.weights) == approx(shares, abs=0.05)
    chosen = drawn(weights, rng.random(1024))
    assert np.bincount(phases[chosen]) / 1024 == approx(shares, abs=0.05)


def test_a_heavy_row_is_kept_and_padding_changes_nothing():
    weights = np.where(np.arange(3000) == 1, 0.5, 0.5 / 2999)
    points = np.arange(3000.0)[:, None]
    some = thinned(Rows(*jax.device_put((points, weights))), 1000)
    assert some.weights[some.points[:, 0] == 1] == approx([0.5], abs=0.03)
    padded = points.repeat(2, 0), np.c_[0 * weights, weights].ravel()
    np.testing.assert_allclose(thinned(Rows(*jax.device_put(padded)), 1000).points, some.points)


@pytest.mark.slow
def test_a_loss_sees_neither_order_nor_how_weight_is_written(rng):
    x = ring(4096, rng)
    assert jb.l1_loss(x, rng.permutation(x)) < 0.15
    # Half the clusters weigh nearly nothing, so the true L1 is 1.
    weights = np.where(np.arange(4096) % 2, 1, 1e-6)
    assert jb.l1_loss(jb.Sample(x, weights), ring(8192, rng)[1::2]) < 0.15
    order = rng.permutation(4096)
    shuffled = jb.l1_loss(jb.Sample(x[order], weights[order]), x)
    assert jb.l1_loss(jb.Sample(x, weights), x) == approx(shuffled, abs=0.1)
    assert shuffled == approx(1, abs=0.3)


def test_a_bandwidth_does_not_depend_on_the_order_of_rows(rng):
    """Every third row is far from all others, which sets no floor under the bandwidth."""
    x = rng.normal(size=60_000)
    x[::3] = rng.uniform(-1e5, 1e5, 20_000)
    assert jb.kde(x).bandwidth == approx(jb.kde(rng.permutation(x)).bandwidth, rel=0.1)
