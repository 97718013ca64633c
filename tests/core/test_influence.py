"""Influence functions, against 90-digit references, closed forms and refits."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow
from jax.scipy.stats import norm
from scipy import integrate, stats

import jaxbreg as jb

CASES = json.loads((Path(__file__).parents[1] / "stored/influence.json").read_text())["cases"]
POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()
MODELS = {
    "gaussian_difference": DIFFERENCE,
    "exp_quadratic": RATIO,
    "normalised_tilt": jb.RatioModel(lambda t, x: t["t"] * x - t["t"] ** 2 / 2, {"t": 0.0}),
    "gaussian_ratio": jb.RatioModel(
        lambda t, x: norm.logpdf(x, t["mu"], t["sigma"]) - norm.logpdf(x), {"mu": 0.0, "sigma": 1.0}
    ),
}
P, Q = jb.populations.normal(0, 1), jb.populations.normal(1, 1)
TRUTH = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
RATIO_TRUTH = {"t0": 0.5, "t1": -1.0, "t2": 0.0}


# Each model, score and odd α is a program of its own, so the quick suite takes three.
QUICK_CASES = "gaussian_difference-density_power-alpha1", "exp_quadratic", "normalised_tilt-pseudo"


@pytest.mark.parametrize(
    "case",
    [case if case["id"].startswith(QUICK_CASES) else slow(case) for case in CASES],
    ids=lambda case: case["id"],
)
def test_reference_case(case):
    kind = jb.DensityPower if case["score"] == "density_power" else jb.PseudoSpherical
    theta = dict(zip(case["parameter_names"], case["theta"], strict=True))
    p, q = (jb.populations.normal(**case[law]) for law in "pq")
    model, outliers = MODELS[case["model"]], (case["z_p"], case["z_q"])
    found = jb.influence(kind(case["alpha"]), model, theta, p, q, *outliers)
    error = np.array([found.theta[name] for name in theta]) - case["influence"]
    assert np.linalg.norm(error) < 1e-7 * np.linalg.norm(case["influence"])
    assert found.status == jb.Status.CONVERGED
    if case["model"] == "gaussian_difference":
        assert found.condition == approx(np.linalg.cond(case["J"]))


@pytest.mark.slow
def test_it_is_jittable_vmappable_and_additive():
    def at(z_p, z_q):
        return jb.influence(jb.DensityPower(0.1), RATIO, RATIO_TRUTH, P, Q, z_p, z_q)

    z = np.array([-1.0, 2.0])
    both = jax.jit(jax.vmap(at))(z, -z)
    assert both.theta["t1"][1] == approx(at(2.0, None).theta["t1"] + at(None, -2.0).theta["t1"])


@pytest.mark.slow
def test_log_score_in_two_dimensions():
    mean, cov, z = np.array([1.0, -2.0]), np.array([[2.0, 0.6], [0.6, 1.0]]), np.array([0.5, 3.0])
    p = jb.populations.multivariate_normal(mean, cov)
    found = jb.influence(jb.KullbackLeibler(), jb.Gaussian(), {"mu": mean, "cov": cov}, p, z_p=z)
    assert np.asarray(found.theta["mu"]) == approx(z - mean)
    assert np.asarray(found.theta["cov"]) == approx(np.outer(z - mean, z - mean) - cov)


@pytest.mark.parametrize(
    ("score", "model"), [slow(POWER, DIFFERENCE), (jb.DensityPower(0.1), RATIO)]
)
def test_each_rows_influence_predicts_reweighting_it(score, model, pair):
    x, y = pair
    rows = jb.row_influence(score, model, jb.fit(score, model, x, y), x, y)
    row, step = np.abs(rows.y.l1).argmax(), 1e-6
    ahead, behind = (
        jb.fit(score, model, x, jb.Sample(y, (1 - s) / 1000 + s * (np.arange(1000) == row)))
        for s in (step, -step)
    )
    assert rows.y.l1[row] == approx((ahead.l1 - behind.l1) / (2 * step), rel=1e-5)
    for key, change in rows.y.theta.items():
        assert change[row] == approx((ahead.theta[key] - behind.theta[key]) / (2 * step), rel=1e-5)
    assert rows.x.l1.mean() == approx(0, abs=1e-10)


def test_long_samples_of_unequal_lengths_keep_each_row_in_place(rng):
    """The ratio of two groups' shares has the logarithm of a ratio of means for its estimate."""
    x, y = rng.random(20_000) < 0.6, rng.random(9000) < 0.3
    method = jb.Logistic(), jb.RatioModel(lambda t, z: z * t[0] + (1 - z) * t[1], np.zeros(2))
    samples = 1.0 * x, 1.0 * y
    rows = jb.row_influence(*method, jb.fit(*method, *samples), *samples)
    np.testing.assert_allclose(rows.x.theta[:, 0], x / x.mean() - 1, atol=1e-5)
    np.testing.assert_allclose(rows.y.theta[:, 0], 1 - y / y.mean(), atol=1e-5)


def test_a_planted_row_stands_out_and_padding_does_not(pair):
    score, x, y = jb.DensityPower(0.1), pair[0], pair[1].copy()
    y[7], y[8] = -4.5, np.nan
    y = jb.Sample(y, np.arange(1000) != 8)
    rows = jb.row_influence(score, RATIO, jb.fit(score, RATIO, x, y), x, y)
    assert np.abs(rows.y.theta["t2"]).argmax() == 7
    assert rows.y.l1[8] == 0


def test_a_poor_hessian_shows():
    def at(gap):
        q = jb.populations.normal(gap, 1.0)
        return jb.influence(POWER, DIFFERENCE, TRUTH | {"mu2": gap}, P, q, 0.5, 0.5)

    assert at(0.11).status == jb.Status.RIDGE
    assert at(0.1).condition == approx(2.3e8, rel=0.03)
    assert at(0.0).status == jb.Status.RIDGE
    assert at(0.0).condition == np.inf
    assert np.isnan([at(0.0).l1, *at(0.0).theta.values()]).all()


@pytest.mark.slow
def test_no_influence_away_from_a_minimum():
    off = jb.influence(POWER, DIFFERENCE, TRUTH | {"mu1": 0.05}, P, Q, 1.0, 1.0)
    assert off.status == jb.Status.NOT_A_MINIMUM
    assert np.isnan([off.l1, *off.theta.values()]).all()
    with pytest.raises(ValueError, match="does not minimise"):
        jb.sensitivity(POWER, DIFFERENCE, TRUTH | {"mu1": 0.05}, P, Q)


def test_float32_far_from_the_origin(pair):
    score, narrow = jb.DensityPower(0.1), (np.array(pair) + 10_000).astype(np.float32)

    def on_l1(x, y):
        return jb.influence(score, RATIO, jb.fit(score, RATIO, x, y), x, y, 10_001.0).l1

    exact = on_l1(*narrow.astype(float))
    with jax.enable_x64(False):
        assert float(on_l1(*narrow)) == approx(exact, rel=1e-3)


@pytest.mark.slow
def test_sensitivity_of_the_density_power_difference():
    found = jb.sensitivity(POWER, DIFFERENCE, TRUTH, P, Q)
    assert (found.gross_error, found.limit) == approx([26, 0.715], rel=0.02)
    assert found.bounded
    assert not found.redescends
    worst = jb.influence(POWER, DIFFERENCE, TRUTH, P, Q, *found.worst)
    assert np.linalg.norm([*worst.theta.values()]) == approx(found.gross_error)
    assert abs(worst.l1) <= found.l1 < np.inf


def test_sensitivity_tells_growth_from_fading():
    def of(score):
        return jb.sensitivity(score, jb.Gaussian(), {"mu": 0, "sigma": 1}, P, of=lambda t: t["mu"])

    assert not of(jb.KullbackLeibler()).bounded
    # The mean's influence is (1 + α)^(3/2) z exp(−α z² / 2), which peaks at z = 1 / √α.
    assert of(jb.DensityPower(0.5)).gross_error == approx(1.5**1.5 * (2 / np.e) ** 0.5, rel=1e-4)
    assert of(jb.DensityPower(0.5)).redescends


@pytest.mark.slow
def test_bias_bounds_are_the_papers_integrals():
    change = jb.influence(POWER, DIFFERENCE, TRUTH, P, Q, -0.7, 2.3).theta

    def moved(x):
        p = stats.norm.pdf(x) * (x * change["mu1"] + (x * x - 1) * change["sigma1"])
        q = stats.norm.pdf(x - 1) * ((x - 1) * change["mu2"] + (x * x - 2 * x) * change["sigma2"])
        return np.abs(p - q)

    grid = np.linspace(-10, 10, 20_001)
    bound = jb.bias_bound(POWER, DIFFERENCE, TRUTH, P, Q, -0.7, 2.3, contamination=0.01)
    assert bound == approx(0.01 * integrate.trapezoid(moved(grid), grid), rel=1e-4)

    arguments = jb.DensityPower(0.1), RATIO, RATIO_TRUTH, P, Q, -0.7, 2.3
    polynomial = np.polyval([*jb.influence(*arguments).theta.values()][::-1], grid)
    expected = integrate.trapezoid(np.abs(polynomial) * stats.norm.pdf(grid), grid)  # r q is p
    assert jb.bias_bound(*arguments, contamination=0.01) == approx(0.01 * expected, rel=1e-4)


@pytest.mark.slow
def test_three_way_check_catches_a_wrong_formula_and_a_wrong_derivative():
    def log_density(mu, x):
        return norm.logpdf(x - mu)

    def check(fn, formula):
        model = jb.DensityModel(fn, 0.0)
        return jb.check_influence(jb.KullbackLeibler(), model, 0.0, P, z_p=[2.0], formula=formula)

    assert check(log_density, lambda z, _: z).passed
    planted = check(log_density, lambda z, _: -z)
    assert not planted.passed
    assert (planted.formula_error, planted.refit_error) == approx([2, 0], abs=1e-6)
    assert not planted._replace(formula=planted.autodiff, refit=-planted.refit).passed


@pytest.mark.parametrize(
    ("population", "peer"),
    [
        (jb.populations.normal(1, 2), stats.norm(1, 2)),
        (jb.populations.student_t(1, 1, 2), stats.t(1, 1, 2)),
        (jb.populations.student_t(5), stats.t(5)),
        (jb.populations.laplace(1, 2), stats.laplace(1, 2)),
        (jb.populations.uniform(-1, 3), stats.uniform(-1, 4)),
        (jb.populations.lognormal(0, 0.5), stats.lognorm(0.5)),
    ],
)
def test_populations_have_their_laws_expectations(population, peer):
    def bump(x):
        return 1 / (1 + x * x)

    assert population.weights @ bump(population.points) == approx(peer.expect(bump), rel=1e-7)


def test_plots_show_the_influence():
    arguments = jb.DensityPower(0.1), RATIO, RATIO_TRUTH, P, Q
    lines = jb.plot_influence(*arguments, outlier_in="q", z=[-1, 0, 2]).lines
    expected = jb.influence(*arguments, None, 2.0)
    assert [line.get_ydata()[2] for line in lines] == approx(
        [*expected.theta.values(), expected.l1]
    )
    (mesh,) = jb.plot_influence_surface(*arguments, of="l1", z=[-1, 0, 2]).collections
    assert mesh.get_array()[2, 0] == approx(jb.influence(*arguments, -1.0, 2.0).l1)


def test_mistakes_say_what_is_needed(pair):
    with pytest.raises(ValueError, match="use jax.vmap"):
        jb.influence(POWER, DIFFERENCE, TRUTH, P, Q, np.zeros(3))
    with pytest.raises(ValueError, match="z_p, z_q or both"):
        jb.influence(POWER, DIFFERENCE, TRUTH, P, Q)
    with pytest.raises(ValueError, match="The fit is of GaussianDifference"):
        jb.influence(POWER, RATIO, jb.fit(POWER, DIFFERENCE, *pair), *pair, 0.0)


@pytest.mark.slow
def test_the_three_way_check_holds_in_any_units():
    truth, far = TRUTH | {"mu1": 1000.0, "mu2": 1000.5}, jb.populations.normal
    arguments = jb.PseudoSpherical(1), DIFFERENCE, truth, far(1000), far(1000.5)

    def formula(z_p, z_q):
        return jb.influence(*arguments, z_p, z_q).theta

    assert jb.check_influence(*arguments, [999.3], [1002.3], formula=formula).passed

    tiny = jb.KullbackLeibler(), jb.Gaussian(), {"mu": 0.0, "sigma": 1e-9}, far(0, 1e-9)
    right, wrong = (
        jb.check_influence(
            *tiny, z_p=[3e-9], formula=lambda z, _, s=sign: np.array([s * z, s * 4e-9])
        )
        for sign in (1, -1)
    )
    assert right.passed
    assert not wrong.passed


def test_a_density_with_a_boundary():
    model = jb.DensityModel(lambda t, x: jnp.where(x > 0, jnp.log(t) - t * x, -jnp.inf), 1.0)
    laplace = jb.populations.laplace()
    exponential = jb.Sample(abs(laplace.points), laplace.weights)
    found = jb.influence(jb.DensityPower(0.5), model, 1.0, exponential, z_p=2.0)
    # (u − b) / K, with u = −1 / e, b = 2 / 9 and K = 10 / 27.
    assert found.theta == approx(-(np.exp(-1) + 2 / 9) * 2.7, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 100, 1e4])
def test_a_users_model_in_any_units(scale, pair, float32):
    x, init = np.float32(scale * pair[0]), np.array([0, np.log(scale)])
    method = jb.KullbackLeibler(), jb.DensityModel(log_normal, init)
    fit = jb.fit(*method, x)
    errors = jb.uncertainty(*method, fit, x)
    assert fit.status == errors.status == jb.Status.CONVERGED
    assert fit.theta[0] == approx(x.mean(), rel=1e-3)
    assert errors.theta_stderr[0] == approx(x.std() / 1000**0.5, rel=1e-3)


def log_normal(theta, x):
    return jax.scipy.stats.norm.logpdf(x, theta[0], jnp.exp(theta[1]))


def test_slips_in_populations_and_outliers_are_caught():
    assert jb.influence(POWER, DIFFERENCE, TRUTH, P, Q, np.nan, 0.0).status == jb.Status.NON_FINITE
    spoilt = jb.populations.mixture([P, [5.0]], [0.9, 0.1])
    assert spoilt.weights @ spoilt.points == approx(0.5)
    with pytest.raises(ValueError, match="2 parts but 1 weights"):
        jb.populations.mixture([P, Q], [1])
    with pytest.raises(ValueError, match="symmetric"):
        jb.populations.multivariate_normal([0, 0], [[1, 0.9], [0, 1]])
    with pytest.raises(ValueError, match="is a share"):
        jb.bias_bound(POWER, DIFFERENCE, TRUTH, P, Q, 1.0, contamination=5)
