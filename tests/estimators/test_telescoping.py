"""Chains of ratios, against known divergences."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx
from scipy import stats

import jaxbreg as jb

pytestmark = pytest.mark.slow
CHAIN = {"method": "telescoping"}


def normal_kl(scale):
    return scale**2 / 2 - 0.5 - np.log(scale)


def correlated(rng, nats, pairs=3, n=5000):
    rho = np.sqrt(1 - np.exp(-2 * nats / pairs))
    a, noise = rng.normal(size=(2, n, pairs))
    return np.c_[a, rho * a + np.sqrt(1 - rho**2) * noise], rng.normal(size=(n, 2 * pairs))


def spoilt(rng, sample, centre=0.0, scale=1e6, share=0.02):
    """A share of the rows is replaced by outliers."""
    count = round(share * len(sample))
    return np.r_[rng.normal(centre, scale, sample[:count].shape), sample[count:]]


ROTATION = stats.ortho_group.rvs(6, random_state=0)
CASES = {
    "spike": lambda r: (r.normal(0, 1e-6, 10_000), r.normal(size=10_000), normal_kl(1e-6)),
    "few rows of x": lambda r: (r.normal(1, 1e-6, 200), r.normal(size=5000), normal_kl(1e-6) + 0.5),
    "laplace": lambda r: (r.laplace(0, 1e-4, 5000), r.laplace(size=5000), np.log(1e4) - 1),
    "uniform": lambda r: (r.uniform(0.3, 0.3001, 5000), r.random(5000), np.log(1e4)),
    "rotated": lambda r: (*(s @ ROTATION * 1e-6 + 1 for s in correlated(r, 10)), 10),
    "cubed": lambda r: (*(s**3 for s in correlated(r, 6)), 6),
    "rounded": lambda r: (*r.normal(0, [[0.05], [1]], (2, 5000)).round(2), normal_kl(0.05)),
    "collinear": lambda r: (
        *r.normal(0, [[[1e-3]], [[1]]], (2, 5000, 1)) * [1, 2],
        normal_kl(1e-3),
    ),
    "outliers": lambda r: (
        *(spoilt(r, s) for s in r.normal(0, [[1e-4], [1]], (2, 5000))),
        0.98 * normal_kl(1e-4),
    ),
    "weighted": lambda r: (
        r.normal(0, 1e-4, 5000),
        jb.Sample(y := r.normal(0.5, 1, 5000), np.exp(-y / 2)),
        normal_kl(1e-4),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_large_kl_is_within_a_tenth(case, rng):
    x, y, truth = CASES[case](rng)
    kl = jb.divergence(x, y, "kl", **CHAIN)
    assert kl.value == approx(truth, rel=0.1)
    assert kl.bounded
    assert truth / 2 < kl.interval[0] < truth < kl.interval[1] + 0.01 * truth


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda x, y: (x + 6, y), "beyond all of y"),
        (lambda x, y: (0 * x, y), "a value that y lacks"),
        (lambda x, y: (np.c_[x, x], np.c_[y, y[::-1]]), "fewer dimensions"),
        (lambda x, y: (np.c_[x, x * x + y[::-1] / 100] / 20, np.c_[y, y[::-1]]), "cannot follow"),
    ],
)
def test_it_says_where_the_links_cannot_bridge(make, reason, rng):
    kl = jb.divergence(*make(*rng.normal(size=(2, 4000))), "kl", **CHAIN)
    assert not kl.bounded
    assert reason in kl.note


@pytest.mark.parametrize("shift", [1.4, 3])
@pytest.mark.parametrize(
    ("of_x", "of_y"),
    [((1e9, 1), None), ((0, 1e6), None), ((12, 1), None), (None, (1e3, 1)), ((1e3, 1), (1e3, 1))],
)
def test_extreme_rows_count_for_their_own_mass(shift, of_x, of_y, rng):
    x, y = rng.normal(size=(2, 2000, 3)) + [[[shift, 0, 0]], [[0, 0, 0]]]
    x, y = (spoilt(rng, s, *law) if law else s for s, law in ((x, of_x), (y, of_y)))
    truth = 0.98 * (4 * stats.norm.cdf(shift / 2) - 2) + 0.04 * (of_x != of_y)
    assert jb.l1_distance(x, y, **CHAIN).value == approx(truth, abs=0.1)  # 3.5 standard errors


@pytest.mark.parametrize("outliers", [[500], [-12], [10], [-500, 500]])
def test_outliers_change_the_ratio_only_where_they_lie(outliers, rng, tmp_path):
    x, y = rng.normal(size=(2, 2000)) + [[0], [20]]
    x[: len(outliers)] = outliers
    ratio, at = jb.density_ratio(x, y, **CHAIN), np.array([5, 8, 12, 15, 28])
    # The variances' errors give the log-ratio a standard error of about 3 in the gap.
    assert ratio.log(at) == approx(np.clip(200 - 20 * at, -50, 50), abs=12)
    far = np.array([row for row in outliers if not 0 < row < 20])
    assert (np.abs(ratio.log(np.r_[at, far])[len(at) :]) < np.log(len(x))).all()
    jb.save(ratio, tmp_path / "ratio.npz")
    assert jb.load(tmp_path / "ratio.npz").log(np.r_[at, far]) == approx(ratio.log(np.r_[at, far]))


def test_a_chain_does_not_extrapolate_past_the_outliers_that_cover_x(rng):
    x, y = spoilt(rng, rng.normal(0, 5, 4000), 0, 100), spoilt(rng, rng.normal(size=4000), 0, 100)
    grid, wide = np.linspace(-40, 40, 8001), stats.norm(0, 100).pdf
    p, q = (0.98 * stats.norm.pdf(grid, 0, scale) + 0.02 * wide(grid) for scale in (5, 1))
    assert jb.divergence(x, y, "kl", **CHAIN).value == approx(p @ np.log(p / q) / 100, rel=0.3)


def test_samples_that_overlap_need_no_chain(rng):
    x, y = rng.normal(size=1000), rng.normal(size=100)
    assert jb.divergence(x, y, **CHAIN).value < 0.1
    assert "telescoping" not in jb.l1_distance(x[:10] / 1000, y[:10], **CHAIN).method


def test_the_ratio_traces_and_gives_l1_and_weights(rng):
    x, y = rng.normal(0, 0.05, 4000), rng.normal(size=4000)
    ratio, at = jb.density_ratio(x, y, **CHAIN), np.array([-0.05, 0, 0.1])
    assert ratio.log(at) == approx(np.log(20) - 399 * at**2 / 2, abs=0.3)
    slope = jax.jit(jax.grad(lambda at, ratio: ratio.log(at).sum()))
    assert slope(at, ratio) == approx(-399 * at, abs=5)
    assert np.isfinite(slope(np.float32([1e30, 5, -3e38]), ratio)).all()
    edge = np.sqrt(2 * np.log(20) / 399)
    truth = 4 * (stats.norm.cdf(20 * edge) - stats.norm.cdf(edge))
    assert jb.l1_distance(x, y, **CHAIN).value == approx(truth, abs=0.04)
    weights = jb.importance_weights(source=y, target=x, cap=None, **CHAIN).weights
    assert np.average(y**2, weights=weights) == approx(0.05**2, rel=0.25)


def test_a_frame_with_categories_is_saved(rng, tmp_path):
    p, q = np.array([0.6, 0.1, 0.3]), np.array([0.3, 0.5, 0.2])
    x, y = (
        pd.DataFrame({"v": rng.normal(0, scale, 4000), "kind": rng.choice([*"abc"], 4000, p=law)})
        for scale, law in ((1e-3, p), (1, q))
    )
    x.loc[:39, "v"], y.loc[:9, "v"] = rng.normal(0, 1e6, 40), rng.normal(0, 1e6, 10)
    jb.save(ratio := jb.density_ratio(x, y, **CHAIN), tmp_path / "chain")
    assert ratio.log(x[:40]) == approx(np.log(4), abs=0.1)
    assert (jb.load(tmp_path / "chain").log(x) == ratio.log(x)).all()
    assert ratio.log(x).mean() == approx(normal_kl(1e-3) + p @ np.log(p / q), rel=0.05)
