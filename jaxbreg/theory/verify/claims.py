"""Each claim of the paper, as a measured error and a tolerance."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm

from jaxbreg.core import populations
from jaxbreg.core.fit import fit, objective
from jaxbreg.core.inference.influence import influence
from jaxbreg.core.models.base import Model
from jaxbreg.core.models.custom import RatioModel
from jaxbreg.core.models.normal import Gaussian, GaussianDifference
from jaxbreg.core.models.scaled import Scaled
from jaxbreg.core.result import Fit
from jaxbreg.core.sample import Sample
from jaxbreg.core.scores import DensityPower, Gamma, Hyvarinen, PseudoSpherical, Score
from jaxbreg.core.solvers.newton import Newton
from jaxbreg.theory.check_influence import check_influence, contaminated, relative_error
from jaxbreg.theory.one_of import OneOf
from jaxbreg.theory.sensitivity import Sensitivity, sensitivity
from jaxbreg.theory.verify.closed_forms import ClosedForm
from jaxbreg.theory.verify.setting import ClaimSetting
from jaxbreg.theory.verify.verdict import Verdict

DIFFERENCE, SCALED = GaussianDifference(), Scaled(GaussianDifference())
SCORES = {"density-power": DensityPower, "pseudo-spherical": PseudoSpherical}
EXACT = Newton(tolerance=1e-10)


class Claims:
    def __init__(self, setting: ClaimSetting) -> None:
        self.setting = setting
        p, q = setting.p, setting.q
        self.populations = [populations.normal(law.mean, law.sd) for law in (p, q)]
        self.truth = {"mu1": p.mean, "mu2": q.mean, "sigma1": p.sd, "sigma2": q.sd}
        self.ratio_truth = {"mu": p.mean, "sigma": p.sd}
        # Theorem 2 needs a ratio model with no free scale.
        self.ratio = RatioModel(
            lambda theta, x: (
                norm.logpdf(x, theta["mu"], theta["sigma"]) - norm.logpdf(x, q.mean, q.sd)
            ),
            self.ratio_truth,
        )

    def checks(self) -> list[Callable[[], Iterator[Verdict]]]:
        """Pieces of work that can run side by side, in the order of the report."""
        odd, real = self.setting.difference_alphas, self.setting.ratio_alphas
        on_differences = self.theorem_3, self.shrinkage, self.redescent, self.affine_invariance
        return [
            *(partial(self.influence_functions, alpha, ratio=False) for alpha in odd),
            *(partial(self.influence_functions, alpha, ratio=True) for alpha in real),
            *(partial(check, alpha) for check in on_differences for alpha in odd),
            *(partial(self.ratio_boundedness, alpha) for alpha in real),
            self.small_alpha_limits,
            self.score_matching,
        ]

    def influence_functions(self, alpha: float, ratio: bool) -> Iterator[Verdict]:
        p, q, _, _, z_p, z_q, _ = self.setting
        model, theta = (self.ratio, self.ratio_truth) if ratio else (DIFFERENCE, self.truth)
        for name, kind in SCORES.items():
            form = ClosedForm(p, q, alpha, ratio, kind is PseudoSpherical)
            score = self._shared(kind(alpha), ratio)
            check = check_influence(
                score,
                model,
                theta,
                self.populations[0],
                self.populations[1],
                z_p,
                z_q,
                formula=form.influence,
            )
            claim = f"Theorem {2 if ratio else 1}, {name}, alpha={alpha:g}"
            errors = {"closed form": check.formula_error, "refit": check.refit_error}
            limits = check.tolerance, check.refit_tolerance
            worse = int(np.argmax(np.divide([*errors.values()], limits)))
            yield Verdict(claim, [*errors.values()][worse], limits[worse], errors)
            for typo in [True, False] if form.spherical and not ratio else [True]:
                printed = np.array([form.as_printed(a, b, typo) for a, b in check.outliers])
                version = "as printed" if typo else "as printed less its typo"
                yield Verdict(
                    f"{claim}, {version}",
                    relative_error(printed, check.autodiff, check.negligible),
                    None,
                )

    def theorem_3(self, alpha: int) -> Iterator[Verdict]:
        """On laws with a little mass added, so that the answer is no longer the truth."""
        outliers = self.setting.z_p[len(self.setting.z_p) // 2], self.setting.z_q[0]
        p, q = map(partial(contaminated, share=1e-5), self.populations, outliers)
        joint = self._fit(DensityPower(alpha), SCALED, p, q)
        shape = self._fit(PseudoSpherical(alpha), DIFFERENCE, p, q)
        # The scale A / N, from the pseudo-spherical score −A / N^(α/(1+α)).
        spherical = objective(self._shared(PseudoSpherical(alpha)), DIFFERENCE)(shape.theta, p, q)
        scale = -spherical * DIFFERENCE.power_integral(shape.theta, 1 + alpha) ** (-1 / (1 + alpha))
        error = _error(joint.theta, shape.theta | {"scale": scale})
        yield Verdict(f"Theorem 3, two stages, alpha={alpha}", error, 1e-7)

    def shrinkage(self, alpha: int) -> Iterator[Verdict]:
        clean, errors = DIFFERENCE.l1(self.truth), []
        for share in self.setting.contamination:
            spoilt = self._with_far_outliers(share)
            errors.append(
                self._fit(DensityPower(alpha), SCALED, *spoilt).l1_plug_in / clean / (1 - share) - 1
            )
        claim = f"Eq. 16, far outliers shrink L1 by 1 - epsilon, alpha={alpha}"
        yield Verdict(claim, float(np.abs(errors).max()), 1e-7)

    def redescent(self, alpha: int) -> Iterator[Verdict]:
        power, spherical = (self._shared(kind(alpha)) for kind in SCORES.values())
        found = sensitivity(spherical, DIFFERENCE, self.truth, *self.populations)
        spoilt = self._with_far_outliers(max(self.setting.contamination))
        drift = _error(self._fit(PseudoSpherical(alpha), DIFFERENCE, *spoilt).theta, self.truth)
        claim = f"Pseudo-spherical influence redescends, alpha={alpha}"
        details = {"gross error": found.gross_error, "refit with far outliers": drift}
        yield Verdict(claim, float(np.max([_remaining(found), drift])), 1e-7, details)

        theta = self.truth | {"scale": 1.0}
        found = sensitivity(
            power, SCALED, theta, *self.populations, of=lambda t: [t[key] for key in self.truth]
        )
        claim = f"The scale model's shape redescends, alpha={alpha}"
        yield Verdict(claim, _remaining(found), 1e-7, {"gross error": found.gross_error})

        found = sensitivity(power, DIFFERENCE, self.truth, *self.populations)
        _, b, k = ClosedForm(self.setting.p, self.setting.q, alpha, False, False).integrals
        error = abs(found.limit / np.linalg.norm(np.linalg.solve(k, b)) - 1)
        claim = f"Density-power influence is bounded and does not redescend, alpha={alpha}"
        details = {"gross error": found.gross_error, "limit": found.limit}
        holds = found.bounded and not found.redescends
        yield Verdict(claim, float(error) if holds else math.inf, 1e-7, details)

    def ratio_boundedness(self, alpha: float) -> Iterator[Verdict]:
        """A ratio of normals, and so its influence, is unbounded unless p is the narrower."""
        found = [
            sensitivity(
                self._shared(kind(alpha), ratio=True),
                self.ratio,
                self.ratio_truth,
                *self.populations,
            )
            for kind in SCORES.values()
        ]
        if self.setting.p.sd < self.setting.q.sd:
            claim = f"Ratio influence fades, as this ratio is bounded, alpha={alpha:g}"
            yield Verdict(claim, max(map(_remaining, found)), 1e-7)
        else:
            claim = f"Ratio influence is unbounded, alpha={alpha:g}"
            yield Verdict(claim, max(1 / one.gross_error for one in found), 0)

    def affine_invariance(self, alpha: int) -> Iterator[Verdict]:
        slope, shift = -3.0, 7.0

        def mapped(theta: dict[str, Any]) -> dict[str, Any]:
            return {k: slope * v + shift if "mu" in k else abs(slope) * v for k, v in theta.items()}

        samples = [
            *map(partial(contaminated, share=1e-5), self.populations, (self.setting.z_p[0], None))
        ]
        moved = [Sample(slope * s.points + shift, s.given_weights) for s in samples]
        for name, kind in SCORES.items():
            score = self._shared(kind(alpha))
            before = self._fit(kind(alpha), DIFFERENCE, *samples)
            after = fit(score, DIFFERENCE, *moved, init=mapped(self.truth), solver=EXACT)
            loss = objective(score, DIFFERENCE)
            factor = float(loss(self.truth, *samples) / loss(mapped(self.truth), *moved))
            exponent = alpha / (1 + alpha) if kind is PseudoSpherical else alpha
            errors = {
                "theta": _error(after.theta, mapped(before.theta)),
                "l1": _error(after.l1_plug_in, before.l1_plug_in),
                "score": abs(abs(slope) ** exponent / factor - 1),
            }
            claim = f"Affine invariance, {name}, alpha={alpha}"
            yield Verdict(claim, float(np.max([*errors.values()])), 1e-7, errors)
            if exponent != alpha:
                yield Verdict(
                    f"{claim}, factor as printed", abs(abs(slope) ** alpha / factor - 1), None
                )

    def small_alpha_limits(self) -> Iterator[Verdict]:
        """Each divergence over α tends to KL. Richardson's step removes the error of order α."""
        p, q = self.setting.p, self.setting.q
        kl = math.log(q.sd / p.sd) + (p.sd**2 + (p.mean - q.mean) ** 2) / (2 * q.sd**2) - 0.5
        alpha = 1e-5

        def divergence(score: Score) -> float:
            loss = objective(score, Gaussian())
            at_q, at_p = (loss({"mu": n.mean, "sigma": n.sd}, self.populations[0]) for n in (q, p))
            return float(at_q - at_p)

        for name, kind in ("Density-power", DensityPower), ("Gamma", Gamma):
            limit = (2 * divergence(kind(alpha)) - divergence(kind(2 * alpha)) / 2) / alpha
            claim = f"{name} divergence over alpha tends to KL as alpha -> 0"
            yield Verdict(claim, abs(limit / kl - 1), 1e-5)
        claim = "Gamma divergence tends to KL, as printed"
        yield Verdict(claim, abs(divergence(Gamma(alpha)) / kl - 1), None)

    def score_matching(self) -> Iterator[Verdict]:
        """On a normal it gives the mean and the variance, whose influence is a polynomial."""
        p, arguments = self.setting.p, (Hyvarinen(), Gaussian(), self.ratio_truth)
        errors = []
        for z in self.setting.z_p:
            gap = z - p.mean
            found = influence(*arguments, self.populations[0], z_p=z).theta
            errors.append(_error(found, {"mu": gap, "sigma": (gap**2 - p.sd**2) / (2 * p.sd)}))
        yield Verdict(
            "Hyvarinen influence on a normal is the moments'", float(np.max(errors)), 1e-7
        )
        worst = sensitivity(*arguments, self.populations[0]).gross_error
        yield Verdict("Hyvarinen influence on a normal is unbounded", 1 / worst, 0)

    def _shared(self, score: Score, ratio: bool = False) -> Score:
        """The score, in a form that compiles once for all the scores on its target."""
        alphas = self.setting.ratio_alphas if ratio else self.setting.difference_alphas
        scores = tuple(kind(a) for kind in SCORES.values() for a in alphas)
        return OneOf(scores, scores.index(score))

    def _with_far_outliers(self, share: float) -> list[Sample]:
        p, q = self.setting.p, self.setting.q
        far = max(p.mean, q.mean) + 1e3 * max(p.sd, q.sd)
        return [contaminated(sample, far, share) for sample in self.populations]

    def _fit(self, score: Score, model: Model, p: Sample, q: Sample) -> Fit:
        init = self.truth | ({"scale": 1.0} if model.has_scale else {})
        return fit(self._shared(score), model, p, q, init=init, solver=EXACT)


def _remaining(found: Sensitivity) -> float:
    """The influence left at infinity, as a share of the largest."""
    return found.limit / found.gross_error if found.bounded else math.inf


def _error(found: Any, expected: Any) -> float:
    found, expected = (ravel_pytree(tree)[0] for tree in (found, expected))
    return float(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected))
