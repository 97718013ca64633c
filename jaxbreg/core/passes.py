"""The sum of a score's term over one tile of rows, with its derivatives."""

import functools
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxbreg.core.models.base import Structure
from jaxbreg.core.models.quadratic import symmetric
from jaxbreg.core.numerics.calculus import (
    FEW_VARIABLES,
    Expansion,
    expand,
    expand_columns,
)
from jaxbreg.core.numerics.linalg import gram
from jaxbreg.core.numerics.pytree import unstack
from jaxbreg.core.numerics.sums import most_sums, row_sums
from jaxbreg.core.targets import ScoreTerm

#: A tile's sums, from the order of derivatives, its points and weights, and its sample's index.
Pass = Callable[[int, Array, Array, Array], Expansion]


def by_autodiff(
    terms: Callable[[Array, Array], Array],
    origin: Array,
    order: int,
    points: Array,
    weights: Array,
    sample: Array,
) -> Expansion:
    """The derivatives in the step. `terms` maps the points and a step to each row's term."""
    if len(origin) > FEW_VARIABLES:
        return expand(lambda step: (terms(points, step) @ weights, None), origin, order)[0]
    (values, first, second), _ = expand(lambda step: (terms(points, step), None), origin, order)
    return _summed(
        values, unstack(first), None if order == 1 else lambda i, j: second[i, j], weights
    )


def by_features(
    structure: Structure,
    terms: Sequence[ScoreTerm],
    order: int,
    points: Array,
    weights: Array,
    sample: Array,
) -> Expansion:
    """The derivatives in the coefficients of the model's features.

    By the chain rule, the Hessian is a Gram matrix weighted by the term's second derivatives.
    """
    indices, features = structure.design(points)

    def by_row(term: ScoreTerm) -> Expansion:
        return expand_columns(lambda at: term(structure.link(at)), indices, order, len(features))

    values, first, second = lax.switch(sample, [partial(by_row, t) for t in dict.fromkeys(terms)])
    count = sum(map(len, features))
    if (count * (count + 3) // 2 if order == 2 else count) < most_sums():
        owners = [a for a, rows in enumerate(features) for _ in range(len(rows))]
        rows = [row for part in features for row in unstack(part)]
        slopes = unstack(first)
        curvature = functools.cache(lambda a, b: second[a, b])
        scaled = functools.cache(lambda i, b: curvature(owners[i], b) * rows[i])
        return _summed(
            values,
            [slopes[a] * row for a, row in zip(owners, rows, strict=True)],
            None if order == 1 else lambda i, j: scaled(i, owners[j]) * rows[j],
            weights,
        )
    gradient = jnp.concatenate([rows @ (first[a] * weights) for a, rows in enumerate(features)])
    if order == 1:
        return Expansion(values @ weights, gradient)

    @functools.cache
    def block(a: int, b: int) -> Array:
        return block(b, a).T if a > b else gram(features[a], features[b], second[a, b] * weights)

    each = range(len(features))
    return Expansion(
        values @ weights, gradient, jnp.block([[block(a, b) for b in each] for a in each])
    )


def _summed(
    values: Array,
    slopes: Sequence[Array],
    curvature: Callable[[int, int], Array] | None,
    weights: Array,
) -> Expansion:
    """The weighted sums of each row's value, slopes and any curvature, as a lower triangle."""
    count = len(slopes)
    lower = (
        [] if curvature is None else [curvature(i, j) for i in range(count) for j in range(i + 1)]
    )
    sums = row_sums([values, *slopes, *lower], weights)
    return Expansion(sums[0], sums[1 : 1 + count], sums[1 + count :] if lower else None)


def unpacked(sums: Expansion, order: int) -> Expansion:
    """The samples' stacked sums, with whole Hessians for order 2. One that was not read is 0."""
    samples, count = sums.gradient.shape
    if order == 1:
        return sums
    if sums.hessian is None:
        return sums._replace(hessian=jnp.zeros((samples, count, count), sums.value.dtype))
    if sums.hessian.ndim == 2:
        return sums._replace(
            hessian=jax.vmap(lambda lower: symmetric(lower, count, 1))(sums.hessian)
        )
    return sums
