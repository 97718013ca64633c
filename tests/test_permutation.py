"""The two-sample test."""

import numpy as np
import pytest
from helpers import approx
from scipy import stats

import jaxbreg as jb
from jaxbreg.estimators.relabelling import labellings


def pvalues(draw, runs):
    return np.array(
        [jb.two_sample_test(*draw(), permutations=99, seed=i).pvalue for i in range(runs)]
    )


def test_p_values_are_uniform_for_one_law(rng):
    found = pvalues(lambda: (rng.standard_t(2, (20, 2)), rng.standard_t(2, (50, 2))), 300)
    assert stats.kstest(found - 0.005, "uniform").pvalue > 0.01
    assert np.mean(found <= 0.05) < 0.08


def test_it_matches_an_exact_count():
    """Of the 20 ways to label these, only the true one and its mirror image part them."""
    found = jb.two_sample_test([0, 0, 0], [1, 1, 1], permutations=9999)
    assert found.pvalue == approx(2 / 20, abs=0.01)


def test_it_sees_shape_and_dependence(rng):
    shape = pvalues(lambda: (rng.laplace(1, 1, 250), rng.normal(1, 2**0.5, 250)), 100)
    assert np.mean(shape <= 0.05) > 0.6
    mixing = [[1, 0.5, 0], [0, 0.75**0.5, 0], [0, 0, 1]]
    joint = pvalues(lambda: (rng.normal(size=(200, 3)) @ mixing, rng.normal(size=(200, 3))), 10)
    assert np.mean(joint <= 0.05) >= 0.8


def test_labellings_across_tiles_are_whole_and_even(rng):
    labels = np.hstack(list(labellings(np.ones(1200, int), 400, 2000, 512, rng)))
    assert np.array_equal(np.flatnonzero(labels[0]), np.arange(400))
    assert (labels.sum(1) == 400).all()
    assert labels[1:, :1200].mean(0) == approx(1 / 3, abs=0.05)
    assert labels[1:, :512].sum(1).var() == approx(stats.hypergeom(1200, 400, 512).var(), rel=0.1)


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
