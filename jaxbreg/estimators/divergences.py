"""From a fitted ratio or difference to a divergence and its interval.

Three numbers bracket E_q φ(r). The plug-in is the fitted model's own value, which a ridge
shrinks. The witness, E_p φ′(r) − E_q[r φ′(r) − φ(r)], is minus the Bregman score of φ. It runs high
on the rows that r was fitted to, and on held-out rows it is a lower bound whatever r is.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbreg.estimators.evaluation import LARGEST_LOG, Evaluation
from jaxbreg.estimators.kernel_fits import KernelDifferenceFit
from jaxbreg.estimators.scaling import inverse_volume

Z = 1.959964  # for 95%


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    note: str = ""

    @classmethod
    def within(cls, value: float, low: float, high: float, most: float = math.inf) -> "Estimate":
        value = min(max(value, 0), most)
        return cls(float(value), float(min(max(low, 0), value)), float(min(max(high, value), most)))

    def map(self, fn: Callable[[float], float]) -> "Estimate":
        return Estimate(fn(self.value), fn(self.low), fn(self.high), self.note)

    def unbounded(self, reason: str) -> "Estimate":
        return self._replace(high=math.inf, note=f"It may be infinite: {reason}.")


@dataclasses.dataclass(frozen=True)
class Phi:
    """A convex function of an array of ratios, which is 0 at 1. It may use NumPy or JAX."""

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        ratios = np.geomspace(1e-3, 1e3, 121)
        try:
            values = self._raw(ratios)
            slopes = np.diff(values) / np.diff(ratios)
        except (TypeError, ValueError) as error:
            raise TypeError(f"phi must map an array of ratios to an array: {error}") from None
        if (
            not (np.diff(slopes) >= -1e-6 * (1 + np.abs(slopes[1:]))).all()
            or abs(values[60]) > 1e-9
        ):
            raise ValueError("phi must be finite and convex on the positive numbers, and 0 at 1.")

    def _raw(self, ratio: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), np.errstate(over="ignore"):
            return np.asarray(self.fn(ratio), float)

    def _slope(self, ratio: np.ndarray) -> np.ndarray:
        return (self._raw(ratio * (1 + 1e-5)) - self._raw(ratio * (1 - 1e-5))) / (2e-5 * ratio)

    def pooled(self, log: np.ndarray) -> np.ndarray:
        """What to average over (p + q) / 2. Taking off the tangent at 1 keeps it positive."""
        ratio = np.exp(np.clip(log, -LARGEST_LOG, LARGEST_LOG))
        return 2 * (self._raw(ratio) - self._slope(np.ones(1)) * (ratio - 1)) / (1 + ratio)

    def witness(self, log: np.ndarray, deviation: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        ratio = np.exp(np.clip(log, -12, 12))  # where differences still have digits
        slope = self._slope(ratio)
        return slope, ratio * slope - self._raw(ratio)

    def grows(self, sign: int) -> bool:
        """Whether mass of p where q has none makes it infinite. With sign −1, the reverse."""
        near, far = self.pooled(sign * np.array([LARGEST_LOG / 2, LARGEST_LOG]))
        return not far <= 1.01 * near + 1e-3


class _Absolute(Phi):
    def witness(self, log: np.ndarray, deviation: Any = 0) -> tuple[np.ndarray, np.ndarray]:
        # Where r is all but 1, leaving a row out always flips a hard sign against it.
        sign = np.tanh(log / (deviation + 1e-9))
        return sign, sign


L1 = _Absolute(lambda r: np.abs(r - 1))
KL = Phi(lambda r: r * np.log(r))
JENSEN_SHANNON = Phi(lambda r: (np.log(2 / (1 + r)) - r * np.log1p((1 / r - 1) / 2)) / 2)
PEARSON = Phi(lambda r: (r - 1) ** 2)
SQUARED_HELLINGER = Phi(lambda r: (np.sqrt(r) - 1) ** 2 / 2)


def from_ratio(phi: Phi, everywhere: Evaluation) -> Estimate:
    fitted = everywhere.on_fitted()
    most = math.inf if phi.grows(1) or phi.grows(-1) else phi.pooled(np.array([-1e3, 1e3])).mean()
    if fitted.rival is not None:
        # No difference was found. One that is as large as the rival's, and a margin, may hide.
        margin = Z * math.sqrt(sum(1 / size for size in fitted.pool.sizes))
        pushed = fitted.rival + np.copysign(margin, fitted.rival)
        return Estimate.within(0, 0, fitted.pool.mixture @ phi.pooled(pushed), most)

    pool, values, held_out, deviation, *_ = everywhere
    plug_in = pool.mixture @ phi.pooled(values)
    seen, _ = pool.difference(*phi.witness(values))
    unseen, error = pool.difference(*phi.witness(held_out, deviation))
    # The fit is only as good as the rows it saw, so they set the upper end.
    seen_by_fit, _ = fitted.pool.difference(*phi.witness(fitted.values))
    margin = Z * _model_error(phi, fitted)
    witness = (max(seen, 0) + max(unseen, 0)) / 2
    if most == math.inf:  # one huge ratio can then throw the witness anywhere
        witness = np.clip(witness, 0.9 * plug_in, 1.25 * plug_in)
    estimate = Estimate.within(
        (plug_in + witness) / 2,
        min(unseen - Z * error, plug_in - margin),
        max(plug_in, seen_by_fit) + margin,
        most,
    )
    for sign, own, other in (1, "x", "y"), (-1, "y", "x"):
        if phi.grows(sign) and (share := _unmatched(phi, everywhere, sign)):
            low = min(max(unseen - Z * error, 0), estimate.value)
            return estimate._replace(low=low).unbounded(
                f"{share:.1%} of {own} lies beyond all of {other}"
            )
    return estimate


def _model_error(phi: Phi, evaluation: Evaluation) -> float:
    """The witness's standard error under the fitted laws, which see each other's tails."""
    pool, values, *_ = evaluation
    variance = 0.0
    sides = zip((1, -1), phi.witness(values), (pool.p, pool.q), pool.sizes, strict=True)
    for sign, terms, own, size in sides:
        weights = pool.mixture * np.exp(-np.logaddexp(0, -sign * np.clip(values, -12, 12)))
        centred = terms - np.average(terms, weights=weights)
        # Sampling weights add variance if the heavy rows are those with the extreme terms.
        design_effect = max(pool.variance(centred, own) / (own @ centred**2 + 1e-300), 1)
        # Even if the samples do not overlap at all, a few rows in a sample might.
        variance += design_effect * np.average(centred**2, weights=weights) / size + (2 / size) ** 2
    return math.sqrt(variance)


def _unmatched(phi: Phi, evaluation: Evaluation, sign: int) -> float:
    """The share of a sample that the other never reaches, if that leaves the divergence open.

    A tail always has a few such rows. It is open if they carry much of the divergence, or if
    there are several at which the fit is unsure of the ratio, or if they lie far off.
    """
    pool, values, _, deviation, *_ = evaluation
    beyond, terms = evaluation.beyond_reach(sign), pool.mixture * phi.pooled(values)
    unsure = np.count_nonzero(beyond & (deviation > 1)) >= 5
    heavy = np.count_nonzero(beyond) >= 5 and terms[beyond].sum() > terms.sum() / 2
    return 2 * pool.mixture[beyond & (unsure or heavy) | evaluation.stranded(sign)].sum()


def norm_from_difference(
    power: float, fit: KernelDifferenceFit, evaluation: Evaluation
) -> Estimate:
    """(∫ |p − q|^power)^(1 / power), as minus the pseudo-spherical score of the fit.

    That is a lower bound by Hölder's inequality, which the ridge's shrinking does not touch. For
    L1 it needs only the fit's sign: in several columns, the integral of |f| is mostly error.
    """
    exponent = 1 - 1 / power
    norm = max(fit.integrate(power), 1e-300) ** exponent if exponent else 1

    def witness(on: Evaluation, values: np.ndarray) -> tuple[float, float]:
        terms = np.sign(values) * np.abs(values) ** (power - 1) / norm
        return on.pool.difference(terms, terms)

    fitted = evaluation.on_fitted()
    seen, _ = witness(evaluation, evaluation.values)
    unseen, error = witness(evaluation, evaluation.held_out)
    seen_by_fit, error_of_fit = witness(fitted, fitted.values)
    estimate = Estimate.within(
        (seen + unseen) / 2 * fit.found,
        unseen - Z * error,
        seen_by_fit + Z * error_of_fit,
        math.inf if exponent else 2,
    ).map(lambda value: abs(value) * inverse_volume(fit.log_volume * exponent))
    if fit.narrowest and exponent and estimate.low > 0:
        return estimate.unbounded("the samples differ in point masses, or in spikes as narrow")
    return estimate
