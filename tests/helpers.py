import numpy as np
import pytest


def approx(expected, *args, **kwargs):
    """`pytest.approx`, for JAX arrays too."""
    return pytest.approx(np.asarray(expected)[()], *args, **kwargs)
