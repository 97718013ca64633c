"""Smoothing kernels, and their sums over weighted points.

Minimising the Tsallis score with the penalty λ ∫ (f^(k))² gives a kernel density estimate whose
kernel has the Fourier transform 1 / (1 + λ ω^2k): Laplace's for k = 1, and Silverman's for k = 2.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from jaxbreg.core.compiling import jit

ROOT_2 = math.sqrt(2)


class Profile(NamedTuple):
    """factor(u) exp(−decay(u)) in each column, multiplied. It takes NumPy or JAX arrays."""

    decay: Callable[[Any], Any]
    factor: Callable[[Any], Any]

    def __call__(self, gaps: Sequence[Any]) -> Any:
        exp = gaps[0].__array_namespace__().exp
        return exp(-sum(map(self.decay, gaps))) * math.prod(map(self.factor, gaps))


class Kernel(NamedTuple):
    profile: Profile
    convolved: Profile  # with itself, for the integral of an estimate's square
    order: int  # of its first moment that is not zero
    rule: float  # its rule of thumb, as a multiple of the Gaussian's best width for normal data
    reach: float  # where it has fallen below 1e-9 of its peak


def _wave(u: Any, phase: float) -> Any:
    return u.__array_namespace__().sin(abs(u) / ROOT_2 + phase)


KERNELS = {
    "gaussian": Kernel(
        Profile(lambda u: u * u / 2, lambda u: (2 * math.pi) ** -0.5),
        Profile(lambda u: u * u / 4, lambda u: (4 * math.pi) ** -0.5),
        *(2, 0.85, 6.5),
    ),
    "laplace": Kernel(
        Profile(abs, lambda u: 0.5), Profile(abs, lambda u: (1 + abs(u)) / 4), *(2, 0.63, 21)
    ),
    "second_derivative": Kernel(
        Profile(lambda u: abs(u) / ROOT_2, lambda u: _wave(u, math.pi / 4) / 2),
        Profile(
            lambda u: abs(u) / ROOT_2,
            lambda u: (3 * _wave(u, math.pi / 4) + abs(u) * _wave(u, 0)) / 8,
        ),
        *(4, 0.53, 30),
    ),
}


@partial(jit, static_argnums=0)
def kernel_sum(profile: Profile, points: Array, weights: Array, at: Array) -> Array:
    """Σ weights · profile(at − points), for points (n, d) and `at` (m, d) in bandwidths."""
    gaps = [a[:, None] - b[None] for a, b in zip(at.T, points.T, strict=True)]
    return (profile(gaps) * weights[None]).sum(1)
