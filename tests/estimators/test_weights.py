"""Importance weights."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx
from scipy import stats

import jaxbreg as jb


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("d", [1, slow(20)])
def test_weights_are_close_to_the_true_ones(d, rng):
    errors = []
    for _ in range(8):
        source, target = rng.normal(size=(100, d)), rng.normal(np.eye(d)[0], 1, (1000, d))
        truth = np.exp(source[:, 0]) / np.exp(source[:, 0]).mean()
        fitted = jb.importance_weights(source=source, target=target, cap=None)
        errors.append(np.mean((fitted.weights - truth) ** 2) / truth.var())
    assert np.mean(errors) < 0.3  # equal weights score 1
    assert fitted.effective_size == approx(100 / np.mean(fitted.weights**2))


@pytest.mark.parametrize("cap", [1, 1.5, 4])
def test_a_cap_holds_and_keeps_the_mean(cap, pair):
    free, capped = (
        jb.importance_weights(source=pair[0], target=pair[1], cap=c) for c in (None, cap)
    )
    assert (capped.weights.max(), capped.weights.mean()) == approx((cap, 1))
    assert (np.diff(capped.weights[np.argsort(free.weights)]) >= 0).all()
    assert capped.effective_size > free.effective_size


def test_the_automatic_cap_leaves_large_weights_that_balance_needs():
    source, target = np.arange(1000) < 10, np.arange(1000) < 600
    weights = jb.importance_weights(source=source, target=target).weights
    assert np.average(source, weights=weights) == approx(0.6, abs=0.035)


def test_rows_of_weight_zero_keep_their_place(pair):
    x, y = pair
    source = jb.Sample(np.append(np.nan, x), np.append(0, np.ones(1000)))
    weights = jb.importance_weights(source=source, target=y).weights
    assert weights == approx(np.append(0, jb.importance_weights(source=x, target=y).weights))


def test_weights_include_the_sources_own(pair):
    x, target = pair[0], pair[1] - 1.3
    design = np.exp(0.6 * x)
    fitted = jb.importance_weights(source=jb.Sample(x, 50 * design), target=target)
    assert fitted.weights.mean() == approx(1)
    assert fitted.effective_size == approx(1000 / np.mean(fitted.weights**2))
    gaps = [abs(np.average(x, weights=w) - target.mean()) for w in (design, fitted.weights)]
    assert fitted.balance["column 0"] == approx(np.divide(gaps, target.std()))
    assert gaps[1] < 0.05
    source = jb.Sample(x, design)
    assert jb.importance_weights(source=source, target=source).weights == approx(
        design / design.mean()
    )
    capped = jb.importance_weights(source=source, target=pair[1], cap=3).weights
    assert (capped.max(), capped.mean()) == approx((3, 1))


def far(source, target):
    target[:240, 0] += 10


def just_past_an_edge(source, target):
    source[:, 0], target[:, 0] = stats.norm.cdf([source[:, 0], target[:, 0]])
    target[:, 0] /= 0.88


def in_a_gap_beside_a_shift(source, target):
    source[:, 0] += 0.151 * np.sign(source[:, 0])
    target[:, 1] += 1


def off_a_correlation(source, target):
    source[:, 1] = source[:, 0] + source[:, 1] / 20
    target[240:, 1] = target[240:, 0] + target[240:, 1] / 20
    target[:240, 1] = target[:240, 0] + 1


def in_a_new_category(source, target):
    source[:, 0], target[:, 0] = 2 * np.sign([source[:, 0], target[:, 0]])
    target[:240, 0] = 0
    target[:, 1] += 1


@pytest.mark.parametrize(
    "move",
    [
        far,
        slow(just_past_an_edge),
        in_a_gap_beside_a_shift,
        slow(off_a_correlation),
        slow(in_a_new_category),
    ],
)
def test_an_uncovered_eighth_of_the_target_is_said(move, rng):
    source, target = rng.normal(size=(2, 2000, 3))
    move(source, target)
    fitted = jb.importance_weights(source=source, target=target)
    assert fitted.uncovered == approx(0.13, abs=0.04)
    assert f"{fitted.uncovered:.0%} of the target" in fitted.note


@pytest.mark.parametrize(("shift", "scale"), [slow(0, 1), (0.5, 1), slow(0, 0.3), slow(0, 1.2)])
def test_good_overlap_gets_no_note(shift, scale, rng):
    source, target = rng.normal(size=(2, 1000, 3))
    fitted = jb.importance_weights(source=source, target=shift + scale * target)
    assert not fitted.note


def test_poor_overlap_warns_at_the_callers_line(pair):
    x, y = pair
    for target in y + 9, np.where(np.arange(1000) < 400, y + 50, x):
        with pytest.warns(UserWarning, match="barely overlap") as caught:
            fitted = jb.importance_weights(source=x, target=target)
        assert [warning.filename for warning in caught] == [__file__]
        assert "barely overlap" in str(fitted)
        assert fitted.weights.mean() == approx(1)
    assert fitted.uncovered == approx(0.4, abs=0.01)


def test_a_cap_below_one_is_refused(pair):
    with pytest.raises(ValueError, match="at least 1"):
        jb.importance_weights(source=pair[0], target=pair[1], cap=0.5)


def test_a_wild_source_row_gets_no_great_weight(pair):
    source = np.append(1e6, pair[0][1:])
    fitted = jb.importance_weights(source=source, target=pair[1] + 0.5)
    assert fitted.weights[0] < 20
    assert fitted.effective_size > 50


def test_a_target_inside_the_source_is_matched_without_a_warning(rng):
    source = rng.integers(0, 2, 1000)
    weights = jb.importance_weights(source=source, target=np.ones(50)).weights
    assert np.average(source, weights=weights) > 0.95
    assert not jb.importance_weights(source=rng.random(2000), target=rng.random(200) / 30).note


def test_weights_that_rest_on_one_row_are_said(pair):
    source, target = np.append(20, pair[0][1:]), pair[1] - 1 + 20 * (np.arange(1000) < 500)
    with pytest.warns(UserWarning, match="barely overlap"):
        jb.importance_weights(source=source, target=target)


@pytest.mark.parametrize("shift", [0.05, 0.7])
def test_means_are_matched_closely_even_if_the_model_finds_nothing(shift, rng):
    source, target = rng.normal(size=(2, 1000, 3))
    source[:, 0], target[:, 0] = np.exp(source[:, 0]), np.exp(target[:, 0] + shift / 4)
    target[:, 1] += shift
    fitted = jb.importance_weights(source=source, target=target)
    gaps = (np.average(source, 0, fitted.weights) - target.mean(0)) / target.std(0)
    assert np.abs(gaps).max() < 0.002
    assert fitted.effective_size > 700 * np.exp(-(shift**2))  # the true weights' is 1000 times it


@pytest.mark.parametrize("cap", ["auto", 3])
def test_new_rows_get_the_weights_of_fitted_ones(cap, pair):
    x, y = pair
    fitted = jb.importance_weights(source=x, target=y, cap=cap)
    assert fitted(x) == approx(fitted.weights, rel=1e-9)
    at = np.array([-0.5, 0.2, 0.9])
    assert fitted(at) / fitted([0.5]) == approx(np.exp(at - 0.5), rel=0.25)
    assert fitted([-1e300, 1e300]).max() <= 2 * fitted.weights.max()


@pytest.mark.slow
def test_weights_trace_and_save(pair, tmp_path):
    fitted = jb.importance_weights(source=pair[0], target=pair[1], cap=3)
    at = np.array([-1.1, 0.2, 0.9, 2.5])
    assert jax.jit(jax.vmap(fitted))(at)[:, 0] == approx(fitted(at), rel=1e-9)
    assert jax.jit(fitted)(np.float32(at)).dtype == np.float32
    slopes = jax.jit(jax.grad(lambda at, f: f(at).sum()))(at, fitted)
    assert slopes == approx((fitted(at + 1e-6) - fitted(at - 1e-6)) / 2e-6, rel=1e-3, abs=1e-7)
    inside = jax.jit(lambda at: jb.importance_weights(source=pair[0], target=pair[1], cap=3)(at))
    assert inside(at) == approx(fitted(at), rel=1e-9)
    jb.save(fitted, tmp_path / "weights.npz")
    loaded = jb.load(tmp_path / "weights.npz")
    assert (loaded(at).tolist(), str(loaded)) == (fitted(at).tolist(), str(fitted))


@pytest.mark.slow
def test_a_category_that_the_source_lacks_spoils_no_other(rng):
    source, target = (
        pd.DataFrame({"kind": rng.choice([*"abc"], 1000, p=p), "v": rng.normal(mean, 1, 1000)})
        for p, mean in (([0.5, 0.5, 0], 0), ([0.32, 0.64, 0.04], 0.3))
    )
    fitted = jb.importance_weights(source=source, target=target)
    assert np.average(source.v, weights=fitted.weights) == approx(target.v.mean(), abs=0.002)
    share = np.average(source.kind == "a", weights=fitted.weights)
    assert share == approx(np.mean(target.kind == "a"), abs=0.05)
    assert fitted(source) == approx(fitted.weights, rel=1e-9)
    assert fitted(target).max() < 3 * fitted.weights.max()


@pytest.mark.slow
def test_an_uncovered_part_does_not_pull_the_rest(rng):
    source, target = rng.normal(size=(2, 2000, 3))
    far(source, target)
    fitted = jb.importance_weights(source=source, target=target)
    assert np.average(source, 0, fitted.weights) == approx(target[240:].mean(0), abs=0.02)


@pytest.mark.slow
def test_a_long_source_is_balanced(rng):
    source, target = rng.normal(size=(60_000, 3)), rng.normal(0.3, 0.9, (2000, 3))
    fitted = jb.importance_weights(source=source, target=target)
    assert np.average(source, 0, fitted.weights) == approx(target.mean(0), abs=0.002)


def test_a_wild_target_row_does_not_pull_the_weights(pair):
    x, y = pair[0], pair[1] - 0.5
    weights = jb.importance_weights(source=x, target=np.append(300, y[1:])).weights
    assert np.average(x, weights=weights) == approx(y[1:].mean(), abs=0.002)


def test_a_column_on_another_grid_is_covered_and_balanced(rng):
    bands = np.geomspace(1000, 100_000, 20)
    source, target = (
        np.c_[factor * rng.choice(bands[1:-1], 1000), rng.normal(shift, 1, 1000)]
        for factor, shift in ((1, 0), (1.07, 0.4))
    )
    fitted = jb.importance_weights(source=source, target=target)
    assert fitted.uncovered < 0.08
    assert max(after for _, after in fitted.balance.values()) < 0.01


def test_the_other_columns_of_an_uncovered_target_are_balanced(rng):
    source, target = rng.normal(size=(2, 2000, 3))
    target[:1000] += [20, 0.6, 0]
    with pytest.warns(UserWarning, match="barely overlap"):
        fitted = jb.importance_weights(source=source, target=target)
    means = np.average(source, 0, fitted.weights)
    assert means == approx([target[1000:, 0].mean(), *target[:, 1:].mean(0)], abs=0.02)


@pytest.mark.slow
def test_a_few_values_are_no_grid(rng):
    source, target = (
        np.c_[rng.choice(terms, 1000), rng.normal(size=1000)]
        for terms in ([36, 60], [36, 36, 60, 60, 72])
    )
    assert jb.importance_weights(source=source, target=target).uncovered == approx(0.2, abs=0.05)


@pytest.mark.filterwarnings("ignore:The samples barely overlap")
def test_a_far_source_value_does_not_stand_in_for_what_is_uncovered(rng):
    source, target = np.r_[rng.integers(20, 60, 990), [999] * 10], rng.integers(20, 90, 1000)
    weights = jb.importance_weights(source=source, target=target).weights
    assert weights[-10:].max() < 1e-6
    assert source[:990].mean() < np.average(source, weights=weights) < target.mean() + 1
