"""jax 0.10.2 miscompiles a sum of products over many rows. A user's model must not suffer."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import approx

import jaxbreg as jb
from jaxbreg.core.compiling import jit

MATRIX = (np.eye(3) + 0.1) / 3


def squared_norm(matrix, point):
    return jnp.sum((matrix @ point) ** 2)


def test_our_own_programs_are_compiled_safely(rng):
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
