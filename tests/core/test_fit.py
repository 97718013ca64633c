"""Fits, against SciPy, closed forms and the laws that the data came from."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, slow
from jax.flatten_util import ravel_pytree
from scipy import stats
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb
from scripts.benchmarks import scipy_baseline as baseline

POWER, DIFFERENCE, RATIO = jb.DensityPower(1), jb.GaussianDifference(), jb.ExpQuadraticRatio()


def flat(theta):
    return np.asarray(ravel_pytree(theta)[0])


def gradient(score, model, theta, *samples, **options):
    return flat(jax.grad(jb.objective(score, model, **options))(theta, *samples))


@pytest.fixture(scope="module")
def scipy_l1(pair):
    with np.errstate(all="ignore"):
        return baseline.estimates(*pair)


@pytest.mark.parametrize(
    ("name", "score", "model"),
    [
        ("difference_power", POWER, DIFFERENCE),
        ("difference_power", jb.DensityPower(3), DIFFERENCE),
        ("difference_power_scaled", POWER, jb.Scaled(DIFFERENCE)),
        ("difference_spherical", jb.PseudoSpherical(1), DIFFERENCE),
        ("ratio_power", jb.DensityPower(0.1), RATIO),
    ],
)
def test_l1_agrees_with_scipy(name, score, model, pair, scipy_l1):
    fit = jb.fit(score, model, *pair)
    assert fit.status == jb.Status.CONVERGED
    assert fit.l1_plug_in == approx(scipy_l1[name, score.alpha], abs=1e-4)


def test_two_step_agrees_with_scipy(pair, scipy_l1):
    p, q = (jb.fit(POWER, jb.Gaussian(), sample) for sample in pair)
    fit = jb.two_step(p, q)
    assert fit.l1 == approx(scipy_l1["separate_power", 1], abs=1e-5)
    assert fit.theta["mu2"] == approx(q.theta["mu"])
    assert fit.predict([0.3]) == approx(p.predict([0.3]) - q.predict([0.3]))
    failed = jb.two_step(p, jb.fit(POWER, jb.Gaussian(), np.full(1000, np.nan)))
    assert failed.status == jb.Status.NON_FINITE
    assert np.isnan(failed.l1)


def test_two_stage_finds_the_scale_models_fit(pair):
    joint = jb.fit(POWER, jb.Scaled(DIFFERENCE), *pair)
    staged = jb.two_stage(POWER, DIFFERENCE, *pair)
    assert flat(staged.theta) == approx(flat(joint.theta), abs=1e-7)
    assert staged.l1 == approx(joint.l1)


def test_the_correction_undoes_far_outliers(pair):
    clean = jb.Sample(np.r_[pair[0][:900], np.zeros(100)], np.arange(1000) < 900)
    other = jb.Sample(np.r_[pair[1][:900], np.zeros(100)], np.arange(1000) < 900)
    spoilt = [jb.Sample(np.r_[z[:900], np.full(100, 1e3)], np.ones(1000)) for z in pair]
    before, after = (jb.fit(POWER, jb.Scaled(DIFFERENCE), *s).l1 for s in ([clean, other], spoilt))
    assert jb.corrected_l1(after, 0.1) == approx(before)
    with pytest.raises(ValueError, match="share"):
        jb.corrected_l1(after, 10)


@pytest.mark.parametrize("d", [1, 3])
def test_log_score_gives_the_sample_moments(d, rng):
    x = rng.standard_t(3, (300, d)) @ rng.normal(size=(d, d)) + 5
    x[0] = 400
    theta = jb.fit(jb.KullbackLeibler(), jb.Gaussian(), x).theta
    assert np.ravel(theta["mu"]) == approx(x.mean(0))
    covariance = theta["cov"] if d > 1 else theta["sigma"] ** 2
    assert np.asarray(covariance) == approx(np.cov(x.T, bias=True))


@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # its successor needs Python 3.12
def test_logistic_score_is_balanced_logistic_regression(rng):
    x, y = rng.normal(0.5, 1, (300, 2)), rng.normal(0, 1.4, (900, 2))

    def features(z):
        return np.c_[z, z**2, z.prod(1)]

    peer = LogisticRegression(C=1e12, class_weight="balanced", solver="newton-cholesky", tol=1e-12)
    peer.fit(features(np.r_[x, y]), np.arange(1200) < 300)
    fit = jb.fit(jb.Logistic(), RATIO, x, y)
    ratio = np.exp(peer.decision_function(features(y)))
    assert np.asarray(fit.predict(y)) == approx(ratio, rel=1e-6)
    assert fit.theta["t1"].tolist() == approx(peer.coef_[0, :2], rel=1e-6)
    assert fit.l1_plug_in == approx(np.abs(1 - ratio).mean())
    chances = (peer.predict_proba(features(z))[:, 1] for z in (x, y))
    assert fit.l1 == approx(sum(np.abs(2 * chance - 1).mean() for chance in chances))


@pytest.mark.slow
def test_two_dimensional_difference_is_right_and_affine_equivariant(rng):
    x, y = (rng.multivariate_normal([0, 0], [[1, r], [r, 1]], 4000) for r in (0.5, -0.5))
    x[:40] = rng.normal(0, 100, (40, 2))
    fit = jb.fit(POWER, DIFFERENCE, x, y)
    assert fit.l1 == approx(4 / np.pi * np.arcsin(0.5), abs=0.05)
    linear, shift = np.array([[1e3, 1e3], [1e-2, 1.01e-2]]), np.array([5e4, -3])
    moved = jb.fit(POWER, DIFFERENCE, x @ linear.T + shift, y @ linear.T + shift)
    assert moved.l1 == approx(fit.l1, abs=1e-7)
    assert np.asarray(moved.theta["mu2"]) == approx(linear @ fit.theta["mu2"] + shift)
    assert np.asarray(moved.theta["cov1"]) == approx(linear @ fit.theta["cov1"] @ linear.T)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (-1e6, 0), (1, 1.7e9)])
@pytest.mark.parametrize(("score", "model"), [(POWER, DIFFERENCE), (jb.DensityPower(0.1), RATIO)])
def test_units_do_not_matter(score, model, scale, shift, pair):
    fit, moved = (
        jb.fit(score, model, *pair),
        jb.fit(score, model, *(scale * np.array(pair) + shift)),
    )
    assert moved.l1 == approx(fit.l1, abs=1e-6)
    jacobian = abs(scale) if model is DIFFERENCE else 1
    assert moved.predict([shift]) * jacobian == approx(fit.predict([0.0]), abs=1e-6)


@pytest.mark.parametrize(
    ("score", "model", "penalty"),
    [
        slow(jb.Bregman(jnp.cosh), DIFFERENCE, None),
        (jb.Logistic(), jb.Gaussian(), None),
        (jb.Gamma(0.5), jb.Gaussian(), 0.01),
        (jb.DensityPower(0.5), jb.Scaled(jb.Gaussian()), lambda theta: 0.1 * theta["mu"] ** 2),
        (jb.KullbackLeibler(), RATIO, 0.1),
    ],
)
def test_fit_minimises_the_objective_in_natural_units(score, model, penalty, pair):
    samples = [0.3 * z + 1 for z in pair][: 2 if model in (DIFFERENCE, RATIO) else 1]
    fit = jb.fit(score, model, *samples, penalty=penalty)
    assert gradient(score, model, fit.theta, *samples, penalty=penalty) == approx(0, abs=1e-9)


@pytest.mark.parametrize("solver", [jb.BFGS(), optax.adam(0.05), optax.lbfgs()])
def test_every_solver_reaches_the_same_minimum(solver, pair):
    score = jb.DensityPower(0.1)
    fit = jb.fit(score, RATIO, *pair, solver=solver)
    assert fit.status == jb.Status.CONVERGED
    assert flat(fit.theta) == approx(flat(jb.fit(score, RATIO, *pair).theta), abs=1e-8)


@pytest.mark.slow
def test_bfgs_follows_the_scale_models_valley(pair):
    newton, bfgs = (
        jb.fit(POWER, jb.Scaled(DIFFERENCE), *pair, solver=s) for s in (None, jb.BFGS())
    )
    assert bfgs.l1 == approx(newton.l1, abs=1e-8)


@pytest.mark.parametrize("init", [(-1, 3, 3, 0.5), (1, 0, 1, 1), (0, 0, 1, 1)])
def test_a_poor_init_still_arrives(init, pair):
    init = dict(zip(["mu1", "mu2", "sigma1", "sigma2"], init, strict=True))
    fit = jb.fit(POWER, DIFFERENCE, *pair, init=init)
    assert fit.l1 == approx(jb.fit(POWER, DIFFERENCE, *pair).l1)


def test_predictions_are_in_natural_units(pair):
    fit, at = jb.fit(POWER, DIFFERENCE, *(7 * np.array(pair))), np.linspace(-9, 9, 5)
    p, q = (stats.norm.pdf(at, fit.theta[f"mu{i}"], fit.theta[f"sigma{i}"]) for i in (1, 2))
    assert np.asarray(fit.predict(at)) == approx(p - q)
    assert f"l1={fit.l1:.4g}" in repr(fit)


def test_a_users_difference_model_matches_the_built_in_one(pair):
    def difference(theta, x):
        pdf = jax.scipy.stats.norm.pdf
        return pdf(x, theta["mu1"], theta["sigma1"]) - pdf(x, theta["mu2"], theta["sigma2"])

    model = jb.DifferenceModel(difference, {"mu1": 0, "mu2": 2, "sigma1": 1, "sigma2": 1})
    own, built_in = jb.fit(POWER, model, *pair), jb.fit(POWER, DIFFERENCE, *pair)
    assert flat(own.theta) == approx(flat(built_in.theta), abs=1e-8)
    assert own.l1 == approx(built_in.l1, abs=5e-5)


def test_a_users_ratio_model_takes_rows_as_they_were_given(rng):
    shift = np.array([0.5, -0.3])
    x, y = rng.normal(shift, 1, (4000, 2)), rng.normal(0, 1, (4000, 2))
    model = jb.RatioModel(lambda t, point: t @ point - t @ t / 2, np.zeros(2))
    fit = jb.fit(jb.PseudoSpherical(0.2), model, x, y)
    assert np.asarray(fit.theta) == approx(shift, abs=0.06)


@pytest.mark.parametrize(
    ("score", "model"),
    [slow(jb.DensityPower(3), DIFFERENCE), (POWER, DIFFERENCE), (jb.DensityPower(0.1), RATIO)],
)
def test_float32_is_close_to_float64_even_far_from_the_origin(score, model, pair):
    narrow = (np.array(pair) + 10_000).astype(np.float32)
    exact = jb.fit(score, model, *narrow.astype(float)).l1
    with jax.enable_x64(False):
        fit = jb.fit(score, model, *narrow)
    assert {leaf.dtype for leaf in jax.tree.leaves((fit.theta, fit.l1))} == {np.dtype("float32")}
    assert float(fit.l1) == approx(float(exact), abs=1e-4)


def test_nearly_collinear_columns_are_no_collapse(rng):
    x = (rng.normal(size=(300, 3)) @ [[1, 1, 0], [0, 1e-4, 0], [0, 0, 1]]).astype(np.float32)
    fit = jb.fit(jb.KullbackLeibler(), jb.Gaussian(), x)
    assert np.asarray(fit.theta["mu"]) == approx(x.mean(0), abs=1e-4)


def test_log_predict_holds_where_predict_under_or_overflows(pair):
    x, y = pair
    far = np.array([-3000.0, 0.5, 3000.0])
    ratio = jb.fit(jb.Logistic(), jb.ExpQuadraticRatio(), x, y)
    t0, t1, t2 = map(float, ratio.theta.values())
    assert ratio.log_predict(far) == approx(t0 + t1 * far + t2 * far**2)
    assert not 0 < ratio.predict(far)[0] < np.inf
    assert jax.grad(lambda z: ratio.log_predict(z).sum())(far) == approx(t1 + 2 * t2 * far)
    with pytest.raises(ValueError, match="can be negative"):
        jb.fit(jb.DensityPower(1), jb.GaussianDifference(), x, y).log_predict(far)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_log_predict_of_a_batch_whose_volume_passes_float32(unit, rng, float32):
    xs = unit * rng.normal(size=(2, 500, 3))
    xs[1, 0] = np.nan
    good, failed = jb.fit_batch(jb.KullbackLeibler(), jb.Gaussian(), xs).log_predict(30 * xs[0, :5])
    peer = stats.multivariate_normal(xs[0].mean(0), np.cov(xs[0].T, ddof=0))
    assert good == approx(peer.logpdf(30 * xs[0, :5]), rel=1e-3)
    assert np.isnan(failed).all()
