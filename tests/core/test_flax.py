"""Flax NNX modules as ratio models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx

import jaxbreg as jb

# Flax uses private parts of JAX, and trails its releases: 0.12.12 does not import on jax 0.12.2.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(1, 32, rngs=rngs), nnx.Linear(32, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, deterministic=True, rngs=rngs)  # holds a key and a count

    def __call__(self, point):
        return self.last(self.dropout(nnx.silu(self.first(jnp.atleast_1d(point)))))


@pytest.mark.slow
def test_a_module_with_state_is_trained(pair):
    score, model = jb.DensityPower(1), jb.RatioModel(Network.__call__, Network(nnx.Rngs(0)))
    fit, at = jb.fit(score, model, *pair), np.array([-0.5, 0.5, 1.5])
    assert fit.status == jb.Status.STOPPED_EARLY
    assert np.log(fit.predict(at)) == approx(0.5 - at, abs=0.5)
    assert np.exp(jb.thaw(fit.theta)(0.5)) == approx(fit.predict([0.5]))
    low, high = jb.uncertainty(score, model, fit, *pair).l1_interval
    assert low < 0.766 < high
    assert jb.divergence(*pair, "kl", model=model).value == approx(0.5, abs=0.15)


def test_a_module_can_be_differentiated_in_the_callers_own_step(pair):
    network = Network(nnx.Rngs(0))
    loss = jb.objective(jb.Logistic(), jb.RatioModel(Network.__call__, network))
    gradient = nnx.jit(nnx.grad(loss))(network, *pair)
    x_logs, y_logs = (jax.vmap(lambda point: network(point))(sample) for sample in pair)
    expected = jax.nn.sigmoid(y_logs).mean() - jax.nn.sigmoid(-x_logs).mean()
    assert gradient["last"]["bias"][...] == approx([expected], rel=1e-4)
