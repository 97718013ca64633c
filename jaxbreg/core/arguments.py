"""The checks on a score, a model, a θ and a penalty that every entry point shares."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxbreg.core.checks import checked_samples
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.frozen import is_frozen
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.tracing import traced
from jaxbreg.core.sample import Sample, as_replicates, as_sample
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Frame
from jaxbreg.core.targets import Target

#: A function of θ in natural units, or a number λ that stands for the ridge (λ/2)‖θ‖².
Penalty = Callable[[Theta], Array] | float | Array | None


def checked_method(
    score: Score, penalty: Penalty, model: Model, x: Any, y: Any, batched: bool = False
) -> tuple[Score, Penalty, Model, tuple[Sample, ...]]:
    """The checked arguments of a fit, with all of a user's code traced as it is now."""
    require_match(score, model)
    model, samples = bind(model.for_score(score), x, y, batched)
    point = jax.ShapeDtypeStruct(samples[0].points.shape[-1:], samples[0].points.dtype)
    model = model.traced(point)
    if callable(penalty):
        penalty = traced(penalty, theta_template(model, samples))
    return score.traced(point, model.signed), checked_penalty(penalty), model, samples


def checked_score(score: Score, model: Model) -> Score:
    """The score, ready for a model that is built later, and which is of this one's kind."""
    require_match(score, model)
    return score.traced(jax.ShapeDtypeStruct((1,), jnp.result_type(float)), model.signed)


def require_match(score: Score, model: Model) -> None:
    """Raise an error that says why, unless the score and the model go together."""
    if not isinstance(score, Score):
        raise TypeError(f"Expected a score such as jb.DensityPower(1), not {score!r}.")
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model such as jb.GaussianDifference(), not {model!r}.")
    if score.is_local and (model.target is not Target.DENSITY or model.signed):
        raise ValueError(
            f"{type(score).__name__} scores the logarithm of one density, such as jb.Gaussian() or "
            f"a jb.DensityModel. {model} is not one."
        )
    if model.signed:
        score.require_signed()
    if model.has_scale and not score.sees_scale:
        raise ValueError(
            f"{type(score).__name__} gives g and c·g the same score, so it cannot fit the free "
            f"scale of {model}. Use DensityPower, which finds the same shape and the scale too."
        )


def bind(model: Model, x: Any, y: Any, batched: bool = False) -> tuple[Model, tuple[Sample, ...]]:
    """The checked samples that the model takes, and the model for rows of their shape."""
    if model.target.samples == 1 and y is not None:
        raise ValueError(f"{model} is a model of one density: give it x and no y.")
    if model.target.samples == 2 and y is None:
        raise ValueError(f"A {model.target.description} compares two samples: give both x and y.")
    given = list(map(as_replicates if batched else as_sample, [x] if y is None else [x, y]))
    samples = checked_samples(*given, batched=batched)
    return model.for_points(given[0].points.shape[1 + batched :]), samples


def theta_template(model: Model, samples: Sequence[Sample]) -> Theta:
    """The shapes and dtype of θ for these samples."""
    d, dtype = samples[0].points.shape[-1], samples[0].points.dtype
    bulk = jax.ShapeDtypeStruct((d,), dtype), jax.ShapeDtypeStruct((d, d), dtype)
    return _start.eval_shape(model, len(samples) * [Frame._make(bulk)])


@jit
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


def checked_penalty(penalty: Penalty) -> Callable[[Theta], Array] | None:
    """The penalty as a function, with a ridge's weight left traceable."""
    if penalty is None or callable(penalty):
        return penalty
    if jnp.ndim(penalty) != 0 or (not is_traced(penalty) and not penalty >= 0):
        raise ValueError(f"penalty must be a function of theta or a number ≥ 0, not {penalty}.")
    return jax.tree_util.Partial(
        _ridge, float(penalty) if isinstance(penalty, numbers.Real) else penalty
    )


def _ridge(weight: Array, theta: Theta) -> Array:
    squares = jnp.asarray(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(theta)))
    return jnp.asarray(weight, squares.dtype) / 2 * squares
