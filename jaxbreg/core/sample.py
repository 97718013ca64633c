"""Weighted samples, and how their observations are counted, redrawn and split.

Without a `size` the weights are sampling weights, and each row is one observation. With one, they
are counts: a row of weight w stands for w · size observations.
"""

import numbers
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import PyTree

LEAST_DRAWS = 1024  # A bootstrap of counts may make this many draws, however few the rows.


@jax.tree_util.register_pytree_node_class
class Sample:
    """Weighted rows: data, a quadrature rule, a bootstrap draw or a padded array.

    Args:
        points: shape (n,) or (n, d), with a leading replicate axis for `fit_batch`. The
            estimators also take a data frame or a column of text or dates.
        weights: shape (n,), likewise, in any units; equal by default. A row of weight 0 affects
            nothing, even if it holds NaN. Weights may be negative if their sum is positive.
            A pandas Series is matched to pandas points by its index.
        size: the number of observations behind the rows, which makes the weights counts. Without
            it they are sampling weights, and the size is their effective size.

    >>> float(jb.Sample([0.0, 1.0, 9.0], weights=[2, 2, 0]).size)
    2.0
    """

    def __init__(self, points: Any, weights: Any = None, size: Any = None) -> None:
        self.given_points = points
        if not _is_table(points):
            self.points = _as_array(points, "points")
        self.given_weights = (
            None if weights is None else _as_array(aligned(weights, points), "weights")
        )
        if isinstance(size, numbers.Real) and not float(size) > 0:
            raise ValueError(f"size is a number of observations, and cannot be {size}.")
        self.given_size = size

    @cached_property
    def points(self) -> Any:
        """The points as a NumPy or JAX array. A table may hold text, so is converted only now."""
        return _as_array(self.given_points, "points")

    @property
    def weights(self) -> Array:
        """The weights, normalised to sum to 1. Without any, the first axis is taken for rows."""
        given = np.ones(len(self.points)) if self.given_weights is None else self.given_weights
        weights = jnp.asarray(in_range(given), float)
        return weights / weights.sum(-1, keepdims=True)

    @property
    def size(self) -> Array:
        if self.given_size is not None:
            return jnp.asarray(self.given_size, float)
        return 1 / jnp.square(self.weights).sum(-1)

    def __repr__(self) -> str:
        weights, size = self.given_weights, self.given_size
        return f"Sample({self.given_points!r}, weights={weights!r}, size={size!r})"

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], None]:
        return (self.points, self.given_weights, self.given_size), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[PyTree, ...]) -> "Sample":
        sample = object.__new__(cls)  # JAX passes placeholders that are not arrays.
        sample.points, sample.given_weights, sample.given_size = leaves
        sample.given_points = sample.points
        return sample


#: What a user may give as a sample, or as the replicates of one.
SampleLike: TypeAlias = Sample | ArrayLike | Sequence[Sample | ArrayLike]
ColumnNames: TypeAlias = tuple[Hashable, ...]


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
        real = weights != 0
        last = jnp.where(real, jnp.arange(len(real), dtype=jnp.int32), 0).max()
        stand_in = jax.lax.stop_gradient(jax.lax.dynamic_index_in_dim(points, last, keepdims=False))
        weights = jnp.where(real, weights, 0) / jax.lax.stop_gradient(jnp.abs(weights).max())
        total = weights.sum()
        return cls(
            jnp.where(real[:, None], points, stand_in[None]),
            weights / jnp.where(total > 0, total, jnp.nan),
        )

    def only(self, kept: Array) -> "Rows":
        """The rows reweighted by `kept`, which is a mask or the share to keep of each row."""
        return Rows.of(Sample(self.points, self.weights * kept.astype(self.weights.dtype)))


def as_sample(given: object) -> Sample:
    return given if isinstance(given, Sample) else Sample(given)


def host_weights(sample: Sample) -> np.ndarray:
    """`Sample.weights` in NumPy's float64, whatever JAX's precision."""
    given = sample.given_weights
    weights = np.ones(len(sample.points)) if given is None else np.asarray(given, float)
    return weights / weights.sum()


def as_replicates(given: object) -> Sample:
    """As `as_sample`, but a list of samples of unequal sizes is padded with rows of weight 0."""
    if not isinstance(given, list | tuple) or not given or np.isscalar(given[0]):
        return as_sample(given)
    given = [in_order(item, column_names(given), "A replicate") for item in given]
    samples = list(map(as_sample, given))
    shapes = {sample.points.shape for sample in samples}
    if len(shapes) == 1 and not any(isinstance(item, Sample) for item in given):
        return Sample(given)
    if len({shape[1:] for shape in shapes}) > 1 or () in shapes:
        raise ValueError(f"Replicates may differ in rows, but not in columns: {sorted(shapes)}.")
    most = max(shapes)[0]

    def padded(part: np.ndarray) -> np.ndarray:
        return np.pad(part, [(0, most - len(part))] + [(0, 0)] * (part.ndim - 1))

    weights = [
        np.ones(len(s.points)) if s.given_weights is None else s.given_weights for s in samples
    ]
    for sample, row_weights in zip(samples, weights, strict=True):
        if (shape := row_weights.shape) != sample.points.shape[:1]:
            raise ValueError(f"A replicate of {len(sample.points)} rows has {shape} weights.")
    sized = any(sample.given_size is not None for sample in samples)
    if sized and any(s.given_size is None and s.given_weights is not None for s in samples):
        raise ValueError(
            "Some replicates have counts (a size) and others sampling weights. Fit them apart."
        )
    return Sample(
        np.stack([padded(sample.points) for sample in samples]),
        np.stack(list(map(padded, weights))),
        np.array([sample.size for sample in samples]) if sized else None,
    )


def column_names(given: object) -> ColumnNames:
    """Those of a data frame, or of the first of a list of replicates. An array has none."""
    given = given[0] if isinstance(given, list | tuple) and given else given
    frame = given.given_points if isinstance(given, Sample) else given
    attribute = "column_names" if hasattr(type(frame), "column_names") else "columns"
    return tuple(getattr(frame, attribute, ()))


def in_order(given: Any, names: ColumnNames, label: str) -> Any:
    """The named columns of a data frame, or of a list of them. An array's go by position."""
    found = column_names(given)
    is_named = all(isinstance(name, str) for name in names + found) or set(names) == set(found)
    if not (names and found and is_named) or len(names) == len(found) == 1:
        return given
    if isinstance(given, list | tuple):
        return [in_order(item, names, label) for item in given]
    if found == names:
        return given
    if isinstance(given, Sample):
        points = in_order(given.given_points, names, label)
        return Sample(points, given.given_weights, given.given_size)
    if len(set(names)) < len(names) or any(found.count(name) != 1 for name in names):
        raise ValueError(
            f"{label} needs each of the columns {list(names)} once, but has {list(found)}. "
            "To match them by position instead, give an array."
        )
    return given[list(names)] if hasattr(given, "loc") else given.select(list(names))


def matched(given: Any, names: ColumnNames, label: str) -> Any:
    """As `in_order` for a second sample, which goes by position if it shares none of the names."""
    found = column_names(given)
    is_alike = len(found) == len(names) and set(found) & set(names)
    return in_order(given, names, label) if is_alike else given


def _is_table(points: object) -> bool:
    """Whether it is a data frame, or one column of text, dates or durations."""
    if hasattr(points, "collect_schema") or hasattr(points, "columns"):
        return True
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(points)):
        return False
    return (array := np.asarray(points)).ndim == 1 and array.dtype.kind in "OUTMm"


def aligned(values: Any, points: Any, name: str = "weights") -> Any:
    """A value for each row in the order of the points, if both have a pandas index."""
    if not (hasattr(values, "loc") and hasattr(points, "loc")):
        return values
    if values.index.equals(points.index):
        return values
    if not (values.index.is_unique and points.index.isin(values.index).all()):
        raise ValueError(
            f"The index of the {name} repeats a label, or lacks one that the rows' index has. "
            f"To match them by position instead, give {name}.to_numpy()."
        )
    return values.loc[points.index]


def _as_array(values: ArrayLike, name: str) -> Any:
    traced = isinstance(values, list | tuple) and is_traced(values)
    if np.ma.is_masked(values):
        raise TypeError(f"{name} is a masked array. Drop the masked rows, or give them weight 0.")
    array = jnp.asarray(values) if traced or isinstance(values, Array) else np.asarray(values)
    if array.dtype == object and all(isinstance(value, numbers.Real) for value in np.ravel(array)):
        array = array.astype(float)  # a frame of numbers and dummies has no one dtype
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, not {_first_non_number(array)}.")
    return array


def _first_non_number(array: Array | np.ndarray) -> str:
    if array.dtype == object:
        for index, value in np.ndenumerate(array):
            if index and not isinstance(value, numbers.Real):
                return f"{value!r} (row {index[0]})"
    return str(array.dtype)


def in_range(weights: Array | np.ndarray) -> Array | np.ndarray:
    """Host weights rescaled, if need be, so that float32 can hold them."""
    if not isinstance(weights, np.ndarray) or weights.dtype != np.float64:
        return weights
    _, powers = np.frexp(np.abs(weights).max(-1, keepdims=True))
    is_extreme = np.abs(powers).max() > np.finfo(np.float32).maxexp / 4
    return np.ldexp(weights, -powers) if is_extreme else weights


def variance_weights(weights: Array, size: Array | None) -> Array:
    """v, such that the mean of centred values f under these weights has variance Σ v f²."""
    return weights * weights if size is None else weights / size


def bootstrap_weights(sample: Sample, key: Array) -> Array:
    """The weights (n,) after drawing the sample's observations anew, with replacement.

    A size far above the row count is not drawn in full. Fewer draws are shrunk to its variance.
    """
    weights, rows = Rows.of(sample).weights, len(sample.points)
    real = (weights != 0).astype(weights.dtype)
    if sample.given_size is None:
        chances, size, most = real / real.sum(), real.sum(), rows
    else:
        chances, size, most = weights, jnp.maximum(sample.given_size, 1), max(rows, LEAST_DRAWS)
    draws = jnp.minimum(jnp.round(size), most)
    shrink = jnp.where(size > most + 0.5, jnp.sqrt(most / size), 1)
    unequal = None if sample.given_weights is None else chances
    chosen = jax.random.choice(key, rows, (most,), p=unequal)
    counts = jnp.zeros_like(weights).at[chosen].add(jnp.arange(most) < draws)
    drawn = counts / draws * weights / jnp.where(chances > 0, chances, 1)
    return (1 - shrink) * weights + shrink * drawn


def random_part(sample: Sample, key: Array, start: Array | float, stop: Array | float) -> Array:
    """The observations whose random place in [0, 1) lies from `start` up to `stop`.

    Returns a mask of the rows or, for counts, the share of each row. With one key, ranges that do
    not overlap give disjoint sets of rows; counts are thinned independently for each range.
    """
    weights = jax.lax.stop_gradient(Rows.of(sample).weights)
    real = weights != 0
    if sample.given_size is not None:
        counts = jnp.maximum(jnp.round(weights * jax.lax.stop_gradient(sample.given_size)), 1)
        key = jax.random.fold_in(key, jnp.asarray(start * 2**20, jnp.uint32))
        drawn = jax.random.binomial(key, counts, stop - start, dtype=weights.dtype)
        return jnp.where(real, drawn / counts, 0)
    # A row's draw depends on its rank among the rows of nonzero weight, so padding changes nothing.
    draws = jax.vmap(lambda rank: jax.random.bits(jax.random.fold_in(key, rank), dtype=jnp.uint32))
    last = np.uint32(np.iinfo(np.uint32).max)
    order = jnp.argsort(jnp.where(real, draws(real.cumsum()) >> 1, last))
    places = (jnp.arange(len(real), dtype=weights.dtype) + 0.5) / real.sum().astype(weights.dtype)
    return jnp.zeros_like(real).at[order].set((start <= places) & (places < stop))


def rest(part: Array) -> Array:
    """What `random_part` left of each row."""
    return ~part if part.dtype == bool else 1 - part
