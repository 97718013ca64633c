"""Models made from a user's function and parameter pytree, such as a neural network module."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.tree_util import DictKey, KeyPath, SequenceKey

from jaxbreg.core.models.base import Attempt, Model, Theta, Tuning
from jaxbreg.core.models.scaled import unscaled
from jaxbreg.core.numerics.arrays import in_blocks
from jaxbreg.core.numerics.pytree import Frozen, PyTree, pytree_dataclass
from jaxbreg.core.numerics.tracing import Trace, on_copies, traced
from jaxbreg.core.standardise import Affine, plain_bulk
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Integral, Positive, RowTerms, Signed, Term

PROBE_SDS = -1.0, -0.3, 0.6, 1.4  # where in each bulk a parameter's effect on g is measured
FLEXIBLE_PARAMETERS = 50  # a ratio with more is taken for a network
STATIC = {"static": True}


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class StepSizes(Tuning):
    """The sizes of a user's model's steps at its start."""

    probes: Array | None = None  # points (m, d) in the bulks, where the steps are measured
    sds: Array | None = None  # the first bulk's, each given the earlier columns
    step_units: Array | None = None

    def first(self, model: Model, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        if model.flexible:  # a network comes with its own scaling
            return self
        centre, factor = bulks[0]
        z = jnp.outer(jnp.asarray(PROBE_SDS, centre.dtype), jnp.ones_like(centre))
        probes = model.known_support.nearest(jnp.concatenate([bulk.place(z) for bulk in bulks]))
        placed = dataclasses.replace(self, probes=probes, sds=jnp.diagonal(factor))
        units = placed.units_at(*unscaled(model, model.start(bulks)))
        return dataclasses.replace(placed, step_units=units)

    def units_at(self, model: Model, theta: Theta) -> Array:
        """For each parameter, the power of 16 that changes the user's function by about 1.

        The data's own scale limits the power, so that data of order 1 gets steps of 1.
        """
        probes, sds = self.probes, self.sds
        assert probes is not None and sds is not None
        flat, unravel = ravel_pytree(theta)
        slopes = jax.jacrev(lambda flat: model.evaluate(unravel(flat), probes)[0])(flat)
        logs = jnp.log(jnp.where(jnp.isfinite(slopes), jnp.abs(slopes), 0).max(0))
        if model.signed and model.target.per_volume:
            logs += jnp.log(sds).sum()
        limit = 2 * jnp.abs(jnp.log(sds)).max()
        logs = jnp.where(jnp.isfinite(logs), jnp.clip(logs, -limit, limit), 0)
        return 16 ** -jnp.trunc(lax.stop_gradient(logs) / math.log(16))


@dataclasses.dataclass(frozen=True, repr=False)
class Custom(Model):
    """θ means whatever the user's function makes of it, so the data keeps its own units."""

    fn: Callable[..., Array]  # `Frozen`, and a `Trace` once the model has met its data
    init: Theta
    point_shape: tuple[int, ...] = dataclasses.field(default=(), metadata=STATIC, kw_only=True)
    name: str = dataclasses.field(default="", metadata=STATIC, kw_only=True)
    tuning: StepSizes = dataclasses.field(default=StepSizes(), kw_only=True)

    has_fixed_start = True

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"The first argument must be a function of (theta, point): {self.fn!r}")
        if not isinstance(self.fn, Frozen):
            object.__setattr__(self, "name", getattr(self.fn, "__name__", type(self.fn).__name__))
            object.__setattr__(self, "fn", Frozen(self.fn))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def for_points(self, shape: tuple[int, ...]) -> Self:
        return dataclasses.replace(self, init=freeze(self.init), point_shape=shape)

    def traced(self, point: jax.ShapeDtypeStruct) -> Self:
        fn = traced(self._function, *self._argument_shapes(point))
        return Model.traced(dataclasses.replace(self, fn=fn), point)

    def _argument_shapes(self, point: jax.ShapeDtypeStruct) -> tuple[Theta, ...]:
        theta = jax.tree.map(lambda leaf: point.update(shape=np.shape(leaf)), self.init)
        return theta, point.update(shape=self.point_shape)

    @property
    def _function(self) -> Callable[..., Array]:
        """The user's function, taking θ in its frozen form."""
        return self.fn if isinstance(self.fn, Trace) else partial(call_thawed, self.fn)

    def with_tuning(self, tuning: Tuning) -> Self:
        assert isinstance(tuning, StepSizes)
        return dataclasses.replace(self, tuning=tuning)

    def units(self, theta: Theta) -> Array:
        return super().units(theta) if self.tuning.step_units is None else self.tuning.step_units

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, bulks[0].centre.dtype), self.init)

    def _call(self, theta: Theta, points: Array) -> Array:
        return self._at_each(partial(self._function, theta), points)

    def _at_each(self, fn: Callable[[Array], Array], points: Array) -> Array:
        """A function of one row, in the shape that the user gave it, at each of the points."""
        at_points = jax.vmap(lambda point: self._number(fn(point), point))
        return in_blocks(at_points, points.reshape(-1, *self.point_shape))

    def _number(self, value: Array, like: Array) -> Array:
        if jnp.size(value) != 1:
            raise ValueError(f"{self} must return one number a point, not {jnp.shape(value)}.")
        return jnp.asarray(value, like.dtype).reshape(())


@pytree_dataclass
class RatioModel(Custom):
    """The density ratio exp(fn(theta, point)).

    Args:
        fn: log r at one point, which has the shape of a row of the data: () or (d,).
        init: the first θ: any pytree, such as a dict or a Flax NNX or Equinox module.

    >>> tilt = jb.RatioModel(lambda t, x: t * (x - 1) - t**2 / 2, init=0.0)
    >>> print(f"{jb.fit(jb.DensityPower(0.1), tilt, x, y).theta:.0f}")
    -1
    """

    target = Target.RATIO

    @property
    def flexible(self) -> bool:  # type: ignore[override]
        return sum(map(np.size, jax.tree.leaves(self.init))) > FLEXIBLE_PARAMETERS

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self._call(theta, points))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class _RieszSteps(StepSizes):
    def assess(self, model: Model, attempt: Attempt) -> tuple[Array, Array]:
        """float32 cannot tell a redundant term from one far from 0, which it leaves unbalanced."""
        status, retry = super().assess(model, attempt)
        is_narrow = attempt.samples.points.dtype == np.float32
        doubtful = (status == Status.RIDGE.value) & is_narrow
        return first_of((doubtful, Status.OUT_OF_STEPS), otherwise=status), retry


@pytree_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class RieszModel(Custom):
    """The weights g(row) whose mean product with any function f is that of `functional(f, row)`.

    They debias an estimate of that functional of a regression. `DensityPower(1)` gives Riesz
    regression (Chernozhukov, Newey, Quintas-Martinez and Syrgkanis, 2021).

    Args:
        fn, init: as for `RatioModel`, but `fn` gives g itself, which may be negative.
        functional: takes a function of one row, and a row. It must be linear in the function.

    >>> slope = jb.RieszModel(lambda t, row: t * row, 0.0, lambda g, row: jax.grad(g)(row))
    >>> print(f"{jb.fit(jb.DensityPower(1), slope, [-2.0, 2.0]).theta:.2f}")
    0.25
    """

    functional: Callable[[Callable[[Array], Array], Array], Array]
    tuning: StepSizes = dataclasses.field(default=_RieszSteps(), kw_only=True)

    target = Target.RIESZ
    # Its score is most often quadratic in θ, so one long step on all the rows ends the search.
    has_fixed_start, first_radius = False, 64.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.functional):
            raise TypeError(f"functional must be a function of (g, row): {self.functional!r}")
        if not isinstance(self.functional, Frozen):
            object.__setattr__(self, "functional", Frozen(self.functional))

    def traced(self, point: jax.ShapeDtypeStruct) -> Self:
        model = super().traced(point)
        assert isinstance(self.functional, Frozen)
        given = self.functional.value
        # Each score hands it another function, so its trace is only compared, and never replayed.
        code = traced(
            lambda theta, row: given(partial(model._function, theta), row),
            *self._argument_shapes(point),
        )
        return dataclasses.replace(model, functional=Frozen(given, code.replace(value=None)))

    def bulks(self, samples: Tiles) -> Sequence[Affine]:
        return [plain_bulk(samples)]

    def evaluate(self, theta: Theta, points: Array) -> Signed:
        return Signed(self._call(theta, points))

    def row_terms(self, theta: Theta, points: Array) -> RowTerms:
        def data(term: Term) -> Array:
            def of_g(row: Array) -> Array:
                return term(self.evaluate(theta, jnp.asarray(row, points.dtype).reshape(1, -1)))[0]

            return self._at_each(partial(on_copies, self.functional, of_g), points)

        g = self.evaluate(theta, points)
        return RowTerms(data, Integral(lambda term: term(g), g.power))


def is_frozen(node: object) -> bool:
    return isinstance(node, Frozen)


def freeze(tree: PyTree) -> PyTree:
    """The tree with all but its parameters hidden from JAX.

    In a dict or a list every number is a parameter. In a module only the float arrays are.
    """
    has_arrays = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))

    def is_parameter(path: KeyPath, leaf: object) -> bool:
        if not isinstance(leaf, int | float | np.number | np.ndarray | jax.Array):
            return False
        dtype = getattr(leaf, "dtype", np.dtype(type(leaf)))
        if all(isinstance(key, DictKey | SequenceKey) for key in path):
            return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        return jnp.issubdtype(dtype, jnp.floating) and not (has_arrays and type(leaf) is float)

    return jax.tree.map_with_path(
        lambda path, leaf: leaf if is_parameter(path, leaf) else Frozen(leaf),
        tree,
        is_leaf=_is_state,
    )


def _is_state(node: object) -> bool:
    """Whether it is a Flax variable other than a `Param`, such as a running mean."""
    kinds = {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith("flax")}
    return "Variable" in kinds and "Param" not in kinds


def thaw(theta: PyTree) -> PyTree:
    """A fitted θ as the module that it came from, with all that was not trained put back.

    >>> model = jb.RatioModel(lambda t, x: t["f"](t["a"]) * (x - 0.5), {"a": 0.0, "f": jax.lax.neg})
    >>> jb.thaw(jb.fit(jb.Logistic(), model, x, y).theta)["f"] is jax.lax.neg
    True
    """
    return jax.tree.map(
        lambda leaf: leaf.value if is_frozen(leaf) else leaf, theta, is_leaf=is_frozen
    )


def call_thawed(fn: Callable[..., PyTree], theta: PyTree, *arguments: PyTree) -> PyTree:
    """Call a user's function of θ."""
    return fn(thaw(theta), *arguments)
