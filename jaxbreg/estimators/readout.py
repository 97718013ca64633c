"""From a fitted ratio's values on the rows to a divergence and its interval.

Three estimates bracket E_q φ(r). The plug-in is the fitted model's own value, which a ridge
shrinks. The variational bound, E_p φ′(r) − E_q[r φ′(r) − φ(r)], is minus the Bregman score of φ,
and φ′(r) is its witness function. It is biased upwards on the rows that r was fitted to. On
held-out rows its expectation is a lower bound for any r.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxbreg.core.numerics.compiling import jit
from jaxbreg.core.numerics.tracing import traced
from jaxbreg.core.thinning import random_stream
from jaxbreg.data.pool import Pool
from jaxbreg.data.ranks import ROUNDING, TINY, Z
from jaxbreg.data.scaling import Scaling
from jaxbreg.estimators.fitted import LARGEST_LOG
from jaxbreg.estimators.padded import TILE, in_float64, in_tiles

#: A witness sees log-ratios up to this size, beyond which r φ′(r) − φ(r) is lost to rounding.
WITNESS_LOG = 12
STEP = 1e-5  # A central difference is most accurate with about this relative step.
CONVEXITY_SLACK = 1e-5  # Rounding may lower a convex φ's slopes by this much, relative to 1 + |φ′|.
NO_GROWTH = 1e-5  # An integrand that tends to 0 may still rise by this much, through rounding.
#: The lower end tries the log-ratio clipped at each of these, which trades bias against variance.
LOG_LIMITS = np.linspace(2, WITNESS_LOG, 6)
#: A standard normal has these means in its four quarters.
NORMAL_QUARTERS = np.array([-1.27, -0.325, 0.325, 1.27])
#: The estimate's weights on the bound as fitted, and as held out. Their mean would suit a complete
#: model. A search also leaves terms out, so the upper one gets more.
BLEND = 3, 1
#: For an unbounded φ one row can dominate a bound, so that is held to these times the plug-in.
NEAR_PLUG_IN = 0.9, 1.25
#: For 95% coverage, the upper end adds this share of the gap between the two bounds to the one as
#: fitted, or lets the log-ratio be too small by this share of its error.
GAP_SHARE, ERROR_SHARE = 1 / 3, 0.5
#: A divergence may be infinite if this share of a sample lies where the other cannot resolve r.
UNRESOLVED_SHARE = 0.2
SEVERAL_ROWS = 5  # Any tail may have fewer rows than this beyond the other sample's.
SPREAD_ROWS = 2048  # So many rows give a column's spread to within a few per cent.


@dataclasses.dataclass(frozen=True)
class Phi:
    """A convex function of an array of ratios, which is 0 at 1. It may use NumPy or JAX."""

    fn: Callable[[Any], Any]

    def __post_init__(self) -> None:
        ratios = np.logspace(-3, 3, 121)
        try:
            values = self._values(ratios)
            slopes = np.diff(values) / np.diff(ratios)
        except (TypeError, ValueError) as error:
            raise TypeError(f"phi must map an array of ratios to an array: {error}") from None
        is_convex = (np.diff(slopes) >= -CONVEXITY_SLACK * (1 + np.abs(slopes[1:]))).all()
        if not is_convex or abs(self._values(np.ones(1))[0]) > ROUNDING:
            raise ValueError("phi must be finite and convex on the positive numbers, and 0 at 1.")

    def _values(self, ratios: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True), np.errstate(over="ignore"):
            return np.asarray(self.fn(ratios), float)

    @cached_property
    def slopes(self) -> Callable[[np.ndarray], np.ndarray]:
        """φ′, by autodiff if φ traces, and otherwise by central differences."""
        try:
            with in_float64():
                trace = traced(self.fn, np.ones(TILE))
        except Exception:  # NumPy code fails on a tracer in many ways.
            return self._differences
        return partial(in_tiles, partial(_derivative, trace))

    def _differences(self, ratios: np.ndarray) -> np.ndarray:
        rise = self._values(ratios * (1 + STEP)) - self._values(ratios * (1 - STEP))
        return rise / (2 * STEP * ratios)

    @cached_property
    def _tangent(self) -> float:
        """The slope at 1, or the mean of its two sides at a kink."""
        return float(self._differences(np.ones(1))[0])

    def pooled(self, log: np.ndarray) -> np.ndarray:
        """The integrand under (p + q) / 2. Subtracting φ's tangent at 1 keeps it positive."""
        ratios = np.exp(np.clip(log, -LARGEST_LOG, LARGEST_LOG))
        return 2 * (self._values(ratios) - self._tangent * (ratios - 1)) / (1 + ratios)

    def witness(
        self, log: np.ndarray, deviation: np.ndarray | float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms of the variational bound under p and under q."""
        if self is L1:
            # Near r = 1, leaving a row out would always flip a hard sign, so this one is smooth.
            sign = np.tanh(log / (deviation + ROUNDING))
            return sign, sign
        ratios = np.exp(np.clip(log, -WITNESS_LOG, WITNESS_LOG))
        slopes = self.slopes(ratios)
        return slopes, ratios * slopes - self._values(ratios)

    def is_unbounded(self, sign: int) -> bool:
        """Whether mass of p where q has none makes it infinite. With sign −1, the reverse."""
        near, far = self.pooled(sign * np.array([LARGEST_LOG / 2, LARGEST_LOG]))
        return not far <= 1.01 * near + NO_GROWTH


@partial(jit, serial=True)
def _derivative(fn: Callable[[Array], Array], ratios: Array) -> Array:
    ratios = jnp.where(ratios > 0, ratios, 1)  # Padding is 0, where φ′ may not be finite.
    return jax.jvp(fn, (ratios,), (jnp.ones_like(ratios),))[1]


def _kullback_leibler(r: Any) -> Any:
    return r * r.__array_namespace__().log(r)


def _jensen_shannon(r: Any) -> Any:
    xp = r.__array_namespace__()
    return (xp.log(2 / (1 + r)) - r * xp.log1p((1 / r - 1) / 2)) / 2


L1 = Phi(lambda r: abs(r - 1))
KL = Phi(_kullback_leibler)
JENSEN_SHANNON = Phi(_jensen_shannon)
PEARSON = Phi(lambda r: (r - 1) ** 2)
SQUARED_HELLINGER = Phi(lambda r: (r**0.5 - 1) ** 2 / 2)


class Evaluation(NamedTuple):
    """A fitted function on every row of a pool.

    Attributes:
        held_out: each row's value from a fit without it.
        deviation: each value's standard error, or 0 if that is not known.
        rejected: where the fit is a constant, the values of the best model that was rejected.
        unexplained: the most variance that the true function may have beyond the fitted one's.
        part: the same on the rows that the fit saw, as it weighted them, unless it saw them all.
    """

    pool: Pool
    values: np.ndarray
    held_out: np.ndarray
    deviation: np.ndarray | float = 0
    rejected: np.ndarray | None = None
    unexplained: float = 0
    part: "Evaluation | None" = None

    @property
    def fitted(self) -> "Evaluation":
        return self.part or self

    def among(self, pool: Pool, rows: np.ndarray, values: np.ndarray) -> "Evaluation":
        """On a larger pool with these values, of which this one's are the `rows`."""
        held_out, deviation = values.copy(), np.zeros_like(values)
        held_out[rows] += self.held_out - self.values
        deviation[rows] = self.deviation
        part = self._replace(values=values[rows], held_out=held_out[rows])
        return Evaluation(pool, values, held_out, deviation, self.rejected, self.unexplained, part)

    def logistic_score(self, logs: np.ndarray) -> float:
        """The mean loss, in nats, of telling each row's sample by these log-ratios."""
        sides = np.sign(self.pool.q - self.pool.p)
        return float(self.pool.mixture @ np.logaddexp(0, sides * logs))

    def beyond_range(self, sign: int = 1) -> np.ndarray:
        """The rows of x whose log-ratio exceeds 1 and every y's. With sign −1, the reverse."""
        this, other = (self.pool.p, self.pool.q)[::sign]
        return (this > 0) & (
            sign * self.values > max((sign * self.values[other > 0]).max() + 1e-4, 1)
        )

    @np.errstate(over="ignore")  # No value lies beyond a margin that overflows.
    def far_outside(self, sign: int = 1) -> np.ndarray:
        """The rows of x far outside y's range in a column, if there are more than chance gives."""
        this, other = (weights > 0 for weights in (self.pool.p, self.pool.q)[::sign])
        _, some = self.fitted.pool.thinned(random_stream(), SPREAD_ROWS)
        margins = 3 * Scaling.of(some.points, some.mixture).spread
        outside = np.zeros_like(this)
        for column, margin in zip(self.pool.points.T, margins, strict=True):
            for far in column > column[other].max() + margin, column < column[other].min() - margin:
                if this.mean() ** np.count_nonzero(far) < 0.003 / len(margins):
                    outside |= far
        return outside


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


def from_ratio(phi: Phi, everywhere: Evaluation) -> Estimate:
    fitted, is_bounded = everywhere.fitted, not (phi.is_unbounded(1) or phi.is_unbounded(-1))
    most = phi.pooled(np.array([-np.inf, np.inf])).mean() if is_bounded else math.inf
    if fitted.rejected is not None:
        # No difference was found. The upper end is the rejected model's value plus a margin.
        margin = Z * math.sqrt(sum(1 / size for size in fitted.pool.sizes))
        widened = fitted.rejected + np.copysign(margin, fitted.rejected)
        high = max(fitted.pool.mixture @ phi.pooled(widened), _with_unexplained(phi, fitted))
        return Estimate.within(0, 0, high + fitted.pool.unseen.sum(), most)

    pool, values, *_ = everywhere
    plug_in = pool.mixture @ phi.pooled(values)
    value = np.average(np.maximum(_bounds(phi, everywhere), 0), weights=BLEND)
    # The fit's error depends on the rows that it was fitted to, so they set the upper end. The gap
    # between their two bounds grows with what the fit's noise costs, which more rows would regain.
    seen, unseen = _bounds(phi, fitted)
    unlearnt, shrinkage = GAP_SHARE * max(seen - max(unseen, 0), 0), _gain_from_error(phi, fitted)
    if not is_bounded:
        value = (plug_in + np.clip(value, *(plug_in * factor for factor in NEAR_PLUG_IN))) / 2
        unlearnt, shrinkage = min(unlearnt, plug_in / 2), min(shrinkage, plug_in / 2)
    if (np.sign(values) == np.sign(pool.p - pool.q)).all():
        # The samples are apart, so the held-out bound falls short only by rows unlike all others.
        value = max(value, plug_in)
    high = max(seen + unlearnt, max(plug_in, _with_unexplained(phi, fitted)) + shrinkage)
    high += Z * _model_error(phi, fitted)
    estimate = Estimate.within(value, _lower_end(phi, everywhere), high, most)
    for sign, name, other, size in (1, "x", "y", pool.sizes[1]), (-1, "y", "x", pool.sizes[0]):
        if not phi.is_unbounded(sign):
            continue
        if share := _outside_share(phi, everywhere, sign):
            return estimate.unbounded(f"{share:.1%} of {name} lies beyond all of {other}")
        # Where the ratio is as large as the other sample, that has no rows to tell it from more.
        if (share := 2 * pool.mixture @ (sign * values > math.log(size))) > UNRESOLVED_SHARE:
            return estimate.unbounded(f"{share:.1%} of {name} lies where {other} has too few rows")
    return estimate


def _bounds(phi: Phi, evaluation: Evaluation) -> tuple[float, float]:
    """The variational bound on the rows as fitted, and as held out."""
    pool, values, held_out, deviation, *_ = evaluation
    witnesses = phi.witness(values), phi.witness(held_out, deviation)
    seen, unseen = (float(pool.p @ on_x - pool.q @ on_y) for on_x, on_y in witnesses)
    return seen, unseen


def _lower_end(phi: Phi, evaluation: Evaluation) -> float:
    """The held-out bound less its error, which holds for any ratio, and so for a clipped one.

    A standard error cannot see the rare terms that a sample happens to lack. So each sample is
    also charged for its unseen mass, at the worst term of either.
    """
    pool, ends = evaluation.pool, []
    largest = np.abs(evaluation.held_out).max()
    for limit in np.unique(np.minimum(LOG_LIMITS if phi is not L1 else WITNESS_LOG, largest)):
        terms = phi.witness(np.clip(evaluation.held_out, -limit, limit), evaluation.deviation)
        bound, error = pool.difference(*terms)
        ends.append(bound - Z * error - np.ptp(terms, axis=1) @ pool.unseen)
    return float(max(ends))


def _gain_from_error(phi: Phi, evaluation: Evaluation) -> float:
    """What the plug-in gains if each log-ratio moves from 0 by a share of the fit's error.

    The mean square of that error is about four times the held-out rows' excess in logistic score.
    """
    pool, values, held_out, *_ = evaluation
    excess = evaluation.logistic_score(held_out) - evaluation.logistic_score(values)
    # A linear fit has this much excess, and the standard error allows for that already.
    excess -= sum(1 / size for size in pool.sizes) / 2
    moved = values + np.copysign(ERROR_SHARE * math.sqrt(4 * max(excess, 0)), values)
    return float(pool.mixture @ (phi.pooled(moved) - phi.pooled(values)))


def _with_unexplained(phi: Phi, evaluation: Evaluation) -> float:
    """The plug-in, with normal noise of the unexplained variance added to the log-ratio."""
    noise = math.sqrt(evaluation.unexplained) * NORMAL_QUARTERS
    return float(evaluation.pool.mixture @ phi.pooled(evaluation.values + noise[:, None]).mean(0))


def _model_error(phi: Phi, evaluation: Evaluation) -> float:
    """The bound's standard error under the fitted laws, whose tails use both samples' rows."""
    pool, values, *_ = evaluation
    variance = 0.0
    sides = zip((1, -1), phi.witness(values), (pool.p, pool.q), pool.sizes, strict=True)
    for sign, terms, sampled, size in sides:
        weights = pool.mixture * np.exp(
            -np.logaddexp(0, -sign * values.clip(-WITNESS_LOG, WITNESS_LOG))
        )
        centred = terms - np.average(terms, weights=weights)
        # Sampling weights add variance if the heavy rows are those with the extreme terms.
        design_effect = max(pool.variance(centred, sampled) / (sampled @ centred**2 + TINY), 1)
        # The last term allows for an overlap too small for any row to have fallen in it.
        variance += design_effect * np.average(centred**2, weights=weights) / size + (2 / size) ** 2
    return math.sqrt(variance)


def _outside_share(phi: Phi, evaluation: Evaluation, sign: int) -> float:
    """The share of a sample beyond the other's range, if that may make the divergence infinite.

    A tail always has a few such rows. They count if they carry half of the divergence, if several
    have a log-ratio with a large standard error, or if they are far outside the range.
    """
    pool, values, _, deviation, *_ = evaluation
    beyond, terms = evaluation.beyond_range(sign), pool.mixture * phi.pooled(values)
    unsure = np.count_nonzero(beyond & (deviation > 1)) >= SEVERAL_ROWS
    heavy = np.count_nonzero(beyond) >= SEVERAL_ROWS and terms[beyond].sum() > terms.sum() / 2
    return 2 * pool.mixture[beyond & (unsure or heavy) | evaluation.far_outside(sign)].sum()
