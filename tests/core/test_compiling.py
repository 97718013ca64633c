"""What compiles anew, and that it compiles to the right thing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, compilations

import jaxbreg as jb
from jaxbreg.core.numerics.compiling import jit

MATRIX = (np.eye(3) + 0.1) / 3


def squared_norm(matrix, point):
    return jnp.sum((matrix @ point) ** 2)


def test_our_own_programs_are_compiled_safely(rng):
    """jax 0.10.2 miscompiles a sum of products over many rows."""
    rows = rng.normal(size=(40_000, 3))
    found = jit(jax.vmap(squared_norm, (None, 0)))(MATRIX, rows)
    np.testing.assert_allclose(found, np.square(rows @ MATRIX.T).sum(1))


def test_a_users_model_is_right_under_the_users_transforms_too(rng):
    x, y = rng.normal(size=(2, 40_000, 3))
    loss = jb.objective(jb.Logistic(), jb.RatioModel(squared_norm, MATRIX))
    on_x, on_y = (np.square(rows @ MATRIX.T).sum(1) for rows in (x, y))
    expected = np.logaddexp(0, -on_x).mean() + np.logaddexp(0, on_y).mean()
    for call in loss, jax.jit(loss), lambda *a: jax.value_and_grad(loss)(*a)[0]:
        assert call(MATRIX, x, y) == approx(expected, rel=1e-12)


def test_other_row_counts_do_not_compile(pair):
    method = jb.DensityPower(0.1), jb.ExpQuadraticRatio()

    def analyse(x, y):
        fit = jb.fit(*method, x, y)
        assert jb.row_influence(*method, fit, x, y).y.l1.shape == (len(y),)
        return fit.predict(np.asarray(x)[:50]), jb.uncertainty(*method, fit, x, y)

    analyse(*pair)
    on_device = jax.device_put(pair[0][:77]), jax.device_put(pair[1][:901])
    with compilations() as seen:
        analyse(pair[0][:300], pair[1][:999])
        analyse(*on_device)
    assert not seen


def test_an_equal_optimiser_does_not_compile_and_another_does(pair):
    def steps(rate):
        method = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
        return jb.fit(*method, *pair, solver=optax.adam(rate)).steps.item()

    first = steps(0.05)
    with compilations() as seen:
        assert steps(0.05) == first
    assert not seen
    assert steps(0.005) > first


def test_wrapped_optimisers_work_or_say_why_not(pair):
    method = jb.Logistic(), jb.ExpQuadraticRatio()
    fit = jb.fit(*method, *pair, solver=optax.MultiSteps(optax.adam(0.05), 2))
    assert fit.l1 == approx(jb.fit(*method, *pair).l1)
    with pytest.raises(ValueError, match="cannot work on θ as one flat vector"):
        jb.fit(*method, *pair, solver=optax.lookahead(optax.adam(0.05), 5, 0.5))
    with pytest.raises(TypeError, match="such as optax.adam"):
        jb.fit(*method, *pair, solver=optax.adam)
