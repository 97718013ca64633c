"""What every model provides."""

import abc
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, Self, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.support import Support
from jaxbreg.core.numerics.pytree import Node, PyTree
from jaxbreg.core.numerics.tracing import methods_on_copies, with_code
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine, bulks_of, overlap
from jaxbreg.core.status import Status
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Exponent, RowTerms, Values

FIRST_RADIUS = 0.25  # short, so that a search stays in the basin of its robust start

#: A model's parameters.
Theta: TypeAlias = PyTree


class Structure(NamedTuple):
    """A model near some θ, as a function of m indices that are each linear in k features.

    Attributes:
        design: maps points (n, d) to the indices at θ, (m, n), and to m arrays of features (k, n).
            Further rows after the indices are constants, such as a regression's response.
        link: maps the indices to g, or to its `RowTerms`.
        change: maps a step to the change in the features' coefficients, (m, k). It need hold only
            to second order. None if that is the step itself.
        scaling: the change in the coefficients that multiplies g by e, if there is one.
        square_integral: maps a step to ∫ g² dx, to second order, if that is cheaper to
            differentiate than `power_integral` after `move`.
    """

    design: Callable[[Array], tuple[Array, Sequence[Array]]]
    link: Callable[[Array], Values | RowTerms]
    change: Callable[[Array], Array] | None = None
    scaling: np.ndarray | None = None
    square_integral: Callable[[Array], Array] | None = None

    @classmethod
    def linear(
        cls,
        coefficients: Array,
        features: Callable[[Array], Array],
        link: Callable[[Array], Values],
    ) -> "Structure":
        """That of g = link(coefficients · features), for features (k, n) of points (n, d)."""

        def design(points: Array) -> tuple[Array, list[Array]]:
            rows = features(points)
            return (coefficients @ rows)[None], [rows]

        return cls(design, lambda indices: link(indices[0]))


class Attempt(NamedTuple):
    """A finished search, for `Tuning.assess` to judge."""

    start: Theta
    theta: Theta
    status: Array
    samples: Tiles
    sees_scale: Array | bool  # the score's


class Tuning:
    """What a fit adapts in a model to suit its samples, besides θ. The default adapts nothing.

    A fit begins with the `first` tuning. If `assess` asks for a retry, the fit is run once more
    with the `second`. The two normals use that to pin themselves, and a user's density or
    difference to lay its quadrature on the data's clusters.
    """

    pinned: Array | bool = False  # whether steps hold g's location and width at the start's
    has_nodes: bool = False  # whether it lays a quadrature rule, which `second` refines on the rows

    def reads_whole_rows(self, is_retry: bool) -> bool:
        """Whether the start or the nodes need each sample as one array, and not just its sums."""
        return is_retry and self.has_nodes

    @property
    def retries(self) -> bool:
        """Whether `assess` ever asks for a retry."""
        return self.has_nodes

    @property
    def log_volume(self) -> Array | float:
        """The logarithm of the volume that a quadrature weight of 1 stands for."""
        return 0.0

    def first(self, model: "Model", samples: Tiles, bulks: Sequence[Affine]) -> Self:
        return self

    def second(self, samples: Tiles, bulks: Sequence[Affine]) -> Self:
        """The tuning for a retry. Its arrays have the shapes of the first's."""
        return self

    def tabulated(self) -> Self:
        """The tuning with its nodes computed. They are too large to keep in a `Fit`."""
        return self

    def assess(self, model: "Model", attempt: Attempt) -> tuple[Array, Array]:
        """The attempt's final status, and whether to retry."""
        return attempt.status, jnp.asarray(False)


class Model(Node, abc.ABC):
    """A family of functions g(x; θ), with its integrals.

    A new model needs `target`, `evaluate` and `start`, and `integrate` unless it is a ratio. If it
    also defines `transform`, it is solved in standardised coordinates, and so in any units.
    """

    has_scale = False  # whether every positive multiple of a member is a member
    flexible = False  # whether it can fit the noise, and so is stopped early or penalised
    has_fixed_start = False  # whether it starts at one g on any data, so a few rows can lead
    is_well_conditioned = False  # whether only redundant or runaway parameters have no curvature
    spans_normals = False  # whether it is the normal family, where score matching needs no units
    first_radius = FIRST_RADIUS  # Newton's longest first step by default

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        # Two methods return functions, which a trace cannot.
        methods_on_copies(cls, _PROBES.keys() - {"structure", "row_terms"})
        # A parent's structure would describe the parent's g and steps.
        if "structure" not in vars(cls) and {"evaluate", "move", "units"} & set(vars(cls)):
            cls.structure = Model.structure  # type: ignore[method-assign]
        if "start" in vars(cls) and "has_fixed_start" not in vars(cls):
            cls.has_fixed_start = False

    @property
    @abc.abstractmethod
    def target(self) -> Target:
        """What the model estimates."""

    @abc.abstractmethod
    def evaluate(self, theta: Theta, points: Array) -> Values:
        """g at points of shape (n, d)."""

    @abc.abstractmethod
    def start(self, bulks: Sequence[Affine]) -> Theta:
        """A first θ, from a normal fitted to the bulk of each sample."""

    def transform(self, theta: Theta, frame: Affine) -> Theta:
        """θ for the points `frame.place(z)`, given θ for the points z."""
        return theta

    def bulks(self, samples: Tiles) -> Sequence[Affine]:
        """A normal for the bulk of each sample, from which the frame and the start are taken."""
        return bulks_of(samples, not self.has_fixed_start or self.tuning.has_nodes)

    def frame(self, bulks: Sequence[Affine]) -> Affine:
        """The coordinates to solve in: the data's own, unless the model can `transform` θ."""
        if type(self).transform is Model.transform:
            return Affine.identity(bulks[0].centre)
        return overlap(bulks)

    @property
    def known_support(self) -> Support:
        """Where g lives. It is 0 elsewhere."""
        return Support()

    @property
    def signed(self) -> bool:
        """Whether g can be negative, so that `evaluate` returns `Signed` values."""
        return self.target.signed

    # Integrals.

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """∫ fn(g) dx for an elementwise `fn` with fn(0) = 0."""
        raise ValueError(f"{type(self).__name__} cannot integrate this score.")

    def nodes_near(self, theta: Theta) -> tuple[Array, Array] | None:
        """The nodes (m, d) and weights (m,), if its integrals near θ are sums over those."""
        return None

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        """∫ g^exponent dx."""
        return self.integrate(theta, lambda g: g.power(exponent))

    def l1(self, theta: Theta) -> Array:
        """∫ |g| dx, for a difference."""
        return self.integrate(theta, lambda g: jnp.abs(g.value))

    def row_terms(self, theta: Theta, points: Array) -> RowTerms:
        """Each row's terms of both integrals, if the target takes them `by_row`."""
        raise NotImplementedError(f"{type(self).__name__} needs the method row_terms.")

    def moments(self, theta: Theta, points: Array) -> tuple[Array, Array]:
        """A conditional density's mean and standard deviation, at the x of each point."""
        raise NotImplementedError(f"{type(self).__name__} needs the method moments.")

    # Adapting to the data.

    def for_points(self, shape: tuple[int, ...]) -> "Model":
        """The model for data whose rows were given in this shape: () or (d,)."""
        return self

    def for_score(self, score: Score) -> "Model":
        """The model with the start and the checks that this score needs."""
        return self

    def traced(self, point: jax.ShapeDtypeStruct) -> Self:
        """The model with its user's code as it is now, for rows like `point`, of shape (d,)."""
        bulk = Affine._make((point, point.update(shape=2 * point.shape)))
        return with_code(self, _PROBES, bulk)

    @property
    def tuning(self) -> Tuning:
        return Tuning()

    def with_tuning(self, tuning: Tuning) -> Self:
        return self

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

        A search is `steady` once the predicted fall in the score is small against the score. It is
        `settled` once that fall is small against either the score or its starting value.
        """
        return jnp.asarray(Status.OUT_OF_STEPS, jnp.int32)


def tabulated(model: Model) -> Model:
    """The model with any quadrature nodes computed once, ahead of a loop that reads them."""
    return model.with_tuning(model.tuning.tabulated())


def is_strong_pole(power: Array, alpha: Array) -> Array:
    """Whether g^α has infinite variance, where g goes as this power of the distance from an end.

    A power score's mean over the rows is then led by the few that are nearest to the end.
    """
    return (1 + 2 * alpha).astype(power.dtype) * power <= -1


def alpha_of(score: Score) -> Array:
    """A power score's α, and 0 for any other score. The float32 keeps a fit's arrays narrow."""
    return cast(Array, np.float32(1) * getattr(score, "alpha", 0))


def _start(model: Model, bulk: Affine) -> Theta:
    return model.start(model.target.samples * [bulk])


def _zero_step(model: Model, bulk: Affine) -> Array:
    return jnp.zeros(model.parameter_count(_start(model, bulk)), bulk.centre.dtype)


def _probe_structure(model: Model, bulk: Affine) -> PyTree:
    if (structure := model.structure(_start(model, bulk))) is None:
        return None
    indices, features = structure.design(bulk.factor)
    step = _zero_step(model, bulk)
    of_step = [fn(step) for fn in (structure.change, structure.square_integral) if fn]
    return _numbers(structure.link(indices)), features, structure.scaling, of_step


def _numbers(g: Values | RowTerms) -> PyTree:
    """Arrays that show what g computes."""
    return (g.data(itemgetter(0)), g.base.of_power(2)) if isinstance(g, RowTerms) else g


# `with_code` traces these calls of a user's methods, to learn whether the model has changed.
_PROBES: dict[str, Callable[[Model, Affine], PyTree]] = {
    "start": _start,
    "evaluate": lambda model, bulk: model.evaluate(_start(model, bulk), bulk.factor),
    "transform": lambda model, bulk: model.transform(_start(model, bulk), bulk),
    "integrate": lambda model, bulk: model.integrate(_start(model, bulk), lambda g: g.value),
    "power_integral": lambda model, bulk: model.power_integral(_start(model, bulk), 2),
    "l1": lambda model, bulk: model.l1(_start(model, bulk)),
    "row_terms": lambda model, bulk: _numbers(model.row_terms(_start(model, bulk), bulk.factor)),
    "structure": _probe_structure,
    "move": lambda model, bulk: model.move(_start(model, bulk), _zero_step(model, bulk)),
    "units": lambda model, bulk: model.units(_start(model, bulk)),
}
