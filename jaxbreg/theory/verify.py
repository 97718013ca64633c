"""Each claim of the paper, as a measured error and a tolerance."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jax.scipy.stats import norm

from jaxbreg.config import Entry
from jaxbreg.core.fit import objective
from jaxbreg.core.inference.influence import influence
from jaxbreg.core.inference.linearised import Arguments, Linearised
from jaxbreg.core.models.base import Model, Theta
from jaxbreg.core.models.custom import RatioModel
from jaxbreg.core.models.glm import GLM
from jaxbreg.core.models.normal import RIDGE_SEPARATION, Gaussian, GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.pytree import PyTree
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import DensityPower, Gamma, Hyvarinen, PseudoSpherical, Score
from jaxbreg.theory.estimators import OneOf
from jaxbreg.theory.laws import Univariate, is_resolved, parse_law
from jaxbreg.theory.populations import NORMAL_REACH
from jaxbreg.theory.robustness import (
    LOOSEST_TOLERANCE,
    REFIT_MOVE,
    Sensitivity,
    check_influence,
    contaminated,
    flat,
    refitter,
    relative_error,
    sensitivity,
)

# Each exponent compiles its own term, and each pair of outliers is refitted under each exponent.
MOST_ALPHAS, MOST_OUTLIERS = 10, 20
MOST_SD = 1e50  # The square of a ratio of two standard deviations must be finite.
MOST_NODES = 2**17
CLAIM_TOLERANCE = 1e-7
ROUNDING = 2e-14  # A minimiser errs by up to this much times its Hessian's condition number.

_DIFFERENCE, _SCALED = GaussianDifference(), Scaled(GaussianDifference())
_SCORES = DensityPower, PseudoSpherical
_l1 = jit(_DIFFERENCE.l1, serial=True)


class Verdict(NamedTuple):
    """A claim and its relative error. A formula as printed has no tolerance: it is only shown.

    A claim that cannot be checked at these laws has a reason in `skipped`, and no error.
    """

    claim: str
    error: float
    tolerance: float | None = CLAIM_TOLERANCE
    details: dict[str, float] = {}
    skipped: str = ""

    @property
    def passed(self) -> bool:
        return self.tolerance is None or self.error <= self.tolerance


@dataclasses.dataclass(frozen=True)
class ClosedForm:
    """The influence at the true θ of two normals' difference, or of a normal's ratio to a known q.

    It uses no autodiff, so that it checks that. The notation is that of docs/influence.md, and
    parameters are in alphabetical order. The integrals are sums over the evenly spaced `nodes`.
    """

    p: Univariate
    q: Univariate
    nodes: np.ndarray
    alpha: float
    ratio: bool
    spherical: bool

    @property
    def score(self) -> Score:
        return (PseudoSpherical if self.spherical else DensityPower)(self.alpha)

    def model(self, x: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """g, and its gradient along the first axis."""
        x, p, q = np.asarray(x, float), self.p, self.q
        s, t = (x - p.location) / p.scale, (x - q.location) / q.scale
        if self.ratio:
            r = q.scale / p.scale * np.exp((t * t - s * s) / 2)
            return r, r * np.array([s, s * s - 1]) / p.scale
        a, b = p.density(x) / p.scale, -q.density(x) / q.scale
        gradient = np.array([a * s, b * t, a * (s * s - 1), b * (t * t - 1)])
        return p.density(x) - q.density(x), gradient

    @cached_property
    def integrals(self) -> tuple[float, np.ndarray, np.ndarray]:
        """N, b and K."""
        x = self.nodes
        g, slope = self.model(x)
        weights = np.ptp(x) / (len(x) - 1) * (self.q.density(x) if self.ratio else 1)
        weights = weights * np.where(self.ratio & (g == 0), 1, g) ** (self.alpha - 1)
        n, b, m = (weights * g) @ g, slope @ (weights * g), (slope * weights) @ slope.T
        return n, b, m - self.spherical * np.outer(b, b) / n

    def weighted_gradient(self, z: float) -> np.ndarray:
        """g^(α−1) ∂g."""
        g, slope = self.model(z)
        return g ** (self.alpha - 1) * slope if g or not self.ratio else slope

    def u(self, z: float) -> np.ndarray:
        n, b, _ = self.integrals
        return self.weighted_gradient(z) - self.spherical * self.model(z)[0] ** self.alpha * b / n

    def influence(self, z_p: float, z_q: float) -> np.ndarray:
        _, b, k = self.integrals
        if self.ratio:
            return np.linalg.solve(k, self.u(z_p) - self.model(z_q)[0] * self.u(z_q))
        return np.linalg.solve(k, self.u(z_p) - self.u(z_q) - (not self.spherical) * b)

    def as_printed(self, z_p: float, z_q: float, typo: bool = True) -> np.ndarray:
        """Equations 12 and 13, and Theorem 2. With its typo, 13 has z_p twice for z_p and z_q."""
        alpha, (n, b, k) = self.alpha, self.integrals
        (g_p, _), (g_q, slope_q) = self.model(z_p), self.model(z_q)
        v_p, v_q = self.weighted_gradient(z_p), self.weighted_gradient(z_q)
        if not self.ratio and not self.spherical:
            bracket = -(v_p - v_q - b)
        elif not self.ratio:
            masses = g_p**alpha - (g_p if typo else g_q) ** alpha
            bracket = masses * b / n - v_p + v_q
        elif not self.spherical:
            bracket = -(v_p - g_p**alpha * slope_q)
        else:
            masses = g_p**alpha - g_q ** (alpha + 1)
            bracket = -(masses * b / n + v_p - g_q**alpha * slope_q)
        hessian = alpha * (n ** (-alpha / (1 + alpha)) if self.spherical else 1 + alpha) * k
        return alpha * (1 + alpha) * np.linalg.solve(hessian, bracket)


#: It takes a claim's name and its setting, and gives the verdict and any on printed formulas.
Check = Callable[[str, ClosedForm], Iterator[Verdict]]


class Claims:
    """The claims at a config's laws, exponents and outliers. The defaults are the paper's."""

    def __init__(self, config: Entry) -> None:
        config.allow(["p", "q", "difference_alphas", "ratio_alphas", "z_p", "z_q", "contamination"])
        self.p = p = _parse_normal(config.get("p", {"law": "normal", "mean": 0}))
        self.q = q = _parse_normal(config.get("q", {"law": "normal", "mean": 1}))
        if p == q:
            config.get("q", {}).fail("is the same law as `p`, and the theorems need them to differ")

        def ratio_alpha(item: Entry) -> float:
            if (1 + item.alpha()) * (1 - (q.scale / p.scale) ** 2) >= 1:
                item.fail("makes the ratio's score infinite, as `p` is so much wider than `q`")
            return item.alpha()

        def outliers(key: str, default: list[float]) -> list[float]:
            near = [p.location + p.scale * z for z in default]
            return config.get(key, near).each(Entry.number, MOST_OUTLIERS)

        self.odd_alphas = config.get("difference_alphas", [1, 3]).each(Entry.odd_alpha, MOST_ALPHAS)
        self.ratio_alphas = config.get("ratio_alphas", [0.1, 0.5, 1]).each(ratio_alpha, MOST_ALPHAS)
        self.z_p, self.z_q = outliers("z_p", [-3, -0.7, 0.4, 5]), outliers("z_q", [-2, 1.1, 2.3, 6])
        self.shares = config.get("contamination", [0.01, 0.1, 0.3]).each(Entry.share, MOST_OUTLIERS)

        # The nodes resolve each power of the laws, and reach the mass of the ratio's score.
        laws = p, q, *filter(None, (_tilted(p, q, alpha) for alpha in self.ratio_alphas))
        low = min(law.location - NORMAL_REACH * law.scale for law in laws)
        high = max(law.location + NORMAL_REACH * law.scale for law in laws)
        spacing = min(p.scale, q.scale) / 4 / (1 + max(self.odd_alphas + self.ratio_alphas)) ** 0.5
        if high - low > MOST_NODES * spacing:
            config.get("q", {}).fail("is too far from `p`, in mean or in `sd`, for one grid")
        self.nodes = np.linspace(low, high, math.ceil((high - low) / spacing))
        self.populations = [Sample(self.nodes, law.density(self.nodes)) for law in (p, q)]
        self.truth = {"mu1": p.location, "mu2": q.location, "sigma1": p.scale, "sigma2": q.scale}
        self.ratio_truth = {"mu": p.location, "sigma": p.scale}
        # Theorem 2 needs a ratio model with no free scale.
        self.ratio = RatioModel(
            lambda theta, x: (
                norm.logpdf(x, theta["mu"], theta["sigma"]) - norm.logpdf(x, q.location, q.scale)
            ),
            self.ratio_truth,
        )

    def checks(self) -> list[Iterator[Verdict]]:
        """The claims on each model. These share few programs, so they can run side by side."""
        power, spherical = (partial(self._each_alpha, kind) for kind in _SCORES)
        bound = "fades, as this ratio is bounded" if self.p.scale < self.q.scale else "is unbounded"
        of_difference = itertools.chain(
            power("Theorem 1, density-power", self.influence_function),
            spherical("Theorem 1, pseudo-spherical", self.influence_function),
            spherical("Pseudo-spherical influence redescends", self.redescent),
            power("Density-power influence is bounded and does not redescend", self.far_limit),
            power("Affine invariance, density-power", self.affine_invariance),
            spherical("Affine invariance, pseudo-spherical", self.affine_invariance),
        )
        of_ratio = itertools.chain(
            power("Theorem 2, density-power", self.influence_function, self.ratio),
            spherical("Theorem 2, pseudo-spherical", self.influence_function, self.ratio),
            power(f"Ratio influence {bound}", self.ratio_boundedness, self.ratio),
        )
        # A scale model's fitted g is as well determined as the pseudo-spherical fit's shape.
        of_scaled = itertools.chain(
            spherical("Eq. 16, far outliers shrink L1 by 1 - epsilon", self.shrinkage),
            power("The scale model's shape redescends", self.scaled_redescent, _SCALED),
            spherical("Theorem 3, two stages", self.theorem_3),
        )
        of_density = itertools.chain(self.small_alpha_limits(), self.score_matching())
        of_regression = map(self.regression, self.ratio_alphas)
        return [of_difference, of_ratio, of_scaled, of_density, of_regression]

    def _each_alpha(
        self, kind: Callable[[float], Score], claim: str, check: Check, model: Model = _DIFFERENCE
    ) -> Iterator[Verdict]:
        p, q, ratio = self.p, self.q, not model.signed
        separation = math.hypot(p.location - q.location, p.scale - q.scale) / max(p.scale, q.scale)
        for alpha in self.ratio_alphas if ratio else self.odd_alphas:
            name = f"{claim}, alpha={alpha:g}"
            if not ratio and separation <= RIDGE_SEPARATION:
                yield _skipped(name, "fits to laws this close determine g, but not theta")
                continue
            if ratio and not _tilted(p, q, alpha):
                yield _skipped(name, "the score's mass lies too far in q's tail for float64")
                continue
            arguments = Arguments.checked(*self._at_truth(kind(alpha), model), None)
            condition = float(Linearised.of(arguments.padded()).condition)
            form = ClosedForm(p, q, self.nodes, alpha, ratio, kind is PseudoSpherical)
            yield from _allowing_for_rounding(name, condition, check(name, form))

    def influence_function(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        arguments = self._at_truth(form.score, self.ratio if form.ratio else _DIFFERENCE)
        check = check_influence(*arguments, self.z_p, self.z_q, formula=form.influence)
        errors = {"closed form": check.formula_error, "refit": check.refit_error}
        limits = [check.tolerance, check.refit_tolerance]
        if check.refit_tolerance >= LOOSEST_TOLERANCE:
            yield _skipped(f"{claim}, by refits", "rounding swamps the change between refits")
            del errors["refit"], limits[1]
        worse = int(np.argmax(np.divide([*errors.values()], limits)))
        yield Verdict(claim, [*errors.values()][worse], limits[worse], errors)
        for typo in [True, False] if form.spherical and not form.ratio else [True]:
            pairs = itertools.product(self.z_p, self.z_q)
            printed = np.array([form.as_printed(z_p, z_q, typo) for z_p, z_q in pairs])
            version = "as printed" if typo else "as printed less its typo"
            error = relative_error(printed, check.autodiff, check.negligible)
            yield Verdict(f"{claim}, {version}", error, None)

    def theorem_3(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        samples = self._with_near_outliers(form)
        joint = self._fit(DensityPower(form.alpha), _SCALED, samples)
        shape = jax.tree.map(float, self._fit(form.score, _DIFFERENCE, samples).theta)
        # The scale A / N follows from the pseudo-spherical score −A / N^(α/(1+α)).
        spherical = objective(self._shared(form.score, _DIFFERENCE), _DIFFERENCE)(shape, *samples)
        p, q = (Univariate("normal", shape[f"mu{i}"], shape[f"sigma{i}"]) for i in (1, 2))
        base, _, _ = dataclasses.replace(form, p=p, q=q).integrals
        scale = -float(spherical) * base ** (-1 / (1 + form.alpha))
        yield Verdict(claim, _error(joint.theta, shape | {"scale": scale}))

    def shrinkage(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        """The score has other local minima nearby, so each fit starts at the claimed one."""
        clean, errors = float(_l1(self.truth)), []
        for share in self.shares:
            samples, start = self._with_far_outliers(share), self.truth | {"scale": 1 - share}
            spoilt = self._fit(DensityPower(form.alpha), _SCALED, samples, start)
            errors.append(float(spoilt.l1_plug_in) / clean / (1 - share) - 1)
        yield Verdict(claim, float(np.abs(errors).max()))

    def redescent(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        extreme = sensitivity(*self._at_truth(form.score, _DIFFERENCE))
        spoilt = self._fit(form.score, _DIFFERENCE, self._with_far_outliers(max(self.shares)))
        drift = _error(spoilt.theta, self.truth)
        details = {"gross error": extreme.gross_error, "refit with far outliers": drift}
        yield Verdict(claim, float(np.max([_remaining(extreme), drift])), details=details)

    def far_limit(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        extreme = sensitivity(*self._at_truth(form.score, _DIFFERENCE))
        _, b, k = form.integrals
        error = abs(extreme.limit / np.linalg.norm(np.linalg.solve(k, b)) - 1)
        details = {"gross error": extreme.gross_error, "limit": extreme.limit}
        yield Verdict(claim, float(error) if extreme.bounded else math.inf, details=details)

    def scaled_redescent(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        arguments = self._at_truth(form.score, _SCALED)
        extreme = sensitivity(*arguments, of=lambda theta: [theta[key] for key in self.truth])
        yield Verdict(claim, _remaining(extreme), details={"gross error": extreme.gross_error})

    def ratio_boundedness(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        """A ratio of normals is unbounded, and so is its influence, unless p is the narrower."""
        extremes = [sensitivity(*self._at_truth(kind(form.alpha), self.ratio)) for kind in _SCORES]
        if self.p.scale < self.q.scale:
            yield Verdict(claim, max(map(_remaining, extremes)))
        else:
            yield Verdict(claim, max(1 / extreme.gross_error for extreme in extremes), 0)

    def affine_invariance(self, claim: str, form: ClosedForm) -> Iterator[Verdict]:
        slope, shift, alpha = -3.0, 7.0, form.alpha
        samples, truth = self._with_near_outliers(form), _mapped(self.truth, slope, shift)
        moved = [Sample(slope * s.points + shift, s.given_weights) for s in samples]
        before = self._fit(form.score, _DIFFERENCE, samples)
        after = self._fit(form.score, _DIFFERENCE, moved, truth)
        loss = objective(self._shared(form.score, _DIFFERENCE), _DIFFERENCE)
        factor = float(loss(self.truth, *samples)) / float(loss(truth, *moved))
        exponent = alpha / (1 + alpha) if form.spherical else alpha
        errors = {
            "theta": _error(after.theta, _mapped(jax.device_get(before.theta), slope, shift)),
            "l1": _error(after.l1_plug_in, before.l1_plug_in),
            "score": abs(abs(slope) ** exponent / factor - 1),
        }
        yield Verdict(claim, float(np.max([*errors.values()])), details=errors)
        if form.spherical:
            printed = abs(abs(slope) ** alpha / factor - 1)
            yield Verdict(f"{claim}, factor as printed", printed, None)

    def small_alpha_limits(self) -> Iterator[Verdict]:
        """Each divergence over α tends to KL. Richardson's step removes the error of order α."""
        p, q, alpha = self.p, self.q, 1e-5
        shift, stretch = (p.location - q.location) / q.scale, math.log(p.scale / q.scale)
        kl = max((shift**2 + math.expm1(2 * stretch)) / 2 - stretch, np.finfo(float).eps)

        def divergence(score: Score) -> float:
            loss = objective(score, Gaussian())
            thetas = {"mu": q.location, "sigma": q.scale}, self.ratio_truth
            at_q, at_p = (float(loss(theta, self.populations[0])) for theta in thetas)
            return at_q - at_p

        for name, kind in ("Density-power", DensityPower), ("Gamma", Gamma):
            limit = (2 * divergence(kind(alpha)) - divergence(kind(2 * alpha)) / 2) / alpha
            claim = f"{name} divergence over alpha tends to KL as alpha -> 0"
            verdict = Verdict(claim, abs(limit / kl - 1), alpha)
            yield from _allowing_for_rounding(claim, 1 / (alpha * kl), [verdict])
        claim = "Gamma divergence tends to KL, as printed"
        yield Verdict(claim, abs(divergence(Gamma(alpha)) / kl - 1), None)

    def score_matching(self) -> Iterator[Verdict]:
        """Score matching fits a normal by its moments, whose influence is a polynomial."""
        sd, arguments = self.p.scale, (Hyvarinen(), Gaussian(), self.ratio_truth)
        errors = []
        for z in self.z_p:
            gap = z - self.p.location
            effect = influence(*arguments, self.populations[0], z_p=z).theta
            errors.append(_error(effect, {"mu": gap, "sigma": (gap**2 - sd**2) / (2 * sd)}))
        yield Verdict("Hyvarinen influence on a normal is the moments'", float(np.max(errors)))
        worst = sensitivity(*arguments, self.populations[0]).gross_error
        yield Verdict("Hyvarinen influence on a normal is unbounded", 1 / worst, 0)

    def regression(self, alpha: float) -> Verdict:
        """x has the law p and y the law q, so the slope is 0. See Ghosh and Basu (2013)."""
        p, q, k = self.p, self.q, 1 + alpha

        def expected(x: float, y: float) -> list[float]:
            u, z = (x - p.location) / p.scale, (y - q.location) / q.scale
            weight = k * k**0.5 * math.exp(-alpha * z * z / 2)
            pull, spread = z * weight, k * ((z * z - 1) * weight + alpha) / (2 + alpha**2)
            return [pull * u / p.scale, pull * (1 - u * p.location / p.scale), spread]

        # Three nodes give all the moments of x that matter.
        x = np.repeat(p.location + p.scale * 3**0.5 * np.arange(-1, 2), len(self.nodes))
        weights = np.outer([1, 4, 1], q.density(self.nodes)).ravel()
        truth = {"coef": np.zeros(1), "intercept": q.location, "sigma": q.scale}
        rows = Sample(x, weights), np.tile(self.nodes, 3)
        pairs = list(itertools.product(self.z_p, self.z_q))
        arguments = DensityPower(alpha), GLM("normal"), truth, *rows
        found = np.array([flat(influence(*arguments, *pair).theta) for pair in pairs])
        claim = f"Density-power linear regression has Ghosh and Basu's influence, alpha={alpha:g}"
        return Verdict(claim, _error(found / q.scale, [expected(*pair) for pair in pairs]))

    def _shared(self, score: Score, model: Model) -> Score:
        """The score, in a form that compiles once for all the scores on its target."""
        alphas = self.odd_alphas if model.signed else self.ratio_alphas
        scores = tuple(kind(a) for kind in _SCORES for a in alphas)
        return OneOf(scores, scores.index(score))

    def _with_near_outliers(self, form: ClosedForm) -> list[Sample]:
        """The laws with an outlier each, whose share moves the minimiser a little off the truth."""
        outliers = self.z_p[len(self.z_p) // 2], self.z_q[0]
        share = REFIT_MOVE / max(np.abs(form.influence(*outliers)).max() / self.p.scale, 1)
        return list(map(partial(contaminated, share=share), self.populations, outliers))

    def _with_far_outliers(self, share: float) -> list[Sample]:
        far = self.nodes[-1] + np.ptp(self.nodes)
        return [contaminated(sample, far, share) for sample in self.populations]

    def _true_theta(self, model: Model) -> Theta:
        truth = self.truth if model.signed else self.ratio_truth
        return truth | ({"scale": 1.0} if model.has_scale else {})

    def _fit(
        self, score: Score, model: Model, samples: Sequence[Sample], init: Theta = None
    ) -> Fit:
        """An exact fit, which starts from the true θ unless it is given another."""
        init, (p, q) = init or self._true_theta(model), samples
        arguments = Arguments.checked(self._shared(score, model), model, init, p, q, None)
        return refitter(arguments, init)(*arguments.samples)

    def _at_truth(self, score: Score, model: Model) -> tuple[Score, Model, Fit, Sample, Sample]:
        """The arguments for an influence. Given θ and not a fit, it would compile another start.

        The fit is put back at the true θ, since rounding moves it far along a flat valley.
        """
        p, q = self.populations
        fitted, truth = self._fit(score, model, (p, q)), self._true_theta(model)
        centre, unit = (part.item() for part in fitted.frame)
        standard = _mapped(truth, 1 / unit, -centre / unit)
        truth, standard = jax.device_put(jax.tree.map(np.float64, (truth, standard)))
        fitted = dataclasses.replace(fitted, theta=truth, standard_theta=standard)
        return self._shared(score, model), model, fitted, p, q


def _skipped(claim: str, reason: str) -> Verdict:
    return Verdict(claim, math.nan, None, skipped=reason)


def _allowing_for_rounding(
    claim: str, condition: float, verdicts: Iterable[Verdict]
) -> Iterator[Verdict]:
    """The verdicts, with tolerances no finer than rounding allows. It grows as the laws meet."""
    if ROUNDING * condition > LOOSEST_TOLERANCE:
        yield _skipped(claim, f"its condition number, {condition:.0e}, is too large for float64")
        return
    for verdict in verdicts:
        tolerance = verdict.tolerance and max(verdict.tolerance, ROUNDING * condition)
        yield verdict._replace(tolerance=tolerance)


def _parse_normal(entry: Entry) -> Univariate:
    law = parse_law(entry)
    if not (isinstance(law, Univariate) and law.family == "normal"):
        entry.get("law").fail('must be "normal", in one column: the closed forms are for those')
    if not 1 / MOST_SD <= law.scale <= MOST_SD:
        entry.get("sd").fail(f"must be from {1 / MOST_SD:g} to {MOST_SD:g}, not {law.scale:g}")
    if not is_resolved(law):
        entry.get("mean").fail("is too large beside `sd` for float64 to resolve the law")
    return law


def _tilted(p: Univariate, q: Univariate, alpha: float) -> Univariate | None:
    """The normal that is proportional to (p / q)^(1+α) q, unless q² underflows within it."""
    shrink = 1 + alpha - alpha * (p.scale / q.scale) ** 2
    mean = q.location + (1 + alpha) * (p.location - q.location) / shrink
    sd = p.scale / shrink**0.5
    farthest = (abs(mean - q.location) + NORMAL_REACH / 2 * sd) / q.scale
    return Univariate("normal", mean, sd) if farthest**2 < math.log(np.finfo(float).max) else None


def _mapped(theta: Theta, slope: float, shift: float) -> Theta:
    """The normals' parameters for the points slope · x + shift."""
    means = {key: slope * value + shift for key, value in theta.items() if "mu" in key}
    return theta | means | {key: abs(slope) * theta[key] for key in theta if "sigma" in key}


def _remaining(extreme: Sensitivity) -> float:
    """The influence left at infinity, as a share of the largest."""
    return extreme.limit / extreme.gross_error if extreme.bounded else math.inf


def _error(actual: PyTree, expected: PyTree) -> float:
    return float(np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected)))
