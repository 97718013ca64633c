"""`map_batch` gives what a loop gives."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb
from jaxbreg.batch.cores import Cores
from jaxbreg.batch.map_batch import run_stages

STRATEGIES = pytest.mark.parametrize("strategy", ["cpu", "gpu"])


@STRATEGIES
@pytest.mark.parametrize("count", [1, 37])
def test_pytrees_go_in_and_out(strategy, count, rng):
    xs, scales = rng.normal(size=(count, 50, 2)), rng.random(count)

    def fn(x, given):
        return {"mean": x.mean(0) * given["scale"], "positive": (x > 0).sum()}

    found = jb.map_batch(fn, xs, {"scale": scales}, strategy=strategy)
    assert found["mean"] == approx(xs.mean(1) * scales[:, None])
    assert found["positive"].tolist() == (xs > 0).sum((1, 2)).tolist()


@STRATEGIES
def test_random_keys(strategy):
    def draw(key):
        return jax.random.normal(key, (3,)), jax.random.fold_in(key, 1)

    keys = jax.random.split(jax.random.key(0), 20)
    (found, later), (expected, other) = (
        jb.map_batch(draw, keys, strategy=strategy),
        jax.vmap(draw)(keys),
    )
    assert found == approx(expected)
    assert (later == other).all()


def test_samples_of_unequal_sizes_and_fits(rng):
    xs = [rng.normal(size=n) for n in (30, 200, 71)]
    fits = jb.map_batch(lambda x: jb.fit(jb.KullbackLeibler(), jb.Gaussian(), x), xs)
    assert fits.theta["mu"] == approx([x.mean() for x in xs])


def test_under_transforms_and_the_callers_settings(rng):
    xs = rng.normal(size=(5, 9))
    slope = jax.jit(jax.grad(lambda s: jb.map_batch(lambda x: jnp.sum(s * x), xs).sum()))(1.0)
    assert slope == approx(xs.sum())
    with jax.enable_x64(False):
        assert jb.map_batch(jnp.sum, xs).dtype == np.float32
    with pytest.raises(ValueError, match="rank_promotion"):
        jb.map_batch(lambda x: x[None] + x, xs)


@pytest.mark.parametrize(
    "arguments", [(np.ones(3), np.ones(4)), (np.ones(3), 2.0), (np.ones(0),), ()]
)
def test_arguments_need_the_same_replicates(arguments):
    with pytest.raises(ValueError, match="same number of replicates"):
        jb.map_batch(lambda *_: 0, *arguments)


def test_data_that_float32_would_blur_is_refused(rng, float32):
    with pytest.raises(ValueError, match="cannot resolve the data"):
        jb.map_batch(jnp.std, 1.7e9 + rng.normal(size=(3, 50)))


def test_under_a_mesh_with_explicit_axes(rng):
    mesh, xs = jax.make_mesh((3,), ("all",)), rng.normal(size=(6, 4))
    sharded = jax.device_put(xs, jax.NamedSharding(mesh, jax.P("all")))
    assert np.asarray(jax.jit(lambda xs: jb.map_batch(jnp.sum, xs))(sharded)) == approx(xs.sum(1))
    with jax.set_mesh(mesh):
        ones = jnp.ones(4)
        assert np.asarray(jb.map_batch(lambda x: x @ ones, sharded)) == approx(xs.sum(1))
        model = jb.RatioModel(lambda t, x: t * x * ones[0] - t * t / 2, 0.0)
        assert np.asarray(jb.fit(jb.Logistic(), model, xs[0], xs[0]).l1) == approx(0, abs=1e-9)


def test_under_a_mesh_a_captured_array_is_read_afresh(float32):
    weights = np.ones(2)
    with jax.set_mesh(jax.make_mesh((3,), ("all",))):
        for weights[0] in 1, 5:
            found = jb.map_batch(lambda row: row @ weights, np.ones((3, 2)))
            assert np.asarray(found) == approx(3 * [weights.sum()])


def test_integers_that_would_wrap_are_refused(float32):
    times = np.array([[1_700_000_000_000, 5]])
    for argument in times, {"a": times[0]}, list(times), times.astype(np.uint64):
        with pytest.raises(ValueError, match="cannot hold 1700000000000"):
            jb.map_batch(lambda row: row, argument)
    with pytest.raises(ValueError, match="cannot hold 1700000000000"):
        jb.objective(jb.Logistic(), jb.RatioModel(jnp.dot, times[0]))(times[0], times, times)
    assert jb.map_batch(jnp.max, times // 1000)[0] == 1_700_000_000


@STRATEGIES
def test_debug_nans_sees_the_results_and_not_the_unused_slots(strategy):
    with jax.debug_nans(True):
        assert jb.map_batch(lambda x: x / x, np.ones(5), strategy=strategy) == approx(np.ones(5))
        with pytest.raises(FloatingPointError, match="in replicate 2"):
            jb.map_batch(lambda x: x / x, np.arange(5.0) - 2, strategy=strategy)


INDEPENDENT_FACTORISATIONS = """
import jax.numpy as jnp, numpy as np, jaxbreg as jb

def largest(a, xp):
    return xp.linalg.eigh(a @ a.mT)[0][..., -1] + xp.linalg.eigh(a.mT @ a + 1)[0][..., -1]

a = np.random.default_rng(0).normal(size=(16, 4, 200, 200)).astype(np.float32)
np.testing.assert_allclose(jb.map_batch(lambda a: largest(a, jnp), a), largest(a, np), rtol=1e-4)
"""


def test_independent_batches_of_matrices_do_not_hang():
    """A hang cannot be interrupted, so it would be another process's."""
    subprocess.run([sys.executable, "-c", INDEPENDENT_FACTORISATIONS], check=True, timeout=300)


def test_batches_of_matrices_are_factored_inside_branches_and_loops():
    a = np.random.default_rng(0).normal(size=(5, 2, 3, 6, 6)) + 6 * np.eye(6)

    def inverted_twice(a):
        return jax.lax.fori_loop(0, 2, lambda _, a: jnp.linalg.inv(a), a)

    def factors(a):
        a = jax.lax.cond(a.sum() > 0, inverted_twice, jnp.zeros_like, a)
        return jnp.linalg.cholesky(a @ a.mT), jnp.linalg.svdvals(a), jnp.abs(jnp.linalg.qr(a)[0])

    expected = np.linalg.cholesky(a @ a.mT), np.linalg.svdvals(a), np.abs(np.linalg.qr(a)[0])
    for actual, truth in zip(jb.map_batch(factors, a), expected, strict=True):
        np.testing.assert_allclose(actual, truth, atol=1e-4)


def test_a_batch_is_traced_again_under_another_setting():
    """Its stages are kept from call to call, but not across a change that JAX's traces can see."""
    stage = jax.tree_util.Partial(lambda workers, active, rows: rows + jnp.arange(3.0))
    run = partial(run_stages, Cores(2), [stage], np.ones((2, 3), np.float32), np.arange(2))
    with jax.numpy_rank_promotion("allow"):
        assert run().tolist() == 2 * [[1, 2, 3]]
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        run()
