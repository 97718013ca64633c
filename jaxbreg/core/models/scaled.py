"""A model times a free positive factor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.frame import Frame
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.sample import Measure, Rows
from jaxbreg.core.values import Values


@jax.tree_util.register_dataclass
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

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.model.evaluate(_shape(theta), points).times(theta["scale"])

    def start(self, bulks: Sequence[Frame]) -> Theta:
        shape = self.model.start(bulks)
        if not isinstance(shape, dict) or "scale" in shape:
            raise ValueError("Scaled adds the key 'scale' to θ, which must be a dict without it.")
        return shape | {"scale": jnp.ones_like(bulks[0].centre[0])}

    def for_points(self, shape: tuple[int, ...]) -> "Scaled":
        return Scaled(self.model.for_points(shape))

    def located(self, samples: Sequence[Rows], bulks: Callable[[], Sequence[Frame]]) -> "Scaled":
        return Scaled(self.model.located(samples, bulks))

    @property
    def needs_rows(self) -> bool:
        return self.model.needs_rows

    def integrates_well(self, theta: Theta, samples: Sequence[Measure]) -> Array:
        return self.model.integrates_well(_shape(theta), samples)

    def frame(self, bulks: Sequence[Frame]) -> Frame:
        return self.model.frame(bulks)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta | self.model.transform(_shape(theta), frame)

    def integrate(self, theta: Theta, fn: Callable[[Values], Array]) -> Array:
        return self.model.integrate(_shape(theta), lambda g: fn(g.times(theta["scale"])))

    def power_integral(self, theta: Theta, exponent: Any) -> Array:
        return theta["scale"] ** exponent * self.model.power_integral(_shape(theta), exponent)

    def l1(self, theta: Theta) -> Array:
        return theta["scale"] * self.model.l1(_shape(theta))

    def freedom(self, theta: Theta) -> int:
        return self.model.freedom(_shape(theta)) + 1

    def move(self, theta: Theta, step: Array) -> Theta:
        shape = self.model.move(_shape(theta), step[:-1])
        return shape | {"scale": theta["scale"] * jnp.exp(step[-1])}

    def vanishes(self, theta: Theta) -> Array:
        return self.model.vanishes(_shape(theta))

    def placement(self, theta: Theta) -> np.ndarray:
        return np.append(self.model.placement(_shape(theta)), True)

    def diagnose(self, theta: Theta, start: Theta, settled: Array) -> Array:
        return self.model.diagnose(_shape(theta), _shape(start), settled)


def _shape(theta: Theta) -> Theta:
    return {key: value for key, value in theta.items() if key != "scale"}
