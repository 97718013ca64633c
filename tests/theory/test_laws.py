"""The laws that a config can name, against SciPy."""

import jax
import numpy as np
import pytest
from helpers import approx
from scipy import stats

from jaxbreg.config import Entry
from jaxbreg.theory import laws

ROWS = 5000


def draw(law):
    return np.asarray(jax.jit(law.draw, static_argnums=1)(jax.random.key(0), ROWS))


@pytest.mark.parametrize(
    ("config", "peer"),
    [
        ({"law": "normal", "mean": 2, "sd": 0.01}, stats.norm(2, 0.01)),
        ({"law": "t", "df": 1, "location": 1, "scale": 2}, stats.t(1, 1, 2)),
        ({"law": "laplace", "scale": 3}, stats.laplace(0, 3)),
        ({"law": "uniform", "low": -1, "high": 3}, stats.uniform(-1, 4)),
        ({"law": "lognormal", "log_sd": 0.5}, stats.lognorm(0.5)),
    ],
)
def test_laws_draw_and_integrate_as_scipy_does(config, peer):
    law = laws.parse_law(Entry(config))
    assert stats.kstest(draw(law), peer.cdf).pvalue > 0.001
    grid = np.union1d(np.sinh(np.linspace(-16, 16, 2_000_001)), [-1, 3])
    expected = np.abs(np.diff(peer.cdf(grid) - stats.norm.cdf(grid))).sum()
    assert laws.true_l1(law, laws.Univariate()) == approx(expected, abs=2e-6)


def test_a_mixture_weights_its_parts():
    parts = [{"law": "normal"}, {"law": "normal", "mean": 50}]
    law = laws.parse_law(Entry({"law": "mixture", "weights": [3, 1], "parts": parts}))
    assert (draw(law) > 25).mean() == approx(0.25, abs=0.025)
    assert laws.true_l1(law, laws.Univariate("normal", 50)) == approx(1.5)
    assert laws.true_l1(law, laws.Univariate()) == approx(0.5)


@pytest.mark.slow
def test_the_l1_of_normals_in_several_columns():
    shifted = laws.parse_law(Entry({"law": "normal", "mean": [0, 2], "sd": [3, 2]}))
    centred = laws.parse_law(Entry({"law": "normal", "sd": [3, 2]}))
    assert laws.true_l1(shifted, centred) == approx(4 * stats.norm.cdf(0.5) - 2, abs=1e-5)
