"""Each score's value on each target, against its definition."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow
from scipy import stats

import jaxbreg as jb

GRID, SPACING = np.linspace(-25, 25, 10_001, retstep=True)
X, Y = np.array([-0.4, 0.3, 1.9]), np.array([0.1, 1.2, 2.5, -1.0])
TWO_NORMALS = {"mu1": -0.3, "mu2": 0.9, "sigma1": 0.4, "sigma2": 1.5}


def two_normals(x):
    return stats.norm.pdf(x, -0.3, 0.4) - stats.norm.pdf(x, 0.9, 1.5)


# Nodes that a user gives compile far sooner than the search for ours.
NODES = GRID, np.full_like(GRID, SPACING)
# A model, a θ, and the same function in NumPy.
TARGETS = {
    "difference": (jb.GaussianDifference(), TWO_NORMALS, two_normals),
    "scaled": (
        jb.Scaled(jb.GaussianDifference()),
        TWO_NORMALS | {"scale": 0.7},
        lambda x: 0.7 * two_normals(x),
    ),
    "density": (jb.Gaussian(), {"mu": 0.2, "sigma": 0.9}, stats.norm(0.2, 0.9).pdf),
    "ratio": (
        jb.ExpQuadraticRatio(),
        {"t0": 0.1, "t1": -0.5, "t2": 0.2},
        lambda x: np.exp(0.1 - 0.5 * x + 0.2 * x * x),
    ),
    "own ratio": (jb.RatioModel(lambda t, x: t * x, 0.0), -0.5, lambda x: np.exp(-0.5 * x)),
    "own density": (
        jb.DensityModel(lambda t, x: jax.scipy.stats.logistic.logpdf(x, 0, t), 1.0, NODES),
        0.6,
        stats.logistic(0, 0.6).pdf,
    ),
    "own difference": (
        jb.DifferenceModel(lambda t, x: t * x * jnp.exp(-x * x), 1.0, NODES),
        0.6,
        lambda x: 0.6 * x * np.exp(-x * x),
    ),
}
SIGNED = ["difference", "scaled", "own difference"]
POSITIVE = [name for name in TARGETS if name not in SIGNED]


def integrals(target, data_term, base_term):
    """∫ data_term(g) f dλ and ∫ base_term(g) dλ."""
    g = TARGETS[target][2]
    data = data_term(g(X)).mean() - (data_term(g(Y)).mean() if target in SIGNED else 0)
    return data, base_term(g(Y)).mean() if "ratio" in target else base_term(g(GRID)).sum() * SPACING


def value(score, target):
    model, theta, _ = TARGETS[target]
    return jb.objective(score, model)(theta, X, None if "density" in target else Y)


@pytest.mark.parametrize("target", TARGETS)
def test_power_scores(target):
    alpha = 3 if target in SIGNED else 0.5
    data, base = integrals(target, lambda g: g**alpha, lambda g: g ** (1 + alpha))
    assert value(jb.DensityPower(alpha), target) == approx(alpha * base - (1 + alpha) * data)
    assert value(jb.Tsallis(1 + alpha), target) == approx(alpha * base - (1 + alpha) * data)
    if not TARGETS[target][0].has_scale:
        spherical = -data / base ** (alpha / (1 + alpha))
        assert value(jb.PseudoSpherical(alpha), target) == approx(spherical)
        if data > 0:
            assert value(jb.Gamma(alpha), target) == approx(-np.log(-spherical))


@pytest.mark.parametrize(
    ("target", "score"),
    [("own density", jb.DensityPower(0.5)), ("own difference", jb.Bregman(jnp.cosh))],
)
def test_our_nodes_give_what_a_fine_grid_does(target, score):
    model, theta, _ = TARGETS[target]
    loss = jb.objective(score, dataclasses.replace(model, quadrature=None))
    assert loss(theta, *[X, Y][: model.target.samples]) == approx(value(score, target))


@pytest.mark.parametrize("target", SIGNED)
def test_a_users_potential_on_a_difference(target):
    data, base = integrals(target, np.sinh, lambda g: g * np.sinh(g) - np.cosh(g) + 1)
    assert value(jb.Bregman(jnp.cosh), target) == approx(base - data)


@pytest.mark.parametrize("target", POSITIVE)
def test_log_scores_and_their_potentials(target):
    data, base = integrals(target, lambda g: np.log(g) + 1, lambda g: g)
    for score in jb.KullbackLeibler(), jb.Bregman(lambda g: g * jnp.log(g)):
        assert value(score, target) == approx(base - data)
    data, base = integrals(target, lambda g: np.log(g / (1 + g)), np.log1p)
    for score in jb.Logistic(), jb.Bregman(lambda g: g * jnp.log(g) - (1 + g) * jnp.log1p(g)):
        assert value(score, target) == approx(base - data)


@pytest.mark.parametrize("d", [2, 3])
def test_quadrature_agrees_with_the_closed_form_in_several_dimensions(d, rng):
    theta = {"mu1": np.zeros(d), "mu2": np.ones(d), "cov1": np.eye(d), "cov2": np.eye(d) + 0.5}
    x, y = rng.normal(size=(2, 5, d))
    closed, numerical = (
        jb.objective(score, jb.GaussianDifference())(theta, x, y)
        for score in (jb.DensityPower(1), jb.Bregman(jnp.square))
    )
    assert numerical == approx(closed, rel=1e-7)


@pytest.mark.parametrize("dtype", [np.float32, slow(np.float64)])
@pytest.mark.parametrize(
    ("built_in", "potential"),
    [(jb.DensityPower(0.5), lambda g: g**1.5), (jb.KullbackLeibler(), lambda g: g * jnp.log(g))],
)
def test_far_outliers_leave_a_potentials_hessian_right(built_in, potential, dtype):
    x = np.array([0.0, 1.0, 60.0], dtype)
    theta = {"mu": dtype(0.2), "sigma": dtype(0.9)}
    expected, found = (
        jax.tree.leaves(jax.jit(jax.hessian(jb.objective(score, jb.Gaussian())))(theta, x))
        for score in (built_in, jb.Bregman(potential))
    )
    assert np.array(found) == approx(np.array(expected), rel=1e-3)


def test_logistic_score_survives_huge_ratios_in_float32(float32):
    loss = jb.objective(jb.Logistic(), jb.ExpQuadraticRatio())
    assert loss({"t0": 0, "t1": 1, "t2": 0}, [-200.0], [300.0]) == approx(500)


def test_alpha_can_be_traced_for_positive_models():
    alphas = [0.3, 1.0, 2.0]
    for target in "ratio", "density":
        traced = jax.vmap(lambda a, t=target: value(jb.DensityPower(a), t))(jnp.array(alphas))
        np.testing.assert_allclose(traced, [value(jb.DensityPower(a), target) for a in alphas])


def test_a_penalty_is_added():
    model, theta, _ = TARGETS["ratio"]
    plain = value(jb.Logistic(), "ratio")
    ridge = jb.objective(jb.Logistic(), model, penalty=2.0)(theta, X, Y)
    own = jb.objective(jb.Logistic(), model, penalty=lambda theta: theta["t1"] ** 4)(theta, X, Y)
    assert [ridge - plain, own - plain] == approx([0.1**2 + 0.5**2 + 0.2**2, 0.5**4])


@pytest.mark.parametrize(
    ("score", "model", "reason"),
    [
        (jb.KullbackLeibler(), jb.GaussianDifference(), "negative in places"),
        (jb.Logistic(), jb.Scaled(jb.GaussianDifference()), "negative in places"),
        (jb.Bregman(lambda g: g * jnp.log(g)), jb.GaussianDifference(), "negative in places"),
        (jb.DensityPower(2), jb.GaussianDifference(), "odd integer"),
        (jb.Tsallis(1.5), jb.GaussianDifference(), "odd integer"),
        (jb.PseudoSpherical(1), jb.Scaled(jb.GaussianDifference()), "free scale"),
        (jb.Gamma(0.5), jb.ExpQuadraticRatio(), "free scale"),
    ],
)
def test_invalid_pairings_say_why(score, model, reason):
    with pytest.raises(ValueError, match=reason):
        jb.objective(score, model)
    with pytest.raises(ValueError, match=reason):
        jb.fit(score, model, X, Y)


def test_invalid_scores_and_models_say_why(rng):
    for make in lambda: jb.DensityPower(0), lambda: jb.Gamma(np.nan), lambda: jb.Tsallis(1):
        with pytest.raises(ValueError, match="above"):
            make()
    with pytest.raises(ValueError, match="free scale already"):
        jb.Scaled(jb.ExpQuadraticRatio())
    with pytest.raises(ValueError, match="stops at 20 columns"):
        jb.fit(
            jb.KullbackLeibler(), jb.DensityModel(jnp.dot, np.ones(21)), rng.normal(size=(30, 21))
        )


def test_a_constant_in_the_potential_does_not_swamp_a_wide_density(float32):
    theta = {key: 1e4 * value for key, value in TWO_NORMALS.items()}
    cosh, half_square = (
        jb.objective(jb.Bregman(potential), jb.GaussianDifference())(theta, 1e4 * X, 1e4 * Y)
        for potential in (jnp.cosh, lambda g: g * g / 2)
    )
    assert cosh == approx(half_square, rel=1e-3)


@pytest.mark.parametrize("parent", [jb.DensityPower, jb.Tsallis, jb.PseudoSpherical, jb.Gamma])
def test_a_power_score_can_have_a_subclass_with_more_fields(parent):
    @dataclasses.dataclass(frozen=True)
    class Weighted(parent):
        label: str = "mine"
        weight: jax.Array = None

        def combine(self, data, base):
            return self.weight * super().combine(data, base)

    def loss(score):
        return jb.objective(score, jb.Gaussian())({"mu": 0.0, "sigma": 1.0}, X)

    score = Weighted(2, weight=jnp.asarray(3.0))
    assert loss(score) == approx(3 * loss(parent(2)))
    other = jax.jit(score.with_alpha)(0.5)
    assert (other.alpha, other.label, other.weight) == (0.5, "mine", 3)
