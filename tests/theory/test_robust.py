"""The estimators that are not told how many outliers there are."""

import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb

TRUTH, SHAPE = 0.76585, (100, 1000)
ESTIMATORS = [pytest.param(jb.difference_auto, marks=pytest.mark.slow), jb.ratio_robust]


def draw(rng, mean, share, outliers=(0, 100)):
    is_outlier = np.arange(SHAPE[1]) < share * SHAPE[1]
    return np.where(is_outlier, rng.normal(*outliers, SHAPE), rng.normal(mean, 1, SHAPE))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("shares", "outliers"),
    [((0, 0), (0, 100)), ((0.1, 0.1), (0, 100)), ((0.2, 0), (0, 100)), ((0, 0.1), (-15, 1))],
)
def test_the_clean_distance_is_recovered(estimator, shares, outliers, rng):
    xs, ys = (draw(rng, mean, share, outliers) for mean, share in enumerate(shares))
    fits = estimator(xs, ys, batched=True)
    assert fits.converged.all()
    assert np.abs(1 - fits.l1 / TRUTH).mean() < 0.05
    assert fits.l1.mean() == approx(TRUTH, abs=0.012)
    assert np.asarray(fits.contamination.mean(0)) == approx(shares, abs=0.012)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_bad_replicate_fails_alone(estimator, rng):
    xs, ys = draw(rng, 0, 0.1), draw(rng, 1, 0.1)
    xs[1, 500], ys[2, 500] = np.nan, np.inf
    fits = estimator(xs, ys, batched=True)
    assert fits.status[:4].tolist() == [0, 5, 5, 0]
    assert np.isnan(fits.l1[1:3]).all()


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_one_fit_in_other_units_matches_its_batch(estimator, rng):
    xs, ys = draw(rng, 0, 0.1), draw(rng, 1, 0.1)
    expected = estimator(xs, ys, batched=True).l1[0]
    assert estimator(1e3 * xs[0] + 5, 1e3 * ys[0] + 5).l1 == approx(expected)


def test_outliers_within_the_other_samples_range(rng):
    fits = jb.ratio_robust(draw(rng, 0, 0.1, (15, 0.01)), 5 * draw(rng, 0, 0), batched=True)
    assert fits.l1.mean() == approx(1.2943, abs=0.01)
    assert np.asarray(fits.contamination.mean(0)) == approx([0.1, 0], abs=0.002)
