"""A score and a model, joined into a function of θ and the samples."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import Array

from jaxbreg.core.arguments import (
    Penalty,
    checked_method,
    checked_penalty,
    checked_theta,
    require_match,
)
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import bulks_of
from jaxbreg.core.tiles import Tiles


def objective(score: Score, model: Model, *, penalty: Penalty = None) -> Callable[..., Array]:
    """The pure, jitted function `loss(theta, x, y)` whose local minimum `fit` finds.

    `x` and `y` are arrays of shape (n,) or (n, d), or `Sample`s; a density takes no `y`.
    `penalty` is a function of θ, or a number λ for the ridge (λ/2)‖θ‖², added to the score.

    >>> loss = jb.objective(jb.DensityPower(1), jb.GaussianDifference())
    >>> theta = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> print(f"{loss(theta, [0.0], [1.0]):.4f}")
    -0.5031
    """
    require_match(score, model)
    checked_penalty(penalty)

    def loss(theta: Theta, x: Any, y: Any = None) -> Array:
        known, penalise, bound, samples = checked_method(score, penalty, model, x, y)
        return _loss(known, bound, penalise, checked_theta(bound, theta, samples), samples)

    return loss


@jit
def _loss(
    score: Score, model: Model, penalty: Any, theta: Theta, samples: Sequence[Sample]
) -> Array:
    tiles = Tiles.of([Rows.of(sample) for sample in samples])
    if model.reads_rows:
        model = model.for_retry(tiles, bulks_of(tiles))
    return Problem(score, penalty, model, None, tiles).loss(theta)
