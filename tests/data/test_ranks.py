"""Ranks, quantiles, bins, folds and the screen of pairs, against SciPy and their definitions."""

import numpy as np
import pytest
from helpers import approx
from scipy import stats

from jaxbreg.data.ranks import (
    Ranking,
    associations,
    equal_bins,
    normal_quantiles,
    pair_sums,
    quantiles,
    standardised_ranks,
)
from jaxbreg.data.rows import deal


def test_ranks_are_scipys_and_weights_count_as_repeats(rng):
    values, counts = rng.integers(20, size=50), rng.integers(1, 5, 50)
    raw = np.repeat(values, counts)
    ranking = Ranking.of(values, counts)
    expected = (stats.rankdata(raw) - 0.5) / len(raw)
    assert np.repeat(ranking.ranks[ranking.of_row], counts) == approx(expected)
    ranks, constant = standardised_ranks(np.c_[raw, 0 * raw]).T
    assert ranks == approx(stats.zscore(expected))
    assert not constant.any()


def test_weighted_quantiles_are_those_of_the_repeated_rows(rng):
    values, counts, levels = rng.normal(size=40), np.tile([1, 4], 20), [0, 0.1, 0.5, 0.777, 1]
    expected = np.quantile(np.repeat(values, counts), levels, method="averaged_inverted_cdf")
    assert quantiles(values, counts / 100, *levels) == approx(expected)


def test_normal_scores_are_close_to_the_exact_ones():
    ranks = np.linspace(0.005, 0.995, 199)
    assert np.abs(normal_quantiles(ranks) - stats.norm.ppf(ranks)).max() < 0.01


@pytest.mark.parametrize("count", [8, 128, 200, 300])
def test_bins_hold_equally_many_rows(count, rng):
    bins = equal_bins(Ranking.of(rng.normal(size=7 * count)).ranks, count)
    assert np.bincount(bins).tolist() == count * [7]


def test_each_fold_has_its_share_of_each_stratum(rng):
    strata = rng.permutation(np.repeat([0, 1], [8, 400]))
    assert np.bincount(2 * deal(strata, 4, rng) + strata).tolist() == 4 * [2, 100]


def test_pair_sums_are_weighted_cross_tabulations(rng):
    codes, weights = rng.integers([[3], [5]], size=(2, 9000)), rng.normal(size=9000)
    table = np.zeros((3, 5))
    np.add.at(table, tuple(codes), weights)
    expected = np.block([[np.diag(table.sum(1)), table], [table.T, np.diag(table.sum(0))]])
    np.testing.assert_allclose(pair_sums(codes, np.array([3, 5]), weights), expected, atol=0.01)


def test_the_association_of_two_flags_is_pearsons_chi_squared(rng):
    first = rng.integers(2, size=20_000)
    codes = np.array([first, first ^ (rng.random(20_000) < 0.4)])
    chi_squared = stats.chi2_contingency(stats.contingency.crosstab(*codes).count, False).statistic
    statistic = associations(codes, np.full(20_000, 1 / 20_000))[0, 1]
    assert statistic == pytest.approx((chi_squared - 1) / 2**0.5, rel=0.01)


def test_signed_weights_find_the_pair_that_changed_and_not_the_closest(rng):
    codes = rng.integers(4, size=(6, 4000))
    codes[1], codes[3, :300] = codes[0], codes[2, :300]
    for weights, pair in (np.full(4000, 0.5), (0, 1)), (np.repeat([1, -1], 2000), (2, 3)):
        statistics = associations(codes, weights / 2000)
        assert tuple(sorted(np.unravel_index(statistics.argmax(), (6, 6)))) == pair
