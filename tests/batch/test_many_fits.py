"""Sweeps, replicates of unequal sizes, and change scores."""

import jax
import numpy as np
import pytest
from helpers import approx, compilations
from statsmodels.datasets import nile

import jaxbreg as jb


def test_a_sweep_is_its_fits_and_compiles_once(pair):
    model = jb.ExpQuadraticRatio()
    jb.sweep(jb.Tsallis(), model, *pair, alpha=[0.3, 0.4], penalty=[0.5, 0.6])
    jb.fit(jb.DensityPower(0.3), model, *pair, penalty=0.5)
    settings = [(0.1, 0.01), (0.1, 10), (1, 0.01), (1, 10)]
    with compilations() as seen:
        found = jb.sweep(jb.Tsallis(), model, *pair, alpha=[0.1, 1], penalty=[0.01, 10])
        alone = [jb.fit(jb.DensityPower(a), model, *pair, penalty=ridge) for a, ridge in settings]
    assert not seen
    assert list(zip(found.alpha, found.penalty, strict=True)) == settings
    assert found.fits.l1 == approx([fit.l1 for fit in alone], nan_ok=True)
    assert found.penalty[found.best] == 0.01


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (jb.GaussianDifference(), {"alpha": [1, 3]}, "no alpha that can vary"),
        (jb.ExpQuadraticRatio(), {"alpha": [0.1, -1]}, "above 0"),
        (jb.ExpQuadraticRatio(), {}, "values to try"),
    ],
)
def test_a_bad_sweep_is_named(model, options, message, pair):
    with pytest.raises(ValueError, match=message):
        jb.sweep(jb.DensityPower(), model, *pair, **options)


def test_no_failed_setting_is_best(pair):
    found = jb.sweep(jb.DensityPower(), jb.Gaussian(), pair[0], alpha=[0.1, 0.2, 0.5])
    one_usable = found._replace(held_out=np.array([np.nan, np.inf, 2.0]))
    assert one_usable.best == jax.jit(lambda sweep: sweep.best)(one_usable) == 2

    failed = jb.sweep(jb.DensityPower(), jb.Gaussian(), 0 * pair[0], alpha=[0.1, 0.2, 0.5])
    assert not failed.fits.converged.any()
    with pytest.raises(ValueError, match="No setting is best"):
        failed.fits[failed.best]


def test_replicates_may_differ_in_size(rng):
    xs = [rng.normal(size=n) for n in (30, 500, 71)]
    weights = rng.random(71)
    fits = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), [*xs[:2], jb.Sample(xs[2], weights)])
    assert fits.theta["mu"] == approx([xs[0].mean(), xs[1].mean(), np.average(xs[2], 0, weights)])
    with pytest.raises(ValueError, match="not in columns"):
        jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), [xs[0], np.ones((5, 2))])


@pytest.mark.parametrize("window", [10, 30])
def test_the_nile_drops_in_1899(window):
    data = nile.load_pandas().data
    scores = jb.change_scores(data.volume, window)
    assert scores.shape == (100,)
    assert data.year[scores.argmax()] == approx(1899, abs=2)


@pytest.mark.parametrize("mixing", [[[2, 0], [0, 1]], [[1, 0.8], [0, 0.6]]])
def test_planted_changes_in_variance_and_correlation(mixing, rng):
    series = rng.normal(size=(1500, 2))
    series[900:] = series[900:] @ mixing
    series[300] = 1e6
    scores = jb.change_scores(series, 150)
    assert scores.argmax() == approx(900, abs=20)
    assert 0 <= scores[:700].min() <= scores[:700].max() < scores.max() / 2
    assert jb.change_scores(series * [1e-6, 1e6] + [0, 1.7e9], 150) == approx(scores, abs=1e-6)
    assert jb.change_scores(series[::-1], 150)[:0:-1] == approx(scores[1:], abs=1e-9)


def test_change_scores_at_the_extremes():
    assert not jb.change_scores(np.ones(100), 10).any()
    assert jb.change_scores(np.arange(100) >= 60, 30)[60] == approx(1, abs=0.05)
    steps = np.random.default_rng(0).normal(size=600) + np.repeat([0, 3, 1e12, 1e12], 150)
    assert jb.change_scores(steps, 50)[150] > 0.5
    with pytest.raises(ValueError, match="half the series"):
        jb.change_scores(np.ones(100), 51)
