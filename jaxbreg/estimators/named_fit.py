"""A fit of the user's own choice of model, as a fitted function."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.values import Positive, Values
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.fitted import STATIC


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class NamedFit:
    """The fitted difference or ratio."""

    score: str = dataclasses.field(metadata=STATIC)
    fit: Fit
    scaling: Scaling  # centres the points for the fit's frame, and keeps far ones finite

    @classmethod
    def of(cls, score: str, fit: Fit, extent: np.ndarray) -> "NamedFit":
        """`extent` (d,) is about how far the data lies from the centre of the fit's frame."""
        exact = np.ldexp(1.0, np.frexp(extent)[1])  # dividing by a power of two rounds nothing
        return cls(score, fit, Scaling(fit.frame.centre, exact))

    def describe(self, names: Sequence[str]) -> str:
        return f"{self.score}; {self.fit.model}"

    def values(self, points: Array) -> Values:
        model, frame = self.fit.model, self.fit.frame
        centred = self.scaling(points) * self.scaling.spread[None]
        frame = frame._replace(centre=jnp.zeros_like(frame.centre))
        found = values_at(model, frame, self.fit.standard_theta, centred)
        return model.target.in_natural_units(found, frame)

    def __call__(self, points: Array) -> Array:
        return self.values(points).value


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class NamedLogRatio:
    ratio: NamedFit

    def describe(self, names: Sequence[str]) -> str:
        return self.ratio.describe(names)

    def __call__(self, points: Array) -> Array:
        return clipped_log(self.ratio.values(points))


def clipped_log(ratio: Values) -> Array:
    """The log of a ratio, which may be signed, within ± `LARGEST_LOG`."""
    if isinstance(ratio, Positive):
        return jnp.clip(ratio.log, -LARGEST_LOG, LARGEST_LOG)
    positive = ratio.value > 0
    log = jnp.log(jnp.where(positive | jnp.isnan(ratio.value), ratio.value, 1))
    return jnp.clip(log - LARGEST_LOG * ~positive, -LARGEST_LOG, LARGEST_LOG)
