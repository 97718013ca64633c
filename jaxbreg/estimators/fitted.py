"""A fitted result: a pure function of encoded rows, and the encoding that makes those rows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.pytree import Frozen, PyTree, floats_as, with_copies
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.inputs import new_points
from jaxbreg.estimators.padded import TILE, in_float64, in_tiles

#: This metadata marks a dataclass field that is not a child of its pytree.
STATIC = {"static": True}


class Function(Protocol):
    """A registered pytree. Its float leaves are cast to the points' dtype before it is called.

    To keep the digits of offset data in float32, it should start with a `Scaling`.
    """

    def describe(self, names: Sequence[str]) -> str:
        """How it was fitted, given the columns' names."""

    def __call__(self, points: Array) -> Array:
        """Its values (m,) at points (m, d), in pure JAX."""


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fitted:
    """A fitted function. Each subclass is a dataclass, and is registered here as a pytree.

    Concrete points are checked, and give NumPy float64 whether or not x64 is on. Traced points
    give a traced array of their own dtype.
    """

    function: Function
    encoding: Encoding = dataclasses.field(metadata=STATIC)
    #: Concrete points are snapped to these, which are each column's repeated values.
    ties: Sequence[np.ndarray] = dataclasses.field(default=(), kw_only=True, metadata=STATIC)

    tile: ClassVar[int] = TILE

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def _flatten(self) -> tuple[list[PyTree], tuple[tuple[str, ...], Frozen]]:
        static = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        names = tuple(f.name for f in dataclasses.fields(self) if not f.metadata.get("static"))
        return [static.pop(name) for name in names], (names, Frozen(static))

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, ...], Frozen], children: Sequence[PyTree]) -> Self:
        return cls(**dict(zip(static[0], children, strict=True)), **static[1].value)

    @property
    def method(self) -> str:
        """The score and the model that were chosen."""
        return self.function.describe(self.encoding.names)

    def __call__(self, points: object) -> Any:
        """The values (m,) at points (m,) or (m, d), or at the rows of a table."""
        return self._values(points)

    def _values(self, points: object) -> Any:
        rows = new_points(points, self.encoding, self.ties)
        if is_traced((self.function, rows)):
            copies = with_copies(self.function)
            return _apply(copies, jnp.asarray(rows))
        return evaluate(self.function, rows, self.tile)


def evaluate(
    function: Callable[[Array], Array], points: np.ndarray, tile: int = TILE
) -> np.ndarray:
    """A callable pytree's values at rows of the host, in float64 and in tiles of one shape.

    It may return several values for a row, along axes after the first.
    """
    with in_float64():
        function = jax.device_put(function)
        return in_tiles(lambda rows: _apply(function, rows), np.asarray(points, float), tile)


def _in_dtype_of_points(function: Callable[[Array], Array], points: Array) -> Array:
    return floats_as(points.dtype, function)(points)


_compiled = jit(_in_dtype_of_points, serial=True)


def _apply(function: Callable[..., Array], points: Array | np.ndarray) -> Array:
    """A function whose structure changes from fit to fit compiles its own parts."""
    if getattr(function, "compiles_itself", False):
        return function(points)
    return _compiled(function, points)
