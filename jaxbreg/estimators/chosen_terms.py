"""The terms that the search chose, as a model for the engine."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.models.base import Model, Structure, Theta
from jaxbreg.core.numerics.pytree import with_copies
from jaxbreg.core.standardise import Affine
from jaxbreg.core.targets import Target
from jaxbreg.core.values import Positive
from jaxbreg.estimators.learner.terms import TermSum


class ChosenTerms(Model):
    """r(x) = exp(weights · features(x)), as `density_ratio(x, y).model` returns it.

    The features are a constant, those of the smooth terms and steps in the order of `.method`, and
    the sum of any trees and lookups. A fit starts from the θ that gives the ratio itself.

    >>> model = jb.density_ratio(x, y).model
    >>> model.features(x[:5, None]).shape
    (5, 2)
    >>> print(f"{jb.fit(jb.KullbackLeibler(), model, x, y).l1:.1f}")
    0.8
    """

    target = Target.RATIO
    has_scale = True

    def __init__(self, function: TermSum, columns: int) -> None:
        # Its arrays are NumPy's, and so static: a batch of fits holds one copy of them.
        self.function, self.columns = function, columns

    def __repr__(self) -> str:
        return f"ChosenTerms({len(self.function.coefficients())} features)"

    def for_points(self, shape: tuple[int, ...]) -> "ChosenTerms":
        if (columns := shape[0] if shape else 1) != self.columns:
            raise ValueError(f"These terms were chosen for {self.columns} columns, not {columns}.")
        return self

    def features(self, points: Array) -> Array:
        """The features (n, k) of points (n, d)."""
        return with_copies(self.function).features(jnp.asarray(points)).T

    def evaluate(self, theta: Theta, points: Array) -> Positive:
        return Positive(self.features(points) @ theta["weights"])

    def structure(self, theta: Theta) -> Structure:
        def design(points: Array) -> tuple[Array, list[Array]]:
            features = self.features(points).T
            return (theta["weights"] @ features)[None], [features]

        return Structure(design, lambda indices: Positive(indices[0]))

    def start(self, bulks: Sequence[Affine]) -> Theta:
        return {"weights": jnp.asarray(self.function.coefficients(), bulks[0].centre.dtype)}
