"""Common laws: their draws, their densities, their form in a config, and the L1 between two.

Densities are in NumPy, because `populations` and the true L1 need float64 whatever JAX's precision.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, random

from jaxbreg.config import Entry
from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import pytree_dataclass

T = TypeVar("T")

MOST_COMPONENTS = 32  # The cost of the true L1 grows as the square of their number.
MOST_LAW_COLUMNS = 100
GRID_REACH = 9  # A normal has no mass in float64 beyond this many standard deviations.
L1_NODES = 200_001  # Each law of one column adds this many to the rule for the true L1.
L1_DRAWS, L1_DRAWS_AT_ONCE = 2**22, 2**15  # These simulate the L1 of mixtures in several columns.


#: A config's names for each family's location and scale.
FAMILIES = {
    "normal": ("mean", "sd"),
    "t": ("location", "scale"),
    "laplace": ("location", "scale"),
    "uniform": ("low", "high"),
    "lognormal": ("log_mean", "log_sd"),
}


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Univariate:
    """A law of one column. A lognormal's location and scale are those of its logarithm."""

    family: str = dataclasses.field(default="normal", metadata={"static": True})
    location: float = 0.0
    scale: float = 1.0
    df: float = math.inf

    columns = 1

    def draw(self, key: Array, n: int) -> Array:
        if self.family == "t":  # A rejection sampler could differ between devices; Bailey's cannot.
            u, v = random.uniform(key, (2, n))
            squares = self.df * jnp.expm1(-2 / self.df * jnp.log1p(-u))
            z = jnp.sqrt(squares) * jnp.cos(2 * math.pi * v)
        else:
            z = getattr(random, self.family.removeprefix("log"))(key, (n,))
        x = self.location + self.scale * z
        return jnp.exp(x) if self.family == "lognormal" else x

    def density(self, x: np.ndarray) -> np.ndarray:
        if self.family == "lognormal":
            positive = np.where(x > 0, x, np.inf)
            return dataclasses.replace(self, family="normal").density(np.log(positive)) / positive
        z, df = (x - self.location) / self.scale, self.df
        if self.family == "t":
            peak = math.exp(math.lgamma((df + 1) / 2) - math.lgamma(df / 2))
            return peak / math.sqrt(math.pi * df) * (1 + z * z / df) ** (-(df + 1) / 2) / self.scale
        if self.family == "laplace":
            return np.exp(-np.abs(z)) / 2 / self.scale
        if self.family == "uniform":
            return ((z >= 0) & (z <= 1)) / self.scale
        return np.exp(-z * z / 2) / math.sqrt(2 * math.pi) / self.scale

    def grid(self) -> np.ndarray:
        """Points that resolve the density. They reach Cauchy's tails, and hold a uniform's ends."""
        even = np.linspace(-1, 1, L1_NODES)
        if self.family == "lognormal":
            return np.exp(self.location + self.scale * GRID_REACH * even)
        return self.location + self.scale * np.r_[1, np.sinh(np.sinh(5 * even))]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class MultiNormal:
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
class Mixture:
    weights: tuple[float, ...]
    parts: tuple["Law", ...]

    def draw(self, key: Array, n: int) -> Array:
        first, *keys = random.split(key, 1 + len(self.parts))
        chosen = random.choice(first, len(keys), (n,), p=jnp.asarray(self.weights))
        draws = [part.draw(key, n) for part, key in zip(self.parts, keys, strict=True)]
        return jnp.choose(chosen[:, None] if self.columns > 1 else chosen, draws, mode="clip")

    @property
    def columns(self) -> int:
        return self.parts[0].columns


#: `draw(key, n)` gives n rows, with shape (n,) for one column and (n, d) for several.
Law = Univariate | MultiNormal | Mixture


def parse_law(entry: Entry) -> Law:
    if (name := entry.get("law").choice([*FAMILIES, "mixture"])) == "mixture":
        return _parse_mixture(entry)
    if name == "normal" and any(isinstance(value, list) for value in entry.table().values()):
        return _parse_multi_normal(entry)
    keys = FAMILIES[name]
    entry.allow(["law", "df", *keys] if name == "t" else ["law", *keys])
    df = entry.get("df").number(positive=True) if name == "t" else math.inf
    location, second = entry.get(keys[0], 0).number(), entry.get(keys[1], 1)
    if name != "uniform":
        return Univariate(name, location, second.number(positive=True), df)
    if second.number() <= location:
        second.fail(f"must be above `low`, which is {location:g}")
    return Univariate(name, location, second.number() - location)


def _parse_mixture(entry: Entry) -> Mixture:
    entry.allow(["law", "weights", "parts"])
    parts = entry.get("parts").each(parse_law)
    weights = entry.get("weights", len(parts) * [1]).each(lambda item: item.number(positive=True))
    if len(weights) != len(parts):
        entry.get("weights").fail(f"needs one weight for each of the {len(parts)} parts")
    if len({part.columns for part in parts}) > 1:
        entry.get("parts").fail("must all have the same number of columns")
    if math.isinf(sum(weights)):
        entry.get("weights").fail("are too large to add up")
    mixture = Mixture(tuple(weight / sum(weights) for weight in weights), tuple(parts))
    if (count := len(_components(mixture, object))) > MOST_COMPONENTS:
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
    return law if d > 1 else Univariate("normal", centre[0], factor.item())


@functools.lru_cache
def true_l1(p: Law, q: Law) -> float:
    """∫ |p − q|. In one column it is right to about 1e-8."""
    if p.columns > 1:
        return _l1_of_normals(p, q)
    return _integral_of_size(_components(p, Univariate) + _components(q, Univariate, -1))


@functools.lru_cache
def is_resolved(law: Law) -> bool:
    """Whether the density integrates to 1 on the law's grid. Rounding or overflow can defeat it."""
    if law.columns > 1:
        normals = (normal for _, normal in _components(law, MultiNormal))
        return all((np.abs(part.mean) < 1e9 * part.factor.diagonal()).all() for part in normals)
    try:
        with np.errstate(all="ignore"):
            return abs(_integral_of_size(_components(law, Univariate)) - 1) < 1e-4
    except (OverflowError, ValueError):  # `math` raises these at an extreme df.
        return False


def _l1_of_normals(p: Law, q: Law) -> float:
    """For two normals, to about 1e-6. For mixtures, by simulation, with an error below 5e-4."""
    if isinstance(p, MultiNormal) and isinstance(q, MultiNormal):
        theta = {"mu1": p.mean, "mu2": q.mean, "cov1": p.cov, "cov2": q.cov}
        with jax.enable_x64(True):
            return float(jit(GaussianDifference().l1)({k: np.array(v) for k, v in theta.items()}))

    def log_density(law: Law, x: np.ndarray) -> np.ndarray:
        parts = _components(law, MultiNormal)
        return np.logaddexp.reduce([math.log(w) + part.log_density(x) for w, part in parts])

    # L1 is the mean of |p − q| / (p + q) under p, plus that under q.
    rng, total = np.random.default_rng(0), 0.0
    for share, normal in _components(p, MultiNormal) + _components(q, MultiNormal):
        rounds = math.ceil(share * L1_DRAWS / (2 * L1_DRAWS_AT_ONCE))
        for _ in range(rounds):
            x = normal.mean + rng.normal(size=(L1_DRAWS_AT_ONCE, p.columns)) @ normal.factor.T
            gaps = np.abs(np.tanh((log_density(p, x) - log_density(q, x)) / 2))
            total += share * float(gaps.mean()) / rounds
    return total


def _components(law: Law, kind: type[T], share: float = 1) -> list[tuple[float, T]]:
    """The laws of this kind in a mixture and its inner mixtures, with their shares of the whole."""
    if not isinstance(law, Mixture):
        return [(share, law)] if isinstance(law, kind) else []
    parts = zip(law.weights, law.parts, strict=True)
    return [pair for weight, part in parts for pair in _components(part, kind, share * weight)]


def _integral_of_size(terms: Sequence[tuple[float, Univariate]]) -> float:
    """∫ |Σ weight · density|, by the midpoint rule."""
    edges = np.unique(np.concatenate([law.grid() for _, law in terms]))
    middles = (edges[1:] + edges[:-1]) / 2
    total = sum(weight * law.density(middles) for weight, law in terms)
    return float((np.abs(total) * np.diff(edges)).sum())
