"""A score and a model, joined into a function of θ and the samples."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.checks import checked_samples
from jaxbreg.core.compiling import jit
from jaxbreg.core.frame import Frame, bulks_of
from jaxbreg.core.models.base import Model, Target, Theta
from jaxbreg.core.models.frozen import is_frozen
from jaxbreg.core.sample import Measure, Rows, Sample, as_replicates, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.values import Values

# Rows that a model sees at once. Under a caller's own `jit` or `grad`, where `compiling.SAFE`
# cannot apply, jax 0.10.2 gets sums of products wrong past 16,384 rows.
BLOCK = 8192

#: A function of θ in natural units, or a number λ that stands for the ridge (λ/2)‖θ‖².
Penalty = Callable[[Theta], Array] | float | Array | None


def objective(score: Score, model: Model, *, penalty: Penalty = None) -> Callable[..., Array]:
    """The pure, jitted function `loss(theta, x, y)` whose local minimum `fit` finds.

    `x` and `y` are arrays of shape (n,) or (n, d), or `Sample`s; a density takes no `y`.
    `penalty` is a function of θ, or a number λ for the ridge (λ/2)‖θ‖², added to the score.

    >>> loss = jb.objective(jb.DensityPower(1), jb.GaussianDifference())
    >>> theta = {"mu1": 0.0, "mu2": 1.0, "sigma1": 1.0, "sigma2": 1.0}
    >>> print(f"{loss(theta, [0.0], [1.0]):.4f}")
    -0.5031
    """
    score, penalise = checked_score(score, model), as_function(penalty)

    def loss(theta: Theta, x: Any, y: Any = None) -> Array:
        bound, samples = bind(model, x, y)
        return _loss(score, bound, penalise, checked_theta(bound, theta, samples), samples)

    return loss


@jit
def _loss(
    score: Score, model: Model, penalty: Any, theta: Theta, samples: Sequence[Sample]
) -> Array:
    rows = [Rows.of(sample) for sample in samples]
    data, base = Integrals.of(score, model.located(rows, lambda: bulks_of(rows)), rows)
    value = score.combine(data(theta), base(theta))
    return value if penalty is None else value + penalty(theta)


@dataclasses.dataclass(frozen=True)
class Mean:
    """The mean of `term(theta, points)` on one sample, less its mean on any second one."""

    term: Callable[[Theta, Array], Array]
    samples: Sequence[Measure]

    def __call__(self, theta: Theta) -> Array:
        return self.samples[0].expect(partial(self.term, theta), *self.samples[1:])

    def sign_of(self, sample: Measure) -> int:
        """1 or −1 for the first or second of its samples, and 0 for any other."""
        return sum(sign for sign, own in zip((1, -1), self.samples, strict=False) if own is sample)


class Integrals(NamedTuple):
    """A score's A and N, as functions of θ."""

    data: Callable[[Theta], Array]
    base: Callable[[Theta], Array]

    @classmethod
    def of(
        cls, score: Score, model: Model, samples: Sequence[Measure], frame: Frame | None = None
    ) -> "Integrals":
        """With a frame, θ is in its coordinates and the samples are not."""
        # A score without a degree changes its minimum with g's units, so it gets natural ones.
        natural = frame is not None and score.degree is None and model.target is not Target.RATIO
        volume = jnp.exp(frame.log_volume) if frame and natural else None

        def in_units(g: Values) -> Values:
            return g if volume is None else g.times(1 / volume)

        def mean(term: Callable[[Values], Array], samples: Sequence[Measure]) -> Mean:
            return Mean(
                lambda theta, at: term(in_units(values_at(model, theta, at, frame))), samples
            )

        def base(theta: Theta) -> Array:
            closed = score.closed_base(partial(model.power_integral, theta))
            if closed is not None:
                return closed
            return model.integrate(theta, lambda g: score.base_term_from_zero(in_units(g))) * (
                1 if volume is None else volume
            )

        if model.target is Target.RATIO:
            return cls(mean(score.data_term, samples[:1]), mean(score.base_term, samples[1:]))
        return cls(mean(score.data_term, samples), base)


def values_at(model: Model, theta: Theta, points: Array, frame: Frame | None) -> Values:
    if len(points) > BLOCK:
        blocks = jnp.pad(points, [(0, -len(points) % BLOCK), (0, 0)], "edge")
        blocks = blocks.reshape(-1, BLOCK, points.shape[1])
        values = jax.lax.map(lambda block: values_at(model, theta, block, frame), blocks)
        return jax.tree.map(lambda part: part.ravel()[: len(points)], values)
    if frame is None:
        return model.evaluate(theta, points)
    limit = float(jnp.finfo(points.dtype).max) ** 0.75  # leaves room to divide by a small width
    return model.evaluate(theta, jnp.clip(frame.standardise(points), -limit, limit))


def checked_score(score: Score, model: Model) -> Score:
    """The score, ready for this model, or an error that says why they do not go together."""
    if not isinstance(score, Score):
        raise TypeError(f"Expected a score such as jb.DensityPower(1), not {score!r}.")
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model such as jb.GaussianDifference(), not {model!r}.")
    if model.signed:
        score.require_signed()
    if model.has_scale and not score.sees_scale:
        raise ValueError(
            f"{type(score).__name__} gives g and c·g the same score, so it cannot fit the free "
            f"scale of {model}. Use DensityPower, which finds the same shape and the scale too."
        )
    return score if model.signed else score.traced()


def bind(model: Model, x: Any, y: Any, batched: bool = False) -> tuple[Model, tuple[Sample, ...]]:
    """The checked samples that the model takes, and the model for rows of their shape."""
    if model.target is Target.DENSITY and y is not None:
        raise ValueError(f"{model} is a model of one density: give it x and no y.")
    if model.target is not Target.DENSITY and y is None:
        raise ValueError(f"A {model.target.value} compares two samples: give both x and y.")
    given = list(map(as_replicates if batched else as_sample, [x] if y is None else [x, y]))
    samples = checked_samples(*given, batched=batched)
    return model.for_points(given[0].points.shape[1 + batched :]), samples


def theta_template(model: Model, samples: Sequence[Sample]) -> Theta:
    """The shapes and dtype of θ for these samples."""
    d, dtype = samples[0].points.shape[-1], samples[0].points.dtype
    bulk = jax.ShapeDtypeStruct((d,), dtype), jax.ShapeDtypeStruct((d, d), dtype)
    return _start.eval_shape(model, len(samples) * [Frame._make(bulk)])


@jax.jit
def _start(model: Model, bulks: Sequence[Frame]) -> Theta:
    return model.start(bulks)


def checked_theta(
    model: Model,
    theta: Theta,
    samples: Sequence[Sample],
    name: str = "theta",
    lead: tuple[int, ...] = (),
) -> Theta:
    """θ in the samples' dtype, or an error that shows the keys and shapes it should have."""
    template = theta_template(model, samples)
    expected = jax.tree.map(lambda like: lead + like.shape, template)

    def cast(like: Any, leaf: Any) -> Any:
        return like if is_frozen(like) else jnp.asarray(leaf, like.dtype)

    try:
        arrays = jax.tree.map(cast, template, theta, is_leaf=is_frozen)
    except (TypeError, ValueError):
        given = repr(theta)
    else:
        pairs = zip(jax.tree.leaves(template), jax.tree.leaves(arrays), strict=True)
        if all(leaf.shape == lead + like.shape for like, leaf in pairs):
            return arrays
        given = jax.tree.map(jnp.shape, arrays)
    d = samples[0].points.shape[-1]
    raise ValueError(f"For {d}-column data, {name} needs the shapes {expected}; got {given}.")


def as_function(penalty: Penalty) -> jax.tree_util.Partial | None:
    """The penalty as a function that can cross `jit`, with a ridge's weight left traceable."""
    if penalty is None or isinstance(penalty, jax.tree_util.Partial):
        return penalty
    if callable(penalty):
        return jax.tree_util.Partial(penalty)
    if jnp.ndim(penalty) != 0 or (not isinstance(penalty, jax.core.Tracer) and not penalty >= 0):
        raise ValueError(f"penalty must be a function of theta or a number ≥ 0, not {penalty}.")
    return jax.tree_util.Partial(
        _ridge, float(penalty) if isinstance(penalty, numbers.Real) else penalty
    )


def _ridge(weight: Array, theta: Theta) -> Array:
    squares = jnp.asarray(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(theta)))
    return jnp.asarray(weight, squares.dtype) / 2 * squares
