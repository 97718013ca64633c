"""Counts equal their raw rows, and neither units nor row order matter, for every estimator."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import jaxbreg as jb

RNG = np.random.default_rng(0)
# The rows are sorted, as a table of counts lists them, and in halves, so that they repeat.
X, Y = (
    np.sort((2 * RNG.normal(mean, spread, (n, 2))).round() @ [1, 1j]).view(float).reshape(n, 2) / 2
    for mean, spread, n in (([0.7, 0], [1, 1.3], 900), (0, 1, 700))
)
AT = np.array([[0.0, 0], [1, 0.5], [-0.5, -1]])


def distance(x, y, at, **options):
    result = jb.divergence(x, y, **options)
    return np.r_[result.value, result.interval]


def log_ratio(x, y, at, **options):
    return jb.density_ratio(x, y, **options).log(at)


def density(x, y, at):
    logs = jb.kde(x).log(at)
    return logs - logs[0]


def weights(x, y, at):
    result = jb.importance_weights(source=y, target=x)
    return np.r_[np.log(result(at)), result.overlap, np.log(result.effective_size)]


def evidence(x, y, at):
    test = jb.two_sample_test(x, y, permutations=99)
    return np.r_[test.pvalue, np.log(test.statistic), np.log(test.observations)]


def comparison(x, y, at):
    result = jb.compare(x, y, permutations=99)
    return [result.distance.value, *(c.l1 for c in result.columns), result.findings[0].size]


def fitted(score, model, x, y, at):
    fit = jb.fit(score, model, x, y)
    return [fit.l1, jb.uncertainty(score, model, fit, x, y).l1_stderr]


# Each has the most that its random folds, centres or blocks may move it. Where that is 0, nothing
# is random. The others are under a standard error of the estimate itself, which is about 0.05 for a
# distance and 0.15 for a log-ratio. The least-squares kernels depend more on their centres.
slow = partial(pytest.param, marks=pytest.mark.slow)
ESTIMATORS = [
    pytest.param(partial(distance, kind="l1"), 0.03, id="l1_distance"),
    pytest.param(partial(distance, kind="kl"), 0.04, id="divergence"),
    pytest.param(log_ratio, 0.1, id="density_ratio"),
    pytest.param(weights, 0.1, id="importance_weights"),
    pytest.param(evidence, 0.15, id="two_sample_test"),
    pytest.param(comparison, 0.03, id="compare"),
    pytest.param(density, 0.05, id="kde"),
    slow(partial(distance, kind="l1", method="lsdd"), 0.1, id="lsdd"),
    slow(partial(distance, kind="l1", method="ulsif"), 0.1, id="ulsif"),
    slow(partial(distance, kind="l1", method="logistic"), 0.05, id="logistic"),
    slow(partial(distance, kind="l1", model=jb.ExpQuadraticRatio()), 0, id="named model"),
    slow(partial(fitted, jb.Logistic(), jb.ExpQuadraticRatio()), 0, id="fit"),
]
over_estimators = pytest.mark.parametrize(("estimator", "noise"), ESTIMATORS)


@cache
def expected(estimator):
    return estimator(X, Y, AT)


def counted(rows):
    return jb.Sample(*np.unique(rows, return_counts=True, axis=0), size=len(rows))


@over_estimators
def test_counts_equal_their_raw_rows(estimator, noise):
    result = estimator(counted(X), counted(Y), AT)
    np.testing.assert_allclose(result, expected(estimator), atol=max(noise, 1e-5))


@over_estimators
@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), ([1e6, 1e-6], 0), (1, 1.7e9), (1e100, 0)])
def test_units_do_not_matter(estimator, noise, scale, offset):
    """The one-call estimators work in float64 even while JAX's default is float32."""
    with jax.enable_x64(getattr(estimator, "func", None) is fitted):
        result = estimator(*(rows * scale + offset for rows in (X, Y, AT)))
    np.testing.assert_allclose(result, expected(estimator), atol=1e-4)


@over_estimators
def test_row_order_does_not_matter(estimator, noise, rng):
    result = estimator(rng.permutation(X), rng.permutation(Y), AT)
    np.testing.assert_allclose(result, expected(estimator), atol=max(noise, 1e-5))


def test_rows_may_come_from_the_same_seed_as_the_estimate():
    """The weights are independent of the values, so the laws are equal at each seed."""
    pvalues = []
    for seed in range(5):
        x, y, weights = np.random.default_rng(seed).random((3, 2000))
        pvalues.append(jb.two_sample_test(jb.Sample(x, weights), y, seed=seed).pvalue)
    assert np.median(pvalues) > 0.02
