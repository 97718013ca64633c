"""The convex functions φ that define divergences, E_q φ(r), and their witness functions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxbreg.estimators.evaluation import LARGEST_LOG


@dataclasses.dataclass(frozen=True)
class Phi:
    """A convex function of an array of ratios, which is 0 at 1. It may use NumPy or JAX."""

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        ratios = np.geomspace(1e-3, 1e3, 121)
        try:
            values = self._raw(ratios)
            slopes = np.diff(values) / np.diff(ratios)
        except (TypeError, ValueError) as error:
            raise TypeError(f"phi must map an array of ratios to an array: {error}") from None
        if (
            not (np.diff(slopes) >= -1e-6 * (1 + np.abs(slopes[1:]))).all()
            or abs(values[60]) > 1e-9
        ):
            raise ValueError("phi must be finite and convex on the positive numbers, and 0 at 1.")

    def _raw(self, ratio: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), np.errstate(over="ignore"):
            return np.asarray(self.fn(ratio), float)

    def _slope(self, ratio: np.ndarray) -> np.ndarray:
        return (self._raw(ratio * (1 + 1e-5)) - self._raw(ratio * (1 - 1e-5))) / (2e-5 * ratio)

    def pooled(self, log: np.ndarray) -> np.ndarray:
        """The integrand under (p + q) / 2. Subtracting φ's tangent at 1 keeps it positive."""
        ratio = np.exp(np.clip(log, -LARGEST_LOG, LARGEST_LOG))
        return 2 * (self._raw(ratio) - self._slope(np.ones(1)) * (ratio - 1)) / (1 + ratio)

    def witness(self, log: np.ndarray, deviation: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        ratio = np.exp(np.clip(log, -12, 12))  # keeps the finite differences accurate
        slope = self._slope(ratio)
        return slope, ratio * slope - self._raw(ratio)

    def is_unbounded(self, sign: int) -> bool:
        """Whether mass of p where q has none makes it infinite. With sign −1, the reverse."""
        near, far = self.pooled(sign * np.array([LARGEST_LOG / 2, LARGEST_LOG]))
        return not far <= 1.01 * near + 1e-3


class _Absolute(Phi):
    def witness(self, log: np.ndarray, deviation: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        # A smooth sign: near r = 1, leaving a row out would always flip a hard one against it.
        sign = np.tanh(log / (deviation + 1e-9))
        return sign, sign


L1 = _Absolute(lambda r: np.abs(r - 1))
KL = Phi(lambda r: r * np.log(r))
JENSEN_SHANNON = Phi(lambda r: (np.log(2 / (1 + r)) - r * np.log1p((1 / r - 1) / 2)) / 2)
PEARSON = Phi(lambda r: (r - 1) ** 2)
SQUARED_HELLINGER = Phi(lambda r: (np.sqrt(r) - 1) ** 2 / 2)
