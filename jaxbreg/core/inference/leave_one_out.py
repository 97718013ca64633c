"""Penalised fits on given features, with each row's fit as if it had been left out."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.calculus import expand_columns
from jaxbreg.core.compiling import barrier, jit
from jaxbreg.core.models.linear import Linear, Link
from jaxbreg.core.problem import Problem
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.tiles import Tiles

WIDTH = 512
SOLVER = Newton(60, 1e-4, radius=100)


class Design(NamedTuple):
    """A separable score's A and N as sums over rows. A row with neither weight is padding."""

    features: Array  # (n, k), with n a multiple of `WIDTH`
    data_weights: Array  # (n,)
    base_weights: Array  # (n,)


class LinearFit(NamedTuple):
    """A penalised minimum. All but the first four fields have one entry a row."""

    theta: Any
    status: Any
    value: Any  # the score, with the penalty
    inverse_hessian: Any
    index: Any
    slope: Any  # of the score in the index
    curvature: Any
    leverage: Any  # the variance of the index, if the score is a log-likelihood
    held_out: Any  # the index in a fit without the row, to one Newton step
    held_out_score: Any


@partial(jit, static_argnums=1, serial=True)
def fit_linear(
    score: Score, link: Link, design: Design, penalty: Array, init: Array, left_out: Array
) -> LinearFit:
    """Minimise the score plus θᵀ penalty θ / 2. `left_out` is the share of a row to hold out."""
    features, data, base = design
    problem = Problem(
        score, lambda t: t @ penalty @ t / 2, Linear(link), None, _SharedRows.of_design(design)
    )
    first = SOLVER.init(problem, Solution.at(init))
    # Leverages need the exact Hessian.
    state = SOLVER.search(problem, first._replace(well_conditioned=jnp.asarray(False)))
    theta, status, _ = SOLVER.result(problem, state)
    value, _, axes, _, curvatures, _ = state.quadratic
    inverse = axes / jnp.maximum(curvatures, state.quadratic.noise)[None] @ axes.T

    def row_scores(index: Array) -> Array:
        g = link(index[0])
        return score.combine(
            jnp.where(data != 0, data * score.data_term(g), 0),
            jnp.where(base != 0, base * score.base_term(g), 0),
        )

    index = features @ theta
    _, (slope,), ((curvature,),) = expand_columns(row_scores, index[None], 2)
    leverage = (features @ inverse * features).sum(1)
    shift = left_out * leverage * slope / jnp.maximum(1 - left_out * leverage * curvature, 1e-3)
    by_row = index, slope, curvature, leverage, index + shift, row_scores((index + shift)[None])
    return LinearFit(theta, status, value, inverse, *by_row)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SharedRows(Tiles):
    """Two weightings of one array of points (k, n). `counts` has each one's range of tiles."""

    counts: Array

    @classmethod
    def of_design(cls, design: Design) -> "_SharedRows":
        weights = jnp.stack(design[1:])
        used = (weights != 0).reshape(2, -1, WIDTH).any(2)
        ranges = jnp.stack([used.argmax(1), used.shape[1] - used[:, ::-1].argmax(1)], 1)
        return cls(barrier(design.features.T), weights, ranges.astype(jnp.uint32), WIDTH)

    def count(self, sample: Any) -> Array:
        return self.counts[sample, 1] - self.counts[sample, 0]

    def tile(self, sample: Any, index: Any) -> tuple[Array, Array]:
        first = (self.counts[sample, 0] + index) * self.width
        points, weights = (
            lax.dynamic_slice_in_dim(part, first, self.width, -1)
            for part in (self.points, self.weights[sample])
        )
        return barrier(jnp.where(weights[None] != 0, points, 0)).T, weights
