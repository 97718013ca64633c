import jax
import matplotlib
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
matplotlib.use("agg")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def pair():
    """The paper's setting. Most tests share this size, and so their compilations."""
    rng = np.random.default_rng(1)
    return rng.normal(0, 1, 1000), rng.normal(1, 1, 1000)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield
