"""A sweep gives its fits, and chooses among them."""

import jax
import numpy as np
import pytest
from helpers import approx, compilations

import jaxbreg as jb


def test_a_sweep_is_its_fits_and_compiles_once(pair):
    model = jb.ExpQuadraticRatio()
    jb.sweep(jb.Tsallis(), model, *pair, alpha=[0.3, 0.4], penalty=[0.5, 0.6])
    jb.fit(jb.DensityPower(0.3), model, *pair, penalty=0.5)
    settings = [(0.1, 0.01), (0.1, 10), (1, 0.01), (1, 10)]
    with compilations() as seen:
        found = jb.sweep(jb.Tsallis(), model, *pair, alpha=[0.1, 1], penalty=[0.01, 10])
        alone = [jb.fit(jb.DensityPower(a), model, *pair, penalty=ridge) for a, ridge in settings]
    assert not seen
    assert list(zip(found.alpha, found.penalty, strict=True)) == settings
    assert found.fits.l1 == approx([fit.l1 for fit in alone], nan_ok=True)
    assert found.penalty[found.best] == 0.01


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (jb.GaussianDifference(), {"alpha": [1, 3]}, "no alpha that can vary"),
        (jb.ExpQuadraticRatio(), {"alpha": [0.1, -1]}, "above 0"),
        (jb.ExpQuadraticRatio(), {}, "values to try"),
    ],
)
def test_a_bad_sweep_is_named(model, options, message, pair):
    with pytest.raises(ValueError, match=message):
        jb.sweep(jb.DensityPower(), model, *pair, **options)


def test_no_failed_setting_is_best(pair):
    found = jb.sweep(jb.DensityPower(), jb.Gaussian(), pair[0], alpha=[0.1, 0.2, 0.5])
    one_usable = found._replace(held_out=np.array([np.nan, np.inf, 2.0]))
    assert one_usable.best == jax.jit(lambda sweep: sweep.best)(one_usable) == 2

    failed = jb.sweep(jb.DensityPower(), jb.Gaussian(), 0 * pair[0], alpha=[0.1, 0.2, 0.5])
    assert not failed.fits.converged.any()
    with pytest.raises(ValueError, match="No setting is best"):
        failed.fits[failed.best]
