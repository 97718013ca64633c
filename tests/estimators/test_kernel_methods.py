"""The classic kernel methods, against known ratios and differences."""

import jax
import numpy as np
import pytest
from helpers import approx
from scipy import stats

import jaxbreg as jb

AT = np.linspace(-1, 1, 5)
slow = pytest.mark.slow


@slow
def test_groups_are_held_out_whole(rng):
    """25 subjects a sample, of 20 like visits. Taken as 500 rows, they always seem to differ."""

    def finds(shift, grouped):
        x, y = (
            np.repeat(rng.normal(mean, 1, (25, 2)), 20, 0) + rng.normal(0, 0.1, (500, 2))
            for mean in (shift, 0)
        )
        groups = np.split(np.arange(1000) // 20, 2) if grouped else None
        distance = jb.l1_distance(x, y, method="logistic", groups=groups and tuple(groups))
        return "no difference" not in distance.method

    assert sum(finds(0, False) for _ in range(5)) == 5
    assert sum(finds(0, True) for _ in range(20)) <= 6
    assert sum(finds(1.5, True) for _ in range(5)) >= 4


@slow
@pytest.mark.parametrize("method", ["ulsif", "kliep"])
def test_a_tail_without_rows_of_y_does_not_run_away(method, rng):
    at = rng.normal(size=(2000, 2))
    for _ in range(20):
        x, y = rng.normal([[[1, 0]], [[0, 0]]], 1, (2, 1000, 2))
        errors = jb.density_ratio(x, y, method=method)(at) - np.exp(at[:, 0] - 0.5)
        assert np.sqrt(np.mean(errors**2)) < 3


@slow
@pytest.mark.parametrize("method", ["ulsif", "kliep"])
def test_samples_that_lie_apart_have_a_distance_near_two(method, pair):
    distance = jb.l1_distance(pair[0], pair[1] + 10, method=method)
    assert distance.value > 1.8
    assert distance.interval[1] == 2


def test_a_named_method_can_be_fitted_inside_a_transform(pair):
    slope = jax.jit(jax.grad(lambda z: jb.density_ratio(*pair, method="rulsif").log(z).sum()))
    log = jb.density_ratio(*pair, method="rulsif").log
    assert slope(AT) == approx((log(AT + 1e-5) - log(AT - 1e-5)) / 2e-5, rel=1e-4)


@slow
def test_a_difference_is_in_the_data_s_units(pair):
    truth = stats.norm.pdf(AT) - stats.norm.pdf(AT - 1)
    difference = jb.density_difference(*(1e9 + 1e3 * sample for sample in pair))
    assert 1e3 * difference(1e9 + 1e3 * AT) == approx(truth, abs=0.06)


@slow
def test_constant_samples_do_not_differ(pair):
    x = np.full(len(pair[0]), 3.0)
    assert jb.density_ratio(x, x, method="rulsif")(AT) == approx(1)
    assert not jb.density_difference(x, x)(AT).any()
    assert jb.divergence(x, x, "l2").value == 0
