"""Each claim of the paper, as a measured error and a tolerance."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.scipy.stats import norm

from jaxbreg.config import Entry
from jaxbreg.core.fit import objective
from jaxbreg.core.inference.influence import influence
from jaxbreg.core.inference.linearised import Arguments
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.custom import RatioModel
from jaxbreg.core.models.glm import GLM
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import DensityPower, Gamma, Hyvarinen, PseudoSpherical, Score
from jaxbreg.theory import populations
from jaxbreg.theory.check_influence import (
    check_influence,
    contaminated,
    flat,
    refitter,
    relative_error,
)
from jaxbreg.theory.closed_forms import ClosedForm, NormalLaw, regression_influence
from jaxbreg.theory.laws import Univariate, is_resolved, parse_law
from jaxbreg.theory.one_of import OneOf
from jaxbreg.theory.sensitivity import Sensitivity, sensitivity

# Each exponent compiles its own term, and each pair of outliers is refitted under each exponent.
MOST_ALPHAS, MOST_OUTLIERS = 10, 20
MOST_SD = 1e50  # The square of a ratio of two standard deviations must be finite.
CLAIM_TOLERANCE = 1e-7

_DIFFERENCE, _SCALED = GaussianDifference(), Scaled(GaussianDifference())
_l1 = jit(_DIFFERENCE.l1, serial=True)
_SCORES = {"density-power": DensityPower, "pseudo-spherical": PseudoSpherical}


class Verdict(NamedTuple):
    """A claim and its relative error. A formula as printed has no tolerance: it is only shown."""

    claim: str
    error: float
    tolerance: float | None = CLAIM_TOLERANCE
    details: dict[str, float] = {}

    @property
    def passed(self) -> bool:
        return self.tolerance is None or self.error <= self.tolerance


class Claims:
    """The claims at a config's laws, exponents and outliers. The defaults are the paper's."""

    def __init__(self, config: Entry) -> None:
        config.allow(["p", "q", "difference_alphas", "ratio_alphas", "z_p", "z_q", "contamination"])
        self.p = p = _parse_normal(config.get("p", {"law": "normal", "mean": 0}))
        self.q = q = _parse_normal(config.get("q", {"law": "normal", "mean": 1}))
        if p == q:
            config.get("q", {}).fail("is the same law as `p`, and the theorems need them to differ")

        def ratio_alpha(item: Entry) -> float:
            if (1 + item.alpha()) * (1 - (q.sd / p.sd) ** 2) >= 1:
                item.fail("makes the ratio's score infinite, as `p` is so much wider than `q`")
            return item.alpha()

        def outliers(key: str, default: list[float]) -> list[float]:
            near = [p.mean + p.sd * z for z in default]
            return config.get(key, near).each(Entry.number, MOST_OUTLIERS)

        self.odd_alphas = config.get("difference_alphas", [1, 3]).each(Entry.odd_alpha, MOST_ALPHAS)
        self.ratio_alphas = config.get("ratio_alphas", [0.1, 0.5, 1]).each(ratio_alpha, MOST_ALPHAS)
        self.z_p, self.z_q = outliers("z_p", [-3, -0.7, 0.4, 5]), outliers("z_q", [-2, 1.1, 2.3, 6])
        self.shares = config.get("contamination", [0.01, 0.1, 0.3]).each(Entry.share, MOST_OUTLIERS)

        self.populations = _population(p, q), _population(q, p)
        self.truth = {"mu1": p.mean, "mu2": q.mean, "sigma1": p.sd, "sigma2": q.sd}
        self.ratio_truth = {"mu": p.mean, "sigma": p.sd}
        # Theorem 2 needs a ratio model with no free scale.
        self.ratio = RatioModel(
            lambda theta, x: (
                norm.logpdf(x, theta["mu"], theta["sigma"]) - norm.logpdf(x, q.mean, q.sd)
            ),
            self.ratio_truth,
        )

    def checks(self) -> list[Iterator[Verdict]]:
        """The claims on each model. These share few programs, so they can run side by side."""

        def each(
            alphas: Sequence[float], *claims: Callable[..., Iterator[Verdict]]
        ) -> Iterator[Verdict]:
            return (verdict for claim in claims for alpha in alphas for verdict in claim(alpha))

        theorem_1, theorem_2 = (
            partial(self.influence_functions, m) for m in (_DIFFERENCE, self.ratio)
        )
        return [
            each(self.odd_alphas, theorem_1, self.redescent, self.affine_invariance),
            each(self.ratio_alphas, theorem_2, self.ratio_boundedness),
            each(self.odd_alphas, self.shrinkage, self.scaled_redescent, self.theorem_3),
            itertools.chain(self.small_alpha_limits(), self.score_matching()),
            each(self.ratio_alphas, self.regression),
        ]

    def influence_functions(self, model: Model, alpha: float) -> Iterator[Verdict]:
        ratio = not model.signed
        for name, kind in _SCORES.items():
            form = ClosedForm(self.p, self.q, alpha, ratio, kind is PseudoSpherical)
            check = check_influence(
                *self._at_truth(kind(alpha), model), self.z_p, self.z_q, formula=form.influence
            )
            claim = f"Theorem {2 if ratio else 1}, {name}, alpha={alpha:g}"
            errors = {"closed form": check.formula_error, "refit": check.refit_error}
            limits = check.tolerance, check.refit_tolerance
            worse = int(np.argmax(np.divide([*errors.values()], limits)))
            yield Verdict(claim, [*errors.values()][worse], limits[worse], errors)
            for typo in [True, False] if form.spherical and not ratio else [True]:
                pairs = itertools.product(self.z_p, self.z_q)
                printed = np.array([form.as_printed(z_p, z_q, typo) for z_p, z_q in pairs])
                version = "as printed" if typo else "as printed less its typo"
                error = relative_error(printed, check.autodiff, check.negligible)
                yield Verdict(f"{claim}, {version}", error, None)

    def theorem_3(self, alpha: int) -> Iterator[Verdict]:
        """The laws get a small outlier each, so that the minimiser is no longer the true θ."""
        outliers = self.z_p[len(self.z_p) // 2], self.z_q[0]
        p, q = map(partial(contaminated, share=1e-5), self.populations, outliers)
        joint = self._fit(DensityPower(alpha), _SCALED, p, q)
        shape = self._fit(PseudoSpherical(alpha), _DIFFERENCE, p, q)
        # The scale A / N follows from the pseudo-spherical score −A / N^(α/(1+α)).
        spherical = objective(self._shared(PseudoSpherical(alpha), _DIFFERENCE), _DIFFERENCE)(
            shape.theta, p, q
        )
        theta = jax.tree.map(float, shape.theta)
        first, second = (NormalLaw(theta[f"mu{i}"], theta[f"sigma{i}"]) for i in (1, 2))
        base, _, _ = ClosedForm(first, second, alpha, False, True).integrals
        scale = -float(spherical) * base ** (-1 / (1 + alpha))
        error = _error(joint.theta, shape.theta | {"scale": scale})
        yield Verdict(f"Theorem 3, two stages, alpha={alpha}", error)

    def shrinkage(self, alpha: int) -> Iterator[Verdict]:
        clean, errors = float(_l1(self.truth)), []
        for share in self.shares:
            spoilt = self._fit(DensityPower(alpha), _SCALED, *self._with_far_outliers(share))
            errors.append(float(spoilt.l1_plug_in) / clean / (1 - share) - 1)
        claim = f"Eq. 16, far outliers shrink L1 by 1 - epsilon, alpha={alpha}"
        yield Verdict(claim, float(np.abs(errors).max()))

    def redescent(self, alpha: int) -> Iterator[Verdict]:
        power, spherical = DensityPower(alpha), PseudoSpherical(alpha)
        extreme = sensitivity(*self._at_truth(spherical, _DIFFERENCE))
        spoilt = self._with_far_outliers(max(self.shares))
        drift = _error(self._fit(spherical, _DIFFERENCE, *spoilt).theta, self.truth)
        claim = f"Pseudo-spherical influence redescends, alpha={alpha}"
        details = {"gross error": extreme.gross_error, "refit with far outliers": drift}
        yield Verdict(claim, float(np.max([_remaining(extreme), drift])), details=details)

        extreme = sensitivity(*self._at_truth(power, _DIFFERENCE))
        _, b, k = ClosedForm(self.p, self.q, alpha, False, False).integrals
        error = abs(extreme.limit / np.linalg.norm(np.linalg.solve(k, b)) - 1)
        claim = f"Density-power influence is bounded and does not redescend, alpha={alpha}"
        details = {"gross error": extreme.gross_error, "limit": extreme.limit}
        holds = extreme.bounded and not extreme.redescends
        yield Verdict(claim, float(error) if holds else math.inf, details=details)

    def scaled_redescent(self, alpha: int) -> Iterator[Verdict]:
        arguments = self._at_truth(DensityPower(alpha), _SCALED)
        extreme = sensitivity(*arguments, of=lambda theta: [theta[key] for key in self.truth])
        claim = f"The scale model's shape redescends, alpha={alpha}"
        yield Verdict(claim, _remaining(extreme), details={"gross error": extreme.gross_error})

    def ratio_boundedness(self, alpha: float) -> Iterator[Verdict]:
        """A ratio of normals is unbounded, and so is its influence, unless p is the narrower."""
        extremes = [
            sensitivity(*self._at_truth(kind(alpha), self.ratio)) for kind in _SCORES.values()
        ]
        if self.p.sd < self.q.sd:
            claim = f"Ratio influence fades, as this ratio is bounded, alpha={alpha:g}"
            yield Verdict(claim, max(map(_remaining, extremes)))
        else:
            claim = f"Ratio influence is unbounded, alpha={alpha:g}"
            yield Verdict(claim, max(1 / extreme.gross_error for extreme in extremes), 0)

    def affine_invariance(self, alpha: int) -> Iterator[Verdict]:
        slope, shift = -3.0, 7.0

        def mapped(theta: Theta) -> Theta:
            return {k: slope * v + shift if "mu" in k else abs(slope) * v for k, v in theta.items()}

        p, q = self.populations
        samples = contaminated(p, self.z_p[0], 1e-5), contaminated(q, None, 0)
        moved = [Sample(slope * s.points + shift, s.given_weights) for s in samples]
        for name, kind in _SCORES.items():
            before = self._fit(kind(alpha), _DIFFERENCE, *samples)
            after = self._fit(kind(alpha), _DIFFERENCE, *moved, init=mapped(self.truth))
            loss = objective(self._shared(kind(alpha), _DIFFERENCE), _DIFFERENCE)
            factor = float(loss(self.truth, *samples)) / float(loss(mapped(self.truth), *moved))
            exponent = alpha / (1 + alpha) if kind is PseudoSpherical else alpha
            errors = {
                "theta": _error(after.theta, mapped(jax.device_get(before.theta))),
                "l1": _error(after.l1_plug_in, before.l1_plug_in),
                "score": abs(abs(slope) ** exponent / factor - 1),
            }
            claim = f"Affine invariance, {name}, alpha={alpha}"
            yield Verdict(claim, float(np.max([*errors.values()])), details=errors)
            if exponent != alpha:
                yield Verdict(
                    f"{claim}, factor as printed", abs(abs(slope) ** alpha / factor - 1), None
                )

    def small_alpha_limits(self) -> Iterator[Verdict]:
        """Each divergence over α tends to KL. Richardson's step removes the error of order α."""
        p, q = self.p, self.q
        kl = math.log(q.sd / p.sd) + (p.sd**2 + (p.mean - q.mean) ** 2) / (2 * q.sd**2) - 0.5
        alpha = 1e-5

        def divergence(score: Score) -> float:
            loss = objective(score, Gaussian())
            at_q, at_p = (loss({"mu": n.mean, "sigma": n.sd}, self.populations[0]) for n in (q, p))
            return float(at_q) - float(at_p)

        for name, kind in ("Density-power", DensityPower), ("Gamma", Gamma):
            limit = (2 * divergence(kind(alpha)) - divergence(kind(2 * alpha)) / 2) / alpha
            claim = f"{name} divergence over alpha tends to KL as alpha -> 0"
            yield Verdict(claim, abs(limit / kl - 1), 1e-5)
        claim = "Gamma divergence tends to KL, as printed"
        yield Verdict(claim, abs(divergence(Gamma(alpha)) / kl - 1), None)

    def score_matching(self) -> Iterator[Verdict]:
        """Score matching fits a normal by its moments, whose influence is a polynomial."""
        p, arguments = self.p, (Hyvarinen(), Gaussian(), self.ratio_truth)
        errors = []
        for z in self.z_p:
            gap = z - p.mean
            effect = influence(*arguments, self.populations[0], z_p=z).theta
            errors.append(_error(effect, {"mu": gap, "sigma": (gap**2 - p.sd**2) / (2 * p.sd)}))
        yield Verdict("Hyvarinen influence on a normal is the moments'", float(np.max(errors)))
        worst = sensitivity(*arguments, self.populations[0]).gross_error
        yield Verdict("Hyvarinen influence on a normal is unbounded", 1 / worst, 0)

    def regression(self, alpha: float) -> Iterator[Verdict]:
        """x has the law p, and y the law q. Three nodes give all the moments of x that matter."""
        p, q, rule = self.p, self.q, self.populations[1]
        x = np.repeat(p.mean + p.sd * 3**0.5 * np.arange(-1, 2), len(rule.points))
        rows = Sample(x, np.outer([1, 4, 1], rule.weights).ravel()), np.tile(rule.points, 3)
        truth = {"coef": np.zeros(1), "intercept": q.mean, "sigma": q.sd}
        pairs = list(itertools.product(self.z_p, self.z_q))
        arguments = DensityPower(alpha), GLM("normal"), truth, *rows
        found = np.array([flat(influence(*arguments, *pair).theta) for pair in pairs])
        expected = np.array([regression_influence(p, q, alpha, *pair) for pair in pairs])
        claim = f"Density-power linear regression has Ghosh and Basu's influence, alpha={alpha:g}"
        yield Verdict(claim, _error(found, expected))

    def _shared(self, score: Score, model: Model) -> Score:
        """The score, in a form that compiles once for all the scores on its target."""
        alphas = self.odd_alphas if model.signed else self.ratio_alphas
        scores = tuple(kind(a) for kind in _SCORES.values() for a in alphas)
        return OneOf(scores, scores.index(score))

    def _with_far_outliers(self, share: float) -> list[Sample]:
        p, q = self.p, self.q
        far = max(p.mean, q.mean) + 1e3 * max(p.sd, q.sd)
        return [contaminated(sample, far, share) for sample in self.populations]

    def _fit(self, score: Score, model: Model, *samples: Sample, init: Theta = None) -> Fit:
        """An exact fit, which starts from the true θ unless it is given another."""
        truth = self.truth if model.signed else self.ratio_truth
        init = init or truth | ({"scale": 1.0} if model.has_scale else {})
        p, q = samples
        arguments = Arguments.checked(self._shared(score, model), model, init, p, q, None)
        return refitter(arguments, init)(*arguments.samples)

    def _at_truth(self, score: Score, model: Model) -> tuple[Score, Model, Fit, Sample, Sample]:
        """The arguments for an influence. Given θ and not a fit, it would compile another start."""
        fitted = self._fit(score, model, *self.populations)
        return self._shared(score, model), model, fitted, *self.populations


def _parse_normal(entry: Entry) -> NormalLaw:
    law = parse_law(entry)
    if not (isinstance(law, Univariate) and law.family == "normal"):
        entry.get("law").fail('must be "normal", in one column: the closed forms are for those')
    if not 1 / MOST_SD <= law.scale <= MOST_SD:
        entry.get("sd").fail(f"must be from {1 / MOST_SD:g} to {MOST_SD:g}, not {law.scale:g}")
    if not is_resolved(law):
        entry.get("mean").fail("is too large beside `sd` for float64 to resolve the law")
    return NormalLaw(law.location, law.scale)


def _population(law: NormalLaw, other: NormalLaw) -> Sample:
    """The claims' means are smooth, so fewer nodes do unless the other law is much narrower."""
    rule = populations.normal(law.mean, law.sd)
    every = 4 if law.sd < 4 * other.sd else 1
    return Sample(rule.points[::every], np.asarray(rule.given_weights)[::every])


def _remaining(extreme: Sensitivity) -> float:
    """The influence left at infinity, as a share of the largest."""
    return extreme.limit / extreme.gross_error if extreme.bounded else math.inf


def _error(actual: PyTree, expected: PyTree) -> float:
    return float(np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected)))
