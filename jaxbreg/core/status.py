"""How a fit ended."""

import enum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(enum.IntEnum):
    """The codes in `fit.status`. CONVERGED, RIDGE and STOPPED_EARLY are estimates.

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
    NOT_A_MINIMUM = 6
    STOPPED_EARLY = 7
    UNDERFITTED = 8
    BAD_INTEGRAL = 9
    POLE = 10

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "reached a local minimum",
    Status.RIDGE: "converged along a flat ridge: L1 and predictions are determined, theta is not",
    Status.OUT_OF_STEPS: "stopped before converging: raise max_steps, or turn on float64",
    Status.COLLAPSED: "the model collapsed onto a few points: look for ties and for constant or "
    "collinear columns, or use more rows, fewer columns or a ratio model",
    Status.DIVERGED: "the score has no minimum near the start: look for outliers, samples that do "
    "not overlap, too large an alpha, a poor init, a missing support=, or a potential "
    "that is not convex",
    Status.NON_FINITE: "the input holds NaN, inf, values outside the model's support or values "
    "that its dtype cannot resolve, or its weights have no positive sum",
    Status.NOT_A_MINIMUM: "theta does not minimise this objective on these samples: pass a fit "
    "made with the same score, samples and penalty, or a population's true theta",
    Status.STOPPED_EARLY: "theta did best on held-out rows, but is no minimum and so has no "
    "derivatives: for those, fit with a penalty",
    Status.UNDERFITTED: "the network did far worse on held-out rows than a normal for each column: "
    "standardise the columns, or try another optimiser",
    Status.BAD_INTEGRAL: "the model has edges, peaks or tails that the nodes around the data do "
    "not resolve: if it lives on an interval or on separate values, say so with support=, and "
    "otherwise give it a quadrature, or an init nearer the data",
    Status.POLE: "the density is infinite at an end of its support, and under this score the few "
    "rows nearest to it outweigh the rest: lower alpha (a gamma law needs it below "
    "shape / (2 - 2 shape))",
}


def succeeded(status: ArrayLike) -> Array:
    """Whether θ is a minimum."""
    return jnp.asarray(status) <= int(Status.RIDGE)


def is_estimate(status: ArrayLike) -> Array:
    return succeeded(status) | (jnp.asarray(status) == int(Status.STOPPED_EARLY))


def require_minimum(code: Array) -> None:
    """Raise unless θ is a minimum. This is for eager callers; a traced one returns NaN."""
    if (status := Status(int(code))) > Status.RIDGE:
        raise ValueError(f"theta has no influence function. {status.name}: {status.message}.")


def first_of(*cases: tuple[ArrayLike, ArrayLike], otherwise: ArrayLike) -> Array:
    """The status of the first (condition, status) pair whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status
