"""Many sums over the same rows, in one pass."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxbreg.core.numerics.arrays import even_share
from jaxbreg.core.numerics.device import on_gpu
from jaxbreg.core.numerics.pytree import PyTree, unstack
from jaxbreg.core.numerics.scalars import Scalars

#: Whether the program being traced will be compiled by XLA's loop emitter. That alone vectorises a
#: reduction with several results, which is three times as fast as a product with a stored matrix.
LOOP_EMITTER = jax.make_user_context(default_value=False)
FUSED_ROWS = 9  # XLA stores an array with many more rows before it sums them
SUMS_A_KERNEL = 80  # a GPU's thread has registers for about this many
FUSED_SUMS = 3 * SUMS_A_KERNEL  # each of their kernels reads the rows again


def most_sums() -> int:
    """Up to this many sums, `row_sums` beats a library's matrix product, compiling included."""
    return FUSED_SUMS if on_gpu() else 150 if LOOP_EMITTER.value else 16


def weighted_sums(values: Array, weights: Array) -> Array:
    """`values @ weights`, for values of shape (..., n)."""
    values = values.astype(weights.dtype)
    if not LOOP_EMITTER.value or values.size > FUSED_ROWS * len(weights):
        return values @ weights
    return row_sums(list(values.reshape(-1, len(weights))), weights).reshape(values.shape[:-1])


@jax.custom_jvp
def row_sums(terms: Sequence[Array], weights: Array) -> Array:
    """The weighted sum of each term. The terms and the weights have shape (n,)."""
    if not LOOP_EMITTER.value:
        return jnp.stack(terms) @ weights
    # XLA would split a single sum into several kernels, so the weights' own is taken beside it.
    products = [lax.mul(term, weights) for term in terms] + [weights] * (len(terms) == 1)
    zeros = len(products) * [np.zeros((), weights.dtype)]
    sums = lax.reduce(products, zeros, lambda a, b: list(map(lax.add, a, b)), [0])
    return jnp.stack(sums) if len(terms) > 1 else (sums[0] + 0 * sums[1])[None]


@row_sums.defjvp
def _row_sums_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jax.jvp(lambda terms, weights: jnp.stack(terms) @ weights, primals, tangents)


def fused_sums(fn: Callable[[Array, Array], PyTree], points: Array, weights: Array) -> PyTree:
    """`fn(points, weights)`, a pytree of sums over rows, by kernels that store few terms of a row.

    One row's arithmetic is written out number by number, which drops the zeros that fill most
    derivatives. A function that is too large for that, or is not arithmetic, is called as it is.
    Custom derivatives are dropped, so `fn` should have taken any derivatives already.
    """
    one_row = (jax.ShapeDtypeStruct((1, *a.shape[1:]), a.dtype) for a in (points, weights))
    scalars = Scalars()
    try:
        with LOOP_EMITTER(False):
            closed, like = jax.make_jaxpr(fn, return_shape=True)(*one_row)
        likes, structure = jax.tree.flatten(like)
        if sum(a.size for a in likes) > FUSED_SUMS:
            raise NotImplementedError("too many sums")
        row = scalars.input(points.T, points.shape[1:]), scalars.input(weights, ())
        numbers = scalars.run(closed, *(part[None] for part in row))
    except Exception:  # a user's code may not take a lone row, and any real fault is raised here
        return fn(points, weights)
    terms = sorted({number for part in numbers for number in part.ravel().tolist()})
    inputs = scalars.inputs_of(terms)
    if len(inputs) > SUMS_A_KERNEL:
        return fn(points, weights)
    floats = (a for a in (*inputs.values(), *likes) if jnp.issubdtype(a.dtype, jnp.floating))
    widest = max((a.dtype for a in floats), key=lambda dtype: dtype.itemsize, default=weights.dtype)
    if on_gpu():
        share = even_share(len(terms), SUMS_A_KERNEL)
        groups = (terms[first : first + share] for first in range(0, len(terms), share))
        totals = [sum for some in groups for sum in _reduced(scalars, some, len(weights), widest)]
    else:
        values = scalars.evaluate(terms, inputs)
        rows = [jnp.broadcast_to(value, weights.shape).astype(widest) for value in values]
        totals = unstack(row_sums(rows, jnp.ones(len(weights), widest)))
    sums = dict(zip(terms, totals, strict=True))
    results = (
        jnp.stack([sums[number] for number in part.flat]).reshape(a.shape).astype(a.dtype)
        for part, a in zip(numbers, likes, strict=True)
    )
    return jax.tree.unflatten(structure, results)


def _reduced(scalars: Scalars, terms: list[int], rows: int, dtype: np.dtype) -> list[Array]:
    """The sums of these terms over so many rows, by one GPU kernel.

    XLA prices a term that many sums share once for each of them, and so would rather store it.
    It cannot split a reduction's combining function, so each row's terms are computed there.
    The reduction combines lists of two kinds. A row's holds the terms' inputs, and ends in True.
    Any other holds sums in the same places, and ends in False.
    """
    given = scalars.inputs_of(terms)
    floats = [number for number in given if jnp.issubdtype(given[number].dtype, jnp.floating)]
    others, spare = sorted(set(given) - set(floats)), max(len(terms) - len(floats), 0)
    # XLA wants one precision in a reduction.
    parts = [given[number].astype(dtype) for number in floats]
    parts += [*spare * [jnp.zeros((), dtype)], *(given[i] for i in others), jnp.asarray(True)]
    zeros: list[PyTree] = [np.zeros((), part.dtype) for part in parts]

    @partial(jax.jit, inline=True)  # StableHLO crashes on an unused reduction that holds a call
    def as_sums(numbers: Sequence[Array]) -> list[Array]:
        held = zip(
            floats + others,
            [*numbers[: len(floats)], *numbers[len(floats) + spare : -1]],
            strict=True,
        )
        values = scalars.evaluate(terms, {i: value.astype(given[i].dtype) for i, value in held})
        return [
            lax.select(numbers[-1], lax.convert_element_type(value, dtype), total)
            for value, total in zip(values, numbers, strict=False)
        ]

    def combine(a: Sequence[Array], b: Sequence[Array]) -> list[Array]:
        return [*map(lax.add, as_sums(a), as_sums(b)), *zeros[len(terms) :]]

    # The barrier keeps XLA from summing constant weights while it compiles, which is slow.
    first = [lax.optimization_barrier(zeros[0]), *zeros[1:]]
    total = lax.reduce([jnp.broadcast_to(part, rows) for part in parts], first, combine, [0])
    return as_sums(total) if rows == 1 else total[: len(terms)]  # XLA combines no lone row
