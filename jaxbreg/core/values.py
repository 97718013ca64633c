"""What a score sees of a model: g in a form that keeps its terms stable, or log g's derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.numerics.linalg import matvec
from jaxbreg.core.numerics.special import exp

#: A power of g. It is a Python int where a closed form needs that, and may otherwise be traced.
Exponent = float | Array


class Signed(NamedTuple):
    """Values of a density difference, or of any other model that can be negative."""

    value: Array

    def power(self, exponent: Exponent) -> Array:
        """sign(g) |g|^exponent for an odd exponent, |g|^exponent for an even one."""
        return self.value**exponent

    def times(self, factor: Array) -> "Signed":
        return Signed(self.value * factor)

    def times_exp(self, log_factor: Array | float) -> "Signed":
        return self.times(jnp.exp(log_factor))

    def zeros(self) -> "Signed":
        return Signed(jnp.zeros_like(self.value))


class Positive(NamedTuple):
    """Values of a density or a ratio, held as logarithms."""

    log: Array

    @property
    def value(self) -> Array:
        return exp(self.log)

    def power(self, exponent: Exponent) -> Array:
        return exp(jnp.asarray(exponent, self.log.dtype) * self.log)

    def times(self, factor: Array) -> "Positive":
        return self.times_exp(jnp.log(factor))

    def times_exp(self, log_factor: Array | float) -> "Positive":
        return Positive(self.log + log_factor)

    def zeros(self) -> "Positive":
        return Positive(jnp.full_like(self.log, -jnp.inf))


Values = Signed | Positive


# Past this many columns, curvatures are taken one at a time, or memory would grow as their square.
VECTORISED_COLUMNS = 4


class Local(NamedTuple):
    """The gradient of log g at each row, (n, d), and its Laplacian, (n,)."""

    gradient: Array
    laplacian: Array

    @classmethod
    def of(cls, log_density: Callable[[Array], Array], points: Array, axes: Array) -> "Local":
        """`log_density` takes one point (d,), and is differentiated along the rows of `axes`."""

        def at_point(point: Array) -> Local:
            def curvature(axis: Array) -> Array:
                def slope(at: Array) -> Array:
                    return jax.jvp(log_density, (at,), (axis,))[1]

                return jax.jvp(slope, (point,), (axis,))[1]

            curvatures = (
                jax.vmap(curvature)(axes)
                if len(axes) <= VECTORISED_COLUMNS
                else lax.map(jax.checkpoint(curvature), axes)
            )
            return cls(matvec(axes, jax.grad(log_density)(point)), curvatures.sum())

        return jax.vmap(at_point)(points)
