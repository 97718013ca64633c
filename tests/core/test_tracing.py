"""A user's function is known by what it computes: nothing is stale, and little compiles again."""

import copy
import dataclasses
import gc
import pickle
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, compilations

import jaxbreg as jb
from jaxbreg.core.numerics import compiling
from jaxbreg.core.numerics.tracing import Trace

LOGISTIC, KL = jb.Logistic(), jb.KullbackLeibler()
SETTINGS = types.SimpleNamespace(factor=1.0)


def tilt(theta, point):
    return theta[0] + SETTINGS.factor * theta[1] * point


@pytest.fixture(autouse=True)
def restore_settings():
    yield
    SETTINGS.factor = 1.0


def test_classes_with_like_fields_are_different_trees():
    pairs = [
        (jb.DensityModel(tilt, 1.0), jb.DifferenceModel(tilt, 1.0)),
        (jb.Gamma(0.5), jb.PseudoSpherical(0.5)),
    ]
    for one, other in pairs:
        assert jax.tree.structure(one) != jax.tree.structure(other)


def test_classes_that_a_user_registers_get_their_own_programs():
    """`jax.jit` confuses a few of so many, on jax 0.10.2."""

    def made(number):
        cls = dataclasses.make_dataclass("Law", ["scale"], namespace={"number": number})
        return jax.tree_util.register_dataclass(cls)(1.0)  # noqa: TID251

    scaled = compiling.jit(lambda law: law.number * law.scale)
    assert [scaled(made(number)) for number in range(60)] == list(range(60))


def test_every_kind_of_captured_variable_is_read_afresh(float32):
    table, rows = np.ones(2), np.ones((3, 2), np.float32)

    def helper(row):
        return row

    def fn(row):
        inner = jax.lax.fori_loop(0, 1, lambda _, row: row * looped, helper(row))
        return (inner * table).sum() * cell * SETTINGS.factor

    cell, looped = 1.0, 1.0
    assert jb.map_batch(fn, rows)[0] == 2
    with compilations() as seen:
        cell, SETTINGS.factor, table[0] = 2.0, 3.0, 4.0
        found = np.asarray(jb.map_batch(fn, rows))
    assert found[0] == 30
    assert not seen
    looped, helper = 2.0, jnp.negative  # noqa: F811
    assert jb.map_batch(fn, rows)[0] == -60


def test_a_trace_is_known_by_its_custom_derivative_too():
    def with_slope(slope):
        step = jax.custom_jvp(lambda x: jnp.round(x))
        step.defjvp(lambda primals, tangents: (jnp.round(*primals), slope * tangents[0]))
        return Trace(lambda x: jax.nn.relu(step(x)), jnp.zeros(()))

    assert with_slope(1.0) == with_slope(1.0) != with_slope(2.0)
    assert jax.grad(with_slope(2.0))(1.2) == 2


def test_a_jit_that_is_made_anew_in_each_call_is_known_by_its_steps():
    def bent(x):
        return jnp.piecewise(x, [x < 0], [lambda x: SETTINGS.factor * x, jnp.sin])

    first = Trace(bent, jnp.zeros(()))
    assert Trace(bent, jnp.zeros(())) == first
    SETTINGS.factor = 2.0
    assert Trace(bent, jnp.zeros(())) != first


def test_traces_share_a_copy_of_a_large_array_until_it_changes(float32):
    table = np.ones(100_000)

    def trace():
        return Trace(lambda x: (x * table).sum(), jnp.zeros(()))

    first, second = trace(), trace()
    assert first.constants[0] is second.constants[0]
    table[1] = 2
    assert (first(1.0), trace()(1.0)) == (100_000, 100_001)


def test_copied_and_pickled_fits_stack_with_their_original(pair):
    fit = jb.fit(LOGISTIC, jb.RatioModel(tilt, np.zeros(2)), *pair)
    loaded = pickle.loads(pickle.dumps(fit))
    SETTINGS.factor = 2.0
    fits = jax.tree.map(lambda *parts: jnp.stack(parts), fit, loaded, copy.deepcopy(fit))
    assert fits.predict([1.0]) == approx(np.tile(fit.predict([1.0]), (3, 1)))


def test_wide_integers_in_a_partial_are_refused(float32):
    shifted = jax.tree_util.Partial(jnp.add, np.array([1_700_000_000_000]))
    with pytest.raises(ValueError, match="int32 cannot hold"):
        jb.map_batch(shifted, np.ones(2))


def test_a_fit_follows_its_function_and_keeps_the_one_that_it_fitted(pair):
    model = jb.RatioModel(tilt, np.zeros(2))
    first = jb.fit(LOGISTIC, model, *pair)
    expected = np.exp(first.theta[0] + first.theta[1] * np.arange(3))
    assert pickle.loads(pickle.dumps(first)).predict([0, 1, 2]) == approx(expected)
    first.predict([0.0])
    SETTINGS.factor = 2.0
    with compilations() as seen:
        second = jb.fit(LOGISTIC, model, *pair)
        predictions = first.predict([0, 1, 2]), second.predict([0, 1, 2])
    assert not seen
    assert second.theta[1] == approx(first.theta[1] / 2)
    assert np.array(predictions) == approx([expected, expected])


def test_an_equal_lambda_does_not_compile_and_a_new_penalty_counts(pair):
    def mean(target):
        model = jb.DensityModel(lambda mu, x: -((x - mu) ** 2) / 2, 0.0)
        return jb.fit(jb.Hyvarinen(), model, pair[0], penalty=lambda mu: (mu - target) ** 2 / 2)

    mean(0.0)
    with compilations() as seen:
        found = mean(5.0)
    assert not seen
    assert found.theta == approx((pair[0].mean() + 5) / 2)


def test_an_objective_follows_a_users_score_and_model(float32):
    class Own(jb.Score):
        def data_term(self, g):
            return weight * g.log

        def base_term(self, g):
            return g.value

    class Constant(jb.Model):
        target = jb.Target.RATIO

        def evaluate(self, theta, points):
            return jb.Positive(theta + offsets + 0 * points[:, 0])

        def start(self, bulks):
            return 0 * bulks[0].centre[0]

        def transform(self, theta, frame):
            return theta

    offsets = np.zeros(1)
    own = jb.objective(Own(), Constant())
    square = jb.objective(jb.Bregman(lambda g: weight * g**2), Constant())
    for weight, offset in (1.0, 1.0), (2.0, 1.0), (2.0, 3.0):
        offsets[:], ratio = offset, np.exp(offset)
        assert own(0.0, [0.0], [0.0]) == approx(ratio - weight * offset, rel=1e-5)
        assert square(0.0, [0.0], [0.0]) == approx(weight * (ratio**2 - 2 * ratio), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["cpu", "gpu"])
def test_batches_follow_a_captured_array_and_hold_one_copy(strategy, pair):
    table = np.ones(1000)
    model = jb.RatioModel(lambda t, x: t[0] + (t[1] * x * table).mean(), np.zeros(2))
    x, y = (sample[:200] for sample in pair)

    def slopes():
        fits = jb.fit_batch(LOGISTIC, model, x[None], y[None], strategy=strategy)
        assert max(leaf.size for leaf in jax.tree.leaves(fits)) < len(table)
        draws = jb.bootstrap(LOGISTIC, model, x, y, replicates=2, strategy=strategy)
        swept = jb.sweep(LOGISTIC, model, x, y, penalty=[0.0], folds=2, strategy=strategy)
        errors = jb.uncertainty(LOGISTIC, model, fits, x[None], y[None])
        found = fits.theta, draws.fits.theta, swept.fits.theta, errors.theta_stderr
        return np.concatenate(found)[:, 1]

    before = slopes()
    table *= 2
    with compilations() as seen:
        after = slopes()
    assert not seen
    assert after == approx(before / 2, rel=1e-5)


@pytest.mark.slow
def test_a_function_of_theta_and_an_optimiser_are_read_afresh(pair):
    def of(theta):
        return SETTINGS.factor * theta["mu"]

    x, model = pair[0], jb.Gaussian()
    fit, stalled = jb.fit(KL, model, x), optax.sgd(lambda step: 0.1 * (2 - SETTINGS.factor))
    for SETTINGS.factor in 1.0, 2.0:
        error = jb.uncertainty(KL, model, fit, x, of=of).theta_stderr
        assert error == approx(SETTINGS.factor * x.std() / len(x) ** 0.5, rel=1e-3)
        rows = jb.row_influence(KL, model, fit, x, of=of).x.theta
        assert rows == approx(SETTINGS.factor * (x - x.mean()), abs=1e-6)
        found = jb.fit(KL, model, x, solver=jb.Optax(stalled, 500))
        assert found.converged == (SETTINGS.factor == 1)


@pytest.mark.slow
def test_a_fit_has_derivatives_in_what_its_functions_close_over(pair):
    def mean(shift, target):
        model = jb.DensityModel(lambda mu, x: -((x + shift - mu) ** 2) / 2, 0.0)
        penalty = jax.tree_util.Partial(lambda at, mu: 3 * (mu - at) ** 2 / 2, target)
        return jb.fit(jb.Hyvarinen(), model, pair[0], penalty=penalty).theta

    assert np.array(jax.grad(mean, (0, 1))(1.0, 2.0)) == approx([0.25, 0.75])
    shifts = np.arange(2.0)
    found = jax.jit(jax.vmap(mean, (0, None)))(shifts, 2.0)
    assert found == approx((pair[0].mean() + shifts + 6) / 4)


def test_a_program_that_is_dropped_is_freed(monkeypatch):
    monkeypatch.setattr(compiling, "MAX_PROGRAMS", 2)
    call, kept = compiling.jit(lambda fn, x: fn(x)), []
    for power in range(2, 7):
        trace = Trace(lambda x, power=power: x**power, jnp.zeros(()))
        assert call(trace, 2.0) == 2**power
        kept.append(weakref.ref(trace.program))
    gc.collect()
    assert [program() is not None for program in kept] == [False, False, False, True, True]
