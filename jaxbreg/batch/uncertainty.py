"""Standard errors and intervals, for one fit or a batch."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxbreg.batch.map_batch import map_batch
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.inference.linearised import Arguments
from jaxbreg.core.inference.sandwich import Uncertainty, normal_quantile, sandwich
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.compiling import expecting_nans
from jaxbreg.core.result import Fit
from jaxbreg.core.scores import Score


@expecting_nans()
def uncertainty(
    score: Score,
    model: Model,
    fit: Fit,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.95,
    of: Callable[[Theta], Any] | None = None,
    penalty: Penalty = None,
    matrix_free: bool = False,
    plug_in: bool = False,
) -> Uncertainty:
    """The sandwich covariance of a fit, and a standard error and interval for its L1.

    The arguments are those that made `fit`, by `fit` or by `fit_batch`. Weights are sampling
    weights, or counts if the `Sample` has a `size`. The interval starts at 0 unless L1 is too large
    to be noise. A fit that stopped early takes its error from the rows that it held out.

    Args:
        of: a function of θ. `covariance` and `theta_stderr` are then of its result.
        matrix_free: use Hessian-vector products alone, as it always does past 1,500 parameters.
        plug_in: give the error and interval of `fit.l1_plug_in` in place of `fit.l1`.

    >>> score, model = jb.DensityPower(0.1), jb.ExpQuadraticRatio()
    >>> errors = jb.uncertainty(score, model, jb.fit(score, model, x, y), x, y)
    >>> print(f"{errors.l1_stderr:.2f}")
    0.03
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            f"uncertainty takes what jb.fit or jb.fit_batch returns, not a {type(fit).__name__}."
        )
    batched, quantile = jnp.ndim(fit.status) > 0, normal_quantile(level)
    arguments = Arguments.checked(score, model, fit, x, y, penalty, batched)
    if not batched:
        return sandwich(arguments.padded(), quantile, arguments.traced(of), matrix_free, plug_in)
    options = quantile, arguments.traced(of), matrix_free, plug_in

    def of_one(fit: Fit, samples: Any) -> Uncertainty:
        return sandwich(arguments._replace(at=fit, samples=samples), *options)

    return map_batch(of_one, fit, arguments.samples)
