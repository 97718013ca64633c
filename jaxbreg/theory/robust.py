"""What the two estimators for unknown amounts of outliers share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from jax import Array

from jaxbreg.batch.fit_batch import fit_batch
from jaxbreg.batch.map_batch import Strategy, map_batch
from jaxbreg.core.arguments import bind, checked_solver
from jaxbreg.core.fit import fit
from jaxbreg.core.models.base import Model
from jaxbreg.core.numerics.compiling import is_eager
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.status import succeeded
from jaxbreg.core.tiles import pad


class RobustFit(NamedTuple):
    """An estimate of L1 between two clean distributions. A batch adds a leading axis.

    Attributes:
        l1: the estimate; NaN unless `converged`.
        status: a `Status` code.
        contamination: the share of x and of y that was set aside, shape (2,).
        fit: the fitted difference or ratio of the clean distributions.
    """

    l1: Array
    status: Array
    contamination: Array
    fit: Fit

    @property
    def converged(self) -> Array:
        return succeeded(self.status)


def fitter_for(batched: bool, strategy: Strategy) -> Callable[..., Fit]:
    return partial(fit_batch, strategy=strategy) if batched else fit


def each_replicate(fn: Callable[..., Any], batched: bool, strategy: Strategy) -> Callable[..., Any]:
    return partial(map_batch, fn, strategy=strategy) if batched else fn


def checked_pair(model: Model, x: Any, y: Any, batched: bool) -> Sequence[Sample]:
    _, samples = bind(model, x, y, batched)
    checked_solver(None, model, samples, None)  # padding would hide too few rows
    return pad(samples, coarse=False) if is_eager(samples) and not batched else samples
