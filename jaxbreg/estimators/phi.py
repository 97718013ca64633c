"""The convex functions φ that define divergences, E_q φ(r), and their witness functions."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.tracing import traced
from jaxbreg.estimators.fitted import LARGEST_LOG
from jaxbreg.estimators.padded import TILE, in_float64, in_tiles

#: A witness sees log-ratios up to this size, beyond which r φ′(r) − φ(r) is lost to rounding.
WITNESS_LOG = 12
STEP = 1e-5  # A central difference is most accurate with about this relative step.


@dataclasses.dataclass(frozen=True)
class Phi:
    """A convex function of an array of ratios, which is 0 at 1. It may use NumPy or JAX."""

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        ratios = np.geomspace(1e-3, 1e3, 121)
        try:
            values = self._values(ratios)
            slopes = np.diff(values) / np.diff(ratios)
        except (TypeError, ValueError) as error:
            raise TypeError(f"phi must map an array of ratios to an array: {error}") from None
        is_convex = (np.diff(slopes) >= -1e-6 * (1 + np.abs(slopes[1:]))).all()
        if not is_convex or abs(values[60]) > 1e-9:
            raise ValueError("phi must be finite and convex on the positive numbers, and 0 at 1.")

    def _values(self, ratios: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), np.errstate(over="ignore"):
            return np.asarray(self.fn(ratios), float)

    @cached_property
    def slopes(self) -> Callable[[np.ndarray], np.ndarray]:
        """φ′, by autodiff if φ traces, and otherwise by central differences."""
        try:
            with in_float64():
                trace = traced(self.fn, np.ones(TILE))
        except Exception:  # NumPy code fails on a tracer in many ways.
            return self._differences
        return partial(in_tiles, partial(_derivative, trace))

    def _differences(self, ratios: np.ndarray) -> np.ndarray:
        rise = self._values(ratios * (1 + STEP)) - self._values(ratios * (1 - STEP))
        return rise / (2 * STEP * ratios)

    @cached_property
    def _tangent(self) -> float:
        """The slope at 1, or the mean of its two sides at a kink."""
        return float(self._differences(np.ones(1))[0])

    def pooled(self, log: np.ndarray) -> np.ndarray:
        """The integrand under (p + q) / 2. Subtracting φ's tangent at 1 keeps it positive."""
        ratios = np.exp(np.clip(log, -LARGEST_LOG, LARGEST_LOG))
        return 2 * (self._values(ratios) - self._tangent * (ratios - 1)) / (1 + ratios)

    def witness(
        self, log: np.ndarray, deviation: np.ndarray | float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms of the variational bound under p and under q."""
        ratios = np.exp(np.clip(log, -WITNESS_LOG, WITNESS_LOG))
        slopes = self.slopes(ratios)
        return slopes, ratios * slopes - self._values(ratios)

    def is_unbounded(self, sign: int) -> bool:
        """Whether mass of p where q has none makes it infinite. With sign −1, the reverse."""
        near, far = self.pooled(sign * np.array([LARGEST_LOG / 2, LARGEST_LOG]))
        return not far <= 1.01 * near + 1e-3


@partial(jit, serial=True)
def _derivative(fn: Callable[[Array], Array], ratios: Array) -> Array:
    ratios = jnp.where(ratios > 0, ratios, 1)  # Padding is 0, where φ′ may not be finite.
    return jax.jvp(fn, (ratios,), (jnp.ones_like(ratios),))[1]


class _Absolute(Phi):
    def witness(
        self, log: np.ndarray, deviation: np.ndarray | float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        # The sign is smooth because, near r = 1, leaving a row out would always flip a hard one.
        sign = np.tanh(log / (deviation + 1e-9))
        return sign, sign


def _kullback_leibler(r: Any) -> Any:
    return r * r.__array_namespace__().log(r)


def _jensen_shannon(r: Any) -> Any:
    xp = r.__array_namespace__()
    return (xp.log(2 / (1 + r)) - r * xp.log1p((1 / r - 1) / 2)) / 2


L1 = _Absolute(lambda r: abs(r - 1))
KL = Phi(_kullback_leibler)
JENSEN_SHANNON = Phi(_jensen_shannon)
PEARSON = Phi(lambda r: (r - 1) ** 2)
SQUARED_HELLINGER = Phi(lambda r: (r**0.5 - 1) ** 2 / 2)
