import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbreg as jb


def approx(expected, *args, **kwargs):
    """`pytest.approx`, for JAX arrays too."""
    return pytest.approx(np.asarray(expected)[()], *args, **kwargs)


@contextlib.contextmanager
def compilations():
    """The names of the programs that JAX lowers within the block, cached on disk or not."""
    seen = []

    def record(event, _, fun_name="", **__):
        seen.extend([fun_name] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def slow(*values, **options):
    """A case of a parametrised test that only the slow suite runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


class Tilt(jb.Model):
    target, has_scale = jb.Target.RATIO, True

    def evaluate(self, theta, points):
        return jb.Positive(theta["a"] + points @ theta["b"])

    def start(self, bulks):
        return {"a": 0 * bulks[0].centre[0], "b": 0 * bulks[0].centre}

    def transform(self, theta, frame):
        b = jnp.linalg.solve(frame.factor.T, theta["b"])
        return {"a": theta["a"] - b @ frame.centre, "b": b}
