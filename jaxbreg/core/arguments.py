"""The checks that every entry point shares: of samples, scores, models, θ and penalties."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.frozen import is_frozen
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.tracing import traced
from jaxbreg.core.sample import Sample, as_replicates, as_sample, in_range
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Frame
from jaxbreg.core.targets import Target
from jaxbreg.core.thinning import some_of

#: A function of θ in natural units, or a number λ that stands for the ridge (λ/2)‖θ‖².
Penalty = Callable[[Theta], Array] | float | Array | None


def checked_method(
    score: Score, penalty: Penalty, model: Model, x: Any, y: Any, batched: bool = False
) -> tuple[Score, Penalty, Model, tuple[Sample, ...]]:
    """The checked arguments of a fit, with all of a user's code traced as it is now."""
    require_match(score, model)
    model, samples = bind(model, x, y, batched)
    point = jax.ShapeDtypeStruct(samples[0].points.shape[-1:], samples[0].points.dtype)
    model = model.with_tuning(model.tuning.for_score(score)).traced(point)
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


PROBED_ROWS = 128


def checked_samples(*samples: Sample, batched: bool = False) -> tuple[Sample, ...]:
    """x and y as samples of one float dtype, with points (..., n, d). Host data stays there."""
    shaped = [_shaped(one, name, int(batched)) for one, name in zip(samples, "xy", strict=False)]
    x_shape, y_shape = shaped[0].points.shape, shaped[-1].points.shape
    if x_shape[-1] != y_shape[-1]:
        raise ValueError(
            f"x has {x_shape[-1]} columns but y has {y_shape[-1]}. Rows are observations, "
            "and both samples need the same columns."
        )
    if x_shape[:-2] != y_shape[:-2]:
        raise ValueError(f"x has {x_shape[0]} replicates but y has {y_shape[0]}.")
    return _in_dtype(shaped, _common_dtype([sample.points for sample in shaped]))


def checked_share(contamination: Any) -> jax.Array:
    share = jnp.asarray(contamination)
    if not is_traced(share) and not ((share >= 0) & (share < 1)).all():
        raise ValueError(f"contamination is a share, at least 0 and below 1; got {contamination}.")
    return share


def _shaped(sample: Sample, name: str, batch_axes: int) -> Sample:
    points, weights = jax.tree.map(_as_view, (sample.points, sample.given_weights))
    if points.ndim - batch_axes not in (1, 2):
        expected = "(R, n) or (R, n, d)" if batch_axes else "(n,) or (n, d)"
        other = "fit takes one sample" if batch_axes else "fit_batch takes many replicates"
        raise ValueError(f"{name} must have shape {expected}, not {points.shape}; {other}.")
    if points.size == 0:
        raise ValueError(f"{name} is empty: it has shape {points.shape}.")
    rows = points.shape[: batch_axes + 1]
    if weights is not None and weights.shape != rows:
        raise ValueError(f"{name} needs one weight a row, shape {rows}, not {weights.shape}.")
    return Sample(points.reshape(*rows, -1), weights, sample.given_size)


def _as_view(array: Any) -> Any:
    """An array on one CPU device as NumPy's, whose operations do not compile for each shape."""
    if isinstance(array, np.ndarray) or is_traced(array):
        return array
    return (
        np.asarray(array) if [d.platform for d in array.sharding.device_set] == ["cpu"] else array
    )


def _common_dtype(arrays: list[Any]) -> np.dtype:
    """float32 if every array is that narrow, else JAX's default float."""
    narrow = all(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize <= 4 for a in arrays)
    return jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)


def _in_dtype(samples: Sequence[Sample], dtype: np.dtype) -> tuple[Sample, ...]:
    """Refuse host data that rounding would blur. In a batch, spoil just those replicates."""
    with np.errstate(all="ignore"):
        points = [sample.points.astype(dtype, copy=False) for sample in samples]
        lost = _lost_in_rounding(samples, points, dtype)
    if lost.all():
        raise ValueError(
            f"{dtype} cannot resolve the data: its values are too large, or too large for their "
            "spread. Centre and rescale both samples alike, or call "
            "jax.config.update('jax_enable_x64', True) first."
        )
    if lost.any():
        points[0] = np.where(lost[:, None, None], np.nan, points[0])

    def cast(sample: Sample, points: Any) -> Sample:
        weights, size = sample.given_weights, sample.given_size
        xp: Any = jnp if is_traced(size) else np
        return Sample(
            points,
            None if weights is None else in_range(weights).astype(dtype, copy=False),
            None if size is None else xp.broadcast_to(xp.asarray(size, dtype), points.shape[:-2]),
        )

    return tuple(map(cast, samples, points))


def _lost_in_rounding(samples: Sequence[Sample], rounded: Sequence[Any], dtype: np.dtype) -> Any:
    """For each replicate, whether a sample, or the gap between the two, is lost."""
    lost, probes = np.zeros((), bool), []
    for sample, narrow in zip(samples, rounded, strict=True):
        points, weights = sample.points, sample.given_weights
        if not isinstance(points, np.ndarray) or np.can_cast(points.dtype, dtype):
            continue
        if isinstance(weights, np.ndarray):
            points = probe = np.where(weights[..., None] != 0, points, np.nan)
        else:
            probe = points[..., some_of(points.shape[-2], PROBED_ROWS), :].astype(float)
        lost = (
            lost | _blurred(probe, dtype) | (np.isinf(narrow) & np.isfinite(points)).any((-2, -1))
        )
        probes.append(probe)
    return lost | _blurred(np.concatenate(probes, -2), dtype) if len(probes) > 1 else lost


def _blurred(points: np.ndarray, dtype: np.dtype) -> Any:
    """Quartiles set the scale, so that an outlier neither hides a loss nor is taken for one."""
    ordered = np.sort(np.where(np.isfinite(points), points, np.nan), axis=-2)  # NaN sorts last
    count = np.isfinite(ordered).sum(-2, keepdims=True)
    quartiles = count // 4, np.maximum(count - 1 - count // 4, 0)
    low, high = (np.take_along_axis(ordered, index, -2) for index in quartiles)
    spread = np.where(high > low, high - low, np.fmax.reduce(abs(ordered - low), -2, keepdims=True))
    error = np.abs(ordered.astype(dtype) - ordered)
    return ((error > 0.005 * spread) & (spread > 0) & (low <= ordered) & (ordered <= high)).any(
        (-2, -1)
    )
