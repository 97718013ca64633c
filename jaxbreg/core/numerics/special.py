"""Elementary functions whose derivatives stay finite and exact far out in the tails."""

import math
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array


def exp(log: Array) -> Array:
    """exp, with derivatives of 0 rather than 0 * inf at the far outliers where it underflows."""
    underflow = 2 * jnp.finfo(log.dtype).minexp
    return jnp.exp(jnp.where(log < underflow, underflow, log))


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    small = exp(-jnp.abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


@jax.custom_jvp
def softplus(x: Array) -> Array:
    small = exp(-jnp.abs(x))
    return jnp.where(x < 0, 0, x) + _log1p(small)


def _log1p(small: Array) -> Array:
    """log(1 + small) up to 1, by the series of atanh. A CPU's XLA does not vectorise its own."""
    s = small / (2 + small)
    terms = math.ceil(jnp.finfo(small.dtype).nmant / math.log2(9))
    return 2 * s * reduce(lambda sum, k: sum * (s * s) + 1 / (2 * k + 1), range(terms)[::-1], 0 * s)


@jax.custom_jvp
def _logistic_density(x: Array) -> Array:
    small = exp(-jnp.abs(x))
    return small / jnp.square(1 + small)


@_logistic_density.defjvp
def _logistic_density_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = _logistic_density(*primals)
    return value, tangents[0] * value * (1 - 2 * sigmoid(*primals))


@sigmoid.defjvp
def _sigmoid_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return sigmoid(*primals), tangents[0] * _logistic_density(*primals)


@softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return softplus(*primals), tangents[0] * sigmoid(*primals)
