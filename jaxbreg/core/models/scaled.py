"""A model times a free positive factor."""

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Model, Structure, Theta, Tuning
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.values import Exponent, RowTerms, Values


def _of_inner(name: str) -> Any:
    """A member that the scale does not change."""
    return property(attrgetter(f"model.{name}"))


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled(Model):
    """c·g(x; θ) with c > 0, the paper's scale model. Far outliers then shrink c alone.

    θ holds the keys of `model`, and c as the scalar `scale`.

    >>> sorted(jb.fit(jb.DensityPower(1), jb.Scaled(jb.Gaussian()), x).theta)
    ['mu', 'scale', 'sigma']
    """

    model: Model
    has_scale = True
    target, known_support, signed = map(_of_inner, ("target", "known_support", "signed"))
    flexible, is_well_conditioned = map(_of_inner, ("flexible", "is_well_conditioned"))
    has_fixed_start, tuning, bulks, frame = map(
        _of_inner, ("has_fixed_start", "tuning", "bulks", "frame")
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"Scaled takes a model such as jb.Gaussian(), not {self.model!r}.")
        if self.model.has_scale:
            raise ValueError(f"{self.model} has a free scale already; a second is not identified.")

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.model.evaluate(_shape(theta), points).times(theta["scale"])

    def start(self, bulks: Sequence[Affine]) -> Theta:
        shape = self.model.start(bulks)
        if not isinstance(shape, dict) or "scale" in shape:
            raise ValueError("Scaled adds the key 'scale' to θ, which must be a dict without it.")
        return shape | {"scale": jnp.ones_like(bulks[0].centre[0])}

    def transform(self, theta: Theta, frame: Affine) -> Theta:
        return theta | self.model.transform(_shape(theta), frame)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self.model.integrate(_shape(theta), lambda g: fn(g.times(theta["scale"])))

    def nodes_near(self, theta: Theta) -> tuple[Array, Array] | None:
        return self.model.nodes_near(_shape(theta))

    def power_integral(self, theta: Theta, exponent: Exponent) -> Array:
        return theta["scale"] ** exponent * self.model.power_integral(_shape(theta), exponent)

    def l1(self, theta: Theta) -> Array:
        return theta["scale"] * self.model.l1(_shape(theta))

    def row_terms(self, theta: Theta, points: Array) -> RowTerms:
        return self.model.row_terms(_shape(theta), points).times(theta["scale"])

    def moments(self, theta: Theta, points: Array) -> tuple[Array, Array]:
        return self.model.moments(_shape(theta), points)

    def structure(self, theta: Theta) -> Structure | None:
        inner = self.model.structure(_shape(theta))
        if inner is None or inner.scaling is None:
            return None

        def change(step: Array) -> Array:
            shape = step[None, :-1] if inner.change is None else inner.change(step[:-1])
            return shape + self._log_factor(step) * jnp.asarray(inner.scaling, step.dtype)

        def square_integral(step: Array) -> Array:
            assert inner.square_integral is not None
            scale = theta["scale"] * jnp.exp(self._log_factor(step))
            return scale**2 * inner.square_integral(step[:-1])

        return Structure(
            inner.design,
            lambda indices: inner.link(indices).times(theta["scale"]),
            change,
            square_integral=None if inner.square_integral is None else square_integral,
        )

    def parameter_count(self, theta: Theta) -> int:
        return self.model.parameter_count(_shape(theta)) + 1

    def move(self, theta: Theta, step: Array) -> Theta:
        shape = self.model.move(_shape(theta), step[:-1])
        return shape | {"scale": theta["scale"] * jnp.exp(self._log_factor(step))}

    def _log_factor(self, step: Array) -> Array:
        return jnp.where(self.tuning.pinned, 0, step[-1])

    def units(self, theta: Theta) -> Array:
        units = ravel_pytree(_shape(theta))[1](self.model.units(_shape(theta)))
        return ravel_pytree(units | {"scale": jnp.ones_like(theta["scale"])})[0]

    def with_tuning(self, tuning: Tuning) -> "Scaled":
        return Scaled(self.model.with_tuning(tuning))

    def for_points(self, shape: tuple[int, ...]) -> "Scaled":
        return Scaled(self.model.for_points(shape))

    def for_score(self, score: Score) -> "Scaled":
        return Scaled(self.model.for_score(score))

    def traced(self, point: jax.ShapeDtypeStruct) -> "Scaled":
        return Scaled(self.model.traced(point))

    def vanishes(self, theta: Theta) -> Array:
        return self.model.vanishes(_shape(theta))

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        return self.model.diagnose(_shape(theta), _shape(start), settled, steady)


def unscaled(model: Model, theta: Theta) -> tuple[Model, Theta]:
    """The model and its θ without any `Scaled` around them."""
    return (model.model, _shape(theta)) if isinstance(model, Scaled) else (model, theta)


def _shape(theta: Theta) -> Theta:
    return {key: value for key, value in theta.items() if key != "scale"}
