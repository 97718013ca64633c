"""A score chosen at run time, so that several estimators share one compilation."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxbreg.core.numerics.compiling import is_traced
from jaxbreg.core.numerics.pytree import pytree_dataclass
from jaxbreg.core.scores import Score
from jaxbreg.core.values import Values


@pytree_dataclass
@dataclasses.dataclass(frozen=True)
class OneOf(Score):
    """`scores[index]`, among power scores.

    A difference's α is static, and compiling a solver for each α takes longer than Table 1's fits.
    """

    scores: tuple[Score, ...] = dataclasses.field(metadata={"static": True})
    index: int | Array

    def data_term(self, g: Values) -> Array:
        return self._choose(lambda score: score.data_term(g))

    def base_term(self, g: Values) -> Array:
        return self._choose(lambda score: score.base_term(g))

    def combine(self, data: Array, base: Array) -> Array:
        return self._choose(lambda score: score.combine(data, base))

    def closed_base(self, power_integral: Callable[..., Array]) -> Array:
        once = cache(power_integral)
        return self._choose(lambda score: score.closed_base(once))

    @property
    def degree(self) -> Array:
        return self._choose(lambda score: jnp.asarray(score.degree, float))

    @property
    def sees_scale(self) -> Array | bool:
        # A fit tests this in Python, so it must stay concrete unless the index is traced.
        answers = [score.sees_scale for score in self.scores]
        return jnp.asarray(answers)[self.index] if is_traced(self.index) else answers[self.index]

    def require_signed(self) -> None:
        for score in self.scores:
            score.require_signed()

    def _choose(self, of: Callable[[Any], Array]) -> Array:
        chosen = of(self.scores[0])
        for index, score in enumerate(self.scores[1:], 1):
            chosen = jnp.where(self.index == index, of(score), chosen)
        return chosen
