"""`change_scores` peaks at known changes."""

import numpy as np
import pytest
from helpers import approx
from statsmodels.datasets import nile

import jaxbreg as jb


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
