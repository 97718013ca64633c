"""What every model provides."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.numerics.pytree import Node
from jaxbreg.core.numerics.tracing import methods_on_copies, with_code
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Frame, overlap
from jaxbreg.core.status import Status
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Values

#: A pytree of parameters.
Theta = Any


class Structure(NamedTuple):
    """A model near some θ, as a function of m indices that are each linear in k features.

    Attributes:
        design: maps points (n, d) to the indices at θ, (m, n), and to m arrays of features (k, n).
        link: maps the indices to g.
        change: maps a step to the change in the features' coefficients, (m, k). It need hold only
            to second order. None if that is the step itself.
        scaling: the change in the coefficients that multiplies g by e, if there is one.
        square_integral: maps a step to ∫ g² dx, to second order, if that is cheaper to
            differentiate than `power_integral` after `move`.
    """

    design: Callable[[Array], tuple[Array, Sequence[Array]]]
    link: Callable[[Array], Values]
    change: Callable[[Array], Array] | None = None
    scaling: Any = None
    square_integral: Callable[[Array], Array] | None = None


class Search(NamedTuple):
    """A finished search, as its model assesses it."""

    start: Theta
    theta: Theta
    status: Array
    samples: Tiles
    sees_scale: Array | bool  # the score's
    scale: Array | float = 1.0  # by which an enclosing model multiplies g


class Model(Node, abc.ABC):
    """A family of functions g(x; θ), with its integrals.

    A new model needs `target`, `evaluate`, `start` and `transform`, and unless it is a ratio,
    `integrate`. The rest have defaults.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        methods_on_copies(cls, _PROBES.keys() - {"structure"})  # that one returns functions
        if "structure" not in vars(cls) and {"evaluate", "move", "units"} & set(vars(cls)):
            cls.structure = Model.structure  # type: ignore[method-assign]  # a parent's is stale

    @property
    @abc.abstractmethod
    def target(self) -> Target:
        """What the model estimates."""

    @abc.abstractmethod
    def evaluate(self, theta: Theta, points: Array) -> Values:
        """g at points of shape (n, d)."""

    @abc.abstractmethod
    def start(self, bulks: Sequence[Frame]) -> Theta:
        """A first θ, from a normal fitted to the bulk of each sample."""

    @abc.abstractmethod
    def transform(self, theta: Theta, frame: Frame) -> Theta:
        """θ for the points `frame.place(z)`, given θ for the points z."""

    @property
    def has_scale(self) -> bool:
        """Whether every positive multiple of a member is a member."""
        return False

    @property
    def signed(self) -> bool:
        """Whether g can be negative, so that `evaluate` returns `Signed` values."""
        return self.target.signed

    @property
    def flexible(self) -> bool:
        """Whether it can fit the noise, and so by default is stopped early or penalised."""
        return False

    @property
    def spans_normals(self) -> bool:
        """Whether it is the normal family, where score matching is the same in any coordinates."""
        return False

    # Integrals.

    def for_score(self, score: Score) -> "Model":
        """The model, less any preparation for integrals that this score does not take."""
        return self

    @property
    def log_volume(self) -> Any:
        """That of the data's bulk in the model's coordinates, if those are not standardised."""
        return 0.0

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """∫ fn(g) dx for an elementwise `fn` with fn(0) = 0."""
        raise ValueError(f"{type(self).__name__} cannot integrate this score.")

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        """∫ g^exponent dx."""
        return self.integrate(theta, lambda g: g.power(exponent))

    def l1(self, theta: Theta) -> Array:
        """∫ |g| dx, for a difference."""
        return self.integrate(theta, lambda g: jnp.abs(g.value))

    # Adapting to the data.

    def for_points(self, shape: tuple[int, ...]) -> "Model":
        """The model for data whose rows were given in this shape: () or (d,)."""
        return self

    def traced(self, point: jax.ShapeDtypeStruct) -> Self:
        """The model with its user's code as it is now, for rows like `point`, of shape (d,)."""
        bulk = Frame._make((point, point.update(shape=2 * point.shape)))
        return with_code(self, _PROBES, bulk)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        """The coordinates to solve in."""
        return overlap(bulks)

    def located(self, bulks: Sequence[Frame]) -> "Model":
        """The model once it knows where the data lies."""
        return self

    def tabulated(self) -> "Model":
        """The located model with its quadrature computed, which is too large to keep in a fit."""
        return self

    def with_arrays_of(self, original: Self) -> "Model":
        """The located model, with the arrays that the user gave put back for their derivatives."""
        return original

    # Steps.

    def structure(self, theta: Theta) -> Structure | None:
        """The features that make its Hessian a Gram matrix. Without any it gets plain autodiff."""
        return None

    def parameter_count(self, theta: Theta) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(theta))

    def move(self, theta: Theta, step: Array) -> Theta:
        """θ after a step with one number for each parameter, where 1 is a large change."""
        flat, unravel = ravel_pytree(theta)
        return unravel(flat + step * self.units(theta))

    def units(self, theta: Theta) -> Array:
        """A large change in each number of the flattened θ."""
        return jnp.ones_like(ravel_pytree(theta)[0])

    # Statuses.

    def vanishes(self, theta: Theta) -> Array:
        """Whether g is zero to rounding, so that θ has no direction to move in."""
        return jnp.asarray(False)

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        """The status that ends a search at θ, or OUT_OF_STEPS to leave it to the stopping rule.

        A search is `steady` once the gain left is small against the score, and `settled` once it
        is small against that or against the score at the start.
        """
        return jnp.asarray(Status.OUT_OF_STEPS, jnp.int32)

    def assess(self, search: Search) -> tuple[Array, Array]:
        """The final status, and whether to fit `for_retry` in its place."""
        return search.status, jnp.asarray(False)

    @property
    def retries(self) -> bool:
        """Whether `assess` ever asks for a second attempt."""
        return False

    def for_retry(self, samples: Tiles, bulks: Sequence[Frame]) -> "Model":
        """The located model for a second attempt, with the same pytree structure."""
        return self

    @property
    def reads_rows(self) -> bool:
        """Whether `for_retry` refines the model's integrals from the samples' rows."""
        return False

    @property
    def is_pinned(self) -> Array:
        """Whether steps hold g's location and width at the start's."""
        return jnp.asarray(False)


def _first(model: Model, bulk: Frame) -> Theta:
    return model.start(model.target.samples * [bulk])


def _step(model: Model, bulk: Frame) -> Array:
    return jnp.zeros(model.parameter_count(_first(model, bulk)), bulk.centre.dtype)


def _structure(model: Model, bulk: Frame) -> Any:
    if (structure := model.structure(_first(model, bulk))) is None:
        return None
    indices, features = structure.design(bulk.factor)
    of_step = [fn(_step(model, bulk)) for fn in (structure.change, structure.square_integral) if fn]
    return structure.link(indices), features, structure.scaling, of_step


# A call of each method that says what the model is, in case a user has written it.
_PROBES: dict[str, Callable[[Model, Frame], Any]] = {
    "start": _first,
    "evaluate": lambda model, bulk: model.evaluate(_first(model, bulk), bulk.factor),
    "transform": lambda model, bulk: model.transform(_first(model, bulk), bulk),
    "integrate": lambda model, bulk: model.integrate(_first(model, bulk), lambda g: g.value),
    "power_integral": lambda model, bulk: model.power_integral(_first(model, bulk), 2),
    "l1": lambda model, bulk: model.l1(_first(model, bulk)),
    "structure": _structure,
    "move": lambda model, bulk: model.move(_first(model, bulk), _step(model, bulk)),
    "units": lambda model, bulk: model.units(_first(model, bulk)),
}
