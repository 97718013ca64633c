"""The checks that turn a user's samples into ones fit for arithmetic."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.sample import Sample, in_range
from jaxbreg.core.thinning import some_of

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
