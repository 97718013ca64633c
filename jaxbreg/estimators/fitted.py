"""Results: a pure function of encoded rows with the encoding that makes them, and how they print.

The plainest such function is a model with its fitted parameters.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.pytree import Frozen, PyTree, floats_as, pytree_dataclass, with_copies
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Values
from jaxbreg.data.frames.encoding import Encoding
from jaxbreg.data.inputs import new_points
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.padded import TILE, in_float64, in_tiles

#: This metadata marks a dataclass field that is not a child of its pytree.
STATIC = {"static": True}
#: Log-ratios are clipped here, far beyond what any sample could resolve.
LARGEST_LOG = 50.0
#: A relative ratio is taken to stay this share below its bound, where p / q would be infinite.
RELATIVE_MARGIN = 0.02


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


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class FittedModel:
    """log(p / q) from a model of a ratio, or p − q from a model of a difference.

    Attributes:
        name: how it was fitted, for printing.
        scaling, factor: the model sees z, where factor z = scaling(x). None is the identity.
        log_volume: a difference is the model's value over this volume.
        relative: the share α, if the model is of p / (αp + (1 − α)q).
        tuning: the width and the ridge that a kernel search chose, for printing.
    """

    name: str = dataclasses.field(metadata=STATIC)
    model: Model
    theta: Theta
    scaling: Scaling
    factor: np.ndarray | None = None
    log_volume: float = 0.0
    relative: float = 0.0
    tuning: tuple[float, float] | None = None

    @classmethod
    def of(cls, name: str, fit: Fit, extent: np.ndarray) -> Self:
        """`extent` (d,) is about how far the data lies from the centre of the fit's frame."""
        spread = np.ldexp(1.0, np.frexp(extent)[1])  # Dividing by a power of two rounds nothing.
        centre, factor = map(np.asarray, fit.frame)
        scaling, log_volume = Scaling(centre, spread), float(np.log(np.diag(factor)).sum())
        return cls(
            name, fit.model, fit.standard_theta, scaling, factor / spread[:, None], log_volume
        )

    def describe(self, names: Sequence[str]) -> str:
        if self.tuning is None:
            return self.name
        if not self.theta["weights"].any():
            return f"{self.name}; no difference was found"
        count, (width, ridge) = len(self.theta["weights"]), self.tuning
        return (
            f"{self.name}; {count} kernels of width {width:.2g} standard deviations, "
            f"ridge {ridge:.2g}"
        )

    def __call__(self, points: Array) -> Array:
        frame = None
        if self.factor is not None:
            frame = Affine(jnp.zeros_like(self.factor[0]), jnp.asarray(self.factor))
        values = values_at(self.model, frame, self.theta, self.scaling(points))
        if self.model.target is Target.DIFFERENCE:
            return values.value * jnp.exp(-self.log_volume)
        return log_ratio(values, self.relative)


def log_ratio(ratio: Values, relative: float | Array) -> Array:
    """log(p / q), from an estimate of p / (αp + (1 − α)q) that may be negative."""
    if isinstance(ratio, Positive):
        log = ratio.log
    else:
        positive = ratio.value > 0
        log = jnp.log(jnp.where(positive | jnp.isnan(ratio.value), ratio.value, 1))
        log -= LARGEST_LOG * ~positive
    log = jnp.clip(log, -LARGEST_LOG, LARGEST_LOG)
    return log + jnp.log((1 - relative) / jnp.maximum(1 - relative * jnp.exp(log), RELATIVE_MARGIN))


def summary(head: str, *details: str, left_out: Sequence[str]) -> str:
    return "\n  ".join([head, *filter(None, [*details, left_out_remark(left_out)])])


def left_out_remark(names: Sequence[str]) -> str:
    return f"left out as identifiers or free text: {', '.join(names)}" if names else ""
