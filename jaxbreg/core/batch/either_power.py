"""One compiled solver for the density-power and pseudo-spherical scores of the same α."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.scores import DensityPower, PseudoSpherical, Score
from jaxbreg.core.values import Values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EitherPower(Score):
    """The two differ only in `combine`, so the choice can wait until run time."""

    power: DensityPower
    spherical: Array | bool

    @classmethod
    def standing_for(cls, score: Score) -> Score:
        if type(score) is DensityPower or type(score) is PseudoSpherical:
            return cls(DensityPower(score.alpha), type(score) is PseudoSpherical)
        return score

    def data_term(self, g: Values) -> Array:
        return self.power.data_term(g)

    def base_term(self, g: Values) -> Array:
        return self.power.base_term(g)

    def combine(self, data: Array, base: Array) -> Array:
        return jnp.where(self.spherical, *(score.combine(data, base) for score in self._both()))

    @property
    def base_power(self) -> Any:
        return self.power.base_power

    @property
    def degree(self) -> Array:
        return jnp.where(self.spherical, *(1.0 * score.degree for score in self._both()))

    def _both(self) -> tuple[PseudoSpherical, DensityPower]:
        return PseudoSpherical(self.power.alpha), self.power
