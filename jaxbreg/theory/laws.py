"""Common laws: their draws, their densities, their form in a config, and the L1 between two.

Densities are in NumPy, because `populations` and the true L1 need float64 whatever JAX's precision.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from jaxbreg.config import Entry
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass

MOST_COMPONENTS = 32  # The cost of the true L1 grows as the square of their number.
MOST_LAW_COLUMNS = 100
L1_DRAWS, L1_DRAWS_AT_ONCE = 2**22, 2**15  # These simulate the L1 of mixtures in several columns.


class Law(abc.ABC):
    """A law's fields are its keys in a config."""

    @abc.abstractmethod
    def draw(self, key: Array, n: int) -> Array:
        """n rows, with shape (n,) for one column and (n, d) for several."""

    def density(self, x: np.ndarray) -> np.ndarray:
        raise NotImplementedError("Only a law of one column has a density on the line.")

    def grid(self) -> np.ndarray:
        """Points on the line that resolve the density, its jumps included."""
        raise NotImplementedError("Only a law of one column has a grid.")

    @property
    def columns(self) -> int:
        return 1


def _whole_line(centre: float, scale: float) -> np.ndarray:
    """A double-exponential grid, which reaches the tails of Cauchy's law."""
    return centre + scale * np.sinh(np.sinh(np.linspace(-5, 5, 200_001)))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class NormalLaw(Law):
    mean: float = 0.0
    sd: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return self.mean + self.sd * random.normal(key, (n,))

    def density(self, x: np.ndarray) -> np.ndarray:
        return np.exp(-(((x - self.mean) / self.sd) ** 2) / 2) / (self.sd * math.sqrt(2 * math.pi))

    def grid(self) -> np.ndarray:
        return _whole_line(self.mean, self.sd)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class StudentT(Law):
    df: float
    location: float = 0.0
    scale: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        # This is Bailey's polar form. A rejection sampler could differ between devices.
        u, v = random.uniform(key, (2, n))
        radius = jnp.sqrt(self.df * jnp.expm1(-2 / self.df * jnp.log1p(-u)))
        return self.location + self.scale * radius * jnp.cos(2 * math.pi * v)

    def density(self, x: np.ndarray) -> np.ndarray:
        df, z = self.df, (x - self.location) / self.scale
        peak = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2)) / math.sqrt(math.pi * df)
        return peak / self.scale * (1 + z * z / df) ** (-(df + 1) / 2)

    def grid(self) -> np.ndarray:
        return _whole_line(self.location, self.scale)


@pytree_dataclass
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


@pytree_dataclass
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


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class LogNormal(Law):
    log_mean: float = 0.0
    log_sd: float = 1.0

    def draw(self, key: Array, n: int) -> Array:
        return jnp.exp(NormalLaw(self.log_mean, self.log_sd).draw(key, n))

    def density(self, x: np.ndarray) -> np.ndarray:
        positive = np.where(x > 0, x, np.inf)
        return NormalLaw(self.log_mean, self.log_sd).density(np.log(positive)) / positive

    def grid(self) -> np.ndarray:
        return np.exp(self.log_mean + self.log_sd * np.linspace(-9, 9, 100_001))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MultiNormal(Law):
    """A normal in several columns."""

    mean: tuple[float, ...]
    cov: tuple[tuple[float, ...], ...]

    @functools.cached_property
    def factor(self) -> np.ndarray:
        return np.linalg.cholesky(self.cov)

    def draw(self, key: Array, n: int) -> Array:
        noise = random.normal(key, (n, self.columns))
        return np.array([self.mean]) + noise @ self.factor.T

    def log_density(self, x: np.ndarray) -> np.ndarray:
        z = (x - self.mean) @ np.linalg.inv(self.factor).T
        log_volume = np.log(np.diagonal(self.factor) * math.sqrt(2 * math.pi)).sum()
        return -np.square(z).sum(1) / 2 - log_volume

    @property
    def columns(self) -> int:
        return len(self.mean)


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture(Law):
    weights: tuple[float, ...]
    parts: tuple[Law, ...]

    def draw(self, key: Array, n: int) -> Array:
        first, *keys = random.split(key, 1 + len(self.parts))
        chosen = random.choice(first, len(keys), (n,), p=jnp.asarray(self.weights))
        draws = [part.draw(key, n) for part, key in zip(self.parts, keys, strict=True)]
        return jnp.choose(chosen[:, None] if self.columns > 1 else chosen, draws, mode="clip")

    def density(self, x: np.ndarray) -> np.ndarray:
        total = np.zeros_like(x, float)
        for weight, part in zip(self.weights, self.parts, strict=True):
            total += weight * part.density(x)
        return total

    def grid(self) -> np.ndarray:
        return np.concatenate([part.grid() for part in self.parts])

    @property
    def columns(self) -> int:
        return self.parts[0].columns


LAWS: dict[str, type] = {
    "normal": NormalLaw,
    "t": StudentT,
    "laplace": Laplace,
    "uniform": Uniform,
    "lognormal": LogNormal,
    "mixture": Mixture,
}
_POSITIVE = {"sd", "scale", "df", "log_sd"}


def parse_law(entry: Entry) -> Law:
    kind = LAWS[entry.get("law").choice(LAWS)]
    if kind is NormalLaw and any(isinstance(value, list) for value in entry.table().values()):
        return _parse_multi_normal(entry)
    fields = dataclasses.fields(kind)
    entry.allow(["law", *(field.name for field in fields)])
    if kind is Mixture:
        return _parse_mixture(entry)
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


def _parse_mixture(entry: Entry) -> Mixture:
    parts = entry.get("parts").each(parse_law)
    weights = entry.get("weights", len(parts) * [1]).each(lambda item: item.number(positive=True))
    if len(weights) != len(parts):
        entry.get("weights").fail(f"needs one weight for each of the {len(parts)} parts")
    if len({part.columns for part in parts}) > 1:
        entry.get("parts").fail("must all have the same number of columns")
    if math.isinf(sum(weights)):
        entry.get("weights").fail("are too large to add up")
    mixture = Mixture(tuple(weight / sum(weights) for weight in weights), tuple(parts))
    if (count := len(list(_components(mixture)))) > MOST_COMPONENTS:
        entry.get("parts").fail(f"has {count} laws in all. The limit is {MOST_COMPONENTS}.")
    return mixture


def _parse_multi_normal(entry: Entry) -> Law:
    """`mean` and `sd` are lists, or one value for all columns. `cov` may stand for `sd`."""

    def numbers(item: Entry, positive: bool = False) -> list[float]:
        return item.each(lambda number: number.number(positive), MOST_LAW_COLUMNS)

    entry.allow(["law", "mean", "sd", "cov"])
    if "cov" in entry and "sd" in entry:
        entry.get("cov").fail("stands for `sd`, so give only one of them")
    mean, spread = entry.get("mean", 0), entry.get("cov") if "cov" in entry else entry.get("sd", 1)
    lengths = {key: len(key.value) for key in (mean, spread) if isinstance(key.value, list)}
    d = max([1, *lengths.values()])
    for key, length in lengths.items():
        if length < d:
            key.fail(f"needs an item for each of the {d} columns")
    centre = np.broadcast_to(numbers(mean), d).tolist()
    if "cov" in entry:
        cov = spread.each(numbers, MOST_LAW_COLUMNS)
        if [len(row) for row in cov] != d * [d] or cov != np.transpose(cov).tolist():
            spread.fail(f"must be a symmetric matrix, as {d} lists of {d} numbers")
    else:
        cov = np.diag(np.broadcast_to([sd * sd for sd in numbers(spread, True)], d)).tolist()
    law = MultiNormal(tuple(centre), tuple(map(tuple, cov)))
    try:
        factor = np.asarray_chkfinite(law.factor)
    except ValueError:
        spread.fail("must give a finite, positive definite covariance")
    return law if d > 1 else NormalLaw(centre[0], factor.item())


@functools.lru_cache
def true_l1(p: Law, q: Law) -> float:
    """∫ |p − q|. In one column it is by the midpoint rule, to about 1e-8."""
    if p.columns > 1:
        return _l1_of_normals(p, q)
    return _integral(lambda x: np.abs(p.density(x) - q.density(x)), np.union1d(p.grid(), q.grid()))


@functools.lru_cache
def is_resolved(law: Law) -> bool:
    """Whether the density integrates to 1 on the law's grid. Rounding or overflow can defeat it."""
    if law.columns > 1:
        normals = (normal for _, normal in _normals(law))
        return all((np.abs(part.mean) < 1e9 * part.factor.diagonal()).all() for part in normals)
    try:
        with np.errstate(all="ignore"):
            return abs(_integral(law.density, np.unique(law.grid())) - 1) < 1e-4
    except (OverflowError, ValueError):  # `math` raises these at an extreme df.
        return False


def _l1_of_normals(p: Law, q: Law) -> float:
    """For two normals, to about 1e-6. For mixtures, by simulation, with an error below 5e-4."""
    if isinstance(p, MultiNormal) and isinstance(q, MultiNormal):
        theta = {"mu1": p.mean, "mu2": q.mean, "cov1": p.cov, "cov2": q.cov}
        with jax.enable_x64(True):
            return float(jit(GaussianDifference().l1)({k: np.array(v) for k, v in theta.items()}))

    def log_density(law: Law, x: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce([math.log(w) + part.log_density(x) for w, part in _normals(law)])

    # L1 is the mean of |p − q| / (p + q) under p, plus that under q.
    rng, total = np.random.default_rng(0), 0.0
    for share, normal in _normals(p) + _normals(q):
        rounds = math.ceil(share * L1_DRAWS / (2 * L1_DRAWS_AT_ONCE))
        for _ in range(rounds):
            x = normal.mean + rng.normal(size=(L1_DRAWS_AT_ONCE, p.columns)) @ normal.factor.T
            gaps = np.abs(np.tanh((log_density(p, x) - log_density(q, x)) / 2))
            total += share * float(gaps.mean()) / rounds
    return total


def _components(law: Law, share: float = 1) -> Iterator[tuple[float, Law]]:
    """The laws in a mixture and in its inner mixtures, each with its share of the whole."""
    if isinstance(law, Mixture):
        for weight, part in zip(law.weights, law.parts, strict=True):
            yield from _components(part, share * weight)
    else:
        yield share, law


def _normals(law: Law) -> list[tuple[float, MultiNormal]]:
    return [(share, part) for share, part in _components(law) if isinstance(part, MultiNormal)]


def _integral(fn: Callable[[np.ndarray], np.ndarray], edges: np.ndarray) -> float:
    return float((fn((edges[1:] + edges[:-1]) / 2) * np.diff(edges)).sum())
