"""Many fits to the same rows under other weights, each begun at the fit to all of them."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.batch.cores import put_at, replicates_at
from jaxbreg.batch.map_batch import Strategy, map_batch
from jaxbreg.core.arguments import theta_template
from jaxbreg.core.fit import fit_values, fit_with_derivatives
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.krylov import DENSE_PARAMETERS
from jaxbreg.core.numerics.linalg import matvec, pseudo_inverse
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.solvers.stopping import default_tolerance
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.tiles import Tiles

T = TypeVar("T")

CHORD_WORK = 2**19  # with fewer rows times parameters, the chord method does not repay compiling

_fit_values = jit(fit_values)
_tiled = jit(partial(Tiles.of_samples, padded=True), serial=True)


class Refits(NamedTuple):
    """Fits to `rows`, one for each job. Jobs are a pytree whose arrays have a leading axis."""

    #: Maps a job to its score, penalty and model, and to the weights of each sample's rows.
    pose: Callable[[PyTree], tuple[Score, PenaltyFunction | None, Model, Sequence[Array]]]
    solver: Solver
    rows: Sequence[Sample]
    strategy: Strategy

    def starting_at(self, inits: Theta, jobs: PyTree) -> Fit:
        """Each job's fit. With None for the `inits` it has derivatives, as under a transform."""
        fit = fit_with_derivatives if inits is None else _fit_values

        def run(job: PyTree, init: Theta) -> Fit:
            *method, weights = self.pose(job)
            samples = [Sample(s.points, part) for s, part in zip(self.rows, weights, strict=True)]
            return fit(*method, self.solver, samples, init)

        return self._map(run, jobs, inits)

    def near(self, whole: Fit, inits: Theta, its_jobs: PyTree) -> Callable[[PyTree], Fit]:
        """Maps an equal run of jobs for each of the `whole` fits to their fits, begun there.

        `whole` is what `starting_at(inits, its_jobs)` gave.
        """
        if inits is None:
            return partial(self.starting_at, None)
        whole, model = jax.device_get(whole), whole.model
        plain = (whole.status == Status.CONVERGED) & np.logical_not(model.tuning.pinned)
        plain &= not model.flexible  # its minimum remembers the rows that a refit leaves out
        inits = jax.tree.map(lambda a, b: np.where(plain, a.T, b.T).T, whole.theta, inits)
        parameters = model.parameter_count(whole[0].theta)
        repaid = len(self.rows[0].points) * parameters >= CHORD_WORK and plain.any()
        # Only a whole search checks a model's quadrature.
        has_chords = repaid and parameters <= DENSE_PARAMETERS and not model.tuning.has_nodes
        by_chords = self._by_chords(whole, its_jobs) if has_chords else None

        def refit(jobs: PyTree) -> Fit:
            jobs, count = jax.device_get(jobs), len(jax.tree.leaves(jobs)[0])
            owners = np.arange(count) // (count // len(plain))
            starts = jax.tree.map(lambda part: part[owners], inits)
            if by_chords is None:
                return jax.device_get(self.starting_at(starts, jobs))
            fits = jax.tree.map(np.array, by_chords(owners, jobs))
            if len(failed := np.flatnonzero((fits.status != Status.CONVERGED) | ~plain[owners])):
                put_at(fits, failed, self.starting_at(*replicates_at((starts, jobs), failed)))
            return fits

        return refit

    def _by_chords(self, whole: Fit, its_jobs: PyTree) -> Callable[[np.ndarray, PyTree], Fit]:
        """Maps the index of the whole fit that each job is near, and the jobs, to their fits."""
        tiles = _tiled(self.rows)

        def invert(fit: Fit, job: PyTree) -> Array:
            return _inverse_hessian(*self.pose(job)[:2], fit, tiles)

        def run(owner: Array, job: PyTree) -> Fit:
            score, penalty, _, weights = self.pose(job)
            start = jax.tree.map(lambda part: jnp.asarray(part)[owner], (whole, inverses))
            return _chord_fit(score, penalty, self.solver, *start, tiles, weights)

        inverses = self._map(invert, whole, its_jobs)
        return partial(self._map, run)

    def _map(self, fn: Callable[..., T], *arguments: PyTree) -> T:
        # The arguments go as one tuple, because `map_batch` would take a list for the replicates.
        return map_batch(lambda parts: fn(*parts), arguments, strategy=self.strategy)


def cold_start(model: Model, samples: Sequence[Sample], count: int) -> Theta:
    """So many of the `init` that leaves a fit its own start, in the shapes of a warm one."""
    template = theta_template(model, samples)
    return jax.tree.map(lambda like: np.full((count, *like.shape), np.nan, like.dtype), template)


def with_weights(tiles: Tiles, weights: Sequence[Array]) -> Tiles:
    """The same rows under other weights. Unlike `Tiles.only`, it copies no points."""
    padded = jnp.stack([jnp.pad(part, (0, tiles.weights.shape[1] - len(part))) for part in weights])
    return dataclasses.replace(tiles, weights=padded / padded.sum(1, keepdims=True))


@jit
def _inverse_hessian(
    score: Score, penalty: PenaltyFunction | None, fit: Fit, tiles: Tiles
) -> Array:
    problem = Problem(score, penalty, fit.model, fit.frame, tiles)
    return pseudo_inverse(problem.expand(fit.standard_theta).hessian)


@jit
def _chord_fit(
    score: Score,
    penalty: PenaltyFunction | None,
    solver: Solver,
    whole: Fit,
    inverse: Array,
    tiles: Tiles,
    weights: Sequence[Array],
) -> Fit:
    """Newton's method with the whole fit's Hessian, for as long as each step halves the last.

    The steps then shrink geometrically, and their remaining sum must be within the tolerance.
    """
    tiles = with_weights(tiles, weights)
    problem = Problem(score, penalty, whole.model, whole.frame, tiles)
    tolerance = solver.tolerance or default_tolerance(inverse.dtype)

    def advance(state: tuple[Theta, Array, Array, Array]) -> tuple[Theta, Array, Array, Array]:
        theta, _, steps, last = state
        value, gradient, _ = problem.expand(theta, order=1)
        step = -matvec(inverse, gradient)
        # The steps of a rare column are tiny in its units, so Newton's decrement counts too.
        size = jnp.maximum(jnp.abs(step).max(), jnp.sqrt(jnp.abs(step @ gradient / value)))
        status = first_of(
            (~jnp.isfinite(size) | ((steps > 0) & (2 * size > last)), Status.DIVERGED),
            (size * size <= tolerance * (last - size), Status.CONVERGED),
            otherwise=Status.OUT_OF_STEPS,
        )
        return whole.model.move(theta, step), status, steps + 1, size

    first = whole.standard_theta, jnp.int32(Status.OUT_OF_STEPS), 0 * whole.steps, 0 * inverse[0, 0]
    last = lax.while_loop(lambda state: state[1] == Status.OUT_OF_STEPS.value, advance, first)
    return Fit.of(whole.model, whole.frame, tiles, *last[:3])
