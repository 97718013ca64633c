"""The kinds of term, and a log-ratio that is their sum.

A basis is k features of a view. Padding features are 0.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import floats_as, pytree_dataclass
from jaxbreg.estimators.features import kernels, products
from jaxbreg.estimators.learner.trees import Trees
from jaxbreg.estimators.learner.view import Coordinates, View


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
        on_axis = jax.lax.stop_gradient(view.values[axis])
        at = jnp.searchsorted(values, on_axis)
        return jnp.where(values[at] == on_axis, effects[at], otherwise)


class RowKeys(NamedTuple):
    """A hash of each row's cells."""

    multipliers: Any  # (A,)

    def __call__(self, cells: Any) -> Any:
        return (self.multipliers[:, None] * cells).sum(0, dtype=jnp.int32)


class RowLookup(NamedTuple):
    """An effect for each repeated row."""

    key: RowKeys
    keys: Any  # (M,) ascending, padded with the largest integer
    effects: Any  # (M,)

    def __call__(self, view: View) -> Array:
        at = jnp.searchsorted(self.keys, keys := self.key(view.cells))
        return jnp.where(self.keys[at] == keys, self.effects.astype(view.values.dtype)[at], 0)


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

    in_parts: ClassVar[bool] = True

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
