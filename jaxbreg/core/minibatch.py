"""Training a flexible ratio model on minibatches, until held-out rows say to stop."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxbreg.core.convergence import Solution
from jaxbreg.core.linalg import matvec
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.objective import Integrals, Mean, values_at
from jaxbreg.core.problem import Problem, select
from jaxbreg.core.resampling import rest, split
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.scores import Logistic
from jaxbreg.core.solvers import Solver
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.values import Positive

# One huge ratio in a batch can give an unbounded score a huge gradient.
ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(2e-3))
LARGE_RATIO = 10.0


class _CappedLogistic(Logistic):
    """As if one label in a thousand were wrong."""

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
    held_out: Sequence[Array]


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
    callback: Callable[[int, float, float], Any] | None = None
    seed: int = 0
    tolerance = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "batch_size", "patience":
            if not isinstance(value := getattr(self, name), numbers.Integral) or int(value) < 1:
                raise ValueError(f"{name} must be a whole number, 1 or more, not {value!r}.")
        if not 0 < self.held_out < 1:
            raise ValueError(f"held_out is a share between 0 and 1, not {self.held_out!r}.")

    def check(self, model: Model, parameters: int) -> None:
        if model.target is not Target.RATIO or model.signed:
            raise ValueError(f"Minibatch trains models of a log-ratio, and {model} is not one.")

    def held_out_rows(self, samples: Sequence[Sample]) -> tuple[Array, ...]:
        keys = jax.random.split(jax.random.key(self.seed), len(samples))
        return tuple(split(s, key, 0, self.held_out) for s, key in zip(samples, keys, strict=True))

    def begin(self, problem: Problem, theta: Theta) -> _Training:
        held_out = problem.setting.held_out
        best, rounds = _judge(problem, theta, held_out), jnp.zeros((), jnp.int32)
        return _Training(
            Solution.at(theta), best, rounds, theta, self.optimiser.init(theta), held_out
        )

    def advance(self, problem: Problem, state: _Training) -> _Training:
        samples, done = _samples(problem), state.solution.steps
        epoch = max(len(rows.weights) for rows in samples) // self.batch_size
        length = min(max(epoch, 10), 100, self.max_steps or 1)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(self.seed), done))
        draws = [
            jax.random.choice(key, len(w), (length, self.batch_size), p=w * rest(aside))
            for key, (_, w), aside in zip(keys, samples, state.held_out, strict=True)
        ]

        def step(carry: Any, draws: Sequence[Array]) -> tuple[Any, Array]:
            theta, inner, total = carry
            loss = _batch_loss(
                problem, theta, [s.points[rows] for s, rows in zip(samples, draws, strict=True)]
            )
            value, gradient = jax.value_and_grad(loss)(theta)
            updates, moved = optax.with_extra_args_support(self.optimiser).update(
                gradient, inner, theta, value=value, grad=gradient, value_fn=loss
            )
            finite = jnp.isfinite(value + optax.tree.norm(gradient))
            theta, inner = select(
                finite, (optax.apply_updates(theta, updates), moved), (theta, inner)
            )
            return (theta, inner, optax.tree.add(total, theta)), value

        carry = state.theta, state.inner, optax.tree.zeros_like(state.theta)
        (theta, inner, total), values = lax.scan(step, carry, draws)
        mean, steps = optax.tree.scale(1 / length, total), done + length
        score = _judge(problem, mean, state.held_out)
        if (callback := self.callback) is not None:
            jax.debug.callback(
                lambda *a: callback(*(v.item() for v in a)), steps, values.mean(), score
            )
        better = score < state.best
        idle_rounds = jnp.where(better, 0, state.idle_rounds + 1)
        status = first_of(
            (~jnp.isfinite(values).any(), Status.DIVERGED),
            (idle_rounds >= self.patience, Status.STOPPED_EARLY),
            otherwise=Status.OUT_OF_STEPS,
        )
        solution = Solution(select(better, mean, state.solution.theta), status, steps)
        best = jnp.where(better, score, state.best)
        return _Training(solution, best, idle_rounds, theta, inner, state.held_out)

    def finish(self, problem: Problem, state: _Training) -> Solution:
        # The best θ is an estimate however training ended, unless it never got going.
        model, _, start, *_ = problem.setting
        ended = state.solution.status
        stuck = (ended == Status.DIVERGED.value) & ~(
            state.best < _judge(problem, start, state.held_out)
        )
        gave_up = (ended == Status.STOPPED_EARLY.value) & model.flexible
        status = first_of(
            (stuck | ~jnp.isfinite(state.best), Status.DIVERGED),
            (
                gave_up & _beaten_by_normals(state.best, _samples(problem), state.held_out),
                Status.UNDERFITTED,
            ),
            otherwise=Status.STOPPED_EARLY,
        )
        return state.solution._replace(status=status)


def _samples(problem: Problem) -> list[Any]:
    return [mean.samples[0] for mean in problem.integrals if isinstance(mean, Mean)]


def _judge(problem: Problem, theta: Theta, held_out: Sequence[Array]) -> Array:
    model, frame, *_ = problem.setting
    return _held_out_score(
        lambda at: values_at(model, theta, at, frame), _samples(problem), held_out
    )


def _held_out_score(
    ratio: Callable[[Array], Any], samples: Sequence[Rows], held_out: Sequence[Array]
) -> Array:
    x, y = (rows.only(mask) for rows, mask in zip(samples, held_out, strict=True))
    score = _CappedLogistic()
    return y.expect(lambda at: score.base_term(ratio(at))) - x.expect(
        lambda at: score.data_term(ratio(at))
    )


def _beaten_by_normals(best: Array, samples: Sequence[Rows], held_out: Sequence[Array]) -> Array:
    """Whether it gained under a third of what independent normal columns do, if that is clear."""

    def log_density(rows: Rows, mask: Array, at: Array) -> Array:
        points, weights = rows.only(rest(mask))
        mean = matvec(points.T, weights)[None]
        variance = matvec(jnp.square(points - mean).T, weights)[None] + 1e-12
        return -(jnp.square(at - mean) / variance + jnp.log(variance)).sum(1) / 2

    def ratio(at: Array) -> Positive:
        p, q = (log_density(rows, mask, at) for rows, mask in zip(samples, held_out, strict=True))
        return Positive(p - q)

    none = 2 * math.log(2)
    gain = none - _held_out_score(ratio, samples, held_out)
    noise = sum(jnp.square(r.only(m).weights).sum() for r, m in zip(samples, held_out, strict=True))
    return (gain > 0.02 + 8 * noise) & (none - best < gain / 3)


def _batch_loss(
    problem: Problem, theta: Theta, batches: Sequence[Array]
) -> Callable[[Theta], Array]:
    """The score near θ, with less weight where r is so large that a few rows would drown the rest.

    Reweighting both samples by one function of place leaves their ratio as it is.
    """
    model, frame, *_ = problem.setting

    def ratio(theta: Theta, points: Array) -> Any:
        return values_at(model, theta, points, frame)

    def pull(log: Array) -> Array:
        return jax.grad(lambda log: problem.score.base_term(Positive(log)).sum())(log)

    def tapered(points: Array) -> Rows:
        log = ratio(theta, points).log
        taper = jnp.minimum(pull(jnp.minimum(log, math.log(LARGE_RATIO))) / pull(log), 1)
        return Rows(points, jnp.where(log > 0, taper, 1) / len(points))

    x, y = map(tapered, batches)
    on_batch = problem._replace(integrals=Integrals.of(problem.score, model, [x, y], frame))

    def loss(theta: Theta) -> Array:
        if problem.score.sees_scale is True:
            return on_batch.loss(theta)
        # A score that is blind to r's scale leaves it to drift, so hold E_q r at 1.
        mass = y.expect(lambda points: ratio(theta, points).value) / x.weights.sum()
        return on_batch.loss(theta) + jnp.log(mass) ** 2

    return loss
