"""What every model provides."""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.frame import Frame, overlap
from jaxbreg.core.sample import Measure, Rows
from jaxbreg.core.status import Status
from jaxbreg.core.values import Values

#: A pytree of parameters.
Theta = Any


class Target(enum.Enum):
    """What a model estimates."""

    DIFFERENCE = "density difference"
    RATIO = "density ratio"
    DENSITY = "density"


class Model(abc.ABC):
    """A family of functions g(x; θ), with its integrals.

    A new model needs `target`, `evaluate`, `start` and `transform`, and unless it is a ratio,
    `integrate`. The rest have defaults.
    """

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

    @property
    def has_scale(self) -> bool:
        """Whether every positive multiple of a member is a member."""
        return False

    @property
    def signed(self) -> bool:
        """Whether g can be negative, so that `evaluate` returns `Signed` values."""
        return self.target is Target.DIFFERENCE

    @property
    def flexible(self) -> bool:
        """Whether it can fit the noise, and so by default is stopped early or penalised."""
        return False

    def for_points(self, shape: tuple[int, ...]) -> "Model":
        """The model for data whose rows were given in this shape: () or (d,)."""
        return self

    def located(self, samples: Sequence[Rows], bulks: Callable[[], Sequence[Frame]]) -> "Model":
        """The model once it knows where the data lies, if its integrals need that."""
        return self

    @property
    def needs_rows(self) -> bool:
        """Whether `located` reads the samples themselves."""
        return False

    def integrates_well(self, theta: Theta, samples: Sequence[Measure]) -> Array:
        """Whether `integrate` can be trusted at θ."""
        return jnp.asarray(True)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        """The coordinates to solve in."""
        return overlap(bulks)

    @abc.abstractmethod
    def transform(self, theta: Theta, frame: Frame) -> Theta:
        """θ for the points `frame.place(z)`, given θ for the points z."""

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        """∫ fn(g) dx for an elementwise `fn` with fn(0) = 0."""
        raise ValueError(f"{type(self).__name__} cannot integrate this score.")

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        """∫ g^exponent dx."""
        return self.integrate(theta, lambda g: g.power(exponent))

    def l1(self, theta: Theta) -> Array:
        """∫ |g| dx, for a difference."""
        return self.integrate(theta, lambda g: jnp.abs(g.value))

    def freedom(self, theta: Theta) -> int:
        """The number of free parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(theta))

    def move(self, theta: Theta, step: Array) -> Theta:
        """θ after a step of shape (freedom,), in units where 1 is a large change. Always valid."""
        flat, unravel = ravel_pytree(theta)
        return unravel(flat + step * self.units(theta))

    def units(self, theta: Theta) -> Array:
        """A large change in each number of the flattened θ."""
        return jnp.ones_like(ravel_pytree(theta)[0])

    def vanishes(self, theta: Theta) -> Array:
        """Whether g is zero to rounding, so that θ has no direction to move in."""
        return jnp.asarray(False)

    def placement(self, theta: Theta) -> np.ndarray:
        """Which coordinates of a step only place g, and so mean nothing where g is near zero."""
        return np.zeros(self.freedom(theta), bool)

    def diagnose(self, theta: Theta, start: Theta, settled: Array) -> Array:
        """COLLAPSED, DIVERGED or RIDGE if θ lies in such a region, else CONVERGED.

        Until the search has `settled`, θ may yet leave the fringe of a bad region.
        """
        return jnp.asarray(Status.CONVERGED, jnp.int32)
