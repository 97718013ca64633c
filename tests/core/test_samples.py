"""Weights, dtypes and shapes."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb

SCORE, MODEL = jb.DensityPower(0.1), jb.ExpQuadraticRatio()


def l1(x, y):
    return float(jb.fit(SCORE, MODEL, x, y).l1)


@pytest.mark.parametrize("filler", [np.nan, np.inf, 1e300])
def test_rows_of_weight_zero_affect_nothing(filler, pair):
    x, y = pair
    padded = jb.Sample(np.r_[np.full(2000, filler), x], np.arange(3000) >= 2000)
    fit, plain = jb.fit(SCORE, MODEL, padded, y), jb.fit(SCORE, MODEL, x, y)
    assert (fit.status, fit.steps) == (plain.status, plain.steps)
    assert fit.l1 == approx(plain.l1, abs=1e-12)
    loss = jb.objective(SCORE, MODEL)
    assert loss(plain.theta, padded, y) == approx(loss(plain.theta, x, y))


def test_negative_weights_subtract_rows(pair):
    x, y = pair
    cancelled = jb.Sample(np.r_[x, y, y], np.repeat([1, 1, -1], 1000))
    assert l1(cancelled, y) == approx(l1(x, y))


@pytest.mark.parametrize("weights", [np.zeros(1000), -np.ones(1000), np.full(1000, np.nan)])
def test_weights_need_a_positive_sum(weights, pair):
    assert jb.fit(SCORE, MODEL, jb.Sample(pair[0], weights), pair[1]).status == jb.Status.NON_FINITE


def test_size_defaults_to_the_effective_size():
    assert jb.Sample([1, 2, 3]).size == approx(3)
    assert jb.Sample([1, 2, 3], [1, 1, 2]).size == approx(16 / 6)
    assert jb.Sample([1, 2, 3], size=500).size == 500
    assert jb.Sample([1, 2, 3], [1, 1, 2]).weights.tolist() == [0.25, 0.25, 0.5]


def test_containers_and_dtypes_give_one_answer(pair):
    x, y = (np.round(20 * z + 100).clip(0, 255) for z in pair)
    expected = l1(x, y)
    for same in x.tolist(), x[:, None], x.astype(np.uint8), x.astype(np.float32), jax.device_put(x):
        assert l1(same, y) == expected


def test_data_that_float32_would_blur_is_refused(pair, float32):
    x, y = pair
    for change in lambda z: z + 1.7e9, lambda z: z * 1e40, lambda z: (z + 1.7e9).astype(int):
        with pytest.raises(ValueError, match="float32 cannot resolve"):
            l1(change(x), change(y))
    assert l1(x + 1e4, y + 1e4) == approx(l1(x, y), abs=1e-3)
    assert l1(x * 1e-25, y * 1e-25) == approx(l1(x, y), abs=1e-4)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((9, 2)), np.ones((9, 3)), "x has 2 columns but y has 3"),
        (np.ones((4, 9, 2)), np.ones((4, 9, 2)), "fit_batch takes many"),
        (np.ones((20, 50)), np.ones((20, 50)), "for many replicates use fit_batch"),
        (np.ones((300, 200)), np.ones((300, 200)), "for many replicates use fit_batch"),
        (np.ones(9), [], "y is empty"),
        ([1.0], np.ones(9), "needs 2 rows"),
        (1.0, np.ones(9), r"shape \(n,\) or \(n, d\)"),
        (jb.Sample(np.ones(9), np.ones(8)), np.ones(9), "one weight a row"),
        (np.ones(9), None, "both x and y"),
    ],
)
def test_wrong_shapes_say_what_is_needed(x, y, message):
    with pytest.raises(ValueError, match=message):
        l1(x, y)


def test_other_mistakes_say_what_is_needed(pair):
    with pytest.raises(ValueError, match="no y"):
        jb.fit(SCORE, jb.Gaussian(), *pair)
    with pytest.raises(ValueError, match="init needs the shapes.*t2"):
        jb.fit(SCORE, MODEL, *pair, init={"t0": 0.0})
    with pytest.raises(ValueError, match="theta needs the shapes"):
        jb.objective(SCORE, MODEL)({"t0": 0, "t1": np.zeros(2), "t2": 0}, *pair)
    with pytest.raises(TypeError, match="real numbers"):
        l1(["a", "b"], pair[1])
    with pytest.raises(TypeError, match="Expected a score"):
        jb.fit(MODEL, SCORE, *pair)
    with pytest.raises(TypeError, match="solver must be"):
        jb.fit(SCORE, MODEL, *pair, solver="newton")


def test_float32_keeps_a_gap_between_constants_and_weights_of_any_size(pair, float32):
    with pytest.raises(ValueError, match="float32 cannot resolve"):
        l1(np.full(1000, 1.7e9), np.full(1000, 1.7e9 + 1))
    for weight in 1e-50, 1e50:
        assert l1(jb.Sample(pair[0], np.full(1000, weight)), pair[1]) == approx(l1(*pair), 1e-4)


@pytest.mark.slow
def test_every_call_matches_frames_by_their_columns_names(rng):
    method, (x, y) = (jb.Logistic(), jb.ExpQuadraticRatio()), rng.normal(size=(2, 300, 2))
    y += [1, 0]
    p, q = pd.DataFrame(x, columns=["a", "b"]), pd.DataFrame(y[:, ::-1], columns=["b", "a"])
    plain, fit = jb.fit(*method, x, y), jb.fit(*method, p, jb.Sample(q))
    for found in (
        fit,
        jb.fit_batch(*method, [p, p[["b", "a"]]], [q, q])[1],
        jb.bootstrap(*method, p, q, replicates=2).fit,
        jb.sweep(*method, p, q, penalty=[0.0], folds=2).fits[0],
    ):
        assert found.predict(q) == approx(plain.predict(y), rel=1e-5)
    moved = jb.influence(*method, fit, p[["b", "a"]], q, z_q=q.iloc[0])
    assert moved.l1 == approx(jb.influence(*method, plain, x, y, z_q=y[0]).l1)
    unlike = pd.DataFrame(y, columns=["c", "d"])
    assert jb.fit(*method, p, unlike).l1 == approx(plain.l1)
    assert jb.uncertainty(*method, fit, p, unlike).status == jb.Status.CONVERGED
    with pytest.raises(ValueError, match="y needs each of the columns"):
        jb.fit(*method, p, q.rename(columns={"b": "c"}))
