"""Training a flexible ratio model on minibatches, until held-out rows say to stop."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.pytree import PyTree, select
from jaxbreg.core.numerics.tracing import traced_optimiser
from jaxbreg.core.problem import Problem
from jaxbreg.core.sample import Rows, Sample, random_part, rest
from jaxbreg.core.scores import Logistic
from jaxbreg.core.solvers.base import Solution, Solver, require_optimiser
from jaxbreg.core.standardise import standardiser
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.targets import Target
from jaxbreg.core.tiles import Tiles
from jaxbreg.core.values import Positive

# One huge ratio in a batch can give an unbounded score a huge gradient.
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))
LARGE_RATIO = 10.0  # beyond it, a row's pull on θ stops growing


class _CappedLogistic(Logistic):
    """The logistic score with one label in a thousand taken as wrong, which caps a row's loss."""

    def data_term(self, g: Positive) -> Array:
        return jnp.log(jax.nn.sigmoid(g.log) + 1e-3)

    def base_term(self, g: Positive) -> Array:
        return -self.data_term(Positive(-g.log))


class _Training(NamedTuple):
    solution: Solution  # with the best θ so far
    best: Array
    idle_rounds: Array
    theta: Theta
    inner: optax.OptState


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Minibatch(Solver):
    """An optax optimiser on minibatches, with early stopping. For ratio models such as networks.

    After each round of steps, the round's mean θ is judged on held-out rows, and the best is kept.
    The judge is always the logistic score, capped so that no one row can sway it.

    Args:
        optimiser: it sees θ as the pytree that it is. Adam with clipped gradients by default.
        batch_size: the rows drawn from each sample for a step.
        held_out: the share of each sample that is not trained on.
        patience: the most rounds without a new best. A round is an epoch, or 10 to 100 steps.
        callback: called as `callback(steps, training_score, held_out_score)` after each round.
        seed: for the split and the batches.

    >>> tilt = jb.RatioModel(lambda t, x: t[0] + t[1] * x, init=np.zeros(2))
    >>> fit = jb.fit(jb.Logistic(), tilt, x, y, solver=jb.Minibatch(optax.adam(0.02)))
    >>> jb.Status(fit.status.item()).name, round(fit.theta[1].item())
    ('STOPPED_EARLY', -1)
    """

    optimiser: optax.GradientTransformation = ADAM
    batch_size: int = 256
    held_out: float = 0.2
    patience: int = 20
    max_steps: int = 50_000
    callback: Callable[[int, float, float], None] | None = None
    seed: int = 0
    tolerance = None
    stops_early = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_optimiser(self.optimiser)
        for name in "batch_size", "patience":
            if not isinstance(value := getattr(self, name), numbers.Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if not 0 < self.held_out < 1:
            raise ValueError(f"held_out is a share between 0 and 1, not {self.held_out!r}.")

    def checked(self, model: Model, theta: Theta) -> "Minibatch":
        if model.target is not Target.RATIO or model.signed:
            raise ValueError(f"Minibatch trains models of a log-ratio, and {model} is not one.")
        optimiser = traced_optimiser(self.optimiser, theta, "the model's pytree")
        return dataclasses.replace(self, optimiser=optimiser)

    def held_out_rows(self, samples: Sequence[Sample]) -> tuple[Array, ...]:
        keys = jax.random.split(jax.random.key(self.seed), len(samples))
        return tuple(
            random_part(s, key, 0, self.held_out) for s, key in zip(samples, keys, strict=True)
        )

    def init(self, problem: Problem, first: Solution) -> _Training:
        theta, rounds = first.theta, jnp.zeros((), jnp.int32)
        return _Training(
            first, _held_out_score(problem, theta), rounds, theta, self.optimiser.init(theta)
        )

    def step(self, problem: Problem, state: _Training) -> _Training:
        """One round of training, and the score of its mean θ on the held-out rows."""
        done, training = state.solution.steps, _training_rows(problem)
        epoch = (problem.samples.weights != 0).sum(1).max().astype(jnp.int32) // self.batch_size
        length = jnp.minimum(jnp.clip(epoch, 10, 100), self.max_steps or 1)
        totals, rows = training.weights.cumsum(1), training.rows()

        def descend(index: Array, carry: PyTree) -> PyTree:
            theta, inner, total, scores, any_finite = carry
            key = jax.random.fold_in(jax.random.key(self.seed), done + index)
            places = 1 - jax.random.uniform(key, (len(rows), self.batch_size), totals.dtype)
            chosen = jax.vmap(jnp.searchsorted)(totals, places * totals[:, -1:])
            loss = _batch_loss(problem, theta, [r.points[chosen[i]] for i, r in enumerate(rows)])
            value, gradient = jax.value_and_grad(loss)(theta)
            updates, moved = self.optimiser.update(
                gradient, inner, theta, value=value, grad=gradient, value_fn=loss
            )
            finite = jnp.isfinite(value + optax.tree.norm(gradient))
            theta, inner = select(
                finite, (optax.apply_updates(theta, updates), moved), (theta, inner)
            )
            any_finite |= jnp.isfinite(value)
            return theta, inner, optax.tree.add(total, theta), scores + value, any_finite

        zeros = optax.tree.zeros_like(state.theta), jnp.zeros_like(state.best), jnp.asarray(False)
        theta, inner, total, scores, any_finite = lax.fori_loop(
            0 * length, length, descend, (state.theta, state.inner, *zeros)
        )
        share, steps = 1 / length.astype(scores.dtype), done + length
        mean = optax.tree.scale(share, total)
        score = _held_out_score(problem, mean)
        if (callback := self.callback) is not None:
            jax.debug.callback(
                lambda *a: callback(*(v.item() for v in a)), steps, share * scores, score
            )
        better = score < state.best
        idle_rounds = jnp.where(better, 0, state.idle_rounds + 1)
        status = first_of(
            (~any_finite, Status.DIVERGED),
            (idle_rounds >= self.patience, Status.STOPPED_EARLY),
            otherwise=Status.OUT_OF_STEPS,
        )
        solution = Solution(select(better, mean, state.solution.theta), status, steps)
        return _Training(solution, jnp.where(better, score, state.best), idle_rounds, theta, inner)

    def result(self, problem: Problem, state: _Training) -> Solution:
        # The best θ is an estimate however training ended, unless it never improved.
        ended = state.solution.status
        stuck = (ended == Status.DIVERGED.value) & ~(
            state.best < _held_out_score(problem, problem.start)
        )
        gave_up = (ended == Status.STOPPED_EARLY.value) & problem.model.flexible
        status = first_of(
            (stuck | ~jnp.isfinite(state.best), Status.DIVERGED),
            (gave_up & _beaten_by_normals(state.best, problem), Status.UNDERFITTED),
            otherwise=Status.STOPPED_EARLY,
        )
        return state.solution._replace(status=status)


def _training_rows(problem: Problem) -> Tiles:
    return problem.samples.only([rest(part) for part in problem.held_out])


def _held_out_score(problem: Problem, theta: Theta) -> Array:
    held_out = problem.samples.only(problem.held_out)
    return problem._replace(score=_CappedLogistic(), penalty=None, samples=held_out).loss(theta)


def _beaten_by_normals(best: Array, problem: Problem) -> Array:
    """Whether the fit's held-out gain is under a third of that of independent normal columns.

    It is false unless the normals' gain is well above noise.
    """

    def log_density(rows: Rows, at: Array) -> Array:
        mean = (rows.weights @ rows.points)[None]
        variance = (rows.weights @ jnp.square(rows.points - mean))[None] + 1e-12
        return -(jnp.square(at - mean) / variance + jnp.log(variance)).sum(1) / 2

    def ratio(at: Array) -> Positive:
        p, q = (log_density(rows, at) for rows in _training_rows(problem).rows())
        return Positive(p - q)

    held_out, score = problem.samples.only(problem.held_out), _CappedLogistic()
    baseline = math.log(4)  # the score of r = 1
    x, y = held_out.rows()
    gain = baseline + score.data_term(ratio(x.points)) @ x.weights
    gain -= score.base_term(ratio(y.points)) @ y.weights
    return (gain > 0.02 + 8 * jnp.square(held_out.weights).sum()) & (baseline - best < gain / 3)


def _batch_loss(
    problem: Problem, theta: Theta, batches: Sequence[Array]
) -> Callable[[Theta], Array]:
    """The score near θ, with less weight where r is so large that a few rows would drown the rest.

    Reweighting both samples by one function of place leaves their ratio as it is.
    """
    standardise = standardiser(problem.frame)

    def ratio(theta: Theta, points: Array) -> Positive:
        values = problem.model.evaluate(theta, standardise(points))
        assert isinstance(values, Positive)  # `Minibatch.checked` refuses a signed model
        return values

    def slope(log: Array) -> Array:
        return jax.grad(lambda log: problem.score.base_term(Positive(log)).sum())(log)

    def tapered(points: Array) -> Rows:
        log = ratio(theta, points).log
        taper = jnp.minimum(slope(jnp.minimum(log, math.log(LARGE_RATIO))) / slope(log), 1)
        return Rows(points, jnp.where(log > 0, taper, 1) / len(points))

    x, y = map(tapered, batches)
    on_batch = problem._replace(samples=Tiles.of([x, y]))

    def loss(theta: Theta) -> Array:
        if problem.score.sees_scale:
            return on_batch.loss(theta)
        # A score that is blind to r's scale leaves it to drift, so hold E_q r at 1.
        mass = ratio(theta, y.points).value @ y.weights / x.weights.sum()
        return on_batch.loss(theta) + jnp.log(mass) ** 2

    return loss
