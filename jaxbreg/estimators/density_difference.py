"""The density difference p − q, as a function of new points."""

import dataclasses
from collections.abc import Sequence

from jaxbreg.batch.blas import one_blas_thread
from jaxbreg.core.arguments import Penalty
from jaxbreg.core.models.base import Model
from jaxbreg.core.scores import Score
from jaxbreg.data.copies import merge_copies
from jaxbreg.data.inputs import checked_pair, generator
from jaxbreg.data.pool import Pool
from jaxbreg.data.scaling import inverse_volume
from jaxbreg.estimators.fitted import Fitted
from jaxbreg.estimators.kernels.methods import fit_kernel_difference
from jaxbreg.estimators.methods import FitOptions
from jaxbreg.estimators.printing import summary


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DensityDifference(Fitted):
    """Call it on points (m,) or (m, d) for m values of p − q, in the data's units."""

    def __repr__(self) -> str:
        return summary("Density difference p - q", self.method, left_out=self.encoding.left_out)


@one_blas_thread()
def density_difference(
    x: object,
    y: object,
    *,
    columns: Sequence[str] | None = None,
    method: str | None = None,
    score: Score | None = None,
    model: Model | None = None,
    penalty: Penalty = None,
    seed: int = 0,
) -> DensityDifference:
    """Estimate p − q from draws x of p and y of q, by least squares on Gaussian kernels.

    The estimate integrates to zero. The arguments are as for `l1_distance`, but a method or a
    model must be one of differences, and any score other than least squares needs a model.

    >>> difference = jb.density_difference(x, y)
    >>> difference([-0.5, 1.5]).round(1)
    array([ 0.2, -0.2])
    """
    options = FitOptions(method, score, model, penalty)
    options.require_difference()
    first, second, encoding = checked_pair(x, y, columns, in_order=model is not None)
    if model is not None:
        return DensityDifference(options.fit_model(first, second)[0], encoding)
    fitted, _ = fit_kernel_difference(Pool(*merge_copies(first, second)), generator(seed))
    if fitted.significant:
        inverse_volume(fitted.best.log_volume)  # This raises if float64 cannot hold it.
    return DensityDifference(fitted.function, encoding)
