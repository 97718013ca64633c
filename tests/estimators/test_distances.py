"""Model-free distances against known values."""

import jax
import numpy as np
import pytest
from helpers import approx
from scipy import integrate, stats

import jaxbreg as jb
from jaxbreg.estimators.readout import Phi
from scripts.problems import synthetic


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "limit"), [(synthetic.basic, 0.035), (synthetic.hard, 0.05)])
def test_the_suites(suite, limit):
    """Two seeds a case. The benchmark runs twenty."""
    errors, covered = [], []
    for case in suite():
        for seed in 0, 1:
            found = jb.l1_distance(*case.draw(case.rng(seed), 1000, 1000))
            errors.append(abs(found.value - case.l1))
            covered.append(found.interval[0] <= case.l1 <= found.interval[1])
    assert np.mean(errors) < limit
    assert np.mean(covered) >= 0.85


def jensen_shannon(p, q):
    return (p * np.log(2 * p / (p + q)) + q * np.log(2 * q / (p + q))) / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "integrand", "finish", "noise", "draws"),
    [
        ("kl", lambda p, q: p * np.log(p / q), float, 0.12, 60),
        ("js", jensen_shannon, float, 0.12, 60),
        ("pearson", lambda p, q: (p - q) ** 2 / q, float, 0.14, 60),
        ("hellinger", lambda p, q: np.sqrt(p * q), lambda v: np.sqrt(1 - v), 0.065, 60),
        ("l2", lambda p, q: (p - q) ** 2, np.sqrt, 0.07, 12),
        ("L3", lambda p, q: abs(p - q) ** 3, np.cbrt, 0.09, 12),
        (lambda r: (r - 1) ** 2 / (r + 1), lambda p, q: (p - q) ** 2 / (p + q), float, 0.12, 60),
    ],
)
def test_divergences(kind, integrand, finish, noise, draws, rng):
    """`noise` is one estimate's standard deviation over the truth. A bias of 3% is allowed."""
    p, q = stats.norm(0.5, 0.8).pdf, stats.norm.pdf
    truth = finish(integrate.quad(lambda z: integrand(p(z), q(z)), -9, 9)[0])
    pairs = ((rng.normal(0.5, 0.8, 1200), rng.normal(0, 1, 1300)) for _ in range(draws))
    found = [jb.divergence(*both, kind) for both in pairs]
    value, low, high = np.transpose([[one.value, *one.interval] for one in found]) / truth
    assert value.mean() == approx(1, abs=0.03 + 4 * noise / draws**0.5)
    assert np.sum((low > 1) | (high < 1)) <= stats.binom.isf(2e-4, draws, 0.05)
    assert np.median(high - low) < 1.4 * 2 * 1.96 * noise


def test_l2_is_in_the_datas_units(rng):
    x, y = rng.normal(size=(2, 1000, 2)) + [[[1, 0]], [[0, 0]]]
    truth = np.sqrt((1 - np.exp(-1 / 4)) / (2 * np.pi))
    assert jb.divergence(x * [100, 4], y * [100, 4], "l2").value == approx(truth / 20, rel=0.1)


def test_what_the_data_cannot_bound_is_said(rng):
    x, y = rng.uniform(0, 1, 1000), rng.uniform(0, 0.9, 1000)
    for kind in "kl", "pearson":
        found = jb.divergence(x, y, kind)
        assert found.interval[1] == np.inf
        assert "beyond all of y" in str(found)
    assert jb.divergence(y, x, "kl").bounded
    assert jb.divergence(y, x, "kl").value == approx(-np.log(0.9), abs=0.03)
    assert not jb.divergence(y, x, lambda r: -np.log(r)).bounded
    assert jb.divergence(x, y + 5, "js").value == approx(np.log(2), abs=0.01)
    assert jb.divergence(x, y + 5, "hellinger").interval[1] <= 1
    assert "point masses" in jb.divergence(np.where(x < 0.3, 0.5, x), x, "l2").note


@pytest.mark.parametrize("shares", [(0.05, 0.05), (0.1, 0), (0, 0)])
@pytest.mark.parametrize("contamination", [0.1, "auto"])
def test_contamination_gives_the_clean_distance(shares, contamination, rng):
    x, y = rng.normal(size=(2, 1000, 3)) + [[[1, 0, 0]], [[0, 0, 0]]]
    clean = jb.l1_distance(x, y).value
    for sample, share in zip((x, y), shares, strict=True):
        sample[: int(1000 * share)] = rng.normal(30, 5, (int(1000 * share), 3))
    found = jb.l1_distance(x, y, contamination=contamination)
    assert found.contamination == approx(shares, abs=0.003)
    assert found.value == approx(clean, abs=0.04)
    as_sampled = clean * (1 - max(shares)) + 2 * np.ptp(shares)
    assert jb.l1_distance(x, y).value == approx(as_sampled, abs=0.08)


def test_no_more_is_set_aside_than_is_allowed_or_far(pair, rng):
    spoilt = np.where(np.arange(1000) < 100, 99.0, pair[0])
    assert jb.l1_distance(spoilt, pair[1], contamination=0.04).contamination == approx((0.04, 0))
    rare, skewed = rng.random(1000) < 0.02, rng.lognormal(size=1000)
    shares = jb.l1_distance(rare, skewed, contamination="auto").contamination
    assert shares[0] == 0
    assert shares[1] < 0.03


@pytest.mark.parametrize("method", ["ulsif", "rulsif", "kliep", "logistic", "lsdd"])
def test_classic_methods(method, pair):
    found = jb.l1_distance(*pair, method=method)
    assert found.value == approx(0.766, abs=0.07)
    assert "100 kernels" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize(("d", "least"), [(3, 0.71), (20, 0.28)])
def test_a_kernel_difference_gives_l1_in_few_columns_and_a_lower_bound_in_many(d, least, rng):
    """The truth is 0.766. A mean of 8 has a standard error of 0.014, or 0.03 in 20 columns."""
    pairs = rng.normal(size=(8, 2, 1000, d))
    found = [jb.l1_distance(x + np.eye(d)[0], y, method="lsdd") for x, y in pairs]
    assert least < np.mean([one.value for one in found]) < 0.766 + 4 * 0.014
    assert sum(not 0 < one.interval[0] < 0.766 for one in found) <= 2


def test_a_named_model_is_the_cores_fit(pair):
    score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    fit = jb.fit(score, model, *pair)
    found = jb.l1_distance(*pair, score=score, model=model)
    assert found.value == approx(fit.l1)
    assert found.interval == approx(jb.uncertainty(score, model, fit, *pair).l1_interval)
    assert jb.density_ratio(*pair, score=score, model=model)([0, 1]) == approx(fit.predict([0, 1]))


def test_weights_and_counts(pair):
    x, y = pair
    tilted = jb.Sample(x, np.exp(x))  # N(1, 1), as y is
    assert jb.l1_distance(tilted, y).value < 0.1
    padded = jb.Sample(np.append(x, np.nan), np.append(np.ones(1000), 0))
    assert jb.l1_distance(padded, y).value == approx(jb.l1_distance(x, y).value)
    tables = [jb.Sample([0, 1, 2], counts, size=1000) for counts in ([5, 3, 2], [3, 3, 4])]
    found = jb.l1_distance(*tables)
    assert found.value == approx(0.4, abs=0.03)
    assert np.ptp(found.interval) == approx(0.16, abs=0.04)


def test_other_row_counts_do_not_compile(pair):
    x, y = pair
    jb.l1_distance(x, y)
    with jax.no_tracing():
        for n in 990, 940, 730:
            jb.l1_distance(x[:n], np.append(y, y[:50] + 0.01))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "l0.5"}, "kind must be"),
        ({"kind": np.sqrt}, "convex"),
        ({"kind": np.square}, "0 at 1"),
        ({"method": "knn"}, "method must be"),
        ({"method": "lsdd"}, "needs a ratio"),
        ({"kind": "l2", "method": "kliep"}, "needs a difference"),
        ({"method": "ulsif", "score": jb.Logistic()}, "fixes the score"),
        ({"score": jb.PseudoSpherical(1)}, "free scale"),
        ({"model": jb.Gaussian()}, "a ratio or a difference"),
        ({"penalty": 1.0}, "a model that you name"),
        ({"contamination": 5}, "share from 0 to 0.5"),
        ({"seed": None}, "seed must be"),
    ],
)
def test_bad_options_are_named(options, message, pair):
    with pytest.raises(ValueError, match=message):
        jb.divergence(*pair, **options)


def test_a_far_cluster_beside_a_shift_leaves_kl_open(pair):
    x, y = pair
    assert not jb.divergence(y + 50 * (np.arange(1000) < 15), x, "kl").bounded


def test_copies_and_heavy_rows_are_not_evidence(rng):
    found = []
    for _ in range(5):
        x, y = rng.normal(size=(2, 1000, 2))
        found.append(jb.l1_distance(np.repeat(x[:200], 5, 0), np.repeat(y[:200], 5, 0)).value)
        found.append(jb.l1_distance(rng.choice(x, 1000), rng.choice(y, 1000)).value)
        found.append(jb.l1_distance(jb.Sample(x, np.exp(1.5 * x[:, 0])), y + [1.5, 0]).value)
    assert np.mean(found) < 0.04


def test_a_wild_cell_is_set_aside_among_ties_and_many_columns(rng):
    x, y = rng.normal(size=(2, 1000, 20))
    x[:100, 3] += 10
    y[:, 0] = np.where(np.arange(1000) < 60, 9999, rng.random(1000) < 0.04)
    assert jb.l1_distance(x, y, contamination="auto").contamination == approx(
        (0.1, 0.06), abs=0.005
    )


@pytest.mark.parametrize(("xp", "error"), [(jax.numpy, 1e-14), (np, 1e-8)])
def test_the_slope_of_phi_is_exact_where_it_traces(xp, error):
    ratios = np.geomspace(1e-4, 1e4, 3000)
    slopes = Phi(lambda r: r * xp.log(r)).slopes(ratios)
    np.testing.assert_allclose(slopes, np.log(ratios) + 1, atol=error, rtol=0)


def test_a_large_cluster_is_set_aside_but_not_rows_off_an_exact_relation(rng):
    x, y = rng.normal(size=(2, 1000, 3))
    x[:, 1:] = x[:, :1] + 0.1 * x[:, 1:]
    x[:350] += [0, 1, -1]  # this only breaks a correlation
    y[400:, 1] = y[400:, 0]
    assert jb.l1_distance(x, y, contamination="auto").contamination == approx((0.35, 0), abs=0.005)
