"""Fits of models that are linear in θ, or whose logarithm is.

Each row then enters the score through one number, its index. The chain rule turns autodiff of the
score's terms into the Hessian at the cost of one matrix product, and gives leave-one-out fits too.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.compiling import jit
from jaxbreg.core.frame import Frame
from jaxbreg.core.linalg import matmul, matvec
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.problem import Expansion, Setting
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers import Newton
from jaxbreg.core.values import Positive, Signed, Values

#: `Positive` if the index is log g, and `Signed` if it is g.
Link = type[Positive] | type[Signed]


class Design(NamedTuple):
    """A separable score's A and N as sums over rows. A row with neither weight is padding."""

    features: Array  # (n, k)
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
    bend: Any
    leverage: Any  # the variance of the index, if the score is a log-likelihood
    held_out: Any  # the index in a fit without the row, to one Newton step
    held_out_score: Any


@partial(jit, static_argnums=1)
def fit_linear(
    score: Score, link: Link, design: Design, penalty: Array, init: Array, left_out: Array
) -> LinearFit:
    """Minimise the score plus θᵀ penalty θ / 2. `left_out` is the share of a row to hold out."""
    setting = Setting(_Features(link), Frame.identity(init[:1]), init, jnp.asarray(False))
    problem: Any = _LinearProblem(score, link, design, penalty, setting)
    solver = Newton(60, 1e-4, radius=100)
    state = lax.while_loop(
        solver.searching, partial(solver.advance, problem), solver.begin(problem, init)
    )
    theta, status, _ = solver.finish(problem, state)
    axes, curvatures = state.bowl.axes, jnp.maximum(state.bowl.curvatures, state.bowl.noise)
    inverse = matmul(axes / curvatures[None], axes.T)
    index = problem.index(theta)
    _, slope, bend = problem.expand_rows(index)
    leverage = (matmul(design.features, inverse) * design.features).sum(1)
    held_out = index + left_out * leverage * slope / jnp.maximum(
        1 - left_out * leverage * bend, 1e-3
    )
    return LinearFit(
        *(theta, status, state.bowl.value, inverse),
        *(index, slope, bend, leverage, held_out, problem.row_scores(held_out)),
    )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Features(Model):
    """Any linear model, once its points have been replaced by their features."""

    link: Link
    target = Target.RATIO

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.link(matvec(points, theta))

    def start(self, bulks: Sequence[Frame]) -> Theta:
        return jnp.zeros_like(bulks[0].centre)

    def transform(self, theta: Theta, frame: Frame) -> Theta:
        return theta


@dataclasses.dataclass(frozen=True)
class _LinearProblem:
    """All that Newton's method asks of a `Problem`."""

    score: Score
    link: Link
    design: Design
    penalty: Array
    setting: Setting

    def index(self, theta: Array) -> Array:
        return matvec(self.design.features, theta)

    def row_scores(self, index: Array) -> Array:
        g, (_, data, base) = self.link(index), self.design
        return self.score.combine(
            jnp.where(data != 0, data * self.score.data_term(g), 0),
            jnp.where(base != 0, base * self.score.base_term(g), 0),
        )

    def expand_rows(self, index: Array) -> tuple[Array, Array, Array]:
        ones = (jnp.ones_like(index),)
        (value, slope), (_, bend) = jax.jvp(
            lambda at: jax.jvp(self.row_scores, (at,), ones), (index,), ones
        )
        return value, slope, bend

    def expand(self, theta: Array) -> Expansion:
        features, pull = self.design.features, matvec(self.penalty, theta)
        value, slope, bend = self.expand_rows(self.index(theta))
        return Expansion(
            value.sum() + (pull * theta).sum() / 2,
            matvec(features.T, slope) + pull,
            matmul(features.T, bend[:, None] * features) + self.penalty,
        )
