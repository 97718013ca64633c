"""What a model estimates, and what follows from that: its integrals, its L1 and its units."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.scores import Score
from jaxbreg.core.standardise import Affine
from jaxbreg.core.values import Positive, RowTerms, Values

#: A function of what a model gives at some rows: `Values`, `RowTerms` or a `Local`.
ScoreTerm = Callable[[Any], Array]


@dataclasses.dataclass(frozen=True, repr=False)
class Target:
    """What a model estimates: `Target.RATIO`, `DIFFERENCE`, `DENSITY`, `CONDITIONAL` or `RIESZ`."""

    RATIO: ClassVar["Target"]
    DIFFERENCE: ClassVar["Target"]
    DENSITY: ClassVar["Target"]
    CONDITIONAL: ClassVar["Target"]
    RIESZ: ClassVar["Target"]

    name: str
    description: str
    samples: int = 1
    signed: bool = False  # whether it can be negative
    per_volume: bool = False  # whether it is a density in all the columns
    by_row: bool = False  # whether each row of one table gives a term of both integrals
    has_response: bool = False  # whether y joins x as its last column, and g is a density in that

    @property
    def is_ratio(self) -> bool:
        """Whether N is a mean over the second sample."""
        return self.samples == 2 and not self.per_volume

    def terms(self, score: Score) -> tuple[ScoreTerm, ...]:
        """For each sample, the function of g whose mean the score needs."""

        def of_rows(g: RowTerms) -> Array:
            return score.by_row(g.data(score.data_term), score.base(g.base))

        if self.by_row and not score.is_local:
            return (of_rows,)
        if self.is_ratio:
            return score.data_term, score.base_term
        return self.samples * (score.data_term,)

    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        """The score's A and N, from those means and, if `per_volume`, its base term's integral."""
        if self.is_ratio:
            return means[0], means[1]
        return means[0] - means[1] if self.samples == 2 else means[0], base

    def combine(self, score: Score, means: Array, base: Array) -> Array:
        """The score, from the same."""
        if self.by_row and not score.is_local:
            return score.of_mean(means[0])
        return score.combine(*self.integrals(means, base))

    def log_volume(self, frame: Affine) -> Array | None:
        """The logarithm of what standardising multiplies g by, or None if g has no units."""
        if self.has_response:
            return jnp.log(frame.factor[-1, -1])
        return frame.log_volume if self.per_volume else None

    def in_natural_units(self, g: Values, frame: Affine) -> Values:
        return g if (volume := self.log_volume(frame)) is None else g.times_exp(-volume)

    def distances(
        self, integral: Callable[[], Array], means: Callable[[ScoreTerm], Array]
    ) -> tuple[Array, ...]:
        """L1 and the paper's estimate of it, from ∫|g| dx or from the samples' means of a term."""
        if self.is_ratio:
            x, y = means(_l1_terms)
            return x[0] + y[0], y[1]
        return 2 * (integral(),) if self.samples == 2 else ()

    def __repr__(self) -> str:
        return f"Target.{self.name}"


def _l1_terms(r: Values) -> Array:
    """|r − 1| / (r + 1), whose means under p and q add up to L1, and the paper's |1 − r|."""
    if isinstance(r, Positive):  # the cap keeps the unused mean of |1 − r| under p finite
        r = Positive(jnp.minimum(r.log, 0.6 * jnp.finfo(r.log.dtype).maxexp))
    return jnp.stack([jnp.abs(1 - 2 / (1 + jnp.maximum(r.value, 0))), jnp.abs(1 - r.value)])


Target.RATIO = Target("RATIO", "density ratio", 2)
Target.DIFFERENCE = Target("DIFFERENCE", "density difference", 2, signed=True, per_volume=True)
Target.DENSITY = Target("DENSITY", "density", per_volume=True)
Target.CONDITIONAL = Target("CONDITIONAL", "conditional density", by_row=True, has_response=True)
Target.RIESZ = Target("RIESZ", "Riesz representer", signed=True, by_row=True)
