"""Many fits to the same rows under other weights, each begun at the fit to all of them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.arguments import theta_template
from jaxbreg.core.fit import fit_values
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.problem import PenaltyFunction
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.status import Status
from jaxbreg.core.tiles import Tiles


class SharedRows(NamedTuple):
    """Padded samples and their tiles, which are laid out once."""

    samples: Sequence[Sample]
    tiles: Tiles

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        return cls(samples, _tiles(samples))

    def weighted(self, weights: Sequence[Array]) -> Tiles:
        """The tiles under new weights (n,) for each sample, in any units."""
        unweighted = dataclasses.replace(self.tiles, weights=jnp.ones_like(self.tiles.weights))
        return unweighted.only(weights)


@jit
def _tiles(samples: Sequence[Sample]) -> Tiles:
    return Tiles.of_samples(samples, padded=True)


@jit
def refit(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    rows: SharedRows,
    weights: Sequence[Array],
    init: Theta,
) -> Fit:
    """The fit under these weights, without derivatives."""
    samples = [Sample(s.points, part) for s, part in zip(rows.samples, weights, strict=True)]
    return fit_values(score, penalty, model, solver, samples, init, rows.weighted(weights))


def cold_start(model: Model, samples: Sequence[Sample], count: int) -> Theta:
    """So many of the `init` that leaves a fit its own start, in the shapes of a warm one."""
    template = theta_template(model, samples)
    return jax.tree.map(lambda like: np.full((count, *like.shape), np.nan, like.dtype), template)


def warm_start(fits: Fit, cold: Theta, repeats: int) -> Theta:
    """Each fit's θ if it is a plain minimum, and otherwise its `cold` start, repeated."""
    plain = (np.asarray(fits.status) == Status.CONVERGED) & ~np.asarray(fits.pinned)
    plain &= not fits.model.flexible  # its minimum remembers the rows that a refit leaves out

    def chosen(theta: Array, cold: np.ndarray) -> np.ndarray:
        return np.where(plain, np.asarray(theta).T, cold.T).T.repeat(repeats, 0)

    return jax.tree.map(chosen, fits.theta, cold)
