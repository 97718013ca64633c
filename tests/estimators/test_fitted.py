"""Fitted functions as pytrees, under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import approx, compilations

import jaxbreg as jb

KINDS = {
    "rulsif": lambda x, y: jb.density_ratio(x, y, method="rulsif"),
    "kde": lambda x, y: jb.kde(x, bandwidth=0.3 * x.std()),
    "kliep": lambda x, y: jb.density_ratio(x, y, method="kliep"),
    "model": lambda x, y: jb.density_ratio(x, y, model=jb.ExpQuadraticRatio()),
    "difference": jb.density_difference,
    "normals": lambda x, y: jb.density_difference(x, y, model=jb.GaussianDifference()),
    "penalised": lambda x, y: jb.penalised_density(x),
}
QUICK = "rulsif", "kde"
each_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in KINDS]
)
AT = np.array([-1.1, 0.2, 0.9, 1.6])


@each_kind
def test_transforms_agree_with_the_eager_values(kind, pair):
    fitted = KINDS[kind](*pair)
    expected = fitted(AT)
    assert type(expected) is np.ndarray
    assert jax.jit(jax.vmap(fitted))(AT)[:, 0] == approx(expected, rel=1e-9)
    slope = jax.jit(jax.grad(lambda at, f: f(at).sum()))
    central = (fitted(AT + 1e-5) - fitted(AT - 1e-5)) / 2e-5
    assert slope(AT, fitted) == approx(central, rel=1e-4, abs=1e-7)
    assert np.isfinite(slope(np.array([-1e300, -60, 1e4, 1e30]), fitted)).all()


@each_kind
def test_float32_tracers_keep_the_digits_of_offset_data(kind, pair, float32):
    # float32 steps by 128 here, so rounding the data's centre would shift it by up to 0.2 sd.
    fitted = KINDS[kind](*(1.7e9 + 50 + 300 * sample for sample in pair))
    at = np.float32(1.7e9 + 128 * np.arange(-1, 3))
    expected = fitted(np.float64(at))
    for traced in jax.jit(fitted)(at), jax.jit(lambda f, at: f(at))(fitted, at):
        assert traced.dtype == np.float32
        assert traced == approx(expected, rel=3e-3, abs=3e-3 * expected.max())
    far = jnp.array([-3e38, 0, 1.8e9, 1e30])
    assert np.isfinite(jax.jit(jax.grad(lambda at: fitted(at).sum()))(far)).all()


def test_concrete_points_under_a_transform_are_read_as_outside_it(pair, float32):
    frame = pd.DataFrame({"when": 1.7e9 + pair[0]})
    density = jb.kde(frame, bandwidth=0.3)
    assert jax.grad(lambda a: a * density(frame[:4]).sum())(1.0) == approx(density(frame[:4]).sum())
    assert jax.jit(lambda: density(frame[:4]))() == approx(density(frame[:4]))


def test_traced_points_of_the_wrong_form_are_named(pair):
    with pytest.raises(ValueError, match=r"shape \(m, 1\)"):
        jax.jit(jb.kde(pair[0], bandwidth=0.3))(np.zeros((3, 2)))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda at: jb.kde(pair[0], bandwidth=0.3)(at, "fft"))(AT)
    with pytest.raises(ValueError, match="fitted to a data frame"):
        jax.jit(jb.kde(pd.DataFrame(dict(zip("ab", pair, strict=True))), bandwidth=0.3))(
            np.zeros((3, 2))
        )


def test_fits_stack_and_new_row_counts_do_not_compile(pair):
    first, second = (jb.kde(x[:n], bandwidth=0.3) for x, n in zip(pair, (700, 900), strict=True))
    both = jax.tree.map(lambda *leaves: np.stack(leaves), first, second)
    expected = first(AT)
    assert jax.jit(jax.vmap(lambda f: f(AT)))(both) == approx([expected, second(AT)])
    with compilations() as seen:
        second(pair[0][:333])
    assert not seen
