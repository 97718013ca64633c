"""The parts of files in formats 1 and 2, as today's classes."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxbreg.core.models.normal import GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.estimators.density.kde import KDE
from jaxbreg.estimators.density.kernel_average import KernelAverage
from jaxbreg.estimators.density.penalised_density import GridDensity, PenalisedDensity
from jaxbreg.estimators.density_difference import DensityDifference
from jaxbreg.estimators.density_ratio import DensityRatio
from jaxbreg.estimators.named_fit import NamedFit
from jaxbreg.saving.old_terms import term_sum

LAST_CONVERTED = 2  # later formats lack only fields that have defaults


def _fit(model: Any, l1: Any = None, pinned: Any = False, **fields: Any) -> Fit:
    """In format 1 a fit had only the paper's L1, and held what is now its model's `pinned`."""
    if pinned:
        inner = GaussianDifference(pinned=pinned)
        model = Scaled(inner) if isinstance(model, Scaled) else inner
    if l1 is not None:
        fields["distances"] = (l1 if model.target.per_volume else np.nan * l1, l1)
    return Fit(model=model, **fields)


#: By a class's name in the file, what makes today's part from its fields, already converted.
#: A class that is not here has not changed.
CONVERTERS: dict[str, Callable[..., Any]] = {
    "DensityRatio": lambda fitted, **fields: DensityRatio(fitted, **fields),
    "DensityDifference": lambda fitted, encoding: DensityDifference(fitted, encoding),
    "KDE": lambda encoding, **fields: KDE(KernelAverage.of(**fields), encoding),
    "PenalisedDensity": lambda encoding, **rest: PenalisedDensity(GridDensity(**rest), encoding),
    "NamedFit": lambda score, fit: NamedFit.of(score, fit, np.diag(fit.frame.factor)),
    "Fit": _fit,
    "AdditiveRatio": term_sum,
    **{
        kind: partial(SimpleNamespace, kind=kind)
        for kind in ("Axis", "Bumps", "Polynomial", "Steps")
    },
}
