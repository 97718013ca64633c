"""The estimators that are not told how many outliers there are."""

import jax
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


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [jb.difference_auto, jb.ratio_robust])
def test_intervals_cover_the_clean_distance(estimator, rng):
    """Of 400 intervals 95% should cover, give or take 1.1%, and their spread is known to 4%."""
    runs = [
        estimator(draw(rng, 0, 0.4, (-10, 1)), draw(rng, 1, 0.1), batched=True) for _ in range(4)
    ]
    l1, stderr, (low, high) = (
        np.concatenate([getattr(run, name) for run in runs]).T
        for name in ("l1", "l1_stderr", "l1_interval")
    )
    assert np.mean((low < TRUTH) & (high > TRUTH)) == approx(0.95, abs=0.035)
    assert stderr.mean() == approx(l1.std(), rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.3])
def test_a_ratio_in_20_columns_does_not_count_its_noise(share, rng):
    """The standard error is 0.05 or less, and the fit's own L1 is 0.18 or more too high."""
    x, y = rng.normal(size=(2, 1000, 20))
    y[:, 0] += 1
    x[: int(1000 * share)] -= 10 / 20**0.5
    found = jb.ratio_robust(x, y)
    assert found.l1 == approx(TRUTH, abs=0.13)
    assert np.asarray(found.contamination) == approx([share, 0], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "share"), [(200, 0), (1000, 0.3)])
def test_a_difference_in_5_columns_is_unbiased_and_covers(rows, share, rng):
    """Over 200 replicates the mean errs by 0.006 at most, and the coverage by 1.5%."""
    xs, ys = rng.normal(size=(2, 200, rows, 5))
    ys[..., 0] += 1
    xs[:, : int(rows * share)] -= 10 / 5**0.5
    found = jb.difference_auto(xs, ys, batched=True)
    low, high = found.l1_interval.T
    assert found.l1.mean() == approx(TRUTH, abs=0.02)
    assert np.mean((low < TRUTH) & (high > TRUTH)) == approx(0.95, abs=0.045)
    assert found.l1_stderr.mean() == approx(found.l1.std(), rel=0.2)
    assert jb.difference_auto(1e3 * xs[0], 1e3 * ys[0]).l1 == approx(found.l1[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [jb.difference_auto, jb.ratio_robust])
def test_counts_give_the_errors_of_their_rows(estimator, rng):
    x, y = draw(rng, 0, 0.2, (30, 1))[0].round(1), draw(rng, 1, 0)[0].round(1)
    counted = (jb.Sample(*np.unique(rows, return_counts=True), size=1000) for rows in (x, y))
    found, expected = estimator(*counted), estimator(x, y)
    assert found.l1_interval == approx(np.asarray(expected.l1_interval), rel=1e-4)


@pytest.mark.slow
def test_a_robust_ratio_has_a_gradient(pair):
    x, y = np.r_[pair[0][:900], np.full(100, 40.0)], pair[1]
    slope = jax.grad(lambda shift: jb.ratio_robust(x, y + shift).l1)(0.0)
    low, high = (jb.ratio_robust(x, y + shift).l1 for shift in (-1e-4, 1e-4))
    assert slope == approx((high - low) / 2e-4, rel=1e-3)
