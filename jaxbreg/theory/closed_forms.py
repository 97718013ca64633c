"""The paper's influence functions in closed form, both corrected and as printed.

They use no autodiff, so that they check it. The notation is that of docs/influence.md, and
parameters are in alphabetical order.
"""

import dataclasses
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxbreg.theory.laws import Univariate


class NormalLaw(NamedTuple):
    mean: float
    sd: float

    def density(self, x: np.ndarray) -> np.ndarray:
        return Univariate("normal", *self).density(x)


def regression_influence(
    p: NormalLaw, noise: NormalLaw, alpha: float, x: float, y: float
) -> list[float]:
    """The influence of a row on density-power linear regression (Ghosh and Basu, 2013).

    x has the law p, and y that of `noise`, so the true slope is 0.
    """
    u, z = (x - p.mean) / p.sd, (y - noise.mean) / noise.sd
    weight, k = np.exp(-alpha * z * z / 2), 1 + alpha
    pull = k**1.5 * noise.sd * z * weight
    spread = k**2.5 / (2 + alpha**2) * ((z * z - 1) * weight + alpha / k**1.5)
    return [pull * u / p.sd, pull * (1 - u * p.mean / p.sd), noise.sd * spread]


@dataclasses.dataclass(frozen=True)
class ClosedForm:
    """The formulas at the true θ, for two normals' difference or a normal's ratio to a known q."""

    p: NormalLaw
    q: NormalLaw
    alpha: float
    ratio: bool
    spherical: bool

    def model(self, x: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """g, and its gradient along the first axis."""
        x = np.asarray(x, float)
        s, t = (x - self.p.mean) / self.p.sd, (x - self.q.mean) / self.q.sd
        if self.ratio:
            r = self.q.sd / self.p.sd * np.exp((t * t - s * s) / 2)
            return r, r * np.array([s, s * s - 1]) / self.p.sd
        p, q = self.p.density(x), self.q.density(x)
        a, b = p / self.p.sd, -q / self.q.sd
        return p - q, np.array([a * s, b * t, a * (s * s - 1), b * (t * t - 1)])

    @cached_property
    def integrals(self) -> tuple[float, np.ndarray, np.ndarray]:
        """N, b and K."""
        laws = [self.q] if self.ratio else [self.p, self.q]
        low = min(law.mean - 14 * law.sd for law in laws)
        high = max(law.mean + 14 * law.sd for law in laws)
        x, spacing = np.linspace(low, high, 40_001, retstep=True)
        g, slope = self.model(x)
        weights = spacing * (self.q.density(x) if self.ratio else 1)
        weights = weights * np.where(self.ratio & (g == 0), 1, g) ** (self.alpha - 1)
        n, b, m = (weights * g) @ g, slope @ (weights * g), (slope * weights) @ slope.T
        return n, b, m - self.spherical * np.outer(b, b) / n

    def weighted_gradient(self, z: float) -> np.ndarray:
        """g^(α−1) ∂g."""
        g, slope = self.model(z)
        return g ** (self.alpha - 1) * slope if g or not self.ratio else slope

    def u(self, z: float) -> np.ndarray:
        n, b, _ = self.integrals
        return self.weighted_gradient(z) - self.spherical * self.model(z)[0] ** self.alpha * b / n

    def influence(self, z_p: float, z_q: float) -> np.ndarray:
        _, b, k = self.integrals
        if self.ratio:
            return np.linalg.solve(k, self.u(z_p) - self.model(z_q)[0] * self.u(z_q))
        return np.linalg.solve(k, self.u(z_p) - self.u(z_q) - (not self.spherical) * b)

    def as_printed(self, z_p: float, z_q: float, typo: bool = True) -> np.ndarray:
        """Equations 12 and 13, and Theorem 2. With its typo, 13 has z_p twice for z_p and z_q."""
        alpha, (n, b, k) = self.alpha, self.integrals
        (g_p, _), (g_q, slope_q) = self.model(z_p), self.model(z_q)
        v_p, v_q = self.weighted_gradient(z_p), self.weighted_gradient(z_q)
        if not self.ratio and not self.spherical:
            bracket = -(v_p - v_q - b)
        elif not self.ratio:
            masses = g_p**alpha - (g_p if typo else g_q) ** alpha
            bracket = masses * b / n - v_p + v_q
        elif not self.spherical:
            bracket = -(v_p - g_p**alpha * slope_q)
        else:
            masses = g_p**alpha - g_q ** (alpha + 1)
            bracket = -(masses * b / n + v_p - g_q**alpha * slope_q)
        hessian = alpha * (n ** (-alpha / (1 + alpha)) if self.spherical else 1 + alpha) * k
        return alpha * (1 + alpha) * np.linalg.solve(hessian, bracket)
