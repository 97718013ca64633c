"""The kinds of term, a log-ratio that is their sum, and that sum as a model for the engine.

A basis is k features of a view. Padding features are 0.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import floats_as, pytree_dataclass, with_copies
from jaxbreg.core.numerics.special import exp
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive
from jaxbreg.estimators.learner.view import CELLS, Coordinates, View, lookup, take
from jaxbreg.estimators.padded import in_parts, padded, rounded_up

SMALLEST_EXPONENT = -30.0  # A product of smaller kernels could be subnormal, which is slow.
FEWEST_FEATURES = 32  # Features are padded to a power of 2, and to at least this many.
NO_KEY = np.iinfo(np.int32).max
STORED_TREES = 32  # Every term holds this many trees, so that one program evaluates them all.


def products(coordinates: Array, factors: Array) -> Array:
    """The products of the coordinates that each column of `factors` (m, k) names."""
    return math.prod(
        (take(coordinates, rows) for rows in factors[1:]), start=take(coordinates, factors[0])
    )


def kernels(coordinates: Array, centres: Array, precisions: Array | float = 1.0) -> Array:
    """Gaussian kernels at `centres` (k, d), with one precision or one for each (k, 1)."""
    # With a spare row, XLA cannot overwrite the product, in a loop that it does not vectorise.
    along = (jnp.pad(centres, [(0, 1), (0, 0)]) @ coordinates)[:-1]
    of_rows = jnp.ones_like(centres[0]) @ jnp.square(coordinates)
    exponent = along - of_rows[None] / 2 - jnp.square(centres).sum(1, keepdims=True) / 2
    return exp(jnp.clip(exponent * precisions, SMALLEST_EXPONENT, 0))


class Monomials(NamedTuple):
    """Products of two coordinates of one system, of which one may be the constant."""

    system: Any
    factors: Any  # (2, k)
    scales: Any  # (k,)

    def __call__(self, view: View) -> Array:
        lifted = view.lifted[self.system]
        return products(lifted, self.factors) * self.scales.astype(lifted.dtype)[:, None]


class Bumps(NamedTuple):
    """Gaussian kernels in the places along some axes."""

    sharpness: Any  # (A,) 1 / width, or 0 for an axis that is not used
    centres: Any  # (k, A), in widths
    heights: Any  # (k,)

    def __call__(self, view: View) -> Array:
        sharpness, centres, heights = floats_as(view.places.dtype, self)
        return heights[:, None] * kernels(sharpness[:, None] * view.places, centres)


class Boxes(NamedTuple):
    """Indicators of low < value ≤ high on each of up to three axes. Equal ends make a point."""

    axes: Any  # (3,)
    lows: Any  # (3, k)
    highs: Any  # (3, k)

    def __call__(self, view: View) -> Array:
        inside: Any = True
        for axis, lows, highs in zip(*floats_as(view.values.dtype, self), strict=True):
            values = view.values[axis][None]
            inside &= (lows[:, None] < values) & (values < highs[:, None]) | (
                values == highs[:, None]
            )
        return inside.astype(view.places.dtype)


Basis = Monomials | Bumps | Boxes


def width_for(count: int) -> int:
    return rounded_up(count, FEWEST_FEATURES)


def monomials(system: int, left: np.ndarray, right: np.ndarray) -> Monomials:
    width = width_for(len(left))
    factors = padded(np.array([left, right], np.int32), 2, width)
    return Monomials(np.int32(system), factors, padded(np.where(left == right, 0.5, 1), width))


def bumps(count: int, slots: Sequence[int], width: float, centres: np.ndarray) -> Bumps:
    """For a view of `count` axes, and centres (k, slots)."""
    sharpness, scaled = np.zeros(count), np.zeros((width_for(len(centres)), count))
    sharpness[slots], scaled[: len(centres), slots] = 1 / width, centres / width
    return Bumps(sharpness, scaled, padded(np.ones(len(centres)), len(scaled)))


def boxes(slots: Sequence[int], bounds: np.ndarray) -> Boxes:
    """From bounds (k, slots, 2)."""
    lows, highs = (np.full((3, width_for(len(bounds))), end) for end in (-np.inf, np.inf))
    lows[:, len(bounds) :] = np.inf
    lows[: len(slots), : len(bounds)], highs[: len(slots), : len(bounds)] = bounds.T
    return Boxes(padded(np.array(slots, np.int32), 3), lows, highs)


class Linear(NamedTuple):
    basis: Basis
    weights: Any  # (k,)

    def __call__(self, view: View) -> Array:
        return self.weights.astype(view.places.dtype) @ self.basis(view)


class Lookup(NamedTuple):
    """An effect for each of a column's repeated values, and one for any other value."""

    axis: Any
    values: Any  # (M,) ascending, padded with infinity
    effects: Any  # (M,)
    otherwise: Any

    def __call__(self, view: View) -> Array:
        axis, values, effects, otherwise = floats_as(view.values.dtype, self)
        on_axis = lax.stop_gradient(view.values[axis])
        at = jnp.searchsorted(values, on_axis)
        return jnp.where(values[at] == on_axis, effects[at], otherwise)


class RowLookup(NamedTuple):
    """An effect for each repeated row, by a hash of its cells."""

    multipliers: Any  # (A,)
    keys: Any  # (M,) ascending, padded with `NO_KEY`
    effects: Any  # (M,)

    def __call__(self, view: View) -> Array:
        at = jnp.searchsorted(self.keys, keys := cell_keys(self.multipliers, view.cells))
        return jnp.where(self.keys[at] == keys, self.effects.astype(view.values.dtype)[at], 0)


def cell_keys(multipliers: Any, cells: Any) -> Any:
    return (multipliers[:, None] * cells).sum(0, dtype=jnp.int32)


def padded_keys(keys: np.ndarray) -> np.ndarray:
    """A lookup's ascending keys or values, with at least one entry of padding."""
    length = rounded_up(len(keys) + 1, CELLS, 8)
    fill = np.inf if keys.dtype == float else NO_KEY
    return np.pad(keys, (0, length - len(keys)), constant_values=fill)


class Tree(NamedTuple):
    """A full binary tree. The root is node 1, and node i has the children 2i and 2i + 1."""

    axes: Any  # (leaves,) of each node
    right: Any  # (leaves, bins) whether a bin goes to the second child
    values: Any  # (leaves,)

    def descend(self, bins: Array, nodes: Array) -> Array:
        """From `nodes` (n,) to their children, for rows with these bins (A, n)."""
        rows = jnp.arange(len(nodes), dtype=nodes.dtype)
        on_axis = take(bins.ravel(), take(self.axes, nodes) * len(nodes) + rows)
        return 2 * nodes + take(self.right.ravel(), nodes * self.right.shape[1] + on_axis)

    def __call__(self, bins: Array) -> Array:
        leaves, root = len(self.values), jnp.ones(bins.shape[1], jnp.int32)
        depth = leaves.bit_length() - 1
        return take(
            self.values,
            lax.fori_loop(0, depth, lambda _, at: self.descend(bins, at), root) - leaves,
        )


class Trees(NamedTuple):
    """A sum of trees."""

    bins: Any  # (A, cells) the bin of each cell
    trees: Tree  # stacked

    @classmethod
    def terms(cls, bins: np.ndarray, trees: Tree) -> list[Self]:
        """Any number of trees, as terms of one shape."""
        parts = zip(*(in_parts(field, STORED_TREES) for field in trees), strict=True)
        return [cls(bins, Tree(*part)) for part in parts]

    def __call__(self, view: View) -> Array:
        bins = lookup(self.bins, view.cells)

        def add(total: Array, tree: Tree) -> tuple[Array, None]:
            return total + tree(bins).astype(total.dtype), None

        return lax.scan(add, jnp.zeros_like(view.values[0]), self.trees)[0]


Term = Linear | Lookup | RowLookup | Trees


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class TermSum:
    """log r. Each term compiles by itself, so that a new sum of them needs no compiling.

    Attributes:
        labels: each term's name, and its columns. A mix of columns is −1.
        mixings: for each of the first terms, the orthogonal combinations (m, k) of its basis's
            features that were fitted.
    """

    coordinates: Coordinates
    intercept: Any
    terms: tuple[Term, ...]
    labels: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})
    mixings: tuple[np.ndarray, ...] = ()

    compiles_itself: ClassVar[bool] = True

    def __call__(self, points: Any) -> Array:
        return self.at(self.coordinates(points))

    def at(self, view: View) -> Array:
        total = _constant(self.intercept, view)
        for term in self.terms:
            total = _add(total, term, view)
        return total

    def features(self, points: Array) -> Array:
        """A constant, the combinations in `mixings`, and the sum of any other terms. (k, n)."""
        view = self.coordinates(points)
        parts = [jnp.ones_like(view.places[:1])]
        for term, mixing in self._fitted():
            parts.append(mixing.astype(points.dtype) @ term.basis(view)[: mixing.shape[1]])
        if fixed := self.terms[len(self.mixings) :]:
            rest = dataclasses.replace(self, intercept=np.zeros(()), terms=fixed)
            parts.append(rest.at(view)[None])
        return jnp.concatenate(parts)

    def coefficients(self) -> np.ndarray:
        """Those of the `features` that give this function."""
        fitted = [
            mixing @ term.weights[: mixing.shape[1]] / np.square(mixing).sum(1)
            for term, mixing in self._fitted()
        ]
        fixed = [1.0] if len(self.terms) > len(self.mixings) else []
        return np.concatenate([[self.intercept], *fitted, fixed])

    def _fitted(self) -> Iterator[tuple[Linear, np.ndarray]]:
        linear = (term for term in self.terms if isinstance(term, Linear))
        return zip(linear, self.mixings, strict=False)

    def describe(self, names: Sequence[str]) -> str:
        def listed(columns: Sequence[int]) -> str:
            shown = dict.fromkeys("a mix of columns" if j < 0 else names[j] for j in columns)
            return " and ".join(shown) if len(shown) <= 3 else f"{len(shown)} columns"

        parts = list(dict.fromkeys(f"{name} {listed(columns)}" for name, columns in self.labels))
        parts[4:] = [f"{len(parts) - 4} more terms"] if len(parts) > 5 else parts[4:]
        return "logistic score; log-ratio " + (" + ".join(parts) or "0, as no difference was found")


@jit
def _constant(value: Array, view: View) -> Array:
    return jnp.full_like(view.values[0], value)


@partial(jit, serial=True)
def _add(total: Array, term: Term, view: View) -> Array:
    return total + term(view)


class ChosenTerms(Model):
    """r(x) = exp(weights · features(x)), as `density_ratio(x, y).model` returns it.

    The features are a constant, those of the smooth terms and steps in the order of `.method`, and
    the sum of any trees and lookups. A fit starts from the θ that gives the ratio itself.

    >>> model = jb.density_ratio(x, y).model
    >>> model.features(x[:5, None]).shape
    (5, 2)
    >>> print(f"{jb.fit(jb.KullbackLeibler(), model, x, y).l1:.1f}")
    0.8
    """

    target = Target.RATIO
    has_scale = True

    def __init__(self, function: TermSum, columns: int) -> None:
        # Its arrays are NumPy's, and so static: a batch of fits holds one copy of them.
        self.function, self.columns = function, columns

    def __repr__(self) -> str:
        return f"ChosenTerms({len(self.function.coefficients())} features)"

    def for_points(self, shape: tuple[int, ...]) -> "ChosenTerms":
        if (columns := shape[0] if shape else 1) != self.columns:
            raise ValueError(f"These terms were chosen for {self.columns} columns, not {columns}.")
        return self

    def features(self, points: Array) -> Array:
        """The features (n, k) of points (n, d)."""
        return with_copies(self.function).features(jnp.asarray(points)).T

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self.features(points) @ theta["weights"])

    def structure(self, theta: Theta) -> Structure:
        def design(points: Array) -> tuple[Array, list[Array]]:
            features = self.features(points).T
            return (theta["weights"] @ features)[None], [features]

        return Structure(design, lambda indices: Positive(indices[0]))

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return {"weights": jnp.asarray(self.function.coefficients(), bulks[0].centre.dtype)}
