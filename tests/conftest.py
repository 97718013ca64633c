import gc
import os
import tempfile
from pathlib import Path

# Workers share the cores, and BLAS threads that wait on one another are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import matplotlib
import numpy as np
import pytest

from jaxbreg.batch.programs import forget_programs
from jaxbreg.core.numerics import compiling

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 3)
matplotlib.use("agg")

# Before 0.11, XLA also has an older code generator that is quicker.
QUICK_COMPILER = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
)
gc.set_threshold(200_000)


def pytest_configure(config):
    """Compiling is most of a run. Its workers share a cache that lasts as long as it does."""
    if config.option.markexpr == "not slow":  # any run with slow tests compiles as users do
        os.environ.setdefault("XLA_FLAGS", QUICK_COMPILER)
        compiling.SERIAL["xla_backend_optimization_level"] = 0
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])


@pytest.fixture(autouse=True)
def spare_the_collector():
    """JAX's caches grow to millions of objects, and rescanning them slows every trace."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def spare_memory_maps():
    """Compiled kernels take memory maps. Linux allows 65,530, and XLA crashes without one."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        forget_programs()
        jax.clear_caches()
        gc.unfreeze()
        gc.collect()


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
