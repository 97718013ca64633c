"""The paper's bound on how far outliers move L1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxbreg.core.arguments import Penalty
from jaxbreg.core.checks import checked_share
from jaxbreg.core.inference.influence import checked_outliers, joint_effect
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.quadrature import cover_for
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import bulks_of


def bias_bound(
    score: Score,
    model: Model,
    theta: Theta | Fit,
    p: Any,
    q: Any,
    z_p: ArrayLike | None = None,
    z_q: ArrayLike | None = None,
    *,
    contamination: ArrayLike,
    penalty: Penalty = None,
) -> Array:
    """The paper's first-order bound on how far a share ε of outliers moves L1 through θ.

    It is b_diff = ε ∫ |IF · ∂f| dx for a difference, in up to 20 columns, and
    b_ratio = ε E_q |IF · ∂r| for a ratio. The other arguments are as for `influence`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> fit = jb.fit(score, model, x, y)
    >>> print(jb.bias_bound(score, model, fit, x, y, z_q=-9.0, contamination=0.01) > 2)
    True
    """
    if model.target.samples == 1:
        raise ValueError(f"{model} is a model of one density, and so has no L1 to bound.")
    arguments = Arguments.checked(score, model, theta, p, q, penalty)
    return checked_share(contamination) * _bias_rate(
        arguments.padded(), checked_outliers(arguments, z_p, z_q)
    )


@partial(jit, serial=True)
def _bias_rate(arguments: Arguments, outliers: Sequence[Array | None]) -> Array:
    linear = Linearised.of(arguments)
    _, _, model, frame, samples, *_ = linear.problem
    assert frame is not None
    if model.target.per_volume:
        cover = cover_for(frame).around(samples, bulks_of(samples))
        points, weights = cover.rule()
        weights *= jnp.exp(cover.log_unit)
    else:
        points, weights = linear.rows[1]

    def values(step: Array) -> Array:
        g = values_at(model, frame, model.move(linear.theta, step), points)
        return model.target.in_natural_units(g, frame).value

    step = joint_effect(linear, outliers).step[0]
    _, change = jax.jvp(values, (jnp.zeros_like(step),), (step,))
    return (weights * jnp.abs(change)).sum() * linear.l1_validity
