"""The three stages of every fit: `prepare`, `solve` and `finish`."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.arguments import theta_template
from jaxbreg.core.models.base import Attempt, Model, Theta, tabulated
from jaxbreg.core.numerics.device import on_gpu
from jaxbreg.core.numerics.krylov import DENSE_PARAMETERS
from jaxbreg.core.numerics.lanes import where_needed
from jaxbreg.core.numerics.pytree import select
from jaxbreg.core.problem import PenaltyFunction, Problem
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solution, Solver
from jaxbreg.core.solvers.rough import solve_by_efforts
from jaxbreg.core.standardise import Affine
from jaxbreg.core.status import Status, first_of
from jaxbreg.core.tiles import Tiles

T = TypeVar("T")

THINNED_ROWS, ROWS_A_PARAMETER = 256, 6  # a rough search begins on at least this many
THINNED_WORK = 2**14  # with fewer rows times parameters, a step costs no less on thinned rows


class Turn(enum.IntEnum):
    """A fit's attempts. Each is made only if an earlier one asks for it."""

    ROUGH = 0  # from the thinned rows, and mostly in float32
    EXACT = 1  # from all the rows, in their own precision
    RETRY = 2  # the same, with the model's second tuning
    DONE = 3


class Setup(NamedTuple):
    """The part of a `Problem` that comes from the data: `Problem(score, penalty, *setup)`."""

    model: Model
    frame: Affine
    samples: Tiles
    start: Theta
    held_out: tuple[Array, ...] = ()
    thinned: Tiles | None = None
    warm: Array | bool = False
    given: Theta = None


#: A setup and where its search begins, as a batch's first stage hands them to its second.
Prepared = tuple[Setup, Solution]


class Roughness(NamedTuple):
    """How many rows a rough turn may take its frame from, and whether it searches on them too."""

    rows: int
    searches: bool

    @classmethod
    def of(cls, model: Model, solver: Solver, samples: Sequence[Sample]) -> Self | None:
        """None if the fit has no use for a rough turn."""
        count = model.parameter_count(theta_template(model, samples))
        rows = -(-ROWS_A_PARAMETER * count // THINNED_ROWS) * THINNED_ROWS
        longest = max(sample.points.shape[-2] for sample in samples)
        if solver.stops_early or model.flexible or count > DENSE_PARAMETERS or longest <= rows:
            return None
        if on_gpu():
            return cls(rows, False) if frames_roughly(model) else None
        return cls(rows, longest * count >= THINNED_WORK and model.has_fixed_start)


def frames_roughly(model: Model) -> bool:
    """Whether thinned rows may give the bulks. Their luck must not reach a start or any nodes."""
    return model.has_fixed_start and not model.tuning.has_nodes


def prepare(
    model: Model,
    samples: Tiles,
    init: Theta = None,
    held_out: tuple[Array, ...] = (),
    rough: Roughness | None = None,
    is_rough: Array | bool = False,
    is_retry: Array | bool = False,
) -> Prepared:
    """The coordinates and the start for this turn. `init` is in natural units, None or all NaN."""
    thinned = None if rough is None else samples.thinned(rough.rows)

    if thinned is None or not frames_roughly(model):
        bulks = model.bulks(samples)
    else:
        bulks = _if(is_rough, lambda: model.bulks(thinned), lambda: model.bulks(samples))
    frame = model.frame(bulks)
    start = model.start([bulk.seen_from(frame) for bulk in bulks])
    first = model.tuning.first(model, samples, bulks)
    tuned = _if(
        first.retries and is_retry,
        lambda: model.with_tuning(first.second(samples, bulks)),
        lambda: model.with_tuning(first),
    )
    theta, warm = start, jnp.asarray(False)
    if init is not None:
        given = tuned.transform(init, frame.inverse())
        warm = ~(
            tuned.tuning.pinned | tuned.vanishes(given) | jnp.isnan(ravel_pytree(init)[0]).all()
        )
        theta = select(warm, given, start)
    is_valid = samples.is_finite()
    if not model.known_support.is_whole:
        is_valid &= ~samples.sums(
            lambda x, w: jnp.where(model.known_support.contains(x), 0, w * w).sum()
        ).any()
    status = first_of((is_valid, Status.OUT_OF_STEPS), otherwise=Status.NON_FINITE)
    searched = thinned if rough and rough.searches else None
    first_theta = None if init is None else theta
    setup = Setup(tuned, frame, samples, start, held_out, searched, warm, first_theta)
    return setup, Solution.at(theta)._replace(status=status)


def solve(
    solver: Solver, problem: Problem, first: Solution, rough: Array | bool | None
) -> Solution:
    """The search. If it is never `rough`, that is None, and no rough effort is compiled.

    A GPU takes only exact steps: a choice of effort would make it wait for the host, and would
    keep XLA from fusing the pass over the rows with their gathering.
    """
    problem = problem._replace(model=tabulated(problem.model))
    if rough is None or on_gpu():
        return solver.solve(problem, first)
    return solve_by_efforts(solver, problem, first, jnp.asarray(rough))


def finish(
    setup: Setup, sees_scale: Array | bool, solution: Solution, turn: Array | Turn
) -> tuple[Fit, Array]:
    """The result, and the turn that must follow."""
    model, frame, samples, start, held_out, *_ = setup
    theta, searched, steps = solution
    status, retry = model.tuning.assess(model, Attempt(start, theta, searched, samples, sees_scale))
    following = first_of(
        ((turn == Turn.ROUGH) & (searched != Status.CONVERGED.value), Turn.EXACT),
        (retry & (turn < Turn.RETRY), Turn.RETRY),
        otherwise=Turn.DONE,
    )
    return Fit.of(model, frame, samples, theta, status, steps, held_out), following


def take_turn(
    score: Score,
    penalty: PenaltyFunction | None,
    model: Model,
    solver: Solver,
    samples: Tiles,
    init: Theta,
    held_out: tuple[Array, ...],
    rough: Roughness | None,
    turn: Array | Turn,
    wanted: Array | bool = True,
) -> tuple[Fit, Array]:
    """The three stages in a row. A replicate whose result is not `wanted` takes no steps."""
    is_rough, is_retry = turn == Turn.ROUGH, turn == Turn.RETRY
    setup, first = prepare(model, samples, init, held_out, rough, is_rough, is_retry)
    first = first._replace(status=jnp.where(wanted, first.status, Status.DIVERGED.value))
    solution = solve(solver, Problem(score, penalty, *setup), first, is_rough if rough else None)
    return finish(setup, score.sees_scale, solution, turn)


def in_turns(model: Model, first: Turn, attempt: Callable[..., tuple[Fit, Array]]) -> Fit:
    """The result of the `first` attempt, or of the last of those that it leads to."""
    last = Turn.RETRY if model.tuning.retries else Turn.EXACT
    if first == last:
        return attempt(first)[0]
    # The attempts are turns of one loop, so that the search compiles once.
    jitted = jax.jit(lambda turn, wanted: lax.stop_gradient(attempt(turn, wanted)))

    def if_asked(turn: Array, state: tuple[Fit, Array]) -> tuple[Fit, Array]:
        asked = state[1] == turn
        return where_needed(asked, lambda: jitted(turn, asked), state)

    turn = jnp.asarray(first, jnp.int32)
    blank = jax.tree.map(jnp.zeros_like, jitted.eval_shape(turn, turn == turn)[0])
    return lax.fori_loop(turn, turn - first + last + 1, if_asked, (blank, turn))[0]


def _if(condition: Array | bool, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`lax.cond`, which does not trace a branch that is known not to run."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return lax.cond(condition, then, otherwise)
