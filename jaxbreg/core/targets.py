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

    name: ClassVar[str]
    description: ClassVar[str]
    samples: ClassVar[int] = 2
    signed: ClassVar[bool] = False  # whether it can be negative
    per_volume: ClassVar[bool] = True  # whether it is a density in all the columns
    by_row: ClassVar[bool] = False  # whether each row of one table gives a term of both integrals

    def terms(self, score: Score) -> tuple[ScoreTerm, ...]:
        """For each sample, the function of g whose mean the score needs."""
        return self.samples * (score.data_term,)

    def integrals(self, means: Array, base: Array) -> tuple[Array, Array]:
        """The score's A and N, from those means and, if `per_volume`, its base term's integral."""
        return means[0], base

    def combine(self, score: Score, means: Array, base: Array) -> Array:
        """The score, from the same."""
        return score.combine(*self.integrals(means, base))

    def log_volume(self, frame: Affine) -> Array | None:
        """The logarithm of what standardising multiplies g by, or None if g has no units."""
        return frame.log_volume if self.per_volume else None

    def in_natural_units(self, g: Values, frame: Affine) -> Values:
        return g if (volume := self.log_volume(frame)) is None else g.times_exp(-volume)

    def distances(
        self, integral: Callable[[], Array], means: Callable[[ScoreTerm], Array]
    ) -> tuple[Array, ...]:
        """L1 and the paper's estimate of it, from ∫|g| dx or from the samples' means of a term."""
        return ()

    def __repr__(self) -> str:
        return f"Target.{self.name}"


class _Density(Target):
    name, description, samples = "DENSITY", "density", 1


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


class _OnRows(Target):
    """The score is the mean of each row's own, so a row is one observation for all inference."""

    samples, per_volume, by_row = 1, False, True

    def terms(self, score: Score) -> tuple[ScoreTerm, ...]:
        def of_rows(g: RowTerms) -> Array:
            return score.by_row(g.data(score.data_term), score.base(g.base))

        return super().terms(score) if score.is_local else (of_rows,)

    def combine(self, score: Score, means: Array, base: Array) -> Array:
        return super().combine(score, means, base) if score.is_local else score.of_mean(means[0])


class _Conditional(_OnRows):
    """The density of a row's last column, y, given the others."""

    name, description = "CONDITIONAL", "conditional density"

    def log_volume(self, frame: Affine) -> Array:
        return jnp.log(frame.factor[-1, -1])


class _Riesz(_OnRows):
    name, description, signed = "RIESZ", "Riesz representer", True


def _l1_terms(r: Values) -> Array:
    """|r − 1| / (r + 1), whose means under p and q add up to L1, and the paper's |1 − r|."""
    if isinstance(r, Positive):  # the cap keeps the unused mean of |1 − r| under p finite
        r = Positive(jnp.minimum(r.log, 0.6 * jnp.finfo(r.log.dtype).maxexp))
    return jnp.stack([jnp.abs(1 - 2 / (1 + jnp.maximum(r.value, 0))), jnp.abs(1 - r.value)])


Target.RATIO, Target.DIFFERENCE, Target.DENSITY = _Ratio(), _Difference(), _Density()
Target.CONDITIONAL, Target.RIESZ = _Conditional(), _Riesz()
