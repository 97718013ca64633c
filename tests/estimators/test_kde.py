"""Kernel density estimates, against SciPy, Fourier transforms and brute force."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import approx
from scipy import optimize, special, stats

import jaxbreg as jb
from jaxbreg.estimators.density.smoothing import KERNELS

GRID = np.linspace(-40, 40, 16_001)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_the_gaussian_estimate_is_scipys(rng):
    x, weights, at = rng.normal(size=1500), rng.random(1500), np.linspace(-5, 5, 300)
    peer = stats.gaussian_kde(x, 0.2, weights)
    density = jb.kde(x, bandwidth=peer.covariance.item() ** 0.5, weights=weights)
    assert density(at) == approx(peer(at), rel=1e-10)


def test_several_columns_take_a_product(rng):
    x, at = rng.normal(size=(50, 3)), rng.normal(size=(4, 3))
    expected = stats.laplace.pdf(at[:, None], x, [0.5, 1, 2]).prod(2).mean(1)
    assert jb.kde(x, kernel="laplace", bandwidth=[0.5, 1, 2])(at) == approx(expected)


@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("gaussian", lambda w: np.exp(-(w**2) / 2)),
        ("laplace", lambda w: 1 / (1 + w**2)),
        ("second_derivative", lambda w: 1 / (1 + w**4)),
    ],
)
def test_each_kernel_has_its_fourier_transform(name, transform):
    omega = np.array([0, 0.7, 2.0])
    assert KERNELS[name].transform(omega) == approx(transform(omega))
    for power, kernel in enumerate([KERNELS[name], KERNELS[name].convolved], 1):
        decay, factor = kernel.height(GRID)
        integrals = np.trapezoid(np.exp(-decay) * factor * np.cos(omega[:, None] * GRID), GRID)
        assert integrals == approx(transform(omega) ** power, abs=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("d", "tolerance"), [(1, 1e-3), (2, 0.02)])
def test_the_fft_agrees_with_the_exact_sum(kernel, d, tolerance, rng):
    x = np.vstack([rng.normal(size=(999, d)), np.full(d, 1e9)])
    density = jb.kde(x + 1e6, kernel=kernel, bandwidth=0.3, weights=rng.random(1000))
    at = np.vstack([rng.normal(0, 2, (200, d)), np.full(d, 1e9)]) + 1e6
    assert density(at, "fft") == approx(density(at), abs=tolerance * density(at).max())


@pytest.mark.parametrize("d", [1, 2])
def test_the_bandwidth_minimises_the_leave_one_out_score(d, rng):
    x = rng.normal(size=(300, d)) + 3 * (rng.random((300, 1)) < 0.5)
    widths = jb.kde(x).bandwidth
    gaps, others = x[:, None] - x, ~np.eye(300, dtype=bool)

    def score(multiple):
        square, held_out = (
            stats.norm.pdf(gaps, 0, widths * multiple * c).prod(2) for c in (2**0.5, 1)
        )
        return square.mean() - 2 * held_out[others].mean()

    assert optimize.minimize_scalar(score, bounds=(0.3, 3)).x == approx(1, abs=0.03)


def test_ties_do_not_collapse_the_bandwidth(rng):
    x = rng.normal(size=2000)
    for tied in x.round(1), x.round(0), np.repeat(x[:400], 5), np.where(x > 1, x, 0):
        assert 0.1 < jb.kde(tied).bandwidth[0] < 0.8


def test_far_clusters_do_not_inflate_the_bandwidth(rng):
    x = rng.normal(size=2000) + 1000 * (np.arange(2000) % 2)
    assert 0.1 < jb.kde(x).bandwidth[0] < 0.5


def test_the_estimate_does_not_follow_later_changes_to_the_data(rng):
    x = rng.normal(size=50)
    density = jb.kde(x)
    before = density([0.0])
    x += 5
    assert density([0.0]) == before


@pytest.mark.parametrize("law", [slow(stats.norm(3, 2)), stats.cauchy()])
def test_the_log_score_estimate_is_a_density_and_close(law, rng):
    density = jb.penalised_density(law.rvs(2000, rng))
    at = np.sinh(np.linspace(-14, 14, 40_001))
    assert density(at).min() >= 0
    assert np.trapezoid(density(at), at) == approx(1, abs=1e-4)
    assert np.trapezoid(np.abs(density(at) - law.pdf(at)), at) < 0.08


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jb.kde(x, kernel="box"), "kernel must be"),
        (lambda x: jb.kde(x, bandwidth=-1), "bandwidth must be"),
        (lambda x: jb.kde(np.c_[x, 0 * x]), "Column 1 is constant"),
        (lambda x: jb.kde(x, weights=-x), "cannot be negative"),
        (lambda x: jb.kde(x)(np.ones((3, 2))), r"shape \(m, 1\)"),
        (lambda x: jb.kde(jb.Sample(x), weights=x * x), "not both"),
        (lambda x: jb.penalised_density(np.c_[x, x]), "one column"),
    ],
)
def test_mistakes_are_named(call, message, pair):
    with pytest.raises(ValueError, match=message):
        call(pair[0])


@pytest.mark.slow
def test_few_or_rounded_rows_give_no_spikes(rng):
    for _ in range(40):
        assert jb.kde(rng.normal(size=100).round(1)).bandwidth[0] > 0.05
    assert jb.kde(np.c_[rng.normal(size=1000), rng.poisson(2, 1000)]).bandwidth[0] > 0.1
    assert jb.penalised_density(rng.normal(size=10))(np.linspace(-1, 1, 50)).min() > 0.03
    between = jb.penalised_density(rng.normal(40, 3, 1000).round())([40, 40.5])
    assert between == approx([0.133, 0.131], abs=0.02)


WRITTEN_OUT = {
    "gaussian": stats.norm.pdf,
    "laplace": stats.laplace.pdf,
    "second_derivative": lambda u: (
        np.exp(-abs(u) / 2**0.5) * np.sin(abs(u) / 2**0.5 + np.pi / 4) / 2
    ),
}


def reflected(kernel, at, rows, width, low, high):
    """Shape (at, rows), in one column, by listing the images."""
    images = [rows] + [2 * end - rows for end in (low, high) if end is not None][:1]
    if None not in (low, high):
        most = int(25 * width / (high - low)) + 2
        images = [row + 2 * (high - low) * k for row in images for k in range(-most, most + 1)]
    return sum(WRITTEN_OUT[kernel]((at[:, None] - image) / width) for image in images) / width


def gauss_legendre(*intervals, nodes=120):
    z, w = np.polynomial.legendre.leggauss(nodes)
    axes = [(low + high + (high - low) * z) / 2 for low, high in intervals]
    weights = np.prod(np.meshgrid(*((high - low) / 2 * w for low, high in intervals)), 0)
    return np.stack(np.meshgrid(*axes), -1).reshape(-1, len(intervals)), weights.ravel()


def correlated(d, rho):
    return stats.multivariate_normal(cov=rho + (1 - rho) * np.eye(d))


@pytest.mark.parametrize("kernel", ["gaussian", slow("laplace"), slow("second_derivative")])
@pytest.mark.parametrize(
    ("bounds", "width"),
    [((2, None), 0.3), ((None, 3), 0.3), ((2, 3), 0.05), slow((2, 3), 0.6), slow((2, 3), 20)],
)
def test_kernels_are_reflected_at_the_bounds(kernel, bounds, width, rng):
    x, weights = np.r_[2, 3, 2 + rng.beta(1, 2, 998)], rng.random(1000)
    density = jb.kde(x, kernel=kernel, bandwidth=width, bounds=bounds, weights=weights)
    at = np.linspace(2, 3, 11)
    expected = reflected(kernel, at, x, width, *bounds) @ weights / weights.sum()
    assert density(at) == approx(expected, rel=1e-9)
    assert density(at, "fft") == approx(expected, abs=2e-3 * expected.max())
    inside = np.linspace(bounds[0] or -8, bounds[1] or 13, 4001)
    assert np.trapezoid(density(inside), inside) == approx(1, abs=1e-5)
    outside = [np.nextafter(end, to) for end, to in zip(bounds, (0, 9), strict=True) if end]
    assert not density(outside).any()
    assert not density(outside, "fft").any()


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_each_column_has_its_own_bounds(kernel, rng):
    x, at, widths = rng.random((300, 3)), rng.random((50, 3)) ** 3, [0.3, 0.8, 0.2]
    bounds = [(None, None), (0, 1), (0, None)]
    parts = map(reflected, 3 * [kernel], at.T, x.T, widths, *zip(*bounds, strict=True))
    expected = np.prod([*parts], 0).mean(1)
    density = jb.kde(x, kernel=kernel, bandwidth=widths, bounds=bounds)
    assert density(at) == approx(expected, rel=1e-9)
    assert density.log(at) == approx(np.log(expected), abs=1e-9)
    assert density(at, "fft") == approx(expected, abs=0.05 * expected.max())


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_many_bounded_columns(kernel, rng):
    x, at = rng.random((2, 30, 12))
    bounds = 9 * [(0, None)] + 3 * [(0, 1)]
    parts = map(reflected, 12 * [kernel], at.T, x.T, 12 * [0.1], *zip(*bounds, strict=True))
    values = jb.kde(x, kernel=kernel, bandwidth=0.1, bounds=bounds)(at)
    assert values == approx(np.prod([*parts], 0).mean(1), rel=1e-8, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_there_is_no_dip_at_a_bound(kernel, rng):
    def at_zero(x, bounds):
        return jb.kde(x, kernel=kernel, bounds=bounds)([0.0], "fft")[0]

    assert np.mean([at_zero(x, (0, None)) for x in rng.exponential(size=(20, 2000))]) == approx(
        1, abs=0.15
    )
    # One estimate has a standard deviation of about 0.07.
    assert np.mean([at_zero(x, (0, 1)) for x in rng.random((20, 2000))]) == approx(1, abs=0.06)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("bounds", [(0, None), (None, 1), (0, 1)])
def test_the_bandwidth_knows_the_bounds(kernel, bounds, rng):
    x, weights = rng.beta(1, 3, 100), 0.5 + rng.random(100)
    x, weights = (1 - x if bounds[0] is None else x), weights / weights.sum()
    chosen = jb.kde(x, kernel=kernel, bounds=bounds, weights=weights).bandwidth[0]
    grid = np.linspace(-2 * (bounds[0] is None), 1 + 2 * (bounds[1] is None), 1500)
    pairs = np.outer(weights, weights) * ~np.eye(100, dtype=bool)

    def score(width):
        square = np.trapezoid((reflected(kernel, grid, x, width, *bounds) @ weights) ** 2, grid)
        return square - 2 * np.average(reflected(kernel, x, x, width, *bounds), weights=pairs)

    assert score(chosen) < min(score(chosen / 1.1), score(chosen * 1.1))


def test_bounds_of_a_frame_come_by_name_and_in_its_units(rng):
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.random(200) * 10, "D")
    x = pd.DataFrame({"share": np.r_[np.nan, rng.random(199)], "day": days, "kind": 100 * [*"ab"]})
    x["wait"] = days - days.min()
    start, none = pd.Timestamp("2024-01-01").timestamp(), [-np.inf, np.inf]
    by_name = {"wait": (pd.Timedelta(0), None), "day": ("2024-01-01", None), "share": (0, 1)}
    for given in by_name, [(0, 1), (np.datetime64("2024-01-01"), np.inf), None, (0, None)]:
        bounds = jb.kde(x, bandwidth="rule", bounds=given).bounds
        assert bounds.tolist() == [[0, 1], none, [start, np.inf], none, [0, np.inf]]
    assert jb.kde(x[["kind", "wait"]], bandwidth=1, bounds=(0, None)).bounds[:, 0].tolist() == [
        -np.inf,
        0,
    ]
    for given, message in [
        ({"kind": (0, 1)}, "'kind' holds categories"),
        ({"shares": (0, 1)}, "names 'shares'"),
        ((0, None), "'day' holds dates"),
        ({"day": ("2024-01-05", None)}, "in 'day' outside the bounds .* such as 2024-01-0"),
    ]:
        with pytest.raises(ValueError, match=message):
            jb.kde(x, bounds=given)


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float16), slow(jax.numpy.bfloat16)])
def test_a_bound_is_inside_as_the_points_dtype_rounds_it(dtype, rng):
    bounds = -0.3, 1.1
    density = jb.kde(rng.uniform(*bounds, 100), bandwidth=0.3, bounds=bounds)
    at = np.array(bounds, dtype)
    at = np.r_[at, np.nextafter(at, np.array([-9, 9], dtype))].astype(dtype)
    expected = np.r_[density(bounds), 0, 0]
    for values in density(at), np.exp(density.log(at)), density(at, "fft"), jax.jit(density)(at):
        assert values == approx(expected, rel=2e-3, abs=0)
    if dtype is np.float32:
        assert density(pd.DataFrame({"v": at})) == approx(expected)


def test_only_rows_that_count_must_be_inside_the_bounds():
    x = np.float32([0, 0.05, 0.1, 7])
    assert jb.kde(x, bounds=(0, 0.1), weights=[1, 1, 1, 0])(x[2:], "fft")[0] > 0
    with pytest.raises(ValueError, match=r"1 of its values in column 0 outside .* such as 7"):
        jb.kde(x, bounds=(0, 0.1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (9, -9)}, "a lower and then a higher"),
        ({"bounds": (np.nan, 9)}, "a lower and then a higher"),
        ({"bounds": 0}, "must be a pair"),
        ({"bounds": 3 * [(-9, 9)]}, "or 2 such pairs"),
        ({"bounds": [(-9, 9), 9]}, "must be a pair"),
        ({"bandwidth": [[1, 2], [2, 1]]}, "positive definite"),
        ({"bandwidth": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"bandwidth": [[1, 0.5], [0.5, 1]], "kernel": "laplace"}, "Only a Gaussian"),
    ],
)
def test_wrong_bounds_and_matrices_are_named(options, message, pair):
    with pytest.raises(ValueError, match=message):
        jb.kde(np.transpose(pair), **options)


def test_the_log_is_scipys_far_into_the_tails(rng):
    x, weights = correlated(2, 0.9).rvs(1500, rng) * [1e-3, 1e5], rng.random(1500)
    peer = stats.gaussian_kde(x.T, weights=weights)
    density = jb.kde(x, bandwidth=peer.covariance, weights=weights)
    at = x[:40] * np.geomspace(1, 1e6, 40)[:, None]
    assert density.log(at) == approx(peer.logpdf(at.T), rel=1e-10)
    assert density(x[:40]) == approx(peer(x[:40].T), rel=1e-10)
    assert density(x[:40], "fft") == approx(peer(x[:40].T), abs=0.01 * peer([0, 0])[0])
    assert density.bandwidth_matrix == approx(peer.covariance, rel=1e-12, abs=0)
    assert density.bandwidth == approx(np.diag(peer.covariance) ** 0.5)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_the_log_has_its_gradient_at_a_bound_and_far_out(dtype, pair):
    x = np.abs(pair[0])
    density, at = jb.kde(x, bandwidth=0.2, bounds=(0, None)), np.array([0, 0.4, 30, 1e4, 1e9])
    gaps = (at[:, None] - np.r_[x, -x]) / 0.2
    logs = special.logsumexp(stats.norm.logpdf(gaps), 1) - np.log(0.2 * len(x))
    slopes = -(special.softmax(-(gaps**2) / 2, 1) * gaps).sum(1) / 0.2
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda z: density.log(z)[0])))
    value, slope = both(np.r_[at, -1].astype(dtype))
    assert value.dtype == dtype
    assert value == approx(np.r_[logs, -np.inf], rel=1e-5)
    assert slope == approx(np.r_[slopes, 0], rel=1e-4, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
def test_gradients_between_two_bounds(kernel, rng, float32):
    density = jb.kde(rng.random(100), kernel=kernel, bandwidth=0.3, bounds=(0, 1))
    slope = jax.jit(jax.grad(lambda z: (density.log(z) + density(z)).sum()))
    around = np.array([0.3999, 0.4001])
    central = np.diff(density.log(around) + density(around))[0] / 2e-4
    assert slope(np.float32([0.4, -1e30, 1e30])) == approx([central, 0, 0], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [1e-3, 1e3])
def test_hundreds_of_columns(spread, rng):
    x, at = rng.normal(0, spread, (300, 768)), rng.normal(0, spread, (10, 768))
    density = jb.kde(x)
    # The nearest of the rows is a little under √2 deviations away in each column.
    assert np.median(density.bandwidth) / spread == approx(1.33, abs=0.07)
    terms = stats.norm.logpdf(at[:, None], x, density.bandwidth).sum(2)
    assert density.log(at) == approx(special.logsumexp(terms, 1) - np.log(300), rel=1e-10)
    with pytest.raises(ValueError, match=r"Use \.log"):
        density(at)


@pytest.mark.slow
@pytest.mark.parametrize(("d", "rho"), [(2, 0.99), (2, 0.999999), (5, 0.9), (60, 0.9)])
@pytest.mark.parametrize("outlier", [0, 1e6])
def test_correlated_columns_are_no_worse_than_scipys(d, rho, outlier, rng):
    law = correlated(d, rho)
    x, at = law.rvs(1000, rng), law.rvs(2000, rng)
    theirs = stats.gaussian_kde(x.T).logpdf(at.T).mean()
    x[0, 0] += outlier
    density = jb.kde(x)
    assert "correlated columns" in str(density)
    assert density.log(at).mean() > theirs - 0.05
    assert jb.kde(x, bandwidth=density.bandwidth_matrix).log(at) == approx(
        density.log(at), abs=1e-6
    )


@pytest.mark.slow
def test_the_covariance_is_followed_only_where_it_helps(rng):
    def correlation(x, **options):
        matrix = jb.kde(x, **options).bandwidth_matrix
        return matrix[0, 1] / (matrix[0, 0] * matrix[1, 1]) ** 0.5

    x = correlated(2, 0.95).rvs(1000, rng)
    assert correlation(x) == approx(0.95, abs=0.02)
    assert correlation(x.round(1)) == approx(0.95, abs=0.02)
    for options in {"bandwidth": "cv_diagonal"}, {"bandwidth": [0.2, 0.3]}, {"kernel": "laplace"}:
        assert correlation(x, **options) == 0
    assert correlation(rng.normal(size=(1000, 2)) + 8 * (rng.random((1000, 1)) < 0.5)) == 0
    # These weights turn independent columns into a normal law with a correlation of 0.95.
    z = rng.normal(size=(5000, 2))
    assert correlation(z, weights=np.exp(-9.5 * (z[:, 0] - z[:, 1]) ** 2)) == approx(0.95, abs=0.02)


@pytest.mark.slow
def test_collinear_columns_give_a_smooth_density(rng):
    x = rng.normal(size=(500, 1)) * [1, -2]
    density = jb.kde(x)
    at, weights = gauss_legendre((-7, 7), (-14, 14))
    assert weights @ density(at) == approx(1, abs=1e-3)
    assert np.isfinite(density.log(at)).all()


@pytest.mark.slow
@pytest.mark.parametrize("width", [0.2, 1.5])
def test_a_correlated_kernel_keeps_its_mass_inside_the_bounds(width, rng):
    x, matrix = rng.random((50, 2)), width**2 * np.array([[1, -0.8], [-0.8, 1]])
    for bounds in itertools.product([(0, 1), (0, None), (None, None)], repeat=2):
        density = jb.kde(x, bandwidth=matrix, bounds=bounds)
        ends = [(-14 * width if a is None else a, b or 1 + 14 * width) for a, b in bounds]
        at, weights = gauss_legendre(*ends)
        exact = density(at)
        assert weights @ exact == approx(1, abs=1e-6)
        assert density(at, "fft") == approx(exact, abs=0.01 * exact.max())


@pytest.mark.slow
def test_the_covariance_is_followed_at_a_bound(rng):
    law = correlated(2, 0.98)
    x, at = (z * np.sign(z[:, 1:]) for z in (law.rvs(2000, rng), law.rvs(2000, rng)))
    density = jb.kde(x, bounds=[None, (0, None)])
    assert 2 * np.maximum(1 - density(at) / (2 * law.pdf(at)), 0).mean() < 0.15
    assert density([0.0, 0.0]) == approx(2 * law.pdf([0, 0]), rel=0.25)


def l1_error(density, law):
    at = law.ppf((np.arange(1000) + 0.5) / 1000)
    return 2 * np.maximum(1 - density(at) / law.pdf(at), 0).mean()


@pytest.mark.parametrize(
    ("law", "bounds"),
    [
        (stats.chi2(1), (0, None)),
        slow(stats.gamma(0.2, scale=1e-6), (0, None)),
        (stats.weibull_max(0.5, loc=5), (None, 5)),
        slow(stats.beta(0.5, 0.5), (0, 1)),
        slow(stats.beta(3, 0.5), (0, 1)),
    ],
)
def test_a_pole_is_followed_far_better_than_by_silvermans_rule(law, bounds, rng):
    x = law.rvs(2000, rng)
    width = 0.9 * min(x.std(), stats.iqr(x) / 1.34) * len(x) ** -0.2
    rule = l1_error(lambda at: reflected("gaussian", at, x, width, *bounds).mean(1), law)
    density = jb.kde(x, bounds=bounds)
    assert l1_error(density, law) < rule / 2
    # The law's quantiles are nodes that crowd towards the pole.
    levels, weights = gauss_legendre((0, 1), nodes=400)
    at = law.ppf(levels[:, 0])
    assert weights @ (density(at) / law.pdf(at)) == approx(1, abs=5e-3)
    at = np.r_[at[::20], [end for end in bounds if end is not None]]
    assert np.exp(density.log(at)) == approx(density(at), rel=1e-9)
    assert density(at[2:-4], "fft") == approx(density(at[2:-4]), rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("law", [stats.expon(), stats.halfnorm(), stats.gamma(3)])
def test_a_finite_density_is_seldom_transformed(law, rng):
    summaries = [str(jb.kde(x, bounds=(0, None))) for x in law.rvs((40, 500), rng)]
    assert sum("pole" in summary for summary in summaries) <= 6  # of which chance gives 1 or 2


@pytest.mark.slow
def test_a_pole_follows_the_weights_and_has_its_gradient(rng, float32):
    x = rng.uniform(size=5000) ** 4  # these weights make the density 1 / (2 √x)
    density = jb.kde(x, weights=x**0.25, bounds=(0, 1))
    assert l1_error(density, stats.beta(0.5, 1)) < 0.08
    at = np.array([1e-3, 0.3])
    central = (density.log(at * 1.0001) - density.log(at * 0.9999)) / (2e-4 * at)
    slope = jax.jit(jax.grad(lambda z: density.log(z).sum()))(np.float32([*at, -1, 1e30]))
    assert slope == approx([*central, 0, 0], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("share", [0.01, 0.7])
@pytest.mark.parametrize("bandwidth", ["cv", slow("rule"), slow(0.3)])
def test_a_column_with_gaps_has_a_density(share, bandwidth, rng):
    x = pd.DataFrame({"v": np.where(rng.random(3000) < share, np.nan, rng.normal(size=3000))})
    density, missing = jb.kde(x, bandwidth=bandwidth), x.v.isna().mean()
    grid = np.linspace(-8, 8, 801)
    values = density(pd.DataFrame({"v": grid}))
    assert np.trapezoid(values, grid) == approx(1 - missing, rel=1e-3)
    assert density(pd.DataFrame({"v": [np.nan]})) == approx([missing], rel=1e-3)
    assert jax.jit(lambda passed: passed(x[:5]))(density) == approx(density(x[:5]))
    assert np.trapezoid(abs(values / (1 - missing) - stats.norm.pdf(grid)), grid) < 0.15


def test_a_table_of_categories_has_its_frequencies(rng):
    x = pd.DataFrame({"a": rng.choice([*"xyz"], 2000, p=[0.7, 0.2, 0.1]), "same": "s"})
    x["b"] = np.where(rng.random(2000) < 0.9, x.a, None)
    shares = x.value_counts(normalize=True, dropna=False)
    density = jb.kde(x)
    assert density(shares.index.to_frame()) == approx(shares.values, abs=0.005)
    assert -np.inf < density.log(x[:1].assign(a="new"))[0] < np.log(1 / 2000)


@pytest.mark.slow
def test_numbers_gaps_and_categories_together_have_their_true_density(rng):
    law, kinds = correlated(2, 0.9), {"p": (0.7, -1), "q": (0.3, 1)}
    kind = rng.choice([*kinds], 3000, p=[0.7, 0.3])
    numbers = law.rvs(3000, rng) + np.where(kind == "p", -1, 1)[:, None]
    numbers[rng.random((3000, 2)) < 0.1] = np.nan
    density = jb.kde(pd.DataFrame({"u": numbers[:, 0], "kind": kind, "v": numbers[:, 1]}))
    assert "correlated columns" in str(density)
    mass = error = 0
    for name, present in itertools.product(kinds, (["u", "v"], ["u"], ["v"], [])):
        (share, mean), d = kinds[name], len(present)
        at, weights = gauss_legendre(*d * [(-7, 7)]) if d else (np.empty((1, 0)), np.ones(1))
        frame = pd.DataFrame(at, columns=present).reindex(columns=["u", "v"]).assign(kind=name)
        truth = share * 0.9**d * 0.1 ** (2 - d) * (correlated(d, 0.9).pdf(at - mean) if d else 1)
        values = density(frame)
        assert np.exp(density.log(frame)) == approx(values)
        assert density(frame, "fft") == approx(values, abs=0.02 * values.max())
        mass, error = mass + weights @ values, error + weights @ abs(values - truth)
    assert mass == approx(1, abs=1e-3)
    assert error < 0.2


def test_categories_that_say_nothing_cost_nothing(rng):
    """Most of the 4⁶ strata have no row."""
    x, at = (
        pd.DataFrame(rng.choice([*"abcd"], (n, 6))).assign(v=rng.normal(size=n))
        for n in (1000, 100)
    )
    truth = stats.norm.logpdf(at.v) - 6 * np.log(4)
    assert (truth - jb.kde(x).log(at)).mean() < 0.15
