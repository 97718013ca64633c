"""`density_ratio(x, y).model`: the learner's terms, in the engine."""

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx, slow
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb


def draw(rng, *replicates):
    """The samples differ in a shift, a spread and a point mass that both have."""
    x, y = rng.normal(size=(2, *replicates, 1000))
    x = 0.5 + 1.4 * x
    x[..., :200], y[..., :40] = 0.25, 0.25
    return x, y


@pytest.fixture(scope="module")
def chosen():
    x, y = draw(np.random.default_rng(0))
    return jb.density_ratio(x, y), x, y


def test_a_refit_is_logistic_regression_on_the_features(chosen):
    ratio, x, y = chosen
    fit = jb.fit(jb.Logistic(), ratio.model, x, y)
    features = ratio.model.features(np.r_[x, y][:, None])
    peer = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10, fit_intercept=False)
    peer.fit(features, np.arange(2000) < 1000)
    assert fit.theta["weights"] == approx(peer.coef_[0], abs=1e-5)
    assert np.median(np.abs(fit.log_predict(y) - ratio.log(y))) < 0.05


@slow
def test_it_is_batched_under_another_score(chosen, rng):
    model, (xs, ys) = chosen[0].model, draw(rng, 3)
    fits = jb.fit_batch(jb.KullbackLeibler(), model, xs, ys)
    singles = [jb.fit(jb.KullbackLeibler(), model, x, y) for x, y in zip(xs, ys, strict=True)]
    assert fits.converged.all()
    assert fits.l1 == approx([fit.l1 for fit in singles], abs=1e-5)
    assert fits.theta["weights"] == approx(
        np.array([f.theta["weights"] for f in singles]), abs=1e-4
    )
    assert not jax.tree.leaves(fits.model)


@slow
def test_its_influence_is_the_effect_of_one_more_row(chosen):
    ratio, x, y = chosen
    method, share = (jb.Logistic(), ratio.model), 1e-5
    fit = jb.fit(*method, x, y)
    influence = jb.influence(*method, fit, x, y, z_p=1.0).theta
    more = jb.Sample(np.append(x, 1.0), np.append(np.full(1000, (1 - share) / 1000), share))
    change = jb.fit(*method, more, y).theta["weights"] - fit.theta["weights"]
    assert influence["weights"] == approx(change / share, abs=0.01)


@slow
def test_it_survives_saving_and_a_refit_saves(chosen, tmp_path):
    ratio, x, y = chosen
    jb.save(ratio, tmp_path / "ratio")
    refit = jb.density_ratio(x, y, model=jb.load(tmp_path / "ratio").model, score=jb.Brier())
    assert refit.log(y) == approx(jb.fit(jb.Brier(), ratio.model, x, y).log_predict(y))
    jb.save(refit, tmp_path / "refit")
    assert jb.load(tmp_path / "refit").log(y) == approx(refit.log(y))


@slow
def test_a_fit_in_float32_spoils_neither_the_ratio_nor_a_fit_in_float64(pair):
    ratio = jb.density_ratio(*pair)
    with jax.enable_x64(False):
        rough = jb.fit(jb.Logistic(), ratio.model, *pair)
        assert ratio.log([0.0]) == approx(0.5, abs=0.15)
    assert jb.fit(jb.Logistic(), ratio.model, *pair).l1 == approx(rough.l1, abs=1e-3)


@slow
def test_a_model_with_no_terms_is_batched_on_devices(pair):
    model = jb.density_ratio(pair[0], pair[0]).model
    fits = jb.fit_batch(jb.Logistic(), model, *np.stack([pair, pair], 1), strategy="gpu")
    assert fits.l1 == approx(0)


def test_other_ratios_say_why_they_have_none(chosen):
    ratio, x, y = chosen
    with pytest.raises(ValueError, match="chosen for 1 columns, not 2"):
        jb.fit(jb.Logistic(), ratio.model, np.c_[x, x], np.c_[y, y])
    with pytest.raises(AttributeError, match="arrays"):
        _ = jb.density_ratio(pd.DataFrame({"a": x}), pd.DataFrame({"a": y})).model
    with pytest.raises(AttributeError, match="kernel_fit"):
        _ = jb.density_ratio(x, y, method="ulsif").model
