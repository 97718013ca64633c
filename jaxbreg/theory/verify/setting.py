"""The laws, exponents and outliers at which the claims are checked."""

from typing import NamedTuple

from jaxbreg.config import Entry
from jaxbreg.theory.laws import NormalLaw, is_resolved, parse_law

# Each exponent compiles its own term, and each pair of outliers is refitted under each exponent.
MOST_ALPHAS, MOST_VALUES = 10, 20
MOST_SCALE = 1e50  # so that the square of a ratio of two scales is finite


class ClaimSetting(NamedTuple):
    p: NormalLaw
    q: NormalLaw
    difference_alphas: list[int]
    ratio_alphas: list[float]
    z_p: list[float]
    z_q: list[float]
    contamination: list[float]

    @classmethod
    def parse(cls, config: Entry) -> "ClaimSetting":
        """The defaults are the paper's setting."""
        config.allow(cls._fields)
        p, q = (
            _normal(config.get(key, {"law": "normal", "mean": mean}))
            for key, mean in (("p", 0), ("q", 1))
        )
        if p == q:
            config.get("q", {}).fail("is the same law as `p`, and the theorems need them to differ")

        def ratio_alpha(item: Entry) -> float:
            alpha = item.alpha()
            if (1 + alpha) * (1 - (q.sd / p.sd) ** 2) >= 1:
                item.fail("makes the ratio's score infinite, as `p` is so much wider than `q`")
            return alpha

        def outliers(key: str, default: list[float]) -> list[float]:
            near = [p.mean + p.sd * z for z in default]
            return config.get(key, near).each(Entry.number, MOST_VALUES)

        return cls(
            p,
            q,
            config.get("difference_alphas", [1, 3]).each(Entry.odd_integer, MOST_ALPHAS),
            config.get("ratio_alphas", [0.1, 0.5, 1]).each(ratio_alpha, MOST_ALPHAS),
            outliers("z_p", [-3, -0.7, 0.4, 5]),
            outliers("z_q", [-2, 1.1, 2.3, 6]),
            config.get("contamination", [0.01, 0.1, 0.3]).each(Entry.share, MOST_VALUES),
        )


def _normal(entry: Entry) -> NormalLaw:
    law = parse_law(entry)
    if not isinstance(law, NormalLaw):
        entry.get("law").fail('must be "normal", in one column: the closed forms are for those')
    if not 1 / MOST_SCALE <= law.sd <= MOST_SCALE:
        entry.get("sd").fail(f"must be from {1 / MOST_SCALE:g} to {MOST_SCALE:g}, not {law.sd:g}")
    if not is_resolved(law):
        entry.get("mean").fail("is too large beside `sd` for float64 to resolve the law")
    return law
