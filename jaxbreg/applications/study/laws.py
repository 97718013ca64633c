"""The one-column distributions that a study can draw from, and the true L1 between two."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from jaxbreg.applications.config import Entry

# The cost of the true L1 grows as the square of this.
MOST_COMPONENTS = 32


class Law(abc.ABC):
    @abc.abstractmethod
    def draw(self, key: Array, n: int) -> Array: ...

    @abc.abstractmethod
    def density(self, x: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def grid(self) -> np.ndarray:
        """Points that resolve the density, its jumps included."""

    @property
    def components(self) -> int:
        return 1


def _whole_line(centre: float, scale: float) -> np.ndarray:
    return centre + scale * np.sinh(np.sinh(np.linspace(-5, 5, 200_001)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Normal(Law):
    mean: float = 0.0
    sd: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return self.mean + self.sd * random.normal(key, (n,))

    def density(self, x: np.ndarray) -> np.ndarray:
        return np.exp(-(((x - self.mean) / self.sd) ** 2) / 2) / (self.sd * math.sqrt(2 * math.pi))

    def grid(self) -> np.ndarray:
        return _whole_line(self.mean, self.sd)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StudentT(Law):
    df: float
    location: float = 0.0
    scale: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        # Bailey's polar form. A rejection sampler could decide otherwise on another device.
        u, v = random.uniform(key, (2, n))
        radius = jnp.sqrt(self.df * jnp.expm1(-2 / self.df * jnp.log1p(-u)))
        return self.location + self.scale * radius * jnp.cos(2 * math.pi * v)

    def density(self, x: np.ndarray) -> np.ndarray:
        df, z = self.df, (x - self.location) / self.scale
        peak = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(math.pi * df)
        return peak / self.scale * (1 + z * z / df) ** (-(df + 1) / 2)

    def grid(self) -> np.ndarray:
        return _whole_line(self.location, self.scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Laplace(Law):
    location: float = 0.0
    scale: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return self.location + self.scale * random.laplace(key, (n,))

    def density(self, x: np.ndarray) -> np.ndarray:
        return np.exp(-np.abs(x - self.location) / self.scale) / (2 * self.scale)

    def grid(self) -> np.ndarray:
        return _whole_line(self.location, self.scale)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Uniform(Law):
    low: float = 0.0
    high: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return self.low + (self.high - self.low) * random.uniform(key, (n,))

    def density(self, x: np.ndarray) -> np.ndarray:
        return ((self.low <= x) & (x <= self.high)) / (self.high - self.low)

    def grid(self) -> np.ndarray:
        return np.linspace(self.low, self.high, 10_001)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogNormal(Law):
    log_mean: float = 0.0
    log_sd: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return jnp.exp(Normal(self.log_mean, self.log_sd).draw(key, n))

    def density(self, x: np.ndarray) -> np.ndarray:
        positive = np.where(x > 0, x, np.inf)
        return Normal(self.log_mean, self.log_sd).density(np.log(positive)) / positive

    def grid(self) -> np.ndarray:
        return np.exp(self.log_mean + self.log_sd * np.linspace(-9, 9, 100_001))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture(Law):
    weights: tuple[float, ...]
    parts: tuple[Law, ...]

    def draw(self, key: Array, n: int) -> Array:
        first, *keys = random.split(key, 1 + len(self.parts))
        chosen = random.choice(first, len(keys), (n,), p=jnp.asarray(self.weights))
        draws = [part.draw(key, n) for part, key in zip(self.parts, keys, strict=True)]
        return jnp.choose(chosen, draws, mode="clip")

    def density(self, x: np.ndarray) -> np.ndarray:
        total = np.zeros_like(x, float)
        for weight, part in zip(self.weights, self.parts, strict=True):
            total += weight * part.density(x)
        return total

    def grid(self) -> np.ndarray:
        return np.concatenate([part.grid() for part in self.parts])

    @property
    def components(self) -> int:
        return sum(part.components for part in self.parts)


LAWS: dict[str, type] = {
    "normal": Normal,
    "t": StudentT,
    "laplace": Laplace,
    "uniform": Uniform,
    "lognormal": LogNormal,
    "mixture": Mixture,
}
_POSITIVE = {"sd", "scale", "df", "log_sd"}


def parse_law(entry: Entry) -> Law:
    kind = LAWS[entry.get("law").choice(LAWS)]
    fields = dataclasses.fields(kind)
    entry.allow(["law", *(field.name for field in fields)])
    if kind is Mixture:
        parts = entry.get("parts").each(parse_law)
        weights = entry.get("weights", len(parts) * [1]).each(lambda item: item.number(True))
        if len(weights) != len(parts):
            entry.get("weights").fail(f"needs one weight for each of the {len(parts)} parts")
        if math.isinf(sum(weights)):
            entry.get("weights").fail("are too large to add up")
        mixture = Mixture(tuple(weight / sum(weights) for weight in weights), tuple(parts))
        if mixture.components > MOST_COMPONENTS:
            entry.get("parts").fail(
                f"has {mixture.components} laws in all. The limit is {MOST_COMPONENTS}."
            )
        return mixture
    law = kind(
        **{
            field.name: entry.get(field.name).number(positive=field.name in _POSITIVE)
            for field in fields
            if field.name in entry or field.default is dataclasses.MISSING
        }
    )
    if isinstance(law, Uniform) and law.high <= law.low:
        entry.get("high", law.high).fail(f"must be above `low`, which is {law.low:g}")
    return law


@functools.lru_cache
def true_l1(p: Law, q: Law) -> float:
    """∫ |p − q| by the midpoint rule, to about 1e-8."""
    return _integral(lambda x: np.abs(p.density(x) - q.density(x)), np.union1d(p.grid(), q.grid()))


@functools.lru_cache
def is_resolved(law: Law) -> bool:
    """Whether the density integrates to 1 on the law's grid. Rounding or overflow can defeat it."""
    try:
        with np.errstate(all="ignore"):
            return abs(_integral(law.density, np.unique(law.grid())) - 1) < 1e-4
    except (OverflowError, ValueError):  # from `math`, at an extreme df
        return False


def _integral(fn: Callable[[np.ndarray], np.ndarray], edges: np.ndarray) -> float:
    return float((fn((edges[1:] + edges[:-1]) / 2) * np.diff(edges)).sum())
