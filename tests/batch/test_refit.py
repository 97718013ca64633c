"""Refits that keep the whole fit's Hessian find the minima that a whole search does."""

import jax
import numpy as np
import pytest
from helpers import Tilt, approx, slow

import jaxbreg as jb
from jaxbreg.batch import refit

RATIO = jb.Logistic(), jb.ExpQuadraticRatio()
OWN = jb.RatioModel(lambda t, x: t[0] + t[1] * x, np.zeros(2))


def by_each_route(call, monkeypatch):
    searched = call()
    monkeypatch.setattr(refit, "CHORD_WORK", 0)
    return searched, call()


@pytest.mark.parametrize(
    ("method", "rows", "strategy"),
    [
        (RATIO, 1000, "cpu"),
        slow(RATIO, 25, "cpu"),  # many of its draws are too far for the chord method
        slow((jb.Brier(), OWN), 1000, "gpu"),
        slow((jb.Gamma(0.5), jb.GLM("normal")), 1000, "cpu"),
    ],
)
def test_a_bootstraps_refits(method, rows, strategy, pair, monkeypatch):
    samples, options = [sample[:rows] for sample in pair], {"replicates": 20, "strategy": strategy}
    searched, found = by_each_route(lambda: jb.bootstrap(*method, *samples, **options), monkeypatch)
    assert (found.fits.steps != searched.fits.steps).any()
    assert found.fits.status.tolist() == searched.fits.status.tolist()
    for ours, theirs in zip(
        *(jax.tree.leaves(b.fits.theta) for b in (found, searched)), strict=True
    ):
        assert ours == approx(theirs, abs=1e-5, nan_ok=True)


@pytest.mark.slow
def test_the_refits_of_a_rare_column(rng, monkeypatch):
    rows = np.arange(100_000)
    x, y = (np.c_[rng.normal(mean, 1, len(rows)), rows < k] for mean, k in [(0.5, 30), (0, 20)])
    searched, found = by_each_route(
        lambda: jb.bootstrap(jb.Logistic(), Tilt(), x, y, replicates=6), monkeypatch
    )
    assert found.fits.theta["b"] == approx(searched.fits.theta["b"], abs=1e-3)


@pytest.mark.slow
def test_a_sweeps_folds_beside_a_setting_that_fails(pair, monkeypatch):
    x = np.r_[np.zeros(450), pair[0][450:]]  # a large α collapses onto the ties
    searched, found = by_each_route(
        lambda: jb.sweep(jb.DensityPower(), jb.Gaussian(), x, alpha=[0.05, 3, 0.1]), monkeypatch
    )
    assert np.isfinite(found.held_out).tolist() == [True, False, True]
    assert found.held_out == approx(searched.held_out, abs=1e-6)
