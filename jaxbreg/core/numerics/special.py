"""Elementary functions in forms that XLA vectorises and differentiates cheaply."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxbreg.core.numerics.pytree import PyTree

# log 2 in two parts, the first so short that its multiples are exact.
LOG_2 = 726817 / 2**20, 4.7493250390316726e-07
# The numerator of the [6/6] Padé approximant of exp. The denominator is the same at −x.
PADE = [math.comb(6, k) / math.perm(12, k) for k in range(7)]


def _is_scalar_code(x: Any) -> bool:
    """Whether XLA would call libm for each element, as it does for float64 before jax 0.11."""
    old = jax.__version_info__ < (0, 11)
    return old and x.dtype == jnp.float64 and x.size > 64 and jax.default_backend() == "cpu"


def exp(log: Array) -> Array:
    """exp, with derivatives of 0 rather than 0 * inf at the far outliers where it underflows."""
    underflow = 2 * jnp.finfo(log.dtype).minexp
    log = jnp.where(log < underflow, underflow, log)
    return _exp(log) if _is_scalar_code(log) else jnp.exp(log)


@jax.custom_jvp
@jax.jit
def _exp(x: Array) -> Array:
    x = jnp.clip(x, -709.0, 710.0)
    power = jnp.floor(x * (1 / math.log(2)) + 0.5)
    rest = x - power * LOG_2[0] - power * LOG_2[1]
    square = rest * rest
    even = ((PADE[6] * square + PADE[4]) * square + PADE[2]) * square + 1
    odd = ((PADE[5] * square + PADE[3]) * square + PADE[1]) * rest
    exponent = jnp.maximum(power.astype(jnp.int32) + 1022, 0).astype(jnp.int64)
    # Ending on a division keeps XLA from copying all this into every kernel that uses it.
    return lax.bitcast_convert_type(exponent << 52, x.dtype) * (even + odd) / ((even - odd) / 2)


@_exp.defjvp
def _exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = _exp(*primals)
    return value, value * tangents[0]


@jax.custom_jvp
def sigmoid(x: Array) -> Array:
    small = exp(-jnp.abs(x))
    return jnp.where(x < 0, small, 1) / (1 + small)


@jax.custom_jvp
def softplus(x: Array) -> Array:
    small = exp(-jnp.abs(x))
    return jnp.where(x < 0, 0, x) + (_log1p_to_one if _is_scalar_code(x) else jnp.log1p)(small)


@jax.jit
def _log1p_to_one(small: Array) -> Array:
    # log(1 + u) = 2 artanh(u / (2 + u)), by its series. Estrin's scheme keeps the chains short.
    ratio = small / (2 + small)
    power = ratio * ratio
    terms: list[Array | float] = [2 / order for order in range(1, 32, 2)]
    while len(terms) > 1:
        terms = [low + high * power for low, high in zip(terms[::2], terms[1::2], strict=True)]
        power *= power
    return ratio * terms[0]


#: The jitted functions above, which work in float64 alone, and the primitives that they replace.
STANDS_FOR = {"_exp": lax.exp, "_log1p_to_one": lax.log1p}


def vectorised(fn: Callable[[PyTree, Array], Array], theta: PyTree, points: Array) -> Array:
    """A user's `fn(theta, points)`, with `_exp` in place of XLA's scalar one."""
    if not _is_scalar_code(points):
        return fn(theta, points)

    def rewritten(closed: ClosedJaxpr) -> ClosedJaxpr:
        return closed.replace(jaxpr=closed.jaxpr.replace(eqns=list(map(step, closed.jaxpr.eqns))))

    def step(old: JaxprEqn) -> JaxprEqn:
        if old.primitive.name == "jit":
            return old.replace(params=old.params | {"jaxpr": rewritten(old.params["jaxpr"])})
        if old.primitive.name != "exp" or not _is_scalar_code(like := old.invars[0].aval):
            return old
        (new,) = jax.make_jaxpr(_exp)(like).eqns
        return new.replace(invars=old.invars, outvars=old.outvars)

    closed = rewritten(jax.make_jaxpr(fn)(theta, points))
    return jaxpr_as_fun(closed)(*jax.tree.leaves((theta, points)))[0]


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


# JAX's own derivatives of these three divide again at every order, and XLA compiles and launches
# each division as a kernel of its own. These share one.


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def log(x: Array) -> Array:
    return jnp.log(x)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return jnp.log1p(x)


@reciprocal.defjvp
def _reciprocal_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = reciprocal(*primals)
    return inverse, -tangents[0] * inverse * inverse


@log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log(*primals), tangents[0] * reciprocal(*primals)


@log1p.defjvp
def _log1p_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log1p(*primals), tangents[0] * reciprocal(1 + primals[0])
