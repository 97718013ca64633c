"""Inputs that break other tools, at every entry point."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb

KINDS = "l1", "kl", "js", "pearson", "hellinger"
PAIRED = [
    jb.l1_distance,
    jb.divergence,
    jb.density_ratio,
    jb.density_difference,
    jb.two_sample_test,
    lambda x, y: jb.importance_weights(source=x, target=y),
]


def answers(x, y):
    """Numbers that depend on neither the units nor the form of the input."""
    distance, test = jb.l1_distance(x, y), jb.two_sample_test(x, y, permutations=99)
    ratios, weights = jb.density_ratio(x, y)(y[:5]), jb.importance_weights(source=y, target=x)
    return np.r_[distance.value, distance.interval, test.pvalue, ratios, weights.weights[:5]]


@pytest.fixture
def two_columns(rng):
    return rng.normal([0.4, 0], [1, 1.4], (400, 2)), rng.normal(size=(300, 2))


def test_the_same_rows_do_not_differ(two_columns):
    x, _ = two_columns
    for kind in *KINDS, "l2":
        found = jb.divergence(x, x, kind)
        assert found.value == found.interval[0] == 0
        assert 0 < found.interval[1] < 0.4
    assert jb.density_ratio(x, x)(x) == approx(1)
    assert jb.density_difference(x, x)(x) == approx(0)
    assert jb.two_sample_test(x, x, permutations=99).pvalue > 0.9


@pytest.mark.parametrize("sizes", [(100, 1000), (1000, 100)])
def test_sizes_do_not_leak_into_the_ratio(sizes, rng):
    x, y = (rng.normal(size=n) for n in sizes)
    assert jb.l1_distance(x, y).value < 0.05
    assert jb.density_ratio(x, y)([-1, 0, 1]) == approx([1, 1, 1], abs=0.1)
    assert jb.density_ratio(x + 1, y)([0.5]) == approx([1], abs=0.2)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.float32, bool])
def test_dtypes_do_not_matter_and_arrays_are_unchanged(dtype, rng):
    x, y = (rng.binomial(1 if dtype is bool else 120, p, 300).astype(dtype) for p in (0.9, 0.88))
    x.flags.writeable = y.flags.writeable = False
    expected = answers(x.astype(float), y.astype(float))
    assert np.array_equal(answers(x, y), expected)
    assert np.array_equal(answers(x, y.astype(float)), expected)


def test_containers_do_not_matter(pair):
    x, y = pair
    for form in list, pd.Series, jax.numpy.asarray, lambda a: a[:, None]:
        assert np.array_equal(answers(form(x), form(y)), answers(x, y))


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_value_is_located(bad, two_columns):
    x, y = two_columns
    y[17, 1] = bad
    for estimator in PAIRED:
        with pytest.raises(ValueError, match=r"^(y|denominator|target) .* row 17, column 1"):
            estimator(x, y)
    with pytest.raises(ValueError, match="row 17, column 1"):
        jb.kde(y)
    with pytest.raises(ValueError, match="points .* row 17, column 1"):
        jb.kde(x)(y)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 1])
def test_mostly_zeros(spread, rng):
    """Values from {0, 1, 2}, or amounts. One distance has a standard deviation of 0.05."""

    def draw(zeros):
        values = rng.choice(3, 500, p=[zeros, (1 - zeros) / 2, (1 - zeros) / 2])
        return values * rng.lognormal(0, spread, 500)

    def results(zeros):
        pairs = [(draw(0.9), draw(zeros)) for _ in range(40)]
        pvalues = [jb.two_sample_test(*both, permutations=99).pvalue for both in pairs]
        return np.mean([jb.l1_distance(*both).value for both in pairs]), np.array(pvalues)

    distance, pvalues = results(0.9)
    assert distance < 0.01
    assert np.sum(pvalues <= 0.05) <= 8  # more has a chance of 1 in 8,000
    distance, pvalues = results(0.7)
    assert distance == approx(0.4, abs=0.035)
    assert pvalues == approx(0.01)


def test_constant_columns(pair):
    x, y = pair
    ones = np.ones(1000)
    assert np.array_equal(answers(np.c_[7 * ones, x], np.c_[7 * ones, y]), answers(x, y))
    for other in 2 * ones, y:
        assert jb.l1_distance(np.c_[ones, x], np.c_[other, x]).value > 1.98
    assert jb.l1_distance(ones, 2 * ones).value > 1.98


def test_disjoint_and_wholly_tied_samples(pair):
    x, y = pair
    assert jb.two_sample_test(x, y + 9, permutations=99).pvalue == 0.01
    found = jb.l1_distance(x, y + 9)
    assert 1.98 < found.value <= found.interval[1] <= 2
    assert jb.two_sample_test(0 * x, 0 * y, permutations=99).pvalue == 1
    for kind in "l1", "l2":
        assert jb.divergence(0 * x, 0 * y, kind).value == 0


@pytest.mark.parametrize("method", [None, "ulsif"])
def test_ratios_are_finite_everywhere(method, rng):
    ratio = jb.density_ratio(rng.normal(0, 0.3, 500), rng.normal(size=500), method=method)
    values = ratio(np.r_[np.linspace(-4, 4, 81), -1e6, 1e300])
    assert np.isfinite(values).all()
    assert values.min() >= 0
    assert values[40] == approx(1 / 0.3, rel=0.25)


def test_weights_rise_with_x_and_average_one(pair):
    x, y = pair
    weights = jb.importance_weights(source=x, target=y).weights
    assert weights.mean() == approx(1)
    assert (np.diff(weights[np.argsort(x)]) >= 0).all()
    assert np.average(x, weights=weights) == approx(1, abs=0.15)


def test_new_points_get_their_own_values(pair):
    x, y = pair[0][:200], pair[1][:200]
    at = np.linspace(-1, 2, 7)
    for fitted in jb.density_ratio(x, y), jb.density_difference(x, y), jb.kde(x):
        values = fitted(at)
        assert len(set(values)) == 7
        assert fitted(at[::-1][:3]) == approx(values[::-1][:3])
        assert fitted(at[:0]).shape == (0,)


def test_calls_repeat_and_leave_the_global_random_state(two_columns):
    x, y = two_columns
    state = np.random.get_bit_generator().state["state"]["key"].copy()
    assert np.array_equal(answers(x, y), answers(x, y))
    assert np.array_equal(np.random.get_bit_generator().state["state"]["key"], state)


@pytest.mark.slow
def test_fifty_columns_of_one_law(rng):
    pairs = rng.normal(size=(12, 2, 300, 50))
    assert np.mean([jb.l1_distance(*both).value for both in pairs]) < 0.03
    assert sum(jb.two_sample_test(*both, permutations=99).pvalue <= 0.05 for both in pairs) <= 4


def test_one_wild_value_moves_little(pair):
    x, y = pair
    wild = np.append(x[:-1], 1e6)
    for kind in "l1", "kl", "l2":
        assert jb.divergence(wild, y, kind).value == approx(
            jb.divergence(x, y, kind).value, rel=0.03
        )
    for rule in "cv", "rule":
        clean = jb.kde(x, bandwidth=rule).bandwidth
        assert jb.kde(wild, bandwidth=rule).bandwidth == approx(clean, rel=0.03)


@pytest.mark.slow
def test_many_rows_need_little_memory_and_show_a_faint_difference(rng):
    x, y = rng.normal(size=200_000), rng.normal(0.03, 1, 200_000)
    tracemalloc.start()
    distance, test = jb.l1_distance(x, y), jb.two_sample_test(x, y, permutations=99)
    density = jb.kde(x)([0.0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3000 * len(x + y) * 2
    assert distance.value == approx(0.0239, abs=0.006)
    assert test.pvalue == 0.01
    assert density == approx([0.3989], abs=0.01)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "is empty"),
        ([1.0], "has one row. It needs at least 2"),
        (np.ones((5, 2)), "has 2 columns|has 1 columns"),
        (np.ones((5, 2, 2)), r"shape \(n,\) or \(n, d\)"),
        (jb.Sample([1.0, 2, 3], [1, -1, 1]), "row 1.*cannot be negative"),
        (jb.Sample([1.0, 2, 3], [1, 1]), "one weight a row"),
    ],
)
def test_unusable_samples_are_refused(bad, message, pair):
    for estimator in PAIRED:
        with pytest.raises(ValueError, match=message):
            estimator(bad, pair[1])
