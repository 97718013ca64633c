"""A model that is linear in features that its caller has computed."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive, Signed, Values

#: `Positive` if the index is log g, and `Signed` if it is g.
InverseLink = type[Positive] | type[Signed]


@dataclasses.dataclass(frozen=True)
class LinearModel(Model):
    """g = link(θ · point), with θ of shape (k,). As for a ratio, both integrals are sums."""

    link: InverseLink
    target = Target.RATIO

    def evaluate(self, theta: Theta, points: Array) -> Values:
        return self.link(points @ theta)

    def structure(self, theta: Theta) -> Structure:
        return Structure(
            lambda points: ((theta @ points.T)[None], [points.T]),
            lambda indices: self.link(indices[0]),
        )

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return jnp.zeros_like(bulks[0].centre)
