"""Weights are sampling weights, or with a size counts, wherever rows are redrawn or split."""

import jax
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb

MEAN = jb.KullbackLeibler(), jb.Gaussian()
RATIO = jb.Logistic(), jb.ExpQuadraticRatio()
LEVELS = np.linspace(-4, 5, 46)


def survey(rng, shape, mean=0):
    """Units of N(mean, 1). A tenth of those beyond ±1.2 are kept, and the others get weight 0."""
    units = rng.normal(mean, 1, shape)
    chance = np.where(abs(units) > 1.2, 0.1, 1)
    return jb.Sample(units, (rng.random(shape) < chance) / chance)


def table(rng, shape, mean=0, size=3000):
    """Counts of `size` draws of a normal on a grid."""
    chances = np.exp(-((LEVELS - mean) ** 2) / 2)
    counts = rng.multinomial(size, chances / chances.sum(), shape[:-1])
    return jb.Sample(np.broadcast_to(LEVELS, counts.shape), counts, size)


def test_a_weighted_mean_has_the_textbook_errors(rng):
    x = survey(rng, (2000,))
    shares = np.asarray(x.weights)
    squares = (x.points - shares @ x.points) ** 2
    for sample, variance in [
        (x, shares**2 @ squares),
        (jb.Sample(x.points, shares, size=5000), shares @ squares / 5000),
    ]:
        errors = jb.uncertainty(*MEAN, jb.fit(*MEAN, sample), sample)
        assert errors.theta_stderr["mu"] == approx(variance**0.5)
        draws = jb.bootstrap(*MEAN, sample, replicates=600)
        assert draws.fits.theta["mu"].std() == approx(variance**0.5, rel=0.13)  # 4.5 s.e.


@pytest.mark.slow
@pytest.mark.parametrize("draw", [survey, table])
def test_errors_match_the_spread_over_repeated_samples(draw, rng):
    xs, ys = draw(rng, (1000, 2000)), draw(rng, (1000, 2000), 1)
    fits = jb.fit_batch(*RATIO, xs, ys)
    errors = jb.uncertainty(*RATIO, fits, xs, ys)
    assert errors.l1_stderr.mean() == approx(fits.l1.std(), rel=0.1)  # 4.5 s.e.
    lower, upper = errors.l1_interval.T
    assert np.mean((lower <= 0.766) & (upper >= 0.766)) == approx(0.95, abs=0.03)
    first = [jb.Sample(s.points[0], s.given_weights[0], s.given_size) for s in (xs, ys)]
    assert jb.bootstrap(*RATIO, *first).l1_stderr == approx(errors.l1_stderr[0], rel=0.12)


def test_folds_ignore_padding_and_split_counts(pair, rng):
    x, options = pair[0], {"alpha": [0.1, 0.5]}
    padded = jb.Sample(np.r_[np.full(7, np.nan), x], np.arange(1007) >= 7)
    plain, found = (jb.sweep(jb.DensityPower(), jb.Gaussian(), s, **options) for s in (x, padded))
    assert found.held_out == approx(plain.held_out)
    # Holding out whole values would leave holes in the law. The best score is −∫p².
    found = jb.sweep(jb.DensityPower(), jb.Gaussian(), table(rng, (0,), size=10**6), **options)
    in_natural_units = found.held_out / found.fits.frame.factor[:, 0, 0]
    assert in_natural_units == approx(2 * [-0.5 / np.pi**0.5], abs=0.002)


@pytest.mark.slow
def test_training_holds_out_observations_and_not_values():
    x, y = (jb.Sample([0.0, 1.0], counts, size=10_000) for counts in ([7, 3], [4, 6]))
    model = jb.RatioModel(lambda t, x: t[0] + t[1] * x, np.zeros(2))
    fit = jb.fit(jb.Logistic(), model, x, y, solver=jb.Minibatch(max_steps=500))
    errors = jb.uncertainty(jb.Logistic(), model, fit, x, y)
    assert errors.l1_stderr == approx(2 * np.sqrt((0.21 + 0.24) / 2000), rel=0.1)
    assert fit.l1 == approx(0.6, abs=0.13)
    assert jax.tree.map(np.mean, fit.held_out) == approx([0.2, 0.2], abs=0.03)
