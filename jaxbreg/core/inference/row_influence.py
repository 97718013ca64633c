"""How far each observed row moves a fit."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.inference.influence import Influence
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import expecting_nans, is_eager, jit
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import Score


class RowInfluence(NamedTuple):
    """An `Influence` for each sample, whose `theta` and `l1` have a leading axis of rows."""

    x: Influence
    y: Influence | None = None


@expecting_nans()
def row_influence(
    score: Score,
    model: Model,
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    of: Callable[[Theta], Any] | None = None,
    penalty: Penalty = None,
    matrix_free: bool = False,
) -> RowInfluence:
    """The influence function at each observed row, to find the rows that drive a fit.

    Dropping one of n equally weighted rows changes the estimate by about −influence / (n − 1).
    Rows of weight 0 get 0. The arguments are those that made `fit`, and `of` and `matrix_free`
    are as for `uncertainty`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> rows = jb.row_influence(score, model, jb.fit(score, model, x, y), x, y)
    >>> rows.y.l1.shape
    (1000,)
    """
    arguments = Arguments.checked(score, model, fit, x, y, penalty)
    found = _row_influence(arguments.padded(), arguments.traced(of), matrix_free)
    if not is_eager(arguments):
        return found

    def unpadded(rows: Any, sample: Sample) -> Influence:
        theta, l1 = jax.tree.map(
            lambda part: jax.device_put(np.asarray(part)[: len(sample.points)]), rows[:2]
        )
        return rows._replace(theta=theta, l1=l1)

    return RowInfluence(*map(unpadded, found, arguments.samples))


@partial(jit, static_argnums=2, serial=True)
def _row_influence(arguments: Arguments, of: Any, matrix_free: bool) -> RowInfluence:
    linear, reports = Linearised.of(arguments, matrix_free), []
    for (changes, l1), (_, weights) in zip(linear.effects_on(of), linear.rows, strict=True):
        real = (weights != 0).astype(weights.dtype)
        if changes is not None:
            changes = jax.vmap(partial(linear.shaped_as, of))(changes * real[:, None])
        reports.append(
            Influence(changes, l1 * real * linear.l1_validity, linear.condition, linear.status)
        )
    return RowInfluence(*reports)
