"""How a fit ended."""

import enum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The codes in `fit.status`. Only the first two are estimates.

    A status is numerical: a fit that reaches a local minimum has converged, right or wrong.

    >>> jb.Status(3).name
    'COLLAPSED'
    """

    CONVERGED = 0
    RIDGE = 1
    OUT_OF_STEPS = 2
    COLLAPSED = 3
    DIVERGED = 4
    NON_FINITE = 5

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "reached a local minimum",
    Status.RIDGE: "converged along a flat ridge: L1 is determined, theta is not",
    Status.OUT_OF_STEPS: "stopped before converging: raise max_steps, or use Newton",
    Status.COLLAPSED: "a normal collapsed onto a data point: use more rows or a smaller alpha",
    Status.DIVERGED: "the score has no minimum near the start: look for outliers or samples "
    "that do not overlap, or use a smaller alpha",
    Status.NON_FINITE: "the input holds NaN or inf, or its weights have no positive sum",
}


def succeeded(status: ArrayLike) -> Array:
    return jnp.asarray(status) <= int(Status.RIDGE)


def first_of(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike) -> Array:
    """The status of the first (condition, status) pair whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status
