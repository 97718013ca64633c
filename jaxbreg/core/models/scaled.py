"""A model times a free positive factor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxbreg.core.models.base import Model, Search, Structure, Theta
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.standardise import Frame
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Values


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

    def __post_init__(self) -> None:
        if not isinstance(self.model, Model):
            raise TypeError(f"Scaled takes a model such as jb.Gaussian(), not {self.model!r}.")
        if self.model.has_scale:
            raise ValueError(f"{self.model} has a free scale already; a second is not identified.")

    @property
    def target(self) -> Target:
        return self.model.target

    @property
    def signed(self) -> bool:
        return self.model.signed

    @property
    def flexible(self) -> bool:
        return self.model.flexible

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.model.evaluate(_shape(theta), points).times(theta["scale"])

    def start(self, bulks: Sequence[Frame]) -> Theta:
        shape = self.model.start(bulks)
        if not isinstance(shape, dict) or "scale" in shape:
            raise ValueError("Scaled adds the key 'scale' to θ, which must be a dict without it.")
        return shape | {"scale": jnp.ones_like(bulks[0].centre[0])}

    def for_points(self, shape: tuple[int, ...]) -> "Scaled":
        return Scaled(self.model.for_points(shape))

    def traced(self, point: jax.ShapeDtypeStruct) -> "Scaled":
        return Scaled(self.model.traced(point))

    def located(self, bulks: Sequence[Frame]) -> "Scaled":
        return Scaled(self.model.located(bulks))

    def tabulated(self) -> "Scaled":
        return Scaled(self.model.tabulated())

    def with_arrays_of(self, original: "Scaled") -> "Scaled":
        return Scaled(self.model.with_arrays_of(original.model))

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return self.model.frame(bulks)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta | self.model.transform(_shape(theta), frame)

    @property
    def log_volume(self) -> Any:
        return self.model.log_volume

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self.model.integrate(_shape(theta), lambda g: fn(g.times(theta["scale"])))

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        return theta["scale"] ** exponent * self.model.power_integral(_shape(theta), exponent)

    def l1(self, theta: Theta) -> Array:
        return theta["scale"] * self.model.l1(_shape(theta))

    def structure(self, theta: Theta) -> Structure | None:
        inner = self.model.structure(_shape(theta))
        if inner is None or inner.scaling is None:
            return None

        def change(step: Array) -> Array:
            shape = step[None, :-1] if inner.change is None else inner.change(step[:-1])
            return shape + self._log_factor(step) * jnp.asarray(inner.scaling, step.dtype)

        def square(step: Array) -> Array:
            assert inner.square_integral is not None
            return (theta["scale"] * jnp.exp(self._log_factor(step))) ** 2 * inner.square_integral(
                step[:-1]
            )

        return Structure(
            inner.design,
            lambda at: inner.link(at).times(theta["scale"]),
            change,
            None,
            inner.square_integral and square,
        )

    def parameter_count(self, theta: Theta) -> int:
        return self.model.parameter_count(_shape(theta)) + 1

    def move(self, theta: Theta, step: Array) -> Theta:
        shape = self.model.move(_shape(theta), step[:-1])
        return shape | {"scale": theta["scale"] * jnp.exp(self._log_factor(step))}

    def _log_factor(self, step: Array) -> Array:
        return jnp.where(self.is_pinned, 0, step[-1])

    def units(self, theta: Theta) -> Array:
        units = ravel_pytree(_shape(theta))[1](self.model.units(_shape(theta)))
        return ravel_pytree(units | {"scale": jnp.ones_like(theta["scale"])})[0]

    def vanishes(self, theta: Theta) -> Array:
        return self.model.vanishes(_shape(theta))

    def diagnose(self, theta: Theta, start: Theta, settled: Array, steady: Array) -> Array:
        return self.model.diagnose(_shape(theta), _shape(start), settled, steady)

    def assess(self, search: Search) -> tuple[Array, Array]:
        start, theta = _shape(search.start), _shape(search.theta)
        return self.model.assess(
            search._replace(start=start, theta=theta, scale=search.theta["scale"])
        )

    @property
    def retries(self) -> bool:
        return self.model.retries

    def for_retry(self, samples: Tiles, bulks: Sequence[Frame]) -> "Scaled":
        return Scaled(self.model.for_retry(samples, bulks))

    @property
    def reads_rows(self) -> bool:
        return self.model.reads_rows

    @property
    def is_pinned(self) -> Array:
        return self.model.is_pinned


def _shape(theta: Theta) -> Theta:
    return {key: value for key, value in theta.items() if key != "scale"}
