"""A model's values g, in the form that keeps a score's terms stable."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.numerics.special import exp


class Signed(NamedTuple):
    """Values of a density difference, or of any other model that can be negative."""

    value: Array

    def power(self, exponent: ArrayLike) -> Array:
        """sign(g) |g|^exponent for an odd exponent, |g|^exponent for an even one."""
        return self.value**exponent

    def times(self, factor: Array) -> "Signed":
        return Signed(self.value * factor)

    def times_exp(self, log_factor: Array) -> "Signed":
        return self.times(jnp.exp(log_factor))

    def zeros(self) -> "Signed":
        return Signed(jnp.zeros_like(self.value))


class Positive(NamedTuple):
    """Values of a density or a ratio, held as logarithms."""

    log: Array

    @property
    def value(self) -> Array:
        return exp(self.log)

    def power(self, exponent: ArrayLike) -> Array:
        return exp(jnp.asarray(exponent, self.log.dtype) * self.log)

    def times(self, factor: Array) -> "Positive":
        return self.times_exp(jnp.log(factor))

    def times_exp(self, log_factor: Array) -> "Positive":
        return Positive(self.log + log_factor)

    def zeros(self) -> "Positive":
        return Positive(jnp.full_like(self.log, -jnp.inf))


Values = Signed | Positive
