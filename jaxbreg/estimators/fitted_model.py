"""A model with its fitted parameters, as a fitted function."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.result import Fit, values_at
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Values
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.evaluation import LARGEST_LOG
from jaxbreg.estimators.fitted import STATIC

#: A relative ratio is taken to stay this share below its bound, where p / q would be infinite.
RELATIVE_MARGIN = 0.02


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class FittedModel:
    """log(p / q) from a model of a ratio, or p − q from a model of a difference.

    Attributes:
        name: how it was fitted, for printing.
        scaling, factor: the model sees z, where factor z = scaling(x). None is the identity.
        log_volume: a difference is the model's value over this volume.
        relative: the share α, if the model is of p / (αp + (1 − α)q).
        tuning: the width and the ridge that a kernel search chose, for printing.
    """

    name: str = dataclasses.field(metadata=STATIC)
    model: Model
    theta: Theta
    scaling: Scaling
    factor: np.ndarray | None = None
    log_volume: float = 0.0
    relative: float = 0.0
    tuning: tuple[float, float] | None = None

    @classmethod
    def of(cls, name: str, fit: Fit, extent: np.ndarray) -> Self:
        """`extent` (d,) is about how far the data lies from the centre of the fit's frame."""
        spread = np.ldexp(1.0, np.frexp(extent)[1])  # Dividing by a power of two rounds nothing.
        centre, factor = map(np.asarray, fit.frame)
        scaling, log_volume = Scaling(centre, spread), float(np.log(np.diag(factor)).sum())
        return cls(
            name, fit.model, fit.standard_theta, scaling, factor / spread[:, None], log_volume
        )

    def describe(self, names: Sequence[str]) -> str:
        if self.tuning is None:
            return self.name
        if not self.theta["weights"].any():
            return f"{self.name}; no difference was found"
        count, (width, ridge) = len(self.theta["weights"]), self.tuning
        return (
            f"{self.name}; {count} kernels of width {width:.2g} standard deviations, "
            f"ridge {ridge:.2g}"
        )

    def __call__(self, points: Array) -> Array:
        frame = None
        if self.factor is not None:
            frame = Affine(jnp.zeros_like(self.factor[0]), jnp.asarray(self.factor))
        values = values_at(self.model, frame, self.theta, self.scaling(points))
        if self.model.target is Target.DIFFERENCE:
            return values.value * jnp.exp(-self.log_volume)
        return log_ratio(values, self.relative)


def log_ratio(ratio: Values, relative: float | Array) -> Array:
    """log(p / q), from an estimate of p / (αp + (1 − α)q) that may be negative."""
    if isinstance(ratio, Positive):
        log = ratio.log
    else:
        positive = ratio.value > 0
        log = jnp.log(jnp.where(positive | jnp.isnan(ratio.value), ratio.value, 1))
        log -= LARGEST_LOG * ~positive
    log = jnp.clip(log, -LARGEST_LOG, LARGEST_LOG)
    return log + jnp.log((1 - relative) / jnp.maximum(1 - relative * jnp.exp(log), RELATIVE_MARGIN))
