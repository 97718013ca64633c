"""The cross-validated kernel fit, against refitting, closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, compilations
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb
from jaxbreg.core.kernels.problem import FOLDS, KernelProblem
from jaxbreg.core.kernels.search import search

KEY, AT = jax.random.key(0), np.linspace(-1, 2, 7)
slow = pytest.mark.slow


def fitted(x, y, score=None, **options):
    return jb.kernel_fit(score or jb.Logistic(), x, y, key=KEY, **options)


def kernels(points, centres, width):
    return np.exp(-((np.c_[points] - np.ravel(centres)[None]) ** 2) / 2 / width**2)


def test_it_is_kernel_logistic_regression_near_the_true_ratio(pair):
    fit = fitted(*pair)
    model = jax.device_get(fit.model)
    peer = LogisticRegression(tol=1e-12, solver="newton-cholesky")
    features = kernels(np.r_[pair], model.centres, model.width)
    peer.fit(features, np.arange(2000) < 1000, np.full(2000, 1 / (1000 * model.ridge)))
    logs = np.log(fit.predict(AT))
    assert logs == approx(peer.decision_function(kernels(AT, model.centres, model.width)), abs=1e-5)
    assert logs == approx(0.5 - AT, abs=0.35)  # 3 standard errors at the ends


def test_units_padding_and_row_counts_change_nothing(pair):
    x, y = pair
    expected = fitted(x, y).predict(AT)
    with compilations() as seen:
        moved = fitted(1.7e9 + 1e3 * x, 1.7e9 + 1e3 * y)
        padded = fitted(jb.Sample(np.r_[np.full(77, np.nan), x], np.arange(1077) >= 77), y)
    assert not seen
    assert moved.predict(1.7e9 + 1e3 * AT) == approx(expected, rel=1e-5)
    assert padded.predict(AT) == approx(expected, rel=1e-5)


def test_weights_outliers_constants_and_failures(pair):
    x, y = pair
    assert fitted(jb.Sample(x, np.exp(x)), y).l1 < 0.2
    assert fitted(np.r_[1e30, x[1:]], y).l1 == approx(fitted(x, y).l1, abs=0.02)
    assert fitted(0 * x + 3, 0 * y + 3).predict(AT) == approx(1, abs=1e-6)
    assert fitted(x, y + 30).l1 > 1.98
    failed = fitted(np.r_[np.nan, x[1:]], y)
    assert failed.status == jb.Status.NON_FINITE
    assert np.isnan(failed.l1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centres": 1}, "centres is a whole number"),
        ({"linear": True}, "negative in places"),
        ({"score": jb.Gamma(1)}, "free scale"),
    ],
)
def test_bad_options_are_named(options, message, pair):
    with pytest.raises(ValueError, match=message):
        fitted(*pair, **options)


@slow
def test_counts_are_their_raw_rows():
    tables = [jb.Sample([0, 1, 2], counts, size=1000) for counts in ([5, 3, 2], [3, 3, 4])]
    assert fitted(*tables).predict([0, 1, 2]) == approx([5 / 3, 1, 0.5], rel=0.1)
    few = fitted(*(jb.Sample(t.points, t.given_weights, 10) for t in tables))
    assert few.model.ridge == approx(0.5)  # the strongest, as 10 observations show nothing


@slow
@pytest.mark.parametrize(
    ("score", "linear"), [(jb.Logistic(), False), (jb.DensityPower(1), True)], ids=str
)
def test_derivatives_match_finite_differences(score, linear, rng):
    rows = rng.normal([1, 0], 1, (200, 2)), rng.normal(size=(150, 2)), rng.uniform(1, 2, 200)

    def value(x, y, weights):
        fit = fitted(jb.Sample(x, weights), y, score, linear=linear)
        return fit.l1 + fit.predict(jnp.ones((1, 2)))[0]

    slopes = jax.jit(jax.grad(value, (0, 1, 2)))(*rows)
    for which, slope in enumerate(slopes):
        way = 1e-6 * rng.normal(size=slope.shape)
        up, down = (
            value(*(part + sign * way if i == which else part for i, part in enumerate(rows)))
            for sign in (1, -1)
        )
        assert (slope * way).sum() == approx((up - down) / 2, rel=2e-3)


@slow
@pytest.mark.parametrize(
    "score", [jb.KullbackLeibler(), jb.DensityPower(0.5), jb.Bregman(lambda g: -jnp.sqrt(g))]
)
def test_other_scores_in_float32_batches(score, rng, float32):
    xs, ys = np.float32(rng.normal([[[0]], [[1]]], 1, (2, 8, 1000)))
    fits = jb.map_batch(lambda x, y: fitted(x, y, score), xs, ys)
    assert fits.converged.all()
    assert fits.l1.mean() == approx(0.766, abs=0.1)


@slow
def test_vmap_is_the_eager_fit_which_its_penalty_reproduces(pair):
    x, y = pair
    fit = fitted(x, y)
    assert jax.vmap(fitted)(np.stack([x, y]), np.stack([y, x])).l1[0] == approx(fit.l1, rel=1e-5)
    again = jb.fit(jb.Logistic(), fit.model, x, y, penalty=fit.model.penalty)
    assert again.predict(AT) == approx(fit.predict(AT), rel=1e-5)


@slow
@pytest.mark.parametrize("folded", [False, True])
def test_held_out_values_match_refitting(folded, pair):
    x, y, centres = pair[0][:128], pair[1][:128], np.linspace(-2, 3, 6)[:, None]
    folds = np.tile(np.arange(128) % FOLDS, (2, 1)) if folded else None

    @jax.jit
    def run(x, y):
        samples = jb.Sample(x[:, None]), jb.Sample(y[:, None])
        problem = KernelProblem.of(jb.DensityPower(1), samples, centres, True, folds=folds)
        best = search(problem)
        return best.model.width, best.ridge(problem), best.held_out(problem)

    width, ridge, held_out = jax.device_get(run(x, y))
    on_x, on_y = (np.c_[np.ones(128), kernels(rows, centres, width)] for rows in (x, y))

    def refit(of_x, of_y):
        hessian = on_y.T * of_y @ on_y + np.diag([0, *6 * [ridge / 2]])
        return np.linalg.solve(hessian, of_x @ on_x - of_y @ on_y)

    whole = np.full(128, 1 / 128)
    for row in range(0, 128, 17):
        kept = whole * (np.arange(128) != row)
        if folded:
            kept = (folds[0] != folds[0, row]) / (folds[0] != folds[0, row]).sum()
        for side, features in enumerate((on_x, on_y)):
            theta = refit(*(kept if folded or k == side else whole for k in range(2)))
            assert held_out[side, row] == approx(features[row] @ theta, abs=2e-3)
