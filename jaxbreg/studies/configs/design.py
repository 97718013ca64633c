"""A study as read from its config, with the arguments of `jb.study` that it stands for.

Its rows depend on the seed and a replicate's index, and not on the machine. A sample is drawn in
tiles of rows, each with its own key, so that one program serves every size.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.batch.map_batch import Strategy, is_wide
from jaxbreg.config import Entry, InputError
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.sample import Sample
from jaxbreg.studies.configs.estimators import Estimator, corrected, parse_estimators
from jaxbreg.studies.outcome import Fields
from jaxbreg.studies.plan import MOST_REPLICATES
from jaxbreg.theory.laws import Law, Univariate, is_resolved, parse_law, true_l1

T = TypeVar("T", bound=Hashable)

# docs/studies.md states these limits.
MOST_SEED = 2**128 - 1  # A SeedSequence holds this much entropy.
MOST_SAMPLE_NUMBERS = 10**7  # A sample must fit in memory.
MOST_OUTLIER_COUNTS = 20  # Each count is a panel of the figure.
MOST_SETTINGS = 200  # Each setting may compile again.
MOST_ESTIMATORS = 100
MOST_FITS = 10**8  # Each fit is a line on disk.
MOST_ROWS_FITTED = 10**12  # These take about a day on a laptop.

NULL_L1 = 1e-9  # Below this distance, p and q count as one law.
ROWS_A_KEY = 256  # Stored studies depend on this number.
MOST_STEPS = 16  # A sample's tiles are drawn in this many groups, and unused groups are skipped.
# A sample is padded to at most this many times its rows. A CPU skips the padding; a GPU reads it.
MOST_PADDING, MOST_WIDE_PADDING = 16, 1.125


def find_config(given: Path) -> Path:
    """The file of that name if there is one, and else the shipped config, such as `table1`."""
    if given.exists() and not given.is_dir():
        return given
    # A wheel has the configs inside the package, and a source tree has them beside it.
    package = Path(__file__).parents[2]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {path.stem: path for path in sorted(folder.glob("*.toml")) if path.stem != "verify"}
    if str(given) not in shipped:
        raise InputError(f"There is no file {given}. The shipped configs are {', '.join(shipped)}.")
    return shipped[str(given)]


class Design(NamedTuple):
    """A checked config. Its fields are the config's keys, which docs/studies.md explains."""

    seed: int
    replicates: int
    sizes: tuple[int, ...]
    outliers: tuple[int, ...]
    p: Law
    q: Law
    outlier: Law
    outliers_in: str
    estimators: tuple[Estimator, ...]
    coverage: float | None

    @classmethod
    def parse(cls, config: Entry) -> "Design":
        config.allow(cls._fields)
        sizes, counts = config.get("sizes"), config.get("outliers", 0)
        outliers = counts.each(lambda n: n.integer(0, MOST_SAMPLE_NUMBERS), MOST_OUTLIER_COUNTS)
        tables, p = config.get("estimators"), parse_law(config.get("p"))
        unused = Univariate() if p.columns == 1 else p
        design = cls(
            seed=config.get("seed", 0).integer(0, MOST_SEED),
            replicates=config.get("replicates").integer(1, MOST_REPLICATES),
            sizes=_distinct(sizes, sizes.each(lambda n: n.integer(2, MOST_SAMPLE_NUMBERS))),
            outliers=_distinct(counts, outliers),
            p=p,
            q=parse_law(config.get("q")),
            outlier=(
                parse_law(config.get("outlier")) if any(outliers) or "outlier" in config else unused
            ),
            outliers_in=config.get("outliers_in", "both").choice(["both", "p", "q"]),
            estimators=_distinct(tables, sum(tables.each(parse_estimators), [])),
            coverage=config.get("coverage").share() if "coverage" in config else None,
        )
        design._check_totals(config)
        design._check_parts_agree(config)
        for key, law in ("p", design.p), ("q", design.q):
            if not is_resolved(law):
                config.get(key).fail("is too extreme a law for its true L1 to be computed")
        return design

    def arguments(self, strategy: Strategy = "auto") -> dict[str, Any]:
        """Those of `jb.study`."""
        fns = {e.uncorrected: e.function(self.estimators, self.coverage) for e in self.estimators}
        return {
            "draw": partial(self.draw, strategy),
            "estimators": {e.title: fns[e.uncorrected] for e in self.estimators},
            "grid": {"outliers": self.outliers, "n": self.sizes},
            "truth": self.truth,
            "replicates": self.replicates,
            "seed": self.seed,
            "strategy": strategy,
        }

    def draw(self, strategy: Strategy, keys: Array, n: int, outliers: int) -> list[Sample]:
        """x and y, each followed by rows of weight 0."""
        rows = padded_rows(n + outliers, map(sum, self.settings), strategy)
        counts = [outliers if self.outliers_in in (name, "both") else 0 for name in "pq"]
        return _samples(rows, (self.p, self.q, self.outlier), keys, n, np.array(counts))

    @property
    def settings(self) -> list[tuple[int, int]]:
        return [(n, outliers) for outliers in self.outliers for n in self.sizes]

    @property
    def truth(self) -> float:
        return distance if (distance := true_l1(self.p, self.q)) >= NULL_L1 else 0.0

    def estimators_for(self, outliers: int) -> list[Estimator]:
        """All the estimators, less any whose correction for no outliers would repeat another."""
        return [
            estimator
            for estimator in self.estimators
            if outliers or not (estimator.is_corrected and estimator.uncorrected in self.estimators)
        ]

    def correction(self, title: str, n: int, outliers: int) -> Callable[[Fields], Fields] | None:
        """The change to an estimator's results at a setting, or None if it is left out there."""
        for estimator in self.estimators_for(outliers):
            if estimator.title == title:
                share = outliers / (n + outliers)
                return partial(corrected, share) if estimator.is_corrected else dict
        return None

    def _check_totals(self, config: Entry) -> None:
        """Values that are each within their limit can still multiply past one."""

        def limit(key: str, what: str, total: int, most: int) -> None:
            if total > most:
                config.get(key).fail(f"{what.format(total)}. The limit is {most:,}.")

        rows, most = max(self.sizes) + max(self.outliers), MOST_SAMPLE_NUMBERS
        limit("sizes", "and `outliers` make a sample of {:,} rows", rows, most)
        limit("sizes", "and `p` make a sample of {:,} numbers", rows * self.p.columns, most)
        limit("sizes", "and `outliers` make {:,} combinations", len(self.settings), MOST_SETTINGS)
        limit("estimators", "has {:,}, counting each alpha", len(self.estimators), MOST_ESTIMATORS)
        cell_rows = [2 * (n + k) for n, k in self.settings for _ in self.estimators_for(k)]
        fits, fitted = self.replicates * len(cell_rows), self.replicates * sum(cell_rows)
        others = "with these `sizes`, `outliers` and `estimators`"
        limit("replicates", others + " makes {:,} fits", fits, MOST_FITS)
        limit("replicates", others + " makes {:,} rows to fit", fitted, MOST_ROWS_FITTED)

    def _check_parts_agree(self, config: Entry) -> None:
        for key, law in ("q", self.q), ("outlier", self.outlier):
            if law.columns != self.p.columns:
                config.get(key).fail(f"has {law.columns} columns, and `p` has {self.p.columns}")
        for estimator in self.estimators:
            name, recipe = estimator.name, estimator.recipe
            if estimator.is_corrected and self.outliers_in != "both":
                config.get("outliers_in").fail(f'must be "both" for {name} to be valid')
            if self.coverage and recipe.level not in (None, self.coverage):
                config.get("coverage").fail(f"must be {recipe.level} for {name}")


def _distinct(entry: Entry, items: Sequence[T]) -> tuple[T, ...]:
    if len(set(items)) < len(items):
        entry.fail("lists the same thing twice")
    return tuple(items)


def setting_keys(seed: int, n: int, outliers: int) -> np.ndarray:
    """The data of four random keys: for x and for y, that of the clean rows and the outliers'."""
    return np.random.SeedSequence(seed, spawn_key=(n, outliers)).generate_state(8).reshape(2, 2, 2)


def padded_rows(rows: int, all_rows: Iterable[int], strategy: Strategy) -> int:
    """A length that many of a study's samples share, because each length compiles again."""
    shared, *shorter = sorted((length for length in all_rows if length >= rows), reverse=True)
    most = MOST_WIDE_PADDING if is_wide(strategy) else MOST_PADDING
    for length in shorter:
        if shared > most * length:
            shared = length
    return shared


@partial(jit, static_argnums=0)
def _samples(
    rows: int, laws: tuple[Law, Law, Law], keys: Array, n: Array, counts: Array
) -> list[Sample]:
    *clean_laws, outlier = laws
    row, samples = jnp.arange(rows), []
    for law, (clean_key, far_key), count in zip(clean_laws, keys, counts, strict=True):
        clean, far = _rows(law, clean_key, n, rows), _rows(outlier, far_key, count, rows)
        points = jnp.where(row[:, None] < n, clean, jnp.roll(far, n, 0))
        samples.append(Sample(points, row < n + count))
    return samples


def _rows(law: Law, key: Array, count: Array, rows: int) -> Array:
    """An array of shape (rows, columns), at least the first `count` of which are draws."""
    tiles = -(-rows // (ROWS_A_KEY * MOST_STEPS))
    length = tiles * ROWS_A_KEY

    def fill(step: Array, points: Array) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, step * tiles + jnp.arange(tiles))
        drawn = jax.vmap(lambda key: law.draw(key, ROWS_A_KEY))(keys)
        return points.at[step].set(drawn.reshape(length, law.columns))

    empty = jnp.zeros((-(-rows // length), length, law.columns))
    return lax.fori_loop(0, -(-count // length), fill, empty).reshape(-1, law.columns)[:rows]
