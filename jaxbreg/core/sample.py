"""Weighted samples, and the checks that turn user input into them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@jax.tree_util.register_pytree_node_class
class Sample:
    """Weighted rows: data, a quadrature rule, a bootstrap draw or a padded array.

    Args:
        points: shape (n,) or (n, d), with a leading replicate axis for `fit_batch`.
        weights: shape (n,), likewise, in any units; equal by default. A row of weight 0 affects
            nothing, even if it holds NaN. Weights may be negative if their sum is positive.
        size: the number of observations behind the rows; the effective size by default.

    >>> float(jb.Sample([0.0, 1.0, 9.0], weights=[2, 2, 0]).size)
    2.0
    """

    def __init__(self, points: Any, weights: Any = None, size: Any = None) -> None:
        self.points = _as_array(points, "points")
        self.given_weights = None if weights is None else _as_array(weights, "weights")
        self.given_size = size

    @property
    def weights(self) -> Array:
        """The weights, normalised to sum to 1."""
        given = self.given_weights
        weights = jnp.asarray(np.ones(len(self.points)) if given is None else given, float)
        return weights / weights.sum(-1, keepdims=True)

    @property
    def size(self) -> Array:
        if self.given_size is not None:
            return jnp.asarray(self.given_size, float)
        return 1 / jnp.square(self.weights).sum(-1)

    def __repr__(self) -> str:
        return f"Sample({self.points!r}, weights={self.given_weights!r}, size={self.given_size!r})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.points, self.given_weights, self.given_size), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any, ...]) -> "Sample":
        sample = object.__new__(cls)  # JAX passes placeholders that are not arrays.
        sample.points, sample.given_weights, sample.given_size = leaves
        return sample


class Measure(Protocol):
    """All that a score asks of a sample."""

    def expect(self, fn: Callable[[Array], Any], minus: Self | None = None) -> Array:
        """The weighted mean of `fn`, less its mean on `minus`. It maps (n, d) to (..., n)."""


class Rows(NamedTuple):
    """A checked sample ready for arithmetic: points (n, d), and weights (n,) that sum to 1."""

    points: Array
    weights: Array

    @classmethod
    def of(cls, sample: Sample) -> "Rows":
        points = jnp.asarray(sample.points)
        if sample.given_weights is None:
            return cls(points, jnp.full(len(points), 1 / len(points), points.dtype))
        weights = jnp.asarray(sample.given_weights)
        # Padding borrows a real row's position, so that it cannot contribute 0 * inf.
        stand_in = jax.lax.stop_gradient(points[jnp.argmax(weights)])
        real = weights != 0
        weights = jnp.where(real, weights, 0) / jax.lax.stop_gradient(jnp.abs(weights).max())
        total = weights.sum()
        return cls(
            jnp.where(real[:, None], points, stand_in[None]),
            weights / jnp.where(total > 0, total, jnp.nan),
        )

    def expect(self, fn: Callable[[Array], Array], minus: Self | None = None) -> Array:
        points, weights = self
        if minus is not None:  # one pass over both compiles faster than two
            points = jnp.concatenate([points, minus.points])
            weights = jnp.concatenate([weights, -minus.weights])
        values = fn(points)
        return (values * jnp.broadcast_to(weights, values.shape)).sum(-1)

    def is_finite(self) -> Array:
        return jnp.isfinite(self.points).all() & jnp.isfinite(self.weights).all()


def as_sample(given: Any) -> Sample:
    return given if isinstance(given, Sample) else Sample(given)


def checked_samples(*samples: Sample, batched: bool = False) -> tuple[Sample, ...]:
    """x and y as samples of one float dtype, with points (..., n, d). Host data stays there."""
    dtype = _common_dtype([sample.points for sample in samples])
    checked = [
        _checked(sample, name, dtype, int(batched))
        for sample, name in zip(samples, "xy", strict=False)
    ]
    x_shape, y_shape = checked[0].points.shape, checked[-1].points.shape
    if x_shape[-1] != y_shape[-1]:
        raise ValueError(
            f"x has {x_shape[-1]} columns but y has {y_shape[-1]}. Rows are observations, "
            "and both samples need the same columns."
        )
    if x_shape[:-2] != y_shape[:-2]:
        raise ValueError(f"x has {x_shape[0]} replicates but y has {y_shape[0]}.")
    return tuple(checked)


def _as_array(values: Any, name: str) -> Any:
    traced = isinstance(values, list | tuple) and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)
    )
    if np.ma.is_masked(values):
        raise TypeError(f"{name} is a masked array. Drop the masked rows, or give them weight 0.")
    array = jnp.asarray(values) if traced or isinstance(values, Array) else np.asarray(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    return array


def _common_dtype(arrays: list[Any]) -> np.dtype:
    """float32 if every array is that narrow, else JAX's default float."""
    narrow = all(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize <= 4 for a in arrays)
    return jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)


def _checked(sample: Sample, name: str, dtype: np.dtype, batch_axes: int) -> Sample:
    points, weights = sample.points, sample.given_weights
    if points.ndim - batch_axes not in (1, 2):
        expected = "(R, n) or (R, n, d)" if batch_axes else "(n,) or (n, d)"
        other = "fit takes one sample" if batch_axes else "fit_batch takes many replicates"
        raise ValueError(f"{name} must have shape {expected}, not {points.shape}; {other}.")
    if points.size == 0:
        raise ValueError(f"{name} is empty: it has shape {points.shape}.")
    rows = points.shape[: batch_axes + 1]
    if weights is not None and weights.shape != rows:
        raise ValueError(f"{name} needs one weight a row, shape {rows}, not {weights.shape}.")
    points = points.reshape(*rows, -1)
    if isinstance(points, np.ndarray) and not np.can_cast(points.dtype, dtype):
        _require_resolved(points, weights, name, dtype)
    return Sample(
        points.astype(dtype, copy=False),
        None if weights is None else weights.astype(dtype, copy=False),
        sample.given_size,
    )


def _require_resolved(points: np.ndarray, weights: Any, name: str, dtype: np.dtype) -> None:
    """Refuse host data that rounding to `dtype` would blur, rather than fit the blur."""
    usable = np.isfinite(points)
    if isinstance(weights, np.ndarray):
        usable &= weights[..., None] != 0
    exact = np.where(usable, points, np.nan)
    with np.errstate(all="ignore"):
        error = np.abs(exact.astype(dtype) - exact)
    # Quartiles, so that an outlier neither hides the loss nor is mistaken for it. NaN sorts last.
    quartile = usable.sum(-2, keepdims=True) // 4
    upper = np.maximum(usable.sum(-2, keepdims=True) - 1 - quartile, 0)
    ordered = np.sort(exact, axis=-2)
    low, high = (np.take_along_axis(ordered, index, -2) for index in (quartile, upper))
    spread = np.where(high > low, high - low, np.fmax.reduce(abs(exact - low), -2, keepdims=True))
    blurred = (error > 0.005 * spread) & (spread > 0) & (low <= exact) & (exact <= high)
    if blurred.any() or np.isinf(error).any():
        raise ValueError(
            f"{dtype} cannot resolve {name}: its values are too large, or too large for their "
            "spread. Centre and rescale both samples alike, or call "
            "jax.config.update('jax_enable_x64', True) first."
        )
