"""What a model estimates, and what follows from that: its integrals, its L1 and its units."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.values import Positive, Values

ScoreTerm = Callable[[Values], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Target(abc.ABC):
    """What a model estimates: `Target.RATIO`, `Target.DIFFERENCE` or `Target.DENSITY`."""

    RATIO: ClassVar["Target"]
    DIFFERENCE: ClassVar["Target"]
    DENSITY: ClassVar["Target"]

    name: ClassVar[str]
    description: ClassVar[str]
    samples: ClassVar[int] = 2
    signed: ClassVar[bool] = False  # whether it can be negative
    per_volume: ClassVar[bool] = True  # whether it has the units of a density

    def terms(self, score: Score) -> tuple[ScoreTerm, ...]:
        """For each sample, the function of g whose mean the score needs."""
        return self.samples * (score.data_term,)

    @abc.abstractmethod
    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        """The score's A and N, from those means and, if `per_volume`, its base term's integral."""

    def in_natural_units(self, g: Values, frame: Affine) -> Values:
        return g.times_exp(-frame.log_volume) if self.per_volume else g

    def distances(
        self, integral: Callable[[], Array], means: Callable[[ScoreTerm], Array]
    ) -> tuple[Array, ...]:
        """L1 and the paper's estimate of it, from ∫|g| dx or from the samples' means of a term."""
        return ()

    def __repr__(self) -> str:
        return f"Target.{self.name}"


class _Density(Target):
    name, description, samples = "DENSITY", "density", 1

    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        return means[0], base


class _Difference(Target):
    name, description, signed = "DIFFERENCE", "density difference", True

    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        return means[0] - means[1], base

    def distances(
        self, integral: Callable[[], Array], means: Callable[[ScoreTerm], Array]
    ) -> tuple[Array, ...]:
        return 2 * (integral(),)


class _Ratio(Target):
    name, description, per_volume = "RATIO", "density ratio", False

    def terms(self, score: Score) -> tuple[ScoreTerm, ...]:
        return score.data_term, score.base_term

    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        return means[0], means[1]

    def distances(
        self, integral: Callable[[], Array], means: Callable[[ScoreTerm], Array]
    ) -> tuple[Array, ...]:
        x, y = means(_l1_terms)
        return x[0] + y[0], y[1]


def _l1_terms(r: Values) -> Array:
    """|r − 1| / (r + 1), whose means under p and q add up to L1, and the paper's |1 − r|."""
    if isinstance(r, Positive):  # the cap keeps the unused mean of |1 − r| under p finite
        r = Positive(jnp.minimum(r.log, 0.6 * jnp.finfo(r.log.dtype).maxexp))
    return jnp.abs(jnp.stack([1 - 2 / (1 + jnp.maximum(r.value, 0)), 1 - r.value]))


Target.RATIO, Target.DIFFERENCE, Target.DENSITY = _Ratio(), _Difference(), _Density()
