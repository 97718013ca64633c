"""The two-sample test."""

import numpy as np
import pandas as pd
import pytest
from helpers import approx, compilations
from scipy import stats

import jaxbreg as jb
from jaxbreg.data.inputs import checked_pair
from jaxbreg.estimators.permutation.evidence import cell_sums
from jaxbreg.estimators.permutation.relabelling import Units, observation_counts


def pvalues(draw, runs):
    return np.array(
        [jb.two_sample_test(*draw(), permutations=99, seed=i).pvalue for i in range(runs)]
    )


@pytest.mark.slow
def test_p_values_are_uniform_for_one_law(rng):
    found = pvalues(lambda: (rng.standard_t(2, (20, 2)), rng.standard_t(2, (50, 2))), 300)
    assert stats.kstest(found - 0.005, "uniform").pvalue > 0.001
    assert np.mean(found <= 0.05) < 0.095  # 3.5 standard errors


def test_it_matches_an_exact_count():
    """Of the 20 ways to label these, only the true one and its mirror image part them."""
    found = jb.two_sample_test([0, 0, 0], [1, 1, 1], permutations=9999)
    assert found.pvalue == approx(2 / 20, abs=0.01)


@pytest.mark.slow
def test_it_sees_shape_and_dependence(rng):
    shape = pvalues(lambda: (rng.laplace(1, 1, 250), rng.normal(1, 2**0.5, 250)), 100)
    assert np.mean(shape <= 0.05) > 0.6
    mixing = [[1, 0.5, 0], [0, 0.75**0.5, 0], [0, 0, 1]]
    joint = pvalues(lambda: (rng.normal(size=(200, 3)) @ mixing, rng.normal(size=(200, 3))), 10)
    assert np.mean(joint <= 0.05) >= 0.8


@pytest.mark.parametrize(
    ("of_x", "of_y"),
    [([1] * 5003, [1] * 700), ([1] * 90_000, [1] * 20), ([10**7, 3 * 10**7], [10**6, 5])],
    ids=["rows", "lopsided", "counts"],
)
def test_blocks_are_equal_and_hold_each_observation_once(of_x, of_y, rng):
    samples = (jb.Sample(np.arange(len(own)), own, sum(own)) for own in (of_x, of_y))
    x, y, _ = checked_pair(*samples, None)
    units = Units.of(x, y, [observation_counts(sample, rng) for sample in (x, y)], rng)
    rows, blocks, counts = units.rows, units.places, units.counts
    (size,) = set(np.bincount(blocks, counts))
    assert (np.bincount(rows, counts, len(of_x + of_y)) <= of_x + of_y).all()
    assert ((rows < len(of_x)) == (blocks < units.of_x)).all()
    assert units.of_y * size > 0.97 * sum(of_y)
    signs = units.labellings(2000, rng)
    assert (signs[0, : units.of_x] == 1).all()
    assert ((signs == 1).sum(1) == units.of_x).all()
    assert (signs[1:] == 1).mean(0) == approx(units.of_x / units.blocks, abs=0.05)


@pytest.mark.slow
def test_p_values_are_uniform_for_blocks_of_sorted_rows(rng):
    found = pvalues(lambda: [np.sort(rng.normal(size=n)).round(2) for n in (4000, 700)], 200)
    assert stats.kstest(found - 0.005, "uniform").pvalue > 0.001


def test_counts_are_tested_as_their_raw_rows():
    tables = [jb.Sample([0, 1], counts, size=30) for counts in ([20, 10], [12, 18])]
    found = jb.two_sample_test(*tables, permutations=9999)
    assert found.pvalue == approx(stats.fisher_exact([[20, 10], [12, 18]]).pvalue, abs=0.012)
    assert found.observations == (30, 30)
    huge = [jb.Sample([0, 1], [0.5 - gap, 0.5 + gap], size=1e10) for gap in (0, 5e-4)]
    assert jb.two_sample_test(*huge, permutations=99).pvalue == 0.01


def test_sampling_weights_say_which_law_is_tested(pair):
    x, y = pair
    assert jb.two_sample_test(jb.Sample(x, np.exp(x)), y, permutations=999).pvalue > 0.001
    assert jb.two_sample_test(jb.Sample(x, np.exp(x)), x, permutations=99).pvalue == 0.01


def test_no_permutations_are_refused(pair):
    with pytest.raises(ValueError, match="permutations must be"):
        jb.two_sample_test(*pair, permutations=0)


def test_it_sees_rounding_and_a_small_far_group(pair):
    x, y = pair[0], pair[1] - 1
    for other in x.round(1), x + 50 * (np.arange(1000) < 15):
        assert jb.two_sample_test(other, y, permutations=99).pvalue <= 0.03


def parity(rng):
    x, y = rng.integers(0, 2, (2, 500, 24))
    x[:, 0], y[:, 0] = x[:, 9] ^ x[:, 23], 1 - (y[:, 9] ^ y[:, 23])
    return x, y


def a_broken_tie_among_74_columns(rng):
    """The tie is not monotone, so no correlation shows it."""
    x, y = rng.normal(size=(2, 400, 74))
    for sample in x, y:
        sample[:, 70] = np.cos(3 * sample[:, 66]) + 0.2 * sample[:, 70]
    y[:, 70] = rng.permutation(y[:, 70])
    return x, y


def thousands_of_categories(rng):
    p = np.tile([0.5, 1.5], 2500) / 5000
    codes = (rng.choice(5000, 4000, p=own) for own in (p, p[::-1]))
    return [pd.DataFrame({"c": pd.Categorical(c), "z": rng.normal(size=4000)}) for c in codes]


def heaped_values_in_a_table(rng):
    x, y = rng.uniform(0, 200, (2, 1000, 3))
    x[:200, 0] = x[:200, 0].round()
    return x, y


def one_wide_cluster(rng):
    clusters = rng.integers(6, size=(2, 600))
    x, y = rng.normal(size=(2, 600, 3))
    y[clusters[1] == 0] *= 2.2
    return rng.normal(0, 10, (6, 3))[clusters] + [x, y]


def a_rare_far_segment(rng):
    x, y = rng.normal(size=(2, 100_000))
    x[:40] += 50
    return x, y


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [
        parity,
        a_broken_tie_among_74_columns,
        thousands_of_categories,
        heaped_values_in_a_table,
        one_wide_cluster,
        a_rare_far_segment,
    ],
)
def test_it_finds(draw, rng):
    assert jb.two_sample_test(*draw(rng), permutations=255).pvalue < 0.01


@pytest.mark.slow
def test_copies_are_no_difference(rng):
    def joined():
        x, y = rng.normal(size=(2, 300, 2))
        return np.repeat(x[:60], 5, 0).round(3), y.round(3)

    def resampled_by_weight():
        x, y = rng.normal(size=(2, 400))
        return rng.choice(x, 400, p=np.exp(x) / np.exp(x).sum()), y + 1

    for draw in joined, resampled_by_weight:
        assert np.sum(pvalues(draw, 60) <= 0.05) <= 10  # more has a chance of 1 in 6,000


def test_a_few_copies_cost_no_other_rows(pair):
    x, y = pair
    found = jb.two_sample_test(np.r_[x, x[:20], [x[0]] * 5], y, permutations=99)
    assert found.observations == (1000, 1000)


def test_new_sizes_do_not_compile(pair):
    x, y = pair
    jb.two_sample_test(x, y, permutations=99)
    with compilations() as seen:
        for n, permutations in (300, 19), (777, 500):
            jb.two_sample_test(x[:n], y[: n + 5], permutations=permutations)
    assert not seen


def test_a_constant_feature_centres_to_zero_beside_thinned_pairs():
    # Two blocks have two rows each, and thinning has left a pair with two of x's and one of y's.
    places, counts = np.array([0, 0, 1, 1, 2, 2, 2]), np.array([1, 1, 1, 1, 1, 1, -1])
    units = Units(np.arange(7), places, counts, of_x=1, of_y=1, pairs=1)
    assert not cell_sums(units, np.zeros(7, int), 1).any()
