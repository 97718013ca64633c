"""Values that differ only by floating-point rounding are one value, and no others are."""

import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.data.inputs import checked_pair

PRICES = np.array([4.99, 9.99, 14.9, 19.99, 24.3])
SEVENTHS = np.arange(1, 6) / 7
STEPS = np.arange(-3, 8)


def through_csv(values, **options):
    return pd.read_csv(io.StringIO(pd.Series(values).to_csv(index=False, **options)))["0"].values


SAME = {
    "float32": (PRICES, PRICES.astype("f4")),
    "float16": (PRICES, PRICES.astype("f2")),
    "float16 and float32": (PRICES.astype("f4"), PRICES.astype("f2")),
    "large float32": (1.7e9 + 1e4 * PRICES, (1.7e9 + 1e4 * PRICES).astype("f4")),
    "widened float32": (PRICES, PRICES.astype("f4").astype(float)),
    "widened float16": (PRICES, PRICES.astype("f2").astype(float)),
    "printed float32": (SEVENTHS, through_csv(SEVENTHS.astype("f4"))),
    "15 digits of float32": (PRICES, through_csv(PRICES.astype("f4"), float_format="%.15g")),
    "15 digits": (SEVENTHS, through_csv(SEVENTHS, float_format="%.15g")),
    "a product": (STEPS / 10, STEPS * 0.1),
    "a product in float32": (np.arange(20) / 10, np.arange(20, dtype="f4") * np.float32(0.1)),
    "a running sum through 0": (STEPS / 10, np.full(11, 0.1).cumsum() - 0.4),
    "float32 in other units": (PRICES * 100, PRICES.astype("f4").astype(float) * 100),
    "a large offset taken off": (STEPS / 10, (STEPS / 10 + 1e6) - 1e6),
    "a constant": (np.array([0.3]), np.array([0.1 * 3])),
}
DIFFERENT = {
    "whole numbers": ([1.7e9, 1.7e9 + 2], [1.7e9 + 1, 1.7e9 + 3]),
    "whole constants": ([1.7e9], [1.7e9 + 1]),
    "microseconds": ([0, 1.7e15], [1, 1.7e15 + 1]),
    "cents": ([1e6, 2e6 + 0.5], [1e6 + 0.01, 2e6 + 0.51]),
    "thousandths": ([1e6 + 0.001, 2e6 + 0.001], [1e6 + 0.002, 2e6 + 0.002]),
    "fractions of a second": (1.7e9 + np.array([0, 1e6]), 1.7e9 + np.array([0, 1e6]) + 1 / 3),
    "whole numbers that float16 holds": ([1000, 1001], [1000.2, 1001.2]),
    "tiny units": ([1e-20, 3e-20], [2e-20, 4e-20]),
    "a wild value": ([1, 3] * 500 + [1e30], [2, 4]),
}


@pytest.mark.parametrize("name", SAME)
def test_one_set_of_values_does_not_differ(name, rng):
    x, y = (np.tile(values, 60) for values in SAME[name])
    assert jb.l1_distance(x, y).value == 0
    assert jb.two_sample_test(y, x, permutations=99).pvalue > 0.9
    frames = (pd.DataFrame({"v": np.append(own, own.dtype.type("nan"))}) for own in (x, y))
    assert jb.compare(*frames, permutations=19).columns[0].l1 == 0


@pytest.mark.parametrize("name", DIFFERENT)
def test_close_values_that_are_not_rounding_differ(name):
    x, y = (np.resize(values, 1001) for values in DIFFERENT[name])
    assert jb.l1_distance(x, y).value > 1.9


@pytest.mark.parametrize("name", [name for name in SAME if name != "a constant"])
def test_a_ratio_knows_its_point_masses_in_any_rounding(name, rng):
    for values, others in SAME[name], SAME[name][::-1]:
        heavy = np.arange(len(values)) % 2
        x, y = (np.repeat(values, 100 + 200 * own) for own in (heavy, 1 - heavy))
        ratio = jb.density_ratio(x, y)
        assert ratio(others) == approx(ratio(values))
        assert ratio(values) == approx((1 + 2 * heavy) / (3 - 2 * heavy) * len(y) / len(x), rel=0.1)


def test_a_saved_ratio_keeps_its_point_masses(tmp_path):
    x, y = np.repeat(PRICES, [100, 300, 100, 300, 100]), np.repeat(PRICES, 180)
    jb.save(ratio := jb.density_ratio(x, y), tmp_path / "ratio.npz")
    assert jb.load(tmp_path / "ratio.npz")(PRICES.astype("f4")) == approx(ratio(PRICES))


@pytest.mark.parametrize("period", [2, 3, 4])
def test_periodic_rows_show_their_precision_as_shuffled_rows_do(period):
    """Only rows between the whole numbers show that y has been through float16."""
    x = np.resize([5.0, *PRICES[: period - 1]], 4096 * (period - 1) + 12)
    first, second, _ = checked_pair(x, x.astype("f2").astype(float), None)
    assert (first.points == second.points).all()


def test_evenly_spaced_values_show_their_precision():
    for count in range(100, 700, 50):
        x = np.arange(count) / 10
        first, second, _ = checked_pair(x, x.astype("f2").astype(float), None)
        assert (first.points == second.points).all()


def test_bfloat16_is_a_precision_too():
    x = np.tile(PRICES, 60)
    assert jb.l1_distance(x, jnp.asarray(x, jnp.bfloat16)).value == 0


def test_gaps_that_overflow_keep_values_apart():
    ends = np.finfo(float).max * np.array([-1, -0.5, 0.5, 1])
    x, y, _ = checked_pair(ends, 1e307 * STEPS, None)
    assert x.points.ravel().tolist() == ends.tolist()
    assert y.points.ravel().tolist() == (1e307 * STEPS).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("unit", [2.0**-1000, 2.0**1023], ids=["least", "greatest"])
@pytest.mark.parametrize("digits", [1, 15])
def test_the_ends_of_float64_are_units_like_any_other(unit, digits, rng):
    x, y = rng.uniform(-1.9, 1.9, (2, 300, 2)).round(digits)
    x[:, 0] = np.abs(x[:, 0])

    def results(x, y):
        return [
            *(jb.l1_distance(x, y, method=way).value for way in (None, "rulsif", "telescoping")),
            jb.divergence(x, y, "kl").value,
            jb.two_sample_test(x, y, permutations=99).statistic,
            jb.importance_weights(source=y, target=x).effective_size,
        ]

    assert results(unit * x, unit * y) == approx(results(x, y), rel=0.02)


@pytest.mark.parametrize(("scale", "offset"), [(1e-307, 0), (1e-318, 0), (1e-308, 1e-300)])
def test_a_column_too_small_to_resolve_is_refused(scale, offset, pair):
    x, y = (np.c_[sample, offset + scale * sample] for sample in pair)
    with pytest.raises(ValueError, match="Most values of column 1 differ by less than"):
        jb.l1_distance(x, y)


def test_the_smallest_column_that_is_accepted_keeps_its_accuracy(pair):
    tiny = jb.l1_distance(*(sample * 1e-304 for sample in pair))
    assert tiny.value == approx(jb.l1_distance(*pair).value, abs=1e-4)
