"""The default model, on each kind of difference that it has a part for."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import approx
from scipy import special, stats
from threadpoolctl import threadpool_info, threadpool_limits

import jaxbreg as jb
from jaxbreg.batch.cores import one_blas_thread
from jaxbreg.core.numerics.device import WIDE_BATCH
from scripts.problems import real


def holds(found, truth, within):
    low, high = found.interval
    return abs(found.value - truth) <= within and low - within / 3 <= truth <= high + within / 3


def corner(rng, n=3000):
    """A fifth of x is squeezed into the corner that holds a sixteenth of y."""
    x, y = rng.random((2, n, 6))
    x[: n // 5, :4] /= 2
    return x, y


@pytest.mark.slow
def test_one_seed_gives_one_answer_with_a_gpus_tiles_and_scatters(rng):
    x, y = rng.normal(size=(2, 5000, 6))
    y[:, 0] = np.abs(y[:, 0]) * np.sign(y[:, 1] * y[:, 2] + x[:, 3] / 2)
    y += 0.3 * np.sin(y.sum(1, keepdims=True))
    on_cpu = jb.l1_distance(x, y)
    with WIDE_BATCH(True):
        on_gpu = jb.l1_distance(x, y)
    assert on_gpu.method == on_cpu.method
    assert on_gpu.value == approx(on_cpu.value, abs=1e-3)


def subjects(rng, shift=0.0):
    """50 subjects a sample, with 20 similar visits each."""
    x, y = np.repeat(rng.normal(size=(2, 50, 3)), 20, 1) * 0.96 + rng.normal(0, 0.28, (2, 1000, 3))
    labels = np.arange(1000) // 20
    return x + [shift, 0, 0], y, (labels, labels + 50)


@pytest.fixture(scope="module")
def every_term():
    """A ratio with smooth terms, point masses, trees and a lookup, and rows to evaluate it at."""
    rng = np.random.default_rng(0)
    x, y = (np.c_[z, rng.integers(0, 300, len(z))] for z in corner(rng))
    x[1000:2000, :4] = 1 - x[1000:2000, :4] * [0.3, 0.5, 0.4, 0.7]
    x[::2, 6] = x[::2, 6] // 2 * 2
    x[:600, 4], x[:, 5] = 0.3, x[:, 5] ** 1.5
    ratio = jb.density_ratio(x, y)
    assert {type(term).__name__ for term in ratio.function.terms} == {"Linear", "Trees", "Lookup"}
    return ratio, x[590:610] + rng.normal(0, 0.01, (20, 7)) * [1, 1, 1, 1, 0, 1, 0]


def test_every_term_traces_and_saves(every_term, tmp_path):
    ratio, at = every_term
    expected = ratio.log(at)
    assert jax.jit(lambda f, z: f.log(z))(ratio, at) == approx(expected)
    with jax.enable_x64(False):
        assert jax.jit(jax.vmap(ratio.log))(jnp.asarray(at))[:, 0] == approx(expected, abs=1e-3)
    assert ratio.log(at).tolist() == expected.tolist()
    jb.save(ratio, tmp_path / "ratio")
    assert jb.load(tmp_path / "ratio").log(at).tolist() == expected.tolist()


def test_the_model_starts_at_the_ratio_with_trees_and_lookups_as_one_feature(every_term):
    ratio, at = every_term
    weights = ratio.function.coefficients()
    assert weights[-1] == 1
    assert jax.jit(ratio.model.features)(at) @ weights == approx(ratio.log(at))


def test_the_gradient_is_the_finite_difference(every_term):
    ratio, at = every_term
    step = 1e-7 * np.eye(7)[5]
    slopes = jax.jit(jax.grad(lambda z: ratio.log(z).sum()))(at)
    expected = (ratio.log(at + step) - ratio.log(at - step)) / 2e-7
    assert np.abs(expected).max() > 0.1
    assert slopes[:, 5] == approx(expected, abs=1e-3)


def test_a_ratio_can_be_fitted_inside_a_trace(pair):
    slope = jax.jit(jax.grad(lambda z: jb.density_ratio(*pair).log(z).sum()))(jnp.array([0.5]))
    assert slope == approx(-1, abs=0.2)


def test_a_corner_in_four_columns(rng):
    assert holds(jb.l1_distance(*corner(rng)), 2 / 5 * 15 / 16, 0.12)


@pytest.mark.parametrize(("shares", "truth"), [((0, 2), 2), ((0.4, 1.6), 1.2), ((1, 1), 0)])
def test_a_thousand_categories(shares, truth, rng):
    p = np.tile(shares, 500) / 1000
    x, y = (pd.Series([f"c{i}" for i in rng.choice(1000, 5000, p=q)]) for q in (p, p[::-1]))
    assert holds(jb.l1_distance(x, y), truth, 0.12)


def test_heaped_values(rng):
    x, y = rng.uniform(0, 200, (2, 2000))
    x[:1000] = x[:1000].round()
    assert holds(jb.l1_distance(x, y), 1, 0.1)


def test_blas_has_one_thread_until_the_last_caller_leaves():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


@pytest.mark.slow
def test_a_parity_and_a_broken_tie_among_many_columns(rng):
    x, y = rng.integers(0, 2, (2, 1000, 40))
    x[:, 0], y[:, 0] = x[:, 7] ^ x[:, 30], 1 - (y[:, 7] ^ y[:, 30])
    assert holds(jb.l1_distance(x, y), 2, 0.05)
    x, y = rng.integers(0, 8, (2, 1000, 40))
    x[:, 3] = rng.permutation(8)[x[:, 20]]
    assert holds(jb.l1_distance(x, y), 2 * 7 / 8, 0.1)


@pytest.mark.slow
def test_too_few_rows_for_the_columns_widen_the_interval(rng):
    highs = [jb.l1_distance(x + 0.06, y).interval[1] for x, y in rng.normal(size=(5, 2, 100, 500))]
    assert np.median(highs) > 4 * stats.norm.cdf(0.06 * 500**0.5 / 2) - 2


@pytest.mark.slow
@pytest.mark.parametrize("where", [50, np.pi / 10])
def test_a_rare_segment_of_a_long_sample(where, rng):
    x, y = rng.normal(size=(2, 300_000, 2))
    x[:, 1] += 1
    x[: 150 if where > 1 else 900, 0] = where
    assert jb.density_ratio(x, y)([[where, 0.5]]) > 20


@pytest.mark.slow
def test_lower_ends_seldom_exceed_the_truth(rng):
    """At 2.5% each, 8 or more of 100 has a chance of 0.4%."""
    far = [jb.divergence(x + 3, y, "kl") for x, y in rng.normal(size=(100, 2, 1000))]
    assert sum(found.interval[0] > 4.5 for found in far) < 8
    assert np.median([found.interval[0] for found in far]) > 2
    uneven = [
        jb.l1_distance(jb.Sample(x, np.exp(1.5 * x)), y + 1.5)
        for x, y in rng.normal(size=(100, 2, 1000))
    ]
    assert sum(found.interval[0] > 0 for found in uneven) < 8


@pytest.mark.slow
def test_ratios_are_not_shrunk_towards_one(rng):
    """A ridge alone would leave about 0.83 of the slope."""
    slopes = []
    for x, y in rng.normal(size=(30, 2, 500, 10)):
        ends = jb.density_ratio(x + 0.15, y).log([np.full(10, -0.5), np.full(10, 0.5)])
        slopes.append(np.diff(ends) / 1.5)
    assert np.mean(slopes) == approx(1, abs=0.12)


@pytest.mark.slow
def test_groups_are_not_mistaken_for_a_difference(rng):
    x, y, _ = subjects(rng)
    alone = jb.l1_distance(x, y)
    assert alone.interval[0] > 0.3 and "groups=" in alone.note
    for shift, truth in (0, 0), (1.5, 1.093):
        draws = [subjects(rng, shift) for _ in range(30)]
        found = [jb.l1_distance(x, y, groups=groups) for x, y, groups in draws]
        assert sum(d.interval[0] <= truth <= d.interval[1] for d in found) >= 25
        assert np.mean([d.value for d in found]) == approx(truth, abs=0.15)
        assert not found[0].note


@pytest.mark.slow
def test_groups_widen_a_named_models_interval(rng):
    x, y, groups = subjects(rng, 1.0)
    plain, grouped = (
        np.ptp(jb.l1_distance(x, y, model=jb.ExpQuadraticRatio(), groups=given).interval)
        for given in (None, groups)
    )
    assert 3 < grouped / plain < 6  # about the root of a subject's visits


@pytest.mark.slow
def test_real_tables_with_known_distances():
    cases = list(real.cases(real.TABLES[1:3]))
    found = [jb.l1_distance(*case.draw(0, 4000, 4000)) for case in cases]
    truths = np.array([case.l1 for case in cases])
    low, high = np.transpose([distance.interval for distance in found])
    assert np.abs(np.array([*map(float, found)]) - truths).mean() < 0.055
    assert np.count_nonzero((low <= truths) & (truths <= high)) >= 9


@pytest.mark.slow
def test_a_long_sample_is_read_by_one_function(rng):
    target, source = 1.0 * (rng.random(50_000) < 0.5), 1.0 * (rng.random(5000) < 0.05)
    assert jb.importance_weights(source=source, target=target).uncovered == 0
    assert holds(jb.divergence(target, source, "kl"), stats.entropy([1, 1], [1, 19]), 0.1)
    of_x, of_y = np.array([[1e6, 10, 10, 10, 10], [100, 1e6, 1e6, 1e6, 1e6]])
    x, y = (jb.Sample(np.arange(5), counts, size=counts.sum()) for counts in (of_x, of_y))
    assert holds(jb.divergence(x, y, "kl"), stats.entropy(of_x, of_y), 0.3)


@pytest.mark.slow
def test_a_large_table_of_counts_in_several_columns(rng, tmp_path):
    cells, p = np.indices((10, 10, 10)).reshape(3, -1).T, np.full(1000, 1e-3)
    q = special.softmax(rng.normal(0, 0.3, 1000))
    x, y = (jb.Sample(cells, rng.multinomial(10**6, law), size=10**6) for law in (p, q))
    assert holds(jb.l1_distance(x, y), np.abs(p - q).sum(), 0.015)
    jb.save(jb.density_ratio(x, y), tmp_path / "ratio")
    assert np.std(jb.load(tmp_path / "ratio").log(cells) - np.log(p / q)) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("paired", [False, True])
def test_a_subjects_own_column_does_not_hide_the_others(paired, rng):
    labels, found = np.arange(1000) // 20, []
    for ages in rng.normal(size=(10, 2, 50)):
        x = np.c_[ages[0][labels], rng.normal(0.5, 1, 1000)]
        y = np.c_[ages[1 - paired][labels], rng.normal(0, 1, 1000)]
        found.append(jb.l1_distance(x, y, groups=(labels, labels + 50 * (not paired))).value)
    assert np.median(found) == approx(0.395, abs=0.07)


@pytest.mark.slow
def test_tables_with_no_category_in_common_are_fully_apart(rng):
    shares = 1 / np.arange(1, 1001)  # many are seen only once
    x, y = (
        pd.DataFrame({"aircraft": rng.choice(own, 2000, p=shares / shares.sum())})
        for own in np.split(np.char.add("N", rng.permutation(2000).astype(str)), 2)
    )
    found = jb.l1_distance(x, y)
    assert found.value > 1.95
    assert found.interval[1] == approx(2)


@pytest.mark.slow
def test_a_shared_tail_of_rare_categories_is_no_difference(rng):
    def draw(first):
        common, rare = first + rng.integers(200, size=3000), rng.integers(1000, 100_000, 3000)
        return pd.DataFrame({"c": pd.Categorical(np.where(rng.random(3000) < 0.3, common, rare))})

    assert jb.l1_distance(draw(0), draw(200)).value == approx(0.6, abs=0.15)


def test_a_short_sample_is_not_told_apart_by_its_own_knots(rng):
    def draw(n):
        return pd.DataFrame({"v": np.where(rng.random(n) < 0.15, np.nan, rng.normal(size=n))})

    lower_ends = [jb.l1_distance(draw(80), draw(800)).interval[0] for _ in range(8)]
    assert np.count_nonzero(lower_ends) <= 1


@pytest.mark.slow
def test_a_table_is_at_least_as_far_as_each_column(rng):
    for shift in np.linspace(0, 0.45, 16):  # through the least difference that can be found
        x, y = rng.normal(size=(2, 200, 12))
        y[:, 0] += shift
        found = jb.compare(x, y, permutations=99)
        assert found.distance.value >= found.columns[0].l1
        if max(found.test.pvalue, found.test.columns["column 0"]) <= 0.05:
            assert found.distance.value >= jb.l1_distance(x[:, 0], y[:, 0]).value - 1e-6


def test_rounding_is_no_evidence_among_huge_counts(rng):
    chances, size = rng.dirichlet(np.ones(1000)), 10**12

    def table():
        return jb.Sample(np.arange(1000.0), rng.multinomial(size, chances), size=size)

    assert sum(jb.l1_distance(table(), table()).value > 0 for _ in range(8)) <= 1
