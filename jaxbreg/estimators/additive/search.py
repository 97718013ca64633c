"""Forward selection of terms under the logistic score.

With rows weighted as counts the score is a log-likelihood, and a ridge is a normal prior. Terms
and ridges are judged by Laplace's approximation to the evidence, which charges for every degree
of freedom and makes a false find between like samples rare.
"""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxbreg.core.linear import LinearFit
from jaxbreg.core.scores import Logistic
from jaxbreg.core.values import Positive
from jaxbreg.estimators.additive.proposals import Scout
from jaxbreg.estimators.additive.scan import Residuals
from jaxbreg.estimators.additive.terms import Term
from jaxbreg.estimators.additive.views import Axis, View
from jaxbreg.estimators.padded import WIDTHS, LinearSolver
from jaxbreg.estimators.pool import Pool

#: The evidence in nats, beyond its charge, that the first term needs, and each one after.
FIRST_HURDLE, LATER_HURDLE = 3.0, 2.5
NEGLIGIBLE = 2e-3  # of the evidence so far
CLEAR = 15  # nats a feature, from which a simple term is taken without looking further
MOST_ROUNDS = 30
FLAT = 1e-4  # the constant's ridge
# A term's prior standard deviations in log r, on the rows where it acts.
SIZES = np.geomspace(0.1, 30, 12)
LENGTHS = np.array([0.1, 0.3, 0.6, 1, 1.5, 2.5])  # of a Newton step


class Group(NamedTuple):
    """A term, cut down to the mixes of its features that the data can determine."""

    term: Term
    basis: np.ndarray  # (features, mixes)
    ridge: float
    charge: float
    gain: float  # the evidence that it promises, less its charge


@dataclasses.dataclass(frozen=True)
class Sum:
    """A constant and some groups, fitted."""

    groups: list[Group]
    features: np.ndarray
    fit: LinearFit
    evidence: float

    @property
    def slices(self) -> list[slice]:
        return _slices(self.groups)

    @property
    def axes(self) -> list[Axis]:
        axes = [group.term.axes for group in self.groups]
        return list(dict.fromkeys(axis for some in axes if len(some) <= 3 for axis in some))


def search(pool: Pool, view: View, rng: np.random.Generator) -> tuple[Sum, Sum, float]:
    """The best sum found, a rival with one more term, and the best one's evidence against none."""
    best = null = _fit(pool, [], np.ones((len(pool.p), 1)), np.log([pool.sizes[0] / pool.sizes[1]]))
    if not view.columns:
        return best, best, 0
    scout, known = Scout(view, pool.mixture, rng), dict[Term, float]()

    def appraised(terms: Iterable[Term]) -> list[Group]:
        # What has shown no promise is not tried again.
        fresh = [term for term in dict.fromkeys(terms) if known.get(term, 0) > -term.charge - 1]
        groups = [_appraise(term, view, pool, best) for term in fresh]
        known.update({group.term: group.gain for group in groups})
        return sorted(groups, key=lambda group: -group.gain)

    for _ in range(MOST_ROUNDS):
        hurdle = max(LATER_HURDLE, NEGLIGIBLE * (best.evidence - null.evidence))
        hurdle = hurdle if best.groups else FIRST_HURDLE
        chance = (1 + np.tanh(best.fit.index / 2) * [[1], [-1]]) / 2
        residuals = Residuals(pool.counts, pool.counts.sum(0) * chance, best.fit.bend)
        groups = appraised(scout.simple(residuals))
        if not groups or groups[0].gain < CLEAR * groups[0].basis.shape[1]:
            groups += appraised(scout.joint(residuals, best.axes))
            groups.sort(key=lambda group: -group.gain)
        if not groups or (groups[0].gain < hurdle / 2 and best.groups):
            break
        fits = [_extend(pool, view, best, group) for group in _rivals(groups)]
        better = max(fits, key=lambda one: one.evidence)
        if not better.evidence > best.evidence + hurdle:
            return best, better, best.evidence - null.evidence
        best = _prune(pool, better)
    return best, best, best.evidence - null.evidence


def _rivals(groups: list[Group]) -> list[Group]:
    """The most promising group, and simpler ones close behind: one step flatters the flexible."""
    rivals = groups[:1]
    for group in groups[1:]:
        simpler = group.basis.shape[1] <= rivals[-1].basis.shape[1]
        novel = all(group.term.kind != rival.term.kind for rival in rivals)
        if simpler and novel and group.gain > 0.75 * groups[0].gain:
            rivals.append(group)
    return rivals


def _appraise(term: Term, view: View, pool: Pool, current: Sum) -> Group:
    """What a term would add to the evidence, by one Newton step from the current fit."""
    features, fit = term.features(view), current.fit
    root = np.sqrt(fit.bend)[:, None]
    rooted = features * root
    shared = rooted.T @ (current.features * root)
    curvatures, axes = np.linalg.eigh(rooted.T @ rooted - shared @ fit.inverse_hessian @ shared.T)
    slopes, power = fit.slope @ features @ axes, np.einsum("ij,ij->i", features, features)
    variances = SIZES**2 * (pool.mixture @ (power > 1e-6)) / (pool.mixture @ power + 1e-100)
    stiffness = variances[:, None] * np.maximum(curvatures, 0)
    steps = -slopes * variances[:, None] / (1 + stiffness)
    occam = np.log1p(stiffness).sum(1) / 2 + term.charge
    chosen = (gains := -steps @ slopes / 2 - occam).argmax()
    gain, variance, charge = gains[chosen], variances[chosen], term.charge
    if gain > 0:
        # Where one sample is rare or the samples are far apart, the score is not quadratic.
        step = axes @ steps[chosen]
        change = features @ step - current.features @ (fit.inverse_hessian @ (step @ shared))
        moved = np.logaddexp(0, fit.index + LENGTHS[:, None] * change) - np.logaddexp(0, fit.index)
        rise = moved @ pool.counts.sum(0) - LENGTHS * (change @ (pool.counts[0] + fit.slope))
        fall = (
            -LENGTHS * (steps[chosen] @ slopes) - rise - LENGTHS**2 * (step @ step) / 2 / variance
        )
        # A heavy row counts as several observations in the score, but is the evidence of one.
        pulls, heft = np.square(fit.slope * change), pool.counts.sum(0) * pool.observation_share
        excess = fall.max() * max(1 - (pulls / heft).sum() / pulls.sum(), 0)
        gain, charge = fall.max() - excess - occam[chosen], charge + excess
    wanted = max(int(np.count_nonzero(stiffness[chosen] > 0.02)), 1)
    count = min(wanted, WIDTHS[-1] - len(fit.theta))
    return Group(
        term, axes[:, len(axes) - count :] * variance**0.5, 1.0, charge, gain if count else -np.inf
    )


def _extend(pool: Pool, view: View, current: Sum, group: Group) -> Sum:
    features = np.hstack([current.features, group.term.features(view) @ group.basis])
    init = np.append(current.fit.theta, np.zeros(group.basis.shape[1]))
    return _fit(pool, [*current.groups, group], features, init)


def _prune(pool: Pool, current: Sum) -> Sum:
    """Drop an earlier term that later ones have made needless."""
    theta, covariance = current.fit.theta, current.fit.inverse_hessian
    for at, (group, own) in enumerate(zip(current.groups[:-1], current.slices, strict=False)):
        block = covariance[own, own]
        pull = np.linalg.solve(block, theta[own])
        support = (theta[own] @ pull + np.linalg.slogdet(group.ridge * block)[1]) / 2
        if support < group.charge:
            rest = current.groups[:at] + current.groups[at + 1 :]
            init = np.delete(theta - covariance[:, own] @ pull, own)
            fewer = _fit(pool, rest, np.delete(current.features, own, 1), init)
            if fewer.evidence > current.evidence:
                return _prune(pool, fewer)
    return current


def _fit(pool: Pool, groups: list[Group], features: np.ndarray, init: np.ndarray) -> Sum:
    """Fit the coefficients, and each group's ridge by MacKay's fixed point."""
    of_x, of_y = pool.counts
    solve = LinearSolver(Logistic(), Positive, features, of_x, of_y, pool.observation_share)
    slices, ridges = _slices(groups), np.array([group.ridge for group in groups])
    for attempts_left in 3, 2, 1, 0:
        diagonal = np.repeat([FLAT, *ridges], [1, *(own.stop - own.start for own in slices)])
        fit = solve(np.diag(diagonal), init)
        freedom = 1 - diagonal * np.diag(fit.inverse_hessian)
        better = np.array(
            [freedom[own].sum() / (fit.theta[own] @ fit.theta[own] + 1e-12) for own in slices]
        )
        better = np.clip(better, np.maximum(ridges / 30, 1e-4), ridges * 30)
        if not attempts_left or np.allclose(np.log(better / ridges), 0, atol=0.5):
            break
        ridges, init = better, fit.theta
    occam = (np.log(diagonal).sum() + np.linalg.slogdet(fit.inverse_hessian)[1]) / 2
    evidence = occam - fit.value - sum(group.charge for group in groups)
    groups = [group._replace(ridge=ridge) for group, ridge in zip(groups, ridges, strict=True)]
    return Sum(groups, features, fit, float(evidence) if fit.status <= 1 else -np.inf)


def _slices(groups: list[Group]) -> list[slice]:
    ends = np.cumsum([1, *(group.basis.shape[1] for group in groups)])
    return list(map(slice, ends[:-1], ends[1:]))
