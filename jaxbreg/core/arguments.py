"""The checks of scores, models, solvers, θ, penalties and samples that all entry points share."""

import numbers
from collections.abc import Sequence
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.custom import is_frozen
from jaxbreg.core.numerics.compiling import is_traced, jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.numerics.tracing import traced
from jaxbreg.core.problem import PenaltyFunction
from jaxbreg.core.sample import (
    Sample,
    SampleLike,
    aligned,
    as_replicates,
    as_sample,
    column_names,
    in_range,
    matched,
)
from jaxbreg.core.scores import Score
from jaxbreg.core.solvers.base import Solver
from jaxbreg.core.solvers.gradient import Optax
from jaxbreg.core.solvers.minibatch import Minibatch
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.core.standardise import Affine
from jaxbreg.core.thinning import some_of

#: A function of θ in natural units, or a number λ that stands for the ridge (λ/2)‖θ‖².
Penalty = PenaltyFunction | float | Array | None
SolverLike: TypeAlias = Solver | optax.GradientTransformation | None

# A larger model most likely comes from taking replicates or rows for columns.
MAX_PARAMETERS, MAX_PENALISED_PARAMETERS = 5000, 200_000
BLUR_ROWS = 128  # The effect of rounding is judged on this many rows.
MAX_BLUR = 0.005  # Rounding may move a value by this share of the interquartile range.


def checked_method(
    score: Score,
    penalty: Penalty,
    model: Model,
    x: SampleLike,
    y: SampleLike | None,
    batched: bool = False,
) -> tuple[Score, PenaltyFunction | None, Model, tuple[Sample, ...]]:
    """The checked arguments of a fit, with all of a user's code traced as it is now."""
    require_match(score, model)
    model, samples = bind(model, x, y, batched)
    point = point_like(samples)
    model = model.for_score(score).traced(point)
    if callable(penalty):
        penalty = traced(penalty, theta_template(model, samples))
    return score.traced(point, model.signed), checked_penalty(penalty), model, samples


def checked_score(score: Score, model: Model) -> Score:
    """The traced score, for a model of this one's kind that is built later."""
    require_match(score, model)
    return score.traced(jax.ShapeDtypeStruct((1,), jnp.result_type(float)), model.signed)


def require_match(score: Score, model: Model) -> None:
    """Raise an error that says why, unless the score and the model go together."""
    if not isinstance(score, Score):
        raise TypeError(f"Expected a score such as jb.DensityPower(1), not {score!r}.")
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model such as jb.GaussianDifference(), not {model!r}.")
    if score.is_local and (
        model.target.samples == 2 or model.signed or model.known_support.is_discrete
    ):
        raise ValueError(
            f"{type(score).__name__} scores the logarithm of one density, such as jb.Gaussian() or "
            f"a jb.DensityModel, of continuous values. {model} is not one."
        )
    if model.target.by_row and not score.is_local:
        _require_linear(score, model)
    if model.signed:
        score.require_signed()
    if model.has_scale and not score.sees_scale:
        raise ValueError(
            f"{type(score).__name__} gives g and c·g the same score, so it cannot fit the free "
            f"scale of {model}. Use DensityPower, which finds the same shape and the scale too."
        )


def _require_linear(score: Score, model: Model) -> None:
    """Raise unless the score is linear in what one row gives it, as a curve would add a bias."""
    # A regression's N holds no noise from y, so only A must enter linearly.
    base_is_noisy = not model.target.has_response
    is_built_in = type(score).combine.__module__ == Score.__module__
    if is_built_in and (score.sees_scale or not base_is_noisy):
        return
    with jax.ensure_compile_time_eval():
        data = jnp.arange(1, 4, dtype=jnp.float32) / 2
        scores = jax.vmap(score.by_row)(data, data[::-1] if base_is_noisy else jnp.ones_like(data))
    if not is_traced(scores) and abs(np.diff(scores, 2)[0]) > 1e-4 * np.abs(scores).max():
        raise ValueError(
            f"{model} is scored row by row, which needs a score that is linear in its integrals. "
            f"{type(score).__name__} is not. Use one that is, such as DensityPower."
        )


def bind(
    model: Model, x: SampleLike, y: SampleLike | None, batched: bool = False
) -> tuple[Model, tuple[Sample, ...]]:
    """The model for rows of the data's shape, and the checked samples that it takes."""
    target = model.target
    if target.has_response and y is None:
        raise ValueError(f"{model} is a regression: give it the rows x and their responses y.")
    if target.samples == 1 and not target.has_response and y is not None:
        raise ValueError(f"{model} is a model of one {target.description}: give it x and no y.")
    if target.samples == 2 and y is None:
        raise ValueError(f"A {target.description} compares two samples: give both x and y.")
    given = as_samples(x, y, batched)
    model = model.for_points(given[0].points.shape[1 + batched :])
    if target.has_response:
        if isinstance(y, Sample) and y.given_weights is not None:
            raise ValueError("y holds the responses of x's rows. Give their weights with x.")
        given = [with_response(given[0], given[1], batched)]
    samples = checked_samples(*given, batched=batched)
    for name, sample, unrounded in zip("xy", samples, given, strict=False):
        model.known_support.keep_inside(sample, unrounded)
        if not batched:  # a bad replicate fails alone
            model.known_support.require(sample, "y" if target.has_response else name)
    return model, samples


def as_samples(x: SampleLike, y: SampleLike | None, batched: bool = False) -> list[Sample]:
    """x and any y. If their columns share a name, y's are put in the order of x's."""
    y = matched(y, column_names(x), "y")
    return list(map(as_replicates if batched else as_sample, [x] if y is None else [x, y]))


def with_response(x: Sample, y: Sample, batched: bool = False) -> Sample:
    """The rows of x with y as their last column."""
    points = _shaped(x, "x", batched).points
    responses = _host_view(Sample(aligned(y.given_points, x.given_points, "responses")).points)
    rows = points.shape[:-1]
    is_padded_alike = y.given_weights is None or (
        x.given_weights is not None
        and responses.shape[:2] == rows
        and (y.given_weights >= (x.given_weights != 0)).all()
    )
    if responses.shape not in (rows, (*rows, 1)) or not is_padded_alike:
        raise ValueError(
            f"y needs one response for each row of x, shape {rows}, not {responses.shape}."
        )
    # Labels and counts do not ask for more precision than x has.
    dtype = np.float32 if _is_narrow(points.dtype) and responses.dtype != np.float64 else np.float64
    parts = [points, responses.reshape(*rows, 1)]
    if all(isinstance(part, np.ndarray) for part in parts):
        return Sample(np.concatenate(parts, -1, dtype=dtype), x.given_weights, x.given_size)
    joined = jnp.concatenate(parts, -1, dtype=jax.dtypes.canonicalize_dtype(dtype))
    return Sample(joined, x.given_weights, x.given_size)


def checked_solver(
    solver: SolverLike, model: Model, samples: Sequence[Sample], penalty: object
) -> Solver:
    """The solver to use, after checking that the samples can determine the model."""
    hint = "Rows are observations; for many replicates use fit_batch."
    for name, sample in zip("xy", samples, strict=False):
        *_, n, d = sample.points.shape
        if n <= d and penalty is None:
            raise ValueError(
                f"{name} has {n} rows of {d} columns and needs {d + 1} rows, or a penalty. {hint}"
            )
    theta = theta_template(model, samples)
    count = model.parameter_count(theta)
    most = MAX_PARAMETERS if penalty is None else MAX_PENALISED_PARAMETERS
    if count > most and not model.flexible:
        raise ValueError(
            f"{model} has {count} parameters on {d} columns; the limit is {MAX_PARAMETERS}, or "
            f"{MAX_PENALISED_PARAMETERS} with a penalty. {hint}"
        )
    overfits = model.flexible and penalty is None
    if solver is None:
        newton = Newton(1000) if model.flexible else Newton(radius=model.first_radius)
        solver = Minibatch() if overfits else newton
    elif not isinstance(solver, Solver):
        solver = Minibatch(solver) if overfits else Optax(solver)
    return solver.checked(model, theta)


def point_like(samples: Sequence[Sample]) -> jax.ShapeDtypeStruct:
    """The shape, (d,), and the dtype of one row of checked samples."""
    return jax.ShapeDtypeStruct(samples[0].points.shape[-1:], samples[0].points.dtype)


def theta_template(model: Model, samples: Sequence[Sample]) -> Theta:
    """The shapes and dtype of θ for these samples."""
    point = point_like(samples)
    bulk = Affine._make((point, point.update(shape=2 * point.shape)))
    return _first_theta.eval_shape(model, len(samples) * [bulk])


@jit
def _first_theta(model: Model, bulks: Sequence[Affine]) -> Theta:
    return model.start(bulks)


def checked_theta(
    model: Model,
    theta: Theta,
    samples: Sequence[Sample],
    name: str = "theta",
    batch_shape: tuple[int, ...] = (),
) -> Theta:
    """θ in the samples' dtype, or an error that shows the keys and shapes it should have."""
    template = theta_template(model, samples)
    expected = jax.tree.map(lambda like: batch_shape + like.shape, template)

    def cast(like: PyTree, leaf: ArrayLike) -> PyTree:
        return like if is_frozen(like) else jnp.asarray(leaf, like.dtype)

    try:
        arrays = jax.tree.map(cast, template, theta, is_leaf=is_frozen)
    except (TypeError, ValueError):
        given = repr(theta)
    else:
        pairs = zip(jax.tree.leaves(template), jax.tree.leaves(arrays), strict=True)
        if all(leaf.shape == batch_shape + like.shape for like, leaf in pairs):
            return arrays
        given = jax.tree.map(jnp.shape, arrays)
    d = samples[0].points.shape[-1]
    raise ValueError(f"For {d}-column data, {name} needs the shapes {expected}; got {given}.")


def checked_penalty(penalty: Penalty) -> PenaltyFunction | None:
    """The penalty as a function, with a ridge's weight left traceable."""
    if penalty is None or callable(penalty):
        return penalty
    if jnp.ndim(penalty) != 0 or (not is_traced(penalty) and not penalty >= 0):
        raise ValueError(f"penalty must be a function of theta or a number ≥ 0, not {penalty}.")
    weight = float(penalty) if isinstance(penalty, numbers.Real) else penalty
    return jax.tree_util.Partial(_ridge, weight)


def _ridge(weight: Array, theta: Theta) -> Array:
    squares = jnp.asarray(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(theta)))
    return jnp.asarray(weight, squares.dtype) / 2 * squares


def checked_share(contamination: ArrayLike) -> Array:
    share = jnp.asarray(contamination)
    if not is_traced(share) and not ((share >= 0) & (share < 1)).all():
        raise ValueError(f"contamination is a share, at least 0 and below 1; got {contamination}.")
    return share


def checked_samples(*samples: Sample, batched: bool = False) -> tuple[Sample, ...]:
    """x and y as samples of one float dtype, with points (..., n, d). Host data stays there."""
    shaped = [_shaped(sample, name, batched) for sample, name in zip(samples, "xy", strict=False)]
    x_shape, y_shape = shaped[0].points.shape, shaped[-1].points.shape
    if x_shape[-1] != y_shape[-1]:
        raise ValueError(
            f"x has {x_shape[-1]} columns but y has {y_shape[-1]}. Rows are observations, "
            "and both samples need the same columns."
        )
    if x_shape[:-2] != y_shape[:-2]:
        raise ValueError(f"x has {x_shape[0]} replicates but y has {y_shape[0]}.")
    narrow = all(_is_narrow(sample.points.dtype) for sample in shaped)
    return _in_dtype(shaped, jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64))


def _is_narrow(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4


def _shaped(sample: Sample, name: str, batched: bool) -> Sample:
    points, weights = jax.tree.map(_host_view, (sample.points, sample.given_weights))
    if points.ndim - batched not in (1, 2):
        expected = "(R, n) or (R, n, d)" if batched else "(n,) or (n, d)"
        hint = "fit takes one sample" if batched else "fit_batch takes many replicates"
        raise ValueError(f"{name} must have shape {expected}, not {points.shape}; {hint}.")
    if points.size == 0:
        raise ValueError(f"{name} is empty: it has shape {points.shape}.")
    rows = points.shape[: batched + 1]
    if weights is not None and weights.shape != rows:
        raise ValueError(f"{name} needs one weight a row, shape {rows}, not {weights.shape}.")
    return Sample(points.reshape(*rows, -1), weights, sample.given_size)


def _host_view(array: Array | np.ndarray) -> Array | np.ndarray:
    """An array on one CPU device as NumPy's, whose operations do not compile for each shape."""
    if isinstance(array, np.ndarray) or is_traced(array):
        return array
    platforms = [device.platform for device in array.devices()]
    return np.asarray(array) if platforms == ["cpu"] else array


def _in_dtype(samples: Sequence[Sample], dtype: np.dtype) -> tuple[Sample, ...]:
    """The samples, cast. Host data that this would blur is refused, or in a batch made NaN."""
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

    def cast(sample: Sample, points: np.ndarray) -> Sample:
        weights, size = sample.given_weights, sample.given_size
        xp: ModuleType = jnp if is_traced(size) else np
        return Sample(
            points,
            None if weights is None else in_range(weights).astype(dtype, copy=False),
            None if size is None else xp.broadcast_to(xp.asarray(size, dtype), points.shape[:-2]),
        )

    return tuple(map(cast, samples, points))


def _lost_in_rounding(
    samples: Sequence[Sample], rounded: Sequence[np.ndarray], dtype: np.dtype
) -> np.ndarray:
    """For each replicate, whether rounding blurs a sample, or the gap between the two."""
    lost, probes = np.zeros((), bool), []
    for sample, narrow in zip(samples, rounded, strict=True):
        points, weights = sample.points, sample.given_weights
        if not isinstance(points, np.ndarray) or np.can_cast(points.dtype, dtype):
            continue
        if isinstance(weights, np.ndarray):
            points = probe = np.where(weights[..., None] != 0, points, np.nan)
        else:
            probe = points[..., some_of(points.shape[-2], BLUR_ROWS), :].astype(float)
        overflowed = (np.isinf(narrow) & np.isfinite(points)).any((-2, -1))
        lost = lost | _blurred(probe, dtype) | overflowed
        probes.append(probe)
    return lost | _blurred(np.concatenate(probes, -2), dtype) if len(probes) > 1 else lost


def _blurred(points: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether rounding moves a value between a column's quartiles by over `MAX_BLUR` of their gap.

    Quartiles set the scale, so that an outlier neither hides a loss nor is taken for one.
    """
    ordered = np.sort(np.where(np.isfinite(points), points, np.nan), axis=-2)  # NaN sorts last
    count = np.isfinite(ordered).sum(-2, keepdims=True)
    quartiles = count // 4, np.maximum(count - 1 - count // 4, 0)
    low, high = (np.take_along_axis(ordered, index, -2) for index in quartiles)
    spread = np.where(high > low, high - low, np.fmax.reduce(abs(ordered - low), -2, keepdims=True))
    central = (low <= ordered) & (ordered <= high) & (spread > 0)
    return np.any(central & (abs(ordered.astype(dtype) - ordered) > MAX_BLUR * spread), (-2, -1))
