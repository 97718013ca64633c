"""What every valid pair of a score and a model promises."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Tilt, approx, compilations, slow
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from scipy import stats
from sklearn.linear_model import LogisticRegression

import jaxbreg as jb

Z = np.linspace(-9, 9, 301)
Q = stats.norm.pdf(Z, 0, 1.5) / stats.norm.pdf(Z, 0, 1.5).sum()
CENTRES = np.array([-1.0, 0.3, 1.0])
KERNELS = np.exp(-((Z[:, None] - CENTRES) ** 2) / 2) @ [0.5, -0.2, 0.3]
NARROW, SHIFTED = stats.norm.pdf(Z, 0.3, 0.9), stats.norm.pdf(Z, 1, 1.2)


def ratio(values):
    return Q * values, Q


def difference(values):
    return Q + values * (Z[1] - Z[0]), Q


ONE = {"mu": 0.3, "sigma": 0.9}
TWO = {"mu1": 0.3, "mu2": 1.0, "sigma1": 0.9, "sigma2": 1.2}
WEIGHTS = np.array([0.5, -0.2, 0.3])
TILT = np.exp(0.3 * Z - 0.2 * Z**2)
# Each model, a θ, and the weights on Z of laws for which that θ is the truth.
MODELS = {
    "Gaussian": (jb.Gaussian(), ONE, [NARROW]),
    "Scaled density": (jb.Scaled(jb.Gaussian()), ONE | {"scale": 1.0}, [NARROW]),
    "DensityModel": (jb.DensityModel(lambda t, x: norm.logpdf(x, t, 0.9), 0.0), 0.3, [NARROW]),
    "GaussianDifference": (jb.GaussianDifference(), TWO, [NARROW, SHIFTED]),
    "Scaled difference": (
        jb.Scaled(jb.GaussianDifference()),
        TWO | {"scale": 0.5},
        difference((NARROW - SHIFTED) / 2),
    ),
    "DifferenceModel": (
        jb.DifferenceModel(lambda t, x: norm.pdf(x, t, 0.9) - norm.pdf(x, 1, 1.2), 0.0),
        0.3,
        [NARROW, SHIFTED],
    ),
    "KernelDifference": (
        jb.KernelDifference(CENTRES, 1.0),
        {"weights": WEIGHTS},
        difference(stats.norm.pdf(Z[:, None], CENTRES) @ (WEIGHTS - WEIGHTS.mean())),
    ),
    "ExpQuadraticRatio": (
        jb.ExpQuadraticRatio(),
        {"t0": -np.log(Q @ TILT), "t1": 0.3, "t2": -0.2},
        ratio(TILT),
    ),
    "RatioModel": (
        jb.RatioModel(lambda t, x: norm.logpdf(x, t, 0.9) - norm.logpdf(x, 0, 1.5), 0.0),
        0.3,
        [NARROW, Q],
    ),
    "KernelRatio": (
        jb.KernelRatio(CENTRES, 1.0),
        {"offset": -np.log(Q @ np.exp(KERNELS)), "weights": WEIGHTS},
        ratio(np.exp(KERNELS)),
    ),
    "linear KernelRatio": (
        jb.KernelRatio(CENTRES, 1.0, linear=True),
        {"offset": -Q @ KERNELS, "weights": WEIGHTS},
        ratio(1 + KERNELS - Q @ KERNELS),
    ),
}
TWO_NORMALS = "GaussianDifference", "Scaled difference"
SCORES = [
    *(jb.DensityPower(1), jb.Tsallis(4), jb.PseudoSpherical(1), jb.Gamma(1)),
    *(jb.KullbackLeibler(), jb.Logistic(), jb.Brier(), jb.Bregman(lambda g: g**2 + g**4)),
]


def is_valid(score, model):
    """As the table in docs/maths.md has it."""
    needs_log = isinstance(score, jb.KullbackLeibler | jb.Logistic | jb.Brier)
    blind = isinstance(score, jb.PseudoSpherical | jb.Gamma)
    return not (needs_log and model.signed) and not (blind and model.has_scale)


def with_quadrature(model):
    """A user's model with nodes of its own, which compile far sooner than the search for ours."""
    if not hasattr(model, "quadrature"):
        return model
    return dataclasses.replace(model, quadrature=(Z, np.full_like(Z, Z[1] - Z[0])))


@pytest.mark.parametrize("name", [slow(name) if name in TWO_NORMALS else name for name in MODELS])
def test_every_pair(name):
    """All of a model's scores share one program, in float32 although x64 is on."""
    model, theta, laws = MODELS[name]
    for score in itertools.filterfalse(lambda score: is_valid(score, model), SCORES):
        with pytest.raises(ValueError, match="negative in places|free scale"):
            jb.objective(score, model)
    first, *rest = (score for score in SCORES if is_valid(score, model))
    losses = [jb.objective(first, model), *(jb.objective(s, with_quadrature(model)) for s in rest)]
    samples = [jb.Sample(np.float32(Z), np.float32(weights)) for weights in laws]
    truth, unravel = ravel_pytree(jax.tree.map(np.float32, theta))
    nearby = np.float32(
        np.asarray(truth) + np.vstack([0 * truth, *(s * np.eye(len(truth)) for s in (0.04, -0.04))])
    )

    @jax.jit
    @jax.vmap
    def evaluate(flat):
        found = [jax.value_and_grad(lambda at, f=f: f(unravel(at), *samples))(flat) for f in losses]
        return jax.tree.map(lambda *parts: jnp.stack(parts), *found)

    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        values, gradients = map(np.asarray, evaluate(nearby))
    assert values.dtype == gradients.dtype == np.float32
    assert (values[1:] > values[:1]).all()
    assert (np.abs(gradients[0]).max(1) < 0.03 * np.abs(gradients[1:]).max((0, 2))).all()
    # The trapezoid rule on the gradients gives the change in the value.
    up, down = (slice(1 + k * len(truth), 1 + (k + 1) * len(truth)) for k in (0, 1))
    slopes = np.einsum("isi->is", gradients[up])
    assert values[up] - values[0] == approx(0.02 * slopes, rel=0.25)
    assert np.einsum("isi->is", gradients[down]).max() < 0
    # Other values of θ and of the samples are not traced again.
    with compilations() as seen:
        for change in 0, 1:
            moved = (jb.Sample(s.points + change, s.weights) for s in samples)
            losses[0](unravel(nearby[change]), *moved)
    assert seen.count("jit(_loss)") <= 1


def test_a_fit_keeps_the_contract_too(pair):
    x, y = np.float32(pair)

    def l1(alpha, shift):
        return jb.fit(jb.DensityPower(alpha), jb.ExpQuadraticRatio(), x + shift, y).l1

    with jax.numpy_dtype_promotion("strict"), jax.checking_leaks():
        slopes = jax.jit(jax.vmap(jax.grad(l1, 1), (0, None)))(
            np.float32([0.1, 0.2]), np.float32(0)
        )
    assert slopes.dtype == np.float32

    def by_refitting(alpha, h=1e-5):
        ends = (
            jb.fit(jb.DensityPower(alpha), jb.ExpQuadraticRatio(), pair[0] + s, pair[1])
            for s in (h, -h)
        )
        return np.subtract(*(fit.l1 for fit in ends)) / (2 * h)

    assert slopes == approx([by_refitting(0.1), by_refitting(0.2)], rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("score", "model"),
    [(jb.DensityPower(1), jb.GaussianDifference()), (jb.DensityPower(0.1), jb.ExpQuadraticRatio())],
)
def test_random_maps_orders_and_integer_weights(score, model, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0, rng.uniform(0.7, 1), 1000), rng.normal(rng.uniform(0.5, 1.5), 1, 1000)
    counts = rng.multinomial(1000, np.full(1000, 1e-3))
    repeated = jb.fit(score, model, np.repeat(x, counts), y)
    weighted = jb.fit(score, model, jb.Sample(x, counts), y)
    assert repeated.converged
    assert ravel_pytree(weighted.theta)[0] == approx(ravel_pytree(repeated.theta)[0], abs=1e-6)
    slope, shift = rng.choice([-1, 1]) * 10 ** rng.uniform(-5, 5), rng.normal(0, 100)
    moved = (slope * (rng.permutation(sample) + shift) for sample in (np.repeat(x, counts), y))
    assert jb.fit(score, model, *moved).l1 == approx(repeated.l1)


class Hellinger(jb.Score):
    """As in the docs, which leave out the decorator."""

    def data_term(self, g):
        return -g.power(-0.5)

    def base_term(self, g):
        return g.power(0.5)


@jax.tree_util.register_static
class DecoratedHellinger(Hellinger):
    pass


@jax.tree_util.register_static
class DecoratedTilt(Tilt):
    pass


class Power(jb.Score):
    """The density-power score, with an attribute that follows from its α."""

    def __init__(self, alpha):
        self.alpha, self.higher = alpha, 1 + alpha

    def data_term(self, g):
        return g.power(self.alpha) / self.alpha

    def base_term(self, g):
        return g.power(self.higher) / self.higher


# Every score and every model appears.
PAIRS = [
    (jb.Gamma(0.5), "Gaussian"),
    (jb.DensityPower(0.5), "Scaled density"),
    (jb.KullbackLeibler(), "DensityModel"),
    (jb.DensityPower(3), "GaussianDifference"),
    (jb.Tsallis(2), "Scaled difference"),
    (jb.Bregman(jnp.cosh), "DifferenceModel"),
    (jb.DensityPower(1), "KernelDifference"),
    (DecoratedHellinger(), "ExpQuadraticRatio"),
    (jb.PseudoSpherical(0.3), "RatioModel"),
    (jb.Logistic(), "KernelRatio"),
    (jb.Brier(), "KernelRatio"),
    (jb.DensityPower(1), "linear KernelRatio"),
    (Hellinger(), Tilt),
    (Power(0.2), DecoratedTilt),
]


@pytest.mark.slow
@pytest.mark.parametrize(("score", "name"), PAIRS, ids=[str(name) for _, name in PAIRS])
def test_every_route_gives_one_answer(score, name, rng):
    """Each call gets a new instance of a user's model."""

    def model():
        return MODELS[name][0] if name in MODELS else name()

    def flat(fit):
        return np.asarray(ravel_pytree(fit.theta)[0])

    ridge = {"penalty": 1e-4}
    data = rng.normal([[[0.3]], [[1.2]]], [[[0.9]], [[1.2]]], (2, 2, 500))[: model().target.samples]
    x, *others = data[:, 0]
    fit = jb.fit(score, model(), x, *others, **ridge)
    assert fit.status == jb.Status.CONVERGED
    slopes = jax.grad(jb.objective(score, model(), **ridge))(fit.theta, x, *others)
    assert ravel_pytree(slopes)[0] == approx(0, abs=1e-7)

    for strategy in "cpu", "gpu":
        fits = jb.fit_batch(score, model(), *data, strategy=strategy, **ridge)
        assert flat(fits[0]) == approx(flat(fit), abs=1e-6)
    swept = jb.sweep(score, model(), x, *others, penalty=[1e-4])
    assert flat(swept.fits[swept.best]) == approx(flat(fit), abs=1e-6)

    def refit(weights):
        found = jb.fit(score, model(), jb.Sample(x, weights), *others, **ridge)
        return ravel_pytree(found.theta)[0][-1]

    # Row 0's influence is the derivative along this change of the weights.
    weights, way = np.full(500, 1 / 500), np.eye(500)[0] - 1 / 500
    expected = (refit(weights + 1e-5 * way) - refit(weights - 1e-5 * way)) / 2e-5
    gradient = jax.jit(jax.grad(refit))(weights)
    assert gradient @ way == approx(expected, rel=1e-4)
    found = jb.influence(score, model(), fit, x, *others, z_p=x[0], **ridge)
    assert ravel_pytree(found.theta)[0][-1] == approx(expected, rel=1e-4)

    # With no error from y, the standard error is the spread of those influences.
    exact = [jb.Sample(y, size=1e30) for y in others]
    errors = jb.uncertainty(score, model(), fit, x, *exact, **ridge)
    assert ravel_pytree(errors.theta_stderr)[0][-1] == approx(np.std(gradient) / 500**0.5, rel=1e-5)


def wiggle(theta, row):
    return theta[0] * row[0] + theta[1] * jnp.sin(row[1])


def waiting(theta, x, y):
    return x @ theta - jnp.exp(x @ theta) * y


ON_ONE_TABLE = {
    "normal": (jb.Gamma(0.5), jb.GLM("normal")),
    "logistic": (jb.Brier(), jb.GLM("logistic")),
    "poisson": (jb.DensityPower(0.5), jb.Scaled(jb.GLM("poisson"))),
    "gamma": (Power(0.2), jb.GLM("gamma")),
    "own": (jb.PseudoSpherical(0.3), jb.ConditionalModel(waiting, np.zeros(2), support=(0, None))),
    "Riesz": (
        jb.DensityPower(1),
        jb.RieszModel(wiggle, np.zeros(2), lambda g, row: jax.grad(g)(row).sum()),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_ONE_TABLE)
def test_every_route_takes_a_row_of_one_table_for_one_observation(name, rng):
    (score, model), ridge = ON_ONE_TABLE[name], {"penalty": 1e-4}
    xs, ys = rng.normal(size=(2, 300, 2)), rng.gamma(2, 3, (2, 300))
    responses = {"logistic": [1.0 * (ys > 5)], "poisson": [ys.round()], "Riesz": []}.get(name, [ys])
    x, *y = (part[0] for part in (xs, *responses))

    def flat(theta):
        return ravel_pytree(theta)[0]

    fit = jb.fit(score, model, x, *y, **ridge)
    assert fit.status == jb.Status.CONVERGED
    assert flat(jax.grad(jb.objective(score, model, **ridge))(fit.theta, x, *y)) == approx(
        0, abs=1e-7
    )
    for strategy in "cpu", "gpu":
        fits = jb.fit_batch(score, model, xs, *responses, strategy=strategy, **ridge)
        assert flat(fits[0].theta) == approx(flat(fit.theta), abs=1e-6)

    def refit(weights):
        return flat(jb.fit(score, model, jb.Sample(x, weights), *y, **ridge).theta)[0]

    weights, way = np.full(300, 1 / 300), np.eye(300)[0] - 1 / 300
    expected = (refit(weights + 1e-5 * way) - refit(weights - 1e-5 * way)) / 2e-5
    with jax.numpy_dtype_promotion("strict"):
        gradient = jax.jit(jax.grad(refit))(weights)
    assert gradient @ way == approx(expected, rel=1e-4)
    outlier = dict(zip(("z_p", "z_q"), (part[0] for part in (x, *y)), strict=False))
    found = jb.influence(score, model, fit, x, *y, **outlier, **ridge)
    assert flat(found.theta)[0] == approx(expected, rel=1e-4)
    errors = jb.uncertainty(score, model, fit, x, *y, **ridge)
    assert flat(errors.theta_stderr)[0] == approx(np.std(gradient) / 300**0.5, rel=1e-5)


@pytest.mark.slow
def test_a_users_alpha_can_be_swept(pair):
    found = jb.sweep(Power(1.0), Tilt(), *pair, alpha=[0.1, 0.3])
    alone = jb.fit(jb.DensityPower(0.3), Tilt(), *pair)
    assert found.fits.l1[1] == approx(alone.l1)
    assert jb.uncertainty(jb.DensityPower(0.3), Tilt(), alone, *pair).status == jb.Status.CONVERGED
    with pytest.raises(ValueError, match="The fit is of Tilt"):
        jb.uncertainty(jb.DensityPower(0.3), jb.ExpQuadraticRatio(), alone, *pair)


def test_a_model_without_a_transform_is_solved_in_the_units_of_the_data(pair):
    class Untransformed(jb.Model):
        target, evaluate, start = Tilt.target, Tilt.evaluate, Tilt.start

    x, y = 2 * np.array(pair) + 1
    fit = jb.fit(jb.Logistic(), Untransformed(), x, y)
    peer = LogisticRegression(C=1e12, tol=1e-12).fit(np.r_[x, y][:, None], np.arange(2000) < 1000)
    assert [fit.theta["a"], *fit.theta["b"]] == approx([*peer.intercept_, *peer.coef_[0]], rel=1e-5)


def test_subclasses_are_pytrees_that_compare_by_value():
    assert Power(0.2) == Power(0.2) != Power(0.3)
    assert hash(Tilt()) == hash(Tilt())
    slope = jax.grad(lambda score: score.higher**2)(Power(jnp.asarray(0.5)))
    assert (slope.alpha, slope.higher) == (0, 3)


def test_a_scaled_model_keeps_its_nature(pair):
    def layer(theta, x):
        return jnp.tanh(x - jnp.linspace(-3, 3, 60)) @ theta["out"]

    network = jb.Scaled(jb.RatioModel(layer, {"out": np.zeros(60)}))
    assert jb.fit(jb.Logistic(), network, *pair).status == jb.Status.STOPPED_EARLY


@pytest.mark.parametrize("static", [False, True])
def test_a_new_model_never_gets_an_earlier_ones_program(static, pair):
    class Settings:
        pass

    class Stretched(Tilt):
        __slots__ = ("settings",)

        def __init__(self, settings):
            self.settings = settings

        def evaluate(self, theta, points):
            return super().evaluate(theta, self.settings.factor * points)

    if static:
        jax.tree_util.register_static(Stretched)
    settings, theta = Settings(), {"a": 0.0, "b": np.ones(1)}
    for settings.factor in 1, 2:
        found = jb.objective(jb.KullbackLeibler(), Stretched(settings))(theta, *pair)
        x, y = settings.factor * np.array(pair)
        assert found == approx(np.exp(y).mean() - x.mean() - 1)


def test_a_subclass_is_fitted_as_it_evaluates(pair):
    class Halved(jb.ExpQuadraticRatio):
        def evaluate(self, theta, points):
            return jb.Positive(super().evaluate(theta, points).log / 2)

    own, parent = (jb.fit(jb.Logistic(), kind(), *pair) for kind in (Halved, jb.ExpQuadraticRatio))
    assert (own.l1, own.theta["t1"]) == approx([parent.l1, 2 * parent.theta["t1"]])


def test_an_alpha_that_cannot_be_replaced_is_refused(pair):
    class Hidden(Power):
        def __init__(self, alpha, extra=0):
            self.alpha, self.higher = alpha, 1 + alpha + extra

    with pytest.raises(ValueError, match="attribute of the same name"):
        jb.sweep(Hidden(0.5, extra=1), Tilt(), *pair, alpha=[0.1])
