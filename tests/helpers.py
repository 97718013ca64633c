import contextlib

import jax
import numpy as np
import pytest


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
