"""Samples laid out for the solvers, and padded so that few row counts need compiling."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxbreg.core.numerics.arrays import MAX_WIDTH, aligned_empty, even_share
from jaxbreg.core.numerics.device import on_gpu
from jaxbreg.core.numerics.pytree import PyTree, pytree_dataclass, stack
from jaxbreg.core.numerics.sums import fused_sums, weighted_sums
from jaxbreg.core.sample import Rows, Sample
from jaxbreg.core.thinning import one_of_each_group

CACHED_WIDTH = 1024  # the features of this many rows stay in a core's cache
# A GPU's tile has this many rows times parameters, which bounds its scratch memory.
GPU_TILE_WORK, MANY_PARAMETERS = 2**26, 2**10
#: Most single fits are padded to one of these lengths, and so share programs.
COARSE_LENGTHS = 2048, 8192, 32768

#: Maps a tile's points (n, d), its weights (n,) and any further arguments to a pytree of sums.
TileFunction = Callable[..., PyTree]


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """One or two samples, read `width` rows at a time.

    Attributes:
        points: shape (samples, d, n). Shorter samples are padded with rows of weight 0.
        weights: shape (samples, n).
        counts: how many tiles of each sample are not all padding. With None, every tile is read,
            and sums can be differentiated in reverse mode.
    """

    points: Array
    weights: Array
    counts: Array | None
    width: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, samples: Sequence[Rows], padded: bool = False, parameters: int = MANY_PARAMETERS
    ) -> "Tiles":
        """On a CPU, samples that come from `pad` get small tiles, and their padding is skipped.

        A GPU pays for each kernel and each test of a count, so its tiles are as long as a model
        of so many `parameters` leaves room for, and its sums read them all.
        """
        longest = max(len(rows.weights) for rows in samples)
        most = CACHED_WIDTH if padded else MAX_WIDTH
        width = even_share(longest, max(GPU_TILE_WORK // parameters, most) if on_gpu() else most)
        length = -(-longest // width) * width

        def extended(part: Array, mode: str) -> Array:
            extra = [(0, 0)] * (part.ndim - 1) + [(0, length - part.shape[-1])]
            return jnp.pad(part, extra, mode) if extra[-1][1] else part

        points = jnp.stack([extended(rows.points.T, "edge") for rows in samples])
        weights = jnp.stack([extended(rows.weights, "constant") for rows in samples])
        tile = jnp.arange(length, dtype=jnp.int32)[None] // width
        counts = jnp.where(weights != 0, tile + 1, 0).max(1) if padded else None
        return cls(points, weights, counts, width)

    @classmethod
    def of_samples(
        cls, samples: Sequence[Sample], padded: bool = False, parameters: int = MANY_PARAMETERS
    ) -> "Tiles":
        return cls.of([Rows.of(sample) for sample in samples], padded, parameters)

    def __len__(self) -> int:
        return len(self.weights)

    def count(self, sample: Array | int) -> Array | int:
        return self.weights.shape[1] // self.width if self.counts is None else self.counts[sample]

    def tile(self, sample: Array | int, index: Array) -> tuple[Array, Array]:
        sample, first, zero = (jnp.asarray(i, jnp.uint32) for i in (sample, index * self.width, 0))
        shape = 1, self.points.shape[1], self.width
        points = lax.dynamic_slice(self.points, (sample, zero, first), shape)
        weights = lax.dynamic_slice(self.weights, (sample, first), (1, self.width))
        return points[0].T, weights[0]

    def sums(self, fn: TileFunction | Sequence[TileFunction], *arguments: PyTree) -> PyTree:
        """The total of `fn` over each sample's tiles, stacked along a leading axis.

        There may be a function for each sample. The `arguments` have a leading axis of samples.
        """

        def at_tile(fn: TileFunction, sample: Array | int, index: Array) -> PyTree:
            given = jax.tree.map(lambda part: jnp.asarray(part)[sample], arguments)
            return fn(*self.tile(sample, index), *given)

        def fused(fn: TileFunction, sample: int, index: Array) -> PyTree:
            given = jax.tree.map(lambda part: part[sample], arguments)  # NumPy's stay constants
            return fused_sums(lambda *rows: fn(*rows, *given), *self.tile(sample, index))

        fns = list(fn) if isinstance(fn, Sequence) else len(self) * [fn]
        if self.counts is not None and on_gpu():
            every = self.weights.shape[1] // self.width
            return stack([_total(partial(fused, fn, i), every) for i, fn in enumerate(fns)])
        if fns[0] == fns[-1] and self.counts is not None:
            return self._in_one_loop(partial(at_tile, fns[0]), self.counts)
        return stack(
            [
                _total(partial(at_tile, fn, sample), self.count(sample))
                for sample, fn in enumerate(fns)
            ]
        )

    def _in_one_loop(self, fn: Callable[[Array, Array], PyTree], counts: Array) -> PyTree:
        """Both samples' sums by one loop over one array, which compiles and launches the least."""
        first, at_tile = jnp.zeros((), jnp.int32), jax.jit(fn)
        flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, at_tile.eval_shape(first, first)))

        places = np.arange(len(self), dtype=np.int32)[:, None]

        def add(index: Array, sums: Array) -> Array:
            sample = (index >= counts[0]).astype(index.dtype)
            new = ravel_pytree(at_tile(sample, index - sample * counts[0]))[0]
            return sums + jnp.where(places == sample, new[None], 0)

        zeros = jnp.zeros((len(self), len(flat)), flat.dtype)
        return jax.vmap(unravel)(lax.fori_loop(first, counts.sum(dtype=first.dtype), add, zeros))

    def means(self, fn: Callable[[Array], Array]) -> Array:
        """Each sample's weighted mean of `fn`, which maps (n, d) to (..., n)."""
        return self.sums(lambda points, weights: weighted_sums(fn(points), weights))

    def rows(self) -> list[Rows]:
        return [Rows(self.points[i].T, self.weights[i]) for i in range(len(self))]

    def only(self, kept: Sequence[Array]) -> "Tiles":
        """`kept` has a mask for each sample, or the share to keep of each of its rows."""
        length, dtype = self.weights.shape[1], self.weights.dtype
        shares = jnp.stack([jnp.pad(part.astype(dtype), (0, length - len(part))) for part in kept])
        rows = jax.vmap(lambda points, weights, share: Rows(points.T, weights).only(share))(
            self.points, self.weights, shares
        )
        return dataclasses.replace(self, points=rows.points.mT, weights=rows.weights)

    def thinning(self, most: int) -> tuple[Array, Array]:
        """The indices of so many rows of each sample, and weights that make them stand for all."""
        return jax.vmap(partial(one_of_each_group, most))(self.weights)

    def thinned(self, most: int) -> "Tiles":
        """One tile for each sample."""
        chosen, weights = self.thinning(most)
        points = jax.vmap(partial(jnp.take, axis=1, mode="clip"))(self.points, chosen)
        counts = None if self.counts is None else jnp.ones_like(self.counts)
        return Tiles(points, weights, counts, most)

    def differentiable(self) -> "Tiles":
        """The same rows with no `counts`, so that their sums have reverse-mode derivatives."""
        return Tiles.of(self.rows())

    def is_finite(self) -> Array:
        """Whether every number is. A product is far quicker than a test of each."""
        return jnp.isfinite(self.means(lambda points: points.T)).all()


def _total(at_tile: Callable[[Array], PyTree], count: Array | int) -> PyTree:
    first = jnp.zeros((), jnp.uint32)
    if isinstance(count, int) and count == 1:
        return at_tile(first)
    # With `jit`, one trace serves both to find the shapes and as the loop's body.
    jitted = jax.jit(at_tile)
    zeros = jax.tree.map(jnp.zeros_like, jitted.eval_shape(first))

    def add(index: Array, sums: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, sums, jitted(index.astype(first.dtype)))

    return lax.fori_loop(0 * count, count, add, zeros)


def padded_length(rows: int, coarse: bool) -> int:
    """2 or 3 times a power of two, or if `coarse`, one of a few round lengths where it can be."""
    if coarse and rows <= COARSE_LENGTHS[-1]:
        return next(length for length in COARSE_LENGTHS if length >= rows)
    unit = 1 << max((rows - 1).bit_length() - 2, 6)
    return -(-rows // unit) * unit


def pad(samples: Sequence[Sample], coarse: bool = True, slots: int = 0) -> tuple[Sample, ...]:
    """Checked samples on the host, brought to one `padded_length` by rows of weight 0.

    For replicates, `slots` is the length of the leading axis, whose unused part is undefined.
    """
    length = padded_length(max(sample.points.shape[-2] for sample in samples), coarse)

    def padded(sample: Sample) -> Sample:
        *replicates, n, d = sample.points.shape
        lead, used = ((slots,), slice(replicates[0])) if replicates else ((), ...)
        points = aligned_empty((*lead, length, d), sample.points.dtype)
        weights = aligned_empty((*lead, length), sample.points.dtype)
        points[used][..., :n, :], points[used][..., n:, :] = sample.points, 0
        weights[used][..., :n] = 1 if sample.given_weights is None else sample.given_weights
        weights[used][..., n:] = 0
        size = None if sample.given_size is None else np.resize(sample.given_size, lead)
        return Sample(points, weights, size)

    return tuple(map(padded, samples))
